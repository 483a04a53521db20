import base64
import tracemalloc
import uuid
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
from google.protobuf.json_format import ParseDict
from google.protobuf.message_factory import GetMessageClass
from hypothesis import given
from hypothesis import strategies as st

from moodwire.config.kafka import SchemaRegistrySettings
from moodwire.kafka.codec.records import RecordContents
from moodwire.parsing.parser import MessageParser
from moodwire.schema_registry import avro, limits, protobuf
from moodwire.schema_registry.decoding import BlockingDeserializer
from moodwire.schema_registry.protobuf import compile_schema
from tests.support.registries import encode_avro, encode_schema_prefix, to_guid_prefix
from tests.support.schemas import POST_SCHEMA, build_record_schema

POST = {"id": "7", "text": "héllo"}
POST_PROTO = 'syntax = "proto3"; message Post { string id = 1; string text = 2; }'
PROTOBUF_POST = b"\n\x017\x12\x06h\xc3\xa9llo"


def encode_long(number):
    return encode_avro("long", number)


def test_schema_id_or_guid_in_prefix_or_header(registry, decode):
    schemas = [
        (registry.add_schema(POST_SCHEMA), b"", encode_avro(POST_SCHEMA, POST)),
        (registry.add_schema(POST_PROTO, "PROTOBUF"), b"\0", PROTOBUF_POST),
        (registry.add_schema({"type": "object"}, "JSON"), b"", b'{"id": "7", "text": "h\\u00e9llo"}'),
    ]
    values = [b'{"id": "7", "text": "h\\u00e9llo"}']
    headers = [[]]
    for id_prefix, indexes, body in schemas:
        for prefix in (id_prefix, to_guid_prefix(id_prefix)):
            values += [prefix + indexes + body, body]
            headers += [
                [],
                [
                    (b"__value_schema_id", encode_schema_prefix(99)),
                    (b"__value_schema_id", prefix + indexes),
                    (b"a", None),
                ],
            ]
    assert decode(*values, headers=headers) == [POST] * 13
    assert decode(None, b"", headers=[headers[2], []]) == [None, b""]


def test_avro_references_and_top_level_union(registry, decode):
    author = build_record_schema("shop.Author", name="string")
    review = build_record_schema("shop.Review", text="string", by="shop.Author", editor=["null", "shop.Author"])
    references = {"shop.Review": registry.add_schema(review, references={"shop.Author": registry.add_schema(author)})}
    union = registry.add_schema(
        ["shop.Review", "Post"], references=references | {"Post": registry.add_schema(POST_SCHEMA)}
    )
    assert decode(union + b"\0\4ok\2a\2\2b", union + b"\2" + encode_avro(POST_SCHEMA, POST)) == [
        {"text": "ok", "by": {"name": "a"}, "editor": {"name": "b"}},
        POST,
    ]


def test_avro_logical_types(registry, decode):
    def build_logical_type(base_type, name, **attributes):
        return {"type": base_type, "logicalType": name, **attributes}

    timestamp = datetime(1969, 3, 9, 14, 22, 5, tzinfo=UTC)
    row_id = uuid.uuid4()
    schema = build_record_schema(
        "Row",
        millis=build_logical_type("long", "timestamp-millis"),
        micros=["null", build_logical_type("long", "timestamp-micros")],
        day=build_logical_type("int", "date"),
        price=build_logical_type("bytes", "decimal", precision=5, scale=2),
        id=build_logical_type("string", "uuid"),
        raw="bytes",
        not_a_number="double",
    )
    row = {"millis": timestamp, "micros": timestamp, "day": date(2021, 3, 9), "price": Decimal("4.50"), "id": row_id}
    row |= {"raw": b"\xff", "not_a_number": float("nan")}
    prefix = registry.add_schema(schema)
    in_range, out_of_range = decode(
        prefix + encode_avro(schema, row), prefix + encode_avro(schema, row | {"millis": 2**63 - 1})
    )
    time = "1969-03-09T14:22:05Z"
    assert list(in_range.values()) == [time, time, "2021-03-09", 4.5, str(row_id), "/w==", None]
    assert out_of_range["millis"] == 2**63 - 1


def test_mistyped_avro_default_is_ignored(registry, decode):
    schema = POST_SCHEMA | {"fields": [field | {"default": None} for field in POST_SCHEMA["fields"]]}
    assert decode(registry.add_schema(schema) + encode_avro(POST_SCHEMA, POST)) == [POST]


def test_top_level_avro_string_or_bytes_is_passed_through(registry, decode):
    text = b'{"text": "hi"}'
    values = (
        registry.add_schema('"string"') + encode_avro("string", text.decode()),
        registry.add_schema('"bytes"') + text,
    )
    assert decode(*values) == [{"text": "hi"}] * 2


