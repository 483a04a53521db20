"""Kernels that validate and skip JSON tokens, and unescape JSON strings.

A `skip_*` kernel starts at `data[offset]`, in a message that ends before `end`, and returns the offset after the token.
The result exceeds `end` if the token is invalid, or if only `MessageParser` can validate it: a number that may overflow
a float, or very deep nesting. An `offset` beyond `end` is allowed, so a caller can check once after several calls.

A kernel that takes a `window` also returns the current one, which the next call must get, at no lower an offset.
"""

import numpy as np

from moodwire.jit.buffers import copy_bytes, peek_byte
from moodwire.jit.decorators import ByteArray, inline_kernel
from moodwire.jit.intrinsics import VECTOR_BYTES, find_special_string_bytes, trailing_zeros
from moodwire.jit.utf8 import (
    HIGH_SURROGATE_START,
    LOW_SURROGATE_START,
    SURROGATE_END,
    combine_surrogates,
    skip_multibyte_sequence,
    write_code_point,
)

QUOTE, BACKSLASH, SPACE, COMMA, COLON = b'"\\ ,:'
OPEN_BRACE, CLOSE_BRACE, OPEN_BRACKET, CLOSE_BRACKET = b"{}[]"
ZERO, NINE, _MINUS, _PLUS, _DECIMAL_POINT = b"09-+."
_WHITESPACE_BYTES = tuple(b" \n\t\r")
NULL_INITIAL, _LOWERCASE_E, _LOWERCASE_U = b"neu"
_LOWERCASE_BIT = 0x20

# The first four bytes of each keyword, as a big-endian integer.
_NULL_PREFIX = int.from_bytes(b"null")
_TRUE_PREFIX = int.from_bytes(b"true")
_FALSE_PREFIX = int.from_bytes(b"fals")

# The start of the last _WINDOW_BYTES bytes that were searched, and a bit for each special byte among them. Reusing it
# for the next strings is much faster than a vector comparison for each, which has a latency of about 20 cycles.
type Window = tuple[int, int]
_WINDOW_BYTES = 2 * VECTOR_BYTES
EMPTY_WINDOW = (-_WINDOW_BYTES, 0)

_MAX_NUMBER_LENGTH = 64
_MAX_EXPONENT_DIGITS = 2
_MAX_NESTING_DEPTH = 60

