"""Writes the distinct live posts of a time window to a file, one row each."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from moodwire.files.writers import BatchFrames, build_series, check_key_count, open_result_writer
from moodwire.inference.subject_column import build_subject_column, flatten_subjects
from moodwire.summary.event_columns import EventBatch
from moodwire.summary.identity import WINDOW, TimeWindow
from moodwire.summary.posts import PostSource, SubjectFilter, load_posts

# The copied fields are written between the leading columns and the result columns.
_LEADING_COLUMNS = ("id", "created_at", "text", "lang")
_RESULT_COLUMNS = (
    *("label", "score", "confidence", "model", "subjects"),
    *("reposts", "repost_of", "topic", "partition", "offset", "timestamp"),
)
_FIELD_PREFIX = "fields."  # For a copied field that has the name of another column.
_RESERVED_NAMES = frozenset([*_LEADING_COLUMNS, *_RESULT_COLUMNS, "number", "reason"])


@dataclass(frozen=True, kw_only=True)
class ExportResult:
    """The number of written posts, the numbers of events that were omitted (see `ResolvedPosts`), and warnings."""

    post_count: int
    superseded_count: int
    deleted_count: int
    notes: list[str]


def export_posts(source: PostSource, window: TimeWindow, subjects: Iterable[str], path: Path) -> ExportResult:
    """Atomically write the posts of `window` to `path`. If `subjects` is not empty, a post must name one of them."""
    subject_filter = SubjectFilter(subjects)
    selected_numbers = []
    # The writer reads the posts when it closes, so they must outlive it.
    with ExitStack() as stack, open_result_writer(path, source.file) as writer:

        def build_frame(batch: EventBatch, identities: pl.DataFrame) -> pl.DataFrame:
            frame = _build_frame(batch, identities, subject_filter, writer.suffix)
            writer.extend_schema(_split_frame(frame))
            selected_numbers.append(frame["number"].to_numpy().astype(np.uint32))
            return frame

        column_names = ("json",) if writer.suffix == ".jsonl" else (*_LEADING_COLUMNS, "fields", *_RESULT_COLUMNS)
        posts = stack.enter_context(load_posts(source, window, build_frame, column_names))
        post_count = sum(int((posts.resolved.ranges[numbers] == WINDOW).sum()) for numbers in selected_numbers)
        writer.set_batches(map(_split_frame, posts.iter_frames(WINDOW)), post_count)
    return ExportResult(
        post_count=post_count,
        superseded_count=posts.resolved.superseded_count,
        deleted_count=posts.resolved.deleted_count,
        notes=subject_filter.describe_missing_subjects() + posts.notes,
    )


def _build_frame(
    batch: EventBatch, identities: pl.DataFrame, subject_filter: SubjectFilter, suffix: str
) -> pl.DataFrame:
    """Return `number` and the columns to write, for the events that `subject_filter` selects."""
    rows: slice | pl.Series = slice(None)
    fields = batch.fields
    if subject_filter:
        rows = subject_filter.filter_mentions(flatten_subjects(batch.subjects))["row"].unique(maintain_order=True)
        fields = fields and [fields[row] for row in rows]
    if suffix == ".jsonl":
        return batch.columns.select(identities["number"], "json", "reposts")[rows]
    return _build_table_frame(batch, identities, suffix)[rows].hstack(_build_field_columns(fields))


def _split_frame(frame: pl.DataFrame) -> BatchFrames:
    result_names = [name for name in _RESULT_COLUMNS if name in frame]
    return BatchFrames(inputs=frame.drop("number", *result_names), results=frame.select(result_names))


def _build_table_frame(batch: EventBatch, identities: pl.DataFrame, suffix: str) -> pl.DataFrame:
    times = identities["time"]
    return batch.columns.with_columns(
        number=identities["number"],
        created_at=times.dt.replace_time_zone(None) if suffix == ".xlsx" else times,  # Cells have no zone.
        subjects=build_subject_column(batch.subjects, suffix),
    ).select("number", *_LEADING_COLUMNS, *_RESULT_COLUMNS)


def _build_field_columns(optional_fields: list[dict[str, Any] | None]) -> list[pl.Series]:
    fields = [values or {} for values in optional_fields]
    names = dict.fromkeys(chain.from_iterable(fields))
    check_key_count(names)
    columns = []
    for name in names:
        is_reserved = name.casefold() in _RESERVED_NAMES or name.startswith(_FIELD_PREFIX)
        column = build_series(name, [values.get(name) for values in fields], set())
        columns.append(column.alias(_FIELD_PREFIX + name if is_reserved else name))
    return columns
