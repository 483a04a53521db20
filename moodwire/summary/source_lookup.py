"""Fetches the texts of events from their source records."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from kafka import TopicPartition

from moodwire.config.kafka import ClusterSettings
from moodwire.events import EventView
from moodwire.inference.deserializer import create_deserializer
from moodwire.kafka import topics
from moodwire.kafka.clients import open_admin
from moodwire.kafka.codec.records import MicroBatch
from moodwire.kafka.errors import translate_kafka_errors
from moodwire.kafka.scan import scan_partitions
from moodwire.parsing.batch_parser import get_text_rows
from moodwire.parsing.parser import MessageParser
from moodwire.summary.worst_posts import MAX_TEXT_CHARACTERS

# Events by the partition and offset of their source record.
type _EventIndex = dict[TopicPartition, dict[int, list[EventView]]]


def fetch_source_texts(settings: ClusterSettings, parser: MessageParser, events: Iterable[EventView]) -> None:
    """Set `text` in each of `events` whose source record still exists and can be parsed by `parser`."""
    event_index: _EventIndex = defaultdict(lambda: defaultdict(list))
    for event in events:
        if event.topic and event.partition is not None and event.offset is not None:
            event_index[TopicPartition(event.topic, event.partition)][event.offset].append(event)
    with translate_kafka_errors():
        _fill_texts(settings, parser, event_index)


def _fill_texts(settings: ClusterSettings, parser: MessageParser, event_index: _EventIndex) -> None:
    deserialize = create_deserializer(settings)
    all_offsets = np.array([offset for events_by_offset in event_index.values() for offset in events_by_offset])
    for records in scan_offsets(settings, event_index):
        candidate_rows = np.flatnonzero(np.isin(records.offsets, all_offsets)).tolist()
        rows = np.array(
            [row for row in candidate_rows if records.offsets[row] in event_index[records.get_topic_partition(row)]],
            np.int64,
        )
        values, _ = deserialize(records, rows)
        parsed = parser.parse_batch(values)
        for row, text in zip(rows[get_text_rows(parsed)].tolist(), parsed.texts, strict=True):
            for event in event_index[records.get_topic_partition(row)][int(records.offsets[row])]:
                # A recreated topic has a different record at the same offset.
                if event.timestamp in (None, records.timestamps[row]):
                    event.text = text[:MAX_TEXT_CHARACTERS]


def scan_offsets(
    settings: ClusterSettings, offsets_by_partition: Mapping[TopicPartition, Iterable[int]]
) -> Iterator[MicroBatch]:
    """Return batches that contain the requested records that still exist. The scan seeks past the gaps."""
    with open_admin(settings) as admin:
        partition_counts = topics.get_partition_counts(admin, {partition.topic for partition in offsets_by_partition})
        partitions = offsets_by_partition.keys() & topics.list_partitions(partition_counts)
        log_start_offsets = topics.get_start_offsets(admin, partitions)
        log_end_offsets = topics.get_end_offsets(admin, partitions)
    requested_offsets = {}
    for partition in partitions:
        retained_range = range(log_start_offsets[partition], log_end_offsets[partition])
        if offsets := sorted(offset for offset in offsets_by_partition[partition] if offset in retained_range):
            requested_offsets[partition] = offsets

    def find_next_offset(partition: TopicPartition, position: int) -> int:
        offsets = requested_offsets[partition]
        index = bisect_left(offsets, position)
        return offsets[index] if index < len(offsets) else position

    start_offsets = {partition: offsets[0] for partition, offsets in requested_offsets.items()}
    end_offsets = {partition: offsets[-1] + 1 for partition, offsets in requested_offsets.items()}
    return scan_partitions(settings, start_offsets, end_offsets, skip_to=find_next_offset)
