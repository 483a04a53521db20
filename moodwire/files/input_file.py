"""Reads a file, a pipe or a directory of files as chunks of bytes, decompressing gzip, zstd, bzip2 and xz."""

import bz2
import io
import logging
import lzma
import re
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import ExitStack, contextmanager, nullcontext
from enum import StrEnum, auto
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, cast

from moodwire.errors import InputError, MoodwireError

type InputPath = Path | str  # "-" is standard input.

CHUNK_BYTES = 1 << 20
COMPRESSED_CHUNK_BYTES = 256 << 10
HEAD_BYTES = 64 << 10
MAX_LINE_BYTES = 16 << 20
# Text has a compression ratio of about 3, and the most verbose JSON about 30.
MAX_COMPRESSION_RATIO = 200
RATIO_CHECK_MIN_BYTES = 64 << 20
COMPRESSION_SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz")
# Hidden files, spreadsheets' lock files and Spark's marker files.
_IGNORED_NAME_PREFIXES = (".", "~$", "_SUCCESS", "_metadata", "_common_metadata", "_committed", "_started")
_ZSTD_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # Reddit's dumps need this window.
# Each codec's magic number, as a pattern, and its decompressor.
_CODECS: dict[str, tuple[bytes, Callable[[], Any]]] = {
    "gzip": (rb"\x1f\x8b", partial(zlib.decompressobj, wbits=16 + zlib.MAX_WBITS)),
    "zstd": (rb"\x28\xb5\x2f\xfd|[P-_]\x2a\x4d\x18", partial(zstd.ZstdDecompressor, options=_ZSTD_OPTIONS)),
    "bzip2": (rb"BZh[1-9](?:1AY&SY|\x17rE8P)", bz2.BZ2Decompressor),
    "xz": (rb"\xfd7zXZ\0", lzma.LZMADecompressor),
}

log = logging.getLogger(__name__)


class PositionUnit(StrEnum):
    """What a position in a file counts."""

    LINE = auto()
    MESSAGE = auto()
    ROW = auto()


