"""The frozen encoder of a contextual model: tokens in, pooled features and per-token logits out."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from moodwire.jit.decorators import Float32Array, Float64Array, Int32Array, Int64Array, RecordArray, kernel
from moodwire.jit.matrix_product import pack_weights
from moodwire.model.card import EncoderSettings
from moodwire.model.gru import (
    FIXED_POINT_ONE,
    MAX_ENCODED_TOKENS,
    WINDOW_DTYPE,
    WINDOW_TOKENS,
    GruWeights,
    encode_windows,
)
from moodwire.model.perfect_hash import PerfectHashTable
from moodwire.text.features import Features
from moodwire.text.scanner import TokenBatch
from moodwire_schemas.labels import CLASS_COUNT

_MAX_INT16 = 2**15 - 1
_MAX_SUM = 2**31 - 2**24  # The margin is for the weights' rounding.
_NO_TOKEN_LOGITS = np.empty((0, CLASS_COUNT), np.float32)


def describe_arrays(settings: EncoderSettings) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Return the dtype and shape of each of an encoder's arrays, in the order in which an artifact stores them.

    The last embedding row is for all tokens that `hashes` does not list. A cell is one direction of one layer, with
    PyTorch's gates (reset, update, candidate); `input_weights` is padded with zeros to the widest layer's inputs.
    """
    row_count = settings.vocabulary_size + 1
    hidden_size = settings.hidden_size
    cell_count = 2 * settings.layer_count
    input_count = max(settings.embedding_size, 2 * hidden_size * (settings.layer_count > 1))
    return {
        "hashes": ("<u8", (settings.vocabulary_size,)),
        "embeddings": ("i1", (row_count, settings.embedding_size)),
        "embedding_scales": ("<f2", (row_count,)),
        "input_weights": ("<f4", (cell_count, 3, hidden_size, input_count)),
        "state_weights": ("<f4", (cell_count, 3, hidden_size, hidden_size)),
        "input_biases": ("<f4", (cell_count, 3, hidden_size)),
        "state_biases": ("<f4", (cell_count, 3, hidden_size)),
        "token_head": ("<f4", (CLASS_COUNT, 2 * hidden_size)),
        "token_intercepts": ("<f4", (CLASS_COUNT,)),
        "feature_means": ("<f4", (4 * hidden_size,)),
        "text_head": ("<f4", (CLASS_COUNT, 4 * hidden_size)),
    }


