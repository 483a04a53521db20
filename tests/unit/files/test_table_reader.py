import bz2
import csv
import gzip
import io
import json
import lzma
from datetime import datetime
from unittest import mock

import polars as pl
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st

from moodwire.errors import InputError
from moodwire.files import ReadOptions, input_file, read_batches, read_messages
from moodwire.parsing.parser import MessageParser

ROWS = [["007", "Café, “so” good; really"], ["1369292408224149509", 'A 5" screen\nand "more"'], ["9", "NA"]]
MESSAGES = [{"id": id_, "text": text} for id_, text in ROWS]


def format_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


REFERENCE_CSV = format_csv([["id", "text"], *ROWS])


def read_rows(path, content=None, **options):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [json.loads(message) for batch in read_messages(path, **options) for message in batch]


CONTENT_BY_VARIANT = {
    "clean": REFERENCE_CSV,
    "gzipped": gzip.compress(REFERENCE_CSV.encode()),
    "bzip2": bz2.compress(REFERENCE_CSV[:20].encode()) + bz2.compress(REFERENCE_CSV[20:].encode()),
    "xz": lzma.compress(REFERENCE_CSV.encode()),
    "padded xz": b"".join(
        lzma.compress(chunk.encode()) + bytes(8) for chunk in (REFERENCE_CSV[:20], REFERENCE_CSV[20:])
    ),
    "gzip member per line": b"".join(map(gzip.compress, REFERENCE_CSV.encode().splitlines(keepends=True))),
    "zstd": input_file.zstd.compress(REFERENCE_CSV.encode()),
    "doubled carriage returns": REFERENCE_CSV.replace("\r\n", "\r\r\n"),
    "byte order mark": REFERENCE_CSV.encode("utf-8-sig"),
    "utf-16": REFERENCE_CSV.encode("utf-16"),
    "windows code page": REFERENCE_CSV.encode("cp1252"),
    "old mac line ends": REFERENCE_CSV.replace("\r\n", "\r"),
    "semicolons": "sep=;\n" + format_csv([["id", "text"], *ROWS], delimiter=";"),
    "tabs": format_csv([["id", "text"], *ROWS], delimiter="\t"),
    "titles": 'Reviews\n"Exported, on Monday\n\n' + REFERENCE_CSV,
    "other names": format_csv([["Review ID", " Review Text "], *ROWS], quoting=csv.QUOTE_ALL),
    "empty rows": REFERENCE_CSV.replace("\r\n", ",\r\n  \r\n,,\r\n"),
    "totals": REFERENCE_CSV + "Total,3\r\n",
    "two files joined": format_csv([["id", "text"], ROWS[0], ["id", "text"], *ROWS[1:]]),
}


@pytest.mark.parametrize("variant", CONTENT_BY_VARIANT)
def test_csv_variants_yield_identical_rows(tmp_path, variant):
    rows = read_rows(tmp_path / "a.CSV", CONTENT_BY_VARIANT[variant])
    assert [{key: row[key] for key in ("id", "text")} for row in rows] == MESSAGES


@given(
    st.lists(st.text(st.sampled_from(',;|\t"\n\r\\ aé😍\u2028'), max_size=8).map("x{}".format), min_size=1),
    st.sampled_from(",;|\t"),
)
def test_csv_module_output_round_trips(tmp_path_factory, texts, separator):
    content = format_csv([["text", "id"], *([text, "1"] for text in texts)], delimiter=separator)
    try:
        messages = read_rows(tmp_path_factory.getbasetemp() / "any.csv", content)
    except InputError as error:
        assert separator == "\t" and "is ambiguous" in str(error)
        assert any("\t" in text and "\n" in text for text in texts)
    else:
        assert [message["text"] for message in messages] == texts


@pytest.mark.parametrize("last_row", ["", "4\n"])
def test_tsv_quote_that_may_span_rows_is_rejected(tmp_path, last_row):
    with pytest.raises(InputError, match=r"quote at line 3 is ambiguous.* spans 2 lines"):
        read_rows(tmp_path / "a.tsv", 'id\ttext\n1\tfine\n2\t"Open quote\n3\tclosed here"\n' + last_row)


def test_spaces_are_dropped_only_if_header_has_them(tmp_path):
    rows = '1,  a\n2, "b, c"\n'
    assert [row["text"] for row in read_rows(tmp_path / "a.csv", "id,text\n" + rows)] == ["  a", "b, c"]
    assert [row["text"] for row in read_rows(tmp_path / "a.csv", "id, text\n" + rows)] == ["a", "b, c"]


