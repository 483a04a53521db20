"""Detects and repairs mojibake: UTF-8 that was decoded with a single-byte code page.

A kernel re-encodes a text that is entirely mojibake. ftfy, which is much slower, repairs the other cases.
"""

import re
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from moodwire.jit.buffers import copy_bytes
from moodwire.jit.decorators import ByteArray, inline_kernel
from moodwire.jit.utf8 import decode_code_point, skip_multibyte_sequence
from moodwire.text.characters import IS_LOWERCASE, SPACE_BYTE, get_byte_or_space

# The lead bytes of IPA, Syriac and N'Ko are excluded, because clean text resembles them: "CAFÉ…", "Spaß…".
_LEAD_BYTES = [byte for byte in range(0xC2, 0xF1) if byte != 0xC9 and not 0xDC <= byte <= 0xDF]
_LATIN_LEAD_BYTES = [0xC2, 0xC3, 0xC5, 0xE2, 0xEF, 0xF0]  # In Mac OS Roman, other lead bytes are quotation marks.
_LEAD_BYTES_BY_CODE_PAGE = {
    **dict.fromkeys(
        ["cp1252", "latin-1", "cp1250", "cp1251", *(f"cp{page}" for page in range(1253, 1259))], _LEAD_BYTES
    ),
    **dict.fromkeys(["mac-roman", "cp437", "cp850"], _LATIN_LEAD_BYTES),
}
# Windows and browsers decode an undefined byte as the code point of the same value.
_CHARACTERS_BY_CODE_PAGE = [
    "".join(bytes([byte]).decode(code_page, "ignore") or chr(byte) for byte in range(256))
    for code_page in _LEAD_BYTES_BY_CODE_PAGE
]
_CODE_PAGE_COUNT = len(_CHARACTERS_BY_CODE_PAGE)
_ALL_CODE_PAGES = (1 << _CODE_PAGE_COUNT) - 1

_CONTINUATION = 0
_TABLE_END = 0x2600
_APPLE_LOGO = 0xF8FF  # Byte F0 of Mac OS Roman, and the only character above _TABLE_END. It has the last row.


def _build_role_table() -> NDArray[np.uint16]:
    """Return, for each code point, masks of the code pages in which it is a continuation byte or leads 1, 2 or 3."""
    table = np.zeros((_TABLE_END + 1, 4), np.uint16)
    for page, lead_bytes in enumerate(_LEAD_BYTES_BY_CODE_PAGE.values()):
        for byte in [*range(0x80, 0xC0), *lead_bytes]:
            role = (byte >= 0xC0) + (byte >= 0xE0) + (byte >= 0xF0)
            table[min(ord(_CHARACTERS_BY_CODE_PAGE[page][byte]), _TABLE_END), role] |= 1 << page
    return table


def _build_byte_table() -> ByteArray:
    """Return the byte that encodes each code point, with shape (_CODE_PAGE_COUNT, _TABLE_END + 1)."""
    table = np.zeros((_CODE_PAGE_COUNT, _TABLE_END + 1), np.uint8)
    for page, characters in enumerate(_CHARACTERS_BY_CODE_PAGE):
        for byte, character in enumerate(characters):
            if ord(character) < _TABLE_END or ord(character) == _APPLE_LOGO:
                table[page, min(ord(character), _TABLE_END)] = byte
    return table


_ROLE_TABLE = _build_role_table()
_BYTE_TABLE = _build_byte_table()
_WESTERN_CODE_PAGES = 0b11
_TYPICAL_LEADS = tuple(map(ord, "ÂÃâð"))

# Inclusive ranges of code points.
_SYMBOL_RANGES = ((0xA3, 0xA3), (0xB0, 0xB0), (0x2000, 0x20AC), (0x2122, 0x2122), (0x2600, 0x27BF), (0xFFFD, 0xFFFD),
                  (0x1F000, 0x1FAFF))  # fmt: skip
_LATIN_RANGES = ((0xA0, 0x17F), (0x218, 0x21B))

# "Ã " is "à" after its second character, a no-break space, was replaced with a space.
_RUN_PATTERN = re.compile(r"[^\0-\x7f]{1,60}(?:(?<=Ã) )?")
_MAX_RUNS = 500  # Bounds the time that ftfy takes for one text.


@inline_kernel
def _get_code_pages(code_point: int, role: int) -> int:
    if code_point >= _TABLE_END and code_point != _APPLE_LOGO:
        return 0
    return int(np.int64(_ROLE_TABLE[np.uint64(min(code_point, _TABLE_END)), role]))


