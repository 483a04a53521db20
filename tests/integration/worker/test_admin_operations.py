"""The worker's response to administrative changes of topics and groups."""

import json
import time

import kafka
import pytest

from moodwire.kafka.clients import open_consumer
from moodwire.kafka.patches.kafka_consumer import fetch_committed_offsets
from tests.support.pipeline import generate_messages

FAST_METADATA_OPTIONS = ("--client-option", "metadata_max_age_ms=1000")


def test_input_recreated_during_suspension_is_read_from_start(pipeline):
    pipeline.create_topic(partitions=1).produce(generate_messages(100))
    worker = pipeline.start_worker().wait_until_handled(100)
    with worker.suspend():
        pipeline.delete_topic(pipeline.input_topic).create_topic(partitions=1).produce(
            generate_messages(200, first_id=100)
        )
    assert pipeline.wait_for_event_ids(300) == list(range(300))
    assert "deleted and created again" in worker.log


def test_offset_of_deleted_topic_is_ignored(pipeline):
    """A suspended worker can still commit such an offset after the topic is recreated."""
    pipeline.create_topic(partitions=1).produce(generate_messages(100))
    pipeline.start_worker().wait_until_handled(100).stop()
    partition = kafka.TopicPartition(pipeline.input_topic, 0)
    with open_consumer(pipeline.settings, group_id=pipeline.output_topic) as consumer:  # The worker's client.
        stale_offsets = fetch_committed_offsets(consumer, [partition], 30_000)
    assert stale_offsets[partition].offset == 100
    assert len(stale_offsets[partition].metadata.split()) == 4
    pipeline.delete_topic(pipeline.input_topic).create_topic(partitions=1).produce(generate_messages(200, first_id=100))
    with open_consumer(pipeline.settings, group_id=pipeline.output_topic) as consumer:
        consumer.commit(stale_offsets, 30_000)
        assert (
            fetch_committed_offsets(consumer, [partition], 30_000)[partition].metadata
            == stale_offsets[partition].metadata
        )
    worker = pipeline.start_worker()
    assert pipeline.wait_for_event_ids(300) == list(range(300))
    assert "deleted and created again" in worker.log


def test_deleted_input_is_awaited_and_not_created(pipeline):
    worker = pipeline.create_topic().start_worker(*FAST_METADATA_OPTIONS).wait_until_ready()
    pipeline.admin.delete_topics([pipeline.input_topic])[pipeline.input_topic].result(30)
    worker.wait_until(lambda: f"input topic {pipeline.input_topic} does not exist" in worker.log, 30)
    assert not pipeline.get_partition_count(pipeline.input_topic)
    pipeline.create_topic(partitions=2).produce(generate_messages(10))
    assert pipeline.wait_for_event_ids(10) == list(range(10))


def test_output_with_expired_records_is_not_treated_as_new(pipeline):
    pipeline.create_topic().produce(generate_messages(10))
    pipeline.start_worker().wait_until_handled(10).stop()
    pipeline.admin.delete_consumer_groups([pipeline.output_topic])[pipeline.output_topic].result(30)
    pipeline.delete_records(pipeline.output_topic)
    worker = pipeline.start_worker()
    assert worker.wait_for_exit() == 1
    assert "--start-from" in worker.log
    assert not pipeline.read_records()


def test_pattern_skips_events_and_dead_letters_of_other_pipeline(pipeline):
    outputs = [f"{pipeline.input_topic}-{name}" for name in "ab"]
    pipeline.create_topic(partitions=1).produce([*generate_messages(10), b"bad"])
    options = ("--input-pattern", f"{pipeline.input_topic}.*", "--include-text", *FAST_METADATA_OPTIONS)
    workers = [
        pipeline.start_worker(*options, "--output-topic", name, "--dead-letter-topic", f"{name}-bad")
        for name in outputs
    ]
    for worker, output in zip(workers, outputs, strict=True):
        worker.wait_until(lambda: worker.get_metric("moodwire_skips_total", reason="moodwire_output") == 11, 30)  # noqa: B023
        assert (len(pipeline.read_records(output)), len(pipeline.read_records(f"{output}-bad"))) == (10, 1)


