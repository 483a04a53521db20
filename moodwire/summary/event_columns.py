"""Decodes batches of JSON events to columns."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, cast

import msgspec
import numpy as np
import polars as pl

from moodwire.events import DeletionView, EventView, SubjectView, decode_deletion, decode_event, decode_events
from moodwire.jit.buffers import copy_bytes
from moodwire.jit.columns import BinaryColumn
from moodwire.jit.decorators import ByteArray, kernel
from moodwire.summary.event_scanner import ScannedEvents

# A chunk's objects stay in the CPU cache until they are converted, and the next chunk reuses their memory.
_CHUNK_RECORDS = 2048

_encode_json = msgspec.json.Encoder().encode


def _encode_events(events: list[EventView]) -> list[bytes]:
    """Return each event as JSON, without `reposts`."""
    return [_encode_json(msgspec.structs.replace(event, reposts=0) if event.reposts else event) for event in events]


# A comprehension reads an attribute several times faster than `attrgetter` does.
_COLUMN_EXTRACTORS: dict[str, tuple[Any, Callable[[list[EventView]], list[Any]]]] = {
    "id": (pl.String, lambda events: [event.id for event in events]),
    "label": (pl.String, lambda events: [event.label for event in events]),
    "score": (pl.Float64, lambda events: [event.score for event in events]),
    "confidence": (pl.Float64, lambda events: [event.confidence for event in events]),
    "model": (pl.String, lambda events: [event.model for event in events]),
    "created_at": (pl.String, lambda events: [event.created_at for event in events]),
    "lang": (pl.String, lambda events: [event.lang for event in events]),
    "text": (pl.String, lambda events: [event.text for event in events]),
    "repost_of": (pl.String, lambda events: [event.repost_of for event in events]),
    "topic": (pl.String, lambda events: [event.topic for event in events]),
    "partition": (pl.Int64, lambda events: [event.partition for event in events]),
    "offset": (pl.Int64, lambda events: [event.offset for event in events]),
    "timestamp": (pl.Int64, lambda events: [event.timestamp for event in events]),
    "reposts": (pl.UInt32, lambda events: [event.reposts for event in events]),
    "json": (pl.Binary, _encode_events),
}


@dataclass(kw_only=True)
class EventBatch:
    """The events and deletions of a batch of values.

    Attributes:
        columns: The requested scalar attributes of the events.
        fields: The copied fields of each event if they were requested, and else empty.
        event_values: The values that are events.
        deletion_indexes: The indexes of `deletions` among the events and deletions.
        invalid_count: The number of non-empty values that are neither.
    """

    columns: pl.DataFrame
    subjects: list[list[SubjectView] | None]
    fields: list[dict[str, Any] | None]
    event_values: BinaryColumn
    deletions: list[DeletionView]
    deletion_indexes: list[int]
    invalid_count: int


def extract_columns(events: list[EventView], names: Collection[str]) -> pl.DataFrame:
    """Return a column for each scalar attribute in `names`. The name "json" selects the encoded events."""
    return pl.DataFrame(
        [
            pl.Series(name, extract_values(events), dtype)
            for name, (dtype, extract_values) in _COLUMN_EXTRACTORS.items()
            if name in names
        ]
    )


def decode_batch(values: BinaryColumn, names: Collection[str]) -> EventBatch:
    """Decode `values`, none of which is null. `names` are as for `extract_columns`, and may include "fields"."""
    scanned = ScannedEvents(values)
    is_event = scanned.is_accepted.copy()
    try:
        subjects = scanned.decode_values("subjects")
    except msgspec.ValidationError:
        subjects = None
        is_event[:] = False
    deletions = {}
    invalid_count = 0
    declined_rows = np.flatnonzero(~is_event)
    for row, value in zip(declined_rows.tolist(), _list_values(values.take_rows(declined_rows)), strict=True):
        if decode_event(value):
            is_event[row] = True
        elif deletion := decode_deletion(value):
            deletions[row] = deletion
        elif value:
            invalid_count += 1
    event_rows = np.flatnonzero(is_event)
    event_values = values.take_rows(event_rows)
    if subjects is not None and len(subjects) == len(event_rows):
        columns = scanned.build_columns(names)
        fields = scanned.decode_values("fields") if "fields" in names else []
    else:
        columns, subjects, fields = _decode_objects(event_values, names)
    return EventBatch(
        columns=columns,
        subjects=subjects,
        fields=fields,
        event_values=event_values,
        deletions=list(deletions.values()),
        deletion_indexes=(np.searchsorted(event_rows, list(deletions)) + np.arange(len(deletions))).tolist(),
        invalid_count=invalid_count,
    )


def _decode_objects(values: BinaryColumn, names: Collection[str]) -> tuple[pl.DataFrame, list[Any], list[Any]]:
    """Return the `columns`, `subjects` and `fields` of `values`, which are all events."""
    frames = [extract_columns([], names)]
    subjects = []
    fields = []
    for start in range(0, len(values.starts), _CHUNK_RECORDS):
        events = decode_events(_list_values(values.take_rows(slice(start, start + _CHUNK_RECORDS))))
        frames.append(extract_columns(events, names))
        subjects += [event.subjects for event in events]
        if "fields" in names:
            fields += [event.fields for event in events]
    return pl.concat(frames, rechunk=True), subjects, fields


def _list_values(values: BinaryColumn) -> list[bytes]:
    return cast("list[bytes]", values.to_list())


def concatenate_values(columns: list[BinaryColumn]) -> BinaryColumn:
    """Return the items of `columns`, none of which is null, in a new buffer that contains nothing else."""
    lengths = np.concatenate([np.empty(0, np.int64), *(column.lengths for column in columns)])
    data = np.empty(lengths.sum(), np.uint8)
    offset = 0
    for column in columns:
        offset = _copy_items(data, offset, column)
    return BinaryColumn(data, lengths.cumsum() - lengths, lengths)


@kernel
def _copy_items(output: ByteArray, offset: int, items: BinaryColumn) -> int:
    """Copy `items` to `output[offset:]`, which must be long enough, and return the offset after them."""
    for row in range(len(items.starts)):
        offset = copy_bytes(output, offset, items.data, items.starts[row], items.lengths[row])
    return offset
