"""The compiled pass of text normalization. It repairs mojibake, splits hashtags, and flags texts for Python's repairs.

A flag may be a false positive, which only costs time. Each repair's pattern defines what it changes.
"""

import string
from typing import NamedTuple

import numpy as np

from moodwire.jit.buffers import read_uint64_little_endian
from moodwire.jit.columns import BinaryColumn
from moodwire.jit.decorators import ByteArray, Int64Array, inline_kernel, kernel
from moodwire.jit.intrinsics import trailing_zeros
from moodwire.jit.utf8 import decode_code_point
from moodwire.text.characters import (
    LOWERCASE_BIT,
    SPACE_BYTE,
    build_byte_mask,
    get_byte_or_space,
)
from moodwire.text.hashtags import WORD_SEPARATOR, WordTrie, find_hashtag_splits
from moodwire.text.mojibake import find_code_pages, is_partial_mojibake, reencode_text, starts_sequence
from moodwire.text.repairs import (
    AMBIGUOUS_LETTERS,
    COMBINING_RANGES,
    MAX_SHORTCODE_LENGTH,
    PLAIN_LETTERS,
    UNTICKED_BOXES,
)
from moodwire.text.scanner import PADDING_BYTES, copy_blocks, copy_with_padding

MOJIBAKE, ESCAPES, STYLED_LETTERS, COMBINING_MARKS, SHORTCODES, BBCODE, QUOTES, CHECKBOXES = (1 << n for n in range(8))

_MAX_REENCODINGS = 4  # Of one text, which may be mojibake of mojibake.
_WINDOW_BYTES = 1024
_BLOCK_BYTES = 8
_MIN_LEAD_BYTE = 0xC0
_HASH_SIGN, _COLON, _SLASH, _NEWLINE, _LESS_THAN, _GREATER_THAN = b"#:/\n<>"
_OPEN_BRACKET, _CLOSE_BRACKET, _PLUS, _LETTER_A, _LETTER_U = b"[]+au"
_IS_SHORTCODE_CHARACTER = build_byte_mask(string.ascii_letters + string.digits + "_+-")
_IS_DIGIT = build_byte_mask(string.digits)
_GREATER_THAN_ENTITY, _BLOCKQUOTE_END_TAG, _QUOTE_END_TAG = (
    np.frombuffer(literal, np.uint8) for literal in (b"&gt;", b"</blockquote", b"[/quote")
)
_TABLE_END = 0x1FFFF  # Higher code points are clamped to this.


def _build_flag_table() -> ByteArray:
    table = np.zeros(_TABLE_END + 1, np.uint8)
    for first, last in COMBINING_RANGES:
        table[first : last + 1] = COMBINING_MARKS
    table[list(PLAIN_LETTERS.keys() - map(ord, AMBIGUOUS_LETTERS))] = STYLED_LETTERS
    table[list(map(ord, UNTICKED_BOXES))] = CHECKBOXES
    return table


_FLAGS_BY_CODE_POINT = _build_flag_table()


class PrefilterResult(NamedTuple):
    """The result of `prefilter_texts`. Both columns are padded like those of `copy_with_padding`, and may be the same.

    Attributes:
        texts: The texts, with their hashtags split.
        unsplit_texts: The same texts before that step.
        flags: For each text, the repairs in Python that it may need.
    """

    texts: BinaryColumn
    unsplit_texts: BinaryColumn
    flags: Int64Array


