from pathlib import Path

import numpy as np
import pytest

import moodwire
from moodwire import MoodwireError
from moodwire.model import artifact
from moodwire_trainer import TrainOptions, evaluate, train

BINARY_CLASSES = ("negative", "positive")
STARTER = moodwire.load()


@pytest.mark.parametrize("classes", [BINARY_CLASSES, ("neutral", "positive"), STARTER.classes])
@pytest.mark.parametrize("recipe", ["ngram", "freq", "counts"])
def test_recipe_learns_and_round_trips_through_artifact(generate_dataset, recipe, classes):
    trained_model = train(*generate_dataset(800, classes), TrainOptions(recipe=recipe)).model
    model = artifact.from_bytes(artifact.to_bytes(trained_model))
    assert (model.classes, model.version) == (classes, trained_model.version)
    assert evaluate(model, *generate_dataset(300, classes, noise=0, seed=1)).accuracy > 0.93


@pytest.mark.parametrize("recipe", ["ngram", "freq", "counts"])
@pytest.mark.parametrize("pooling", ["presence", "counts"])
def test_model_log_loss_matches_fit(generate_dataset, recipe, pooling):
    texts, labels = generate_dataset(200)
    texts = [f"{text} but not so good {text[:9]}" for text in texts]
    model = train(texts, labels, TrainOptions(recipe, holdout=0, pooling=pooling, step=1e-6, steps=50)).model
    assert evaluate(model, texts, labels).log_loss * 200 == pytest.approx(-model.card.fit.log_likelihood, rel=1e-7)


def test_training_is_deterministic(generate_dataset):
    assert train(*generate_dataset(300)).model.version == train(*generate_dataset(300)).model.version
    assert train(*generate_dataset(300)).model.version != train(*generate_dataset(301)).model.version


def test_holdout_is_stable_and_excluded_from_fit(generate_dataset):
    texts, labels = generate_dataset(600)
    first = train(texts, labels)
    held_out_texts = set(first.held_out_texts)
    assert 30 < len(held_out_texts) < 90
    assert set(train(texts[:99:-1], labels[:99:-1]).held_out_texts) == held_out_texts & set(texts[100:])
    relabelled = train(
        texts, ["neutral" if text in held_out_texts else label for text, label in zip(texts, labels, strict=True)]
    )
    assert np.array_equal(relabelled.model.weights, first.model.weights)
    assert first.model.card.evaluation == evaluate(first.model, first.held_out_texts, first.held_out_labels)


def test_confidence_is_calibrated(generate_dataset):
    model = train(*generate_dataset(10_000, noise=0.4)).model
    assert evaluate(model, *generate_dataset(5000, noise=0.4, seed=1)).calibration_error < 0.03


def test_balancing_removes_class_prior(generate_dataset):
    texts = generate_dataset(2000)[0]
    labels = ["negative" if row % 10 == 0 else "positive" for row in range(2000)]
    unbalanced_model, balanced_model = (
        train(texts, labels, TrainOptions(balanced=is_balanced)).model for is_balanced in (False, True)
    )
    assert unbalanced_model.score_batch(texts).scores.mean() == pytest.approx(0.8, abs=0.05)
    assert balanced_model.score_batch(texts).scores.mean() == pytest.approx(0, abs=0.15)


def test_metrics_match_manual_computation():
    evaluation = evaluate(
        STARTER, ["great", "great", "awful", "great"], ["positive", "positive", "negative", "negative"]
    )
    great_confidence = STARTER.score("great").confidence
    awful_confidence = STARTER.score("awful").confidence
    assert evaluation.confusion == [[1, 0, 1], [0, 0, 0], [0, 0, 2]]
    assert (evaluation.accuracy, evaluation.macro_recall) == (0.75, 0.75)
    assert evaluation.macro_f1 == pytest.approx((2 / 3 + 4 / 5) / 2)
    assert evaluation.calibration_error == pytest.approx(abs((3 * great_confidence + awful_confidence) / 4 - 0.75))


def test_languages_option_sets_model_languages(generate_dataset):
    model = train(*generate_dataset(200), TrainOptions(languages=["DE", "fr-CA"])).model
    assert [model.score("zing", tag).label for tag in ("de", "fr", "en")] == ["positive", "positive", "unknown"]


