"""Classification and calibration metrics. A row that the model labels `unknown` always counts as incorrect."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from moodwire.errors import InputError
from moodwire.jit.decorators import Float64Array, Int64Array
from moodwire.model import Model, Scores
from moodwire.model.card import CONFIDENCE_BINS, DriftReference, Evaluation
from moodwire_schemas.labels import CLASS_COUNT, LABELS, UNKNOWN, Label
from moodwire_trainer.datasets.examples import Examples
from moodwire_trainer.fit.optimization import compute_log_softmax

METRIC_TITLES = {
    "accuracy": "Accuracy",
    "agreement": "Agreement",
    "macro_recall": "Macro recall",
    "macro_f1": "Macro F1",
    "log_loss": "Log loss",
    "calibration_error": "Calibration error",
    "unknown_share": "Unknown rate",
}
MIN_GOLD_ROWS = 100
MIN_PROBABILITY = 1e-15  # Keeps the log loss finite for a class that the model does not have.


class ClassMetrics(BaseModel):
    """The recall and precision of one class."""

    recall: float
    precision: float


@dataclass(frozen=True, kw_only=True)
class CalibrationBins:
    """The row count, mean confidence and accuracy of each non-empty confidence bin."""

    row_counts: Int64Array
    confidences: Float64Array
    accuracies: Float64Array


def evaluate(
    model: Model, texts: Sequence[str], labels: Sequence[str], languages: Sequence[str | None] | None = None
) -> Evaluation:
    """Compute the metrics of `model` on `texts`. `labels` and the language tags have one entry per text."""
    examples = Examples.from_texts(texts, labels, languages=languages)
    if not examples.texts:
        raise InputError("there are no rows to evaluate on")
    return evaluate_examples(model, examples)


def evaluate_examples(model: Model, examples: Examples) -> Evaluation:
    """Compute the metrics of `model` on the rows that `select_evaluation_examples` selects."""
    examples = select_evaluation_examples(examples)
    is_pseudo_labelled = bool(examples.is_pseudo_labelled.any())
    return compute_evaluation(score_examples(model, examples), examples.labels, is_pseudo_labelled=is_pseudo_labelled)


def select_evaluation_examples(examples: Examples) -> Examples:
    """Return the gold rows if there are enough, and otherwise the pseudo-labelled rows.

    A mixture would measure neither accuracy nor agreement with the teacher.
    """
    is_gold = ~examples.is_pseudo_labelled
    has_enough_gold = is_gold.sum() >= min(MIN_GOLD_ROWS, int(examples.is_pseudo_labelled.sum()))
    return examples.select_rows(is_gold if has_enough_gold else examples.is_pseudo_labelled)


def score_examples(model: Model, examples: Examples) -> Scores:
    """Score `examples` with their language tags, as a worker does.

    For pseudo-labelled rows, the classes that the teacher does not have are masked.
    """
    scores = model.score_batch(examples.texts, examples.languages)
    masked_classes = [LABELS.index(name) for name in model.classes if name not in examples.teacher_classes]
    if examples.is_pseudo_labelled.any() and masked_classes:
        scores.logits[masked_classes] = -np.inf
        scores.confidences = np.exp(compute_log_softmax(scores.logits).max(axis=0), dtype=float)
    return scores


def predict_labels(scores: Scores) -> Int64Array:
    """Return each row's most probable class, or UNKNOWN. Unlike `scores.labels`, this respects masked logits."""
    return np.where(scores.labels == UNKNOWN, UNKNOWN, scores.logits.argmax(axis=0))


def compute_evaluation(scores: Scores, true_labels: Int64Array, *, is_pseudo_labelled: bool = False) -> Evaluation:
    """Compare `scores` with `true_labels`. If `is_pseudo_labelled`, report `agreement` instead of `accuracy`."""
    predicted_labels = predict_labels(scores)
    cell_indexes = true_labels * len(LABELS) + predicted_labels
    confusion = np.bincount(cell_indexes, minlength=CLASS_COUNT * len(LABELS)).reshape(CLASS_COUNT, -1)
    row_counts = confusion.sum(axis=1)
    has_rows = row_counts > 0
    reported_classes = np.flatnonzero(has_rows | np.isfinite(scores.logits[:, 0]))
    # An `unknown` row has no probabilities, so it gets a uniform distribution over the model's classes.
    logits = np.where((predicted_labels == UNKNOWN) & np.isfinite(scores.logits), 0, scores.logits)
    log_likelihoods = compute_log_softmax(logits)[true_labels, np.arange(len(true_labels))]
    bins = compute_calibration_bins(scores, true_labels)
    calibration_gaps = np.abs(bins.confidences - bins.accuracies)
    match_rate = np.mean(predicted_labels == true_labels)
    return Evaluation(
        rows=len(true_labels),
        accuracy=None if is_pseudo_labelled else match_rate,
        agreement=match_rate if is_pseudo_labelled else None,
        macro_recall=np.mean(confusion.diagonal()[has_rows] / row_counts[has_rows]),
        macro_f1=float(compute_macro_f1(confusion)),
        log_loss=-np.maximum(log_likelihoods, np.log(MIN_PROBABILITY)).mean(),
        calibration_error=np.average(calibration_gaps, weights=bins.row_counts) if len(calibration_gaps) else 0,
        classes=tuple(LABELS[index] for index in reported_classes),
        confusion=confusion[np.ix_(reported_classes, reported_classes)].tolist(),
        unknown_share=np.mean(scores.labels == UNKNOWN),
        unknown_rows=confusion[reported_classes, UNKNOWN].tolist(),
    )


