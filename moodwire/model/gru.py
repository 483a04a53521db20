"""The compiled bidirectional GRU, in fixed-point arithmetic.

A text is encoded in windows of at most WINDOW_TOKENS tokens, and ROW_COUNT windows advance together, one in each lane.
The matrix products and the pooling are exact integer sums, so a text's result does not depend on the other lanes.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moodwire.jit.decorators import Float32Array, Int16Array, Int32Array, Int64Array, RecordArray, inline_kernel, kernel
from moodwire.jit.intrinsics import prefetch_element
from moodwire.jit.matrix_product import ROW_COUNT, accumulate_products

WINDOW_TOKENS = 128  # The encoder is trained on texts of up to about this length.
MAX_ENCODED_TOKENS = 256 * WINDOW_TOKENS  # The rest of a longer text counts only through its n-grams.
FIXED_POINT_ONE = 2048
# The order of the gates' sums. The input contributes to the first three, and the state to the last three.
INPUT_CANDIDATE, RESET, UPDATE, STATE_CANDIDATE = range(4)

WINDOW_DTYPE = np.dtype([("text", np.int64), ("start", np.int64), ("length", np.int64), ("weight", np.float64)])


class GruWeights(NamedTuple):
    """A cell is one direction of one layer: cell 2 * layer is the forward one."""

    embeddings: NDArray[np.int8]  # (row_count, embedding_size)
    embedding_scales: Float32Array  # (row_count,): from int8 to fixed point.
    input_weights: Int16Array  # (cell_count, 3, ...), from `pack_weights`.
    state_weights: Int16Array  # The same.
    biases: Int32Array  # (cell_count, 4, hidden_size)
    sum_scales: Float32Array  # (cell_count,): from a gate's integer sum to its real value.
    token_head: Int16Array  # (3, 2 * hidden_size)
    token_head_scale: float


class _Workspace(NamedTuple):
    activations: Int16Array  # (2, ROW_COUNT, WINDOW_TOKENS, width): a layer's inputs and its outputs, alternating.
    inputs: Int16Array  # (ROW_COUNT, width)
    states: Float32Array  # (ROW_COUNT * hidden_size,)
    fixed_states: Int16Array  # (ROW_COUNT, hidden_size)
    flat_fixed_states: Int16Array  # A view of the same memory, as `flat_sums` is of `sums`.
    sums: Int32Array  # (4, ROW_COUNT, hidden_size)
    flat_sums: Int32Array


@inline_kernel
def _copy_values(source: NDArray[np.integer], target: NDArray[np.integer], count: int) -> None:
    for index in range(np.uint64(count)):
        target[index] = source[index]


@inline_kernel
def _approximate_tanh(value: np.float32) -> np.float32:
    """Lambert's continued fraction, which is within 1e-4 and, unlike the C library's tanh, is vectorized."""
    clipped = min(max(value, np.float32(-4.97)), np.float32(4.97))
    square = clipped * clipped
    numerator = np.float32(135135) + square * (np.float32(17325) + square * (np.float32(378) + square))
    denominator = np.float32(135135) + square * (
        np.float32(62370) + square * (np.float32(3150) + square * np.float32(28))
    )
    return clipped * numerator / denominator


@inline_kernel
def _update_states(sums: Int32Array, scale: np.float32, states: Float32Array, fixed_states: Int16Array) -> None:
    """Apply the gates to all lanes' states. `sums` is (4, len(states))."""
    half = np.float32(0.5)
    input_candidates, resets, updates, state_candidates = sums[0], sums[1], sums[2], sums[3]
    for index in range(np.uint64(len(states))):
        reset = half + half * _approximate_tanh(half * scale * np.float32(resets[index]))
        update = half + half * _approximate_tanh(half * scale * np.float32(updates[index]))
        candidate_sum = np.float32(input_candidates[index]) + reset * np.float32(state_candidates[index])
        candidate = _approximate_tanh(scale * candidate_sum)
        state = candidate + update * (states[index] - candidate)
        states[index] = state
        fixed_states[index] = np.int32(state * np.float32(FIXED_POINT_ONE))


@inline_kernel
def _run_cell(weights: GruWeights, cell: int, input_count: int, lengths: Int64Array, workspace: _Workspace) -> None:
    """Write one cell's states into its half of the layer's outputs. `lengths` are the lanes', the longest first."""
    layer, is_backward = cell // 2, cell % 2
    layer_inputs, layer_outputs = workspace.activations[layer % 2], workspace.activations[1 - layer % 2]
    sums, hidden_size = workspace.sums, weights.biases.shape[2]
    for index in range(len(workspace.states)):
        workspace.states[index] = 0
        workspace.flat_fixed_states[index] = 0
    for step in range(lengths[0]):
        for lane in range(ROW_COUNT):
            if step < lengths[lane]:
                token = lengths[lane] - 1 - step if is_backward else step
                _copy_values(layer_inputs[lane, token], workspace.inputs[lane], input_count)
            for gate in range(4):
                _copy_values(weights.biases[cell, gate], sums[gate, lane], hidden_size)
        for gate in range(3):
            accumulate_products(workspace.inputs, input_count, weights.input_weights[cell, gate], sums[gate])
            accumulate_products(workspace.fixed_states, hidden_size, weights.state_weights[cell, gate], sums[gate + 1])
        _update_states(workspace.flat_sums, weights.sum_scales[cell], workspace.states, workspace.flat_fixed_states)
        for lane in range(ROW_COUNT):
            if step < lengths[lane]:
                token = lengths[lane] - 1 - step if is_backward else step
                _copy_values(
                    workspace.fixed_states[lane], layer_outputs[lane, token, is_backward * hidden_size :], hidden_size
                )


