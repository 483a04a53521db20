"""Consumer patches: fetching complete batches, fetching by topic id, and control of group membership."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any
from uuid import UUID

from kafka import KafkaConsumer, OffsetAndMetadata, TopicPartition
from kafka.coordinator.assignors.roundrobin import RoundRobinPartitionAssignor
from kafka.errors import FencedInstanceIdError, KafkaError

from moodwire.kafka.codec.records import FetchResult
from moodwire.kafka.patches.internals import patch_attribute

ASSIGNORS = [RoundRobinPartitionAssignor]  # It balances the partitions of several topics evenly.
_FETCH_BY_ID_VERSION = 13


class _BatchPartitionRecords:
    """Replaces the fetcher's PartitionRecords, whose interface it has. It returns one FetchResult, not records."""

    def __init__(
        self,
        fetch_offset: int,
        topic_partition: TopicPartition,
        records: Any,
        aborted_transactions: list[Any] | None,
        on_drain: Callable[[_BatchPartitionRecords], None],
        **_: Any,
    ) -> None:
        aborted = [(transaction.first_offset, transaction.producer_id) for transaction in aborted_transactions or ()]
        result = FetchResult.from_bytes(topic_partition, fetch_offset, records._buffer, aborted)
        self._result: FetchResult | None = result
        self._on_drain = on_drain
        self.topic_partition = topic_partition
        self.next_fetch_offset = fetch_offset
        self.bytes_read = records.size_in_bytes()
        self.leader_epoch = result.leader_epoch

    def __bool__(self) -> bool:
        return self._result is not None and self._result.next_offset > self._result.first_offset

    def take(self, _max_records: int) -> list[FetchResult]:
        result = self._result
        assert result is not None
        self.drain()
        self.next_fetch_offset = result.next_offset
        return [result]

    def drain(self) -> None:
        self._result = None
        self._on_drain(self)  # Moves the partition to the end of the next fetch request, which prevents starvation.


def enable_batch_fetching(consumer: KafkaConsumer) -> None:
    """Make `poll` return FetchResult objects instead of records."""
    patch_attribute(consumer._fetcher, "PartitionRecords", _BatchPartitionRecords)


def prefetch_records(consumer: KafkaConsumer) -> None:
    """Send the next fetch requests without waiting for their responses."""
    consumer._fetcher.send_fetches()


def is_fetching(consumer: KafkaConsumer) -> bool:
    """Return whether a fetch request is in flight."""
    return bool(consumer._fetcher.in_flight_fetches())


def fetch_by_topic_id(consumer: KafkaConsumer, topic_ids: Mapping[str, UUID | None]) -> None:
    """Make fetch requests identify topics by `topic_ids`, so that `poll` raises KafkaError if one is recreated.

    kafka-python fetches by name, and would read a recreated topic at the offsets of the deleted one. If an id is None
    because the cluster has no topic ids, the consumer still fetches by name.
    """
    if not all(topic_ids.values()):
        return
    topic_names = {topic_id: name for name, topic_id in topic_ids.items()}
    fetcher = consumer._fetcher
    original_create_requests = fetcher._create_fetch_requests
    original_handle_response = fetcher._handle_fetch_response
    original_poll = consumer.poll

    def create_requests_with_ids() -> Any:
        requests = original_create_requests()
        for request, _ in requests.values():
            patch_attribute(request, "_max_version", _FETCH_BY_ID_VERSION)
            for topic in (*request.topics, *request.forgotten_topics_data):
                topic.topic_id = topic_ids[topic.topic]
        return requests

    def handle_response_with_names(node: Any, offsets: Any, send_time: float, response: Any) -> None:
        for topic in response.responses:
            topic.topic = topic.topic or topic_names[topic.topic_id]
        original_handle_response(node, offsets, send_time, response)

    def poll_unless_recreated(timeout_ms: int) -> Any:
        for name, topic_id in topic_ids.items():
            if consumer._cluster.topic_id(name) not in (topic_id, None):
                raise KafkaError(f"topic {name} was deleted and created again")
        return original_poll(timeout_ms)

    patch_attribute(fetcher, "_create_fetch_requests", create_requests_with_ids)
    patch_attribute(fetcher, "_handle_fetch_response", handle_response_with_names)
    patch_attribute(consumer, "poll", poll_unless_recreated)


def seek_with_epoch(consumer: KafkaConsumer, topic_partition: TopicPartition, position: OffsetAndMetadata) -> None:
    """Seek to `position` with its leader epoch, by which log truncation is detected. `seek` discards the epoch."""
    consumer._subscription.assignment[topic_partition].seek(position)


def get_cluster_id(consumer: KafkaConsumer) -> str:
    """Return the cluster id from the consumer's cached metadata."""
    return str(consumer._cluster.cluster_id)


def refresh_metadata(consumer: KafkaConsumer, timeout_ms: int) -> None:
    """Request the cluster's metadata, and wait for the response."""
    consumer._net.run(consumer._manager.wait_for, consumer._cluster.request_update(), timeout_ms)


def is_rejoin_needed(consumer: KafkaConsumer) -> bool:
    """Return whether the consumer must join its group, as it must during a rebalance."""
    return bool(consumer._coordinator.need_rejoin())


def join_group(consumer: KafkaConsumer, timeout_ms: int) -> None:
    """Join the group. Unlike `poll`, return as soon as the join completes."""
    consumer._coordinator.poll(timeout_ms)


def reset_poll_timer(consumer: KafkaConsumer) -> None:
    """Restart `max_poll_interval_ms` without a poll, so that heartbeats continue. Any thread may call it."""
    consumer._coordinator.heartbeat.poll()


def request_rejoin(consumer: KafkaConsumer) -> None:
    """Make the next poll or `join_group` rejoin the group."""
    consumer._coordinator.request_rejoin()


def set_leave_on_close(consumer: KafkaConsumer, leave: bool) -> None:
    """Set whether `close` leaves the group. By default, a static member retains its partitions until it times out."""
    patch_attribute(consumer._coordinator, "is_dynamic_member", lambda: leave)


def fetch_committed_offsets(
    consumer: KafkaConsumer, topic_partitions: Iterable[TopicPartition], timeout_ms: int
) -> dict[TopicPartition, OffsetAndMetadata]:
    """Fetch the group's offsets in one request. With read_committed, wait for transactions with pending offsets."""
    return dict(consumer._coordinator.fetch_committed_offsets(list(topic_partitions), timeout_ms))


def is_fenced(consumer: KafkaConsumer, timeout_ms: int) -> bool:
    """Send a heartbeat, and return whether another member has this instance id. kafka-python only logs that."""
    manager = consumer._manager
    try:
        if consumer.group_metadata().member_id:  # Without a member id, the response would concern the previous member.
            manager.run(manager.wait_for, manager.call_soon(consumer._coordinator._send_heartbeat_request), timeout_ms)
    except KafkaError as error:
        return isinstance(error, FencedInstanceIdError)
    return False
