"""Inspection of a model's weights, features and misclassifications."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from moodwire.jit.decorators import Float64Array
from moodwire.model import Model, Scores
from moodwire.model.perfect_hash import PerfectHashTable
from moodwire.text.features import IS_WORD
from moodwire_schemas.labels import LABELS, UNKNOWN, Label
from moodwire_trainer.datasets.examples import Examples

MAX_SAMPLE_CHARACTERS = 3_000_000
MIN_WORD_OCCURRENCES = 5


class WeightedWord(NamedTuple):
    """A word and its weight for the model's last class minus that for its first: usually positive minus negative."""

    name: str
    weight: float


@dataclass(frozen=True, kw_only=True)
class Misclassification:
    """A row whose predicted label differs from its label."""

    text: str
    label: Label
    predicted_label: Label
    confidence: float


def find_top_weighted_words(
    model: Model, texts: list[str], count: int
) -> tuple[list[WeightedWord], list[WeightedWord]]:
    """Return the `count` most positive and the `count` most negative of the words that are frequent in `texts`.

    A model stores only hashes, so each word is recovered from a text that contains it.
    """
    sample = texts[:: sum(map(len, texts)) // MAX_SAMPLE_CHARACTERS + 1]
    features = model.tokenizer.extract_features(sample)
    weight_rows = PerfectHashTable(model.keys).find_rows(features, count_repeats=True)
    word_feature_indexes = np.flatnonzero((weight_rows >= 0) & (features.keys & IS_WORD).astype(bool))
    word_rows, first_occurrences, occurrence_counts = np.unique(
        weight_rows[word_feature_indexes], return_index=True, return_counts=True
    )
    is_frequent = occurrence_counts >= MIN_WORD_OCCURRENCES
    if is_frequent.sum() >= 2 * count:
        word_rows = word_rows[is_frequent]
        first_occurrences = first_occurrences[is_frequent]
    weights = model.weights[word_rows, -1] - model.weights[word_rows, 0]

    def recover_word(word_index: int) -> WeightedWord:
        feature_index = word_feature_indexes[first_occurrences[word_index]]
        text_index = np.searchsorted(features.offsets, feature_index, side="right") - 1
        names = model.tokenizer.get_feature_names(sample[text_index])
        return WeightedWord(names[feature_index - features.offsets[text_index]], float(weights[word_index]))

    ascending_order = np.argsort(weights, kind="stable")
    return (
        [recover_word(index) for index in ascending_order[::-1][:count] if weights[index] > 0],
        [recover_word(index) for index in ascending_order[:count] if weights[index] < 0],
    )


def find_confident_misclassifications(scores: Scores, examples: Examples, count: int) -> list[Misclassification]:
    """Return the `count` incorrect predictions with the highest confidence, excluding `unknown` rows."""
    predicted_labels = scores.logits.argmax(axis=0)
    error_indexes = np.flatnonzero((predicted_labels != examples.labels) & (scores.labels != UNKNOWN))
    return [
        Misclassification(
            text=examples.texts[index],
            label=LABELS[examples.labels[index]],
            predicted_label=LABELS[predicted_labels[index]],
            confidence=scores.confidences[index],
        )
        for index in error_indexes[np.argsort(-scores.confidences[error_indexes], kind="stable")[:count]]
    ]


def compute_frequency_features(model: Model, texts: list[str]) -> Float64Array:
    """Return the `freq` recipe's features, of shape (n_texts, n_classes): the total count of each text's words."""
    features = model.tokenizer.extract_features(texts)
    weight_rows = PerfectHashTable(model.keys).find_rows(features, model.card.pooling.count_repeats)
    is_known = weight_rows >= 0
    text_indexes = np.repeat(np.arange(len(texts)), np.diff(features.offsets))[is_known]
    totals = [np.bincount(text_indexes, counts, len(texts)) for counts in model.counts[weight_rows[is_known]].T]
    return np.stack(totals, axis=1, dtype=np.float64)
