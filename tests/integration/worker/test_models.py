"""Workers watch the model store, and training jobs publish to it."""

import itertools
import json
import random
import time
from contextlib import closing
from pathlib import Path

import pytest

import moodwire_cli
from moodwire.config.pipeline import StoreSettings
from moodwire.model import artifact
from moodwire.store import open_backend
from moodwire.store.model_store import ModelStore
from moodwire_trainer.datasets.loader import DatasetOptions
from moodwire_trainer.workflow import load_training_inputs
from tests.support.models import build_constant_model
from tests.support.pipeline import generate_messages

SAMPLE_PATH = Path(moodwire_cli.__file__).parent / "sample/labelled.jsonl"
SAMPLE_ROWS = [json.loads(line) for line in SAMPLE_PATH.read_text().splitlines()]
FINE_TUNE_OPTIONS = ("--from", "starter", "--publish", "--json")


@pytest.fixture
def backend(pipeline):
    settings = StoreSettings(bootstrap_servers=pipeline.settings.bootstrap_servers, output_topic=pipeline.output_topic)
    with closing(open_backend(settings)) as backend:
        yield backend


def wait_until_serving(worker, model, role="current"):
    return worker.wait_until(lambda: worker.get_metric("moodwire_model_info", model=model.version, role=role))


@pytest.mark.slow
def test_workers_follow_publish_promote_and_rollback_under_load(pipeline, tmp_path):
    negative_model = build_constant_model("negative")
    positive_model = build_constant_model("positive")
    sent_count = 0
    for model in (negative_model, positive_model):
        artifact.save(model, tmp_path / model.version)
    pipeline.create_topic().run_command("models", "publish", tmp_path / negative_model.version)
    workers = [pipeline.start_worker(), pipeline.start_worker()]
    for command, model in (
        (["publish", tmp_path / positive_model.version], positive_model),
        (["promote", negative_model.version], negative_model),
        (["rollback"], positive_model),
        (["rollback"], negative_model),
    ):
        assert model.version in pipeline.run_command("models", *command).stdout
        while not all(worker.get_metric("moodwire_model_events_total", model=model.version) for worker in workers):
            assert sent_count < 10**6
            pipeline.produce(generate_messages(500, sent_count))
            sent_count += 500
    events = pipeline.wait_for_events(sent_count)
    assert sorted(int(event["id"]) for event in events) == list(range(sent_count))
    assert {(event["model"], event["label"]) for event in events} == {
        (negative_model.version, "negative"),
        (positive_model.version, "positive"),
    }
    assert all(positive_model.version not in worker.request_path("/metrics")[1] for worker in workers)
    assert json.loads(pipeline.run_command("models", "list", "--json").stdout)["current"] == negative_model.version
    assert json.loads(pipeline.run_command("models", "show").stdout)["version"] == negative_model.version


@pytest.mark.slow
def test_corrupt_artifact_falls_back_to_last_valid_model(pipeline, backend, monkeypatch):
    valid_model = build_constant_model("positive")
    corrupt_model = build_constant_model("negative")
    store = ModelStore(backend)
    store.publish_model(valid_model, keep=10)
    running_worker = pipeline.create_topic().start_worker()
    wait_until_serving(running_worker, valid_model)
    monkeypatch.setattr(artifact, "to_bytes", lambda model, serialize=artifact.to_bytes: serialize(model)[:-1000])
    store.publish_model(corrupt_model, keep=10)
    for worker in (running_worker, pipeline.start_worker()):
        worker.wait_until(lambda: worker.get_metric("moodwire_model_fallback"))  # noqa: B023
        assert wait_until_serving(worker, valid_model)
        assert worker.get_metric("moodwire_models_refused_total") == 1
        assert f"Rejected model {corrupt_model.version}" in worker.log
    store.roll_back()
    running_worker.wait_until(lambda: not running_worker.get_metric("moodwire_model_fallback"))
    store.publish_model(corrupt_model, keep=1)
    new_worker = pipeline.start_worker()
    assert new_worker.wait_for_exit() == 1
    assert "publish a good one" in new_worker.log


def test_unreachable_store_blocks_only_unpinned_worker(pipeline, tmp_path):
    store = tmp_path / "mount/models"
    model_path = tmp_path / "pinned"
    artifact.save(build_constant_model("neutral"), model_path)
    unpinned_worker = pipeline.create_topic().start_worker("--store", store)
    pinned_worker = pipeline.start_worker("--store", store, "--model", model_path)
    unpinned_worker.wait_until(lambda: "Cannot read the model store" in unpinned_worker.log)
    assert unpinned_worker.request_path("/readyz") == (503, "no model yet\n")
    (tmp_path / "ready").mkdir()
    ModelStore(open_backend(StoreSettings(store=str(tmp_path / "ready/models")))).publish_model(
        build_constant_model("positive"), keep=1
    )
    (tmp_path / "ready").rename(store.parent)
    assert wait_until_serving(unpinned_worker, build_constant_model("positive"))
    assert wait_until_serving(pinned_worker, build_constant_model("neutral"))
    assert "starter" not in unpinned_worker.log


def test_rollback_of_first_publish_restores_starter(pipeline, tmp_path):
    artifact.save(build_constant_model("negative"), tmp_path / "model")
    assert (
        f"kafka://{pipeline.output_topic}.models"
        in pipeline.run_command("models", "publish", tmp_path / "model").stdout
    )
    worker = pipeline.create_topic().start_worker()
    wait_until_serving(worker, build_constant_model("negative"))
    pipeline.run_command("models", "rollback")
    wait_until_serving(worker, artifact.load_artifact("starter"))
    assert "rolled back" in pipeline.run_command("models", "list").stdout


