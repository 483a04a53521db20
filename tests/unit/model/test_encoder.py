"""The encoder's kernels against a floating-point reference, and contextual models as artifacts."""

import random
import struct

import numpy as np
import pytest

from moodwire.model import artifact
from moodwire.model.encoder import Encoder
from moodwire.model.gru import MAX_ENCODED_TOKENS, WINDOW_TOKENS
from moodwire.text.scanner import tokenize_texts
from tests.support.encoders import VOCABULARY, build_contextual_model, compute_reference_states
from tests.unit.model.test_artifact import build_artifact


def generate_texts(token_counts, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices([*VOCABULARY, "unlisted"], k=count)) for count in token_counts]


def pool_states(states):
    return np.concatenate([states.max(axis=0), states.mean(axis=0)])


@pytest.mark.parametrize("dimensions", [(6, 16, 1), (48, 64, 1), (40, 16, 2), (10, 48, 3)])
def test_features_and_token_logits_match_reference(dimensions):
    encoder = build_contextual_model(*dimensions).encoder
    arrays = encoder.arrays
    tokens = tokenize_texts(generate_texts([3, 1, WINDOW_TOKENS, 17, 2, 40, 17]))
    token_logits = np.zeros((len(tokens.hashes), 3), np.float32)
    features = encoder.compute_features(tokens, token_logits)
    for index, (start, end) in enumerate(zip(tokens.offsets, tokens.offsets[1:], strict=False)):
        states = compute_reference_states(arrays, tokens.hashes[start:end])
        assert features[index] == pytest.approx(pool_states(states) - arrays["feature_means"], abs=0.02)
        expected_logits = states @ arrays["token_head"].T + arrays["token_intercepts"]
        assert token_logits[start:end] == pytest.approx(expected_logits, abs=0.03)


def test_long_text_averages_equal_windows():
    encoder = build_contextual_model().encoder
    tokens = tokenize_texts(generate_texts([300]))
    pooled = [pool_states(compute_reference_states(encoder.arrays, window)) for window in np.split(tokens.hashes, 3)]
    expected = np.mean(pooled, axis=0) - encoder.arrays["feature_means"]
    assert encoder.compute_features(tokens)[0] == pytest.approx(expected, abs=0.01)


def test_tokens_past_limit_are_not_encoded():
    (text,) = generate_texts([MAX_ENCODED_TOKENS])
    texts = [text, text + " bad" * 500, "bad " * 500 + text]
    at_limit, extended, prefixed = build_contextual_model().encoder.compute_features(tokenize_texts(texts))
    assert np.array_equal(at_limit, extended)
    assert not np.array_equal(at_limit, prefixed)


def test_result_is_independent_of_batch():
    model = build_contextual_model()
    texts = generate_texts(random.Random(1).choices([0, 1, 2, 5, 20, 129, 257, 700], k=60))
    logits = model.score_batch(texts).logits
    assert np.array_equal(logits, np.hstack([model.score_batch([text]).logits for text in texts]))
    assert np.array_equal(logits, model.score_batch(texts[::-1] * 40).logits[:, ::-1][:, : len(texts)])
    assert list(model.score_batch(texts)) == [model.score(text) for text in texts]


def test_logits_add_encoder_to_ngrams():
    model = build_contextual_model()
    texts = generate_texts([0, 4, 9, 30])
    encoder_logits = model.encoder.arrays["text_head"] @ model.encoder.compute_features(tokenize_texts(texts)).T
    linear_logits = artifact.load_artifact("starter-linear").score_batch(texts).logits
    assert np.abs(encoder_logits[:, 1:]).min() > 0
    assert model.score_batch(texts).logits == pytest.approx(linear_logits + encoder_logits, abs=1e-5)


@pytest.mark.parametrize("text", ["", "good", "the Irish kettle is not very good!", *generate_texts([300])])
def test_contributions_sum_to_logits(text):
    explanation = build_contextual_model().explain(text)
    for label, logit in explanation.logits.items():
        total = sum(contribution.logits[label] for contribution in explanation.contributions)
        assert explanation.intercepts[label] + total == pytest.approx(logit, abs=1e-5)


def test_extreme_weights_do_not_overflow():
    arrays = dict(build_contextual_model(48, 64).encoder.arrays)
    arrays["embeddings"] = np.full_like(arrays["embeddings"], 127)
    arrays["embedding_scales"] = np.full_like(arrays["embedding_scales"], 0.125)
    arrays["input_weights"] = np.full_like(arrays["input_weights"], 4)
    arrays["input_weights"][:, 1] = -4  # The update gate lets the saturated candidate replace the state.
    features = Encoder(arrays).compute_features(tokenize_texts(["so very good"]))
    assert features[0] + arrays["feature_means"] == pytest.approx(1, abs=0.01)


def test_artifact_round_trip_keeps_version_and_scores():
    model = build_contextual_model(40, 16, 2)
    loaded = artifact.from_bytes(artifact.to_bytes(model))
    texts = generate_texts([1, 7, 200])
    assert loaded.version == model.version
    assert np.array_equal(loaded.score_batch(texts).logits, model.score_batch(texts).logits)


def test_only_contextual_model_needs_format_2():
    models = [artifact.load_artifact("starter-linear"), build_contextual_model()]
    assert [struct.unpack_from("<I", artifact.to_bytes(model), 8)[0] for model in models] == [1, 2]


@pytest.mark.parametrize(
    ("corrupt", "expected"),
    [
        (lambda content: content[: content.index(b"\n") + 100], "smaller than the encoder"),
        (lambda content: content[:-4] + struct.pack("<f", np.nan), "not finite"),
        (lambda content: content.replace(b'"hidden_size":16', b'"hidden_size":17', 1), "hidden_size"),
    ],
)
def test_inconsistent_encoder_is_rejected(corrupt, expected):
    content = corrupt(build_contextual_model().serialize_content())
    with pytest.raises(artifact.ArtifactError, match=expected):
        artifact.from_bytes(build_artifact(content, format_version=2))
