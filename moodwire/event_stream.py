"""Reads events from the output topic, and deletions from the deletion topic."""

import logging
import math
import time
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import cast
from uuid import UUID

import numpy as np
from kafka import KafkaAdminClient

from moodwire.config.pipeline import OutputSettings
from moodwire.errors import ConfigurationError, InputError, ThrottledLogger, UnreachableError
from moodwire.events import EventView, decode_event
from moodwire.inference.deserializer import create_deserializer
from moodwire.jit.columns import BinaryColumn
from moodwire.kafka import topics
from moodwire.kafka.clients import open_admin
from moodwire.kafka.codec.records import MicroBatch, PartitionOffsets
from moodwire.kafka.errors import TRANSIENT_ERRORS, MissingAclError, translate_fatal_errors
from moodwire.kafka.scan import scan_partitions

type EventBatches = Generator[list[bytes]]

_PARTITION_REFRESH_SECONDS = 30
_RETRY_SECONDS = 1

log = logging.getLogger(__name__)


class MissingTopicError(UnreachableError):
    """A topic does not exist yet."""


class TopicReader:
    """Reads `topic` incrementally, without a consumer group. A recreated topic is read like a new one."""

    def __init__(self, settings: OutputSettings, topic: str) -> None:
        self._settings = settings
        self._topic = topic
        self._positions: PartitionOffsets = {}
        self._topic_id: UUID | None = None

    def is_topic_replaced(self, admin: KafkaAdminClient) -> bool:
        """Return whether the topic that was read has since been deleted or recreated."""
        return self._topic_id is not None and str(self._topic_id) != topics.get_topic_id(admin, self._topic)

    def refresh_partitions(self, admin: KafkaAdminClient, since: datetime | None = None) -> PartitionOffsets:
        """Start each new partition at the time `since`, or else at its first record. Return the end offsets.

        Raises:
            MissingTopicError: The topic does not exist.
        """
        metadata = topics.describe_topics(admin, [self._topic], "Read").get(self._topic)
        if metadata is None:
            raise MissingTopicError(f"topic {self._topic} does not exist")
        partitions = topics.list_partitions({self._topic: metadata.partition_count})
        positions = self._positions if metadata.id == self._topic_id else {}
        self._positions = {partition: positions[partition] for partition in partitions if partition in positions}
        self._topic_id = metadata.id
        if new_partitions := [partition for partition in partitions if partition not in positions]:
            if since and since.timestamp() > 0:  # Kafka reserves negative timestamps for special lookups.
                self._positions |= topics.get_offsets_for_time(admin, new_partitions, since)
            else:
                self._positions |= topics.get_start_offsets(admin, new_partitions)
        return topics.get_end_offsets(admin, partitions)

    def set_positions(self, offsets: PartitionOffsets) -> None:
        """Make the next read resume at `offsets`."""
        self._positions |= offsets

    def read_records(self, end_offsets: PartitionOffsets | None) -> Iterator[MicroBatch]:
        """Yield the committed records that earlier calls did not, up to the result of `refresh_partitions`.

        A batch counts as read when the next one is requested, so that one whose processing fails is read again.
        With None, it follows the known partitions, and raises KafkaError if the topic is recreated.
        """
        unbounded_offsets = dict.fromkeys(self._positions, math.inf)
        limits = end_offsets or unbounded_offsets
        topic_ids = None if end_offsets else {self._topic: self._topic_id}
        for records in scan_partitions(self._settings, self._positions.copy(), limits, topic_ids):
            yield records
            self._positions |= records.next_offsets
        self.set_positions(end_offsets or {})


@contextmanager
def tolerate_unreadable_deletions(warn: Callable[[str], None]) -> Iterator[None]:
    """Call `warn` instead of failing if the block cannot read the deletion topic, because it is absent or forbidden."""
    try:
        yield
    except (MissingTopicError, MissingAclError) as error:
        hint = ". Upgrade the workers, or see their log" if isinstance(error, MissingTopicError) else ""
        warn(f"Deleted posts may be included, because {error}{hint}.")


