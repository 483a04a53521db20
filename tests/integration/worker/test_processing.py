"""The events and dead letters that a worker writes for its input."""

import json
import random
import time
from datetime import datetime
from pathlib import Path

import jsonschema
import pytest

from moodwire.kafka.codec.decompression import MAX_RECORD_BYTES
from moodwire_schemas.event import parse_event
from moodwire_schemas.messages import MAX_MESSAGE_BYTES
from tests.support.pipeline import generate_messages
from tests.support.processes import run_command

REPOSITORY_ROOT = Path(__file__).parents[3]
CASES = [
    json.loads(line) for line in (REPOSITORY_ROOT / "tests/unit/parsing/cases.jsonl").read_text().split("\n") if line
]
OFFSET_HEADER = "__connect.errors.offset"
REASON_HEADER = "__connect.errors.exception.class.name"
STARTER_LANGUAGES = ("de", "en", "es", "fr", "it", "pt")


def encode_case_value(case):
    if case["value"] is None:
        return None
    return case["value"].encode() if case["source"] == "raw" else json.dumps(case["value"]).encode()


def assert_event_matches_case(case, event):
    expected = case["expect"]
    assert event["text"].split() == expected["text"].split(), case["name"]
    assert event["id"] == expected.get("id", event["id"]), case["name"]
    assert event.get("lang") == expected.get("lang"), case["name"]
    times = [source.get("created_at") and datetime.fromisoformat(source["created_at"]) for source in (event, expected)]
    assert times[0] == times[1], case["name"]
    assert (event["label"] == "unknown") == (expected.get("lang", "en") not in STARTER_LANGUAGES), case["name"]


def list_rows_with_outcome(outcome):
    return [row for row, case in enumerate(CASES) if case["expect"]["outcome"] == outcome]


def test_parser_cases_through_worker_match_event_schema(pipeline):
    pipeline.create_topic(partitions=1).produce([{"value": encode_case_value(case)} for case in CASES])
    worker = pipeline.start_worker("--include-text").wait_until_handled(len(CASES))
    events = pipeline.wait_for_events(len(list_rows_with_outcome("score")))
    assert len(CASES) == 48
    assert [event["offset"] for event in events] == list_rows_with_outcome("score")
    schema = json.loads((REPOSITORY_ROOT / "schemas/event.schema.json").read_text())
    for event in events:
        assert_event_matches_case(CASES[event["offset"]], event)
        jsonschema.validate(event, schema)
        assert event.keys() <= schema["properties"].keys()
        assert parse_event(json.dumps(event)).id == event["id"]
    dead_letters = pipeline.read_records(pipeline.dead_letter_topic)
    assert [int(dict(dead_letter.headers())[OFFSET_HEADER]) for dead_letter in dead_letters] == list_rows_with_outcome(
        "reject"
    )
    assert worker.get_metric("moodwire_messages_total", outcome="skip") == len(list_rows_with_outcome("skip"))


def test_parser_cases_through_score_command():
    lines = "".join((encode_case_value(case) or b"").decode().strip() + "\n" for case in CASES)
    result = run_command("score", "-", "--include-text", input=lines)
    events = [record for record in map(json.loads, result.stdout.split("\n")[:-1]) if "deleted" not in record]
    for row, event in zip(list_rows_with_outcome("score"), events, strict=True):
        assert_event_matches_case(CASES[row], event)
    assert [line.split(":")[0] for line in result.stderr.splitlines()[1:-1]] == [
        f"line {index + 1}" for index in list_rows_with_outcome("reject")
    ]


def test_worker_matches_score_command_regardless_of_batching(pipeline):
    rng = random.Random(3)
    words = "not very good bad :) :( 😍 love hate the train , ! isn't #great @you soooo http://x.example".split()  # noqa: SIM905
    values = [
        json.dumps({"id": index, "text": " ".join(rng.choices(words, k=rng.randint(1, 30)))}) for index in range(3000)
    ]
    pipeline.create_topic(partitions=3).produce(values[:2900], compression_type="lz4")
    worker = pipeline.start_worker().wait_until_handled(2900)
    pipeline.produce(values[2900:], batch_num_messages=1)
    worker.wait_until_handled(3000)
    scored = [json.loads(line) for line in run_command("score", "-", input="\n".join(values)).stdout.splitlines()]
    streamed = {event["id"]: event for event in pipeline.wait_for_events(3000)}
    assert len(scored) == 3000
    assert all(event.items() <= streamed[event["id"]].items() for event in scored)


def test_event_keeps_key_trace_headers_and_partition_with_new_timestamp(pipeline):
    headers = [("traceparent", b"00-ab-cd-01"), ("secret", b"x"), ("tracestate", b"a=b")]
    source_timestamp = int(time.time() * 1000) - 3_600_000
    pipeline.create_topic(partitions=5).create_topic(pipeline.output_topic, partitions=2)
    record = {
        "key": b"k",
        "value": b'{"text": "I love it"}',
        "headers": headers,
        "timestamp": source_timestamp,
        "partition": 3,
    }
    pipeline.produce([record])
    pipeline.start_worker()
    (event,) = pipeline.wait_for_events(1)
    (output_record,) = pipeline.read_records()
    assert (output_record.key(), output_record.headers(), output_record.partition()) == (b"k", headers[::2], 1)
    assert output_record.timestamp()[1] > source_timestamp + 3_000_000
    assert event.pop("confidence") >= event.pop("score") > 0
    assert len(event.pop("model")) == 12
    position = {"topic": pipeline.input_topic, "partition": 3, "offset": 0, "timestamp": source_timestamp}
    assert event == {"id": f"{pipeline.input_topic}:3:0", "label": "positive"} | position
    assert pipeline.get_partition_count(pipeline.dead_letter_topic) == 5
    assert pipeline.get_topic_config(pipeline.dead_letter_topic)["retention.ms"] == str(30 * 86_400_000)


