"""The `freq` recipe's tokenizer: NLTK's tweet tokens, without stop words and punctuation, stemmed.

Preprocessing removes tickers, a leading "RT", URLs and hash signs. A compiled scanner then tokenizes the chunks that
contain only words, numbers and punctuation, and NLTK's pattern tokenizes the rest.
"""

import re
import sys
from collections.abc import Sequence
from itertools import combinations, filterfalse
from string import punctuation

import numpy as np
import regex  # type: ignore[import-untyped]
from nltk.tokenize import casual
from numpy.typing import NDArray

from moodwire.jit.buffers import contains_byte
from moodwire.jit.columns import BinaryColumn
from moodwire.jit.decorators import ByteArray, Int64Array, inline_kernel, kernel
from moodwire.jit.utf8 import decode_code_point, is_continuation_byte
from moodwire.text.baseline.cached_tokenizer import (
    INNER_SPACE,
    IS_WHITESPACE,
    KEEP_SURROGATES,
    LINE_END,
    TOKEN_END,
    CachedTokenizer,
    CodePointArray,
    from_code_points,
    to_code_points,
)
from moodwire.text.baseline.porter_stemmer import stem_words
from moodwire.text.characters import LOWERCASE_BIT, MAX_CODE_POINT, SPACE_BYTE, build_byte_mask

_DOLLAR_SIGN, _HASH_SIGN, _DOT, _COLON, _SLASH = b"$#.:/"
_CAPITAL_R, _CAPITAL_T, _LETTER_H, _LETTER_S, _LETTER_T = b"RThst"
_HTTP = tuple(b"http")

_FALLBACK_MARKER = ord("\t")  # Prefix of a line that the scanner leaves to NLTK's pattern.
_FALLBACK_LINE_PATTERN = re.compile(f"{chr(_FALLBACK_MARKER)}(.*)")
_ENTITY_SPAN_PATTERN = re.compile("&.*;")  # Covers all entities in a line.
# The recipe tests `token in string.punctuation`, which is true for every substring, such as ":;".
_PUNCTUATION_TOKENS = {punctuation[start:end] for start, end in combinations(range(len(punctuation) + 1), 2)}

# Character kinds for preprocessing, as `\w` and `\d` match them in the `re` module.
_WORD_KIND, _DIGIT_KIND = 1, 2
_MAY_PRECEDE_NUMBER = build_byte_mask("*)-")
_MAY_PRECEDE_INNER_SPACE = build_byte_mask(".*)-")
_MAY_FOLLOW_INNER_SPACE = build_byte_mask(".*()-")
_MAY_START_NUMBER = build_byte_mask(" .*)-0123456789") | (np.arange(256) >= 0xC0)

# Character class flags for the scanner, as the `regex` module matches them.
_LETTER, _DIGIT, _WORD, _NEEDS_FALLBACK, _EYES, _NOSE, _MOUTH, _JOINER = (1 << bit for bit in range(8))
_PATTERNS_BY_CLASS = {
    _LETTER: r"[^\W\d_]",
    _DIGIT: r"\d",
    _WORD: r"\w",
    # Characters of tags, arrows, addresses, emoji sequences and flags, and those that NLTK matches as ASCII or space.
    _NEEDS_FALLBACK: r"[<>@#\u200d\U0001f3f4\U0001f3fb-\U0001f3ff\U0001f1e6-\U0001f1ff\U0001ffffİıſ\u212a]|[^\S \n]",
    _EYES: r"[:;=8]",
    _NOSE: r"[-oO*']",
    _MOUTH: r"[][(){}dDpP/:|\\]",
    _JOINER: r"['_-]",
}
_IS_SIGN = build_byte_mask("+-")
_IS_NUMBER_SEPARATOR = build_byte_mask(",/.:-")
_MAY_END_URL_SCHEME = build_byte_mask("pPsS")
_MIN_PHONE_DIGITS = 7


