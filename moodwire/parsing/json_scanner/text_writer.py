"""Kernels that unescape a text and remove its markup.

They implement the common subset of `moodwire.parsing.markup`, and return DECLINED for anything outside it.
"""

import numpy as np

from moodwire.jit.buffers import contains_byte, copy_bytes, is_byte_range_equal, peek_byte
from moodwire.jit.decorators import ByteArray, Int64Array, inline_kernel
from moodwire.jit.utf8 import decode_code_point, is_continuation_byte
from moodwire.parsing.json_scanner.lexer import OPEN_BRACE, OPEN_BRACKET, QUOTE, SPACE, skip_whitespace
from moodwire.parsing.markup import BLOCK_TAG_NAMES, Markup, unescape_entities
from moodwire.parsing.placeholders import SKIP_REASON_BY_PLACEHOLDER

DECLINED = -1  # Returned instead of an offset if `MessageParser` must parse the message.

_NO_MARKUP, _REVIEW_MARKUP, _HTML_MARKUP = map(int, (Markup.NONE, Markup.REVIEW, Markup.HTML))
_AMPERSAND, _SEMICOLON, _NUMBER_SIGN, _LESS_THAN, _GREATER_THAN, _SLASH, _NEWLINE = b"&;#<>/\n"
_LOWERCASE_B, _UPPERCASE_B, _LOWERCASE_P = b"bBp"
_NOT_FOUND = -1

_MAX_WHITESPACE = 0x3000
_IS_WHITESPACE = np.array([chr(code_point).isspace() for code_point in range(_MAX_WHITESPACE + 2)])
_IS_LOWERCASE = np.array([bytes([byte]).islower() for byte in range(256)])
_IS_ALPHANUMERIC = np.array([bytes([byte]).isalnum() for byte in range(256)])


def _pack_strings(strings: tuple[str, ...]) -> tuple[ByteArray, Int64Array]:
    """Return the concatenated UTF-8 of `strings`, and the offsets that delimit each."""
    encoded = [string.encode() for string in strings]
    return np.frombuffer(b"".join(encoded), np.uint8), np.cumsum([0, *map(len, encoded)])


_PLACEHOLDER_BYTES, _PLACEHOLDER_OFFSETS = _pack_strings(tuple(filter(None, SKIP_REASON_BY_PLACEHOLDER)))
_STARTS_PLACEHOLDER = np.isin(np.arange(256), _PLACEHOLDER_BYTES[_PLACEHOLDER_OFFSETS[:-1]])
_MAX_PLACEHOLDER_LENGTH = int(np.diff(_PLACEHOLDER_OFFSETS).max())

_SUPPORTED_ENTITIES = ("&amp;", "&lt;", "&gt;", "&quot;", "&#39;", "&#34;", "&apos;", "&#x27;", "&nbsp;", "&#x200B;")
_ENTITY_BYTES, _ENTITY_OFFSETS = _pack_strings(_SUPPORTED_ENTITIES)
_ENTITY_VALUE_BYTES, _ENTITY_VALUE_OFFSETS = _pack_strings(tuple(map(unescape_entities, _SUPPORTED_ENTITIES)))
_MAX_ENTITY_LENGTH = 34

_LINE_BREAK_BYTES, _LINE_BREAK_OFFSETS = _pack_strings(("<br>", "<br/>", "<br />"))
_BLOCK_TAG_BYTES, _BLOCK_TAG_OFFSETS = _pack_strings(BLOCK_TAG_NAMES)


@inline_kernel
def convert_line(text: ByteArray, start: int, end: int, markup: int) -> int:
    """Remove `markup` from the UTF-8 in `text[start:end]`, in place. Return its new end, or DECLINED.

    The line is also declined if it is blank, a placeholder or possibly JSON, before or after that.
    """
    while True:
        content_start, content_end = _strip_whitespace(text, start, end)
        if not _is_ordinary_text(text, content_start, content_end):
            return DECLINED
        if markup == _NO_MARKUP:
            return end
        original_end = end
        if markup >= _REVIEW_MARKUP and contains_byte(text, start, end, _LESS_THAN):
            end = _replace_tags(text, start, end, markup == _HTML_MARKUP)
        if contains_byte(text, start, end, _AMPERSAND):
            end = _resolve_entities(text, start, end)
        if end == DECLINED or (markup == _REVIEW_MARKUP and _may_have_attachment(text, start, end)):
            return DECLINED
        if markup == _HTML_MARKUP:
            content_start, content_end = _strip_whitespace(text, start, end)
            end = copy_bytes(text, start, text, content_start, content_end - content_start)
        if end == original_end:  # Each replacement shortens the line.
            return end
        markup = _NO_MARKUP


@inline_kernel
def _strip_whitespace(text: ByteArray, start: int, end: int) -> tuple[int, int]:
    """Return the range of `text[start:end]` that `str.strip` retains."""
    while start < end:
        code_point, next_start = decode_code_point(text, start, end)
        if not _IS_WHITESPACE[min(code_point, _MAX_WHITESPACE + 1)]:
            break
        start = next_start
    while start < end:
        last_start = end - 1
        while last_start > start and is_continuation_byte(text[np.uint64(last_start)]):
            last_start -= 1
        if not _IS_WHITESPACE[min(decode_code_point(text, last_start, end)[0], _MAX_WHITESPACE + 1)]:
            break
        end = last_start
    return start, end


