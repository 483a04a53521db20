"""The quality gate, which decides whether a candidate may replace the serving model.

Its statistical tests are seeded, so the same rows produce the same result. The text of each reason is part of the
output of `train --json`.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pydantic import BaseModel

from moodwire.errors import MoodwireError
from moodwire.jit.decorators import Float64Array, Int64Array
from moodwire.model import Model, Scores
from moodwire.model.card import Evaluation
from moodwire_schemas.labels import CLASS_COUNT, LABELS, NEGATIVE, NEUTRAL, POSITIVE, UNKNOWN, Label
from moodwire_trainer.datasets.examples import Examples, RowMask
from moodwire_trainer.datasets.splitting import FOLD_COUNT, assign_folds, find_fitted_texts
from moodwire_trainer.evaluation.metrics import (
    ClassMetrics,
    compute_class_metrics,
    compute_evaluation,
    compute_macro_f1,
    predict_labels,
    score_examples,
)
from moodwire_trainer.evaluation.reference import (
    ReferenceComparison,
    check_reference_texts,
    compare_on_reference_texts,
    compute_sign_test_p_value,
)
from moodwire_trainer.fit.optimization import compute_log_softmax
from moodwire_trainer.options import ProgressCallback, ignore_progress
from moodwire_trainer.training import Training, train_from_examples

TARGET_VALIDATION_ROWS = 300
MIN_ROWS = 50
MIN_ROWS_PER_CLASS = 5
MIN_COMPARED_ROWS = 15

RESAMPLE_COUNT = 10_000
REGRESSION_ALPHA = 0.05  # The probability of rejecting a candidate that is as good as the serving model.
REVERSAL_ALPHA = 0.01
ABOVE_CHANCE_ALPHA = 0.001  # The probability of accepting a candidate whose predictions are random.
MIN_REVERSAL_CONFIDENCE = 0.7
MAX_UNKNOWN_RATE = 0.5
MAX_UNKNOWN_RATE_INCREASE = 0.2


@dataclass(frozen=True, kw_only=True)
class ValidationSet:
    """Both models' scores on rows that the candidate was not fitted on.

    Attributes:
        seen_by_serving: A mask of the rows that the serving model may have been fitted on.
        cross_validated: Whether some of `candidate_scores` are from models that were refitted without a fold.
        teacher: The source of `true_labels`, if they are pseudo-labels.
    """

    true_labels: Int64Array
    candidate_scores: Scores
    serving_scores: Scores
    seen_by_serving: RowMask
    cross_validated: bool
    teacher: str | None

    def select_rows(self, row_mask: RowMask) -> ValidationSet:
        """Return the rows for which `row_mask` is true."""
        return replace(
            self,
            true_labels=self.true_labels[row_mask],
            candidate_scores=_concatenate_scores([self.candidate_scores], row_mask),
            serving_scores=_concatenate_scores([self.serving_scores], row_mask),
            seen_by_serving=self.seen_by_serving[row_mask],
        )


def build_external_validation_set(candidate: Model, serving: Model, examples: Examples) -> ValidationSet:
    """Score both models on the `examples` that `candidate` was not fitted on."""
    examples = examples.select_rows(~find_fitted_texts(candidate.card, examples.texts, are_training_rows=False))
    seen_by_serving = find_fitted_texts(serving.card, examples.texts, are_training_rows=False)
    return _score_validation_splits([(candidate, examples)], serving, seen_by_serving)


def build_holdout_validation_set(
    training: Training, serving: Model, progress: ProgressCallback = ignore_progress
) -> ValidationSet:
    """Score both models on the hold-out, and add folds of the fitted rows until there are TARGET_VALIDATION_ROWS.

    Each added fold is scored by a model that is refitted without it, with the candidate's penalty. Tuning the penalty
    again for each fold would take five times as long.
    """
    uses_pseudo_labels = bool(training.get_evaluation_examples().is_pseudo_labelled.any())

    def select_eligible_rows(examples: Examples) -> Examples:
        examples = examples.select_rows(examples.is_pseudo_labelled == uses_pseudo_labels)
        if not training.base:
            return examples
        return examples.select_rows(~find_fitted_texts(training.base.card, examples.texts, are_training_rows=True))

    held_out = select_eligible_rows(training.held_out)
    splits = [(training.model, held_out)]
    seen_by_serving = find_fitted_texts(serving.card, held_out.texts, are_training_rows=True)
    card = training.model.card
    options = replace(training.options, holdout=0, languages=card.languages, penalty=card.fit.penalty)
    folds = assign_folds(training.fitted.texts)
    for fold in range(FOLD_COUNT):
        if np.count_nonzero(~seen_by_serving) >= TARGET_VALIDATION_ROWS:
            break
        in_fold = folds == fold
        fold_examples = select_eligible_rows(training.fitted.select_rows(in_fold))
        seen_in_fold = find_fitted_texts(serving.card, fold_examples.texts, are_training_rows=True)
        if not fold_examples.texts or (len(seen_by_serving) >= TARGET_VALIDATION_ROWS and seen_in_fold.all()):
            continue
        if len(splits) == 1:
            progress("Cross-validating, because the hold-out has too few rows for the gate")
        try:
            fold_model = train_from_examples(training.fitted.select_rows(~in_fold), options, training.base).model
        except MoodwireError:  # The remaining rows are insufficient, for example because they have a single class.
            continue
        splits.append((fold_model, fold_examples))
        seen_by_serving = np.concatenate([seen_by_serving, seen_in_fold])
    return _score_validation_splits(splits, serving, seen_by_serving)


def _score_validation_splits(
    splits: list[tuple[Model, Examples]], serving: Model, seen_by_serving: RowMask
) -> ValidationSet:
    true_labels = np.concatenate([examples.labels for _, examples in splits])
    candidate_scores = _concatenate_scores([score_examples(model, examples) for model, examples in splits])
    serving_scores = _concatenate_scores([score_examples(serving, examples) for _, examples in splits])
    # Rows without neutral labels test polarity only. Otherwise a model would gain by never predicting neutral.
    if NEUTRAL not in true_labels:
        candidate_scores = _mask_neutral(candidate_scores)
        serving_scores = _mask_neutral(serving_scores)
    return ValidationSet(
        true_labels=true_labels,
        candidate_scores=candidate_scores,
        serving_scores=serving_scores,
        seen_by_serving=seen_by_serving,
        cross_validated=len(splits) > 1,
        teacher=next((examples.teacher for _, examples in splits if examples.is_pseudo_labelled.any()), None),
    )


def _mask_neutral(scores: Scores) -> Scores:
    logits = scores.logits.copy()
    logits[NEUTRAL] = -np.inf
    return replace(scores, logits=logits, confidences=np.exp(compute_log_softmax(logits).max(axis=0), dtype=float))


def _concatenate_scores(batches: list[Scores], selection: RowMask | slice = slice(None)) -> Scores:
    columns: dict[str, Any] = {
        name: np.concatenate([getattr(batch, name) for batch in batches], axis=-1)[..., selection]
        for name in ("labels", "scores", "confidences", "logits")
    }
    return replace(batches[0], **columns)


class GateModelMetrics(BaseModel):
    """A model's metrics on the compared rows, if there are any."""

    version: str
    evaluation: Evaluation | None = None
    classes: dict[Label, ClassMetrics] = {}


