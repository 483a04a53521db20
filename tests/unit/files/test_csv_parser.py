import csv
import io
import random
import re
from itertools import pairwise

import pytest

from moodwire.files import ReadOptions, csv_reader, input_file, read_batches
from moodwire.files.csv_parser import split_rows
from moodwire.files.csv_reader import CsvSyntaxError

FRAGMENTS = ["a", "é😀", " ", ",", ",", ";", '"', '"', '""', "\n", "\r", "\r\n", "\0"]


def parse_with_csv_module(text):
    """Return the rows, their line offsets, and the kind of syntax error that ended parsing, if any."""
    lines = io.StringIO(text, newline="\n")
    masked_lines = (re.sub(r"\r(?![\r\n]*\Z)", "R", line) for line in lines)
    reader = csv.reader(masked_lines, skipinitialspace=True, strict=True)
    rows = []
    line_offsets = [0]
    try:
        for row in reader:
            rows.append([cell.replace("R", "\r") for cell in row] or [""])
            line_offsets.append(reader.line_num)
    except csv.Error as error:
        return rows, line_offsets, "misquoted" if "expected after" in str(error) else "truncated"
    return rows, line_offsets, None


def test_split_rows_matches_csv_module():
    rng = random.Random(1)
    error_kinds = set()
    for _ in range(20_000):
        text = "".join(rng.choices(FRAGMENTS, k=rng.randrange(14)))
        result = split_rows(text.encode(), ",", skips_spaces=True)
        cells = result.decode_cells()
        rows = [cells[start:end] for start, end in pairwise(result.offsets)]
        is_truncated = result.consumed_bytes < len(text.encode())
        error_kind = "misquoted" if result.is_misquoted else "truncated" if is_truncated else None
        expected = parse_with_csv_module(text)
        assert (rows, result.line_offsets.tolist(), error_kind) == expected, repr(text)
        error_kinds.add(error_kind)
    assert len(error_kinds) == 3


def test_long_carriage_return_run_is_text():
    assert split_rows(b"\r" * 3_000_000 + b"a\n", ",").decode_cells() == ["\r" * 3_000_000 + "a"]


def test_quoted_cells_and_line_numbers_span_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(input_file, "CHUNK_BYTES", 50)
    monkeypatch.setattr(csv_reader, "MAX_LINE_BYTES", 1000)
    rows = "id,text\n" + ('7,"' + 'a ""b"",\n' * 20 + '"\n') * 30
    path = tmp_path / "rows.csv"
    path.write_text(rows)
    texts = [text for batch in read_batches(path, ReadOptions()) for text in batch.parsed.texts]
    assert texts == ['a "b",\n' * 20] * 30
    for invalid_row, cause in (
        ('30,"a"b\n', "continues after"),
        ('30,"a\n', "never"),
        ('30,"' + "a\n" * 600, "within"),
    ):
        path.write_text(rows + invalid_row)
        with pytest.raises(CsvSyntaxError, match=f"line 632 .*{cause}"):
            list(read_batches(path, ReadOptions()))
