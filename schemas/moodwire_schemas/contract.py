"""Generates the contract files for consumers: `python -m moodwire_schemas.contract schemas`."""

import json
import sys
from pathlib import Path
from typing import Any, override

from pydantic.json_schema import GenerateJsonSchema

from moodwire_schemas import avro, dead_letter
from moodwire_schemas.deletion import Deletion
from moodwire_schemas.event import Event, SubjectSentiment
from moodwire_schemas.messages import INPUT_FORMATS, MAX_MESSAGE_BYTES, REJECT_REASONS


class _NonNullableSchemaGenerator(GenerateJsonSchema):
    """Omits null types and defaults, because an event omits the key of an absent value."""

    @override
    def nullable_schema(self, schema: Any) -> dict[str, Any]:
        return self.generate_inner(schema["schema"])

    @override
    def default_schema(self, schema: Any) -> dict[str, Any]:
        return self.generate_inner(schema["schema"])


def build_json_schema() -> dict[str, Any]:
    """Return the event's JSON Schema. It has no `$ref`, so that the AsyncAPI document can embed it."""
    schema = Event.model_json_schema(schema_generator=_NonNullableSchemaGenerator)
    schema["properties"]["subjects"]["items"] = schema.pop("$defs")[SubjectSentiment.__name__]
    return schema


def build_deletion_json_schema() -> dict[str, Any]:
    """Return the JSON Schema of a deletion."""
    return Deletion.model_json_schema(schema_generator=_NonNullableSchemaGenerator)


def build_asyncapi_document() -> dict[str, Any]:
    """Return the AsyncAPI 3.0 description of the worker's input, output, deletion and dead-letter topics."""
    headers: dict[str, Any] = {
        name: {"type": "string", "description": description} for name, description in dead_letter.HEADERS.items()
    }
    headers[dead_letter.REASON]["enum"] = list(REJECT_REASONS)
    messages = {
        "posts": {"description": f"UTF-8, at most {MAX_MESSAGE_BYTES:,} bytes. Formats: {', '.join(INPUT_FORMATS)}."},
        "sentiment": {
            "description": "An event, with its source's key and its traceparent and tracestate headers.",
            "contentType": "application/json",
            "payload": build_json_schema(),
        },
        "sentiment.deletions": {
            "description": "A deleted post, keyed by its id in UTF-8. It is JSON even if events are Avro.",
            "contentType": "application/json",
            "payload": build_deletion_json_schema(),
        },
        "sentiment.dead-letters": {
            "description": "A record that could not be read, with its key, value and headers, and these headers too.",
            "headers": {"type": "object", "properties": headers},
        },
    }
    channel_names = {topic: topic.replace(".", "-") for topic in messages}
    return {
        "asyncapi": "3.0.0",
        "info": {
            "title": "Moodwire worker",
            "version": "1",
            "description": "Topics have their default names here. Output is written in transactions: consume it with "
            "isolation.level=read_committed. The compacted topic sentiment.models is the model store, and is internal.",
        },
        "channels": {
            name: {"address": topic, "messages": {"record": messages[topic]}} for topic, name in channel_names.items()
        },
        "operations": {
            name: {"action": "receive" if topic == "posts" else "send", "channel": {"$ref": f"#/channels/{name}"}}
            for topic, name in channel_names.items()
        },
    }


def write_contract_files(output_directory: Path) -> None:
    """Write event.schema.json, event.avsc, deletion.schema.json and asyncapi.json to `output_directory`."""
    dialect = {"$schema": GenerateJsonSchema.schema_dialect}
    documents = {
        "event.schema.json": dialect | build_json_schema(),
        "event.avsc": avro.build_avro_schema(),
        "deletion.schema.json": dialect | build_deletion_json_schema(),
        "asyncapi.json": build_asyncapi_document(),
    }
    for name, document in documents.items():
        (output_directory / name).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    if len(sys.argv) != 2 or not Path(sys.argv[1]).is_dir():
        sys.exit("Usage: python -m moodwire_schemas.contract OUTPUT_DIRECTORY (an existing directory, such as schemas)")
    write_contract_files(Path(sys.argv[1]))