@inline_kernel
def _find_string(text: ByteArray, start: int, end: int, strings: ByteArray, offsets: Int64Array) -> int:
    """Return the index of `text[start:end]` in a result of `_pack_strings`, or _NOT_FOUND."""
    for index in range(len(offsets) - 1):
        length = offsets[index + 1] - offsets[index]
        if length == end - start and is_byte_range_equal(text, start, strings, offsets[index], length):
            return index
    return _NOT_FOUND


@inline_kernel
def _is_ordinary_text(text: ByteArray, start: int, end: int) -> bool:
    """Return whether the stripped `text[start:end]` is not empty, a placeholder or possibly a JSON object."""
    if start >= end:
        return False
    if text[start] == OPEN_BRACE:
        next_byte = peek_byte(text, skip_whitespace(text, start + 1, end), end)
        if next_byte == QUOTE or not SPACE < next_byte < 0x80:  # A key, or possibly other whitespace before one.
            return False
    if end - start > _MAX_PLACEHOLDER_LENGTH or not _STARTS_PLACEHOLDER[text[start]]:
        return True
    return _find_string(text, start, end, _PLACEHOLDER_BYTES, _PLACEHOLDER_OFFSETS) == _NOT_FOUND


@inline_kernel
def _may_have_attachment(text: ByteArray, start: int, end: int) -> bool:
    has_double_bracket = False
    for offset in range(start + 1, end):
        has_double_bracket |= (text[np.uint64(offset - 1)] == OPEN_BRACKET) & (text[np.uint64(offset)] == OPEN_BRACKET)
    return has_double_bracket


@inline_kernel
def _resolve_entities(text: ByteArray, offset: int, end: int) -> int:
    """Unescape `text[offset:end]` in place. Return its new end, or DECLINED if it may contain another entity."""
    write_offset = offset
    while offset < end:
        byte = text[np.uint64(offset)]
        if byte == _AMPERSAND:
            name_end = offset + 1 + (peek_byte(text, offset + 1, end) == _NUMBER_SIGN)
            while name_end - offset < _MAX_ENTITY_LENGTH and _IS_ALPHANUMERIC[peek_byte(text, name_end, end)]:
                name_end += 1
            if peek_byte(text, name_end, end) == _SEMICOLON:
                entity = _find_string(text, offset, name_end + 1, _ENTITY_BYTES, _ENTITY_OFFSETS)
                if entity == _NOT_FOUND:
                    return DECLINED
                for index in range(_ENTITY_VALUE_OFFSETS[entity], _ENTITY_VALUE_OFFSETS[entity + 1]):
                    text[write_offset] = _ENTITY_VALUE_BYTES[index]
                    write_offset += 1
                offset = name_end + 1
                continue
        text[np.uint64(write_offset)] = byte
        write_offset += 1
        offset += 1
    return write_offset


@inline_kernel
def _replace_tags(text: ByteArray, start: int, end: int, is_html: bool) -> int:
    """Replace line breaks, and if `is_html` all other tags, in `text[start:end]`. Return its new end, or DECLINED."""
    offset = write_offset = start
    while offset < end:
        byte = text[np.uint64(offset)]
        next_offset = offset + 1
        is_retained = True
        if byte == _LESS_THAN and (is_html or peek_byte(text, next_offset, end) in (_LOWERCASE_B, _UPPERCASE_B)):
            name_start = name_end = next_offset + (peek_byte(text, next_offset, end) == _SLASH)
            while peek_byte(text, next_offset, end, _LESS_THAN) not in (_LESS_THAN, _GREATER_THAN):
                next_offset += 1
            if peek_byte(text, next_offset, end) != _GREATER_THAN:
                return DECLINED
            next_offset += 1
            byte = _NEWLINE
            if _find_string(text, offset, next_offset, _LINE_BREAK_BYTES, _LINE_BREAK_OFFSETS) == _NOT_FOUND:
                name_end += _IS_LOWERCASE[text[name_end]]
                while name_end > name_start and _IS_ALPHANUMERIC[text[name_end]]:
                    if text[name_end] > _GREATER_THAN and not _IS_LOWERCASE[text[name_end]]:
                        return DECLINED
                    name_end += 1
                has_attributes = text[name_end] == SPACE
                if not is_html or name_end == name_start or not (has_attributes or name_end + 1 == next_offset):
                    return DECLINED
                if has_attributes and text[name_start] in (_LOWERCASE_B, _LOWERCASE_P):  # <br  />, or a quote link.
                    return DECLINED
                is_retained = _find_string(text, name_start, name_end, _BLOCK_TAG_BYTES, _BLOCK_TAG_OFFSETS) >= 0
        text[np.uint64(write_offset)] = byte
        write_offset += is_retained
        offset = next_offset
    return write_offset
