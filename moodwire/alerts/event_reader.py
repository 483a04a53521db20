"""Rereads single events for their texts."""

import logging
from collections import defaultdict
from collections.abc import Collection

from kafka import TopicPartition

from moodwire.alerts.evidence import EventPosition
from moodwire.alerts.settings import AlertSettings
from moodwire.errors import MoodwireError
from moodwire.event_stream import create_event_deserializer
from moodwire.events import EventView, decode_event
from moodwire.kafka.codec.records import MicroBatch
from moodwire.summary.source_lookup import fetch_source_texts, scan_offsets
from moodwire.summary.worst_posts import MAX_TEXT_CHARACTERS, limit_fields

log = logging.getLogger(__name__)


def fetch_events(settings: AlertSettings, positions: Collection[EventPosition]) -> dict[EventPosition, EventView]:
    """Return the events at those `positions` that still exist, with their texts if the input topic has them."""
    offsets_by_partition: dict[TopicPartition, set[int]] = defaultdict(set)
    for partition, offset in positions:
        offsets_by_partition[TopicPartition(settings.output_topic, partition)].add(offset)
    deserialize_events = create_event_deserializer(settings)
    events = {}
    for records in scan_offsets(settings, offsets_by_partition):
        batch_positions = zip(get_partitions(records), records.offsets.tolist(), strict=True)
        for position, value in zip(batch_positions, deserialize_events(records), strict=True):
            if position in positions and (event := decode_event(value)):
                event.text = event.text and event.text[:MAX_TEXT_CHARACTERS]
                event.fields = limit_fields(event)
                events[position] = event
    if textless_events := [event for event in events.values() if event.text is None]:
        try:
            fetch_source_texts(settings, settings.create_parser(), textless_events)
        except MoodwireError as error:
            log.warning("Cannot read the texts of the posts: %s.", error)
    return events


def get_partitions(records: MicroBatch) -> list[int]:
    """Return the partition number of each record."""
    partition_numbers = [partition for _, partition in records.topic_partitions]
    return [partition_numbers[index] for index in records.partition_indexes.tolist()]
