import csv
import json
import zipfile

import pytest

import moodwire
from moodwire_trainer import active_learning
from moodwire_trainer.datasets.loader import DatasetOptions, load_dataset
from moodwire_trainer.overrides import apply_word_overrides
from tests.support.processes import run_command

FORMULA_TEXTS = [
    '=HYPERLINK("http://x", "café")',
    "@joss one, two\nthree",
    "+1 for that",
    "{=SUM(A1)} here",
    "http://a.b is it",
]


@pytest.fixture(autouse=True)
def posts_file(generate_dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts = generate_dataset(500)[0]
    (tmp_path / "posts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def read_annotation_csv(name):
    with open(name, encoding="utf-8-sig", newline="") as file:  # noqa: PTH123
        return list(csv.DictReader(file))


def test_selection_prefers_uncertain_texts_and_excludes_near_duplicates(generate_dataset):
    model = moodwire.load()
    uncertain_texts = generate_dataset(200)[0]
    confident_texts = [f"awful terrible horrible worst {text}" for text in generate_dataset(200, seed=1)[0]]
    near_duplicates = [
        f"RT @fan{index}: the good old bad ferry to the island sails again on day {index}" for index in range(200)
    ]
    selected = active_learning.select_informative_texts(
        model, list(dict.fromkeys(confident_texts + near_duplicates + uncertain_texts)), 600
    )
    assert not set(selected[:10]) & set(confident_texts)
    assert len(set(selected) & set(near_duplicates)) == 1
    assert len(selected) == len(set(selected)) < 400


def test_selection_covers_each_subject():
    texts = [
        f"{subject} w{subject}{index} x{subject}{index}"
        for subject in ("kettle", "ferry", "router", "sofa")
        for index in range(50)
    ]
    assert len({text.split()[0] for text in active_learning.select_informative_texts(moodwire.load(), texts, 8)}) == 4


def test_candidates_are_bounded_and_independent_of_batching(monkeypatch):
    monkeypatch.setattr(active_learning, "MAX_CANDIDATES", 20)
    texts = [f"text {index}" for index in range(500)]
    model = moodwire.load()
    candidates = active_learning.collect_candidates(
        (texts[start : start + 50] for start in range(0, 500, 50)), model, None
    )
    assert len(candidates) == 20
    assert candidates == active_learning.collect_candidates([texts[::-1]], model, None)


def test_annotation_file_trains_and_next_sample_excludes_its_rows(tmp_path):
    run_command("sample", "posts.jsonl", "--count", 60, "--out", "first.csv")
    rows = read_annotation_csv("first.csv")
    assert len(rows) == 60
    assert all(row["guess"] == moodwire.load().score(row["text"]).label for row in rows)
    assert "no labelled rows" in run_command("train", "first.csv", expected_status=1).stderr
    lines = (tmp_path / "first.csv").read_text("utf-8").splitlines()
    annotated_lines = [line + ("positive" if "zing" in line else "negative") for line in lines[1:51]]
    (tmp_path / "first.csv").write_text("\n".join([lines[0], *annotated_lines, *lines[51:]]), "utf-8")
    assert "10 no label" in run_command("train", "first.csv", "--from", "starter", "--holdout", 0).stderr
    assert "exists" in run_command("sample", "posts.jsonl", "--out", "first.csv", expected_status=1).stderr
    run_command("sample", "posts.jsonl", "--model", "model.moodwire", "--out", "second.csv")
    assert not {row["text"] for row in rows[:50]} & {row["text"] for row in read_annotation_csv("second.csv")}


@pytest.mark.parametrize("name", ["out.csv", "out.xlsx"])
def test_annotation_file_escapes_formulas_and_round_trips(tmp_path, name):
    (tmp_path / "posts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in FORMULA_TEXTS))
    run_command("sample", "posts.jsonl", "--out", name)
    assert sorted(load_dataset([tmp_path / name], DatasetOptions(labelled=False)).texts) == sorted(FORMULA_TEXTS)
    if name.endswith("csv"):
        assert not any(row["text"].startswith(tuple("=+-@")) for row in read_annotation_csv(name))
    else:
        worksheet_xml = zipfile.ZipFile(name).read("xl/worksheets/sheet1.xml")
        assert b"<f>" not in worksheet_xml
        assert b"<f " not in worksheet_xml
        assert b"hyperlink" not in worksheet_xml


def test_disagreements_option_selects_differing_predictions():
    sample_arguments = ("sample", "posts.jsonl", "--disagreements", "--store", "store", "--out", "out.csv")
    run_command("models", "publish", "starter", "--store", "store")
    assert "no shadow model" in run_command(*sample_arguments, expected_status=1).stderr
    moodwire.save(apply_word_overrides(moodwire.load(), {"zing": "positive"}), "shadow.moodwire")
    run_command("models", "publish", "shadow.moodwire", "--shadow", "--store", "store")
    run_command(*sample_arguments)
    assert all("zing" in row["text"] and row["guess"] != row["shadow_guess"] for row in read_annotation_csv("out.csv"))
