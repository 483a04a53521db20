"""Removes HTML, Markdown, entities and backslash escapes from texts, in place and in linear time.

No replacement is longer than the markup that it replaces. These rules are part of the tokenizers from `ngram-2` on, so
stored models depend on them, and they cannot be merged with the parser's entity decoding.
"""

from html.entities import name2codepoint  # The HTML 4 list, which no longer changes.

import numpy as np

from moodwire.jit.decorators import ByteArray, Int64Array, inline_kernel
from moodwire.jit.utf8 import (
    HIGH_SURROGATE_START,
    LOW_SURROGATE_START,
    MAX_UNICODE,
    SURROGATE_END,
    combine_surrogates,
    is_surrogate,
    write_code_point,
)
from moodwire.text.characters import IS_ALPHANUMERIC, LOWERCASE_BIT, SPACE_BYTE, build_byte_mask, get_byte_or_space

SCAN_BLOCK_BYTES = 32  # Markup is detected in blocks of this size, so a buffer needs this much padding.

_NOT_FOUND = -1
_MAX_NAME_LENGTH = 8
_MAX_EMPHASIS_WIDTH = 3

_AMPERSAND, _BACKSLASH, _SEMICOLON, _HASH_SIGN = b"&\\;#"
_LESS_THAN, _GREATER_THAN, _SLASH, _EXCLAMATION, _EQUALS = b"<>/!="
_OPEN_BRACKET, _CLOSE_BRACKET, _OPEN_PARENTHESIS, _CLOSE_PARENTHESIS = b"[]()"
_ASTERISK, _UNDERSCORE, _TILDE = b"*_~"
_LETTER_A, _LETTER_U, _LETTER_X = b"aux"

_IS_LITERAL_ESCAPE = build_byte_mask("'\"/*_[]")
_IS_WHITESPACE_ESCAPE = build_byte_mask("nrt")
_MAY_PRECEDE_EMPHASIS = build_byte_mask(" \t\r\n([\"'*_~")
_DIGIT_VALUES = np.array(["0123456789abcdef".find(chr(byte).lower()) % 17 for byte in range(256)])  # 16: no digit.

# Flags for the kinds of markup that a text may contain.
_HAS_ESCAPES, _HAS_HTML, _HAS_LINKS, _HAS_EMPHASIS = 1, 2, 4, 8


def _pack_name(name: str) -> int:
    """Pack the first 8 characters of an ASCII name into an integer, as `_read_packed_name` does."""
    return int.from_bytes(name[:_MAX_NAME_LENGTH].encode())


_ENTITIES = sorted((_pack_name(name), code_point) for name, code_point in (name2codepoint | {"apos": ord("'")}).items())
_ENTITY_NAMES, _ENTITY_CODE_POINTS = np.array(_ENTITIES).T.copy()

# Only these names are tags, so that "<sigh>" and "a<b or c>d" remain text. A block tag is replaced with a space.
_INLINE_TAGS = "a abbr b big cite code del em font i ins mark q s small span strike strong sub sup tt u wbr"
_BLOCK_TAGS = """
article aside blockquote body br center dd div dl dt figure footer h1 h2 h3 h4 h5 h6 head header hr html iframe img li
link main meta nav ol p pre script section style table tbody td th thead title tr ul
"""
_TAGS = sorted((_pack_name(tag), tag in _INLINE_TAGS.split()) for tag in f"{_INLINE_TAGS} {_BLOCK_TAGS}".split())
_TAG_NAMES, _IS_INLINE_TAG = np.array(_TAGS).T.copy()
_SCRIPT_TAG = _pack_name("script")
_STYLE_TAG = _pack_name("style")


@inline_kernel
def strip_markup(data: ByteArray, starts: Int64Array, lengths: Int64Array) -> None:
    """Remove the markup from each text of a column, modifying `data` and `lengths`.

    Raises:
        ValueError: `data` does not extend more than SCAN_BLOCK_BYTES past a text's end.
    """
    for row in range(len(starts)):
        if starts[row] + lengths[row] + SCAN_BLOCK_BYTES >= len(data):
            raise ValueError("data needs padding after the last text")
        lengths[row] = _strip_text(data, starts[row], starts[row] + lengths[row]) - starts[row]


