"""The broker that most tests share: a container if a Docker engine is available, else a local process."""

import re
from contextlib import contextmanager

import docker
from testcontainers.core.container import DockerContainer
from testcontainers.core.wait_strategies import LogMessageWaitStrategy

from moodwire_cli.demo.local_broker import (
    HOST,
    KAFKA_VERSION,
    LocalBroker,
    build_single_node_properties,
    find_free_port,
)

# Size limits keep their defaults. Only the log cleaner runs more often.
PROPERTIES = {"log.cleaner.backoff.ms": 200}
FAST_STARTUP_JAVA_OPTIONS = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC")  # They use less CPU.


def is_docker_available():
    try:
        return docker.from_env(timeout=5).ping()
    except docker.errors.DockerException, OSError:
        return False


@contextmanager
def start_shared_broker(directory):
    if not is_docker_available():
        with LocalBroker(directory, properties=PROPERTIES, java_options=FAST_STARTUP_JAVA_OPTIONS) as broker:
            yield broker.address
            broker.kill()
        return
    port = find_free_port()
    properties = build_single_node_properties(f"0.0.0.0:{port}", "localhost:9093") | PROPERTIES
    properties["advertised.listeners"] = f"PLAINTEXT://{HOST}:{port}"
    container = DockerContainer(f"apache/kafka:{KAFKA_VERSION}").with_bind_ports(port, (HOST, port))
    for name, value in properties.items():
        container.with_env("KAFKA_" + re.sub(r"\W", "_", name).upper(), str(value))
    with container.waiting_for(LogMessageWaitStrategy("Kafka Server started")):
        yield f"{HOST}:{port}"