def test_group_rejects_second_output_topic(pipeline):
    first = pipeline.create_topic().start_worker().wait_until_ready()
    second = pipeline.start_worker("--group-id", pipeline.output_topic, "--output-topic", f"{pipeline.output_topic}-2")
    assert second.wait_for_exit() == 1
    assert f"into topic {pipeline.output_topic}," in second.log
    pipeline.produce(generate_messages(100))
    assert first.wait_until_handled(100)
    assert pipeline.wait_for_event_ids(100) == list(range(100))


def test_compacted_output_gets_generated_keys(pipeline):
    for topic in (pipeline.output_topic, pipeline.dead_letter_topic):
        pipeline.create_topic(topic, 1, cleanup_policy="compact")
    pipeline.create_topic(partitions=1).produce(
        [*generate_messages(1), {"key": b"k", "value": generate_messages(1)[0]}, b"bad"]
    )
    pipeline.start_worker().wait_until_handled(3)
    keys = [
        record.key().decode() for record in pipeline.read_records() + pipeline.read_records(pipeline.dead_letter_topic)
    ]
    assert keys == [f"{pipeline.input_topic}:0:0", "k", f"{pipeline.input_topic}:0:2"]


def test_records_behind_open_transaction_count_as_lag(pipeline):
    worker = pipeline.create_topic(partitions=1).start_worker().wait_until_ready()
    upstream = pipeline.create_producer(transactional_id=pipeline.input_topic)
    upstream.init_transactions(60)
    upstream.begin_transaction()
    upstream.produce(pipeline.input_topic, generate_messages(1)[0])
    upstream.flush()
    pipeline.produce(generate_messages(200, first_id=1))
    worker.wait_until(lambda: worker.get_metric("moodwire_lag_records") == 201, 20)
    assert worker.request_path("/readyz")[0] == 200
    upstream.commit_transaction(60)
    worker.wait_until_handled(201).wait_until(lambda: worker.get_metric("moodwire_lag_records") == 0)


def test_diagnostics_log_keys_but_no_values(pipeline):
    invalid_message = json.dumps({"review": {"body": "secretword"}, "sku": 1, "ann@example.org": 2})
    valid_message = json.dumps({"review": {"text": "secretword"}, "sku": 1})
    options = ("--text-path", "review.text", "--id-path", "ref", "--copy-path", "sku", "--time-path", "review.at")
    worker = pipeline.create_topic(partitions=1).start_worker(*options)
    for iteration in range(1, 4):
        pipeline.produce([invalid_message] * 1000)
        worker.wait_until_handled(iteration * 1000)
    pipeline.produce([valid_message] * 20, linger_ms=100)
    worker.wait_until_handled(3020)
    (line,) = [line for line in worker.log.splitlines() if "invalid_text" in line]
    assert "its keys are review.body, sku;" in line
    assert "--text-path" in line
    assert "--id-path ref matches none" in worker.log
    assert "--time-path review.at matches none" in worker.log
    assert "--copy-path" not in worker.log
    assert "secretword" not in worker.log
    assert "ann@" not in worker.log


@pytest.mark.parametrize("interval", [None, 1000])
def test_commits_respect_interval(pipeline, interval):
    worker = pipeline.create_topic(partitions=1).start_worker(*(("--commit-interval", interval) if interval else ()))
    worker.wait_until_ready()
    producer = pipeline.create_producer(linger_ms=0)
    start_time = time.monotonic()
    for message in generate_messages(300):
        producer.produce(pipeline.input_topic, message)
        producer.flush()
        time.sleep(0.004)
    worker.wait_until_handled(300)
    max_commit_count = (time.monotonic() - start_time) * 1000 / (interval or 50) + 1
    marker_count = pipeline.read_records()[-1].offset() + 1 - 300  # One per commit, except the last.
    assert pipeline.wait_for_event_ids(300) == list(range(300))
    assert 0 < marker_count < max_commit_count
