"""Selects a table's columns, and converts its rows to parsed batches or to equivalent JSON messages."""

import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property
from itertools import compress
from operator import not_
from typing import Any

import msgspec
from msgspec import UNSET

from moodwire.errors import InputError, format_parameter
from moodwire.files.cell_encoding import decode_binary_text
from moodwire.files.column_kinds import TIME_OF_DAY_PATTERN, CellKind, classify_column
from moodwire.files.input_file import InputFile
from moodwire.files.options import (
    MissingColumnError,
    ReadOptions,
    build_missing_label_error,
    describe_selected_fields,
    find_field_name,
    format_language_warning,
    format_names,
    format_time_warning,
)
from moodwire.files.table import Table, TableBlock
from moodwire.parsing import field_aliases, normalization
from moodwire.parsing.field_paths import PathSegments, parse_path, resolve_path
from moodwire.parsing.format_detection import FormatDetector
from moodwire.parsing.message_schema import PLAIN_KEYS
from moodwire.parsing.normalization import MAX_TIME_LENGTH, YEAR_LAST_PATTERN, parse_time
from moodwire.parsing.parser import MessageParser
from moodwire.parsing.placeholders import find_placeholders
from moodwire.parsing.results import ParsedBatch
from moodwire_schemas.messages import SkipReason

MAX_SAMPLED_ROWS = 1000
SERIAL_DATE_EPOCH = datetime(1899, 12, 30)  # A spreadsheet stores a date as the number of days since then.
_SERIAL_DATE = re.compile(r"\d{5}(\.\d+)?\Z")
_TABLE_SPECIFIC_DATE = re.compile(f"{_SERIAL_DATE.pattern}|{YEAR_LAST_PATTERN.pattern}")
_MIDNIGHT = re.compile(r"[T ]00:00(?::00(?:\.0+)?)?(?:Z|\+00:00)?\Z")
_SCIENTIFIC_NOTATION = re.compile(r"^[0-9](?:[.,][0-9]+)?[eE]\+[0-9]+$", re.MULTILINE)


@dataclass(frozen=True, kw_only=True)
class ColumnReference:
    """A column, or a path into the nested values of a Parquet column."""

    name: str
    index: int
    path_segments: PathSegments = field(default_factory=list)


