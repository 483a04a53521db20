"""Reads Excel workbooks as tables. It requires the `train` extra."""

import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import date, time
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from moodwire.errors import InputError
from moodwire.files.column_kinds import classify_column
from moodwire.files.input_file import InputFile, check_compression_ratio
from moodwire.files.json_reader import BATCH_ROWS
from moodwire.files.options import format_names
from moodwire.files.table import (
    HEADER_SEARCH_ROWS,
    Table,
    TableBlock,
    TableHeader,
    TableRow,
    find_headers,
    find_non_data_rows,
    warn_about_title_rows,
)
from moodwire.parsing.field_aliases import normalize_field_name, select_fields

type ColumnKey = tuple[str, int]  # A normalized name, and which of its occurrences in the header it is.

MAX_EXACT_INTEGER = 10**15 - 1  # A spreadsheet stores 15 significant digits.


def read_workbook(file: InputFile, text_column: str | None) -> Table:
    """Open all sheets with texts as one table, which has the union of their columns."""
    sheets = _load_visible_sheets(file)
    leading_rows = {name: list(map(_format_cells, rows[:HEADER_SEARCH_ROWS])) for name, rows in sheets.items()}
    headers = find_headers(leading_rows, text_column)
    best_names = max(headers.values(), key=lambda header: header.rank_key).column_names
    for name, rows in sheets.items():
        if name in headers and (text_column or _shares_text_column(headers[name], leading_rows[name], best_names)):
            warn_about_title_rows(file, headers[name], leading_rows[name])
        elif rows:
            headers.pop(name, None)
            file.warn_once(f"sheet {name!r} is skipped, because it has no text column like that of the other sheets")
    if len(headers) > 1:
        file.warn_once(f"the sheets {format_names(headers)} are read as one table")
    # Sheets may use different aliases for a role, such as 'Review' and 'Comment'. They form one column.
    name_by_role = select_fields([name for header in headers.values() for name in header.column_names])
    name_by_key: dict[ColumnKey, str] = {}
    keys_by_sheet: dict[str, list[ColumnKey]] = {name: [] for name in headers}
    for sheet_name, header in headers.items():
        renames = {name: name_by_role[role] for role, name in select_fields(header.column_names).items()}
        name_counts = Counter[str]()
        for name in header.column_names:
            name = name if text_column else renames.get(name, name)
            name_counts[normalized_name := normalize_field_name(name)] += 1
            keys_by_sheet[sheet_name].append(key := (normalized_name, name_counts[normalized_name]))
            name_by_key.setdefault(key, name)

    def iter_blocks() -> Iterator[TableBlock]:
        for name, header in headers.items():
            rows = sheets[name]
            for start in range(header.data_start_row, len(rows), BATCH_ROWS):
                file.progress = start / len(rows)
                columns = list(zip(*rows[start : start + BATCH_ROWS], strict=True))
                cells_by_key = dict(zip(keys_by_sheet[name], columns, strict=True))
                formatted_columns = list(map(_format_cells, columns))
                yield TableBlock(
                    [cells_by_key.get(key) or (None,) * len(columns[0]) for key in name_by_key],
                    find_non_data_rows(formatted_columns, header.column_names, start == header.data_start_row),
                )

    return Table(column_names=list(name_by_key.values()), iter_blocks=iter_blocks, format_column=_format_cells)


def _shares_text_column(header: TableHeader, leading_rows: list[TableRow], best_names: list[str]) -> bool:
    """Return whether a sheet continues the one with the header `best_names`, unlike a sheet of notes or totals."""
    names = header.column_names
    columns = zip(*leading_rows[header.data_start_row :], strict=True)
    kind_by_name = dict(zip(names, map(classify_column, columns), strict=False))
    text_name = select_fields(names).get("text")
    if text_name and "text" in select_fields(best_names):
        return names == best_names or kind_by_name.get(text_name) != "number"
    return names == best_names or any(kind_by_name.get(name) == "prose" for name in best_names)


def _load_visible_sheets(file: InputFile) -> dict[str, list[list[Any]]]:
    """Return the rows of each visible worksheet, by its name."""
    path = file.get_seekable_path()
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                check_compression_ratio(sum(member.file_size for member in archive.infolist()), path.stat().st_size)
        with path.open("rb") as stream, CalamineWorkbook.from_filelike(stream) as workbook:
            names = [
                sheet.name
                for sheet in workbook.sheets_metadata
                if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
            ]
            sheets = {
                name: workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(empty_as_none=True)
                for name in names
            }
    except (CalamineError, zipfile.BadZipFile) as error:
        hint = None if file.name.lower().endswith(".xlsx") else "a zip archive must be extracted first"
        raise InputError(f"not a readable workbook ({error})", hint=hint) from error
    for rows in sheets.values():
        for row in rows:  # A workbook stores integers as floats.
            row[:] = [int(cell) if type(cell) is float and _is_exact_integer(cell) else cell for cell in row]
    return sheets


def _is_exact_integer(number: float) -> bool:
    return number.is_integer() and abs(number) <= MAX_EXACT_INTEGER


def _format_cells(cells: Sequence[Any]) -> list[str]:
    return [cell if type(cell) is str else _format_cell(cell) for cell in cells]


def _format_cell(cell: Any) -> str:
    if cell is None:
        return ""
    if type(cell) is float and abs(cell) > MAX_EXACT_INTEGER:
        return f"{cell:.14E}"  # Scientific notation lets `TableReader` detect a rounded id.
    return cell.isoformat() if isinstance(cell, date | time) else str(cell)
