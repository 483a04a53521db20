"""The real registry is stopped in the middle of a backlog, and records of a new schema arrive meanwhile."""

import json
import time
from dataclasses import dataclass

from confluent_kafka.schema_registry import Schema, SchemaRegistryClient

from tests.support.registries import encode_avro, encode_schema_prefix
from tests.support.schemas import POST_SCHEMA, build_record_schema

NEW_SCHEMA = build_record_schema("Post", text="string", id="string")


@dataclass
class OutageReport:
    labelled_before: int
    labelled_during: int
    unready_reason: str
    seconds_to_finish: float


def run_outage(pipeline, registry, texts, count, seconds):
    """Run the outage and audit the output. Two of the input's four partitions receive the new schema."""
    client = SchemaRegistryClient({"url": registry.url})

    def encode_posts(schema, first_id, post_count):
        prefix = encode_schema_prefix(
            client.register_schema(f"{pipeline.input_topic}-{first_id}", Schema(json.dumps(schema), "AVRO"))
        )
        return [
            prefix + encode_avro(schema, {"id": str(index), "text": texts[index % len(texts)]})
            for index in range(first_id, first_id + post_count)
        ]

    old_schema_posts = encode_posts(POST_SCHEMA, count, 1000)
    new_schema_posts = encode_posts(NEW_SCHEMA, count, 1000)
    outage_posts = [
        (new_schema_posts if index % 4 < 2 and index < 500 else old_schema_posts)[index] for index in range(1000)
    ]
    pipeline.produce(encode_posts(POST_SCHEMA, 0, count), compression_type="lz4")
    worker = pipeline.start_worker("--schema-registry-url", registry.url)

    def get_event_count():
        return int(worker.get_metric("moodwire_events_total"))

    worker.wait_until(get_event_count)
    with registry.suspend():
        count_before = get_event_count()
        end_time = time.monotonic() + seconds
        pipeline.produce(outage_posts)
        worker.wait_until(
            lambda: get_event_count() == count + 500 and "Schema Registry" in worker.request_path("/readyz")[1]
        )
        while time.monotonic() < end_time:
            assert (worker.request_path("/healthz")[0], worker.request_path("/readyz")[0]) == (200, 503), worker.log
            time.sleep(0.5)
        count_during = get_event_count() - count_before
        unready_reason = worker.request_path("/readyz")[1].strip()
        # An open transaction would hide some of them.
        assert sum(1 for _ in pipeline.scan_records()) == count_before + count_during == count + 500
    recovery_time = time.monotonic()
    worker.wait_until_handled(count + 1000)
    outage = OutageReport(count_before, count_during, unready_reason, time.monotonic() - recovery_time)
    worker.wait_until_ready()
    assert worker.get_metric("moodwire_restarts_total") == 0, worker.log
    assert worker.log.count("Reading ") == 1, worker.log
    ids = [[], [], [], []]
    for event in pipeline.scan_records():
        ids[event.partition()].append(int(json.loads(event.value())["id"]))
    assert ids == [list(range(partition, count + 1000, 4)) for partition in range(4)]
    assert not pipeline.read_records(pipeline.dead_letter_topic)
    return outage
