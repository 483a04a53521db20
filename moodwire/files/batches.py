"""Detects a file's format, and reads files as parsed batches to score or as raw messages for a topic."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import msgspec

from moodwire.errors import format_parameter
from moodwire.files import json_reader
from moodwire.files.charset import Utf8Transcoder
from moodwire.files.csv_reader import read_delimited, split_leading_lines
from moodwire.files.input_file import (
    COMPRESSION_SUFFIXES,
    HEAD_BYTES,
    MAX_LINE_BYTES,
    InputFile,
    InputPath,
    PositionUnit,
    open_files,
    prefix_errors_with_path,
)
from moodwire.files.json_reader import SAMPLE_MESSAGE_COUNT, JsonMessageReader
from moodwire.files.options import ReadOptions
from moodwire.files.table import Table, TableBlock, find_header
from moodwire.files.table_reader import TableReader
from moodwire.parsing.field_aliases import select_fields
from moodwire.parsing.framing import decode_json_object
from moodwire.parsing.results import ParsedBatch

# An array, unless it is only the first of several lines; a multi-line object; or a script's assignment.
_JSON_DOCUMENT_START = re.compile(
    rf'\s*(?:\[(?!.*\]\s*\n\s*[\[{{])\s*(?:[{{"\]]|\Z)|\{{\s*\n(?:\s+"|\Z))|{json_reader.ASSIGNMENT_PATTERN}'
)
_JSON_LINE_START = re.compile(r'\s*(?:\{|\[\s*\{|"\{\\")')
_SERVER_SENT_EVENT_START = re.compile(r"\s*(?:event: ?[\w.]+\r?\n|data: ?\{|:(?:\)|thump)\r?\n)")
_PIPE_HEADER_SEARCH_LINES = 5


@dataclass(frozen=True, kw_only=True)
class FileBatch:
    """Consecutive rows or messages of a file, with the result of parsing them.

    Attributes:
        file: The file that contains them.
        first_position: The 1-based position in the file of the first one, in `file.position_unit`.
        rows: A block of `table`, or raw messages.
        parsed: The parsed columns, which omit skipped and rejected rows.
        table: The table, if the file is one.
        may_have_ids: False for raw text, and for a table without an id column.
    """

    file: InputFile
    first_position: int
    rows: TableBlock | list[bytes]
    parsed: ParsedBatch
    table: Table | None = None
    may_have_ids: bool = True

    def get_exclusion_reasons(self) -> dict[int, str]:
        """Return the reason for each row that has no text, by its index in `rows`."""
        rejections = {index: f"{reason}: {detail}" for index, (reason, detail) in self.parsed.rejections.items()}
        excluded_rows = self.rows.excluded_rows if isinstance(self.rows, TableBlock) else {}
        return {**self.parsed.skips, **rejections, **excluded_rows}


def read_batches(source: InputPath, options: ReadOptions) -> Iterator[FileBatch]:
    """Parse a file, a directory or standard input ("-"), and log which fields were selected."""
    for file in open_files(source):
        yield from read_file_batches(file, options)


def read_file_batches(file: InputFile, options: ReadOptions) -> Iterator[FileBatch]:
    """Parse one open file, as `read_batches` does."""
    with prefix_errors_with_path(file.source):
        contents = read_contents(file, options)
        if isinstance(contents, Table):
            yield from _parse_table(file, contents, options)
        else:
            yield from _parse_messages(file, contents, options)


def read_messages(
    source: InputPath, *, raw_text: bool = False, text_column: str | None = None, encoding: str | None = None
) -> Iterator[list[bytes]]:
    """Yield batches of messages for a topic: lines and JSON values unchanged, and a table's rows as JSON objects.

    Args:
        source: A file, a directory, or "-" for standard input.
        raw_text: Treat each line as a text, without detecting a format.
        text_column: The column or path with the text, which is then also copied to the key `text`.
        encoding: A codec name. None detects the encoding.
    """
    text_fields = (text_column,) if text_column and not raw_text else ()
    options = ReadOptions(text=text_fields, input_format="text" if raw_text else "auto", encoding=encoding)
    for file in open_files(source):
        with prefix_errors_with_path(file.source):
            contents = read_contents(file, options)
            if isinstance(contents, Table):
                yield from _encode_table(file, contents, options)
            elif text_fields:
                yield from map(_add_text_keys, _parse_messages(file, contents, options))
            else:
                reader, batches = _create_message_reader(file, contents, options)
                if reader.sample_error and not raw_text:
                    file.warn_once_per_directory(
                        f"{reader.sample_error}, unless the workers have a {format_parameter('text_path')}"
                    )
                yield from batches


def read_contents(file: InputFile, options: ReadOptions) -> Table | Iterator[list[bytes]]:
    """Open `file` as a table or as batches of raw messages, and set its `position_unit`.

    The format is detected mainly from the content, because exports often have an incorrect suffix.
    """
    if options.input_format == "text":
        return json_reader.read_lines(Utf8Transcoder(file, options.encoding)(file.iter_chunks()))
    text_column = options.text[0] if options.text else None
    if file.head.startswith(b"PAR1"):
        from moodwire.files.parquet import read_parquet

        return read_parquet(file)
    if file.head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        from moodwire.files.excel import read_workbook

        return read_workbook(file, text_column)
    file.set_transcoder(Utf8Transcoder(file, options.encoding))
    name = Path(file.name.lower())
    suffix = Path(name.stem).suffix if name.suffix in COMPRESSION_SUFFIXES else name.suffix
    if suffix in {".csv", ".tsv", ".tab"}:
        return read_delimited(file, text_column, options.unescape_formulas)
    head = file.head[:HEAD_BYTES].decode(errors="ignore")  # The slice may end inside a character.
    if _JSON_DOCUMENT_START.match(head) or (len(file.head) > MAX_LINE_BYTES and head.lstrip().startswith("{")):
        file.position_unit = PositionUnit.MESSAGE
        batches = json_reader.read_document(file.iter_chunks())
    elif _SERVER_SENT_EVENT_START.match(head):
        file.position_unit = PositionUnit.MESSAGE
        return json_reader.read_server_sent_events(json_reader.read_lines(file.iter_chunks()))
    elif suffix in {".json", ".jsonl", ".ndjson"} or _JSON_LINE_START.match(head):
        batches = json_reader.read_lines(file.iter_line_chunks())
    elif not file.is_pipe or text_column or _starts_with_header(head):
        return read_delimited(file, text_column, options.unescape_formulas)
    else:
        batches = json_reader.read_lines(file.iter_line_chunks())
    return json_reader.flatten_pages(batches, ReadOptions(text=options.text).create_parser(), file)


def _starts_with_header(head: str) -> bool:
    """A table is read to its end, and a pipe may be unbounded, so a pipe is a table only if it has a header."""
    lines = head.splitlines()[:_PIPE_HEADER_SEARCH_LINES]
    headers = filter(None, (find_header(rows, None) for rows in split_leading_lines(lines).values()))
    has_header = any(len(header.column_names) > 1 or select_fields(header.column_names) for header in headers)
    return has_header and not any(map(_JSON_LINE_START.match, lines))


def _create_table_reader(file: InputFile, table: Table, options: ReadOptions) -> TableReader:
    file.position_unit = PositionUnit.ROW
    reader = TableReader(table, options, file)
    format_description = "" if reader.message_format == "plain" else f", as {reader.message_format} messages"
    file.warn_once_per_directory(reader.columns.describe_selection() + format_description)
    return reader


def _parse_table(file: InputFile, table: Table, options: ReadOptions) -> Iterator[FileBatch]:
    reader = _create_table_reader(file, table, options)
    position = 1
    blocks = table.iter_blocks()
    empty_block = TableBlock([()] * len(table.column_names))  # Without rows, a writer still needs the column names.
    for block in chain([next(blocks, empty_block)], blocks):
        yield FileBatch(
            file=file,
            first_position=position,
            rows=block,
            parsed=reader.parse_block(block),
            table=table,
            may_have_ids=reader.columns.id is not None,
        )
        position += len(block)


def _encode_table(file: InputFile, table: Table, options: ReadOptions) -> Iterator[list[bytes]]:
    reader = _create_table_reader(file, table, options)
    exclusion_counts = Counter[str]()
    for block in table.iter_blocks():
        exclusion_counts.update(block.excluded_rows.values())
        yield list(filter(None, reader.encode_messages(block)))
    if exclusion_counts:
        file.warn_once("skipped " + ", ".join(f"{count:,} {kind}" for kind, count in exclusion_counts.items()))


def _create_message_reader(
    file: InputFile, batches: Iterator[list[bytes]], options: ReadOptions
) -> tuple[JsonMessageReader, Iterator[list[bytes]]]:
    """Sample up to the first non-blank batch. Return the reader, and all batches including the sampled ones."""
    sample: list[bytes] = []
    for batch in batches:
        sample += batch
        if any(batch) or len(sample) > SAMPLE_MESSAGE_COUNT:
            break
    reader = JsonMessageReader(sample, options)
    for warning in reader.iter_warnings():
        file.warn_once_per_directory(warning)
    return reader, chain([sample] if sample else [], batches)


def _parse_messages(file: InputFile, batches: Iterator[list[bytes]], options: ReadOptions) -> Iterator[FileBatch]:
    reader, batches = _create_message_reader(file, batches, options)
    # A live stream may start with a few invalid messages, so a pipe fails only if it ends without any text.
    if reader.sample_error and not file.is_pipe:
        raise reader.sample_error
    position = 1
    has_text = False
    for batch in batches:
        parsed = reader.parse_batch(batch)
        yield FileBatch(
            file=file, first_position=position, rows=batch, parsed=parsed, may_have_ids=options.input_format != "text"
        )
        has_text = has_text or bool(parsed.texts)
        position += len(batch)
    if reader.sample_error and not has_text:
        raise reader.sample_error


def _add_text_keys(batch: FileBatch) -> list[bytes]:
    """Return the messages of `batch`, each with its parsed text under `text` unless it has none."""
    assert isinstance(batch.rows, list)
    texts = iter(batch.parsed.texts)
    excluded_rows = batch.get_exclusion_reasons()
    return [
        value
        if index in excluded_rows
        else msgspec.json.encode((decode_json_object(value) or {}) | {"text": next(texts)})
        for index, value in enumerate(batch.rows)
    ]
