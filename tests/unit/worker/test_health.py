from moodwire_worker.monitoring.health import (
    LIVENESS_TIMEOUT_SECONDS,
    SELF_FENCING_WINDOW_SECONDS,
    HealthState,
    Lifecycle,
)
from tests.support.worker_fakes import MockClock


def test_blocked_loop_fails_both_probes():
    clock = MockClock()
    health = HealthState(clock)
    health.mark_ready()
    assert health.get_liveness_failure() is None
    assert health.get_readiness_failure() is None
    clock.advance_time(LIVENESS_TIMEOUT_SECONDS + 1)
    assert health.get_liveness_failure()
    assert health.get_readiness_failure()


def test_readiness_requires_commit_after_error():
    lifecycle = Lifecycle(MockClock())
    lifecycle.record_group_membership(made_progress=False)
    assert lifecycle.health.get_readiness_failure() is None
    lifecycle.record_failure(OSError("injected"))
    lifecycle.record_group_membership(made_progress=False)
    assert lifecycle.health.get_readiness_failure() == "injected"
    lifecycle.record_group_membership(made_progress=True)
    assert lifecycle.health.get_readiness_failure() is None


def test_self_fencing_is_allowed_once_after_abandoned_member():
    lifecycle = Lifecycle(MockClock())
    assert not lifecycle.consume_self_fencing_allowance()
    lifecycle.record_abandoned_member()
    assert lifecycle.consume_self_fencing_allowance()
    assert not lifecycle.consume_self_fencing_allowance()


def test_self_fencing_allowance_expires():
    clock = MockClock()
    lifecycle = Lifecycle(clock)
    lifecycle.record_abandoned_member()
    clock.advance_time(SELF_FENCING_WINDOW_SECONDS)
    assert not lifecycle.consume_self_fencing_allowance()
