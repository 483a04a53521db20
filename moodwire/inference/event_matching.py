"""Recognizes encoded events and deletions by their bytes, without decoding them."""

import re

import numpy as np

from moodwire.jit.columns import BinaryColumn
from moodwire_schemas.labels import LABELS

# These patterns depend on the field order in event_encoder.py, deletion_encoder.py and moodwire_schemas/avro.py.
_JSON_EVENT_PREFIX = re.compile(
    rb'\{"id":"(?:[^"\\]|\\.)*+",'
    rb'(?:"label":"[a-z]+",(?:"score":[-\d.]+,"confidence":[\d.]+,)?"model":"|"deleted":true,"topic":")'
)
_JSON_EVENT_SUFFIX = re.compile(rb',"topic":"[\w.-]+","partition":\d+,"offset":\d+(?:,"timestamp":\d+)?\}\Z')
# An Avro event after its id: the label, the score and confidence, the model and other fields, and the source position.
_AVRO_EVENT_AFTER_ID = re.compile(
    rb"(?:%s)(?:\0\0|\x02.{8}\x02.{8}).+?\x02[\x80-\xff]?[\0-\x7f][\w.-]{1,249}+(?:\x02[\x80-\xff]*+[\0-\x7f]){2}"
    % b"|".join(re.escape(bytes([2 * len(label)]) + label.encode()) for label in LABELS),
    re.DOTALL,
)
_AVRO_LABEL_LENGTH_BYTES = [2 * len(label) for label in LABELS]
_AVRO_ID_OFFSET = 5
_MIN_AVRO_EVENT_BYTES = 24


def find_event_rows(values: BinaryColumn) -> list[int]:
    """Return the rows of `values` that are JSON events, Avro events or deletions of any pipeline."""
    return _find_json_event_rows(values) + _find_avro_event_rows(values)


def _find_json_event_rows(values: BinaryColumn) -> list[int]:
    # As a prefilter, an event ends with a digit and a brace.
    rows = np.flatnonzero(values.lengths > 1)
    penultimate_bytes = values.data[values.starts[rows] + values.lengths[rows] - 2]
    rows = rows[(penultimate_bytes >= ord("0")) & (penultimate_bytes <= ord("9"))]
    return [
        row
        for row, value in zip(rows.tolist(), values.take_rows(rows).to_list(), strict=True)
        if value and _JSON_EVENT_PREFIX.match(value) and _JSON_EVENT_SUFFIX.search(value)
    ]


def _find_avro_event_rows(values: BinaryColumn) -> list[int]:
    """Match the encoded bytes, since the reader may use another Schema Registry than the writer, or none."""
    rows = np.flatnonzero(values.lengths >= _MIN_AVRO_EVENT_BYTES)
    rows = rows[values.data[values.starts[rows]] == 0]
    # The id's length is a zigzag varint of one or two bytes.
    low_bytes = values.data[values.starts[rows] + _AVRO_ID_OFFSET].astype(np.int64)
    high_bytes = values.data[values.starts[rows] + _AVRO_ID_OFFSET + 1].astype(np.int64)
    id_sizes = np.where(low_bytes < 0x80, 1 + low_bytes // 2, 2 + (low_bytes - 0x80 + high_bytes * 0x80) // 2)
    label_offsets = _AVRO_ID_OFFSET + id_sizes
    suffixes = values._replace(starts=values.starts[rows] + label_offsets, lengths=values.lengths[rows] - label_offsets)
    candidates = np.flatnonzero(suffixes.lengths > 0)
    candidates = candidates[np.isin(values.data[suffixes.starts[candidates]], _AVRO_LABEL_LENGTH_BYTES)]
    return [
        row
        for row, suffix in zip(rows[candidates].tolist(), suffixes.take_rows(candidates).to_list(), strict=True)
        if suffix and _AVRO_EVENT_AFTER_ID.match(suffix)
    ]
