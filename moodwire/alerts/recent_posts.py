"""The posts of the window and the baseline, in bounded memory.

A row is one subject of one event, without its text. Edits, repeats and deletions are applied to the rows. Above
MAX_ROWS, the largest subjects' surplus rows are reduced to counts by time, which no longer change.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from moodwire.alerts.detection import SlotCounts
from moodwire.events import DeletionView, EventView
from moodwire.jit.decorators import Int64Array
from moodwire.summary.event_columns import extract_columns
from moodwire.summary.identity import (
    IDENTITY_COLUMNS,
    build_deletion_frame,
    build_event_frame,
    select_effective_deletions,
    select_latest_versions,
)

MAX_ROWS = 500_000
MAX_DELETIONS = 1_000_000
_MAX_BUFFERED_ROWS = 500_000
# Counts have this many buckets per window for the most recent windows, and one per window before them.
_BUCKETS_PER_WINDOW = 15
_FINE_WINDOW_COUNT = 9
# Below this fraction, events that are older than the first record are backdated posts, not a backfilled history.
_MIN_BACKFILL_FRACTION = 0.05

_COUNT_COLUMNS = ("count", "known", "complaints", "reposts")
_POST_HASH = pl.coalesce("original_hash", "id_hash")
_IS_REPOST = pl.col("original_hash").is_not_null()


@dataclass(frozen=True, kw_only=True)
class PeriodCounts:
    """A subject's distinct posts, those with a known label, the negative ones, and its reposts."""

    count: int
    known: int
    complaints: int
    reposts: int


class SlotTable:
    """The counts of every subject in consecutive windows. Slot 0 is the latest."""

    def __init__(self, counts: pl.DataFrame, is_observed: np.ndarray[tuple[int], np.dtype[np.bool]]) -> None:
        self.is_observed = is_observed
        self._values = counts.select("slot", *_COUNT_COLUMNS).to_numpy()
        row_indexes = counts.with_row_index().group_by("subject").agg("index")
        self._rows_by_subject: dict[str, list[int]] = dict(row_indexes.iter_rows())

    def get_subjects(self) -> Collection[str]:
        """Return the subjects that have a post in any slot."""
        return self._rows_by_subject.keys()

    def get_slot_counts(self, subject: str) -> SlotCounts:
        """Return the arrays that the detector tests."""
        _, known, complaints, _ = self._build_matrix(subject)
        return SlotCounts(posts=known, complaints=complaints, is_observed=self.is_observed)

    def sum_period(self, subject: str, window_count: int) -> PeriodCounts:
        """Return the totals of the latest `window_count` slots."""
        count, known, complaints, reposts = self._build_matrix(subject)[:, :window_count].sum(axis=1).tolist()
        return PeriodCounts(count=count, known=known, complaints=complaints, reposts=reposts)

    def _build_matrix(self, subject: str) -> Int64Array:
        values = self._values[self._rows_by_subject.get(subject, [])]
        matrix = np.zeros((len(_COUNT_COLUMNS), len(self.is_observed)), np.int64)
        matrix[:, values[:, 0]] = values[:, 1:].T
        return matrix


