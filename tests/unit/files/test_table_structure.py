"""Headers, columns and sheets that are detected by their contents."""

import re
from datetime import date, time
from pathlib import Path

import polars as pl
import pytest
import xlsxwriter

from moodwire.errors import InputError
from moodwire.files import ReadOptions, read_batches, read_messages
from moodwire.parsing.parser import MessageParser

INPUT_DIRECTORY = Path(__file__).parent / "inputs"


def read_posts(path, content=None):
    """Return each text with its time, after checking that a worker parses the same from the fed messages."""
    if content is not None:
        path.write_text(content, "utf-8")
    batches = [batch.parsed for batch in read_batches(path, ReadOptions())]
    fed_batch = MessageParser().parse_batch([message for batch in read_messages(path) for message in batch])
    posts = [post for parsed in batches for post in zip_posts(parsed)]
    assert posts == zip_posts(fed_batch)
    return posts


def zip_posts(parsed):
    return list(zip(parsed.texts, parsed.created_at or [None] * len(parsed.texts), strict=True))


def write_workbook(path, sheets):
    with xlsxwriter.Workbook(path) as workbook:
        format_by_type = {
            date: workbook.add_format({"num_format": "yyyy-mm-dd"}),
            time: workbook.add_format({"num_format": "hh:mm"}),
        }
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for row_index, row in enumerate(rows):
                for column_index, cell in enumerate(row):
                    sheet.write(row_index, column_index, cell, format_by_type.get(type(cell)))
    return path


@pytest.mark.parametrize(
    ("name", "expected", "selection"),
    [
        (
            "survey-header.csv",
            [("The room was filthy", "2025-02-01T10:03:00Z"), ("Wonderful breakfast", "2025-02-02T10:03:00Z")],
            "text from 'Comments'.* time from 'RecordedDate'",
        ),
        (
            "date-and-time.csv",
            [("Love this bank", "2022-03-05T02:10:00Z"), ("Awful bank", "2022-03-05T15:10:00Z")],
            "time from 'date' and 'time'",
        ),
        (
            "time-column-name.csv",
            [("Great video", "2024-09-02T11:57:02Z"), ("Boring video", "2024-10-02T11:57:02Z")],
            "time from 'Updated_Time'",
        ),
        (
            "foreign-header.csv",
            [("Great phone", "2025-01-20T00:00:00Z"), ("Awful phone", "2025-01-21T00:00:00Z")],
            "text from 'comentário', time from 'data'",
        ),
        ("sheets-differ.xlsx", [("Great coffee", None), ("Rude barista", None)], "text from 'review'"),
    ],
)
def test_exports_are_read_and_selection_is_reported(caplog, name, expected, selection):
    assert read_posts(INPUT_DIRECTORY / name) == expected
    assert re.search(selection, caplog.text)


@pytest.mark.parametrize(
    "header",
    [
        "nr,date,stars,text\n",
        'nr,date,stars,text\nNummer,Datum,Sterne,"Ihre\nMeinung"\n',
        "nr,date,stars,text\n,,,Open-Ended Response\n",
        "nr,date,stars,text\n,Date (UTC),,What did you think?\n",
        "Q0,Q1,Q2,Q3\nYour number,When was it?,How many stars?,Tell us more\n",
        "nr,date,stars,text\nNummer,Datum,Sterne,Meinung\n\nnr (int),date (UTC),stars,Open\n",
        "Reviews\nnr,quando,nota,opinião\n",
    ],
)
def test_extra_header_rows_are_not_data(tmp_path, header):
    posts = read_posts(tmp_path / "a.csv", header + "1,2024-03-01,5,Very good\n2,2024-03-02,1,Quite bad\n")
    assert posts == [("Very good", "2024-03-01T00:00:00Z"), ("Quite bad", "2024-03-02T00:00:00Z")]


@pytest.mark.parametrize("first_row", [",,First one", "N/A,n/a,First one", "soon,,First one"])
def test_first_row_with_missing_values_is_data(tmp_path, first_row):
    posts = read_posts(tmp_path / "a.csv", f"date,stars,text\n{first_row}\n2024-03-01,5,Very good\n")
    assert [text for text, _ in posts] == ["First one", "Very good"]


