"""Managed clusters, simulated by a broker with a topic policy, a limit on requests, and no transactions."""

import json
import os
import random
import subprocess
from pathlib import Path

import pytest
from kafka import KafkaProducer
from kafka.errors import IncompatibleBrokerVersion, UnsupportedCompressionTypeError

from moodwire.kafka import clients
from moodwire.kafka.clients import open_producer
from moodwire.kafka.patches import kafka_producer
from moodwire_cli.demo.local_broker import LocalBroker, build_java_command
from tests.support.brokers import FAST_STARTUP_JAVA_OPTIONS
from tests.support.pipeline import generate_messages

pytestmark = pytest.mark.xdist_group("managed")


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    directory = tmp_path_factory.mktemp("managed")
    jars = build_java_command()[-1]
    subprocess.run(
        ["javac", "-proc:none", "-cp", jars, "-d", directory, Path(__file__).with_name("Policy.java")], check=True
    )
    properties = {
        "create.topic.policy.class.name": "Policy",
        "socket.request.max.bytes": 1_046_528,
        "transaction.state.log.replication.factor": 3,  # One broker cannot satisfy this.
    }
    with LocalBroker(
        directory, None, properties, java_options=(*FAST_STARTUP_JAVA_OPTIONS, "-cp", f"{jars}{os.pathsep}{directory}")
    ) as broker:
        yield broker.address
        broker.kill()


@pytest.mark.parametrize(
    ("plan", "expected_settings"),
    [
        ("usual", {"cleanup.policy", "retention.ms", "max.message.bytes"}),
        ("one-week", {"cleanup.policy", "max.message.bytes"}),
        ("no-settings", set()),
    ],
)
def test_dead_letter_topic_gets_accepted_settings(pipeline, plan, expected_settings):
    output = f"{pipeline.output_topic}-{plan}"
    pipeline.create_topic().produce([*generate_messages(3), b"bad"])
    worker = pipeline.start_worker("--at-least-once", "--output-topic", output).wait_until_handled(4)
    assert pipeline.get_topic_config(f"{output}.dead-letters").keys() == expected_settings
    assert pipeline.get_topic_config(f"{output}.deletions").keys() == expected_settings - {"max.message.bytes"}
    assert ("The cluster rejected" in worker.log) == (plan != "usual")
    assert (
        "Replayed 1 "
        in pipeline.run_command("dead-letters", "replay", "--at-least-once", "--output-topic", output).stdout
    )


def test_store_topic_requests_only_compaction(pipeline):
    pipeline.run_command("models", "publish", "starter")
    assert pipeline.get_topic_config(f"{pipeline.output_topic}.models") == {"cleanup.policy": "compact"}


def test_policy_violation_is_reported_with_reason(pipeline):
    worker = pipeline.create_topic().start_worker("--output-topic", "over-quota")
    assert worker.wait_for_exit() == 1
    assert "the plan's 10 topics are used up" in worker.log
    stderr = pipeline.run_command(
        "models", "publish", "starter", "--output-topic", "no-settings", expected_status=1
    ).stderr
    assert "this plan takes no topic settings" in stderr


def test_missing_transaction_support_is_reported(pipeline, monkeypatch):
    worker = pipeline.create_topic().start_worker("--client-option", "transaction_timeout_ms=1000")
    worker.wait_until(lambda: "use --at-least-once" in worker.request_path("/readyz")[1])

    def raise_incompatible_version(_):
        raise IncompatibleBrokerVersion("InitProducerId")

    monkeypatch.setattr(KafkaProducer, "init_transactions", raise_incompatible_version)
    assert "use --at-least-once" in pipeline.run_command("dead-letters", "replay", expected_status=1).stderr


def test_event_hubs_gets_gzip_and_small_requests(pipeline, monkeypatch):
    monkeypatch.setattr(clients, "_EVENT_HUBS_DOMAIN", "127.0.0.1")
    with open_producer(pipeline.settings) as producer:
        assert producer.config["compression_type"] == "gzip"
        assert producer.config["request_timeout_ms"] > 20_000
    lines = [json.dumps({"text": random.Random(number).randbytes(500).hex()}) for number in range(4000)]
    pipeline.create_topic().run_command(
        "feed",
        "-",
        "--input-topic",
        pipeline.input_topic,
        "--client-option",
        "compression_type=none",
        input="\n".join(lines),
    )
    assert len(pipeline.read_records(pipeline.input_topic)) == len(lines)


def test_unsupported_compression_suggests_gzip(pipeline, monkeypatch):
    monkeypatch.setattr(kafka_producer, "get_batch_error", lambda *_: UnsupportedCompressionTypeError())
    stderr = pipeline.run_command(
        "feed", "-", "--input-topic", pipeline.input_topic, input="{}", expected_status=1
    ).stderr
    assert "compression_type=gzip" in stderr
    assert "Some of the next 1 may have arrived" in stderr
