"""The `ngram` tokenizers: each token yields a unigram, which may be negated, and a bigram with the previous token.

`ngram-2` also removes markup and stop words, pairs a negator with each word in its scope, and reduces the values of a
sentence's features before "but". `ngram-3` is `ngram-2` after text normalization.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from moodwire.jit.decorators import ByteArray, Int64Array, RecordArray, inline_kernel, kernel
from moodwire.text.features import IS_WORD, Features, FeatureValueArray, HashArray
from moodwire.text.normalization import normalize_texts
from moodwire.text.phrases import build_phrase_automaton, merge_phrases
from moodwire.text.scanner import ENDS_CLAUSE, TokenBatch, tokenize_texts

NEGATION_WINDOW_SIZE = 3
CONCESSION_WEIGHT = 0.4
CONTRAST_WORDS = ("but", "however")
SENTENCE_TERMINATORS = (".", "!", "!!", "?", "??")

# Token classes.
NO_TOKEN_CLASS, NEGATOR, STOP_WORD, CONTRAST, SENTENCE_END = range(5)

_SLOT_BITS = 15
_SLOT_COUNT = 1 << _SLOT_BITS
_SLOT_SHIFT = np.uint64(64 - _SLOT_BITS)
MAX_CLASSIFIED_TOKENS = _SLOT_COUNT // 4

_START_TOKEN = np.uint64(0x13198A2E03707344)  # Precedes each text's first token.
_START_TOKEN_INDEX = -1
_NEGATION_MASK = np.uint64(0xA4093822299F31D0)
_BIGRAM_MULTIPLIER = np.uint64(0xD6E8FEB86659FD93)
_HALF_WIDTH = np.uint64(32)
_MAX_FEATURES_PER_TOKEN = 3

# The indexes of the tokens that a feature was built from. They are equal for a unigram.
_ORIGIN_DTYPE = np.dtype([("first_token", np.int64), ("last_token", np.int64)], align=True)


class TokenClassTable(NamedTuple):
    """Maps tokens to classes with linear probing. Its load factor is low, so most lookups end at an empty slot."""

    classes: ByteArray
    hashes: HashArray

    @classmethod
    def from_words(cls, words_by_class: Mapping[int, Sequence[str]]) -> TokenClassTable:
        """Assign each nonzero class to all tokens of its words. A token in several classes gets the last."""
        class_by_token = {
            token: token_class
            for token_class, words in words_by_class.items()
            for token in tokenize_texts(words, remove_markup=False).hashes
        }
        if len(class_by_token) > MAX_CLASSIFIED_TOKENS:
            raise ValueError(f"its tokenizer lists over {MAX_CLASSIFIED_TOKENS:,} words")
        capacity = _SLOT_COUNT + MAX_CLASSIFIED_TOKENS  # Probing never wraps around.
        table = cls(classes=np.zeros(capacity, np.uint8), hashes=np.zeros(capacity, np.uint64))
        for token, token_class in class_by_token.items():
            slot = int(token >> _SLOT_SHIFT)
            slot += int(table.classes[slot:].argmin())
            table.classes[slot] = token_class
            table.hashes[slot] = token
        return table


@inline_kernel
def get_token_class(token: np.uint64, table: TokenClassTable) -> int:
    """Return the class of `token`, or NO_TOKEN_CLASS."""
    slot = token >> _SLOT_SHIFT
    # `&` does not short-circuit, which avoids a branch misprediction.
    while (table.classes[slot] != NO_TOKEN_CLASS) & (table.hashes[slot] != token):
        slot += np.uint64(1)
    return int(table.classes[slot])


class NgramTokenizer:
    """The `ngram` tokenizer of `version` 1, 2 or 3. Version 1 ignores `stop_words`.

    Each occurrence of one of `phrases` becomes a single token.

    >>> NgramTokenizer(["not"]).get_feature_names("Not so good")
    ['not', '(start) not', 'so (negated)', 'not so', 'good (negated)', 'so good', 'not … good']
    """

    def __init__(
        self, negators: Sequence[str], stop_words: Sequence[str] = (), version: int = 2, phrases: Sequence[str] = ()
    ) -> None:
        self.version = version
        self.phrase_automaton = build_phrase_automaton(phrases, self.scan_texts) if phrases else None
        words_by_class: dict[int, Sequence[str]] = {}
        if version > 1:
            words_by_class = {STOP_WORD: stop_words, CONTRAST: CONTRAST_WORDS, SENTENCE_END: SENTENCE_TERMINATORS}
        self.token_classes = TokenClassTable.from_words(words_by_class | {NEGATOR: negators})

    def scan_texts(self, texts: Sequence[str]) -> TokenBatch:
        """Return the scanner's tokens of `texts`, in which phrases are not merged."""
        return tokenize_texts(normalize_texts(texts) if self.version > 2 else texts, remove_markup=self.version > 1)

    def tokenize_texts(self, texts: Sequence[str]) -> TokenBatch:
        """Return the tokens of `texts`, with phrases merged."""
        tokens = self.scan_texts(texts)
        return merge_phrases(tokens, self.phrase_automaton)[0] if self.phrase_automaton else tokens

    def build_features(self, tokens: TokenBatch, origins: RecordArray | None = None) -> Features:
        """Return the features of `tokens`, and fill `origins` as `build_ngram_features` does."""
        return build_ngram_features(tokens.hashes, tokens.offsets, self.token_classes, self.version > 1, origins)

    def extract_features(self, texts: Sequence[str]) -> Features:
        """Return the features of `texts`."""
        return self.build_features(self.tokenize_texts(texts))

    def trace_features(self, tokens: TokenBatch) -> tuple[HashArray, RecordArray]:
        """Return the features' keys, and the `first_token` and `last_token` that each was built from."""
        origins = np.empty(_MAX_FEATURES_PER_TOKEN * len(tokens.hashes), _ORIGIN_DTYPE)
        keys = self.build_features(tokens, origins).keys
        return keys, origins[: len(keys)]

    def get_feature_names(self, text: str) -> list[str]:
        """Return a readable name for each feature of `text`, in the order of its keys."""
        tokens = self.tokenize_texts([text])
        words = [" ".join(word.split()) for word in tokens.get_token_strings()]  # A phrase may contain line breaks.
        words.append("(start)")  # _START_TOKEN_INDEX selects the last item.
        keys, origins = self.trace_features(tokens)

        def format_name(key: np.uint64, first: int, last: int) -> str:
            if first == last:
                return words[last] if key == tokens.hashes[last] else f"{words[last]} (negated)"
            return f"{words[first]} {words[last]}" if last - first == 1 else f"{words[first]} … {words[last]}"

        first_tokens = origins["first_token"].tolist()
        last_tokens = origins["last_token"].tolist()
        return list(map(format_name, keys, first_tokens, last_tokens, strict=True))


