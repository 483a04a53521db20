"""Writes input rows with their results as CSV, xlsx, Parquet or JSON Lines. A text never becomes a formula."""

import math
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import date, datetime, time, timedelta
from io import BytesIO
from itertools import count
from pathlib import Path
from types import NoneType
from typing import IO, Any, NamedTuple

import msgspec
import polars as pl
from polars.io.plugins import register_io_source

from moodwire.atomic_write import replace_atomically
from moodwire.errors import ConfigurationError, OutputError, format_parameter
from moodwire.files.batches import FileBatch
from moodwire.files.cell_encoding import FORMULA_ESCAPE, FORMULA_PATTERN, SIGNED_NUMBER_PATTERN, format_binary
from moodwire.files.input_file import InputPath
from moodwire.files.table import TableBlock
from moodwire.frame_spool import FrameSpool
from moodwire.parsing.framing import decode_json_object

OUTPUT_SUFFIXES = (".csv", ".xlsx", ".parquet", ".jsonl")
RESULT_COLUMN_PREFIX = "moodwire_"  # Added to all result columns if one has the name of an input column.
MAX_MESSAGE_KEYS = 2000
ROW_GROUP_ROWS = 32_768

MAX_SHEET_ROWS = 1_048_575  # Excluding the header.
MAX_SHEET_COLUMNS = 16_384
MAX_CELL_LENGTH = 32_767
MAX_SHEET_DIGITS = 15
MIN_SHEET_YEAR = 1900
WRAPPED_COLUMN_WIDTH = 90

_SHEET_LIMIT_HINT = "write .csv or .parquet"
_CANONICAL_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?")
_NUMBER_FORMAT_BY_TYPE = {datetime: "yyyy-mm-dd hh:mm:ss", date: "yyyy-mm-dd", time: "hh:mm:ss"}
_DTYPE_BY_CELL_TYPES: dict[frozenset[type], Any] = {
    frozenset(): pl.Null,
    frozenset({str}): pl.String,
    frozenset({bool}): pl.Boolean,
    frozenset({int}): pl.Int64,
    frozenset({float}): pl.Float64,
    frozenset({int, float}): pl.Float64,
    frozenset({date}): pl.Date,
    frozenset({datetime}): pl.Datetime,
    frozenset({date, datetime}): pl.Datetime,
    frozenset({time}): pl.Time,
    frozenset({timedelta}): pl.Duration,
}


class BatchFrames(NamedTuple):
    """The input columns and the result columns of some rows. For .jsonl, `inputs` has objects in `json`."""

    inputs: pl.DataFrame
    results: pl.DataFrame


