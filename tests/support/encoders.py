"""Contextual models with small random encoders, and a floating-point reference for their kernels."""

from functools import cache

import numpy as np

from moodwire.model import Model, artifact
from moodwire.model.card import EncoderSettings
from moodwire.model.encoder import Encoder, describe_arrays
from moodwire.text.scanner import tokenize_texts

VOCABULARY = "the a is was not but good bad love hate kettle screen battery today so very , . !".split()  # noqa: SIM905


@cache
def build_contextual_model(embedding_size=6, hidden_size=16, layer_count=1, seed=0):
    """Return the linear starter with a random encoder that knows VOCABULARY."""
    rng = np.random.default_rng(seed)
    settings = EncoderSettings(
        vocabulary_size=len(VOCABULARY),
        embedding_size=embedding_size,
        hidden_size=hidden_size,
        layer_count=layer_count,
        token_head_weight=0.5,
    )
    layout = describe_arrays(settings)
    arrays = {name: rng.normal(0, 0.2, shape).astype("f4") for name, (_, shape) in layout.items()}
    arrays["hashes"] = np.sort(tokenize_texts(VOCABULARY).hashes)
    arrays["embeddings"] = rng.integers(-127, 128, layout["embeddings"][1], np.int8)
    arrays["embedding_scales"] = rng.uniform(0.005, 0.03, len(VOCABULARY) + 1).astype(np.float16)
    linear = artifact.load_artifact("starter-linear")
    card = linear.card.model_copy(update={"encoder": settings})
    return Model(card, linear.keys, linear.weights, linear.counts, Encoder(arrays))


def compute_reference_states(arrays, token_hashes):
    """Return the last layer's states for one window, of shape (token_count, 2 * hidden_size)."""
    row_by_hash = {token: row for row, token in enumerate(arrays["hashes"].tolist())}
    rows = [row_by_hash.get(token, -1) for token in token_hashes.tolist()]
    inputs = arrays["embeddings"][rows] * arrays["embedding_scales"][rows, None].astype(float)
    for cell in range(0, len(arrays["state_weights"]), 2):
        inputs = np.hstack([_run_cell(arrays, cell, inputs), _run_cell(arrays, cell + 1, inputs[::-1])[::-1]])
    return inputs


def _run_cell(arrays, cell, inputs):
    states = [np.zeros(arrays["state_biases"].shape[2])]
    for values in inputs:
        from_input = arrays["input_weights"][cell, :, :, : len(values)] @ values + arrays["input_biases"][cell]
        from_state = arrays["state_weights"][cell] @ states[-1] + arrays["state_biases"][cell]
        reset, update = 1 / (1 + np.exp(-from_input[:2] - from_state[:2]))
        states.append((1 - update) * np.tanh(from_input[2] + reset * from_state[2]) + update * states[-1])
    return np.array(states[1:])