@kernel
def build_ngram_features(
    tokens: HashArray,
    token_offsets: Int64Array,
    token_classes: TokenClassTable,
    pairs_negators: bool,
    origins: RecordArray | None,
) -> Features:
    """Convert a batch's tokens to features.

    Args:
        tokens: `TokenBatch.hashes`.
        token_offsets: `TokenBatch.offsets`.
        token_classes: The negators, stop words, contrast words and sentence terminators.
        pairs_negators: Whether to add a bigram of a negator and each non-adjacent word in its scope.
        origins: If not None, receives an _ORIGIN_DTYPE record per feature. It needs capacity for 3 per token.
    """
    keys = np.empty(_MAX_FEATURES_PER_TOKEN * len(tokens), np.uint64)
    values = np.ones(_MAX_FEATURES_PER_TOKEN * len(tokens), np.float32)
    offsets = np.zeros(len(token_offsets), np.int64)
    for row in range(len(offsets) - 1):
        start = token_offsets[row]
        end = token_offsets[row + 1]
        offsets[row + 1] = _append_text_features(
            tokens, start, end, token_classes, pairs_negators, keys, values, offsets[row], origins
        )
    return Features(keys[: offsets[-1]], offsets, values[: offsets[-1]])


@inline_kernel
def _append_text_features(
    tokens: HashArray,
    start: int,
    end: int,
    token_classes: TokenClassTable,
    pairs_negators: bool,
    keys: HashArray,
    values: FeatureValueArray,
    feature_count: int,
    origins: RecordArray | None,
) -> int:
    """Append the features of `tokens[start:end]`, and return the new `feature_count`. `values` is prefilled with 1."""
    previous_token = _START_TOKEN
    previous_index = _START_TOKEN_INDEX
    negator_index = 0
    remaining_scope = 0
    sentence_start = feature_count
    for index in range(start, end):
        token = tokens[np.uint64(index)]
        token_class = get_token_class(token, token_classes)
        if token_class == STOP_WORD:
            continue
        if token_class == CONTRAST:
            for feature_index in range(sentence_start, feature_count):
                values[np.uint64(feature_index)] = CONCESSION_WEIGHT
            sentence_start = feature_count
            remaining_scope = 0
        elif remaining_scope > 0 and token & ENDS_CLAUSE:
            remaining_scope = 0
        unigram = token
        if remaining_scope > 0:
            remaining_scope -= 1
            unigram = (token ^ _NEGATION_MASK) & ~IS_WORD
        feature_count = _append_feature(keys, feature_count, unigram, origins, index, index)
        bigram = _hash_bigram(previous_token, token)
        feature_count = _append_feature(keys, feature_count, bigram, origins, previous_index, index)
        if unigram != token and pairs_negators and negator_index != previous_index:
            bigram = _hash_bigram(tokens[negator_index], token)
            feature_count = _append_feature(keys, feature_count, bigram, origins, negator_index, index)
        if token_class == NEGATOR:
            negator_index = index
            remaining_scope = NEGATION_WINDOW_SIZE
        if token_class == SENTENCE_END:
            sentence_start = feature_count
        previous_token = token
        previous_index = index
    return feature_count


@inline_kernel
def _hash_bigram(first: np.uint64, second: np.uint64) -> np.uint64:
    combined = first * _BIGRAM_MULTIPLIER + second
    return (combined ^ combined >> _HALF_WIDTH) & ~IS_WORD


@inline_kernel
def _append_feature(
    keys: HashArray, feature_count: int, key: np.uint64, origins: RecordArray | None, first_token: int, last_token: int
) -> int:
    keys[np.uint64(feature_count)] = key
    if origins is not None:  # Resolved at compile time.
        origins[feature_count]["first_token"] = first_token
        origins[feature_count]["last_token"] = last_token
    return feature_count + 1
