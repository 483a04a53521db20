"""A table as blocks of columns, and detection of its header and of its non-data rows."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, count, takewhile
from statistics import mode
from typing import Any

from moodwire.errors import InputError, format_parameter
from moodwire.files.column_kinds import NUMERIC_KINDS, classify_cell, classify_column
from moodwire.files.input_file import InputFile
from moodwire.files.options import MissingColumnError, find_field_name, format_names
from moodwire.parsing import field_aliases

type TableRow = list[str]
type RankKey = tuple[float, ...]

HEADER_SEARCH_ROWS = 50
MAX_EXTRA_HEADER_ROWS = 5
SENTIMENT140_COLUMNS = ["label", "id", "date", "query", "user", "text"]
TOTAL_ROW_LABELS = {"Total", "TOTAL", "Totals", "Grand Total"}
_SEPARATOR = re.compile(r"[\t,;|]\S")  # In prose, a space follows it.


@dataclass(frozen=True)
class TableBlock:
    """Consecutive rows of a table.

    Attributes:
        columns: One sequence of cells per column, with the types that the file stores.
        excluded_rows: The kind of each row that contains no data, by its index in the block.
    """

    columns: Sequence[Sequence[Any]]
    excluded_rows: dict[int, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.columns[0])


@dataclass(frozen=True, kw_only=True)
class Table:
    """A table that can be read several times.

    Attributes:
        column_names: The header. Names may repeat.
        iter_blocks: Starts a new pass over the rows.
        format_column: Converts a typed column to strings, except for lists and objects. None if all cells are strings.
        binary_columns: The indexes of the columns that `format_column` converts with `format_binary`.
    """

    column_names: list[str]
    iter_blocks: Callable[[], Iterator[TableBlock]]
    format_column: Callable[[Any], Sequence[Any]] | None = None
    binary_columns: frozenset[int] = frozenset()


@dataclass(frozen=True, kw_only=True)
class TableHeader:
    """A candidate for a table's header.

    Attributes:
        rank_key: Greater for a more probable header.
        data_start_row: The 0-based index of the first data row.
        column_names: The header's cells, stripped.
    """

    rank_key: RankKey
    data_start_row: int
    column_names: list[str]


def is_empty_row(row: Sequence[str]) -> bool:
    """Return whether all cells are empty or whitespace."""
    return not any(map(str.strip, row))


def find_non_data_rows(columns: Sequence[Sequence[str]], names: list[str], follows_header: bool) -> dict[int, str]:
    """Return "empty_row", "header_row" (a repeated or extra one) or "total_row" for each such row, by its index."""
    kinds = dict.fromkeys(range(_count_extra_header_rows(columns, names) if follows_header else 0), "header_row")
    is_marker = {"", names[0], *TOTAL_ROW_LABELS}.__contains__
    for index in compress(count(), map(is_marker, map(str.strip, columns[0]))):
        row = [cells[index].strip() for cells in columns]
        values = "".join(row[1:])
        if not any(row):
            kinds[index] = "empty_row"
        elif row == names:
            kinds[index] = "header_row"
        elif row[0] in TOTAL_ROW_LABELS and any(map(str.isdigit, values)) and not any(map(str.isalpha, values)):
            kinds[index] = "total_row"
    return kinds


def _count_extra_header_rows(columns: Sequence[Sequence[str]], column_names: list[str]) -> int:
    """Count the first rows that describe the columns, as the questions below a survey's header do.

    Such a row has no number or date. Where the rows below have them, it restates a column's name, or has words in
    two columns, or is the first row and lacks a date and two other values.
    """
    leading_rows = zip(*(cells[: MAX_EXTRA_HEADER_ROWS + 1] for cells in columns), strict=True)
    rows = list(takewhile(lambda row: not any(_compute_numeric_mask(row)), leading_rows))
    if not 0 < len(rows) <= MAX_EXTRA_HEADER_ROWS:
        return 0
    kinds = [classify_column(cells[len(rows) : HEADER_SEARCH_ROWS]) for cells in columns]
    normalize = field_aliases.normalize_field_name
    name_by_index = {index: normalize(name) for index, name in enumerate(column_names) if kinds[index] in NUMERIC_KINDS}

    def is_header_row(row: Sequence[str]) -> bool:
        words = {index: normalize(row[index]) for index in name_by_index if classify_cell(row[index])}
        restates_name = any(name_by_index[index] and name_by_index[index] in words[index] for index in words)
        is_subheader = row is rows[0] and "date" in kinds and len(name_by_index) >= 3
        return restates_name or len(words) >= 2 or is_subheader or is_empty_row(row)

    return len(list(takewhile(is_header_row, rows)))


def find_headers(rows_by_key: Mapping[str, Sequence[TableRow]], text_column: str | None) -> dict[str, TableHeader]:
    """Apply `find_header` to the first rows of each sheet or separator. Without any result, raise an error."""
    if headers := {key: header for key, rows in rows_by_key.items() if (header := find_header(rows, text_column))}:
        return headers
    all_rows = [row for rows in rows_by_key.values() for row in rows if not is_empty_row(row)]
    if not all_rows:
        raise InputError("the file is empty")
    widest_row = max(all_rows, key=lambda row: (not any(_compute_numeric_mask(row)), sum(map(bool, row))))
    missing_column = f"column {text_column!r}" if text_column else "text column"
    raise MissingColumnError(
        f"found no {missing_column} among {format_names(widest_row)}",
        hint=f"specify its name with {format_parameter('text_column')}, or its number if the table has no header",
    )


def find_header(leading_rows: Sequence[TableRow], text_column: str | None) -> TableHeader | None:
    """Find the header among a table's first rows, where title rows may precede it.

    If `text_column` is a number and the first row is not a header, the columns are named "1", "2" and so on.
    """
    rows = {index: [cell.strip() for cell in row] for index, row in enumerate(leading_rows) if not is_empty_row(row)}
    if not rows:
        return None
    first_index, first_row = next(iter(rows.items()))
    if _is_sentiment140_row(first_row):
        return TableHeader(rank_key=(len(SENTIMENT140_COLUMNS),), data_start_row=0, column_names=SENTIMENT140_COLUMNS)
    rank_keys = {index: key for index, row in rows.items() if (key := _compute_rank_key(row, text_column))}
    if text_column and text_column.isdecimal() and first_index not in rank_keys:
        width = len(first_row)
        same_width_count = sum(len(row) == width for row in rows.values())
        column_names = [str(number) for number in range(1, width + 1)]
        return TableHeader(rank_key=(width > 1, False, same_width_count), data_start_row=0, column_names=column_names)
    if not text_column:
        rank_keys = _rank_unaliased_header(rows) | rank_keys
    if not rank_keys:
        return None
    header_index = max(sorted(rank_keys), key=rank_keys.__getitem__)  # On a tie, the earliest row.
    return TableHeader(
        rank_key=rank_keys[header_index],
        data_start_row=0 if _is_sorted_into_data(leading_rows, header_index) else header_index + 1,
        column_names=rows[header_index],
    )


def _is_sentiment140_row(row: TableRow) -> bool:
    """Recognize the Sentiment140 data set, which has no header, by its polarity, id and date."""
    return len(row) == len(SENTIMENT140_COLUMNS) and row[0] in {"0", "2", "4"} and row[1].isdecimal() and "20" in row[2]


def _compute_rank_key(row: TableRow, text_column: str | None) -> RankKey | None:
    """Rank `row` as a header, or return None if it names no text column.

    A title such as "Reviews" is also an alias of the text column, so a row with several cells ranks above it.
    """
    name_by_role = field_aliases.select_fields(row)
    requested_name = None if text_column and text_column.isdecimal() else text_column
    alias_rank = 0
    if not (requested_name and find_field_name(requested_name, row)):
        if "text" not in name_by_role or requested_name not in (None, "text"):
            return None
        _, alias_rank = field_aliases.get_field_role(name_by_role["text"]) or (None, 0)
    has_several_cells = sum(map(bool, row)) > 1
    is_plausible = has_several_cells and not any(_compute_numeric_mask(row))
    return is_plausible, True, has_several_cells, len(name_by_role.keys() - {"text"}), -alias_rank


def _rank_unaliased_header(rows: dict[int, TableRow]) -> dict[int, RankKey]:
    """Rank the fullest row of words as a header, if a column of prose is below it and it does not resemble data."""
    width = mode([len(row) for row in rows.values() if len(row) > 1] or [1])
    filled_counts = {index: sum(map(bool, row)) for index, row in rows.items() if len(row) == width}
    word_rows = [index for index in filled_counts if not any(_compute_numeric_mask(rows[index]))]
    header_index = max(word_rows, key=filled_counts.__getitem__, default=None)
    if header_index is None or header_index != max(filled_counts, key=filled_counts.__getitem__):
        return {}
    names = rows[header_index]
    columns = list(zip(*(rows[index] for index in filled_counts if index > header_index), strict=True))
    extra_row_count = _count_extra_header_rows(columns, names)
    kinds = [classify_column(cells[extra_row_count:]) for cells in columns]
    has_numeric_column = not NUMERIC_KINDS.isdisjoint(kinds)
    if not has_numeric_column:  # Then a title or a row of data could be mistaken for the header.
        is_data = kinds == list(map(classify_cell, names)) or any(map(tuple.count, columns, names, strict=False))
        is_unsplit = width == 1 and any(_SEPARATOR.search(row[0]) for row in rows.values())
        if is_data or is_unsplit or (header_index != min(rows) and header_index - 1 in rows):
            return {}
    return {header_index: (has_numeric_column, False, width > 1, len(filled_counts))} if "prose" in kinds else {}


def _is_sorted_into_data(leading_rows: Sequence[TableRow], header_index: int) -> bool:
    """Return whether the rows above the header are data, as after a sort that included the header.

    Each must have the header's width and be mostly filled, and most must be numeric in the same columns as a row below.
    """
    width = len(leading_rows[header_index])
    rows_above = leading_rows[:header_index]
    rows_below = [row for row in leading_rows[header_index + 1 :] if not is_empty_row(row)]
    if not rows_above or width == 1 or any(len(row) != width or 2 * sum(map(bool, row)) <= width for row in rows_above):
        return False
    data_masks = {_compute_numeric_mask(row) for row in rows_below or rows_above[-1:]}
    return 2 * sum(_compute_numeric_mask(row) in data_masks for row in rows_above) > len(rows_above)


def _compute_numeric_mask(row: Sequence[str]) -> tuple[bool, ...]:
    return tuple(classify_cell(cell) in NUMERIC_KINDS for cell in row)


def warn_about_title_rows(file: InputFile, header: TableHeader, leading_rows: Sequence[TableRow]) -> None:
    """Warn if a non-empty row above `header` is skipped."""
    title_rows = leading_rows[: max(header.data_start_row - 1, 0)]
    if not all(map(is_empty_row, title_rows)):
        file.warn_once(f"line {header.data_start_row} is used as the header, and the lines above it are skipped")
