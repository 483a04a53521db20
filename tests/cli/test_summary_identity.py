"""`summary` counts each live post once."""

import json
from collections import Counter
from datetime import timedelta
from pathlib import Path

import pytest

from moodwire import frame_spool
from moodwire.summary import posts
from tests.support.posts import START, find_live_posts, generate_records, to_json_lines
from tests.support.processes import run_command

INPUTS = Path(__file__).with_name("inputs")
TWEETS = [
    {"id_str": "1", "text": "Acme is awful", "created_at": "Sun Mar 01 10:00:00 +0000 2026", "user": {"id": 1}},
    {"id_str": "2", "text": "Acme is terrible, call 555 0100", "user": {"id": 1}},
    {"id_str": "3", "text": "RT @a: Acme is", "user": {}, "retweeted_status": {"id_str": "1", "text": "Acme is awful"}},
    {
        "id_str": "4",
        "text": "RT @a: Acme",
        "user": {},
        "retweeted_status": {"id_str": "2", "text": "Acme is terrible, call 555"},
    },
    {"delete": {"status": {"id": 2, "id_str": "2"}}},
]


def run_summary(source, *options, input=""):
    return json.loads(run_command("summary", source, "--json", *options, input=input).stdout)


def build_event(**overrides):
    return {"id": "1", "label": "negative", "score": -0.5, "model": "m", "text": "awful"} | overrides


def test_chunked_summary_matches_reference(monkeypatch):
    records = generate_records(3000)
    lines = to_json_lines(records).encode().splitlines()
    monkeypatch.setattr(posts, "read_file_events", lambda *_: [lines[i : i + 300] for i in range(0, 3000, 300)])
    monkeypatch.setattr(posts, "_BATCH_RECORDS", 1)
    monkeypatch.setattr(frame_spool, "_CHUNK_ROWS", 1000)
    since, until = START + timedelta(days=2), START + timedelta(days=4)
    result = run_summary("-", "--every", "1d", "--since", since, "--until", until, "--baseline", "1d")
    assert len(result["groups"]) == 3
    for group in [result["all"], *result["groups"]]:

        def select_mentions(start, end, name=group.get("name")):  # noqa: B008
            live_posts = find_live_posts(records, start, end)
            return [
                (post, item) for post in live_posts for item in [post, *post["subjects"]] if item.get("name") == name
            ]

        mentions = select_mentions(since, until)
        assert Counter((post["created_at"][:10], item["label"]) for post, item in mentions) == {
            (period["start"][:10], label): count
            for period in group["periods"]
            for label, count in period["labels"].items()
        }
        assert group["reposts"] == sum(post["reposts"] for post, _ in mentions) > 0
        baseline_mentions = select_mentions(since - timedelta(days=1), since)
        assert group["baseline"]["labels"] == Counter(item["label"] for _, item in baseline_mentions)
        labels = group["labels"]
        known_count = group["count"] - labels["unknown"]
        assert group["net"] == round((labels["positive"] - labels["negative"]) / known_count, 4)
        assert group["shares"]["neutral"] == round(labels["neutral"] / known_count, 4)
        if "name" in group:
            complaints = sorted((item["score"], post["text"]) for post, item in mentions if item["label"] == "negative")
            assert [(post["score"], post["text"]) for post in group["worst"]] == complaints[:3]


def test_latest_version_is_selected_by_source_position():
    events = [
        build_event(label="positive", timestamp=20, offset=7),
        build_event(timestamp=20, offset=6),
        build_event(timestamp=10, offset=900),
    ]
    result = run_summary("-", input=to_json_lines(events))
    assert (result["all"]["count"], result["all"]["labels"]["positive"], result["superseded"]) == (1, 1, 2)


@pytest.mark.parametrize(
    "deletion_position, event_position, expected_count",
    [
        ({}, {"created_at": "2026-03-01T10:00:00Z"}, 0),
        ({"timestamp": 1_800_000_000_000}, {"timestamp": 1_800_000_000_001, "created_at": "2026-03-01T10:00:00Z"}, 0),
        ({"timestamp": 5, "offset": 2}, {"timestamp": 5, "offset": 1}, 0),
        ({"timestamp": 5, "offset": 2}, {"timestamp": 5, "offset": 3}, 1),
        ({"timestamp": 5}, {"timestamp": 6, "created_at": "2026-03-01T10:00:00Z"}, 1),
        ({}, {}, 1),
    ],
    ids=["early notice", "redelivered", "earlier offset", "reused key", "created later", "reused key in file"],
)
def test_event_after_deletion_counts_only_if_id_was_reused(deletion_position, event_position, expected_count):
    records = [{"id": "1", "deleted": True} | deletion_position, build_event(**event_position)]
    result = run_summary("-", input=to_json_lines(records))
    assert (result["all"]["count"], result["deleted"]) == (expected_count, 1 - expected_count)
    assert len(result["all"]["worst"]) == expected_count


