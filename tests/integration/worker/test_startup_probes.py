"""The probes while the worker compiles its kernels."""

import threading
import urllib.request

import pytest

from moodwire_cli.demo.local_broker import find_free_port
from moodwire_worker import supervisor
from moodwire_worker.monitoring import health
from moodwire_worker.settings import WorkerSettings


def test_probes_respond_during_compilation(pipeline, tmp_path):
    worker = pipeline.start_worker(env={"NUMBA_CACHE_DIR": str(tmp_path)})
    try:
        worker.wait_until(lambda: "Compiling" in worker.log)
        assert (worker.request_path("/healthz"), worker.request_path("/readyz")) == (
            (200, "ok\n"),
            (503, "compiling\n"),
        )
    finally:
        worker.stop()


@pytest.mark.parametrize("function_name", ["compile_if_needed", "load_subjects", "warm_up_kernels"])
def test_compilation_may_exceed_liveness_timeout(broker, monkeypatch, function_name):
    """Without a writable cache, the worker's main thread compiles."""
    stop_event = threading.Event()
    port = find_free_port()
    statuses = []

    def probe_after_timeout(*_):
        monkeypatch.setattr(health, "LIVENESS_TIMEOUT_SECONDS", -1)
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/healthz", timeout=10) as response:
            statuses.append(response.status)
        stop_event.set()

    monkeypatch.setattr(supervisor, "compile_if_needed", lambda *_: None)
    monkeypatch.setattr(supervisor, "warm_up_kernels", lambda *_: None)
    monkeypatch.setattr(supervisor, function_name, probe_after_timeout)
    supervisor.run_worker(WorkerSettings(bootstrap_servers=broker, model="starter", metrics_port=port), stop_event)
    assert statuses == [200]
