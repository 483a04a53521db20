import io
import json
import sys
from unittest import mock

import chardet
import pytest

from moodwire.errors import ConfigurationError, InputError
from moodwire.files import ReadOptions, charset, input_file, read_batches
from moodwire.text.normalization import normalize_texts

TEXT_BY_ENCODING = {
    "cp1250": "Świetny czajnik, bardzo szybko gotuje wodę i ładnie wygląda",
    "cp1251": "Сломался через неделю, не советую",
    "cp1252": "Wouldn’t recommend the “new” café",
    "cp1253": "Πολύ καλός βραστήρας, τον προτείνω σε όλους",
    "cp932": "とても良いケトルです。すぐにお湯が沸きます。",
    "gbk": "这个水壶很好用，烧水很快，我很喜欢。",
    **dict.fromkeys(["utf-8", "utf-8-sig", "utf-16", "utf-32"], "Très bien 😍"),
    **dict.fromkeys(["utf-16-le", "utf-16-be", "utf-32-le"], "Lovely kettle"),
}
FORMATTERS = {
    "csv": lambda texts: "id,text\n" + "".join(f'1,"{text}"\n' for text in texts),
    "jsonl": lambda texts: "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts),
    "json": lambda texts: json.dumps([{"text": text} for text in texts], ensure_ascii=False),
    "text": lambda texts: "\n".join(texts),
}


@pytest.fixture
def read_texts(tmp_path, monkeypatch):
    monkeypatch.setattr(input_file, "CHUNK_BYTES", 1001)
    monkeypatch.setattr(input_file, "HEAD_BYTES", 1001)

    def write_and_read(content, is_pipe=False, **options):
        (tmp_path / "input").write_bytes(content)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(content))))
        batches = read_batches("-" if is_pipe else tmp_path / "input", ReadOptions(**options))
        return [text for batch in batches for text in batch.parsed.texts]

    return write_and_read


@pytest.mark.parametrize("is_pipe", [False, True])
@pytest.mark.parametrize("file_format", FORMATTERS)
@pytest.mark.parametrize("encoding", TEXT_BY_ENCODING)
def test_encoding_is_detected_once_after_many_ascii_chunks(read_texts, caplog, encoding, file_format, is_pipe):
    texts = ["plain " * 50] * 100 + [TEXT_BY_ENCODING[encoding]] * 3
    content = FORMATTERS[file_format](texts).encode(encoding)
    with mock.patch.object(chardet, "detect", wraps=chardet.detect) as detect:
        assert read_texts(content, is_pipe, input_format="text" if file_format == "text" else "auto") == texts
    assert detect.call_count == 1
    assert ("is read as" in caplog.text) == (not encoding.startswith("utf"))


def test_pipe_chunk_may_end_inside_first_non_ascii_character(read_texts):
    texts = ["a", "b" * 976 + "😍"]
    content = FORMATTERS["jsonl"](texts).encode()
    assert content.index("😍".encode()) == 1000
    assert read_texts(content, is_pipe=True) == texts


def test_explicit_encoding_is_used_and_validated(read_texts):
    assert read_texts("text\nnaïve\n".encode("mac-roman"), encoding="mac-roman") == ["naïve"]
    assert read_texts("\ufefftext\nnaïve\n".encode("utf-16-le"), encoding="utf-16-le") == ["naïve"]
    with pytest.raises(ConfigurationError, match="unknown `encoding` 'base64'"):
        read_texts(b"text\na\n", encoding="base64")


@pytest.mark.parametrize(("encoding", "invalid_row"), [("utf-8", b"1,caf\xe9\n"), ("cp1252", b"1,\x9d\n")])
def test_invalid_byte_after_sample_is_an_error_in_table(read_texts, encoding, invalid_row):
    content = FORMATTERS["csv"]([TEXT_BY_ENCODING["cp1252"]] * 2000).encode(encoding) + invalid_row
    with pytest.raises(InputError, match=f"line 2,002 is not valid {encoding}.*`encoding`"):
        read_texts(content)


def test_invalid_byte_after_sample_rejects_only_its_message(tmp_path):
    content = FORMATTERS["jsonl"](["Très bien"] * 2000).encode() + b'{"text": "caf\xe9"}\n{"text": "last"}\n'
    (tmp_path / "a.jsonl").write_bytes(content)
    (batch,) = read_batches(tmp_path / "a.jsonl", ReadOptions())
    assert (list(batch.parsed.texts), list(batch.parsed.rejections)) == (["Très bien"] * 2000 + ["last"], [2000])


@pytest.mark.parametrize("invalid_text", [b"caf\xe9", b"don\x92t", b"truncated \xf0\x9f"])
@pytest.mark.parametrize("text", sorted(set(TEXT_BY_ENCODING.values())))
def test_invalid_byte_in_sample_warns_and_normalization_restores_other_rows(read_texts, caplog, text, invalid_text):
    content = b"text\n" + invalid_text + f'\n"{text}"'.encode() * 500
    assert list(normalize_texts(read_texts(content)[1:])) == [text] * 500
    assert "it is not valid UTF-8, and is read as" in caplog.text
    with pytest.raises(InputError, match="line 2 is not valid utf-8"):
        read_texts(content, encoding="utf-8")


def test_word_list_is_decoded_like_other_files(tmp_path):
    (tmp_path / "words.txt").write_bytes("café\nnaïve\n".encode("utf-16"))
    assert charset.read_text(tmp_path / "words.txt") == "café\nnaïve\n"
