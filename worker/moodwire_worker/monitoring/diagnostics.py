"""Logs rejected records, lost deletions, and field paths that match nothing. It logs JSON keys, but never values."""

import logging
import math
import re
import time
from collections import Counter
from collections.abc import Iterator, Mapping

import msgspec

from moodwire.jit.columns import BinaryColumn
from moodwire.parsing.field_paths import FieldPaths
from moodwire.parsing.parser import MessageParser
from moodwire.parsing.results import Rejection
from moodwire_schemas.messages import MAX_MESSAGE_BYTES
from moodwire_worker.settings import WorkerSettings

_LOG_INTERVAL_SECONDS = 60
_SAMPLE_SIZE = 64  # Messages of each micro-batch that are checked for the unmatched paths.
# Unmatched paths are reported at each power of ten between these counts of checked messages.
_FIRST_REPORT_COUNT = 10
_LAST_REPORT_COUNT = 10_000
_MAX_LOGGED_KEYS = 20
_MAX_KEY_DEPTH = 4
_LOGGABLE_KEY = re.compile(r"[A-Za-z_$@][\w$@ -]{0,39}", re.ASCII)  # Any other key may be user data.
_HINTS_BY_REASON = {
    "unknown_format": "specify the text field with --text-path",
    "invalid_text": "specify the text field with --text-path",
    "invalid_json": "for plain-text messages, pass --input-format text",
}
log = logging.getLogger(__name__)


class InputDiagnostics:
    """Logs rate-limited warnings that help to correct the input format options."""

    def __init__(self, settings: WorkerSettings) -> None:
        self._dead_letter_topic = settings.dead_letter_topic
        self._deletion_warnings = {
            "dropped": f"were dropped, because topic {settings.deletion_topic} is not writable",
            "no_id": "name no post: their message has no id, and neither has their key",
        }
        self._unlogged_deletion_counts: Counter[str] = Counter()
        self._unlogged_counts: Counter[str] = Counter()
        self._last_log_times: dict[str, float] = {}
        paths_by_option: dict[str, list[str | None]] = {
            "--id-path": [settings.id_path],
            "--time-path": [settings.time_path],
            "--language-path": [settings.language_path],
            "--text-path": [*settings.text_path],
            "--copy-path": [*settings.copy_path],
        }
        self._unmatched_paths = {path: option for option, paths in paths_by_option.items() for path in paths if path}
        # The parser copies every configured path, so its output shows which ones match.
        field_paths = FieldPaths(text=tuple(settings.text_path), copy=tuple(self._unmatched_paths))
        self._parser = MessageParser(settings.input_format, field_paths)
        self._checked_count = 0
        self._next_report_count = _FIRST_REPORT_COUNT

    def inspect_batch(self, values: BinaryColumn, rejections: Mapping[int, Rejection]) -> None:
        """Check one micro-batch. The keys of `rejections` are rows of `values`."""
        if rejections:
            self._log_rejections(values, rejections)
        if self._unmatched_paths and self._next_report_count <= _LAST_REPORT_COUNT:
            self._check_paths(values.take_rows(slice(_SAMPLE_SIZE)).to_list())

    def inspect_deletions(self, counts: Mapping[str, int]) -> None:
        """Log the deletions that were not written. `counts` is `BatchMetrics.deletion_counts`."""
        for outcome, warning in self._deletion_warnings.items():
            self._unlogged_deletion_counts[outcome] += counts.get(outcome, 0)
            elapsed_seconds = time.monotonic() - self._last_log_times.get(outcome, -math.inf)
            if self._unlogged_deletion_counts[outcome] and elapsed_seconds >= _LOG_INTERVAL_SECONDS:
                self._last_log_times[outcome] = time.monotonic()
                log.warning("%d deletions %s.", self._unlogged_deletion_counts.pop(outcome), warning)

    def _log_rejections(self, values: BinaryColumn, rejections: Mapping[int, Rejection]) -> None:
        self._unlogged_counts.update(rejection.reason for rejection in rejections.values())
        for reason in list(self._unlogged_counts):
            if time.monotonic() - self._last_log_times.get(reason, -math.inf) < _LOG_INTERVAL_SECONDS:
                continue
            row = next((row for row, rejection in rejections.items() if rejection.reason == reason), None)
            if row is None:
                continue
            self._last_log_times[reason] = time.monotonic()
            (value,) = values.take_rows(slice(row, row + 1)).to_list()
            details = filter(None, [rejections[row].detail, _describe_keys(value), _HINTS_BY_REASON.get(reason)])
            log.warning(
                "%d records were sent to %s with reason %s. Example: %s.",
                self._unlogged_counts.pop(reason),
                self._dead_letter_topic,
                reason,
                "; ".join(details),
            )

    def _check_paths(self, values: list[bytes | None]) -> None:
        parsed = self._parser.parse_batch(values)
        for fields in parsed.fields or ():
            for path in fields or ():
                self._unmatched_paths.pop(path, None)
        self._checked_count += len(parsed.texts)
        if self._checked_count >= self._next_report_count:
            self._next_report_count *= 10
            example = next(filter(None, map(_describe_keys, values)), "no message is a JSON object")
            for path, option in self._unmatched_paths.items():
                log.warning(
                    "%s %s matches none of %d messages so far. Example: %s.", option, path, self._checked_count, example
                )


def _describe_keys(value: bytes | None) -> str | None:
    try:
        message = msgspec.json.decode((value or b"")[:MAX_MESSAGE_BYTES])
        paths = list(_iter_loggable_paths(message, _MAX_KEY_DEPTH))
    except ValueError, RecursionError:
        return None
    if not paths:
        return None
    suffix = ", ..." if len(paths) > _MAX_LOGGED_KEYS else ""
    return f"its keys are {', '.join(paths[:_MAX_LOGGED_KEYS])}{suffix}"


def _iter_loggable_paths(message: object, max_depth: int) -> Iterator[str]:
    if not isinstance(message, dict) or not max_depth:
        return
    for key, value in message.items():
        if _LOGGABLE_KEY.fullmatch(key):
            nested_paths = [f"{key}.{path}" for path in _iter_loggable_paths(value, max_depth - 1)]
            yield from nested_paths or [key]
