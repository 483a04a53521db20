"""A model store backend in a compacted Kafka topic.

Partition 0 is a small index, and the only partition that workers poll. An object's primary record has the object's name
as its key. Its value is either the data or, for more than one chunk, the location of the chunks. These are in the last
partition, with the keys `<name>#<chunk index>`.

Kafka has no conditional write, but it orders the records of a partition. So `compare_and_swap` appends a CAS record:
the new data, with a unique key that contains the offset of the record that it replaces. Of the CAS records that replace
the same offset, the first takes effect. Its value is then copied to the primary record, where readers start.
"""

import struct
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import NamedTuple

import numpy as np
from kafka import KafkaAdminClient, TopicPartition

from moodwire.config.kafka import ClusterSettings
from moodwire.errors import ConfigurationError
from moodwire.kafka import topics
from moodwire.kafka.clients import open_admin
from moodwire.kafka.codec.records import PartitionOffsets, RecordContents
from moodwire.kafka.scan import scan_partitions
from moodwire.kafka.writer import open_writer

CHUNK_BYTES = 256 * 1024
_MAX_CHUNKS_IN_FLIGHT = 16
_INDEX_PARTITION = 0
# The first byte of an index value.
_INLINE_TAG = b"="
_CHUNKED_TAG = b"#"
_CHUNK_LOCATION_STRUCT = struct.Struct(">iqi")
_CAS_KEY_INFIX = "#replaces-"
# A slow writer may still copy an older value to the primary record, and readers then follow the CAS records from there.
_RETAINED_CAS_RECORD_COUNT = 20


class _IndexEntry(NamedTuple):
    offset: int
    value: bytes


class _ChunkLocation(NamedTuple):
    partition: int
    start_offset: int  # At or before the first chunk.
    chunk_count: int

    @classmethod
    def from_index_value(cls, value: bytes) -> _ChunkLocation:
        partition, start_offset, chunk_count = _CHUNK_LOCATION_STRUCT.unpack(value.removeprefix(_CHUNKED_TAG))
        return cls(partition=partition, start_offset=start_offset, chunk_count=chunk_count)

    def to_index_value(self) -> bytes:
        return _CHUNKED_TAG + _CHUNK_LOCATION_STRUCT.pack(self.partition, self.start_offset, self.chunk_count)


type _Index = dict[str, _IndexEntry]

_MISSING_ENTRY = _IndexEntry(offset=-1, value=b"")


