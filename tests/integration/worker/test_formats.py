"""Input formats, from the topic to the event."""

import json
from pathlib import Path

from tests.support.processes import run_command

INPUT_DIRECTORY = Path(__file__).parents[2] / "unit" / "files" / "inputs"


def test_worker_matches_score_command_on_formats_and_exports(pipeline, tmp_path):
    values = [
        json.dumps(json.loads(line)["value"]) for line in (INPUT_DIRECTORY / "messages.jsonl").read_bytes().splitlines()
    ]
    (tmp_path / "values.jsonl").write_text("\n".join(values))
    files = [
        tmp_path / "values.jsonl",
        *(INPUT_DIRECTORY / name for name in ("youtube.json", "tweets.js", "play-console.csv")),
    ]
    pipeline.create_topic(partitions=1)
    for file in files:
        pipeline.run_command("feed", file, "--input-topic", pipeline.input_topic)
    options = ["--include-text"]
    expected = [json.loads(line) for file in files for line in run_command("score", file, *options).stdout.splitlines()]
    expected = [record for record in expected if "deleted" not in record]
    pipeline.start_worker(*options, "--copy-path", "Review Text").wait_until_handled(len(values) + 8)
    events = pipeline.wait_for_events(len(expected))
    for name in ("text", "label", "score", "created_at", "lang"):
        assert [event.get(name) for event in events] == [event.get(name) for event in expected]
    assert events[-1]["fields"] == {"Review Text": "Super App"}
    assert not pipeline.read_records(pipeline.dead_letter_topic)


def test_worker_reads_json_strings_spans_and_placeholders(pipeline):
    directory = INPUT_DIRECTORY.parents[1] / "parsing" / "inputs"
    pipeline.create_topic(partitions=1)
    for name in ("json-in-message.jsonl", "rich-text-array.json", "nested-replies.json", "placeholder.csv"):
        pipeline.run_command("feed", directory / name, "--input-topic", pipeline.input_topic)
    pipeline.start_worker("--include-text").wait_until_handled(11)
    assert [(event["id"], event["text"]) for event in pipeline.wait_for_events(7)] == [
        ("l1", "Terrible delivery"),
        ("2", "Lovely kettle"),
        ("3", "Support at @kettleco is useless"),
        ("1", "Love it"),
        ("2", "Mine broke, awful"),
        ("3", "Nice colour"),
        ("5", "Awful packaging"),
    ]
    assert not pipeline.read_records(pipeline.dead_letter_topic)


def test_binary_cloudevent_falls_back_to_headers(pipeline):
    headers = [("ce_type", None), ("ce_id", b"event"), ("ce_time", b"2024-03-05T10:00:00+01:00")]
    values = [b"{cut", b'{"text": "a"}', b'{"text": "b", "id": 1, "created_at": "2020-01-01"}']
    pipeline.create_topic(partitions=1).produce(
        [*({"value": value, "headers": headers} for value in values), b'{"text": "c"}']
    )
    pipeline.start_worker().wait_until_handled(4)
    assert [(event["id"], event.get("created_at")) for event in pipeline.wait_for_events(3)] == [
        ("event", "2024-03-05T09:00:00Z"),
        ("1", "2020-01-01T00:00:00Z"),
        (f"{pipeline.input_topic}:0:3", None),
    ]
