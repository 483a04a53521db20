"""A compiled scanner that converts JSON events to columns without creating an object for each event.

It accepts a subset of the values that `decode_event` accepts, with the same result, and declines the others.
"""

from collections.abc import Collection
from typing import Any

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from moodwire.events import EventView
from moodwire.jit.buffers import copy_bytes, is_byte_range_equal, peek_byte
from moodwire.jit.columns import NULL_LENGTH, BinaryColumn
from moodwire.jit.decorators import ByteArray, Int64Array, inline_kernel, kernel
from moodwire.parsing.json_scanner.extraction import format_json_lines
from moodwire.parsing.json_scanner.lexer import (
    CLOSE_BRACE,
    COLON,
    COMMA,
    EMPTY_WINDOW,
    NINE,
    NULL_INITIAL,
    OPEN_BRACE,
    OPEN_BRACKET,
    QUOTE,
    SPACE,
    ZERO,
    skip_colon,
    skip_string,
    skip_value,
    skip_whitespace,
)
from moodwire_schemas.labels import LABELS

_STRING, _OBJECT, _ARRAY, _LABEL, _SCORE, _DECIMAL, _INTEGER, _COUNT = range(8)
_KIND_BY_KEY = {
    **{"id": _STRING, "label": _LABEL, "score": _SCORE, "confidence": _DECIMAL, "model": _STRING, "subjects": _ARRAY},
    **{"created_at": _STRING, "lang": _STRING, "fields": _OBJECT, "text": _STRING, "repost_of": _STRING},
    **{"topic": _STRING, "partition": _INTEGER, "offset": _INTEGER, "timestamp": _INTEGER, "reposts": _COUNT},
}
_KEYS = tuple(_KIND_BY_KEY)
_FIELD_BY_KEY = {field.name: field for field in msgspec.structs.fields(EventView)}
_KINDS = np.array(list(_KIND_BY_KEY.values()))
_REQUIRED_KEY_MASK = sum(1 << index for index, key in enumerate(_KEYS) if _FIELD_BY_KEY[key].required)

_JSON_CHUNK_EVENTS = 2048  # Larger temporary buffers are returned to the system, and cause page faults.
_MAX_INTEGER_DIGITS = 18
_MAX_COUNT_DIGITS = 9
_MAX_DECIMAL_DIGITS = 15  # Up to this length, one division rounds correctly.
_MINUS, _DECIMAL_POINT, _NEWLINE = b"-.\n"


class ScannedEvents:
    """The events among `values` that the scanner accepts.

    Attributes:
        is_accepted: Whether each of `values` is one of them. The content of `subjects` is not yet validated.
    """

    def __init__(self, values: BinaryColumn) -> None:
        self._data = values.data
        self.is_accepted, cells, starts, lengths = _scan_events(values, _quote_names(_KEYS), _quote_names(LABELS))
        rows = slice(np.count_nonzero(self.is_accepted))
        self._cells, self._starts, self._lengths = cells[:, rows], starts[:, rows], lengths[:, rows]

    def build_columns(self, names: Collection[str]) -> pl.DataFrame:
        """Return a column for each scalar attribute in `names`. "json" selects the events, without `reposts`."""
        keys = [key for key, kind in _KIND_BY_KEY.items() if key in names and kind not in (_OBJECT, _ARRAY)]
        columns = [self._build_column(key).alias(key) for key in keys]
        if "json" in names:
            columns.append(self._build_json_column())
        return pl.DataFrame(columns)

    def decode_values(self, key: str) -> list[Any]:
        """Return the string, object or array `key` of each event. Raise msgspec.ValidationError if one is invalid."""
        index = _KEYS.index(key)
        lines = format_json_lines(BinaryColumn(self._data, self._starts[index], self._lengths[index]))
        return msgspec.json.Decoder(_FIELD_BY_KEY[key].type).decode_lines(lines.data)

    def _build_json_column(self) -> pl.Series:
        keys = _quote_names(_KEYS[: _KEYS.index("reposts")])  # It is the last key.
        column = pl.Series("json", dtype=pl.Binary)
        for start in range(0, self._starts.shape[1], _JSON_CHUNK_EVENTS):
            block = np.s_[: len(keys.starts), start : start + _JSON_CHUNK_EVENTS]
            lines = _join_json_lines(self._data, keys, self._starts[block].copy(), self._lengths[block].copy())
            column.append(pl.Series(lines.tobytes().splitlines(), dtype=pl.Binary))
        return column

    def _build_column(self, key: str) -> pl.Series:
        kind = _KIND_BY_KEY[key]
        cells = self._cells[_KEYS.index(key)]
        is_null = self._lengths[_KEYS.index(key)] == NULL_LENGTH
        if kind == _STRING:
            if is_null.all():
                return pl.Series(dtype=pl.String).clear(len(cells))
            return pl.Series(self.decode_values(key), dtype=pl.String)
        if kind == _LABEL:
            return pl.Series(LABELS).gather(cells)
        if kind == _COUNT:
            return pl.Series(cells.astype(np.uint32))
        # A copy, because a view would retain the cells of all keys.
        column = pl.Series(cells.view(np.int64 if kind == _INTEGER else np.float64).copy())
        return column.scatter(np.flatnonzero(is_null), None) if is_null.any() else column


