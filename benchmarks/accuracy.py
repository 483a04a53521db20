"""Accuracy against tf-idf, fastText and VADER, and calibration: python -m benchmarks.accuracy [--no-peers]"""

import argparse

import numpy as np
from sklearn.metrics import accuracy_score, balanced_accuracy_score

from benchmarks import classifiers
from moodwire_trainer import train

CLASSIFIERS = {
    "Moodwire": classifiers.fit_moodwire,
    "tf-idf + LR": classifiers.fit_tfidf,
    "fastText": classifiers.fit_fasttext,
    "VADER": classifiers.fit_vader,
}
TEST_SETS = [
    ("tweets/semeval-train", "tweets/tweeteval-test", "macro recall", balanced_accuracy_score, "SVM 62.9"),
    ("reviews/imdb-train", "reviews/imdb-test", "accuracy", accuracy_score, "NBSVM 91.2"),
]
NBSVM_TEN_FOLD = {"reviews/rt-polarity": 79.4, "reviews/cr": 81.8, "reviews/mpqa": 86.3}
CALIBRATION_SETS = ["tweets/semeval-train", "tweets/sentiment140-100k", "reviews/imdb-train", "reviews/clothing"]


def cross_validate(fit, texts, labels):
    predictions = np.empty_like(labels)
    folds = classifiers.assign_random_folds(len(texts))
    for fold in range(10):
        predictions[folds == fold] = fit(texts[folds != fold], labels[folds != fold], balanced=False)(
            texts[folds == fold]
        )
    return accuracy_score(labels, predictions)


def print_row(*cells):
    print("|", " | ".join(f"{100 * cell:.1f}" if isinstance(cell, float) else cell for cell in cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-peers", action="store_true")
    names = ["Moodwire"] if parser.parse_args().no_peers else list(CLASSIFIERS)
    fit_functions = [CLASSIFIERS[name] for name in names]
    print_row("Test", *names, "Published")
    print_row(*["---"] * (len(names) + 2))
    for train_name, test_name, metric_name, compute_metric, published in TEST_SETS:
        data = classifiers.load_labelled_dataset(train_name)
        (texts, labels) = classifiers.load_labelled_dataset(test_name)
        print_row(
            f"{train_name} to {test_name}, {metric_name}",
            *(compute_metric(labels, fit(*data)(texts)) for fit in fit_functions),
            published,
        )
    for name, published in NBSVM_TEN_FOLD.items():
        print_row(
            f"{name}, ten-fold accuracy",
            *(cross_validate(fit, *classifiers.load_labelled_dataset(name)) for fit in fit_functions),
            f"NBSVM {published}",
        )
    print("\nCalibration error on held-out rows, with default options:")
    for name in CALIBRATION_SETS:
        print(
            f"  {name} {_format_calibration_error(train(*classifiers.load_labelled_dataset(name)).model)}", flush=True
        )


def _format_calibration_error(model):
    return f"{model.card.evaluation.calibration_error:.3f}"


if __name__ == "__main__":
    main()
