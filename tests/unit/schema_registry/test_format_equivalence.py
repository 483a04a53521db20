"""Messages produce identical events in JSON, Avro and Protobuf, for randomly generated schemas."""

import json
from itertools import count
from unittest import mock

import pytest
from google.protobuf.json_format import ParseDict
from google.protobuf.message_factory import GetMessageClass
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from moodwire.inference.event_encoder import SourcePositions, encode_events
from moodwire.inference.scoring import score_parsed_batch
from moodwire.model import artifact
from moodwire.parsing.batch_parser import get_text_rows
from moodwire.parsing.field_paths import FieldPaths
from moodwire.parsing.parser import MessageParser
from moodwire.schema_registry import avro, protobuf
from moodwire.schema_registry.protobuf import compile_schema
from tests.support.pipeline import TEXTS
from tests.support.registries import encode_avro
from tests.support.schemas import build_record_schema

# A type specification is a scalar's name, ("optional", scalar), ("list", type), ("map", type), or a dict of fields.
SCALARS = {
    "string": ("string", st.text(max_size=8)),
    "long": ("int64", st.integers(-(2**63), 2**63 - 1)),
    "int": ("sint32", st.integers(-(2**31), 2**31 - 1)),
    "double": ("double", st.floats(allow_nan=False, allow_infinity=False).map(lambda number: number + 0.0)),
    "boolean": ("bool", st.booleans()),
}
PROTO_TYPE_TEMPLATES = {"one": "{}", "optional": "optional {}", "list": "repeated {}", "map": "map<string, {}>"}
scalars = st.sampled_from(list(SCALARS))


def generate_object_types(items):
    fields = items | st.tuples(st.just("optional"), scalars) | st.tuples(st.sampled_from(["list", "map"]), items)
    return st.dictionaries(st.sampled_from(["likes", "place", "author_name", "x1"]), fields, min_size=1, max_size=3)


def generate_values(type_spec):
    match type_spec:
        case str():
            return SCALARS[type_spec][1]
        case "optional", inner_type:
            return st.none() | generate_values(inner_type)
        case "list", inner_type:
            return st.lists(generate_values(inner_type), max_size=3)
        case "map", inner_type:
            return st.dictionaries(st.text(max_size=3), generate_values(inner_type), max_size=2)
    return st.fixed_dictionaries({name: generate_values(inner_type) for name, inner_type in type_spec.items()})


def build_avro_type(type_spec, name_counter):
    match type_spec:
        case str():
            return type_spec
        case "optional", inner_type:
            return ["null", inner_type]
        case "list", inner_type:
            return {"type": "array", "items": build_avro_type(inner_type, name_counter)}
        case "map", inner_type:
            return {"type": "map", "values": build_avro_type(inner_type, name_counter)}
    return build_record_schema(
        f"R{next(name_counter)}",
        **{name: build_avro_type(inner_type, name_counter) for name, inner_type in type_spec.items()},
    )


def format_proto_message(name, fields):
    lines = []
    for number, (field, type_spec) in enumerate(fields.items(), 1):
        cardinality, inner_type = type_spec if isinstance(type_spec, tuple) else ("one", type_spec)
        type_name = SCALARS[inner_type][0] if isinstance(inner_type, str) else f"{name}{number}"
        lines += [] if isinstance(inner_type, str) else [format_proto_message(type_name, inner_type)]
        type_template = PROTO_TYPE_TEMPLATES[cardinality]
        lines.append(f"{type_template.format(type_name)} {field} = {number};")
    return f"message {name} {{ {' '.join(lines)} }}"


@st.composite
def generate_feeds(draw):
    text_key = draw(st.sampled_from(["text", "body", "reviewText"]))
    id_key = draw(st.sampled_from(["id", "review_id"]))
    fields = {text_key: draw(st.sampled_from(["string", ("optional", "string")])), id_key: draw(scalars)}
    fields |= {
        "created_at": "long",
        "lang": ("optional", "string"),
        "more": draw(generate_object_types(st.recursive(scalars, generate_object_types, max_leaves=4))),
    }
    fields = dict(draw(st.permutations(list(fields.items()))))
    realistic_values = {
        text_key: st.sampled_from(TEXTS),
        "created_at": st.integers(10**12, 2 * 10**12),
        "lang": st.just("en"),
    }
    messages = [
        message | draw(st.fixed_dictionaries({}, optional=realistic_values))
        for message in draw(st.lists(generate_values(fields), min_size=3, max_size=8))
    ]
    messages[0][text_key] = TEXTS[0]
    for message in messages:  # In Protobuf, an id of 0 is unset.
        if not message[id_key]:
            message[id_key] = type(message[id_key])(1)
    if draw(st.booleans()):
        return {"op": "string", "after": fields}, [{"op": "c", "after": row} for row in messages], "after.more"
    return fields, messages, "more"


def compute_events(values, copy_path, model):
    batch = MessageParser(paths=FieldPaths(copy=(copy_path,))).parse_batch(values)
    encoded = encode_events(
        batch, score_parsed_batch(batch, model), SourcePositions.from_line_numbers(get_text_rows(batch)), True
    )
    return list(map(json.loads, encoded.to_list())), batch.skips, batch.rejections


@pytest.fixture(scope="module")
def model():
    return artifact.load_artifact("starter")


@settings(max_examples=20, phases=[Phase.generate])  # Each schema costs a run of the Protobuf compiler.
@given(generate_feeds())
def test_events_are_identical_in_all_encodings(model, feed):
    fields, messages, copy_path = feed
    schema = build_avro_type(fields, count())
    proto_text = f'syntax = "proto3"; {format_proto_message("M", fields)}'
    compiled_schema = compile_schema(proto_text, {})
    message_class = GetMessageClass(compiled_schema.file.message_types_by_name["M"])
    with mock.patch.object(protobuf, "compile_schema", return_value=compiled_schema):
        decode_avro = avro.build_decoder(json.dumps(schema), {})
        decode_protobuf = protobuf.build_decoder(proto_text, {})
    expected = compute_events([json.dumps(message).encode() for message in messages], copy_path, model)
    assert expected[0][0]["label"] == "positive"
    avro_payloads = [encode_avro(schema, message) for message in messages]
    assert compute_events(list(map(decode_avro, avro_payloads)), copy_path, model) == expected
    protobuf_payloads = [b"\0" + ParseDict(message, message_class()).SerializeToString() for message in messages]
    assert compute_events(list(map(decode_protobuf, protobuf_payloads)), copy_path, model) == expected
