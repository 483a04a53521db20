"""Schemas and responses as Confluent's registry, Kafka Connect, Karapace and Redpanda produce them."""

import base64
import json
from decimal import Decimal
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

from moodwire.config.inference import ParsingSettings
from moodwire.config.kafka import SchemaRegistrySettings
from moodwire.errors import UnreachableError
from moodwire.kafka.codec.records import RecordContents
from moodwire.schema_registry import decoding
from moodwire.schema_registry.decoding import BlockingDeserializer
from tests.support.registries import encode_avro, encode_schema_prefix, to_guid_prefix
from tests.support.schemas import POST_SCHEMA, build_record_schema

CASES = json.loads(Path(__file__).with_name("registry-schemas.json").read_text())
PROTO3 = 'syntax = "proto3";'
GOOD_TEXT = b"\n\4good"  # Field 1 of a Protobuf message.
TAGS_ENTRY = "message TagsEntry { option map_entry = true; string key = 1; string value = 2; }"
REVIEW = "message Review { string text = 1; }"
REDPANDA_FORBIDDEN = (403, {"error_code": 403, "message": "Forbidden (missing required ACLs)"})


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["case"])
def test_registry_rendered_schema_decodes(registry, decode, case):
    (message,) = decode(registry.add_schema(case["schema"], case["schemaType"]) + bytes.fromhex(case["payload_hex"]))
    assert message["text"] == "good"


@pytest.mark.parametrize("is_referenced", [False, True])
def test_explicit_map_entry_decodes_as_map(registry, decode, is_referenced):
    text = f"{PROTO3} message Post {{ option map_entry = false; repeated .Post.TagsEntry tags = 1; {TAGS_ENTRY} }}"
    prefix = registry.add_schema(text, "PROTOBUF")
    body = b"\n\6\n\1k\x12\1v"
    expected = {"tags": {"k": "v"}}
    if is_referenced:
        text = f'{PROTO3} import "post.proto"; message Envelope {{ Post post = 1; }}'
        prefix = registry.add_schema(text, "PROTOBUF", {"post.proto": prefix})
        body = b"\n\x08" + body
        expected = {"post": expected}
    assert decode(prefix + b"\0" + body) == [expected]


@pytest.mark.parametrize("package", ["shop", "io.confluent.shop"])
def test_connect_options_need_no_import_in_any_package(registry, decode, package):
    text = f"""{PROTO3} package {package};
        import "confluent/type/decimal.proto";
        message Value {{
          option (confluent.message_meta) = {{doc: "A row"}};
          confluent.type.Decimal price = 1 [(confluent.field_meta) = {{params: [{{key: "scale", value: "2"}}]}}];
        }} // No newline follows."""
    assert decode(registry.add_schema(text, "PROTOBUF") + b"\0\n\6\n\2\x04\xce\x18\2") == [{"price": 12.3}]


@pytest.mark.parametrize(
    ("members", "index"),
    [
        (f"map<string, string> tags = 1; {REVIEW} message Other {{}}", 0),
        (f"message Other {{}} map<string, string> a = 1; map<string, string> b = 2; {REVIEW} message Last {{}}", 1),
        (f"repeated TagsEntry tags = 1; {TAGS_ENTRY} {REVIEW} message Other {{}}", 1),
        (f"map<string, string> tags = 1; {REVIEW}", 1),
    ],
    ids=["after a map", "after two maps", "after an explicit entry", "descriptor index past the declared messages"],
)
def test_nested_message_index(registry, decode, members, index):
    prefix = registry.add_schema(f"{PROTO3} package shop; message Outer {{ {members} }}", "PROTOBUF")
    assert decode(prefix + bytes([4, 0, 2 * index]) + GOOD_TEXT) == [{"text": "good"}]


def test_message_index_counts_map_entries_of_a_descriptor(registry, decode):
    def build_string_fields(*names):
        string = {"type": FieldDescriptorProto.TYPE_STRING, "label": FieldDescriptorProto.LABEL_OPTIONAL}
        return [{"name": name, "number": number, **string} for number, name in enumerate(names, 1)]

    entry = {"name": "TagsEntry", "field": build_string_fields("key", "value"), "options": {"map_entry": True}}
    nested_types = [entry, {"name": "Review", "field": build_string_fields("text")}, {"name": "Other"}]
    tags = {"name": "tags", "number": 1, "label": FieldDescriptorProto.LABEL_REPEATED, "type_name": ".Outer.TagsEntry"}
    file = FileDescriptorProto(message_type=[{"name": "Outer", "field": [tags], "nested_type": nested_types}])
    prefix = registry.add_schema(base64.b64encode(file.SerializeToString()).decode(), "PROTOBUF")
    assert decode(prefix + b"\4\0\2" + GOOD_TEXT) == [{"text": "good"}]


@pytest.mark.parametrize(
    "attributes",
    [
        {"type": "bytes", "precision": 64, "scale": 127},
        {"type": "bytes", "precision": 38, "scale": -127},
        {"type": "bytes", "precision": 0},
        {"type": "bytes", "scale": 2},
        {"type": "fixed", "name": "Amount", "size": 2, "precision": 20},
    ],
    ids=str,
)
def test_invalid_decimal_decodes_as_underlying_type(registry, decode, attributes):
    price = {"type": "bytes", "logicalType": "decimal", "precision": 5, "scale": 2}
    prefix = registry.add_schema(
        build_record_schema("Row", amount=attributes | {"logicalType": "decimal"}, price=price)
    )
    amount = b"\x04\xce" if attributes["type"] == "fixed" else b"\4\x04\xce"
    assert decode(prefix + amount + b"\4\x04\xce") == [{"amount": "BM4=", "price": 12.3}]


