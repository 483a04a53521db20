"""An index from terms to subjects, and the kernels that match it against a batch's tokens.

Each variant of a term has a key: a hash of its token sequence, or of the characters of a hashtag or handle. A token
that starts no term costs one filter lookup, regardless of the number of terms.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from moodwire.errors import ConfigurationError
from moodwire.jit.columns import BinaryColumn
from moodwire.jit.decorators import ByteArray, Int64Array, RecordArray, inline_kernel, kernel
from moodwire.jit.hashing import reduce_hash
from moodwire.text.characters import HASH_SEED, read_normalized_character, update_hash
from moodwire.text.features import HashArray
from moodwire.text.hashtags import WORD_SEPARATOR
from moodwire.text.repairs import replace_styled_letters
from moodwire.text.scanner import ENDS_CLAUSE, TokenBatch, tokenize_texts

MAX_TERM_TOKENS = 12
MAX_TERM_CHARACTERS = 100

# Entry types, in the order in which the entries of one key are sorted. A key is the prefix of a longer term, a minus
# term that excludes its entire text, a minus term that excludes the matches inside it, or a term.
PREFIX_ENTRY, EXCLUDE_TEXT_ENTRY, EXCLUDE_MENTION_ENTRY, MATCH_ENTRY = range(4)

# A match of a key: its tokens, its text's index, and a half-open range of index entries. The fields are narrow because
# a text of 1 MiB can have a million matches.
MATCH_DTYPE = np.dtype(
    [
        ("first_token", np.int64),
        ("token_count", np.int32),
        ("text", np.int32),
        ("first_entry", np.int32),
        ("end_entry", np.int32),
    ],
    align=True,
)

HANDLE_TOKEN = tokenize_texts(["@a"]).hashes[0]  # The scanner maps every handle to this token.

_KEY_FILTER_BYTES_PER_KEY = 4
_FIRST_TOKEN_FILTER_BYTES_PER_KEY = 16  # Every token is tested against this filter, so it needs fewer false positives.
_MAX_HASHTAG_TOKENS = 8  # Later tokens of a hashtag are ignored.
_MAX_MATCHES_PER_TOKEN = 128
_ONE = np.uint64(1)
_AT_SIGN, _HASH_SIGN, _DOT, _UNDERSCORE = b"@#._"

_HANDLE_OR_HASHTAG_PATTERN = re.compile(r"@[A-Za-z0-9_]+(?:[.@][A-Za-z][A-Za-z0-9_]*)*|#\w+")
_WORD_PATTERN = re.compile(r"[^\W_]+")
_WORD_SEPARATOR_PATTERN = re.compile(r"(?<=\w)[ -](?=\w)")
_UNMATCHABLE_PATTERN = re.compile(r"#|@\w|://|\bwww\.", re.IGNORECASE)


class TermIndex(NamedTuple):
    """A hash table of entries that are sorted by key and then by type.

    Attributes:
        keys: Each entry's key.
        entry_types: Each entry's `*_ENTRY` constant.
        subjects: Each entry's subject index.
        bucket_offsets: Bucket i has the entries from `bucket_offsets[i]` up to `bucket_offsets[i + 1]`.
        key_filter: A single-hash Bloom filter of all keys.
        first_token_filter: A single-hash Bloom filter of the first token of each term.
    """

    keys: HashArray
    entry_types: ByteArray
    subjects: Int64Array
    bucket_offsets: Int64Array
    key_filter: ByteArray
    first_token_filter: ByteArray

    @classmethod
    def from_terms(cls, terms_by_subject: Sequence[Sequence[str]]) -> TermIndex:
        """Build the index. Every term, without its minus sign, must pass `check_term`."""
        variants: list[str] = []
        variant_types: list[int] = []
        variant_subjects: list[int] = []
        for subject, terms in enumerate(terms_by_subject):
            for term, entry_type in _classify_terms(terms):
                term_variants = _expand_unicode_forms(term)
                variants += term_variants
                variant_types += [entry_type] * len(term_variants)
                variant_subjects += [subject] * len(term_variants)

        tokens = tokenize_texts(variants)
        variant_keys, prefix_keys = _compute_variant_keys(tokens, BinaryColumn.from_items(variants))
        prefix_keys = np.unique(prefix_keys)
        keys = np.concatenate([variant_keys, prefix_keys])
        entry_types = np.array(variant_types + [PREFIX_ENTRY] * len(prefix_keys), np.uint8)
        subjects = np.array(variant_subjects + [0] * len(prefix_keys), np.int64)
        order = np.lexsort((entry_types, keys))
        is_token_sequence = [variant[0] not in "@#" for variant in variants]
        first_tokens = tokens.hashes[tokens.offsets[:-1][is_token_sequence]]
        return cls(
            keys=keys[order],
            entry_types=entry_types[order],
            subjects=subjects[order],
            bucket_offsets=_compute_bucket_offsets(keys),
            key_filter=_build_filter(np.unique(keys), _KEY_FILTER_BYTES_PER_KEY),
            first_token_filter=_build_filter(np.unique(first_tokens), _FIRST_TOKEN_FILTER_BYTES_PER_KEY),
        )


def check_term(term: str) -> None:
    """Raise ConfigurationError if `term` exceeds a limit or can never match."""
    if len(term) > MAX_TERM_CHARACTERS:
        raise ConfigurationError(f"a term may have up to {MAX_TERM_CHARACTERS} characters, got {term[:40]!r}...")
    if _HANDLE_OR_HASHTAG_PATTERN.fullmatch(term):
        return
    if _UNMATCHABLE_PATTERN.search(term):
        raise ConfigurationError(f"{term!r} cannot match: # or @ may only start a one-word term, and URLs are ignored")
    if "*" in (term[:1], term[-1:]):
        raise ConfigurationError(f"{term!r} cannot match: terms have no wildcards, so list each form of the word")
    if not (term.isalnum() and term.isascii()) and not 0 < len(tokenize_texts([term]).hashes) <= MAX_TERM_TOKENS:
        raise ConfigurationError(f"a term must have from 1 to {MAX_TERM_TOKENS} words or symbols, got {term!r}")


def _classify_terms(terms: Sequence[str]) -> Iterator[tuple[str, int]]:
    """Yield one subject's terms, without minus signs, and their entry types."""
    included_sequences = {tuple(_WORD_PATTERN.findall(term.lower())) for term in terms if not term.startswith("-")}
    for term in terms:
        if not term.startswith("-"):
            yield term, MATCH_ENTRY
            continue
        words = tuple(_WORD_PATTERN.findall(term.lower()))
        subsequences = {words[start:end] for end in range(len(words) + 1) for start in range(end)}
        yield term[1:], EXCLUDE_TEXT_ENTRY if included_sequences.isdisjoint(subsequences) else EXCLUDE_MENTION_ENTRY