class RecentPosts:
    """Accumulates events and deletions. All times are in milliseconds since 1970."""

    def __init__(self, window_ms: int, slot_count: int, subjects: Collection[str] = ()) -> None:
        """Retain `slot_count` windows of `subjects`, or of every subject if it is empty."""
        self._window_ms = window_ms
        self._slot_count = slot_count
        self._subjects = list(subjects)
        self._next_sequence = 0
        self._rows = self._build_rows([], [], [])[1].with_columns(is_counted=True)
        self._deletions = self._build_deletion_rows([], 0)
        self._counts = _convert_to_counts(self._rows)  # A null subject has the count of all events.
        self._buffered_rows: list[pl.DataFrame] = []
        self._buffered_counts: list[pl.DataFrame] = []
        self._buffered_row_count = 0
        self._first_record_time: int | None = None

    def compute_start_time(self, now: int) -> int:
        """Return the start of the oldest slot."""
        return now - self._slot_count * self._window_ms

    def add_events(
        self, events: list[EventView], partitions: Sequence[int], offsets: Sequence[int], now: int
    ) -> dict[str, int]:
        """Add `events`, which are at `partitions` and `offsets` in the output topic.

        Returns:
            The numbers of "undated" and "future" events, which are ignored.
        """
        event_frame, rows = self._build_rows(events, partitions, offsets)
        is_future = pl.col("time") > now + self._window_ms
        record_times = event_frame["timestamp"].drop_nulls().sort().head(1).to_list()
        self._first_record_time = min(filter(None, [self._first_record_time, *record_times]), default=None)
        stream_counts = event_frame.filter(~is_future).select(
            pl.lit(None, pl.Categorical).alias("subject"),
            "time",
            *(pl.lit(name == "count", pl.Int64).alias(name) for name in _COUNT_COLUMNS),
        )
        self._buffered_counts.append(stream_counts)
        self._buffered_rows.append(rows.with_columns(time=pl.when(~is_future).then("time")))
        self._count_buffered_rows(len(rows), now)
        return {"undated": event_frame["time"].null_count(), "future": len(event_frame.filter(is_future))}

    def add_deletions(self, deletions: list[DeletionView], now: int) -> None:
        """Remove the posts that `deletions` name, and their reposts, also if they are added later."""
        self._deletions = pl.concat([self._deletions, self._build_deletion_rows(deletions, now)])
        self._count_buffered_rows(len(deletions), now)

    def count_slots(self, now: int) -> SlotTable:
        """Return the counts of the slots that end at `now`."""
        self._merge_buffers(now)
        counts = (
            pl.concat([self._counts, _convert_to_counts(self._rows)])
            .filter(pl.col("time") <= now)
            .group_by("subject", slot=(now - pl.col("time")) // self._window_ms)
            .agg(pl.col(*_COUNT_COLUMNS).sum())
        )
        stream_counts = counts.filter(pl.col("subject").is_null())
        event_counts = np.zeros(self._slot_count, np.int64)
        event_counts[stream_counts["slot"].to_numpy()] = stream_counts["count"].to_numpy()
        if self._first_record_time is not None:
            earlier_counts = event_counts[max(now - self._first_record_time, 0) // self._window_ms + 1 :]
            if earlier_counts.sum() < _MIN_BACKFILL_FRACTION * event_counts.sum():
                earlier_counts[:] = 0
        return SlotTable(counts.drop_nulls("subject"), event_counts > 0)

    def select_posts(self, subject: str, start_time: int, end_time: int) -> pl.DataFrame:
        """Return a subject's live posts after `start_time`, up to `end_time`, as of the last `count_slots`.

        They are in a pseudo-random order, with the columns is_complaint, score, time, event_partition and event_offset.
        """
        is_in_period = pl.col("time").is_between(start_time, end_time, closed="right")
        rows = self._rows.filter("is_counted", "is_known", is_in_period, subject=subject).sort(_POST_HASH)
        return rows.select("is_complaint", "score", "time", "event_partition", "event_offset")

    def _build_rows(
        self, events: list[EventView], partitions: Sequence[int], offsets: Sequence[int]
    ) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Return a frame with one row for each event, and another with one for each of its subjects.

        An event without a requested subject gets a row with a null subject, because it may replace an earlier version.
        """
        event_frame = build_event_frame(extract_columns(events, IDENTITY_COLUMNS)).select(
            "id_hash",
            "original_hash",
            pl.col("time").dt.epoch("ms"),
            "timestamp",
            "offset",
            "created_at",
            sequence=self._allocate_sequence(len(events)),
            event_partition=pl.Series(partitions, dtype=pl.Int32),
            event_offset=pl.Series(offsets, dtype=pl.Int64),
        )
        indexes = [index for index, event in enumerate(events) for _ in event.subjects or (None,)]
        mentions = [mention for event in events for mention in event.subjects or (None,)]
        names = pl.Series([mention and mention.name for mention in mentions], dtype=pl.String)
        labels = pl.Series([mention and mention.label for mention in mentions], dtype=pl.String)
        if self._subjects:
            names = pl.select(pl.when(names.is_in(self._subjects)).then(names)).to_series()
        rows = event_frame[indexes].with_columns(
            subject=names.cast(pl.Categorical),
            is_known=labels != "unknown",
            is_complaint=labels == "negative",
            score=pl.Series([mention and mention.score for mention in mentions], dtype=pl.Float32),
        )
        return event_frame, rows

    def _build_deletion_rows(self, deletions: list[DeletionView], now: int) -> pl.DataFrame:
        sequence = self._allocate_sequence(len(deletions))
        return build_deletion_frame(deletions).with_columns(sequence=sequence, time=pl.lit(now, pl.Int64))

    def _allocate_sequence(self, count: int) -> pl.Series:
        self._next_sequence += count
        return pl.Series(np.arange(self._next_sequence - count, self._next_sequence))

    def _count_buffered_rows(self, row_count: int, now: int) -> None:
        self._buffered_row_count += row_count
        if self._buffered_row_count >= _MAX_BUFFERED_ROWS:
            self._merge_buffers(now)

    def _merge_buffers(self, now: int) -> None:
        is_recent = pl.col("time") > self.compute_start_time(now)
        rows = pl.concat([self._rows.drop("is_counted"), *self._buffered_rows], rechunk=True)
        rows = _select_live_rows(rows, self._deletions)
        rows = _mark_counted_rows(rows.filter(is_recent, pl.col("subject").is_not_null()))
        self._rows, evicted_rows = _split_surplus_rows(rows)
        self._deletions = self._deletions.filter(is_recent).tail(MAX_DELETIONS).rechunk()

        is_fine = pl.col("time") > now - _FINE_WINDOW_COUNT * self._window_ms
        bucket_ms = pl.when(is_fine).then(self._window_ms // _BUCKETS_PER_WINDOW).otherwise(self._window_ms)
        self._counts = (
            pl.concat([self._counts, *self._buffered_counts, _convert_to_counts(evicted_rows)])
            .filter(is_recent)
            .group_by("subject", is_fine=is_fine, bucket=pl.col("time") // bucket_ms)
            .agg(pl.col("time").min(), pl.col(*_COUNT_COLUMNS).sum())
            .drop("is_fine", "bucket")
        )
        self._buffered_rows = []
        self._buffered_counts = []
        self._buffered_row_count = 0


def _select_live_rows(rows: pl.DataFrame, deletions: pl.DataFrame) -> pl.DataFrame:
    """Return the rows of each id's latest event, unless it or its original is deleted."""
    latest_events = select_latest_versions(rows.select("id_hash", "timestamp", "offset", "sequence", "created_at"))
    deleted_hashes = select_effective_deletions(deletions, latest_events)["id_hash"].implode()
    return rows.filter(
        pl.col("sequence").is_in(latest_events["sequence"].implode()),
        ~pl.col("id_hash").is_in(deleted_hashes),
        ~_POST_HASH.is_in(deleted_hashes),
    )


def _mark_counted_rows(rows: pl.DataFrame) -> pl.DataFrame:
    """Add `is_counted`, which is true for an original, or without it for its earliest repost."""
    has_reposts = _POST_HASH.is_in(rows["original_hash"].drop_nulls().implode())
    is_first = pl.struct(_POST_HASH, "subject").is_first_distinct()
    reposted_rows = rows.filter(has_reposts).sort(_IS_REPOST, "time", "sequence").with_columns(is_counted=is_first)
    return pl.concat([rows.filter(~has_reposts).with_columns(is_counted=True), reposted_rows])


def _split_surplus_rows(rows: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return at most MAX_ROWS rows, and the others. Every subject has the same limit.

    A subject retains its newest posts, which are the most likely to change, and a random sample for its phrases.
    """
    if len(rows) <= MAX_ROWS:
        return rows, rows.clear()
    recency_rank = pl.col("time").rank("ordinal", descending=True).over("subject", "is_counted")
    sample_rank = pl.col("id_hash").rank("ordinal").over("subject", "is_counted")
    ranks = rows.select(
        pl.when("is_counted").then(pl.min_horizontal(recency_rank, sample_rank)).otherwise(recency_rank)
    )
    rank_values = ranks.to_series().to_numpy()
    is_retained = pl.Series(rank_values < np.partition(rank_values, MAX_ROWS)[MAX_ROWS])
    return rows.filter(is_retained), rows.filter(~is_retained)


def _convert_to_counts(rows: pl.DataFrame) -> pl.DataFrame:
    is_counted = pl.col("is_counted")
    flags = (is_counted, is_counted & pl.col("is_known"), is_counted & pl.col("is_complaint"), _IS_REPOST)
    columns = (flag.cast(pl.Int64).alias(name) for flag, name in zip(flags, _COUNT_COLUMNS, strict=True))
    return rows.select("subject", "time", *columns)
