"""Writes the report of a training run: one self-contained HTML page with embedded SVG charts."""

import base64
import io
import math
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from moodwire.model import Model, Scores
from moodwire.templating import render_html_file
from moodwire_schemas.labels import LABELS
from moodwire_trainer.datasets.examples import Examples
from moodwire_trainer.evaluation.error_analysis import (
    compute_frequency_features,
    find_confident_misclassifications,
    find_top_weighted_words,
)
from moodwire_trainer.evaluation.metrics import (
    compute_calibration_bins,
    evaluate_examples,
    get_metrics_by_title,
    score_examples,
    tabulate_confusion,
)
from moodwire_trainer.training import Training

MAX_REPORTED_WORDS = 15
MAX_REPORTED_MISCLASSIFICATIONS = 15
MAX_SCATTER_POINTS = 2000
LABEL_PLOT_COLOURS = {"negative": "#c2410c", "neutral": "#6b7280", "positive": "#1d4ed8"}
PRIMARY_COLOUR = "#1f2937"
SECONDARY_COLOUR = "#9ca3af"


def write_report(training: Training, path: Path) -> None:
    """Write the metrics, charts and error analysis of `training` to `path`."""
    model = training.model
    examples = training.get_evaluation_examples()
    scores = score_examples(model, examples)
    evaluation = evaluate_examples(model, examples)
    confusion_labels, confusion_rows = tabulate_confusion(evaluation)
    positive_words, negative_words = find_top_weighted_words(model, training.fitted.texts, MAX_REPORTED_WORDS)
    has_two_features = model.card.recipe == "freq" and len(model.classes) == 2
    render_html_file(
        path,
        Path(__file__).parent / "data" / "report.html",
        model=model,
        base=training.base,
        evaluation=evaluation,
        confusion_labels=confusion_labels,
        confusion_rows=confusion_rows,
        metrics=get_metrics_by_title(evaluation),
        base_metrics=get_metrics_by_title(evaluate_examples(training.base, examples)) if training.base else None,
        positive_words=positive_words,
        negative_words=negative_words,
        misclassifications=find_confident_misclassifications(scores, examples, MAX_REPORTED_MISCLASSIFICATIONS),
        calibration_plot=_plot_calibration(scores, examples),
        loss_curve=_plot_loss_curve(training.losses),
        decision_plot=_plot_decision_boundary(model, examples) if has_two_features else None,
    )


def _plot_loss_curve(losses: list[float]) -> str:
    axes = _create_axes("Iteration", "Loss per row")
    axes.plot(losses, color=PRIMARY_COLOUR, marker="." if len(losses) < 50 else None)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _encode_data_url(axes)


def _plot_calibration(scores: Scores, examples: Examples) -> str:
    bins = compute_calibration_bins(scores, examples.labels)
    axes = _create_axes("Confidence", "Agreement" if examples.is_pseudo_labelled.any() else "Accuracy")
    axes.plot([0.3, 1], [0.3, 1], color=SECONDARY_COLOUR, linestyle="--", label="perfect")
    axes.plot(bins.confidences, bins.accuracies, color=PRIMARY_COLOUR, label="this model")
    marker_sizes = 10 + 300 * bins.row_counts / bins.row_counts.sum()
    axes.scatter(bins.confidences, bins.accuracies, s=marker_sizes, color=PRIMARY_COLOUR)
    axes.legend(frameon=False)
    return _encode_data_url(axes)


def _plot_decision_boundary(model: Model, examples: Examples) -> str:
    """Plot the features of a two-class `freq` model, and the line θ₀ + θ₁x + θ₂y = 0."""
    # Sample with a stride, because data is often sorted by label.
    stride = math.ceil(len(examples.texts) / MAX_SCATTER_POINTS)
    y, x = compute_frequency_features(model, examples.texts[::stride]).T
    axes = _create_axes(f"Sum of {model.classes[1]} counts", f"Sum of {model.classes[0]} counts")
    for name in model.classes:
        in_class = examples.labels[::stride] == LABELS.index(name)
        axes.scatter(x[in_class], y[in_class], s=8, alpha=0.5, linewidths=0, color=LABEL_PLOT_COLOURS[name], label=name)
    axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())  # The boundary must not rescale the axes.
    intercept, x_coefficient, y_coefficient = model.card.fit.theta[0]
    if y_coefficient:
        boundary_x = np.array(axes.get_xlim())
        boundary_y = -(intercept + x_coefficient * boundary_x) / y_coefficient
        axes.plot(boundary_x, boundary_y, color=PRIMARY_COLOUR, label="decision boundary")
    axes.legend(markerscale=2)
    return _encode_data_url(axes)


def _create_axes(x_label: str, y_label: str) -> Axes:
    axes = Figure(figsize=(5, 3.5), layout="constrained").add_subplot(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _encode_data_url(axes: Axes) -> str:
    buffer = io.BytesIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"
