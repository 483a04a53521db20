"""Terminal and JSON output for the result of `train`."""

import json

import numpy as np

from moodwire.model import Model
from moodwire.model.card import Evaluation
from moodwire.store.manifest import PAUSE_NOTICE
from moodwire.terminal import sanitize_text
from moodwire_cli.rendering.evaluation import (
    JsonDocument,
    create_console,
    create_numeric_table,
    print_confusion_matrix,
    print_metrics,
    serialize_evaluation,
)
from moodwire_trainer.evaluation.error_analysis import find_top_weighted_words
from moodwire_trainer.evaluation.metrics import evaluate_examples
from moodwire_trainer.training import Training
from moodwire_trainer.workflow import Publication, TrainingJobResult

MAX_DISPLAYED_WORDS = 10
_PSEUDO_LABEL_SUFFIX = " with the teacher's labels"


def print_training_json(result: TrainingJobResult) -> None:
    """Print `result` as one JSON object. The hold-out's metrics are at the top level, as in `evaluate --json`."""
    evaluation = result.model.card.evaluation
    document = serialize_evaluation(evaluation) if evaluation else {}
    document |= _describe_model(result) | {"dropped": result.dropped}
    for version, base_evaluation in _evaluate_base_model(result.training).items():
        document["base"] = {"model": version} | serialize_evaluation(base_evaluation)
    if publication := result.publication:
        document |= {
            "published": publication.published,
            "role": publication.role,
            "paused_by_rollback": publication.paused_by_rollback,
            "store": publication.store_location,
            "gate": publication.gate_result.model_dump(mode="json"),
        }
    print(json.dumps(document))


def print_training_result(result: TrainingJobResult) -> None:
    """Print the model's summary, followed by its word list, evaluation and gate result where they exist."""
    _print_model(result.model, _describe_model(result))
    if result.words:
        _print_word_predictions(result.model, list(result.words))
    if result.training:
        _print_evaluation(result.training)
    if result.publication:
        _print_publication(result.publication)


def _describe_model(result: TrainingJobResult) -> JsonDocument:
    model = result.model
    card = model.card.model_dump(mode="json")
    fitted_texts = result.training.fitted.texts if result.training else []
    positive_words, negative_words = find_top_weighted_words(model, fitted_texts, MAX_DISPLAYED_WORDS)
    return {
        "model": model.version,
        "teacher": model.card.teacher,
        "features": len(model.keys),
        "dictionary_entries": int(np.count_nonzero(model.counts)),
        "most_positive_words": [word.name for word in positive_words],
        "most_negative_words": [word.name for word in negative_words],
        **{name: card[name] for name in ("recipe", "classes", "languages", "data", "options", "fit")},
    }


def _evaluate_base_model(training: Training | None) -> dict[str, Evaluation]:
    """Return the base model's evaluation on the hold-out by its version, or nothing if either is missing."""
    if training and training.base and training.held_out.texts:
        return {training.base.version: evaluate_examples(training.base, training.held_out)}
    return {}


def _print_model(model: Model, description: JsonDocument) -> None:
    fit = model.card.fit
    print(f"Model {model.version}: {model.card.recipe}, {len(model.keys):,} features, {', '.join(model.classes)}")
    print(f"Languages: {sanitize_text(', '.join(model.card.languages))}")
    if model.card.teacher:
        print(f"Teacher: {sanitize_text(model.card.teacher)}")
    if "step" in model.card.options:
        print(f"Loss before the last step {fit.cost:.6f}, log likelihood after it {fit.log_likelihood:.6f}")
    if model.card.recipe == "freq":
        theta = "; ".join(", ".join(f"{value:.6g}" for value in row) for row in fit.theta)
        print(f"{description['dictionary_entries']:,} dictionary entries, theta [{theta}]")
    for class_name, polarity in ((model.classes[-1], "positive"), (model.classes[0], "negative")):
        if words := description[f"most_{polarity}_words"]:
            print(f"Most {class_name}: {sanitize_text(', '.join(words))}")


def _print_word_predictions(model: Model, entries: list[str]) -> None:
    displayed_entries = entries[:MAX_DISPLAYED_WORDS]
    predictions = model.score_batch(displayed_entries)
    negated_predictions = model.score_batch([f"not {entry}" for entry in displayed_entries])
    table = create_numeric_table("Entry", "Alone", "After not")
    for entry, prediction, negated_prediction in zip(displayed_entries, predictions, negated_predictions, strict=True):
        table.add_row(sanitize_text(entry), prediction.label, negated_prediction.label)
    create_console().print("", table)
    if len(entries) > MAX_DISPLAYED_WORDS:
        print(f"and {len(entries) - MAX_DISPLAYED_WORDS:,} more")


def _print_evaluation(training: Training) -> None:
    evaluation = training.model.card.evaluation
    if not evaluation:
        print("No rows were held out, so there is no evaluation.")
        return
    print(f"\nOn {evaluation.rows:,} held-out rows{'' if evaluation.agreement is None else _PSEUDO_LABEL_SUFFIX}:")
    base_columns = {f"Base {version}": value for version, value in _evaluate_base_model(training).items()}
    print_metrics(base_columns | {f"New {training.model.version}": evaluation})
    print_confusion_matrix(evaluation)


def _print_publication(publication: Publication) -> None:
    gate = publication.gate_result
    method = (_PSEUDO_LABEL_SUFFIX if gate.teacher else "") + (" by cross-validation" if gate.cross_validated else "")
    print(f"\nThe gate evaluated {gate.rows:,} rows{method}, and compared the models on {gate.compared_rows:,}.")
    columns = {
        f"{title} {metrics.version}": metrics.evaluation
        for title, metrics in (("Serving", gate.serving), ("Candidate", gate.candidate))
        if metrics.evaluation
    }
    if columns:
        print_metrics(columns)
    for reason in gate.reasons:
        print(f"{'Overridden' if publication.published else 'Rejected'}: {reason}.")
    if not publication.published:
        print("Nothing was published.")
        return
    print(f"{gate.candidate.version} is the {publication.role} model in {publication.store_location}.")
    if publication.paused_by_rollback:
        print(PAUSE_NOTICE)
