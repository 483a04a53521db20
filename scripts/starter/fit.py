"""Step 4: fit the logistic regression on the teachers' labels, with an encoder's features or without.

The model is written to the cache directory, and its metrics on the validation sets are printed.
"""

import argparse
from dataclasses import replace

import numpy as np

from moodwire.model import artifact
from moodwire.model.card import EncoderSettings, Pooling
from moodwire.model.encoder import Encoder, describe_arrays
from moodwire.text.scanner import tokenize_texts
from moodwire_schemas.labels import CLASS_COUNT, LABELS
from moodwire_trainer.datasets.examples import Examples, Teacher
from moodwire_trainer.fit.recipes import select_recipe
from moodwire_trainer.options import TrainOptions
from moodwire_trainer.training import train_from_examples
from scripts.starter.calibration import calibrate_model
from scripts.starter.corpus import (
    CACHE_DIRECTORY,
    LANGUAGE_GROUPS,
    get_set_group,
    list_shard_names,
    load_labelled_sets,
    load_shard,
)
from scripts.starter.identity import load_identity_words
from scripts.starter.metrics import compute_metric, format_metrics

LANGUAGES = ("de", "en", "es", "fr", "it", "pt")
CONTEXTUAL_OPTIONS = TrainOptions(holdout=0, languages=LANGUAGES, penalty=2, max_features=200_000)
LINEAR_OPTIONS = TrainOptions(holdout=0, languages=["en"], penalty=1, max_features=200_000, balanced=True)
MAX_CONTEXTUAL_ROWS = 900_000  # The encoder's features are dense, and take 1.5 KB for each row.
TOKEN_HEAD_WEIGHT = 0.95
TEACHER = "FacebookAI/roberta-large and xlm-roberta-large, fine-tuned"
SOURCES = (  # For the model card. NOTICE.md has the full credits.
    "Public posts, comments and reviews, labelled by crowd workers, raters and their authors, listed in NOTICE.md",
    "RoBERTa (Liu et al. 2019) and XLM-RoBERTa (Conneau et al. 2020), MIT",
    "VADER's lexicon (Hutto and Gilbert 2014), MIT",
    "Invented, model-labelled posts",
)
POOLING = Pooling(count_repeats=False, length_exponent=0.4)
FEATURE_MEAN_SAMPLE_SIZE = 50_000
# Rare words get embeddings beyond the kernel's fixed-point range. They saturate the gates, so rescaling changes little.
MAX_EMBEDDING_VALUE = 15


def load_teacher_labels(groups, max_row_count):
    """Return a seeded sample of the cached texts of these language groups, and their class probabilities."""
    texts, probabilities = [], []
    for name in (name for group in groups for name in list_shard_names(group) if "targets" not in name):
        if (path := CACHE_DIRECTORY / "labels" / f"{name}.npz").exists():
            texts += load_shard(name).texts
            probabilities.append(np.load(path)["texts"].astype(np.float32))
    selected = np.random.default_rng(0).permutation(len(texts))[:max_row_count]
    return [texts[index] for index in selected], np.concatenate(probabilities)[selected]


def convert_student(student, sample_texts):
    """Return the arrays that `student.py` saved as an Encoder with a zero text head, and its settings."""
    vocabulary_size = len(student["hashes"])
    row_by_hash = {token: row for row, token in enumerate(student["hashes"].tolist())}
    identity_hashes = tokenize_texts(load_identity_words(), remove_markup=False).hashes
    row_by_hash |= dict.fromkeys(identity_hashes.tolist(), vocabulary_size + 1)
    hashes = sorted(row_by_hash)
    rows = [*map(row_by_hash.get, hashes), vocabulary_size]
    layer_count = sum(name.startswith("gru.weight_hh") for name in student) // 2
    hidden_size = student["gru.weight_hh_l0"].shape[1]
    settings = EncoderSettings(
        vocabulary_size=len(hashes),
        embedding_size=student["embeddings"].shape[1],
        hidden_size=hidden_size,
        layer_count=layer_count,
        token_head_weight=TOKEN_HEAD_WEIGHT,
    )
    arrays = {name: np.zeros(shape, dtype) for name, (dtype, shape) in describe_arrays(settings).items()}
    arrays["hashes"][:] = hashes
    arrays["embeddings"][:] = student["embeddings"][rows]
    max_scale = MAX_EMBEDDING_VALUE / np.abs(student["embeddings"]).max()
    arrays["embedding_scales"][:] = np.minimum(student["scales"][rows, 0], max_scale)
    arrays["token_head"][:] = student["token_head.weight"]
    arrays["token_intercepts"][:] = student["token_head.bias"]
    for cell in range(2 * layer_count):
        suffix = f"l{cell // 2}{'_reverse' * (cell % 2)}"
        input_weights = student[f"gru.weight_ih_{suffix}"].reshape(3, hidden_size, -1)
        arrays["input_weights"][cell, :, :, : input_weights.shape[2]] = input_weights
        arrays["state_weights"][cell] = student[f"gru.weight_hh_{suffix}"].reshape(3, hidden_size, -1)
        arrays["input_biases"][cell] = student[f"gru.bias_ih_{suffix}"].reshape(3, -1)
        arrays["state_biases"][cell] = student[f"gru.bias_hh_{suffix}"].reshape(3, -1)
    feature_means = Encoder(arrays).compute_features(tokenize_texts(sample_texts)).mean(axis=0)
    return Encoder(arrays | {"feature_means": feature_means}), settings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("encoder", nargs="?", help="Such as encoder-64-96-1. Without it, the model is linear English.")
    arguments = parser.parse_args()
    groups = LANGUAGE_GROUPS if arguments.encoder else ["en"]
    texts, probabilities = load_teacher_labels(groups, MAX_CONTEXTUAL_ROWS if arguments.encoder else None)
    options = CONTEXTUAL_OPTIONS if arguments.encoder else LINEAR_OPTIONS
    recipe = replace(select_recipe(options), pooling=POOLING)
    if arguments.encoder:
        student = dict(np.load(CACHE_DIRECTORY / f"{arguments.encoder}.npz"))
        encoder, settings = convert_student(student, texts[:FEATURE_MEAN_SAMPLE_SIZE])
        tokenizer = recipe.tokenizer.model_copy(update={"stop_words": tuple(load_identity_words())})
        recipe = replace(recipe, tokenizer=tokenizer, encoder=encoder, encoder_settings=settings)
    examples = Examples.from_texts(texts, None, Teacher(TEACHER, LABELS[:CLASS_COUNT], probabilities))
    model = train_from_examples(examples, options, None, SOURCES, print, recipe).model

    validation_sets = {
        name: rows
        for name, rows in load_labelled_sets()["tests"].items()
        if "val" in name.split("-") and not name.startswith("target") and get_set_group(name) in groups
    }
    all_rows = [row for rows in validation_sets.values() for row in rows]
    model = calibrate_model(
        model, Examples.from_texts([row[0] for row in all_rows], [LABELS[row[3]] for row in all_rows])
    )
    path = CACHE_DIRECTORY / f"{artifact.STARTER if arguments.encoder else artifact.STARTER_LINEAR}.moodwire"
    artifact.save(model, path)
    metrics = {
        name: compute_metric(name, [row[3] for row in rows], model.score_batch([row[0] for row in rows]).logits.T)
        for name, rows in validation_sets.items()
    }
    print(f"{path}: {model}, {path.stat().st_size:,} bytes\n{format_metrics(metrics)}")


if __name__ == "__main__":
    main()
