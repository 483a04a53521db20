"""Computes the logits of each occurrence of a subject, and averages them into one prediction per subject and text."""

from typing import NamedTuple

import numpy as np

from moodwire.jit.decorators import Float32Array, Float64Array, Int64Array, RecordArray, inline_kernel, kernel
from moodwire.model.gru import MAX_ENCODED_TOKENS
from moodwire.model.kernels import ClassValues, compute_softmax
from moodwire.subjects.segmentation import CLAUSE_ROW, FULL_TEXT_SPAN, PHRASE_ROW
from moodwire_schemas.labels import CLASS_COUNT, NEUTRAL, UNKNOWN

POLAR_SCORE_THRESHOLD = 0.4  # From this absolute score, a phrase or an `unknown` clause determines a subject's logits.
# A text that names one subject is usually about it, even where the sentiment is toward its parts.
SINGLE_SUBJECT_WEIGHT_RATIO = 0.5

_BASE_WEIGHT = 0.01  # Added to each context's absolute score, so that a neutral context has a positive weight.


class OccurrenceLogits(NamedTuple):
    """The logits of each occurrence, with shape (CLASS_COUNT, occurrence_count), and its weight in the mean."""

    logits: Float64Array
    weights: Float64Array


class MentionColumns(NamedTuple):
    """The array fields of `Mentions`, in a type that a kernel can return."""

    offsets: Int64Array
    subjects: Int64Array
    labels: Int64Array
    scores: Float64Array
    confidences: Float64Array


@kernel
def pool_token_logits(occurrences: RecordArray, token_offsets: Int64Array, token_logits: Float32Array) -> Float64Array:
    """Return the mean logits of each occurrence's encoded tokens, or NaN if it starts past MAX_ENCODED_TOKENS."""
    logits = np.empty((CLASS_COUNT, len(occurrences)))
    for index in range(len(occurrences)):
        occurrence = occurrences[index]
        first_token = occurrence["first_token"]
        end_token = min(occurrence["end_token"], token_offsets[occurrence["text"]] + MAX_ENCODED_TOKENS)
        for class_index in range(CLASS_COUNT):
            total = 0.0
            for token in range(first_token, end_token):
                total += token_logits[token, class_index]
            logits[class_index, index] = total / (end_token - first_token) if end_token > first_token else np.nan
    return logits


def compute_token_weights(occurrences: RecordArray, token_head_weight: float) -> Float64Array:
    """Return the weight of each occurrence's token logits. `occurrences` is sorted by text."""
    texts, subjects = occurrences["text"], occurrences["subject"]
    changes_subject = (texts[1:] == texts[:-1]) & (subjects[1:] != subjects[:-1])
    return token_head_weight * np.where(np.isin(texts, texts[1:][changes_subject]), 1, SINGLE_SUBJECT_WEIGHT_RATIO)


def interpolate_logits(
    token_logits: Float64Array, text_logits: Float64Array, token_weights: Float64Array
) -> OccurrenceLogits:
    """Interpolate each occurrence's logits between its text's and its `pool_token_logits`, for a contextual model.

    The text's logit is kept where the token logit is NaN, and where it is -inf because the model lacks the class.
    """
    differences = np.nan_to_num(token_logits - text_logits, nan=0, posinf=0)
    return OccurrenceLogits(text_logits + token_weights * differences, np.ones(text_logits.shape[1]))


@inline_kernel
def _get_logits(logits: Float64Array, column: int) -> ClassValues:
    return logits[0, column], logits[1, column], logits[2, column]


@inline_kernel
def _is_polar(logits: ClassValues) -> bool:
    result = compute_softmax(logits)
    return result.label != NEUTRAL and abs(result.score) >= POLAR_SCORE_THRESHOLD


@kernel
def select_context_logits(
    occurrences: RecordArray,
    span_indexes: Int64Array,
    text_logits: Float64Array,
    span_labels: Int64Array,
    span_logits: Float64Array,
) -> OccurrenceLogits:
    """Give each occurrence its phrase's logits if they are polar, else its clause's, for a linear model.

    The weight is the absolute score. It is 0 if the clause is `unknown` and not polar.
    """
    result = OccurrenceLogits(np.empty((CLASS_COUNT, len(occurrences))), np.empty(len(occurrences)))
    for index in range(len(occurrences)):
        phrase = span_indexes[PHRASE_ROW, index]
        clause = span_indexes[CLAUSE_ROW, index]
        is_usable = True
        if phrase != FULL_TEXT_SPAN and _is_polar(_get_logits(span_logits, phrase)):
            logits = _get_logits(span_logits, phrase)
        elif clause == FULL_TEXT_SPAN:
            logits = _get_logits(text_logits, occurrences[index]["text"])
        else:
            logits = _get_logits(span_logits, clause)
            is_usable = span_labels[clause] != UNKNOWN or _is_polar(logits)
        result.logits[0, index], result.logits[1, index], result.logits[2, index] = logits
        result.weights[index] = abs(compute_softmax(logits).score) + _BASE_WEIGHT if is_usable else 0
    return result


@kernel
def aggregate_occurrences(
    occurrences: RecordArray, logits: Float64Array, weights: Float64Array, subject_count: int, text_labels: Int64Array
) -> MentionColumns:
    """Predict each subject of each text from the weighted mean of its occurrences' logits.

    A subject is UNKNOWN if its text is, or if all of its weights are 0. `occurrences` is sorted by text.
    """
    mention_counts = np.zeros(len(text_labels) + 1, np.int64)
    last_mention_by_subject = np.full(subject_count, -1)
    mention_texts = np.empty(len(occurrences), np.int64)
    subjects = np.empty(len(occurrences), np.int64)
    weighted_logits = np.zeros((len(occurrences), CLASS_COUNT))
    total_weights = np.zeros(len(occurrences))
    mention_count = 0
    for index in range(len(occurrences)):
        text = occurrences[index]["text"]
        subject = occurrences[index]["subject"]
        mention = last_mention_by_subject[subject]
        if mention < 0 or mention_texts[mention] != text:
            mention = mention_count
            mention_texts[mention] = text
            subjects[mention] = subject
            last_mention_by_subject[subject] = mention
            mention_counts[text + 1] += 1
            mention_count += 1
        if weights[index] and text_labels[text] != UNKNOWN:
            total_weights[mention] += weights[index]
            for class_index in range(CLASS_COUNT):
                weighted_logits[mention, class_index] += weights[index] * logits[class_index, index]

    labels = np.full(mention_count, UNKNOWN)
    scores = np.zeros(mention_count)
    confidences = np.zeros(mention_count)
    for mention in range(mention_count):
        total_weight = total_weights[mention]
        if total_weight:
            totals = weighted_logits[mention]
            result = compute_softmax((totals[0] / total_weight, totals[1] / total_weight, totals[2] / total_weight))
            labels[mention] = result.label
            scores[mention] = result.score
            confidences[mention] = result.confidence
    return MentionColumns(
        offsets=np.cumsum(mention_counts),
        subjects=subjects[:mention_count],
        labels=labels,
        scores=scores,
        confidences=confidences,
    )
