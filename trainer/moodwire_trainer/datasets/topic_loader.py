"""Loads rows from a Kafka topic, and applies its corrections and tombstones."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from moodwire.config.kafka import ClusterSettings
from moodwire.files import ReadOptions
from moodwire.files.input_file import prefix_errors_with_path
from moodwire.inference.deserializer import create_deserializer
from moodwire.kafka import topics
from moodwire.kafka.clients import open_admin
from moodwire.kafka.scan import get_offset_range, scan_partitions
from moodwire_trainer.datasets.loader import DatasetOptions, RawDataset, load_raw_messages

# These drop reasons are keys in the output of `train --json`.
_REPLACED = "corrected or deleted later"
_CONFLICTING = "in conflict with a record of the same timestamp in another partition"

type _Identity = tuple[Literal["id", "key", "tombstone"], str | bytes]


@dataclass(slots=True, kw_only=True)
class _TopicRecord:
    timestamp: int  # The maximum so far in its partition, because producers' clocks are not monotonic.
    partition: int
    key: bytes | None
    is_tombstone: bool


def iter_topic_texts(settings: ClusterSettings, topic: str, options: ReadOptions) -> Iterator[list[str]]:
    """Yield batches of the texts in the committed messages of `topic`, without applying corrections."""
    parser = options.create_parser()
    batches = scan_partitions(settings, *get_offset_range(settings, topic))
    deserialize = create_deserializer(settings)
    for batch in batches:
        values, _ = deserialize(batch)
        yield list(parser.parse_batch(values).texts)


def load_raw_topic(settings: ClusterSettings, topic: str, options: DatasetOptions) -> RawDataset:
    """Read the committed messages of `topic` up to its current end offsets, without a consumer group."""
    source_name = f"topic {topic}"
    batches = scan_partitions(settings, *get_offset_range(settings, topic))
    deserialize = create_deserializer(settings)
    records: list[_TopicRecord] = []
    rejection_counts: Counter[str] = Counter()

    def iter_value_batches() -> Iterator[list[bytes | None]]:
        max_timestamps: dict[int, int] = {}
        for batch in batches:
            values, rejections = deserialize(batch)
            rejection_counts.update(reason.replace("_", " ") for reason, _ in rejections.values())
            partitions = [batch.topic_partitions[index].partition for index in batch.partition_indexes.tolist()]
            timestamps = batch.timestamps.tolist()
            keys = batch.contents.keys.to_list()
            for partition, timestamp, key, value in zip(partitions, timestamps, keys, values, strict=True):
                max_timestamp = max(timestamp, max_timestamps.get(partition, timestamp))
                max_timestamps[partition] = max_timestamp
                records.append(
                    _TopicRecord(timestamp=max_timestamp, partition=partition, key=key, is_tombstone=value is None)
                )
            yield values

    with prefix_errors_with_path(source_name):
        raw_dataset = load_raw_messages(iter_value_batches(), options)
    raw_dataset.dropped += rejection_counts
    with open_admin(settings) as admin:
        is_compacted = "compact" in (topics.get_topic_config(admin, topic, "cleanup.policy") or "")
    drop_reasons = _find_drop_reasons(records, raw_dataset, is_compacted=is_compacted)
    raw_dataset.dropped.update(filter(None, drop_reasons))
    row_indexes = [index for index, reason in enumerate(drop_reasons) if reason is None]
    # Partitions arrive in any order, and the same messages must produce the same model.
    row_indexes.sort(key=lambda index: (raw_dataset.texts[index], raw_dataset.labels[index]))
    return replace(raw_dataset.select_rows(row_indexes), source=source_name)


def _find_drop_reasons(records: list[_TopicRecord], raw_dataset: RawDataset, *, is_compacted: bool) -> list[str | None]:
    """Return the drop reason of each row of `raw_dataset`, or None if no other record replaces it.

    Records are ordered by position within a partition, and by timestamp between partitions. Equal timestamps in
    different partitions define no order, so such rows are dropped if they differ, and count once if they are equal.
    """
    latest_positions = _find_latest_positions(records, dict(zip(raw_dataset.positions, raw_dataset.ids, strict=True)))
    rows = zip(raw_dataset.texts, raw_dataset.labels, raw_dataset.languages, strict=True)
    row_by_position = dict(zip(raw_dataset.positions, rows, strict=True))

    def find_drop_reason(position: int, message_id: str | int | None) -> str | None:
        record = records[position]
        other_positions = [] if message_id is None else latest_positions["id", str(message_id)]
        if record.key:
            # Unless the topic is compacted, messages with different ids may share a key, such as their author's name.
            identity: _Identity = ("key" if is_compacted or message_id is None else "tombstone", record.key)
            other_positions = other_positions + latest_positions.get(identity, [])
        tied_positions = []
        for other_position in other_positions:
            other = records[other_position]
            is_same_partition = other.partition == record.partition
            if other.timestamp > record.timestamp or (is_same_partition and other_position > position):
                return _REPLACED
            if other.timestamp == record.timestamp and not is_same_partition:
                tied_positions.append(other_position)
        if any(row_by_position.get(tied_position) != row_by_position[position] for tied_position in tied_positions):
            return _CONFLICTING
        return _REPLACED if max(tied_positions, default=position) > position else None

    return list(map(find_drop_reason, raw_dataset.positions, raw_dataset.ids, strict=True))


def _find_latest_positions(
    records: list[_TopicRecord], id_by_position: dict[int, str | int | None]
) -> dict[_Identity, list[int]]:
    """Map each id, key and tombstone key to its records with the highest timestamp: the last one of each partition."""
    latest_positions: dict[_Identity, list[int]] = {}

    def add_position(identity: _Identity, position: int) -> None:
        record = records[position]
        previous_positions = latest_positions.get(identity)
        if not previous_positions or record.timestamp > records[previous_positions[0]].timestamp:
            latest_positions[identity] = [position]
        elif record.timestamp == records[previous_positions[0]].timestamp:
            tied_positions = (other for other in previous_positions if records[other].partition != record.partition)
            latest_positions[identity] = [*tied_positions, position]

    for position, record in enumerate(records):
        if (message_id := id_by_position.get(position)) is not None:
            add_position(("id", str(message_id)), position)
        if record.key:
            add_position(("key", record.key), position)
            if record.is_tombstone:
                add_position(("tombstone", record.key), position)
    return latest_positions
