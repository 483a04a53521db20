"""Workers whose transformer is far slower than their backlog."""

import json

from tests.support.transformers import write_word_count_model

# Simulates a slow machine: one poll's texts take many times the session and transaction timeouts.
SLOW_WORKER_SCRIPT = """
import time
from moodwire.transformer import TransformerClassifier
from moodwire_cli.main import main

predict = TransformerClassifier.predict_probabilities
TransformerClassifier.predict_probabilities = lambda self, texts: time.sleep(0.01 * len(texts)) or predict(self, texts)
main()
"""
MESSAGE_COUNT = 4000


def test_slow_second_opinion_is_exactly_once_across_kill_and_rebalance(pipeline, tmp_path):
    options = ("--second-opinion", write_word_count_model(tmp_path, {"zebra": "negative"}), "--second-opinion-below", 1)
    options += ("--client-option", "session_timeout_ms=6000,max_poll_interval_ms=10000,transaction_timeout_ms=5000")
    values = [json.dumps({"id": number, "text": f"the zebra was number {number}"}) for number in range(MESSAGE_COUNT)]
    pipeline.create_topic().produce(values, compression_type="lz4")

    def start_worker():
        return pipeline.start_worker(*options, program=("-c", SLOW_WORKER_SCRIPT)).wait_until_ready()

    def assert_live_until(condition, *workers):
        def check_while_live():
            assert all(worker.request_path("/healthz")[0] == 200 for worker in workers)
            return condition()

        workers[0].wait_until(check_while_live, timeout_seconds=300)

    first = start_worker()
    second = start_worker()
    assert_live_until(lambda: second.get_metric("moodwire_events_total"), first, second)
    assert first.get_metric("moodwire_restarts_total") == 0
    assert second.get_metric("moodwire_lag_records") > 0
    first.kill()
    assert len(pipeline.read_records()) < MESSAGE_COUNT
    third = start_worker()
    assert_live_until(
        lambda: sum(each.get_metric("moodwire_lag_records") for each in (second, third)) == 0, second, third
    )
    assert pipeline.wait_for_event_ids(MESSAGE_COUNT) == list(range(MESSAGE_COUNT))
    assert all("@" in event["model"] for event in pipeline.wait_for_events())
    assert second.get_metric("moodwire_restarts_total") == third.get_metric("moodwire_restarts_total") == 0
