"""Parses option values that are durations or timestamps."""

import re
from datetime import UTC, datetime, timedelta

from moodwire.parsing.normalization import parse_time

_DURATION_PATTERN = re.compile(r"(?P<amount>\d{1,6}(?:\.\d+)?) ?(?P<unit>[smhdw])")
_UNIT_NAMES = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_MAX_AGE = timedelta(days=20_000)  # Keeps the result after the Unix epoch.


def parse_duration(text: str) -> timedelta | None:
    """Parse a number with a unit (s, m, h, d or w). Return None if `text` is not a duration.

    >>> parse_duration("1.5h")
    datetime.timedelta(seconds=5400)
    """
    match = _DURATION_PATTERN.fullmatch(text.strip().lower())
    return timedelta(**{_UNIT_NAMES[match["unit"]]: float(match["amount"])}) if match else None


def parse_datetime(text: str) -> datetime | None:
    """Parse a timestamp such as 2026-03-01T12:00 (UTC by default), or an age such as 7d. Return None if invalid."""
    age = parse_duration(text)
    return parse_time(text) if age is None else datetime.now(UTC) - min(age, _MAX_AGE)
