"""Adapting a contextual model fits the coefficients of its frozen encoder's features."""

import random

import numpy as np

from moodwire.model import artifact
from moodwire.text.scanner import tokenize_texts
from moodwire_trainer import TrainOptions, train
from tests.support.encoders import VOCABULARY, build_contextual_model

LABELS = ["negative", "neutral", "positive"]


def test_adaptation_learns_labels_that_depend_on_encoder_features():
    base = build_contextual_model(12, 16)
    rng = random.Random(0)
    texts = [" ".join(rng.choices(VOCABULARY, k=rng.randint(4, 12))) for _ in range(3000)]
    features = base.encoder.compute_features(tokenize_texts(texts))
    hidden_logits = (features - features.mean(axis=0)) @ np.random.default_rng(0).normal(size=(features.shape[1], 3))
    labels = np.array(LABELS)[hidden_logits.argmax(axis=1)].tolist()
    training = train(texts, labels, base=base)
    linear_training = train(texts, labels, base=artifact.load_artifact("starter"))
    assert training.model.card.evaluation.log_loss < linear_training.model.card.evaluation.log_loss
    changed = {
        name for name, array in training.model.encoder.arrays.items() if (array != base.encoder.arrays[name]).any()
    }
    assert changed == {"text_head"}
    assert artifact.from_bytes(artifact.to_bytes(training.model)).card.encoder == base.card.encoder


def test_training_without_base_is_linear(generate_dataset):
    assert train(*generate_dataset(200), TrainOptions(holdout=0)).model.encoder is None