def _expand_unicode_forms(term: str) -> set[str]:
    """Return each variant of `term` with precomposed and with combining accents, for texts that are not normalized."""
    if term.isascii():
        return _expand_variants(term)
    variants = _expand_variants(term) | _expand_variants(
        unicodedata.normalize("NFC", replace_styled_letters(term)) or term
    )
    return variants | {unicodedata.normalize("NFD", variant) for variant in variants}


def _expand_variants(term: str) -> set[str]:
    """Return `term` and its hyphenated, possessive, hashtag and handle forms.

    >>> sorted(_expand_variants("a b"))
    ['#a_b', '#ab', '@a_b', '@ab', 'a b', "a b's", 'a-b', "a-b's"]
    """
    if _HANDLE_OR_HASHTAG_PATTERN.fullmatch(term):
        return {term}
    variants = {term, _WORD_SEPARATOR_PATTERN.sub(" ", term), _WORD_SEPARATOR_PATTERN.sub("-", term)}
    variants |= {f"{variant}'s" for variant in variants if variant[-1].isalpha()}
    if term[0].isalnum() and term[-1].isalnum():  # "#C" is not a variant of "C++".
        words = _WORD_PATTERN.findall(term)
        variants |= {sign + separator.join(words) for sign in "#@" for separator in ("", "_")}
    return variants


@inline_kernel
def _hash_characters(key: np.uint64, data: ByteArray, offset: int, end: int) -> np.uint64:
    """Return `key` updated with the normalized characters of `data[offset:end]`."""
    while offset < end:
        code_point, _, offset = read_normalized_character(data, offset, end)
        key = update_hash(key, code_point)
    return key


@inline_kernel
def _compute_token_key(tokens: TokenBatch, index: int) -> np.uint64:
    """Return one token's key. It includes a word's characters, because "ii" and "iii" have the same token."""
    token: np.uint64 = tokens.hashes[index]
    if token & ENDS_CLAUSE:
        return token
    return _hash_characters(token, tokens.data, tokens.spans[index, 0], tokens.spans[index, 1])


@inline_kernel
def _extend_sequence_key(key: np.uint64, tokens: TokenBatch, index: int) -> np.uint64:
    """Return the key of a token sequence after appending the token at `index`."""
    return update_hash(key, 0) ^ _compute_token_key(tokens, index)


