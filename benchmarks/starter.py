"""The pretrained models' metrics in docs/pretrained-models.md: python -m benchmarks.starter [MODEL...]

No text has a language tag. `unknown` counts as a mistake, except in IMDb's figure, which is the sign of the score.
"""

import sys

import numpy as np

from benchmarks import corpus
from moodwire import load
from moodwire_schemas.labels import LABELS
from moodwire_trainer import evaluate

UMSAB_LANGUAGES = ("es", "pt", "fr", "de", "it")
UNSUPPORTED_SETS = ("umsab-ar-val", "id-smsa", "ru-brighter", "zh-brighter")


def load_texts_and_labels(name):
    rows = corpus.load_rows(name)
    return [row["text"] for row in rows], [row["label"] for row in rows]


def report_english(model):
    for name in ("tweets/tweeteval-test", "reviews/amazon-instruments"):
        metrics = evaluate(model, *load_texts_and_labels(name))
        confusion = np.array(metrics.confusion)
        class_row_counts = confusion.sum(axis=1) + metrics.unknown_rows
        recalls = ", ".join(f"{recall:.1%}" for recall in confusion.diagonal() / class_row_counts)
        opposite_fraction = (confusion[0, -1] + confusion[-1, 0]) / metrics.rows
        print(f"  {name}: macro recall {metrics.macro_recall:.2%} ({recalls}), accuracy {metrics.accuracy:.1%}")
        print(f"    opposite label {opposite_fraction:.2%}, unknown {metrics.unknown_share:.2%}")
    texts, labels = load_texts_and_labels("reviews/imdb-test")
    scores = model.score_batch(texts)
    sign_accuracy = np.mean((scores.scores > 0) == (np.array(labels) == "positive"))
    predicted_labels = np.array(LABELS)[scores.labels]
    print(f"  reviews/imdb-test: positive against negative {sign_accuracy:.2%}")
    print(
        f"    accuracy {np.mean(predicted_labels == labels):.2%}, neutral {np.mean(predicted_labels == 'neutral'):.1%}"
    )
    rows = corpus.load_distillation_sets()["tests"]["val-invented"]
    metrics = evaluate(model, [row[0] for row in rows], [LABELS[row[3]] for row in rows])
    print(f"  val-invented, {metrics.rows} model-labelled validation posts: accuracy {metrics.accuracy:.1%}")


def report_other_languages(model):
    values_by_name = {}
    for name in (f"languages/umsab-{language}-val" for language in UMSAB_LANGUAGES):
        metrics = evaluate(model, *load_texts_and_labels(name))
        values_by_name[name] = (metrics.macro_f1, metrics.unknown_share)
    values_by_name["Their mean"] = np.mean(list(values_by_name.values()), axis=0)
    for name, (macro_f1, unknown_share) in values_by_name.items():
        print(f"  {name}: macro F1 {macro_f1:.2%}, unknown {unknown_share:.2%}")
    for name in UNSUPPORTED_SETS:
        metrics = evaluate(model, *load_texts_and_labels(f"languages/{name}"))
        print(f"  languages/{name}: unknown {metrics.unknown_share:.1%}")


def main():
    for name in sys.argv[1:] or corpus.PRETRAINED_MODELS:
        model = load(name)
        print(f"{name}, version {model.version}")
        report_english(model)
        report_other_languages(model)


if __name__ == "__main__":
    main()
