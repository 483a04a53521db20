"""Dotted paths into a message, for JSON with a custom layout and for fields to copy into the event."""

import re
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import UNSET

from moodwire.parsing import framing
from moodwire.parsing.format_detection import FormatDetector, ParseOutcome
from moodwire.parsing.message_schema import VALID_KEY_PATTERN, Deletion, NestedStruct, Post, WrappedMessage, expand_text
from moodwire.parsing.normalization import join_lines
from moodwire.parsing.results import Rejection

_UNESCAPED_DOT = re.compile(r"(?<!\\)\.")
_LIST_INDEX = re.compile(r"-?[0-9]{1,9}")
_ROW_AFTER_CHANGE = re.compile(r"(?<![^.])after(?=\.)")
_JSONPATH_SYNTAX = re.compile(r"^\$\.|\[[0-9*]*\]")

# Each segment is an object key, and its value as a list index if it is an integer.
type PathSegments = list[tuple[str, int | None]]


@dataclass(frozen=True, kw_only=True)
class FieldPaths:
    r"""Paths from the root of a message, such as `review.body` or `photos.0.caption`. `\.` is a dot inside a key."""

    text: tuple[str, ...] = ()
    id: str | None = None
    time: str | None = None
    language: str | None = None
    copy: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if isinstance(self.text, str) or isinstance(self.copy, str):
            raise ValueError("`text` and `copy` must each be a tuple of paths, not a string.")
        for path in self.list_paths():
            parse_path(path)

    def list_paths(self) -> list[str]:
        """Return all paths that are set."""
        return [path for path in (*self.text, self.id, self.time, self.language, *self.copy) if path is not None]


class PathExtractor:
    """Overrides the values that a message's format provides with those at explicit paths."""

    def __init__(self, paths: FieldPaths, detector: FormatDetector) -> None:
        self._paths = paths
        self._detector = detector
        # A change event has a deleted row under `before`, and any other row under `after`.
        self._deleted_id_path = paths.id and _ROW_AFTER_CHANGE.sub("before", paths.id, count=1)
        all_paths = filter(None, (*paths.list_paths(), self._deleted_id_path))
        self._segments_by_path = {path: parse_path(path) for path in all_paths}
        self._root_keys = list(dict.fromkeys(segments[0][0] for segments in self._segments_by_path.values()))
        fields: list[Any] = [
            (f"root{index}", Any, msgspec.field(name=key, default=UNSET)) for index, key in enumerate(self._root_keys)
        ]
        self._decode_root = msgspec.json.Decoder(msgspec.defstruct("Root", fields, bases=(NestedStruct,))).decode
        self._paths_by_attribute = {"id": paths.id, "created_at": paths.time, "lang": paths.language}
        self._missing_text_rejection = Rejection(
            "invalid_text", f"the message has nothing at {' or '.join(paths.text)}"
        )

    def apply_paths(self, values: list[bytes], outcomes: list[ParseOutcome]) -> list[dict[str, Any] | None]:
        """Update `outcomes` in place, and return each message's copied fields.

        Args:
            values: Each message's JSON, or b"" if it is too large, too deep or not UTF-8.
            outcomes: The result of parsing each of `values` by its format.
        """
        roots, failed_indexes = framing.map_or_none(self._decode_root, values)
        for index in failed_indexes:
            if values[index]:
                repaired_roots, _ = framing.map_or_none(self._decode_root, [framing.repair_json(values[index])])
                roots[index] = repaired_roots[0]
        columns = {path: self._extract_column(roots, segments) for path, segments in self._segments_by_path.items()}
        if self._paths.text:
            text_rows = zip(*(columns[path] for path in self._paths.text), strict=True)
            for index, text_values in enumerate(text_rows):
                if roots[index] is not None:
                    outcomes[index] = self._override_text(outcomes[index], text_values)
        for attribute, path in self._paths_by_attribute.items():
            for outcome, value in zip(outcomes, columns[path] if path else (), strict=False):
                if value is not UNSET and value is not None and isinstance(outcome, Post):
                    setattr(outcome, attribute, value)
        if self._deleted_id_path:
            is_row_path = self._deleted_id_path != self._paths.id
            for outcome, value in zip(outcomes, columns[self._deleted_id_path], strict=True):
                # The row's detected id is another column, which could equal the id of another post.
                if type(outcome) is Deletion and (is_row_path or (value is not UNSET and value is not None)):
                    outcome.id = value
        copied_fields: list[dict[str, Any]] = [{} for _ in values]
        for path in self._paths.copy:
            for fields, value in zip(copied_fields, columns[path], strict=True):
                if value is not UNSET and value is not None:
                    fields[path] = value
        return [fields or None for fields in copied_fields]

    def _extract_column(self, roots: list[Any], segments: PathSegments) -> list[Any]:
        attribute = f"root{self._root_keys.index(segments[0][0])}"
        return resolve_path([getattr(root, attribute, UNSET) for root in roots], segments[1:])

    def _override_text(self, outcome: ParseOutcome, text_values: tuple[Any, ...]) -> ParseOutcome:
        if type(outcome) is Deletion:
            return outcome
        post = outcome if isinstance(outcome, Post) else Post()
        lines = []
        for path, value in zip(self._paths.text, text_values, strict=True):
            if value is UNSET or value is None:
                continue
            if type(value) is str and "{" not in value:
                lines.append(value)
                continue
            post.text = value
            expanded = expand_text(post, self._segments_by_path[path][-1][0])
            if type(expanded) is WrappedMessage and len(text_values) == 1:
                return self._detector.unwrap_envelope(expanded)
            lines.append(post.text)
        if not lines:
            if isinstance(outcome, str):
                return outcome
            return "empty_text" if None in text_values else self._missing_text_rejection
        post.text = lines[0] if len(lines) == 1 else join_lines(*lines)
        return post


def parse_path(path: str) -> PathSegments:
    """Split a dotted `path` into segments, or raise ValueError if it is malformed."""
    keys = [key.replace("\\.", ".") for key in _UNESCAPED_DOT.split(path)]
    if not all(map(VALID_KEY_PATTERN.fullmatch, keys)) or _JSONPATH_SYNTAX.search(path):
        raise ValueError(f"{path!r} is not a path. Join keys and list indexes with dots, as in reviews.0.body.")
    return [(key, int(key) if _LIST_INDEX.fullmatch(key) else None) for key in keys]


def resolve_path(column: list[Any], segments: PathSegments) -> list[Any]:
    """Return the value at `segments` inside each decoded JSON value of `column`, or UNSET where it is missing."""
    for key, index in segments:
        column = [value.get(key, UNSET) if type(value) is dict else _get_item(value, key, index) for value in column]
    return column


def _get_item(value: Any, key: str, index: int | None) -> Any:
    """Return the item `index` of a list, or the member `key` of a JSON object inside a string."""
    if type(value) is str and value.lstrip().startswith("{"):
        return (framing.decode_json_object(value.encode()) or {}).get(key, UNSET)
    return value[index] if index is not None and type(value) is list and -len(value) <= index < len(value) else UNSET
