"""Reposts and deletions in a real worker's output."""

import json

import pytest

from moodwire_schemas.deletion import parse_deletion
from tests.support.registries import MockRegistry, encode_avro
from tests.support.schemas import build_record_schema

USER = {"screen_name": "a"}
TWEET = {"id_str": "1", "user": USER, "text": "I hate Acme"}
RETWEET = {"id_str": "2", "user": USER, "text": "RT @a: I hate Acme", "retweeted_status": TWEET}
TWEET_DELETION = {"delete": {"status": {"id": 1, "id_str": "1", "user_id": 3, "user_id_str": "3"}}}


def read_deletions(pipeline):
    """Return the id, source partition and source offset of each deletion."""
    deletions = []
    for record in pipeline.read_records(pipeline.deletion_topic):
        deletion = parse_deletion(record.value())
        assert record.key().decode() == deletion.id
        assert (deletion.topic, deletion.partition) == (pipeline.input_topic, record.partition())
        assert deletion.timestamp
        deletions.append((deletion.id, deletion.partition, deletion.offset))
    return deletions


@pytest.mark.parametrize("options", [(), ("--at-least-once",)], ids=["transactional", "at-least-once"])
def test_reposts_and_deletions(pipeline, options):
    row = {"id": 7, "text": "Acme is lovely"}
    row_key = '{"id": 7}'
    pipeline.create_topic(partitions=2).produce(
        [
            *({"partition": 0, "value": json.dumps(message)} for message in (TWEET, RETWEET, TWEET_DELETION)),
            {"partition": 0, "key": "plain-key", "value": None},
            {"partition": 0, "value": None},
            {"partition": 0, "key": "author-key", "value": '{"text": "[deleted]"}'},
            {"partition": 1, "key": row_key, "value": json.dumps({"op": "c", "source": {}, "after": row})},
            {"partition": 1, "key": row_key, "value": json.dumps({"op": "d", "source": {}, "before": row})},
            {"partition": 1, "key": row_key, "value": None},
            {"partition": 1, "key": '{"id": 8}', "value": json.dumps({"op": "d", "source": {}, "before": None})},
        ]
    )
    worker = pipeline.start_worker("--subject", "acme", *options).wait_until_handled(10)

    events = pipeline.wait_for_events(3)
    assert [(event["id"], event.get("repost_of")) for event in events] == [("1", None), ("2", "1"), ("7", None)]
    assert read_deletions(pipeline) == [("1", 0, 2), ("plain-key", 0, 3), ("7", 1, 1), ("8", 1, 3)]
    assert pipeline.get_topic_config(pipeline.deletion_topic)["cleanup.policy"] == "compact"
    worker.wait_until(lambda: worker.get_metric("moodwire_subject_events_total") == 2, 10)  # Without the repost.
    outcomes = ("written", "dropped", "no_id")
    assert [worker.get_metric("moodwire_deletions_total", outcome=outcome) for outcome in outcomes] == [4, 0, 2]
    assert "deletions name no post" in worker.log


def test_key_is_the_default_id_only_in_a_compacted_topic(pipeline):
    other_topic = f"{pipeline.input_topic}-other"
    pipeline.create_topic(partitions=1, cleanup_policy="compact").create_topic(other_topic, 1)
    pipeline.create_topic(pipeline.deletion_topic, 1, retention_ms=3_600_000)
    key = '{"product": "a", "user": 2}'
    records = [{"key": key, "value": '{"text": "lovely"}'}, {"key": "k", "value": '{"id": 5, "text": "lovely"}'}]
    pipeline.produce([*records * 100, {"key": key, "value": None}])  # Enough for the compiled parser.
    pipeline.produce(records[:1], other_topic)
    worker = pipeline.start_worker("--input-topic", f"{pipeline.input_topic},{other_topic}").wait_until_handled(202)
    assert {event["id"] for event in pipeline.wait_for_events(201)} == {'["a",2]', "5", f"{other_topic}:0:0"}
    assert read_deletions(pipeline) == [('["a",2]', 0, 200)]
    assert f"Topic {pipeline.deletion_topic} has a shorter retention" in worker.log


def test_tombstone_with_avro_key_gives_a_json_deletion(pipeline):
    key_schema = build_record_schema("Key", review_id="long")
    with MockRegistry() as registry:
        avro_key = registry.add_schema(key_schema) + encode_avro(key_schema, {"review_id": 10_000})
        assert len(avro_key) == 8  # The size of the other key.
        pipeline.create_topic(partitions=1).produce(
            [{"key": avro_key, "value": None}, {"key": (5).to_bytes(8), "value": None}, json.dumps(RETWEET)]
        )
        options = ("--schema-registry-url", registry.url)
        pipeline.start_worker(*options, "--output-format", "avro").wait_until_handled(3)
        assert json.loads(pipeline.run_command("tail", "--until-end", *options).stdout)["repost_of"] == "1"
    assert read_deletions(pipeline) == [("10000", 0, 0), ("5", 0, 1)]


def test_pattern_excludes_deletions_of_pipelines_but_not_of_sources(pipeline):
    prefix = pipeline.input_topic
    other_deletion = '{"id":"9","deleted":true,"topic":"posts","partition":0,"offset":1,"timestamp":5}'
    for topic, value in {
        f"{prefix}.deletions": json.dumps(TWEET_DELETION),
        f"{prefix}-a.dead-letters": None,
        f"{prefix}-a.alerts": '{"text": "complaints are rising"}',
        f"{prefix}-b.deletions": other_deletion,
    }.items():
        pipeline.create_topic(topic, 1).produce([value], topic)
    worker = pipeline.start_worker("--input-pattern", f"{prefix}.*", "--until-end")
    assert worker.wait_for_exit() == 0
    assert [record.key() for record in pipeline.read_records(pipeline.deletion_topic)] == [b"1"]
    assert not pipeline.read_records() + pipeline.read_records(pipeline.dead_letter_topic)
