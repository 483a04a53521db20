import gzip
import json
import os
import re
import subprocess
import sys

import pytest

from moodwire.errors import InputError
from moodwire.files import ReadOptions, input_file, json_reader, read_batches, read_messages
from moodwire.files.input_file import MAX_LINE_BYTES
from moodwire.jit.columns import StringColumn
from moodwire.parsing.parser import MessageParser


def write_and_read(path, content, **options):
    path.write_bytes(content)
    return [message for batch in read_messages(path, **options) for message in batch]


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("chunk_bytes", [1, 5, 1 << 20])
def test_all_lines_are_preserved(tmp_path, monkeypatch, compress, chunk_bytes):
    monkeypatch.setattr(input_file, "CHUNK_BYTES", chunk_bytes)
    lines = [b"[{}]", b'{"text": "a\xe2\x80\xa8b"}', b"", b"{broken \xff", b'{"text": "last"}']
    content = compress(b"\xef\xbb\xbf" + b"\r\n".join(lines))
    assert write_and_read(tmp_path / "a.jsonl.gz", content, encoding="utf-8") == lines


def test_bare_carriage_returns_end_json_lines(tmp_path):
    lines = [b'{"text": "first"}', b'{"text": "last"}']
    assert write_and_read(tmp_path / "a.jsonl", b"\r".join(lines) + b"\r") == lines


def test_large_file_is_parsed_by_compiled_parser_with_equal_results(tmp_path, monkeypatch):
    lines = [json.dumps({"id": index, "ticket": {"remark": f"Fine {index}"}}).encode() for index in range(300)]
    lines[150] = b"{broken"
    (path := tmp_path / "a.jsonl").write_bytes(b"\n".join(lines) + b"\n")
    options = ReadOptions(text=("ticket.remark",))
    (expected,) = (batch.parsed for batch in read_batches(path, options))
    monkeypatch.setattr(json_reader, "MAX_INTERPRETED_MESSAGES", 0)
    (actual,) = (batch.parsed for batch in read_batches(path, options))
    assert isinstance(actual.texts, StringColumn)
    assert (list(actual.texts), list(actual.ids), list(actual.rejections)) == (expected.texts, expected.ids, [150])


