"""The commands, run on small synthetic files in the formats of real exports."""

import gzip
import json
from pathlib import Path

import pytest

from tests.support.processes import run_command

INPUT_DIRECTORY = Path(__file__).parents[1] / "unit" / "files" / "inputs"
NEGATIVE = "negative"
POSITIVE = "positive"
MESSAGE_CASES = [json.loads(line) for line in (INPUT_DIRECTORY / "messages.jsonl").read_bytes().splitlines()]


def run_score(source, *options, **run_options):
    """Return the events and the standard error of `moodwire score`."""
    process = run_command("score", source, "--include-text", *options, **run_options)
    return [json.loads(line) for line in process.stdout.splitlines()], process.stderr


def get_column(events, name):
    return [event.get(name) for event in events]


@pytest.mark.parametrize(
    ("name", "ids"),
    [
        ("tweets.js", ["101", "102"]),
        ("snscrape.jsonl", ["201", "202"]),
        ("twarc2-page.jsonl", ["301", "302"]),
        ("youtube.json", ["y1", "y2"]),
        ("reddit-submissions.jsonl", ["s1", "s2"]),
        ("reddit-comments.zst", ["c1", "c2"]),
        ("text-tweet-column.csv", ["1", "2"]),
        ("google-play.csv", ["g1", "g2"]),
        ("google-play.json", ["g1", "g2"]),
    ],
)
def test_export_is_scored_identically_from_file_and_pipe(name, ids):
    events, _ = run_score(INPUT_DIRECTORY / name)
    assert (get_column(events, "id"), get_column(events, "label")) == (ids, [POSITIVE, NEGATIVE])
    assert run_score("-", input=(INPUT_DIRECTORY / name).read_bytes())[0] == events


@pytest.mark.parametrize("name", ["google-play.csv", "google-play.json"])
def test_selected_columns_and_skip_count_are_reported(name):
    events, stderr = run_score(INPUT_DIRECTORY / name)
    assert get_column(events, "created_at") == ["2024-03-05T09:00:00Z"] * 2
    assert "text from 'content', id from 'reviewId', time from 'at'" in stderr
    assert "2 labelled, 1 skipped" in stderr
    assert "2 rows used (1 negative, 1 positive)" in run_command("evaluate", INPUT_DIRECTORY / name).stderr


def test_play_console_dates_and_languages_are_parsed():
    events, _ = run_score(INPUT_DIRECTORY / "play-console.csv")
    assert get_column(events, "created_at") == [f"2024-03-0{day}T09:00:00Z" for day in (5, 6, 7)]
    assert (get_column(events, "lang"), events[2]["label"]) == (["en", "en", "de"], "positive")


def test_flattened_retweet_uses_original_text():
    (event,), _ = run_score(INPUT_DIRECTORY / "twarc2-flat-retweet.jsonl")
    assert (event["id"], event["label"]) == ("311", NEGATIVE)
    assert event["text"].endswith("I hate it")


def test_double_encoded_json_is_decoded():
    assert get_column(run_score(INPUT_DIRECTORY / "double-encoded.jsonl")[0], "id") == ["d1"]


def test_utf8_with_invalid_byte_is_read_as_repairable_code_page():
    events, stderr = run_score(INPUT_DIRECTORY / "stray-byte.csv")
    assert events[0]["text"].encode("latin-1").decode() == "It isn’t good 😡"
    assert get_column(events, "label") == [NEGATIVE, NEGATIVE, POSITIVE, POSITIVE]
    assert "it is not valid UTF-8, and is read as iso8859-1" in stderr
    _, stderr = run_score(INPUT_DIRECTORY / "stray-byte.csv", "--encoding", "utf-8", expected_status=1)
    assert "line 5 is not valid utf-8" in stderr


def test_cp1251_is_detected():
    assert run_score(INPUT_DIRECTORY / "windows-1251.csv")[0][1]["text"] == "Сломался через неделю, не советую"


def test_carriage_return_in_text_does_not_split_row():
    events, _ = run_score(INPUT_DIRECTORY / "bare-cr.csv")
    assert get_column(events, "text") == ["Lovely kettle", "Bought it on Monday\rawful and it leaks", "Works a treat"]


def test_path_options_accept_column_names():
    text_options = ["--text-path", "Review Title", "--text-path", "Review Text"]
    events, _ = run_score(
        INPUT_DIRECTORY / "named-columns.csv", *text_options, "--time-path", "Review Date", "--copy-path", "Review Text"
    )
    assert get_column(events, "text") == ["Kettle\nAwful, it leaks", "Lamp", "Fan\nWorks a treat"]
    assert (events[0]["created_at"], events[0]["fields"]) == (
        "2024-03-05T00:00:00Z",
        {"Review Text": "Awful, it leaks"},
    )
    assert (
        "3 rows used"
        in run_command(
            "evaluate", INPUT_DIRECTORY / "named-columns.csv", *text_options, "--neutral-stars", "--label-map", "stars"
        ).stderr
    )


@pytest.mark.parametrize("option", ["--text-path", "--id-path", "--time-path", "--language-path", "--copy-path"])
@pytest.mark.parametrize("name", ["Reveiw", "Stars.0"])
def test_unknown_column_name_is_an_error(option, name):
    events, stderr = run_score(INPUT_DIRECTORY / "named-columns.csv", option, name, expected_status=1)
    assert not events
    assert repr(name) in stderr
    assert "'Review Title', 'Review Text'" in stderr


