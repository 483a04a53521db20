import json
import os
import subprocess
import sys

import pytest

import moodwire
from moodwire_cli.demo.runner import SAMPLE_DIRECTORY
from tests.support.models import build_constant_model
from tests.support.pipeline import generate_messages
from tests.support.processes import run_command

OLD = build_constant_model("neutral")
CURRENT = build_constant_model("negative")
SHADOW = build_constant_model("positive")


def publish_model(pipeline, directory, model, *options):
    moodwire.save(model, directory / "published")
    pipeline.run_command("models", "publish", directory / "published", *options)


@pytest.fixture
def model_pipeline(pipeline, tmp_path):
    publish_model(pipeline, tmp_path, OLD)
    publish_model(pipeline, tmp_path, CURRENT)
    publish_model(pipeline, tmp_path, SHADOW, "--shadow")
    return pipeline


def test_commands_and_api_load_stored_models(model_pipeline, tmp_path):
    starter = moodwire.load()
    labelled_path = SAMPLE_DIRECTORY / "labelled.jsonl"
    models_by_name = {"current": CURRENT, "shadow": SHADOW, OLD.version[:6]: OLD, starter.version: starter}
    for name, model in models_by_name.items():
        assert (
            json.loads(model_pipeline.run_command("explain", "hi", "--json", "--model", name).stdout)["model"]
            == model.version
        )
    scored = model_pipeline.run_command("score", "-", "--model", "shadow", input=generate_messages(1)[0])
    assert json.loads(scored.stdout)["score"] == 1
    evaluated = model_pipeline.run_command("evaluate", labelled_path, "--model", "current", "--json")
    assert json.loads(evaluated.stdout)["model"] == CURRENT.version
    model_pipeline.run_command("train", labelled_path, "--from", OLD.version, "--out", tmp_path / "adapted")
    assert moodwire.load(tmp_path / "adapted").card.options["from"] == OLD.version

    store_options = {
        "bootstrap_servers": model_pipeline.settings.bootstrap_servers,
        "output_topic": model_pipeline.output_topic,
    }
    assert moodwire.load("current", **store_options).version == CURRENT.version
    model_pipeline.run_command("models", "pull", "shadow", "--out", tmp_path / "pulled")
    assert moodwire.load(tmp_path / "pulled").version == SHADOW.version
    card = json.loads(model_pipeline.run_command("models", "show").stdout)
    assert list(card.items())[:2] == [("version", CURRENT.version), ("role", "current")]
    assert list(card).index("evaluation") < list(card).index("tokenizer")


def test_empty_store_reports_missing_models(pipeline, tmp_path):
    explained = pipeline.run_command("explain", "hi", "--json", "--model", "current")
    assert json.loads(explained.stdout)["model"] == moodwire.load().version
    assert "the starter model is used" in explained.stderr
    assert "has no shadow model" in pipeline.run_command("explain", "hi", "--model", "shadow", expected_status=1).stderr
    assert "has no version 'abcd'" in pipeline.run_command("explain", "hi", "--model", "abcd", expected_status=1).stderr
    failed = pipeline.run_command(
        "explain", "hi", "--model", "current", "--bootstrap-servers", "a b", expected_status=1
    )
    assert "host:port" in failed.stderr


def test_file_takes_precedence_over_stored_model_name(tmp_path):
    moodwire.save(OLD, tmp_path / "current")
    assert (
        json.loads(run_command("explain", "hi", "--json", "--model", "current", cwd=tmp_path).stdout)["model"]
        == OLD.version
    )


@pytest.mark.parametrize("arguments", [["explain", "hi"], ["score", "-"]])
def test_starter_needs_no_kafka_client_or_cluster_settings(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "moodwire_cli", *arguments]
    env = os.environ | {"MOODWIRE_SASL_PASSWORD": "for other commands"}
    imports = subprocess.run(
        command, input=generate_messages(1)[0], capture_output=True, env=env, check=True
    ).stderr.split()
    assert b"numba" in imports
    assert b"kafka" not in imports


def test_worker_pins_stored_model_at_start(model_pipeline, tmp_path):
    model_pipeline.create_topic()
    worker = model_pipeline.start_worker("--model", "shadow").wait_until_ready()
    model_pipeline.run_command("models", "shadow", OLD.version)
    model_pipeline.produce(generate_messages(4))
    assert {event["model"] for event in model_pipeline.wait_for_events(4)} == {SHADOW.version}
    assert "(pinned)" in worker.log


def test_pipeline_serves_model_from_another_store(model_pipeline):
    model_pipeline.create_topic().produce(generate_messages(4))
    store = f"kafka://{model_pipeline.output_topic}.models"
    model_pipeline.output_topic = f"{model_pipeline.output_topic}-new"
    model_pipeline.start_worker("--output-topic", model_pipeline.output_topic, "--store", store)
    assert {event["model"] for event in model_pipeline.wait_for_events(4)} == {CURRENT.version}