def test_raw_text_skips_table_detection(tmp_path):
    assert write_and_read(tmp_path / "a.csv", b"text,id\nhello\n", raw_text=True) == [b"text,id", b"hello"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_documents_yield_their_values(tmp_path, encoding):
    values = [{"id": 2**64, "text": "é"}, {"text": "b"}]
    concatenated = "\n".join(json.dumps(value, indent=2) for value in values)
    for document in (json.dumps(values, ensure_ascii=False), json.dumps(values, indent=2), concatenated):
        assert list(map(json.loads, write_and_read(tmp_path / "a.json", document.encode(encoding)))) == values


def test_nan_and_lone_surrogate_are_repaired(tmp_path):
    document = json.dumps([{"text": "cut \ud83d", "price": float("nan")}]).encode()
    assert json.loads(write_and_read(tmp_path / "a.json", document)[0]) == {"text": "cut \ufffd", "price": None}


def test_pipe_yields_complete_lines_without_blocking(monkeypatch):
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        batches = read_messages("-")
        os.write(write_descriptor, b"1\n2\nhal")
        assert next(batches) == [b"1", b"2"]
        os.write(write_descriptor, b"f")
        os.close(write_descriptor)
        assert list(batches) == [[b"half"]]


def test_lines_are_transcoded_to_utf8(tmp_path):
    line = '{"text": "чай"}'
    assert write_and_read(tmp_path / "a.json", f"{line}\r\n".encode("utf-16")) == [line.encode()]
    assert write_and_read(tmp_path / "a.json", line.encode("koi8-r"), encoding="koi8-r") == [line.encode()]


def test_text_column_is_copied_to_text_key(tmp_path):
    messages = write_and_read(tmp_path / "a.json", b'{"rows": [{"id": 1, "by": {"said": "a"}}]}', text_column="by.said")
    assert MessageParser().parse_batch(messages).texts == ["a"]


POST = {"id": 1, "text": "a"}


@pytest.mark.parametrize(
    ("page", "messages"),
    [
        ({"statuses": [POST, POST], "search_metadata": {"count": 2}}, [POST, POST]),
        ({"message": "OK", "data": [POST], "errors": [{"message": "no"}]}, [POST]),
        ({"kind": "Listing", "data": {"children": [{"kind": "t1", "data": POST}]}}, [{"kind": "t1", "data": POST}]),
        ({"good": [POST], "bad": [POST], "users": [{"id": 2}]}, [POST, POST]),
        ({"message": "OK", "data": {"reviews": [POST]}}, [POST]),
        ({"a": {"b": {"c": {"d": [{"name": "e", "reviews": [POST]}, {"reviews": [POST]}]}}}, "f": [POST]}, [POST] * 3),
        ({"data": {"r1": POST, "r2": POST}}, [POST, POST]),
        ({"reviews": ["a", None], "tags": ["b"]}, [{"reviews": "a"}, None]),
        ({"text": {"0": "a", "1": "b"}}, [{"text": "a"}, {"text": "b"}]),
        (["a", "b"], [{"text": "a"}, {"text": "b"}]),
        ("a", [{"text": "a"}]),
        ({"id": 2, "content": "b", "replies": [POST | {"Replies": [POST]}]}, [{"id": 2, "content": "b"}, POST, POST]),
        ({"id": 2, "content": "", "latestComments": ["a"]}, [{"id": 2, "content": ""}, {"text": "a"}]),
        ({"id": 2, "content": "b", "comments": ["5f3a", "5f3b"], "hashtags": [{"text": "a"}]}, None),
        ({"data": {"text": "b", "entities": {"hashtags": [{"text": "a"}]}}}, None),
        ({"content": ["a", {"type": "bold", "text": "b"}]}, None),
        ({"said": "b", "photos": [{"url": "c"}]}, None),
    ],
)
def test_pages_are_flattened_and_messages_are_not(tmp_path, page, messages):
    content = (json.dumps(page) + "\n").encode() * 2
    assert list(map(json.loads, write_and_read(tmp_path / "a.jsonl", content))) == (messages or [page]) * 2


def test_replies_are_found_after_any_number_of_messages_without(tmp_path, monkeypatch):
    monkeypatch.setattr(input_file, "CHUNK_BYTES", 1000)
    lines = [POST] * 2000 + [POST | {"children": [{"id": 2, "text": "b"}]}]
    messages = write_and_read(tmp_path / "a.jsonl", "\n".join(map(json.dumps, lines)).encode())
    assert MessageParser().parse_batch(messages).texts == ["a"] * 2001 + ["b"]


def test_reddit_thread_is_flattened(tmp_path):
    def build_listing(body, replies):
        comment = {"id": "c1", "created_utc": 1700000000, "body": body, "replies": replies}
        return {"kind": "Listing", "data": {"children": [{"kind": "t1", "data": comment}]}}

    thread = [build_listing("a", build_listing("[deleted]", build_listing("b", "")))]
    parsed = MessageParser().parse_batch(write_and_read(tmp_path / "a.json", json.dumps(thread).encode()))
    assert (parsed.texts, parsed.skips) == (["a", "b"], {1: "deleted"})


@pytest.mark.parametrize(
    "document",
    [
        {"feed": {"entry": [{"by": {"said": "a"}}, {"by": {"said": "b"}}]}},
        {"shops": [{"opinions": [{"said": "a"}]}, {"opinions": [{"said": "b"}]}]},
        {"shop": {"opinions": ["a", "b"]}},
        {"user1": {"said": "a"}, "user2": {"said": "b"}},
        {"said": {"0": "a", "1": "b"}},
        {"said": "a", "replies": [{"said": "b"}]},
    ],
)
def test_suggested_path_reads_every_text(tmp_path, document):
    content = json.dumps(document, indent=1).encode()
    with pytest.raises(InputError, match="among the keys") as error:
        write_and_read(tmp_path / "a.json", content, text_column="absent")
    (path,) = re.findall("'(.*?)'", str(error.value).partition("among the keys")[2])
    assert MessageParser().parse_batch(write_and_read(tmp_path / "a.json", content, text_column=path)).texts == [
        "a",
        "b",
    ]


@pytest.mark.parametrize(
    ("path", "warning"),
    [("replies.0.said", "'replies.0.said' reads one of 2 similar"), ("text", "no text in the lists at 'replies'")],
)
def test_partly_read_file_is_reported(tmp_path, caplog, path, warning):
    content = json.dumps({"text": "a", "replies": [{"said": "b"}, {"said": "c"}]}).encode()
    assert len(write_and_read(tmp_path / "a.json", content, text_column=path)) == 1
    assert warning in caplog.text


def test_retweet_text_comes_from_page_includes(tmp_path):
    retweet = {"id": "2", "text": "RT @a: cut", "referenced_tweets": [{"type": "retweeted", "id": "1"}]}
    page = {"data": [retweet], "includes": {"tweets": [{"id": "1", "text": "whole"}]}}
    parsed = MessageParser().parse_batch(write_and_read(tmp_path / "a.jsonl", json.dumps(page).encode()))
    assert (parsed.ids, parsed.texts) == (["2"], ["whole"])


def test_single_line_page_may_exceed_line_limit(tmp_path):
    page = {"comments": [{"text": "a" * 100_000}] * (MAX_LINE_BYTES // 100_000 + 20)}
    assert len(write_and_read(tmp_path / "a.json", json.dumps(page).encode())) == len(page["comments"])


def test_server_sent_events_are_yielded_without_blocking(monkeypatch):
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        batches = read_messages("-")
        os.write(
            write_descriptor, b':)\nevent: update\ndata: {"id": "1", "spoiler_text": "", "content": "<p>Hi</p>"}\n\n'
        )
        assert MessageParser().parse_batch(next(batches)).texts == ["Hi"]
        os.write(write_descriptor, b":thump\nevent: delete\ndata: 1\n\nevent: filters_changed\r\ndata: undefined\r\n")
        os.close(write_descriptor)
        assert MessageParser().parse_batch([value for batch in batches for value in batch]).skips == {
            0: "deleted",
            1: "notice",
        }


def test_invalid_input_raises_input_error(tmp_path):
    cause_by_content = {
        b"{}\n" + b"x" * (MAX_LINE_BYTES + 1): "line 2 is longer than the limit of 16 MiB",
        b'[{"text": "a"}, {"te': "not valid JSON",
    }
    for content, cause in cause_by_content.items():
        with pytest.raises(InputError, match=cause):
            write_and_read(tmp_path / "a.json", content)
    with pytest.raises(InputError, match="no text at 'body' among the keys 'said'"):
        write_and_read(tmp_path / "a.json", b'{"said": "a"}', text_column="body")


def test_json_lines_and_csv_do_not_require_polars(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n')
    (tmp_path / "a.csv").write_text("text\na\n")
    code = (
        "import sys; sys.modules['polars'] = None; from moodwire.files import read_messages;"
        "print(sum(len(batch) for name in ('a.jsonl', 'a.csv') for batch in read_messages(name)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path).strip() == b"2"
