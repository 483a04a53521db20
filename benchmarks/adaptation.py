"""The fine-tuning results in docs/pretrained-models.md: python -m benchmarks.adaptation [NAME]

`domains` fits 300 labels of a new domain. `jobs` runs `train --from --publish` on thousands of rows.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import moodwire
from benchmarks.corpus import PRETRAINED_MODELS, load_rows, load_shuffled_rows
from moodwire_schemas.labels import LABELS, NEGATIVE, NEUTRAL, POSITIVE
from moodwire_trainer import TrainOptions, train
from moodwire_trainer.evaluation.metrics import compute_evaluation

# Neither pretrained model was fitted on these sets.
TEST_SETS = ("reviews/amazon-instruments", "reviews/rt-polarity", "reviews/cr")
VALIDATION_SETS = ("reviews/mpqa", "tweets/sentiment140-100k", "reviews/imdb-train")
LABEL_COUNT = 300
SEED_COUNT = 3
MAX_HELD_OUT_COUNT = 5000
LANGUAGES = ("es", "de", "fr", "pt")
# The regularizers' weights were chosen on this many shuffled clothing rows, on semeval-train and on UMSAB's train sets.
TUNING_ROW_COUNT = 9000
TRAINING_ROW_COUNT = 4000


def compute_metrics(model, texts, labels):
    """Return the accuracy and macro recall that `evaluate` reports, and the polarity accuracy on non-neutral rows."""
    scores = model.score_batch(texts)
    expected = np.array([LABELS.index(label) for label in labels])
    evaluation = compute_evaluation(scores, expected)
    is_polarity_correct = (scores.logits[POSITIVE] > scores.logits[NEGATIVE]) == (expected == POSITIVE)
    return np.array([evaluation.accuracy, evaluation.macro_recall, is_polarity_correct[expected != NEUTRAL].mean()])


def measure_domain_gains(base, name, penalty=None):
    """Return the metrics of `base`, and their mean gains over SEED_COUNT random samples of LABEL_COUNT rows."""
    rows = load_shuffled_rows(name, 0)
    held_out, candidates = np.split(rows, [min(MAX_HELD_OUT_COUNT, rows.shape[1] // 2)], axis=1)
    options = TrainOptions(holdout=0, penalty=penalty)
    samples = (
        np.random.default_rng(seed).choice(candidates, LABEL_COUNT, replace=False, axis=1) for seed in range(SEED_COUNT)
    )
    base_metrics = compute_metrics(base, *held_out)
    adapted_metrics = [compute_metrics(train(*sample, options, base=base).model, *held_out) for sample in samples]
    return base_metrics, np.mean(adapted_metrics, axis=0) - base_metrics


def report_domains(set_names, penalty):
    print(f"{LABEL_COUNT} labels of a new domain: the base model's figure, and the mean gain of {SEED_COUNT} seeds\n")
    print("| Set | Base model | Accuracy | Macro recall | Positive against negative |\n|---|---|--:|--:|--:|")
    for set_name in set_names:
        for model_name in PRETRAINED_MODELS:
            base_metrics, gains = measure_domain_gains(moodwire.load(model_name), set_name, penalty)
            cells = (f"{100 * value:.1f} {100 * gain:+.2f}" for value, gain in zip(base_metrics, gains, strict=True))
            print(f"| {set_name} | {model_name} | {' | '.join(cells)} |", flush=True)


def run_nightly_job(base_name, messages):
    """Return the adapted model and the gate's result."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "rows.jsonl").write_text("".join(f"{json.dumps(message)}\n" for message in messages))
        command = [sys.executable, "-m", "moodwire_cli", "train", "rows.jsonl", "--from", base_name, "--json"]
        command += ["--publish", "--store", "store", "--out", "adapted.moodwire"]
        output = subprocess.run(command, cwd=directory, stdout=subprocess.PIPE, check=False).stdout
        return moodwire.load(Path(directory, "adapted.moodwire")), json.loads(output)["gate"]


def format_metrics(model, rows):
    logits = model.score_batch([row["text"] for row in rows]).logits
    predicted = logits.argmax(axis=0)
    expected = np.array([LABELS.index(row["label"]) for row in rows])
    is_polarity_correct = (logits[POSITIVE] > logits[NEGATIVE]) == (expected == POSITIVE)
    return (
        f"accuracy {np.mean(predicted == expected):.1%},"
        f" polarity {is_polarity_correct[expected != NEUTRAL].mean():.1%},"
        f" neutral {np.mean(predicted == NEUTRAL):.1%},"
        f" net sentiment {np.mean(predicted == POSITIVE) - np.mean(predicted == NEGATIVE):+.2f}"
    )


def report_job(title, base_name, messages, held_out_rows):
    model, gate_result = run_nightly_job(base_name, messages)
    print(f"{base_name} on {title}: {'published' if gate_result['passed'] else gate_result['reasons']}")
    for name, rows in {"tweeteval-val": load_rows("tweets/tweeteval-val"), "held out": held_out_rows}.items():
        print(f"  {name}, {len(rows):,} rows")
        print(f"    base: {format_metrics(moodwire.load(base_name), rows)}")
        print(f"    adapted: {format_metrics(model, rows)}", flush=True)


def report_jobs():
    reviews = load_rows("reviews/clothing")
    random.Random(7).shuffle(reviews)
    training_end = TUNING_ROW_COUNT + TRAINING_ROW_COUNT
    messages = [
        {"id": index, "text": row["text"], "stars": row["rating"]}
        for index, row in enumerate(reviews[TUNING_ROW_COUNT:training_end])
    ]
    held_out_rows = [row for row in reviews[training_end:] if row["rating"] != 3]
    report_job("clothing reviews with stars", "starter", messages, held_out_rows)
    rows = [
        {"text": text, "label": label, "lang": "id"} for text, label in load_shuffled_rows("languages/id-smsa", 0).T
    ]
    report_job("Indonesian reviews", "starter", rows[:TRAINING_ROW_COUNT], rows[TRAINING_ROW_COUNT:])
    training_rows, validation_rows = (
        [row | {"lang": code} for code in LANGUAGES for row in load_rows(f"languages/umsab-{code}-{split}")]
        for split in ("train", "val")
    )
    report_job(f"UMSAB in {', '.join(LANGUAGES)}", "starter-linear", training_rows, validation_rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", choices=["domains", "jobs"], help="by default, both")
    parser.add_argument("--validation", action="store_true", help="run only `domains`, on the sets for tuning")
    parser.add_argument("--penalty", type=float, help="the L2 penalty in `domains`; by default it is searched")
    options = parser.parse_args()
    if options.name != "jobs":
        report_domains(VALIDATION_SETS if options.validation else TEST_SETS, options.penalty)
    if options.name != "domains" and not options.validation:
        report_jobs()


if __name__ == "__main__":
    main()
