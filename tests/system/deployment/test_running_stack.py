"""The compose file's services, run outside containers, with a real Prometheus answering the dashboard's queries."""

import json
import math
import random
import re
import time

import pytest

from moodwire_cli.demo.local_broker import HOST, find_free_port
from tests.support import processes
from tests.support.pipeline import PipelineHarness
from tests.system.deployment.image import CACHE_WARNING, ROOT
from tests.system.deployment.stack import ComposeStack, load_compose_services

DASHBOARD = json.loads((ROOT / "monitoring/dashboard.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if panel["type"] != "row"}
SAMPLE = ROOT / "cli/moodwire_cli/sample/labelled.jsonl"
STORED_MODEL_SELECTOR = 'moodwire_model_info{job="sentiment", role="current", source="store"}'


@pytest.fixture(scope="module")
def stack(image, tmp_path_factory):
    """As after `docker compose up`, with a shadow model, a pipeline that has no input, and one to flood."""
    with ComposeStack(image, tmp_path_factory.mktemp("stack")) as stack:
        assert not stack.is_healthy("kafka")
        stack.enter_context(stack.broker)
        stack.start_service("feed")
        stack.alert_port = find_free_port()
        stack.start_service("alert", MOODWIRE_METRICS_HOST=HOST, MOODWIRE_METRICS_PORT=str(stack.alert_port))
        stack.workers = [stack.start_worker() for _ in range(stack.services["worker"]["deploy"]["replicas"])]
        other = stack.start_worker(MOODWIRE_INPUT_TOPIC="reviews", MOODWIRE_OUTPUT_TOPIC="reviews.sentiment")
        flooded = stack.start_worker(MOODWIRE_INPUT_TOPIC="flood", MOODWIRE_OUTPUT_TOPIC="flood.sentiment")
        stack.start_prometheus({"sentiment": stack.workers, "reviews": [other], "flood": [flooded]})
        stack.unready_worker = other
        stack.first_training = image.run_command(*stack.build_container_arguments("trainer"))
        assert stack.first_training[0] == 0, stack.first_training[1]

        # Of another recipe, so that the workers run the other kind of tokenizer too.
        shadow = stack.directory / "shadow.moodwire"
        processes.run_command("train", SAMPLE, "--recipe", "freq", "--out", shadow)
        processes.run_command("models", "publish", shadow, "--shadow", "--bootstrap-servers", stack.broker.address)
        stack.wait_until(lambda: stack.query_values("count(rate(moodwire_shadow_agreements_total[1m]) > 0)") == [2])
        stack.wait_until(
            lambda: stack.query_values("sum(moodwire_messages_total) > 100")
        )  # More than one pass over the sample.
        yield stack


def build_query(target, job="sentiment"):
    query = target["expr"].replace("$job", job).replace("$subject", ".*")
    return query.replace("$__rate_interval", "5m").replace("$__range", "1800s")


def query_panel(stack, title, job="sentiment"):
    return stack.query_values(build_query(PANELS[title]["targets"][0], job))


def test_workers_load_published_model(stack):
    assert stack.query_values(f"count({STORED_MODEL_SELECTOR})") == [2]
    (version,) = {
        series["metric"]["model"] for series in stack.request_prometheus("query", query=STORED_MODEL_SELECTOR)["result"]
    }
    assert version in stack.first_training[1]
    with PipelineHarness(stack.broker.address) as pipeline:  # Through the port that is published to the host.
        assert version in {json.loads(record.value())["model"] for record in pipeline.read_records("sentiment")}


def test_health_checks_reflect_readiness(stack):
    assert stack.is_healthy("kafka")
    assert all(stack.is_healthy("worker", {"9464": port}) for port in stack.workers)
    assert not stack.is_healthy("worker", {"9464": stack.unready_worker})
    stack.wait_until(lambda: stack.is_healthy("alert", {"9464": stack.alert_port}))


@pytest.mark.parametrize("title", PANELS)
def test_panel_queries_return_data(stack, title):
    for target in PANELS[title]["targets"]:
        now = time.time()
        results = stack.request_prometheus("query_range", query=build_query(target), start=now - 30, end=now, step=5)[
            "result"
        ]
        assert results, target
        assert all(math.isfinite(float(series["values"][-1][1])) for series in results), target
        for label in re.findall(r"{{(\w+)}}", target.get("legendFormat", "")):
            assert all(label in series["metric"] for series in results), target


def test_panel_values_match_stack(stack):
    assert query_panel(stack, "Ready workers") == [2]
    assert sum(query_panel(stack, "Sentiment over time")) == pytest.approx(1)
    assert len(query_panel(stack, "Lag by partition")) == 8
    assert sorted(query_panel(stack, "Models in use")) == [2, 2]
    assert 0 < round(query_panel(stack, "Agreement with the current model")[0], 9) <= 1
    live, card = (
        {
            series["metric"]["bound"]: float(series["value"][1])
            for series in stack.request_prometheus("query", query=query)["result"]
        }
        for query in map(build_query, PANELS["Confidence"]["targets"])
    )
    assert live.keys() == card.keys()
    assert live["≤ 1.0"] == pytest.approx(1, 0.05)
    assert card["≤ 1.0"] == pytest.approx(1)


def test_dashboard_starts_with_configured_subjects(stack):
    names = ["battery", "brimble", "voltaro"]
    assert DASHBOARD["panels"][0]["title"] == "Subjects"
    for title, minimum, maximum in (("Messages by subject", 0.5, 1000), ("Net sentiment by subject", -1, 1)):
        results = stack.request_prometheus("query", query=build_query(PANELS[title]["targets"][0]))["result"]
        assert sorted(series["metric"]["subject"] for series in results) == names
        assert all(minimum <= float(series["value"][1]) <= maximum for series in results)


def test_job_variable_separates_pipelines(stack):
    variables = {variable["name"]: variable for variable in DASHBOARD["templating"]["list"]}
    metric, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variables["job"]["query"]).groups()
    assert stack.request_prometheus(f"label/{label}/values", **{"match[]": metric}) == ["flood", "reviews", "sentiment"]
    assert query_panel(stack, "Ready workers", "reviews") == query_panel(stack, "Messages per second", "reviews") == [0]


def test_looped_sample_fires_no_alert(stack):
    stack.wait_until(lambda: stack.query_values("sum(moodwire_dead_letters_total) > 0"))
    ratio_query = 'sum(moodwire_messages_total{outcome="dead_letter"}) / sum(moodwire_messages_total)'
    assert stack.query_values(ratio_query)[0] < 0.05
    live, card = (stack.query_values(build_query(target)) for target in PANELS["Out-of-vocabulary tokens"]["targets"])
    assert max(live) - card[0] < 0.15  # The drift alert would take hours to fire.
    assert {rule["health"] for rule in stack.request_prometheus("rules")["groups"][0]["rules"]} == {"ok"}
    stack.wait_until(lambda: not stack.query_values('ALERTS{job="sentiment"}'))
    assert stack.query_values('ALERTS{job="reviews", alertname="MoodwirePipelineDown"}')


def test_dead_letter_flood_fires_alert(stack):
    with PipelineHarness(stack.broker.address) as pipeline:
        pipeline.create_topic("flood")
        stack.wait_until(lambda: stack.query_values('moodwire_ready{job="flood"} == 1'))
        pipeline.produce([b'{"said": "a new format"}'] * 400, "flood", compression_type="zstd")
    stack.wait_until(lambda: stack.query_values('ALERTS{job="flood", alertname="MoodwireDeadLetterFlood"}'))
    assert query_panel(stack, "Dead letters", "flood")[0] > 0.05
    assert max(query_panel(stack, "Dead letters by reason", "flood")) > 0


def test_trainer_can_run_again(stack):
    status, output = stack.image.run_command(*stack.build_container_arguments("trainer"))
    assert status == 0, output


def test_shuffled_labels_are_rejected_and_workers_continue(stack, tmp_path):
    rows = [json.loads(line) for line in SAMPLE.read_text().splitlines()]
    labels = random.Random(0).sample([row["label"] for row in rows], len(rows))
    lines = [json.dumps(row | {"label": label}) for row, label in zip(rows, labels, strict=True)]
    (tmp_path / "shuffled.jsonl").write_text("\n".join(lines))
    before = stack.request_prometheus("series", **{"match[]": STORED_MODEL_SELECTOR})
    status, output = stack.image.run_command(
        *stack.build_container_arguments("trainer", load_compose_services(TRAINING_DATA=str(tmp_path)))
    )
    assert status == 3, output
    assert stack.request_prometheus("series", **{"match[]": STORED_MODEL_SELECTOR}) == before
    assert query_panel(stack, "Ready workers") == [2]


def test_no_service_compiles_kernels(stack):
    assert CACHE_WARNING not in stack.read_log() + stack.first_training[1]
    assert "Traceback" not in stack.read_log()
