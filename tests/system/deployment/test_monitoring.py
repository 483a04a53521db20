"""The alert rules, and their consistency with the metrics, the dashboard and the docs."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import yaml

from moodwire_worker.monitoring import metrics
from tests.system.deployment.image import ROOT

CASES = Path(__file__).with_name("alert_cases.yml")
GROUPS = yaml.safe_load((ROOT / "monitoring/alerts.yml").read_text())["groups"]
RULES = [rule for group in GROUPS for rule in group["rules"]]
ALERTS = [rule["alert"] for rule in RULES if "alert" in rule]
DASHBOARD = json.loads((ROOT / "monitoring/dashboard.json").read_text())
DOCS = (ROOT / "docs/monitoring.md").read_text()


def iter_metric_definitions():
    """Yield each metric's name, type, labels and documentation."""
    for metric in vars(metrics).values():
        if hasattr(metric, "collect") and metric is not metrics.REGISTRY and not isinstance(metric, type):
            (family,) = metric.collect()
            labels = (
                metric._labels
                if isinstance(metric, metrics.BulkHistogram | metrics.BulkCounter)
                else metric._labelnames
            )
            yield family.name + "_total" * (family.type == "counter"), family.type, labels, family.documentation


def test_alert_rule_cases():
    subprocess.run(["promtool", "test", "rules", CASES], check=True)


def test_subject_alert_distinguishes_shift_from_noise(tmp_path):
    """Twelve hours of random messages. Stationary subjects never fire, and one whose sentiment shifts does."""
    rng = np.random.default_rng(0)
    minutes = 720
    subjects = {
        f"{rate} a minute at {negative_fraction}": (rate, negative_fraction)
        for rate in (1, 4, 10, 100)
        for negative_fraction in (0.1, 0.5, 0.9)
    }
    subjects["shifted"] = (10, np.where(np.arange(minutes) < 600, 0.2, 0.55))
    series = [
        {
            "series": f'moodwire_subject_events_total{{job="a", subject="{name}", label="{label}"}}',
            "values": " ".join(map(str, rng.poisson(rate * fraction, minutes).cumsum())),
        }
        for name, (rate, negative_fraction) in subjects.items()
        for label, fraction in (("negative", negative_fraction), ("positive", 1 - negative_fraction))
    ]
    firing_selector = 'ALERTS{alertname="MoodwireSubjectTurnedNegative", alertstate="firing"}'
    ever_fired_query = f"group by (subject) (last_over_time({firing_selector}[1d]))"
    expected_samples = [{"labels": '{subject="shifted"}', "value": 1}]
    checks = [{"expr": ever_fired_query, "eval_time": "600m"}]
    checks += [
        {"expr": ever_fired_query, "eval_time": time, "exp_samples": expected_samples} for time in ("625m", "719m")
    ]
    case = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    (file := tmp_path / "noise.yml").write_text(
        yaml.safe_dump({"rule_files": [str(ROOT / "monitoring/alerts.yml")], "tests": [case]})
    )
    subprocess.run(["promtool", "test", "rules", file], check=True)


def test_every_alert_has_firing_and_inactive_cases():
    checks = [check for case in yaml.safe_load(CASES.read_text())["tests"] for check in case["alert_rule_test"]]
    tested = {(check["alertname"], "exp_alerts" in check) for check in checks}
    assert tested == {(alert, fires) for alert in ALERTS for fires in (True, False)}


def test_alerts_use_existing_metrics():
    used = {name for rule in RULES for name in re.findall(r"(?<!:)moodwire_\w+", rule["expr"])}
    assert used
    assert used <= {name for name, *_ in iter_metric_definitions()}


def test_docs_list_every_alert():
    assert re.findall(r"^\| `(Moodwire\w+)`", DOCS, re.M) == ALERTS


def test_docs_list_every_metric():
    rows = [
        f"| `{name}` | {kind} | {', '.join(labels)} | {documentation} |"
        for name, kind, labels, documentation in iter_metric_definitions()
    ]
    assert re.findall(r"^\| `moodwire_.*", DOCS, re.M) == rows, "\n".join(rows)


def test_dashboard_has_no_fixed_data_source_or_job():
    """Provisioning does not fill in the `__inputs` of an exported dashboard, and an import knows no fixed uid."""
    source, *variables = DASHBOARD["templating"]["list"]
    assert (source["name"], source["type"], source["query"]) == ("datasource", "datasource", "prometheus")
    assert not {"__inputs", "id"} & DASHBOARD.keys()
    panels = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
    assert {item["datasource"]["uid"] for item in [*variables, *panels]} == {"${datasource}"}
    for target in (target for panel in panels for target in panel["targets"]):
        assert not re.search(r'\b(moodwire|process)_\w+\b(?!\{job="\$job")', target["expr"]), target


def test_panels_do_not_overlap():
    positions = [panel["gridPos"] for panel in DASHBOARD["panels"]]
    cells = [
        (position["x"] + x, position["y"] + y)
        for position in positions
        for x in range(position["w"])
        for y in range(position["h"])
    ]
    assert len(cells) == len(set(cells))
    assert max(x for x, _ in cells) < 24
