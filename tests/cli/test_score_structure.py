"""`score` on exports whose texts are placeholders, or are nested in strings, spans, wrappers and replies."""

import json
from pathlib import Path

import pytest

from tests.support.processes import run_command

INPUT_DIRECTORY = Path(__file__).parents[1] / "unit" / "parsing" / "inputs"


def run_score(name):
    process = run_command("score", INPUT_DIRECTORY / name, "--include-text")
    return [json.loads(line) for line in process.stdout.splitlines()], process.stderr


@pytest.mark.parametrize(
    ("name", "text_by_id"),
    [
        ("json-in-message.jsonl", {"l1": "Terrible delivery"}),
        ("rich-text-array.json", {"2": "Lovely kettle", "3": "Support at @kettleco is useless"}),
        ("json-shape.json", {"101": "Crashes at launch", "102": "Love the widgets"}),
        ("nested-replies.json", {"1": "Love it", "2": "Mine broke, awful", "3": "Nice colour"}),
    ],
)
def test_every_text_is_scored_under_its_id(name, text_by_id):
    assert [(event["id"], event["text"]) for event in run_score(name)[0]] == list(text_by_id.items())


def test_placeholder_cells_are_skipped():
    lines, stderr = run_score("placeholder.csv")
    assert [(line["id"], line["text"]) for line in lines if "label" in line] == [("5", "Awful packaging")]
    assert "1 labelled, 4 skipped" in stderr


def test_steam_ids_times_and_language_names_are_read():
    events, _ = run_score("steam-fields.json")
    assert [(event["id"], event["lang"], event["created_at"]) for event in events] == [
        ("9001", "en", "2024-04-24T23:06:40Z"),
        ("9002", "de", "2024-04-26T02:53:20Z"),
    ]