class ResultWriter:
    """Collects rows with their results, and writes the file at the end, when all columns and types are known.

    Batches are spooled to `spool_file`, so that memory use is bounded.
    """

    def __init__(self, suffix: str, spool_file: IO[bytes]) -> None:
        self.suffix = suffix
        self._inputs = FrameSpool(spool_file, is_compressed=False)
        self._results = FrameSpool(spool_file, is_compressed=False)
        self._batches: Iterable[BatchFrames] | None = None
        self._input_dtypes: dict[str, Any] = {}
        self._result_dtypes: dict[str, Any] = {}
        self._untyped_columns: set[str] = set()
        self._row_count = 0

    def add_batch(self, batch: FileBatch, results: Mapping[str, Any]) -> None:
        """Append the rows of `batch`. A result is a series, a list of strings, or an array in which NaN is null."""
        if self.suffix == ".jsonl":
            inputs = self._convert_to_json(batch, tuple(results))
        else:
            inputs = _build_data_frame(batch, self._untyped_columns)
        frames = BatchFrames(
            inputs, pl.DataFrame({name: _build_result_series(cells) for name, cells in results.items()})
        )
        self._count_rows(len(frames.results))
        self.extend_schema(frames)
        self._inputs.append(frames.inputs)
        self._results.append(frames.results)
        if not batch.table and self.suffix != ".jsonl":
            check_key_count(self._input_dtypes)

    def set_batches(self, batches: Iterable[BatchFrames], row_count: int) -> None:
        """Make `write_file` read `batches` instead of the spool. `extend_schema` must have received their columns."""
        self._count_rows(row_count)
        self._batches = batches

    def extend_schema(self, frames: BatchFrames) -> None:
        """Widen the output schema to include the columns of `frames`."""
        for name, dtype in frames.inputs.schema.items():
            previous_dtype = self._input_dtypes.get(name, dtype)
            self._input_dtypes[name] = _find_common_dtype(previous_dtype, dtype)
            if self._input_dtypes[name] == pl.String and {previous_dtype, dtype} - {pl.String, pl.Null}:
                self._untyped_columns.add(name)
        self._result_dtypes = dict(frames.results.schema)

    def write_file(self, path: Path) -> None:
        """Write all batches to `path`, in the format of the suffix that the writer was created with."""
        input_names = set(map(str.casefold, self._input_dtypes))
        prefix = ""
        while any(prefix + name in input_names for name in self._result_dtypes):
            prefix += RESULT_COLUMN_PREFIX
        batches = self._iter_batches(prefix)
        if self.suffix == ".jsonl":
            _write_json_lines(path, batches)
            return
        schema = self._input_dtypes | {prefix + name: dtype for name, dtype in self._result_dtypes.items()}
        frames = (self._cast_to_schema(batch.inputs).hstack(batch.results) for batch in batches)
        if self.suffix == ".csv":
            write_csv(path, list(schema), frames)
        elif self.suffix == ".xlsx":
            write_xlsx(path, list(schema), frames, self._untyped_columns)
        else:
            register_io_source(lambda *_: frames, schema=schema).sink_parquet(path, row_group_size=ROW_GROUP_ROWS)

    def _count_rows(self, row_count: int) -> None:
        self._row_count += row_count
        if self.suffix == ".xlsx" and self._row_count > MAX_SHEET_ROWS:
            raise OutputError(f"a sheet is limited to {MAX_SHEET_ROWS:,} rows", hint=_SHEET_LIMIT_HINT)

    def _convert_to_json(self, batch: FileBatch, result_names: tuple[str, ...]) -> pl.DataFrame:
        """Convert `batch` to one column of JSON objects, and record the keys that may collide with a result's name."""
        objects = _build_data_frame(batch, self._untyped_columns).to_dicts() if batch.table else _decode_rows(batch)
        keys = {key for message in objects for key in message}
        self._input_dtypes |= {key: pl.Null for key in keys if key.casefold().endswith(result_names)}
        return pl.DataFrame({"json": pl.Series(list(map(msgspec.json.encode, objects)), dtype=pl.Binary)})

    def _cast_to_schema(self, frame: pl.DataFrame) -> pl.DataFrame:
        columns = {}
        for name, dtype in self._input_dtypes.items():
            column = frame[name] if name in frame else pl.repeat(None, len(frame), eager=True)
            columns[name] = _cast_to_strings(column) if dtype == pl.String else column.cast(dtype)
        return pl.DataFrame(columns)

    def _iter_batches(self, result_prefix: str) -> Iterator[BatchFrames]:
        for inputs, results in self._batches or zip(self._inputs, self._results, strict=True):
            yield BatchFrames(inputs=inputs, results=results.select(pl.all().name.prefix(result_prefix)))


@contextmanager
def open_result_writer(path: Path, source: InputPath | None) -> Iterator[ResultWriter]:
    """Yield a writer, and atomically replace `path` with its rows if the block succeeds. `source` is the input."""
    suffix = path.suffix.lower()
    if suffix not in OUTPUT_SUFFIXES:
        raise ConfigurationError(
            f"{format_parameter('out')} must end in {', '.join(OUTPUT_SUFFIXES)}, and {path.name} does not"
        )
    if source is not None:
        _check_output_is_not_input(path, source)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        spool_file = tempfile.TemporaryFile(dir=path.parent)  # noqa: SIM115
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror}") from None
    try:
        with spool_file:
            writer = ResultWriter(suffix, spool_file)
            yield writer
            with replace_atomically(path) as temporary_path:
                writer.write_file(temporary_path)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise OutputError(f"cannot write {path}: {str(error).splitlines()[0]}") from None


