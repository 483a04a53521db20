"""Large, corrupt and unbounded files, with a memory limit on the command."""

import bz2
import gzip
import lzma
import signal
import subprocess

import pytest

from moodwire.files.input_file import zstd
from tests.support.polling import wait_until
from tests.support.processes import MOODWIRE_COMMAND
from tests.support.resource_usage import measure_command

MEMORY_LIMITED_COMMAND = ["prlimit", f"--data={700 * 2**20}", *MOODWIRE_COMMAND]
ROW = "7,“Lovely” café 😀 " + "and a kettle that works a treat " * 5 + "\n"


@pytest.fixture(scope="module")
def large_csv(tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / "a.csv"
    path.write_bytes(b"id,text\n" + ROW.encode() * (200_000_000 // len(ROW.encode())))
    # Compile first, so that the compiler's memory is not measured.
    subprocess.run([*MOODWIRE_COMMAND, "score", "-", "--model=starter-linear"], input=b'{"text": "a"}', check=True)
    yield path
    path.unlink()


@pytest.mark.parametrize("out", [None, "out.csv"])
def test_200_megabyte_file_needs_at_most_400_megabytes(large_csv, tmp_path, out):
    _, _, megabytes = measure_command(
        *MOODWIRE_COMMAND, "score", large_csv, "--model=starter-linear", *(["--out", tmp_path / out] if out else [])
    )
    assert megabytes <= 400


def test_sigterm_during_write_leaves_no_file(large_csv, tmp_path):
    with subprocess.Popen(
        [*MOODWIRE_COMMAND, "score", large_csv, "--model=starter-linear", "--out", tmp_path / "out.jsonl"]
    ) as command:
        wait_until(lambda: list(tmp_path.iterdir()))
        command.send_signal(signal.SIGTERM)
    assert command.returncode != 0
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("compress", "start", "unit"),
    [
        (gzip.compress, b"text\n", b"a"),
        (zstd.compress, b"[", b"{},"),
        (bz2.compress, b"", b" "),
        (lzma.compress, b"id,text\n", b"\n"),
    ],
)
def test_unbounded_compressed_stream_is_rejected(compress, start, unit):
    compressed_chunk = compress(unit * 2**22)
    with subprocess.Popen(
        [*MEMORY_LIMITED_COMMAND, "score", "-"], stdin=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0
    ) as command:
        with pytest.raises(BrokenPipeError):
            command.stdin.write(compress(start))
            while True:
                command.stdin.write(compressed_chunk)
        stderr = command.stderr.read().decode()
    assert command.returncode == 1, stderr
    assert "200 times its size" in stderr or "longer than the limit" in stderr, stderr
