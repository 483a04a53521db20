"""The second opinion in the worker and in the file commands."""

import json
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import moodwire
from moodwire.transformer import TransformerClassifier
from moodwire_worker import processor
from moodwire_worker.monitoring.metrics import REGISTRY
from moodwire_worker.settings import WorkerSettings
from moodwire_worker.supervisor import run_worker
from tests.support.processes import run_command
from tests.support.transformers import write_word_count_model

pytestmark = pytest.mark.needs_transformers

TEXTS = [
    "I love it, wonderful, the best ever",
    "the zebra was there",
    "a zebra, not high_confidence, fine or so",
    "今日はとても楽しかった",
]
DUTCH_TEXT = "Deze zebra is een heel slecht product en ik wil mijn geld terug"
LINES = [json.dumps({"id": number, "text": text}) for number, text in enumerate(TEXTS)]


@pytest.fixture
def transformer(tmp_path):
    return write_word_count_model(tmp_path / "zebras", {"zebra": "negative", "love": "neutral"})


def compute_threshold():
    """Return a confidence between the linear model's for the first text and for the next two."""
    high_confidence, *low_confidences = moodwire.load().score_batch(TEXTS[:3]).confidences
    assert high_confidence > max(low_confidences)
    return (high_confidence + max(low_confidences)) / 2


def run_score_command(*options):
    return [
        json.loads(line) for line in run_command("score", "-", *options, input="\n".join(LINES)).stdout.splitlines()
    ]


def test_low_confidence_texts_get_transformer_label_and_version(transformer):
    linear_events = run_score_command()
    cascade_events = run_score_command("--second-opinion", transformer, "--second-opinion-below", compute_threshold())
    assert (cascade_events[0], cascade_events[3]) == (linear_events[0], linear_events[3])
    for event in cascade_events[1:3]:
        assert (event["label"], event["model"]) == ("negative", TransformerClassifier(transformer).version)
        assert (event["score"], event["confidence"]) == (-0.947, 0.9647)  # The softmax of 4, 0 and 0.
    transformer_events = run_score_command("--second-opinion", transformer, "--second-opinion-below", 1)
    assert [event["label"] for event in transformer_events] == ["neutral", "negative", "negative", "unknown"]


def test_second_opinion_applies_to_files(transformer, tmp_path):
    input_path = tmp_path / "rows.csv"
    input_path.write_text("text,label\n" + "".join(f'"{text}",negative\n' for text in TEXTS[1:3]))
    options = ("--second-opinion", transformer, "--second-opinion-below", compute_threshold())
    metrics = json.loads(run_command("evaluate", input_path, *options, "--json").stdout)
    assert (metrics["accuracy"], metrics["second_opinion_share"]) == (1, 1)
    run_command("score", input_path, "--out", tmp_path / "out.csv", *options)
    assert (tmp_path / "out.csv").read_text().count(TransformerClassifier(transformer).version) == 2


def test_incompatible_or_unmapped_classes_are_rejected(tmp_path):
    two_class_model = write_word_count_model(tmp_path / "two", {"a": "negative"}, ("negative", "positive"))
    assert (
        "(negative, positive) do not match"
        in run_command("score", "-", "--second-opinion", two_class_model, input=LINES[0], expected_status=1).stderr
    )
    numbered_model = write_word_count_model(
        tmp_path / "numbered", {"zebra": "LABEL_2"}, ("LABEL_0", "LABEL_1", "LABEL_2")
    )
    assert (
        "--second-opinion-map"
        in run_command("score", "-", "--second-opinion", numbered_model, input=LINES[0], expected_status=1).stderr
    )
    label_map = "LABEL_0=negative,LABEL_1=neutral,LABEL_2=positive"
    assert (
        run_score_command(
            "--second-opinion", numbered_model, "--second-opinion-map", label_map, "--second-opinion-below", 1
        )[1]["label"]
        == "positive"
    )


