"""A message that is sent again with the same id replaces the earlier one in training."""

import json
import time

import pytest

from moodwire.files import ReadOptions
from moodwire_trainer.datasets.loader import DatasetOptions
from moodwire_trainer.workflow import load_training_inputs

ROW_COUNT = 40


def feed_corrections(pipeline, id_key, id_type=int):
    rows = [{id_key: index, "text": f"text {index}", "label": "negative"} for index in range(ROW_COUNT)]
    rows += [row | {id_key: id_type(row[id_key]), "label": "positive"} for row in rows]
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    pipeline.create_topic().run_command("feed", "-", "--input-topic", pipeline.input_topic, input=lines)


def test_feed_sends_messages_of_one_id_to_one_partition_in_order(pipeline):
    feed_corrections(pipeline, "id", str)
    records_by_id = {}
    for record in pipeline.read_records(pipeline.input_topic):
        row = json.loads(record.value())
        records_by_id.setdefault(str(row["id"]), []).append((record.partition(), row["label"]))
    assert len(records_by_id) == ROW_COUNT
    assert {tuple(records) for records in records_by_id.values()} == {
        ((partition, "negative"), (partition, "positive")) for partition in range(4)
    }
    assert (
        load_training_inputs(pipeline.settings, pipeline.input_topic, [], DatasetOptions()).dataset.labels
        == ["positive"] * ROW_COUNT
    )


def test_corrections_apply_with_id_path_unknown_to_feed(pipeline):
    feed_corrections(pipeline, "ticket")
    options = DatasetOptions(read_options=ReadOptions(id="ticket"))
    assert (
        load_training_inputs(pipeline.settings, pipeline.input_topic, [], options).dataset.labels
        == ["positive"] * ROW_COUNT
    )


@pytest.mark.parametrize("partitions", [(0, 1), (1, 0)])
def test_timestamp_ties_are_independent_of_partition_numbers(pipeline, partitions):
    def build_record(partition, text, label, delay_ms=0):
        value = json.dumps({"id": text, "text": text, "label": label})
        return {"value": value, "partition": partition, "timestamp": now_ms + delay_ms}

    now_ms = int(time.time() * 1000)
    first, second = partitions
    pipeline.create_topic(partitions=2).produce(
        [
            build_record(first, "conflict", "negative"),
            build_record(second, "conflict", "positive"),
            build_record(first, "duplicate", "negative"),
            build_record(first, "duplicate", "positive"),
            build_record(second, "duplicate", "positive"),
            {
                "key": "key",
                "value": '{"text": "deleted", "label": "positive"}',
                "partition": first,
                "timestamp": now_ms,
            },
            {"key": "key", "value": None, "partition": second, "timestamp": now_ms},
            build_record(first, "resolved", "negative"),
            build_record(second, "resolved", "neutral"),
            build_record(first, "resolved", "positive", delay_ms=1),
        ]
    )
    rows = load_training_inputs(pipeline.settings, pipeline.input_topic, [], DatasetOptions()).dataset
    assert (rows.texts, rows.labels) == (["duplicate", "resolved"], ["positive", "positive"])
    assert rows.dropped == {
        "tombstone": 1,
        "corrected or deleted later": 4,
        "in conflict with a record of the same timestamp in another partition": 3,
    }
