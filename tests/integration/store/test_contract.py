"""The StoreBackend contract, and ModelStore on each backend."""

import os
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from moodwire.config.pipeline import StoreSettings
from moodwire.errors import StoreConflictError, StoreError, UnreachableError
from moodwire.model import artifact
from moodwire.model.artifact import ArtifactError
from moodwire.store import filesystem, model_store, open_backend, open_store
from moodwire.store.model_store import MANIFEST_NAME, ModelStore
from tests.support.models import build_constant_model

MODELS = [build_constant_model("positive", variant) for variant in range(6)]
VERSIONS = [model.version for model in MODELS]
STARTER = artifact.load_artifact("starter")


@pytest.fixture(params=["topic", "directory", "s3", "memory"])
def settings(request, tmp_path):
    name = uuid.uuid4().hex
    if request.param == "topic":
        return StoreSettings(bootstrap_servers=request.getfixturevalue("broker"), output_topic=name)
    if request.param == "s3":
        return StoreSettings(store=f"{request.getfixturevalue('s3_url')}/{name}")
    return StoreSettings(store=f"{tmp_path}/{name}" if request.param == "directory" else f"memory://{name}")


@pytest.fixture
def backend(settings):
    with closing(open_backend(settings)) as backend:
        yield backend


@pytest.fixture
def store(backend):
    return ModelStore(backend)


def test_put_and_delete_are_visible_to_other_clients(settings, backend):
    large_data = os.urandom(3_000_000)
    with closing(open_backend(settings)) as other_backend:
        assert (other_backend.get("a"), other_backend.list_names()) == (None, [])
        for name, data in (("a", b"first"), ("b", large_data), ("a", b"second")):
            backend.put(name, data)
            assert other_backend.get(name) == data
        assert other_backend.list_names() == ["a", "b"]
        backend.delete("b")
        backend.delete("missing")
        assert (other_backend.get("b"), other_backend.list_names()) == (None, ["a"])


def test_rollbacks_traverse_history_to_starter(store):
    for model in MODELS[:3]:
        store.publish_model(model, keep=10)
    assert store.promote_version(VERSIONS[0][:8]) == VERSIONS[0]
    assert [store.roll_back() for _ in range(4)] == [VERSIONS[2], VERSIONS[1], VERSIONS[0], STARTER.version]
    assert store.load_serving_model(store.read_manifest()).version == STARTER.version
    assert set(store.read_manifest().rolled_back) == set(VERSIONS[:3])
    with pytest.raises(StoreError, match="no earlier version"):
        store.roll_back()
    with pytest.raises(StoreError, match="no version"):
        store.promote_version("nonsense")
    assert store.load_version(store.read_manifest().find_version(VERSIONS[1])).version == VERSIONS[1]


def test_pruning_retains_current_and_shadow_versions(store, backend):
    store.publish_model(MODELS[0], keep=2, as_shadow=True)
    for model in MODELS[1:]:
        store.publish_model(model, keep=2)
    manifest = store.read_manifest()
    assert [entry.version for entry in manifest.versions] == [VERSIONS[0], *VERSIONS[4:]]
    assert manifest.history == VERSIONS[4:]
    assert len(manifest.pruned_files) == 1
    assert set(backend.list_names()) == {
        MANIFEST_NAME,
        *manifest.pruned_files,
        *(entry.file for entry in manifest.versions),
    }
    store.publish_model(MODELS[1], keep=1, as_shadow=True)
    assert [entry.version for entry in store.read_manifest().versions] == [VERSIONS[5], VERSIONS[1]]


