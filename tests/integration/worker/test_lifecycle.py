"""Start-up, group membership, metrics and shutdown of a worker process."""

import json
import socket

import pytest

from moodwire_cli.demo.local_broker import find_free_port
from tests.support.pipeline import generate_messages
from tests.support.processes import run_command


def test_waits_for_input_then_labels_exports_metrics_and_stops(pipeline):
    worker = pipeline.start_worker("--log-format", "json")
    worker.wait_until(lambda: f"input topic {pipeline.input_topic} does not exist" in worker.log)
    assert (worker.request_path("/healthz")[0], worker.request_path("/readyz")[0]) == (200, 503)
    pipeline.create_topic(partitions=3).produce(generate_messages(400))
    worker.wait_until_handled(400).wait_until_ready()
    assert pipeline.get_partition_count(pipeline.output_topic) == 3
    labels = [event["label"] for event in pipeline.wait_for_events(400)]
    for label in ("negative", "neutral", "positive"):
        assert worker.get_metric("moodwire_events_total", label=label) == labels.count(label) > 0
    for name in ("batch_records_sum", "latency_seconds_count", "model_confidence_count", "model_events_total"):
        assert worker.get_metric(f"moodwire_{name}") == 400
    assert worker.get_metric("moodwire_model_tokens_total") > worker.get_metric("moodwire_model_unknown_tokens_total")
    assert worker.get_metric("moodwire_reference_confidence_share", le="1.0") == pytest.approx(1, abs=0.01)
    assert worker.get_metric("moodwire_model_info", source="starter", model=pipeline.wait_for_events()[0]["model"]) == 1
    worker.wait_until(
        lambda: [sample.value for sample in worker.get_metric_samples("moodwire_lag_records")] == [0, 0, 0]
    )
    worker.stop()
    assert any("starter model" in json.loads(line)["message"] for line in worker.log.splitlines())


def test_without_broker_is_live_but_not_ready(pipeline):
    worker = pipeline.start_worker("--bootstrap-servers", f"127.0.0.1:{find_free_port()}")
    worker.wait_until(lambda: "no Kafka broker responds" in worker.log)
    assert (worker.request_path("/healthz")[0], worker.request_path("/readyz")[0]) == (200, 503)
    assert not worker.get_metric_samples("moodwire_model_info")
    worker.stop()


def test_rebalance_splits_partitions_and_removes_lag_series(pipeline):
    first = pipeline.create_topic().start_worker().wait_until_ready()
    second = pipeline.start_worker()
    for worker in (first, second):
        worker.wait_until(lambda: len(worker.get_metric_samples("moodwire_lag_records")) == 2)  # noqa: B023
    pipeline.produce(generate_messages(400))
    for worker in (first, second):
        assert worker.wait_until_handled(200).get_metric("moodwire_messages_total") == 200
    first.stop()
    pipeline.produce(generate_messages(400, first_id=400))
    assert pipeline.wait_for_event_ids(800) == list(range(800))
    assert second.get_metric("moodwire_restarts_total") == 0


def test_duplicate_instance_id_terminates_first_worker(pipeline):
    first = pipeline.create_topic().start_worker("--instance-id", "duplicate").wait_until_ready()
    second = pipeline.start_worker("--instance-id", "duplicate").wait_until_ready()
    pipeline.produce(generate_messages(100))
    assert first.wait_for_exit() == 1
    assert "--instance-id" in first.log
    second.wait_until_handled(100)
    assert pipeline.wait_for_event_ids(100) == list(range(100))


@pytest.mark.slow
def test_lost_group_offsets_require_start_from(pipeline):
    pipeline.create_topic().produce(generate_messages(10))
    pipeline.start_worker().wait_until_handled(10).stop()
    pipeline.admin.delete_consumer_groups([pipeline.output_topic])[pipeline.output_topic].result(30)
    worker = pipeline.start_worker()
    assert worker.wait_for_exit() == 1
    assert "--start-from" in worker.log
    pipeline.start_worker("--start-from", "latest").wait_until_ready().stop()
    pipeline.produce(generate_messages(10, first_id=10))  # The start offset was committed without any event.
    pipeline.start_worker("--start-from", "latest").wait_until_handled(10)
    assert pipeline.wait_for_event_ids(20) == list(range(20))


def test_offsets_lost_to_retention_are_counted_and_logged(pipeline):
    pipeline.create_topic(partitions=1).produce(generate_messages(10))
    pipeline.start_worker().wait_until_handled(10).stop()
    pipeline.produce(generate_messages(30, first_id=10))
    pipeline.delete_records(pipeline.input_topic, before=25)
    worker = pipeline.start_worker().wait_until_handled(15)
    assert pipeline.wait_for_event_ids(25) == [*range(10), *range(25, 40)]
    assert worker.get_metric("moodwire_lost_offsets_total") == 15
    assert "deleted 15 offsets" in worker.log


def test_at_least_once_uses_no_transactions(pipeline):
    pipeline.create_topic(partitions=1)
    for first_id in (0, 10):
        pipeline.produce(generate_messages(10, first_id))
        pipeline.start_worker("--at-least-once").wait_until_handled(10).stop()
    assert pipeline.wait_for_event_ids(20) == list(range(20))
    assert [record.offset() for record in pipeline.read_records()] == list(range(20))  # No transaction markers.


def test_dead_letter_limit_stops_worker_without_loss(pipeline):
    pipeline.create_topic(partitions=1).produce([b"bad", *generate_messages(50)])
    worker = pipeline.start_worker("--dead-letter-ceiling", 0.5, "--dead-letter-window", 20).wait_until_handled(51)
    pipeline.produce([b"bad"] * 30, linger_ms=500)
    assert worker.wait_for_exit() == 1
    assert "exceeds --dead-letter-ceiling" in worker.log
    assert len(pipeline.read_records(pipeline.dead_letter_topic)) == 1
    pipeline.start_worker().wait_until_handled(30).stop()
    assert len(pipeline.read_records(pipeline.dead_letter_topic)) == 31


def test_metrics_port_in_use_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        assert f"port {port} is in use" in run_command("worker", "--metrics-port", port, expected_status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--input-topic", "sentiment"], "its own output"),
        (["--output-topic", "a b"], "--output-topic"),
        (["--input-pattern", "("], "regular expression"),
        (["--input-format", "xml"], "xml"),
        (["--start-from", "now"], "earliest"),
        (["--model", "missing.moodwire"], "missing.moodwire"),
        (["--bootstrap-servers", "localhost:port"], "--bootstrap-servers"),
    ],
)
def test_invalid_setting_is_reported(arguments, expected_message):
    assert expected_message in run_command("worker", *arguments, expected_status=1).stderr
