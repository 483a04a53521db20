"""Schema Registry behaviour, against a mock that can inject errors."""

import json
import subprocess
import sys

import pytest

from tests.support.pipeline import TEXTS, generate_messages
from tests.support.registries import MockRegistry, encode_avro, encode_schema_prefix, to_guid_prefix
from tests.support.schemas import POST_SCHEMA, build_record_schema


@pytest.fixture
def registry():
    with MockRegistry() as registry:
        yield registry


def encode_post(prefix, number):
    return prefix + encode_avro(POST_SCHEMA, {"id": str(number), "text": TEXTS[number % len(TEXTS)]})


def read_rejections(pipeline):
    """Return the reason and the detail of each dead letter."""
    header_maps = [dict(record.headers()) for record in pipeline.read_records(pipeline.dead_letter_topic)]
    return [
        tuple(headers[f"__connect.errors.exception.{name}"].decode() for name in ("class.name", "message"))
        for headers in header_maps
    ]


def test_outage_blocks_partition_at_new_schema_across_rebalance(pipeline, registry):
    old_prefix = registry.add_schema(POST_SCHEMA)
    new_prefix = registry.add_schema(POST_SCHEMA)
    pipeline.create_topic(partitions=2).produce([encode_post(old_prefix, 0), encode_post(old_prefix, 1)])
    options = "--schema-registry-url", registry.url
    first = pipeline.start_worker(*options).wait_until_handled(2)
    registry.forced_response = (429, {})
    pipeline.produce(
        [
            encode_post(prefix, index)
            for index, prefix in enumerate([old_prefix, old_prefix, new_prefix, old_prefix, old_prefix, old_prefix], 2)
        ]
    )
    for registry.forced_response, expected_reason in [((429, {}), "HTTP 429"), ((401, {}), "rejected the credentials")]:
        first.wait_until(lambda: expected_reason in first.request_path("/readyz")[1])  # noqa: B023
    assert pipeline.wait_for_event_ids(6) == [0, 1, 2, 3, 5, 7]
    assert first.request_path("/healthz")[0] == 200
    assert expected_reason in first.log

    second = pipeline.start_worker(*options)
    second.wait_until(lambda: "Reading in-" in second.log)
    second.stop()
    first.wait_until(lambda: first.log.count("Reading in-") >= 3)
    pipeline.produce([encode_post(old_prefix, 8), encode_post(old_prefix, 9)])
    assert pipeline.wait_for_event_ids(7) == [0, 1, 2, 3, 5, 7, 9]
    registry.forced_response = None
    assert [event["id"] for event in pipeline.wait_for_events(10)] == list("0246813579")
    assert not read_rejections(pipeline)
    assert first.wait_until_ready().get_metric("moodwire_restarts_total") == 0


def test_unknown_schema_ids_become_replayable_dead_letters(pipeline, registry):
    prefix = registry.add_schema(POST_SCHEMA)
    header_record = {"value": encode_post(b"", 100), "headers": [("__value_schema_id", to_guid_prefix(prefix))]}
    pipeline.create_topic(partitions=1).produce(
        [*(encode_post(encode_schema_prefix(100 + index % 30), index) for index in range(100)), header_record]
    )
    worker = pipeline.start_worker("--schema-registry-url", registry.url).wait_until_handled(101)
    assert pipeline.wait_for_event_ids(1) == [100]
    assert len(registry.requests) == 31
    assert read_rejections(pipeline) == [
        ("unknown_schema", f"schema id {100 + index % 30} is not in the registry") for index in range(100)
    ]
    for schema_id in range(100, 130):
        registry.add_schema(POST_SCHEMA, schema_id=schema_id)
    pipeline.run_command("dead-letters", "replay")
    worker.wait_until_handled(201)
    assert pipeline.wait_for_event_ids(101) == list(range(101))
    assert len(read_rejections(pipeline)) == 100


