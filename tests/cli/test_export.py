import json
from datetime import UTC, datetime, timedelta

import openpyxl
import polars as pl
import pytest

from tests.support.posts import START, find_live_posts, generate_records, to_json_lines
from tests.support.processes import run_command

SUBJECTS_DTYPE = pl.List(pl.Struct({"name": pl.String, "label": pl.String, "score": pl.Float64}))
READERS = {
    ".parquet": pl.read_parquet,
    ".csv": lambda path: pl.read_csv(path, schema_overrides={"id": pl.String}),
    ".jsonl": lambda path: pl.DataFrame(map(json.loads, path.read_text().splitlines()), infer_schema_length=None),
    ".xlsx": lambda path: pl.DataFrame(
        (rows := list(openpyxl.load_workbook(path).active.values))[1:], rows[0], orient="row", infer_schema_length=None
    ),
}


def run_export(records, path, *options):
    return run_command("export", "-", "--out", path, *options, input=to_json_lines(records))


@pytest.mark.parametrize("suffix", READERS)
def test_export_has_one_row_for_each_live_post(tmp_path, suffix):
    records = generate_records(600)
    since, until = START + timedelta(days=1), START + timedelta(days=4)
    run_export(records, path := tmp_path / f"posts{suffix}", "--since", since, "--until", until, "--subject", "A")
    expected = [
        (post["id"], post["label"], post["text"], post["reposts"])
        for post in find_live_posts(records, since, until)
        if any(subject["name"] == "a" for subject in post["subjects"])
    ]
    assert len(expected) > 40
    assert sorted(READERS[suffix](path).select("id", "label", "text", "reposts").rows()) == sorted(expected)


@pytest.mark.parametrize("suffix", READERS)
def test_export_and_events_have_equal_summaries(tmp_path, suffix):
    records = [record | {"fields": {"shop": "york"}} for record in generate_records(200)]
    run_export(records, path := tmp_path / f"posts{suffix}")
    from_events, from_export = (
        json.loads(run_command("summary", file, "--json", "--every", "1d", input=to_json_lines(records)).stdout)
        for file in ("-", path)
    )
    for group in (from_events["all"], *from_events["groups"], from_export["all"], *from_export["groups"]):
        for post in group["worst"]:
            post["time"] = post["time"][:18]  # A cell's time has no milliseconds.
    assert (from_export["all"], from_export["groups"]) == (from_events["all"], from_events["groups"])


def test_parquet_has_typed_columns_and_copied_fields(tmp_path):
    subjects = [
        {"name": "acme", "label": "negative", "score": -0.5},
        {"name": "a; b", "label": "unknown", "score": None},
    ]
    event = {"id": "1", "label": "unknown", "model": "m", "timestamp": 1_772_359_200_000}
    records = [event | {"subjects": subjects, "fields": {"Score": 7, "url": "u"}}, event | {"id": "2"}]
    run_export(records, path := tmp_path / "posts.parquet")
    frame = pl.read_parquet(path)
    assert frame["subjects"].dtype == SUBJECTS_DTYPE
    assert frame.select("subjects", "fields.Score", "url", "created_at").rows() == [
        (subjects, 7, "u", datetime(2026, 3, 1, 10, tzinfo=UTC)),
        (None, None, None, datetime(2026, 3, 1, 10, tzinfo=UTC)),
    ]


def test_score_writes_subjects_as_structs_in_parquet(tmp_path):
    messages = to_json_lines([{"text": "Acme is awful"}, {"text": ""}, {"text": "No brand"}])
    arguments = ("score", "-", "--subject", "acme")
    run_command(*arguments, "--out", path := tmp_path / "results.parquet", input=messages)
    event = json.loads(run_command(*arguments, input=messages).stdout.splitlines()[0])
    column = pl.read_parquet(path)["subjects"]
    assert column.dtype == SUBJECTS_DTYPE
    assert column.to_list() == [event["subjects"], None, None]


def test_csv_escapes_formulas(tmp_path):
    run_export([{"id": "=1", "label": "unknown", "model": "m", "text": "=HYPERLINK(1)"}], path := tmp_path / "p.csv")
    assert READERS[".csv"](path).select("id", "text").rows() == [("'=1", "'=HYPERLINK(1)")]


@pytest.mark.parametrize("suffix", READERS)
def test_unknown_subject_gives_warning_and_empty_file(tmp_path, suffix):
    completed = run_export(generate_records(20), path := tmp_path / f"posts{suffix}", "--subject", "d")
    assert "the subject 'd'. Their subjects: a, b, c." in completed.stderr
    assert len(READERS[suffix](path)) == 0


def test_invalid_output_is_rejected_before_reading(tmp_path):
    assert "must end in" in run_command("export", "--out", tmp_path / "posts.txt", expected_status=1).stderr
    (path := tmp_path / "posts.jsonl").write_text(content := to_json_lines(generate_records(5)))
    assert "is the input" in run_command("export", path, "--out", path, expected_status=1).stderr
    assert path.read_text() == content
