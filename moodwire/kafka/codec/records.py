"""Records as columns: fetched batches are decoded into micro-batches, and output is accumulated into batches."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from crc32c import crc32c
from kafka import TopicPartition
from kafka.errors import CorruptRecordError

from moodwire.errors import InputError
from moodwire.jit.columns import BinaryColumn
from moodwire.jit.decorators import Int64Array, RecordArray
from moodwire.kafka.codec import record_format
from moodwire.kafka.codec.decompression import BatchDecompressor, RecordChunk
from moodwire.kafka.codec.record_format import RecordColumns, RecordHeader, encode_headers
from moodwire.kafka.patches.internals import is_abort_marker

type PartitionOffsets = dict[TopicPartition, int]

# The limits of a micro-batch.
MAX_BATCH_RECORDS = 8192
MAX_BATCH_BYTES = 4 * 2**20


@dataclass(frozen=True, kw_only=True)
class FetchResult:
    """The verified record batches that one fetch returned for a partition.

    Attributes:
        data: The fetched bytes.
        batches: The BATCH_HEADER_DTYPE headers of the batches in `data`, except control batches and aborted ones.
        first_offset: The requested offset. The first batch can contain earlier records.
        next_offset: The offset to fetch next.
        leader_epoch: The leader epoch of the last batch, or -1.
    """

    topic_partition: TopicPartition
    data: memoryview
    batches: RecordArray
    first_offset: int
    next_offset: int
    leader_epoch: int

    @classmethod
    def create_empty(cls, topic_partition: TopicPartition, offset: int, leader_epoch: int = -1) -> FetchResult:
        """Create a result that has no batches and only carries `offset`."""
        return cls(
            topic_partition=topic_partition,
            data=memoryview(b""),
            batches=np.empty(0, record_format.BATCH_HEADER_DTYPE),
            first_offset=offset,
            next_offset=offset,
            leader_epoch=leader_epoch,
        )

    @classmethod
    def from_bytes(
        cls, topic_partition: TopicPartition, offset: int, raw: bytes, aborted_transactions: list[tuple[int, int]]
    ) -> FetchResult:
        """Parse the batch headers in a fetch response and verify the checksums.

        Args:
            topic_partition: The partition that was fetched.
            offset: The requested offset.
            raw: The record batches. A truncated last batch is ignored.
            aborted_transactions: The (first offset, producer id) of each aborted transaction in the response.
        """
        data = memoryview(raw)
        batches = record_format.parse_batch_headers(np.frombuffer(data.toreadonly(), np.uint8))
        if not len(batches):
            return cls.create_empty(topic_partition, offset)
        topic, partition = topic_partition
        if (batches["magic"] != record_format.FORMAT_VERSION).any():
            raise InputError(f"topic {topic} contains records in a format from before Kafka 0.11")
        for start, end, crc in _iter_fields(batches, "start", "end", "crc"):
            if crc32c(data[start + record_format.CRC_START_OFFSET : end]) != crc:
                raise CorruptRecordError(f"a batch of {topic}/{partition} has an invalid checksum")
        is_visible = batches["attributes"] & record_format.CONTROL == 0
        if aborted_transactions:
            is_visible[_find_aborted_batches(data, batches, aborted_transactions)] = False
        return cls(
            topic_partition=topic_partition,
            data=data,
            batches=batches.compress(is_visible),
            first_offset=offset,
            next_offset=max(offset, int(batches["next_offset"][-1])),
            leader_epoch=int(batches["leader_epoch"][-1]),
        )


def _iter_fields(array: RecordArray, *names: str) -> Iterator[tuple[int, ...]]:
    """Iterate over the fields `names` of each item. Python integers are much faster to access than NumPy scalars."""
    return zip(*[array[name].tolist() for name in names], strict=True)


def _find_aborted_batches(
    data: memoryview, batches: RecordArray, aborted_transactions: list[tuple[int, int]]
) -> list[int]:
    """Return the indexes of each producer's batches from an aborted transaction's first offset to its abort marker."""
    upcoming_transactions = deque(sorted(aborted_transactions))
    aborted_producer_ids = set()
    indexes = []
    fields = _iter_fields(batches, "start", "end", "next_offset", "producer_id", "attributes")
    for index, (start, end, next_offset, producer_id, attributes) in enumerate(fields):
        while upcoming_transactions and upcoming_transactions[0][0] < next_offset:
            _, aborted_producer_id = upcoming_transactions.popleft()
            aborted_producer_ids.add(aborted_producer_id)
        if producer_id in aborted_producer_ids and attributes & record_format.TRANSACTIONAL:
            indexes.append(index)
            if attributes & record_format.CONTROL and is_abort_marker(data[start:end]):
                aborted_producer_ids.remove(producer_id)
    return indexes


class RecordContents(NamedTuple):
    """The keys, values and headers of records. An item of `headers` is all headers of a record, in wire format."""

    keys: BinaryColumn
    values: BinaryColumn
    headers: BinaryColumn
    header_counts: Int64Array

    @classmethod
    def from_lists(
        cls,
        values: Sequence[bytes | None],
        keys: Sequence[bytes | None] | None = None,
        headers: Sequence[list[RecordHeader]] | None = None,
    ) -> RecordContents:
        """Build the columns from sequences of equal length. By default, records have null keys and no headers."""
        record_count = len(values)
        if headers:
            encoded_headers = [encode_headers(record_headers) for record_headers in headers]
            header_counts = np.array([len(record_headers) for record_headers in headers], np.int64)
        else:
            encoded_headers = [b""] * record_count
            header_counts = np.zeros(record_count, np.int64)
        return cls(
            keys=BinaryColumn.from_items(keys or [None] * record_count),
            values=BinaryColumn.from_items(values),
            headers=BinaryColumn.from_items(encoded_headers),
            header_counts=header_counts,
        )

    def take_rows(self, rows: Int64Array | slice) -> RecordContents:
        """Return the records at `rows`, without copying their bytes."""
        return RecordContents(
            keys=self.keys.take_rows(rows),
            values=self.values.take_rows(rows),
            headers=self.headers.take_rows(rows),
            header_counts=self.header_counts[rows],
        )

    def compute_batch_sizes(self) -> Int64Array:
        """Return, for each record, an upper bound on the size in bytes of a batch that contains only that record."""
        overhead_bytes = record_format.BATCH_HEADER_BYTES + record_format.RECORD_OVERHEAD_BYTES
        return np.asarray(self.keys.lengths + self.values.lengths + self.headers.lengths + overhead_bytes)


@dataclass(frozen=True, kw_only=True)
class MicroBatch:
    """Consumed records that are processed together. Each array has one item per record.

    Attributes:
        partition_indexes: Indexes into `topic_partitions`.
        dropped_rows: The records above MAX_RECORD_BYTES, of which only the offset and the timestamp were read.
        next_offsets: The offsets to commit after this micro-batch and all earlier ones have been processed.
    """

    contents: RecordContents
    topic_partitions: list[TopicPartition]
    partition_indexes: Int64Array
    offsets: Int64Array
    timestamps: Int64Array
    dropped_rows: list[int]
    next_offsets: PartitionOffsets

    @classmethod
    def create_empty(cls) -> MicroBatch:
        """Create a micro-batch with no records and no offsets to commit."""
        empty = np.empty(0, np.int64)
        return cls(
            contents=RecordContents.from_lists([]),
            topic_partitions=[],
            partition_indexes=empty,
            offsets=empty,
            timestamps=empty,
            dropped_rows=[],
            next_offsets={},
        )

    def __len__(self) -> int:
        return len(self.offsets)

    def get_topic_partition(self, row: int) -> TopicPartition:
        """Return the partition that the record at `row` was read from."""
        return self.topic_partitions[self.partition_indexes[row]]

    def take_first_rows(self, count: int) -> MicroBatch:
        """Return the first `count` records, with `next_offsets` adjusted. The records must be in fetch order."""
        if count >= len(self):
            return self
        partition_indexes = self.partition_indexes[:count]
        offsets = self.offsets[:count]
        return MicroBatch(
            contents=self.contents.take_rows(slice(count)),
            topic_partitions=self.topic_partitions,
            partition_indexes=partition_indexes,
            offsets=offsets,
            timestamps=self.timestamps[:count],
            dropped_rows=[row for row in self.dropped_rows if row < count],
            next_offsets=_compute_next_offsets(self.topic_partitions, partition_indexes, offsets),
        )

    def truncate_to_offsets(self, end_offsets: Sequence[float]) -> MicroBatch:
        """Return the records before `end_offsets`, which is parallel to `topic_partitions` and may contain infinity."""
        rows = np.flatnonzero(self.offsets < np.array(end_offsets)[self.partition_indexes])
        end_by_partition = dict(zip(self.topic_partitions, end_offsets, strict=True))
        return MicroBatch(
            contents=self.contents.take_rows(rows),
            topic_partitions=self.topic_partitions,
            partition_indexes=self.partition_indexes[rows],
            offsets=self.offsets[rows],
            timestamps=self.timestamps[rows],
            dropped_rows=np.flatnonzero(np.isin(rows, self.dropped_rows)).tolist(),
            next_offsets={
                topic_partition: int(min(offset, end_by_partition[topic_partition]))
                for topic_partition, offset in self.next_offsets.items()
            },
        )


def _compute_next_offsets(
    topic_partitions: list[TopicPartition], partition_indexes: Int64Array, offsets: Int64Array
) -> PartitionOffsets:
    """Return the offset after each partition's last record."""
    last_rows = np.flatnonzero(np.diff(partition_indexes, append=-1))
    return {topic_partitions[partition_indexes[row]]: int(offsets[row]) + 1 for row in last_rows}


