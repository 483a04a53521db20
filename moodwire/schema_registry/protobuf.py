"""Compiles Protobuf schemas, and decodes Protobuf records to JSON.

The JSON has the field names of the .proto file, and 64-bit integers as numbers. A record is checked against the limits
in limits.py first, unless its schema and size show that it cannot exceed them.
"""

import base64
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import cache, lru_cache
from importlib.resources import files
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from google.protobuf.descriptor import Descriptor, FieldDescriptor, FileDescriptor
from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.json_format import MessageToDict
from google.protobuf.message_factory import GetMessageClass
from google.protobuf.unknown_fields import UnknownFieldSet
from google.type import date_pb2

from moodwire.errors import UnreachableError
from moodwire.parsing.field_aliases import get_field_role
from moodwire.schema_registry.limits import (
    BASE_SIZE_BUDGET,
    SIZE_BUDGET_PER_BYTE,
    SMALL_RECORD_BYTES,
    VALUE_OVERHEAD_BYTES,
    DecodedSizeBudget,
)

type ValueConverter = Callable[[Any], Any]  # Converts a Protobuf value to one that msgspec can encode.

_MAIN_FILE_NAME = "moodwire-main.proto"
_PROTOC_TIMEOUT_SECONDS = 60
# A relative path that cannot traverse out of its directory.
_SAFE_FILE_NAME = re.compile(r"(?:\w[\w.:@+ -]{0,200}/){0,20}\w[\w.:@+ -]{0,200}", re.ASCII)
_BASE64 = re.compile(r"[A-Za-z0-9+/]+=*")
# A registry expects its clients to provide these imports.
_BUILTIN_IMPORT_DIRECTORIES = {
    "google/protobuf": files("grpc_tools") / "_proto/google/protobuf",
    "google/type": Path(date_pb2.__file__).parent,
    "confluent": files(__package__) / "confluent",
}
_MAP_ENTRY_OPTION = re.compile(r"\boption\s+map_entry\s*=\s*(true|false)\s*;")
_MAP_ENTRY_MARKER = "MoodwireMapEntryMarker"
_CONFLUENT_NAME = re.compile(r"(?<![\w.])confluent\.(?:\w+_meta|type\.[A-Z]\w*)\b")
_META_OPTION = re.compile(r"\(\s*\.confluent\.\w+_meta\b")
_META_IMPORT = re.compile(r"""\bimport\s*(?:public\s*)?["'][\w./-]*confluent/meta\.proto["']""")

# Wire types.
_VARINT = 0
_LENGTH_DELIMITED = 2
_START_GROUP = 3
_END_GROUP = 4
_FIXED_WIDTH_BY_WIRE_TYPE = {1: 8, 5: 4}
_MIN_MESSAGE_BYTES = 2  # A nested message's tag and length.

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MAX_DECIMAL_BYTES = 1000
_encode_json = msgspec.json.Encoder(decimal_format="number").encode


class CompiledSchema(NamedTuple):
    """The descriptor of a schema's main file."""

    file: FileDescriptor
    generated_types: frozenset[str]  # Full names of the entry types that protoc generated for `map<>` fields.


def build_decoder(schema_text: str, references: dict[str, str], id_path: str | None = None) -> Callable[[bytes], bytes]:
    """Return a function that decodes a payload to JSON.

    A payload starts with the indexes of its message type in the file. A single zero byte selects the first type.

    Args:
        schema_text: See `compile_schema`.
        references: See `compile_schema`.
        id_path: The configured path of a message's id. An unset id field decodes as null. That is a field whose name
            is a known alias of an id, or is the last segment of `id_path`.
    """
    schema = compile_schema(schema_text, references)
    converter_factory = _ConverterFactory(id_field_name=(id_path or "").rpartition(".")[2])
    get_base_size = cache(compute_base_size)

    @lru_cache(maxsize=256)
    def get_message_decoder(message_indexes: tuple[int, ...]) -> Callable[[bytes], bytes]:
        message_type = _find_message_type(schema, message_indexes)
        parse_message = GetMessageClass(message_type).FromString
        convert_message = converter_factory.get_message_converter(message_type)
        max_unchecked_bytes = SMALL_RECORD_BYTES if is_always_within_limits(message_type) else -1
        empty_message_json = _encode_json(convert_message(parse_message(b"")))

        def decode_message(body: bytes) -> bytes:
            if len(body) > max_unchecked_bytes:
                check_decoded_size(DecodedSizeBudget(body), message_type, len(body), get_base_size)
            message = parse_message(body)
            message_json = _encode_json(convert_message(message))
            # Protobuf ignores unknown fields, so a message of another type would decode as one with an empty text.
            if message_json == empty_message_json and len(UnknownFieldSet(message)):
                raise ValueError("the message has only unknown fields")
            return message_json

        return decode_message

    decode_first_type = get_message_decoder((0,))

    def decode_payload(payload: bytes) -> bytes:
        if payload[0] == 0:
            return decode_first_type(payload[1:])
        cursor = DecodedSizeBudget(payload)
        index_count = cursor.read_zigzag()
        message_indexes = tuple(cursor.read_zigzag() for _ in range(index_count))
        return get_message_decoder(message_indexes)(payload[cursor.offset :])

    return decode_payload


