"""The options --start-from and --until-end."""

import time
from datetime import UTC, datetime

import pytest

from tests.support.pipeline import generate_messages

HOUR_MS = 3_600_000


@pytest.mark.parametrize("start_format", ["age", "timestamp"])
def test_backfill_labels_time_range_once_and_exits(pipeline, start_format):
    now_ms = int(time.time() * 1000)
    records = [
        {"value": value, "timestamp": now_ms - (10 - index // 10) * HOUR_MS, "partition": index % 2}
        for index, value in enumerate(generate_messages(100))
    ]
    pipeline.create_topic(partitions=3).produce(
        [{"value": b"old", "timestamp": now_ms - 20 * HOUR_MS, "partition": 2}, *records]
    )
    start_from = (
        "3.5h" if start_format == "age" else datetime.fromtimestamp((now_ms - 3 * HOUR_MS) / 1000, UTC).isoformat()
    )
    for _ in range(2):
        worker = pipeline.start_worker("--start-from", start_from, "--until-end")
        assert worker.wait_for_exit() == 0
        assert "are labelled" in worker.log
        assert pipeline.wait_for_event_ids(30) == list(range(70, 100))
        assert not pipeline.read_records(pipeline.dead_letter_topic)
    assert "not from --start-from" in worker.log