def _check_output_is_not_input(path: Path, source: InputPath) -> None:
    source_path = Path("/dev/stdin" if source == "-" else source)
    input_paths = [source_path]
    if source_path.is_dir():
        if path.resolve().is_relative_to(source_path.resolve()):
            raise ConfigurationError(
                f"{format_parameter('out')} {path} is inside the input directory", hint="specify a file outside it"
            )
        input_paths = list(source_path.rglob("*"))
    if path.exists() and any(input_path.exists() and path.samefile(input_path) for input_path in input_paths):
        raise ConfigurationError(f"{format_parameter('out')} {path} is the input", hint="specify another file")


def _build_result_series(values: Any) -> pl.Series:
    return pl.Series(values, dtype=pl.String) if isinstance(values, list) else pl.Series(values, nan_to_null=True)


def _build_data_frame(batch: FileBatch, untyped_columns: set[str]) -> pl.DataFrame:
    """Convert the rows of `batch` to a frame, preserving the types of their cells.

    String columns that may contain numbers (those of a CSV file, and those of mixed types) are added to
    `untyped_columns`.
    """
    if not isinstance(batch.rows, TableBlock):
        objects = _decode_rows(batch)
        keys = dict.fromkeys(key for message in objects for key in message)
        check_key_count(keys)
        return pl.DataFrame(
            {key: build_series(key, [message.get(key) for message in objects], untyped_columns) for key in keys}
        )
    assert batch.table
    columns = dict(zip(_make_names_unique(batch.table.column_names), batch.rows.columns, strict=True))
    if not batch.table.format_column:
        untyped_columns.update(columns)
        return pl.DataFrame({name: pl.Series(cells, dtype=pl.String) for name, cells in columns.items()})
    return pl.DataFrame({name: build_series(name, cells, untyped_columns) for name, cells in columns.items()})


def _decode_rows(batch: FileBatch) -> list[dict[str, Any]]:
    """Decode raw messages. One that is not a non-empty JSON object is kept verbatim, under the key `line`."""
    assert isinstance(batch.rows, list)
    objects = map(decode_json_object, batch.rows) if batch.may_have_ids else [None] * len(batch.rows)
    return [message or {"line": row.decode(errors="replace")} for message, row in zip(objects, batch.rows, strict=True)]


def check_key_count(keys: Collection[str]) -> None:
    """Raise OutputError if a table cannot have a column for each of `keys`."""
    if len(keys) > MAX_MESSAGE_KEYS:
        raise OutputError(
            f"the messages have over {MAX_MESSAGE_KEYS:,} different keys, too many for a table", hint="write .jsonl"
        )


def _make_names_unique(names: Iterable[str]) -> list[str]:
    """Append _2, _3 and so on to repeated names."""
    unique_names: dict[str, None] = {}
    for name in names:
        unique_name = name
        numbers = count(2)
        while unique_name in unique_names:
            unique_name = f"{name}_{next(numbers)}"
        unique_names[unique_name] = None
    return list(unique_names)


def build_series(name: str, cells: Any, untyped_columns: set[str]) -> pl.Series:
    """Build a typed series if one dtype represents all `cells` exactly, and otherwise an untyped string series."""
    if isinstance(cells, pl.Series):
        return cells
    cell_types = frozenset(map(type, cells)) - {NoneType}
    max_integer = max((abs(cell) for cell in cells if type(cell) is int), default=0) if int in cell_types else 0
    if cell_types in _DTYPE_BY_CELL_TYPES and max_integer < (2**53 if float in cell_types else 2**63):
        return pl.Series(cells, dtype=_DTYPE_BY_CELL_TYPES[cell_types], strict=False)
    untyped_columns.add(name)
    return pl.Series(list(map(_format_cell, cells)), dtype=pl.String)


