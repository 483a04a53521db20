"""Placeholders, and texts that are not simple strings."""

import json

import pytest

from moodwire.parsing.field_paths import FieldPaths
from moodwire.parsing.nested_text import is_json_object
from moodwire.parsing.normalization import normalize_language
from moodwire.parsing.parser import MessageParser

INNER_MESSAGE = json.dumps({"id": "l1", "text": "Awful", "user": {"description": "happy"}})


def parse_outcome(message, paths=None):
    """Return the text, skip reason or reject reason of `message`, which must not depend on schema prediction."""
    parser = MessageParser(paths=paths)
    first_batch, batch = (parser.parse_batch([json.dumps(message).encode()]) for _ in range(2))
    assert first_batch == batch
    (outcome,) = *batch.texts, *batch.skips.values(), *(rejection.reason for rejection in batch.rejections.values())
    return outcome


@pytest.mark.parametrize("marker", ["None", "null", "NULL", "nan", " N/A\n", "<NA>", r"\N", "#NAME?", "undefined"])
def test_missing_value_marker_is_skipped(marker):
    assert parse_outcome({"text": marker}) == "empty_text"
    assert parse_outcome({"asin": "B0", "title": "Slow", "text": marker}) == "Slow"
    assert MessageParser("text").parse_batch([marker.encode()]).skips == {0: "empty_text"}


@pytest.mark.parametrize("text", ["None.", "none", "nada", "nul", "Nan", "No", "N/A, it broke", "[removed] it, awful"])
def test_short_opinion_is_scored(text):
    assert parse_outcome({"text": text}) == text


@pytest.mark.parametrize(
    ("value", "outcome"),
    [
        (INNER_MESSAGE, "Awful"),
        (" \n" + json.dumps({"message": INNER_MESSAGE}, indent=1), "Awful"),
        (INNER_MESSAGE[:30], "invalid_json"),
        ('{"level": "INFO"}', "unknown_format"),
        ('{"mood": "happy"} is how I feel', '{"mood": "happy"} is how I feel'),
        ("{hugs} lovely", "{hugs} lovely"),
        (["Support at ", {"type": "mention", "text": "@kettleco"}, {"type": "emoji"}], "Support at @kettleco"),
        ([{"type": "p", "children": [{"text": text}]} for text in ("Lovely", "kettle")], "Lovely\nkettle"),
        ([{"id": 1, "text": "Lovely"}, {"id": 2, "text": "Awful"}], "invalid_text"),
        ([{"type": "photo"}], "invalid_text"),
        (["Lovely", "Awful"], "invalid_text"),
        ([], "empty_text"),
        ({"label": "Lovely", "attributes": {"type": "text"}}, "Lovely"),
        ({"label": "positive", "body": "Lovely"}, "Lovely"),
        ({"label": "positive", "said": "Lovely"}, "unknown_format"),
    ],
)
def test_structured_text_is_read_by_alias_and_by_path(value, outcome):
    assert parse_outcome({"message": value}) == outcome
    assert parse_outcome({"log": value}, FieldPaths(text=("log",))) == outcome


def test_strings_are_lines_only_under_singular_key_of_one_post():
    assert parse_outcome({"id": 1, "text": ["Lovely", "kettle"]}) == "Lovely\nkettle"
    assert parse_outcome({"id": [1, 2], "text": ["Lovely", "Awful"]}) == "invalid_text"
    assert parse_outcome({"id": 1, "reviews": ["Lovely", "Awful"]}) == "invalid_text"
    assert parse_outcome({"comments": [{"text": "Lovely"}, {"text": "Awful"}]}) == "invalid_text"


def test_paths_continue_inside_json_string():
    paths = FieldPaths(text=("message.text",), copy=("message.user.description",))
    batch = MessageParser(paths=paths).parse_batch([json.dumps({"message": INNER_MESSAGE}).encode()])
    assert (batch.texts, batch.ids, batch.fields) == (["Awful"], ["l1"], [{"message.user.description": "happy"}])


def test_wrapped_metadata_is_read():
    message = {"text": {"string": "Lovely"}, "id": {"long": 7}, "lang": {"S": "en"}, "date": {"value": "2024-03-05"}}
    batch = MessageParser().parse_batch([json.dumps(message).encode()])
    assert (batch.ids, batch.languages, batch.created_at) == ([7], ["en"], ["2024-03-05T00:00:00Z"])


@pytest.mark.parametrize(
    ("name", "tag"),
    [("english", "en"), ("English (UK)", "en"), ("schinese", "zh-Hans"), ("ESPAÑOL", "es"), ("Elvish", None)],
)
def test_language_name_becomes_tag(name, tag):
    assert normalize_language(name) == tag


def test_every_truncation_of_json_object_is_recognized():
    text = r'{"a": [true, null, 15, {"b": "\ud83d\ude00 \n"}], "c": false}'
    assert all(is_json_object(text[:end]) for end in range(len('{"a":'), len(text) + 1))
    assert not any(map(is_json_object, [text + " and so on", '{"a": so happy today', '{"a": "b" and so on']))