class GateResult(BaseModel):
    """The gate's decision and its evidence. The field names are keys in the output of `train --json`.

    Attributes:
        reasons: The reasons to reject the candidate, if any.
        rows: The number of validation rows.
        compared_rows: The number of those on which the two models were compared.
        teacher: The source of the rows' labels, if they are pseudo-labels.
        difference: The 90% confidence interval of the candidate's macro F1 minus the serving model's.
        chance: The macro F1 that a permutation of the candidate's predictions exceeds with ABOVE_CHANCE_ALPHA.
    """

    passed: bool
    reasons: list[str]
    rows: int
    compared_rows: int
    cross_validated: bool
    teacher: str | None
    candidate: GateModelMetrics
    serving: GateModelMetrics
    difference: tuple[float, float] | None = None
    chance: float | None = None
    reference: list[ReferenceComparison] = []


def run_quality_gate(
    candidate: Model, serving: Model, validation_set: ValidationSet, rolled_back: Collection[str] = ()
) -> GateResult:
    """Run every check on `candidate`. `rolled_back` has the versions that may not be published again."""
    # The serving model's metrics are optimistic on its training rows, so those are excluded. If too few others remain,
    # all rows are compared, and the candidate must be no worse despite that bias.
    is_unbiased = np.count_nonzero(~validation_set.seen_by_serving) >= MIN_COMPARED_ROWS
    compared_set = validation_set.select_rows(~validation_set.seen_by_serving) if is_unbiased else validation_set
    candidate_metrics = _compute_model_metrics(candidate, compared_set.candidate_scores, compared_set)
    serving_metrics = _compute_model_metrics(serving, compared_set.serving_scores, compared_set)

    reasons = list(_check_compatibility(candidate, serving, rolled_back))
    f1_interval = None
    chance_f1 = None
    if sample_size_error := _check_sample_size(validation_set, candidate):
        reasons.append(f"there are too few rows to judge it: {sample_size_error}; bring more, or use --gate-data")
    else:
        f1_differences = _bootstrap_f1_differences(compared_set)
        f1_interval = tuple(np.quantile(f1_differences, [REGRESSION_ALPHA, 1 - REGRESSION_ALPHA]))
        if candidate.version != serving.version:
            regressions = list(_check_regression(compared_set, candidate_metrics, serving_metrics, f1_interval[1]))
            if regressions and not is_unbiased:
                regressions = [
                    "the serving model was fitted on nearly all of these rows; bring new ones, or use --gate-data"
                ]
            reasons += regressions
        chance_f1 = float(np.quantile(_sample_permuted_f1(validation_set), 1 - ABOVE_CHANCE_ALPHA))
        reasons += _check_above_chance(validation_set, chance_f1)
        reasons += _check_label_reversal(validation_set)
        reasons += _check_unknown_rate(validation_set, candidate)
    reference_comparisons = compare_on_reference_texts(candidate, serving)
    reasons += check_reference_texts(candidate, serving, reference_comparisons)
    return GateResult(
        passed=not reasons,
        reasons=reasons,
        rows=len(validation_set.true_labels),
        compared_rows=len(compared_set.true_labels),
        cross_validated=validation_set.cross_validated,
        teacher=validation_set.teacher,
        candidate=candidate_metrics,
        serving=serving_metrics,
        difference=f1_interval,
        chance=chance_f1,
        reference=reference_comparisons,
    )


