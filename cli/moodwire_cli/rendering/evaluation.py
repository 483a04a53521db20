"""Terminal and JSON output for evaluations and explanations.

The trainer is imported lazily, because `explain` must work without the `train` extra.
"""

from typing import Any

from rich.console import Console
from rich.table import Column, Table

from moodwire.model import Explanation, Model
from moodwire.model.card import Evaluation
from moodwire.terminal import print_progress, sanitize_text
from moodwire_schemas.labels import Label

type JsonDocument = dict[str, Any]


def print_metrics(evaluations: dict[str, Evaluation]) -> None:
    """Print a table of metrics. `evaluations` maps column titles to evaluations on the same rows."""
    from moodwire_trainer.evaluation.metrics import get_metrics_by_title

    table = create_numeric_table("", *evaluations)
    columns = list(map(get_metrics_by_title, evaluations.values()))
    for title in columns[0]:
        table.add_row(title, *(f"{column[title]:.4f}" for column in columns))
    create_console().print(table, "")


def print_confusion_matrix(evaluation: Evaluation) -> None:
    """Print a row for each true label and a column for each predicted label."""
    from moodwire_trainer.evaluation.metrics import tabulate_confusion

    column_labels, rows = tabulate_confusion(evaluation)
    row_title = "Label" if evaluation.agreement is None else "Teacher"
    table = create_numeric_table(f"{row_title} \\ prediction", *column_labels)
    for name, counts in zip(evaluation.classes, rows, strict=True):
        table.add_row(name, *(f"{count:,}" for count in counts))
    create_console().print(table)


def serialize_evaluation(evaluation: Evaluation) -> JsonDocument:
    """Return the fields of `evaluation`, and the per-class metrics under "by_class"."""
    from moodwire_trainer.evaluation.metrics import compute_class_metrics

    by_class = {name: metrics.model_dump() for name, metrics in compute_class_metrics(evaluation).items()}
    return evaluation.model_dump(mode="json") | {"by_class": by_class}


def warn_about_class_mismatch(model: Model, labels: list[Label]) -> None:
    """Print a warning for each class that occurs in only one of `model.classes` and `labels`."""
    for name in sorted(set(model.classes) ^ set(labels)):
        if name in model.classes:
            print_progress(f"Note: no row is {name}, so each {name} prediction counts as incorrect.")
        else:
            print_progress(f"Note: the model has no {name} class, so each {name} row counts as incorrect.")


def print_explanation(explanation: Explanation) -> None:
    """Print each feature's contribution to the logits, and the prediction.

    Two classes get one column, the logit of binary logistic regression: the second class's minus the first's.
    """
    classes = list(explanation.logits)
    is_binary = len(classes) == 2

    def format_logits(logits: dict[Label, float]) -> list[str]:
        values = [logits[classes[1]] - logits[classes[0]]] if is_binary else logits.values()
        return [f"{value:+.4f}" for value in values]

    table = create_numeric_table("Feature", *([f"for {classes[1]}"] if is_binary else classes))
    unknown_features = []
    for contribution in explanation.contributions:
        if not contribution.known:
            unknown_features.append(contribution.feature)
        elif any(contribution.logits.values()):
            table.add_row(sanitize_text(contribution.feature), *format_logits(contribution.logits))
    table.add_row("(intercept)", *format_logits(explanation.intercepts))
    table.add_row("(logit)", *format_logits(explanation.logits), style="bold")
    create_console().print(table)
    if unknown_features:
        print(f"\nNot in the model: {sanitize_text(' | '.join(dict.fromkeys(unknown_features)))}")
    prediction = explanation.prediction
    if prediction.score is None:
        print(f"\n{prediction.label}: too few of the words are in the model's vocabulary")
    else:
        print(f"\n{prediction.label}: score {prediction.score:+.3f}, confidence {prediction.confidence:.3f}")


def create_numeric_table(row_title: str, *column_titles: str) -> Table:
    """Create a borderless table with a column of row names, followed by right-aligned columns."""
    columns = [Column(title, justify="right", no_wrap=True) for title in column_titles]
    return Table(Column(row_title, overflow="fold"), *columns, box=None, pad_edge=False)


def create_console() -> Console:
    """Create a console that does not interpret markup in users' text."""
    return Console(markup=False, emoji=False, highlight=False)
