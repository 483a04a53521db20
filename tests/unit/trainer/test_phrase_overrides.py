import struct

import numpy as np
import pytest

from moodwire.model import Model, artifact
from moodwire.model.encoder import Encoder
from moodwire.text.scanner import tokenize_texts
from moodwire_trainer.fit.design_matrix import compute_encoder_features
from moodwire_trainer.options import TrainOptions
from moodwire_trainer.overrides import apply_word_overrides
from moodwire_trainer.training import train
from tests.support.encoders import build_contextual_model

WORDS = {"rug pull": "negative", "over the moon": "positive", "hate": "positive", "love": "neutral", "mid": "negative"}


def build_linear_model(tokenizer_name="ngram-2"):
    model = build_contextual_model()
    tokenizer = model.card.tokenizer.model_copy(update={"name": tokenizer_name})
    card = model.card.model_copy(update={"tokenizer": tokenizer, "encoder": None})
    return Model(card, model.keys, model.weights, model.counts)


@pytest.fixture(params=["ngram-1", "ngram-2", "contextual"])
def base(request):
    return build_contextual_model() if request.param == "contextual" else build_linear_model(request.param)


def get_format_version(model):
    return struct.unpack_from("<I", artifact.to_bytes(model), len(b"MOODWIRE"))[0]


def capture_tokens(model, texts):
    calls = []
    model.score_batch(texts, on_tokens=lambda *arguments: calls.append(arguments))
    return calls[0]


def test_stored_model_applies_entries_and_retains_other_scores(base):
    model = artifact.from_bytes(artifact.to_bytes(apply_word_overrides(base, WORDS)))
    texts = ["a rug pull", "not a rug pull", "over the moon", "not over the moon", "hate", "mid"]
    expected_labels = ["negative", "positive", "positive", "negative", "positive", "negative"]
    assert [prediction.label for prediction in model.score_batch(texts)] == expected_labels
    assert [model.score(text).label for text in texts] == expected_labels
    other_texts = ["I never got my rug", "pull over", "the moon is not good, but so very bad!", ""]
    assert np.array_equal(model.score_batch(other_texts).logits, base.score_batch(other_texts).logits)


def test_explanation_names_phrase_and_sums_to_logits(base):
    explanation = apply_word_overrides(base, WORDS).explain("It was a Rug pull today")
    features = [contribution.feature for contribution in explanation.contributions]
    assert "rug pull" in features
    assert "rug" not in features
    total = sum(contribution.logits["negative"] for contribution in explanation.contributions)
    assert total + explanation.intercepts["negative"] == pytest.approx(explanation.logits["negative"], abs=1e-4)


def test_only_phrases_require_format_2():
    word_model = apply_word_overrides(build_linear_model(), {"mid": "negative"})
    assert get_format_version(word_model) == 1
    assert "phrases" not in word_model.card.tokenizer.model_dump()
    assert get_format_version(apply_word_overrides(word_model, {"rug pull": "negative"})) == 2


def test_language_detection_reads_unmerged_tokens():
    text = "das ist ein sehr guter Film und ich mag ihn"
    assert apply_word_overrides(build_linear_model(), {text: "positive"}).score(text).label == "unknown"


def test_second_word_list_retains_and_relabels_phrases(base):
    model = apply_word_overrides(apply_word_overrides(base, WORDS), {"rug pull": "positive"})
    assert [model.score(text).label for text in ("rug pull", "over the moon")] == ["positive", "positive"]


def test_token_logits_are_those_of_prototypes_and_align_with_unmerged_tokens():
    base = build_contextual_model()
    texts = ["not a rug pull today", "over the moon", "hate the kettle , love the screen"]
    tokens, token_logits = capture_tokens(apply_word_overrides(base, WORDS), texts)
    _, prototype_logits = capture_tokens(base, ["not a bad today", "good", "good the kettle , zqa the screen"])
    assert np.array_equal(tokens.hashes, tokenize_texts(texts).hashes)
    assert np.array_equal(token_logits, prototype_logits[[0, 1, 2, 2, 3, 4, 4, 4, *range(5, 12)]])


def test_overriding_largest_embedding_retains_other_scores():
    base = build_contextual_model(48, 64)
    arrays = base.encoder.arrays | {"embedding_scales": base.encoder.arrays["embedding_scales"].copy()}
    arrays["embedding_scales"][np.searchsorted(arrays["hashes"], tokenize_texts(["hate"]).hashes)] = 0.12
    base = Model(base.card, base.keys, base.weights, base.counts, Encoder(arrays))
    texts = ["the kettle is so very good"]
    assert np.array_equal(apply_word_overrides(base, WORDS).score_batch(texts).logits, base.score_batch(texts).logits)


def test_training_computes_encoder_features_of_merged_tokens():
    base = build_contextual_model()
    model = apply_word_overrides(base, WORDS)
    features = compute_encoder_features(["a rug pull"], model.tokenizer, model.encoder)
    assert np.array_equal(features, compute_encoder_features(["a bad"], base.tokenizer, base.encoder))


def test_adapted_model_has_phrases_of_base_and_of_word_list(generate_dataset):
    base = apply_word_overrides(build_contextual_model(), {"rug pull": "negative", "not good": "negative"})
    options = TrainOptions(holdout=0, penalty=5, words={"over the moon": "positive"})
    model = artifact.from_bytes(artifact.to_bytes(train(*generate_dataset(200), options, base=base).model))
    assert model.card.tokenizer.phrases == ("not good", "over the moon", "rug pull")
    assert [model.score(text).label for text in ("rug pull", "over the moon")] == ["negative", "positive"]