def _compute_model_metrics(model: Model, scores: Scores, validation_set: ValidationSet) -> GateModelMetrics:
    if not len(scores):
        return GateModelMetrics(version=model.version)
    evaluation = compute_evaluation(scores, validation_set.true_labels, is_pseudo_labelled=bool(validation_set.teacher))
    return GateModelMetrics(version=model.version, evaluation=evaluation, classes=compute_class_metrics(evaluation))


def _bootstrap_f1_differences(validation_set: ValidationSet) -> Float64Array:
    """Return RESAMPLE_COUNT paired bootstrap samples of the candidate's macro F1 minus the serving model's.

    A row matters only through its (true, candidate, serving) labels, so this resamples the counts of those 48 cells.
    """
    row_count = len(validation_set.true_labels)
    table_shape = (CLASS_COUNT, len(LABELS), len(LABELS))  # A prediction may be `unknown`.
    label_triples = (
        validation_set.true_labels,
        predict_labels(validation_set.candidate_scores),
        predict_labels(validation_set.serving_scores),
    )
    cell_counts = np.bincount(np.ravel_multi_index(label_triples, table_shape), minlength=np.prod(table_shape))
    samples = np.random.default_rng(0).multinomial(row_count, cell_counts / row_count, RESAMPLE_COUNT)
    tables = samples.reshape(-1, *table_shape)
    return compute_macro_f1(tables.sum(axis=3)) - compute_macro_f1(tables.sum(axis=2))


def _sample_permuted_f1(validation_set: ValidationSet) -> Float64Array:
    """Return the macro F1 of RESAMPLE_COUNT random permutations of the candidate's predictions."""
    from scipy.stats import random_table  # Slow to import.

    true_counts = np.bincount(validation_set.true_labels, minlength=CLASS_COUNT)
    predicted_counts = np.bincount(predict_labels(validation_set.candidate_scores), minlength=len(LABELS))
    generator = np.random.default_rng(0)
    tables = random_table.rvs(true_counts, predicted_counts, size=RESAMPLE_COUNT, random_state=generator)
    return compute_macro_f1(tables)


def _check_compatibility(candidate: Model, serving: Model, rolled_back: Collection[str]) -> Iterator[str]:
    if candidate.version in rolled_back:
        yield "this version was rolled back; if it is wanted again, --force overrides"
    if candidate.classes != serving.classes:
        yield (
            f"its classes ({', '.join(candidate.classes)}) are not those of the model it would replace"
            f" ({', '.join(serving.classes)}), which consumers may rely on; if that is meant, --force overrides"
        )


