"""Fits a model on a subset of the rows, and tunes its L2 penalty and calibration on the others.

The calibrated logits are (logits + shifts) / temperature.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import xlogy

from moodwire.jit.decorators import Int64Array
from moodwire_trainer.datasets.examples import RowMask
from moodwire_trainer.datasets.splitting import FOLD_COUNT
from moodwire_trainer.fit.anchors import DICTIONARY_WEIGHT_RATIO
from moodwire_trainer.fit.design_matrix import DesignMatrix, FloatArray
from moodwire_trainer.fit.optimization import (
    MAX_ITERATIONS,
    Objective,
    balance_targets,
    compute_cross_entropy,
    compute_log_softmax,
    minimize_gradient_descent,
    minimize_lbfgs,
)
from moodwire_trainer.fit.recipes import Recipe
from moodwire_trainer.options import ProgressCallback

LOSS_TOLERANCE = 5e-5  # Per unit of row weight.
FREQ_LOSS_TOLERANCE = 1e-8  # The `freq` features are nearly collinear, so an iteration gains little, but is cheap.
TYPICAL_LABEL_VARIANCE = 0.15  # p(1 - p)
# The penalty on a shared coefficient, relative to its feature's mean square. With few rows, it keeps the fit finite.
SHARED_PENALTY = 1.0
ADAPTED_SHARED_PENALTY = 30.0  # A base model's lexicon coefficients are more reliable than those from a few rows.
ENCODER_PENALTY_RATIO = 2.0  # The penalty on the coefficient of an encoder feature, relative to that of a key.

TARGET_VALIDATION_ROWS = 2000
# More rows need more iterations. To keep the time linear, the tuning fits of a large data set stop early, and each
# resumes from the previous one.
LARGE_DATASET_ROWS = 160_000
LARGE_DATASET_TUNING_ITERATIONS = 20
# A weaker penalty must reduce the validation loss by this ratio plus the noise level, because a strong penalty
# generalizes better to other domains.
MIN_RELATIVE_IMPROVEMENT = 0.003
LOSS_NOISE = 1.0

LOG_TEMPERATURE_BOUNDS = (-3, 5)
CALIBRATION_PRIOR_WEIGHT = 3.0  # Shrinks the calibration toward the identity when there are few rows.


@dataclass(frozen=True, kw_only=True)
class FitProblem:
    """The data and settings that all fits of one training run have in common.

    Attributes:
        classes: Indexes into LABELS.
        probabilities: Shape (n_classes, n_texts). One-hot for a gold label.
        weights: Shape (n_texts,).
        offsets: Shape (n_classes, n_texts). The logits of the base model, if one is adapted.
        anchor_count: The number of trailing rows that are anchors.
        base_frequencies: Shape (n_keys,). The fraction of the base's training rows that contain each key.
    """

    recipe: Recipe
    design_matrix: DesignMatrix
    classes: list[int]
    probabilities: FloatArray
    weights: FloatArray
    balanced: bool
    offsets: FloatArray | None = None
    anchor_count: int = 0
    base_frequencies: FloatArray | None = None

    @cached_property
    def is_labelled(self) -> RowMask:
        """A mask of the rows that are not anchors."""
        return np.arange(len(self.weights)) < len(self.weights) - self.anchor_count

    @cached_property
    def targets(self) -> FloatArray:
        """The weighted probabilities."""
        return self.probabilities * self.weights

    def compute_loss_targets(self, row_mask: RowMask) -> FloatArray:
        """Return `targets` with zeros outside `row_mask`, and with class balancing, which excludes the anchors."""
        targets = self.targets * row_mask
        if not self.balanced:
            return targets
        return balance_targets(targets * self.is_labelled) + targets * ~self.is_labelled


class Fitter:
    """Fits the rows in `row_mask`. Each fit is warm-started from the previous one.

    Attributes:
        counts: Shape (n_classes, n_keys). The frequency dictionary of the labelled rows.
        parameters: The result of the last fit.
        losses: The loss before each iteration of the last fit.
    """

    def __init__(self, problem: FitProblem, row_mask: RowMask, initial_parameters: FloatArray | None = None) -> None:
        self.problem = problem
        self.row_mask = row_mask
        # A row counts once whatever its weight, and is split among the classes by its probabilities.
        self.counts = problem.design_matrix.count_features_by_class(
            problem.probabilities * (row_mask & problem.is_labelled)
        )
        self.parametrization = problem.recipe.parametrize(problem.design_matrix.keys, self.counts)
        targets = problem.compute_loss_targets(row_mask)
        self.objective = Objective(problem.design_matrix, self.parametrization, targets, problem.offsets)
        self._total_weight = float(problem.weights[row_mask].sum(dtype=np.float64))
        self._squared_features = self.objective.sum_squared_features()
        self.parameters = np.zeros_like(self._squared_features) if initial_parameters is None else initial_parameters
        self.losses: list[float] = []

    def fit_lbfgs(self, penalty: float, max_iterations: int = MAX_ITERATIONS) -> None:
        """Update `parameters` and `losses` by L-BFGS, with the L2 `penalty` on the per-key parameters."""
        shared_count = self.objective.shared_count
        penalties = np.full(self.objective.shape[1], penalty, self._squared_features.dtype)
        penalties[:shared_count] = SHARED_PENALTY * self._squared_features[0, :shared_count] / self._total_weight
        if self.problem.offsets is not None:
            penalties[1:shared_count] *= ADAPTED_SHARED_PENALTY
        penalties[self.objective.encoder_columns] *= ENCODER_PENALTY_RATIO
        if self.problem.base_frequencies is not None:
            penalties = penalties + self._compute_drift_penalties(self.problem.base_frequencies)
        hessian_diagonal = TYPICAL_LABEL_VARIANCE * self._squared_features + penalties
        hessian_diagonal[hessian_diagonal == 0] = 1
        tolerance = FREQ_LOSS_TOLERANCE if self.parametrization.scales is None else LOSS_TOLERANCE
        self.parameters, self.losses = minimize_lbfgs(
            lambda parameters: self.objective.compute_loss_and_gradient(parameters, penalties),
            self.parameters,
            hessian_diagonal,
            self._total_weight * tolerance,
            max_iterations,
        )

    def _compute_drift_penalties(self, base_frequencies: FloatArray) -> FloatArray:
        """Return a diagonal estimate of the KL divergence from the base on its training rows, which are unavailable.

        This is elastic weight consolidation (Kirkpatrick et al. 2017). The intercept is a feature of every row.
        """
        problem = self.problem
        squares = np.zeros_like(self._squared_features)
        squares[:, 0] = 1
        if self.parametrization.scales is not None:
            squared_norm = np.mean(problem.design_matrix.length_norms[problem.is_labelled] ** 2)
            squares[:, self.objective.key_columns] = base_frequencies * squared_norm * self.parametrization.scales**2
        labelled_weight = float(problem.weights[self.row_mask & problem.is_labelled].sum(dtype=np.float64))
        return DICTIONARY_WEIGHT_RATIO * labelled_weight * TYPICAL_LABEL_VARIANCE * squares

    def fit_gradient_descent(self, penalty: float, step_size: float, iteration_count: int) -> None:
        """Update `parameters` and `losses` by gradient descent. The shared parameters are not penalized."""
        penalties = penalty * (np.arange(self.objective.shape[1]) >= self.objective.shared_count)
        self.parameters, self.losses = minimize_gradient_descent(
            lambda parameters: self.objective.compute_loss_and_gradient(parameters, penalties),
            self.parameters,
            step_size,
            iteration_count,
        )


@dataclass(frozen=True, kw_only=True)
class TuningResult:
    """The selected hyperparameters."""

    penalty: float
    temperature: float = 1.0
    shifts: FloatArray | float = 0.0  # Added to the intercepts.
    parameters: FloatArray | None = None  # The warm start for the final fit.


def tune_hyperparameters(
    problem: FitProblem, folds: Int64Array, penalties: tuple[float, ...], progress: ProgressCallback
) -> TuningResult:
    """Try the descending `penalties` until the validation loss stops decreasing, and calibrate the best fit.

    `folds` has each row's validation fold. Folds are used until they contain TARGET_VALIDATION_ROWS labelled rows, so
    a small data set is fully cross-validated, and a large one uses a single fold.
    """
    fold_sizes = np.bincount(folds[problem.is_labelled], minlength=FOLD_COUNT)
    is_needed = fold_sizes.cumsum() - fold_sizes < TARGET_VALIDATION_ROWS
    validation_folds = np.flatnonzero(is_needed & (fold_sizes > 0) & (fold_sizes < fold_sizes.sum()))
    best_result = TuningResult(penalty=penalties[0])
    if not len(validation_folds):
        return best_result

    fitters = [Fitter(problem, folds != fold) for fold in validation_folds]
    validation_indexes = np.concatenate([np.flatnonzero(~fitter.row_mask) for fitter in fitters])
    targets = problem.targets[:, validation_indexes]
    loss_targets = problem.compute_loss_targets(np.isin(folds, validation_folds))[:, validation_indexes]
    is_large = len(folds) >= LARGE_DATASET_ROWS and fitters[0].parametrization.scales is not None
    best_loss = np.inf
    for penalty in penalties:
        progress(f"Trying penalty {penalty:g} on {fold_sizes[validation_folds].sum():,} validation rows")
        for fitter in fitters:
            fitter.fit_lbfgs(penalty, LARGE_DATASET_TUNING_ITERATIONS if is_large else MAX_ITERATIONS)
        logits = np.hstack(
            [fitter.objective.compute_logits(fitter.parameters)[:, ~fitter.row_mask] for fitter in fitters]
        )
        shifts, loss = _fit_logit_shifts(logits.astype(np.float64), loss_targets, balanced=problem.balanced)
        if loss >= best_loss * (1 - MIN_RELATIVE_IMPROVEMENT) - LOSS_NOISE:
            break
        best_loss = loss
        best_result = TuningResult(
            penalty=penalty,
            temperature=fit_temperature(logits + shifts[:, None], targets),
            shifts=shifts,
            parameters=fitters[0].parameters,
        )
    return best_result


def _fit_logit_shifts(logits: FloatArray, loss_targets: FloatArray, *, balanced: bool) -> tuple[FloatArray, float]:
    """Return the per-class shifts that minimize the loss at the optimal temperature, and that loss.

    The loss excludes the entropy of the targets, which is irreducible. That is 0 for gold labels, but it dominates the
    loss for a teacher's probabilities, and would push every relative improvement below the threshold.

    The shifts are 0 unless `balanced`, in which case `loss_targets` are already balanced. They are needed because a fit
    memorizes the few rows of a small class, and still underpredicts that class on new rows.
    """

    def compute_loss_and_gradient(parameters: FloatArray) -> tuple[float, FloatArray]:
        inverse_temperature = np.exp(-parameters[0])
        calibrated_logits = (logits + parameters[1:, None]) * inverse_temperature
        loss, residuals = compute_cross_entropy(calibrated_logits, loss_targets)
        gradient = np.array([-(residuals * calibrated_logits).sum(), *residuals.sum(axis=1) * inverse_temperature])
        prior_loss = CALIBRATION_PRIOR_WEIGHT * float((parameters**2).sum())
        return loss + prior_loss, gradient + 2 * CALIBRATION_PRIOR_WEIGHT * parameters

    # The parameters are the log temperature, followed by one shift per class.
    shift_bounds = (None, None) if balanced else (0, 0)
    bounds = [LOG_TEMPERATURE_BOUNDS, *[shift_bounds] * len(loss_targets)]
    solution = minimize(compute_loss_and_gradient, np.zeros(len(bounds)), jac=True, bounds=bounds)
    entropy = -xlogy(loss_targets, loss_targets / loss_targets.sum(axis=0)).sum(dtype=np.float64)
    return solution.x[1:], float(solution.fun - entropy)


def fit_temperature(logits: FloatArray, targets: FloatArray) -> float:
    """Return the temperature that minimizes the Brier score of the confidences. It changes no predicted label.

    Both arguments have shape (n_classes, n_texts). With soft `targets`, the correctness of a predicted label is its
    target probability.
    """
    weights = targets.sum(axis=0)
    correctness = targets[logits.argmax(axis=0), np.arange(len(weights))] / weights

    def compute_brier_loss(log_temperature: float) -> float:
        confidences = np.exp(compute_log_softmax(logits / np.exp(log_temperature)).max(axis=0))
        # A squared error is about a quarter of a log loss, so the prior is scaled to match.
        prior_loss = CALIBRATION_PRIOR_WEIGHT / 4 * log_temperature**2
        return float((weights * (confidences - correctness) ** 2).sum()) + prior_loss

    return float(np.exp(minimize_scalar(compute_brier_loss, bounds=LOG_TEMPERATURE_BOUNDS, method="bounded").x))
