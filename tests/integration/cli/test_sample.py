import csv

from tests.support.pipeline import TEXTS, generate_messages
from tests.support.processes import run_command


def test_topic_sample_has_no_duplicates(pipeline, tmp_path):
    pipeline.create_topic().produce([*generate_messages(400), b"not json {", None])
    run_command("sample", "--topic", pipeline.input_topic, "--out", tmp_path / "out.csv", env=pipeline.env)
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        assert sorted(row["text"] for row in csv.DictReader(file)) == sorted(TEXTS)
