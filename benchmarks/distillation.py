"""What a teacher and a sample of rows add to the starter: python -m benchmarks.distillation --teacher NAME|DIRECTORY

The starter was fitted on none of these sets, and the methods were developed on others. Pseudo-labels are cached.
"""

import argparse

import numpy as np

from benchmarks import corpus
from benchmarks.accuracy import print_row
from moodwire import load
from moodwire.config.inference import SecondOpinionSettings
from moodwire.transformer import TransformerClassifier
from moodwire_schemas.labels import CLASS_COUNT, LABELS, NEGATIVE, POSITIVE
from moodwire_trainer import Teacher, TrainOptions, evaluate, train
from moodwire_trainer.active_learning import collect_candidates, select_informative_texts
from moodwire_trainer.distillation import compute_teacher_probabilities

DISTILLATION_SET = "reviews/rt-polarity"
DISTILLATION_ROW_COUNT = 10_000
SAMPLED_SETS = ["reviews/rt-polarity", "tweets/sentiment140-100k", "reviews/cr"]
SAMPLED_ROW_COUNT = 300
SEED_COUNT = 5
MAX_ROW_COUNT = 20_000
SECOND_OPINION_BELOW = SecondOpinionSettings().second_opinion_below
NO_HOLDOUT = TrainOptions(holdout=0)


def sample_texts(starter, texts):
    return select_informative_texts(starter, collect_candidates([list(texts)], starter, None), SAMPLED_ROW_COUNT)


def adapt_starter(starter, texts, label_by_text):
    return train(texts, list(map(label_by_text.get, texts)), NO_HOLDOUT, base=starter).model


def measure_distillation(starter, transformer):
    """Evaluate each fold with models that are fitted on the other folds. The set has no neutral rows."""
    texts, labels = corpus.load_shuffled_rows(DISTILLATION_SET, 0)
    probabilities = compute_teacher_probabilities(transformer, texts)
    starter_scores = starter.score_batch(texts)
    label_by_text = dict(zip(texts, labels, strict=True))
    (distilled_scores, few_label_scores, many_label_scores) = np.empty((3, len(texts)))
    for fold in np.array_split(np.arange(len(texts)), -(-len(texts) // (len(texts) - DISTILLATION_ROW_COUNT))):
        rows = np.delete(np.arange(len(texts)), fold)[:DISTILLATION_ROW_COUNT]
        teacher = Teacher(transformer.version, LABELS[:CLASS_COUNT], probabilities[rows])
        model = train(texts[rows], None, NO_HOLDOUT, base=starter, teacher=teacher).model
        distilled_scores[fold] = model.score_batch(texts[fold]).scores
        few_label_scores[fold] = (
            adapt_starter(starter, sample_texts(starter, texts[rows]), label_by_text).score_batch(texts[fold]).scores
        )
        many_label_scores[fold] = adapt_starter(starter, texts[rows], label_by_text).score_batch(texts[fold]).scores
    teacher_scores = probabilities[:, POSITIVE] - probabilities[:, NEGATIVE]
    needs_fallback = starter_scores.confidences < SECOND_OPINION_BELOW
    scores_by_method = {
        "The starter": starter_scores.scores,
        f"{SAMPLED_ROW_COUNT} sampled labels": few_label_scores,
        f"{DISTILLATION_ROW_COUNT:,} pseudo-labelled texts": distilled_scores,
        f"{DISTILLATION_ROW_COUNT:,} labels": many_label_scores,
        f"A second opinion on {needs_fallback.mean():.0%}": np.where(
            needs_fallback, teacher_scores, starter_scores.scores
        ),
        transformer.version: teacher_scores,
    }
    accuracies = [np.mean((scores > 0) == (labels == "positive")) for scores in scores_by_method.values()]
    print_row(f"{DISTILLATION_SET}, {len(texts):,} rows", "Positive against negative", "Gap to the teacher closed")
    print_row(*["---"] * 3)
    for method, accuracy in zip(scores_by_method, accuracies, strict=True):
        print_row(method, accuracy, (accuracy - accuracies[0]) / (accuracies[-1] - accuracies[0]))


def measure_active_learning(starter, name, seed):
    """Select from one half of the rows, and evaluate on the other half."""
    texts, labels = corpus.load_shuffled_rows(name, seed)[:, :MAX_ROW_COUNT]
    half = len(texts) // 2
    label_by_text = dict(zip(texts[:half], labels, strict=False))
    choices = texts[:SAMPLED_ROW_COUNT], sample_texts(starter, texts[:half])
    return [
        evaluate(adapt_starter(starter, selected_texts, label_by_text), texts[half:], labels[half:])
        for selected_texts in choices
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teacher", required=True, help="a transformer that is fine-tuned on three classes")
    teacher = parser.parse_args().teacher
    starter = load()
    print_row(f"{SAMPLED_ROW_COUNT} rows, mean of {SEED_COUNT} seeds", "Random", "Sampled", "Seeds won")
    print_row(*["---"] * 4)
    for name in SAMPLED_SETS:
        runs = [measure_active_learning(starter, name, seed) for seed in range(SEED_COUNT)]
        for metric, sign in {"accuracy": 1, "macro_recall": 1, "calibration_error": -1}.items():
            random_values, sampled_values = np.array([[getattr(metrics, metric) for metrics in run] for run in runs]).T
            win_count = f"{np.sum(sign * (sampled_values - random_values) > 0)} of {SEED_COUNT}"
            print_row(f"{name}, {metric.replace('_', ' ')}", random_values.mean(), sampled_values.mean(), win_count)
    print()
    measure_distillation(starter, TransformerClassifier(teacher))


if __name__ == "__main__":
    main()
