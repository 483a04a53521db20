"""`score --out`, read back with libraries other than those that wrote it."""

import csv
import json
import os
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import openpyxl
import polars as pl
import pytest

from moodwire.files import input_file, writers
from tests.support.processes import run_command

RESULT_COLUMNS = ["label", "score", "confidence", "model", "reason"]
SUFFIXES = [".csv", ".xlsx", ".parquet", ".jsonl"]


def read_rows(path):
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in path.read_bytes().splitlines()]
    if path.suffix == ".parquet":
        return pl.read_parquet(path).to_dicts()
    if path.suffix == ".csv":
        with path.open(encoding="utf-8-sig", newline="") as file:
            return [{name: cell or None for name, cell in row.items()} for row in csv.DictReader(file)]
    names, *rows = list(openpyxl.load_workbook(path).active.values) or [()]
    return [dict(zip(names, row, strict=True)) for row in rows]


@pytest.fixture
def score_to_file(tmp_path):
    """A function that scores file `name`, after writing `content` to it unless that is None, and returns the rows."""

    def run_score(name, content, suffix, *options):
        if content is not None:
            (tmp_path / name).write_text(content)
        run_command("score", tmp_path / name, "--out", tmp_path / f"out{suffix}", *options)
        return read_rows(tmp_path / f"out{suffix}")

    return run_score


def get_column(rows, name):
    return [row.get(name) for row in rows]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_row_has_event_results_or_a_reason(score_to_file, tmp_path, suffix):
    content = 'id,review,lang\n007,"Lovely,\nkettle",\n\n008,,\nid,review,lang\n009,Awful 😡,\n010,Gut,de\nTotal,4,\n'
    rows = score_to_file("a.csv", content, suffix)
    assert list(rows[0]) == ["id", "review", "lang", *RESULT_COLUMNS]
    assert rows[0]["review"] == "Lovely,\nkettle"
    assert [row["id"] or "" for row in rows] == ["007", "", "008", "id", "009", "010", "Total"]
    assert get_column(rows, "reason") == [None, "empty_row", "empty_text", "header_row", None, None, "total_row"]
    events = [json.loads(line) for line in run_command("score", tmp_path / "a.csv").stdout.splitlines()]
    for row, event in zip([row for row in rows if not row["reason"]], events, strict=True):
        numbers = [row[name] and float(row[name]) for name in ("score", "confidence")]
        assert [row["label"], *numbers, row["model"]] == [event.get(name) for name in RESULT_COLUMNS[:4]]


def test_parquet_types_are_preserved(score_to_file, tmp_path):
    frame = pl.DataFrame(
        {
            "id": pl.Series([2**64 - 1, None], dtype=pl.UInt64),
            "text": pl.Series(["Lovely", None], dtype=pl.Categorical),
            "at": [datetime(2024, 3, 1, 9, tzinfo=UTC), None],
            "price": [Decimal("1.50"), None],
            "tags": [[{"a": 1}], []],
            "raw": [b"\xff", None],
            "took": [timedelta(1), None],
            "share": [float("nan"), float("inf")],
        }
    )
    frame.write_parquet(tmp_path / "a.parquet")
    assert get_column(score_to_file("a.parquet", None, ".parquet"), "label") == ["positive", None]
    written = pl.read_parquet(tmp_path / "out.parquet").drop(RESULT_COLUMNS)
    assert written.equals(frame)
    assert written.schema == frame.schema
    for suffix, tags in ((".csv", '[{"a":1}]'), (".xlsx", '[{"a":1}]'), (".jsonl", [{"a": 1}])):
        row = score_to_file("a.parquet", None, suffix)[0]
        assert (str(row["id"]), row["tags"], float(row["price"])) == (str(2**64 - 1), tags, 1.5)


def test_workbook_types_are_preserved(score_to_file, tmp_path):
    workbook = openpyxl.Workbook()
    rows = [["Lovely", "12", 5, 1.5, True, datetime(2024, 3, 1, 9), 3]]
    rows += [["Awful", "13", 1, 2, False, datetime(2024, 3, 2), "n/a"]]
    for row in [["text", "code", "stars", "price", "seen", "date", "mixed"], *rows]:
        workbook.active.append(row)
    workbook.save(tmp_path / "a.xlsx")
    assert [list(row.values())[:7] for row in score_to_file("a.xlsx", None, ".xlsx")] == rows
    assert [list(row.values())[:6] for row in score_to_file("a.xlsx", None, ".parquet")] == [row[:6] for row in rows]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_late_keys_mixed_types_and_invalid_lines_are_preserved(score_to_file, monkeypatch, suffix):
    monkeypatch.setattr(input_file, "CHUNK_BYTES", 8)
    rows = score_to_file(
        "a.jsonl", '{"id": 1, "text": "Lovely"}\n{cut\n{}\n{"id": "b", "text": "Awful", "Score": 2}\n', suffix
    )
    assert get_column(rows, "moodwire_label") == ["positive", None, None, "negative"]
    assert (str(rows[0]["id"]), rows[3]["id"], str(rows[3]["Score"]), rows[1]["line"]) == ("1", "b", "2", "{cut")
    assert rows[1]["moodwire_reason"].startswith("invalid_json")


