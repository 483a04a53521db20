"""The Kafka operations that a session needs. `connector.py` implements them, and unit tests use in-memory fakes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from kafka import OffsetAndMetadata, TopicPartition
from kafka.structs import ConsumerGroupMetadata

from moodwire.jit.decorators import Int64Array
from moodwire.kafka.codec.records import FetchResult, PartitionOffsets, RecordContents
from moodwire.kafka.topics import TopicMetadata
from moodwire_worker.offsets import CommitOffsets, OffsetMetadataCodec
from moodwire_worker.topics import PipelineTopics


class ConsumerClient(Protocol):
    """A member of the consumer group. Only `reset_poll_timer` may be called from another thread than the loop's."""

    def is_rejoin_needed(self) -> bool:
        """Return whether the member must join the group before it can fetch."""

    def join_group(self) -> None:
        """Advance the join. It may still be incomplete on return."""

    def request_rejoin(self) -> None:
        """Make the next join start a rebalance."""

    def get_membership(self) -> ConsumerGroupMetadata:
        """Return the member's current id, generation and state."""

    def get_assignment(self) -> set[TopicPartition]:
        """Return the assigned partitions."""

    def poll_fetches(self, timeout_ms: int) -> list[FetchResult]:
        """Return the completed fetches. The group may rebalance during the call."""

    def is_fetching(self) -> bool:
        """Return whether a fetch request is in flight."""

    def prefetch_records(self) -> None:
        """Send the next fetch requests without waiting for their responses."""

    def get_high_watermark(self, partition: TopicPartition) -> int:
        """Return the high watermark from the last fetch response, or 0 if there was none."""

    def seek_partition(self, partition: TopicPartition, position: OffsetAndMetadata) -> None:
        """Set the offset and leader epoch of the next fetch."""

    def set_paused_partitions(self, partitions: set[TopicPartition]) -> None:
        """Pause `partitions` and resume all others. The member keeps polling, so it stays in the group."""

    def fetch_committed_offsets(self, partitions: set[TopicPartition]) -> CommitOffsets:
        """Return the group's offsets, omitting partitions that have none. Waits for transactions that contain any."""

    def fetch_start_offsets(self, partitions: list[TopicPartition]) -> PartitionOffsets:
        """Return the oldest retained offset of each partition."""

    def commit_offsets(self, offsets: CommitOffsets) -> None:
        """Commit `offsets` outside a transaction."""

    def reset_poll_timer(self) -> None:
        """Restart `max_poll_interval_ms` without a poll."""

    def is_fenced(self) -> bool:
        """Query the coordinator, and return whether another member has registered the same instance id."""

    def set_leave_on_close(self, should_leave: bool) -> None:
        """Set whether closing the client releases its partitions before the session timeout."""


class Writer(Protocol):
    """The producer of events, deletions and dead letters. It must not be used after an error."""

    is_transactional: bool

    def init_transactions(self) -> None:
        """Fence the previous owner of the transactional id and abort its open transaction. Idempotent."""

    def send_records(
        self, topic: str, partitions: Int64Array, contents: RecordContents, max_batch_bytes: int, /
    ) -> None:
        """Buffer row `i` of `contents` for partition `partitions[i]` of `topic`."""

    def flush_batches(self) -> None:
        """Block until the brokers have acknowledged every buffered record."""

    def send_offsets(self, offsets: CommitOffsets, membership: ConsumerGroupMetadata, /) -> None:
        """Add `offsets` to the transaction. The broker rejects them if `membership` is stale."""

    def commit(self) -> None:
        """Commit the open transaction, if any."""


class AdminClient(Protocol):
    """The periodic queries of the cluster."""

    metadata_max_age_seconds: float

    def find_inputs(self) -> dict[str, TopicMetadata]:
        """Return the input topics that exist now, including the replay topic."""

    def try_prepare_deletion_topic(self, partition_count: int) -> bool:
        """Create the deletion topic if that is needed and permitted, and return whether it is writable."""

    def fetch_end_offsets(self, partitions: Iterable[TopicPartition], *, stable: bool) -> PartitionOffsets:
        """Return each partition's last stable offset if `stable` is true, else its high watermark."""

    def fetch_group_offsets(self, partitions: list[TopicPartition]) -> PartitionOffsets:
        """Return the group's committed offset of each partition, or -1 if it has none."""


@dataclass(frozen=True, kw_only=True)
class Connection:
    """One set of Kafka clients, and the cluster state that was read when they were opened.

    Attributes:
        has_new_partitions: Whether an input partition has no committed offset, and so may not be assigned yet.
    """

    consumer: ConsumerClient
    writer: Writer
    admin: AdminClient
    topics: PipelineTopics
    offset_codec: OffsetMetadataCodec
    has_new_partitions: bool