@kernel
def _compute_variant_keys(tokens: TokenBatch, variants: BinaryColumn) -> tuple[HashArray, HashArray]:
    """Return each variant's key, and the keys of all proper prefixes of the variants' token sequences."""
    keys = np.empty(len(variants.starts), np.uint64)
    prefix_keys = np.empty(len(tokens.hashes), np.uint64)
    prefix_count = 0
    for row in range(len(keys)):
        start = variants.starts[row]
        if variants.data[start] == _AT_SIGN or variants.data[start] == _HASH_SIGN:
            keys[row] = _hash_characters(HASH_SEED, variants.data, start, start + variants.lengths[row])
            continue
        keys[row] = _compute_token_key(tokens, tokens.offsets[row])
        for index in range(tokens.offsets[row] + 1, tokens.offsets[row + 1]):
            prefix_keys[prefix_count] = keys[row]
            prefix_count += 1
            keys[row] = _extend_sequence_key(keys[row], tokens, index)
    return keys, prefix_keys[:prefix_count]


@kernel
def _compute_bucket_offsets(keys: HashArray) -> Int64Array:
    """Return the offsets of `len(keys)` buckets in the sorted keys. `reduce_hash` preserves their order."""
    bucket_sizes = np.zeros(len(keys) + 1, np.int64)
    for key in keys:
        bucket_sizes[reduce_hash(key, len(keys)) + _ONE] += 1
    return np.cumsum(bucket_sizes)


@kernel
def _build_filter(keys: HashArray, bytes_per_key: int) -> ByteArray:
    """Return a Bloom filter with one bit set per key."""
    bits = np.zeros((len(keys) + 1) * bytes_per_key, np.uint8)
    for key in keys:
        bit = reduce_hash(key, 8 * len(bits))
        bits[bit >> np.uint64(3)] |= _ONE << (bit & np.uint64(7))
    return bits


@inline_kernel
def _may_contain(bits: ByteArray, key: np.uint64) -> bool:
    bit = reduce_hash(key, 8 * len(bits))
    return bool(bits[bit >> np.uint64(3)] >> (bit & np.uint64(7)) & _ONE)


@inline_kernel
def _find_entry_range(term_index: TermIndex, key: np.uint64) -> tuple[int, int]:
    """Return the half-open range of the entries of `key`, which is empty if there are none."""
    if not _may_contain(term_index.key_filter, key):
        return 0, 0
    bucket = reduce_hash(key, len(term_index.keys))
    start = term_index.bucket_offsets[bucket]
    end = term_index.bucket_offsets[bucket + _ONE]
    while start < end and term_index.keys[start] != key:
        start += 1
    while start < end and term_index.keys[end - 1] != key:
        end -= 1
    return start, end


@kernel
def find_term_matches(tokens: TokenBatch, term_index: TermIndex) -> RecordArray:
    """Return a MATCH_DTYPE record for each occurrence of a term or a minus term, sorted by text."""
    candidates = np.empty(len(tokens.hashes), np.int64)
    candidates = candidates[: _select_candidates(tokens, term_index.first_token_filter, candidates)]
    capacity = 2 * (len(candidates) + _MAX_MATCHES_PER_TOKEN)
    while True:
        matches = np.empty(capacity, MATCH_DTYPE)
        match_count = _match_candidates(tokens, term_index, candidates, matches)
        if match_count >= 0:
            return matches[:match_count]
        capacity *= 4


@inline_kernel
def _select_candidates(tokens: TokenBatch, first_token_filter: ByteArray, candidates: Int64Array) -> int:
    """Write the indexes of the tokens that may start a term to `candidates`, branchlessly. Return their count."""
    candidate_count = np.uint64(0)
    for index in range(len(tokens.hashes)):
        token = tokens.hashes[index]
        follows_hash_sign = tokens.data[np.uint64(tokens.spans[index, 0] - 1)] == _HASH_SIGN
        candidates[candidate_count] = index
        candidate_count += np.uint64(
            _may_contain(first_token_filter, token) | (token == HANDLE_TOKEN) | follows_hash_sign
        )
    return int(np.int64(candidate_count))


@inline_kernel
def _match_candidates(tokens: TokenBatch, term_index: TermIndex, candidates: Int64Array, matches: RecordArray) -> int:
    """Fill `matches`, and return their count, or -1 if its capacity may be insufficient."""
    match_count = text = 0
    for index in candidates:
        while tokens.offsets[text + 1] <= index:
            text += 1
        if match_count + _MAX_MATCHES_PER_TOKEN > len(matches):
            return -1
        if tokens.hashes[index] == HANDLE_TOKEN:
            match_count = _match_handle(tokens, term_index, text, index, matches, match_count)
            continue
        if _may_contain(term_index.first_token_filter, tokens.hashes[index]):
            match_count = _match_sequences(tokens, term_index, text, index, matches, match_count)
        if starts_hashtag(tokens, text, index):
            match_count = _match_hashtag(tokens, term_index, text, index, matches, match_count)
    return match_count