def test_unbalanced_tsv_quote_does_not_merge_rows(tmp_path):
    texts = ['"Open quote', 'closed here"', '"Hi" she said']
    content = "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts)
    assert [message["text"] for message in read_rows(tmp_path / "a.tsv", content)] == texts


@given(st.lists(st.text(st.sampled_from(',"\n\r aé'), max_size=8).map("x{}".format), min_size=1), st.integers(12, 40))
def test_rows_are_independent_of_chunk_size(tmp_path_factory, texts, chunk_bytes):
    content = format_csv([["text", "id"], *([text, "1"] for text in texts)])
    with mock.patch.object(input_file, "CHUNK_BYTES", chunk_bytes):
        assert [message["text"] for message in read_rows(tmp_path_factory.getbasetemp() / "any.csv", content)] == texts


@pytest.mark.parametrize("codec", [gzip, input_file.zstd, bz2, lzma])
@pytest.mark.parametrize(("chunk_bytes", "compressed_chunk_bytes"), [(7, 1000), (1000, 1), (16, 16)])
def test_decompression_is_independent_of_chunk_sizes(tmp_path, monkeypatch, codec, chunk_bytes, compressed_chunk_bytes):
    monkeypatch.setattr(input_file, "CHUNK_BYTES", chunk_bytes)
    monkeypatch.setattr(input_file, "COMPRESSED_CHUNK_BYTES", compressed_chunk_bytes)
    content = codec.compress(b"text\n" + b"abc\n" * 99) + codec.compress(b"") + codec.compress(b"abc\n" * 100)
    assert read_rows(tmp_path / "a.csv", content) == [{"text": "abc"}] * 199


def test_short_row_warning_has_line_number(tmp_path, caplog):
    assert len(read_rows(tmp_path / "a.csv", 'id,text,stars\n1,"two\nlines",5\n2,Bought it\nawful,1\n')) == 3
    assert "line 4 has 2 fields where the table has 3" in caplog.text


def test_full_width_preamble_is_skipped(tmp_path):
    assert read_rows(tmp_path / "a.csv", "Product,Kettle\nExported,2024-03-05\n" + REFERENCE_CSV) == MESSAGES


@pytest.mark.parametrize(
    "content",
    [
        "id_str,id,user,full_text,extended_tweet,date\n7,8,ann,A &amp; b,{'x': 1},31/01/2024\n1.2E+18,9,bo,c,,\n",
        "id,title,selftext,created_utc\na,Hi,There,1700000000\nb,[deleted],[deleted],1700000000\nTotal,,,2\n",
        "review_id,post_id,text,date,Language\n,5,Hi,45352,en\nr,5,,,\n",
        "comment_id,post_id,body,posted on,created\n,5,Hi,2024-01-01,\n",
        "asin,title,text,other\nB1,Neat,Works,Else\n",
    ],
)
@pytest.mark.parametrize("text_column", [None, "3"])
def test_encoded_messages_parse_like_table_rows(tmp_path, content, text_column):
    path = tmp_path / "a.csv"
    path.write_text(content)
    parsed_messages = MessageParser().parse_batch(
        [value for batch in read_messages(path, text_column=text_column) for value in batch]
    )
    (file_batch,) = read_batches(path, ReadOptions((text_column,) if text_column else ()))
    assert parsed_messages.texts
    for name in ("texts", "ids", "created_at", "languages"):
        assert getattr(parsed_messages, name) == getattr(file_batch.parsed, name)


def test_paths_resolve_nested_parquet_values(tmp_path):
    path = tmp_path / "a.parquet"
    pl.DataFrame({"review": [{"body": "Fine", "tags": ["a"]}, None]}).write_parquet(path)
    (file_batch,) = read_batches(path, ReadOptions(("review.body",), copy=("review.tags.0",)))
    assert (file_batch.parsed.texts, file_batch.parsed.fields) == (["Fine"], [{"review.tags.0": "a"}])
    with pytest.raises(InputError, match="contains lists or objects"):
        read_rows(path)


def test_single_column_keeps_commas(tmp_path):
    assert read_rows(tmp_path / "a.csv", 'text\nwell, fine\n"a, b"\n') == [{"text": "well, fine"}, {"text": "a, b"}]