def iter_micro_batches(
    fetches: Sequence[FetchResult], max_records: int = MAX_BATCH_RECORDS, max_bytes: int = MAX_BATCH_BYTES
) -> Iterator[MicroBatch]:
    """Decode a poll's batches into micro-batches. Small batches, which live producers write, are concatenated.

    The last micro-batch may be empty: it still advances the offsets past control batches and aborted transactions.

    Args:
        fetches: The results of one poll.
        max_records: The maximum number of records in a micro-batch.
        max_bytes: The decompressed size at which a micro-batch is complete. Its last chunk may exceed it.
    """
    if not fetches:
        return
    decompressor = BatchDecompressor()
    buffer = _ChunkBuffer(fetches)
    first_batch_index = 0
    for fetch in fetches:
        fields = _iter_fields(fetch.batches, "start", "end", "attributes")
        for batch_index, (start, end, attributes) in enumerate(fields, first_batch_index):
            payload = fetch.data[start + record_format.BATCH_HEADER_BYTES : end]
            if not payload:  # Compaction has removed all records of the batch.
                continue
            for chunk in decompressor.decompress_chunks(attributes & record_format.CODEC_MASK, payload):
                if buffer.size >= max_bytes:
                    yield from buffer.drain_micro_batches(max_records, is_final=False)
                # Inlined, because a method call per batch is measurable when each batch has one record.
                buffer.chunks.append(chunk)
                buffer.batch_indexes.append(batch_index)
                buffer.size += len(chunk)
        first_batch_index += len(fetch.batches)
    yield from buffer.drain_micro_batches(max_records, is_final=True)