def _find_message_type(schema: CompiledSchema, message_indexes: tuple[int, ...]) -> Descriptor:
    if min(message_indexes) < 0:
        raise ValueError("a message index is negative")
    message_type = list(schema.file.message_types_by_name.values())[message_indexes[0]]
    for index in message_indexes[1:]:
        # The Java serializer counts the messages that the schema declares. The Python one also counts generated map
        # entries, so an index past the declared messages comes from the Python serializer.
        nested_types = message_type.nested_types
        declared_types = [nested for nested in nested_types if nested.full_name not in schema.generated_types]
        message_type = declared_types[index] if index < len(declared_types) else nested_types[index]
    return message_type


def compile_schema(schema_text: str, references: dict[str, str]) -> CompiledSchema:
    """Compile a schema with protoc, in a subprocess.

    Args:
        schema_text: The text of a .proto file or, as some clients register it, a base64-encoded file descriptor.
        references: Each imported schema by file name, in either form.

    Raises:
        ValueError: The schema is invalid.
        UnreachableError: protoc timed out or was killed, so a retry may succeed.
    """
    descriptor_set = _run_protoc(references | {_MAIN_FILE_NAME: schema_text})
    is_source_text = not _BASE64.fullmatch(schema_text)
    pool = DescriptorPool()
    generated_types = set()
    for file in descriptor_set.file:
        for full_name, message in _iter_messages(file.package, file.message_type):
            if message.options.map_entry and is_source_text:
                generated_types.add(full_name)
            elif [nested.name for nested in message.nested_type] == [_MAP_ENTRY_MARKER]:
                message.ClearField("nested_type")
                message.options.map_entry = True
        pool.Add(file)
    return CompiledSchema(pool.FindFileByName(_MAIN_FILE_NAME), frozenset(generated_types))