def _find_common_dtype(first: Any, second: Any) -> Any:
    """Return the dtype for a column that has dtype `first` in some batches and `second` in others."""
    if first == second or pl.Null in (first, second):
        return second if first == pl.Null else first
    if first.is_numeric() and second.is_numeric():
        return pl.Int64 if first.is_integer() and second.is_integer() else pl.Float64
    if {first.base_type(), second.base_type()} != {pl.Date, pl.Datetime}:
        return pl.String
    has_time_zone = any(getattr(dtype, "time_zone", None) for dtype in (first, second))  # A cast would drop it.
    return pl.String if has_time_zone else pl.Datetime


def _cast_to_strings(column: pl.Series) -> pl.Series:
    if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Duration):
        return pl.Series(column.name, list(map(_format_cell, column.to_list())), pl.String)
    return column.cast(pl.String)


def _cast_to_spreadsheet_type(column: pl.Series) -> pl.Series:
    is_supported = column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Date, pl.Datetime, pl.Time)
    return column if is_supported else _cast_to_strings(column)


def _format_cell(cell: Any) -> str | None:
    if isinstance(cell, bytes):
        return format_binary(cell)
    if isinstance(cell, dict | list | bool):
        return msgspec.json.encode(cell).decode()
    return None if cell is None else str(cell)


def _write_json_lines(path: Path, batches: Iterator[BatchFrames]) -> None:
    with path.open("wb") as file:
        _write_in_parallel(file, _encode_json_lines, batches)


def _encode_json_lines(output: IO[bytes], batch: BatchFrames) -> None:
    """Merge each pair of objects by replacing the adjacent braces with a comma."""
    input_objects = batch.inputs["json"].cast(pl.String).str.strip_suffix("}")
    result_objects = batch.results.to_struct().struct.json_encode().str.strip_prefix("{")
    lines = pl.DataFrame({"inputs": input_objects, "results": result_objects})
    lines.write_csv(output, include_header=False, quote_style="never")


def _write_in_parallel[T](file: IO[bytes], encode_batch: Callable[[IO[bytes], T], None], batches: Iterable[T]) -> None:
    """Encode `batches` on two threads, and write them in order. Polars uses one core for a frame of this size."""

    def encode_to_buffer(batch: T) -> memoryview:
        encode_batch(buffer := BytesIO(), batch)
        return buffer.getbuffer()

    with ThreadPoolExecutor(2) as executor:
        file.writelines(executor.map(encode_to_buffer, batches, buffersize=2))


def write_csv(path: Path, names: list[str], frames: Iterable[pl.DataFrame]) -> None:
    """Write the header `names` and the rows of `frames` as UTF-8 CSV, escaping cells that resemble formulas."""
    with path.open("wb") as file:
        header = pl.DataFrame({str(index): _escape_formulas(pl.Series([name])) for index, name in enumerate(names)})
        # Without the byte order mark, Excel decodes the file with a legacy code page.
        header.write_csv(file, include_header=False, include_bom=True)
        _write_in_parallel(file, _encode_csv_rows, frames)


def _encode_csv_rows(output: IO[bytes], frame: pl.DataFrame) -> None:
    columns = {column.name: _escape_formulas(_cast_to_spreadsheet_type(column)) for column in frame}
    pl.DataFrame(columns).write_csv(output, include_header=False)


def _escape_formulas(column: pl.Series) -> pl.Series:
    """Prefix an apostrophe, which marks a text in spreadsheets, to each string that starts like a formula."""
    if column.dtype != pl.String:
        return column
    is_formula = column.str.contains(FORMULA_PATTERN)
    if is_formula.any():
        indexes = is_formula.arg_true()
        cells = column.gather(indexes)
        escaped_cells = cells.zip_with(cells.str.contains(SIGNED_NUMBER_PATTERN), FORMULA_ESCAPE + cells)
        column = column.clone().scatter(indexes, escaped_cells)
    return column.set(column == "", None)  # Polars would quote an empty string.


