"""The benchmark texts, and the models that workers and peers serve on them."""

import functools
import gzip
import os
import sys
from pathlib import Path

import numpy as np
import orjson

from benchmarks.peer_worker import preprocess_for_fasttext
from moodwire_schemas.labels import CLASS_COUNT, LABELS
from tests.support.processes import run_command

CACHE_DIRECTORY = Path(__file__).parents[1] / ".cache" / "benchmarks"
PRETRAINED_MODELS = ("starter", "starter-linear")


def get_dataset_path(name):
    if not (directory := os.environ.get("MOODWIRE_DATA")):
        sys.exit("error: set MOODWIRE_DATA to the directory of data sets that docs/benchmarks.md describes")
    return Path(directory) / f"{name}.jsonl.gz"


def load_rows(name):
    with gzip.open(get_dataset_path(name)) as lines:
        return [orjson.loads(line) for line in lines]


def load_shuffled_rows(name, seed):
    """Return the texts and labels of the distinct texts that have one label, so that slices share no text."""
    labels_by_text = {}
    for row in load_rows(name):
        labels_by_text.setdefault(row["text"], set()).add(row["label"])
    rows = np.array([(text, *labels) for text, labels in labels_by_text.items() if len(labels) == 1], object)
    return np.random.default_rng(seed).permutation(rows).T


def load_distillation_sets():
    """Return `train` and `tests`, whose rows start with text, span start, span end and class index."""
    with gzip.open(get_dataset_path("distillation/labelled").with_name("labelled.json.gz")) as file:
        return orjson.loads(file.read())


@functools.cache
def load_texts(kind):
    return [row["text"] for row in load_rows(f"bench/{kind}") if row["text"].strip()]


def build_fasttext_model():
    """Return the path of a three-class fastText model with bigrams and 10 dimensions, training it once."""
    if not (model_path := CACHE_DIRECTORY / "fasttext.bin").exists():
        import fasttext

        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        lines = (
            f"__label__{row['label']} {preprocess_for_fasttext(row['text'])}\n"
            for row in load_rows("tweets/semeval-train")
        )
        (CACHE_DIRECTORY / "fasttext.txt").write_text("".join(lines))
        fasttext.train_supervised(str(CACHE_DIRECTORY / "fasttext.txt"), wordNgrams=2, dim=10, verbose=0).save_model(
            str(model_path)
        )
    return model_path


def build_transformer_model():
    """Return the directory of RoBERTa-base with an untrained three-class head, downloading it once.

    Its labels are meaningless. It is for timing only: a forward pass costs the same as a fine-tuned model's.
    """
    if not (directory := CACHE_DIRECTORY / "roberta-base").exists():
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        name = "FacebookAI/roberta-base"
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModelForSequenceClassification.from_pretrained(name, id2label=dict(enumerate(LABELS[:CLASS_COUNT])))
        model.save_pretrained(directory)
        tokenizer.save_pretrained(directory)
    return directory


@functools.cache
def build_recipe_model(recipe):
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    run_command(
        "train",
        get_dataset_path("tweets/sentiment140-100k"),
        "--recipe",
        recipe,
        "--out",
        CACHE_DIRECTORY / f"{recipe}.moodwire",
    )
    return CACHE_DIRECTORY / f"{recipe}.moodwire"
