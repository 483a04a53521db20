"""Splits CSV lines into cells, like Python's strict `csv.reader`.

Unlike there, a carriage return inside a line is text, and spaces may precede an opening quote except in TSV.
"""

from typing import NamedTuple

import numpy as np

from moodwire.jit.columns import BinaryColumn, StringColumn
from moodwire.jit.decorators import ByteArray, Int64Array, inline_kernel, kernel

_QUOTE, _SPACE, _TAB, _RETURN, _NEWLINE = b'" \t\r\n'
_NOT_FOUND = -1


class CsvRows(NamedTuple):
    """The complete rows of a chunk of CSV.

    Attributes:
        data: The chunk, in which cells are unquoted. Cell i has `cell_lengths[i]` bytes from `cell_starts[i]`.
        offsets: Shape (row_count + 1,). Row i has the cells from `offsets[i]` to `offsets[i + 1]`.
        line_offsets: Shape (row_count + 1,). The number of lines before row i; the last entry is the total.
        consumed_bytes: The start of the first row that has an unclosed or misplaced quote, or the chunk's length.
        is_misquoted: Whether that row has data after a closing quote, so that more input cannot complete it.
    """

    data: ByteArray
    cell_starts: Int64Array
    cell_lengths: Int64Array
    offsets: Int64Array
    line_offsets: Int64Array
    consumed_bytes: int
    is_misquoted: bool

    def decode_cells(self) -> list[str]:
        """Return the cells of all rows. Raise msgspec.DecodeError if one is not UTF-8."""
        return list(StringColumn(BinaryColumn(self.data, self.cell_starts, self.cell_lengths)))


class _QuotedCell(NamedTuple):
    content_end: int
    next_offset: int  # After the closing quote, or _NOT_FOUND if there is none.
    line_break_count: int


def split_rows(lines: bytes, separator: str, skips_spaces: bool = False) -> CsvRows:
    """Split complete `lines` at the ASCII `separator`. `skips_spaces` drops cells' leading spaces."""
    return _scan_rows(np.frombuffer(bytearray(lines), np.uint8), ord(separator), skips_spaces)


@inline_kernel
def _unquote_cell(data: ByteArray, offset: int) -> _QuotedCell:
    """Collapse the doubled quotes of a cell in place. `offset` is directly after its opening quote."""
    write_offset = offset
    line_break_count = 0
    while offset < len(data):
        byte = data[np.uint64(offset)]
        if byte == _QUOTE:
            if offset + 1 == len(data) or data[offset + 1] != _QUOTE:
                return _QuotedCell(content_end=write_offset, next_offset=offset + 1, line_break_count=line_break_count)
            offset += 1
        line_break_count += byte == _NEWLINE
        data[np.uint64(write_offset)] = byte
        offset += 1
        write_offset += 1
    return _QuotedCell(content_end=write_offset, next_offset=_NOT_FOUND, line_break_count=line_break_count)


@kernel
def _scan_rows(data: ByteArray, separator: int, skips_spaces: bool) -> CsvRows:
    """Locate the cells of all complete rows in `data`, and unquote them in place."""
    capacity = 2  # Every cell but the last ends at a separator or a newline.
    for index in range(len(data)):
        capacity += (data[index] == separator) | (data[index] == _NEWLINE)
    cell_starts = np.empty(capacity, np.int64)
    cell_lengths = np.empty(capacity, np.int64)
    row_offsets = np.empty(capacity, np.int64)
    line_offsets = np.empty(capacity, np.int64)
    row_offsets[0] = line_offsets[0] = 0
    offset = consumed_bytes = cell_count = row_count = line_count = 0
    while consumed_bytes < len(data):
        padded_start = offset
        while offset < len(data) and data[offset] == _SPACE and (skips_spaces or separator != _TAB):
            offset += 1
        if offset < len(data) and data[offset] == _QUOTE:
            cell_start = offset + 1
            cell = _unquote_cell(data, cell_start)
            cell_end = cell.content_end
            offset = cell.next_offset
            line_count += cell.line_break_count
            if offset == _NOT_FOUND:
                break
            while offset < len(data) and data[offset] == _RETURN:
                if offset + 1 < len(data) and data[offset + 1] == separator:
                    break
                offset += 1
        else:
            cell_start = offset if skips_spaces else padded_start
            while offset < len(data) and data[np.uint64(offset)] not in (separator, _NEWLINE):
                offset += 1
            cell_end = offset
            ends_line = offset == len(data) or data[offset] == _NEWLINE
            while ends_line and cell_end > cell_start and data[cell_end - 1] == _RETURN:
                cell_end -= 1
        cell_starts[cell_count] = cell_start
        cell_lengths[cell_count] = cell_end - cell_start
        cell_count += 1
        if offset < len(data) and data[offset] == separator:
            offset += 1
            continue
        if offset < len(data) and data[offset] != _NEWLINE:
            break
        offset = consumed_bytes = min(offset + 1, len(data))
        row_count += 1
        line_count += 1
        row_offsets[row_count] = cell_count
        line_offsets[row_count] = line_count
    return CsvRows(
        data=data,
        cell_starts=cell_starts[: row_offsets[row_count]],
        cell_lengths=cell_lengths[: row_offsets[row_count]],
        offsets=row_offsets[: row_count + 1],
        line_offsets=line_offsets[: row_count + 1],
        consumed_bytes=consumed_bytes,
        is_misquoted=offset > consumed_bytes,
    )