@inline_kernel
def _strip_text(data: ByteArray, start: int, end: int) -> int:
    """Remove the markup from `data[start:end]`, and return the new end."""
    flags = _detect_markup(data, start, end)
    if flags & _HAS_ESCAPES:
        new_end = _unescape_text(data, start, end)
        _fill_with_spaces(data, new_end, end)
        end = new_end
        flags = _detect_markup(data, start, end)
    if flags & _HAS_HTML:
        end = _strip_tags(data, start, end)
    if flags & _HAS_LINKS:
        _erase_link_syntax(data, start, end)
    if flags & _HAS_EMPHASIS:
        for delimiter in (_ASTERISK, _UNDERSCORE, _TILDE):
            _erase_emphasis(data, start, end, delimiter)
    return end


@inline_kernel
def _detect_markup(data: ByteArray, start: int, end: int) -> int:
    """Return the `_HAS_*` flags, possibly with false positives: it reads past `end` so that it is vectorized."""
    flags = np.uint8(0)
    for block_start in range(start, end, SCAN_BLOCK_BYTES):
        for index in range(SCAN_BLOCK_BYTES):
            byte = data[np.uint64(block_start + index)]
            next_byte = data[np.uint64(block_start + index + 1)]
            ends_word = np.uint8((next_byte | LOWERCASE_BIT) - _LETTER_A) > 25  # Most underscores are inside handles.
            is_emphasis = (byte == _ASTERISK) | (byte == _TILDE) | (byte == _UNDERSCORE) & ends_word
            is_escape = (byte == _AMPERSAND) | (byte == _BACKSLASH)
            flags = np.uint8(
                flags
                | (is_escape * _HAS_ESCAPES | is_emphasis * _HAS_EMPHASIS)
                | (byte == _LESS_THAN) * _HAS_HTML
                | (byte == _CLOSE_BRACKET) * _HAS_LINKS
            )
    return int(flags)


@inline_kernel
def _unescape_text(data: ByteArray, start: int, end: int) -> int:
    """Decode entities and backslash escapes in place, dropping lone surrogates. Return the new end."""
    offset = write_offset = start
    while offset < end:
        byte = get_byte_or_space(data, offset, end)
        code_point = _NOT_FOUND
        next_offset = offset
        if byte == _AMPERSAND:
            code_point, next_offset = _read_entity(data, offset + 1, end)
        elif byte == _BACKSLASH:
            code_point, next_offset = _read_backslash_escape(data, offset + 1, end)
        if code_point == _NOT_FOUND:
            data[np.uint64(write_offset)] = byte
            write_offset += 1
            offset += 1
        else:
            if not is_surrogate(code_point):
                write_offset = write_code_point(data, write_offset, code_point)
            offset = next_offset
    return write_offset


@inline_kernel
def _read_entity(data: ByteArray, offset: int, end: int) -> tuple[int, int]:
    """Return the code point of the entity whose ampersand precedes `offset`, or _NOT_FOUND, and the entity's end.

    A repeatedly escaped entity, such as "&amp;#39;", is decoded completely.
    """
    decoded = _NOT_FOUND
    entity_end = offset
    while decoded in (_NOT_FOUND, _AMPERSAND):
        if get_byte_or_space(data, offset, end) == _HASH_SIGN:
            is_hex = get_byte_or_space(data, offset + 1, end) | LOWERCASE_BIT == _LETTER_X
            code_point, offset = _read_number(data, offset + 1 + is_hex, end, 16 if is_hex else 10)
        else:
            name, offset = _read_packed_name(data, offset, end, 0)
            index = _find_sorted_index(name, _ENTITY_NAMES)
            code_point = _NOT_FOUND if index == _NOT_FOUND else _ENTITY_CODE_POINTS[index]
        if get_byte_or_space(data, offset, end) != _SEMICOLON or not 0 < code_point <= MAX_UNICODE:
            break
        decoded = code_point
        offset += 1
        entity_end = offset
    return decoded, entity_end