def test_worker_keeps_model_after_store_deletion(pipeline, tmp_path):
    store = ModelStore(open_backend(StoreSettings(store=str(tmp_path / "models"))))
    store.publish_model(build_constant_model("positive"), keep=1)
    worker = pipeline.create_topic().start_worker("--store", tmp_path / "models")
    wait_until_serving(worker, build_constant_model("positive"))
    (tmp_path / "models").rename(tmp_path / "moved")
    worker.wait_until(lambda: worker.get_metric("moodwire_model_fallback"))
    assert "has lost its models" in worker.log
    assert wait_until_serving(worker, build_constant_model("positive"))
    store.publish_model(build_constant_model("neutral"), keep=1)
    assert wait_until_serving(worker, build_constant_model("neutral"))
    assert not worker.get_metric("moodwire_model_fallback")


def test_shadow_scores_sample_without_changing_output(pipeline, backend):
    shadow = build_constant_model("neutral")
    ModelStore(backend).publish_model(shadow, keep=10, as_shadow=True)
    worker = pipeline.create_topic().start_worker("--shadow-share", 0.2)
    wait_until_serving(worker, shadow, "shadow")
    pipeline.produce(random.Random(0).sample(generate_messages(10_000), 10_000))
    worker.wait_until_handled(10_000)
    assert {event["model"] for event in pipeline.wait_for_events(10_000)} == {artifact.load_artifact("starter").version}
    sample_size = worker.get_metric("moodwire_shadow_events_total", label="neutral")
    assert sample_size == pytest.approx(2000, rel=0.05) == worker.get_metric("moodwire_shadow_events_total")
    assert worker.get_metric("moodwire_shadow_agreements_total") / sample_size == pytest.approx(0.25, abs=0.05)
    pipeline.run_command("models", "shadow", "none")
    worker.wait_until(lambda: shadow.version not in worker.request_path("/metrics")[1])


@pytest.mark.slow
def test_gate_accepts_valid_model_and_rejects_shuffled_labels(pipeline, backend, tmp_path):
    accepted = json.loads(pipeline.run_command("train", SAMPLE_PATH, *FINE_TUNE_OPTIONS).stdout)
    assert accepted["published"]
    assert accepted["gate"]["serving"]["version"] == artifact.load_artifact("starter").version
    labels = random.Random(0).sample([row["label"] for row in SAMPLE_ROWS], len(SAMPLE_ROWS))
    shuffled = tmp_path / "shuffled.jsonl"
    shuffled.write_text(
        "".join(json.dumps(row | {"label": label}) + "\n" for row, label in zip(SAMPLE_ROWS, labels, strict=True))
    )
    initial_names = backend.list_names()
    assert "Rejected: " in pipeline.run_command("train", shuffled, "--publish", expected_status=3).stdout
    assert backend.list_names() == initial_names
    # The gate excludes the candidate's training rows.
    forced = json.loads(
        pipeline.run_command("train", shuffled, *FINE_TUNE_OPTIONS, "--gate-data", shuffled, "--force").stdout
    )
    assert forced["gate"]["rows"] == forced["rows"]
    assert not forced["gate"]["passed"]
    assert ModelStore(backend).read_manifest().history == [accepted["model"], forced["model"]]


@pytest.mark.slow
def test_training_from_topic_of_rated_reviews(pipeline, tmp_path):
    stars = {"negative": 1.0, "neutral": 3.0, "positive": 5.0}
    reviews = [
        {"asin": "B0", "reviewText": row["text"], "summary": "", "overall": stars[row["label"]]} for row in SAMPLE_ROWS
    ]
    pipeline.create_topic().produce([*map(json.dumps, reviews), b"broken", {"value": None}], compression_type="zstd")
    result = json.loads(
        pipeline.run_command(
            "train", "--topic", pipeline.input_topic, "--neutral-stars", *FINE_TUNE_OPTIONS, cwd=tmp_path
        ).stdout
    )
    assert result["published"]
    assert sum(result["data"]["fitted_rows"].values()) + result["rows"] == len(SAMPLE_ROWS)
    assert sum(result["dropped"].values()) >= 1
    assert not list(tmp_path.iterdir())
    assert "does not exist" in pipeline.run_command("train", "--topic", "no-such-topic", expected_status=1).stderr


@pytest.mark.parametrize(
    ("policy", "expected_author_texts"), [("delete", ["first", "second"]), ("compact", ["second"])]
)
def test_latest_record_per_key_or_id_is_used(pipeline, policy, expected_author_texts):
    def build_record(key, text, label="positive", partition=0, **fields):
        value = text and json.dumps({"text": text, "label": label, "lang": "de"} | fields)
        return {"key": key, "value": value, "partition": partition, "timestamp": next(timestamps)}

    timestamps = itertools.count(int(time.time() * 1000))
    pipeline.create_topic(partitions=2, cleanup_policy=policy).produce(
        [
            build_record("a", "corrected", "postive"),
            build_record("b", "deleted", id=1),
            build_record("c", "back again", "negative"),
            build_record("d", "moved", "negative", partition=1, id=2),
            build_record("author", "first", id=3),
            build_record("b", None),
            build_record("c", None),
            build_record("a", "corrected"),
            build_record("c", "back again"),
            build_record("e", "moved", id="2"),
            build_record("author", "second", id=4),
        ]
    )
    rows = load_training_inputs(pipeline.settings, pipeline.input_topic, [], DatasetOptions()).dataset
    assert rows.texts == sorted(["corrected", "back again", "moved", *expected_author_texts])
    assert (set(rows.labels), set(rows.languages)) == ({"positive"}, {"de"})
    assert rows.dropped == {"tombstone": 2, "corrected or deleted later": 6 - len(expected_author_texts)}
