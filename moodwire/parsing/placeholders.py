"""Placeholders: the strings that programs write instead of a text that is missing, removed or unchanged.

Only a whole text matches, in the letter case that the program writes. So "None." and the French "nul" are texts.
"""

from collections.abc import Sequence
from itertools import compress, count

from moodwire_schemas.messages import SkipReason

_MISSING_VALUE_MARKERS = (
    *("", "None", "null", "NULL", "Null", "(null)", "<null>", "[null]", r"\N", "undefined", "[object Object]"),
    *("nan", "NaN", "NaT", "NA", "<NA>", "N/A", "N/a", "n/a", "N.A.", "n.a.", "(blank)", "[]", "{}"),
    *("#N/A", "#NAME?", "#VALUE!", "#REF!", "#NULL!", "#NUM!", "#DIV/0!", "#ERROR!"),  # A spreadsheet's errors.
)
_REMOVAL_MARKERS = (
    *("[deleted]", "[removed]", "[deleted by user]", "[ Removed by Reddit ]", "[ Removed by moderator ]"),
    *(
        f"[ Removed by {site_name} {cause}. ]"
        for site_name in ("Reddit", "reddit")
        for cause in (
            "in response to a copyright notice",
            "on account of violating the [content policy](/help/contentpolicy)",
        )
    ),
)
DEBEZIUM_UNAVAILABLE_VALUE = "__debezium_unavailable_value"  # Replaces a large column that an update did not change.

# Each is printable ASCII, which the JSON scanner relies on.
SKIP_REASON_BY_PLACEHOLDER: dict[str, SkipReason] = {
    **dict.fromkeys(_MISSING_VALUE_MARKERS, "empty_text"),
    **dict.fromkeys(_REMOVAL_MARKERS, "deleted"),
    DEBEZIUM_UNAVAILABLE_VALUE: "unchanged",
}


def find_placeholders(texts: Sequence[str]) -> dict[int, SkipReason]:
    """Return the skip reason of each of `texts` that is blank or a placeholder, by index.

    >>> find_placeholders(["None", "None.", " [removed] ", " "])
    {0: 'empty_text', 2: 'deleted', 3: 'empty_text'}
    """
    if SKIP_REASON_BY_PLACEHOLDER.keys().isdisjoint(map(str.strip, texts)):
        return {}
    reasons = list(map(SKIP_REASON_BY_PLACEHOLDER.get, map(str.strip, texts)))
    return dict(zip(compress(count(), reasons), filter(None, reasons), strict=True))
