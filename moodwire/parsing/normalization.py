"""Normalizes the raw values of a post: the lines of its text, and times, ids, languages and ratings.

The `normalize_*` functions convert an invalid value to None, and never raise. They take a column, so that the common
case needs no Python call per value.
"""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from math import isfinite
from operator import attrgetter
from types import NoneType
from typing import Any, cast

import msgspec
from dateutil import parser

from moodwire.parsing.field_aliases import select_fields
from moodwire.parsing.language_names import find_language_tag
from moodwire.parsing.placeholders import SKIP_REASON_BY_PLACEHOLDER

MAX_ID_LENGTH = 1024
MAX_TIME_LENGTH = 64
YEAR_LAST_PATTERN = re.compile(r"\s*(\d\d?)[-/. ](\d\d?)[-/., ]+\d\d")

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_UNIX_TIME = re.compile(r"[0-9]{9,19}(?:\.[0-9]+)?")
# The years 1973 to 5138. Smaller numbers may be days or years, and larger ones have a finer unit.
_MIN_UNIX_SECONDS = 10**8
_MAX_UNIX_SECONDS = 10**11
_MONTH_NUMBERS = {
    name: f"{number:02}" for number, name in enumerate(re.findall("...", "JanFebMarAprMayJunJulAugSepOctNovDec"), 1)
}
_TWITTER_TIME_LENGTH = len("Tue Mar 09 14:22:05 +0000 2021")
_TIME_OF_DAY = re.compile(r"(?<![\d:+])([01]?\d|2[0-3]):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?(?:\s*([AP])\.?M\b\.?)?")
_REDUNDANT_ZONE_NAME = re.compile(r"(?:GMT|UTC)(?=[-+])|\(.*\)")  # dateutil would parse GMT+1 as UTC-01:00.
_ZONE_OFFSET_HOURS = {"UT": 0, "CET": 1, "CEST": 2, "EDT": -4, "EST": -5, "CDT": -5, "CST": -6}
_ZONE_OFFSET_HOURS |= {"MDT": -6, "MST": -7, "PDT": -7, "PST": -8}
_DEFAULT_DATES = datetime(2000, 1, 1), datetime(2004, 3, 2)  # They differ in year, month and day.
_get_time_zone = attrgetter("tzinfo")

_LANGUAGE_TAG = re.compile(r"[A-Za-z]{2,3}(?:[-_][A-Za-z0-9]{1,8}){0,4}")
_MAX_LANGUAGE_COUNT = 8

# The keys under which XML converters, typed encodings (Avro's, MongoDB's, DynamoDB's) and CMS APIs put a single value.
WRAPPER_KEYS = frozenset(
    ("value", "label", "$t", "string", "int", "long", "S", "N", "$oid", "$date", "$numberLong", "rendered")
)


def unwrap_value(value: Any) -> Any:
    """Return the value inside an object that only wraps it. Any other `value` is returned unchanged.

    >>> unwrap_value({"$date": {"$numberLong": "17"}}), unwrap_value({"label": "positive", "body": "Fine"})
    ('17', {'label': 'positive', 'body': 'Fine'})
    """
    if type(value) is not dict or WRAPPER_KEYS.isdisjoint(value):
        return value
    keys = list(value) if len(value) == 1 else [key for key, member in value.items() if type(member) is str]
    is_wrapper = len(keys) == 1 and keys[0] in WRAPPER_KEYS and (len(value) == 1 or "text" not in select_fields(value))
    return unwrap_value(value[keys[0]]) if is_wrapper else value


def join_lines(*lines: Any) -> Any:
    """Join `lines`, such as a title and a body, omitting those that are None, blank or a missing-value marker.

    A line that is not a string, or that marks the text as removed or unchanged, is returned instead.
    """
    retained_lines = []
    for line in lines:
        if type(line) is str:
            skip_reason = SKIP_REASON_BY_PLACEHOLDER.get(line.strip())
            if not skip_reason:
                retained_lines.append(line)
            elif skip_reason != "empty_text":
                return line
        elif line is not None:
            return line
    return "\n".join(retained_lines)