def _quote_names(names: Collection[str]) -> BinaryColumn:
    return BinaryColumn.from_items([f'"{name}"' for name in names])


@kernel
def _scan_events(
    values: BinaryColumn, keys: BinaryColumn, labels: BinaryColumn
) -> tuple[NDArray[np.bool], Int64Array, Int64Array, Int64Array]:
    """Return whether each value is accepted, and cells, starts and lengths of shape (key count, value count).

    `keys` and `labels` are _KEYS and LABELS as JSON strings. The accepted values fill the first columns. A start and a
    length locate the key's JSON value; the length is NULL_LENGTH if it is null or absent. A cell is an integer, the
    bits of a float, or an index into LABELS.
    """
    data = values.data
    is_accepted = np.zeros(len(values.starts), np.bool_)
    cells = np.zeros((len(keys.starts), len(values.starts)), np.int64)
    decimal_cells = cells.view(np.float64)
    starts = np.zeros_like(cells)
    lengths = np.full(cells.shape, NULL_LENGTH)
    event_count = 0
    for row in range(len(values.starts)):
        end = values.starts[row] + values.lengths[row]
        offset = skip_whitespace(data, values.starts[row], end)
        separator = OPEN_BRACE
        window = EMPTY_WINDOW
        key = -1
        visited_mask = 0
        is_valid = True
        while is_valid and peek_byte(data, offset, end) == separator:
            separator = COMMA
            start = skip_whitespace(data, offset + 1, end)
            key = _match_string(data, start, end, keys, key + 1)
            if key >= 0:
                offset = start + keys.lengths[key]
                is_valid = visited_mask >> key & 1 == 0
                visited_mask |= 1 << key
            else:
                offset, has_escape, window = skip_string(data, start, end, window)
                is_valid = peek_byte(data, start, end) == QUOTE and not has_escape
            start = skip_colon(data, offset, end)
            offset, window = skip_value(data, start, end, window)
            is_valid &= offset <= end
            if is_valid and key >= 0:
                kind = _KINDS[key]
                first_byte = peek_byte(data, start, end)
                cell = 0
                if first_byte == NULL_INITIAL:
                    is_valid = kind != _COUNT and _REQUIRED_KEY_MASK >> key & 1 == 0
                else:
                    starts[key, event_count] = start
                    lengths[key, event_count] = offset - start
                    if kind <= _ARRAY:
                        is_valid = first_byte == (QUOTE, OPEN_BRACE, OPEN_BRACKET)[kind]
                    elif kind == _LABEL:
                        cell = _match_string(data, start, end, labels, 0)
                    elif kind >= _INTEGER:
                        max_digits = _MAX_COUNT_DIGITS if kind == _COUNT else _MAX_INTEGER_DIGITS
                        cell = _parse_digits(data, start, offset) if offset - start <= max_digits else -1
                    is_valid &= cell >= 0
                    cells[key, event_count] = cell
                    if kind in (_SCORE, _DECIMAL):
                        decimal_cells[key, event_count] = number = _parse_decimal(data, start, offset)
                        is_valid = abs(number) <= (1 if kind == _SCORE else np.inf)
            offset = skip_whitespace(data, offset, end)
        is_valid &= peek_byte(data, offset, end) == CLOSE_BRACE and skip_whitespace(data, offset + 1, end) == end
        if is_valid and visited_mask & _REQUIRED_KEY_MASK == _REQUIRED_KEY_MASK:
            is_accepted[row] = True
            event_count += 1
        else:
            for index in range(len(keys.starts)):
                cells[index, event_count] = 0
                lengths[index, event_count] = NULL_LENGTH
    return is_accepted, cells, starts, lengths


