import os
import re
import socket
import subprocess

import psutil

from moodwire.model import artifact
from moodwire_cli.demo.local_broker import find_free_port
from tests.support.models import build_constant_model
from tests.support.pipeline import PipelineHarness
from tests.support.polling import wait_until
from tests.support.processes import MOODWIRE_COMMAND, run_command


def run_demo(tmp_path, *arguments, interrupt=False):
    """Return the demo's output, after checking that no process or temporary file remains."""
    temporary_directory = tmp_path / "scratch"
    temporary_directory.mkdir()
    env = os.environ | {"TMPDIR": str(temporary_directory), "MOODWIRE_OUTPUT_TOPIC": "meant-for-another-cluster"}
    demo = subprocess.Popen([*MOODWIRE_COMMAND, "demo", *arguments], stdout=subprocess.PIPE, text=True, env=env)
    output = demo.stdout.readline()
    child_processes = psutil.Process(demo.pid).children(recursive=True)
    if interrupt:
        demo.terminate()
    output += demo.stdout.read()
    assert (demo.wait() == 0) != interrupt
    assert len(child_processes) == 2
    assert not any(process.is_running() for process in child_processes)
    assert not list(temporary_directory.iterdir())
    return output


def test_demo_labels_sample_and_cleans_up(tmp_path):
    output = run_demo(tmp_path)
    assert {line.split()[0] for line in output.splitlines()[:78]} == {"negative", "neutral", "positive"}
    net_sentiments = {
        name: float(value) for name, value in re.findall(r"(?m)^(voltaro|brimble) .*% +([-+]\S+)", output)
    }
    assert net_sentiments["voltaro"] > 0 > net_sentiments["brimble"]
    assert "96 messages: 94 events, 1 skipped (empty_text), 1 dead letter (invalid_json).\n" in output
    headline, phrases, *posts = output.partition("$ moodwire alert --once\n")[2].splitlines()
    assert headline.startswith('Complaints about "brimble" are up: ')
    assert phrases.startswith('Rising phrases: "firmware update"')
    assert len(posts) == 3


def test_interrupted_demo_with_custom_model_cleans_up(tmp_path):
    artifact.save(build_constant_model("negative"), tmp_path / "sad")
    assert run_demo(tmp_path, "--model", str(tmp_path / "sad"), interrupt=True).startswith("negative  -1.00")


def test_broker_retains_data_and_exits_with_parent(tmp_path):
    port = find_free_port()
    pipeline = PipelineHarness(f"127.0.0.1:{port}")
    command = [*MOODWIRE_COMMAND, "broker", "--port", str(port), "--dir", tmp_path / "é x"]
    for is_first_run in (True, False):
        with subprocess.Popen(command, stdout=subprocess.PIPE) as broker:
            try:
                assert b"ready" in broker.stdout.readline()
                (java,) = psutil.Process(broker.pid).children()
                if is_first_run:
                    pipeline.create_topic().produce([b"kept"])
                assert [record.value() for record in pipeline.read_records(pipeline.input_topic)] == [b"kept"]
            finally:
                broker.terminate() if is_first_run else broker.kill()
        assert broker.returncode == (0 if is_first_run else -9)
        wait_until(lambda: not java.is_running() or java.status() == psutil.STATUS_ZOMBIE)  # noqa: B023


def test_broker_reports_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert (
            "is already in use" in run_command("broker", "--port", listener.getsockname()[1], expected_status=1).stderr
        )