def _build_kind_table() -> ByteArray:
    """Return _DIGIT_KIND, _WORD_KIND or 0 for each code point."""
    characters = np.arange(sys.maxunicode + 1, dtype=np.uint32).view("U1")
    is_word = np.strings.isalnum(characters) | (characters == "_")
    return np.select([np.strings.isdecimal(characters), is_word], np.array([_DIGIT_KIND, _WORD_KIND], np.uint8))


def _build_class_table() -> ByteArray:
    """Return each code point's class flags. NLTK uses `regex`, whose Unicode version differs from Python's."""
    classes = np.zeros(MAX_CODE_POINT + 1, np.uint8)
    characters = from_code_points(np.arange(MAX_CODE_POINT + 1, dtype=np.int32))
    for flag, pattern in _PATTERNS_BY_CLASS.items():
        for match in regex.finditer(f"(?:{pattern})+", characters):
            classes[match.start() : match.end()] |= flag
    return classes


_KIND_TABLE = _build_kind_table()
_CLASS_TABLE = _build_class_table()


def build_tweet_tokenizer(stop_words: Sequence[str]) -> CachedTokenizer:
    """Return a `tweet-1` tokenizer that drops `stop_words`."""
    find_tokens = casual.TweetTokenizer().PHONE_WORD_RE.findall
    dropped_tokens = {*stop_words, *_PUNCTUATION_TOKENS} - {"\n"}

    # NLTK's timeout is disabled: it is meant for one text, and a suspended process would exceed it.
    def tokenize_with_nltk(match: re.Match[str]) -> str:
        return "\r".join([*find_tokens(match[1], timeout=None), ""])

    def tokenize_lines(lines: str) -> bytes:
        """Apply each stage of `TweetTokenizer.tokenize` to all lines at once, then filter and stem the tokens."""
        lines = _ENTITY_SPAN_PATTERN.sub(_replace_entities, lines)
        lines = casual.HANDLES_RE.sub(" ", lines, timeout=None)
        lines = from_code_points(_scan_lines(to_code_points(lines), _CLASS_TABLE))
        lines = _FALLBACK_LINE_PATTERN.sub(tokenize_with_nltk, lines)
        lines = "\r".join(filterfalse(dropped_tokens.__contains__, lines.lower().split("\r")))
        return from_code_points(stem_words(to_code_points(lines))).encode(errors=KEEP_SURROGATES)

    def preprocess_texts(texts: BinaryColumn) -> None:
        _preprocess_tweets(texts.data, texts.starts, texts.lengths, _KIND_TABLE)

    return CachedTokenizer(tokenize_lines, preprocess_texts)


def _replace_entities(match: re.Match[str]) -> str:
    """Decode entities. A newline would end the line, so it becomes a carriage return, which is equivalent in NLTK."""
    return str(casual._replace_html_entities(match[0])).replace("\n", "\r")  # noqa: SLF001


@kernel
def _preprocess_tweets(data: ByteArray, starts: Int64Array, lengths: Int64Array, kind_table: ByteArray) -> None:
    """Remove tickers, a leading "RT", URLs and hash signs from a padded column in place, and protect inner spaces."""
    for row in range(len(starts)):
        start = starts[row]
        end = start + lengths[row]
        if contains_byte(data, start, end, _DOLLAR_SIGN):
            end = _remove_tickers(data, start, end, kind_table)
        starts_with_rt = end - start > 2 and data[start] == _CAPITAL_R and data[start + 1] == _CAPITAL_T
        if starts_with_rt and IS_WHITESPACE[data[start + 2]]:
            start += 2
            while start < end and IS_WHITESPACE[data[start]]:
                start += 1
        if contains_byte(data, start, end, _SLASH) or contains_byte(data, start, end, _HASH_SIGN):
            end = _remove_urls_and_hash_signs(data, start, end)
        data[end] = 0  # A sentinel that ends the lookahead of the kernels below.
        if _may_have_inner_spaces(data, start, end, kind_table):
            _protect_inner_spaces(data, start, end, kind_table)
        starts[row] = start
        lengths[row] = end - start


