"""Language detection, and how language tags affect labels."""

import csv
import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moodwire.model.language_detection import build_language_detector, flag_unsupported_languages
from moodwire.text.scanner import tokenize_texts
from moodwire_trainer import TrainOptions, train

FIXTURE_DIRECTORY = Path(__file__).parent
# Subjects, then negative and positive predicates.
PHRASES = {
    "en": ["the hotel|this film|the food|my phone", "was very bad|is a waste of money", "was very good|is a real joy"],
    "es": ["el hotel|esta película|la comida|mi móvil", "fue muy mala|es una basura", "fue muy buena|es una alegría"],
    "de": ["das Hotel|der Film|das Essen|mein Handy", "war sehr schlecht|ist ein Witz", "war sehr gut|ist ein Traum"],
    "sw": ["hoteli hii|filamu hii|chakula hiki|simu yangu", "ni mbaya sana|haifai hata", "ni nzuri sana|inafaa kabisa"],
}


def build_rows(*languages):
    rows = [
        (f"{subject} {predicate}{ending}", label)
        for subjects, *predicates in map(PHRASES.get, languages)
        for label, choices in zip(("negative", "positive"), predicates, strict=True)
        for subject, predicate, ending in product(subjects.split("|"), choices.split("|"), ["", ".", "!"])
    ]
    return [text for text, _ in rows], [label for _, label in rows]


def detect_unsupported(texts, *languages):
    labels = np.zeros(len(texts), np.int64)
    flag_unsupported_languages(tokenize_texts(texts), build_language_detector(languages), labels)
    return (labels != 0).tolist()


@pytest.mark.parametrize(
    "text",
    ["no me gusta nada", "NO ME GUSTA NADA", "Très Bon Produit", "non è male, grazie 😍", "это ужасно :(", "太好了"],
)
def test_non_english_text_is_detected(text):
    assert detect_unsupported([text], "en") == [True]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "ok",
        "lol 😂",
        "La Casa de Papel is amazing",
        "Love Le Creuset",
        "great paella and tapas",
        "#DiaDeLosMuertos was fun",
    ],
)
def test_names_and_loanwords_are_not_flagged(text):
    assert detect_unsupported([text], "en") == [False]


def test_text_may_mix_supported_languages():
    texts = ["la comida fue muy buena but the service was slow", "das Essen war sehr gut"]
    assert detect_unsupported(texts, "en", "es") == [False, True]


@given(st.lists(st.lists(st.sampled_from(["the", "Que", "muy", "bueno", "é", "!", "zx"])).map(" ".join), max_size=5))
def test_detection_is_independent_of_batch(texts):
    assert detect_unsupported(texts, "en") == [detect_unsupported([text], "en")[0] for text in texts]


@pytest.mark.parametrize("languages", [("es",), ("de", "es"), ("de", "en", "es")])
def test_training_detects_languages_of_untagged_rows(languages):
    model = train(*build_rows(*languages)).model
    assert model.card.languages == languages
    for language in ("de", "en", "es"):
        text = build_rows(language)[0][0] + " :("
        expected = "negative" if language in languages else "unknown"
        assert model.score(text).label == model.score(text, language).label == expected


def test_adaptation_adds_language_of_new_rows():
    assert train(*build_rows("es"), base=train(*build_rows("en")).model).model.card.languages == ("en", "es")


@pytest.mark.parametrize("other_languages", [(), ("en",)])
@pytest.mark.parametrize("explicit_languages", [None, ["en", "sw"]])
def test_language_without_word_frequencies_is_labelled(other_languages, explicit_languages):
    model = train(*build_rows("sw", *other_languages), TrainOptions(languages=explicit_languages)).model
    texts, labels = build_rows("sw")
    for tags in (None, ["sw"] * len(texts)):
        assert [prediction.label for prediction in model.score_batch(texts, tags)] == labels


def test_model_trained_on_untagged_arabic_labels_tagged_arabic():
    texts, labels = zip(
        *list(csv.reader((FIXTURE_DIRECTORY / "arabic-train.csv").read_text("utf-8").splitlines()))[1:], strict=True
    )
    model = train(texts, ["positive" if label == "1" else "negative" for label in labels]).model
    posts = map(json.loads, (FIXTURE_DIRECTORY / "arabic.jsonl").read_text("utf-8").splitlines())
    assert model.card.languages == ("ar",)
    assert [model.score(post["text"], post.get("lang")).label for post in posts] == ["positive"] * 2


@pytest.fixture(scope="module")
def german_model():
    texts, labels = build_rows("de")
    neutral_texts = [f"der Zug fährt um {hour} Uhr von Gleis {track}" for hour in range(24) for track in range(5)]
    return train(texts + neutral_texts, labels + ["neutral"] * len(neutral_texts)).model


@pytest.mark.parametrize(
    ("text", "tag", "is_unknown"),
    [
        ("Fabelhaft gebrochene Karrieren", "de", False),
        ("Fabelhaft gebrochene Karrieren", "de-AT,en", False),
        ("Sean Edwards tödlich verunglückt", "de", False),
        ("Fabelhaft gebrochene Karrieren", None, True),
        ("Fabelhaft gebrochene Karrieren", "nl", True),
        ("this is what they would have wanted for their children", "de", True),
        ("!!! https://example.com", "de", True),
    ],
)
def test_trusted_tag_overrides_out_of_vocabulary_words(german_model, text, tag, is_unknown):
    prediction = german_model.score(text, tag)
    assert (prediction.label == "unknown") == is_unknown
    assert german_model.score_batch(["zx", text, None], [None, tag, "de"])[1] == prediction


def test_card_without_trusted_languages_keeps_results(german_model):
    card = german_model.card.model_copy(update={"trusted_languages": None})
    stored_model = german_model.replace_card(card)
    assert stored_model.score("Fabelhaft gebrochene Karrieren", "de").label == "unknown"
    assert b"trusted_languages" not in stored_model.serialize_content()


def test_two_class_model_labels_out_of_vocabulary_text_unknown():
    assert train(*build_rows("de")).model.score("Fabelhaft gebrochene Karrieren", "de").label == "unknown"


def test_english_tag_is_not_trusted():
    assert train(*build_rows("de", "en")).model.card.trusted_languages == ("de",)