def test_protobuf_references_nested_types_and_well_known_types(registry, decode):
    author = 'syntax = "proto3"; package shop; message Author { string name = 1; }'
    text = """syntax = "proto3";
        import "shop/author.proto"; import "google/protobuf/timestamp.proto"; import "google/protobuf/wrappers.proto";
        import "google/protobuf/struct.proto"; import "google/type/date.proto";
        import "confluent/meta.proto"; import "confluent/type/decimal.proto";
        message Zebra {}
        message Outer {
          message Other {}
          message Review {
            enum Kind { PLAIN = 0; PAID = 1; }
            int64 review_id = 1 [(confluent.field_meta) = {doc: "The key"}];
            google.protobuf.StringValue text = 2;
            google.protobuf.Timestamp created_at = 3;
            repeated shop.Author by = 4;
            map<bool, Kind> kinds = 5;
            Kind kind = 6;
            oneof source { string app = 7; string site = 8; }
            google.type.Date day = 9;
            confluent.type.Decimal price = 10;
            google.protobuf.Struct extra = 11;
          }
        }"""
    file = compile_schema(text, {"shop/author.proto": author}).file
    message_class = GetMessageClass(file.pool.FindMessageTypeByName("Outer.Review"))
    fields = {"review_id": 2**60, "text": "ok", "created_at": "2021-03-09T14:22:05.250000Z", "by": [{"name": "a"}]}
    fields |= {"kinds": {"true": "PAID"}, "kind": "PAID", "site": "x", "extra": {"a": [1, None]}}
    converted_fields = {"day": {"year": 2021, "month": 3, "day": 9}, "price": {"value": "AcI=", "scale": 2}}
    body = ParseDict(fields | converted_fields, message_class()).SerializeToString()
    text_prefix = registry.add_schema(text, "PROTOBUF", {"shop/author.proto": registry.add_schema(author, "PROTOBUF")})
    descriptor = base64.b64encode(file.serialized_pb).decode()
    descriptor_prefix = registry.add_schema(
        descriptor, "PROTOBUF", {"shop/author.proto": registry.add_schema(author, "PROTOBUF")}
    )
    from_text, from_descriptor, empty = decode(
        text_prefix + b"\4\2\2" + body, descriptor_prefix + b"\4\2\2" + body, text_prefix + b"\4\2\2"
    )
    assert from_text == from_descriptor == fields | {"day": "2021-03-09", "price": 4.5}
    unset = dict.fromkeys(["text", "created_at", "day", "price", "extra"])
    assert empty == unset | {"review_id": None, "by": [], "kinds": {}, "kind": "PLAIN"}


def test_debezium_avro_parses_with_default_options():
    row = build_record_schema("Value", id="int", body=["null", "string"], created_at="long")
    envelope = build_record_schema(
        "Envelope", before=["null", row], after=["null", "Value"], source=build_record_schema("S", db="string")
    )
    envelope["fields"].append({"name": "op", "type": "string"})
    after = {"id": 3, "body": "Lovely", "created_at": 1615299725000000}
    changes = [{"after": after, "op": "c"}, {"before": after, "op": "d"}]
    decoder = avro.build_decoder(str(envelope).replace("'", '"'), {})
    batch = MessageParser().parse_batch(
        [decoder(encode_avro(envelope, change | {"source": {"db": "a"}})) for change in changes]
    )
    assert (batch.texts, batch.ids, batch.created_at) == (["Lovely"], [3], ["2021-03-09T14:22:05Z"])
    assert batch.skips == {1: "deleted"}


def test_schema_mismatch_rejects_only_its_record(registry, decode):
    avro_prefix = registry.add_schema(POST_SCHEMA)
    protobuf_prefix = registry.add_schema(POST_PROTO, "PROTOBUF")
    valid_value = avro_prefix + encode_avro(POST_SCHEMA, POST)
    invalid_values = [
        valid_value[:-1],
        valid_value + b"x",
        avro_prefix,
        avro_prefix + b"\0\2\xff",
        avro_prefix + b"\0" + encode_long(2**60) + b"secret",
    ]
    invalid_values += [avro_prefix + b"\0" + encode_long(-1) + b"secret"]
    invalid_values += [
        protobuf_prefix + payload
        for payload in (b"", b"\0\x12\x09secret", b"\2\2", b"\2\1", b"\0\x12\1\xff", b"\0\x48\1")
    ]
    *rejections, last = decode(*invalid_values, valid_value)
    assert [rejection.reason for rejection in rejections] == ["schema_mismatch"] * len(invalid_values)
    assert last == POST
    assert "secret" not in str(rejections)


def test_oversized_record_is_not_decoded(registry):
    value = registry.add_schema(POST_SCHEMA) + encode_avro(POST_SCHEMA, {"id": "1", "text": "a" * 2**20})
    decoded, _ = BlockingDeserializer(SchemaRegistrySettings(schema_registry_url=registry.url)).decode_records(
        RecordContents.from_lists([value]), ["posts"]
    )
    assert MessageParser().parse_batch(decoded).rejections[0].reason == "too_large"