@inline_kernel
def _get_kind(data: ByteArray, offset: int, kind_table: ByteArray) -> int:
    code_point, _ = decode_code_point(data, offset, len(data))
    return kind_table[min(code_point, len(kind_table) - 1)]  # type: ignore[no-any-return]


@inline_kernel
def _remove_tickers(data: ByteArray, start: int, end: int, kind_table: ByteArray) -> int:
    """Delete each dollar sign and the word characters after it, and return the new end."""
    write_offset = start
    in_ticker = False
    for offset in range(start, end):
        if not is_continuation_byte(data[offset]):
            in_ticker = data[offset] == _DOLLAR_SIGN or (
                in_ticker and _get_kind(data, offset, kind_table) >= _WORD_KIND
            )
        data[write_offset] = data[offset]
        write_offset += not in_ticker
    return write_offset


@inline_kernel
def _remove_urls_and_hash_signs(data: ByteArray, start: int, end: int) -> int:
    """Delete HTTP URLs and hash signs, and return the new end."""
    offset = write_offset = start
    while offset < end:
        byte = data[np.uint64(offset)]
        if (byte == _LETTER_H) & (data[np.uint64(offset + 1)] == _LETTER_T) and _starts_url(data, offset, end):
            while offset < end and not IS_WHITESPACE[data[offset]]:
                offset += 1
        else:
            data[np.uint64(write_offset)] = byte
            write_offset += byte != _HASH_SIGN
            offset += 1
    return write_offset


@inline_kernel
def _starts_url(data: ByteArray, offset: int, end: int) -> bool:
    """Return whether "http://" or "https://" and a non-whitespace byte start at `offset`."""
    scheme_end = offset + 4 + (data[offset + 4] == _LETTER_S)
    return bool(
        (data[offset], data[offset + 1], data[offset + 2], data[offset + 3]) == _HTTP
        and (data[scheme_end], data[scheme_end + 1], data[scheme_end + 2]) == (_COLON, _SLASH, _SLASH)
        and scheme_end + 3 < end
        and not IS_WHITESPACE[data[scheme_end + 3]]
    )


@inline_kernel
def _may_have_inner_spaces(data: ByteArray, start: int, end: int, kind_table: ByteArray) -> bool:
    """Return whether the text may have an ellipsis (". . .") or a phone number, which NLTK matches across spaces."""
    for space_offset in range(start, end):
        if (data[np.uint64(space_offset)] == SPACE_BYTE) & _MAY_START_NUMBER[data[np.uint64(space_offset + 1)]]:
            offset = space_offset + 1 + _MAY_PRECEDE_NUMBER[data[space_offset + 1]]
            offset += data[offset] == SPACE_BYTE
            digit_count = 0
            while digit_count < 3 and _get_kind(data, offset, kind_table) == _DIGIT_KIND:
                _, offset = decode_code_point(data, offset, len(data))
                digit_count += 1
            if digit_count == 3 or data[space_offset + 1] == _DOT:
                return True
    return False


@inline_kernel
def _protect_inner_spaces(data: ByteArray, offset: int, end: int, kind_table: ByteArray) -> None:
    """Replace the spaces that may be inside an NLTK token with INNER_SPACE, so that the token stays in one chunk."""
    while offset < end:
        may_join = _MAY_PRECEDE_INNER_SPACE[data[offset]] or _get_kind(data, offset, kind_table) == _DIGIT_KIND
        _, run_start = decode_code_point(data, offset, len(data))
        offset = run_start
        while offset < end and data[offset] == SPACE_BYTE:
            offset += 1
        if may_join and (_MAY_FOLLOW_INNER_SPACE[data[offset]] or _get_kind(data, offset, kind_table) == _DIGIT_KIND):
            for space_offset in range(run_start, offset):
                data[space_offset] = INNER_SPACE