class KafkaTopicBackend:
    """A StoreBackend in `topic`, which the first write creates."""

    def __init__(self, settings: ClusterSettings, topic: str) -> None:
        self.location = f"kafka://{topic}"
        self._settings = settings
        self._topic = topic
        self._exit_stack = ExitStack()
        self._cached_index: _Index = {}
        self._cache_key: tuple[str, PartitionOffsets] | None = None

    def get(self, name: str) -> bytes | None:
        """Return the object's data, or None if it is missing or incomplete."""
        return self._read_data(name, _resolve_latest_entry(self._read_index(), name).value)

    def put(self, name: str, data: bytes) -> None:
        """Write the primary record, and chunks if `data` exceeds CHUNK_BYTES."""
        last_partition = self._ensure_topic() - 1
        if len(data) <= CHUNK_BYTES:
            self._write_index_record(name, _INLINE_TAG + data)
            return
        chunks = [data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES)]
        (end_offset,) = self._get_end_offsets(last_partition).values()
        location = _ChunkLocation(partition=last_partition, start_offset=end_offset, chunk_count=len(chunks))
        # The index record precedes the chunks, so that those of an interrupted put can be found and deleted.
        self._write_index_record(name, location.to_index_value())
        self._write_records(last_partition, _build_chunk_keys(name, len(chunks)), chunks)

    def compare_and_swap(self, name: str, expected: bytes | None, data: bytes) -> None:
        """Append a CAS record with `data` if the object's data is `expected`."""
        self._ensure_topic()
        latest_entry = _resolve_latest_entry(self._read_index(), name)
        if self._read_data(name, latest_entry.value) != expected:
            return
        self._write_index_record(_build_cas_key_prefix(name, latest_entry) + uuid.uuid4().hex, _INLINE_TAG + data)
        # Copy the CAS record that took effect, from any writer, to the primary record, until no later one exists.
        while True:
            index = self._read_index()
            latest_entry = _resolve_latest_entry(index, name)
            if latest_entry.value == index.get(name, _MISSING_ENTRY).value:
                break
            self._write_index_record(name, latest_entry.value)
        cas_entries = _filter_cas_entries(index, name)
        earlier_keys = [key.encode() for key, entry in cas_entries.items() if entry.offset < latest_entry.offset]
        if obsolete_keys := earlier_keys[:-_RETAINED_CAS_RECORD_COUNT]:
            self._write_tombstones(_INDEX_PARTITION, obsolete_keys)

    def delete(self, name: str) -> None:
        """Write tombstones for the object's chunks and its primary record."""
        value = self._read_index().get(name, _MISSING_ENTRY).value
        if not value:
            return
        if value.startswith(_CHUNKED_TAG):
            location = _ChunkLocation.from_index_value(value)
            self._write_tombstones(location.partition, _build_chunk_keys(name, location.chunk_count))
        self._write_tombstones(_INDEX_PARTITION, [name.encode()])

    def list_names(self) -> list[str]:
        """Return the sorted keys of the primary records."""
        return sorted(key for key in self._read_index() if "#" not in key)

    def close(self) -> None:
        """Close the admin client, if it is open."""
        self._exit_stack.close()

    @cached_property
    def _admin(self) -> KafkaAdminClient:
        return self._exit_stack.enter_context(open_admin(self._settings))

    def _ensure_topic(self) -> int:
        """Create the topic if necessary, verify that it is compacted, and return its partition count."""
        partition_count = topics.ensure_topic(self._admin, self._topic, 2, {"cleanup.policy": "compact"})
        if topics.get_topic_config(self._admin, self._topic, "cleanup.policy") not in ("compact", None):
            raise ConfigurationError(
                f"topic {self._topic} needs cleanup.policy=compact, or Kafka will delete its models"
            )
        return partition_count

    def _get_end_offsets(self, partition: int) -> PartitionOffsets:
        return topics.get_end_offsets(self._admin, [TopicPartition(self._topic, partition)])

    def _read_data(self, name: str, index_value: bytes) -> bytes | None:
        """Return the data that `index_value` contains or references, or None if it is empty or a chunk is missing."""
        if not index_value.startswith(_CHUNKED_TAG):
            return index_value[len(_INLINE_TAG) :] if index_value else None
        location = _ChunkLocation.from_index_value(index_value)
        chunk_keys = _build_chunk_keys(name, location.chunk_count)
        expected_keys = set(chunk_keys)
        chunks: dict[bytes | None, bytes] = {}
        start_offsets = {TopicPartition(self._topic, location.partition): location.start_offset}
        for records in scan_partitions(self._settings, start_offsets, self._get_end_offsets(location.partition)):
            pairs = zip(records.contents.keys.to_list(), records.contents.values.to_list(), strict=True)
            chunks |= {key: chunk for key, chunk in pairs if key in expected_keys and chunk}
            if len(chunks) == location.chunk_count:
                return b"".join(chunks[key] for key in chunk_keys)
        return None

    def _read_index(self) -> _Index:
        """Return the last record of each key that is not deleted, ordered by the key's first record."""
        topic_id = topics.get_topic_id(self._admin, self._topic)
        if topic_id is None:
            self._cache_key = None
            return {}
        end_offsets = self._get_end_offsets(_INDEX_PARTITION)
        cache_key = (topic_id, end_offsets)  # A recreated topic can have the same end offset.
        if cache_key != self._cache_key:
            index = {}
            for records in scan_partitions(self._settings, dict.fromkeys(end_offsets, 0), end_offsets):
                keys = records.contents.keys.to_list()
                values = records.contents.values.to_list()
                for key, offset, value in zip(keys, records.offsets.tolist(), values, strict=True):
                    index[(key or b"").decode(errors="replace")] = _IndexEntry(offset, value or b"")
            self._cached_index = {key: entry for key, entry in index.items() if key and entry.value}
            self._cache_key = cache_key
        return self._cached_index

    def _write_index_record(self, key: str, value: bytes) -> None:
        self._write_records(_INDEX_PARTITION, [key.encode()], [value])

    def _write_tombstones(self, partition: int, keys: list[bytes]) -> None:
        self._write_records(partition, keys, [None] * len(keys))

    def _write_records(self, partition: int, keys: list[bytes], values: Sequence[bytes | None]) -> None:
        with open_writer(self._settings) as writer:
            for start in range(0, len(keys), _MAX_CHUNKS_IN_FLIGHT):
                rows = slice(start, start + _MAX_CHUNKS_IN_FLIGHT)
                contents = RecordContents.from_lists(values[rows], keys=keys[rows])
                writer.send_records(self._topic, np.full(len(keys[rows]), partition), contents, CHUNK_BYTES)
                writer.commit()


def _filter_cas_entries(index: _Index, name: str) -> _Index:
    return {key: entry for key, entry in index.items() if key.startswith(name + _CAS_KEY_INFIX)}


def _resolve_latest_entry(index: _Index, name: str) -> _IndexEntry:
    """Start at the CAS record that the primary record is a copy of, and follow each CAS record that took effect."""
    cas_entries = _filter_cas_entries(index, name)
    primary_entry = index.get(name, _MISSING_ENTRY)
    latest_entry = next((entry for entry in cas_entries.values() if entry.value == primary_entry.value), primary_entry)
    for key, entry in cas_entries.items():
        if key.startswith(_build_cas_key_prefix(name, latest_entry)):
            latest_entry = entry
    return latest_entry


def _build_cas_key_prefix(name: str, replaced_entry: _IndexEntry) -> str:
    return f"{name}{_CAS_KEY_INFIX}{replaced_entry.offset}-"


def _build_chunk_keys(name: str, chunk_count: int) -> list[bytes]:
    return [f"{name}#{chunk_index}".encode() for chunk_index in range(chunk_count)]