class ColumnSelection:
    """The columns that the options name, and for the remaining roles those detected by aliases or contents.

    Attributes:
        text: The columns that are joined to form the text. There is at least one.
        id: The id column, if any. Likewise `time`, `time_of_day`, `language`, `label` and `repost_of`.
        copied: The column for each name in `options.copy`.
    """

    def __init__(self, table: Table, options: ReadOptions, file: InputFile) -> None:
        self._table = table
        self._column_names = column_names = table.column_names
        self._columns = [ColumnReference(name=name, index=index) for index, name in enumerate(column_names)]
        self._name_by_role = field_aliases.select_fields(column_names)
        self.text = [self._resolve_name(name, "text_column") for name in options.text] or [self._detect_text_column()]
        self.id = self._select_column("id", options.id, "id_path")
        self.time = self._select_column("time", options.time, "time_path")
        self.time_of_day: ColumnReference | None = None
        if options.needs_ids_and_times:
            self._detect_time_columns(options, file)
        self.language = self._select_column("language", options.language, "language_path")
        self.label = self._select_column("label", options.label, "label_column") if options.reads_labels else None
        self.repost_of = self._get_column("repost_of") if "repost_of" in column_names else None
        self.copied = {name: self._resolve_name(name, "copy_path") for name in options.copy}
        if options.labels == "required" and not self.label:
            raise build_missing_label_error(column_names)
        self._check_unambiguous("text", self.text[0], options.text[0] if options.text else None)
        if self.label:
            self._check_unambiguous("label", self.label, options.label)

    def describe_selection(self) -> str:
        """Describe which columns supply each role."""
        columns_by_role: dict[str, Sequence[ColumnReference | None]] = {
            "text": self.text,
            "id": [self.id],
            "time": [self.time, self.time_of_day],
            "language": [self.language],
            "label": [self.label],
        }
        names_by_role = {role: [item.name for item in items if item] for role, items in columns_by_role.items()}
        return describe_selected_fields(names_by_role)

    @cached_property
    def _kinds(self) -> list[CellKind]:
        """The kind of each column, from the first data rows."""
        block = next(self._table.iter_blocks(), TableBlock([]))
        format_column = self._table.format_column or list
        excluded_rows = [index for index in block.excluded_rows if index < MAX_SAMPLED_ROWS]
        samples = (_drop_rows(format_column(cells[:MAX_SAMPLED_ROWS]), excluded_rows) for cells in block.columns)
        return [classify_column(cell for cell in cells if type(cell) is str) for cells in samples]

    def _find_columns(self, kind: CellKind) -> list[ColumnReference]:
        return [column for column, column_kind in zip(self._columns, self._kinds, strict=False) if column_kind == kind]

    def _detect_text_column(self) -> ColumnReference:
        if "text" in self._name_by_role:
            return self._get_column(self._name_by_role["text"])
        columns = [column for column in self._find_columns("prose") if not field_aliases.get_field_role(column.name)]
        if len(columns) == 1:
            return columns[0]
        problem = "several columns could be the text:" if columns else "found no text column among"
        raise MissingColumnError(
            f"{problem} {format_names([column.name for column in columns] or self._column_names)}",
            hint=f"specify its name with {format_parameter('text_column')}",
        )

    def _detect_time_columns(self, options: ReadOptions, file: InputFile) -> None:
        """Complete the selection with the one column of dates, and with a time of day that is named or follows it."""
        time_of_day_columns = self._find_columns("time_of_day")
        if not self.time or (self.time in time_of_day_columns and not options.time):
            columns = [column for column in self._find_columns("date") if column not in self.text]
            if len(columns) > 1:
                problem = f"several columns could be the time: {format_names(column.name for column in columns)}"
                hint = f"specify one with {format_parameter('time_path')}, or rename it to created_at"
                if not options.text and "text" not in self._name_by_role:
                    raise InputError(problem, hint=hint)
                file.warn_once_per_directory(f"no time is read, because {problem}; {hint}")
            self.time = columns[0] if len(columns) == 1 else self.time
        if self.time and self.time not in time_of_day_columns:
            named_columns = [column for column in time_of_day_columns if field_aliases.get_field_role(column.name)]
            next_columns = [column for column in time_of_day_columns if column.index == self.time.index + 1]
            self.time_of_day = next(iter(named_columns + ([] if options.time else next_columns)), None)

    def _select_column(
        self, role: field_aliases.FieldRole, requested_name: str | None, parameter: str
    ) -> ColumnReference | None:
        if requested_name:
            return self._resolve_name(requested_name, parameter)
        column = self._get_column(self._name_by_role[role]) if role in self._name_by_role else None
        return None if column in self.text else column

    def _resolve_name(self, requested_name: str, parameter: str) -> ColumnReference:
        """Resolve the value of `parameter` as a 1-based number, a column name, a plain message's key, or a path."""
        if requested_name.isdecimal() and 1 <= int(requested_name) <= len(self._column_names):
            return self._columns[int(requested_name) - 1]
        # When a row is encoded as a message, its selected columns also appear under the keys of the plain format.
        aliased_names = [name for role, name in self._name_by_role.items() if PLAIN_KEYS.get(role) == requested_name]
        for name in (find_field_name(requested_name, self._column_names), *aliased_names):
            if name is not None:
                return self._get_column(name)
        root_name = requested_name.partition(".")[0]
        with suppress(ValueError):  # No column has that name, or the path is malformed.
            index = self._column_names.index(root_name)
            return ColumnReference(name=requested_name, index=index, path_segments=parse_path(requested_name)[1:])
        raise MissingColumnError(
            f"{format_parameter(parameter)} names no column: "
            f"{requested_name!r} is not among {format_names(self._column_names)}"
        )

    def _get_column(self, name: str) -> ColumnReference:
        return self._columns[self._column_names.index(name)]

    def _check_unambiguous(self, role: str, column: ColumnReference, requested_name: str | None) -> None:
        """Reject a column whose name also matches another, unless it was requested by number or by a unique name."""
        if requested_name is not None and (requested_name.isdecimal() or self._column_names.count(requested_name) == 1):
            return
        other_names = [name for index, name in enumerate(self._column_names) if index != column.index]
        if find_field_name(column.name, other_names) is not None:
            raise InputError(f"several columns are named {column.name!r}", hint=f"rename all but the {role} column")


