"""Implements --schema-registry-url. Each partition blocks at its first record whose schema is unresolved."""

import logging
import math
import time
from dataclasses import dataclass

import numpy as np
from kafka import TopicPartition

from moodwire.dead_letters.records import decode_dead_letters
from moodwire.errors import ThrottledLogger
from moodwire.jit.columns import BinaryColumn
from moodwire.kafka.codec.records import FetchResult, MicroBatch, PartitionOffsets, RecordContents
from moodwire.parsing.results import Rejection
from moodwire.schema_registry.avro_events import AvroEventEncoder
from moodwire.schema_registry.client import SchemaRegistryClient
from moodwire.schema_registry.decoding import decode_frames
from moodwire.schema_registry.schema_cache import SchemaCache, SchemaLookupResult, SchemaRequest
from moodwire.schema_registry.wire_format import SchemaKey, find_frames, find_tombstone_key_frames, list_record_topics
from moodwire_schemas.avro import build_avro_schema
from moodwire_worker.monitoring import metrics
from moodwire_worker.settings import WorkerSettings

_LOOKUP_TIMEOUT_SECONDS = 0.2  # A short wait is cheaper than rewinding the records and fetching them again.
_UNREADY_AFTER_SECONDS = 2
log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class _PendingRecord:
    """A record that cannot be decoded until `request` is resolved."""

    partition: TopicPartition
    offset: int
    request: SchemaRequest


@dataclass(frozen=True, kw_only=True)
class _BlockedPartition:
    record: _PendingRecord
    start_time: float


@dataclass(frozen=True, kw_only=True)
class _FetchMarker:
    """A partition's records before `end_offset` had been fetched by `fetch_time`."""

    end_offset: int
    fetch_time: float


