"""Evaluation counts a row labelled `unknown` separately, and never as correct."""

import json
import math
import re

import pytest

import moodwire
from moodwire_trainer import evaluate
from tests.support.processes import run_command

DUTCH_TEXTS = ["Het pakket is dinsdagmiddag aangekomen", "De winkel gaat om negen uur in de ochtend open"]


def test_evaluate_reports_unknown_rows_in_separate_column(tmp_path):
    rows = [*(f"{text},neutral" for text in DUTCH_TEXTS), "Great kettle,positive", "Awful kettle,negative"]
    (tmp_path / "rows.csv").write_text("\n".join(["text,label", *rows]), "utf-8")
    metrics = json.loads(run_command("evaluate", tmp_path / "rows.csv", "--json").stdout)
    assert metrics["accuracy"] == 0.5
    assert metrics["macro_recall"] == metrics["macro_f1"] == pytest.approx(2 / 3)
    assert metrics["by_class"]["neutral"] == {"recall": 0, "precision": 0}
    assert metrics["confusion"] == [[1, 0, 0], [0, 0, 0], [0, 0, 1]]
    assert metrics["unknown_rows"] == [0, 2, 0]
    assert re.search(
        r"positive +unknown\s.*neutral +0 +0 +0 +2", run_command("evaluate", tmp_path / "rows.csv").stdout, re.S
    )


def test_unknown_rows_count_as_incorrect():
    metrics = evaluate(moodwire.load(), DUTCH_TEXTS, ["neutral"] * 2)
    assert (metrics.accuracy, metrics.macro_recall, metrics.macro_f1) == (0, 0, 0)
    assert metrics.log_loss == pytest.approx(math.log(3))
