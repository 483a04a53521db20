import itertools
import json
import os
import pty
import random
import subprocess
import time
from datetime import UTC, datetime, timedelta

import pytest
from confluent_kafka import Consumer, TopicPartition

import moodwire
from moodwire import event_stream, status
from moodwire.kafka.scan import scan_partitions
from moodwire.summary import source_lookup
from tests.support.models import build_constant_model
from tests.support.pipeline import TEXTS, generate_messages
from tests.support.polling import wait_until
from tests.support.processes import MOODWIRE_COMMAND

EVENT_IDS = itertools.count()


def build_event(label="negative", **overrides):
    return json.dumps({"id": str(next(EVENT_IDS)), "label": label, "score": -0.5, "model": "m"} | overrides)


def get_past_time(**duration):
    return datetime.now(UTC) - timedelta(**duration)


def to_milliseconds(timestamp):
    return int(timestamp.timestamp() * 1000)


def run_json_command(pipeline, *arguments, expected_status=0):
    return json.loads(pipeline.run_command(*arguments, "--json", expected_status=expected_status).stdout)


def record_batch_sizes(monkeypatch, module):
    """Return a list that receives the size of each batch that `module` scans."""
    batch_sizes = []

    def scan_and_record(*arguments, **options):
        for batch in scan_partitions(*arguments, **options):
            batch_sizes.append(len(batch))
            yield batch

    monkeypatch.setattr(module, "scan_partitions", scan_and_record)
    return batch_sizes


def test_summary_fetches_source_texts_and_uses_stored_model(pipeline, tmp_path):
    model = build_constant_model("negative")
    moodwire.save(model, tmp_path / "model")
    pipeline.run_command("models", "publish", tmp_path / "model")
    pipeline.create_topic().produce([json.dumps({"id": str(n), "said": text}) for n, text in enumerate(TEXTS)])
    pipeline.start_worker("--text-path", "said").wait_until_handled(4)
    assert not any("text" in event for event in pipeline.wait_for_events(4))
    result = run_json_command(pipeline, "summary", "--text-path", "said", "--worst", 4)
    posts = {post["text"]: post for post in result["all"]["worst"]}
    assert {text: post["id"] for text, post in posts.items()} == {text: str(n) for n, text in enumerate(TEXTS)}
    assert "worst" in posts[TEXTS[1]]["words"]
    assert posts[TEXTS[1]]["words_model"] == model.version
    assert not result["notes"]
    assert "--text-path" in run_json_command(pipeline, "summary")["notes"][0]

    pipeline.workers[0].stop()
    pipeline.delete_topic(pipeline.input_topic).create_topic().produce([json.dumps({"said": "another record"})] * 4)
    result = run_json_command(pipeline, "summary", "--text-path", "said")
    assert result["all"]["count"] == 4
    assert [post["text"] for post in result["all"]["worst"]] == [None] * 3


def test_summary_and_export_apply_edits_reposts_and_deletions_from_topics(pipeline, tmp_path):
    posts = [
        {"id": "1", "text": "awful, call 555 0100"},
        {"id": "2", "text": "a lovely kettle"},
        {"id": "2", "text": "an awful kettle"},
        {"id": "3", "text": "an awful kettle", "repost_of": "2"},
        {"id": "4", "text": "awful, call 555 0100", "repost_of": "1"},
    ]
    pipeline.create_topic(partitions=1).produce([*map(json.dumps, posts), {"key": "1", "value": None}])
    assert pipeline.start_worker("--until-end").process.wait(120) == 0
    result = run_json_command(pipeline, "summary", "--since", "1h")
    assert (result["all"]["count"], result["all"]["reposts"], result["notes"]) == (1, 1, [])
    assert [post["text"] for post in result["all"]["worst"]] == ["an awful kettle"]
    pipeline.run_command("export", "--out", path := tmp_path / "posts.jsonl")
    assert [(row["id"], row["offset"]) for row in map(json.loads, path.read_text().splitlines())] == [("2", 2)]

    pipeline.delete_topic(pipeline.deletion_topic)
    warning = f"Deleted posts may be included, because topic {pipeline.deletion_topic} does not exist"
    assert run_json_command(pipeline, "summary")["notes"][0].startswith(warning)
    assert warning in pipeline.run_command("export", "--out", path).stderr


