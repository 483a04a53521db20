"""Finds the schema frame of each record, in the wire format of Confluent's serializers.

A frame is a zero byte and a 4-byte id, or a one byte and a 16-byte GUID. It is in the header `__value_schema_id`, or
else at the start of the value. For Protobuf, the indexes of the message type follow it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from moodwire.jit.columns import NULL_LENGTH, BinaryColumn
from moodwire.jit.decorators import ByteArray, Int64Array
from moodwire.kafka.codec import record_format
from moodwire.kafka.codec.records import MicroBatch, RecordContents

type SchemaKey = tuple[bytes, str]  # A schema id or GUID, and the topic, which determines the id's schema context.

_FRAME_SIZE_BY_MAGIC_BYTE = np.array([5, 17] + [0] * 254)


@dataclass(frozen=True, kw_only=True, slots=True)
class SchemaFrames:
    """The values and schema headers of a batch, and the size of the frame in each. At most one of the two is not 0."""

    values: BinaryColumn
    headers: BinaryColumn
    value_frame_sizes: Int64Array
    header_frame_sizes: Int64Array

    def get_schema_keys(self, topics: Sequence[str]) -> list[SchemaKey | None]:
        """Return each record's schema key, or None if it has no frame. `topics` has the topic of each record."""
        schema_ids = _extract_schema_ids(self.values, self.value_frame_sizes)
        if self.header_frame_sizes.any():
            header_ids = _extract_schema_ids(self.headers, self.header_frame_sizes)
            schema_ids = [value_id or header_id for value_id, header_id in zip(schema_ids, header_ids, strict=True)]
        if schema_ids and schema_ids[0] and schema_ids.count(schema_ids[0]) == topics.count(topics[0]) == len(topics):
            return [(schema_ids[0], topics[0])] * len(topics)  # A shared key is allocated and hashed only once.
        return [(schema_id, topic) if schema_id else None for schema_id, topic in zip(schema_ids, topics, strict=True)]

    def get_payloads(self) -> list[bytes | None]:
        """Return each value without its frame. Protobuf message indexes in a header are prepended to the value."""
        payloads = _strip_frames(self.values, self.value_frame_sizes).to_list()
        message_indexes = _strip_frames(self.headers, self.header_frame_sizes)
        rows = np.flatnonzero((self.header_frame_sizes > 0) & (message_indexes.lengths > 0))
        for row, prefix in zip(rows.tolist(), message_indexes.take_rows(rows).to_list(), strict=True):
            payloads[row] = (prefix or b"") + (payloads[row] or b"")
        return payloads


def find_frames(contents: RecordContents, header_name: ByteArray = record_format.SCHEMA_HEADER) -> SchemaFrames | None:
    """Return the frames of `contents`, or None if no record has one."""
    values = contents.values
    headers = record_format.get_header_values(contents.headers, header_name)
    header_frame_sizes = np.where(values.lengths == NULL_LENGTH, 0, _measure_frames(headers))
    value_frame_sizes = np.where(header_frame_sizes, 0, _measure_frames(values))
    if not header_frame_sizes.any() and not value_frame_sizes.any():
        return None
    return SchemaFrames(
        values=values, headers=headers, value_frame_sizes=value_frame_sizes, header_frame_sizes=header_frame_sizes
    )


def find_tombstone_key_frames(contents: RecordContents) -> SchemaFrames | None:
    """Return frames whose `values` are the keys of the tombstones in `contents`, or None if no such key has a frame."""
    is_tombstone = contents.values.lengths == NULL_LENGTH
    if not is_tombstone.any():
        return None
    keys = contents.keys._replace(lengths=np.where(is_tombstone, contents.keys.lengths, NULL_LENGTH))
    return find_frames(contents._replace(values=keys), record_format.KEY_SCHEMA_HEADER)


def list_record_topics(records: MicroBatch, rows: Int64Array | slice = slice(None)) -> list[str]:
    """Return the topic of each of `rows` in `records`."""
    topics = [topic_partition.topic for topic_partition in records.topic_partitions]
    return list(map(topics.__getitem__, records.partition_indexes[rows].tolist()))


def _measure_frames(column: BinaryColumn) -> Int64Array:
    frame_sizes = np.zeros(len(column.starts), np.int64)
    non_empty_rows = np.flatnonzero(column.lengths > 0)
    frame_sizes[non_empty_rows] = _FRAME_SIZE_BY_MAGIC_BYTE[column.data[column.starts[non_empty_rows]]]
    return np.where(frame_sizes <= column.lengths, frame_sizes, 0)


def _strip_frames(column: BinaryColumn, frame_sizes: Int64Array) -> BinaryColumn:
    return BinaryColumn(column.data, column.starts + frame_sizes, column.lengths - frame_sizes)


def _extract_schema_ids(column: BinaryColumn, frame_sizes: Int64Array) -> list[bytes | None]:
    """Return each frame's id or GUID. A frame size of 0 gives the length NULL_LENGTH, and so None."""
    return BinaryColumn(column.data, column.starts + 1, frame_sizes - 1).to_list()
