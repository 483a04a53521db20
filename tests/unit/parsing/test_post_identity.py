"""Reposts, edits and deletions, with format detection, with a predicted schema and in the compiled path."""

import json

import pytest

from moodwire.jit.columns import BinaryColumn
from moodwire.parsing.batch_parser import MIN_FAST_PATH_BATCH_SIZE, parse_column
from moodwire.parsing.field_paths import FieldPaths
from moodwire.parsing.parser import MessageParser

STATUS = {"id": 12, "id_str": "12", "user": {}, "text": "Lovely"}
TOOT = {"id": "12", "spoiler_text": "", "content": "<p>Lovely</p>"}
X_RETWEET = {"id": "20", "text": "RT @a: Lov…", "referenced_tweets": [{"type": "retweeted", "id": "12"}]}
X_EDIT = {"id": "12", "text": "Lovely", "edit_history_tweet_ids": ["11", "12"]}
COMMIT = {"operation": "create", "collection": "app.bsky.feed.post", "rkey": "k", "record": {"text": "Lovely"}}
DELETE_COMMIT = {"operation": "delete", "collection": "app.bsky.feed.post", "rkey": "k"}
ROW = {"review_id": 7, "text": "Lovely"}
MONGO_ROW = json.dumps({"_id": {"$oid": "596e"}, "text": "Lovely"})
REDDIT_COMMENT = {"id": "c1", "created_utc": 1700000000, "body": "Lovely"}
REDDIT_SUBMISSION = {"id": "s1", "created_utc": 1700000000, "title": "Kettle", "selftext": "Lovely"}


def build_jetstream_event(commit):
    return {"did": "did:plc:x", "kind": "commit", "commit": commit}


def build_jetstream_frame(commit):
    kind = "network.bsky.jetstream.subscribeEvents#commit"
    return {"$type": "message", "payload": {"$type": kind, "did": "did:plc:x", **commit}}


def iter_parsed_batches(messages, paths=None):
    """Parse `messages`, followed by copies of the first, before and after the parser predicts their schema."""
    values = [json.dumps(message).encode() for message in [*messages, *messages[:1] * MIN_FAST_PATH_BATCH_SIZE]]
    parser = MessageParser(paths=paths)
    yield parser.parse_batch(values)
    yield parser.parse_batch(values)
    yield parse_column(parser, BinaryColumn.from_items(values))


@pytest.mark.parametrize(
    ("message", "post_id", "original_id"),
    [
        (STATUS | {"id_str": "20", "retweeted_status": STATUS | {"id": 1.2e18}}, "20", "12"),
        (STATUS | {"id_str": "20", "retweeted_status": {"id": 12, "text": "Lovely"}}, "20", "12"),
        (STATUS | {"id_str": "20", "quoted_status": STATUS}, "20", None),
        (STATUS | {"edit_history": {"initial_tweet_id": "11"}}, "11", None),
        ({"data": X_RETWEET}, "20", "12"),
        ({"data": X_RETWEET, "includes": {"tweets": [X_EDIT]}}, "20", "11"),
        (X_RETWEET, "20", "12"),
        (X_RETWEET | {"referenced_tweets": [{"type": "quoted", "id": "12"}]}, "20", None),
        ({"data": X_EDIT}, "11", None),
        (X_EDIT, "11", None),
        (TOOT | {"id": "20", "content": "", "reblog": TOOT}, "20", "12"),
        ({"stream": ["public"], "event": "status.update", "payload": json.dumps(TOOT)}, "12", None),
        ({"id": "20", "text": "Lovely", "repost_of": 12}, "20", "12"),
        ({"payload": {"id": "20", "text": "Lovely", "repost_of": "12"}}, "20", "12"),
    ],
)
def test_post_has_id_and_original_id(message, post_id, original_id):
    for batch in iter_parsed_batches([message, {"id": "other", "text": "Awful"}]):
        assert list(batch.ids)[:3] == [post_id, "other", post_id]
        assert (batch.repost_of and batch.repost_of[:3]) == (original_id and [original_id, None, original_id])