def test_text_column_is_selected_by_name_or_number(tmp_path):
    path = tmp_path / "a.csv"
    assert read_rows(path, "text,Said,Language\nx,hi,en\n", text_column="said") == [
        {"text": "hi", "lang": "en", "Said": "hi", "Language": "en"}
    ]
    rows = read_rows(path, "7;a, b\n8;c\n", text_column="2")
    assert [(row["text"], row["1"]) for row in rows] == [("a, b", "7"), ("c", "8")]


def test_columns_of_known_format_are_parsed_as_that_format(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("asin,summary,reviewText,overall,unixReviewTime\nB1,Hm,Lovely,5,1400000000\n")
    parsed = MessageParser().parse_batch(next(read_messages(path)))
    assert (parsed.texts, parsed.created_at) == (["Hm\nLovely"], ["2014-05-13T16:53:20Z"])


@pytest.mark.parametrize(
    "dates",
    [
        ("01/03/2024", "14/03/2024"),
        ("3/1/24", "3/14/24"),
        ("01.03.2024 00:00", "14.03.2024 00:00"),
        ("2024/03/01", "2024/03/14"),
        ("1 Mar 2024", "March 14, 2024"),
        ("45352", "45365"),
    ],
)
def test_date_formats_are_parsed(tmp_path, dates):
    messages = read_rows(tmp_path / "a.csv", format_csv([["Date", "text"], *([date, "a"] for date in dates)]))
    assert [message["created_at"] for message in messages] == ["2024-03-01T00:00:00Z", "2024-03-14T00:00:00Z"]


def test_ambiguous_date_is_null_with_warning(tmp_path, caplog):
    assert read_rows(tmp_path / "a.csv", "date,text\n01/02/2024,a\n")[0]["created_at"] is None
    assert "day or the month first" in caplog.text


def test_parquet_rows_keep_their_values(tmp_path):
    columns = {"id": [2**63 - 1], "review": ["Fine"], "date": [datetime(2024, 3, 1)], "tags": [["a"]], "note": [None]}
    pl.DataFrame(columns).write_parquet(tmp_path / "a.parquet")
    parsed = MessageParser().parse_batch(next(read_messages(tmp_path / "a.parquet")))
    assert (parsed.ids, parsed.texts, parsed.created_at) == ([str(2**63 - 1)], ["Fine"], ["2024-03-01T00:00:00Z"])
    assert read_rows(tmp_path / "a.parquet")[0]["tags"] == ["a"]


def test_workbook_sheets_with_same_header_are_concatenated(tmp_path):
    sheets = {
        "Notes": [["Read me"]],
        "Blank": [],
        "May": [["Reviews"], [], ["id", "text"], ROWS[0]],
        "June": [["id", "text"], ROWS[1], [9, "NA"]],
    }
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for row_index, row in enumerate(rows):
                sheet.write_row(row_index, 0, row)
    assert read_rows(tmp_path / "a.xlsx") == MESSAGES


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("a,b\n1,2\n", "no text column among 'a', 'b'.*`text_column`"),
        ("id,text\n1,fine\n2,well, no\n", "line 3 has 3 fields"),
        ('id,text\n1,"cut\n2,off\n', "line 2 is truncated or incorrectly quoted"),
        ("text,Text\na,b\n", "several columns"),
        (gzip.compress(REFERENCE_CSV.encode())[:-9], "gzip data is truncated"),
        (input_file.zstd.compress(REFERENCE_CSV.encode())[:-3], "zstd data is truncated"),
        (lzma.compress(REFERENCE_CSV.encode())[:-30], "xz data is truncated"),
        *[
            (
                codec.compress(REFERENCE_CSV.encode()) + b"?" + codec.compress(b"9,more\n")[1:],
                "data is truncated or corrupt",
            )
            for codec in (gzip, input_file.zstd, bz2, lzma)
        ],
        (b"PAR1 and no more", "not a readable Parquet"),
        (b"PK\x03\x04 and no more", "not a readable workbook"),
    ],
)
def test_errors_include_path_and_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=f"a.csv: .*{cause}"):
        read_rows(tmp_path / "a.csv", content)


@given(st.sampled_from([b"", b"text,date\n", b"text\tid\n", b"\xff\xfe", b"\xef\xbb\xbf", b"[{"]), st.binary())
def test_arbitrary_bytes_yield_messages_or_input_error(tmp_path_factory, prefix, content):
    path = tmp_path_factory.getbasetemp() / "any"
    path.write_bytes(prefix + content)
    try:
        assert all(isinstance(message, bytes) for batch in read_messages(path) for message in batch)
    except InputError as error:
        assert str(error).startswith(str(path))
