"""The `subjects` column of a result table: a list of structs in Parquet, and a display string in other formats."""

import re
from collections.abc import Sequence

import polars as pl

from moodwire.events import SubjectView
from moodwire_schemas.labels import DECIMALS, LABELS

type SubjectLists = Sequence[list[SubjectView] | None]

# What follows a subject's name. A pattern that also matched the name would take quadratic time on a malformed cell.
_SUBJECT_SUFFIX = re.compile(rf"(?<=.): (?P<label>{'|'.join(LABELS)})(?: (?P<score>-?[01]\.\d+))?(?:; |$)")


def build_subject_column(subject_lists: SubjectLists, suffix: str) -> pl.Series:
    """Return the column for a file with `suffix`. A row without subjects is null."""
    if suffix != ".parquet":
        return pl.Series(
            [_format_subjects(subjects) if subjects else None for subjects in subject_lists], dtype=pl.String
        )
    mentions = flatten_subjects(subject_lists)
    lists = mentions.group_by("row").agg(subjects=pl.struct("name", "label", "score"))
    rows = pl.DataFrame({"row": pl.int_range(len(subject_lists), eager=True)})
    return rows.join(lists, "row", "left", maintain_order="left")["subjects"]


def flatten_subjects(subject_lists: SubjectLists) -> pl.DataFrame:
    """Return `name`, `label` and `score` for each subject of each list, with the list's index as `row`."""
    subjects = [subject for subjects in subject_lists if subjects for subject in subjects]
    rows = [row for row, subjects in enumerate(subject_lists) if subjects for _ in subjects]
    return pl.DataFrame(
        [
            pl.Series("row", rows, pl.Int64),
            pl.Series("name", [subject.name for subject in subjects], pl.String),
            pl.Series("label", [subject.label for subject in subjects], pl.String),
            pl.Series("score", [subject.score for subject in subjects], pl.Float64),
        ]
    )


def _format_subjects(subjects: list[SubjectView]) -> str:
    return "; ".join(
        [
            f"{subject.name}: {subject.label}" + ("" if subject.score is None else f" {subject.score:z.{DECIMALS}f}")
            for subject in subjects
        ]
    )


def parse_subjects(cell: str) -> list[dict[str, str | float | None]]:
    """Parse a cell such as "acme: negative -0.9; zenith: unknown". A name is not empty, and is within one line."""
    subjects = []
    name_start = 0
    while match := _SUBJECT_SUFFIX.search(cell, name_start + 1):
        name = cell[name_start : match.start()].rpartition("\n")[2]
        subjects.append({"name": name, "label": match["label"], "score": match["score"] and float(match["score"])})
        name_start = match.end()
    return subjects