@pytest.mark.parametrize(
    ("post", "notice"),
    [
        (STATUS, {"delete": {"status": {"id": 1.2e18, "id_str": "12"}, "timestamp_ms": "1"}}),
        ({"data": {"id": "12", "text": "Lovely"}}, {"data": {"delete": {"tweet": {"id": "12"}, "event_at": "2026"}}}),
        (build_jetstream_event(COMMIT), build_jetstream_event(DELETE_COMMIT)),
        (build_jetstream_frame(COMMIT), build_jetstream_frame(DELETE_COMMIT)),
        (TOOT, {"stream": ["public"], "event": "delete", "payload": "12"}),
        (TOOT, {"event": "delete", "payload": 12}),
        ({"event": "create", "payload": ROW}, {"event": "delete", "payload": {"review_id": 7}}),
        ({"op": "c", "after": ROW}, {"op": "d", "before": ROW | {"text": None}, "after": None}),
        ({"op": "c", "after": ROW}, {"schema": {}, "payload": {"op": "d", "source": {}, "before": {"review_id": 7}}}),
        ({"op": "c", "after": MONGO_ROW}, {"op": "d", "before": MONGO_ROW, "after": None}),
        (ROW | {"__deleted": "false"}, ROW | {"__deleted": "true"}),
        (REDDIT_COMMENT, REDDIT_COMMENT | {"body": "[ Removed by Reddit ]"}),
        (REDDIT_SUBMISSION, {"kind": "t3", "data": REDDIT_SUBMISSION | {"selftext": "[deleted]"}}),
        (ROW, ROW | {"text": "[removed]"}),
        ({"message": json.dumps(STATUS)}, {"message": json.dumps({"delete": {"status": {"id_str": "12"}}})}),
    ],
)
def test_deletion_has_id_of_its_post(post, notice):
    for batch in iter_parsed_batches([post, notice]):
        assert batch.ids[0] is not None
        assert (batch.skips, batch.deletions) == ({1: "deleted"}, {1: (str(batch.ids[0]),)})
    for batch in iter_parsed_batches([notice]):
        assert len(batch.deletions) == MIN_FAST_PATH_BATCH_SIZE + 1


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        ({"op": "t", "source": {}}, "deleted"),
        ({"op": "d", "before": None, "after": None}, "deleted"),
        ({"delete": {"favorite": {"tweet_id": 12}}}, "notice"),
        ({"data": {"tweet_edit": {"tweet": {"id": "12"}}}}, "notice"),
        (build_jetstream_event(DELETE_COMMIT | {"collection": "app.bsky.feed.like"}), "notice"),
    ],
)
def test_notice_without_post_deletes_nothing(message, reason):
    for batch in iter_parsed_batches([message]):
        assert (batch.skips[0], batch.deletions) == (reason, {})


def test_id_path_applies_to_deleted_row():
    row = {"id": 7, "code": "K-1", "said": "Lovely"}
    changes = [{"op": "c", "after": row}, {"op": "d", "before": row, "after": None}]
    changes.append({"op": "d", "before": {"id": 7}, "after": None})
    for batch in iter_parsed_batches(changes, FieldPaths(text=("after.said",), id="after.code")):
        assert (batch.ids[0], batch.skips, batch.deletions) == ("K-1", {1: "deleted", 2: "deleted"}, {1: ("K-1",)})
    for batch in iter_parsed_batches([row, row | {"__deleted": True}], FieldPaths(text=("said",), id="code")):
        assert batch.deletions == {1: ("K-1",)}


def test_json_that_an_author_wrote_cannot_affect_another_post():
    notice = json.dumps({"delete": {"status": {"id_str": "99"}}})
    messages = [STATUS | {"text": notice}, ROW | {"text": '{"id": 99, "text": "Awful"}'}, ROW | {"text": notice}]
    for batch in iter_parsed_batches(messages):
        assert (list(batch.ids)[:2], batch.deletions) == (["12", 7], {2: ("7",)})