@pytest.mark.parametrize(
    ("base_type", "logical_type", "value"),
    [
        ("long", "timestamp-millis", 2**63 - 1),
        ("long", "timestamp-micros", -(2**63)),
        ("long", "local-timestamp-millis", 2**63 - 1),
        ("long", "local-timestamp-micros", 2**63 - 1),
        ("int", "date", -(2**31)),
        ("int", "time-millis", 86_400_000),
        ("long", "time-micros", 86_400_000_000),
    ],
)
def test_out_of_range_time_does_not_affect_other_fields(registry, decode, base_type, logical_type, value):
    schema = build_record_schema(
        "Row",
        price={"type": "bytes", "logicalType": "decimal", "precision": 5, "scale": 2},
        expires=["null", {"type": base_type, "logicalType": logical_type}],
        created_at={"type": "long", "logicalType": "timestamp-millis"},
    )
    payload = encode_avro(schema, {"price": Decimal("12.30"), "expires": value, "created_at": 1000})
    expected = {"price": 12.3, "expires": value, "created_at": "1970-01-01T00:00:01Z"}
    assert decode(registry.add_schema(schema) + payload) == [expected]


class ParsingRegistrySettings(ParsingSettings, SchemaRegistrySettings):
    pass


@pytest.mark.parametrize(
    ("syntax", "id_field", "id_path", "explicit_zero_id"),
    [
        ("proto3", "int64 id = 2", None, None),
        ("proto3", "uint32 reviewId = 2", None, None),
        ("proto3", "double id = 2", None, None),
        ("proto3", "int64 ticket = 2", "ticket", None),
        ("proto3", "optional int64 id = 2", None, 0),
        ("proto2", "optional int64 id = 2 [default = -1]", None, 0),
    ],
)
def test_unset_protobuf_id_is_absent(registry, syntax, id_field, id_path, explicit_zero_id):
    label = "optional" if syntax == "proto2" else ""
    text = f'syntax = "{syntax}"; message Post {{ {label} string text = 1; {id_field}; {label} int32 likes = 3; }}'
    prefix = registry.add_schema(text, "PROTOBUF") + b"\0" + GOOD_TEXT + b"\x18\0"
    id_values = (
        [b"\x11" + bytes(8), b"\x11" + bytes(6) + b"\x1c\x40"] if "double" in id_field else [b"\x10\0", b"\x10\7"]
    )
    settings = ParsingRegistrySettings(schema_registry_url=registry.url, id_path=id_path)
    values, _ = BlockingDeserializer(settings).decode_records(
        RecordContents.from_lists([prefix + value for value in (b"", *id_values)]), ["posts"] * 3
    )
    assert settings.create_parser().parse_batch(values).ids == [None, explicit_zero_id, 7]
    assert json.loads(values[0])["likes"] == 0


def test_forbidden_id_is_unknown_if_credentials_can_list_subjects(registry, decode):
    registry.not_found_response = REDPANDA_FORBIDDEN
    registry.documents["/subjects"] = ["reviews-value"]
    post = {"id": "1", "text": "good"}
    rejection, message = decode(
        encode_schema_prefix(99) + b"\0", registry.add_schema(POST_SCHEMA) + encode_avro(POST_SCHEMA, post)
    )
    assert rejection.reason == "unknown_schema"
    assert "HTTP 403" in rejection.detail
    assert message == post


def test_guid_is_unknown_in_registry_with_acls_and_no_guid_endpoint(registry, decode, monkeypatch):
    class Responses(dict):
        def get(self, path):
            registry.not_found_response = (404, {"error_code": 404}) if "/guids/" in path else REDPANDA_FORBIDDEN
            return super().get(path)

    monkeypatch.setattr(decoding, "REGISTRY_TIMEOUT_SECONDS", 0.1)
    registry.documents = Responses({"/subjects": ["reviews-value"]})
    assert decode(to_guid_prefix(encode_schema_prefix(99)) + b"\0")[0].reason == "unknown_schema"


@pytest.mark.parametrize(
    ("response", "subjects"),
    [(REDPANDA_FORBIDDEN, None), (REDPANDA_FORBIDDEN, []), ((403, {"error_code": 40301}), ["other-value"])],
    ids=["listing is forbidden", "no subject is visible", "Confluent denies an existing subject"],
)
def test_missing_permission_is_not_an_unknown_id(registry, decode, monkeypatch, response, subjects):
    monkeypatch.setattr(decoding, "REGISTRY_TIMEOUT_SECONDS", 0.1)
    registry.not_found_response = response
    if subjects is not None:
        registry.documents["/subjects"] = json.dumps(subjects).encode()
    with pytest.raises(UnreachableError, match="HTTP 403"):
        decode(encode_schema_prefix(1) + b"\0")


def test_reference_resolves_in_context_of_referring_schema(registry, decode):
    references = [{"name": "Post", "subject": "post", "version": 1}]
    registry.documents |= {
        "/schemas/ids/1": {"schema": '"Post"', "subject": ":.eu:reviews-value", "references": references},
        "/subjects/post/versions/1?deleted=true": {"schema": json.dumps(build_record_schema("Post", other="string"))},
        "/subjects/%3A.eu%3Apost/versions/1?deleted=true": {
            "schema": json.dumps(build_record_schema("Post", text="string"))
        },
    }
    assert decode(encode_schema_prefix(1) + b"\x08good") == [{"text": "good"}]
