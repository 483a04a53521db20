import json
import random
from pathlib import Path

import pytest

import moodwire
import moodwire_cli
from moodwire_trainer import TrainOptions, train
from moodwire_trainer.datasets.examples import Examples
from moodwire_trainer.datasets.loader import load_dataset
from moodwire_trainer.evaluation.gate import (
    build_external_validation_set,
    build_holdout_validation_set,
    run_quality_gate,
)


@pytest.fixture(scope="module")
def serving(generate_dataset):
    return train(*generate_dataset(1500)).model


def run_gate_on_holdout(training, serving):
    return run_quality_gate(training.model, serving, build_holdout_validation_set(training, serving))


def run_gate_on_rows(candidate, serving, texts, labels, languages=None):
    return run_quality_gate(
        candidate,
        serving,
        build_external_validation_set(candidate, serving, Examples.from_texts(texts, labels, languages=languages)),
    )


def replace_card_fields(model, **changes):
    return model.replace_card(model.card.model_copy(update=changes))


@pytest.fixture(scope="module")
def sample_rows():
    rows = load_dataset([Path(moodwire_cli.__file__).parent / "sample/labelled.jsonl"])
    return rows.texts[:300], rows.labels[:300]


def test_better_model_passes(generate_dataset):
    result = run_gate_on_holdout(train(*generate_dataset(1000)), moodwire.load())
    assert (result.passed, result.reasons) == (True, [])
    assert result.difference[0] > 0
    assert json.loads(result.model_dump_json())["serving"]["version"] == moodwire.load().version


def test_equivalent_model_passes(generate_dataset, serving):
    assert run_gate_on_holdout(train(*generate_dataset(1500, seed=1)), serving).passed


def test_worse_model_is_rejected(generate_dataset, serving):
    texts, labels = generate_dataset(1000)
    candidate = train([text.replace("zing", "").replace("blarg", "") for text in texts], labels).model
    [reason] = run_gate_on_rows(candidate, serving, *generate_dataset(500, seed=2)).reasons
    assert "below the serving model's" in reason


@pytest.mark.parametrize("seed", range(5))
def test_shuffled_labels_are_rejected_against_equal_model(generate_dataset, seed):
    texts, labels = generate_dataset(1000)
    random.Random(seed).shuffle(labels)
    training = train(texts, labels)
    [reason] = run_gate_on_holdout(training, training.model).reasons
    assert "not clearly above chance" in reason


def test_different_classes_are_rejected(generate_dataset):
    [reason] = run_gate_on_holdout(train(*generate_dataset(1000, ("negative", "positive"))), moodwire.load()).reasons
    assert "classes" in reason
    assert "--force" in reason


@pytest.mark.parametrize("dataset_arguments", [(0,), (20,), (200, ("negative", "positive"))])
def test_insufficient_rows_are_rejected(generate_dataset, serving, dataset_arguments):
    result = run_gate_on_rows(serving, serving, *generate_dataset(*dataset_arguments, seed=3))
    assert not result.passed
    assert "too few rows" in result.reasons[0]


@pytest.mark.parametrize("base", [None, moodwire.load()])
@pytest.mark.slow
def test_swapped_labels_are_rejected(sample_rows, base):
    texts, labels = sample_rows
    swapped = [{"negative": "positive", "positive": "negative"}.get(label, label) for label in labels]
    result = run_gate_on_holdout(train(texts, swapped, base=base), moodwire.load())
    assert result.difference[0] > 0
    assert any("confident verdicts" in reason for reason in result.reasons)


def test_high_unknown_rate_is_rejected(generate_dataset, serving):
    training = train(*generate_dataset(600, seed=1), TrainOptions(languages=["fr"]), languages=["en"] * 600)
    result = run_gate_on_holdout(training, serving)
    assert any("100% of the rows unknown" in reason for reason in result.reasons)
    assert result.candidate.evaluation.macro_f1 == 0
    assert result.difference[0] <= -result.serving.evaluation.macro_f1 <= result.difference[1]


def test_halved_recall_is_rejected_despite_equal_macro_f1(generate_dataset):
    texts, labels = generate_dataset(3000, ("negative", *["neutral", "positive"] * 5), noise=0)

    def train_with_mislabelled_words(words, incorrect_label):
        return train(
            texts,
            [
                incorrect_label if words & set(text.split()) else label
                for text, label in zip(texts, labels, strict=True)
            ],
        ).model

    candidate = train_with_mislabelled_words({"blarg", "snorf"}, "neutral")
    serving = train_with_mislabelled_words({"tevo"}, "positive")
    result = run_gate_on_rows(
        candidate, serving, *generate_dataset(900, ("negative", *["neutral", "positive"] * 5), 0, seed=1)
    )
    [reason] = result.reasons
    assert "recall of negative rows falls" in reason
    assert result.difference[1] > 0
    assert result.candidate.classes["negative"].recall < result.serving.classes["negative"].recall / 2


@pytest.mark.slow
def test_small_dataset_passes_by_cross_validation(sample_rows):
    texts, labels = sample_rows
    first = train(texts[:290], labels[:290], base=moodwire.load())
    result = run_gate_on_holdout(first, moodwire.load())
    assert (result.reasons, result.cross_validated, result.compared_rows) == ([], True, 290)
    result = run_gate_on_holdout(train(texts, labels, base=moodwire.load()), first.model)
    assert (result.reasons, result.rows) == ([], 300)
    assert result.compared_rows == len(first.held_out_texts) + 10


@pytest.fixture(scope="module")
def noisy_rows(generate_dataset):
    """Rows with noisy labels and a unique word each, which a model can memorize."""
    texts, labels = generate_dataset(1500, noise=0.4)
    texts = [f"{text} row{number}x" for number, text in enumerate(texts)]
    return texts, labels


def train_overfitted_model(texts, labels, holdout):
    return train(texts, labels, TrainOptions(recipe="counts", holdout=holdout, penalty=0.01)).model


@pytest.mark.parametrize("has_filter", [True, False])
def test_serving_training_rows_are_excluded_from_comparison(noisy_rows, has_filter):
    texts, labels = noisy_rows
    serving = train_overfitted_model(texts, labels, holdout=0.1)
    if not has_filter:
        serving = replace_card_fields(serving, seen_texts=None)
    result = run_gate_on_holdout(train(texts, labels, TrainOptions(holdout=0.5)), serving)
    assert (result.reasons, result.compared_rows) == ([], serving.card.data.held_out_rows)


def test_rejection_reports_missing_unseen_rows(noisy_rows):
    texts, labels = noisy_rows
    [reason] = run_gate_on_holdout(train(texts, labels), train_overfitted_model(texts, labels, holdout=0)).reasons
    assert "fitted on nearly all of these rows" in reason


def test_base_training_rows_are_excluded_from_validation(generate_dataset, serving):
    training = train(*generate_dataset(1500), TrainOptions(holdout=0.5), base=serving)
    assert run_gate_on_holdout(training, moodwire.load()).rows == serving.card.data.held_out_rows
