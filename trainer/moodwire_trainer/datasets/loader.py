"""Loads labelled rows from files or messages.

Loading has two stages, because sources can share a label scheme: each source is read into a `RawDataset`, and
`resolve_labels` then maps the labels of all of them.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from moodwire.errors import InputError
from moodwire.files import ReadOptions
from moodwire.files.batches import read_file_batches
from moodwire.files.charset import read_text
from moodwire.files.input_file import InputFile, open_files, prefix_errors_with_path
from moodwire.files.json_reader import SAMPLE_MESSAGE_COUNT, JsonMessageReader
from moodwire.label_mapping import DroppedLabel, MappedLabel, map_labels
from moodwire.parsing.results import ParsedBatch
from moodwire_schemas.labels import Label


@dataclass(frozen=True, kw_only=True)
class DatasetOptions:
    """How to find and map the texts and labels of a source.

    If `labelled` is false, labels are optional, and the `Dataset` contains every text and no labels.
    """

    text_column: str | None = None
    label_column: str | None = None
    label_map: str | None = None
    neutral_stars: bool = False
    labelled: bool = True
    read_options: ReadOptions = field(default_factory=ReadOptions)

    def to_read_options(self, labels: Literal["optional", "required"]) -> ReadOptions:
        """Return `read_options` with the text and label columns applied."""
        text_paths = (self.text_column,) if self.text_column else self.read_options.text
        return replace(self.read_options, text=text_paths, label=self.label_column, labels=labels)


class RawLabel(NamedTuple):
    """A label before mapping. `is_rating` is true if the name of its column indicates star ratings."""

    value: str
    is_rating: bool


_intern_raw_label = lru_cache(maxsize=1024)(RawLabel)  # Millions of rows then share a few objects.


@dataclass(kw_only=True)
class RawDataset:
    """The rows of one source, with unmapped labels.

    Attributes:
        source: The name of the file or topic, for error messages.
        dropped: The number of dropped rows, by reason.
        ids: For a topic, each row's message id.
        positions: For a topic, each row's index among all the messages that were read.
    """

    source: str = ""
    texts: list[str] = field(default_factory=list)
    labels: list[RawLabel] = field(default_factory=list)
    languages: list[str | None] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)
    ids: list[str | int | None] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)

    def select_rows(self, row_indexes: Sequence[int]) -> RawDataset:
        """Return the rows at `row_indexes`, without `ids` and `positions`."""
        return RawDataset(
            source=self.source,
            texts=[self.texts[index] for index in row_indexes],
            labels=[self.labels[index] for index in row_indexes],
            languages=[self.languages[index] for index in row_indexes],
            dropped=self.dropped,
        )


@dataclass(kw_only=True)
class Dataset:
    """Rows with mapped labels and their declared language tags. `dropped` counts the other rows by reason."""

    texts: list[str] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    languages: list[str | None] = field(default_factory=list)
    dropped: dict[str, int] = field(default_factory=dict)

    def format_summary(self) -> str:
        """Return one line with the row counts by label and by drop reason."""
        summary = f"{len(self.texts):,} {'row' if len(self.texts) == 1 else 'rows'} used"
        if self.labels:
            label_counts = ", ".join(f"{count:,} {label}" for label, count in sorted(Counter(self.labels).items()))
            summary += f" ({label_counts})"
        if not self.dropped:
            return f"{summary}, none dropped"
        return f"{summary}, {sum(self.dropped.values()):,} dropped: {_format_drop_reasons(self.dropped)}"


def load_dataset(paths: Sequence[Path], options: DatasetOptions = DatasetOptions()) -> Dataset:
    """Load the rows of all files, in order. Columns are detected per file, and each file must yield a row."""
    return resolve_labels(load_raw_files(paths, options), options)


def load_raw_files(paths: Sequence[Path], options: DatasetOptions) -> list[RawDataset]:
    """Read each file in `paths`, which may include directories."""
    if not paths:
        raise InputError("no labelled rows: at least one file is required")
    read_options = options.to_read_options("required" if options.labelled else "optional")
    return [_load_raw_file(file, read_options) for path in paths for file in open_files(path)]


def _load_raw_file(file: InputFile, options: ReadOptions) -> RawDataset:
    """Read `file` with the reader that `score` uses, so that training and scoring get identical texts."""
    raw_dataset = RawDataset(source=str(file.source))
    first_rejections: dict[str, str] = {}
    for batch in read_file_batches(file, replace(options, needs_ids_and_times=False, unescape_formulas=True)):
        _append_parsed_batch(
            raw_dataset, batch.parsed, batch.get_exclusion_reasons(), batch.first_position, first_rejections
        )
    return raw_dataset


def load_raw_messages(batches: Iterable[list[bytes | None]], options: DatasetOptions) -> RawDataset:
    """Parse batches of JSON message values, in which None is a tombstone."""
    remaining_batches = iter(batches)
    sample: list[bytes | None] = []
    for batch in remaining_batches:
        sample += batch
        if len(sample) >= SAMPLE_MESSAGE_COUNT:
            break
    # A topic's labels may begin long after its first messages, so the sample does not need any.
    reader = JsonMessageReader(sample, options.to_read_options("optional"))
    raw_dataset = RawDataset()
    first_rejections: dict[str, str] = {}
    message_count = 0
    for batch in chain([sample], remaining_batches):
        parsed = reader.parse_batch(batch)
        _append_parsed_batch(raw_dataset, parsed, parsed.skips, message_count + 1, first_rejections)
        excluded_indexes = parsed.skips.keys() | parsed.rejections.keys()
        raw_dataset.ids += parsed.ids
        raw_dataset.positions += [message_count + index for index in range(len(batch)) if index not in excluded_indexes]
        message_count += len(batch)
    if reader.sample_error and not raw_dataset.texts:
        raise reader.sample_error
    return raw_dataset


def _append_parsed_batch(
    raw_dataset: RawDataset,
    parsed: ParsedBatch,
    skip_reasons: Mapping[int, str],
    first_position: int,
    first_rejections: dict[str, str],
) -> None:
    """Append the rows of `parsed` to `raw_dataset`, and count its skipped and rejected messages.

    Args:
        raw_dataset: Modified in place.
        parsed: The batch to append.
        skip_reasons: The reason for each index in `parsed.skips`.
        first_position: The 1-based position of the batch's first message in its source.
        first_rejections: For each reject reason, the description of its first occurrence, under which later ones are
            counted. Modified in place.
    """
    missing_values = [None] * len(parsed.texts)
    raw_dataset.texts += parsed.texts
    raw_dataset.labels += [
        _intern_raw_label(str(rating if label is None else label), label is None)
        for label, rating in zip(parsed.labels or missing_values, parsed.ratings or missing_values, strict=True)
    ]
    raw_dataset.languages += parsed.languages or missing_values
    raw_dataset.dropped.update(
        skip_reasons[index].replace("_", " ") for index in parsed.skips if skip_reasons[index] != "keep_alive"
    )
    for index, (reason, detail) in parsed.rejections.items():
        description = f"{reason.replace('_', ' ')} (first in message {first_position + index:,}: {detail})"
        raw_dataset.dropped[first_rejections.setdefault(reason, description)] += 1


def resolve_labels(
    sources: Sequence[RawDataset], options: DatasetOptions, other_sources: Sequence[RawDataset] = ()
) -> Dataset:
    """Map the labels of `sources` to sentiment labels, and concatenate their rows.

    The sources share a label scheme where possible. `other_sources` help to determine it, but contribute no rows.
    """
    if not options.labelled:
        return _build_unlabelled_dataset(sources)
    labels_by_source = [set(raw_dataset.labels) for raw_dataset in (*sources, *other_sources)]
    dataset = Dataset()
    for raw_dataset, labels in zip(sources, labels_by_source, strict=False):
        with prefix_errors_with_path(raw_dataset.source):
            _append_labelled_rows(dataset, raw_dataset, _build_label_mapping(labels, labels_by_source, options))
    return dataset


def _build_unlabelled_dataset(sources: Sequence[RawDataset]) -> Dataset:
    dataset = Dataset(dropped=dict(sum((raw_dataset.dropped for raw_dataset in sources), Counter[str]())))
    for raw_dataset in sources:
        if not raw_dataset.texts:
            raise _build_empty_dataset_error(f"{raw_dataset.source}: no texts", +raw_dataset.dropped)
        dataset.texts += raw_dataset.texts
        dataset.languages += raw_dataset.languages
    return dataset


def _build_label_mapping(
    labels: set[RawLabel], labels_by_source: list[set[RawLabel]], options: DatasetOptions
) -> dict[RawLabel, MappedLabel]:
    """Map each of `labels`. Ratings and other labels have separate label schemes."""
    return {
        RawLabel(value, is_rating): mapped_label
        for is_rating in (False, True)
        for value, mapped_label in map_labels(
            [label.value for label in labels if label.is_rating == is_rating],
            [[label.value for label in source if label.is_rating == is_rating] for source in labels_by_source],
            is_rating_column=is_rating,
            label_map=options.label_map,
            neutral_stars=options.neutral_stars,
        ).items()
    }


def _append_labelled_rows(
    dataset: Dataset, raw_dataset: RawDataset, label_mapping: dict[RawLabel, MappedLabel]
) -> None:
    initial_row_count = len(dataset.texts)
    dropped = +raw_dataset.dropped  # A copy, without zero counts.
    mapped_labels = map(label_mapping.__getitem__, raw_dataset.labels)
    for text, label, tags in zip(raw_dataset.texts, mapped_labels, raw_dataset.languages, strict=True):
        if isinstance(label, DroppedLabel):
            dropped[label.reason] += 1
        else:
            dataset.texts.append(text)
            dataset.labels.append(label)
            dataset.languages.append(tags)
    if len(dataset.texts) == initial_row_count:
        raise _build_empty_dataset_error("no labelled rows", dropped)
    dataset.dropped = dict(Counter(dataset.dropped) + dropped)


def _build_empty_dataset_error(message: str, dropped: dict[str, int]) -> InputError:
    return InputError(f"{message}; dropped {_format_drop_reasons(dropped)}" if dropped else message)


def _format_drop_reasons(dropped: dict[str, int]) -> str:
    return "; ".join(f"{count:,} {reason}" for reason, count in dropped.items())


def read_vocabulary(path: Path) -> list[str]:
    """Read the `counts` recipe's words: a JSON list, or words separated by whitespace, commas or semicolons."""
    content = read_text(path).strip()
    if not content.startswith(("[", "{")):
        return re.findall(r"[^\s,;]+", content)
    try:
        return msgspec.json.decode(content, type=list[str])
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is not a JSON list of words: {error}") from None