def write_xlsx(
    path: Path,
    names: list[str],
    frames: Iterable[pl.DataFrame],
    untyped_columns: set[str],
    wrapped_columns: Iterable[int] = (),
) -> None:
    """Write a workbook with one sheet.

    Args:
        path: The file to write.
        names: The header.
        frames: The rows, with their columns in the order of `names`.
        untyped_columns: The names of the string columns whose numeric cells are written as numbers.
        wrapped_columns: The indexes of the columns that are wide and wrap their text.
    """
    import xlsxwriter

    if len(names) > MAX_SHEET_COLUMNS:
        raise OutputError(f"a sheet is limited to {MAX_SHEET_COLUMNS:,} columns", hint=_SHEET_LIMIT_HINT)
    with tempfile.TemporaryDirectory() as temporary_directory, path.open("wb") as file:
        workbook = xlsxwriter.Workbook(file, {"constant_memory": True, "tmpdir": temporary_directory})
        sheet = _SheetWriter(workbook, wrapped_columns)
        sheet.append_row(names, [False] * len(names))
        for frame in frames:
            is_untyped = [name in untyped_columns for name in frame.columns]
            for row in zip(*(_cast_to_spreadsheet_type(column).to_list() for column in frame), strict=True):
                sheet.append_row(row, is_untyped)
        try:
            workbook.close()
        except xlsxwriter.exceptions.XlsxFileError as error:
            raise OutputError(f"cannot write the workbook: {error}") from None


class _SheetWriter:
    """Appends rows to a new worksheet with explicitly typed writes, so that no string is interpreted as a formula."""

    def __init__(self, workbook: Any, wrapped_columns: Iterable[int]) -> None:
        self._sheet = workbook.add_worksheet()
        self._row_index = 0
        self._sheet.freeze_panes(1, 0)
        for column in wrapped_columns:
            self._sheet.set_column(column, column, WRAPPED_COLUMN_WIDTH, workbook.add_format({"text_wrap": True}))
        self._format_by_type = {
            cell_type: workbook.add_format({"num_format": number_format})
            for cell_type, number_format in _NUMBER_FORMAT_BY_TYPE.items()
        }

    def append_row(self, cells: Iterable[Any], is_untyped: Sequence[bool]) -> None:
        for column, cell in enumerate(cells):
            if isinstance(cell, str):
                if is_untyped[column] and len(cell) <= MAX_SHEET_DIGITS and _CANONICAL_NUMBER.fullmatch(cell):
                    self._write_number(column, float(cell))
                else:
                    self._write_text(column, cell)
            elif isinstance(cell, bool):
                self._sheet.write_boolean(self._row_index, column, cell)
            elif isinstance(cell, date | time):
                self._write_time(column, cell)
            elif cell is not None:
                self._write_number(column, cell)
        self._row_index += 1

    def _write_time(self, column: int, value: date | time) -> None:
        """Write `value` as ISO 8601 text if it has a time zone or precedes MIN_SHEET_YEAR, which no date cell can."""
        if getattr(value, "tzinfo", None) or (isinstance(value, date) and value.year < MIN_SHEET_YEAR):
            self._write_text(column, value.isoformat())
        else:
            self._sheet.write_datetime(self._row_index, column, value, self._format_by_type[type(value)])

    def _write_number(self, column: int, number: Any) -> None:
        if math.isfinite(number) and (isinstance(number, float) or abs(number) < 10**MAX_SHEET_DIGITS):
            self._sheet.write_number(self._row_index, column, number)
        elif not math.isnan(number):  # As text, a long id keeps all its digits.
            self._write_text(column, str(number))

    def _write_text(self, column: int, text: str) -> None:
        if len(text) > MAX_CELL_LENGTH:
            raise OutputError(
                f"row {self._row_index:,} has a text that exceeds the cell limit of {MAX_CELL_LENGTH:,} characters",
                hint=_SHEET_LIMIT_HINT,
            )
        if text.startswith("<r>"):  # XlsxWriter would treat the unsplit string as its rich-text XML.
            self._sheet.write_rich_string(self._row_index, column, "<", "r", text[2:])
        elif text:
            self._sheet.write_string(self._row_index, column, text)