@inline_kernel
def _read_backslash_escape(data: ByteArray, offset: int, end: int) -> tuple[int, int]:
    """Return the code point of the escape whose backslash precedes `offset`, or _NOT_FOUND, and the escape's end."""
    for _ in range(2):  # Escaping twice produces up to three backslashes.
        offset += get_byte_or_space(data, offset, end) == _BACKSLASH
    byte = get_byte_or_space(data, offset, end)
    if _IS_LITERAL_ESCAPE[byte] or _IS_WHITESPACE_ESCAPE[byte]:
        return byte if _IS_LITERAL_ESCAPE[byte] else SPACE_BYTE, offset + 1
    code_unit = _read_code_unit(data, offset, end)
    is_high_surrogate = HIGH_SURROGATE_START <= code_unit < LOW_SURROGATE_START
    if is_high_surrogate and get_byte_or_space(data, offset + 5, end) == _BACKSLASH:
        next_unit = _read_code_unit(data, offset + 6, end)
        if LOW_SURROGATE_START <= next_unit < SURROGATE_END:
            return combine_surrogates(code_unit, next_unit), offset + 11
    return code_unit, offset + 5


@inline_kernel
def _read_code_unit(data: ByteArray, offset: int, end: int) -> int:
    """Return the value of a "u" and four hexadecimal digits at `offset`, or _NOT_FOUND."""
    code_unit, next_offset = _read_number(data, offset + 1, min(offset + 5, end), 16)
    is_valid = get_byte_or_space(data, offset, end) == _LETTER_U and next_offset == offset + 5
    return code_unit if is_valid else _NOT_FOUND


@inline_kernel
def _read_number(data: ByteArray, offset: int, end: int, base: int) -> tuple[int, int]:
    """Return the number at `offset` and the offset after it. Stop once it exceeds MAX_UNICODE."""
    number = 0
    while _DIGIT_VALUES[get_byte_or_space(data, offset, end)] < base and number <= MAX_UNICODE:
        number = number * base + _DIGIT_VALUES[get_byte_or_space(data, offset, end)]
        offset += 1
    return number, offset


@inline_kernel
def _read_packed_name(data: ByteArray, start: int, end: int, case_bit: int) -> tuple[int, int]:
    """Pack up to 8 alphanumeric bytes, each ORed with `case_bit`. Return the integer and the offset after them."""
    name = 0
    offset = start
    while IS_ALPHANUMERIC[get_byte_or_space(data, offset, end)] and offset < start + _MAX_NAME_LENGTH:
        name = name << 8 | get_byte_or_space(data, offset, end) | case_bit
        offset += 1
    return name, offset


@inline_kernel
def _find_sorted_index(name: int, names: Int64Array) -> int:
    """Return the index of `name` in the sorted array `names`, or _NOT_FOUND."""
    low = 0
    high = len(names) - 1
    while low < high:
        middle = (low + high) >> 1
        if names[middle] < name:
            low = middle + 1
        else:
            high = middle
    return low if names[low] == name else _NOT_FOUND


@inline_kernel
def _find_byte(data: ByteArray, offset: int, end: int, target: int, stop_byte: int) -> int:
    """Return the offset of the first `target`, or _NOT_FOUND if `stop_byte` or `end` comes first.

    Callers pass the byte that starts their next search as `stop_byte`, which keeps the total time linear.
    """
    while offset < end and data[offset] != target and data[offset] != stop_byte:
        offset += 1
    return offset if get_byte_or_space(data, offset, end) == target else _NOT_FOUND


@inline_kernel
def _fill_with_spaces(data: ByteArray, start: int, end: int) -> None:
    for offset in range(start, end):
        data[offset] = SPACE_BYTE


