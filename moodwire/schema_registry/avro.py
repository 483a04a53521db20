"""Decodes Avro records to JSON.

A record is checked against the limits in limits.py first, unless its schema and size show that it cannot exceed them.
"""

import math
from collections.abc import Callable
from functools import partial
from io import BytesIO
from typing import Any

import msgspec
from fastavro import parse_schema, schemaless_reader
from fastavro.read import LOGICAL_READERS
from fastavro.schema import SchemaParseException

from moodwire.schema_registry.limits import (
    BASE_SIZE_BUDGET,
    MAX_DEPTH,
    SIZE_BUDGET_PER_BYTE,
    SMALL_RECORD_BYTES,
    VALUE_OVERHEAD_BYTES,
    DecodedSizeBudget,
)

type NamedAvroTypes = dict[str, Any]  # Schemas by full name, as fastavro parses them.

_FIXED_WIDTHS = {"null": 0, "boolean": 1, "float": 4, "double": 8}
_RECORD_TYPES = ("record", "error")
_ELEMENT_ATTRIBUTES = {"array": "items", "map": "values"}
_DECODING_ATTRIBUTES = {
    "type",
    "name",
    "namespace",
    "fields",
    "items",
    "values",
    "symbols",
    "size",
    "precision",
    "scale",
}
_TIME_TYPES = {  # Each logical type's underlying type.
    **dict.fromkeys(["date", "time-millis"], "int"),
    **dict.fromkeys(["time-micros", "timestamp-millis", "timestamp-micros"], "long"),
    **dict.fromkeys(["local-timestamp-millis", "local-timestamp-micros"], "long"),
}
_LENIENT_PREFIX = "moodwire-lenient-"
_encode_json = msgspec.json.Encoder(decimal_format="number").encode


def _read_time_or_number(read_time: Callable[..., Any], number: int, *schemas: Any) -> Any:
    """Return `number` itself if it is outside the range of Python's time types, as PostgreSQL's "infinity" is."""
    try:
        return read_time(number, *schemas)
    except OverflowError, ValueError:
        return number


# Registered under new names, so that other users of fastavro in this process are unaffected.
LOGICAL_READERS.update({
    f"{base_type}-{_LENIENT_PREFIX}{name}": partial(_read_time_or_number, LOGICAL_READERS[f"{base_type}-{name}"])
    for name, base_type in _TIME_TYPES.items()
})  # fmt: skip


def build_decoder(schema_text: str, references: dict[str, str]) -> Callable[[bytes], bytes]:
    """Return a function that decodes a payload to JSON. A top-level string or bytes value is returned as it is.

    Args:
        schema_text: The writer's schema.
        references: The text of each referenced schema by name, with dependencies first.
    """
    schema_texts = [*references.values(), schema_text]
    schema, named_types = _parse_schemas(schema_texts, "")
    lenient_schema, _ = _parse_schemas(schema_texts, _LENIENT_PREFIX)
    if schema["fields"][0]["type"] in ("bytes", {"type": "bytes"}):  # Confluent's serializers write these unencoded.
        return bytes
    max_unchecked_bytes = SMALL_RECORD_BYTES if is_always_within_limits(schema, named_types) else -1

    def decode_payload(payload: bytes) -> bytes:
        if len(payload) > max_unchecked_bytes:
            check_decoded_size(DecodedSizeBudget(payload), schema, named_types, depth=-1)  # -1 excludes the wrapper.
        stream = BytesIO(payload)
        try:
            wrapper: Any = schemaless_reader(stream, schema)
        except OverflowError, ValueError:  # Only on failure, since the lenient readers cost a Python call per value.
            stream.seek(0)
            wrapper = schemaless_reader(stream, lenient_schema)
        if stream.tell() < len(payload):
            raise ValueError("the payload has trailing bytes")
        value = wrapper["value"]
        return value.encode() if type(value) is str else _encode_json(value)

    return decode_payload


def _parse_schemas(schema_texts: list[str], time_type_prefix: str) -> tuple[Any, NamedAvroTypes]:
    """Parse the last schema, which may use the names of the others, as the only field of a wrapper record.

    The wrapper does not change the encoding. Without it, fastavro would parse a top-level union again for each value.
    """
    named_types: NamedAvroTypes = {}
    *references, schema = (_simplify_schema(msgspec.json.decode(text), time_type_prefix) for text in schema_texts)
    for reference in references:
        parse_schema(reference, named_types)
    wrapper = {"type": "record", "name": "_MoodwireHolder", "fields": [{"name": "value", "type": schema}]}
    return parse_schema(wrapper, named_types), named_types


