"""Resolves events and deletions to distinct live posts: one event for each post, with its number of reposts.

Only hashes and positions are indexed. They are spooled in partitions by hash, and resolved one partition at a time.
"""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import IO

import numpy as np
import polars as pl
from numpy.typing import NDArray

from moodwire.events import MAX_TIMESTAMP_MS, DeletionView
from moodwire.frame_spool import FrameBuffer, FrameSpool
from moodwire.summary.event_columns import EventBatch, extract_columns

EXCLUDED, WINDOW, BASELINE = range(3)  # The time range in which an event represents its post.
IDENTITY_COLUMNS = ("id", "repost_of", "timestamp", "offset", "created_at", "reposts")

# A time outside these years is a placeholder, such as 0001-01-01 or 9999-12-31.
_MIN_TIME = datetime(1900, 1, 1, tzinfo=UTC)
_MAX_TIME = datetime(2200, 1, 1, tzinfo=UTC)
_TIME_DTYPE = pl.Datetime("ms", "UTC")
_PARTITION_COUNT = 32
_VERSION_ORDER = ("timestamp", "offset", "sequence")


@dataclass(frozen=True, kw_only=True)
class TimeWindow:
    """The window from `since` up to `until`, and its baseline from `baseline_start` up to `since`. None is no bound."""

    since: datetime | None = None
    until: datetime | None = None
    baseline_start: datetime | None = None

    def classify_times(self, time: pl.Expr) -> pl.Expr:
        """Return WINDOW, BASELINE or EXCLUDED for each time. A null time is only in a window without bounds."""
        is_in_window = pl.lit(True)
        if self.since:
            is_in_window &= time >= self.since
        if self.until:
            is_in_window &= time < self.until
        is_in_baseline = pl.lit(False)
        if self.baseline_start:
            is_in_baseline = time.is_between(self.baseline_start, self.since, "left")
        return pl.when(is_in_window).then(WINDOW).when(is_in_baseline).then(BASELINE).otherwise(EXCLUDED)


@dataclass(kw_only=True)
class ResolvedPosts:
    """The result of `PostIndex.resolve`. The arrays are indexed by event number.

    Attributes:
        ranges: WINDOW or BASELINE for an event that represents a post there, and EXCLUDED for the others.
        repost_counts: For an event that represents a post, the number of its reposts in the same range.
        superseded_count: The events in the window that a later event with the same id replaces.
        deleted_count: The posts and reposts in the window that were deleted.
        undated_count: The live posts that are excluded because they have no time.
    """

    ranges: NDArray[np.uint8]
    repost_counts: NDArray[np.uint32]
    superseded_count: int = 0
    deleted_count: int = 0
    undated_count: int = 0


def build_event_frame(columns: pl.DataFrame) -> pl.DataFrame:
    """Convert the IDENTITY_COLUMNS of events. Hashes are comparable only within one process.

    The result has `id_hash`, `original_hash` (null unless it is a repost), `timestamp`, `offset`, `reposts`,
    `created_at` (null if invalid), and `time`, which is `created_at` or else the record's timestamp.
    """
    created_at = pl.col("created_at").str.to_datetime("%+", time_unit="ms", time_zone="UTC", strict=False, cache=False)
    record_time = pl.when(pl.col("timestamp") < MAX_TIMESTAMP_MS).then("timestamp").cast(_TIME_DTYPE)
    frame = columns.select(
        pl.col("id").hash().alias("id_hash"),
        pl.when(pl.col("repost_of").is_not_null()).then(pl.col("repost_of").hash()).alias("original_hash"),
        *("timestamp", "offset", "reposts", created_at),
        time=record_time,
    )
    created_at, record_time = (_remove_placeholders(pl.col(name)) for name in ("created_at", "time"))
    return frame.with_columns(created_at=created_at, time=pl.coalesce(created_at, record_time))