def test_summary_seeks_between_source_records(pipeline, monkeypatch):
    rng = random.Random(0)
    posts = [json.dumps({"text": f"awful {n}", "more": rng.randbytes(2000).hex()}) for n in range(3000)]
    pipeline.create_topic(partitions=1).produce(posts, batch_size=50_000)
    events = [build_event(topic=pipeline.input_topic, partition=0, offset=offset) for offset in (5, 2990, 10**6)]
    pipeline.create_topic(pipeline.output_topic, 1).produce(events, pipeline.output_topic)
    batch_sizes = record_batch_sizes(monkeypatch, source_lookup)
    assert {post["text"] for post in run_json_command(pipeline, "summary")["all"]["worst"]} == {
        "awful 5",
        "awful 2990",
        None,
    }
    assert sum(batch_sizes) < 1000


def test_since_seeks_by_timestamp_filters_by_message_time_and_skips_aborted_events(pipeline, monkeypatch):
    old_records = [
        {
            "value": build_event(created_at=get_past_time(days=3).isoformat()),
            "timestamp": to_milliseconds(get_past_time(days=3)),
        }
        for _ in range(500)
    ]
    backfilled = build_event(created_at=get_past_time(days=30).isoformat())
    recent = build_event(created_at=get_past_time(minutes=5).isoformat())
    pipeline.create_topic(pipeline.output_topic, 2).produce(
        [*old_records, {"value": backfilled, "partition": 0}], pipeline.output_topic
    )
    producer = pipeline.create_producer(transactional_id=pipeline.output_topic)
    producer.init_transactions(60)
    for end_transaction in (producer.abort_transaction, producer.commit_transaction):
        producer.begin_transaction()
        producer.produce(pipeline.output_topic, recent, partition=0)
        producer.flush(30)
        end_transaction(60)
    pipeline.wait_for_events(502)
    batch_sizes = record_batch_sizes(monkeypatch, event_stream)
    assert run_json_command(pipeline, "summary", "--since", "1h", "--baseline", "1d")["all"]["count"] == 1
    assert sum(batch_sizes) == 2
    assert run_json_command(pipeline, "summary")["all"]["count"] == 502


def test_tail_filters_by_subject_label(pipeline):
    subjects = [{"name": "acme", "label": "positive"}, {"name": "zenith", "label": "negative"}]
    events = [
        build_event(id="plain"),
        build_event(id="both", subjects=subjects),
        build_event("positive", id="glad"),
        "no event",
    ]
    pipeline.create_topic(pipeline.output_topic, 1).produce(events, pipeline.output_topic)

    def read_ids(*options):
        return [
            json.loads(line)["id"] for line in pipeline.run_command("tail", "--until-end", *options).stdout.splitlines()
        ]

    assert read_ids("--label", "negative") == ["plain", "both"]
    assert read_ids("--subject", "acme", "--limit", 1) == ["both"]
    assert read_ids("--subject", "acme", "--label", "negative") == []
    assert read_ids("--subject", "acme", "--label", "Positive", "--label", "neutral") == ["both"]
    assert "no label 'bad'" in pipeline.run_command("tail", "--label", "bad", expected_status=2).stderr


def test_live_view_shows_metadata_and_disables_line_wrap(pipeline):
    subjects = [{"name": "[red]acme\x1b[2J", "label": "positive"}]
    pipeline.create_topic(pipeline.output_topic, 1).produce(
        [build_event(text="oh 🤷🏻‍♂️", subjects=subjects)], pipeline.output_topic
    )
    master_fd, slave_fd = pty.openpty()
    env = os.environ | pipeline.env | {"TERM": "xterm"}
    subprocess.run([*MOODWIRE_COMMAND, "tail", "--until-end"], stdout=slave_fd, env=env, check=True, timeout=60)
    os.close(slave_fd)
    output = os.read(master_fd, 10**6).decode()
    assert f"Topic {pipeline.output_topic}, model m" in output
    assert "[red]acme [2J" in output
    assert "\x1b[2J" not in output
    assert output.index("\x1b[?7l") < output.index("🤷🏻‍♂️") < output.index("\x1b[?7h")