def test_transformer_libraries_are_imported_lazily():
    code = (
        "import sys, moodwire_worker.supervisor; assert not {'torch', 'transformers', 'onnxruntime'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.fixture
def batch_sizes(monkeypatch):
    """Slow the transformer down, shorten its time budget, and record the size of each batch."""
    batch_sizes = []
    predict_probabilities = TransformerClassifier.predict_probabilities

    def predict_slowly(self, texts):
        batch_sizes.append(len(texts))
        time.sleep(0.005 * len(texts))
        return predict_probabilities(self, texts)

    monkeypatch.setattr(TransformerClassifier, "predict_probabilities", predict_slowly)
    monkeypatch.setattr(processor, "SECOND_OPINION_BUDGET_SECONDS", 0.1)
    return batch_sizes


def test_slow_transformer_labels_same_texts_within_time_budget(pipeline, transformer, batch_sizes):
    large_value = json.dumps({"id": 800, "text": "zebra " * 170_000})
    values = [json.dumps({"id": index, "text": TEXTS[index // 4 % 4] + " " * (index % 50)}) for index in range(800)]
    pipeline.create_topic().produce([*values, large_value, b"bad"], compression_type="lz4")
    options = {
        "input_topic": pipeline.input_topic,
        "output_topic": pipeline.output_topic,
        "metrics_port": 0,
        "until_end": True,
    }
    settings = WorkerSettings(
        bootstrap_servers=pipeline.settings.bootstrap_servers,
        second_opinion=transformer,
        second_opinion_below=compute_threshold(),
        **options,
    )
    initial_count = REGISTRY.get_sample_value("moodwire_second_opinions_total")
    run_worker(settings, threading.Event())
    assert pipeline.wait_for_event_ids(801) == list(range(801))
    assert len(pipeline.read_records(pipeline.dead_letter_topic)) == 1
    relabelled_ids = {int(event["id"]) for event in pipeline.wait_for_events() if "@" in event["model"]}
    assert relabelled_ids - {800} == {index for index in range(800) if index // 4 % 4 in (1, 2)}
    assert max(batch_sizes) <= 40
    assert REGISTRY.get_sample_value("moodwire_second_opinions_total") - initial_count == len(relabelled_ids)


def read_second_opinion_counters():
    names = ("second_opinions", "second_opinion_unsupported", "second_opinion_disagreements")
    return np.array([REGISTRY.get_sample_value(f"moodwire_{name}_total") for name in names])


def test_worker_labels_listed_languages_within_time_budget(pipeline, transformer, batch_sizes):
    messages = [{"text": DUTCH_TEXT}, {"text": "zebra", "lang": "th"}, {"text": TEXTS[3]}, {"text": TEXTS[0]}]
    values = [
        json.dumps(message | {"id": index, "text": message["text"] + " " * (index % 50)})
        for index, message in enumerate(messages * 100)
    ]
    pipeline.create_topic().produce(values)
    settings = WorkerSettings(
        bootstrap_servers=pipeline.settings.bootstrap_servers,
        input_topic=pipeline.input_topic,
        output_topic=pipeline.output_topic,
        metrics_port=0,
        until_end=True,
        second_opinion=transformer,
        second_opinion_below=1,
        second_opinion_languages="nl,th",
        subject="zebra",
    )
    initial_counts = read_second_opinion_counters()
    run_worker(settings, threading.Event())
    assert pipeline.wait_for_event_ids(400) == list(range(400))
    for event in pipeline.wait_for_events():
        message_index = int(event["id"]) % 4
        assert event["label"] == ("negative", "negative", "unknown", "positive")[message_index]
        assert ("@" in event["model"]) == (message_index < 2)
        assert [subject["label"] for subject in event.get("subjects", [])] == ["negative"] * (message_index < 2)
    assert max(batch_sizes) <= 40
    assert (read_second_opinion_counters() - initial_counts).tolist() == [200, 200, 0]


def test_languages_apply_to_score_and_evaluate(transformer, tmp_path):
    input_path = tmp_path / "rows.csv"
    input_path.write_text(f"text,lang,label\n{DUTCH_TEXT},,negative\nzebra,TH-th,negative\nzebra,ja,negative\n")
    options = ("--second-opinion", transformer, "--second-opinion-languages", "nld,th")
    metrics = json.loads(run_command("evaluate", input_path, *options, "--json").stdout)
    assert metrics["second_opinion_share"] == pytest.approx(2 / 3)
    events = map(json.loads, run_command("score", input_path, *options).stdout.splitlines())
    assert [event["label"] for event in events] == ["negative", "negative", "unknown"]


def test_only_subjects_in_unsupported_languages_take_text_result(transformer):
    lines = "\n".join(json.dumps({"text": text}) for text in (TEXTS[1], DUTCH_TEXT, f"zebra {TEXTS[3]}"))
    options = ("--second-opinion", transformer, "--second-opinion-below", 1, "--second-opinion-languages", "en,nl")
    model_events, cascade_events = (
        list(map(json.loads, run_command("score", "-", "--subject", "zebra", *extra, input=lines).stdout.splitlines()))
        for extra in ((), options)
    )
    assert [event["label"] for event in cascade_events] == ["negative", "negative", "unknown"]
    assert [event["subjects"] for event in cascade_events] == [
        model_events[0]["subjects"],
        [{"name": "zebra", "label": "negative", "score": -0.947}],
        model_events[2]["subjects"],
    ]


@pytest.mark.parametrize("tag", ["dutch", "jp", "und", "en nl"])
def test_invalid_language_tag_is_rejected_before_loading_transformer(tag):
    options = ("--second-opinion", "/missing", "--second-opinion-languages", f"en,{tag}")
    stderr = run_command("score", "-", *options, input=LINES[0], expected_status=1).stderr
    assert f"--second-opinion-languages: {tag!r} is not a language tag" in stderr


def test_languages_require_second_opinion():
    stderr = run_command("score", "-", "--second-opinion-languages", "nl", expected_status=1).stderr
    assert "--second-opinion-languages requires --second-opinion" in stderr


def test_subjects_keep_linear_model_scores(transformer):
    linear_events = run_score_command("--subject", "zebra")
    cascade_events = run_score_command(
        "--subject", "zebra", "--second-opinion", transformer, "--second-opinion-below", 1
    )
    assert cascade_events[1]["subjects"] == linear_events[1]["subjects"]
    assert cascade_events[1]["score"] != linear_events[1]["score"]