@inline_kernel
def _match_key(
    term_index: TermIndex,
    key: np.uint64,
    text: int,
    first_token: int,
    end_token: int,
    matches: RecordArray,
    match_count: int,
) -> tuple[int, bool]:
    """Append a match if `key` is a term. Return the new `match_count`, and whether `key` is a term's proper prefix."""
    first_entry, end_entry = _find_entry_range(term_index, key)
    is_prefix = first_entry < end_entry and term_index.entry_types[first_entry] == PREFIX_ENTRY
    if first_entry + is_prefix < end_entry:
        match = matches[match_count]
        match["text"] = text
        match["first_token"] = first_token
        match["token_count"] = end_token - first_token
        match["first_entry"] = first_entry + is_prefix
        match["end_entry"] = end_entry
        match_count += 1
    return match_count, is_prefix


@inline_kernel
def _match_sequences(
    tokens: TokenBatch, term_index: TermIndex, text: int, first_token: int, matches: RecordArray, match_count: int
) -> int:
    """Match the token sequences that start at `first_token`, and return the new `match_count`."""
    key = _compute_token_key(tokens, first_token)
    end_token = first_token + 1
    match_count, is_prefix = _match_key(term_index, key, text, first_token, end_token, matches, match_count)
    while is_prefix and end_token < tokens.offsets[text + 1]:
        key = _extend_sequence_key(key, tokens, end_token)
        end_token += 1
        match_count, is_prefix = _match_key(term_index, key, text, first_token, end_token, matches, match_count)
    return match_count


@inline_kernel
def _match_handle(
    tokens: TokenBatch, term_index: TermIndex, text: int, index: int, matches: RecordArray, match_count: int
) -> int:
    """Match a handle such as "@ann.bsky.social" without and with its domain, and return the new `match_count`."""
    start = tokens.spans[index, 0]
    end = tokens.spans[index, 1]
    domain_start = start + 1
    while domain_start < end and tokens.data[np.uint64(domain_start)] not in (_DOT, _AT_SIGN):
        domain_start += 1
    key = _hash_characters(HASH_SEED, tokens.data, start, domain_start)
    match_count, _ = _match_key(term_index, key, text, index, index + 1, matches, match_count)
    if domain_start < end:
        key = _hash_characters(key, tokens.data, domain_start, end)
        match_count, _ = _match_key(term_index, key, text, index, index + 1, matches, match_count)
    return match_count


@inline_kernel
def _match_hashtag(
    tokens: TokenBatch, term_index: TermIndex, text: int, first_token: int, matches: RecordArray, match_count: int
) -> int:
    """Match each contiguous range of a hashtag's tokens ("#iPhoneFail" has 3), and return the new `match_count`."""
    max_end_token = min(first_token + _MAX_HASHTAG_TOKENS, tokens.offsets[text + 1])
    end_token = first_token + 1
    while end_token < max_end_token and continues_hashtag(tokens, end_token):
        end_token += 1
    for range_start in range(first_token, end_token):
        key = update_hash(HASH_SEED, _HASH_SIGN)
        for index in range(range_start, end_token):
            key = _hash_characters(key, tokens.data, tokens.spans[index, 0], tokens.spans[index, 1])
            match_count, _ = _match_key(term_index, key, text, range_start, index + 1, matches, match_count)
    return match_count


@inline_kernel
def starts_hashtag(tokens: TokenBatch, text: int, index: int) -> bool:
    """Return whether the token at `index` directly follows a hash sign in the text with index `text`."""
    start = tokens.spans[np.uint64(index), 0]
    return bool((tokens.data[np.uint64(start - 1)] == _HASH_SIGN) & (start > tokens.starts[text]))


@inline_kernel
def continues_hashtag(tokens: TokenBatch, index: int) -> bool:
    """Return whether the token at `index` is a word or an underscore that follows the previous token with no space."""
    start = tokens.spans[index, 0]
    is_hashtag_token = not tokens.hashes[index] & ENDS_CLAUSE or tokens.data[start] == _UNDERSCORE
    previous_end = tokens.spans[index - 1, 1]
    return bool(is_hashtag_token and start == previous_end + (tokens.data[previous_end] == WORD_SEPARATOR))