@inline_kernel
def _strip_tags(data: ByteArray, start: int, end: int) -> int:
    """Delete inline tags, replace block tags and comments with a space, and return the new end."""
    offset = write_offset = start
    while offset < end:
        byte = get_byte_or_space(data, offset, end)
        tag_end, is_inline = _read_tag(data, offset, end) if byte == _LESS_THAN else (_NOT_FOUND, False)
        data[np.uint64(write_offset)] = byte if tag_end == _NOT_FOUND else SPACE_BYTE
        write_offset += not is_inline
        offset = max(tag_end, offset + 1)
    return write_offset


@inline_kernel
def _read_tag(data: ByteArray, start: int, end: int) -> tuple[int, bool]:
    """Return the end of the tag or comment at `start`, or _NOT_FOUND, and whether it is an inline tag."""
    close_offset = _find_byte(data, start + 1, end, _GREATER_THAN, _LESS_THAN)
    if close_offset == _NOT_FOUND:
        return _NOT_FOUND, False
    second_byte = get_byte_or_space(data, start + 1, end)
    if second_byte == _EXCLAMATION:
        return close_offset + 1, False
    is_end_tag = second_byte == _SLASH
    name, name_end = _read_packed_name(data, start + 1 + is_end_tag, close_offset, LOWERCASE_BIT)
    index = _find_sorted_index(name, _TAG_NAMES)
    if index == _NOT_FOUND:
        return _NOT_FOUND, False
    needs_attribute = close_offset - name_end > len(" /")
    if needs_attribute and _find_byte(data, name_end, close_offset, _EQUALS, _LESS_THAN) == _NOT_FOUND:
        return _NOT_FOUND, False
    if name in (_SCRIPT_TAG, _STYLE_TAG) and not is_end_tag:  # Their content is not text.
        return max(close_offset + 1, _find_byte(data, close_offset, end, _LESS_THAN, _LESS_THAN)), False
    return close_offset + 1, bool(_IS_INLINE_TAG[index])


@inline_kernel
def _erase_link_syntax(data: ByteArray, start: int, end: int) -> None:
    """Overwrite everything but the text of "[text](url)" and "![text](url)" with spaces."""
    link_start = _NOT_FOUND
    for offset in range(start, end):
        if data[offset] == _OPEN_BRACKET:
            link_start = offset
        elif data[offset] == _CLOSE_BRACKET and link_start != _NOT_FOUND:
            if get_byte_or_space(data, offset + 1, end) == _OPEN_PARENTHESIS:
                url_end = _find_byte(data, offset, end, _CLOSE_PARENTHESIS, _OPEN_BRACKET)
                # A URL has a slash before any space, unlike the parenthesis in "[sic](so bad)".
                if url_end != _NOT_FOUND and _find_byte(data, offset, url_end, _SLASH, SPACE_BYTE) != _NOT_FOUND:
                    is_image = link_start > start and data[link_start - 1] == _EXCLAMATION
                    _fill_with_spaces(data, link_start - is_image, link_start + 1)
                    _fill_with_spaces(data, offset, url_end + 1)
            link_start = _NOT_FOUND


@inline_kernel
def _erase_emphasis(data: ByteArray, start: int, end: int, delimiter: int) -> None:
    """Overwrite with spaces the equal runs of `delimiter` that enclose words. "f**k", "5*" and "*****" remain."""
    opener_start = _NOT_FOUND
    opener_width = 0
    offset = start
    while offset < end:
        run_start = offset
        offset += 1
        if data[np.uint64(run_start)] != delimiter:
            continue
        while get_byte_or_space(data, offset, end) == delimiter:
            offset += 1
        run_width = offset - run_start
        previous_byte = get_byte_or_space(data, run_start - 1, end) if run_start > start else SPACE_BYTE
        next_byte = get_byte_or_space(data, offset, end)
        if run_width == opener_width and previous_byte > SPACE_BYTE and not IS_ALPHANUMERIC[next_byte]:
            _fill_with_spaces(data, opener_start, opener_start + opener_width)
            _fill_with_spaces(data, run_start, offset)
            opener_width = 0
        elif _MAY_PRECEDE_EMPHASIS[previous_byte] and next_byte > SPACE_BYTE and run_width <= _MAX_EMPHASIS_WIDTH:
            opener_start = run_start
            opener_width = run_width
