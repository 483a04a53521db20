"""Loads the distinct live posts of a topic or a file, for `summary` and `export`.

Whether an event counts is known only at the end of the input. Its data therefore waits in a temporary file.
"""

import errno
import gc
import tempfile
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import IO

import polars as pl

from moodwire.config.pipeline import OutputSettings
from moodwire.errors import OutputError
from moodwire.events import EventView, decode_events
from moodwire.files.input_file import format_input_name
from moodwire.files.options import ReadOptions
from moodwire.frame_spool import BlockSpool, FrameSpool
from moodwire.jit.columns import BinaryColumn
from moodwire.summary.event_columns import EventBatch, concatenate_values, decode_batch
from moodwire.summary.file_events import NoEventsError, read_file_events
from moodwire.summary.identity import IDENTITY_COLUMNS, PostIndex, ResolvedPosts, TimeWindow
from moodwire.terminal import format_truncated_list, show_progress

# Takes a batch and the rows that `PostIndex.add_batch` returned for it. Returns rows with the column `number`.
type FrameBuilder = Callable[[EventBatch, pl.DataFrame], pl.DataFrame]

# Small batches are joined until either limit is reached, because each one has a fixed cost.
_BATCH_RECORDS = 16_384
_BATCH_BYTES = 8 << 20


@dataclass(frozen=True, kw_only=True)
class PostSource:
    """Where events are read from.

    Attributes:
        settings: The cluster and the output topic.
        file: A file, a directory, or "-" for standard input. None reads the topic.
        read_options: How to read `file`.
    """

    settings: OutputSettings
    file: str | None = None
    read_options: ReadOptions | None = None

    @property
    def name(self) -> str:
        """The description for headlines and errors."""
        return f"topic {self.settings.output_topic}" if self.file is None else format_input_name(self.file)


class SubjectFilter:
    """Selects the events that name one of `names`, in any letter case. With no names it selects all."""

    def __init__(self, names: Iterable[str]) -> None:
        self._requested_names = {name.casefold(): name for name in names}
        self._is_selected_by_name: dict[str, bool] = {}

    def __bool__(self) -> bool:
        return bool(self._requested_names)

    def filter_mentions(self, mentions: pl.DataFrame) -> pl.DataFrame:
        """Return the rows of a result of `flatten_subjects` whose subject is selected."""
        if not self:
            return mentions
        names = mentions["name"].unique().to_list()
        self._is_selected_by_name |= {name: name.casefold() in self._requested_names for name in names}
        return mentions.filter(pl.col("name").is_in([name for name in names if self._is_selected_by_name[name]]))

    def describe_missing_subjects(self) -> list[str]:
        """Return a warning if no event named a requested subject."""
        seen_names = set(map(str.casefold, self._is_selected_by_name))
        missing_names = [repr(name) for key, name in self._requested_names.items() if key not in seen_names]
        if not missing_names:
            return []
        available_names = format_truncated_list(sorted(self._is_selected_by_name), 20) or "none"
        return [
            f"No event that was read has the subject {' or '.join(missing_names)}. Their subjects: {available_names}."
        ]