def test_text_is_never_written_as_formula(score_to_file, tmp_path):
    texts = ["=1+1", "@ann lovely", "+ good", "-bad", "<r><t>x</t></r>", "http://example.com"]
    content = "text,=sum,n\n" + "".join(f"{text},1234567890123456789,-2.5\n" for text in texts)
    rows = score_to_file("a.csv", content, ".csv")
    assert get_column(rows, "text") == [f"'{text}" for text in texts[:4]] + texts[4:]
    assert (rows[0]["'=sum"], rows[0]["n"]) == ("1234567890123456789", "-2.5")
    rows = score_to_file("a.csv", content, ".xlsx")
    assert (get_column(rows, "text"), rows[0]["=sum"], rows[0]["n"]) == (texts, "1234567890123456789", -2.5)
    assert "f" not in {cell.data_type for row in openpyxl.load_workbook(tmp_path / "out.xlsx").active for cell in row}


@pytest.mark.parametrize("suffix", SUFFIXES[:3])
def test_directory_output_has_union_of_columns(score_to_file, tmp_path, suffix):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.csv").write_text("text,x,x\nLovely,a,b\n")
    pl.DataFrame({"day": [date(2024, 3, 1)], "text": ["Awful"]}).write_parquet(tmp_path / "in/b.parquet")
    rows = score_to_file("in", None, suffix)
    assert list(rows[0]) == ["text", "x", "x_2", "day", *RESULT_COLUMNS, "file"]
    assert [(row["x_2"], row["file"]) for row in rows] == [("b", "a.csv"), (None, "b.parquet")]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(("name", "content"), [("a.csv", "id,text\n"), ("a.jsonl", "")])
def test_empty_input_yields_empty_output(score_to_file, name, content, suffix):
    assert score_to_file(name, content, suffix) == []


@pytest.mark.parametrize(
    ("content", "output_name", "cause"),
    [
        ('id,text\n1,fine\n2,"cut', "out.csv", "incorrectly quoted"),
        (f"text\nfine\n{'a' * 40_000}\n", "out.xlsx", "row 2 has a text that exceeds"),
        ("text\n" + "fine\n" * 4, "out.xlsx", "a sheet is limited to 3 rows"),
        ("text\nfine\n", "out.txt", "must end in"),
    ],
    ids=lambda value: value[:20],
)
def test_failure_preserves_existing_output_and_leaves_no_temporary_file(
    tmp_path, monkeypatch, content, output_name, cause
):
    monkeypatch.setattr(writers, "MAX_SHEET_ROWS", 3)
    (tmp_path / output_name).write_text("old")
    assert cause in run_command("score", "-", "--out", tmp_path / output_name, input=content, expected_status=1).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_input_is_never_overwritten(tmp_path):
    source = tmp_path / "a.csv"
    source.write_text("text\nfine\n")
    (tmp_path / "symlink.csv").symlink_to(source)
    os.link(source, tmp_path / "hard_link.csv")
    for input_path, output_name in (
        (source, "a.csv"),
        (source, "symlink.csv"),
        (source, "hard_link.csv"),
        (tmp_path, "new.csv"),
    ):
        assert "--out" in run_command("score", input_path, "--out", output_name, cwd=tmp_path, expected_status=1).stderr
    assert source.read_text() == "text\nfine\n"


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_binary_cells_are_written_without_loss(score_to_file, tmp_path, suffix):
    cells = [b"\xff\xfe", b"\x00\x01", "café".encode(), b"0xff", None]
    pl.DataFrame({"text": ["Lovely"] * len(cells), "raw": cells}).write_parquet(tmp_path / "a.parquet")
    assert get_column(score_to_file("a.parquet", None, suffix), "raw") == [
        "0xfffe",
        "0x0001",
        "café",
        "0x30786666",
        None,
    ]


def test_binary_ids_stay_distinct(tmp_path):
    pl.DataFrame({"id": [b"\xff", b"\xfe"], "text": [b"Lovely caf\xe9", b"Awful"]}).write_parquet(tmp_path / "a")
    events = [json.loads(line) for line in run_command("score", tmp_path / "a").stdout.splitlines()]
    assert [(event["id"], event["label"]) for event in events] == [("0xff", "positive"), ("0xfe", "negative")]


def test_unrepresentable_xlsx_times_are_iso_text(score_to_file, tmp_path):
    zoned_times = pl.Series([datetime(2024, 3, 1, 9)]).dt.replace_time_zone("Asia/Tokyo")
    pl.DataFrame({"text": ["Lovely"], "at": zoned_times, "born": [date(1850, 1, 2)]}).write_parquet(
        tmp_path / "a.parquet"
    )
    row = score_to_file("a.parquet", None, ".xlsx")[0]
    assert (row["at"], row["born"]) == ("2024-03-01T09:00:00+09:00", "1850-01-02")


def test_mixed_dates_and_zoned_times_keep_utc_offset(score_to_file, tmp_path):
    (tmp_path / "in").mkdir()
    zoned_times = pl.Series([datetime(2024, 3, 1, 9)]).dt.replace_time_zone("Asia/Tokyo")
    pl.DataFrame({"text": ["Lovely"], "at": zoned_times}).write_parquet(tmp_path / "in/a.parquet")
    pl.DataFrame({"text": ["Awful"], "at": [date(2024, 3, 2)]}).write_parquet(tmp_path / "in/b.parquet")
    assert datetime.fromisoformat(score_to_file("in", None, ".csv")[0]["at"]) == zoned_times[0]
