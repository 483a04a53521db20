"""Adapting preserves what the rows give no evidence about, and the gate rejects a model that does not."""

import random
from importlib.resources import files

import numpy as np
import pytest

import moodwire
from moodwire_schemas.labels import LABELS, NEUTRAL
from moodwire_trainer import TrainOptions, train
from moodwire_trainer.datasets.examples import Examples
from moodwire_trainer.evaluation.gate import build_external_validation_set, run_quality_gate

BINARY_CLASSES = ("negative", "positive")
NEUTRAL_TEXTS = [
    f"{subject} {predicate}"
    for subject in ("The meeting", "Our flight", "The match", "My class", "The hearing")
    for predicate in ("starts at 10 on Tuesday", "was moved to Friday", "is on the 5th", "will be in the afternoon")
]


@pytest.fixture(scope="module")
def starter():
    return moodwire.load()


def compute_label_ratio(model, texts, label):
    return np.mean(model.score_batch(texts).labels == LABELS.index(label))


def shift_neutral_intercept(model, shift):
    intercepts = np.array(model.card.intercepts) + shift * (np.arange(3) == NEUTRAL)
    card = model.card.model_copy(update={"intercepts": tuple(intercepts.tolist())})
    return model.replace_card(card)


def run_gate(candidate, serving, texts, labels):
    return run_quality_gate(
        candidate, serving, build_external_validation_set(candidate, serving, Examples.from_texts(texts, labels))
    )


@pytest.mark.parametrize(("neutral_row_count", "balanced"), [(0, False), (0, True), (5, False)])
def test_adapting_preserves_absent_or_rare_class(starter, generate_dataset, neutral_row_count, balanced):
    texts, labels = generate_dataset(1000, BINARY_CLASSES)
    neutral_texts, neutral_labels = generate_dataset(neutral_row_count, ("neutral",))
    options = TrainOptions(holdout=0, balanced=balanced)
    model = train(texts + neutral_texts, labels + neutral_labels, options, base=starter).model
    assert compute_label_ratio(model, NEUTRAL_TEXTS, "neutral") >= 0.9
    assert [prediction.label for prediction in model.score_batch(["the bus was blarg", "the bus was zing"])] == [
        *BINARY_CLASSES
    ]


def test_adapting_to_another_language_preserves_english(starter):
    generator = random.Random(0)
    cue_words = {"negative": "pésimo", "neutral": "martes", "positive": "genial"}
    shared_words = ["a", "me", "no", "he", "son", "el", "que", "una", "por", "con"]
    labels = generator.choices(list(cue_words), [8, 1, 1], k=1500)
    texts = [
        " ".join([*generator.sample(shared_words, 4), cue_words[label] * (generator.random() < 0.5)])
        for label in labels
    ]
    model = train(texts, labels, base=starter, languages=["es"] * len(texts)).model
    assert compute_label_ratio(model, NEUTRAL_TEXTS, "neutral") >= 0.9
    assert model.score("una que genial", "es").label == "positive"


def test_adapting_preserves_base_language_without_anchor_texts():
    generator = random.Random(0)

    def generate_rows(cue_words, fillers, class_weights):
        labels = generator.choices(BINARY_CLASSES, class_weights, k=1000)
        cues = [cue_words[label == "positive"] * (generator.random() < 0.6) for label in labels]
        return [" ".join([*generator.sample(fillers, 3), cue]) for cue in cues], labels

    base_texts, base_labels = generate_rows(["buruk", "bagus"], ["ini", "itu", "yang", "dan", "saya"], [1, 3])
    base = train(base_texts, base_labels, TrainOptions(languages=["id"])).model
    rows = generate_rows(["huono", "hyvä"], ["tämä", "on", "ja", "minä", "se"], [3, 1])
    model = train(*rows, TrainOptions(languages=["id", "fi"]), base=base).model
    assert np.mean(model.score_batch(base_texts).labels == base.score_batch(base_texts).labels) > 0.95


def test_frequency_dictionary_excludes_anchor_texts(starter, generate_dataset):
    model = train(*generate_dataset(300), base=starter).model
    assert model.frequencies("love") == starter.frequencies("love")


@pytest.mark.parametrize("shift", [-10, 4])
def test_gate_rejects_regression_outside_training_rows(starter, generate_dataset, shift):
    candidate = shift_neutral_intercept(train(*generate_dataset(1000, BINARY_CLASSES), base=starter).model, shift)
    [reason] = run_gate(candidate, starter, *generate_dataset(400, BINARY_CLASSES, seed=1)).reasons
    assert "reference texts" in reason


def test_gate_accepts_restoring_class_missing_from_rows(starter, generate_dataset):
    candidate = train(*generate_dataset(1000, BINARY_CLASSES), base=starter).model
    texts, labels = generate_dataset(400, BINARY_CLASSES, seed=1)
    texts = [f"{text}. {NEUTRAL_TEXTS[index % len(NEUTRAL_TEXTS)]}" for index, text in enumerate(texts)]
    assert compute_label_ratio(candidate, texts, "neutral") > 0.05
    assert run_gate(candidate, shift_neutral_intercept(candidate, -10), texts, labels).reasons == []


def test_gate_texts_are_disjoint_from_anchor_texts():
    anchor_texts, gate_texts = (
        {
            line.split("\t")[-1].lower()
            for line in files("moodwire_trainer").joinpath(name).read_text("utf-8").splitlines()
        }
        for name in ("data/anchor-texts.tsv", "data/gate-texts.tsv")
    )
    assert anchor_texts
    assert gate_texts
    assert anchor_texts.isdisjoint(gate_texts)