class PostSet:
    """The posts of a time window and of its baseline.

    Attributes:
        resolved: Which events represent posts. `resolve` sets it.
        notes: Warnings about the input.
        record_count: The number of events and deletions.
    """

    resolved: ResolvedPosts

    def __init__(self, file: IO[bytes], build_frame: FrameBuilder, retains_events: bool) -> None:
        self.notes: list[str] = []
        self.invalid_count = 0
        self.record_count = 0
        self._build_frame = build_frame
        self._retains_events = retains_events
        self._index = PostIndex(file)
        self._frames = FrameSpool(file)
        self._value_bytes = BlockSpool(file)
        self._value_spans = FrameSpool(file)
        self._first_numbers: list[int] = []  # The number of the first event of each frame of the values.

    def add_batch(self, batch: EventBatch) -> None:
        """Add a batch that has the IDENTITY_COLUMNS and the columns that `build_frame` reads."""
        self.record_count += len(batch.columns) + len(batch.deletions)
        self.invalid_count += batch.invalid_count
        if len(batch.columns) and self._retains_events:
            self._first_numbers.append(self._index.event_count)
            data, starts, lengths = batch.event_values
            self._value_bytes.append(data.data)
            self._value_spans.append(pl.DataFrame({"starts": starts, "ends": starts + lengths}))
        identities = self._index.add_batch(batch)
        if len(batch.columns) or not len(self._frames):  # An empty input still has a frame, with the columns.
            self._frames.append(self._build_frame(batch, identities))

    def resolve(self, window: TimeWindow) -> None:
        """Select the posts of `window`, after the last batch."""
        self.resolved = self._index.resolve(window)
        if self.invalid_count:
            self.notes.append(f"Left out {self.invalid_count:,} records that are not events.")
        if self.resolved.undated_count:
            self.notes.append(f"Left out {self.resolved.undated_count:,} events that have no time.")

    def iter_frames(self, time_range: int) -> Iterator[pl.DataFrame]:
        """Yield the rows of the posts in WINDOW or BASELINE, in input order, with the added column `reposts`."""
        for frame in self._frames:
            numbers = frame["number"].to_numpy()
            rows = frame.with_columns(reposts=self.resolved.repost_counts[numbers])
            yield rows.filter(pl.Series(self.resolved.ranges[numbers] == time_range))

    def iter_events(self, numbers: Iterable[int]) -> Iterator[tuple[int, EventView]]:
        """Yield each of `numbers` with its event, in ascending order. It requires `retains_events`."""
        for index, group in groupby(sorted(numbers), lambda number: bisect_right(self._first_numbers, number) - 1):
            frame_numbers = list(group)
            spans = self._value_spans[index][[number - self._first_numbers[index] for number in frame_numbers]]
            data = self._value_bytes[index]
            values = [data[start:end] for start, end in spans.iter_rows()]
            yield from zip(frame_numbers, decode_events(values), strict=True)


@contextmanager
def load_posts(
    source: PostSource,
    window: TimeWindow,
    build_frame: FrameBuilder,
    column_names: Collection[str],
    *,
    retains_events: bool = False,
) -> Iterator[PostSet]:
    """Read `source` to its end, and yield its posts.

    Args:
        source: The topic or file.
        window: The time window and its baseline.
        build_frame: Converts each batch of events to the rows that `PostSet.iter_frames` yields.
        column_names: The columns that `build_frame` reads; see `decode_batch`.
        retains_events: Also retain the complete events, for `PostSet.iter_events`.

    Raises:
        NoEventsError: The file has records, but none is an event or a deletion.
    """
    with tempfile.TemporaryFile() as spool_file:
        posts = PostSet(spool_file, build_frame, retains_events)
        try:
            with show_progress() as update_progress, ThreadPoolExecutor(1) as executor:
                # Each batch is added in a second thread, mostly without the GIL, while the next one is decoded.
                addition = None
                for values in _join_batches(_read_records(source, window, posts.notes)):
                    with _pause_gc():
                        batch = decode_batch(values, {*IDENTITY_COLUMNS, *column_names})
                        if addition:
                            addition.result()
                        addition = executor.submit(posts.add_batch, batch)
                    update_progress(f"{posts.record_count:,} events")
                assert addition
                addition.result()
                posts.resolve(window)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            raise OutputError(
                f"the temporary directory {tempfile.gettempdir()} is full", hint="set TMPDIR, or pass a later --since"
            ) from None
        if source.file is not None and posts.invalid_count and not posts.record_count:
            no_events_error = NoEventsError()
            no_events_error.add_context(source.name)
            raise no_events_error
        yield posts


@contextmanager
def _pause_gc() -> Iterator[None]:
    """Avoid collections that decoding would trigger in vain: a batch's objects have no cycles."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _read_records(source: PostSource, window: TimeWindow, notes: list[str]) -> Iterator[BinaryColumn]:
    if source.file is not None:
        yield from map(BinaryColumn.from_items, read_file_events(source.file, source.read_options or ReadOptions()))
        return
    from moodwire import event_stream  # Imported lazily, because the Kafka client is slow to import.

    # Edits and deletions after the window apply too, so both topics are read to their end.
    start_time = window.baseline_start or window.since
    settings = source.settings
    yield from event_stream.read_values(settings, settings.output_topic, start_time)
    with event_stream.tolerate_unreadable_deletions(notes.append):
        yield from event_stream.read_values(settings, settings.deletion_topic, start_time)


def _join_batches(batches: Iterable[BinaryColumn]) -> Iterator[BinaryColumn]:
    """Yield at least one batch."""
    columns = []
    record_count = byte_count = 0
    for batch in batches:
        columns.append(batch)
        record_count += len(batch.lengths)
        byte_count += int(batch.lengths.sum())
        if record_count >= _BATCH_RECORDS or byte_count >= _BATCH_BYTES:
            yield concatenate_values(columns)
            columns = []
            record_count = byte_count = 0
    yield concatenate_values(columns)
