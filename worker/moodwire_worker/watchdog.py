"""Keeps the transaction and the group membership from timing out while a micro-batch is slow to label."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from moodwire_worker.clock import Clock
from moodwire_worker.committer import Committer
from moodwire_worker.monitoring.health import HealthState
from moodwire_worker.protocols import ConsumerClient

MAX_LABELLING_SECONDS = 600
WARNING_INTERVAL_SECONDS = 10
_CHECK_INTERVAL_SECONDS = 0.25
log = logging.getLogger(__name__)


class Watchdog:
    """Commits earlier work and resets the poll and liveness timers during labelling.

    A timeout or a restart during labelling would only fetch the same records again. The watchdog acts only inside
    `track_labelling`, so a loop that blocks anywhere else still loses its partitions and its liveness. So does one
    that stays inside a single `track_labelling` block for more than MAX_LABELLING_SECONDS.
    """

    def __init__(self, consumer: ConsumerClient, committer: Committer, health: HealthState, clock: Clock) -> None:
        self._consumer = consumer
        self._committer = committer
        self._health = health
        self._clock = clock
        self._start_times: list[float] = []
        self._last_warning_time = clock.get_time()
        self._timed_out_start_time: float | None = None
        self._close_event = threading.Event()
        self._thread = threading.Thread(target=self._run_checks, name="watchdog", daemon=True)

    def start(self) -> None:
        """Call `check_labelling` periodically on a background thread."""
        self._thread.start()

    def close(self) -> None:
        """Stop the background thread."""
        self._close_event.set()
        self._thread.join()

    @contextmanager
    def track_labelling(self) -> Iterator[None]:
        """Mark the enclosed block as labelling. Any number of threads may be inside it concurrently."""
        start_time = self._clock.get_time()
        self._start_times.append(start_time)
        try:
            yield
        finally:
            self._start_times.remove(start_time)

    def check_labelling(self) -> None:
        """If labelling is in progress and within its limit, reset the timers, commit if due, and warn if it is slow."""
        start_times = self._start_times.copy()
        if not start_times:
            return
        now = self._clock.get_time()
        start_time = min(start_times)
        if now - start_time > MAX_LABELLING_SECONDS:
            self._report_timeout(start_time)
            return
        self._consumer.reset_poll_timer()
        self._health.record_heartbeat()
        self._committer.commit_if_due()
        if now - max(start_time, self._last_warning_time) >= WARNING_INTERVAL_SECONDS:
            self._last_warning_time = now
            self._health.mark_unready("a micro-batch is slow to label")
            log.warning("The worker has been labelling one fetch for %d s.", now - start_time)

    def _report_timeout(self, start_time: float) -> None:
        """Report the timeout of the block that began at `start_time`, once."""
        if start_time != self._timed_out_start_time:
            self._timed_out_start_time = start_time
            self._health.mark_unready(f"labelling has exceeded the limit of {MAX_LABELLING_SECONDS} s")
            log.error(
                "Labelling one fetch has exceeded the limit of %d s. Unless it completes, this worker loses its "
                "partitions after max_poll_interval_ms, and /healthz fails.",
                MAX_LABELLING_SECONDS,
            )

    def _run_checks(self) -> None:
        while not self._close_event.wait(_CHECK_INTERVAL_SECONDS):
            self.check_labelling()