def _run_protoc(contents_by_file_name: dict[str, str]) -> FileDescriptorSet:
    """Return the descriptors of _MAIN_FILE_NAME and all its imports."""
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        (directory / "texts").mkdir()
        input_descriptors = FileDescriptorSet()
        for file_name, content in contents_by_file_name.items():
            if _BASE64.fullmatch(content):
                input_descriptors.file.append(FileDescriptorProto.FromString(base64.b64decode(content)))
                input_descriptors.file[-1].name = file_name
            elif _SAFE_FILE_NAME.fullmatch(file_name):
                path = directory / "texts" / file_name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(_rewrite_for_protoc(content), "utf-8")
        (directory / "input.pb").write_bytes(input_descriptors.SerializeToString())
        import_options = ["-Itexts", *(f"-I{prefix}={path}" for prefix, path in _BUILTIN_IMPORT_DIRECTORIES.items())]
        descriptor_options = ["--descriptor_set_in=input.pb", "--include_imports", "--descriptor_set_out=output.pb"]
        command = [sys.executable, "-m", "grpc_tools.protoc", *import_options, *descriptor_options, _MAIN_FILE_NAME]
        try:
            process = subprocess.run(command, cwd=directory, capture_output=True, timeout=_PROTOC_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            raise UnreachableError(f"the Protobuf compiler timed out after {_PROTOC_TIMEOUT_SECONDS} s") from None
        if process.returncode < 0:
            raise UnreachableError(f"the Protobuf compiler was terminated by signal {-process.returncode}")
        if process.returncode:
            raise ValueError(process.stderr.decode(errors="replace"))
        return FileDescriptorSet.FromString((directory / "output.pb").read_bytes())


def _rewrite_for_protoc(text: str) -> str:
    """Rewrite the constructs that registries and Kafka Connect emit and protoc rejects."""
    # An explicit `map_entry` option becomes a marker, from which `compile_schema` restores it in the descriptor.
    text = _MAP_ENTRY_OPTION.sub(lambda match: f"message {_MAP_ENTRY_MARKER} {{}}" if match[1] == "true" else "", text)
    # In a package such as io.confluent.ksql, protoc would resolve a relative name against io.confluent.
    text = _CONFLUENT_NAME.sub(r".\g<0>", text)
    if _META_OPTION.search(text) and not _META_IMPORT.search(text):
        text += '\nimport "confluent/meta.proto";'
    return text


def _iter_messages(scope: str, messages: Iterable[DescriptorProto]) -> Iterator[tuple[str, DescriptorProto]]:
    """Yield the full name and descriptor of each of `messages`, each followed by its nested types."""
    for message in messages:
        full_name = f"{scope}.{message.name}" if scope else message.name
        yield full_name, message
        yield from _iter_messages(full_name, message.nested_type)


def compute_base_size(message_type: Descriptor) -> int:
    """Return the decoded size of an empty message of `message_type`, whose JSON still has every field."""
    return VALUE_OVERHEAD_BYTES + sum(len(field.name) + _compute_value_size(field) for field in message_type.fields)


def _compute_value_size(field: FieldDescriptor) -> int:
    max_symbol_length = max(len(value.name) for value in field.enum_type.values) if field.enum_type else 0
    default_length = len(str(field.default_value)) if field.has_default_value else 0
    return VALUE_OVERHEAD_BYTES + max_symbol_length + default_length


def is_always_within_limits(root_type: Descriptor) -> bool:
    """Return whether no record of `root_type` can exceed the size budget for its encoded length.

    The protobuf library limits the depth itself.
    """
    singular_size = 0  # The total base size of the messages that can occur only once.
    repeated_types = set()
    pending = [(root_type, False)]
    while pending and singular_size <= BASE_SIZE_BUDGET:
        message_type, is_repeated = pending.pop()
        if not is_repeated:
            singular_size += compute_base_size(message_type)  # For a recursive type, this grows until the loop ends.
        elif message_type in repeated_types:
            continue
        else:
            repeated_types.add(message_type)
        for field in message_type.fields:
            if field.is_repeated and _compute_value_size(field) > SIZE_BUDGET_PER_BYTE:
                return False
            if field.message_type:
                pending.append((field.message_type, is_repeated or field.is_repeated))
    return singular_size <= BASE_SIZE_BUDGET and all(
        compute_base_size(message_type) <= _MIN_MESSAGE_BYTES * SIZE_BUDGET_PER_BYTE for message_type in repeated_types
    )


def check_decoded_size(
    budget: DecodedSizeBudget,
    message_type: Descriptor | None,
    end_offset: int,
    get_base_size: Callable[[Descriptor], int],
    depth: int = 0,
) -> None:
    """Advance `budget` past one message or group, and deduct its decoded size.

    Args:
        budget: A cursor at the message's first field.
        message_type: The message's type, or None for a group that the schema does not declare.
        end_offset: The end of the message. A group ends earlier, at its end tag.
        get_base_size: A cached `compute_base_size`.
        depth: The message's nesting depth.
    """
    budget.consume_budget(get_base_size(message_type) if message_type else 0, depth)
    while budget.offset < end_offset:
        field_number, wire_type = divmod(budget.read_varint(), 8)
        field = message_type.fields_by_number.get(field_number) if message_type and 0 < field_number < 2**29 else None
        nested_type = field.message_type if field else None
        value_count = 1
        if wire_type == _END_GROUP:
            return
        if wire_type == _START_GROUP:
            check_decoded_size(budget, nested_type, end_offset, get_base_size, depth + 1)
        elif wire_type == _VARINT:
            budget.read_varint()
        elif wire_type != _LENGTH_DELIMITED:
            budget.skip_bytes(_FIXED_WIDTH_BY_WIRE_TYPE[wire_type])
        else:
            size = budget.read_varint()
            if nested_type:
                check_decoded_size(budget, nested_type, budget.offset + size, get_base_size, depth + 1)
            else:
                budget.skip_bytes(size)
                if field and field.type not in (field.TYPE_STRING, field.TYPE_BYTES):  # Packed numbers.
                    value_count = size // (4 if field.cpp_type in (field.CPPTYPE_FLOAT, field.CPPTYPE_DOUBLE) else 1)
        if field and field.is_repeated:
            budget.consume_budget(value_count * _compute_value_size(field), depth)


def _convert_timestamp(timestamp: Any) -> Any:
    try:
        return _EPOCH + timedelta(0, timestamp.seconds, timestamp.nanos // 1000)
    except OverflowError:
        return timestamp.seconds


def _convert_decimal(number: Any) -> Decimal:
    if len(number.value) > _MAX_DECIMAL_BYTES:
        raise ValueError(f"a decimal is longer than {_MAX_DECIMAL_BYTES} bytes")
    return Decimal(f"{int.from_bytes(number.value, signed=True)}E{-number.scale}")


_WRAPPER_TYPES = ("Double", "Float", "Int64", "UInt64", "Int32", "UInt32", "Bool", "String", "Bytes")
_WELL_KNOWN_CONVERTERS: dict[str, ValueConverter] = {
    **{f"google.protobuf.{name}Value": attrgetter("value") for name in _WRAPPER_TYPES},
    **{f"google.protobuf.{name}": MessageToDict for name in ("Struct", "Value", "ListValue", "Duration")},
    "google.protobuf.Timestamp": _convert_timestamp,
    "google.type.Date": lambda date: f"{date.year:04}-{date.month:02}-{date.day:02}",
    "confluent.type.Decimal": _convert_decimal,
}


class _FieldConversion(msgspec.Struct, frozen=True, kw_only=True):
    """How one field of a message is copied to the attribute of a struct."""

    attribute: str
    field_name: str
    checks_presence: bool
    converter: ValueConverter | None


class _ConverterFactory:
    """Builds and caches a converter for each message type. The library's MessageToDict is several times slower."""

    def __init__(self, id_field_name: str) -> None:
        self._converters = dict(_WELL_KNOWN_CONVERTERS)
        self._id_field_name = id_field_name

    def get_message_converter(self, message_type: Descriptor) -> ValueConverter:
        if cached_converter := self._converters.get(message_type.full_name):
            return cached_converter
        # Fields that need no conversion are read with one attrgetter call, which returns a tuple only for two or more.
        direct_fields = [
            field for field in message_type.fields if _is_implicit_scalar(field) and not self._is_numeric_id(field)
        ]
        if len(direct_fields) < 2:
            direct_fields = []
        direct_numbers = {field.number for field in direct_fields}
        other_fields = [field for field in message_type.fields if field.number not in direct_numbers]
        struct_fields: list[Any] = [
            (f"f{field.number}", Any, msgspec.field(name=field.name, default=_get_unset_value(field)))
            for field in direct_fields + other_fields
        ]
        struct_type = msgspec.defstruct("Message", struct_fields, gc=False)
        get_direct_values: ValueConverter = (
            attrgetter(*(field.name for field in direct_fields)) if direct_fields else lambda _: ()
        )
        conversions: list[_FieldConversion] = []

        def convert_message(message: Any) -> Any:
            struct = struct_type(*get_direct_values(message))
            for conversion in conversions:
                if not conversion.checks_presence or message.HasField(conversion.field_name):
                    value = getattr(message, conversion.field_name)
                    converter = conversion.converter
                    setattr(struct, conversion.attribute, converter(value) if converter else value)
            return struct

        # Cached before the field converters are built, because a type may be recursive.
        self._converters[message_type.full_name] = convert_message
        for field in other_fields:
            is_nullable = _is_oneof_member(field) or self._is_id(field) or not field.has_default_value
            conversions.append(
                _FieldConversion(
                    attribute=f"f{field.number}",
                    field_name=field.name,
                    checks_presence=field.has_presence and is_nullable,
                    converter=self._build_field_converter(field),
                )
            )
        return convert_message

    def _is_id(self, field: FieldDescriptor) -> bool:
        role_and_rank = get_field_role(field.name)
        return field.name == self._id_field_name or bool(role_and_rank and role_and_rank[0] == "id")

    def _is_numeric_id(self, field: FieldDescriptor) -> bool:
        return field.cpp_type != field.CPPTYPE_STRING and self._is_id(field)

    def _build_field_converter(self, field: FieldDescriptor) -> ValueConverter | None:
        if _is_implicit_scalar(field) and self._is_numeric_id(field):  # Without field presence, 0 encodes unset.
            return lambda number: number or None
        if _is_map(field):
            value_field = field.message_type.fields_by_name["value"]
            convert_value = self._build_value_converter(value_field) or (lambda value: value)
            return lambda entries: {_convert_map_key(key): convert_value(entries[key]) for key in sorted(entries)}
        convert_item = self._build_value_converter(field)
        if not field.is_repeated:
            return convert_item
        return (lambda items: list(map(convert_item, items))) if convert_item else list

    def _build_value_converter(self, field: FieldDescriptor) -> ValueConverter | None:
        if field.message_type:
            return self.get_message_converter(field.message_type)
        if field.enum_type:
            symbols = {value.number: value.name for value in reversed(field.enum_type.values)}
            return lambda number: symbols.get(number, number)
        if field.type == field.TYPE_STRING and field.has_presence:  # proto2 returns invalid UTF-8 as bytes.
            return lambda text: text if type(text) is str else text.decode()
        return None


def _convert_map_key(key: Any) -> Any:
    return str(key).lower() if type(key) is bool else key


def _is_map(field: FieldDescriptor) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def _is_oneof_member(field: FieldDescriptor) -> bool:
    """Return whether `field` is in a oneof with other fields, which excludes proto3's synthetic oneofs."""
    return bool(field.containing_oneof and len(field.containing_oneof.fields) > 1)


def _is_implicit_scalar(field: FieldDescriptor) -> bool:
    """Return whether `field` is a singular non-enum scalar with implicit presence."""
    return not (field.has_presence or field.is_repeated or field.enum_type)


def _get_unset_value(field: FieldDescriptor) -> Any:
    """Return None, as an unset field is in Avro, or UNSET to omit the unset members of a oneof."""
    return msgspec.UNSET if _is_oneof_member(field) else None
