import json
import sys

import pytest

import moodwire
from tests.support.processes import run_command
from tests.support.transformers import write_word_count_model

pytestmark = pytest.mark.needs_transformers

POLAR_WORD_CLASSES = dict.fromkeys(["blarg", "snorf", "grull"], "negative") | dict.fromkeys(
    ["zing", "floop", "yarn"], "positive"
)


@pytest.fixture(autouse=True)
def input_files(generate_dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_word_count_model(tmp_path / "teacher", POLAR_WORD_CLASSES, default_class="neutral")
    write_csv("posts.csv", ["text"], zip(generate_dataset(1000)[0]))


def write_csv(name, header, rows):
    with open(name, "w") as file:  # noqa: PTH123
        file.writelines(",".join(row) + "\n" for row in [header, *rows])


def train_with_teacher(*arguments, teacher="teacher", **run_options):
    return run_command("train", *arguments, "--teacher", teacher, **run_options)


def predict_labels(*texts):
    return [prediction.label for prediction in moodwire.load("model.moodwire").score_batch(texts)]


def test_unlabelled_texts_are_distilled_and_report_agreement(tmp_path):
    publish_arguments = ("posts.csv", "--from", "starter", "--publish", "--store", "store", "--out", "model.moodwire")
    output = train_with_teacher(*publish_arguments, "--report", "report.html").stdout
    assert predict_labels("the bus was zing", "my phone was grull", "the box was tevo") == [
        "positive",
        "negative",
        "neutral",
    ]
    card = moodwire.load("model.moodwire").card
    page = (tmp_path / "report.html").read_text("utf-8")
    assert card.teacher.startswith("teacher@")
    assert card.teacher in output
    assert card.teacher in page
    assert output.count("Agreement") == 2
    assert "Agreement" in page
    second_run = train_with_teacher(*publish_arguments, "--json")
    assert "has 0 texts to label" in second_run.stderr
    result = json.loads(second_run.stdout)
    assert result["agreement"] > 0.95 > result["base"]["agreement"]
    assert result["gate"]["teacher"] == card.teacher
    assert "accuracy" not in (output + page + second_run.stdout + card.model_dump_json()).lower()


def test_limit_retains_all_gold_rows(generate_dataset):
    write_csv(
        "gold.csv", ["text", "label"], [(f"{text} wug", "negative") for text in generate_dataset(200, ["neutral"])[0]]
    )
    process = train_with_teacher("posts.csv", "gold.csv", "--limit", 300, "--holdout", 0, "--json")
    assert "has 300 texts to label" in process.stderr
    assert "200 of them have labels" in process.stderr
    assert 400 < sum(json.loads(process.stdout)["data"]["fitted_rows"].values()) < 500
    assert predict_labels("the box was tevo wug", "the box was tevo", "zing") == ["negative", "neutral", "positive"]


def test_sufficient_gold_rows_are_evaluated_alone(generate_dataset):
    texts, gold_labels = generate_dataset(1000, seed=1)
    rows = [
        {"text": text} | ({"label": label} if index % 2 else {})
        for index, (text, label) in enumerate(zip(texts, gold_labels, strict=True))
    ]
    process = train_with_teacher(
        "-", "--holdout", 0.3, "--json", "--publish", "--store", "store", input="\n".join(map(json.dumps, rows))
    )
    result = json.loads(process.stdout)
    assert "agreement" not in result
    assert 0.85 < result["accuracy"] < 0.99
    assert 100 < result["rows"] < 200
    assert result["gate"]["teacher"] is None
    assert result["gate"]["rows"] <= 500


def test_unmappable_label_column_is_ignored_unless_specified(generate_dataset):
    write_csv("posts.csv", ["text", "class"], [(text, "economy") for text in generate_dataset(100)[0]])
    assert "Note: only the teacher labels posts.csv: cannot infer" in train_with_teacher("posts.csv").stderr
    assert "cannot infer" in train_with_teacher("posts.csv", "--label-column", "class", expected_status=1).stderr


def test_binary_teacher_preserves_base_neutral_class(tmp_path, generate_dataset):
    write_word_count_model(tmp_path / "two", POLAR_WORD_CLASSES, ["negative", "positive"], default_class="negative")
    neutral_texts = [f"The meeting is on {day} in room {room}" for day in ("Monday", "Tuesday") for room in range(100)]
    write_csv(
        "posts.csv",
        ["text"],
        zip(neutral_texts + [f"{text}! lovely awful" for text in generate_dataset(800, ("negative", "positive"))[0]]),
    )
    process = train_with_teacher("posts.csv", "--from", "starter", "--json", teacher="two")
    assert predict_labels("The meeting is on Monday", "zing! lovely awful", "grull! lovely awful") == [
        "neutral",
        "positive",
        "negative",
    ]
    result = json.loads(process.stdout)
    assert result["classes"] == ["negative", "neutral", "positive"]
    assert result["agreement"] > 0.9
    assert "no row is neutral" not in process.stderr


def test_teacher_skips_unsupported_languages(generate_dataset):
    write_csv(
        "posts.csv",
        ["text", "lang"],
        zip(dict.fromkeys(generate_dataset(300)[0][:200]), ["en", "de"] * 50, strict=False),
    )
    assert "has 50 texts to label" in train_with_teacher("posts.csv", "--languages", "en").stderr


def test_invalid_teacher_arguments_are_rejected(monkeypatch):
    assert "no such directory" in train_with_teacher("posts.csv", teacher="./nowhere", expected_status=1).stderr
    assert "--limit requires --teacher" in run_command("train", "posts.csv", "--limit", 5, expected_status=2).stderr
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "needs the 'teach' extra" in train_with_teacher("posts.csv", expected_status=1).stderr
