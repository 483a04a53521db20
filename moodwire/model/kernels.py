"""Kernels that score features, tokens or UTF-8 texts with a linear model."""

import math
from typing import NamedTuple

import numpy as np

from moodwire.jit.columns import BinaryColumn
from moodwire.jit.decorators import ByteArray, Float64Array, Int64Array, borrow_arrays, inline_kernel, jitable, kernel
from moodwire.jit.intrinsics import prefetch_element
from moodwire.model.language_detection import LanguageDetector, flag_unsupported_languages
from moodwire.model.perfect_hash import (
    PilotArray,
    SlotArray,
    SlotIndexArray,
    check_and_set_seen,
    clear_seen_slots,
    compute_slot_indexes,
)
from moodwire.text.features import IS_WORD, Features
from moodwire.text.hashtags import WordTrie
from moodwire.text.ngrams import TokenClassTable, build_ngram_features
from moodwire.text.prefilter import prefilter_texts
from moodwire.text.scanner import TokenBatch, copy_with_padding, scan_texts
from moodwire_schemas.labels import CLASS_COUNT, NEGATIVE, NEUTRAL, POSITIVE, UNKNOWN

PREFETCH_DISTANCE = 64  # In features.
CHUNK_SIZE_BYTES = 16_384  # Small enough that a chunk's features do not evict the hash table from the CPU cache.
# One unknown word is a large fraction of a short text, but is no evidence of another language.
TOLERATED_UNKNOWN_WORD_COUNT = 1
NEEDS_REPAIR = -1  # In place of a label, for a text whose normalization needs Python.

type ClassValues = tuple[float, float, float]  # Indexed by NEGATIVE, NEUTRAL and POSITIVE.


class LinearScorer(NamedTuple):
    """A model's hash table, and the scoring parameters of its card."""

    pilots: PilotArray
    slots: SlotArray
    intercepts: ClassValues
    count_repeats: bool
    length_exponent: float
    length_factors: Float64Array  # The result of `compute_length_factor` for each small feature count.
    min_known_share: float
    confident_score_threshold: float  # `min_known_share` does not apply if the absolute score is at least this.
    has_encoder: bool  # If true, the caller has stored the encoder's part of the logits in the result buffers.


class ScoringPipeline(NamedTuple):
    """The model parameters for scoring the `ngram` recipe from bytes in one kernel call."""

    ngram_version: int  # The texts of `ngram-3` are normalized before they reach the pipeline.
    token_classes: TokenClassTable
    scorer: LinearScorer
    language_detector: LanguageDetector


class ScoreBuffers(NamedTuple):
    """The output arrays of the kernels, with the shapes that `Scores` documents."""

    labels: Int64Array
    scores: Float64Array
    confidences: Float64Array
    logits: Float64Array


class SoftmaxResult(NamedTuple):
    """The prediction for one set of logits."""

    label: int  # The most probable class. A tie resolves to the lowest index.
    confidence: float  # P(label).
    score: float  # P(positive) - P(negative).


class _WeightTotals(NamedTuple):
    weights: ClassValues
    word_count: int
    known_word_count: int


@jitable
def allocate_score_buffers(text_count: int) -> ScoreBuffers:
    """Return uninitialized buffers for `text_count` texts. The float arrays use one allocation."""
    floats = np.empty((2 + CLASS_COUNT, text_count))
    return ScoreBuffers(
        labels=np.empty(text_count, np.int64), scores=floats[0], confidences=floats[1], logits=floats[2:]
    )


@jitable
def compute_length_factor(feature_count: int, length_exponent: float) -> float:
    """Return the factor that scales the sum of a text's weights."""
    return math.pow(feature_count + 1.0, -length_exponent)


@inline_kernel
def compute_softmax(logits: ClassValues) -> SoftmaxResult:
    """Convert `logits` to a label, a confidence and a score."""
    max_logit = max(logits[0], logits[1], logits[2])
    negative_odds = math.exp(logits[0] - max_logit)
    neutral_odds = math.exp(logits[1] - max_logit)
    positive_odds = math.exp(logits[2] - max_logit)
    confidence = 1 / (negative_odds + neutral_odds + positive_odds)
    label = (logits[0] != max_logit) * (1 + (logits[1] != max_logit))  # A branchless argmax.
    return SoftmaxResult(label=label, confidence=confidence, score=(positive_odds - negative_odds) * confidence)


