"""Character classification, normalization and word hashing for the n-gram scanner.

The code point ranges are hard-coded, because `unicodedata` changes with the Python version and tokens must not.
"""

import string

import numpy as np
from numpy.typing import NDArray

from moodwire.jit.buffers import peek_byte, read_uint64_little_endian
from moodwire.jit.decorators import ByteArray, inline_kernel
from moodwire.jit.intrinsics import trailing_zeros
from moodwire.jit.utf8 import decode_code_point
from moodwire.text.features import IS_WORD

# Character kinds. `kind <= DIGIT` tests for an alphanumeric character.
LETTER, DIGIT, WHITESPACE, PUNCTUATION, EMOJI, IDEOGRAPH = range(6)
KIND_BITS = 3
_KIND_MASK = (1 << KIND_BITS) - 1
MAX_CODE_POINT = 0x1FFFF  # Higher code points are clamped to this.

# Inclusive ranges. A later range overrides an earlier one, and all other code points are letters.
_RANGES_BY_KIND = {
    PUNCTUATION: [(0x21, 0x7E), (0xA1, 0xBF), (0xD7, 0xD7), (0xF7, 0xF7), (0x60C, 0x60C), (0x61F, 0x61F),
                  (0x964, 0x965), (0x2010, 0x2BFF), (0x2E00, 0x2E7F), (0x3001, 0x303F), (0xE000, 0xF8FF),
                  (0xFE10, 0xFE6F), (0xFF5F, 0xFF65)],
    LETTER: [(0x41, 0x5A), (0x61, 0x7A)],
    DIGIT: [(0x30, 0x39)],
    EMOJI: [(0x231A, 0x23FF), (0x2600, 0x27BF), (0x2B50, 0x2B55), (0x1F000, 0x1FAFF)],
    # Scripts without spaces between words. Each character is a token.
    IDEOGRAPH: [(0xE00, 0xEFF), (0x3040, 0x30FF), (0x3400, 0x9FFF), (0xF900, 0xFAFF)],
    # Includes controls, joiners, variation selectors and skin tones, so that an emoji's variants have the same token.
    WHITESPACE: [(0, 0x20), (0x7F, 0xA0), (0x2000, 0x200F), (0x2028, 0x202F), (0x205F, 0x206F), (0x20E3, 0x20E3),
                 (0x3000, 0x3000), (0xFE00, 0xFE0F), (0xFEFF, 0xFEFF), (0xFFF0, 0xFFFF), (0x1F3FB, 0x1F3FF),
                 (MAX_CODE_POINT, MAX_CODE_POINT)],
}  # fmt: skip
_CASED_CODE_POINTS = [*range(0x180), *range(0x386, 0x3AC), *range(0x400, 0x500), *range(0x1E00, 0x1F00)]
_VARIANTS_BY_CHARACTER = {"'": "’‘`´ʼ", '"': "“”„", "-": "‐‑–—", "σ": "ς"}
_FULL_WIDTH_OFFSET = 0xFEE0


def _build_character_table() -> NDArray[np.int32]:
    """Return `normalized_code_point << KIND_BITS | kind` for each code point up to MAX_CODE_POINT."""
    kinds = np.full(MAX_CODE_POINT + 1, LETTER, np.int32)
    for kind, ranges in _RANGES_BY_KIND.items():
        for first, last in ranges:
            kinds[first : last + 1] = kind
    normalized = np.arange(MAX_CODE_POINT + 1, dtype=np.int32)
    normalized[_CASED_CODE_POINTS] = [ord(chr(code_point).lower()[0]) for code_point in _CASED_CODE_POINTS]
    for character, variants in _VARIANTS_BY_CHARACTER.items():
        normalized[[ord(variant) for variant in variants]] = ord(character)
    for character in string.ascii_letters + string.digits + string.punctuation:
        normalized[ord(character) + _FULL_WIDTH_OFFSET] = normalized[ord(character)]
    return normalized << KIND_BITS | kinds[normalized]


def build_byte_mask(characters: str) -> NDArray[np.bool_]:
    """Return a lookup table of 256 flags that are true for the bytes of `characters`."""
    return np.isin(np.arange(256), list(characters.encode()))


CHARACTER_TABLE = _build_character_table()

IS_ALPHANUMERIC = build_byte_mask(string.ascii_letters + string.digits)
IS_HANDLE_CHARACTER = build_byte_mask(string.ascii_letters + string.digits + "_")
IS_LOWERCASE = build_byte_mask(string.ascii_lowercase)
IS_UPPERCASE = build_byte_mask(string.ascii_uppercase)
IS_EMOTICON_EYES = build_byte_mask(":;=")
IS_EMOTICON_NOSE = build_byte_mask("-'^")
IS_BRACKET = build_byte_mask("()[]")
IS_EMOTICON_MOUTH = build_byte_mask("()[]DdPpOoSs/\\|*3@$")

SPACE_BYTE, _APOSTROPHE, _SLASH = b" '/"
LOWERCASE_BIT = 0x20  # Setting it converts an ASCII letter to lower case.

HASH_SEED = np.uint64(0x243F6A8885A308D3)
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_HALF_WIDTH = np.uint64(32)
_FLAG_BITS = np.uint64(2)
_NO_FLAGS = np.uint64(0)

