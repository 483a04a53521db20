import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moodwire.parsing.parser import MessageParser
from moodwire_worker.record_keys import KeyParser

CONNECT_SCHEMA = '{"type":"struct","fields":[{"type":"int32","field":"id"}]}'


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("007", "007"),
        ("at://did:plc:a/app.bsky.feed.post/1", "at://did:plc:a/app.bsky.feed.post/1"),
        ('"é1"', "é1"),
        ("{not json", "{not json"),
        ('{"review_id": 5}', "5"),
        ('{"tenant": 1, "id": 5}', "5"),
        ('{"review_id": 5, "__dbz__physicalTableIdentifier": "shop.reviews"}', "5"),
        (f'{{"schema": {CONNECT_SCHEMA}, "payload": {{"id": 5}}}}', "5"),
        ('{"schema": {"type": "int64"}, "payload": 5}', "5"),
        (json.dumps({"id": '{"$oid": "5d505646"}'}), "5d505646"),
        ("Struct{id=5}", "5"),
        ('{"product": "a", "user": 2}', '["a",2]'),
        ((5).to_bytes(4), "5"),
        ((1369295243112345600).to_bytes(8), "1369295243112345600"),
        (b"\xff\x00\x01", None),
        ("{}", None),
        ('{"id": null}', None),
        ("x" * 2000, None),
        ("", None),
        (None, None),
    ],
)
def test_key_gives_expected_id(key, expected):
    assert KeyParser(None).parse_key(key.encode() if isinstance(key, str) else key) == expected


def test_structured_key_must_contain_the_id_path_field():
    parser = KeyParser("after.review_id")
    assert parser.parse_key(b'{"id": 1, "review_id": 5}') == "5"
    assert parser.parse_key(b'{"id": 1}') is None
    assert parser.parse_key(b"5") == "5"


@given(st.integers() | st.text().filter(lambda text: not text.startswith(("{", '"'))) | st.floats(-1e20, 1e20))
def test_structured_key_and_message_spell_an_id_equally(post_id):
    (message_id,) = MessageParser().parse_batch([json.dumps({"id": post_id, "text": "fine"}).encode()]).ids
    expected = None if message_id is None else str(message_id)
    assert KeyParser(None).parse_key(json.dumps({"id": post_id}).encode()) == expected


@given(st.binary() | st.sampled_from([b'{"a":' * 10_000, b'{"id":1%s}' % (b"0" * 5000), b'"\\ud800"']))
def test_any_key_gives_an_encodable_id_or_none(key):
    post_id = KeyParser(None).parse_key(key)
    assert post_id is None or post_id.encode()