def _check_sample_size(validation_set: ValidationSet, candidate: Model) -> str | None:
    if len(validation_set.true_labels) < MIN_ROWS:
        return f"{len(validation_set.true_labels)}, where {MIN_ROWS} are needed"
    for name in candidate.card.data.fitted_rows:
        row_count = np.count_nonzero(validation_set.true_labels == LABELS.index(name))
        if row_count < MIN_ROWS_PER_CLASS:
            return f"{row_count} are {name}, where {MIN_ROWS_PER_CLASS} are needed"
    return None


def _check_regression(
    validation_set: ValidationSet, candidate: GateModelMetrics, serving: GateModelMetrics, max_f1_difference: float
) -> Iterator[str]:
    """Yield a reason if the macro F1 is significantly lower, and one for each class whose recall is halved."""
    if max_f1_difference < 0 and candidate.evaluation and serving.evaluation:
        yield (
            f"its macro F1, {candidate.evaluation.macro_f1:.3f}, is below the serving model's"
            f" {serving.evaluation.macro_f1:.3f} by more than sampling noise"
        )
    candidate_labels = predict_labels(validation_set.candidate_scores)
    serving_labels = predict_labels(validation_set.serving_scores)
    for label, name in enumerate(LABELS[:CLASS_COUNT]):
        in_class = validation_set.true_labels == label
        is_candidate_correct = candidate_labels[in_class] == label
        is_serving_correct = serving_labels[in_class] == label
        wins = np.sum(is_candidate_correct & ~is_serving_correct)
        losses = np.sum(is_serving_correct & ~is_candidate_correct)
        is_halved = 2 * is_candidate_correct.sum() <= is_serving_correct.sum()
        if is_halved and compute_sign_test_p_value(wins, losses) < REGRESSION_ALPHA:
            yield (
                f"its recall of {name} rows falls from {is_serving_correct.mean():.0%}"
                f" to {is_candidate_correct.mean():.0%}; more such rows or --balanced may mend that"
            )


def _check_above_chance(validation_set: ValidationSet, chance_f1: float) -> Iterator[str]:
    f1 = compute_evaluation(validation_set.candidate_scores, validation_set.true_labels).macro_f1
    if f1 <= chance_f1:
        yield f"its macro F1, {f1:.3f}, is not clearly above chance ({chance_f1:.3f})"


def _check_label_reversal(validation_set: ValidationSet) -> Iterator[str]:
    """Yield a reason if the candidate or the labels invert the serving model's confident polar predictions.

    Swapped labels agree with a model that was fitted on them, so only the serving model can detect the swap. An adapted
    model retains its base's most confident predictions regardless of its rows, so the labels are checked too.
    """
    serving_scores = validation_set.serving_scores
    is_polar = np.isin(serving_scores.labels, [NEGATIVE, POSITIVE])
    is_confident = is_polar & (serving_scores.confidences >= MIN_REVERSAL_CONFIDENCE)
    serving_labels = serving_scores.labels[is_confident]
    for message_prefix, labels in (
        ("it reverses", predict_labels(validation_set.candidate_scores)[is_confident]),
        ("the labels reverse", validation_set.true_labels[is_confident]),
    ):
        equal_count = np.sum(labels == serving_labels)
        reversed_count = np.sum(labels == NEGATIVE + POSITIVE - serving_labels)
        if compute_sign_test_p_value(equal_count, reversed_count) < REVERSAL_ALPHA:
            yield (
                f"{message_prefix} {reversed_count:,} of the serving model's {len(serving_labels):,} confident"
                " verdicts; see whether positive and negative are swapped in the data or in --label-map"
            )
            return


def _check_unknown_rate(validation_set: ValidationSet, candidate: Model) -> Iterator[str]:
    candidate_rate = np.mean(validation_set.candidate_scores.labels == UNKNOWN)
    serving_rate = np.mean(validation_set.serving_scores.labels == UNKNOWN)
    if candidate_rate > min(MAX_UNKNOWN_RATE, serving_rate + MAX_UNKNOWN_RATE_INCREASE):
        yield (
            f"it leaves {candidate_rate:.0%} of the rows unknown, since it lacks their words or their language"
            f" (it has {', '.join(candidate.card.languages)})"
        )