# A block is 8 bytes in one integer, so that one operation tests all of them (SWAR).
_BLOCK_BYTES = 8
LOOKAHEAD_BYTES = _BLOCK_BYTES + 2  # The padding that `hash_word` requires after the end of a text.
_EACH_BYTE = 0x0101010101010101
_HIGH_BITS = np.uint64(0x80 * _EACH_BYTE)
_LOW_BITS = np.uint64(0x7F * _EACH_BYTE)
_LOWERCASE_BITS = np.uint64(LOWERCASE_BIT * _EACH_BYTE)
_CARRY_FROM_A = np.uint64((0x80 - ord("a")) * _EACH_BYTE)  # Adding it sets the high bit of each byte >= "a".
_CARRY_ABOVE_Z = np.uint64((0x7F - ord("z")) * _EACH_BYTE)  # Adding it sets the high bit of each byte > "z".
_PREFIX_MASKS = np.array([(1 << 8 * byte_count) - 1 for byte_count in range(_BLOCK_BYTES + 1)], np.uint64)


@inline_kernel
def get_byte_or_space(data: ByteArray, offset: int, end: int) -> int:
    """Return `data[offset]`, or a space if `offset >= end`."""
    return peek_byte(data, offset, end, SPACE_BYTE)


@inline_kernel
def read_normalized_character(data: ByteArray, offset: int, end: int) -> tuple[int, int, int]:
    """Return the normalized code point at `offset`, its kind, and the offset after it.

    Normalization maps upper case, full-width forms and typographic variants. From `end` on, the result is a space.
    """
    code_point = get_byte_or_space(data, offset, end)
    next_offset = offset + 1
    if code_point >= 0x80:
        code_point, next_offset = decode_code_point(data, offset, end)
        code_point = min(code_point, MAX_CODE_POINT)
    entry = CHARACTER_TABLE[np.uint64(code_point)]
    return entry >> KIND_BITS, entry & _KIND_MASK, next_offset


@inline_kernel
def _mix_hash(state: np.uint64) -> np.uint64:
    product = state * _HASH_MULTIPLIER
    return product ^ product >> _HALF_WIDTH


@inline_kernel
def update_hash(state: np.uint64, code_point: int) -> np.uint64:
    """Return the hash state after one more character. The initial state is HASH_SEED."""
    return _mix_hash(state ^ np.uint64(code_point))


@inline_kernel
def finalize_hash(state: np.uint64, flags: np.uint64) -> np.uint64:
    """Convert a hash state to a token, whose two lowest bits are `flags`."""
    return (_mix_hash(state) * _HASH_MULTIPLIER) >> _FLAG_BITS << _FLAG_BITS | flags


@inline_kernel
def hash_word(data: ByteArray, start: int, end: int) -> tuple[np.uint64, int]:
    """Return the token of the word at `start`, and the offset after it.

    A word consists of letters and digits, and may contain an apostrophe between letters ("don't") or a slash between
    digits ("9/10"). A run of one letter is hashed as two. `data` must extend LOOKAHEAD_BYTES past `end`.
    """
    state = HASH_SEED
    offset = start
    while True:  # Most words end within this loop, which has no branch per letter to mispredict.
        block, block_length = _read_ascii_letters(data, offset, end)
        state ^= block
        offset += block_length
        if block_length < _BLOCK_BYTES:
            break
        state = _mix_hash(state)
    flags = IS_WORD if offset > start else _NO_FLAGS
    previous_kind = LETTER if offset > start else WHITESPACE
    previous = second_previous = 0
    while get_byte_or_space(data, offset, end) != SPACE_BYTE:
        code_point, kind, next_offset = read_normalized_character(data, offset, end)
        if kind > DIGIT:
            joined_kind = LETTER if code_point == _APOSTROPHE else DIGIT if code_point == _SLASH else PUNCTUATION
            if joined_kind != previous_kind or read_normalized_character(data, next_offset, end)[1] != joined_kind:
                break
        if not (code_point == previous == second_previous and kind == LETTER):
            state, block_length = _append_character(state, block_length, code_point)
        flags |= np.uint64(kind != DIGIT)
        offset = next_offset
        second_previous = previous
        previous = code_point
        previous_kind = kind
    return finalize_hash(state, flags), offset


@inline_kernel
def _read_lowercase_block(data: ByteArray, offset: int) -> np.uint64:
    return read_uint64_little_endian(data, offset) | _LOWERCASE_BITS


@inline_kernel
def _read_ascii_letters(data: ByteArray, offset: int, end: int) -> tuple[np.uint64, int]:
    """Return up to 8 ASCII letters as a lowercase block, and their count. Stop before a run of three equal letters."""
    block = _read_lowercase_block(data, offset)
    # `is_letter` and `starts_no_run` are flags in the high bit of each byte.
    is_letter = ((block & _LOW_BITS) + _CARRY_FROM_A) & ~((block & _LOW_BITS) + _CARRY_ABOVE_Z) & ~block
    differences = (block ^ _read_lowercase_block(data, offset + 1)) | (block ^ _read_lowercase_block(data, offset + 2))
    starts_no_run = ((differences & _LOW_BITS) + _LOW_BITS) | differences
    stop_bit = int(np.int64(trailing_zeros(~(is_letter & starts_no_run) & _HIGH_BITS)))
    letter_count = min(stop_bit >> 3, end - offset)
    return block & _PREFIX_MASKS[np.uint64(letter_count)], letter_count


@inline_kernel
def _append_character(state: np.uint64, block_length: int, code_point: int) -> tuple[np.uint64, int]:
    """Hash a character into the current block of `block_length` bytes. Return the new state and block length."""
    if code_point >= 0x80:
        return update_hash(_mix_hash(state), code_point), 0
    state ^= np.uint64(code_point) << np.uint64(8 * block_length)
    return (state, block_length + 1) if block_length + 1 < _BLOCK_BYTES else (_mix_hash(state), 0)