@inline_kernel
def _embed_tokens(weights: GruWeights, rows: Int32Array, outputs: Int16Array) -> None:
    embedding_size = weights.embeddings.shape[1]
    for row in rows:
        prefetch_element(weights.embeddings, row * embedding_size)
        prefetch_element(weights.embeddings, row * embedding_size + embedding_size - 1)
        prefetch_element(weights.embedding_scales, row)
    for token in range(len(rows)):
        embedding, scale, output = (
            weights.embeddings[rows[token]],
            weights.embedding_scales[rows[token]],
            outputs[token],
        )
        for index in range(np.uint64(embedding_size)):
            output[index] = np.int32(np.float32(embedding[index]) * scale)


@inline_kernel
def _pool_states(
    states: Int16Array, weight: float, maxima: Int32Array, totals: Int32Array, features: Float32Array
) -> None:
    """Add a window's maximum and mean of each state, times `weight`, to `features`."""
    width = np.uint64(len(maxima))
    for index in range(width):
        maxima[index] = -FIXED_POINT_ONE
        totals[index] = 0
    for token in range(len(states)):
        state = states[token]
        for index in range(width):
            maxima[index] = max(maxima[index], np.int32(state[index]))
            totals[index] += state[index]
    maximum_scale, mean_scale = np.float32(weight / FIXED_POINT_ONE), np.float32(weight / FIXED_POINT_ONE / len(states))
    for index in range(width):
        features[index] += maximum_scale * np.float32(maxima[index])
        features[width + index] += mean_scale * np.float32(totals[index])


@inline_kernel
def _apply_token_head(weights: GruWeights, states: Int16Array, token_logits: Float32Array) -> None:
    for token in range(len(states)):
        for label in range(len(weights.token_head)):
            state, coefficients, total = states[token], weights.token_head[label], 0
            for index in range(np.uint64(len(coefficients))):
                total += state[index] * coefficients[index]
            token_logits[token, label] = total * weights.token_head_scale


@kernel
def encode_windows(
    weights: GruWeights, rows: Int32Array, windows: RecordArray, features: Float32Array, token_logits: Float32Array
) -> None:
    """Encode `windows`, which are in descending order of length.

    Args:
        weights: The encoder.
        rows: Each token's embedding row.
        windows: Records of WINDOW_DTYPE.
        features: (text_count, 4 * hidden_size). Each window's pooled states are added to its text's row.
        token_logits: (len(rows), 3), for the token head's output without its intercepts. If empty, the head is skipped.
    """
    cell_count, _, hidden_size = weights.biases.shape
    embedding_size = weights.embeddings.shape[1]
    width = max(embedding_size, 2 * hidden_size)
    fixed_states, sums = np.zeros((ROW_COUNT, hidden_size), np.int16), np.zeros((4, ROW_COUNT, hidden_size), np.int32)
    workspace = _Workspace(
        activations=np.empty((2, ROW_COUNT, WINDOW_TOKENS, width), np.int16),
        inputs=np.zeros((ROW_COUNT, width), np.int16),
        states=np.zeros(ROW_COUNT * hidden_size, np.float32),
        fixed_states=fixed_states,
        flat_fixed_states=fixed_states.reshape(-1),
        sums=sums,
        flat_sums=sums.reshape(4, -1),
    )
    lengths, pooled = np.zeros(ROW_COUNT, np.int64), np.empty((2, 2 * hidden_size), np.int32)
    for first in range(0, len(windows), ROW_COUNT):
        group = windows[first : first + ROW_COUNT]
        lengths[:] = 0
        for lane in range(len(group)):
            window = group[lane]
            lengths[lane] = window.length
            _embed_tokens(weights, rows[window.start : window.start + window.length], workspace.activations[0, lane])
        for cell in range(cell_count):
            _run_cell(weights, cell, embedding_size if cell < 2 else 2 * hidden_size, lengths, workspace)
        for lane in range(len(group)):
            window = group[lane]
            states = workspace.activations[cell_count // 2 % 2, lane, : window.length]
            _pool_states(states, window.weight, pooled[0], pooled[1], features[window.text])
            if len(token_logits):
                _apply_token_head(weights, states, token_logits[window.start :])