class TableReader:
    """Converts a table's blocks to parsed batches, or to messages that a worker parses to the same result.

    Attributes:
        columns: The selected columns.
        message_format: "plain", or a format such as Amazon's whose keys the columns match. That format's rules then
            determine the text.
    """

    def __init__(self, table: Table, options: ReadOptions, file: InputFile) -> None:
        self._table = table
        self._options = options
        self._file = file
        self.columns = ColumnSelection(table, options, file)
        self._parser = MessageParser(labelled=options.reads_labels)
        # Messages omit these columns, because a worker would prefer them to the selected ones.
        reserved_names = {"", *PLAIN_KEYS.values(), *(["id_str"] if options.id else [])}
        index_by_name = {name: index for index, name in enumerate(table.column_names) if name not in reserved_names}
        detect_format = FormatDetector("auto", labelled=False).detect_format
        if options.text and detect_format([*index_by_name, "text"]) != "plain":
            text_indexes = {column.index for column in self.columns.text}
            index_by_name = {name: index for name, index in index_by_name.items() if index not in text_indexes}
        self._retained_index_by_name = index_by_name
        self.message_format = detect_format([*index_by_name, "text"])

    def parse_block(self, block: TableBlock) -> ParsedBatch:
        """Parse `block`. Labels are returned unmapped in `labels`, or in `ratings` if their column names a rating."""
        notices: dict[int, SkipReason] = dict.fromkeys(block.excluded_rows, "notice")
        if self.message_format == "plain":
            parsed = self._parse_plain_rows(block, notices)
        else:
            parsed = self._parser.parse_batch([*self.encode_messages(block)])
            parsed.skips |= notices
        dropped_rows = parsed.skips.keys() | parsed.rejections.keys()
        copied = self.columns.copied
        copied_columns = [_drop_rows(self._read_values(block, column), dropped_rows) for column in copied.values()]
        parsed.fields = [_zip_non_empty(copied, row) or None for row in zip(*copied_columns, strict=True)] or None
        labels = _drop_rows(self._read_metadata(block, self.columns.label), dropped_rows) or None
        is_rating = self.columns.label and field_aliases.is_rating_field(self.columns.label.name)
        parsed.labels, parsed.ratings = (None, labels) if is_rating else (labels, None)
        return parsed

    def _parse_plain_rows(self, block: TableBlock, notices: dict[int, SkipReason]) -> ParsedBatch:
        texts = self._read_texts(block)
        skips = find_placeholders(texts) | notices
        needs_ids_and_times = self._options.needs_ids_and_times
        ids = (self._read_ids(block) if needs_ids_and_times else None) or [None] * len(block)
        original_ids = _drop_rows(self._read_metadata(block, self.columns.repost_of), skips)
        return ParsedBatch(
            texts=_drop_rows(texts, skips),
            ids=_drop_rows(ids, skips),
            created_at=(_drop_rows(self._read_times(block), skips) if needs_ids_and_times else None) or None,
            languages=_drop_rows(self._read_languages(block), skips) or None,
            repost_of=normalization.normalize_original_ids(original_ids),
            skips=skips,
            deletions={index: [str(ids[index])] for index in skips if skips[index] == "deleted" and ids[index]},
        )

    def encode_messages(self, block: TableBlock) -> list[bytes]:
        """Encode each row as a JSON object with the plain format's keys and its original columns; b"" if excluded."""
        original_columns = {
            name: self._read_values(block, ColumnReference(name=name, index=index))
            for name, index in self._retained_index_by_name.items()
        }
        # These keys are written even if their value is empty. The other columns are omitted then.
        required_columns: dict[str, Sequence[Any]] = {"text": self._read_texts(block)}
        for key, source, values in (
            ("id", self.columns.id, self._read_ids(block)),
            ("created_at", self.columns.time, self._read_times(block)),
            ("lang", self.columns.language, self._read_languages(block)),
        ):
            if source:
                required_columns[key] = values or [None] * len(block)
                if source.name in original_columns and (self.message_format != "plain" or source.name == "id_str"):
                    required_columns[source.name] = required_columns[key]
        for column in self.columns.text:
            if column.name in original_columns:
                required_columns[column.name] = self._read_text_column(block, column)
        optional_columns = {name: cells for name, cells in original_columns.items() if name not in required_columns}
        rows = zip(*required_columns.values(), *optional_columns.values(), strict=True)
        return [
            b""
            if index in block.excluded_rows
            else msgspec.json.encode(
                dict(zip(required_columns, row, strict=False))
                | _zip_non_empty(optional_columns, row[len(required_columns) :])
            )
            for index, row in enumerate(rows)
        ]

    def _read_texts(self, block: TableBlock) -> Sequence[str]:
        columns = [self._read_text_column(block, column) for column in self.columns.text]
        return columns[0] if len(columns) == 1 else list(map(normalization.join_lines, *columns, strict=True))

    def _read_text_column(self, block: TableBlock, column: ColumnReference) -> Sequence[str]:
        cells = self._read_strings(block, column)
        return list(map(decode_binary_text, cells)) if column.index in self._table.binary_columns else cells

    def _read_ids(self, block: TableBlock) -> list[str | int | None]:
        """Normalize ids, and discard those in scientific notation, which have lost digits."""
        cells = self._read_metadata(block, self.columns.id)
        joined_cells = "\n".join(cells)
        if "+" in joined_cells and (match := _SCIENTIFIC_NOTATION.search(joined_cells)):
            self._file.warn_once(
                f"ids like {match[0]} were rounded by a spreadsheet, so row positions replace them; "
                "save the ids as text",
                key="rounded_ids",
            )
            cells = ["" if _SCIENTIFIC_NOTATION.fullmatch(cell) else cell for cell in cells]
        return normalization.normalize_ids(cells)

    def _read_languages(self, block: TableBlock) -> list[str | None]:
        cells = self._read_metadata(block, self.columns.language)
        if invalid_cells := [cell for cell in set(cells) if cell and not normalization.normalize_language(cell)]:
            self._file.warn_once(format_language_warning(min(invalid_cells)), key="languages")
        return normalization.normalize_languages(cells) or []

    def _read_times(self, block: TableBlock) -> list[str | None]:
        """Return RFC 3339 timestamps in UTC, or no item if none is valid. Warn about the first invalid cell."""
        cells = self._read_metadata(block, self.columns.time)
        dates = [self._convert_to_iso(cell) if _TABLE_SPECIFIC_DATE.match(cell) else cell for cell in cells]
        if times_of_day := self._read_metadata(block, self.columns.time_of_day):
            dates = list(map(_append_time_of_day, dates, times_of_day, strict=True))
        timestamps = normalization.normalize_times(dates) or []
        if invalid_cell := next(filter(None, compress(cells, map(not_, timestamps)) if timestamps else cells), None):
            self._file.warn_once(format_time_warning(invalid_cell), key="times")
        return timestamps

    def _convert_to_iso(self, cell: str) -> str:
        if _SERIAL_DATE.match(cell):
            return (SERIAL_DATE_EPOCH + timedelta(seconds=round(float(cell) * 86_400))).isoformat()
        timestamp = parse_time(cell[:MAX_TIME_LENGTH], self._is_day_first)
        return timestamp.isoformat() if timestamp else ""

    @cached_property
    def _is_day_first(self) -> bool | None:
        """None if the order is ambiguous: 01/02/2024 is resolved only by another date such as 31/01/2024."""
        cells = (cell for block in self._table.iter_blocks() for cell in self._read_metadata(block, self.columns.time))
        number_pairs = {(int(match[1]), int(match[2])) for match in map(YEAR_LAST_PATTERN.match, cells) if match}
        has_day_first = any(first > 12 for first, _ in number_pairs)
        has_day_second = any(second > 12 for _, second in number_pairs)
        if has_day_first != has_day_second:
            return has_day_first
        example = "{}/{}".format(*min(number_pairs))
        self._file.warn_once(
            f"dates like {example} may have the day or the month first and are not read; write YYYY-MM-DD", key="times"
        )
        return None

    def _read_metadata(self, block: TableBlock, column: ColumnReference | None) -> list[str]:
        """Return the stripped cells of `column`, with "" for excluded rows, or no item if there is no such column."""
        if not column:
            return []
        cells = list(map(str.strip, self._read_strings(block, column)))
        for index in block.excluded_rows:
            cells[index] = ""
        return cells

    def _read_strings(self, block: TableBlock, column: ColumnReference) -> Sequence[str]:
        values = self._read_values(block, column)
        if not self._table.format_column or (value_types := set(map(type, values))) == {str}:
            return values
        if value_types & {dict, list}:
            raise InputError(
                f"{column.name!r} contains lists or objects", hint=f"specify a path into them, as in {column.name}.text"
            )
        return ["" if value is None or value is UNSET else str(value) for value in values]

    def _read_values(self, block: TableBlock, column: ColumnReference) -> Sequence[Any]:
        cells = block.columns[column.index]
        values = self._table.format_column(cells) if self._table.format_column and len(cells) else cells
        if not column.path_segments:
            return values
        if str in set(map(type, values)):
            raise MissingColumnError(f"found no column {column.name!r} among {format_names(self._table.column_names)}")
        return resolve_path(list(values), column.path_segments)


def _append_time_of_day(timestamp: str, time_of_day: str) -> str:
    """Join the two if `timestamp` is a date. Spreadsheets and databases store one as midnight."""
    date = _MIDNIGHT.sub("", timestamp)
    has_both = date and ":" not in date and TIME_OF_DAY_PATTERN.fullmatch(time_of_day)
    return f"{date} {time_of_day}" if has_both else timestamp


def _drop_rows(cells: Sequence[Any], row_indexes: Collection[int]) -> list[Any]:
    if not (cells and row_indexes):
        return list(cells)
    mask = bytearray(b"\1") * len(cells)
    for index in row_indexes:
        mask[index] = 0
    return list(compress(cells, mask))


def _zip_non_empty(keys: Iterable[str], row: Sequence[Any]) -> dict[str, Any]:
    return {key: cell for key, cell in zip(keys, row, strict=True) if cell not in ("", None, UNSET)}
