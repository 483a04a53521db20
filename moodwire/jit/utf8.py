"""Inline kernels that decode, validate and encode UTF-8."""

import numpy as np

from moodwire.jit.buffers import peek_byte
from moodwire.jit.decorators import ByteArray, inline_kernel

HIGH_SURROGATE_START = 0xD800
LOW_SURROGATE_START = 0xDC00
SURROGATE_END = 0xE000  # Exclusive.
MAX_UNICODE = 0x10FFFF

_MIN_CODE_POINT_BY_WIDTH = np.array([0, 0, 0x80, 0x800, 0x10000])  # A lower value is an overlong encoding.


@inline_kernel
def is_continuation_byte(byte: int) -> bool:
    """Return whether `byte` has the form 10xxxxxx."""
    return byte & 0xC0 == 0x80


@inline_kernel
def is_surrogate(code_point: int) -> bool:
    """Return whether `code_point` is a high or a low UTF-16 surrogate."""
    return HIGH_SURROGATE_START <= code_point < SURROGATE_END


@inline_kernel
def combine_surrogates(high: int, low: int) -> int:
    """Return the code point that the surrogate pair `high`, `low` encodes."""
    return 0x10000 + ((high - HIGH_SURROGATE_START) << 10) + low - LOW_SURROGATE_START


@inline_kernel
def _get_sequence_width(first_byte: int) -> int:
    return 2 if first_byte < 0xE0 else 3 if first_byte < 0xF0 else 4


@inline_kernel
def decode_code_point(data: ByteArray, offset: int, end: int) -> tuple[int, int]:
    """Return the code point at `offset` and the offset after it, or 0 and `offset + 1` if `offset >= end`.

    The sequence is not validated: invalid bytes yield an arbitrary value below 2**21. No byte from `end` on is read.
    """
    code_point = peek_byte(data, offset, end)
    next_offset = offset + 1
    if code_point >= 0x80:
        width = _get_sequence_width(code_point)
        code_point &= 0x7F >> width
        while next_offset < min(offset + width, end):
            code_point = code_point << 6 | peek_byte(data, next_offset, end) & 0x3F
            next_offset += 1
    return code_point, next_offset


@inline_kernel
def skip_multibyte_sequence(data: ByteArray, offset: int, end: int) -> int:
    """Validate the non-ASCII sequence at `offset`. Return the offset after it, or `end + 1` if it is invalid."""
    first_byte = peek_byte(data, offset, end)
    width = _get_sequence_width(first_byte)
    code_point = first_byte & 0x7F >> width
    is_well_formed = 0xC0 <= first_byte < 0xF8
    for index in range(offset + 1, offset + width):
        byte = peek_byte(data, index, end)
        code_point = code_point << 6 | byte & 0x3F
        is_well_formed = is_well_formed and is_continuation_byte(byte)
    is_in_range = _MIN_CODE_POINT_BY_WIDTH[width] <= code_point <= MAX_UNICODE
    return offset + width if is_well_formed and is_in_range and not is_surrogate(code_point) else end + 1


@inline_kernel
def write_code_point(output: ByteArray, offset: int, code_point: int) -> int:
    """Encode `code_point` in 1 to 4 bytes at `offset`, and return the offset after them."""
    width = 1 if code_point < 0x80 else 2 if code_point < 0x800 else 3 if code_point < 0x10000 else 4
    for index in range(offset + width - 1, offset, -1):
        output[index] = 0x80 | code_point & 0x3F
        code_point >>= 6
    output[offset] = code_point if width == 1 else 0xF00 >> width & 0xFF | code_point
    return offset + width
