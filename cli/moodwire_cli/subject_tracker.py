"""Reports the names in `tail --subject` that no event has, since a misspelled name only looks like a quiet stream."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from difflib import get_close_matches

from moodwire.events import decode_events
from moodwire.terminal import print_progress, sanitize_text

REPORT_DELAY_SECONDS = 5
_MAX_LISTED_NAMES = 10
_MAX_NAME_CHARACTERS = 100


class SubjectTracker:
    """Counts the events' subjects until each of `names` has occurred or has been reported.

    If `is_following`, the stream has no end, so the report follows REPORT_DELAY_SECONDS after the first batch.
    """

    def __init__(self, names: Iterable[str], *, is_following: bool) -> None:
        self._missing_names = list(dict.fromkeys(names))
        self._is_following = is_following
        self._event_count = 0
        self._subject_counts: Counter[str] = Counter()

    def track_batches(self, batches: Iterable[list[bytes]]) -> Iterator[list[bytes]]:
        """Yield `batches`, which contain JSON events, unchanged."""
        report_time = None
        for values in batches:
            if self._missing_names:
                events = decode_events(values)
                self._event_count += len(events)
                self._subject_counts.update(subject.name for event in events for subject in event.subjects or ())
                self._missing_names = [name for name in self._missing_names if name not in self._subject_counts]
                report_time = report_time or time.monotonic() + REPORT_DELAY_SECONDS
                if self._is_following and time.monotonic() >= report_time:
                    self.report_missing_subjects()
            yield values

    def report_missing_subjects(self) -> None:
        """Print a line on standard error for each name that has not occurred, unless it was reported before."""
        for name in self._missing_names:
            message = f"No event has had the subject {name!r} ({self._event_count:,} read). {self._build_hint(name)}"
            print_progress(sanitize_text(message).rstrip())
        self._missing_names = []

    def _build_hint(self, name: str) -> str:
        if not self._event_count:
            return ""
        if not self._subject_counts:
            return "None has any subject: subjects are set with the worker's --subject."
        names = [known[:_MAX_NAME_CHARACTERS] for known, _ in self._subject_counts.most_common()]
        names_by_lowercase = {known.casefold(): known for known in names}
        if matches := get_close_matches(name.casefold(), names_by_lowercase, 1):
            return f"Did you mean {names_by_lowercase[matches[0]]!r}?"
        suffix = ", ..." if len(names) > _MAX_LISTED_NAMES else "."
        return f"Their subjects are {', '.join(names[:_MAX_LISTED_NAMES])}{suffix}"
