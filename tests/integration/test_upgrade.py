"""Upgrades from snapshots of earlier releases' records, cursors, offsets and store. Never regenerate the fixtures.

0.1.0 fed one Jetstream post, rejected two messages, replayed one of them into the input, and rejected that again.

0.2.0 fed a post under each of two Jetstream filters, and rejected four messages, one as a stub. It replayed the two
with invalid JSON twice: one was too large for the replay topic, and the other was rejected again. Its second replay and
the last input message are not consumed yet.
"""

import json
import re
import shutil
import threading
from contextlib import closing
from itertools import groupby
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
from kafka import OffsetAndMetadata, TopicPartition
from websockets.sync.server import serve

from moodwire.feeds.jetstream import REWIND_US, feed_jetstream
from moodwire.feeds.producer import FeedSettings
from moodwire.kafka.clients import open_admin, open_consumer
from moodwire.kafka.topics import get_topic_id
from tests.support.polling import wait_until

FIXTURE_DIRECTORY = Path(__file__).parent


def restore_records(pipeline, topic, records):
    """Write `records` with their original offsets and timestamps. Each gap is the commit marker of a transaction."""
    producer = pipeline.create_producer(transactional_id=topic)
    producer.init_transactions(60)
    for _, consecutive_records in groupby(enumerate(records), lambda pair: pair[1]["offset"] - pair[0]):
        producer.begin_transaction()
        for _, record in consecutive_records:
            fields = {name: record[name] for name in ("key", "value", "timestamp")}
            producer.produce(topic, partition=0, headers=[*map(tuple, record["headers"])], **fields)
        producer.commit_transaction(60)
    expected_offsets = [record["offset"] for record in records]
    wait_until(lambda: [record.offset() for record in pipeline.read_records(topic)] == expected_offsets)


def load_snapshot(pipeline, release):
    text = (FIXTURE_DIRECTORY / f"release-{release}.json").read_text()
    return json.loads(text.replace("IN", pipeline.input_topic).replace("OUT", pipeline.output_topic))


def restore_pipeline(pipeline, release, keep_topic_ids=False):
    """Restore a snapshot with this broker's ids. With `keep_topic_ids`, offset metadata retains the old topic ids."""
    snapshot = load_snapshot(pipeline, release)
    for topic in snapshot["topics"]:
        cleanup_policy = "compact" if topic.endswith("bookmarks") else "delete"
        pipeline.create_topic(topic, 1, cleanup_policy=cleanup_policy, retention_ms=-1)
    with open_admin(pipeline.settings) as admin:
        topic_ids = {topic: get_topic_id(admin, topic) for topic in snapshot["topics"]}
    for record in snapshot["topics"][f"{pipeline.dead_letter_topic}.bookmarks"]:
        record["key"] = re.sub("(?<=:).*", topic_ids[pipeline.dead_letter_topic], record["key"])
    for topic, records in snapshot["topics"].items():
        restore_records(pipeline, topic, records)

    committed = {pipeline.input_topic: snapshot["committed"]} if release == "0.1.0" else snapshot["committed"]
    cluster_id = pipeline.admin.list_topics(timeout=30).cluster_id
    positions = {}
    for topic, position in committed.items():
        metadata = ""
        if position["metadata"]:
            prefix, _, stored_topic_id = position["metadata"].rsplit(" ", 2)
            metadata = f"{prefix} {cluster_id} {stored_topic_id if keep_topic_ids else topic_ids[topic]}"
        leader_epoch = position.get("leader_epoch", -1)
        positions[TopicPartition(topic, 0)] = OffsetAndMetadata(position["offset"], metadata, leader_epoch)
    # Not confluent-kafka, which appends a NUL byte to the metadata.
    with open_consumer(pipeline.settings, group_id=pipeline.output_topic) as consumer:
        consumer.commit(positions)
    return snapshot


@pytest.mark.parametrize(
    ("release", "store_name", "version", "dead_letter_counts", "record_count", "event_offsets"),
    [
        ("0.1.0", "format-1", "40d4f55d4529", {"invalid_json": (1, 1), "unknown_format": (1, 0)}, 3, [3, 6]),
        (
            "0.2.0",
            "release-0.2.0",
            "f5febedd4897",
            {"invalid_json": (1, 2), "unknown_format": (2, 0)},
            6,
            [5, 7, 8, 10],
        ),
    ],
    ids=["0.1.0", "0.2.0"],
)
def test_upgrade_preserves_offsets_dead_letters_and_store(
    pipeline, tmp_path, release, store_name, version, dead_letter_counts, record_count, event_offsets
):
    old_event_count = len(restore_pipeline(pipeline, release)["topics"][pipeline.output_topic])
    store = shutil.copytree(FIXTURE_DIRECTORY / "store" / store_name, tmp_path / "store")
    listing = json.loads(pipeline.run_command("dead-letters", "list", "--json").stdout)
    actual_counts = {reason: (counts["waiting"], counts["replayed"]) for reason, counts in listing.items()}
    assert actual_counts == dead_letter_counts
    pending_count = sum(pending for pending, _ in dead_letter_counts.values())
    assert f"Replayed {pending_count} " in pipeline.run_command("dead-letters", "replay").stdout
    assert "Replayed 0 " in pipeline.run_command("dead-letters", "replay").stdout
    pipeline.produce([b'{"said": "new"}'])
    worker = pipeline.start_worker("--text-path", "said", "--store", store).wait_until_handled(record_count)
    assert worker.get_metric("moodwire_messages_total") == record_count
    worker.stop()
    events = pipeline.wait_for_events()[old_event_count:]
    expected = [(offset, version) for offset in event_offsets]
    assert sorted((event["offset"], event["model"]) for event in events) == expected


def test_offset_metadata_identifies_output_topic_and_recreated_input_topic(pipeline):
    restore_pipeline(pipeline, "0.2.0", keep_topic_ids=True)
    other_worker = pipeline.start_worker(
        "--output-topic", f"{pipeline.output_topic}-2", "--group-id", pipeline.output_topic
    )
    assert other_worker.wait_for_exit() == 1
    assert f"into topic {pipeline.output_topic}," in other_worker.log
    pipeline.start_worker()
    assert [event["offset"] for event in pipeline.wait_for_events(4)] == [0, 2, 0, 2]


@pytest.mark.parametrize(
    ("release", "cursor_index", "keywords", "languages"),
    [("0.1.0", 0, (), ()), ("0.2.0", 0, (), ()), ("0.2.0", 1, ("teapot", "Kettle"), ("en", "de"))],
)
def test_jetstream_resumes_from_stored_cursor(pipeline, monkeypatch, release, cursor_index, keywords, languages):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    topic = f"{pipeline.input_topic}.bookmarks"
    request_paths = []
    cursors = load_snapshot(pipeline, release)["topics"][topic]
    restore_records(pipeline.create_topic(topic, 1, cleanup_policy="compact"), topic, cursors)
    settings = FeedSettings(bootstrap_servers=pipeline.settings.bootstrap_servers, input_topic=pipeline.input_topic)
    with serve(lambda connection: request_paths.append(connection.request.path), "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"ws://127.0.0.1:{server.socket.getsockname()[1]}/subscribe"
        with closing(feed_jetstream(settings, url, keywords, languages, from_now=False)) as batches:
            wait_until(lambda: request_paths or next(batches))
    assert parse_qs(urlsplit(request_paths[0]).query)["cursor"] == [
        str(int(cursors[cursor_index]["value"]) - REWIND_US)
    ]
