"""Parses and scores files for `moodwire score`, and outputs events or the input rows with result columns."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from moodwire.files import ReadOptions, read_batches
from moodwire.files.batches import FileBatch
from moodwire.files.table import TableBlock
from moodwire.inference.deletion_encoder import encode_deletions
from moodwire.inference.event_encoder import SourcePositions, encode_events
from moodwire.inference.scoring import ScoredBatch
from moodwire.jit.columns import BinaryColumn, StringColumn
from moodwire.parsing.batch_parser import get_text_rows, has_missing_ids
from moodwire.parsing.results import ParsedBatch
from moodwire.runtime import freeze_gc_after_loading, install_interrupt_handlers
from moodwire.terminal import print_progress, sanitize_text, show_progress
from moodwire.text.scanner import to_text_column

type BatchScorer = Callable[[ParsedBatch], ScoredBatch]

_READ_AHEAD_BATCHES = 2


@dataclass
class ScoringCounts:
    """The numbers of labelled and rejected rows, and of skipped rows by reason."""

    labelled: int = 0
    rejected: int = 0
    skips: Counter[str] = field(default_factory=Counter)

    def add_batch(self, batch: FileBatch, exclusion_reasons: dict[int, str]) -> None:
        """Count the rows of `batch`. `exclusion_reasons` is the result of its `get_exclusion_reasons`."""
        self.labelled += len(batch.parsed.texts)
        self.rejected += len(batch.parsed.rejections)
        self.skips.update(exclusion_reasons[index] for index in batch.parsed.skips)

    def format_summary(self) -> str:
        """Return the counts as one line."""
        totals = f"{self.labelled:,} labelled, {self.skips.total():,} skipped, {self.rejected:,} rejected."
        skip_reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.skips.most_common())
        return f"{totals} Skipped: {skip_reasons}." if skip_reasons else totals


def print_events(source: str, options: ReadOptions, score_batch: BatchScorer, include_text: bool) -> ScoringCounts:
    """Write the events and deletions of `source` to standard output, and rejections and counts to standard error."""
    counts = ScoringCounts()
    is_directory = _is_directory(source)
    data_row_count = 0
    for batch in read_batches(source, options):
        parsed = batch.parsed
        reasons = batch.get_exclusion_reasons()
        if batch.first_position == 1:  # A new file starts.
            data_row_count = 0
        # Only a table's data rows are numbered, so that empty rows and totals do not change ids.
        is_data_row = np.ones(len(batch.rows), np.int64)
        if isinstance(batch.rows, TableBlock):
            is_data_row[list(batch.rows.excluded_rows)] = 0
        row_numbers = (data_row_count + is_data_row.cumsum())[get_text_rows(parsed)]
        data_row_count += int(is_data_row.sum())
        # A row number without the file name could equal another row's id.
        if (batch.may_have_ids or is_directory) and has_missing_ids(parsed):
            parsed.ids = [
                f"{batch.file.name}:{row_number}" if message_id is None else message_id
                for message_id, row_number in zip(parsed.ids, row_numbers.tolist(), strict=True)
            ]
        positions = SourcePositions.from_line_numbers(row_numbers)
        events = encode_events(parsed, score_batch(parsed), positions, include_text)
        sys.stdout.buffer.write(_merge_deletions(parsed, events) if parsed.deletions else events.data.data)
        sys.stdout.buffer.flush()
        file_prefix = f"{sanitize_text(batch.file.name)}: " if is_directory else ""
        for index in parsed.rejections:
            print_progress(f"{file_prefix}{batch.file.position_unit} {batch.first_position + index}: {reasons[index]}")
        counts.add_batch(batch, reasons)
    print_progress(counts.format_summary())
    return counts


def _merge_deletions(parsed: ParsedBatch, events: BinaryColumn) -> bytes:
    """Return `events` and the deletions of `parsed` as JSON Lines, in input order."""
    deletions = encode_deletions(parsed.deletions)
    lines = [*events.to_list(), *deletions.values]
    order = np.concatenate([get_text_rows(parsed), deletions.rows]).argsort(kind="stable")
    return b"".join([b"%s\n" % lines[index] for index in order.tolist()])


def write_result_file(
    source: str, options: ReadOptions, score_batch: BatchScorer, output_path: Path, *, score_in_background: bool
) -> ScoringCounts:
    """Write every row of `source` with its result columns to `output_path`.

    Set `score_in_background` only if `score_batch` is fast, because an interrupt then waits for it to return.
    """
    with freeze_gc_after_loading():
        from moodwire.files.writers import open_result_writer
        from moodwire.inference.result_columns import build_result_columns

    install_interrupt_handlers()
    counts = ScoringCounts()
    is_directory = _is_directory(source)
    with show_progress() as update_progress, open_result_writer(output_path, source) as writer:
        batches = read_batches(source, replace(options, needs_ids_and_times=False))
        if score_in_background:
            scored_batches = _score_in_background(batches, score_batch)
        else:
            scored_batches = ((batch, score_batch(batch.parsed)) for batch in batches)
        for batch, scored in scored_batches:
            reasons = batch.get_exclusion_reasons()
            columns = build_result_columns(batch.parsed, scored, reasons, writer.suffix)
            if is_directory:
                columns |= {"file": [batch.file.name] * len(batch.rows)}
            writer.add_batch(batch, columns)
            counts.add_batch(batch, reasons)
            file_progress = f", {batch.file.progress:.0%} of {batch.file.name[:40]}" if batch.file.progress else ""
            update_progress(f"{counts.labelled:,} labelled{file_progress}")
        update_progress(f"{counts.labelled:,} labelled; writing the file")
    print_progress(f"{counts.format_summary()}\nWrote {output_path}")
    return counts


def _score_in_background(
    batches: Iterator[FileBatch], score_batch: BatchScorer
) -> Iterator[tuple[FileBatch, ScoredBatch]]:
    """Score batches on a second thread while this one reads. Texts are packed here, so scoring rarely needs the GIL."""

    def score_packed_batch(item: tuple[FileBatch, ParsedBatch]) -> tuple[FileBatch, ScoredBatch]:
        batch, packed = item
        return batch, score_batch(packed)

    items = (
        (batch, replace(batch.parsed, texts=StringColumn(to_text_column(batch.parsed.texts)))) for batch in batches
    )
    with ThreadPoolExecutor(1) as executor:
        yield from executor.map(score_packed_batch, items, buffersize=_READ_AHEAD_BATCHES)


def _is_directory(source: str) -> bool:
    return source != "-" and Path(source).is_dir()
