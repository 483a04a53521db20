"""Converts texts to a sparse feature matrix, with the tokenizer and the hash table that scoring uses."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from moodwire.jit.decorators import Float64Array, Int64Array
from moodwire.model.card import Pooling
from moodwire.model.encoder import Encoder
from moodwire.model.perfect_hash import PerfectHashTable
from moodwire.text.features import Features, FeatureValueArray, HashArray, Tokenizer
from moodwire.text.ngrams import NgramTokenizer

type FloatArray = NDArray[np.floating]

TEXT_BATCH_SIZE = 4096


@dataclass(frozen=True, kw_only=True)
class DesignMatrix:
    """The features of a list of texts.

    Attributes:
        keys: Shape (n_keys,). The feature hash of each column.
        matrix: Shape (n_texts, n_keys). X, with repeated features counted as the pooling specifies.
        dictionary_matrix: Shape (n_texts, n_keys). The input of the frequency dictionary. It may be `matrix` itself.
        length_norms: Shape (n_texts,). The factor that normalizes each text's features for its length.
        encoder_features: Shape (n_encoder_features, n_texts), for a contextual model.
    """

    keys: HashArray
    matrix: csr_array
    dictionary_matrix: csr_array
    length_norms: Float64Array
    encoder_features: FloatArray | None = None

    def count_features_by_class(self, probabilities: FloatArray) -> FloatArray:
        """Return the frequency dictionary, of shape (n_classes, n_keys). A feature counts as 1 whatever its value.

        Args:
            probabilities: Shape (n_classes, n_texts). The contribution of each text to each class.
        """
        matrix = self.dictionary_matrix
        indicators = csr_array((np.ones_like(matrix.data), matrix.indices, matrix.indptr), matrix.shape)
        return np.stack([indicators.T @ class_probabilities for class_probabilities in probabilities])


def compute_encoder_features(texts: list[str], tokenizer: NgramTokenizer, encoder: Encoder) -> FloatArray:
    """Return the frozen encoder's features, of shape (n_encoder_features, n_texts)."""
    features = np.empty((encoder.arrays["text_head"].shape[1], len(texts)), np.float32)
    for start in range(0, len(texts), TEXT_BATCH_SIZE):
        end = start + TEXT_BATCH_SIZE
        features[:, start:end] = encoder.compute_features(tokenizer.tokenize_texts(texts[start:end])).T
    return features


def find_keys(sorted_keys: HashArray, keys: HashArray) -> tuple[Int64Array, NDArray[np.bool_]]:
    """Return an index into `sorted_keys` for each of `keys`, and a mask of the keys that are present at that index."""
    indexes = np.searchsorted(sorted_keys[:-1], keys)
    return indexes, sorted_keys[indexes] == keys


def merge_keys(sorted_keys: HashArray, keys: HashArray) -> HashArray:
    """Return the sorted union of two arrays of distinct keys. `np.union1d` is much slower: it hashes every key."""
    _, is_present = find_keys(sorted_keys, keys)
    return np.sort(np.concatenate([sorted_keys, keys[~is_present]]), kind="stable")


def collect_frequent_keys(
    texts: list[str], tokenizer: Tokenizer, min_occurrences: int, extra_keys: HashArray
) -> HashArray:
    """Return the sorted union of `extra_keys` and the keys that occur at least `min_occurrences` times in `texts`."""
    batches = [
        _limit_repeats(np.sort(batch.keys), min_occurrences) for batch in _iter_feature_batches(texts, tokenizer)
    ]
    keys = np.concatenate([*batches, *[extra_keys] * min_occurrences])
    batches.clear()
    keys.sort()
    shifted_keys = keys[min_occurrences - 1 :]
    return _limit_repeats(shifted_keys[shifted_keys == keys[: len(shifted_keys)]], 1)


def _limit_repeats(sorted_keys: HashArray, max_repeats: int) -> HashArray:
    is_retained = np.ones(len(sorted_keys), bool)
    is_retained[max_repeats:] = sorted_keys[max_repeats:] != sorted_keys[:-max_repeats]
    return sorted_keys[is_retained]


def _iter_feature_batches(texts: list[str], tokenizer: Tokenizer) -> Iterator[Features]:
    for start in range(0, len(texts), TEXT_BATCH_SIZE):
        yield tokenizer.extract_features(texts[start : start + TEXT_BATCH_SIZE])


def build_design_matrix(
    texts: list[str],
    tokenizer: Tokenizer,
    keys: HashArray,
    pooling: Pooling,
    *,
    dictionary_counts_repeats: bool,
    dtype: type,
) -> DesignMatrix:
    """Build the matrices of `texts` with a column for each of `keys`, ordered by descending frequency."""
    hash_table = PerfectHashTable(keys)
    feature_counts = []
    # One matrix serves both purposes, unless only one of them counts repeated features.
    builders = {count_repeats: _MatrixBuilder() for count_repeats in (pooling.count_repeats, dictionary_counts_repeats)}
    for batch in _iter_feature_batches(texts, tokenizer):
        feature_counts.append(np.diff(batch.offsets))
        for count_repeats, builder in builders.items():
            builder.add_rows(hash_table.find_rows(batch, count_repeats), batch.values, batch.offsets)
    # With the frequent keys adjacent, most of a matrix product stays in the CPU cache.
    column_order = np.argsort(-builders[dictionary_counts_repeats].count_column_entries(len(keys)), kind="stable")
    matrices = {count_repeats: builder.build_matrix(column_order, dtype) for count_repeats, builder in builders.items()}
    return DesignMatrix(
        keys=keys[column_order],
        matrix=matrices[pooling.count_repeats],
        dictionary_matrix=matrices[dictionary_counts_repeats],
        length_norms=(np.concatenate(feature_counts) + 1.0) ** -pooling.length_exponent,
    )


class _MatrixBuilder:
    """Accumulates a CSR matrix in batches of rows. A column that occurs twice in a row counts twice."""

    def __init__(self) -> None:
        self._indices: list[NDArray[np.int32]] = []
        self._values: list[FeatureValueArray] = []
        self._row_sizes: list[Int64Array] = []

    def add_rows(self, columns: NDArray[np.int32], values: FeatureValueArray, offsets: Int64Array) -> None:
        """Append rows. Row i has the entries `columns[offsets[i] : offsets[i + 1]]`, of which -1 is ignored."""
        entry_indexes = np.flatnonzero(columns >= 0)
        self._indices.append(columns[entry_indexes])
        self._values.append(values[entry_indexes])
        self._row_sizes.append(np.diff(np.searchsorted(entry_indexes, offsets)))

    def count_column_entries(self, column_count: int) -> Int64Array:
        entry_counts = np.zeros(column_count, np.int64)
        for indices in self._indices:
            np.add.at(entry_counts, indices, 1)
        return entry_counts

    def build_matrix(self, column_order: NDArray[np.intp], dtype: type) -> csr_array:
        """Return the matrix. Call this only once: to save memory, it renumbers the batches in place and frees them."""
        new_columns = np.argsort(column_order).astype(np.int32)
        for batch in self._indices:
            batch[:] = new_columns[batch]
        indices = np.concatenate(self._indices)
        self._indices.clear()
        indptr = np.concatenate([[0], *self._row_sizes]).cumsum()
        if indptr[-1] <= np.iinfo(np.int32).max:  # Otherwise SciPy would widen `indices` to int64 too.
            indptr = indptr.astype(np.int32)
        values: FloatArray = np.concatenate(self._values, dtype=dtype)
        self._values.clear()
        return csr_array((values, indices, indptr), (len(indptr) - 1, len(column_order)))
