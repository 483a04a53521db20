"""Runs Apache Kafka on the loopback interface without Docker: jgo downloads its jars, and Java runs them."""

import base64
import ctypes
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import IO, Self

from moodwire.errors import ConfigurationError, MoodwireError

KAFKA_VERSION = "4.4.0"
HOST = "127.0.0.1"
_MAVEN_ARTIFACTS = f"org.apache.kafka:kafka_2.13:{KAFKA_VERSION}+org.slf4j:slf4j-simple:1.7.36"
_MIN_JAVA_VERSION = 25
_START_TIMEOUT_SECONDS = 120
_STOP_TIMEOUT_SECONDS = 30
_PR_SET_PDEATHSIG = 1


def start_subprocess(command: Sequence[str], working_directory: Path, log_file: IO[bytes]) -> subprocess.Popen[bytes]:
    """Start `command` with its output in `log_file`. On Linux it is killed when this process exits, even by SIGKILL."""
    set_death_signal = None
    if sys.platform == "linux":
        set_death_signal = partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGKILL)
    return subprocess.Popen(
        command, cwd=working_directory, stdout=log_file, stderr=log_file, preexec_fn=set_death_signal
    )


def find_free_port() -> int:
    """Return an unused TCP port on HOST, which the kernel does not assign to another socket for about a minute.

    Kafka binds its ports many seconds after they are chosen. A closed connection keeps the port in TIME_WAIT until
    then, which excludes it from automatic assignment, but not from an explicit bind with SO_REUSEADDR.
    """
    with socket.create_server((HOST, 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        return int(listener.getsockname()[1])


def generate_cluster_id() -> str:
    """Return a random KRaft cluster id."""
    return "M" + base64.urlsafe_b64encode(uuid.uuid4().bytes).decode()[1:22]  # A leading hyphen parses as an option.


def build_single_node_properties(address: str, controller: str) -> dict[str, object]:
    """Return the properties of a combined broker and controller. Both arguments are host:port addresses."""
    return {
        "process.roles": "broker,controller",
        "node.id": 1,
        "controller.quorum.voters": f"1@{controller}",
        "listeners": f"PLAINTEXT://{address},CONTROLLER://{controller}",
        "controller.listener.names": "CONTROLLER",
        "num.partitions": 4,
        "offsets.topic.num.partitions": 2,
        "offsets.topic.replication.factor": 1,
        "transaction.state.log.num.partitions": 2,
        "transaction.state.log.replication.factor": 1,
        "transaction.state.log.min.isr": 1,
        "share.coordinator.state.topic.replication.factor": 1,
        "share.coordinator.state.topic.min.isr": 1,
        "group.initial.rebalance.delay.ms": 0,
    }


class LocalBroker:
    """One KRaft node. As a context manager, it starts, waits until it is ready, and stops on exit.

    Args:
        directory: Contains its configuration, data and log. Existing data is reused.
        port: The client port. The default is a free one.
        properties: Broker properties that extend or override the defaults.
        cluster_id: The id for formatting new storage. The default is random.
        java_options: Additional JVM options.
    """

    def __init__(
        self,
        directory: Path,
        port: int | None = None,
        properties: Mapping[str, object] | None = None,
        cluster_id: str | None = None,
        java_options: tuple[str, ...] = (),
    ) -> None:
        self.directory = directory.resolve()
        self.port = port or find_free_port()
        self.address = f"{HOST}:{self.port}"
        self.log_path = self.directory / "broker.log"
        self.process: subprocess.Popen[bytes] | None = None
        self._cluster_id = cluster_id or generate_cluster_id()
        self._java_options = java_options
        self._properties = build_single_node_properties(self.address, f"{HOST}:{find_free_port()}")
        self._properties |= {"log.dirs": "data", **(properties or {})}

    def __enter__(self) -> Self:
        try:
            self.start()
            self.wait_until_ready()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Format the storage if it is new, and start the process without waiting for readiness."""
        try:
            socket.create_server((HOST, self.port)).close()
        except OSError:
            raise ConfigurationError(f"port {self.port} is already in use", hint="pass a different --port") from None
        self.directory.mkdir(parents=True, exist_ok=True)
        config_path = self.directory / "server.properties"
        config_path.write_text("".join(f"{name}={value}\n" for name, value in self._properties.items()), "utf-8")
        java = [*build_java_command(), "-Xmx1g", *self._java_options]
        with self.log_path.open("wb") as log_file:
            if not (self.directory / "data" / "meta.properties").exists():
                format_arguments = ["kafka.tools.StorageTool", "format", "-t", self._cluster_id, "-c", str(config_path)]
                if start_subprocess(
                    [*java, "-XX:TieredStopAtLevel=1", *format_arguments], self.directory, log_file
                ).wait():
                    raise self.create_failure_error()
            self.process = start_subprocess([*java, "kafka.Kafka", str(config_path)], self.directory, log_file)

    def wait_until_ready(self) -> None:
        """Wait until the broker has started. Raise MoodwireError if it exits or times out."""
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while b"Kafka Server started" not in self.log_path.read_bytes():
            if self.process is None or self.process.poll() is not None or time.monotonic() > deadline:
                raise self.create_failure_error()
            time.sleep(0.1)

    def stop(self) -> None:
        """Shut the broker down gracefully, and kill it after a timeout."""
        if self.process:
            self.process.terminate()
            try:
                self.process.wait(_STOP_TIMEOUT_SECONDS)
            finally:
                self.kill()

    def kill(self) -> None:
        """Kill the broker, and wait for it to exit."""
        if self.process:
            self.process.kill()
            self.process.wait()

    def create_failure_error(self) -> MoodwireError:
        """Return an error that quotes the last stack trace's exception in the broker's log."""
        pattern = r"^.*(?:Exception|Error)\b.*(?=\n\tat )"  # The shutdown logs further exceptions, without a trace.
        causes = re.findall(pattern, self.log_path.read_text("utf-8", "replace"), re.MULTILINE)
        cause = causes[-1][:300] if causes else "no exception was logged"
        return MoodwireError(f"Kafka stopped: {cause} (see {self.log_path})")


@cache
def build_java_command() -> tuple[str, ...]:
    """Return a Java command with Kafka on its class path. The first call downloads 44 MB, and Java if it is missing."""
    import jgo

    try:
        jars = jgo.build(_MAVEN_ARTIFACTS).all_jars
        return (_find_java_executable(), "-cp", os.pathsep.join(map(str, jars)))
    except (OSError, RuntimeError) as error:
        raise MoodwireError(f"could not download Kafka {KAFKA_VERSION} or Java {_MIN_JAVA_VERSION}: {error}") from None


def _find_java_executable() -> str:
    if java := shutil.which("java"):
        banner = subprocess.run([java, "-version"], capture_output=True, text=True).stderr
        version = re.search(r'version "(\d+)', banner)
        if version and int(version[1]) >= _MIN_JAVA_VERSION:
            return java
    import cjdk

    return str(cjdk.java_home(vendor="temurin-jre", version=str(_MIN_JAVA_VERSION)) / "bin" / "java")
