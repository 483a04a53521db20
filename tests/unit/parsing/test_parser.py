import inspect
import json
import sys
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import payloads
from moodwire.parsing.field_paths import FieldPaths
from moodwire.parsing.format_detection import FormatDetector
from moodwire.parsing.framing import MAX_DEPTH
from moodwire.parsing.parser import MessageParser
from moodwire_schemas.messages import MAX_MESSAGE_BYTES, REJECT_REASONS, SKIP_REASONS

INPUT_DIRECTORY = Path(__file__).parents[1] / "files" / "inputs"
CASES = [json.loads(line)["value"] for line in (Path(__file__).parent / "cases.jsonl").read_bytes().splitlines()]
OBJECTS = [case for case in CASES if isinstance(case, dict)]
OBJECTS += [json.loads(line)["value"] for line in (INPUT_DIRECTORY / "messages.jsonl").read_bytes().splitlines()]
OBJECTS += [{"content": "a", "reviewId": "r", "at": 1700000000}, {"Text": "b", "date": "2024-01-02", "tweet_id": 1}]
EXTRA_KEYS = {"op", "after", "label", "comment", "_id", "language", 'a"b', "selftext", "stars", "rating"}
EXTRA_KEYS |= {"before", "repost_of", "value", "edit_history"}
KEYS = st.sampled_from(sorted({key for case in OBJECTS for key in case} | EXTRA_KEYS))
JSON_SCALARS = st.sampled_from(
    [None, True, 0, 1.5, 10**30, float("nan"), "", " ", "en", "a\ud83d", "2021-03-09T14:22:05Z"]
) | st.sampled_from(["[deleted]", "N/A", '{"id": 3, "text": "Inner"}', '{"text": "Cut'])
JSON_VALUES = st.recursive(
    JSON_SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3)
)
MESSAGES = st.builds(
    lambda case, overrides: json.dumps(case | overrides).encode(),
    st.sampled_from([{}, *OBJECTS]),
    st.dictionaries(KEYS, JSON_VALUES, max_size=2),
)
CORRUPTED_MESSAGES = st.builds(
    lambda value, offset, noise: value[:offset] + noise + value[offset:], MESSAGES, st.integers(0, 300), st.binary()
)
PARSER_OPTIONS = [
    {},
    {"labelled": True},
    {"input_format": "text"},
    {"input_format": "mastodon"},
    {"paths": FieldPaths(text=("data.text", "title"), id="user.id", time="date", copy=("asin", "data", "images.0"))},
]


def list_rows(batch, value_count):
    columns = (batch.ids, batch.created_at, batch.languages, batch.fields, batch.labels, batch.ratings)
    null_column = [None] * len(batch.texts)
    scored_rows = list(zip(batch.texts, *(column or null_column for column in columns), strict=True))
    assert {batch.skips[index] for index in batch.deletions} <= {"deleted"}
    assert len(scored_rows) + len(batch.skips) + len(batch.rejections) == value_count
    return [batch.skips.get(index) or batch.rejections.get(index) or scored_rows.pop(0) for index in range(value_count)]


def parse_value(value, **options):
    return MessageParser(**options).parse_batch([value if isinstance(value, bytes) else json.dumps(value).encode()])


def build_nested_message(depth):
    return b'{"text":"ok","a":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