class _ChunkBuffer:
    """The decompressed chunks of a poll that are not parsed yet. Batches are numbered across all its fetches."""

    def __init__(self, fetches: Sequence[FetchResult]) -> None:
        self.chunks: list[RecordChunk] = []
        self.batch_indexes: list[int] = []  # The batch of each chunk.
        self.size = 0
        self._topic_partitions = [fetch.topic_partition for fetch in fetches]
        self._first_offsets = np.array([fetch.first_offset for fetch in fetches])
        self._final_offsets = {fetch.topic_partition: fetch.next_offset for fetch in fetches}
        # Joined as bytes: np.concatenate promotes structured dtypes in Python, once per array.
        joined_headers = bytearray().join([fetch.batches.tobytes() for fetch in fetches])
        self._batches = np.frombuffer(joined_headers, record_format.BATCH_HEADER_DTYPE)
        self._batch_partition_indexes = np.repeat(np.arange(len(fetches)), [len(fetch.batches) for fetch in fetches])
        self._unparsed_record_counts = self._batches["record_count"].copy()

    def drain_micro_batches(self, max_records: int, *, is_final: bool) -> Iterator[MicroBatch]:
        """Empty the buffer. If `is_final`, yield at least one micro-batch; the last has the poll's next offsets."""
        records, partition_indexes = self._parse_chunks(is_final=is_final)
        is_requested = records.offsets >= self._first_offsets[partition_indexes]
        if not is_requested.all():
            records = records.take_rows(np.flatnonzero(is_requested))
            partition_indexes = partition_indexes[is_requested]
        record_count = len(partition_indexes)
        for start in range(0, max(record_count, is_final), max_records):
            rows = slice(start, start + max_records)
            columns = records if record_count <= max_records else records.take_rows(rows)
            if is_final and rows.stop >= record_count:
                next_offsets = self._final_offsets
            else:
                next_offsets = _compute_next_offsets(self._topic_partitions, partition_indexes[rows], columns.offsets)
            is_dropped = (columns.attributes == record_format.CONTENT_DROPPED) & (columns.values.lengths < 0)
            yield MicroBatch(
                contents=RecordContents(
                    keys=columns.keys,
                    values=columns.values,
                    headers=columns.headers,
                    header_counts=columns.header_counts,
                ),
                topic_partitions=self._topic_partitions,
                partition_indexes=partition_indexes[rows],
                offsets=columns.offsets,
                timestamps=columns.timestamps,
                dropped_rows=np.flatnonzero(is_dropped).tolist(),
                next_offsets=next_offsets,
            )

    def _parse_chunks(self, *, is_final: bool) -> tuple[RecordColumns, Int64Array]:
        """Parse and remove the buffered chunks. Return their records, and the partition index of each record."""
        data = np.frombuffer(bytearray().join(self.chunks), np.uint8)
        chunk_ends = np.fromiter(map(len, self.chunks), np.int64, len(self.chunks)).cumsum()
        chunk_batch_indexes = np.array(self.batch_indexes, np.int64)
        self.chunks = []
        self.batch_indexes = []
        self.size = 0
        try:
            records = record_format.parse_records(data, chunk_ends, self._batches.take(chunk_batch_indexes))
        except ValueError as error:
            raise CorruptRecordError(str(error)) from None
        record_batch_indexes = chunk_batch_indexes[records.chunk_indexes]
        self._unparsed_record_counts -= np.bincount(record_batch_indexes, minlength=len(self._batches))
        # Unless the poll is exhausted, more chunks of the last batch may follow.
        self._check_record_counts(len(self._batches) if is_final else chunk_batch_indexes[-1])
        return records, self._batch_partition_indexes[record_batch_indexes]

    def _check_record_counts(self, batch_count: int) -> None:
        """Verify that each of the first `batch_count` batches had the number of records that its header declares."""
        mismatched_indexes = np.flatnonzero(self._unparsed_record_counts[:batch_count])
        if len(mismatched_indexes):
            topic, partition = self._topic_partitions[self._batch_partition_indexes[mismatched_indexes[0]]]
            raise CorruptRecordError(f"a batch of {topic}/{partition} does not match the record count in its header")