class Encoder:
    """A bidirectional GRU over the scanner's tokens, and the coefficients of its features in the logistic regression.

    A text's features are the maximum and the mean of each state, minus their means over the distillation corpus.
    Instances are immutable, so threads can share them.

    Args:
        arrays: As `describe_arrays` lists them.

    Raises:
        ValueError: If `hashes` are not ascending hashes, or a weight is not finite or is out of range.
    """

    def __init__(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        if not all(np.isfinite(array).all() for array in arrays.values() if array.dtype.kind == "f"):
            raise ValueError("an encoder weight is not finite")
        self.arrays = dict(arrays)
        self._vocabulary = PerfectHashTable(arrays["hashes"])
        self._weights = _convert_to_fixed_point(arrays)

    def replace_text_head(self, text_head: NDArray[np.floating]) -> Self:
        """Return an encoder that shares everything with this one but `text_head`."""
        encoder = copy.copy(self)
        encoder.arrays = self.arrays | {"text_head": np.ascontiguousarray(text_head, np.float32)}
        return encoder

    def compute_features(self, tokens: TokenBatch, token_logits: Float32Array = _NO_TOKEN_LOGITS) -> Float32Array:
        """Return the features, of shape (text_count, 4 * hidden_size). A text with no token has zeros.

        Args:
            tokens: The texts.
            token_logits: Zeros of shape (token_count, CLASS_COUNT), to receive the sentiment toward each token.
        """
        features = np.zeros((len(tokens.offsets) - 1, len(self.arrays["feature_means"])), np.float32)
        features[np.diff(tokens.offsets) > 0] = -self.arrays["feature_means"]
        self._encode(self._find_rows(tokens), _split_into_windows(tokens.offsets), features, token_logits)
        token_logits += self.arrays["token_intercepts"]
        return features

    def compute_logits(self, features: Float32Array) -> Float64Array:
        """Return the features' part of the logits, of shape (CLASS_COUNT, text_count)."""
        return _apply_text_head(features, np.ascontiguousarray(self.arrays["text_head"]))

    def attribute_logits(self, tokens: TokenBatch) -> Float64Array:
        """Split one text's `compute_logits` among its tokens, into shape (token_count, CLASS_COUNT).

        A token's contribution is the mean change in the logits from appending it to its prefix, and from prepending it
        to its suffix. These are two of the orders in a Shapley value, and the contributions sum to the logits.
        """
        rows = self._find_rows(tokens)
        contributions = np.zeros((len(tokens.hashes), CLASS_COUNT))
        for _, start, length, weight in _split_into_windows(tokens.offsets).tolist():
            spans = np.zeros(2 * length, WINDOW_DTYPE)
            spans["text"], spans["weight"] = np.arange(2 * length), 1
            spans["length"] = np.tile(np.arange(1, length + 1), 2)
            spans["start"] = start
            spans["start"][length:] += length - spans["length"][length:]
            features = np.tile(-self.arrays["feature_means"], (2 * length, 1))
            self._encode(rows, spans, features, _NO_TOKEN_LOGITS)
            appended, prepended = np.diff(self.compute_logits(features).T.reshape(2, length, -1), axis=1, prepend=0)
            contributions[start : start + length] = weight * (appended + prepended[::-1]) / 2
        return contributions

    def _find_rows(self, tokens: TokenBatch) -> Int32Array:
        rows = self._vocabulary.find_rows(
            Features(tokens.hashes, tokens.offsets, np.empty(0, np.float32)), count_repeats=True
        )
        return np.where(rows < 0, np.int32(len(self.arrays["hashes"])), rows)

    def _encode(
        self, rows: Int32Array, windows: RecordArray, features: Float32Array, token_logits: Float32Array
    ) -> None:
        # A stable sort keeps the order in which a text's windows are summed independent of the other texts.
        longest_first = windows[np.argsort(-windows["length"].astype(np.int16), kind="stable")]
        encode_windows(self._weights, rows, longest_first, features, token_logits)


def _split_into_windows(offsets: Int64Array) -> RecordArray:
    """Split each text evenly into the fewest windows. A window's weight is its fraction of the text's tokens."""
    lengths = np.minimum(np.diff(offsets), MAX_ENCODED_TOKENS)
    window_counts = -(-lengths // WINDOW_TOKENS)
    texts = np.repeat(np.arange(len(lengths)), window_counts)
    ranks = np.arange(len(texts)) - (window_counts.cumsum() - window_counts)[texts]
    starts, ends = (lengths[texts] * boundary // window_counts[texts] for boundary in (ranks, ranks + 1))
    windows = np.empty(len(texts), WINDOW_DTYPE)
    windows["text"] = texts
    windows["start"] = offsets[texts] + starts
    windows["length"] = ends - starts
    windows["weight"] = (ends - starts) / lengths[texts]
    return windows


@kernel
def _apply_text_head(features: Float32Array, text_head: Float32Array) -> Float64Array:
    """Return `text_head @ features.T`, without BLAS, whose summation order depends on the batch size."""
    logits = np.empty((CLASS_COUNT, len(features)))
    for text in range(len(features)):
        negative = neutral = positive = 0.0
        for index in range(np.uint64(features.shape[1])):
            feature = np.float64(features[text, index])
            negative += feature * text_head[0, index]
            neutral += feature * text_head[1, index]
            positive += feature * text_head[2, index]
        logits[0, text], logits[1, text], logits[2, text] = negative, neutral, positive
    return logits


def _convert_to_fixed_point(arrays: Mapping[str, NDArray[Any]]) -> GruWeights:
    """Scale each cell's weights as far as 16 bits allow, and as far as no gate's 32-bit sum can overflow."""
    embeddings, embedding_scales = arrays["embeddings"], arrays["embedding_scales"].astype(np.float32)
    max_input = max(float(np.abs(embedding_scales).max()) * max(int(embeddings.max()), -int(embeddings.min())), 1)
    if max_input * FIXED_POINT_ONE > _MAX_INT16:
        raise ValueError(f"an embedding value may be up to {max_input:.3g}, which exceeds the fixed-point range")
    input_weights, state_weights = arrays["input_weights"].astype(float), arrays["state_weights"].astype(float)
    input_biases, state_biases = arrays["input_biases"].astype(float), arrays["state_biases"].astype(float)
    max_sums = np.abs(input_weights).sum(axis=3) * max_input + np.abs(state_weights).sum(axis=3)
    max_sums += np.abs(input_biases) + np.abs(state_biases)
    max_weights = np.abs(np.concatenate([input_weights, state_weights], axis=3)).max(axis=(1, 2, 3), initial=1)
    scales = np.minimum(_MAX_INT16 / max_weights, _MAX_SUM / FIXED_POINT_ONE / max_sums.max(axis=(1, 2), initial=1))
    candidate_first = [2, 0, 1]
    biases = np.zeros((len(scales), 4, input_biases.shape[2]))
    biases[:, :3] += input_biases[:, candidate_first]
    biases[:, 1:] += state_biases
    token_head_scale = _MAX_INT16 / float(np.abs(arrays["token_head"]).max(initial=1))

    def quantize_matrices(weights: Float64Array) -> NDArray[np.int16]:
        return pack_weights(np.rint(weights * scales[:, None, None, None]).astype(np.int16))

    return GruWeights(
        embeddings=embeddings,
        embedding_scales=embedding_scales * FIXED_POINT_ONE,
        input_weights=quantize_matrices(input_weights[:, candidate_first]),
        state_weights=quantize_matrices(state_weights),
        biases=np.rint(biases * scales[:, None, None] * FIXED_POINT_ONE).astype(np.int32),
        sum_scales=(1 / (scales * FIXED_POINT_ONE)).astype(np.float32),
        token_head=np.rint(arrays["token_head"] * token_head_scale).astype(np.int16),
        token_head_scale=1 / (token_head_scale * FIXED_POINT_ONE),
    )