@settings(max_examples=200)
@given(st.lists(MESSAGES | CORRUPTED_MESSAGES | st.binary() | st.none(), max_size=6), st.sampled_from(PARSER_OPTIONS))
def test_outcome_is_independent_of_batch(values, options):
    parser = MessageParser(**options)
    batch = parser.parse_batch(values)
    batch_rows = list_rows(batch, len(values))
    msgspec.json.encode(batch)  # Fails on a lone surrogate.
    assert set(batch.skips.values()) <= set(SKIP_REASONS)
    assert {rejection.reason for rejection in batch.rejections.values()} <= set(REJECT_REASONS)
    for value, row in zip(values, batch_rows, strict=True):
        for _ in ("detected schema", "predicted schema"):
            assert list_rows(parser.parse_batch([value]), 1) == [row]


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (b'{"text":"secret', "invalid_json"),
        (b'{"text":"secret","unread":"\xff"}', "invalid_utf8"),
        ('{"text":"secret"}'.encode("utf-16"), "invalid_utf8"),
        (b'{"text":["secret"]}', "invalid_text"),
        (b'{"limit":{},"secret":1}', "unknown_format"),
        (b"\0\0\0\0\x07\x0csecret", "avro_or_protobuf"),
        (b'{"payload":' * 9 + b"{}" + b"}" * 9, "too_deep"),
        (build_nested_message(MAX_DEPTH + 1), "too_deep"),
        (b"[" * MAX_MESSAGE_BYTES, "too_deep"),
        (b'{"text":"%s"}' % (b"a" * MAX_MESSAGE_BYTES), "too_large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rejection_has_reason_and_no_message_content(value, reason):
    rejection = parse_value(value).rejections[0]
    assert rejection.reason == reason
    assert "secret" not in rejection.detail


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (b'\xef\xbb\xbf{"text":"ok"}', "ok"),
        (b'\0\0\0\x01\xff{"text":"ok"}', "ok"),
        (rb'{"text":"cut \ud83d"}', "cut \ufffd"),
        (rb'{"text":"\ud83d \ud83d\ude00 \ude00 \\ud83d"}', "\ufffd 😀 \ufffd \\ud83d"),
        (b'{"text":"a NaN","id":1e999,"lang":NaN,"created_at":{}}', "a NaN"),
        ({"text": "[" * 999}, "[" * 999),
        ({"text": "a &amp; b", "warning": {}, "title": "t", "data": 1, "payload": 1}, "a &amp; b"),
        ({"spoiler_text": "", "content": "<a" * 200_000}, "<a" * 200_000),
    ],
    ids=lambda _: "",
)
def test_nonstandard_json_is_accepted(value, text):
    assert parse_value(value).texts == [text]


@pytest.mark.parametrize(
    "time",
    [
        *("2021-03-09T15:22:05+01:00", "2021-03-09 14:22:05", "Tue, 09 Mar 2021 14:22:05 GMT", 1615299725000),
        *("Tue Mar 09 06:22:05 PST 2021", "Tue Mar 09 2021 15:22:05 GMT+0100 (CET)", "March 9, 2021 at 2:22:05 p.m."),
        *("2021/03/09 09:22:05 -05:00", "2021-03-09t14:22:05z", "2021-03-09 14:22:05 UTC"),
    ],
)
def test_times_are_normalized_to_utc(time):
    assert parse_value({"text": "ok", "created_at": time}).created_at == ["2021-03-09T14:22:05Z"]


@pytest.mark.parametrize("date", ["2024-01-31", "2024/01/31", "31 Jan 2024", "January 31, 2024", "31-Jan-2024"])
def test_only_unambiguous_dates_are_parsed(date):
    assert parse_value({"text": "ok", "created_at": date}).created_at == ["2024-01-31T00:00:00Z"]
    assert parse_value({"text": "ok", "created_at": "01/02/2024"}).created_at is None


@pytest.mark.parametrize("time", ["March 2024", "14:22", "Monday", "4 days ago", "7", "9 Mar 2021 14:22 XYZ", "1e999"])
def test_incomplete_time_is_dropped(time):
    assert parse_value({"text": "ok", "created_at": time}).created_at is None


def test_invalid_metadata_is_dropped_and_large_id_retained():
    batch = parse_value({"text": "ok", "id": 2**64 - 1, "lang": 5, "created_at": "2021-02-30T00:00:00Z"})
    assert (batch.ids, batch.languages, batch.created_at) == ([2**64 - 1], None, None)
    assert parse_value({"text": "ok", "id": True}).ids == [None]


def test_max_depth_is_accepted_near_recursion_limit():
    parser = MessageParser()

    def parse_at_depth(frame_count):
        return parse_at_depth(frame_count - 1) if frame_count else parser.parse_batch([build_nested_message(MAX_DEPTH)])

    assert parse_at_depth(sys.getrecursionlimit() - len(inspect.stack(0)) - 80).texts == ["ok"]


def test_paths_select_fields():
    paths = FieldPaths(text=("a.title", "a.parts.0"), id="a.key", language="l", copy=(r"x\.y", "absent"))
    batch = parse_value({"a": {"title": "Hi", "parts": ["there"], "key": 4}, "l": "de", "x.y": [1]}, paths=paths)
    assert list_rows(batch, 1) == [("Hi\nthere", 4, None, "de", {r"x\.y": [1]}, None, None)]
    assert "a.title" in parse_value({"text": "elsewhere"}, paths=paths).rejections[0].detail