def build_deletion_frame(deletions: list[DeletionView]) -> pl.DataFrame:
    """Return one row for each deletion, with the columns `id_hash`, `timestamp` and `offset`."""
    return pl.DataFrame(
        {
            "id_hash": pl.Series([deletion.id for deletion in deletions], dtype=pl.String).hash(),
            "timestamp": pl.Series([deletion.timestamp for deletion in deletions], dtype=pl.Int64),
            "offset": pl.Series([deletion.offset for deletion in deletions], dtype=pl.Int64),
        }
    )


def _remove_placeholders(time: pl.Expr) -> pl.Expr:
    return pl.when(time.is_between(_MIN_TIME, _MAX_TIME, "left")).then(time)


class _PartitionedSpool:
    """Spools rows in _PARTITION_COUNT partitions, so that all rows with one value of `column` are in one partition."""

    def __init__(self, file: IO[bytes], column: str, empty_frame: pl.DataFrame) -> None:
        self._column = column
        self._empty_frame = empty_frame
        # Hashes are random, so they do not compress.
        self._partitions = [FrameSpool(file, is_compressed=False) for _ in range(_PARTITION_COUNT)]
        self._buffer = FrameBuffer()

    def append(self, rows: pl.DataFrame) -> None:
        self._write_chunks(self._buffer.add_frame(rows))

    def read_partition(self, index: int) -> pl.DataFrame:
        self._write_chunks(self._buffer.flush())
        return pl.concat([self._empty_frame, *self._partitions[index]], rechunk=True)

    def _write_chunks(self, chunks: list[pl.DataFrame]) -> None:
        for chunk in chunks:
            rows = chunk.with_columns(partition=pl.col(self._column) % _PARTITION_COUNT)
            for (index,), frame in rows.partition_by("partition", include_key=False, as_dict=True).items():
                self._partitions[index].append(frame)