def test_avro_output_waits_for_registry_and_is_not_relabelled(pipeline, registry):
    registry.forced_response = (503, {})
    pipeline.create_topic(partitions=1).produce(generate_messages(4))
    worker = pipeline.start_worker("--schema-registry-url", registry.url, "--output-format", "avro")
    worker.wait_until(lambda: "HTTP 503" in worker.request_path("/readyz")[1])
    registry.forced_response = None
    worker.wait_until_handled(4)
    other_worker = pipeline.start_worker(
        "--input-pattern", pipeline.output_topic, "--output-topic", f"{pipeline.output_topic}-2"
    )
    other_worker.wait_until(lambda: other_worker.get_metric("moodwire_skips_total", reason="moodwire_output") == 4)

    status = json.loads(pipeline.run_command("status", "--json", "--schema-registry-url", registry.url).stdout)
    assert list(status["events"]["models"].values()) == [1]
    assert "pass --schema-registry-url" in pipeline.run_command("tail", "--until-end", expected_status=1).stderr
    pipeline.produce([b'{"id":"4","label":"unknown","model":"m"}'], pipeline.output_topic)
    output = pipeline.run_command("tail", "--until-end", "--schema-registry-url", registry.url).stdout
    assert [json.loads(line)["id"] for line in output.splitlines()] == list("01234")
    assert "null" not in output


def test_dead_letter_names_missing_registry_option(pipeline):
    header_record = {
        "value": encode_post(b"", 2),
        "headers": [("__value_schema_id", to_guid_prefix(encode_schema_prefix(7)))],
    }
    pipeline.create_topic(partitions=1).produce(
        [
            encode_post(encode_schema_prefix(7), 0),
            encode_post(to_guid_prefix(encode_schema_prefix(7)), 1),
            header_record,
        ]
    )
    pipeline.start_worker().wait_until_handled(3)
    rejections = [(reason, "give --schema-registry-url" in detail) for reason, detail in read_rejections(pipeline)]
    assert rejections == [("avro_or_protobuf", True)] * 3
    assert (
        "needs --schema-registry-url"
        in pipeline.run_command("worker", "--output-format", "avro", expected_status=1).stderr
    )


def test_registry_modules_are_imported_lazily():
    code = (
        "import sys, moodwire_worker.supervisor, moodwire.event_stream; "
        "print({'fastavro', 'moodwire.schema_registry'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_schema_id_resolves_in_context_of_source_topic(pipeline, registry, tmp_path):
    other_topic = f"{pipeline.input_topic}-eu"
    late_id = 2
    reversed_post = build_record_schema("Post", text="string", id="string")
    prefix = registry.add_in_context(POST_SCHEMA, 1, pipeline.input_topic)
    registry.add_in_context(reversed_post, 1, other_topic)
    pipeline.create_topic(partitions=1).produce([encode_post(prefix, 0), encode_post(encode_schema_prefix(late_id), 1)])
    pipeline.create_topic(other_topic, 1).produce(
        [prefix + encode_avro(reversed_post, {"id": "2", "text": TEXTS[2]})], other_topic
    )
    options = "--schema-registry-url", registry.url
    worker = pipeline.start_worker(
        *options, "--input-topic", pipeline.input_topic, "--input-topic", other_topic
    ).wait_until_handled(3)
    assert read_rejections(pipeline) == [("unknown_schema", f"schema id {late_id} is not in the registry")]

    registry.add_in_context(POST_SCHEMA, late_id, pipeline.input_topic)
    pipeline.run_command("dead-letters", "replay")
    worker.wait_until_handled(4)
    assert pipeline.wait_for_event_ids(3) == [0, 1, 2]
    assert TEXTS[1] in pipeline.run_command("summary", "--json", *options).stdout
    pipeline.run_command("sample", "--topic", other_topic, "--count", 1, "--out", tmp_path / "sample.csv", *options)
    assert TEXTS[2] in (tmp_path / "sample.csv").read_text()