@dataclass
class EncodedBatch:
    """The uncompressed records of an outgoing batch, without its header."""

    partition: int
    record_count: int = 0
    encoded: bytearray = field(default_factory=bytearray)


class RecordAccumulator:
    """Collects the records of one topic into full batches: each request costs the client about 1 ms, at any size."""

    def __init__(self) -> None:
        self.open_batches: dict[int, EncodedBatch] = {}  # By partition.

    def add_records(
        self, partitions: Int64Array, contents: RecordContents, max_batch_bytes: int
    ) -> Iterator[EncodedBatch]:
        """Append record i to the open batch of `partitions[i]`, and yield the batches that become full.

        `partitions` must not be empty, and the caller must exhaust the iterator.
        """
        if partitions.min() < 0:
            raise ValueError(f"partitions must be non-negative, got {partitions.min()}")
        partition_count = max(int(partitions.max()), max(self.open_batches, default=0)) + 1
        batch_states = np.zeros(partition_count, record_format.OPEN_BATCH_DTYPE)
        record_counts = batch_states["record_count"]
        sizes = batch_states["size"]
        for partition, batch in self.open_batches.items():
            record_counts[partition] = batch.record_count
            sizes[partition] = len(batch.encoded)
        encoded, runs = record_format.write_records(
            keys=contents.keys,
            values=contents.values,
            headers=contents.headers,
            header_counts=contents.header_counts,
            partitions=partitions,
            open_batches=batch_states,
            max_bytes=max_batch_bytes - record_format.BATCH_HEADER_BYTES,
        )
        fields = _iter_fields(runs, "partition", "starts_batch", "batch_record_count", "start", "end")
        for partition, starts_batch, record_count, start, end in fields:
            if starts_batch:
                if partition in self.open_batches:
                    yield self.open_batches[partition]
                self.open_batches[partition] = EncodedBatch(partition)
            self.open_batches[partition].record_count = record_count
            self.open_batches[partition].encoded += encoded[start:end].data
