"""Columnar parsing, scoring and encoding, compared with per-message references."""

import json

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from moodwire.inference.event_encoder import SourcePositions, encode_events
from moodwire.inference.scoring import score_parsed_batch
from moodwire.jit.columns import BinaryColumn
from moodwire.model import artifact
from moodwire.parsing.batch_parser import get_text_rows, parse_column
from moodwire.parsing.field_paths import FieldPaths
from moodwire.parsing.parser import MessageParser
from moodwire_schemas.event import parse_event
from tests.support.processes import run_command

MODEL = artifact.load_artifact("starter-linear")

messages = st.fixed_dictionaries(
    {"text": st.text() | st.sampled_from(["I love it", 'awful\n"stuff" :('])},
    optional={
        "id": st.text() | st.integers(-(2**70), 2**70) | st.sampled_from(["null", None]),
        "lang": st.sampled_from(["en", "de"]),
        "created_at": st.sampled_from(["2024-01-02T03:04:05Z", 1700000000, "soon"]),
        "extra": st.recursive(st.none() | st.text(), lambda inner: st.lists(inner, max_size=2)),
    },
).map(lambda message: json.dumps(message, ensure_ascii=False).encode())
messages_needing_validation = st.builds(
    lambda prefix, member_value: prefix + b'{"text": "fine", "x": %s}' % member_value,
    st.sampled_from([b"", b"\xef\xbb\xbf", b"\0\0\0\0\xf1"]),
    st.sampled_from([b'"\xff"', b'"%s"' % (b"x" * 300), *(b"[" * n + b"]" * n for n in (127, 128, 2**16))]),
)
values = st.lists(messages | messages_needing_validation | st.binary() | st.none(), max_size=12)


@given(values, st.sampled_from([300, 2**20]))
def test_selective_validation_matches_full_validation(batch, max_bytes):
    expected = MessageParser(max_bytes=max_bytes).parse_batch(batch)
    assert parse_column(MessageParser(max_bytes=max_bytes), BinaryColumn.from_items(batch)) == expected


@given(values, st.booleans(), st.integers(0, 2**63 - 20), st.integers(-1, 2**63 - 1))
def test_events_contain_parsed_fields_and_predictions(batch, include_text, first_offset, timestamp):
    parsed = MessageParser(paths=FieldPaths(copy=("extra",))).parse_batch(batch)
    count = len(batch)
    topic_partitions = [("a" * 249, 2**31 - 1), ("b", 0)]
    positions = SourcePositions(
        topic_partitions=topic_partitions,
        partition_indexes=np.arange(count) % 2,
        offsets=first_offset + np.arange(count),
        timestamps=np.full(count, timestamp),
    )
    rows = get_text_rows(parsed)
    events = encode_events(parsed, score_parsed_batch(parsed, MODEL), positions.take_rows(rows), include_text)
    assert sorted([*rows, *parsed.skips, *parsed.rejections]) == list(range(count))
    for index, (row, line) in enumerate(zip(rows.tolist(), events.to_list(), strict=True)):
        message_id, lang, created_at, fields = (
            column and column[index] for column in (parsed.ids, parsed.languages, parsed.created_at, parsed.fields)
        )
        topic, partition = topic_partitions[row % 2]
        prediction = MODEL.score(parsed.texts[index], lang)
        expected = {
            "id": f"{topic}:{partition}:{first_offset + row}" if message_id is None else str(message_id),
            "label": prediction.label,
            "score": prediction.score and round(prediction.score, 4),
            "confidence": prediction.confidence and round(prediction.confidence, 4),
            "model": MODEL.version,
            "created_at": created_at,
            "lang": lang,
            "fields": fields,
            "text": parsed.texts[index] if include_text else None,
            "topic": topic,
            "partition": partition,
            "offset": first_offset + row,
            "timestamp": timestamp if timestamp >= 0 else None,
        }
        assert json.loads(line) == {name: value for name, value in expected.items() if value is not None}
        assert parse_event(line).id == expected["id"]


def test_post_is_labelled_if_any_language_tag_is_supported():
    tags = [["nl", "en"], "eng", "en_US", ["nl", "sv"], "nld", ["und", "nl"]]
    values = [json.dumps({"text": "I love it", "lang": tag}) for tag in tags]
    commit = {"operation": "create", "collection": "app.bsky.feed.post", "record": {"text": "great", "langs": tags[0]}}
    values.append(json.dumps({"did": "did:plc:a", "kind": "commit", "commit": commit}))
    events = [json.loads(line) for line in run_command("score", "-", input="\n".join(values)).stdout.splitlines()]
    assert [event["label"] for event in events] == ["positive"] * 3 + ["unknown"] * 3 + ["positive"]
    assert [event["lang"] for event in events] == ["nl", "eng", "en_US", "nl", "nld", "und", "nl"]
