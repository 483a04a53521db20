import json
import re

import pytest
from typer.testing import CliRunner

import moodwire
from moodwire_cli.commands import evaluate, explain, train
from tests.support import processes

MARKUP_TEXT = "zing <script>alert(1)</script> [bold]x \x1b[31m $a"


def invoke_command(command, *arguments):
    return CliRunner().invoke(command.app, list(arguments), catch_exceptions=False).stdout


@pytest.fixture(autouse=True)
def rows_file(generate_dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [*zip(*generate_dataset(400, ("negative", "positive"), noise=0), strict=True), (MARKUP_TEXT, "negative")]
    (tmp_path / "rows.jsonl").write_text(
        "".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in rows)
    )


def test_trained_model_is_evaluated_and_explained():
    training_result = json.loads(invoke_command(train, "rows.jsonl", "--out", "m", "--json"))
    assert training_result["model"] == moodwire.load("m").version
    assert set(training_result["most_positive_words"][:3]) == {"zing", "floop", "yarn"}
    evaluation = json.loads(invoke_command(evaluate, "rows.jsonl", "--model", "m", "--json"))
    assert evaluation["rows"] == 401
    assert (
        min(evaluation["accuracy"], evaluation["macro_recall"], evaluation["macro_f1"], training_result["accuracy"])
        > 0.95
    )
    assert "Macro F1" in invoke_command(evaluate, "rows.jsonl", "--model", "m")
    explanation = json.loads(invoke_command(explain, "so zing", "--model", "m", "--json"))
    assert (
        max(explanation["contributions"], key=lambda contribution: contribution["logits"]["positive"])["feature"]
        == "zing"
    )


def test_evaluate_reports_unknown_rate(tmp_path):
    (tmp_path / "few.csv").write_text(
        "text,lang,label\nlovely,en,positive\nlovely,nl,positive\nqzx,,negative\nawful,,negative"
    )
    evaluation = json.loads(invoke_command(evaluate, "few.csv", "--json"))
    assert (evaluation["unknown_share"], evaluation["by_class"]["positive"]["recall"]) == (0.5, 0.5)
    assert re.search(r"Unknown rate +0.5000", invoke_command(evaluate, "few.csv"))


def test_adapted_model_is_compared_with_base(tmp_path):
    adapt_arguments = ("rows.jsonl", "--from", "starter")
    training_result = json.loads(invoke_command(train, *adapt_arguments, "--json"))
    assert training_result["base"]["model"] == moodwire.load().version
    assert training_result["base"]["rows"] == training_result["rows"]
    base_recall, adapted_recall = (
        result["by_class"]["positive"]["recall"] for result in (training_result["base"], training_result)
    )
    assert base_recall < 0.7 < adapted_recall
    assert re.search(
        rf"Recall of positive +{base_recall:.4f} +{adapted_recall:.4f}",
        invoke_command(train, *adapt_arguments, "--report", "report.html"),
    )
    page = re.sub(r"(<[^>]*>|\s)+", " ", (tmp_path / "report.html").read_text("utf-8"))
    assert f"Recall of positive {base_recall:.3f} {adapted_recall:.3f}" in page
    assert "Unknown rate" in page


def test_explain_sanitizes_control_characters():
    output = invoke_command(explain, "lovely \x1b[31m \u202e [/bold]")
    assert "lovely" in output
    assert "(intercept)" in output
    assert "\x1b" not in output
    assert "\u202e" not in output


@pytest.mark.parametrize(("recipe", "chart_count"), [("freq", 3), ("counts", 2)])
def test_report_is_self_contained_and_escapes_text(tmp_path, recipe, chart_count):
    invoke_command(train, "rows.jsonl", "--recipe", recipe, "--holdout", "0", "--report", "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert page.count('src="data:') == page.count("src=") == chart_count
    assert "<script" not in page
    assert recipe == "counts" or "&lt;script&gt;" in page


@pytest.mark.parametrize("content", ['["zing", "blarg"]', "\ufeffZing\r\nblarg\r\n", "zing, blarg"])
def test_vocabulary_file_formats_are_read(tmp_path, content):
    (tmp_path / "words").write_text(content, "utf-8")
    assert (
        json.loads(invoke_command(train, "rows.jsonl", "--recipe", "counts", "--vocabulary", "words", "--json"))[
            "features"
        ]
        == 2
    )


@pytest.mark.slow
def test_gate_prints_class_metrics_and_rejects_rolled_back_version(tmp_path):
    store_options = ("--store", tmp_path / "models")
    publish_arguments = ("train", "rows.jsonl", "--from", "starter", "--publish", *store_options)
    output = processes.run_command(*publish_arguments).stdout
    assert "Recall of negative" in output
    assert output.endswith(f"in {tmp_path / 'models'}.\n")
    processes.run_command("models", "rollback", *store_options)
    assert (
        "Rejected: this version was rolled back" in processes.run_command(*publish_arguments, expected_status=3).stdout
    )
    processes.run_command(*publish_arguments, "--force")
    processes.run_command(*publish_arguments)
    for file in (tmp_path / "models").glob("*.model"):
        file.write_text("corrupt")
    assert (
        "can be loaded; the gate has no model to compare with, so publish with --force"
        in processes.run_command(*publish_arguments, expected_status=1).stderr
    )
    processes.run_command(*publish_arguments, "--force")


def test_language_column_sets_model_languages(tmp_path, generate_dataset):
    rows = "".join(f"{text},de,{label}\n" for text, label in zip(*generate_dataset(100), strict=True))
    (tmp_path / "german.csv").write_text(f"text,lang,label\n{rows}")
    assert json.loads(invoke_command(train, "german.csv", "--json"))["languages"] == ["de"]


def test_output_path_cannot_overwrite_input():
    with pytest.raises(moodwire.MoodwireError, match="would overwrite an input"):
        invoke_command(train, "rows.jsonl", "--out", "rows.jsonl")