@kernel
def _scan_lines(lines: CodePointArray, class_table: ByteArray) -> CodePointArray:
    """Shorten each run of a character to three, and write TOKEN_END after each token and each LINE_END.

    A line that needs NLTK's pattern is not split, and is prefixed with _FALLBACK_MARKER.
    """
    output = np.empty(3 * len(lines), np.int32)
    line = np.empty(len(lines) + 2, np.int32)
    classes = np.empty(len(lines) + 2, np.uint8)
    output_length = length = 0
    for code_point in lines:
        if length < 3 or not code_point == line[length - 1] == line[length - 2] == line[length - 3]:
            line[length] = code_point
            classes[length] = class_table[min(code_point, MAX_CODE_POINT)]
            length += 1
        if code_point == LINE_END:
            end = -1 if _needs_fallback(line, classes, length) else _write_tokens(line, classes, output, output_length)
            if end < 0:
                output[output_length] = _FALLBACK_MARKER
                for index in range(length - 1):
                    output[output_length + 1 + index] = line[index]
                end = output_length + length
            output[end] = LINE_END
            output[end + 1] = TOKEN_END
            output_length = end + 2
            length = 0
    return output[:output_length]


@inline_kernel
def _needs_fallback(line: CodePointArray, classes: ByteArray, length: int) -> bool:
    """Return whether the line has a _NEEDS_FALLBACK character, or may contain a URL, a domain or a phone number."""
    digit_count = 0
    has_dot = False
    for index in range(length):
        code_point = line[index]
        digit_count += classes[index] & _DIGIT > 0
        if classes[index] & _NEEDS_FALLBACK or (code_point == _SLASH and has_dot):
            return True
        if code_point == _DOT:
            has_dot = True
            follows_word = index > 0 and classes[index - 1] & _WORD != 0
            if follows_word and classes[index + 1] & _LETTER and classes[index + 2] & _LETTER:
                return True
        if (
            code_point == _COLON
            and index > 3
            and line[index - 3] | LOWERCASE_BIT == _LETTER_T
            and _is_in_mask(_MAY_END_URL_SCHEME, line[index - 1])
        ):
            return True
    return digit_count >= _MIN_PHONE_DIGITS


@inline_kernel
def _write_tokens(line: CodePointArray, classes: ByteArray, output: CodePointArray, output_length: int) -> int:
    """Append the line's tokens to `output`. Return the new `output_length`, or -1 if it may contain an emoticon."""
    start = 0
    while line[start] != LINE_END:
        first = classes[start]
        second = classes[start + 1]
        last = second | classes[start + 2] if second & _NOSE else second
        if (first & _EYES and last & _MOUTH) or (first & _MOUTH and last & _EYES):
            return -1
        end = _find_token_end(line, classes, start)
        if line[start] != SPACE_BYTE:
            for index in range(start, end):
                output[output_length] = line[index]
                output_length += 1
            output[output_length] = TOKEN_END
            output_length += 1
        start = end
    return output_length


@inline_kernel
def _find_token_end(line: CodePointArray, classes: ByteArray, start: int) -> int:
    """Match the last five alternatives of NLTK's pattern: joined word, number, word, ellipsis, any character."""
    if classes[start] & _LETTER:
        end = _skip_classes(classes, start, _LETTER | _JOINER)
        while not classes[end - 1] & _LETTER:
            end -= 1
        if end - start >= 3:
            return end
    digits_start = start + _is_in_mask(_IS_SIGN, line[start])
    end = _skip_classes(classes, digits_start, _DIGIT)
    if end > digits_start and _is_in_mask(_IS_NUMBER_SEPARATOR, line[end]) and classes[end + 1] & _DIGIT:
        end = _skip_classes(classes, end + 1, _DIGIT)
        return end + _is_in_mask(_IS_SIGN, line[end])
    if classes[start] & _WORD:
        return _skip_classes(classes, start, _WORD)
    end = index = start + 1
    while line[start] == _DOT and line[index] in (_DOT, SPACE_BYTE):
        if line[index] == _DOT:
            end = index + 1
        index += 1
    return end


@inline_kernel
def _skip_classes(classes: ByteArray, index: int, flags: int) -> int:
    while classes[index] & flags:
        index += 1
    return index


@inline_kernel
def _is_in_mask(byte_mask: NDArray[np.bool_], code_point: int) -> bool:
    return bool(code_point < 0x80 and byte_mask[code_point])