def get_metrics_by_title(evaluation: Evaluation) -> dict[str, float]:
    """Return the overall and per-class metrics, keyed by their display titles."""
    metrics = {
        title: value for name, title in METRIC_TITLES.items() if (value := getattr(evaluation, name)) is not None
    }
    for name, class_metrics in compute_class_metrics(evaluation).items():
        metrics[f"Precision of {name}"] = class_metrics.precision
        metrics[f"Recall of {name}"] = class_metrics.recall
    return metrics


def tabulate_confusion(evaluation: Evaluation) -> tuple[tuple[Label, ...], list[list[int]]]:
    """Return the column labels and the rows of the confusion matrix, with a column for `unknown` if it occurs."""
    if not evaluation.unknown_rows or not any(evaluation.unknown_rows):
        return evaluation.classes, evaluation.confusion
    rows = zip(evaluation.confusion, evaluation.unknown_rows, strict=True)
    return (*evaluation.classes, "unknown"), [[*counts, unknown_count] for counts, unknown_count in rows]


def compute_class_metrics(evaluation: Evaluation) -> dict[Label, ClassMetrics]:
    """Return the recall and precision of each class that has rows."""
    _, rows = tabulate_confusion(evaluation)
    confusion = np.array(rows)
    return {
        name: ClassMetrics(recall=row[index] / row.sum(), precision=row[index] / max(confusion[:, index].sum(), 1))
        for index, (name, row) in enumerate(zip(evaluation.classes, confusion, strict=True))
        if row.any()
    }


def compute_macro_f1(confusion: Int64Array | Float64Array) -> Float64Array:
    """Return the mean F1 of the classes that have rows.

    Args:
        confusion: Shape (..., CLASS_COUNT, n_labels), indexed by true and predicted label. A fourth column is
            `unknown`. The result has the shape of the leading axes.
    """
    row_counts = confusion.sum(axis=-1)
    prediction_counts = confusion.sum(axis=-2)[..., :CLASS_COUNT]
    f1 = 2 * confusion.diagonal(axis1=-2, axis2=-1) / np.maximum(row_counts + prediction_counts, 1)
    return np.asarray(f1.sum(axis=-1) / (row_counts > 0).sum(axis=-1))


def compute_calibration_bins(scores: Scores, true_labels: Int64Array) -> CalibrationBins:
    """Group the rows by confidence, excluding `unknown` rows."""
    is_labelled = scores.labels != UNKNOWN
    bin_indexes = _assign_confidence_bins(scores.confidences[is_labelled])
    row_counts = np.bincount(bin_indexes)
    total_confidences = np.bincount(bin_indexes, scores.confidences[is_labelled])
    correct_counts = np.bincount(bin_indexes, (predict_labels(scores) == true_labels)[is_labelled])
    has_rows = row_counts > 0
    return CalibrationBins(
        row_counts=row_counts[has_rows],
        confidences=total_confidences[has_rows] / row_counts[has_rows],
        accuracies=correct_counts[has_rows] / row_counts[has_rows],
    )


def compute_drift_reference(scores: Scores) -> DriftReference:
    """Return the distributions in `scores`, which a worker's drift metrics use as their baseline."""
    label_counts = np.bincount(scores.labels, minlength=len(LABELS))
    bin_indexes = _assign_confidence_bins(scores.confidences[scores.labels != UNKNOWN])
    bin_counts = np.bincount(bin_indexes, minlength=CONFIDENCE_BINS)
    return DriftReference(
        unknown_token_share=scores.unknown_token_count / max(scores.token_count, 1),
        label_shares=dict(zip(LABELS, (label_counts / len(scores)).tolist(), strict=True)),
        confidence_shares=(bin_counts / max(int(bin_counts.sum()), 1)).tolist(),
    )


def _assign_confidence_bins(confidences: Float64Array) -> Int64Array:
    return np.minimum(confidences * CONFIDENCE_BINS, CONFIDENCE_BINS - 1).astype(np.int64)