def test_copy_paths_and_labels_with_detected_format():
    review = {"asin": "B0", "summary": "Five Stars", "reviewText": "Cosy", "overall": 5}
    batch = parse_value(review, paths=FieldPaths(copy=("asin",)))
    assert (batch.texts, batch.fields) == (["Five Stars\nCosy"], [{"asin": "B0"}])
    batch = parse_value(review, labelled=True)
    assert (batch.texts, batch.ratings) == (["Cosy"], [5.0])


@pytest.mark.parametrize(
    "message",
    [
        {"reviewId": 7, "replyContent": "no", "content": "ok", "at": "2024-03-05", "Reviewer Language": "en"},
        {"cid": 7, "text": "ok", "time": "4 days ago", "time_parsed": 1709596800, "language": "en", "user_id": 1},
        {"review_id": 7, "text": "ok", "timestamp": 1709596800, "language": "en"},
        {"id": 7, "name": "Ann", "review": "ok", "date": "2024-03-05", "language": "en"},
        {"id": 7, "review": {"Body": "ok", "lang": "en"}, "date": "5 March 2024"},
        {"op": "c", "after": {"comment_id": 7, "comment": "ok", "posted_on": "2024-03-05", "lang": "en"}},
        {"$type": "mine", "payload": {"id": 7, "text": "ok", "created_at": "2024-03-05", "lang": "en"}},
        {"id": 7, "data": [1], "message": "ok", "timestamp": 1709596800000, "lang": "en", "__deleted": "false"},
    ],
)
def test_field_aliases_are_detected(message):
    assert list_rows(parse_value(message), 1) == [("ok", 7, "2024-03-05T00:00:00Z", "en", None, None, None)]


def test_predicted_schema_includes_optional_keys(monkeypatch):
    optional_fields = [{}, {}, {"language": "en"}, {"votes": 3}, {"date": "2024-03-05", "votes": 1}]
    values = [json.dumps({"reviewId": 1, "content": "ok", **fields}).encode() for fields in optional_fields]
    parser = MessageParser()
    first_batch = parser.parse_batch(values)
    monkeypatch.delattr(FormatDetector, "decode_message")
    assert parser.parse_batch(values) == first_batch


@pytest.mark.parametrize(
    ("message", "outcome"),
    [
        ({"asin": 1, "text": "ok", "__deleted": "true"}, "deleted"),
        ({"op": "m", "source": {}, "message": {"content": "AAEC"}}, "notice"),
        ({"text": None}, "empty_text"),
        ({"created_utc": 1, "title": "Fish &amp; chips", "selftext": ""}, "Fish & chips"),
        ({"created_utc": 1, "title": "[deleted by user]", "selftext": ""}, "deleted"),
        ({"asin": "B", "title": "Hi", "text": "[[VIDEOID:6f1a]]ok"}, "Hi\nok"),
        ({"spoiler_text": "", "content": '<p class="quote-inline">RE: <a>link</a></p><p>ok</p>'}, "ok"),
        ({"schema": {"type": "bytes"}, "payload": "AAEC"}, "invalid_json"),
        ({"specversion": "1.0", "data_base64": "/w=="}, "invalid_utf8"),
        ({"specversion": "1.0", "datacontenttype": "text/xml", "data": "<a/>"}, "invalid_json"),
    ],
)
def test_format_edge_cases(message, outcome):
    batch = parse_value(message)
    reject_reasons = [rejection.reason for rejection in batch.rejections.values()]
    assert [*batch.texts, *batch.skips.values(), *reject_reasons] == [outcome]


def test_text_paths_skip_deleted_rows_and_unchanged_columns():
    paths = FieldPaths(text=("title", "said"))
    assert parse_value({"title": "a", "said": "__debezium_unavailable_value"}, paths=paths).skips == {0: "unchanged"}
    assert parse_value({"title": "a", "__deleted": "true"}, paths=paths).skips == {0: "deleted"}


def test_invalid_options_raise():
    with pytest.raises(ValueError, match="no input format 'avro'"):
        MessageParser("avro")
    with pytest.raises(ValueError, match="not a path"):
        FieldPaths(text=("a..b",))


def test_benchmark_payloads_have_expected_outcomes():
    text = "Fish & chips 😀 " * 12
    for build_message in (payloads.build_plain_message, payloads.build_twitter_status, payloads.build_jetstream_post):
        assert MessageParser().parse_batch([build_message(index, text) for index in range(3)]).texts == [text] * 3
    invalid_values = [payloads.build_invalid_message(index, text) for index in range(7)]
    assert len(MessageParser().parse_batch(invalid_values).rejections) == 7