@pytest.mark.parametrize(
    "content", ["text,date,lang\na,soon,Elvish\n", '{"text": "a", "date": "soon", "lang": "Elvish"}']
)
def test_invalid_times_and_languages_are_reported(content):
    _, stderr = run_score("-", input=content)
    assert "times like 'soon' are not read" in stderr
    assert "languages like 'Elvish' are not read" in stderr


def test_unmatched_path_is_reported():
    assert (
        "nothing at 'sku'"
        in run_score(INPUT_DIRECTORY / "snscrape.jsonl", "--copy-path", "sku", "--copy-path", "user.id")[1]
    )


def test_rounded_ids_are_replaced():
    events, stderr = run_score(INPUT_DIRECTORY / "rounded-ids.csv")
    assert len(set(get_column(events, "id"))) == 3
    assert "1.23E+18 were rounded" in stderr


@pytest.mark.parametrize("content", ["id,text\n2,a\n,b\n", '{"text": "a"}\n{"id": 1, "text": "b"}\n'])
def test_generated_ids_do_not_collide_with_explicit_ids(content):
    assert len(set(get_column(run_score("-", input=content)[0], "id"))) == 2


def test_header_sorted_into_data_loses_no_row():
    assert (
        "4 rows used (1 negative, 3 positive)"
        in run_command("evaluate", INPUT_DIRECTORY / "header-sorted-down.csv").stderr
    )


def test_reddit_score_is_not_a_rating(tmp_path):
    (tmp_path / "a.csv").write_text("body,subreddit,score\nLovely,kettles,1\nAwful,kettles,5\n")
    for path in (INPUT_DIRECTORY / "reddit-comments.jsonl", tmp_path / "a.csv"):
        assert "'score' counts votes" in run_command("evaluate", path, expected_status=1).stderr


def test_scale_from_minus_two_to_two_is_inferred():
    assert (
        "(2 negative, 1 neutral, 2 positive)"
        in run_command("evaluate", INPUT_DIRECTORY / "scale-minus2-to-2.csv").stderr
    )


@pytest.mark.parametrize("case", MESSAGE_CASES, ids=lambda case: case["name"])
def test_newer_message_formats_are_scored(case):
    events, stderr = run_score("-", input=json.dumps(case["value"]))
    if case["right"] == "skip":
        assert "0 labelled, 1 skipped" in stderr
        return
    (event,) = events
    assert event["label"] == case["right"].partition(",")[0]
    assert not event["text"].endswith("…")
    expected_id_and_time = {
        "jetstream-v2": ("at://did:plc:a/app.bsky.feed.post/k", "2026-08-01T00:00:00Z"),
        "debezium-mongo": ("596e275826f08b2730779e1f", "2023-11-14T22:13:20Z"),
    }
    if case["name"] in expected_id_and_time:
        assert (event["id"], event["created_at"]) == expected_id_and_time[case["name"]]


def test_missing_text_error_lists_keys_and_option(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"items": [{"etag": 1, "snippet": {"said": "Lovely"}}]}))
    assert (
        "'etag', 'snippet.said'; specify its key or path with --text-column"
        in run_score(tmp_path / "a.json", expected_status=1)[1]
    )
    assert get_column(run_score(tmp_path / "a.json", "--text-column", "snippet.said")[0], "label") == [POSITIVE]


def test_piped_table_without_text_alias_is_rejected():
    assert (
        "'a', 'said'; specify one with --text-column"
        in run_score("-", input="a,said\n1,Lovely\n", expected_status=1)[1]
    )
    assert get_column(run_score("-", "--text-column", "said", input="a,said\n1,Lovely\n")[0], "label") == [POSITIVE]


def test_directory_is_read_in_natural_order(tmp_path):
    (tmp_path / "day=1").mkdir()
    content_by_name = {
        "part-10.csv": b"text\nc\n",
        "part-2.gz": gzip.compress(b"text\nb\n"),
        "day=1/0.json": b'{"text": "a"}',
    }
    for name, content in (content_by_name | {"_SUCCESS": b"{}", ".crc": b"\0", "part-3.csv": b""}).items():
        (tmp_path / name).write_bytes(content)
    events, stderr = run_score(tmp_path)
    assert get_column(events, "id") == ["day=1/0.json:1", "part-2.gz:1", "part-10.csv:1"]
    assert get_column(events, "text") == ["a", "b", "c"]
    assert stderr.count("text from") == 1


def test_subdirectories_are_read_except_metadata_and_symlinks(tmp_path):
    for name in ("2026/03/a.csv", "2026/b.csv", "c.csv", "_temporary/0/d.csv", "_delta_log/e.csv", ".git/f.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("text\nfine\n")
    (tmp_path / "2026/loop").symlink_to(tmp_path)
    events, stderr = run_score(tmp_path)
    assert get_column(events, "id") == ["2026/03/a.csv:1", "2026/b.csv:1", "c.csv:1"]
    assert "_delta_log" in stderr
    assert "loop" in stderr


@pytest.mark.parametrize(
    ("options", "env", "expected"),
    [
        (["--text-path", "Review, full"], {}, "Lovely"),
        ([], {"MOODWIRE_TEXT_PATH": "Title,Review, full"}, "Kettle\nLovely"),
        (["--text-path", r"Title,a\,b"], {}, "Kettle\nGood"),
    ],
)
def test_path_may_contain_comma(tmp_path, options, env, expected):
    (tmp_path / "a.csv").write_text('Title,"Review, full","a,b"\nKettle,Lovely,Good\n')
    events, _ = run_score(tmp_path / "a.csv", *options, "--copy-path", "Review, full", env=env)
    assert (events[0]["text"], events[0]["fields"]) == (expected, {"Review, full": "Lovely"})
