"""The event's Avro schema, generated from the `Event` model. It uses only types that Kafka Connect supports."""

from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import AwareDatetime, BaseModel

from moodwire_schemas.event import Event

NAMESPACE = "moodwire"
TIMESTAMP_TYPE = {"type": "long", "logicalType": "timestamp-millis"}
JSON_TEXT_TYPE = {"type": "string", "moodwire.content": "json"}

_AVRO_TYPES: dict[Any, Any] = {
    str: "string",
    Literal: "string",  # Not an enum, because a new symbol would break older readers.
    int: "long",
    float: "double",
    AwareDatetime: TIMESTAMP_TYPE,
    dict: JSON_TEXT_TYPE,
}


def build_avro_schema() -> dict[str, Any]:
    """Return the Avro record schema of `Event`, in which each optional field is a union with null."""
    return _build_record_type(Event) | {"doc": "One message's sentiment. What the JSON event leaves out is null here."}


def _build_record_type(model: type[BaseModel]) -> dict[str, Any]:
    fields = []
    for name, field in model.model_fields.items():
        if field.is_required():
            type_attributes = {"type": _convert_annotation(field.annotation)}
        else:  # A field with a default can be added to the schema without breaking backward compatibility.
            (value_type,) = (member for member in get_args(field.annotation) if member is not NoneType)
            type_attributes = {"type": ["null", _convert_annotation(value_type)], "default": None}
        fields.append({"name": name, "doc": field.description, **type_attributes})
    return {"type": "record", "name": model.__name__, "namespace": NAMESPACE, "fields": fields}


def _convert_annotation(annotation: Any) -> Any:
    origin = get_origin(annotation) or annotation
    if origin is Annotated:
        return _convert_annotation(get_args(annotation)[0])
    if origin is list:
        return {"type": "array", "items": _convert_annotation(get_args(annotation)[0])}
    return _AVRO_TYPES.get(origin) or _build_record_type(origin)