def score_to_file(tmp_path, source, suffix, *options):
    """Return the path of a `score --out` file, or of the events if `suffix` is None."""
    path = tmp_path / f"out{suffix or '.events'}"
    if suffix:
        run_command("score", source, "--out", path, *options)
    else:
        path.write_text(run_command("score", source, "--include-text", *options).stdout)
    return path


@pytest.mark.parametrize("suffix", [None, ".csv", ".xlsx", ".parquet", ".jsonl"])
def test_edited_and_deleted_posts_in_every_output(tmp_path, suffix):
    result = run_summary(score_to_file(tmp_path, INPUTS / "edits.jsonl", suffix))
    assert (result["all"]["count"], result["superseded"], result["deleted"]) == (1, 3, 1)
    assert [(post["id"], post["text"]) for post in result["all"]["worst"]] == [("7", "Acme is terrible")]
    assert "555" not in json.dumps(result["all"]["worst"][0] | {"score": None, "model": None, "words_model": None})


@pytest.mark.parametrize("suffix", [None, ".csv", ".parquet", ".jsonl"])
def test_reposts_of_deleted_tweet_are_not_quoted(tmp_path, suffix):
    (source := tmp_path / "tweets.jsonl").write_text(to_json_lines(TWEETS))
    result = run_summary(score_to_file(tmp_path, source, suffix))
    assert (result["all"]["count"], result["all"]["reposts"], result["deleted"]) == (1, 1, 2)
    assert [post["text"] for post in result["all"]["worst"]] == ["Acme is awful"]


def test_result_file_is_read_with_nested_id_path(tmp_path):
    changes = [{"op": "u", "source": {}, "after": {"review": 7, "text": text}} for text in ("lovely", "awful")]
    (source := tmp_path / "changes.jsonl").write_text(to_json_lines(changes))
    options = ("--id-path", "after.review")
    result = run_summary(score_to_file(tmp_path, source, ".csv", *options), *options)
    assert (result["all"]["count"], result["all"]["worst"][0]["id"]) == (1, "7")


def test_column_that_equals_id_is_a_field(tmp_path):
    (source := tmp_path / "in.csv").write_text("id,text,shop\n1,awful,1\n2,lovely,1\n")
    result = run_summary(score_to_file(tmp_path, source, ".csv"), "--by", "shop")
    assert [(group["name"], group["count"]) for group in result["groups"]] == [("1", 2)]


def test_rows_without_ids_in_different_files_are_distinct(tmp_path):
    (source := tmp_path / "in.csv").write_text("text\nawful\nlovely\n")
    for name in "ab":
        run_command("score", source, "--out", tmp_path / "results" / f"{name}.csv")
    assert run_summary(tmp_path / "results")["all"]["count"] == 4


def test_subject_that_starts_like_formula_is_one_group(tmp_path):
    path = score_to_file(tmp_path, INPUTS / "handle-subject.jsonl", ".csv", "--subject", "@united", "--subject", "acme")
    assert {group["name"]: group["count"] for group in run_summary(path)["groups"]} == {"@united": 3, "acme": 1}


@pytest.mark.parametrize("options", [(), ("--text-column", "Said")])
def test_result_file_with_custom_columns(tmp_path, options):
    path = score_to_file(tmp_path, INPUTS / "custom-columns.csv", ".csv", "--text-column", "Said")
    result = run_summary(path, "--by", "Shop", *options)
    assert {group["name"]: group["count"] for group in result["groups"]} == {"@leeds": 1, "york": 1}
    assert [post["text"] for post in result["all"]["worst"]] == ["awful kettle and broken lid"]


def test_result_file_without_detectable_text_is_counted(tmp_path):
    (source := tmp_path / "in.csv").write_text(
        "Pros,Cons\n" + "it is a lovely red kettle,the lid is awful and broke\n" * 2
    )
    result = run_summary(score_to_file(tmp_path, source, ".csv", "--text-column", "Cons"))
    assert result["all"]["labels"]["negative"] == 2
    assert "--text-column" in result["notes"][0]


@pytest.mark.parametrize("name", ["time-year1.jsonl", "time-year9999.jsonl"])
@pytest.mark.parametrize("options", [(), ("--every", "7d")])
def test_placeholder_time_counts_as_no_time(tmp_path, name, options):
    result = run_summary(score_to_file(tmp_path, INPUTS / name, None), "--report", tmp_path / "page.html", *options)
    assert [(bool(period["start"]), period["count"]) for period in result["all"]["periods"]] == [(True, 1), (False, 1)]
    assert result["first"] == result["last"] == "2026-03-01T10:00:00Z"