@pytest.mark.parametrize(
    ("tags", "base", "expected"),
    [
        ({"de": 190, "en": 3, "fr": 1, None: 6}, None, ("de",)),
        ({"ar-EG": 100, "deu,en": 40, "und": 60}, None, ("ar", "de")),
        ({None: 196, "de": 4}, None, ("en",)),
        ({None: 100, "de": 100}, None, ("de", "en")),
        ({"nl": 200}, STARTER, ("de", "en", "es", "fr", "it", "nl", "pt")),
    ],
)
def test_languages_are_inferred_from_tags(generate_dataset, tags, base, expected):
    languages = [tag for tag, count in tags.items() for _ in range(count)]
    assert train(*generate_dataset(200), base=base, languages=languages).model.card.languages == expected


def test_pruning_retains_negation_features():
    products = [f"{first}{second}ware" for first in "bcdfghjk" for second in "aeiou"]
    label_by_phrase = {
        "bad": 0,
        "bad at all times": 0,
        "not bad at all": 1,
        "good": 1,
        "good at all times": 1,
        "not good": 0,
    }
    rows = [
        (f"{product} is {phrase}", BINARY_CLASSES[label])
        for product in products
        for phrase, label in label_by_phrase.items()
    ]
    model = train(*zip(*rows, strict=True), TrainOptions(max_features=30)).model
    assert len(model.keys) == 30
    assert [model.score(phrase).label for phrase in label_by_phrase] == [
        BINARY_CLASSES[label] for label in label_by_phrase.values()
    ]


def test_adapting_learns_new_words_and_retains_base_words(generate_dataset):
    model = train(*generate_dataset(300), base=STARTER).model
    texts = ["the bus was blarg", "the bus was zing", "the room was filthy", "thanks, a wonderful evening"]
    assert [prediction.label for prediction in model.score_batch(texts)] == ["negative", "positive"] * 2
    assert model.card.options["from"] == STARTER.version


def test_adapting_retains_base_tokenizer(generate_dataset):
    base = artifact.load_artifact(Path(__file__).parents[1] / "model" / "format-1" / "ngram.moodwire")
    model = train(*generate_dataset(300, base.classes), base=base).model
    assert (model.card.tokenizer, model.card.pooling) == (base.card.tokenizer, base.card.pooling)
    assert model.card.tokenizer.name == "ngram-1"
    assert model.score("the bus was blarg").label == "negative"


def test_frequency_dictionary_ignores_clause_weights():
    model = train(["zing but blarg", "blarg but zing"] * 3, BINARY_CLASSES * 3, TrainOptions(holdout=0)).model
    assert model.frequencies("zing") == {"negative": 3, "positive": 3}


def test_identity_words_have_no_weight():
    model = train(["a Welsh host", "a Thai host"] * 20, BINARY_CLASSES * 20, TrainOptions(holdout=0)).model
    assert model.score("a Welsh host") == model.score("a Thai host")


@pytest.mark.parametrize(
    ("texts", "labels", "options", "message"),
    [
        ([], [], {}, "no rows"),
        (["a", "b"], ["positive"] * 2, {}, "every row is positive"),
        (["a", "b"], ["positive", "good"], {}, "not 'good'"),
        (["a", None], BINARY_CLASSES, {}, "must be a string"),
        (["a"], BINARY_CLASSES, {}, "expected 1 labels, one per text, got 2"),
        (["a", "b"], BINARY_CLASSES, {"holdout": 0.999}, "hold-out contains every"),
        (["!", "?"], BINARY_CLASSES, {"recipe": "counts", "holdout": 0}, "no word"),
        (
            ["x y", "x", "x"],
            [*BINARY_CLASSES, "negative"],
            {"recipe": "counts", "holdout": 0, "step": 1e9, "steps": 1},
            "large",
        ),
        (["a", "b"], BINARY_CLASSES, {"step": 0.1}, "require each other"),
        (["a", "b"], BINARY_CLASSES, {"holdout": 10}, "less than 1"),
        (["a", "b"], BINARY_CLASSES, {"languages": ["english"]}, "list of codes"),
    ],
)
def test_invalid_input_is_rejected(texts, labels, options, message):
    with pytest.raises(MoodwireError, match=message):
        train(texts, labels, TrainOptions(**options))


def test_base_model_must_have_dataset_classes(generate_dataset):
    with pytest.raises(MoodwireError, match="has neutral rows"):
        train(*generate_dataset(100), base=train(*generate_dataset(100, BINARY_CLASSES)).model)


def test_accuracy_on_tweets(load_public_dataset):
    model = train(*load_public_dataset("tweets/semeval-train"), TrainOptions(holdout=0, balanced=True)).model
    assert evaluate(model, *load_public_dataset("tweets/tweeteval-test")).macro_recall >= 0.645
    assert evaluate(STARTER, *load_public_dataset("tweets/tweeteval-test")).macro_recall >= 0.675
