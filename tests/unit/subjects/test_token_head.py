"""Subjects' predictions with a contextual model, against the token logits that `Model.score_batch` reports."""

import numpy as np
import pytest

from moodwire import Subjects
from moodwire.model import Model
from moodwire.model.gru import MAX_ENCODED_TOKENS
from moodwire.model.model import TEXT_BATCH_SIZE
from moodwire.subjects.logits import SINGLE_SUBJECT_WEIGHT_RATIO, interpolate_logits
from moodwire_schemas.labels import LABELS
from tests.support.encoders import build_contextual_model

SUBJECTS = Subjects.parse(["screen=screen,-screen today", "battery=battery,kettle,kettle battery,-spam"])


def build_model(token_head_weight):
    model = build_contextual_model()
    settings = model.card.encoder.model_copy(update={"token_head_weight": token_head_weight})
    return model.replace_card(model.card.model_copy(update={"encoder": settings}))


def compute_logits(model, text):
    """Return the logits of `text`, and those of its tokens."""
    chunks = []
    scores = model.score_batch([text], on_tokens=lambda _, token_logits: chunks.append(token_logits))
    return scores.logits[:, 0], chunks[0].astype(float)


def build_expected_prediction(logits):
    probabilities = np.exp(logits - logits.max())
    probabilities /= probabilities.sum()
    return pytest.approx((LABELS[logits.argmax()], probabilities[2] - probabilities[0], probabilities.max()))


@pytest.mark.parametrize("weight", [0, 0.3, 1])
@pytest.mark.parametrize(
    ("text", "token_indexes_by_name"),
    [
        ("the screen is good but the battery is bad", {"screen": [[1]], "battery": [[6]]}),
        ("the kettle battery is bad but the battery was good", {"battery": [[1, 2], [7]]}),
        ("the screen today is a good screen", {"screen": [[6]]}),
        ("the battery is spam but the screen is good", {"screen": [[6]]}),
        ("the day is good", {}),
    ],
)
def test_subject_logits_interpolate_token_and_text_logits(text, token_indexes_by_name, weight):
    model = build_model(weight)
    text_logits, token_logits = compute_logits(model, text)
    weight *= SINGLE_SUBJECT_WEIGHT_RATIO if len(token_indexes_by_name) == 1 else 1
    expected = {}
    for name, occurrences in token_indexes_by_name.items():
        mean_logits = np.mean([token_logits[indexes].mean(axis=0) for indexes in occurrences], axis=0)
        expected[name] = build_expected_prediction(weight * mean_logits + (1 - weight) * text_logits)
    assert SUBJECTS.score(model, text) == expected


def test_occurrence_past_encoded_tokens_takes_text_logits():
    model = build_model(1)
    text = "screen " + "the " * (MAX_ENCODED_TOKENS - 1) + "battery is a good screen"
    text_logits, token_logits = compute_logits(model, text)
    assert SUBJECTS.score_batch(model, ["the day is good", text])[1][1] == {
        "screen": build_expected_prediction((token_logits[0] + text_logits) / 2),
        "battery": build_expected_prediction(text_logits),
    }


@pytest.mark.parametrize("weight", [0, 0.5, 1])
def test_class_that_model_lacks_keeps_zero_probability(weight):
    logits, _ = interpolate_logits(np.array([[0.0], [9], [2]]), np.array([[2.0], [-np.inf], [0]]), weight)
    assert logits[:, 0].tolist() == [2 - 2 * weight, -np.inf, 2 * weight]


def test_predictions_do_not_depend_on_chunk():
    model = build_model(0.5)
    texts = ["the screen is good", "so very bad", "", "love the battery, hate the screen", "a bad kettle"]
    repeat_count = TEXT_BATCH_SIZE // len(texts) + 2
    expected = [SUBJECTS.score(model, text) for text in texts] * repeat_count
    assert list(SUBJECTS.score_batch(model, texts * repeat_count)[1]) == expected


def test_unknown_text_has_unknown_subjects():
    assert SUBJECTS.score(build_model(0.5), "the screen is good", "ja") == {"screen": ("unknown", None, None)}


def test_no_clause_is_scored(monkeypatch):
    scored_texts = []
    score_batch = Model.score_batch

    def record_texts(model, texts, *arguments, **keywords):
        scored_texts.extend(texts)
        return score_batch(model, texts, *arguments, **keywords)

    monkeypatch.setattr(Model, "score_batch", record_texts)
    text = "The screen is good, but the battery is bad"
    assert len(SUBJECTS.score(build_model(0.5), text)) == 2
    assert scored_texts == [text]
