"""The n-gram tokenizers' scanner: one compiled pass over UTF-8 bytes that finds tokens and hashes them.

A token is a 64-bit hash whose two lowest bits are the flags IS_WORD and ENDS_CLAUSE. Each `_read_*` kernel takes an
`offset` and the text's `end`, and returns a token and the offset after it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from moodwire.jit.buffers import copy_bytes
from moodwire.jit.columns import BinaryColumn, StringColumn
from moodwire.jit.decorators import ByteArray, Int64Array, inline_kernel, kernel
from moodwire.jit.intrinsics import BLOCK_BYTES, copy_block
from moodwire.text import characters
from moodwire.text.characters import (
    DIGIT,
    EMOJI,
    HASH_SEED,
    KIND_BITS,
    LOOKAHEAD_BYTES,
    LOWERCASE_BIT,
    PUNCTUATION,
    SPACE_BYTE,
    WHITESPACE,
    finalize_hash,
    get_byte_or_space,
    hash_word,
    read_normalized_character,
    update_hash,
)
from moodwire.text.features import IS_WORD, HashArray
from moodwire.text.markup import strip_markup

PADDING_BYTES = 32  # Kernels read in blocks, and therefore up to this many bytes past the last text.

ENDS_CLAUSE = np.uint64(2)
_PUNCTUATION_FLAGS = ENDS_CLAUSE
_EMOTICON_FLAGS = IS_WORD | ENDS_CLAUSE
_NO_TOKEN = np.uint64(0)

_APOSTROPHE, _SLASH, _DOT, _COLON, _AT_SIGN, _HASH_SIGN, _LESS_THAN, _UNDERSCORE = b"'/.:@#<_"
_DIGIT_THREE, _LETTER_H, _LETTER_W = b"3hw"


class TokenBatch(NamedTuple):
    """The tokens of a batch of texts.

    Attributes:
        hashes: The tokens. Text i has `hashes[offsets[i] : offsets[i + 1]]`.
        offsets: Shape (text_count + 1,).
        data: The UTF-8 bytes that were scanned, after markup removal.
        spans: Shape (token_count, 2). Token j was read from `data[spans[j, 0] : spans[j, 1]]`.
        starts: The offset of each text in `data`.
    """

    hashes: HashArray
    offsets: Int64Array
    data: ByteArray
    spans: Int64Array
    starts: Int64Array

    def get_token_strings(self) -> list[str]:
        """Return each token's source text, with words in lower case.

        >>> tokenize_texts(["<b>So</b> good :D"]).get_token_strings()
        ['so', 'good', ':D']
        """
        texts = [self.data[start:end].tobytes().decode() for start, end in self.spans.tolist()]
        return [text if token & ENDS_CLAUSE else text.lower() for text, token in zip(texts, self.hashes, strict=True)]


def tokenize_texts(texts: Sequence[str], remove_markup: bool = True) -> TokenBatch:
    """Return the tokens of `texts`, after removing HTML, Markdown and escapes if `remove_markup` is true."""
    return scan_texts(pack_texts(texts), remove_markup)


def to_text_column(texts: Sequence[str]) -> BinaryColumn:
    """Return `texts` as a UTF-8 column. The column of a StringColumn is not copied."""
    if type(texts) is StringColumn:
        return texts.column
    try:
        return BinaryColumn.from_items(texts)
    except TypeError:  # msgspec does not encode subclasses of str, such as NumPy's.
        return BinaryColumn.from_items([str(text) if isinstance(text, str) else text for text in texts])


def pack_texts(texts: Sequence[str]) -> BinaryColumn:
    """Return a padded copy of `texts`, which the caller may modify."""
    column = to_text_column(texts)
    return copy_with_padding(column.data, column.starts, column.lengths)


@inline_kernel
def copy_blocks(output: ByteArray, output_offset: int, data: ByteArray, start: int, length: int) -> int:
    """Like `copy_bytes`, but faster for short ranges, because it may overwrite `output` past the copy."""
    if max(start - len(data), output_offset - len(output)) + length + BLOCK_BYTES > 0:
        return copy_bytes(output, output_offset, data, start, length)
    for index in range(0, length, BLOCK_BYTES):
        copy_block(output, output_offset + index, data, start + index)
    return output_offset + length


@kernel
def copy_with_padding(data: ByteArray, starts: Int64Array, lengths: Int64Array) -> BinaryColumn:
    """Copy a column, with a space before each text and more than PADDING_BYTES spaces after the last.

    The leading space lets kernels read the byte before any token. A null item becomes an empty text.
    """
    size = PADDING_BYTES + 1
    for length in lengths:
        size += max(length, 0) + 1
    output = np.empty(size, np.uint8)
    output_starts = np.empty(len(starts), np.int64)
    output_lengths = np.empty(len(starts), np.int64)
    offset = 0
    for row in range(len(starts)):
        output[offset] = SPACE_BYTE
        output_starts[row] = offset + 1
        output_lengths[row] = max(lengths[row], 0)
        offset = copy_blocks(output, offset + 1, data, starts[row], output_lengths[row])
    output[offset:] = SPACE_BYTE
    return BinaryColumn(output, output_starts, output_lengths)


@kernel
def scan_texts(texts: BinaryColumn, remove_markup: bool) -> TokenBatch:
    """Tokenize a column from `pack_texts` or `copy_with_padding`. Markup removal modifies it in place."""
    data, starts, lengths = texts
    if remove_markup:
        strip_markup(data, starts, lengths)
    hashes = np.empty(len(data), np.uint64)
    spans = np.empty((len(data), 2), np.int64)
    offsets = np.empty(len(starts) + 1, np.int64)
    token_count = scan_tokens(data, starts, lengths, hashes, offsets, spans)
    return TokenBatch(hashes[:token_count], offsets, data, spans[:token_count], starts)


@inline_kernel
def scan_tokens(
    data: ByteArray, starts: Int64Array, lengths: Int64Array, hashes: HashArray, offsets: Int64Array, spans: Int64Array
) -> int:
    """Fill `hashes`, `offsets` and `spans` as TokenBatch defines them, and return the token count.

    `hashes` and `spans` must have capacity for one token per byte of `data`.
    """
    offsets[0] = 0
    for row in range(len(offsets) - 1):
        if starts[row] + lengths[row] + LOOKAHEAD_BYTES > len(data):
            raise ValueError("data needs padding after the last text")
        offsets[row + 1] = _scan_text(data, starts[row], starts[row] + lengths[row], hashes, offsets[row], spans)
    return int(offsets[-1])


@inline_kernel
def _scan_text(data: ByteArray, start: int, end: int, hashes: HashArray, token_count: int, spans: Int64Array) -> int:
    """Append the tokens of `data[start:end]` to `hashes` and `spans`, and return the new `token_count`."""
    offset = start
    in_hashtag = False
    while offset < end:
        token_start = offset
        code_point, kind, offset = read_normalized_character(data, token_start, end)
        if kind <= DIGIT:
            word_limit = _find_camel_case_boundary(data, token_start, end) if in_hashtag else end
            token, offset = hash_word(data, token_start, word_limit)
            in_hashtag = word_limit < end
            if _is_url_prefix(data, token_start, offset, end):
                token = _NO_TOKEN
                offset = _skip_url(data, offset, end)
        elif kind == PUNCTUATION:
            follows_space = token_start == start or data[token_start - 1] <= SPACE_BYTE
            token, offset = _read_punctuation(data, token_start, end, follows_space)
            in_hashtag = code_point == _HASH_SIGN and characters.IS_ALPHANUMERIC[get_byte_or_space(data, offset, end)]
        elif kind == WHITESPACE:
            token = _NO_TOKEN
        else:
            token = finalize_hash(update_hash(HASH_SEED, code_point), _EMOTICON_FLAGS if kind == EMOJI else IS_WORD)
        if token != _NO_TOKEN:
            hashes[np.uint64(token_count)] = token
            spans[np.uint64(token_count), 0] = token_start
            spans[np.uint64(token_count), 1] = offset
            token_count += 1
        offset += get_byte_or_space(data, offset, end) == SPACE_BYTE  # Saves an iteration for most spaces.
    return token_count


@inline_kernel
def _read_punctuation(data: ByteArray, offset: int, end: int, follows_space: bool) -> tuple[np.uint64, int]:
    """Read an emoticon, a handle or a punctuation character. A run of one ASCII character is a distinct token."""
    token, next_offset = _read_emoticon(data, offset, end, follows_space)
    if token != _NO_TOKEN:
        return token, next_offset
    code_point, _, next_offset = read_normalized_character(data, offset, end)
    next_byte = get_byte_or_space(data, next_offset, end)
    state = update_hash(HASH_SEED, code_point)
    if code_point == _AT_SIGN and characters.IS_HANDLE_CHARACTER[next_byte]:
        return finalize_hash(update_hash(state, _UNDERSCORE), _PUNCTUATION_FLAGS), _skip_handle(data, next_offset, end)
    if next_byte == code_point < 0x80:
        token = finalize_hash(update_hash(state, code_point), _PUNCTUATION_FLAGS)
        return token, _skip_run(data, next_offset, end, code_point)
    return _NO_TOKEN if code_point == _HASH_SIGN else finalize_hash(state, _PUNCTUATION_FLAGS), next_offset


@inline_kernel
def _read_emoticon(data: ByteArray, offset: int, end: int, follows_space: bool) -> tuple[np.uint64, int]:
    """Read a face or a heart, else return _NO_TOKEN. It must not overlap a word: "rating:Disappointing" has no ":D"."""
    first = get_byte_or_space(data, offset, end)
    second = get_byte_or_space(data, offset + 1, end)
    third = get_byte_or_space(data, offset + 2, end)
    state = update_hash(HASH_SEED, first)
    is_heart = first == _LESS_THAN
    if characters.IS_EMOTICON_EYES[first] or is_heart:
        has_nose = second == _SLASH if is_heart else characters.IS_EMOTICON_NOSE[second]
        mouth = third if has_nose else second
        has_mouth = mouth == _DIGIT_THREE if is_heart else characters.IS_EMOTICON_MOUTH[mouth]
        if has_mouth:
            next_offset = _skip_run(data, offset + 2 + has_nose, end, mouth)
            next_byte = get_byte_or_space(data, next_offset, end)
            if characters.IS_BRACKET[mouth] or not characters.IS_ALPHANUMERIC[next_byte]:
                if has_nose and second in (_APOSTROPHE, _SLASH):  # ":'(" and "</3" differ from ":(" and "<3".
                    state = update_hash(state, second)
                state = update_hash(state, characters.CHARACTER_TABLE[mouth] >> KIND_BITS)
                return finalize_hash(state, _EMOTICON_FLAGS), next_offset
    elif follows_space and characters.IS_BRACKET[first] and characters.IS_EMOTICON_EYES[second] and third <= SPACE_BYTE:
        return finalize_hash(update_hash(state, second), _EMOTICON_FLAGS), offset + 2  # Reversed, as in "(:".
    elif second == _UNDERSCORE and third == first and first != _UNDERSCORE:
        return finalize_hash(update_hash(state, second), _EMOTICON_FLAGS), offset + 3  # Upright, as in "-_-".
    return _NO_TOKEN, offset


@inline_kernel
def _is_url_prefix(data: ByteArray, word_start: int, word_end: int, end: int) -> bool:
    """Return whether the word starts with "h" and precedes "://", or is "www" and precedes a dot."""
    first_letter = get_byte_or_space(data, word_start, end) | LOWERCASE_BIT
    next_byte = get_byte_or_space(data, word_end, end)
    if next_byte == _COLON:
        return (
            first_letter == _LETTER_H
            and get_byte_or_space(data, word_end + 1, end) == _SLASH
            and get_byte_or_space(data, word_end + 2, end) == _SLASH
        )
    if next_byte != _DOT or word_end - word_start != len("www"):
        return False
    return first_letter == _LETTER_W and data[word_start + 1] == data[word_start] == data[word_start + 2]


@inline_kernel
def _skip_url(data: ByteArray, offset: int, end: int) -> int:
    while SPACE_BYTE < get_byte_or_space(data, offset, end) < 0x80:
        offset += 1
    return offset


@inline_kernel
def _skip_handle(data: ByteArray, offset: int, end: int) -> int:
    """Return the offset after a handle, including a domain as in "@ann.bsky.social" or "@ann@example.org"."""
    while characters.IS_HANDLE_CHARACTER[get_byte_or_space(data, offset, end)] or (
        get_byte_or_space(data, offset, end) in (_DOT, _AT_SIGN)
        and characters.IS_LOWERCASE[get_byte_or_space(data, offset + 1, end)]
    ):
        offset += 1
    return offset


@inline_kernel
def _skip_run(data: ByteArray, offset: int, end: int, byte: int) -> int:
    while get_byte_or_space(data, offset, end) == byte:
        offset += 1
    return offset


@inline_kernel
def _find_camel_case_boundary(data: ByteArray, offset: int, end: int) -> int:
    """Return the start of the next word in a hashtag such as "#BestDayEver", or `end` if there is none."""
    while characters.IS_ALPHANUMERIC[get_byte_or_space(data, offset, end)]:
        if (
            characters.IS_LOWERCASE[get_byte_or_space(data, offset, end)]
            and characters.IS_UPPERCASE[get_byte_or_space(data, offset + 1, end)]
        ):
            return offset + 1
        offset += 1
    return end
