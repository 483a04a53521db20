"""The formula escape in CSV output, and its removal when the file is read back."""

import json

import polars as pl
import pytest

from moodwire.files.writers import write_csv, write_xlsx
from moodwire_trainer.datasets.loader import load_dataset
from tests.support.processes import run_command

QUOTED_TEXTS = ["'@ann is right', he said", "'=' is a sign", "'-1' they said"]


def create_frame(texts):
    return pl.DataFrame({"text": texts, "label": ["positive"] * len(texts)})


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".xlsx"])
def test_training_keeps_apostrophes_in_unescaped_formats(tmp_path, suffix):
    frame = create_frame(QUOTED_TEXTS)
    path = tmp_path / f"rows{suffix}"
    if suffix == ".xlsx":
        write_xlsx(path, frame.columns, [frame], untyped_columns=set())
    else:
        (frame.write_ndjson if suffix == ".jsonl" else frame.write_parquet)(path)
    assert load_dataset([path]).texts == QUOTED_TEXTS


def test_csv_escape_round_trips_through_training(tmp_path):
    texts = ["@ann hi", "=1+1", "- bad", " + good", "\tindented", "'tis fine", "-2.5", "'-2.5"]
    frame = create_frame(texts)
    write_csv(tmp_path / "rows.csv", frame.columns, [frame])
    assert load_dataset([tmp_path / "rows.csv"]).texts == texts


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet", ".jsonl"])
def test_summary_unescapes_subjects_and_texts(tmp_path, suffix):
    texts = ["@united is awful", "acme is great but @united lost my bag, awful", "@united is terrible"]
    texts += [] if suffix == ".csv" else ["'@united is horrible', he said"]
    lines = "\n".join(json.dumps({"text": text}) for text in texts)
    run_command("score", "-", "--subject", "@united; acme", "--out", tmp_path / f"out{suffix}", input=lines)
    output = run_command("summary", tmp_path / f"out{suffix}", "--json", "--worst", 4).stdout
    groups = {group["name"]: group["count"] for group in json.loads(output)["groups"]}
    assert groups == {"@united": len(texts), "acme": 1}
    assert json.dumps(texts[-1]) in output
