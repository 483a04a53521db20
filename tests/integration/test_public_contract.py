"""The keys of the `--json` outputs that need a broker, and the worker's metric names."""

import re

from tests.support.pipeline import generate_messages
from tests.support.public_contract import assert_json_keys, assert_names


def test_pipeline_json_keys_and_metric_names(pipeline):
    pipeline.create_topic().produce([*generate_messages(20), b'{"no": "text"}'])
    worker = pipeline.start_worker().wait_until_handled(21)
    model_version = pipeline.wait_for_events(20)[0]["model"]

    names_by_type = {}
    for name, metric_type in re.findall(
        r"^# TYPE (moodwire_\w+) (\w+)$", worker.request_path("/metrics")[1], re.MULTILINE
    ):
        names_by_type.setdefault(metric_type, set()).add(name)
    assert_names("metrics", names_by_type)
    assert_json_keys("dead-letters list", pipeline.run_command("dead-letters", "list", "--json").stdout)
    status = pipeline.run_command("status", "--json").stdout
    assert_json_keys(
        "status", status.replace(pipeline.input_topic, "INPUT_TOPIC").replace(model_version, "MODEL_VERSION")
    )
