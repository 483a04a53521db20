"""The Compose file is consistent with the files that it mounts."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from moodwire.config.monitoring import DEFAULT_METRICS_PORT
from moodwire_cli.demo.local_broker import KAFKA_VERSION
from tests.system.deployment.image import ROOT, read_dockerfile_stage
from tests.system.deployment.stack import load_compose_services, resolve_mount_source


@pytest.fixture(scope="module")
def services():
    return load_compose_services()


def test_ports_are_bound_to_loopback(services):
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}


def test_mounted_files_exist(services):
    mounts = [mount for service in services.values() for mount in service.get("volumes", []) if mount["type"] == "bind"]
    assert mounts
    assert all(Path(mount["source"]).is_file() and mount["read_only"] for mount in mounts)


def test_kafka_has_tested_version_and_persistent_volume(services):
    assert services["kafka"]["image"] == f"apache/kafka:{KAFKA_VERSION}"
    assert services["kafka"]["environment"]["KAFKA_LOG_DIRS"] == services["kafka"]["volumes"][0]["target"]


def test_workers_are_scalable_and_independent_of_trainer(services):
    worker = services["worker"]
    assert not {"ports", "container_name"} & worker.keys()
    assert "MOODWIRE_INSTANCE_ID" not in worker["environment"]
    assert list(worker["depends_on"]) == ["kafka"]


def test_schema_registry_is_optional(services):
    assert "registry" not in services
    with_registry = load_compose_services(COMPOSE_PROFILES="registry", SCHEMA_REGISTRY_URL="http://registry:8081")
    (port,) = with_registry["registry"]["ports"]
    assert with_registry["worker"]["environment"]["MOODWIRE_SCHEMA_REGISTRY_URL"] == f"http://registry:{port['target']}"
    assert port["host_ip"] == "127.0.0.1"


def test_prometheus_targets_worker_metrics_port(services):
    file = resolve_mount_source(services["prometheus"], "/etc/prometheus/prometheus.yml")
    subprocess.run(["promtool", "check", "config", file], check=True)
    (discovery,) = yaml.safe_load(file.read_text())["scrape_configs"][0]["dns_sd_configs"]
    assert services[discovery["names"][0]]["command"] == ["worker"]
    assert discovery["port"] == DEFAULT_METRICS_PORT
    assert "ENV MOODWIRE_METRICS_HOST=0.0.0.0" in read_dockerfile_stage("worker")


def test_grafana_provisions_dashboard_and_data_source(services):
    grafana = services["grafana"]
    source, provider = (
        yaml.safe_load(resolve_mount_source(grafana, f"/etc/grafana/provisioning/{kind}/moodwire.yml").read_text())[
            key
        ][0]
        for kind, key in (("datasources", "datasources"), ("dashboards", "providers"))
    )
    host, port = re.fullmatch(r"http://(\w+):(\d+)", source["url"]).groups()
    assert services[host]["ports"][0]["target"] == int(port)
    global_config = yaml.safe_load((ROOT / "monitoring/prometheus.yml").read_text())["global"]
    assert source["jsonData"]["timeInterval"] == global_config["scrape_interval"]
    home = grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert str(Path(home).parent) == provider["options"]["path"]
    assert json.loads(resolve_mount_source(grafana, home).read_text())["panels"]
