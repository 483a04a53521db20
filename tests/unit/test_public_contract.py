"""The keys of file-based `--json` outputs and of stored documents, and the documented Python API."""

import dataclasses
import inspect
import json
from pathlib import Path

import pytest

import moodwire
import moodwire_cli
import moodwire_trainer
from moodwire_schemas.event import Event
from moodwire_schemas.labels import LABELS
from tests.support.processes import run_command
from tests.support.public_contract import assert_json_keys, assert_names

LABELLED_PATH = Path(moodwire_cli.__file__).parent / "sample" / "labelled.jsonl"


@pytest.mark.parametrize("arguments", [("explain", "not a bad day"), ("evaluate", LABELLED_PATH)], ids=lambda a: a[0])
def test_model_command_json_keys(arguments):
    assert_json_keys(arguments[0], run_command(*arguments, "--json").stdout)


def test_training_and_store_json_keys(tmp_path):
    store_options = ("--store", tmp_path / "store")
    training = run_command(
        "train", LABELLED_PATH, "--from", "starter", "--publish", "--force", "--json", *store_options
    )
    assert_json_keys("train", training.stdout)
    assert_json_keys("models list", run_command("models", "list", "--json", *store_options).stdout)
    assert_json_keys("models show", run_command("models", "show", "current", "--json", *store_options).stdout)
    assert_json_keys("stored catalogue.json", (tmp_path / "store" / "catalogue.json").read_text())
    assert_json_keys("stored card", moodwire.load("current", store=str(tmp_path / "store")).card.model_dump_json())


def test_event_and_summary_json_keys(tmp_path):
    texts = ["Acme is terrible, the battery died again", "I love Acme, what a lovely day"] * 30
    created_at = "2026-01-01T10:00:00Z"
    messages = [{"id": index, "text": f"{text} w{index}", "created_at": created_at} for index, text in enumerate(texts)]
    messages += [
        {"id": f"old{index}", "text": f"Acme is fine w{index}", "created_at": "2025-12-31"} for index in range(60)
    ]
    json_lines = "\n".join(map(json.dumps, messages))
    events = run_command("score", "-", "--subject", "acme", "--include-text", input=json_lines).stdout
    assert_json_keys("score", events.splitlines()[0])
    options = ("--json", "--by", "subject", "--every", "1d", "--since", "2026-01-01")
    assert_json_keys("summary", run_command("summary", "-", *options, input=events).stdout)


def test_documented_parameter_names():
    expected_parameters = {
        moodwire.load: ["source"],
        moodwire.save: ["model", "path"],
        moodwire.Model.score: ["self", "text", "language"],
        moodwire.Model.score_batch: ["self", "texts", "languages"],
        moodwire.Model.explain: ["self", "text"],
        moodwire.Model.frequencies: ["self", "word"],
        moodwire.Subjects.score: ["self", "model", "text"],
        moodwire.Subjects.score_batch: ["self", "model", "texts"],
        moodwire_trainer.train: ["texts", "labels", "options"],
        moodwire_trainer.evaluate: ["model", "texts", "labels"],
    }
    for function, expected in expected_parameters.items():
        assert list(inspect.signature(function).parameters)[: len(expected)] == expected
    assert "file" in inspect.signature(moodwire.Subjects.parse).parameters
    assert {"base", "teacher", "languages", "weights"} <= set(inspect.signature(moodwire_trainer.train).parameters)


def test_documented_attribute_names():
    model = moodwire.load()
    scores = model.score_batch(["What a lovely day"])
    explanation = model.explain("What a lovely day")
    training = moodwire_trainer.train(
        ["love it", "love this", "hate it", "hate this"], ["positive"] * 2 + ["negative"] * 2
    )
    for instance, names in [
        (model, ["version", "classes", "card"]),
        (scores, ["scores", "confidences", "labels"]),
        (explanation, ["prediction", "contributions", "intercepts", "logits"]),
        (training, ["model", "held_out_texts", "held_out_labels"]),
    ]:
        assert [name for name in names if not hasattr(instance, name)] == []
    assert repr(scores[0]).startswith("Prediction(label='positive', score=")
    assert LABELS == ("negative", "neutral", "positive", "unknown")
    assert issubclass(moodwire.MoodwireError, Exception)
    assert_names(
        "python",
        {
            "Scores.columns()": set(scores.columns()),
            "Event": set(Event.model_fields),
            "Teacher": set(inspect.signature(moodwire_trainer.Teacher).parameters),
            "TrainOptions": {field.name for field in dataclasses.fields(moodwire_trainer.TrainOptions)},
        },
    )
