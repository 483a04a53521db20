"""Converts a file's bytes to UTF-8 chunks, lines or text."""

import codecs
import io
import math
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, tee

from moodwire.errors import ConfigurationError, InputError, format_parameter
from moodwire.files.input_file import MAX_LINE_BYTES, InputFile, InputPath, open_files, prefix_errors_with_path

SAMPLE_BYTES = 16 << 10
MAX_SAMPLED_CHUNKS = 16
# chardet misdetects more files if it may choose among all the encodings that it supports. It reads UTF-8 with an
# invalid byte in the sample as a single-byte code page, whose mojibake text normalization repairs.
CANDIDATE_ENCODINGS = ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
CANDIDATE_ENCODINGS += ["latin-1", "cp874", "cp932", "gb18030", "cp949", "big5hkscs"]
CANDIDATE_ENCODINGS += [f"cp{number}" for number in range(1250, 1258)]
_ASCII_RUN = re.compile(rb"([\0-\x7f]{64})(?:[\0-\x7f]{64})++")  # A multiple of 4 keeps UTF-16 and UTF-32 aligned.


class DecodingError(InputError):
    """The bytes that `error` reports, after `previous_line_count` lines, are invalid in the file's encoding."""

    def __init__(self, error: UnicodeDecodeError, encoding: str, previous_line_count: int = 0) -> None:
        line_number = previous_line_count + error.object.count(b"\n", 0, error.start) + 1
        super().__init__(
            f"line {line_number:,} is not valid {encoding} (byte 0x{error.object[error.start]:02x})",
            hint=f"correct that line, or specify the file's encoding with {format_parameter('encoding')}",
        )


class Utf8Transcoder:
    """Converts each pass over `file` from `encoding`, or else from the detected one, to UTF-8 without a BOM."""

    def __init__(self, file: InputFile, encoding: str | None) -> None:
        try:
            "".encode(encoding or "utf-8")  # Also rejects codecs that are not text encodings.
        except LookupError:
            raise ConfigurationError(
                f"unknown {format_parameter('encoding')} {encoding!r}",
                hint="expected a text codec such as utf-8 or cp1251",
            ) from None
        self._file = file
        self._encoding = encoding

    def __call__(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """Yield the converted `chunks`. UTF-8 is not validated, so that a reader can reject a single message."""
        line_count = 0
        chunks = chain([next(chunks, b"").removeprefix(codecs.BOM_UTF8)], chunks)
        for chunk in chunks:
            if self._encoding or not chunk.isascii() or (not line_count and b"\0" in chunk[:2]):
                chunks = chain([chunk], chunks)
                break
            line_count += chunk.count(b"\n")
            yield chunk  # ASCII needs no encoding, and is no evidence of one.
        else:
            return
        if not self._encoding:
            chunks, lookahead = tee(chunks)
            self._encoding = self._detect_encoding(islice(lookahead, MAX_SAMPLED_CHUNKS))
            del lookahead  # Otherwise `tee` retains every chunk.
        if codecs.lookup(self._encoding).name.startswith("utf-8"):
            yield from chunks
            return
        try:
            for text in codecs.iterdecode(chunks, self._encoding):
                yield (text if line_count else text.removeprefix("\ufeff")).encode()
                line_count += text.count("\n")
        except UnicodeDecodeError as error:
            raise DecodingError(error, self._encoding, line_count) from None

    def _detect_encoding(self, chunks: Iterable[bytes]) -> str:
        import chardet  # Imported lazily, because an ASCII file does not need it.

        sample = b""
        for chunk in chunks:
            sample += _ASCII_RUN.sub(rb"\1", chunk)
            # A pipe may be idle after this chunk, so wait only for the rest of a character.
            if len(sample) > SAMPLE_BYTES or (self._file.is_pipe and chunk[-1:].isascii()):
                break
        if b"\0" in sample:  # chardet recognizes UTF-32 only from complete characters.
            sample = sample[: len(sample) // 4 * 4]
        result = chardet.detect(
            sample, max_bytes=SAMPLE_BYTES, include_encodings=CANDIDATE_ENCODINGS, compat_names=False
        )
        hint = f"specify its encoding with {format_parameter('encoding')}"
        if not (encoding := result["encoding"]):
            raise InputError("it is not text in a known encoding", hint=hint)
        if not encoding.startswith("utf"):
            self._file.warn_once(f"it is not valid UTF-8, and is read as {encoding}; if that is incorrect, {hint}")
        return encoding


def iter_complete_lines(chunks: Iterable[bytes], skipped_line_count: int = 0) -> Iterator[bytes]:
    """Regroup `chunks` so that each but the last ends with a newline, and omit the first `skipped_line_count` lines."""
    for line_count, chunk in _iter_numbered_lines(chunks):
        remaining_count = skipped_line_count - line_count
        yield b"".join(io.BytesIO(chunk).readlines()[remaining_count:]) if remaining_count > 0 else chunk


def _iter_numbered_lines(chunks: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yield each chunk of complete lines with the number of lines before it. Reject a line above MAX_LINE_BYTES."""
    partial_line = bytearray()
    line_count = 0
    for chunk in chunks:
        complete_lines, newline, remainder = chunk.rpartition(b"\n")
        if len(partial_line) + (chunk.find(newline) if newline else len(chunk)) > MAX_LINE_BYTES:
            raise InputError(f"line {line_count + 1:,} is longer than the limit of {MAX_LINE_BYTES >> 20} MiB")
        if newline:
            yield line_count, b"".join((partial_line, complete_lines, newline))
            partial_line = bytearray()
            line_count += len(chunk) - len(chunk.replace(newline, b""))  # Several times as fast as bytes.count.
        partial_line += remainder
    if partial_line:
        yield line_count, bytes(partial_line)


def decode_lines(chunks: Iterable[bytes]) -> Iterator[str]:
    """Decode UTF-8 `chunks` to strings of complete lines. Raise DecodingError at an invalid line."""
    for line_count, lines in _iter_numbered_lines(chunks):
        try:
            yield lines.decode()
        except UnicodeDecodeError as error:
            raise DecodingError(error, "utf-8", line_count) from None


def read_text(source: InputPath, max_bytes: float = math.inf) -> str:
    """Read all of a small file, such as a word list. `max_bytes` limits its size as decompressed UTF-8."""
    content = bytearray()
    for file in open_files(source):
        with prefix_errors_with_path(file.source):
            content += b"\n" if content else b""
            for lines in decode_lines(Utf8Transcoder(file, None)(file.iter_chunks())):
                content += lines.encode()
                if len(content) > max_bytes:
                    raise InputError(f"it exceeds the size limit of {max_bytes / (1 << 20):g} MiB")
    return content.decode()
