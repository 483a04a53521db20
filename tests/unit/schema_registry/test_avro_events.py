import json
from datetime import UTC, datetime
from pathlib import Path

import avro.schema
import numpy as np
import pytest
from avro.compatibility import ReaderWriterCompatibilityChecker, SchemaCompatibilityType
from hypothesis import given
from hypothesis import strategies as st

from moodwire.jit.columns import BinaryColumn
from moodwire.kafka.codec.records import RecordContents
from moodwire.schema_registry.avro import build_decoder
from moodwire.schema_registry.avro_events import AvroEventEncoder, to_json_event
from moodwire_schemas.avro import build_avro_schema
from moodwire_schemas.event import Event, parse_event
from moodwire_schemas.labels import LABELS
from moodwire_worker.processor import find_pipeline_output_rows
from tests.support.registries import encode_avro, encode_schema_prefix
from tests.support.schemas import build_record_schema

texts = st.text(max_size=40) | st.sampled_from([31, 32, 255, 256, 70_000]).map(lambda size: "é" + "a" * (size - 2))
scores = st.floats(0, 1)
longs = st.integers(-(2**63), 2**63 - 1) | st.sampled_from([-(2**63), -129, -1, 127, 2**63 - 1])
subjects = st.fixed_dictionaries({"name": texts, "label": st.sampled_from(LABELS)}, optional={"score": scores})
times = st.datetimes(timezones=st.just(UTC)).map(lambda time: time.isoformat(timespec="milliseconds"))
REQUIRED_FIELDS = {"id": texts, "label": st.sampled_from(LABELS), "model": texts}
OPTIONAL_FIELDS = {
    "score": scores,
    "confidence": scores,
    "subjects": st.lists(subjects, max_size=3),
    "created_at": times,
}
OPTIONAL_FIELDS |= {"lang": texts, "topic": texts, "text": texts, "timestamp": longs, "repost_of": texts}
OPTIONAL_FIELDS |= {"partition": st.integers(0, 2**31), "offset": st.integers(0, 2**63 - 1)}
OPTIONAL_FIELDS |= {"fields": st.dictionaries(texts, st.none() | texts | st.lists(longs, max_size=2), max_size=2)}
encode_json = json.JSONEncoder(separators=(",", ":")).encode


@given(st.lists(st.fixed_dictionaries(REQUIRED_FIELDS, optional=OPTIONAL_FIELDS), max_size=20))
def test_encoding_matches_fastavro_and_round_trips(events):
    assert REQUIRED_FIELDS.keys() | OPTIONAL_FIELDS.keys() == Event.model_fields.keys()
    lines = np.frombuffer("".join(f"{encode_json(event)}\n" for event in events).encode(), np.uint8)
    encoder = AvroEventEncoder(7)
    decode = build_decoder(json.dumps(build_avro_schema()), {})
    for event, value in zip(events, encoder.encode_events(BinaryColumn(lines, None, None)).to_list(), strict=True):
        converters = {"created_at": datetime.fromisoformat, "fields": encode_json}
        avro_event = event | {name: convert(event[name]) for name, convert in converters.items() if name in event}
        assert value == encode_schema_prefix(7) + encode_avro(build_avro_schema(), avro_event)
        assert parse_event(to_json_event(decode(value[5:]))) == parse_event(encode_json(event))


@pytest.mark.parametrize("schema_path", sorted(Path(__file__).parent.glob("event-*.avsc")), ids=lambda path: path.name)
def test_schema_is_fully_compatible_with_released_schemas(schema_path):
    current = avro.schema.parse(json.dumps(build_avro_schema()))
    released = avro.schema.parse(schema_path.read_text())
    for reader, writer in ((current, released), (released, current)):
        result = ReaderWriterCompatibilityChecker().get_compatibility(reader, writer)
        assert result.compatibility is SchemaCompatibilityType.compatible, result.messages


@pytest.mark.parametrize("schema_path", sorted(Path(__file__).parent.glob("event-*.avsc")), ids=lambda path: path.name)
def test_events_with_released_schemas_are_readable(schema_path):
    event = {"id": "1", "label": "unknown", "model": "m", "topic": "posts", "partition": 0, "offset": 3, "text": "x"}
    value = encode_avro(json.loads(schema_path.read_text()), event)
    assert json.loads(to_json_event(build_decoder(schema_path.read_text(), {})(value))) == event
    assert find_pipeline_output_rows(RecordContents.from_lists([encode_schema_prefix(1) + value])) == [0]


def test_avro_events_are_detected_as_pipeline_output():
    unscored = {"label": "unknown", "model": "m", "topic": "posts", "partition": 0, "offset": 10**6}
    scored = unscored | {
        "label": "neutral",
        "score": 0.1,
        "confidence": 0.9,
        "model": "org/name@main",
        "topic": "t" * 249,
    }
    events = [event | {"id": "é" * size} for event in (unscored, scored) for size in (1, 31, 32, 1024)]
    similar_messages = [
        encode_avro(
            build_record_schema("Labelled", id="string", label="string", text="string"),
            scored | {"id": "1", "text": text},
        )
        for text in ("", "a text that is long enough")
    ]
    values = [
        encode_schema_prefix(1) + body
        for body in (*(encode_avro(build_avro_schema(), event) for event in events), *similar_messages)
    ]
    contents = RecordContents.from_lists([*values, None, encode_schema_prefix(1) + b"\xff" * 30])
    assert find_pipeline_output_rows(contents) == list(range(len(events)))
