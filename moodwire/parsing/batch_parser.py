"""Parsing of a column of record values into a `ParsedBatch`, with the compiled fast path where it applies."""

from functools import partial
from typing import Any

import msgspec
import numpy as np

from moodwire.jit.columns import NULL_LENGTH, BinaryColumn, JsonColumn, StringColumn
from moodwire.jit.decorators import Int64Array, kernel
from moodwire.parsing import normalization
from moodwire.parsing.framing import MAX_DEPTH
from moodwire.parsing.json_scanner.extraction import extract_fields, format_json_lines
from moodwire.parsing.json_scanner.lexer import NULL_INITIAL
from moodwire.parsing.json_scanner.plan import build_scan_plan
from moodwire.parsing.json_scanner.traversal import FIRST_COPIED_FIELD, LANGUAGE_FIELD, REPOST_FIELD, TIME_FIELD
from moodwire.parsing.parser import MessageParser
from moodwire.parsing.results import ParsedBatch

MIN_FAST_PATH_BATCH_SIZE = 64  # For a smaller batch, the kernel calls cost more than they save.

_MAX_UINT16 = 2**16 - 1
_OPEN_BRACE = ord("{")
_BRACKET_TO_BRACE_BIT = ord("{") - ord("[")
_NON_ASCII_BIT = 0x80

_decode_json_lines = msgspec.json.Decoder().decode_lines


def parse_column(parser: MessageParser, values: BinaryColumn) -> ParsedBatch:
    """Return the equivalent of `parser.parse_batch(values.to_list())`.

    The JSON scanner extracts the messages that match the parser's predicted schema, and `parser` parses the others.
    """
    row_count = len(values.starts)
    schemas = parser.get_predicted_schemas()
    if row_count < MIN_FAST_PATH_BATCH_SIZE or not schemas:
        return _parse_in_python(parser, values)
    plan = build_scan_plan(schemas, parser.paths)
    if plan is None:
        return _parse_declined_values(parser, values, fast_path_count=0, match_count=row_count)

    texts, ids, metadata, conforming_count = extract_fields(values, plan, parser.max_bytes)
    is_extracted = texts.lengths != NULL_LENGTH
    extracted_count = int(np.count_nonzero(is_extracted))

    def decode_field(field: int) -> list[Any]:
        """Return the values of the extracted messages, or no item if all are missing."""
        column = metadata.take_rows(slice(field * row_count, (field + 1) * row_count))
        if column.lengths.max() == NULL_LENGTH:
            column = column.take_rows(slice(0))  # The kernel still runs, so that any batch compiles it.
        elif extracted_count < row_count:
            column = column.take_rows(np.flatnonzero(is_extracted))
        return _decode_json_lines(format_json_lines(column).data)

    copied_paths = parser.paths.copy if parser.paths else ()
    batch = ParsedBatch(
        texts=StringColumn(texts),
        ids=JsonColumn(ids),
        created_at=normalization.normalize_times(decode_field(TIME_FIELD)),
        languages=normalization.normalize_languages(decode_field(LANGUAGE_FIELD)),
        repost_of=normalization.normalize_original_ids(decode_field(REPOST_FIELD)),
        fields=_zip_copied_fields(
            {path: decode_field(field) for field, path in enumerate(copied_paths, FIRST_COPIED_FIELD)}
        ),
    )
    if extracted_count == row_count:
        return batch

    declined_rows = np.flatnonzero(~is_extracted)
    fallback = _parse_declined_values(
        parser, values.take_rows(declined_rows), extracted_count, conforming_count - extracted_count
    )
    fallback_text_rows = declined_rows[get_text_rows(fallback)]
    if len(fallback_text_rows):
        texts = texts.replace_rows(fallback_text_rows, BinaryColumn.from_items(fallback.texts))
        ids = ids.replace_rows(fallback_text_rows, JsonColumn.from_values(fallback.ids).column)
    if len(fallback_text_rows) < len(declined_rows):
        text_rows = np.flatnonzero(texts.lengths != NULL_LENGTH)
        texts, ids, is_extracted = texts.take_rows(text_rows), ids.take_rows(text_rows), is_extracted[text_rows]
    input_rows = declined_rows.tolist()
    merge_columns = partial(_merge_columns, np.flatnonzero(~is_extracted).tolist(), len(is_extracted))
    return ParsedBatch(
        texts=StringColumn(texts),
        ids=JsonColumn(ids),
        created_at=merge_columns(batch.created_at, fallback.created_at),
        languages=merge_columns(batch.languages, fallback.languages),
        repost_of=merge_columns(batch.repost_of, fallback.repost_of),
        fields=merge_columns(batch.fields, fallback.fields),
        skips={input_rows[index]: reason for index, reason in fallback.skips.items()},
        deletions={input_rows[index]: post_ids for index, post_ids in fallback.deletions.items()},
        rejections={input_rows[index]: rejection for index, rejection in fallback.rejections.items()},
    )


