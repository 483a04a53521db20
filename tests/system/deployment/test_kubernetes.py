"""The manifests against Kubernetes' schemas, and their containers' commands and variables on a real broker."""

import json

import kubernetes_validate
import yaml
from confluent_kafka import Consumer, TopicPartition

from moodwire.alerts.settings import AlertSettings
from moodwire.config.base import format_variable_name
from moodwire.config.monitoring import DEFAULT_METRICS_PORT
from moodwire_worker.settings import WorkerSettings
from tests.support.pipeline import generate_messages
from tests.support.polling import wait_until
from tests.support.processes import WorkerProcess
from tests.system.deployment.image import CACHE_WARNING, ROOT

MANIFEST_DIRECTORY = ROOT / "deploy/kubernetes"
KUSTOMIZATION = yaml.safe_load((MANIFEST_DIRECTORY / "kustomization.yaml").read_text())
OBJECTS = {
    manifest["kind"]: manifest
    for file in KUSTOMIZATION["resources"]
    for manifest in yaml.safe_load_all((MANIFEST_DIRECTORY / file).read_text())
}
VARIABLES = OBJECTS["ConfigMap"]["data"]
JOB = OBJECTS["CronJob"]["spec"]["jobTemplate"]["spec"]
(TRAINER,) = JOB["template"]["spec"]["containers"]
(WORKER,) = OBJECTS["StatefulSet"]["spec"]["template"]["spec"]["containers"]
(ALERT,) = OBJECTS["Deployment"]["spec"]["template"]["spec"]["containers"]


def test_manifests_match_schemas():
    for kind in OBJECTS.keys() - {"ScaledObject"}:  # KEDA brings its own.
        kubernetes_validate.validate(OBJECTS[kind], kubernetes_validate.latest_version(), strict=True)
    assert [image["name"] for image in KUSTOMIZATION["images"]] == [WORKER["image"], TRAINER["image"]]


def test_every_variable_is_a_setting():
    assert {*VARIABLES, *(variable["name"] for variable in WORKER["env"])} <= set(
        map(format_variable_name, WorkerSettings.model_fields)
    )


def test_scaler_targets_worker_group(monkeypatch):
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)
    settings = WorkerSettings()
    scaler = OBJECTS["ScaledObject"]["spec"]
    trigger = scaler["triggers"][0]["metadata"]
    assert trigger["bootstrapServers"] == settings.bootstrap_servers
    assert ([trigger["topic"]], trigger["consumerGroup"]) == (settings.input_topic, settings.group_id)
    assert scaler["scaleTargetRef"]["name"] == OBJECTS["StatefulSet"]["metadata"]["name"]


def test_worker_pod_serves_probes_and_commits_offsets(pipeline):
    assert WORKER["ports"] == [{"name": "metrics", "containerPort": DEFAULT_METRICS_PORT}]
    pod = {"metadata.name": "moodwire-worker-0"}
    env = {variable["name"]: pod[variable["valueFrom"]["fieldRef"]["fieldPath"]] for variable in WORKER["env"]}
    command, *options = WORKER["args"]
    assert command == "worker"
    pipeline.create_topic(partitions=1).produce(generate_messages(20))
    worker = pipeline.start_worker(*options, env=env).wait_until_ready().wait_until_handled(20)
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert worker.request_path(WORKER[probe]["httpGet"]["path"])[0] == 200
    (member,) = (
        pipeline.admin.describe_consumer_groups([pipeline.output_topic])[pipeline.output_topic].result(30).members
    )
    assert member.group_instance_id == "moodwire-worker-0"
    group = Consumer(pipeline.config | {"group.id": pipeline.output_topic})
    wait_until(lambda: group.committed([TopicPartition(pipeline.input_topic, 0)], 30)[0].offset == 20)
    group.close()


def test_alert_pod_serves_probes(pipeline):
    assert ALERT["ports"] == WORKER["ports"]
    assert ALERT["image"] == TRAINER["image"]  # It needs Polars.
    (variable,) = ALERT["env"]
    assert variable["name"] in map(format_variable_name, AlertSettings.model_fields)
    command, *options = ALERT["args"]
    pipeline.create_topic(pipeline.output_topic)
    pipeline.workers.append(alert := WorkerProcess(*options, env=pipeline.env, command_name=command))
    alert.wait_until_ready()
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert alert.request_path(ALERT[probe]["httpGet"]["path"])[0] == 200


def test_nightly_job_publishes_and_does_not_retry_rejection(pipeline, image):
    rows = (ROOT / "cli/moodwire_cli/sample/labelled.jsonl").read_bytes().splitlines()
    command = ["moodwire", *TRAINER["args"]]
    command[command.index("--topic") + 1] = pipeline.input_topic

    pipeline.create_topic().produce(rows[:40])  # Too few for the gate.
    status, output = image.run_command("trainer", command, VARIABLES | pipeline.env)
    assert status == 3, output
    assert status in JOB["podFailurePolicy"]["rules"][0]["onExitCodes"]["values"], output

    pipeline.produce(rows[40:])
    status, output = image.run_command("trainer", command, VARIABLES | pipeline.env)
    assert status == 0, output
    assert CACHE_WARNING not in output, output
    assert json.loads(pipeline.run_command("models", "list", "--json").stdout)["current"] in output
