"""Micro-batches that take longer to label than Kafka's timeouts allow."""

import json
import re
from contextlib import closing

import pytest
from confluent_kafka import Consumer

from moodwire.kafka.codec.records import MAX_BATCH_RECORDS

pytestmark = pytest.mark.slow

# Simulates slow records: `BatchProcessor.{method}` takes an extra `{seconds}` for each record that contains "SLOW".
SLOW_WORKER = """
import logging, time
from moodwire_cli.main import main
from moodwire_worker.processor import BatchProcessor

original = BatchProcessor.{method}

def delay_call(self, batch, *arguments):
    values = getattr(batch, "records", batch).contents.values.to_list()
    if slow_count := sum(b"SLOW" in value for value in values):
        logging.warning("delaying %d records", slow_count)
        time.sleep({seconds} * slow_count)
    return original(self, batch, *arguments)

BatchProcessor.{method} = delay_call
main()
"""
TIMEOUTS = "transaction_timeout_ms=3000,session_timeout_ms=6000,max_poll_interval_ms=6000"


def start_slow_worker(pipeline, method, seconds, *options):
    program = SLOW_WORKER.format(method=method, seconds=seconds)
    return pipeline.start_worker("--client-option", TIMEOUTS, *options, program=("-c", program))


def build_slow_messages(count, first_id):
    return [json.dumps({"id": str(first_id + index), "text": "SLOW"}) for index in range(count)]


def test_slow_micro_batch_commits_without_restart(pipeline):
    """The first micro-batch opens a transaction. The second outlasts it, the broker's 10 s abort check and the poll
    interval.
    """
    fast_count = MAX_BATCH_RECORDS
    # Over 1 MiB of events, so that the writer sends a full batch before the commit.
    fast_messages = [json.dumps({"id": str(index), "text": "good " * 40}) for index in range(fast_count)]
    values = [*fast_messages, *build_slow_messages(1, fast_count)]
    pipeline.create_topic(partitions=1).produce(values, compression_type="zstd", linger_ms=500)
    worker = start_slow_worker(pipeline, "process_batch", 16, "--include-text", "--commit-interval", 1000)
    worker.wait_until(lambda: "delaying" in worker.log, timeout_seconds=600)
    worker.wait_until(
        lambda: worker.get_metric("moodwire_events_total") > fast_count or worker.log.count("delaying") > 1
    )
    assert worker.log.count("delaying") == 1, worker.log
    assert worker.get_metric("moodwire_restarts_total") == 0, worker.log
    assert pipeline.wait_for_event_ids(len(values)) == list(range(len(values)))
    assert "has been labelling" in worker.log


def test_hung_worker_fails_liveness_and_loses_partitions(pipeline):
    program = (
        "from moodwire_worker import watchdog; watchdog.MAX_LABELLING_SECONDS = 2\n"
        "from moodwire_worker.monitoring import health; health.LIVENESS_TIMEOUT_SECONDS = 5\n"
    ) + SLOW_WORKER.format(method="process_batch", seconds=3600)
    pipeline.create_topic(partitions=1).produce(build_slow_messages(1, 0))
    hung_worker = pipeline.start_worker("--client-option", TIMEOUTS, program=("-c", program))
    hung_worker.wait_until(lambda: "exceeded the limit of 2 s" in hung_worker.log, timeout_seconds=600)
    hung_worker.wait_until(lambda: hung_worker.request_path("/healthz")[0] == 503)
    # No other member has joined, so only the expired poll timer can empty the group.
    group_id = pipeline.output_topic
    hung_worker.wait_until(lambda: not pipeline.admin.describe_consumer_groups([group_id])[group_id].result(30).members)
    pipeline.start_worker()
    assert pipeline.wait_for_event_ids(1) == [0]


def test_micro_batch_lost_to_rebalance_is_retried_in_smaller_batches(pipeline):
    """Otherwise two workers can evict each other indefinitely: each rejoin starts a rebalance that the other misses."""
    record_count = 14
    pipeline.create_topic(partitions=1).produce(build_slow_messages(record_count, 0), linger_ms=500)
    worker = start_slow_worker(pipeline, "decode_records", 1)
    worker.wait_until(lambda: f"delaying {record_count} records" in worker.log, timeout_seconds=600)
    config = {
        "group.id": pipeline.output_topic,
        "partition.assignment.strategy": "roundrobin",
        "enable.auto.commit": False,
    }
    config |= {"session.timeout.ms": 6000, "max.poll.interval.ms": 6000}
    assignments = []
    with closing(Consumer(pipeline.config | config)) as member:
        member.subscribe([pipeline.input_topic], on_assign=lambda *_: assignments.append(True))
        worker.wait_until(lambda: member.poll(0.1) is not None or assignments)
    worker.wait_until(lambda: worker.log.count("delaying") > 1)
    assert int(re.findall(r"delaying (\d+)", worker.log)[1]) <= 2, worker.log
    assert pipeline.wait_for_event_ids(record_count) == list(range(record_count))