def read_values(settings: OutputSettings, topic: str, since: datetime | None = None) -> Iterator[BinaryColumn]:
    """Yield the committed events or deletions of `topic` up to its current end offsets, as JSON or empty values.

    Records written before `since` are skipped, because their posts are older than `since` too.
    """
    reader = TopicReader(settings, topic)
    with open_admin(settings) as admin:
        end_offsets = reader.refresh_partitions(admin, since)
    yield from map(_create_column_deserializer(settings), reader.read_records(end_offsets))


def read_events(settings: OutputSettings) -> EventBatches:
    """Yield the committed events up to the current end offsets, as batches of JSON values."""
    for values in read_values(settings, settings.output_topic):
        yield list(filter(None, values.to_list()))


def follow_events(settings: OutputSettings, from_start: bool) -> EventBatches:
    """Yield committed events indefinitely, as batches of JSON values. A poll without events yields an empty batch.

    It retries while the broker is unavailable or the topic does not exist.

    Args:
        settings: The cluster and the output topic.
        from_start: Start at the earliest offsets instead of the current end offsets.
    """
    reader = TopicReader(settings, settings.output_topic)
    error_log = ThrottledLogger(log)
    deserialize_events = create_event_deserializer(settings)
    while True:
        try:
            with translate_fatal_errors():
                with open_admin(settings) as admin:
                    end_offsets = reader.refresh_partitions(admin)
                if not from_start:
                    reader.set_positions(end_offsets)
                from_start = True  # All events of a partition that appears later are new.
                refresh_deadline = time.monotonic() + _PARTITION_REFRESH_SECONDS
                for records in reader.read_records(None):
                    yield list(filter(None, deserialize_events(records)))
                    if time.monotonic() > refresh_deadline:
                        reader.set_positions(records.next_offsets)
                        break
        except TRANSIENT_ERRORS as error:
            from_start |= isinstance(error, MissingTopicError)  # All events of a topic that is created later are new.
            error_log.warn(f"Waiting: {error}")
            time.sleep(_RETRY_SECONDS)


def create_event_deserializer(settings: OutputSettings) -> Callable[[MicroBatch], list[bytes]]:
    """Return a function that converts each record's value, JSON or Avro, to JSON. A tombstone becomes b""."""
    deserialize_column = _create_column_deserializer(settings)
    return lambda records: cast("list[bytes]", deserialize_column(records).to_list())


def _create_column_deserializer(settings: OutputSettings) -> Callable[[MicroBatch], BinaryColumn]:
    deserialize = create_deserializer(settings)
    topic = settings.output_topic

    def deserialize_column(records: MicroBatch) -> BinaryColumn:
        column = records.contents.values
        first_bytes = column.data[column.starts[column.lengths > 0]]
        if first_bytes.all():  # The Schema Registry wire format starts with a zero byte.
            return column._replace(lengths=np.maximum(column.lengths, 0))
        raw_values = column.to_list()
        decoded_values, rejections = deserialize(records)
        if decoded_values == raw_values:
            raise ConfigurationError(f"topic {topic} contains Avro events", hint="pass --schema-registry-url")
        if rejections:
            raise InputError(f"cannot read an event of topic {topic}: {rejections[min(rejections)].detail}")
        from moodwire.schema_registry.avro_events import to_json_event

        return BinaryColumn.from_items(
            [
                to_json_event(decoded) if decoded and decoded != raw else raw or b""
                for raw, decoded in zip(raw_values, decoded_values, strict=True)
            ]
        )

    return deserialize_column


def filter_events(values: list[bytes], subjects: Collection[str], labels: Collection[str]) -> list[bytes]:
    """Return the JSON events that have one of `subjects` and one of `labels`. An empty collection does not filter.

    With `subjects`, `labels` applies to the subject's label instead of the event's.
    """
    if not subjects and not labels:
        return values

    def matches_filter(event: EventView | None) -> bool:
        if event is None:
            return False
        if not subjects:
            return event.label in labels
        return any(
            subject.name in subjects and (not labels or subject.label in labels) for subject in event.subjects or ()
        )

    return [value for value in values if matches_filter(decode_event(value))]
