import subprocess
import sys

import numpy as np
import pytest

from moodwire.inference import event_encoder
from moodwire.jit import buffers
from moodwire.jit.decorators import compute_code_checksum
from moodwire.subjects import term_index
from moodwire.text import characters, scanner


@pytest.mark.parametrize(
    ("kernel", "module", "name", "replacement"),
    [
        (event_encoder._write_events, event_encoder, "DECIMALS", 3),
        (event_encoder._write_events, event_encoder, "UNKNOWN", 4),
        (event_encoder._write_events, event_encoder, "copy_bytes", buffers.read_big_endian),
        (scanner.scan_texts, characters, "IS_EMOTICON_EYES", characters.IS_EMOTICON_NOSE),
        (term_index.find_term_matches, term_index, "MATCH_DTYPE", np.dtype([("text", np.int32)])),
    ],
)
def test_checksum_covers_referenced_globals(monkeypatch, kernel, module, name, replacement):
    checksum = compute_code_checksum.__wrapped__(kernel.py_func)
    assert compute_code_checksum.__wrapped__(kernel.py_func) == checksum
    monkeypatch.setattr(module, name, replacement)
    assert compute_code_checksum.__wrapped__(kernel.py_func) != checksum


SCRIPT = """
import sys
import numpy as np
from moodwire.jit.decorators import kernel

@kernel
def compute_prefix_sums(size):
    return np.cumsum(np.arange(size))

@kernel
def double_number(number):
    return 2 * number

print(compute_prefix_sums(3), double_number(4), "numba.np.linalg" in sys.modules)
"""


def test_cold_start_logs_once_and_warm_start_skips_compiler_import(tmp_path):
    script = tmp_path / "kernels.py"
    script.write_text(SCRIPT)
    first_run, second_run = (subprocess.run([sys.executable, script], capture_output=True, text=True) for _ in range(2))
    assert (first_run.stdout, first_run.stderr.count("Compiling")) == ("[0 1 3] 8 True\n", 1)
    assert (second_run.stdout, second_run.stderr) == ("[0 1 3] 8 False\n", "")


CONCURRENT_SCRIPT = """
import time
from numba.core import event
from moodwire.jit.decorators import inline_kernel, kernel

@inline_kernel
def multiply_numbers(number, factor=2):
    return factor * number

@kernel
def scale_number(number):
    return multiply_numbers(number) + multiply_numbers(number, factor=10)

class SlowCompilation(event.Listener):
    def on_start(self, _):
        print("compiled")
        time.sleep(1)

    def on_end(self, _):
        pass

event.register("numba:compile", SlowCompilation())
print("ready", flush=True)
input()
print(scale_number(4))
"""


def test_concurrent_processes_compile_a_kernel_once(tmp_path):
    script = tmp_path / "kernels.py"
    script.write_text(CONCURRENT_SCRIPT)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, script], **pipes) for _ in range(2)]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 2
    for process in processes:
        print(file=process.stdin, flush=True)
    assert sorted(process.communicate()[0] for process in processes) == ["48\n", "compiled\n48\n"]
