"""Replay: copying pending dead letters to the pipeline's replay topic, in one transaction with the replay state."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain

import lz4.frame
import numpy as np
from kafka import KafkaAdminClient, TopicPartition

from moodwire.config.kafka import ClusterSettings
from moodwire.config.pipeline import PipelineSettings
from moodwire.dead_letters.records import DEAD_LETTER_TOPIC_CONFIG, DeadLetter, encode_replay_records
from moodwire.dead_letters.replay_state import ReplayState, create_replay_cursor_store, scan_pipeline_dead_letters
from moodwire.kafka import topics
from moodwire.kafka.clients import open_admin
from moodwire.kafka.codec.record_format import decode_headers, encode_headers
from moodwire.kafka.errors import build_missing_acl_error
from moodwire.kafka.scan import get_offset_range, scan_partitions
from moodwire.kafka.writer import open_writer

type _SourcePosition = tuple[TopicPartition, int]

_OVERHEAD_BYTES = 1024  # The batch header, the record's framing and the diagnostic headers.
_DELETED_KEY_OFFSET = -1


@dataclass(kw_only=True)
class ReplayResult:
    """The outcome of a replay.

    Attributes:
        replayed_count: Dead letters that were written to the replay topic.
        superseded_count: Dead letters that were skipped because their key has changed in a compacted source topic.
        failures: A message for each dead letter that cannot be replayed, and so remains pending.
    """

    replayed_count: int = 0
    superseded_count: int = 0
    failures: list[str] = field(default_factory=list)


def replay_dead_letters(settings: PipelineSettings, reasons: Collection[str] = ()) -> ReplayResult:
    """Replay the pending dead letters that have one of `reasons`, or all pending ones if it is empty.

    Only dead letters that exist at the start are replayed, so a record that is rejected again causes no loop.
    """
    cursor_store = create_replay_cursor_store(settings)
    result = ReplayResult()
    topic = settings.replay_topic
    transactional_id = settings.get_transactional_id(f"{settings.dead_letter_topic}.replay")
    with open_admin(settings) as admin, open_writer(settings, transactional_id) as writer:
        state = ReplayState(cursor_store.acquire_cursor(writer))
        _, end_offsets = get_offset_range(settings, settings.dead_letter_topic)
        partition_count = topics.ensure_topic(admin, topic, len(end_offsets), preferred_config=DEAD_LETTER_TOPIC_CONFIG)
        max_batch_bytes = topics.get_max_batch_bytes(admin, settings, topic)

        def iter_pending_batches() -> Iterator[list[DeadLetter]]:
            # Stubs are restored here, outside the transaction, because each requires a separate read.
            for dead_letters in scan_pipeline_dead_letters(settings, end_offsets):
                pending = [
                    _restore_stub(settings, admin, dead_letter) if dead_letter.is_stub else dead_letter
                    for dead_letter in dead_letters
                    if not state.is_replayed(dead_letter) and (not reasons or dead_letter.reason in reasons)
                ]
                if pending:
                    yield pending

        superseded_positions = _find_superseded_positions(settings, admin, chain.from_iterable(iter_pending_batches()))
        for dead_letters in iter_pending_batches():
            replayable = []
            failed = []
            for dead_letter in dead_letters:
                if (dead_letter.source_topic_partition, dead_letter.source_offset) in superseded_positions:
                    result.superseded_count += 1
                elif failure_reason := _get_failure_reason(dead_letter, topic, max_batch_bytes):
                    failed.append(dead_letter)
                    result.failures.append(f"{dead_letter.source_position} is {failure_reason}")
                else:
                    replayable.append(dead_letter)
            source_partitions = [dead_letter.source_topic_partition.partition for dead_letter in replayable]
            partitions = np.array(source_partitions, np.int64) % partition_count
            writer.send_records(topic, partitions, encode_replay_records(replayable), max_batch_bytes)
            state.record_replay(dead_letters, failed)
            cursor_store.commit_cursor(writer, state.to_cursor())
            result.replayed_count += len(replayable)
    return result


def _get_failure_reason(dead_letter: DeadLetter, topic: str, max_batch_bytes: int) -> str | None:
    """Return the reason that `dead_letter` cannot be written to `topic`, or None if it can."""
    if dead_letter.is_stub:
        return "no longer in its topic, or too large to read"
    content = b"".join([dead_letter.key or b"", dead_letter.value or b"", encode_headers(dead_letter.headers)])
    max_content_bytes = max_batch_bytes - _OVERHEAD_BYTES
    # Kafka's limit applies to the compressed size.
    if len(content) <= max_content_bytes or len(lz4.frame.compress(content, block_linked=False)) <= max_content_bytes:
        return None
    return f"larger than topic {topic}'s max.message.bytes"


def _find_superseded_positions(
    settings: ClusterSettings, admin: KafkaAdminClient, dead_letters: Iterable[DeadLetter]
) -> set[_SourcePosition]:
    """Return the source positions of those whose key has since been updated or deleted in a compacted topic."""
    keys_by_partition: dict[TopicPartition, dict[int, bytes]] = defaultdict(dict)
    for dead_letter in dead_letters:
        if dead_letter.key is not None:
            keys_by_partition[dead_letter.source_topic_partition][dead_letter.source_offset] = dead_letter.key
    positions = set()
    for partition, key_by_offset in keys_by_partition.items():
        if not _has_partition(admin, partition) or not _is_compacted(admin, partition.topic):
            continue
        log_start_offset = topics.get_start_offsets(admin, [partition])[partition]
        # A key that the scan does not find was deleted, unless retention has removed its record.
        latest_offsets = {
            key: offset if offset < log_start_offset else _DELETED_KEY_OFFSET
            for offset, key in sorted(key_by_offset.items())
        }
        end_offsets = topics.get_end_offsets(admin, [partition])
        for records in scan_partitions(settings, {partition: min(key_by_offset)}, end_offsets):
            pairs = zip(records.contents.keys.to_list(), records.offsets.tolist(), strict=True)
            latest_offsets |= {key: offset for key, offset in pairs if key is not None and key in latest_offsets}
        positions |= {(partition, offset) for offset, key in key_by_offset.items() if latest_offsets[key] != offset}
    return positions


def _restore_stub(settings: ClusterSettings, admin: KafkaAdminClient, stub: DeadLetter) -> DeadLetter:
    """Return `stub` with the key, value and headers of its source record, or unchanged if that is unavailable."""
    partition = stub.source_topic_partition
    if not _has_partition(admin, partition):
        return stub
    end_offset = min(topics.get_end_offsets(admin, [partition])[partition], stub.source_offset + 1)
    for records in scan_partitions(settings, {partition: stub.source_offset}, {partition: end_offset}):
        # A recreated topic has a different record at that offset, which the timestamp detects.
        if len(records) and not records.dropped_rows and records.timestamps[0] == stub.source_timestamp:
            return replace(
                stub,
                key=records.contents.keys.to_list()[0],
                value=records.contents.values.to_list()[0],
                headers=decode_headers(records.contents.headers.to_list()[0] or b""),
                is_stub=False,
            )
    return stub


def _has_partition(admin: KafkaAdminClient, topic_partition: TopicPartition) -> bool:
    topic, partition = topic_partition
    return bool(partition < topics.get_partition_counts(admin, [topic]).get(topic, 0))


def _is_compacted(admin: KafkaAdminClient, topic: str) -> bool:
    cleanup_policy = topics.get_topic_config(admin, topic, "cleanup.policy")
    if cleanup_policy is None:
        raise build_missing_acl_error("DescribeConfigs", f"topic {topic}")
    return "compact" in cleanup_policy