@pytest.mark.parametrize(
    "content",
    [
        "date,time,text\n14/03/2024,3:10 PM,Very good\n",
        "Time,text,Date\n15:10,Very good,45365\n",
        "Day,Time,text\n14 Mar 2024,15:10:00,Very good\n",
        "date,time,text\n2024-03-14 00:00:00,15:10,Very good\n",
        "date,time,text\n2024-03-14T15:10:00Z,09:00,Very good\n",
        "date,time,text\n2024-03-14,16:10:00+01:00,Very good\n",
        "Datum;Uhrzeit;Meinung\n14.03.2024;15:10;Very good\n",
    ],
)
def test_date_is_joined_with_time_of_day(tmp_path, content):
    assert read_posts(tmp_path / "a.csv", content) == [("Very good", "2024-03-14T15:10:00Z")]


def test_typed_columns_are_detected_by_contents(tmp_path):
    row = {"dia": date(2024, 3, 14), "hora": time(15, 10), "opinión": "Very good"}
    pl.DataFrame([row]).write_parquet(tmp_path / "a.parquet")
    write_workbook(tmp_path / "a.xlsx", {"Hoja": [["Informe"], row, row.values()]})
    for name in ("a.parquet", "a.xlsx"):
        assert read_posts(tmp_path / name) == [("Very good", "2024-03-14T15:10:00Z")]


def test_ids_versions_names_and_categories_are_neither_text_nor_time(tmp_path):
    rows = "".join(f"146781036{index},3.10.12,Ann Lee,very happy,It works {index}\n" for index in range(8))
    posts = read_posts(tmp_path / "a.csv", "nr,versão,nome,humor,opinião\n" + rows)
    assert posts == [(f"It works {index}", None) for index in range(8)]


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("Meinung\nSehr gut, danke\nZu teuer, leider\n", ["Sehr gut, danke", "Zu teuer, leider"]),
        ("Name;Meinung\nAnn;Sehr gut, danke\nBo;Zu teuer, leider\n", ["Sehr gut, danke", "Zu teuer, leider"]),
        ("编号,内容\n1,这个水壶很好用\n2,质量太差了\n", ["这个水壶很好用", "质量太差了"]),
        ("nr,tipo,opinião\n1,comment,Muito bom\n2,post,Muito mau\n", ["Muito bom", "Muito mau"]),
    ],
)
def test_prose_column_is_the_text(tmp_path, content, texts):
    assert [text for text, _ in read_posts(tmp_path / "a.csv", content)] == texts


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("nr,pros,cons\n1,Heats fast,Leaks badly\n", "could be the text: 'pros', 'cons'.*`text_column`"),
        ("de,até,opinião\n2024-03-01,2024-03-02,Muito bom\n", "could be the time: 'de', 'até'.*`time_path`"),
        ("Great sound\t1\nKeeps cutting out\t0\n", "no text column"),
        ("Terrible,negative\nKeeps cutting out,negative\nGreat sound,positive\n", "no text column"),
        ("Great sound\nKeeps cutting out\n", "no text column"),
        ("Umfrage\nName,Meinung\nAnn,Sehr gut\nBo,Zu teuer\n", "no text column"),
    ],
)
def test_ambiguous_table_is_rejected(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read_posts(tmp_path / "a.csv", content)


def test_two_date_columns_beside_known_text_are_reported(tmp_path, caplog):
    assert read_posts(tmp_path / "a.csv", "from,to,text\n2024-03-01,2024-03-02,Fine\n") == [("Fine", None)]
    assert "could be the time: 'from', 'to'" in caplog.text


def test_sheets_are_aligned_by_name_and_role(tmp_path, caplog):
    sheets = {
        "Totals": [["Shop", "Reviews"], ["North", 1]],
        "North": [["Review", "Date", "Parking"], ["Great coffee", date(2024, 3, 1), "free"]],
        "South": [["Wait", "created", "Comment", "parking"], [10, date(2024, 3, 2), "Rude barista", "paid"]],
        "Notes": [["Field", "Meaning"], ["Wait", "Minutes in the queue"]],
    }
    path = write_workbook(tmp_path / "a.xlsx", sheets)
    assert read_posts(path) == [("Great coffee", "2024-03-01T00:00:00Z"), ("Rude barista", "2024-03-02T00:00:00Z")]
    fields = [batch.parsed.fields for batch in read_batches(path, ReadOptions(copy=("Parking", "Wait")))]
    assert fields == [[{"Parking": "free"}], [{"Parking": "paid", "Wait": "10"}]]
    assert re.findall("sheet '(.*)' is skipped", caplog.text)[:2] == ["Totals", "Notes"]
