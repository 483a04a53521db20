"""The poll loop, with in-memory Kafka clients and a mock clock."""

import threading
from contextlib import ExitStack, closing

import pytest
from kafka import OffsetAndMetadata
from kafka.errors import (
    FencedInstanceIdError,
    KafkaError,
    KafkaTimeoutError,
    LogTruncationError,
    OffsetOutOfRangeError,
)
from kafka.structs import MemberState

from moodwire.errors import ConfigurationError
from moodwire.kafka.clients import OPERATION_TIMEOUT_MS
from moodwire_worker.cluster_monitor import CHECK_INTERVAL_SECONDS, BackfillTracker
from moodwire_worker.consumer import BACKLOG_THRESHOLD_BYTES, REBALANCE_TIMEOUT_SECONDS
from moodwire_worker.labeller import DeadLetterLimitError
from moodwire_worker.monitoring.health import Lifecycle
from moodwire_worker.offsets import OffsetMetadataCodec
from moodwire_worker.protocols import Connection
from moodwire_worker.session import MAX_ITERATION_SECONDS, Session
from moodwire_worker.settings import WorkerSettings
from tests.support.worker_fakes import (
    PARTITION,
    TOPICS,
    FakeAdmin,
    FakeConsumer,
    FakeLabeller,
    FakeMetricsRecorder,
    FakeWriter,
    MockClock,
    build_membership,
)


class SessionHarness:
    """A session whose group has committed offset 0."""

    def __init__(self, *, has_new_partitions=False, **options):
        settings = WorkerSettings(**options)
        self.calls = []
        self.clock = MockClock()
        self.codec = OffsetMetadataCodec(settings, TOPICS.inputs, "cluster")
        self.consumer = FakeConsumer(self.calls)
        self.set_committed_offset(0)
        self.admin = FakeAdmin(self.consumer)
        self.labeller = FakeLabeller(self.clock)
        self.stop_event = threading.Event()
        self.lifecycle = Lifecycle(self.clock)
        connection = Connection(
            consumer=self.consumer,
            writer=FakeWriter(self.calls, self.consumer),
            admin=self.admin,
            topics=TOPICS,
            offset_codec=self.codec,
            has_new_partitions=has_new_partitions,
        )
        self.session = Session(
            settings,
            connection=connection,
            labeller=self.labeller,
            clock=self.clock,
            stop_event=self.stop_event,
            lifecycle=self.lifecycle,
            metrics_recorder=FakeMetricsRecorder(self.calls),
            backfill=BackfillTracker(self.clock) if settings.until_end else None,
        )

    def set_committed_offset(self, offset):
        self.consumer.committed_offsets[PARTITION] = self.codec.encode_offset(PARTITION, offset)

    def get_committed_offset(self):
        return self.consumer.committed_offsets[PARTITION].offset

    def run_iterations(self, count=1):
        for _ in range(count):
            self.session.run_iteration()

    def join_group(self):
        self.run_iterations()
        self.calls.clear()
        return self

    def create_backlog(self):
        """Make each poll return two records of many, so that it is labelled in parallel and not flushed."""
        self.consumer.end_offset = 1000
        self.consumer.max_fetch_records = 2
        self.consumer.fetch_bytes = BACKLOG_THRESHOLD_BYTES + 1

    def raise_on_next_poll(self, error):
        def raise_error():
            raise error

        self.consumer.poll_hooks.append(raise_error)

    def list_sent_offsets(self):
        return [offset for call in self.calls if call[0] == "send_records" for offset in call[1]]


@pytest.fixture
def create_harness():
    with ExitStack() as sessions:

        def create(**options):
            harness = SessionHarness(**options)
            sessions.enter_context(closing(harness.session))
            return harness

        yield create


@pytest.fixture
def harness(create_harness):
    return create_harness().join_group()


def test_join_initializes_transactions_before_fetching_offsets(create_harness):
    harness = create_harness()
    harness.set_committed_offset(3)
    assert harness.calls == []
    harness.run_iterations()
    assert harness.calls == [
        ("join_group",),
        ("init_transactions",),
        ("fetch_committed_offsets",),
        ("seek_partition", 3),
    ]


def test_poll_without_backlog_commits_in_same_iteration(harness):
    harness.consumer.end_offset = 2
    harness.run_iterations()
    assert harness.calls == [
        ("send_records", [0, 1]),
        ("flush_batches",),
        ("send_offsets", 2, 1),
        ("commit",),
        ("record_batch", [0, 1]),
    ]


def test_commits_respect_interval(create_harness):
    harness = create_harness(commit_interval=500).join_group()
    commit_times = []
    for end_offset in (1, 2, 3):
        harness.consumer.end_offset = end_offset
        harness.run_iterations()
        assert harness.get_committed_offset() == end_offset
        commit_times.append(harness.clock.get_time())
    assert commit_times == [0, 0.5, 1]


def test_rebalance_commits_pending_batches_before_rejoin(harness):
    harness.create_backlog()
    harness.run_iterations(2)
    assert harness.get_committed_offset() == 0
    harness.consumer.needs_rejoin = True
    harness.consumer.next_membership = build_membership(2)
    harness.run_iterations()
    assert harness.calls == [
        ("send_records", [0, 1]),
        ("send_records", [2, 3]),
        ("flush_batches",),
        ("send_offsets", 4, 1),
        ("commit",),
        ("record_batch", [0, 1]),
        ("record_batch", [2, 3]),
        ("join_group",),
        ("fetch_committed_offsets",),
        ("seek_partition", 4),
    ]