def test_unusable_schema_rejection_names_cause(registry, decode, tmp_path):
    traversal_path = f"../../../../../../..{tmp_path}/escaped.proto"
    prefixes = [
        encode_schema_prefix(404),
        registry.add_schema({"type": "nonsense"}),
        registry.add_schema("message {", "PROTOBUF"),
        registry.add_schema("<a/>", "XSD"),
        registry.add_schema(POST_SCHEMA, references={"gone": encode_schema_prefix(404)}),
        registry.add_schema(
            f'import "{traversal_path}";', "PROTOBUF", {traversal_path: registry.add_schema(POST_PROTO, "PROTOBUF")}
        ),
    ]
    rejections = decode(*(prefix + b"\0" for prefix in prefixes))
    assert {rejection.reason for rejection in rejections} == {"unknown_schema"}
    assert not list(tmp_path.iterdir())
    assert rejections[0].detail == "schema id 404 is not in the registry"
    for row, expected in [(1, "compiled"), (2, "compiled"), (4, "refers to")]:
        assert expected in rejections[row].detail


def build_exponential_schema(levels):
    """Return a schema whose records have 2**levels nulls and an empty encoding."""
    inner = "null" if levels == 1 else build_exponential_schema(levels - 1)
    return build_record_schema(f"R{levels}", a=inner, b="null" if levels == 1 else f"R{levels - 1}")


WIDE_PROTO = "message A { repeated A a = 900; " + "".join(f"optional string f{n} = {n};" for n in range(1, 900)) + "}"
NODE_SCHEMA = build_record_schema("Node", next=["null", "Node"])


@pytest.mark.parametrize(
    ("schema", "schema_type", "payload", "reason"),
    [
        ({"type": "array", "items": "null"}, None, encode_long(2**40) + b"\0", "too_large"),
        ({"type": "array", "items": build_record_schema("Empty")}, None, encode_long(-(2**40)) + b"\0\0", "too_large"),
        (
            {"type": "array", "items": build_record_schema("One", a="boolean")},
            None,
            encode_long(10**6) + bytes(10**6 + 1),
            "too_large",
        ),
        (build_exponential_schema(60), None, b"", "too_large"),
        (
            {"type": "bytes", "logicalType": "decimal", "precision": 9},
            None,
            encode_long(10**6) + b"a" * 10**6,
            "too_large",
        ),
        (NODE_SCHEMA, None, b"\2" * 500_000 + b"\0", "too_deep"),
        (build_record_schema("Loop", again="Loop"), None, b"", "too_deep"),
        (WIDE_PROTO, "PROTOBUF", b"\0" + b"\xa2\x38\0" * 3000, "too_large"),
        ('syntax="proto3"; message A {A a = 1;}', "PROTOBUF", b"\0" + b"\n\x7f" * 200, "too_deep"),
    ],
    ids=[
        "nulls",
        "empty records",
        "many",
        "exponential",
        "decimal",
        "deep",
        "recursive",
        "wide messages",
        "deep messages",
    ],
)
def test_limits_are_checked_before_allocation(registry, decode, schema, schema_type, payload, reason):
    prefix = registry.add_schema(schema, schema_type)
    decode(prefix + b"\xff")
    tracemalloc.start()
    try:
        (rejection,) = decode(prefix + payload)
        assert rejection.reason == reason
        assert tracemalloc.get_traced_memory()[1] < 8 * 2**20
    finally:
        tracemalloc.stop()


def test_large_and_deep_records_within_limits_decode(registry, decode):
    text = "a" * 900_000
    tree_proto = 'syntax="proto3"; message A {repeated A a = 1; string text = 2; repeated int32 n = 3;}'
    nested, long_text, branches = decode(
        registry.add_schema(NODE_SCHEMA) + b"\2" * (limits.MAX_DEPTH - 1) + b"\0",
        registry.add_schema(POST_SCHEMA) + encode_avro(POST_SCHEMA, {"id": "1", "text": text}),
        registry.add_schema(tree_proto, "PROTOBUF")
        + b"\0\n\0\x1a\2\1\2"
        + b"\x12"
        + encode_long(len(text) // 2)
        + text.encode(),
    )
    assert str(nested).count("next") == limits.MAX_DEPTH
    assert long_text["text"] == text
    assert branches == {"a": [{"a": [], "text": "", "n": []}], "text": text, "n": [1, 2]}


@pytest.fixture(scope="module")
def recursive_decoders():
    avro_schema = (
        '{"type":"record","name":"T","fields":[{"name":"a","type":{"type":"map","values":["null","T","string"]}}]}'
    )
    protobuf_schema = (
        "message T { repeated T a = 1; optional string b = 2; repeated group G = 3 { optional T c = 1; } }"
    )
    return avro.build_decoder(avro_schema, {}), protobuf.build_decoder(protobuf_schema, {})


@given(st.lists(st.sampled_from([0, 0, 1, 2, 2, 4, 10, 18, 27, 28, 97, 255]), max_size=40).map(bytes))
def test_arbitrary_payload_decodes_to_bounded_json_or_raises(recursive_decoders, payload):
    for decoder in recursive_decoders:
        try:
            decoded = decoder(payload)
        except Exception as error:
            assert not isinstance(error, MemoryError | RecursionError | TypeError | AttributeError)
        else:
            assert decoded.startswith(b'{"a":')
            assert len(decoded) < 20 + limits.SIZE_BUDGET_PER_BYTE * len(payload)