def _simplify_schema(schema: Any, time_type_prefix: str) -> Any:
    """Retain only the attributes that decoding needs. Registries accept mistyped defaults, and fastavro does not."""
    if isinstance(schema, list):
        return [_simplify_schema(item, time_type_prefix) for item in schema]
    if not isinstance(schema, dict):
        return schema
    simplified = {
        key: _simplify_schema(value, time_type_prefix) for key, value in schema.items() if key in _DECODING_ATTRIBUTES
    }
    logical_type = str(schema.get("logicalType"))
    if logical_type in _TIME_TYPES:
        simplified["logicalType"] = time_type_prefix + logical_type
    elif logical_type == "decimal" and _is_valid_decimal(schema):
        simplified["logicalType"] = logical_type
    return simplified


def _is_valid_decimal(schema: dict[str, Any]) -> bool:
    # The Avro specification reads an invalid logical type as its underlying type, whereas fastavro raises.
    try:
        return schema.get("type") in ("bytes", "fixed") and bool(parse_schema(schema))
    except SchemaParseException:
        return False


def is_always_within_limits(schema: Any, named_types: NamedAvroTypes) -> bool:
    """Return whether no record of `schema` can exceed MAX_DEPTH or the size budget for its encoded length."""
    cache: dict[tuple[str, int], float] = {}

    def compute_max_excess(subschema: Any, depth: int) -> float:
        """Return the maximum of a value's decoded size minus SIZE_BUDGET_PER_BYTE times its encoded size."""
        if depth > MAX_DEPTH:  # Every recursive schema reaches this depth.
            return math.inf
        if isinstance(subschema, list):
            return max((compute_max_excess(branch, depth) for branch in subschema), default=0) - SIZE_BUDGET_PER_BYTE
        type_name = subschema if isinstance(subschema, str) else subschema["type"]
        if type_name in named_types:
            if (type_name, depth) not in cache:
                cache[type_name, depth] = compute_max_excess(named_types[type_name], depth)
            return cache[type_name, depth]
        if type_name in _RECORD_TYPES:
            return VALUE_OVERHEAD_BYTES + sum(
                len(field["name"]) + compute_max_excess(field["type"], depth + 1) for field in subschema["fields"]
            )
        element_attribute = _ELEMENT_ATTRIBUTES.get(type_name)
        if element_attribute and compute_max_excess(subschema[element_attribute], depth + 1) > 0:
            return math.inf
        min_encoded_bytes = min(subschema["size"], 1) if type_name == "fixed" else _FIXED_WIDTHS.get(type_name, 1)
        max_symbol_length = max(map(len, subschema["symbols"]), default=0) if type_name == "enum" else 0
        return float(VALUE_OVERHEAD_BYTES + max_symbol_length - SIZE_BUDGET_PER_BYTE * min_encoded_bytes)

    return compute_max_excess(schema, 0) <= BASE_SIZE_BUDGET


def check_decoded_size(budget: DecodedSizeBudget, schema: Any, named_types: NamedAvroTypes, depth: int = 0) -> None:
    """Advance `budget` past one value of `schema` at `depth`, and deduct the value's decoded size."""
    if isinstance(schema, list):
        schema = schema[budget.read_zigzag()]
    type_name = schema if isinstance(schema, str) else schema["type"]
    if type_name in named_types:
        schema = named_types[type_name]
        type_name = schema["type"]
    budget.consume_budget(VALUE_OVERHEAD_BYTES, depth)
    if type_name in _FIXED_WIDTHS:
        budget.skip_bytes(_FIXED_WIDTHS[type_name])
    elif type_name in ("int", "long"):
        budget.read_varint()
    elif type_name in _RECORD_TYPES:
        for field in schema["fields"]:
            budget.consume_budget(len(field["name"]), depth)
            check_decoded_size(budget, field["type"], named_types, depth + 1)
    elif type_name in _ELEMENT_ATTRIBUTES:
        while element_count := budget.read_zigzag():
            if element_count < 0:  # A negative count is followed by the block's size in bytes.
                budget.read_varint()
            for _ in range(abs(element_count)):
                if type_name == "map":
                    budget.skip_bytes(budget.read_zigzag())
                check_decoded_size(budget, schema[_ELEMENT_ATTRIBUTES[type_name]], named_types, depth + 1)
    elif type_name == "enum":
        budget.consume_budget(len(schema["symbols"][budget.read_zigzag()]), depth)
    else:
        size = schema["size"] if type_name == "fixed" else budget.read_zigzag()
        budget.skip_bytes(size)
        if isinstance(schema, dict) and schema.get("logicalType") == "decimal":  # Its conversion takes quadratic time.
            budget.consume_budget(size**2 // SIZE_BUDGET_PER_BYTE, depth)