@inline_kernel
def starts_sequence(code_point: int, data: ByteArray, next_offset: int, end: int) -> bool:
    """Return whether `code_point` is a lead byte in a code page in which the next character is a continuation byte."""
    lead = _get_code_pages(code_point, 1) | _get_code_pages(code_point, 2) | _get_code_pages(code_point, 3)
    return bool(lead & _get_code_pages(decode_code_point(data, next_offset, end)[0], _CONTINUATION))


@inline_kernel
def find_code_pages(data: ByteArray, offset: int, end: int) -> int:
    """Return a mask of the code pages in which `data[offset:end]` encodes to bytes that are structured like UTF-8."""
    # The code pages in which the current sequence has 0, 1, 2 and 3 bytes remaining.
    complete = _ALL_CODE_PAGES
    one_remaining = two_remaining = three_remaining = 0
    while offset < end and complete | one_remaining | two_remaining | three_remaining:
        code_point, offset = decode_code_point(data, offset, end)
        continuation = _get_code_pages(code_point, _CONTINUATION)
        complete, one_remaining, two_remaining, three_remaining = (
            complete if code_point < 0x80 else one_remaining & continuation,
            complete & _get_code_pages(code_point, 1) | two_remaining & continuation,
            complete & _get_code_pages(code_point, 2) | three_remaining & continuation,
            complete & _get_code_pages(code_point, 3),
        )
    return complete


@inline_kernel
def is_partial_mojibake(code_point: int, data: ByteArray, next_offset: int, end: int) -> bool:
    """Return whether `code_point` is a C1 control or starts a typical sequence, whatever the rest of the text is."""
    if code_point not in _TYPICAL_LEADS:
        return code_point < 0xA0
    return bool(_get_code_pages(decode_code_point(data, next_offset, end)[0], _CONTINUATION) & _WESTERN_CODE_PAGES)


@inline_kernel
def reencode_text(data: ByteArray, start: int, end: int, code_pages: int, scratch: ByteArray) -> int:
    """Undo one wrong decoding of `data[start:end]` in place, and return the new end, or `end` if none is plausible.

    `code_pages` is the text's result of `find_code_pages`, and `scratch` is at least as long as the text. The bytes
    from the new end to `end` become spaces.
    """
    for page in range(_CODE_PAGE_COUNT):
        if not code_pages >> page & 1:
            continue
        offset = start
        length = 0
        while offset < end:
            code_point, offset = decode_code_point(data, offset, end)
            scratch[np.uint64(length)] = _BYTE_TABLE[np.uint64(page), np.uint64(min(code_point, _TABLE_END))]
            length += 1
        if _is_plausible(scratch, length):
            for offset in range(copy_bytes(data, start, scratch, 0, length), end):
                data[offset] = SPACE_BYTE
            return start + length
    return end


@inline_kernel
def _is_plausible(data: ByteArray, end: int) -> bool:
    """Return whether `data[:end]` is valid UTF-8, with something that a coincidence does not produce.

    That is a symbol, an emoji, a word of another script, or an accented letter in a word.
    """
    is_plausible = False
    offset = 0
    while offset < end:
        if data[np.uint64(offset)] < 0x80:
            offset += 1
            continue
        if skip_multibyte_sequence(data, offset, end) > end:
            return False
        follows_letter = offset > 0 and IS_LOWERCASE[data[offset - 1]]
        code_point, offset = decode_code_point(data, offset, end)
        next_byte = get_byte_or_space(data, offset, end)
        is_in_word = (follows_letter or IS_LOWERCASE[next_byte]) and _is_in_ranges(code_point, _LATIN_RANGES)
        is_plausible |= is_in_word or next_byte >= 0x80 or _is_in_ranges(code_point, _SYMBOL_RANGES)
    return is_plausible


@inline_kernel
def _is_in_ranges(code_point: int, ranges: tuple[tuple[int, int], ...]) -> bool:
    is_in_range = False
    for first, last in ranges:
        is_in_range |= first <= code_point <= last
    return is_in_range


def repair_partial_mojibake(text: str) -> str:
    """Repair each run of non-ASCII characters in `text` separately."""
    return _RUN_PATTERN.sub(lambda match: _repair_run(match[0]), text, _MAX_RUNS)


@lru_cache(4096)
def _repair_run(run: str) -> str:
    import ftfy  # Imported lazily, because it compiles large patterns.

    return ftfy.fix_encoding(run)
