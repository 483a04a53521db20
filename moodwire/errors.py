"""The error types, how their messages refer to parameters, and rate-limited logging of repeated errors."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import override

_LOG_INTERVAL_SECONDS = 30


class MoodwireError(Exception):
    """An error that the user can fix. The CLI prints its message without a traceback.

    Attributes:
        problem: What failed, and why.
        hint: How to fix it, if that is stated separately. The message is "problem; hint".
    """

    def __init__(self, problem: str, *, hint: str | None = None) -> None:
        super().__init__(problem)
        self.problem = problem
        self.hint = hint

    def add_context(self, context: object) -> None:
        """Prefix the problem with `context`, such as a path. Re-raising then keeps the type and the attributes."""
        self.problem = f"{context}: {self.problem}"

    @override
    def __str__(self) -> str:
        return f"{self.problem}; {self.hint}" if self.hint else self.problem


class ConfigurationError(MoodwireError):
    """A setting or an argument is invalid, or conflicts with another or with the cluster's configuration."""


class InputError(MoodwireError):
    """A file, a data set or a text cannot be used."""


class LabelMappingError(InputError):
    """Label values or class names cannot be mapped to sentiment labels."""


class OutputError(MoodwireError):
    """A result cannot be written."""


class StoreError(MoodwireError):
    """The model store cannot perform the operation."""


class StoreConflictError(StoreError):
    """Another process changed the model store concurrently."""


class UnreachableError(MoodwireError):
    """A broker, topic or model store is currently unavailable. A worker retries; other commands exit."""


# A global rather than a context variable, because threads do not inherit those.
_parameter_formatter: Callable[[str], str] = "`{}`".format


def format_parameter(name: str) -> str:
    """Return how an error message refers to parameter `name`: "`name`", or what the active formatter returns."""
    return _parameter_formatter(name)


@contextmanager
def use_parameter_formatter(formatter: Callable[[str], str]) -> Iterator[None]:
    """Make `format_parameter` call `formatter`, in all threads. The CLI's main() uses it to name its options."""
    global _parameter_formatter
    previous_formatter = _parameter_formatter
    _parameter_formatter = formatter
    try:
        yield
    finally:
        _parameter_formatter = previous_formatter


def format_option_name(name: str) -> str:
    """Return the command-line option for setting `name`.

    >>> format_option_name("text_column")
    '--text-column'
    """
    return "--" + name.replace("_", "-")


class ThrottledLogger:
    """Logs a persistent error when it first occurs, and then at most once every 30 seconds."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._last_message = ""
        self._last_log_time = -math.inf

    def warn(self, message: str) -> None:
        """Log `message` as a warning, unless it repeats the previous message within the interval."""
        now = time.monotonic()
        if message != self._last_message or now - self._last_log_time > _LOG_INTERVAL_SECONDS:
            self._last_message = message
            self._last_log_time = now
            self._log.warning("%s", message)
