import pytest

from moodwire_worker.committer import Checkpoint, Committer
from moodwire_worker.monitoring.health import LIVENESS_TIMEOUT_SECONDS, HealthState
from moodwire_worker.watchdog import MAX_LABELLING_SECONDS, WARNING_INTERVAL_SECONDS, Watchdog
from tests.support.polling import wait_until
from tests.support.worker_fakes import (
    PARTITION,
    FakeConsumer,
    FakeMetricsRecorder,
    FakeWriter,
    MockClock,
    build_commit_offsets,
    build_membership,
    build_processed_batch,
)


class WatchdogHarness:
    """A watchdog without its background thread."""

    def __init__(self):
        calls = []
        self.clock = MockClock()
        self.consumer = FakeConsumer(calls)
        self.health = HealthState(self.clock)
        writer = FakeWriter(calls, self.consumer)
        self.committer = Committer(writer, self.consumer, FakeMetricsRecorder(calls), self.clock, interval_seconds=0)
        self.watchdog = Watchdog(self.consumer, self.committer, self.health, self.clock)

    def advance_time(self, seconds):
        """Run one check per second."""
        for _ in range(int(seconds)):
            self.clock.advance_time(1)
            self.watchdog.check_labelling()


@pytest.fixture
def harness():
    return WatchdogHarness()


def test_timers_expire_outside_labelling(harness):
    with harness.watchdog.track_labelling():
        pass
    harness.advance_time(LIVENESS_TIMEOUT_SECONDS + 1)
    assert harness.consumer.poll_timer_reset_count == 0
    assert harness.health.get_liveness_failure()


def test_slow_labelling_is_live_but_unready(harness, caplog):
    with harness.watchdog.track_labelling():
        harness.advance_time(2 * LIVENESS_TIMEOUT_SECONDS)
    assert harness.consumer.poll_timer_reset_count == 2 * LIVENESS_TIMEOUT_SECONDS
    assert harness.health.get_liveness_failure() is None
    assert harness.health.get_readiness_failure() == "a micro-batch is slow to label"
    assert caplog.text.count("has been labelling") == 2 * LIVENESS_TIMEOUT_SECONDS / WARNING_INTERVAL_SECONDS


def test_timers_expire_after_labelling_limit(harness, caplog):
    with harness.watchdog.track_labelling():
        harness.advance_time(MAX_LABELLING_SECONDS)
        assert harness.health.get_liveness_failure() is None
        with harness.watchdog.track_labelling():  # A newer block on another thread does not extend the limit.
            harness.advance_time(LIVENESS_TIMEOUT_SECONDS + 1)
        assert harness.consumer.poll_timer_reset_count == MAX_LABELLING_SECONDS
        assert harness.health.get_liveness_failure()
        assert "exceeded the limit of 600 s" in harness.health.get_readiness_failure()
    assert caplog.text.count("exceeded the limit of 600 s") == 1


def test_labelling_limit_applies_per_block(harness):
    for _ in range(2):
        with harness.watchdog.track_labelling():
            harness.advance_time(MAX_LABELLING_SECONDS + 1)
    assert harness.consumer.poll_timer_reset_count == 2 * MAX_LABELLING_SECONDS


def test_earlier_batches_commit_during_labelling(harness):
    harness.committer.begin_checkpoint(Checkpoint(build_membership(1), {PARTITION: 0}))
    harness.committer.add_batch(build_processed_batch([0]), build_commit_offsets(1))
    with harness.watchdog.track_labelling():
        harness.advance_time(1)
        wait_until(lambda: harness.consumer.committed_offsets == build_commit_offsets(1), 30)
