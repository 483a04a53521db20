"""The commands, run on tables whose cells or labels need care."""

import csv
import json
from pathlib import Path

import pytest

from tests.support.processes import run_command

INPUT_DIRECTORY = Path(__file__).parents[1] / "unit" / "files" / "inputs"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("leading-space.csv", [["id", "review"], ["1", "  Lovely crew"], ["2", "Cold meal"]]),
        (
            "sheets-differ.xlsx",
            [
                ["review", "rating", "Parking", "Wait"],
                ["Great coffee", "5", "free", ""],
                ["Rude barista", "1", "", "10 min"],
            ],
        ),
    ],
)
def test_output_file_preserves_cells(tmp_path, name, expected):
    run_command("score", INPUT_DIRECTORY / name, "--out", tmp_path / "out.csv")
    rows = csv.reader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())
    assert [row[: len(expected[0])] for row in rows] == expected


def test_piped_table_with_unknown_header_is_scored():
    process = run_command("score", "-", input=(INPUT_DIRECTORY / "foreign-header.csv").read_bytes())
    assert [json.loads(line)["created_at"][:10] for line in process.stdout.splitlines()] == ["2025-01-20", "2025-01-21"]
    assert "text from 'comentário', time from 'data'" in process.stderr


def test_evaluate_reads_stars_spelt_in_words():
    stderr = run_command("evaluate", INPUT_DIRECTORY / "label-spelling.csv").stderr
    assert "4 rows used (2 negative, 2 positive), 1 dropped: 1 with three stars" in stderr


def test_evaluate_reads_boolean_votes():
    stderr = run_command("evaluate", INPUT_DIRECTORY.parents[1] / "parsing" / "inputs" / "steam-fields.json").stderr
    assert "label from 'voted_up'" in stderr
    assert "2 rows used (1 negative, 1 positive)" in stderr
