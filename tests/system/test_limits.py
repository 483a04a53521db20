"""Each stated limit, just below and just above, with a memory limit on the worker."""

import json
import random

import pytest

from moodwire.kafka.codec.decompression import MAX_RECORD_BYTES
from moodwire.kafka.codec.records import MAX_BATCH_BYTES, MAX_BATCH_RECORDS
from moodwire.parsing.format_detection import MAX_ENVELOPES
from moodwire.parsing.framing import MAX_DEPTH
from moodwire.parsing.normalization import MAX_ID_LENGTH
from moodwire_schemas.messages import MAX_MESSAGE_BYTES
from moodwire_worker.topics import MIN_MESSAGE_LIMIT_BYTES
from tests.support.pipeline import generate_messages

# The limit covers all writable memory, thread stacks and untouched buffers included.
MEMORY_LIMIT_OPTIONS = {"prefix": ["prlimit", f"--data={700 * 2**20}"], "env": {"OPENBLAS_NUM_THREADS": "1"}}

# Simulates a slow machine.
SLOW_WORKER_SCRIPT = """
import time
from moodwire_cli.main import main
from moodwire_worker.processor import BatchProcessor

process_batch = BatchProcessor.process_batch
BatchProcessor.process_batch = lambda *arguments: time.sleep(1) or process_batch(*arguments)
main()
"""


def build_message_of_size(size):
    return b'{"text": "%s"}' % (b"good " * size)[: size - 12]


def build_nested_message(depth):
    return b'{"text": "good", "x": %s}' % (b"[" * (depth - 1) + b"]" * (depth - 1))


def build_wrapped_message(envelope_count):
    return b'{"schema": null, "payload": ' * envelope_count + b'{"text": "good"}' + b"}" * envelope_count


def test_size_and_depth_limits(pipeline):
    cases = [
        (build_message_of_size(MAX_MESSAGE_BYTES), "event"),
        (build_message_of_size(MAX_MESSAGE_BYTES + 1), "too_large"),
        (build_nested_message(MAX_DEPTH), "event"),
        (build_nested_message(MAX_DEPTH + 1), "too_deep"),
        (build_nested_message(500_000), "too_deep"),
        (build_wrapped_message(MAX_ENVELOPES), "event"),
        (build_wrapped_message(MAX_ENVELOPES + 1), "too_deep"),
        (build_message_of_size(MAX_RECORD_BYTES - 1000), "too_large"),
        (build_message_of_size(MAX_RECORD_BYTES), "stub"),
        (b"a" * 800_000_000, "stub"),  # Exceeds the memory limit, in a few kilobytes on the wire.
        *((json.dumps({"id": "7" * (MAX_ID_LENGTH + excess), "text": "good"}), "event") for excess in (0, 1)),
    ]
    pipeline.create_topic(partitions=1).produce([value for value, _ in cases], compression_type="zstd")
    pipeline.start_worker(**MEMORY_LIMIT_OPTIONS).wait_until_handled(len(cases)).stop()
    events = pipeline.wait_for_events()
    outcomes = {event["offset"]: "event" for event in events}
    for headers in (dict(dead_letter.headers()) for dead_letter in pipeline.read_records(pipeline.dead_letter_topic)):
        reason = headers["__connect.errors.exception.class.name"].decode()
        outcomes[int(headers["__connect.errors.offset"])] = "stub" if "moodwire.stub" in headers else reason
    assert outcomes == dict(enumerate(outcome for _, outcome in cases))
    assert [event["id"] for event in events[-2:]] == ["7" * MAX_ID_LENGTH, f"{pipeline.input_topic}:0:{len(cases) - 1}"]


@pytest.mark.parametrize(("model", "large_message_count"), [("starter-linear", 1500), ("starter", 100)])
def test_backlog_of_largest_and_smallest_messages_fits_memory_limit(pipeline, model, large_message_count):
    large_messages = [build_message_of_size(MAX_MESSAGE_BYTES // 2)] * large_message_count
    pipeline.create_topic().produce(
        [*large_messages, *[{"value": None}] * (10 * MAX_BATCH_RECORDS)], compression_type="zstd"
    )
    worker = pipeline.start_worker("--include-text", "--model", model, **MEMORY_LIMIT_OPTIONS)
    worker.wait_until_handled(len(large_messages) + 10 * MAX_BATCH_RECORDS, timeout_seconds=300)
    assert worker.get_metric("moodwire_events_total") == len(large_messages)
    assert worker.get_metric("moodwire_restarts_total") == 0, worker.log
    batch_count = worker.get_metric("moodwire_batch_records_count")
    assert worker.get_metric("moodwire_batch_records_bucket", le=f"{MAX_BATCH_RECORDS}.0") == batch_count


def test_oversized_poll_is_split_to_keep_group_membership(pipeline):
    padding = "x" * (MAX_BATCH_BYTES // 40)  # 25 micro-batches in a few kilobytes on the wire.
    values = [json.dumps({"id": number, "text": "good", "padding": padding}) for number in range(1000)]
    pipeline.create_topic().produce(values, compression_type="zstd", batch_size=10**7, linger_ms=200)
    worker = pipeline.start_worker("--client-option", "max_poll_interval_ms=12000", program=("-c", SLOW_WORKER_SCRIPT))
    worker.wait_until_handled(len(values))
    assert worker.get_metric("moodwire_restarts_total") == 0, worker.log
    assert worker.log.count("Reading ") == 1, worker.log
    assert [int(event["id"]) for event in pipeline.wait_for_events()] == sorted(
        range(1000), key=lambda number: number % 4
    )


def test_worker_waits_for_sufficient_output_size_limit(pipeline):
    pipeline.create_topic(partitions=1).create_topic(
        pipeline.output_topic, 1, max_message_bytes=MIN_MESSAGE_LIMIT_BYTES - 1
    )
    noise = random.Random(0).randbytes(1000).hex()
    pipeline.produce(
        [*generate_messages(100), *(json.dumps({"text": noise[:size]}) for size in (700, MIN_MESSAGE_LIMIT_BYTES))]
    )
    worker = pipeline.start_worker("--include-text", **MEMORY_LIMIT_OPTIONS)
    worker.wait_until(lambda: "max.message.bytes of 1024 or more" in worker.log)
    pipeline.set_topic_config(pipeline.output_topic, "max.message.bytes", str(MIN_MESSAGE_LIMIT_BYTES))
    worker.wait_until_handled(102)
    assert len(pipeline.wait_for_events(101)) == 101
    assert len(pipeline.read_records(pipeline.dead_letter_topic)) == 1
