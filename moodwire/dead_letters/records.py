"""The dead-letter format: the original record, with diagnostic headers appended to its headers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import cast

import numpy as np
from kafka import TopicPartition

from moodwire.jit.columns import NULL_LENGTH, BinaryColumn
from moodwire.kafka.codec.decompression import MAX_RECORD_BYTES
from moodwire.kafka.codec.record_format import RecordHeader, decode_headers, encode_headers
from moodwire.kafka.codec.records import MicroBatch, RecordContents
from moodwire.parsing.results import Rejection
from moodwire_schemas import dead_letter as header_names
from moodwire_schemas.messages import RejectReason

DEAD_LETTER_TOPIC_CONFIG = {
    "cleanup.policy": "delete",
    "retention.ms": str(30 * 24 * 3600 * 1000),
    "max.message.bytes": str(MAX_RECORD_BYTES),
}
_DIAGNOSTIC_HEADER_COUNT = 8  # Without the stub header.
_REQUIRED_HEADER_NAMES = header_names.HEADERS.keys() - {header_names.STUB}
_TOPIC_HEADER_NAME = header_names.TOPIC.encode()  # The first diagnostic header.
_OFFSET_HEADER_NAME = header_names.OFFSET.encode()
_TIMESTAMP_HEADER_NAME = header_names.SOURCE_TIMESTAMP.encode()
_ENCODED_STUB_HEADER = encode_headers([(header_names.STUB.encode(), b"true")])


@dataclass(frozen=True, kw_only=True)
class DeadLetter:
    """A decoded dead letter.

    Attributes:
        partition: Its partition in the dead-letter topic.
        offset: Its offset in the dead-letter topic.
        headers: The original record's headers, without the diagnostic ones.
        group: The consumer group of the worker that rejected the record.
        is_stub: Whether the key, value and headers were omitted because the record was too large.
    """

    partition: int
    offset: int
    key: bytes | None
    value: bytes | None
    headers: list[RecordHeader]
    source_topic_partition: TopicPartition
    source_offset: int
    source_timestamp: int
    group: str
    reason: str
    detail: str
    is_stub: bool

    @property
    def source_position(self) -> str:
        """The original record's position, as `topic:partition:offset`."""
        return f"{self.source_topic_partition.topic}:{self.source_topic_partition.partition}:{self.source_offset}"


def encode_dead_letters(
    records: MicroBatch, rows: list[int], rejections: Mapping[int, Rejection], group: str, max_batch_bytes: int
) -> RecordContents:
    """Build a dead letter for each of `rows`, in order.

    Args:
        records: The consumed records.
        rows: Indexes into `records`. Not empty.
        rejections: The rejection of each row.
        group: The worker's consumer group.
        max_batch_bytes: The dead-letter topic's size limit. A dead letter that would exceed it becomes a stub, which
            has only the diagnostic headers. So does one of `records.dropped_rows`.
    """
    row_indexes = np.array(rows)
    originals = records.contents.take_rows(row_indexes)
    diagnostic_headers = _encode_diagnostic_headers(
        topic_partitions=map(records.topic_partitions.__getitem__, records.partition_indexes[row_indexes].tolist()),
        offsets=records.offsets[row_indexes].tolist(),
        timestamps=records.timestamps[row_indexes].tolist(),
        rejections=map(rejections.__getitem__, rows),
        groups=[group] * len(rows),
    )
    sizes = originals.compute_batch_sizes() + np.fromiter(map(len, diagnostic_headers), np.int64)
    stub_mask = (sizes > max_batch_bytes) | np.isin(row_indexes, records.dropped_rows)
    headers = [
        diagnostic + _ENCODED_STUB_HEADER if is_stub else (original or b"") + diagnostic
        for original, diagnostic, is_stub in zip(
            originals.headers.to_list(), diagnostic_headers, stub_mask.tolist(), strict=True
        )
    ]
    return RecordContents(
        keys=originals.keys._replace(lengths=np.where(stub_mask, NULL_LENGTH, originals.keys.lengths)),
        values=originals.values._replace(lengths=np.where(stub_mask, NULL_LENGTH, originals.values.lengths)),
        headers=BinaryColumn.from_items(headers),
        header_counts=np.where(stub_mask, 1, originals.header_counts) + _DIAGNOSTIC_HEADER_COUNT,
    )


