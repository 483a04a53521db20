import json

import pytest

from moodwire.config.pipeline import StoreSettings
from moodwire.store import open_store
from tests.support import processes
from tests.support.models import build_constant_model

MODELS = [build_constant_model("positive", variant) for variant in range(3)]


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("MOODWIRE_STORE", str(tmp_path / "models"))
    with open_store(StoreSettings()) as store:
        for model in MODELS[:2]:
            store.publish_model(model, keep=10)
        yield store


@pytest.fixture
def run_training(store, generate_dataset, tmp_path):
    """Each run has one more row, and therefore produces a new version."""
    rows = [
        json.dumps({"text": text, "label": label}) for text, label in zip(*generate_dataset(410, noise=0), strict=True)
    ]
    row_counts = iter(range(400, 410))

    def run_next_training(*options, expected_status=0):
        path = tmp_path / "rows.jsonl"
        path.write_text("\n".join(rows[: next(row_counts)]))
        return processes.run_command(
            "train", path, "--from", "starter", "--publish", *options, expected_status=expected_status
        ).stdout

    return run_next_training


@pytest.mark.slow
def test_train_publishes_shadow_after_rollback_until_promotion(store, run_training):
    processes.run_command("models", "publish", "starter")
    baseline = store.read_manifest().current
    run_training()
    processes.run_command("models", "rollback")
    output = run_training()
    assert store.read_manifest().current == baseline
    assert f"{store.read_manifest().shadow} is the shadow model" in output
    assert "rollback" in output
    result = json.loads(run_training("--json"))
    assert (result["published"], result["role"], result["paused_by_rollback"]) == (True, "shadow", True)
    assert (store.read_manifest().current, store.read_manifest().shadow) == (baseline, result["model"])
    assert "rollback" in processes.run_command("models", "list").stderr
    processes.run_command("models", "promote", baseline)
    result = json.loads(run_training("--json"))
    assert (store.read_manifest().current, result["role"]) == (result["model"], "current")


@pytest.mark.slow
def test_train_shadow_option_uses_gate(store, run_training, tmp_path):
    processes.run_command("models", "publish", "starter")
    baseline = store.read_manifest().current
    gate_data = tmp_path / "gate.csv"
    gate_data.write_text("text,label\ngood,positive\nbad,negative\n")
    run_training("--shadow", "--gate-data", gate_data, expected_status=3)
    assert store.read_manifest().shadow is None
    result = json.loads(run_training("--shadow", "--json"))
    assert (store.read_manifest().current, store.read_manifest().shadow) == (baseline, result["model"])
    assert "--publish" in processes.run_command("train", gate_data, "--shadow", expected_status=2).stderr


@pytest.mark.parametrize(
    ("change_store", "expected_role"),
    [
        pytest.param(lambda store: None, "shadow", id="no change"),
        pytest.param(lambda store: store.publish_model(MODELS[1], 10, as_shadow=True), "shadow", id="manual shadow"),
        pytest.param(
            lambda store: store.publish_model(MODELS[0], 10, expected_manifest=store.read_manifest()),
            "shadow",
            id="same model",
        ),
        pytest.param(lambda store: store.publish_model(MODELS[1], 10), "current", id="manual publish"),
        pytest.param(lambda store: store.promote_version(MODELS[1].version), "current", id="promote"),
    ],
)
def test_only_manual_change_of_current_model_ends_pause(store, change_store, expected_role):
    store.roll_back()
    change_store(store)
    store.publish_model(MODELS[2], keep=10, expected_manifest=store.read_manifest())
    assert store.read_manifest().get_role(MODELS[2].version) == expected_role


def test_promoting_earlier_version_pauses_like_rollback(store):
    store.promote_version(MODELS[0].version)
    store.publish_model(MODELS[2], keep=10, expected_manifest=store.read_manifest())
    assert store.read_manifest().get_role(MODELS[2].version) == "shadow"


def test_retraining_earlier_version_does_not_pause(store):
    for model in (MODELS[0], MODELS[2]):
        store.publish_model(model, keep=10, expected_manifest=store.read_manifest())
    assert store.read_manifest().current == MODELS[2].version


def test_paused_manifest_keeps_format_1(store, tmp_path):
    store.roll_back()
    assert json.loads((tmp_path / "models/catalogue.json").read_text())["format"] == 1