class SchemaResolver:
    """Looks up the schemas of input records without stalling the poll loop.

    Attributes:
        encoder: The encoder for --output-format avro, which `start_session` creates.
    """

    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._client = SchemaRegistryClient(settings)
        self._cache = SchemaCache(self._client, settings.id_path)
        self._error_log = ThrottledLogger(log)
        # The last micro-batch's schemas, which stay available even if the cache evicts them.
        self._batch_schemas: dict[SchemaKey, SchemaLookupResult] = {}
        self._blocked: dict[TopicPartition, _BlockedPartition] = {}
        self._fetch_markers: dict[TopicPartition, _FetchMarker] = {}
        self._last_poll_time = 0.0
        self.encoder: AvroEventEncoder | None = None

    def start_session(self) -> None:
        """Reset the per-partition state and, for Avro output, register the event schema.

        Raises:
            UnreachableError: The event schema cannot be registered yet.
        """
        self._blocked = {}
        self._fetch_markers = {}
        if self._settings.output_format == "avro" and not self.encoder:
            self.encoder = AvroEventEncoder(
                self._client.register_schema(f"{self._settings.output_topic}-value", build_avro_schema())
            )

    def record_poll(self, fetches: list[FetchResult]) -> None:
        """Record when these records were first fetched, and unblock their partitions."""
        self._last_poll_time = time.monotonic()
        for fetch in reversed(fetches):
            marker = self._fetch_markers.get(fetch.topic_partition)
            if marker is None or marker.end_offset <= fetch.first_offset:
                self._fetch_markers[fetch.topic_partition] = _FetchMarker(
                    end_offset=fetch.next_offset, fetch_time=self._last_poll_time
                )
            self._blocked.pop(fetch.topic_partition, None)

    def filter_decodable_records(self, records: MicroBatch) -> MicroBatch:
        """Return each partition's records up to the first one whose schema is unresolved."""
        frames = find_frames(records.contents)
        keys = frames.get_schema_keys(self._list_source_topics(records)) if frames else [None] * len(records)
        if key_frames := find_tombstone_key_frames(records.contents):  # A tombstone has no value, and so one schema.
            tombstone_keys = key_frames.get_schema_keys(self._list_source_topics(records))
            keys = [key or tombstone_key for key, tombstone_key in zip(keys, tombstone_keys, strict=True)]
        distinct_keys = dict.fromkeys(filter(None, keys))
        self._batch_schemas = self._cache.get_cached_results(distinct_keys)
        if len(self._batch_schemas) < len(distinct_keys):
            missing_keys = {row: key for row, key in enumerate(keys) if key and key not in self._batch_schemas}
            self._request_schemas(records, missing_keys)
        if not self._blocked:
            return records
        end_offsets = [
            self._blocked[partition].record.offset if partition in self._blocked else math.inf
            for partition in records.topic_partitions
        ]
        return records.truncate_to_offsets(end_offsets)

    def decode_values(self, records: MicroBatch, contents: RecordContents) -> tuple[BinaryColumn, dict[int, Rejection]]:
        """Return the values of `contents` as JSON, and the rejected rows.

        `contents` has a row for each of `records`, which the last `filter_decodable_records` call must have returned.
        """
        frames = find_frames(contents)
        if not frames:
            return contents.values, {}
        with metrics.STAGE_SECONDS.labels("decode").time():
            keys = frames.get_schema_keys(self._list_source_topics(records))
            values, rejections = decode_frames(frames, keys, self._batch_schemas)
            return BinaryColumn.from_items(values), rejections

    def decode_tombstone_keys(self, records: MicroBatch) -> dict[int, bytes]:
        """Return, by row, the JSON of the tombstones' keys that match a schema. `records` is as for `decode_values`."""
        frames = find_tombstone_key_frames(records.contents)
        if not frames:
            return {}
        keys = frames.get_schema_keys(self._list_source_topics(records))
        decoded_keys, _ = decode_frames(frames, keys, self._batch_schemas)
        return {row: decoded for row, decoded in enumerate(decoded_keys) if decoded and keys[row]}

    def refresh_blocked_partitions(self, offsets: PartitionOffsets) -> set[TopicPartition]:
        """Return the partitions that are still blocked at `offsets`, the fetch positions. A rebalance changes those."""
        candidates = {
            partition: blocked
            for partition, blocked in self._blocked.items()
            if offsets.get(partition) == blocked.record.offset
        }
        results = self._cache.resolve_requests((blocked.record.request for blocked in candidates.values()), 0)
        self._blocked = {
            partition: blocked for partition, blocked in candidates.items() if blocked.record.request not in results
        }
        return set(self._blocked)

    def get_unready_reason(self) -> str | None:
        """Log and return why partitions are blocked, once a lookup has failed or taken _UNREADY_AFTER_SECONDS."""
        if not self._blocked:
            return None
        blocked_seconds = time.monotonic() - min(blocked.start_time for blocked in self._blocked.values())
        if not self._cache.last_error and blocked_seconds < _UNREADY_AFTER_SECONDS:
            return None
        reason = self._cache.last_error or f"{self._client.name} is slow to return a schema"
        self._error_log.warn(f"Waiting: {reason}")
        return reason

    def _request_schemas(self, records: MicroBatch, keys_by_row: dict[int, SchemaKey]) -> None:
        """Look up the schemas, and block each partition at its first record whose lookup is still pending."""
        pending_records = []
        offsets = records.offsets[np.array(list(keys_by_row))].tolist()
        for (row, key), offset in zip(keys_by_row.items(), offsets, strict=True):
            partition = records.get_topic_partition(row)
            if partition not in self._blocked:
                marker = self._fetch_markers[partition]
                fetch_time = marker.fetch_time if offset < marker.end_offset else self._last_poll_time
                request = SchemaRequest(key=key, fetch_time=fetch_time)
                pending_records.append(_PendingRecord(partition=partition, offset=offset, request=request))
        requests = dict.fromkeys(record.request for record in pending_records)
        results = self._cache.resolve_requests(requests, 0 if self._blocked else _LOOKUP_TIMEOUT_SECONDS)
        self._batch_schemas |= {request.key: result for request, result in results.items()}
        for record in pending_records:
            if record.request not in results and record.partition not in self._blocked:
                self._blocked[record.partition] = _BlockedPartition(record=record, start_time=time.monotonic())

    def _list_source_topics(self, records: MicroBatch) -> list[str]:
        """Return each record's topic. For a replayed record, it is the topic that the original was read from."""
        topics = list_record_topics(records)
        if self._settings.replay_topic not in topics[:1]:  # A micro-batch never mixes replays with other records.
            return topics
        source_topics = {
            (replay.partition, replay.offset): replay.source_topic_partition.topic
            for replay in decode_dead_letters(records)
        }
        return [
            source_topics.get((records.get_topic_partition(row).partition, offset), topics[row])
            for row, offset in enumerate(records.offsets.tolist())
        ]
