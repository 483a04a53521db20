"""The source of time for the worker's intervals and timeouts."""

import threading
import time
from typing import Protocol


class Clock(Protocol):
    """Measures durations and waits. Unit tests substitute a mock."""

    def get_time(self) -> float:
        """Return the monotonic time in seconds."""

    def wait_for_event(self, event: threading.Event, timeout_seconds: float) -> None:
        """Block until `event` is set or `timeout_seconds` have elapsed."""


class SystemClock:
    """The operating system's monotonic clock."""

    def get_time(self) -> float:
        """Return the monotonic time in seconds."""
        return time.monotonic()

    def wait_for_event(self, event: threading.Event, timeout_seconds: float) -> None:
        """Block until `event` is set or `timeout_seconds` have elapsed."""
        event.wait(timeout_seconds)
