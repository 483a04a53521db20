"""Inline kernels that read and write byte buffers. None checks bounds against the buffer's length."""

import numpy as np

from moodwire.jit.decorators import ByteArray, inline_kernel


@inline_kernel
def peek_byte(data: ByteArray, offset: int, end: int, default: int = 0) -> int:
    """Return `data[offset]` as a signed 64-bit integer, or `default` if `offset >= end`."""
    return int(np.int64(data[np.uint64(offset)])) if offset < end else default


@inline_kernel
def read_big_endian(data: ByteArray, offset: int, width: int) -> int:
    """Return the big-endian integer in the `width` bytes from `offset`."""
    number = 0
    for index in range(offset, offset + width):
        number = number << 8 | data[index]
    return number


@inline_kernel
def read_uint64_little_endian(data: ByteArray, offset: int) -> np.uint64:
    """Return the little-endian integer in the 8 bytes from `offset`."""
    number = np.uint64(0)
    for index in range(8):  # The compiler reduces this loop to one load.
        number |= np.uint64(data[np.uint64(offset + index)]) << np.uint64(8 * index)
    return number


@inline_kernel
def copy_bytes(output: ByteArray, output_offset: int, data: ByteArray, start: int, length: int) -> int:
    """Copy `data[start : start + length]` to `output`, and return the output offset after the copy.

    A negative `length`, as of a null item, copies nothing.
    """
    for index in range(length):
        # Unsigned indexes need no wraparound check, which lets the compiler vectorize the loop.
        output[np.uint64(output_offset + index)] = data[np.uint64(start + index)]
    return output_offset + max(length, 0)


@inline_kernel
def contains_byte(data: ByteArray, start: int, end: int, byte: int) -> bool:
    """Return whether `byte` occurs in `data[start:end]`."""
    is_present = False
    for offset in range(start, end):  # Without an early exit, the compiler vectorizes the loop.
        is_present |= data[np.uint64(offset)] == byte
    return is_present


@inline_kernel
def is_byte_range_equal(data: ByteArray, start: int, other: ByteArray, other_start: int, length: int) -> bool:
    """Return whether `length` bytes of `data` from `start` equal those of `other` from `other_start`."""
    index = 0
    while index < length and data[np.uint64(start + index)] == other[np.uint64(other_start + index)]:
        index += 1
    return index == length
