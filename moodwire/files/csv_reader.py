"""Reads CSV and TSV files as tables, detecting the separator, the header and the line terminator."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from typing import TYPE_CHECKING

from msgspec import DecodeError

from moodwire.errors import InputError
from moodwire.files.cell_encoding import unescape_cells
from moodwire.files.charset import decode_lines, iter_complete_lines
from moodwire.files.input_file import MAX_LINE_BYTES, InputFile
from moodwire.files.table import (
    HEADER_SEARCH_ROWS,
    Table,
    TableBlock,
    TableHeader,
    TableRow,
    find_headers,
    find_non_data_rows,
    is_empty_row,
    warn_about_title_rows,
)

if TYPE_CHECKING:
    from moodwire.files.csv_parser import CsvRows

SINGLE_COLUMN_SEPARATOR = "\x1f"  # It does not occur in texts. It is tried first, so it wins a tie.
SEPARATORS = [SINGLE_COLUMN_SEPARATOR, "\t", ",", ";", "|"]
# A TSV cell that starts with a quote, but is not a complete quoted cell.
_UNBALANCED_TSV_CELL = re.compile(rb'"(?<![^\t\n]")(?!(?:[^"\t\n]|"")*+"\r*+(?![^\t\n]))(?:\r*+[^\t\r\n])*+')


class CsvSyntaxError(InputError):
    """The row that starts on the 1-based `line_number` has an unclosed or misplaced quote."""

    def __init__(self, line_number: int, cause: str) -> None:
        super().__init__(
            f"the row at line {line_number:,} is truncated or incorrectly quoted ({cause})",
            hint='a quote inside a quoted cell must be doubled: "a ""good"" buy"',
        )


def read_delimited(file: InputFile, text_column: str | None, unescape_formulas: bool) -> Table:
    """Open `file`, which yields UTF-8, as a table, with the separator that yields the highest-ranked header."""
    if file.is_pipe:
        file.spool_to_disk()
    lines = list(islice(chain.from_iterable(map(io.StringIO, decode_lines(_iter_chunks(file)))), HEADER_SEARCH_ROWS))
    rows_by_separator = split_leading_lines(lines)
    headers = find_headers(rows_by_separator, text_column)
    separator, header = max(headers.items(), key=lambda item: item[1].rank_key)
    warn_about_title_rows(file, header, rows_by_separator[separator])
    header_line = lines[max(header.data_start_row - 1, 0)]
    skips_spaces = header_line.count(f"{separator} ") == header_line.count(separator) > 0
    delimited_file = DelimitedFile(file, header, separator, skips_spaces)
    column_names = unescape_cells(header.column_names) if unescape_formulas else header.column_names
    return Table(column_names=column_names, iter_blocks=lambda: delimited_file.iter_blocks(unescape_formulas))


def split_leading_lines(lines: list[str]) -> dict[str, list[TableRow]]:
    """Split `lines` with each separator. Each line is parsed alone, so that a stray quote cannot hide the header."""
    csv.field_size_limit(MAX_LINE_BYTES)
    lines = [line.rstrip("\r\n").replace("\r", " ") for line in lines]  # The csv module ends a row at any "\r".
    return {
        separator: [next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in lines]
        for separator in SEPARATORS
    }


class DelimitedFile:
    """The data rows of a CSV or TSV file. `skips_spaces` means that a space follows each separator."""

    def __init__(self, file: InputFile, header: TableHeader, separator: str, skips_spaces: bool) -> None:
        self._file = file
        self._header = header
        self._width = len(header.column_names)
        self._separator = separator
        self._skips_spaces = skips_spaces
        self._has_literal_quotes = separator == "\t" and self._is_unquoted_tsv()

    def iter_blocks(self, unescape_formulas: bool) -> Iterator[TableBlock]:
        """Start a pass over the rows."""
        width = self._width
        follows_header = True
        for line_number, rows in self._iter_rows(self._has_literal_quotes):
            try:
                row_cells = rows.decode_cells()
            except DecodeError:
                deque(decode_lines(_iter_chunks(self._file)), maxlen=0)  # Raises an error with the line number.
                raise
            if self._separator == "\t":
                self._check_multiline_rows(rows, row_cells, line_number)
            cells: list[str] = []  # In row-major order. A list per row would cost time in the garbage collector.
            copied_count = 0
            for row_index in (rows.offsets[1:] - rows.offsets[:-1] != width).nonzero()[0]:
                start, end = rows.offsets[row_index : row_index + 2]
                cells += row_cells[copied_count:start]
                cells += self._resize_row(row_cells[start:end], line_number + rows.line_offsets[row_index])
                copied_count = end
            cells += row_cells[copied_count:]
            if cells:
                columns = [cells[index::width] for index in range(width)]
                excluded_rows = find_non_data_rows(columns, self._header.column_names, follows_header)
                yield TableBlock(list(map(unescape_cells, columns)) if unescape_formulas else columns, excluded_rows)
                follows_header = False

    def _iter_rows(self, has_literal_quotes: bool) -> Iterator[tuple[int, CsvRows]]:
        """Yield the number of each chunk's first line, and its rows."""
        from moodwire.files.csv_parser import split_rows  # Imported lazily, because other formats need no kernel.

        line_number = self._header.data_start_row + 1
        remainder = b""
        for chunk in _iter_chunks(self._file, self._header.data_start_row):
            if has_literal_quotes:
                chunk = _UNBALANCED_TSV_CELL.sub(lambda match: b'"%s"' % match[0].replace(b'"', b'""'), chunk)
            chunk = remainder + chunk
            rows = split_rows(chunk, self._separator, self._skips_spaces)
            yield line_number, rows
            line_number += int(rows.line_offsets[-1])
            remainder = chunk[rows.consumed_bytes :]
            if rows.is_misquoted:
                raise CsvSyntaxError(line_number, "a cell continues after its closing quote")
            if len(remainder) > MAX_LINE_BYTES:
                raise CsvSyntaxError(line_number, f"a quote is not closed within {MAX_LINE_BYTES >> 20} MiB")
        if remainder:
            raise CsvSyntaxError(line_number, "a quote is never closed")

    def _is_unquoted_tsv(self) -> bool:
        """Return whether each line is a complete row, and the file has a quote that no quoting writer would write."""
        lines = chain.from_iterable(map(io.BytesIO, _iter_chunks(self._file, self._header.data_start_row)))
        if not all(line.count(b"\t") == self._width - 1 or line.isspace() for line in lines):
            return False
        try:
            row_offsets = (rows.offsets for _, rows in self._iter_rows(has_literal_quotes=False))
            return any({*(offsets[1:] - offsets[:-1]).tolist()} - {1, self._width} for offsets in row_offsets)
        except CsvSyntaxError:
            return True

    def _check_multiline_rows(self, rows: CsvRows, cells: list[str], line_number: int) -> None:
        """Reject a row of TSV that is also several complete rows if its quotes are text."""
        for row_index in (rows.line_offsets[1:] - rows.line_offsets[:-1] > 1).nonzero()[0]:
            lines = "\t".join(cells[rows.offsets[row_index] : rows.offsets[row_index + 1]]).split("\n")
            if sum(line.count("\t") == self._width - 1 for line in lines) > 1:
                raise InputError(
                    f"the quote at line {line_number + rows.line_offsets[row_index]:,} is ambiguous: "
                    f"it may be text, or start a cell that spans {len(lines)} lines",
                    hint='if it is text, quote its cell and double it ("""text"); otherwise save the table as CSV',
                )

    def _resize_row(self, row: TableRow, line_number: int) -> TableRow:
        """Pad `row` with empty cells, or drop trailing empty cells, so that it has the header's width."""
        width = self._width
        noun = "field" if len(row) == 1 else "fields"
        problem = f"line {line_number:,} has {len(row)} {noun} where the table has {width}"
        if not is_empty_row(row[width:]):
            raise InputError(problem, hint="a text that contains the separator must be quoted")
        if len(row) < width and not is_empty_row(row):
            hint = "such rows are padded with empty cells, but a text with a line break must be quoted"
            self._file.warn_once(f"{problem}; {hint}", key="short_row")
        return [*row, *[""] * width][:width]


def _iter_chunks(file: InputFile, skipped_line_count: int = 0) -> Iterator[bytes]:
    """Yield chunks of complete lines, after the first `skipped_line_count` lines."""
    return iter_complete_lines(file.iter_line_chunks(), skipped_line_count)