@lru_cache(maxsize=1024)  # Consecutive messages of a feed often have the same timestamp.
def parse_time(text: str, day_first: bool | None = None) -> datetime | None:
    """Parse `text` as a time in UTC, or return None. A date such as 01/02/2024 needs `day_first` to be set.

    ISO 8601, Unix time and Twitter's format have fast paths, and dateutil parses all others.

    >>> str(parse_time("1 Feb 2024, 3:04 pm")), parse_time("01/02/2024")
    ('2024-02-01 15:04:00+00:00', None)
    """
    if len(text) == _TWITTER_TIME_LENGTH and text[13] == ":" and (month := _MONTH_NUMBERS.get(text[4:7])):
        text = f"{text[26:]}-{month}-{text[8:10]}T{text[11:19]}{text[20:25]}"
    elif _UNIX_TIME.fullmatch(text):
        return parse_unix_time(float(text))
    try:
        try:
            timestamp = datetime.fromisoformat(text)
        except ValueError:
            timestamp = _parse_free_form_time(text, day_first)
        return timestamp.astimezone(UTC) if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)
    except ValueError, OverflowError:
        return None


def parse_unix_time(number: Any) -> datetime | None:
    """Convert seconds, milliseconds, microseconds or nanoseconds since 1970. The magnitude determines the unit."""
    if type(number) in (int, float) and number >= _MIN_UNIX_SECONDS:
        for units_per_second in (1, 10**3, 10**6, 10**9):
            if number < _MAX_UNIX_SECONDS * units_per_second:
                return _EPOCH + timedelta(0, 0, number * 10**6 // units_per_second)  # A keyword is slower.
    return None


def _parse_free_form_time(text: str, day_first: bool | None) -> datetime:
    """Parse the time of day separately, so that dateutil, which is slow, runs once for each date."""
    text = text.upper()
    time_of_day = timedelta()
    if match := _TIME_OF_DAY.search(text):
        hours, minutes, seconds, meridiem = match.groups()
        hour_of_day = int(hours) % 12 + 12 * (meridiem == "P") if meridiem else int(hours)
        time_of_day = timedelta(hours=hour_of_day, minutes=int(minutes), seconds=float(seconds or 0))
        text = f"{text[: match.start()]}00:00{text[match.end() :]}"
    midnight = _parse_date(text, day_first)
    if midnight is None:
        raise ValueError("not a date")
    return midnight + time_of_day


@lru_cache(maxsize=16_384)
def _parse_date(text: str, day_first: bool | None) -> datetime | None:
    year_last = YEAR_LAST_PATTERN.match(text)
    if year_last and day_first is None:
        return None
    text = _REDUNDANT_ZONE_NAME.sub("", text)
    try:
        first_result, second_result = (
            parser.parse(text, default=default, dayfirst=bool(year_last and day_first), tzinfos=_get_offset_seconds)
            for default in _DEFAULT_DATES
        )
        # The results differ if the date is incomplete, because dateutil then uses components of the default.
        return first_result if first_result == second_result else None
    except ValueError, ArithmeticError, LookupError, TypeError:
        return None


def _get_offset_seconds(zone_name: str | None, offset_seconds: int | None) -> int | None:
    return _ZONE_OFFSET_HOURS[zone_name] * 3600 if zone_name and offset_seconds is None else offset_seconds


def normalize_times(values: list[Any]) -> list[str | None] | None:
    """Return each of `values` as RFC 3339 in UTC, or None instead of the column if none is a valid time."""
    if not any(values):
        return None
    with suppress(TypeError, ValueError):
        timestamps = list(map(datetime.fromisoformat, values))
        if set(map(_get_time_zone, timestamps)) == {UTC} and max(map(len, values)) <= MAX_TIME_LENGTH:
            return cast(list[str | None], msgspec.to_builtins(timestamps))
    # A feed has many messages a second, so each distinct value is converted once, if the values are comparable.
    is_comparable = set(map(type, values)) - {NoneType} in ({str}, {int}, {float})
    distinct_values = list(dict.fromkeys(values)) if is_comparable else values
    times: list[str | None] = msgspec.to_builtins(list(map(_convert_time, distinct_values)))
    if not any(times):
        return None
    if len(times) == len(values):
        return times
    return list(map(dict(zip(distinct_values, times, strict=True)).__getitem__, values))


def _convert_time(value: Any) -> datetime | None:
    if type(value) is dict:
        value = unwrap_value(value)
    if type(value) is str:
        return parse_time(value) if len(value) <= MAX_TIME_LENGTH else None
    return parse_unix_time(value)


def normalize_ids(values: list[Any]) -> list[str | int | None]:
    """Return each of `values` as a string of at most MAX_ID_LENGTH characters, or an integer of that many bits."""
    if _are_valid_string_ids(values):
        return values
    value_types = set(map(type, values))
    if value_types == {NoneType} or (value_types == {int} and max(map(int.bit_length, values)) <= MAX_ID_LENGTH):
        return values
    return [value if type(value) is str and 0 < len(value) <= MAX_ID_LENGTH else _convert_id(value) for value in values]


def _are_valid_string_ids(values: list[Any]) -> bool:
    return all(values) and set(map(type, values)) == {str} and max(map(len, values)) <= MAX_ID_LENGTH


def format_ids(values: list[Any]) -> list[str | None]:
    """Return each of `values` as an event spells that id, or None if it is not a valid id."""
    non_null_values = [value for value in values if value is not None]
    if _are_valid_string_ids(non_null_values):
        return values
    post_ids = iter(normalize_ids(non_null_values))
    return [None if value is None or (post_id := next(post_ids)) is None else str(post_id) for value in values]


def normalize_original_ids(values: list[Any]) -> list[str | None] | None:
    """Return the column `repost_of`: each of `values` as an event spells that id, or None instead if none is valid."""
    if values.count(None) == len(values):
        return None
    original_ids = format_ids(values)
    return original_ids if any(original_ids) else None


def _convert_id(value: Any) -> str | int | None:
    value = unwrap_value(value)
    if type(value) is str:
        return value if 0 < len(value) <= MAX_ID_LENGTH else None
    if type(value) is float and abs(value) <= 2**53:  # A larger float has lost digits, so it may not be unique.
        return int(value) if value.is_integer() else repr(value)
    return value if type(value) is int and value.bit_length() <= MAX_ID_LENGTH else None


def normalize_languages(values: list[Any]) -> list[str | None] | None:
    """Apply `normalize_language` to each of `values`. Return None instead of the column if none is valid."""
    if not any(values):
        return None
    if not set(map(type, values)) <= {str, NoneType}:
        values = [tuple(value) if type(value) is list else value for value in values]
    try:
        languages_by_value = {value: normalize_language(value) for value in set(values)}
        languages = list(map(languages_by_value.__getitem__, values))
    except TypeError:  # A JSON object is not hashable.
        languages = list(map(normalize_language, values))
    return languages if any(languages) else None


def normalize_language(value: Any) -> str | None:
    """Return a well-formed language tag without whitespace, or the well-formed tags of a list, comma-separated.

    A language's name, such as "english", is converted to its tag.
    """
    value = unwrap_value(value)
    if type(value) in (list, tuple):
        tags = (normalize_language(tag) for tag in value[:_MAX_LANGUAGE_COUNT] if type(tag) is str)
        return ",".join(filter(None, tags)) or None
    if type(value) is not str:
        return None
    value = value.strip()
    return value if _LANGUAGE_TAG.fullmatch(value) else find_language_tag(value)


def normalize_ratings(values: list[Any]) -> list[float | None]:
    """Return each of `values` as a finite float."""
    return list(map(_parse_rating, values))


def _parse_rating(value: Any) -> float | None:
    try:
        rating = float(value)
    except TypeError, ValueError, OverflowError:
        return None
    return rating if isfinite(rating) and type(value) is not bool else None