def test_generation_change_during_poll_discards_fetch_and_seeks(harness):
    def rebalance_group():
        harness.consumer.membership = build_membership(3)
        harness.set_committed_offset(4)  # Another member owned the partition in generation 2.

    harness.consumer.end_offset = 6
    harness.consumer.poll_hooks.append(rebalance_group)
    harness.run_iterations(2)
    assert harness.list_sent_offsets() == [4, 5]
    assert ("send_offsets", 6, 3) in harness.calls


@pytest.mark.parametrize("membership", [build_membership(-1), build_membership(1, MemberState.REBALANCING)])
def test_evicted_or_unstable_member_writes_nothing(harness, membership):
    harness.consumer.end_offset = 2
    harness.consumer.poll_hooks.append(lambda: setattr(harness.consumer, "membership", membership))
    harness.run_iterations(3)
    assert harness.calls == []


def test_new_partitions_force_one_rejoin(create_harness):
    harness = create_harness(has_new_partitions=True)
    harness.run_iterations(4)
    assert harness.calls.count(("join_group",)) == 2


def test_unstable_group_times_out(harness):
    harness.consumer.needs_rejoin = True
    harness.consumer.next_membership = build_membership(1, MemberState.REBALANCING)
    harness.clock.advance_time(REBALANCE_TIMEOUT_SECONDS)
    harness.run_iterations()
    harness.clock.advance_time(1)
    with pytest.raises(KafkaTimeoutError, match="did not stabilize"):
        harness.run_iterations()


def test_iteration_time_limit_rewinds_remaining_records(harness):
    harness.consumer.end_offset = 3
    harness.labeller.batch_size = 1
    harness.labeller.seconds_per_batch = 0.75 * MAX_ITERATION_SECONDS
    harness.run_iterations()
    assert harness.get_committed_offset() == 2
    assert harness.consumer.position == 2
    harness.run_iterations()
    assert harness.list_sent_offsets() == [0, 1, 2]


def test_unresponsive_broker_fails_readiness_then_times_out(harness):
    assert harness.lifecycle.health.get_readiness_failure() is None
    harness.admin.error = KafkaError("injected")
    harness.clock.advance_time(CHECK_INTERVAL_SECONDS)
    harness.run_iterations()
    assert harness.lifecycle.health.get_readiness_failure() == "the broker does not respond"
    harness.clock.advance_time(OPERATION_TIMEOUT_MS / 1000)
    with pytest.raises(KafkaError, match="injected"):
        harness.run_iterations()


def test_retention_gap_commits_new_start_offset(harness):
    harness.consumer.start_offset = 5
    harness.consumer.end_offset = 5
    harness.raise_on_next_poll(OffsetOutOfRangeError({PARTITION: 0}))
    harness.run_iterations()
    assert harness.get_committed_offset() == 5


@pytest.mark.parametrize(("divergent_position", "expected_offset"), [(OffsetAndMetadata(2, "", 1), 2), (None, 0)])
def test_truncation_resumes_at_divergent_offset(harness, divergent_position, expected_offset):
    harness.consumer.end_offset = 4
    harness.run_iterations()
    harness.raise_on_next_poll(LogTruncationError({PARTITION: divergent_position}))
    harness.run_iterations()
    assert harness.consumer.position == expected_offset
    assert harness.get_committed_offset() == expected_offset


@pytest.mark.parametrize(("instance_id", "expected_leave"), [(None, True), ("first", False)])
def test_stop_commits_pending_batches(create_harness, instance_id, expected_leave):
    harness = create_harness(instance_id=instance_id).join_group()
    harness.create_backlog()
    harness.consumer.poll_hooks.extend([lambda: None, harness.stop_event.set])
    harness.session.run()
    assert harness.get_committed_offset() == 4
    assert harness.consumer.leaves_on_close is expected_leave


def test_kafka_error_commits_nothing_and_retains_membership(harness):
    harness.create_backlog()
    harness.run_iterations()
    harness.raise_on_next_poll(KafkaError("injected"))
    with pytest.raises(KafkaError, match="injected"):
        harness.session.run()
    assert harness.get_committed_offset() == 0
    assert harness.consumer.leaves_on_close is False


def test_fatal_error_commits_only_earlier_batches(harness):
    harness.consumer.end_offset = 3
    harness.labeller.batch_size = 1
    harness.labeller.errors_by_offset[1] = DeadLetterLimitError("injected")
    with pytest.raises(DeadLetterLimitError):
        harness.session.run()
    assert harness.list_sent_offsets() == [0]
    assert harness.get_committed_offset() == 1
    assert harness.consumer.leaves_on_close is True


@pytest.mark.parametrize(
    ("instance_id", "expected_error"), [(None, FencedInstanceIdError), ("duplicate", ConfigurationError)]
)
def test_fencing_is_fatal_only_with_explicit_instance_id(create_harness, instance_id, expected_error):
    harness = create_harness(instance_id=instance_id).join_group()
    harness.consumer.fenced = True
    harness.clock.advance_time(CHECK_INTERVAL_SECONDS)
    with pytest.raises(expected_error):
        harness.session.run()


def test_input_change_ends_session_without_leaving_group(harness):
    harness.admin.inputs = {}
    harness.clock.advance_time(CHECK_INTERVAL_SECONDS)
    harness.session.run()
    assert harness.consumer.leaves_on_close is False


def test_backfill_stops_at_initial_end_offset(create_harness):
    harness = create_harness(until_end=True)
    harness.consumer.end_offset = 2
    harness.consumer.max_fetch_records = 2
    harness.join_group()
    assert not harness.stop_event.is_set()
    harness.consumer.end_offset = 10
    harness.clock.advance_time(CHECK_INTERVAL_SECONDS)
    harness.run_iterations()
    assert harness.stop_event.is_set()
    assert harness.get_committed_offset() == 2