def get_text_rows(batch: ParsedBatch) -> Int64Array:
    """Return the index of each text of `batch` among the input values."""
    excluded_rows = [*batch.skips, *batch.rejections]
    return np.delete(np.arange(len(batch.texts) + len(excluded_rows)), excluded_rows)


def has_missing_ids(batch: ParsedBatch) -> bool:
    """Return whether a text of `batch` has no id, without decoding the ids."""
    if not isinstance(batch.ids, JsonColumn):
        return None in batch.ids
    column = batch.ids.column
    return bool((column.data[column.starts] == NULL_INITIAL).any())


def fill_missing_ids_and_times(batch: ParsedBatch, ids: BinaryColumn, times: BinaryColumn) -> None:
    """Fill the missing ids and times of `batch` from record headers. `ids` and `times` have a row for each value."""
    if ids.lengths.max(initial=0) > 0 and has_missing_ids(batch):
        header_ids = normalization.normalize_ids(_decode_strings(ids.take_rows(get_text_rows(batch))))
        batch.ids = [
            header_id if message_id is None else message_id
            for message_id, header_id in zip(batch.ids, header_ids, strict=True)
        ]
    if times.lengths.max(initial=0) > 0:
        message_times = batch.created_at or [None] * len(batch.texts)
        if not all(message_times):
            header_times = _decode_strings(times.take_rows(get_text_rows(batch)))
            batch.created_at = normalization.normalize_times(
                [time or header_time for time, header_time in zip(message_times, header_times, strict=True)]
            )


def _parse_in_python(parser: MessageParser, values: BinaryColumn) -> ParsedBatch:
    return parser.parse_batch(values.to_list(), _find_rows_to_validate(values, parser.max_bytes, MAX_DEPTH).tolist())


def _parse_declined_values(
    parser: MessageParser, values: BinaryColumn, fast_path_count: int, match_count: int
) -> ParsedBatch:
    """Parse `values`, of which about `match_count` match the predicted schema, and update the prediction."""
    value_list = values.to_list()
    parser.update_payload_prediction(value_list, fast_path_count)
    # The scanner declines every framed value, so `match_count` is reliable only if it extracted most of the batch.
    uses_prediction = 2 * match_count > len(value_list) or fast_path_count <= len(value_list)
    rows_to_validate = _find_rows_to_validate(values, parser.max_bytes, MAX_DEPTH).tolist() if uses_prediction else None
    return parser.parse_batch(value_list, rows_to_validate, fast_path_count, uses_prediction)


def _zip_copied_fields(columns: dict[str, list[Any]]) -> list[dict[str, Any] | None] | None:
    """Return the column `fields` from the values at each path. A column with no item is omitted."""
    columns = {path: column for path, column in columns.items() if column}
    rows = zip(*columns.values(), strict=True)
    fields = [
        {path: value for path, value in zip(columns, row, strict=True) if value is not None} or None for row in rows
    ]
    return fields if any(fields) else None


def _merge_columns(
    second_rows: list[int], row_count: int, first: list[Any] | None, second: list[Any] | None
) -> list[Any] | None:
    """Interleave two optional columns: `second` supplies the ascending `second_rows`, and `first` the other rows."""
    if not second and not (first and second_rows):
        return first
    first = first or [None] * (row_count - len(second_rows))
    merged: list[Any] = []
    for index, row in enumerate(second_rows):
        merged += first[len(merged) - index : row - index]
        merged.append(second[index] if second else None)
    merged += first[len(merged) - len(second_rows) :]
    return merged


def _decode_strings(column: BinaryColumn) -> list[str | None]:
    return [value.decode(errors="replace") if value else None for value in column.to_list()]


@kernel
def _find_rows_to_validate(values: BinaryColumn, max_bytes: int, max_depth: int) -> Int64Array:
    """Return the `indexes_to_validate` of `MessageParser.parse_batch`.

    The narrow accumulators let the compiler vectorize the inner loop. A value that could overflow them is included.
    """
    rows = np.empty(len(values.starts), np.int64)
    row_count = 0
    for row in range(len(rows)):
        value = values.data[values.starts[row] :][: max(values.lengths[row], 0)]
        bracket_count = np.uint16(0)
        combined_bits = np.uint8(0)
        for index in range(len(value)):
            is_open_bracket = np.uint8(value[index] | _BRACKET_TO_BRACE_BIT) == _OPEN_BRACE
            bracket_count = np.uint16(bracket_count + np.uint16(is_open_bracket))
            combined_bits = np.uint8(combined_bits | value[index])
        if bracket_count > max_depth or combined_bits & _NON_ASCII_BIT or len(value) > min(max_bytes, _MAX_UINT16):
            rows[row_count] = row
            row_count += 1
    return rows[:row_count]
