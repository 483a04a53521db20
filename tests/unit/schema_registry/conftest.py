import json

import pytest

from moodwire.config.kafka import SchemaRegistrySettings
from moodwire.kafka.codec.records import RecordContents
from moodwire.schema_registry.decoding import BlockingDeserializer
from tests.support.registries import MockRegistry


@pytest.fixture
def registry():
    with MockRegistry() as registry:
        yield registry


@pytest.fixture
def decode(registry):
    """Return a function that decodes each value to its parsed JSON or to its rejection."""
    deserializer = BlockingDeserializer(SchemaRegistrySettings(schema_registry_url=registry.url))

    def decode_values(*values, headers=None):
        decoded, rejections = deserializer.decode_records(
            RecordContents.from_lists(values, headers=headers), ["posts"] * len(values)
        )
        return [rejections.get(row) or (value and json.loads(value)) for row, value in enumerate(decoded)]

    return decode_values
