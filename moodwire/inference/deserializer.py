"""Deserialization of record values before parsing, for the commands that read a topic."""

from typing import Protocol

from moodwire.config.base import Settings
from moodwire.config.kafka import SchemaRegistrySettings
from moodwire.jit.decorators import Int64Array
from moodwire.kafka.codec.records import MicroBatch
from moodwire.parsing.results import Rejection


class RecordDecoder(Protocol):
    """Converts the values that are in the Schema Registry wire format to JSON."""

    def __call__(
        self, records: MicroBatch, rows: Int64Array | slice = ...
    ) -> tuple[list[bytes | None], dict[int, Rejection]]:
        """Return the values of `rows` (default: all), and the rejections of those that could not be decoded."""


def create_deserializer(settings: Settings) -> RecordDecoder:
    """Return a decoder for `settings`. Without a Schema Registry URL, it returns the values unchanged."""
    if isinstance(settings, SchemaRegistrySettings) and settings.schema_registry_url:
        # Imported lazily, because they need an optional extra.
        from moodwire.schema_registry.decoding import BlockingDeserializer
        from moodwire.schema_registry.wire_format import list_record_topics

        deserializer = BlockingDeserializer(settings)
        return lambda records, rows=slice(None): deserializer.decode_records(
            records.contents.take_rows(rows), list_record_topics(records, rows)
        )
    return lambda records, rows=slice(None): (records.contents.values.take_rows(rows).to_list(), {})
