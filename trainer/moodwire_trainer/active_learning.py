"""Active learning: selects uncertain and diverse texts, and writes them to a file for annotation."""

from collections.abc import Iterable
from itertools import compress
from pathlib import Path

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from moodwire.files.writers import write_csv, write_xlsx
from moodwire.jit.decorators import Float64Array
from moodwire.model import Model
from moodwire.text.features import IS_WORD, Tokenizer
from moodwire_schemas.labels import UNKNOWN
from moodwire_trainer.datasets.splitting import find_fitted_texts, sample_by_hash

MAX_CANDIDATES = 50_000
MAX_TEXT_LENGTH = 10_000  # Longer texts are impractical to annotate.
NEAR_DUPLICATE_SIMILARITY = 0.6  # The Jaccard similarity of two texts' word sets.
MAX_UNCERTAINTY = 2 / 3
# Each priority has a random factor, because pure uncertainty sampling would skew the classes and the calibration.
PRIORITY_NOISE_SCALE = 0.3


def collect_candidates(batches: Iterable[list[str]], model: Model, shadow: Model | None) -> list[str]:
    """Return a uniform sample of up to MAX_CANDIDATES distinct texts for which `model` had no gold label.

    With `shadow`, only texts on which the two models disagree are included.
    """
    candidates: list[str] = []
    for batch in batches:
        texts = [text for text in batch if len(text) <= MAX_TEXT_LENGTH]
        if shadow:
            texts = list(compress(texts, model.score_batch(texts).labels != shadow.score_batch(texts).labels))
        candidates += texts
        if len(candidates) > 4 * MAX_CANDIDATES:  # Bounds the memory for a topic of any size.
            candidates = sample_by_hash(candidates, MAX_CANDIDATES)
    candidates = sample_by_hash(candidates, MAX_CANDIDATES)
    if model.card.teacher:  # Its training texts have only pseudo-labels.
        return candidates
    return list(compress(candidates, ~find_fitted_texts(model.card, candidates, are_training_rows=False)))


def select_informative_texts(model: Model, texts: list[str], count: int) -> list[str]:
    """Select up to `count` texts greedily, in descending priority and without near duplicates.

    A text's priority is its uncertainty times the mean weight of its words. A word's weight is highest at a medium
    document frequency, and is halved for each selected text that contains it.
    """
    words_by_text = _build_word_matrix(model.tokenizer, texts)
    texts_by_word = words_by_text.T.tocsr()
    word_counts = words_by_text.sum(axis=1)
    document_frequencies = words_by_text.sum(axis=0)
    word_weights = np.log(document_frequencies) * np.log(len(texts) / document_frequencies)
    total_word_weights = words_by_text @ word_weights + 1e-6
    noise = np.exp(np.random.default_rng(0).gumbel(0, PRIORITY_NOISE_SCALE, len(texts)))
    priority_factors = noise * _compute_uncertainties(model, texts) / (word_counts + 1)

    is_eligible = word_counts > 0
    selected_texts: list[str] = []
    while len(selected_texts) < count and is_eligible.any():
        best_index = int(np.argmax(np.where(is_eligible, total_word_weights * priority_factors, -1)))
        selected_texts.append(texts[best_index])
        word_indexes = words_by_text.indices[words_by_text.indptr[best_index] : words_by_text.indptr[best_index + 1]]
        occurrences = texts_by_word[word_indexes]
        word_weights[word_indexes] /= 2
        total_word_weights -= word_weights[word_indexes] @ occurrences
        intersection_sizes = occurrences.sum(axis=0)
        union_sizes = word_counts + word_counts[best_index] - intersection_sizes
        is_eligible &= intersection_sizes < NEAR_DUPLICATE_SIMILARITY * union_sizes
    return selected_texts


def _compute_uncertainties(model: Model, texts: list[str]) -> Float64Array:
    """Return 1 - confidence for each text. For an `unknown` text, return a value proportional to their frequency.

    Rare `unknown` texts are outliers in another language, while frequent ones are what the model must learn.
    """
    scores = model.score_batch(texts)
    is_unknown = scores.labels == UNKNOWN
    return np.where(is_unknown, MAX_UNCERTAINTY * is_unknown.sum() / max(len(texts), 1), 1 - scores.confidences)


def _build_word_matrix(tokenizer: Tokenizer, texts: list[str]) -> csr_array:
    """Return the binary document-term matrix of `texts`, of shape (n_texts, n_words)."""
    features = tokenizer.extract_features(texts)
    word_feature_indexes = np.flatnonzero(features.keys & IS_WORD)
    word_keys, columns = np.unique(features.keys[word_feature_indexes], return_inverse=True)
    indptr = np.searchsorted(word_feature_indexes, features.offsets)
    matrix = csr_array((np.ones(len(columns)), columns, indptr), (len(texts), len(word_keys)))
    matrix.sum_duplicates()
    matrix.data[:] = 1
    return matrix


def write_annotation_file(path: Path, texts: list[str], model: Model, shadow: Model | None) -> None:
    """Write `texts` with the models' predictions and an empty `label` column, as CSV or XLSX by the path's suffix."""
    predictions = list(model.score_batch(texts))
    frame = pl.DataFrame({
        "text": texts,
        "guess": [prediction.label for prediction in predictions],
        "confidence": pl.Series([prediction.confidence for prediction in predictions], dtype=pl.Float64).round(2),
        **({"shadow_guess": [prediction.label for prediction in shadow.score_batch(texts)]} if shadow else {}),
        "label": [""] * len(texts),
    })  # fmt: skip
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() == ".csv":
        write_csv(path, frame.columns, [frame])
    else:
        write_xlsx(path, frame.columns, [frame], untyped_columns=set(), wrapped_columns=[0])
