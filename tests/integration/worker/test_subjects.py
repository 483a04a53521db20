"""Subjects in a real worker's events and metrics."""

import json
import random
from collections import Counter

from moodwire_schemas.labels import LABELS
from tests.support.processes import run_command

SPECIAL_CHARACTER_NAME = 'say "hi" \\n {x} <é>'


def test_subject_events_match_score_command_and_metrics(pipeline, tmp_path):
    (tmp_path / "subjects.txt").write_text(f"{SPECIAL_CHARACTER_NAME}=zenith\nunheard\n")
    options = ["--subject", "acme=acme,-acme brick", "--subjects", str(tmp_path / "subjects.txt"), "--include-text"]
    rng = random.Random(0)
    words = ["love", "hate", "the", "bus", ",", ".", "but", "#Acme", "brick", "@zenith"]
    values = [
        json.dumps({"id": index, "text": " ".join(rng.choices(words, k=8)), "lang": rng.choice(["en", "en", "de"])})
        for index in range(600)
    ]
    too_large = json.dumps({"id": "long", "text": "I love Acme " * 9000})
    pipeline.create_topic(pipeline.output_topic, max_message_bytes=50_000)
    pipeline.create_topic().produce([*values[:300], "{bad", too_large, *values[300:]])
    worker = pipeline.start_worker(*options).wait_until_handled(602)

    events = {event["id"]: event.get("subjects") for event in pipeline.wait_for_events(600)}
    offline = map(json.loads, run_command("score", "-", *options, input="\n".join(values)).stdout.splitlines())
    assert events == {event["id"]: event.get("subjects") for event in offline}
    counts = Counter((subject["name"], subject["label"]) for subjects in events.values() for subject in subjects or [])
    assert {label for _, label in counts} == set(LABELS)

    def read_series():
        samples = worker.get_metric_samples("moodwire_subject_events_total")
        return {(sample.labels["subject"], sample.labels["label"]): sample.value for sample in samples}

    expected = {
        (name, label): counts[name, label] for name in ("acme", SPECIAL_CHARACTER_NAME, "unheard") for label in LABELS
    }
    worker.wait_until(lambda: read_series() == expected, timeout_seconds=10)


def test_missing_subjects_file_fails_at_startup(pipeline, tmp_path):
    worker = pipeline.create_topic().start_worker("--subjects", str(tmp_path / "missing.txt"))
    assert worker.wait_for_exit() == 1
    assert "missing.txt" in worker.log


def test_only_subjects_skips_exactly_the_messages_without_a_subject(pipeline):
    options = ["--subject", "acme=acme,-acme brick", "--include-text"]
    rng = random.Random(0)
    words = ["love", "hate", "the", "bus", "#Acme", "acme brick", "<b>acme</b>", *"abcdefgh"]
    values = [
        json.dumps({"id": index, "text": " ".join(rng.choices(words, k=4)), "created_at": 1_700_000_000 + index})
        for index in range(3000)
    ]
    pipeline.create_topic(partitions=1).produce([*values, "{bad", {"key": "17", "value": None}])
    worker = pipeline.start_worker(*options, "--only-subjects").wait_until_handled(3002)

    offline = map(json.loads, run_command("score", "-", *options, input="\n".join(values)).stdout.splitlines())
    expected = [event for event in offline if "subjects" in event]
    assert 0 < len(expected) < len(values)
    events = pipeline.wait_for_events(len(expected))
    position_fields = {"topic", "partition", "offset", "timestamp"}
    assert [{name: event[name] for name in event.keys() - position_fields} for event in events] == expected
    assert all(event["offset"] == int(event["id"]) for event in events)
    assert worker.get_metric("moodwire_skips_total", reason="no_subject") == len(values) - len(expected)
    assert [record.key() for record in pipeline.read_records(pipeline.deletion_topic)] == [b"17"]
    assert len(pipeline.read_records(pipeline.dead_letter_topic)) == 1

    tail = pipeline.run_command("tail", "--until-end", "--subject", "acme", "--subject", "Acme")
    assert len(tail.stdout.splitlines()) == len(expected)
    assert tail.stderr == f"No event has had the subject 'Acme' ({len(expected):,} read). Did you mean 'acme'?\n"


def test_only_subjects_requires_a_subject():
    assert "requires --subject" in run_command("worker", "--only-subjects", expected_status=1).stderr
