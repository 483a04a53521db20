"""`dead-letters list` and `dead-letters replay`, on a real broker."""

import json
import os
import random
import signal
import subprocess

import pytest

from tests.support.polling import wait_until
from tests.support.processes import MOODWIRE_COMMAND


def produce_dead_letters(pipeline, records):
    """Produce invalid `records`, and run a worker until it has rejected them."""
    pipeline.produce(records, compression_type="lz4")
    pipeline.start_worker().wait_until_handled(len(records)).stop()


def run_list(pipeline, *arguments, **options):
    return pipeline.run_command("dead-letters", "list", *arguments, **options)


def run_replay(pipeline, *arguments, **options):
    return pipeline.run_command("dead-letters", "replay", *arguments, **options)


@pytest.mark.slow
def test_replay_by_reason_and_in_full_restores_original_records(pipeline):
    headers = [("__connect.errors.topic", b"another system's"), ("empty", None)]
    oversized_value = random.Random(0).randbytes(5000)
    values = [b'{"body2": "I love it"}', b"\x1b[31mnot json", b'{"body2": "I hate it"}', oversized_value]
    pipeline.create_topic(partitions=2).create_topic(pipeline.dead_letter_topic, 1, max_message_bytes=2000)
    records = [{"key": b"%d" % index, "value": value, "headers": headers} for index, value in enumerate(values)]
    produce_dead_letters(pipeline, records)

    listing = run_list(pipeline).stdout
    assert "unknown_format: 2 waiting, 0 replayed" in listing
    assert "a stub" in listing
    assert "not json" in listing
    assert "\x1b" not in listing
    assert "Replayed 2 " in run_replay(pipeline, "--reason", "unknown_format").stdout
    assert "Replayed 2 " in run_replay(pipeline).stdout
    assert "Replayed 0 " in run_replay(pipeline).stdout
    assert json.loads(run_list(pipeline, "--json").stdout)["unknown_format"]["replayed"] == 2

    def read_contents(topic):
        return sorted((record.key(), record.value(), record.headers()[:2]) for record in pipeline.read_records(topic))

    assert len(pipeline.read_records(pipeline.input_topic)) == 4
    assert read_contents(pipeline.replay_topic) == read_contents(pipeline.input_topic)
    pipeline.start_worker("--text-path", "body2").wait_until_handled(4)
    source_by_offset = {
        record.offset(): record for record in pipeline.read_records(pipeline.input_topic) if record.partition() == 0
    }
    assert [(event["label"], event["id"], event["timestamp"]) for event in pipeline.wait_for_events(2)] == [
        (label, f"{pipeline.input_topic}:0:{offset}", source_by_offset[offset].timestamp()[1])
        for offset, label in enumerate(["positive", "negative"])
    ]
    assert [record.key() for record in pipeline.read_records()] == [b"0", b"2"]
    rejected_again = pipeline.read_records(pipeline.dead_letter_topic)[4:]
    source_topics = [dict(record.headers())["__connect.errors.topic"] for record in rejected_again]
    assert source_topics == [pipeline.input_topic.encode()] * 2


@pytest.mark.slow
def test_replay_skips_superseded_keys_of_compacted_source(pipeline):
    pipeline.create_topic(partitions=1, cleanup_policy="compact")
    keys = ("updated", "deleted", "unchanged")
    produce_dead_letters(pipeline, [{"key": key, "value": b'{"body2": "I hate it"}'} for key in keys])
    pipeline.produce([{"key": "updated", "value": b'{"body2": "I love it"}'}, {"key": "deleted", "value": None}])
    worker = pipeline.start_worker("--text-path", "body2").wait_until_handled(2)
    output = run_replay(pipeline).stdout
    assert "Replayed 1 " in output
    assert "Skipped 2 " in output
    worker.wait_until_handled(3)
    labels = [(record.key(), json.loads(record.value())["label"]) for record in pipeline.read_records()]
    assert labels == [(b"updated", "positive"), (b"unchanged", "negative")]
    assert len(pipeline.read_records(pipeline.input_topic)) == 5


def test_oversized_dead_letter_remains_pending(pipeline):
    pipeline.create_topic(partitions=1).create_topic(pipeline.replay_topic, 1, max_message_bytes=3000)
    produce_dead_letters(pipeline, [b"!" + random.Random(0).randbytes(4000).hex().encode(), b"!small"])
    assert f"{pipeline.input_topic}:0:0 is larger" in run_replay(pipeline, expected_status=1).stderr
    assert "1 waiting, 1 replayed" in run_list(pipeline).stdout
    pipeline.set_topic_config(pipeline.replay_topic, "max.message.bytes", "100000")
    wait_until(lambda: pipeline.get_topic_config(pipeline.replay_topic)["max.message.bytes"] == "100000")
    assert "Replayed 1 " in run_replay(pipeline).stdout
    assert "0 waiting, 2 replayed" in run_list(pipeline).stdout


def test_replay_from_shared_topic_is_limited_to_pipeline(pipeline):
    pipeline.create_topic(partitions=1).produce([b"bad"])
    argument_lists = [
        ("--output-topic", f"{pipeline.output_topic}-{suffix}", "--dead-letter-topic", pipeline.dead_letter_topic)
        for suffix in "ab"
    ]
    workers = [pipeline.start_worker(*arguments) for arguments in argument_lists]
    for worker in workers:
        worker.wait_until_handled(1).stop()
    for arguments in argument_lists:
        assert "Replayed 1 " in run_replay(pipeline, *arguments).stdout


@pytest.mark.slow
def test_replay_is_exactly_once_after_sigkill(pipeline):
    record_count = 50_000
    pipeline.create_topic()
    produce_dead_letters(pipeline, [b"bad %d" % number for number in range(record_count)])
    cursor_topic = f"{pipeline.dead_letter_topic}.bookmarks"
    process = subprocess.Popen([*MOODWIRE_COMMAND, "dead-letters", "replay"], env=os.environ | pipeline.env)
    wait_until(lambda: pipeline.get_partition_count(cursor_topic) and pipeline.read_records(cursor_topic))
    process.kill()
    assert process.wait() == -signal.SIGKILL
    remaining_count = int(run_replay(pipeline).stdout.split()[1].replace(",", ""))
    assert 0 < remaining_count < record_count
    numbers = [int(record.value().removeprefix(b"bad ")) for record in pipeline.scan_records(pipeline.replay_topic)]
    assert sorted(numbers) == list(range(record_count))


def test_missing_topic_and_unknown_reason_are_reported(pipeline):
    assert "does not exist" in run_list(pipeline, expected_status=1).stderr
    assert "reason 'typo'" in run_replay(pipeline, "--reason", "typo", expected_status=1).stderr