@kernel
def score_features(features: Features, scorer: LinearScorer, results: ScoreBuffers, first_row: int) -> tuple[int, int]:
    """Score text i of `features` into row `first_row + i` of `results`.

    Return the total word count and the total unknown word count.
    """
    # The padding is read only to compute prefetch addresses, which may be invalid.
    slot_indexes = np.empty(len(features.keys) + PREFETCH_DISTANCE, np.uint32)
    seen_bitmap = np.zeros(len(scorer.slots) // 8 + 1, np.uint8)
    compute_slot_indexes(features.keys, scorer.pilots, scorer.slots, slot_indexes)
    return _score_texts(features, slot_indexes, scorer, seen_bitmap, results, first_row)


@inline_kernel
def _score_texts(
    features: Features,
    slot_indexes: SlotIndexArray,
    scorer: LinearScorer,
    seen_bitmap: ByteArray,
    results: ScoreBuffers,
    first_row: int,
) -> tuple[int, int]:
    offsets = features.offsets
    intercepts = scorer.intercepts
    word_count = unknown_word_count = 0
    for index in range(min(len(features.keys), PREFETCH_DISTANCE)):
        prefetch_element(scorer.slots, slot_indexes[index])
    for text_index in range(len(offsets) - 1):
        row = first_row + text_index
        totals = _sum_weights(features, text_index, slot_indexes, scorer, seen_bitmap)
        feature_count = offsets[text_index + 1] - offsets[text_index]
        if feature_count < len(scorer.length_factors):
            length_factor = scorer.length_factors[feature_count]
        else:
            length_factor = compute_length_factor(feature_count, scorer.length_exponent)
        logits = (
            intercepts[0] + length_factor * totals.weights[0],
            intercepts[1] + length_factor * totals.weights[1],
            intercepts[2] + length_factor * totals.weights[2],
        )
        if scorer.has_encoder:
            logits = (
                logits[0] + results.logits[NEGATIVE, row],
                logits[1] + results.logits[NEUTRAL, row],
                logits[2] + results.logits[POSITIVE, row],
            )
        results.logits[NEGATIVE, row], results.logits[NEUTRAL, row], results.logits[POSITIVE, row] = logits
        prediction = compute_softmax(logits)
        results.confidences[row] = prediction.confidence
        results.scores[row] = prediction.score
        has_coverage = (
            totals.known_word_count + TOLERATED_UNKNOWN_WORD_COUNT >= scorer.min_known_share * totals.word_count
        )
        if totals.known_word_count and (has_coverage or abs(prediction.score) >= scorer.confident_score_threshold):
            results.labels[row] = prediction.label
        else:
            results.labels[row] = UNKNOWN
        word_count += totals.word_count
        unknown_word_count += totals.word_count - totals.known_word_count
    return word_count, unknown_word_count


@inline_kernel
def _sum_weights(
    features: Features, text_index: int, slot_indexes: SlotIndexArray, scorer: LinearScorer, seen_bitmap: ByteArray
) -> _WeightTotals:
    """Sum the weights of one text. The loop is branchless: an unknown or uncounted feature adds 0."""
    start = features.offsets[text_index]
    end = features.offsets[text_index + 1]
    slots = scorer.slots
    negative_total = neutral_total = positive_total = 0.0
    word_count = known_word_count = np.uint64(0)
    for index in range(start, end):
        key = features.keys[np.uint64(index)]
        slot_index = slot_indexes[np.uint64(index)]
        prefetch_element(slots, slot_indexes[np.uint64(index + PREFETCH_DISTANCE)])
        slot = slots[slot_index]
        is_known = slot["fingerprint"] == np.uint32(key)
        word_count += key & IS_WORD
        known_word_count += key & np.uint64(is_known)  # IS_WORD is bit 0.
        is_counted = is_known & (scorer.count_repeats | (not check_and_set_seen(slot_index, is_known, seen_bitmap)))
        value = np.float64(features.values[np.uint64(index)]) * is_counted
        negative_total += value * slot["negative"]
        neutral_total += value * slot["neutral"]
        positive_total += value * slot["positive"]
    clear_seen_slots(slot_indexes[start:end], seen_bitmap)
    return _WeightTotals(
        weights=(negative_total, neutral_total, positive_total),
        word_count=int(np.int64(word_count)),
        known_word_count=int(np.int64(known_word_count)),
    )


@kernel
def score_tokens(
    tokens: TokenBatch, pipeline: ScoringPipeline, results: ScoreBuffers, first_row: int
) -> tuple[int, int]:
    """Build the n-gram features of `tokens`, call `score_features`, and flag unsupported languages as UNKNOWN."""
    tokens = borrow_arrays(tokens)
    pairs_negators = pipeline.ngram_version > 1
    features = build_ngram_features(tokens.hashes, tokens.offsets, pipeline.token_classes, pairs_negators, None)
    word_counts = score_features(features, pipeline.scorer, results, first_row)
    flag_unsupported_languages(tokens, pipeline.language_detector, results.labels[first_row:])
    return word_counts


@kernel
def score_column(
    texts: BinaryColumn, pipeline: ScoringPipeline, results: ScoreBuffers, first_row: int
) -> tuple[int, int]:
    """Tokenize the UTF-8 `texts` in chunks of about CHUNK_SIZE_BYTES, and call `score_tokens` for each chunk."""
    chunk_start = chunk_end = 0
    word_count = unknown_word_count = 0
    while chunk_start < len(texts.starts):
        chunk_bytes = 0
        while chunk_end < len(texts.starts) and chunk_bytes < CHUNK_SIZE_BYTES:
            chunk_bytes += texts.lengths[chunk_end] + 1
            chunk_end += 1
        chunk = copy_with_padding(texts.data, texts.starts[chunk_start:chunk_end], texts.lengths[chunk_start:chunk_end])
        tokens = scan_texts(chunk, pipeline.ngram_version > 1)
        chunk_word_count, chunk_unknown_count = score_tokens(tokens, pipeline, results, first_row + chunk_start)
        word_count += chunk_word_count
        unknown_word_count += chunk_unknown_count
        chunk_start = chunk_end
    return word_count, unknown_word_count


@kernel
def score_text(text: bytearray, pipeline: ScoringPipeline, trie: WordTrie) -> tuple[int, float, float]:
    """Return the label, score and confidence of one UTF-8 text, which is normalized unless `trie` is empty.

    The result is a tuple of scalars, because creating a Python array takes longer than scoring the text.
    """
    start_and_length = np.array([0, len(text)])
    column = BinaryColumn(np.frombuffer(text, np.uint8), start_and_length[:1], start_and_length[1:])
    if len(trie.costs):
        column, _, flags = prefilter_texts(column, borrow_arrays(trie))
        if flags[0]:
            return NEEDS_REPAIR, 0.0, 0.0
    results = allocate_score_buffers(len(column.starts))
    first_row = start_and_length[0]  # Numba would compile another specialization for a literal 0.
    score_column(column, borrow_arrays(pipeline), borrow_arrays(results), first_row)
    return results.labels[0], results.scores[0], results.confidences[0]
