"""Moodwire's commands, run as users run them."""

import contextlib
import io
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from pathlib import Path
from unittest import mock

from prometheus_client.parser import text_string_to_metric_families

from moodwire_cli.demo.local_broker import find_free_port
from moodwire_cli.main import main
from tests.support.polling import wait_until

MOODWIRE_COMMAND = [sys.executable, "-m", "moodwire_cli"]


@contextlib.contextmanager
def suspend_process(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def run_command(*arguments, expected_status=0, env=None, input="", cwd="."):
    """Run a command in this process, which saves a second of imports, and check its exit status."""
    streams = {name: io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for name in ("stdout", "stderr")}
    stdin = io.TextIOWrapper(io.BufferedReader(io.BytesIO(input.encode() if isinstance(input, str) else input)))
    handlers = {
        signal_number: signal.getsignal(signal_number)
        for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
    }
    with (
        mock.patch.multiple(sys, argv=["moodwire", *map(str, arguments)], stdin=stdin, **streams),
        mock.patch.dict(os.environ, env or {}),
        mock.patch.object(logging.root, "handlers", []),
        contextlib.chdir(cwd),
    ):
        try:
            code = main()
        except SystemExit as system_exit:
            code = system_exit.code
        finally:
            for signal_number, handler in handlers.items():
                signal.signal(signal_number, handler)
        if isinstance(code, str):
            print(code, file=sys.stderr)
            code = 1
    stdout, stderr = (stream.buffer.getvalue().decode() for stream in streams.values())
    assert (code or 0) == expected_status, stderr
    assert "Traceback" not in stderr, stderr
    return subprocess.CompletedProcess(arguments, expected_status, stdout, stderr)


class WorkerProcess:
    def __init__(self, *arguments, env=None, prefix=(), program=MOODWIRE_COMMAND[1:], command_name="worker"):
        self.port = find_free_port()
        self._log = tempfile.NamedTemporaryFile(prefix="worker-", suffix=".log")  # noqa: SIM115
        command = [
            *prefix,
            sys.executable,
            *program,
            command_name,
            "--metrics-port",
            str(self.port),
            *map(str, arguments),
        ]
        env = os.environ | {"PYTHONFAULTHANDLER": "1"} | (env or {})
        self.process = subprocess.Popen(command, stdout=self._log, stderr=self._log, env=env)

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def request_path(self, path):
        """Return the HTTP status and body. The status is None while the port is closed."""
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{self.port}{path}", timeout=10) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()
        except OSError:
            return None, ""

    def get_metric_samples(self, name, **labels):
        return [
            sample
            for family in text_string_to_metric_families(self.request_path("/metrics")[1])
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]

    def get_metric(self, name, **labels):
        """Return the sum of the series that have these labels."""
        return sum(sample.value for sample in self.get_metric_samples(name, **labels))

    def wait_until(self, condition, timeout_seconds=180):
        def check_while_running():
            assert self.process.poll() is None, self.log
            return condition()

        return wait_until(check_while_running, timeout_seconds, self._abort_with_diagnostics)

    def _abort_with_diagnostics(self):
        """Abort the worker, and return its progress metrics and its log, with each thread's stack trace."""
        progress = re.findall(
            r"^moodwire_(?:messages|lag|stage_seconds_count).*", self.request_path("/metrics")[1], re.MULTILINE
        )
        self.process.send_signal(signal.SIGABRT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        return "\n".join([*progress, self.log])

    def wait_until_ready(self):
        self.wait_until(lambda: self.request_path("/readyz")[0] == 200)
        return self

    def wait_until_handled(self, count, timeout_seconds=180):
        self.wait_until(lambda: self.get_metric("moodwire_messages_total") >= count, timeout_seconds)
        return self

    def wait_for_exit(self):
        wait_until(lambda: self.process.poll() is not None, describe_failure=lambda: self.log)
        assert "Traceback" not in self.log, self.log
        return self.process.returncode

    def suspend(self):
        return suspend_process(self.process)

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        assert self.wait_for_exit() == 0, self.log

    def kill(self):
        self.process.kill()
        self.process.wait()