def test_invalid_records_become_dead_letters_without_affecting_others(pipeline):
    max_size_value = b'{"text": "%s"}' % (b"good " * MAX_MESSAGE_BYTES)[: MAX_MESSAGE_BYTES - 12]
    invalid_values = [
        b'{"text": "secretword',
        b"[" * 100_000,
        b'{"text": "\xff"}',
        b'{"id": 1}',
        b'{"text": 5}',
        max_size_value + b" ",
    ]
    values = [value for pair in zip(invalid_values, generate_messages(6), strict=True) for value in pair] + [
        max_size_value,
        None,
        b'{"text": " "}',
    ]
    pipeline.create_topic(partitions=1)
    pipeline.produce(
        [{"key": b"k", "value": value, "headers": [("h", None)]} for value in values], compression_type="lz4"
    )
    worker = pipeline.start_worker().wait_until_handled(len(values))
    assert [event["offset"] for event in pipeline.wait_for_events(7)] == [1, 3, 5, 7, 9, 11, 12]
    dead_letters = pipeline.read_records(pipeline.dead_letter_topic)
    assert [(dead_letter.key(), dead_letter.value(), dead_letter.headers()[0]) for dead_letter in dead_letters] == [
        (b"k", value, ("h", None)) for value in invalid_values
    ]
    assert len({dict(dead_letter.headers())[REASON_HEADER] for dead_letter in dead_letters}) == 6
    assert worker.get_metric("moodwire_dead_letters_total") == 6
    assert worker.get_metric("moodwire_skips_total") == 2
    assert "secretword" not in worker.log + worker.request_path("/metrics")[1]


def test_oversized_records_become_stubs_without_restart(pipeline):
    pipeline.create_topic(partitions=1)
    pipeline.create_topic(pipeline.output_topic, 1, max_message_bytes=3000).create_topic(
        pipeline.dead_letter_topic, 1, max_message_bytes=3000
    )
    random_bytes = random.Random(0).randbytes(5000)
    values = [
        random_bytes,
        json.dumps({"text": random_bytes.hex()}),
        b"a" * (MAX_RECORD_BYTES + 1),
        *generate_messages(200),
    ]
    pipeline.produce(values, compression_type="zstd")
    worker = pipeline.start_worker("--include-text")
    assert len(pipeline.wait_for_events(200)) == 200
    stubs = [
        (dead_letter.value(), dict(dead_letter.headers()))
        for dead_letter in pipeline.read_records(pipeline.dead_letter_topic)
    ]
    assert [(value, headers["moodwire.stub"], headers[OFFSET_HEADER]) for value, headers in stubs] == [
        (None, b"true", b"%d" % offset) for offset in range(3)
    ]
    assert worker.get_metric("moodwire_restarts_total") == 0


def test_text_input_format(pipeline):
    pipeline.create_topic(partitions=1).produce(["I love it", '{"I": "hate it"}', b"\xff", " "])
    pipeline.start_worker("--input-format", "text").wait_until_handled(4)
    assert [event["label"] for event in pipeline.wait_for_events(2)] == ["positive", "negative"]
    assert [dead_letter.value() for dead_letter in pipeline.read_records(pipeline.dead_letter_topic)] == [b"\xff"]


@pytest.mark.parametrize("uses_pattern", [False, True])
def test_field_paths_apply_to_input_topic_created_later(pipeline, uses_pattern):
    names = [f"{pipeline.output_topic}.{name}" for name in ("shop", "app")]
    value = json.dumps({"r": {"title": "Great", "body": "I love it"}, "ref": 7, "product": {"sku": "A\n1"}}, indent=1)
    pipeline.create_topic(names[0], 2).produce([value], names[0])
    inputs = ("--input-pattern", f"{pipeline.output_topic}.*") if uses_pattern else ("--input-topic", ",".join(names))
    inputs += ("--client-option", "metadata_max_age_ms=1000")
    environment = {"MOODWIRE_TEXT_PATH": "r.title,r.body", "MOODWIRE_INCLUDE_TEXT": "true"}
    worker = pipeline.start_worker(
        *inputs, "--id-path", "ref", "--copy-path", "product", env=environment
    ).wait_until_handled(1)
    pipeline.create_topic(names[1], 3).produce([value], names[1])
    worker.wait_until_handled(2)
    assert [(event["topic"], event["id"], event["text"], event["fields"]) for event in pipeline.wait_for_events(2)] == [
        (name, "7", "Great\nI love it", {"product": {"sku": "A\n1"}}) for name in names
    ]
