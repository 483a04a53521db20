"""docker-compose.yml without Docker. Addresses become free ports on loopback, and mounts the paths they come from."""

import json
import os
import re
import shutil
import signal
import subprocess
import urllib.parse
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

import yaml

from moodwire_cli.demo.local_broker import HOST, LocalBroker, find_free_port
from tests.support.polling import wait_until
from tests.system.deployment.image import ROOT, read_dockerfile_stage


def load_compose_services(**variables):
    compose = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("TRAINING_")} | variables
    command = [*compose, "--env-file", os.devnull, "config", "--format", "json"]
    resolved = subprocess.check_output(command, cwd=ROOT, env=env, text=True)
    return json.loads(resolved.replace("$$", "$"))["services"]


def resolve_mount_source(service, path):
    """Return the host file that is mounted at `path`."""
    return next(Path(mount["source"]) for mount in service["volumes"] if mount["target"] == path)


class ComposeStack(ExitStack):
    def __init__(self, image, directory):
        super().__init__()
        self.image = image
        self.directory = directory
        self.services = load_compose_services()
        variables = self.services["kafka"]["environment"]
        self._ports = {port: find_free_port() for port in re.findall(r":(\d+)", variables["KAFKA_LISTENERS"])}
        properties = {
            name.removeprefix("KAFKA_").lower().replace("_", "."): self.rewrite_addresses(value)
            for name, value in variables.items()
            if name.startswith("KAFKA_") and name != "KAFKA_LOG_DIRS"
        }
        published_port = self._ports[str(self.services["kafka"]["ports"][0]["target"])]
        self.broker = LocalBroker(directory / "kafka", published_port, properties, variables["CLUSTER_ID"])

    def rewrite_addresses(self, text, ports=None):
        ports = self._ports | (ports or {})
        pattern = r"(?:kafka|0\.0\.0\.0|127\.0\.0\.1)([:/])(\d+)"
        return re.sub(pattern, lambda match: f"{HOST}{match[1]}{ports[match[2]]}", text)

    def build_container_arguments(self, name, services=None):
        """Return the arguments for `SimulatedImage.start_command` or `run_command`."""
        service = (services or self.services)[name]
        target = service["build"]["target"]
        entrypoint = service["entrypoint"] or json.loads(
            re.search(r"^ENTRYPOINT (.*)", read_dockerfile_stage(target), re.M)[1]
        )
        command = [*entrypoint, *service["command"]]
        for mount in service.get("volumes", []):
            command = [argument.replace(mount["target"], mount["source"]) for argument in command]
        return target, command, {name: self.rewrite_addresses(value) for name, value in service["environment"].items()}

    def start_service(self, name, **variables):
        target, command, env = self.build_container_arguments(name)
        self._start_in_background(
            name, lambda **options: self.image.start_command(target, command, env | variables, **options)
        )

    def start_worker(self, **variables):
        self.start_service(
            "worker", MOODWIRE_METRICS_HOST=HOST, MOODWIRE_METRICS_PORT=str(port := find_free_port()), **variables
        )
        return port

    def start_prometheus(self, jobs):
        """Start it with the project's configuration, a shorter scrape interval, and static targets in place of DNS."""
        service = self.services["prometheus"]
        config = yaml.safe_load(resolve_mount_source(service, "/etc/prometheus/prometheus.yml").read_text())
        config["global"] |= {"scrape_interval": "500ms", "evaluation_interval": "1s"}
        config["rule_files"] = [
            str(resolve_mount_source(service, f"/etc/prometheus/{name}")) for name in config["rule_files"]
        ]
        config["scrape_configs"] = [
            {"job_name": job, "static_configs": [{"targets": [f"{HOST}:{port}" for port in ports]}]}
            for job, ports in jobs.items()
        ]
        (file := self.directory / "prometheus.yml").write_text(yaml.safe_dump(config))
        self._prometheus = f"{HOST}:{find_free_port()}"
        flags = [f"--config.file={file}", f"--storage.tsdb.path={self.directory}/tsdb"]
        command = ["prometheus", *flags, f"--web.listen-address={self._prometheus}"]
        self._start_in_background("prometheus", lambda **options: subprocess.Popen(command, **options))
        self.wait_until(lambda: "Server is ready" in self.read_log("prometheus"))

    def request_prometheus(self, path, **parameters):
        url = f"http://{self._prometheus}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with urllib.request.urlopen(url, timeout=30) as response:
            return json.load(response)["data"]

    def query_values(self, query):
        return [float(series["value"][1]) for series in self.request_prometheus("query", query=query)["result"]]

    def is_healthy(self, name, ports=None):
        check = [self.rewrite_addresses(argument, ports) for argument in self.services[name]["healthcheck"]["test"][1:]]
        return self.image.run_command("worker", check)[0] == 0

    def read_log(self, name="*"):
        return "".join(path.read_text() for path in self.directory.glob(f"{name}.log"))

    def wait_until(self, condition):
        return wait_until(condition, describe_failure=lambda: self.read_log("feed") + self.read_log("worker"))

    def _start_in_background(self, name, start):
        with (self.directory / f"{name}.log").open("a") as log:
            process = start(stdout=log, stderr=log, start_new_session=True)
        self.callback(_kill_process_group, process)


def _kill_process_group(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
