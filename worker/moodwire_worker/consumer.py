"""Fetches records, with the checks that keep a group member from labelling partitions that it no longer owns."""

import logging

from kafka import OffsetAndMetadata, TopicPartition
from kafka.errors import KafkaTimeoutError, LogTruncationError, NoOffsetForPartitionError, OffsetOutOfRangeError
from kafka.structs import ConsumerGroupMetadata, MemberState

from moodwire.kafka.codec.records import FetchResult, PartitionOffsets
from moodwire.kafka.scan import POLL_TIMEOUT_MS
from moodwire_worker.clock import Clock
from moodwire_worker.committer import BatchExecutor, Checkpoint
from moodwire_worker.monitoring import metrics
from moodwire_worker.offsets import NO_EPOCH, CommitOffsets, OffsetMetadataCodec
from moodwire_worker.protocols import ConsumerClient

REBALANCE_TIMEOUT_SECONDS = 45
# A backlog exists when a poll exceeds the first threshold and a partition's remaining records exceed the second.
BACKLOG_THRESHOLD_BYTES = 2**19
BACKLOG_THRESHOLD_RECORDS = 100
_SECOND_POLL_TIMEOUT_MS = 10
log = logging.getLogger(__name__)


class GroupConsumer:
    """Tracks the group membership and fetch positions, and flushes `executor` whenever either changes.

    Args:
        force_rebalance: Whether to rejoin once after the first join. A static member gets its previous assignment
            without a rebalance, so new partitions would otherwise stay unassigned.

    Attributes:
        membership: The stable membership under which records are fetched, or None during a rebalance.
        offsets: For each assigned partition, the offset after the last record that `poll` has returned.
        has_backlog: Whether more records could be fetched immediately after the last poll.
    """

    def __init__(
        self,
        client: ConsumerClient,
        executor: BatchExecutor,
        offset_codec: OffsetMetadataCodec,
        clock: Clock,
        *,
        force_rebalance: bool,
    ) -> None:
        self._client = client
        self._executor = executor
        self._offset_codec = offset_codec
        self._clock = clock
        self._force_rebalance = force_rebalance
        self._last_stable_time = clock.get_time()
        self._leader_epochs: dict[TopicPartition, int] = {}
        self.membership: ConsumerGroupMetadata | None = None
        self.offsets: PartitionOffsets = {}
        self.has_backlog = False

    def poll(self, *, after_wait: bool) -> list[FetchResult]:
        """Return records that `membership` may commit. Each must be processed or rewound before the next call.

        Args:
            after_wait: Whether the caller has just waited for the commit interval.
        """
        fetches: list[FetchResult] = []
        if self._client.is_rejoin_needed():
            self._executor.flush()  # While the broker still accepts the previous generation's offsets.
            self.membership = None
            self._client.join_group()
        elif self.membership:
            fetches = self._fetch_records(after_wait=after_wait)

        # Read once, right after the poll. An evicted member has generation -1, which the broker would not fence.
        membership = self._client.get_membership()
        is_stable = membership.state == MemberState.STABLE and membership.generation_id >= 0
        if not is_stable or membership != self.membership:
            self._executor.flush()
            self.membership = None
            self.has_backlog = False
            if is_stable:
                return self._start_generation(membership)
            if self._clock.get_time() - self._last_stable_time > REBALANCE_TIMEOUT_SECONDS:
                raise KafkaTimeoutError(f"the consumer group did not stabilize within {REBALANCE_TIMEOUT_SECONDS} s")
            return []

        self._last_stable_time = self._clock.get_time()
        self.offsets |= {fetch.topic_partition: fetch.next_offset for fetch in fetches}
        self._leader_epochs |= {fetch.topic_partition: fetch.leader_epoch for fetch in fetches}
        self.has_backlog = self._detect_backlog(fetches)
        if self.has_backlog:
            self._client.prefetch_records()
        return fetches

    def rewind_unprocessed(self, fetches: list[FetchResult], processed_offsets: PartitionOffsets) -> None:
        """Seek back to the first record of `fetches` at or after `processed_offsets`, to fetch it again."""
        first_offsets = {fetch.topic_partition: fetch.first_offset for fetch in reversed(fetches)}
        for partition, offset in (first_offsets | processed_offsets).items():
            if offset < self.offsets[partition]:
                self._client.seek_partition(partition, self._encode_offset(partition, offset))
                self.offsets[partition] = offset

    def build_commit_offsets(self, offsets: PartitionOffsets) -> CommitOffsets:
        """Return `offsets` with the metadata and leader epochs that are committed with them."""
        return {partition: self._encode_offset(partition, offset) for partition, offset in offsets.items()}

    def _encode_offset(self, partition: TopicPartition, offset: int) -> OffsetAndMetadata:
        return self._offset_codec.encode_offset(partition, offset, self._leader_epochs[partition])

    def _fetch_records(self, *, after_wait: bool) -> list[FetchResult]:
        fetches: list[FetchResult] = []
        try:
            fetches += self._client.poll_fetches(POLL_TIMEOUT_MS)
            # A response that arrived during the wait is stale and covers one broker. Without a second poll, the
            # remaining records would be delayed by another commit interval.
            if fetches and after_wait and self._client.is_fetching():
                fetches += self._client.poll_fetches(_SECOND_POLL_TIMEOUT_MS)
        except NoOffsetForPartitionError:  # A rebalance during the poll assigned a new partition.
            self.membership = None
        except OffsetOutOfRangeError as error:
            # A partition that has just returned records raises the error again after those are processed.
            partitions = error.args[0].keys() - {fetch.topic_partition for fetch in fetches}
            positions = {partition: self._resolve_out_of_range(partition) for partition in partitions}
            fetches += self._seek_partitions(positions)
        except LogTruncationError as error:
            positions = {
                partition: self._resolve_truncation(partition, divergent_position)
                for partition, divergent_position in error.divergent_offsets.items()
            }
            fetches = [fetch for fetch in fetches if fetch.topic_partition not in positions]
            fetches += self._seek_partitions(positions)
        return fetches

    def _detect_backlog(self, fetches: list[FetchResult]) -> bool:
        # The high watermark alone would also count an open upstream transaction, whose records cannot be fetched.
        if sum(len(fetch.data) for fetch in fetches) <= BACKLOG_THRESHOLD_BYTES:
            return False
        return any(
            self._client.get_high_watermark(fetch.topic_partition) - fetch.next_offset > BACKLOG_THRESHOLD_RECORDS
            for fetch in fetches
        )

    def _start_generation(self, membership: ConsumerGroupMetadata) -> list[FetchResult]:
        """Seek to the committed offsets, since a retained or regained partition still has its old fetch position."""
        assignment = self._client.get_assignment()
        self.membership = membership
        self.offsets = {}
        # This aborts a transaction that a killed worker left open, which would block the offset fetch.
        self._executor.begin_checkpoint(Checkpoint(membership, {}))
        positions: CommitOffsets = {}
        for partition, committed in self._client.fetch_committed_offsets(assignment).items():
            if position := self._offset_codec.validate_offset(partition, committed):
                positions[partition] = position
            else:
                log.warning(
                    "Topic %s was deleted and created again; reading %s from its start.",
                    partition.topic,
                    _format_partition(partition),
                )
        positions |= self._fetch_start_positions([partition for partition in assignment if partition not in positions])
        partition_names = ", ".join(map(_format_partition, sorted(assignment)))
        log.info("Reading %s.", partition_names or "nothing: the group has more workers than partitions")
        if self._force_rebalance:
            self._force_rebalance = False
            self._client.request_rejoin()
        return self._seek_partitions(positions)

    def _seek_partitions(self, positions: CommitOffsets) -> list[FetchResult]:
        """Resume at `positions`. Return an empty fetch for each one without metadata, so that it gets committed."""
        for partition, position in positions.items():
            self._client.seek_partition(partition, position)
            self.offsets[partition] = position.offset
            self._leader_epochs[partition] = position.leader_epoch
        self._executor.begin_checkpoint(Checkpoint(self.membership, self.offsets))
        return [
            FetchResult.create_empty(partition, position.offset, position.leader_epoch)
            for partition, position in positions.items()
            if not position.metadata
        ]

    def _resolve_out_of_range(self, partition: TopicPartition) -> OffsetAndMetadata:
        """Return the position at which to resume after retention or a truncation has removed the current one."""
        position = self._fetch_start_positions([partition])[partition]
        lost_count = position.offset - self.offsets[partition]
        if lost_count < 0:
            return self._resolve_truncation(partition, None)
        metrics.LOST_OFFSETS.inc(lost_count)
        log.error(
            "Kafka deleted %d offsets of %s before they were labelled; resuming at offset %d.",
            lost_count,
            _format_partition(partition),
            position.offset,
        )
        return position

    def _resolve_truncation(
        self, partition: TopicPartition, divergent_position: OffsetAndMetadata | None
    ) -> OffsetAndMetadata:
        """Return `divergent_position`. If the broker did not report it, only the partition's start is safe."""
        position = divergent_position or self._fetch_start_positions([partition])[partition]
        log.error(
            "Kafka truncated %s, which was read up to offset %d; resuming at offset %d.",
            _format_partition(partition),
            self.offsets[partition],
            position.offset,
        )
        return position

    def _fetch_start_positions(self, partitions: list[TopicPartition]) -> CommitOffsets:
        start_offsets = self._client.fetch_start_offsets(partitions)
        return {partition: OffsetAndMetadata(offset, "", NO_EPOCH) for partition, offset in start_offsets.items()}


def _format_partition(partition: TopicPartition) -> str:
    return f"{partition.topic}/{partition.partition}"