class PostIndex:
    """Collects the identity of events and deletions, in input order. Events are numbered from 0.

    Args:
        file: The temporary file for its spools.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self.event_count = 0
        self._file = file
        self._sequence_start = 0
        self._empty_events = self._build_event_rows(extract_columns([], IDENTITY_COLUMNS), np.arange(0))
        self._events = _PartitionedSpool(file, "id_hash", self._empty_events)
        empty_deletions = build_deletion_frame([]).with_columns(sequence=pl.lit(0, pl.Int64))
        self._deletions = _PartitionedSpool(file, "id_hash", empty_deletions)

    def add_batch(self, batch: EventBatch) -> pl.DataFrame:
        """Add a batch that has the IDENTITY_COLUMNS. Return its `build_event_frame`, with the column `number`."""
        sequence = np.arange(self._sequence_start, self._sequence_start + len(batch.columns) + len(batch.deletions))
        rows = self._build_event_rows(batch.columns, np.delete(sequence, batch.deletion_indexes))
        self._events.append(rows)
        if batch.deletions:
            deletions = build_deletion_frame(batch.deletions)
            self._deletions.append(deletions.with_columns(sequence=sequence[batch.deletion_indexes]))
        self._sequence_start += len(sequence)
        self.event_count += len(rows)
        return rows

    def resolve(self, window: TimeWindow) -> ResolvedPosts:
        """Select the event that represents each live post in the window, and again in the baseline."""
        result = ResolvedPosts(
            ranges=np.zeros(self.event_count, np.uint8), repost_counts=np.zeros(self.event_count, np.uint32)
        )
        time_range = window.classify_times(pl.col("time")).cast(pl.UInt8).alias("range")
        post_columns = (
            pl.coalesce("original_hash", "id_hash").alias("post_hash"),
            pl.col("original_hash").is_not_null().alias("is_repost"),
            *map(pl.col, ("number", "time", "reposts", "range")),
        )
        live_events = _PartitionedSpool(
            self._file, "post_hash", self._empty_events.with_columns(time_range).select(post_columns)
        )
        deleted_hashes = FrameSpool(self._file)
        for index in range(_PARTITION_COUNT):
            events = self._events.read_partition(index).with_columns(time_range)
            latest_events = select_latest_versions(events)
            deletions = select_effective_deletions(self._deletions.read_partition(index), latest_events)
            remaining_events = latest_events.join(deletions, "id_hash", "anti")
            result.superseded_count += _count_window_rows(events) - _count_window_rows(latest_events)
            result.deleted_count += _count_window_rows(latest_events) - _count_window_rows(remaining_events)
            live_events.append(remaining_events.select(post_columns))
            deleted_hashes.append(deletions.select(post_hash="id_hash"))
        for index, deleted in enumerate(deleted_hashes):
            events = live_events.read_partition(index)
            remaining_events = events.join(deleted, "post_hash", "anti")  # A repost has its original's text.
            result.deleted_count += _count_window_rows(events) - _count_window_rows(remaining_events)
            result.undated_count += remaining_events.filter(range=EXCLUDED)["time"].null_count()
            posts = _merge_reposts(remaining_events.filter(pl.col("range") != EXCLUDED))
            result.ranges[posts["number"].to_numpy()] = posts["range"].to_numpy()
            result.repost_counts[posts["number"].to_numpy()] = posts["reposts"].to_numpy()
        return result

    def _build_event_rows(self, columns: pl.DataFrame, sequence: NDArray[np.int64]) -> pl.DataFrame:
        numbers = np.arange(self.event_count, self.event_count + len(columns))
        return build_event_frame(columns).hstack([pl.Series("number", numbers), pl.Series("sequence", sequence)])


def select_latest_versions(rows: pl.DataFrame) -> pl.DataFrame:
    """Return the last row of each `id_hash`, by `timestamp`, then `offset`, then `sequence`, the order of arrival."""
    is_repeated = rows["id_hash"].is_duplicated()  # Few rows are, so only those are sorted.
    latest_rows = rows.filter(is_repeated).sort(_VERSION_ORDER).unique("id_hash", keep="last")
    return pl.concat([rows.filter(~is_repeated), latest_rows])


def select_effective_deletions(deletions: pl.DataFrame, latest_events: pl.DataFrame) -> pl.DataFrame:
    """Return the deletions whose id was not reused, as the key of a database row can be.

    A notice can overtake its post, and a source can deliver a deleted post again. A later event is therefore a new
    post only if it has no creation time, or one after the deletion's timestamp.
    """
    deletions = select_latest_versions(deletions)
    pairs = latest_events.join(deletions, "id_hash", suffix="_of_deletion")
    is_later = pl.lit(False)
    for name in reversed(_VERSION_ORDER):
        difference = (pl.col(name) - pl.col(f"{name}_of_deletion")).fill_null(0)
        is_later = (difference > 0) | ((difference == 0) & is_later)
    is_new = pl.col("created_at").is_null() | (pl.col("created_at").cast(pl.Int64) > pl.col("timestamp_of_deletion"))
    return deletions.join(pairs.filter(is_later & is_new), "id_hash", "anti")


def _merge_reposts(events: pl.DataFrame) -> pl.DataFrame:
    """Return one row for each post and range: the original if it is in the range, and else the earliest repost."""
    is_repeated = events["post_hash"].is_duplicated()
    events = events.with_columns(reposts=pl.max_horizontal("reposts", pl.col("is_repost").cast(pl.UInt32)))
    merged = (
        events.filter(is_repeated)
        .sort("is_repost", "time", "number", nulls_last=True)
        .group_by("post_hash", "range")
        .agg(pl.col("number").first(), pl.col("reposts").sum())
    )
    return pl.concat([events.filter(~is_repeated).select(merged.columns), merged])


def _count_window_rows(rows: pl.DataFrame) -> int:
    return int((rows["range"] == WINDOW).sum())