@kernel
def prefilter_texts(texts: BinaryColumn, trie: WordTrie) -> PrefilterResult:
    """Copy `texts`, re-encode those that are entirely mojibake, split hashtags, and flag the other repairs."""
    column = copy_with_padding(texts.data, texts.starts, texts.lengths)
    flags = np.zeros(len(column.starts), np.int64)
    hashtag_starts = np.empty(len(column.data) // 2, np.int64)
    window_size = min(len(column.data), _WINDOW_BYTES)
    marks = np.empty(window_size + _BLOCK_BYTES, np.uint8)
    indexes = np.empty((2, window_size), np.int64)
    scratch = np.empty_like(column.data)
    hashtag_count = _inspect_candidates(column, marks, indexes[0], indexes[1], scratch, hashtag_starts, flags)
    if not hashtag_count:
        return PrefilterResult(column, column, flags)
    splits = find_hashtag_splits(column.data, hashtag_starts[:hashtag_count], trie)
    output = np.empty(len(column.data) + len(splits), np.uint8)
    split_column = BinaryColumn(output, column.starts.copy(), column.lengths.copy())
    _insert_separators(column.data, splits, split_column)
    return PrefilterResult(split_column, column, flags)


@inline_kernel
def _insert_separators(data: ByteArray, splits: Int64Array, column: BinaryColumn) -> None:
    """Copy `data` to `column.data` with a WORD_SEPARATOR before each of `splits`, and update the column's ranges."""
    output, starts, lengths = column
    start = row = 0
    for index in range(len(splits)):
        output[copy_blocks(output, start + index, data, start, splits[index] - start)] = WORD_SEPARATOR
        start = splits[index]
        while starts[row] + lengths[row] < start + index:
            row += 1
            starts[row] += index
        lengths[row] += 1
    copy_blocks(output, start + len(splits), data, start, len(data) - start)
    for later_row in range(row + 1, len(starts)):
        starts[later_row] += len(splits)


@inline_kernel
def _inspect_candidates(
    column: BinaryColumn,
    marks: ByteArray,
    block_starts: Int64Array,
    candidates: Int64Array,
    scratch: ByteArray,
    hashtag_starts: Int64Array,
    flags: Int64Array,
) -> int:
    """Re-encode mojibake in `column`, fill `flags` and `hashtag_starts`, and return the hashtag count.

    The other arrays are scratch space.
    """
    data, starts, lengths = column
    hashtag_count = row = window_end = reencoding_count = 0
    checked_row = reencoded_row = -1
    while window_end < len(data) - PADDING_BYTES:
        window_start = window_end
        window_end = min(window_start + _WINDOW_BYTES, len(data) - PADDING_BYTES)
        size = window_end - window_start
        _mark_candidates(data, window_start, size, marks)
        for index in range(_collect_marks(marks, size, block_starts, candidates)):
            offset = window_start + candidates[np.uint64(index)]
            byte = data[np.uint64(offset)]
            if byte == _HASH_SIGN:
                hashtag_starts[np.uint64(hashtag_count)] = offset + 1
                hashtag_count += _starts_hashtag(data, offset)
                continue
            while starts[np.uint64(row)] + lengths[np.uint64(row)] <= offset:
                row += 1
            start = starts[row]
            end = start + lengths[row]
            if byte < _MIN_LEAD_BYTE:
                flags[row] |= _inspect_punctuation(data, start, offset, end)
                continue
            code_point, next_offset = decode_code_point(data, offset, end)
            if row != checked_row and starts_sequence(code_point, data, next_offset, end):
                code_pages = find_code_pages(data, start, end)
                reencoding_count = reencoding_count + 1 if row == reencoded_row else 1
                if code_pages and reencoding_count <= _MAX_REENCODINGS:
                    lengths[row] = reencode_text(data, start, end, code_pages, scratch) - start
                    if start + lengths[row] < end:
                        # The text is ASCII before `offset`, so only the marks from there on are outdated.
                        window_end = offset
                        reencoded_row = row
                        break
                flags[row] |= MOJIBAKE * (code_pages != 0)
                checked_row = row
            flags[row] |= _FLAGS_BY_CODE_POINT[np.uint64(min(code_point, _TABLE_END))]
            flags[row] |= MOJIBAKE * is_partial_mojibake(code_point, data, next_offset, end)
    return hashtag_count


@inline_kernel
def _mark_candidates(data: ByteArray, start: int, size: int, marks: ByteArray) -> None:
    """Set `marks[i]` to 1 if the byte at `start + i` needs inspection, else to 0. It is branchless, and vectorized."""
    for index in range(size):
        byte = data[np.uint64(start + index)]
        second = data[np.uint64(start + index + 1)]
        third = data[np.uint64(start + index + 2)]
        # These frequent characters have no flag: U+2000 to U+203F without "‚", and U+1F1C0 to U+1FFFF.
        is_punctuation = (byte == 0xE2) & (second == 0x80) & (third != 0x9A)
        is_emoji = (byte == 0xF0) & (second == 0x9F) & (third >= 0x87)
        marks[np.uint64(index)] = (
            (byte >= _MIN_LEAD_BYTE) & ~(is_punctuation | is_emoji)
            | (byte == _HASH_SIGN) & (second >= _LETTER_A)
            | (byte == _COLON) & (second != SPACE_BYTE) & (second != _SLASH)
            | (byte == _NEWLINE)
            | (byte == _LESS_THAN)
            | (byte == _OPEN_BRACKET)
        )
    for index in range(size, size + _BLOCK_BYTES):
        marks[np.uint64(index)] = 0


@inline_kernel
def _collect_marks(marks: ByteArray, size: int, block_starts: Int64Array, indexes: Int64Array) -> int:
    """Write the indexes of the nonzero `marks` to `indexes`, and return their count."""
    block_count = index_count = 0
    for block_start in range(0, size, _BLOCK_BYTES):
        block_starts[np.uint64(block_count)] = block_start
        block_count += read_uint64_little_endian(marks, block_start) != 0
    for block_start in block_starts[:block_count]:
        block = read_uint64_little_endian(marks, block_start)
        while block:
            indexes[np.uint64(index_count)] = block_start + (np.int64(trailing_zeros(block)) >> 3)
            index_count += 1
            block &= block - np.uint64(1)
    return index_count


@inline_kernel
def _starts_hashtag(data: ByteArray, offset: int) -> bool:
    """Return whether the "#" at `offset` is not part of a URL, that is, whether no slash precedes it in its word."""
    offset -= 1
    while SPACE_BYTE < data[offset] < 0x80 and data[offset] not in (_SLASH, _HASH_SIGN):  # A space precedes each text.
        offset -= 1
    return bool(data[offset] != _SLASH)


@inline_kernel
def _inspect_punctuation(data: ByteArray, start: int, offset: int, end: int) -> int:
    """Return the flags for the colon, line break, "<" or "[" at `offset`, in the text from `start` to `end`."""
    byte = data[offset]
    second_byte = get_byte_or_space(data, offset + 1, end)
    third_byte = get_byte_or_space(data, offset + 2, end)
    if byte == _COLON:
        name_end = offset + 1
        max_end = min(end, name_end + MAX_SHORTCODE_LENGTH)
        while _IS_SHORTCODE_CHARACTER[get_byte_or_space(data, name_end, max_end)]:
            name_end += 1
        is_closed = name_end > offset + 1 and get_byte_or_space(data, name_end, end) == _COLON
        is_time_or_url = _IS_DIGIT[data[offset - 1]] or get_byte_or_space(data, name_end + 1, end) == _SLASH
        return SHORTCODES * (is_closed and not is_time_or_url)
    if byte == _NEWLINE:
        return QUOTES * (_starts_quote(data, offset + 1, end) or _starts_quote(data, start, end))
    if byte == _LESS_THAN:
        is_escape = second_byte | LOWERCASE_BIT == _LETTER_U and third_byte == _PLUS
        return ESCAPES * is_escape | QUOTES * _starts_with(data, offset, end, _BLOCKQUOTE_END_TAG)
    if second_byte == _SLASH:
        return BBCODE | QUOTES * _starts_with(data, offset, end, _QUOTE_END_TAG)
    return CHECKBOXES * (second_byte == SPACE_BYTE and third_byte == _CLOSE_BRACKET)


@inline_kernel
def _starts_quote(data: ByteArray, offset: int, end: int) -> bool:
    for _ in range(3):
        offset += get_byte_or_space(data, offset, end) == SPACE_BYTE
    return get_byte_or_space(data, offset, end) == _GREATER_THAN or _starts_with(
        data, offset, end, _GREATER_THAN_ENTITY
    )


@inline_kernel
def _starts_with(data: ByteArray, offset: int, end: int, prefix: ByteArray) -> bool:
    """Return whether `data[offset:end]` starts with the lower-case `prefix`, in either case."""
    for index in range(len(prefix)):
        if get_byte_or_space(data, offset + index, end) | LOWERCASE_BIT != prefix[index] | LOWERCASE_BIT:
            return False
    return True
