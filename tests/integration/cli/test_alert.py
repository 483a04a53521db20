"""`moodwire alert` on a real broker, with a webhook on loopback."""

import json
import re
import threading
import time
from datetime import UTC, datetime, timedelta

import pytest

from moodwire.alerts import service
from tests.support.alerts import WebhookServer
from tests.support.processes import WorkerProcess
from tests.support.public_contract import assert_names
from tests.support.servers import serve_in_background


@pytest.fixture
def webhook():
    with serve_in_background(WebhookServer()) as server:
        yield server


def produce_posts(pipeline, posts):
    """Write each (id, age in seconds, score, text) as a source record, and as an event without the text."""
    now = datetime.now(UTC)
    first_offset = len(pipeline.read_records(pipeline.input_topic))
    pipeline.produce([json.dumps({"id": post_id, "text": text}).encode() for post_id, _, _, text in posts])
    events = []
    for offset, (post_id, age_seconds, score, _) in enumerate(posts, first_offset):
        prediction = {"label": "negative" if score < 0 else "positive", "score": score}
        event = {"id": post_id, "model": "m", "subjects": [{"name": "acme"} | prediction]} | prediction
        event |= {"created_at": (now - timedelta(seconds=age_seconds)).isoformat()}
        events.append(json.dumps(event | {"topic": pipeline.input_topic, "partition": 0, "offset": offset}).encode())
    pipeline.produce([b"not an event", *events], pipeline.output_topic)


def produce_baseline(pipeline, window_seconds=900):
    pipeline.create_topic(partitions=1).create_topic(pipeline.output_topic, partitions=2)
    ages = [window_seconds * (1.1 + index / 10) for index in range(200)]
    produce_posts(
        pipeline,
        [(f"usual-{age}", age, 0.5 if index % 10 else -0.5, f"nice seat n{index}") for index, age in enumerate(ages)],
    )


def produce_incident(pipeline):
    posts = [(f"bag-{index}", 0, -0.5, f"lost luggage n{index}") for index in range(30)]
    produce_posts(pipeline, [*posts, ("phone", 0, -1, "call 555 0100"), ("markup", 0, -0.9, "<!channel> help")])


def delete_post(pipeline, post_id):
    value = json.dumps({"id": post_id, "deleted": True, "timestamp": int(time.time() * 1000)}).encode()
    pipeline.create_topic(pipeline.deletion_topic, partitions=1).produce([value], pipeline.deletion_topic)


def read_alert_records(pipeline):
    return [json.loads(record.value()) for record in pipeline.read_records(f"{pipeline.output_topic}.alerts")]


def start_alert(pipeline, webhook, *arguments):
    env = pipeline.env | {"MOODWIRE_WEBHOOK_URL": webhook.url}
    pipeline.workers.append(WorkerProcess(*arguments, env=env, command_name="alert"))
    return pipeline.workers[-1]


@pytest.mark.parametrize("options", [(), ("--at-least-once",)], ids=["transactional", "at-least-once"])
def test_once_prints_and_posts_each_alert_once(pipeline, webhook, tmp_path, options):
    produce_baseline(pipeline)
    produce_incident(pipeline)
    delete_post(pipeline, "phone")
    alert = json.loads(pipeline.run_command("alert", "--once", *options).stdout)
    assert (alert["subject"], alert["status"], alert["complaints"]) == ("acme", "firing", 31)
    assert alert["rising_phrases"][0]["phrase"] == "lost luggage"
    assert alert["worst"][0]["text"] == "<!channel> help"
    assert "<" not in alert["text"]
    assert pipeline.run_command("alert", "--once", *options).stdout == ""

    (tmp_path / "url").write_text(webhook.url + "\n")  # What was only printed is still due for the webhook.
    for _ in range(2):
        assert pipeline.run_command("alert", "--once", "--webhook-url-file", tmp_path / "url", *options).stdout == ""
    assert [message["worst"] for message in webhook.messages] == [alert["worst"]]
    records = read_alert_records(pipeline)
    assert [record["destination"] for record in records] == ["stdout", "webhook"]
    assert not re.search("luggage|channel|hooks", json.dumps(records))


def test_once_fails_and_records_nothing_if_webhook_keeps_failing(pipeline, webhook, monkeypatch):
    monkeypatch.setattr(service, "_MAX_ATTEMPTS_WITH_ONCE", 2)
    produce_baseline(pipeline)
    produce_incident(pipeline)
    webhook.failure_statuses = [503, 404]
    env = {"MOODWIRE_WEBHOOK_URL": webhook.url}
    stderr = pipeline.run_command("alert", "--once", env=env, expected_status=1).stderr
    assert "the webhook returned HTTP 404" in stderr
    assert webhook.SECRET not in stderr
    assert read_alert_records(pipeline) == []


def test_retry_does_not_quote_post_that_was_deleted_meanwhile(pipeline, webhook):
    produce_baseline(pipeline)
    produce_incident(pipeline)
    webhook.failure_statuses = [429]

    def delete_once():
        webhook.before_response = lambda: None
        delete_post(pipeline, "phone")

    webhook.before_response = delete_once
    pipeline.run_command("alert", "--once", env={"MOODWIRE_WEBHOOK_URL": webhook.url})
    (message,) = webhook.messages
    assert "555" not in json.dumps(message["worst"])


def test_once_reports_missing_topic_and_unknown_subject(pipeline):
    assert "does not exist" in pipeline.run_command("alert", "--once", expected_status=1).stderr
    produce_baseline(pipeline)
    assert "has the subject 'amce'" in pipeline.run_command("alert", "--once", "--subject", "amce").stderr


@pytest.mark.slow
def test_two_replicas_send_one_alert_and_one_resolution(pipeline, webhook):
    replicas = [start_alert(pipeline, webhook, "--window", "10s", "--baseline", "10m") for _ in range(2)]
    for replica in replicas:
        replica.wait_until(lambda replica=replica: "does not exist" in replica.request_path("/readyz")[1])
        assert replica.request_path("/healthz")[0] == 200
    produce_baseline(pipeline, window_seconds=10)
    for replica in replicas:
        replica.wait_until_ready()
    webhook.failure_statuses = [500]
    webhook.before_response = lambda: threading.Event().wait(2.5)  # The other replica evaluates meanwhile.
    produce_incident(pipeline)
    replicas[0].wait_until(lambda: len(read_alert_records(pipeline)) >= 2)
    replicas[0].wait_until(lambda: not any(replica.get_metric("moodwire_alert_incidents") for replica in replicas))

    assert [message["status"] for message in webhook.messages] == ["firing", "resolved"]
    assert [record["status"] for record in read_alert_records(pipeline)] == ["firing", "resolved"]
    assert "The whole stream is silent" in webhook.messages[1]["text"]
    assert sum(replica.get_metric("moodwire_alert_webhook_failures_total") for replica in replicas) == 1
    assert replicas[0].get_metric("moodwire_alert_ignored_events_total", reason="invalid") == 2
    metrics = replicas[0].request_path("/metrics")[1]
    assert_names("alert metrics", {"all": set(re.findall(r"(?m)^# TYPE (moodwire_\w+)", metrics))})
    for replica in replicas:
        replica.stop()
        assert not re.search(f"{webhook.SECRET}|luggage", replica.log + metrics)
