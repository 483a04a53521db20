"""Declares where a message has its post's values. `MessageParser` and the compiled JSON scanner both follow it.

A path is a schema's attribute names and list indexes, joined with dots.
"""

from collections.abc import Mapping
from functools import lru_cache
from types import MappingProxyType
from typing import Any, NamedTuple

from msgspec import UNSET

from moodwire.parsing.markup import Markup


class SameStringAs(NamedTuple):
    """The condition that a value is a string, and equals the one at `path`."""

    path: str


# By path: the allowed strings, with None for null or absent; `str` for any string; or another path's string.
type Conditions = Mapping[str, tuple[str | None, ...] | type[str] | SameStringAs]


class FieldSources(NamedTuple):
    """The paths of a post's values. Of several paths for one value, the first with a truthy value is used."""

    text: tuple[str, ...] = ("text",)
    title: tuple[str, ...] = ()  # A line that precedes the text.
    created_at: tuple[str, ...] = ("created_at",)
    lang: tuple[str, ...] = ("lang",)
    repost_of: tuple[str, ...] = ()
    id: tuple[tuple[str, ...], ...] = (("id",),)  # The paths for each `{}` in `id_template`.
    id_template: str = "{}"
    markup: Markup = Markup.NONE
    where: Conditions = MappingProxyType({})


class PayloadSources(NamedTuple):
    """The attribute of an envelope's payload, and the paths of the payload's default id and time."""

    payload: str
    id: tuple[str, ...] = ("id",)
    created_at: tuple[str, ...] = ("created_at",)
    where: Conditions = MappingProxyType({})


def get_first_value(message: object, paths: tuple[str, ...]) -> Any:
    """Return the first truthy value at `paths`, else the last that is not None or UNSET, else the last path's."""
    value = falsy_value = None
    for segments in _split_paths(paths):
        value = message
        for segment in segments:
            if type(segment) is str:
                value = getattr(value, segment)
            else:
                value = value[segment] if type(value) is list and segment < len(value) else None
            if not value:
                break
        else:
            return value
        if value is not None and value is not UNSET:
            falsy_value = value
    return value if falsy_value is None else falsy_value


@lru_cache(maxsize=1024)
def _split_paths(paths: tuple[str, ...]) -> list[list[Any]]:
    return [[int(segment) if segment.isdecimal() else segment for segment in path.split(".")] for path in paths]
