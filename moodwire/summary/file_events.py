"""Reads events and deletions from files: the output of `score` or `tail`, or the rows of `score --out` or `export`."""

import math
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import msgspec

from moodwire.errors import InputError
from moodwire.files.batches import read_contents
from moodwire.files.input_file import InputFile, open_files, prefix_errors_with_path
from moodwire.files.options import MissingColumnError, ReadOptions
from moodwire.files.table import Table, TableBlock
from moodwire.files.table_reader import TableReader
from moodwire.inference.subject_column import parse_subjects
from moodwire.parsing.batch_parser import get_text_rows
from moodwire.parsing.framing import decode_json_object
from moodwire.parsing.parser import MessageParser

_MODEL_COLUMN = re.compile("((?:moodwire_)*)model")
_SCORE_COLUMNS = ("label", "score", "confidence", "model", "subjects", "reason")
_EXPORT_INTEGER_COLUMNS = ("reposts", "partition", "offset", "timestamp")
_EXPORT_COLUMNS = (*_SCORE_COLUMNS[:-1], "repost_of", "topic", *_EXPORT_INTEGER_COLUMNS)
_METADATA_KEYS = ("id", "created_at", "lang")

type _Row = dict[str, Any]


class NoEventsError(InputError):
    """A file contains neither events nor result columns."""

    def __init__(self) -> None:
        super().__init__(
            "the file contains no events",
            hint="to label it first, run: moodwire score FILE --include-text | moodwire summary -",
        )


class _RowBatch(NamedTuple):
    """The rows of a result file, each split into its message and its results, whose keys have no prefix."""

    messages: list[_Row]
    results: list[_Row]
    parser: MessageParser


def read_file_events(source: str, options: ReadOptions) -> Iterator[list[bytes]]:
    """Yield batches of JSON events and deletions from `source`: a file, a directory, or "-" for standard input.

    Result rows are converted. The lines of other JSON files are yielded without validation.

    Raises:
        NoEventsError: A table has no result columns.
    """
    for file in open_files(source):
        with prefix_errors_with_path(file.source):
            yield from _read_events_from_file(file, replace(options, unescape_formulas=True))


def _read_events_from_file(file: InputFile, options: ReadOptions) -> Iterator[list[bytes]]:
    contents = _read_result_contents(file, options)
    if isinstance(contents, Table):
        row_batches = _split_table_rows(file, contents, options)
    else:
        first_batch = next(filter(any, contents), [b""])
        first_object = decode_json_object(next(filter(None, first_batch), b"")) or {}
        batches = chain([first_batch], contents)
        result_keys = _detect_result_columns(first_object)
        if "reason" not in result_keys.values():  # The lines of `export` are events.
            yield from batches
            return
        parser = options.create_parser()
        row_batches = (_split_json_rows(batch, result_keys, parser) for batch in batches)
    row_count = 0
    for rows in row_batches:
        # A row number without the file name could equal another row's id.
        default_ids = [f"{file.name}:{row_count + index + 1}" for index in range(len(rows.messages))]
        yield list(map(msgspec.json.encode, _convert_rows(rows, default_ids)))
        row_count += len(rows.messages)


def _read_result_contents(file: InputFile, options: ReadOptions) -> Table | Iterator[list[bytes]]:
    """Call `read_contents`. It finds a header by its text column, so without one a result column identifies it."""
    try:
        return read_contents(file, options)
    except MissingColumnError:
        for name in ("model", "moodwire_model"):
            with suppress(MissingColumnError):
                return read_contents(file, replace(options, text=(name,)))
        raise


def _detect_result_columns(column_names: Collection[str]) -> dict[str, str]:
    """Map the name of each result column to its name without the prefix. Return {} if there is none.

    `score --out` adds a prefix when the input already has a column with the name of a result column.
    """
    prefixes = [match[1] for match in map(_MODEL_COLUMN.fullmatch, column_names) if match]
    for prefix in sorted(prefixes, key=len, reverse=True):
        for marker, names in (("reason", _SCORE_COLUMNS), ("reposts", _EXPORT_COLUMNS)):
            if prefix + marker in column_names:
                return {prefix + name: name for name in names}
    return {}


def _split_json_rows(lines: list[bytes], result_keys: dict[str, str], parser: MessageParser) -> _RowBatch:
    messages = [decode_json_object(line) or {} for line in lines]
    results = [{name: message.pop(key, None) for key, name in result_keys.items()} for message in messages]
    return _RowBatch(messages, results, parser)


