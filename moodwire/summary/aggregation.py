"""Aggregates posts in bounded memory: counts by group and period, the most negative posts, and samples.

A post has one row for the total, in which `is_total` is true, and one for each group that it belongs to.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import msgspec
import polars as pl

from moodwire.errors import ConfigurationError
from moodwire.inference.subject_column import flatten_subjects
from moodwire.summary.event_columns import EventBatch
from moodwire.summary.identity import TimeWindow
from moodwire.summary.posts import SubjectFilter
from moodwire_schemas.labels import LABELS

GROUP_BY_SUBJECT = "subject"
BUILTIN_FIELDS = ("label", "lang", "topic", "model")
AUTO_PERIOD = "auto"
GROUP_KEY = ("is_total", "group")

MAX_COUNT_ROWS = 200_000  # Groups times periods.
# Duplicate texts are displayed once, so several candidates are retained for each post to display.
_CANDIDATES_PER_POST = 10
_EQUAL_SCORE_CANDIDATES_PER_POST = 3
_SAMPLE_BLOCK_SIZE = 32  # Adjacent offsets are sampled together, so that one fetch returns many of their texts.

_PERIOD_LENGTHS = {
    **{f"{count}m": timedelta(minutes=count) for count in (1, 5, 15)},
    **{f"{count}h": timedelta(hours=count) for count in (1, 3, 6, 12)},
    "1d": timedelta(days=1),
    "1w": timedelta(weeks=1),
    "1mo": timedelta(days=30),
    "3mo": timedelta(days=91),
    "1y": timedelta(days=365),
}
_MAX_AUTO_PERIODS = 75
_MIN_AUTO_PERIODS = 3
_MIN_POSTS_PER_PERIOD = 30

_LABEL_DTYPE = pl.Enum(LABELS)


@dataclass(frozen=True, kw_only=True)
class SummaryQuery:
    """The parameters of a summary.

    Attributes:
        since: Exclude posts whose time is earlier or missing.
        until: Exclude posts whose time is equal, later or missing.
        baseline: The length of the range before `since` to compare with. Zero disables the comparison.
        subjects: If not empty, exclude the posts that name none of these subjects.
        group_by: GROUP_BY_SUBJECT, one of BUILTIN_FIELDS, or the name of a copied field.
        period: A Polars duration such as "15m", AUTO_PERIOD for one that suits a chart, or None for totals only.
        worst_post_count: The number of most negative posts for each group. With 0, no text is read.
    """

    since: datetime | None = None
    until: datetime | None = None
    baseline: timedelta = timedelta(days=7)
    subjects: tuple[str, ...] = ()
    group_by: str = GROUP_BY_SUBJECT
    period: str | None = None
    worst_post_count: int = 3

    @property
    def window(self) -> TimeWindow:
        """The window and its baseline."""
        baseline_start = self.since - self.baseline if self.since and self.baseline else None
        return TimeWindow(since=self.since, until=self.until, baseline_start=baseline_start)


class GroupRowBuilder:
    """Converts events to their rows for the total and for the groups of `query`.

    Attributes:
        column_names: The columns that `build_rows` reads.
        field_names: If it groups by a field, the names of the copied fields in the first event of each batch.
    """

    def __init__(self, query: SummaryQuery) -> None:
        self.subject_filter = SubjectFilter(query.subjects)
        self.field_names: set[str] = set()
        self._group_by = query.group_by
        self.column_names = {"partition", "label", "score"}
        if self._group_by != GROUP_BY_SUBJECT:
            self.column_names |= {"fields", *{self._group_by}.intersection(BUILTIN_FIELDS)}

    def build_rows(self, batch: EventBatch, identities: pl.DataFrame) -> pl.DataFrame:
        """Return the columns number, time, sample_key, label, score, is_total and group.

        A subject's row has the subject's label and score. `sample_key` is uniform from 0 to 1.
        """
        self.field_names.update(*filter(None, batch.fields[:1]))
        block = (pl.col("offset") // _SAMPLE_BLOCK_SIZE + batch.columns["partition"].fill_null(0) * 2**40).hash()
        posts = identities.select(
            "number",
            "time",
            sample_key=(pl.when(pl.col("offset").is_null()).then("id_hash").otherwise(block) / 2**64).cast(pl.Float32),
            label=batch.columns["label"].cast(_LABEL_DTYPE),
            score=batch.columns["score"].cast(pl.Float32),
        )
        if self._group_by == GROUP_BY_SUBJECT or self.subject_filter:
            mentions = self.subject_filter.filter_mentions(flatten_subjects(batch.subjects))
        if self._group_by == GROUP_BY_SUBJECT:
            groups = posts[mentions["row"]].with_columns(
                label=mentions["label"].cast(_LABEL_DTYPE),
                score=mentions["score"].cast(pl.Float32),
                group=mentions["name"],
            )
        else:
            groups = _build_field_rows(batch, posts, self._group_by)
        totals = posts.with_columns(group=pl.lit(None, pl.String), is_total=True)
        rows = pl.concat([totals, groups.with_columns(is_total=False)], rechunk=True)
        if self.subject_filter:
            return rows.join(posts[mentions["row"]], "number", "semi", maintain_order="left")
        return rows


def _build_field_rows(batch: EventBatch, posts: pl.DataFrame, name: str) -> pl.DataFrame:
    values = [fields.get(name) if fields else None for fields in batch.fields]
    if name in BUILTIN_FIELDS:
        values = [value or builtin for value, builtin in zip(values, batch.columns[name].to_list(), strict=True)]
    if not set(map(type, values)) <= {str, type(None)}:
        memberships = [(index, group) for index, value in enumerate(values) for group in _iter_group_names(value)]
        posts = posts[[index for index, _ in memberships]]
        values = [group for _, group in memberships]
    return posts.with_columns(group=pl.Series(values, dtype=pl.String))


def _iter_group_names(value: Any) -> Iterator[str | None]:
    """Return the distinct groups for a field's value. A list, such as of hashtags, has one group for each item."""
    items = (value or [None]) if type(value) is list else [value]
    names = (item if item is None or type(item) is str else msgspec.json.encode(item).decode() for item in items)
    return iter(dict.fromkeys(names))