@pytest.mark.parametrize("failing_write", ["artifact", "manifest"])
def test_interrupted_publish_has_no_effect_and_is_cleaned_up(store, backend, monkeypatch, failing_write):
    store.publish_model(MODELS[0], keep=10)
    original_manifest = store.read_manifest()
    original_put = backend.put

    def put_and_exit(name, data):
        original_put(name, data[: len(data) // 2] if failing_write == "artifact" else data)
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(backend, "put", put_and_exit)
        store.publish_model(MODELS[1], keep=10)
    assert store.read_manifest() == original_manifest
    assert len(backend.list_names()) == 3
    monkeypatch.setattr(model_store, "_MAX_PUBLISH_SECONDS", -1)
    store.publish_model(MODELS[2], keep=10)
    assert not any(VERSIONS[1] in name for name in backend.list_names())


def run_concurrent_updates(settings, *updates):
    """Run `updates` so that all read the manifest before any writes it. Return the exception of each, or None."""
    barrier = threading.Barrier(len(updates), timeout=60)

    def run_update(update):
        with closing(open_backend(settings)) as backend:
            original_compare_and_swap = backend.compare_and_swap

            def synchronize_first_swap(*arguments):
                backend.compare_and_swap = original_compare_and_swap
                barrier.wait()
                original_compare_and_swap(*arguments)

            backend.compare_and_swap = synchronize_first_swap
            update(ModelStore(backend))

    with ThreadPoolExecutor(len(updates)) as executor:
        futures = [executor.submit(run_update, update) for update in updates]
        return [future.exception() for future in futures]


def test_concurrent_publishes_all_take_effect(settings, store):
    def publish_model(model):
        with open_store(settings) as thread_store:
            thread_store.publish_model(model, keep=10)

    with ThreadPoolExecutor(3) as executor:
        list(executor.map(publish_model, MODELS[:3]))
    manifest = store.read_manifest()
    assert sorted(manifest.history) == sorted(VERSIONS[:3])
    assert all(store.load_version(entry).version == entry.version for entry in manifest.versions)


def test_concurrent_publish_promote_and_shadow_all_take_effect(settings, store):
    for model in MODELS[:3]:
        store.publish_model(model, keep=10)
    updates = (
        lambda thread_store: thread_store.publish_model(MODELS[3], keep=10),
        lambda thread_store: thread_store.promote_version(VERSIONS[0]),
        lambda thread_store: thread_store.set_shadow(VERSIONS[1]),
    )
    assert run_concurrent_updates(settings, *updates) == [None] * 3
    manifest = store.read_manifest()
    assert (sorted(manifest.history[3:]), manifest.shadow) == (sorted([VERSIONS[0], VERSIONS[3]]), VERSIONS[1])


def test_conflicting_update_reports_current_version(settings, store):
    for model in MODELS[:3]:
        store.publish_model(model, keep=10)
    [error] = filter(None, run_concurrent_updates(settings, ModelStore.roll_back, ModelStore.roll_back))
    store.promote_version(store.read_manifest().current)  # Ends the pause after the rollback.
    expected_manifest = store.read_manifest()
    assert isinstance(error, StoreConflictError)
    assert f"is now {VERSIONS[1]}" in str(error)
    assert expected_manifest.history == VERSIONS[:2]
    publishes = [
        lambda thread_store, model=model: thread_store.publish_model(
            model, keep=10, expected_manifest=expected_manifest
        )
        for model in MODELS[3:5]
    ]
    [error] = filter(None, run_concurrent_updates(settings, *publishes))
    assert isinstance(error, StoreConflictError)
    assert f"is now {store.read_manifest().current}" in str(error)
    assert len(store.read_manifest().history) == 3


def test_stale_lock_error_names_lock_file(monkeypatch):
    monkeypatch.setattr(filesystem, "_LOCK_TIMEOUT_SECONDS", 0)
    with closing(open_backend(StoreSettings(store=f"memory://{uuid.uuid4().hex}"))) as backend:
        backend.put(".lock", b"")
        with pytest.raises(UnreachableError, match=r"delete its file \.lock"):
            ModelStore(backend).set_shadow(None)


def test_invalid_artifact_and_manifest_are_reported(store, backend):
    store.publish_model(MODELS[0], keep=10)
    backend.put(store.read_manifest().versions[0].file, b"not a model")
    with pytest.raises(ArtifactError):
        store.promote_version(VERSIONS[0])
    for document, expected_message in ((b'{"format": 2}', "newer"), (b"{", "corrupt")):
        backend.put(MANIFEST_NAME, document)
        with pytest.raises(StoreError, match=expected_message):
            store.read_manifest()


def test_s3_key_created_after_access_denied_is_read(s3_url, monkeypatch):
    backend = open_backend(StoreSettings(store=f"{s3_url}/{uuid.uuid4().hex}"))
    original_has_keys = backend._has_keys

    def put_then_list(name_prefix):
        backend.put("name", b"new")
        return original_has_keys(name_prefix)

    monkeypatch.setattr(backend, "_has_keys", put_then_list)
    assert backend.get("name") == b"new"


def test_s3_access_denied_on_existing_key_raises(s3_url, monkeypatch):
    def deny_access(path):
        raise PermissionError("Forbidden")

    backend = open_backend(StoreSettings(store=f"{s3_url}/{uuid.uuid4().hex}"))
    backend.put("name", b"data")
    monkeypatch.setattr(backend._filesystem, "cat_file", deny_access)
    with pytest.raises(UnreachableError, match="Forbidden"):
        backend.get("name")


def test_missing_mount_or_bucket_is_unreachable(tmp_path, s3_url):
    with open_store(StoreSettings(store=f"{s3_url}/a/new/prefix")) as store:
        assert store.read_manifest().current is None
    for url in (f"{tmp_path}/not-mounted/models", "s3://no-such-bucket/models", "s3://no-such-bucket"):
        with open_store(StoreSettings(store=url)) as store, pytest.raises(UnreachableError):
            store.read_manifest()