def _split_table_rows(file: InputFile, table: Table, options: ReadOptions) -> Iterator[_RowBatch]:
    result_columns = _detect_result_columns(table.column_names)
    if not result_columns:
        raise NoEventsError
    result_indexes = {result_columns[name]: i for i, name in enumerate(table.column_names) if name in result_columns}
    input_indexes = [index for index, name in enumerate(table.column_names) if name not in result_columns]

    def select_inputs(block: TableBlock) -> TableBlock:
        return replace(block, columns=[block.columns[index] for index in input_indexes])

    def read_rows(block: TableBlock, index_by_name: dict[str, int]) -> list[_Row]:
        columns = [(table.format_column or list)(block.columns[index]) for index in index_by_name.values()]
        return [
            {name: column[row] for name, column in zip(index_by_name, columns, strict=True) if column[row] != ""}
            for row in range(len(block))
        ]

    input_table = replace(
        table,
        column_names=[table.column_names[index] for index in input_indexes],
        iter_blocks=lambda: map(select_inputs, table.iter_blocks()),
        binary_columns=frozenset(new for new, old in enumerate(input_indexes) if old in table.binary_columns),
    )
    reader = _create_table_reader(file, input_table, options)
    parser = MessageParser() if reader else options.create_parser()
    for block in table.iter_blocks():
        if reader:
            messages = [decode_json_object(message) or {} for message in reader.encode_messages(select_inputs(block))]
        else:
            messages = read_rows(block, {table.column_names[index]: index for index in input_indexes})
        results = read_rows(block, result_indexes)
        for row in block.excluded_rows:
            results[row] = {}
        yield _RowBatch(list(map(_restore_nested_values, messages)), results, parser)


def _create_table_reader(file: InputFile, table: Table, options: ReadOptions) -> TableReader | None:
    """Return None if the rows must be parsed as messages: an option is a path into a cell, or no column is the text."""
    names = list(filter(None, [*options.text, options.id, options.time, options.language]))
    if any("." in name and name.partition(".")[0] in table.column_names for name in names):
        return None
    try:
        return TableReader(table, options, file)
    except MissingColumnError:
        if names:
            raise
        return None


def _restore_nested_values(message: _Row) -> _Row:
    """Decode the JSON objects that `score --out` wrote as strings, and omit the empty cells."""
    return {
        key: value if key == "text" else _decode_nested_cell(value)
        for key, value in message.items()
        if value not in ("", None)
    }


def _decode_nested_cell(cell: Any) -> Any:
    decoded = decode_json_object(cell.encode()) if type(cell) is str and cell.startswith("{") else None
    return cell if decoded is None else decoded


def _convert_rows(rows: _RowBatch, default_ids: list[str]) -> Iterator[_Row]:
    """Yield an event for each row that has a label, and a deletion for each id that a row deletes."""
    parsed = rows.parser.parse_batch(list(map(msgspec.json.encode, rows.messages)))
    text_index_by_row = {row: text_index for text_index, row in enumerate(get_text_rows(parsed).tolist())}
    for row, (message, results) in enumerate(zip(rows.messages, rows.results, strict=True)):
        yield from ({"id": post_id, "deleted": True} for post_id in parsed.deletions.get(row, ()))
        if not results.get("label"):
            continue
        event = {key: str(message[key]) for key in _METADATA_KEYS if type(message.get(key)) in (str, int)}
        if (index := text_index_by_row.get(row)) is not None:
            parsed_values = {
                "id": parsed.ids[index],
                "text": parsed.texts[index],
                "created_at": parsed.created_at and parsed.created_at[index],
                "repost_of": parsed.repost_of and parsed.repost_of[index],
            }
            event |= {key: str(value) for key, value in parsed_values.items() if value is not None}
        fields = {key: value for key, value in message.items() if key not in ("text", *_METADATA_KEYS)}
        yield {"id": default_ids[row]} | event | _parse_results(results) | {"fields": fields}


def _parse_results(results: _Row) -> _Row:
    parsed = {key: value for key, value in results.items() if value is not None}
    parsed |= {key: _parse_number(parsed[key]) for key in ("score", "confidence") if key in parsed}
    parsed |= {key: int(_parse_number(parsed[key]) or 0) for key in _EXPORT_INTEGER_COLUMNS if key in parsed}
    if isinstance(parsed.get("subjects"), str):
        parsed["subjects"] = parse_subjects(parsed["subjects"])
    return parsed


def _parse_number(cell: Any) -> float | None:
    try:
        number = float(str(cell).replace(",", "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None