@pytest.mark.slow
def test_status_reports_health_dead_letter_rate_and_missing_workers(pipeline):
    assert "has a worker run?" in pipeline.run_command("status", expected_status=1).stderr
    pipeline.create_topic().produce([*generate_messages(100), b'{"broken'])
    worker = pipeline.start_worker("--instance-id", "first").wait_until_handled(101)
    pipeline.wait_for_events(100)
    result = run_json_command(pipeline, "status")
    assert result["healthy"]
    assert result["workers"] == [{"name": "first", "host": "127.0.0.1", "partitions": 4}]
    assert result["backlog"]["lag"] == {pipeline.input_topic: 0}
    assert result["dead_letters"]["waiting"] == {"invalid_json": 1}
    assert (result["events"]["last_minute"], result["events"]["models"]) == (100, {moodwire.load().version: 1})
    assert "is healthy" in pipeline.run_command("status").stdout

    pipeline.produce([b'{"broken'] * 19)
    wait_until(lambda: len(pipeline.read_records(pipeline.dead_letter_topic)) == 20)
    assert (
        "17% of the last minute's messages became dead letters"
        in pipeline.run_command("status", expected_status=3).stdout
    )
    worker.stop()
    pipeline.run_command("dead-letters", "replay")
    pipeline.produce(generate_messages(7))
    wait_until(lambda: not run_json_command(pipeline, "status", expected_status=3)["workers"])
    result = run_json_command(pipeline, "status", expected_status=3)
    assert "No worker" in result["problems"][0]
    assert result["backlog"]["lag"] == {pipeline.input_topic: 7}
    assert result["dead_letters"]["waiting"] == {}
    assert (
        "--group-id"
        in pipeline.run_command(
            "status", "--output-topic", pipeline.input_topic, "--group-id", pipeline.output_topic, expected_status=1
        ).stderr
    )


def test_status_distinguishes_stalled_worker_from_recent_lag(pipeline, monkeypatch):
    monkeypatch.setattr(status, "OBSERVATION_SECONDS", 0.2)
    pipeline.create_topic(partitions=1).create_topic(pipeline.output_topic, 1)
    pipeline.produce([{"value": b"old", "timestamp": to_milliseconds(get_past_time(hours=3))}, b"fresh"])
    idle_consumer = Consumer(pipeline.config | {"group.id": pipeline.output_topic, "enable.auto.commit": False})
    try:
        idle_consumer.subscribe([pipeline.input_topic])
        wait_until(lambda: idle_consumer.poll(0.05) or idle_consumer.assignment())
        (problem,) = run_json_command(pipeline, "status", expected_status=3)["problems"]
        assert f"no progress on {pipeline.input_topic}/0" in problem
        assert "3 hours old" in problem
        idle_consumer.commit(offsets=[TopicPartition(pipeline.input_topic, 0, 1)], asynchronous=False)
        assert run_json_command(pipeline, "status")["backlog"]["lag"] == {pipeline.input_topic: 1}
    finally:
        idle_consumer.close()


def test_status_bounds_scan_and_finds_last_event_of_idle_topic(pipeline, monkeypatch):
    monkeypatch.setattr(status, "MAX_SCANNED_RECORDS", 100)
    old_records = [
        {"value": build_event(model=f"m{n}"), "timestamp": to_milliseconds(get_past_time(hours=9 - n))}
        for n in range(4)
    ]
    pipeline.create_topic(pipeline.output_topic, 2).produce(old_records, pipeline.output_topic)
    events = run_json_command(pipeline, "status", expected_status=3)["events"]
    assert (events["last_minute"], events["models"]) == (0, {"m3": 1})
    assert abs(datetime.fromisoformat(events["last_at"]).timestamp() - (time.time() - 6 * 3600)) < 120
    pipeline.produce([build_event()] * 3000, pipeline.output_topic)
    batch_sizes = record_batch_sizes(monkeypatch, status)
    assert run_json_command(pipeline, "status", expected_status=3)["events"]["last_minute"] == 3000
    assert sum(batch_sizes) == 100