# Lookup tables, indexed by byte.
_INVALID_HEX_DIGIT = -(2**20)  # Makes a four-digit number negative, in any position.
_HEX_DIGIT_VALUES = np.full(256, _INVALID_HEX_DIGIT)
_HEX_DIGIT_VALUES[list(b"0123456789abcdef")] = range(16)
_HEX_DIGIT_VALUES[list(b"0123456789ABCDEF")] = range(16)
_SHORT_ESCAPE_VALUES = np.zeros(256, np.uint8)
_SHORT_ESCAPE_VALUES[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_IS_UNESCAPED_ASCII = np.array([SPACE <= byte < 0x80 and byte not in (QUOTE, BACKSLASH) for byte in range(256)])


@inline_kernel
def skip_whitespace(data: ByteArray, offset: int, end: int) -> int:
    """Skip zero or more whitespace bytes."""
    while peek_byte(data, offset, end) <= SPACE and peek_byte(data, offset, end) in _WHITESPACE_BYTES:
        offset += 1
    return offset


@inline_kernel
def skip_colon(data: ByteArray, offset: int, end: int) -> int:
    """Skip a colon and the whitespace around it."""
    while peek_byte(data, offset, end) != COLON:
        if peek_byte(data, offset, end) not in _WHITESPACE_BYTES:
            return end + 1
        offset += 1
    return skip_whitespace(data, offset + 1, end)


@inline_kernel
def skip_digits(data: ByteArray, offset: int, end: int) -> int:
    """Skip one or more decimal digits."""
    start = offset
    while ZERO <= peek_byte(data, offset, end) <= NINE:
        offset += 1
    return offset if offset > start else end + 1


@inline_kernel
def skip_string(data: ByteArray, offset: int, end: int, window: Window) -> tuple[int, bool, Window]:
    """Skip the string whose first quote is `data[offset]`. The second result is whether it contains an escape."""
    offset += 1
    has_escape = False
    while True:
        offset, window = _find_special_byte(data, offset, end, window)
        byte = peek_byte(data, offset, end)
        if byte == QUOTE:
            return offset + 1, has_escape, window
        if byte == BACKSLASH:
            offset = _read_escape(data, offset, end)[1]
            has_escape = True
        elif byte >= 0x80:
            offset = skip_multibyte_sequence(data, offset, end)
        else:
            return end + 1, has_escape, window


@inline_kernel
def skip_value(data: ByteArray, offset: int, end: int, window: Window) -> tuple[int, Window]:
    """Skip any JSON value, including the values nested in it."""
    container_stack = 1  # A stack of bits below a leading 1: 1 for each open object, and 0 for each open array.
    while True:
        if container_stack & 1 and container_stack > 1:
            if peek_byte(data, offset, end) != QUOTE:
                return end + 1, window
            offset, _, window = skip_string(data, offset, end, window)
            offset = skip_colon(data, offset, end)
        byte = peek_byte(data, offset, end)
        if byte == QUOTE:
            offset, _, window = skip_string(data, offset, end, window)
        elif byte in (OPEN_BRACE, OPEN_BRACKET):
            offset = skip_whitespace(data, offset + 1, end)
            if peek_byte(data, offset, end) != (CLOSE_BRACE if byte == OPEN_BRACE else CLOSE_BRACKET):
                if container_stack >> _MAX_NESTING_DEPTH:
                    return end + 1, window
                container_stack = container_stack << 1 | (byte == OPEN_BRACE)
                continue
            offset += 1
        elif byte > NINE:
            offset = _skip_keyword(data, offset, end)
        else:
            offset = _skip_number(data, offset, end)

        while container_stack > 1 and peek_byte(data, offset, end) != COMMA:
            byte = peek_byte(data, offset, end)
            if byte == (CLOSE_BRACE if container_stack & 1 else CLOSE_BRACKET):
                container_stack >>= 1
            elif byte not in _WHITESPACE_BYTES:
                return end + 1, window
            offset += 1
        if container_stack == 1:
            return offset, window
        offset = skip_whitespace(data, offset + 1, end)


@inline_kernel
def unescape_json_string(output: ByteArray, output_offset: int, data: ByteArray, offset: int, end: int) -> int:
    """Write `data[offset:end]`, the content of a validated string without its quotes, to `output` as UTF-8.

    Return the offset in `output` after the result, which is never longer than the input.
    """
    window = EMPTY_WINDOW
    while offset < end:
        run_end, window = _find_special_byte(data, offset, end, window)
        run_end = min(run_end, end)
        output_offset = copy_bytes(output, output_offset, data, offset, run_end - offset)
        offset = run_end
        while peek_byte(data, offset, end) >= 0x80:
            output[np.uint64(output_offset)] = data[np.uint64(offset)]
            output_offset += 1
            offset += 1
        if peek_byte(data, offset, end) == BACKSLASH:
            code_point, offset = _read_escape(data, offset, end)
            output_offset = write_code_point(output, output_offset, code_point)
    return output_offset


@inline_kernel
def _find_special_byte(data: ByteArray, offset: int, end: int, window: Window) -> tuple[int, Window]:
    """Return the offset of the next quote, backslash, control or non-ASCII byte. It may exceed `end`."""
    window_start, special_bits = window
    remaining_bits = special_bits >> (offset - window_start) if offset - window_start < _WINDOW_BYTES else 0
    while not remaining_bits:
        offset = max(offset, window_start + _WINDOW_BYTES)
        if offset >= end or offset + _WINDOW_BYTES > len(data):
            while _IS_UNESCAPED_ASCII[peek_byte(data, offset, end)]:
                offset += 1
            return offset, (window_start, special_bits)
        window_start = offset
        high_bits = find_special_string_bytes(data, offset + VECTOR_BYTES) << VECTOR_BYTES
        special_bits = remaining_bits = find_special_string_bytes(data, offset) | high_bits
    return offset + int(np.int64(trailing_zeros(remaining_bits))), (window_start, special_bits)


@inline_kernel
def _read_escape(data: ByteArray, offset: int, end: int) -> tuple[int, int]:
    """Return the code point of the escape at `offset`, and the offset after it. An unpaired surrogate is invalid."""
    short_value = _SHORT_ESCAPE_VALUES[peek_byte(data, offset + 1, end)]
    if short_value:
        return int(np.int64(short_value)), offset + 2
    first_unit = _read_code_unit(data, offset, end)
    if 0 <= first_unit < HIGH_SURROGATE_START or first_unit >= SURROGATE_END:
        return first_unit, offset + 6
    second_unit = _read_code_unit(data, offset + 6, end)
    if HIGH_SURROGATE_START <= first_unit < LOW_SURROGATE_START <= second_unit < SURROGATE_END:
        return combine_surrogates(first_unit, second_unit), offset + 12
    return 0, end + 1


@inline_kernel
def _read_code_unit(data: ByteArray, offset: int, end: int) -> int:
    r"""Return the UTF-16 code unit of the `\uXXXX` escape at `offset`, or a negative number if there is none."""
    has_prefix = peek_byte(data, offset, end) == BACKSLASH and peek_byte(data, offset + 1, end) == _LOWERCASE_U
    code_unit = 0 if has_prefix else _INVALID_HEX_DIGIT
    for index in range(offset + 2, offset + 6):
        code_unit = code_unit * 16 + _HEX_DIGIT_VALUES[peek_byte(data, index, end)]
    return code_unit


@inline_kernel
def _skip_keyword(data: ByteArray, offset: int, end: int) -> int:
    """Skip `null`, `true` or `false`."""
    prefix = 0
    for index in range(offset, offset + 4):
        prefix = prefix << 8 | peek_byte(data, index, end)
    if prefix in (_NULL_PREFIX, _TRUE_PREFIX):
        return offset + 4
    return offset + 5 if prefix == _FALSE_PREFIX and peek_byte(data, offset + 4, end) == _LOWERCASE_E else end + 1


@inline_kernel
def _skip_number(data: ByteArray, start: int, end: int) -> int:
    offset = start + (peek_byte(data, start, end) == _MINUS)
    offset = offset + 1 if peek_byte(data, offset, end) == ZERO else skip_digits(data, offset, end)
    if peek_byte(data, offset, end) == _DECIMAL_POINT:
        offset = skip_digits(data, offset + 1, end)
    if peek_byte(data, offset, end) | _LOWERCASE_BIT == _LOWERCASE_E:
        exponent_start = offset + 1 + (peek_byte(data, offset + 1, end) in (_MINUS, _PLUS))
        offset = skip_digits(data, exponent_start, end)
        if offset - exponent_start > _MAX_EXPONENT_DIGITS:
            return end + 1
    return offset if offset - start <= _MAX_NUMBER_LENGTH else end + 1
