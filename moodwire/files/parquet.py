"""Reads Parquet files as tables. It requires the `train` extra."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import polars as pl

from moodwire.errors import InputError
from moodwire.files.cell_encoding import format_binary
from moodwire.files.input_file import InputFile
from moodwire.files.table import Table, TableBlock

BLOCK_ROWS = 16_384


def read_parquet(file: InputFile) -> Table:
    """Open `file` as a table whose columns are Polars series."""
    lazy_frame = pl.scan_parquet(file.get_seekable_path(), glob=False, hive_partitioning=False)
    with _translate_polars_errors():
        schema = lazy_frame.collect_schema()
        row_count = lazy_frame.select(pl.len()).collect().item()

    def iter_blocks() -> Iterator[TableBlock]:
        read_count = 0
        with _translate_polars_errors():
            for frame in lazy_frame.collect_batches(chunk_size=BLOCK_ROWS) if row_count else ():
                read_count += len(frame)
                file.progress = read_count / row_count
                yield TableBlock(frame.get_columns())  # type: ignore[arg-type]

    return Table(
        column_names=schema.names(),
        iter_blocks=iter_blocks,
        format_column=_format_column,
        binary_columns=frozenset(index for index, dtype in enumerate(schema.dtypes()) if dtype == pl.Binary),
    )


def _format_column(column: pl.Series) -> list[Any]:
    if column.dtype.is_nested():
        return column.to_list()
    if column.dtype == pl.Binary:
        return [format_binary(cell or b"") for cell in column]
    if column.dtype.is_float():  # pandas stores an integer column as floats if it has a missing value.
        return column.fill_nan(None).cast(pl.String).str.strip_suffix(".0").fill_null("").to_list()
    strings = column.dt.to_string() if column.dtype.is_temporal() else column.cast(pl.String)
    return strings.fill_null("").to_list()


@contextmanager
def _translate_polars_errors() -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise InputError(f"not a readable Parquet file ({str(error).splitlines()[0]})") from error
