"""Infers what a column contains from a sample of its cells, for tables whose column names are not known aliases."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import Literal

from moodwire.label_mapping import MISSING_VALUES
from moodwire.parsing.normalization import MAX_TIME_LENGTH, parse_time

type CellKind = Literal["prose", "date", "time_of_day", "number", "other"]

NUMERIC_KINDS = {"date", "time_of_day", "number"}
MAX_SAMPLED_CELLS = 100
MAX_INSPECTED_LENGTH = 200
TIME_OF_DAY_PATTERN = re.compile(r"(?i)(?:[01]?\d|2[0-3]):[0-5]\d(?::[\d.]+)?(?: ?[ap]\.?m\.?|Z|[+-]\d\d:?\d\d)?")
_NUMBER = re.compile(r"\W*\d[\W\dEe]*")
# A year beside other fields, or three fields with slashes. A version such as 3.10.12 or an id would parse as a date.
_DATE_FIELDS = re.compile(r"\b(?:19|20)\d\d\b\W+\w+\W+\w|\w\W+\w+\W+(?:19|20)\d\d\b|\d/\d\d?/\d\d")
# Two words, or a run of Thai, Japanese or Chinese, which are written without spaces.
_SEVERAL_WORDS = re.compile(r"[^\W\d_]\W*\s[^\W\d_]|[\u0e00-\u0e7f\u3040-\u9fff]{5}")


def classify_cell(cell: str) -> CellKind | None:
    """Return the kind of `cell`, or None if its value is missing. Capitalized words are a name, and not prose.

    >>> [classify_cell(cell) for cell in ("Great phone", "Ann Lee", "1 Feb 2024", "3:04 pm", "3.10.12", "N/A")]
    ['prose', 'other', 'date', 'time_of_day', 'number', None]
    """
    cell = cell[:MAX_INSPECTED_LENGTH].strip()
    if cell.casefold() in MISSING_VALUES:
        return None
    if TIME_OF_DAY_PATTERN.fullmatch(cell):
        return "time_of_day"
    if len(cell) <= MAX_TIME_LENGTH and _DATE_FIELDS.search(cell) and parse_time(cell, day_first=True):
        return "date"
    if _NUMBER.fullmatch(cell):
        return "number"
    return "prose" if _SEVERAL_WORDS.search(cell) and not cell.istitle() else "other"


def classify_column(cells: Iterable[str]) -> CellKind:
    """Return the kind of at least half of the first values in `cells`. A few repeated phrases are not prose."""
    sample = list(islice(filter(None, cells), MAX_SAMPLED_CELLS))
    counts = Counter(filter(None, map(classify_cell, sample)))
    if 2 * counts["prose"] >= counts.total() > 0:
        return "prose" if 4 * len(set(sample)) > counts.total() else "other"
    return next((kind for kind, count in counts.items() if 2 * count > counts.total()), "other")
