"""Clause segmentation, and its effect on the labels of subjects with a linear model."""

import json
from pathlib import Path

import pytest

import moodwire
from moodwire import Subjects
from moodwire.subjects.occurrences import find_occurrences
from moodwire.subjects.segmentation import CLAUSE_ROW, FULL_TEXT_SPAN, find_context_spans
from moodwire.subjects.term_index import TermIndex
from moodwire.text.scanner import tokenize_texts
from moodwire_trainer import train

MODEL = moodwire.load("starter-linear")
SUBJECTS = Subjects.parse(["acme", "zenith"])
FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "model" / "format-1"


def predict_labels(text, language=None):
    return {name: prediction.label for name, prediction in SUBJECTS.score(MODEL, text, language).items()}


def assert_bracketed_clause(bracketed_text):
    """Assert that the brackets enclose the clause of each occurrence of the first subject."""
    text = bracketed_text.replace("[", "").replace("]", "")
    tokens = tokenize_texts([text])
    occurrences = find_occurrences(tokens, TermIndex.from_terms([["acme", "Yahoo! Mail"], ["zenith"]]), subject_count=2)
    span_indexes, span_texts = find_context_spans(tokens, occurrences)
    clause_indexes = span_indexes[CLAUSE_ROW, occurrences["subject"] == 0]
    clauses = {text if index == FULL_TEXT_SPAN else span_texts[index] for index in clause_indexes}
    assert clauses == {bracketed_text[bracketed_text.index("[") + 1 : bracketed_text.index("]")]}


@pytest.mark.parametrize(
    "bracketed_text",
    [
        "[Acme is good] but the rain is not",
        "The rain is bad. [Acme is good! 😍] The rain is bad",
        "The rain is bad\n[Acme is good]\nThe rain is bad",
        "[Although Acme is good,] the rain is not",
        "The rain is bad, [while Acme is good]",
        "Tea is better [than Acme]",
        "[Acme 3.5 on acme.com is good, says Dr. J. Smith.]The rain is bad",
        "[Acme is nothing but trouble]",
        "[Acme is yet another scam]",
        "[The Acme, however, is bad]",
        "[Yahoo! Mail is down.] Tea is good",
        "Tea is good. [Worst service ever. #Acme #fail]",
        "[Acme? Garbage.] Tea is good",
        "[Got my Acme. Love it!] The rain is bad",
        "[I wanted an Acme but it broke.] Tea is good",
        "[I got an Acme.] Zenith and its app are bad",
        "[@acme is amazing,] unlike the rest",
    ],
)
def test_clause_boundaries_with_several_subjects(bracketed_text):
    assert_bracketed_clause(f"Zenith is here\n{bracketed_text}")


@pytest.mark.parametrize(
    "bracketed_text",
    [
        "[The rain is bad. Acme is good, and so is tea!\nGood night]",
        "[Got an Acme. Works well] but the rain is bad",
        "The rain is bad. [But Acme is good. So is tea]",
        "The rain is bad. [However, Acme is good]",
        "[Although Acme is good,] the rain is not",
        "Tea is better [than Acme]",
        "[I wanted an Acme but it broke. Tea is good]",
        "[Acme is nothing but trouble. Acme is yet another scam]",
    ],
)
def test_only_contrast_ends_clause_with_one_subject(bracketed_text):
    assert_bracketed_clause(bracketed_text)


@pytest.mark.parametrize(
    "text",
    [
        "@acme thanks, you lost my bag. Worst airline ever, never again.",
        "Hey @acme! My bag is lost and the staff were rude. Awful.",
        "Flew @acme today. Worst service ever. Rude crew, filthy seats.",
        "Acme, thanks a lot. Acme lost my bag. Worst airline ever, never again.",
        "Flew Acme today. Worst service ever, even for Zenith Park.",
    ],
)
@pytest.mark.parametrize("definitions", [[], ["airlines=acme,voltaro"]], ids=["own term", "shared term"])
def test_only_subject_gets_prediction_of_text(text, definitions):
    predictions = Subjects.parse(["acme", "zenith=zenith,-zenith park", *definitions]).score(MODEL, text)
    assert list(predictions.values()) == [pytest.approx(MODEL.score(text))] * (1 + len(definitions))
    assert predictions["acme"].label == "negative"


def test_contrast_separates_only_subject_from_text():
    text = "Acme is great but the weather is awful, horrible and disgusting"
    assert (MODEL.score(text).label, predict_labels(text)) == ("negative", {"acme": "positive"})


def test_polar_clause_with_foreign_name_keeps_its_sentiment():
    assert MODEL.score("I hate 小米").label == "unknown"
    predictions = Subjects.parse(["小米", "zenith"]).score(MODEL, "I hate 小米 but love Zenith")
    assert (predictions["小米"].label, predictions["zenith"].label) == ("negative", "positive")


def test_unknown_clause_does_not_take_sentiment_of_other_subject():
    text = "Acme 真的很差. I think that Zenith is the worst thing that I have ever bought, and I want my money back"
    assert predict_labels(text) == {"acme": "unknown", "zenith": "negative"}
    assert predict_labels(f"{text}. Acme is great") == {"acme": "positive", "zenith": "negative"}


def test_with_after_subject_separates_phrases():
    predictions = Subjects.parse(["screen", "battery"]).score(MODEL, "Great screen with a terrible battery")
    assert (predictions["screen"].label, predictions["battery"].label) == ("positive", "negative")


@pytest.mark.parametrize(
    "text",
    [
        "Acme is amazing, unlike Zenith which is garbage",
        "@acme is amazing, @zenith is terrible",
        "Love Acme and hate Zenith",
        "Delighted with Acme, disappointed with Zenith",
        "Zenith was awful. I switched to #Acme and I love it",
    ],
)
def test_subjects_in_one_text_get_different_labels(text):
    assert predict_labels(text) == {"acme": "positive", "zenith": "negative"}


def test_enumerated_subjects_get_same_label():
    assert predict_labels("Acme, Zenith and the other one are terrible") == {"acme": "negative", "zenith": "negative"}


def test_neutral_mention_is_unaffected_by_other_subject():
    assert predict_labels("Acme will hold a meeting on Monday. Zenith is terrible") == {
        "acme": "neutral",
        "zenith": "negative",
    }


def test_polar_context_outweighs_neutral_context():
    assert predict_labels("Acme will hold a meeting on Monday. Acme is terrible") == {"acme": "negative"}


def test_unknown_text_has_unknown_mentions():
    assert SUBJECTS.score(MODEL, "Acme is great", "de") == {"acme": ("unknown", None, None)}


@pytest.mark.parametrize("kind", ["ngram", "freq", "counts", "newly trained"])
def test_mention_score_equals_clause_score_for_each_recipe(kind):
    if kind == "newly trained":
        sample_path = Path(moodwire.__file__).parents[1] / "cli/moodwire_cli/sample/labelled.jsonl"
        rows = list(map(json.loads, sample_path.read_text().splitlines()))
        model = train([row["text"] for row in rows], [row["label"] for row in rows]).model
    else:
        model = moodwire.load(FORMAT_1_DIRECTORY / f"{kind}.moodwire")
    first = "Happy with the wonderfully quiet #acme kettle."
    second = "Sent back the noisy slow ugly @zenith"
    predictions = SUBJECTS.score(model, f"{first} {second}")
    assert predictions == {"acme": pytest.approx(model.score(first)), "zenith": pytest.approx(model.score(second))}
    assert predictions["acme"].score != predictions["zenith"].score