def count_posts(chunks: Iterable[pl.DataFrame], period: str | None) -> pl.DataFrame:
    """Return one row for each group and period: GROUP_KEY, `start`, each label, `reposts`, `first` and `last`.

    Raises:
        ConfigurationError: The result has more than MAX_COUNT_ROWS rows.
    """
    start = pl.col("time").dt.truncate(period) if period else pl.lit(None, pl.Datetime("ms", "UTC"))
    partial_counts: list[pl.DataFrame] = []
    for rows in chunks:
        counts = (
            rows.with_columns(start=start)
            .group_by(*GROUP_KEY, "start")
            .agg(
                *((pl.col("label") == label).sum().cast(pl.Int64).alias(label) for label in LABELS),
                reposts=pl.col("reposts").cast(pl.Int64).sum(),
                first=pl.col("time").min(),
                last=pl.col("time").max(),
            )
        )
        partial_counts = [merge_counts(pl.concat([*partial_counts, counts]), *GROUP_KEY, "start")]
        if len(partial_counts[0]) > MAX_COUNT_ROWS:
            raise ConfigurationError(
                f"the query produces more than {MAX_COUNT_ROWS:,} rows of counts",
                hint="pass a longer --every, a later --since, or a --by field with fewer values",
            )
    return partial_counts[0]


def merge_counts(counts: pl.DataFrame, *keys: str) -> pl.DataFrame:
    """Combine the rows of a result of `count_posts` that have equal `keys`."""
    return counts.group_by(keys).agg(pl.col(*LABELS, "reposts").sum(), pl.col("first").min(), pl.col("last").max())


def select_period(span: timedelta, post_count: int) -> str:
    """Return the shortest period that suits a chart of `post_count` posts over `span`.

    >>> select_period(timedelta(days=7), 100_000), select_period(timedelta(days=7), 300)
    ('3h', '1d')
    """
    periods = [period for period, length in _PERIOD_LENGTHS.items() if span < length * _MAX_AUTO_PERIODS] or ["1y"]
    selected = periods[0]
    for period in periods[1:]:
        has_enough_posts = post_count * _PERIOD_LENGTHS[selected] >= span * _MIN_POSTS_PER_PERIOD
        if has_enough_posts or span < _PERIOD_LENGTHS[period] * _MIN_AUTO_PERIODS:
            break
        selected = period
    return selected


def select_worst_rows(candidates: pl.DataFrame, rows: pl.DataFrame, post_count: int) -> pl.DataFrame:
    """Merge `rows` into the `candidates` for each group's `post_count` most negative posts.

    The lowest scores come first, and then the newest posts.
    """
    # Few rows can displace a candidate of a group that has all its candidates, so only those are sorted.
    is_complete = pl.col("score").count() == _CANDIDATES_PER_POST * post_count
    limits = candidates.group_by(GROUP_KEY).agg(max_score=pl.when(is_complete).then(pl.col("score").max()))
    rows = rows.filter(label="negative").join(limits, GROUP_KEY, "left", nulls_equal=True)
    rows = rows.filter(pl.col("max_score").is_null() | (pl.col("score") <= pl.col("max_score"))).drop("max_score")
    rows = pl.concat([candidates, rows]).sort(
        "score", "time", "number", descending=[False, True, True], nulls_last=True
    )
    rank = pl.int_range(pl.len())
    rows = rows.filter(rank.over(*GROUP_KEY, "score") < _EQUAL_SCORE_CANDIDATES_PER_POST * post_count)
    return rows.filter(rank.over(GROUP_KEY) < _CANDIDATES_PER_POST * post_count)