def decode_dead_letters(records: MicroBatch) -> list[DeadLetter]:
    """Decode the records of a dead-letter or replay topic. Skip any without Moodwire's diagnostic headers."""
    dead_letters = []
    contents = records.contents
    items = zip(contents.keys.to_list(), contents.values.to_list(), contents.headers.to_list(), strict=True)
    for row, (key, value, encoded_headers) in enumerate(items):
        headers = decode_headers(encoded_headers or b"")
        # The last occurrence, because the original may be another system's dead letter with the same header names.
        diagnostics_start = max(
            (index for index, (name, _) in enumerate(headers) if name == _TOPIC_HEADER_NAME), default=0
        )
        diagnostics = {
            name.decode("latin-1"): (header_value or b"").decode(errors="replace")
            for name, header_value in headers[diagnostics_start:]
        }
        if not diagnostics.keys() >= _REQUIRED_HEADER_NAMES:
            continue
        source_partition = int(diagnostics[header_names.PARTITION])
        dead_letter = DeadLetter(
            partition=records.get_topic_partition(row).partition,
            offset=int(records.offsets[row]),
            key=key,
            value=value,
            headers=headers[:diagnostics_start],
            source_topic_partition=TopicPartition(diagnostics[header_names.TOPIC], source_partition),
            source_offset=int(diagnostics[header_names.OFFSET]),
            source_timestamp=int(diagnostics[header_names.SOURCE_TIMESTAMP]),
            group=diagnostics[header_names.GROUP],
            reason=diagnostics[header_names.REASON],
            detail=diagnostics[header_names.DETAIL],
            is_stub=header_names.STUB in diagnostics,
        )
        dead_letters.append(dead_letter)
    return dead_letters


def encode_replay_records(dead_letters: list[DeadLetter]) -> RecordContents:
    """Build records for the replay topic. They have the dead-letter format, which preserves their source positions."""
    diagnostic_headers = _encode_diagnostic_headers(
        topic_partitions=[letter.source_topic_partition for letter in dead_letters],
        offsets=[letter.source_offset for letter in dead_letters],
        timestamps=[letter.source_timestamp for letter in dead_letters],
        rejections=[Rejection(cast(RejectReason, letter.reason), letter.detail) for letter in dead_letters],
        groups=[letter.group for letter in dead_letters],
    )
    headers = [
        letter.headers + decode_headers(diagnostic)
        for letter, diagnostic in zip(dead_letters, diagnostic_headers, strict=True)
    ]
    return _build_contents(dead_letters, headers)


def restore_original_records(replay_records: MicroBatch) -> MicroBatch:
    """Convert records of the replay topic to their originals. Only `next_offsets` still refers to the replay topic."""
    dead_letters = decode_dead_letters(replay_records)
    record_partitions = [dead_letter.source_topic_partition for dead_letter in dead_letters]
    topic_partitions = list(dict.fromkeys(record_partitions))
    return MicroBatch(
        contents=_build_contents(dead_letters, [dead_letter.headers for dead_letter in dead_letters]),
        topic_partitions=topic_partitions,
        partition_indexes=np.array([topic_partitions.index(partition) for partition in record_partitions], np.int64),
        offsets=np.array([dead_letter.source_offset for dead_letter in dead_letters], np.int64),
        timestamps=np.array([dead_letter.source_timestamp for dead_letter in dead_letters], np.int64),
        dropped_rows=[],
        next_offsets=replay_records.next_offsets,
    )


def _build_contents(dead_letters: list[DeadLetter], headers: list[list[RecordHeader]]) -> RecordContents:
    return RecordContents.from_lists(
        values=[dead_letter.value for dead_letter in dead_letters],
        keys=[dead_letter.key for dead_letter in dead_letters],
        headers=headers,
    )


def _encode_diagnostic_headers(
    topic_partitions: Iterable[TopicPartition],
    offsets: list[int],
    timestamps: list[int],
    rejections: Iterable[Rejection],
    groups: Iterable[str],
) -> list[bytes]:
    """Return the headers of each dead letter in wire format. Each argument has one item for each."""
    fragments = zip(
        map(_encode_common_headers, topic_partitions, rejections, groups, strict=True),
        _encode_integer_headers(_OFFSET_HEADER_NAME, offsets),
        _encode_integer_headers(_TIMESTAMP_HEADER_NAME, timestamps),
        strict=True,
    )
    return list(map(b"".join, fragments))


def _encode_integer_headers(name: bytes, numbers: list[int]) -> list[bytes]:
    values = [b"%d" % number for number in numbers]
    prefixes = {length: encode_headers([(name, bytes(length))])[:-length] for length in set(map(len, values))}
    return [prefixes[len(value)] + value for value in values]


@lru_cache(maxsize=1024)
def _encode_common_headers(topic_partition: TopicPartition, rejection: Rejection, group: str) -> bytes:
    headers = {
        header_names.TOPIC: topic_partition.topic,
        header_names.PARTITION: str(topic_partition.partition),
        header_names.STAGE: header_names.VALUE_CONVERTER_STAGE,
        header_names.REASON: rejection.reason,
        header_names.DETAIL: rejection.detail,
        header_names.GROUP: group,
    }
    return encode_headers((name.encode(), value.encode()) for name, value in headers.items())
