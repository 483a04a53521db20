"""`decode_batch` is compared with `decode_event` and `decode_deletion`, applied to one value at a time."""

import json
import random

import msgspec
import pytest

from moodwire.events import EventView, decode_deletion, decode_event
from moodwire.jit.columns import BinaryColumn
from moodwire.summary.event_columns import concatenate_values, decode_batch
from moodwire.summary.event_scanner import ScannedEvents
from moodwire_schemas.labels import LABELS

KEYS = EventView.__struct_fields__
SCALAR_KEYS = [key for key in KEYS if key not in ("subjects", "fields")]
UNUSUAL_JSON_VALUES = [
    *("null", "true", '""', '"negative"', '"Negative"', r'"neg\u0061tive"', r'"\ud800"', '"0.5"', '".5"', "{}", "[]"),
    *("0", "-0", "-0.0", "1", "-1", "1.0", "1.0001", "-1.5", "12.5", "1e-5", "1.5e1", "1e999", "0.12345678901234567"),
    *("01", "1.", str(2**32 - 1), str(2**32), str(2**62), str(2**62 + 1), str(2**64), "[1]", "[0.5]", '[{"name":"a"}]'),
    "[" * 70 + "]" * 70,
]


def generate_event(rng):
    def generate_text():
        return "".join(rng.choices('ab é😀"\\\n\0', k=rng.randrange(40)))

    def generate_score():
        return round(rng.uniform(-1, 1), rng.randrange(1, 4))

    optional_values = {
        **{key: generate_text() for key in ("created_at", "lang", "text", "repost_of", "topic", "ignored")},
        **{key: rng.randrange(10 ** rng.randrange(19)) for key in ("partition", "offset", "timestamp")},
        "score": generate_score(),
        "confidence": round(rng.uniform(0.1, 1), 13),
        "subjects": [{"name": generate_text(), "label": rng.choice(LABELS), "score": generate_score()}],
        "fields": {"id": [generate_text(), {"label": 1.5}]},
        "reposts": rng.randrange(1000),
    }
    items = [("id", generate_text()), ("label", rng.choice(LABELS)), ("model", "m")]
    items += rng.sample(list(optional_values.items()), rng.randrange(len(optional_values) + 1))
    rng.shuffle(items)
    return dict(items)


def encode_event(event, rng):
    return json.dumps(event, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1])).encode()


def assert_batch_matches_reference(values):
    batch = decode_batch(concatenate_values([BinaryColumn.from_items(values)]), [*KEYS, "json"])
    records = [record for value in values if (record := decode_event(value) or decode_deletion(value))]
    events = [record for record in records if isinstance(record, EventView)]
    expected_rows = [{key: getattr(event, key) for key in SCALAR_KEYS} for event in events]
    assert repr(batch.columns.select(SCALAR_KEYS).to_dicts()) == repr(expected_rows), values  # -0.0 is not 0.0.
    lines = b"\n".join(batch.columns["json"]).splitlines()
    assert list(map(decode_event, lines)) == [msgspec.structs.replace(event, reposts=0) for event in events]
    assert batch.subjects == [event.subjects for event in events]
    assert batch.fields == [event.fields for event in events]
    assert batch.event_values.to_list() == list(filter(decode_event, values))
    assert batch.deletions == [record for record in records if not isinstance(record, EventView)]
    assert [records[index] for index in batch.deletion_indexes] == batch.deletions
    assert batch.invalid_count == len(list(filter(None, values))) - len(records)


def test_scanner_accepts_ordinary_events():
    rng = random.Random(0)
    values = [encode_event(generate_event(rng), rng) for _ in range(500)]
    assert ScannedEvents(BinaryColumn.from_items(values)).is_accepted.all()
    assert_batch_matches_reference(values)


@pytest.mark.parametrize("key", KEYS)
def test_unusual_values_match_reference(key):
    event = {"id": "1", "label": "neutral", "model": "m"}
    for json_value in UNUSUAL_JSON_VALUES:
        value = msgspec.json.encode(event | {key: msgspec.Raw(json_value)})
        repeated_key = value[:-1] + f',"{key}":null}}'.encode()
        for values in ([value], [repeated_key]):
            assert_batch_matches_reference([*values, msgspec.json.encode(event)])


def test_corrupted_events_and_deletions_match_reference():
    rng = random.Random(1)
    for _ in range(150):
        values = [encode_event(generate_event(rng), rng) for _ in range(5)]
        for index in range(3):
            offset = rng.randrange(len(values[index]) + 1)
            replacement = rng.choice([b"", *(bytes([byte]) for byte in b'{}[]",:\\ 0.-e\x00\xff')])
            values[index] = values[index][:offset] + replacement + values[index][offset + rng.choice([0, 1, 1, 999]) :]
        values += rng.choices([b"", b"{}", b'{"id":"1","deleted":true}', b'{"id":"2","deleted":true}'], k=3)
        rng.shuffle(values)
        assert_batch_matches_reference(values)
