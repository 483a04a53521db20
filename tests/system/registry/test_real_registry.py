"""confluent-kafka's serializers write the input and read the output."""

import csv
import json
from datetime import UTC, datetime

import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from moodwire_schemas.event import parse_event
from tests.support.pipeline import TEXTS
from tests.support.registries import RealRegistry, encode_schema_prefix
from tests.support.schemas import POST_SCHEMA, build_post_message_class, build_record_schema
from tests.system.registry.outage import run_outage

NOON = datetime(2021, 3, 9, 12, tzinfo=UTC)


@pytest.fixture(scope="module")
def real_registry():
    with RealRegistry() as registry:
        yield registry


@pytest.fixture
def client(real_registry):
    return SchemaRegistryClient({"url": real_registry.url})


def build_context(topic):
    return SerializationContext(topic, MessageField.VALUE)


def test_all_input_formats_with_avro_output(pipeline, real_registry, client):
    row = build_record_schema(
        "shop.Row", id="string", text="string", created_at={"type": "long", "logicalType": "timestamp-millis"}
    )
    client.register_schema(subject := f"{pipeline.input_topic}-row", Schema(json.dumps(row), "AVRO"))
    envelope = build_record_schema("shop.Envelope", op="string", after=["null", "shop.Row"])
    change = Schema(json.dumps(envelope), "AVRO", [SchemaReference("shop.Row", subject, 1)])
    json_schema = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "Post", "type": "object"}
    json_schema["properties"] = {"text": {"type": "string"}}
    serializers = [
        (lambda post, _: json.dumps(post).encode(), dict),
        (AvroSerializer(client, json.dumps(POST_SCHEMA)), dict),
        (AvroSerializer(client, change), lambda **post: {"op": "c", "after": post | {"created_at": NOON}}),
        (ProtobufSerializer(build_post_message_class(), client), build_post_message_class()),
        (JSONSerializer(json.dumps(json_schema), client), dict),
    ]
    values = [
        serialize(
            build_post(id=f"{format_index}-{number}", text=text),
            build_context(f"{pipeline.input_topic}-{format_index}"),
        )
        for format_index, (serialize, build_post) in enumerate(serializers)
        for number, text in enumerate(TEXTS)
    ]
    invalid_values = [
        encode_schema_prefix(99_999) + b"\0",
        encode_schema_prefix(2**32 - 1) + b"\0",
        b"\1" + bytes(range(20)),
        values[4][:-1],
    ]
    pipeline.create_topic(partitions=1).produce(values + invalid_values)
    url = "--schema-registry-url", real_registry.url
    worker = pipeline.start_worker(*url, "--output-format", "avro", "--include-text", "--copy-path", "op")
    worker.wait_until_handled(len(values + invalid_values))

    events = [
        AvroDeserializer(client)(record.value(), build_context(pipeline.output_topic))
        for record in pipeline.read_records()
    ]
    assert [event["id"] for event in events] == [
        f"{format_index}-{number}" for format_index in range(5) for number in range(4)
    ]
    results = [(event["text"], event["label"], event["score"]) for event in events]
    assert results == results[:4] * 5
    assert results[0][:2] == (TEXTS[0], "positive")
    assert (events[8]["created_at"], events[8]["fields"], events[8]["offset"]) == (NOON, '{"op":"c"}', 8)
    assert client.get_versions(f"{pipeline.output_topic}-value") == [1]
    dead_letter_headers = [dict(record.headers()) for record in pipeline.read_records(pipeline.dead_letter_topic)]
    reasons = [headers["__connect.errors.exception.class.name"] for headers in dead_letter_headers]
    assert reasons == [b"unknown_schema"] * 3 + [b"schema_mismatch"]

    tailed_events = list(map(parse_event, pipeline.run_command("tail", "--until-end", *url).stdout.splitlines()))
    assert [(event.text, event.label, event.score) for event in tailed_events] == results
    assert (tailed_events[8].created_at, tailed_events[8].fields) == (NOON, {"op": "c"})


def test_train_sample_and_summary_decode_avro_topic(pipeline, real_registry, client, tmp_path):
    serialize = AvroSerializer(
        client, json.dumps(build_record_schema("Labelled", id="int", text="string", label="string"))
    )
    words = {"positive": "I love this lovely kettle", "negative": "I hate this awful kettle"}
    rows = [
        {"text": f"{text} {'ab' * number}", "label": label} for number in range(1, 31) for label, text in words.items()
    ]
    values = [serialize(row | {"id": number}, build_context(pipeline.input_topic)) for number, row in enumerate(rows)]
    pipeline.create_topic().produce([*values, values[0][:-1]])
    env = {"MOODWIRE_SCHEMA_REGISTRY_URL": real_registry.url}
    worker = pipeline.start_worker("--output-format", "avro", env=env)

    stderr = pipeline.run_command("train", "--topic", pipeline.input_topic, "--out", tmp_path / "model", env=env).stderr
    assert "60 rows used (30 negative, 30 positive), 1 dropped: 1 schema mismatch" in stderr
    pipeline.run_command(
        "sample", "--topic", pipeline.input_topic, "--count", 2, "--out", tmp_path / "sample.csv", env=env
    )
    with (tmp_path / "sample.csv").open(encoding="utf-8-sig") as file:
        assert "this" in next(csv.DictReader(file))["text"]
    worker.wait_until_handled(61)
    assert "I hate this awful kettle" in pipeline.run_command("summary", "--json", env=env).stdout


def test_registry_outage_blocks_only_partitions_with_new_schema(pipeline, real_registry):
    outage = run_outage(pipeline.create_topic(), real_registry, TEXTS, count=40_000, seconds=3)
    assert outage.labelled_during >= 500
    assert real_registry.url in outage.unready_reason
