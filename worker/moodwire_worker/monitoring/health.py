"""The worker's liveness and readiness, which /healthz and /readyz report."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import Enum, auto

from moodwire import probes
from moodwire_worker.clock import Clock
from moodwire_worker.monitoring import metrics

LIVENESS_TIMEOUT_SECONDS = 60.0  # Exceeds the sum of the timeouts that one iteration of the loop can reach.
READINESS_TIMEOUT_SECONDS = 8.0
SELF_FENCING_WINDOW_SECONDS = 60


class HealthState:
    """Derives both probes from the age of the last success, so that a blocked loop cannot appear healthy."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._last_heartbeat_time = clock.get_time()
        self._last_ready_time: float | None = None
        self._unready_reason = "starting"
        self._is_compiling = False

    @contextmanager
    def report_compilation(self) -> Iterator[None]:
        """Report live but not ready. On a busy machine, compilation can exceed LIVENESS_TIMEOUT_SECONDS."""
        self.mark_unready("compiling")
        self._is_compiling = True
        try:
            yield
        finally:
            self.record_heartbeat()
            self._is_compiling = False
            self.mark_unready("starting")

    def record_heartbeat(self) -> None:
        """Report live for the next LIVENESS_TIMEOUT_SECONDS."""
        self._last_heartbeat_time = self._clock.get_time()

    def mark_ready(self) -> None:
        """Report ready for the next READINESS_TIMEOUT_SECONDS."""
        self._last_ready_time = self._clock.get_time()

    def mark_unready(self, reason: str) -> None:
        """Report not ready until the next `mark_ready`. /readyz returns `reason`."""
        self._last_ready_time = None
        self._unready_reason = reason

    def get_liveness_failure(self) -> str | None:
        """Return why the worker is not live, or None if it is."""
        if self._is_compiling or self._clock.get_time() - self._last_heartbeat_time <= LIVENESS_TIMEOUT_SECONDS:
            return None
        return "the poll loop is blocked"

    def get_readiness_failure(self) -> str | None:
        """Return why the worker is not ready, or None if it is."""
        last_ready_time = self._last_ready_time  # Read once, since another thread may clear it.
        if last_ready_time is None:
            return self._unready_reason
        if self._clock.get_time() - last_ready_time > READINESS_TIMEOUT_SECONDS:
            return "the broker does not respond, or the group is not stable"
        return None


class WorkerState(Enum):
    """The state of a worker across sessions. A session is the lifetime of one set of Kafka clients; any error ends it.

        STARTING ── joined ──> RUNNING ── error ──> RECOVERING ── error ─┐
                                  ^                   │    ^             │
                                  └─ a commit, or ────┘    └─────────────┘
                                     no backlog

    Only a RUNNING worker is ready. A stop signal or a non-retriable error terminates the worker in any state.
    """

    STARTING = auto()
    RUNNING = auto()
    RECOVERING = auto()


class Lifecycle:
    """Tracks the `WorkerState` across sessions, and sets the readiness in `health` accordingly."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._last_abandonment_time = -math.inf
        self.state = WorkerState.STARTING
        self.health = HealthState(clock)

    def record_group_membership(self, *, made_progress: bool) -> None:
        """Record that the worker is a stable group member and that the cluster responds.

        After an error, readiness also requires `made_progress`, since the error may recur with the next write.
        """
        if made_progress or self.state is not WorkerState.RECOVERING:
            self.state = WorkerState.RUNNING
            self.health.mark_ready()

    def record_failure(self, error: Exception) -> None:
        """Record that `error` ended a session."""
        self.state = WorkerState.RECOVERING
        self.health.mark_unready(str(error))

    def record_abandoned_member(self) -> None:
        """Record that a consumer is closed after an error, possibly with a join request in flight."""
        self._last_abandonment_time = self._clock.get_time()

    def consume_self_fencing_allowance(self) -> bool:
        """Return whether this worker's abandoned consumer may have fenced the current one.

        A broker that was suspended can still process that consumer's join request, but only once.
        """
        elapsed_seconds = self._clock.get_time() - self._last_abandonment_time
        self._last_abandonment_time = -math.inf
        return elapsed_seconds < SELF_FENCING_WINDOW_SECONDS


def serve_probes(health: HealthState, host: str, port: int | None) -> AbstractContextManager[int]:
    """Serve the worker's probes and metrics. See `probes.serve_probes`."""
    metrics.READY.set_function(lambda: health.get_readiness_failure() is None)
    return probes.serve_probes(health, metrics.REGISTRY, host, port)
