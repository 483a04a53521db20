import numpy as np
import pytest

import moodwire
from moodwire import MoodwireError
from moodwire.model import artifact
from moodwire_trainer import Teacher, TrainOptions, train

CLASSES = ("negative", "neutral", "positive")
BINARY_CLASSES = ("negative", "positive")
NO_HOLDOUT = TrainOptions(holdout=0)


def build_probabilities(labels, confidence):
    return np.array([[confidence if name == label else (1 - confidence) / 2 for name in CLASSES] for label in labels])


def test_one_hot_teacher_equals_gold_labels(generate_dataset):
    texts, labels = generate_dataset(300)
    distilled_model = train(
        texts, None, teacher=Teacher("one-hot", CLASSES[::-1], build_probabilities(labels, 1)[:, ::-1])
    ).model
    gold_model = train(texts, labels).model
    assert np.array_equal(distilled_model.weights, gold_model.weights)
    assert np.array_equal(distilled_model.counts, gold_model.counts)
    assert artifact.from_bytes(artifact.to_bytes(distilled_model)).card.teacher == "one-hot"
    assert gold_model.card.teacher is None


@pytest.mark.parametrize("confidence", [0.6, 0.9])
def test_model_confidence_matches_teacher(generate_dataset, confidence):
    texts, labels = generate_dataset(3000, noise=0)
    model = train(texts, None, teacher=Teacher("t", CLASSES, build_probabilities(labels, confidence))).model
    assert model.score_batch(generate_dataset(300, seed=1)[0]).confidences.mean() == pytest.approx(confidence, abs=0.03)


def test_target_entropy_does_not_stop_penalty_search():
    """The teacher's logits are small and exactly linear in the words, so the weakest penalty is best."""
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("bdfgkz"), 3)) + "o" + "".join(rng.choice(list("lmnprv"), 2)) for _ in range(300)]
    word_logits = rng.normal(0, 0.1, len(words))
    word_indexes = rng.integers(len(words), size=(3000, 6))
    positive_probabilities = 1 / (1 + np.exp(-word_logits[word_indexes].sum(axis=1)))
    texts = [" ".join(np.take(words, row)) for row in word_indexes]
    teacher = Teacher("t", BINARY_CLASSES, np.c_[1 - positive_probabilities, positive_probabilities])
    assert train(texts, None, NO_HOLDOUT, teacher=teacher).model.card.fit.penalty < 5


def test_frequency_dictionary_splits_row_by_probabilities():
    teacher = Teacher("t", CLASSES, [[0.1, 0.2, 0.7]] * 10 + [[0.4, 0.3, 0.3]] * 2)
    model = train(["zing"] * 10 + ["blarg"] * 2, None, NO_HOLDOUT, teacher=teacher, weights=[0.5] * 12).model
    assert model.frequencies("zing") == {"negative": 1, "neutral": 2, "positive": 7}
    assert sum(model.frequencies("blarg").values()) == 2


def test_gold_labels_teacher_and_weights_combine():
    texts = ["both", "gold", "soft", "split", "split"]
    labels = ["positive", "negative", None, *BINARY_CLASSES]
    teacher = Teacher("t", BINARY_CLASSES, [[0.6, 0.4], [np.nan] * 2, [0.2, 0.8], [np.nan] * 2, [np.nan] * 2])
    options = TrainOptions("counts", holdout=0, step=0.5, steps=300)
    model = train(texts, labels, options, teacher=teacher, weights=[1, 1, 1, 3, 1]).model
    assert (model.score_batch(texts[:4]).scores + 1) / 2 == pytest.approx([0.7, 0, 0.8, 0.25], abs=0.01)


def test_card_without_optional_fields_keeps_hash():
    starter = moodwire.load()
    assert artifact.from_bytes(artifact.to_bytes(starter)).version == starter.version
    assert b"teacher" not in starter.card.model_copy(update={"teacher": None}).model_dump_json().encode()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "text 2 has neither"),
        ({"teacher": Teacher("t", BINARY_CLASSES, [[1, 0]])}, "shape"),
        ({"teacher": Teacher("t", BINARY_CLASSES, [[1, 0], [2.5, -1.5]])}, r"probabilities\[1\] must be non-negative"),
        ({"teacher": Teacher("t", ["LABEL_0", "LABEL_1"], [[1, 0]] * 2)}, "not 'LABEL_0'"),
        ({"weights": [1, 0]}, "greater than 0"),
        ({"weights": [1]}, "expected 2 weights, one per text, got 1"),
    ],
)
def test_invalid_targets_are_rejected(arguments, message):
    with pytest.raises(MoodwireError, match=message):
        train(["a", "b"], ["positive", None], **arguments)