class InputFile:
    """The decompressed bytes of one file or pipe.

    Attributes:
        source: The path, or "-" for standard input.
        name: A short name that is unique within the input directory.
        is_pipe: Whether the content can be read only once.
        head: The first chunks, which include the end of a non-blank line if there is one within MAX_LINE_BYTES.
        position_unit: Set by the reader of the file's format.
        progress: The fraction of the file that has been read. It is 0 for a pipe.
    """

    def __init__(self, source: InputPath, name: str, exit_stack: ExitStack, warning_keys: set[str]) -> None:
        """Read the head. `exit_stack` owns temporary files, and a directory's files share `warning_keys`."""
        self.source = source
        self.name = name
        self.position_unit = PositionUnit.LINE
        self.progress = 0.0
        self._exit_stack = exit_stack
        self._warning_keys = warning_keys
        self._path = Path(source)
        self.is_pipe = _is_stdin(source) or not self._path.is_file()
        self._codec_name: str | None = None
        self._transcode: Callable[[Iterator[bytes]], Iterator[bytes]] = iter
        self._remaining_chunks = self._read_chunks()
        self.head = _read_head(self._remaining_chunks, min_bytes=0 if self.is_pipe else HEAD_BYTES)

    def iter_chunks(self) -> Iterator[bytes]:
        """Iterate over the content from its start. A pipe allows only one pass, until `spool_to_disk` is called."""
        if self.is_pipe:
            return chain([self.head], self._remaining_chunks)
        chunks = self._read_chunks()
        return self._transcode(chain([_read_head(chunks, min_bytes=0)], chunks))

    def iter_line_chunks(self) -> Iterator[bytes]:
        """Like `iter_chunks`, but if the first line ends with a bare carriage return, convert all to newlines."""
        if not re.match(rb"[^\r\n]*+\r++(?!\n)", self.head):
            return self.iter_chunks()
        return (chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n") for chunk in self.iter_chunks())

    def set_transcoder(self, transcode: Callable[[Iterator[bytes]], Iterator[bytes]]) -> None:
        """Apply `transcode` to `head` and to all later passes."""
        self._remaining_chunks = transcode(chain([self.head], self._remaining_chunks))
        self._transcode = iter if self.is_pipe else transcode  # A pipe's spool file is already converted.
        self.head = _read_head(self._remaining_chunks, min_bytes=0 if self.is_pipe else HEAD_BYTES)

    def spool_to_disk(self) -> None:
        """Copy the decompressed content to a temporary file, from which all later reads are served."""
        spool_file = self._exit_stack.enter_context(tempfile.NamedTemporaryFile(prefix="moodwire-"))  # noqa: SIM115
        spool_file.writelines(self.iter_chunks())
        spool_file.flush()
        self._path = Path(spool_file.name)
        self.is_pipe = False

    def get_seekable_path(self) -> Path:
        """Return the path of an uncompressed regular file with the content, for formats that need random access."""
        if self.is_pipe or self._codec_name:
            self.spool_to_disk()
        return self._path

    def warn_once(self, message: str, key: str | None = None) -> None:
        """Log a warning, unless this file has already logged one with the same `key` (by default, `message`)."""
        self.warn_once_per_directory(message, f"{self.source}: {key or message}")

    def warn_once_per_directory(self, message: str, key: str | None = None) -> None:
        """Log a warning, unless a file of the directory has logged one with the same `key` (by default, `message`)."""
        key = key or message
        if key not in self._warning_keys:
            self._warning_keys.add(key)
            log.warning("%s: %s", format_input_name(self.source), message)

    def _read_chunks(self) -> Iterator[bytes]:
        reads_stdin = self.is_pipe and _is_stdin(self.source)
        with nullcontext(cast(io.BufferedReader, sys.stdin.buffer)) if reads_stdin else self._path.open("rb") as stream:
            file_size = 0 if self.is_pipe else self._path.stat().st_size
            prefix = stream.peek(16)
            name = self._codec_name = next((name for name in _CODECS if re.match(_CODECS[name][0], prefix)), None)
            chunks = _decompress(stream, name) if name else iter(lambda: stream.read1(CHUNK_BYTES), b"")
            for chunk in chunks:
                self.progress = stream.tell() / file_size if file_size else 0.0
                yield chunk


def open_files(source: InputPath) -> Iterator[InputFile]:
    """Yield the file `source`, or a directory's files in name order. Each is closed when the iterator advances."""
    directory = Path(source) if not _is_stdin(source) and Path(source).is_dir() else None
    with prefix_errors_with_path(source):
        paths = list(_iter_data_files(directory)) if directory else [source]
    if not paths:
        raise InputError(f"{source}: the directory contains no file with data")
    warning_keys: set[str] = set()
    for path in paths:
        with ExitStack() as exit_stack:
            with prefix_errors_with_path(path):
                file = InputFile(path, _get_short_name(path, directory), exit_stack, warning_keys)
            yield file


@contextmanager
def prefix_errors_with_path(source: InputPath) -> Iterator[None]:
    """Add `source` to the message of a MoodwireError, and convert OSError and MemoryError to InputError."""
    try:
        yield
    except MoodwireError as error:
        error.add_context(format_input_name(source))
        raise
    except OSError as error:
        raise InputError(f"{error.filename or format_input_name(source)}: {error.strerror or error}") from error
    except MemoryError:
        raise InputError(f"{format_input_name(source)}: there is not enough memory to read it") from None


def format_input_name(source: InputPath) -> str:
    """Return how messages refer to `source`."""
    return "standard input" if _is_stdin(source) else str(source)


def _is_stdin(source: InputPath) -> bool:
    return str(source) == "-"


def _get_short_name(path: InputPath, directory: Path | None) -> str:
    if _is_stdin(path) and not directory:
        return "stdin"
    name = Path(path).relative_to(directory).as_posix() if directory else Path(path).name
    return name.encode(errors="replace").decode()  # A file name need not be valid UTF-8.


def _read_head(chunks: Iterator[bytes], min_bytes: int) -> bytes:
    """Consume and join chunks until they have `min_bytes` and the end of a non-blank line, or exceed the line limit."""
    head = bytearray()
    has_content = has_complete_line = False
    for chunk in chunks:
        head += chunk
        content = chunk if has_content else chunk.lstrip()
        has_content = has_content or bool(content)
        has_complete_line = has_complete_line or b"\n" in content or b"\r" in content
        if (has_complete_line and len(head) >= min_bytes) or len(head) > MAX_LINE_BYTES:
            break
    return bytes(head)


def _iter_data_files(directory: Path) -> Iterator[Path]:
    """Yield the non-empty data files under `directory`, in natural order (part-2 before part-10).

    It recurses, except into symbolic links, which may form a cycle, and into metadata such as `_delta_log`.
    """
    for path in sorted(directory.iterdir(), key=_get_natural_sort_key):
        if path.name.startswith(_IGNORED_NAME_PREFIXES):
            continue
        if path.is_dir() and path.is_symlink():
            log.warning("%s is skipped: it is a symbolic link to a directory", path)
        elif path.is_dir() and path.name.startswith("_") and "=" not in path.name:  # `_day=1` is a partition.
            log.warning("%s is skipped: a directory whose name starts with _ contains metadata", path)
        elif path.is_dir():
            yield from _iter_data_files(path)
        elif path.is_file() and path.stat().st_size:
            yield path


def _get_natural_sort_key(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name)


def _decompress(stream: io.BufferedReader, codec_name: str) -> Iterator[bytes]:
    """Decompress all concatenated streams. `bz2.open` and `lzma.open` would ignore a corrupt one after the first."""
    _, create_decompressor = _CODECS[codec_name]
    decompressor = create_decompressor()
    compressed_bytes = decompressed_bytes = 0
    try:
        while data := stream.read(COMPRESSED_CHUNK_BYTES):
            compressed_bytes += len(data)
            output = bytearray()
            while True:
                if decompressor.eof:
                    if not (data := data.lstrip(b"\0")):  # Zero bytes pad a stream.
                        break
                    decompressor = create_decompressor()
                chunk = decompressor.decompress(data, CHUNK_BYTES)
                data = decompressor.unused_data if decompressor.eof else getattr(decompressor, "unconsumed_tail", b"")
                if not (chunk or decompressor.eof):
                    break
                decompressed_bytes += len(chunk)
                check_compression_ratio(decompressed_bytes, compressed_bytes)
                output += chunk
                if len(output) >= CHUNK_BYTES:
                    yield bytes(output)
                    output.clear()
            if output:
                yield bytes(output)
        if not decompressor.eof:
            raise EOFError("the file ends inside a compressed stream")
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        if "not enough memory" in str(error):  # zstd cannot allocate its window.
            raise MemoryError from error
        raise InputError(f"the {codec_name} data is truncated or corrupt ({error})") from error


def check_compression_ratio(decompressed_bytes: int, compressed_bytes: int) -> None:
    """Reject a decompression bomb: output above both RATIO_CHECK_MIN_BYTES and MAX_COMPRESSION_RATIO."""
    if decompressed_bytes > max(RATIO_CHECK_MIN_BYTES, MAX_COMPRESSION_RATIO * compressed_bytes):
        raise InputError(
            f"it decompresses to more than {MAX_COMPRESSION_RATIO} times its size "
            f"({compressed_bytes:,} bytes to {decompressed_bytes:,})",
            hint="if the file is trusted, decompress it first",
        )