@inline_kernel
def _match_string(data: ByteArray, start: int, end: int, strings: BinaryColumn, first_index: int) -> int:
    """Return the index of the item of `strings` that `data[start:end]` starts with, or -1. Try `first_index` first."""
    string_count = len(strings.starts)
    for step in range(first_index, first_index + string_count):
        index = step - string_count if step >= string_count else step
        length = strings.lengths[index]
        if start + length <= end and is_byte_range_equal(data, start, strings.data, strings.starts[index], length):
            return index
    return -1


@inline_kernel
def _parse_digits(data: ByteArray, start: int, end: int) -> int:
    """Return the integer `data[start:end]`, of at most 18 bytes, or -1 if a byte is not a digit."""
    number = 0
    for offset in range(start, end):
        byte = peek_byte(data, offset, end)
        if not ZERO <= byte <= NINE:
            return -1
        number = number * 10 + byte - ZERO
    return number


@inline_kernel
def _parse_decimal(data: ByteArray, start: int, end: int) -> float:
    """Return the JSON value `data[start:end]` if it is a short number such as -0.25, with one integer digit, or NaN."""
    is_negative = peek_byte(data, start, end) == _MINUS
    start += is_negative
    if end - start > _MAX_DECIMAL_DIGITS or peek_byte(data, start + 1, end) != _DECIMAL_POINT:
        return np.nan
    whole = _parse_digits(data, start, start + 1)
    fraction = _parse_digits(data, start + 2, end)
    if whole < 0 or fraction < 0:
        return np.nan
    scale = 10 ** (end - start - 2)
    return float((whole * scale + fraction) / (-scale if is_negative else scale))


@kernel
def _join_json_lines(data: ByteArray, keys: BinaryColumn, starts: Int64Array, lengths: Int64Array) -> ByteArray:
    """Return one JSON object and a newline for each event, without its null members.

    `starts` and `lengths` are results of `_scan_events`, with a row for each of `keys`, which include `id`.
    """
    key_count, event_count = starts.shape
    output = np.empty(lengths.sum() + event_count * (keys.lengths.sum() + 3 * key_count + 2), np.uint8)
    offset = 0
    for row in range(event_count):
        line_start = offset
        for key in range(key_count):
            if lengths[key, row] != NULL_LENGTH:
                output[offset] = COMMA
                offset = copy_bytes(output, offset + 1, keys.data, keys.starts[key], keys.lengths[key])
                output[offset] = COLON
                offset = copy_bytes(output, offset + 1, data, starts[key, row], lengths[key, row])
        line = output[line_start:offset]
        for index in range(len(line)):
            line[index] = max(line[index], SPACE)  # In valid JSON, a control character is whitespace.
        output[line_start] = OPEN_BRACE
        output[offset] = CLOSE_BRACE
        output[offset + 1] = _NEWLINE
        offset += 2
    return output[:offset]
