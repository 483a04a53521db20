"""The loss and gradient of logistic regression, and two solvers that minimize the loss.

Arrays have a row per class and a column per text or key. `n_outputs` is n_classes, or 1 for two classes.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from moodwire.errors import ConfigurationError, format_parameter
from moodwire_trainer.datasets.examples import RowMask
from moodwire_trainer.fit.design_matrix import DesignMatrix, FloatArray

type LossFunction = Callable[[FloatArray], tuple[float, FloatArray]]  # Maps parameters to the loss and its gradient.

LBFGS_HISTORY_SIZE = 5
MAX_ITERATIONS = 500
MAX_ITERATIONS_WITHOUT_IMPROVEMENT = 3
MAX_LINE_SEARCH_ITERATIONS = 20
SUFFICIENT_DECREASE = 1e-4  # The constant of the Armijo condition.


def compute_log_softmax(logits: FloatArray) -> FloatArray:
    """Return the log probabilities for `logits` of shape (n_classes, n_texts)."""
    shifted_logits = logits - logits.max(axis=0)
    return np.asarray(shifted_logits - np.log(np.exp(shifted_logits).sum(axis=0)))


def compute_cross_entropy(logits: FloatArray, targets: FloatArray) -> tuple[float, FloatArray]:
    """Return the loss and its gradient with respect to `logits`.

        loss = -Σ y log p, where p = softmax(logits);   ∂loss/∂logits = p Σy - y

    Args:
        logits: Shape (n_classes, n_texts).
        targets: Shape (n_classes, n_texts). y: each text's class probabilities, multiplied by its weight.
    """
    log_probabilities = compute_log_softmax(logits)
    loss = -float((targets * log_probabilities).sum(dtype=np.float64))
    return loss, np.exp(log_probabilities) * targets.sum(axis=0) - targets


def balance_targets(targets: FloatArray) -> FloatArray:
    """Rescale `targets` so that each class that has rows has the same weight, and the total is unchanged."""
    class_count = max(int(targets.any(axis=1).sum()), 1)
    return np.asarray(targets * targets.sum() / class_count / np.maximum(targets.sum(axis=1, keepdims=True), 1))


def expand_binary_outputs(outputs: FloatArray) -> FloatArray:
    """Convert n_outputs rows to n_classes rows: one logit z becomes (-z/2, z/2), whose softmax is the sigmoid of z."""
    return np.concatenate([-outputs, outputs]) / 2 if len(outputs) == 1 else outputs


@dataclass(frozen=True)
class Parametrization:
    """Maps the parameters θ and β to the keys' weights: W = θ * scales + β @ key_features.

    Attributes:
        scales: Shape (n_outputs, n_keys), or None if there are no per-key parameters θ.
        key_features: Shape (n_key_features, n_keys). Prior information on each key, such as its valence.
    """

    scales: FloatArray | None
    key_features: FloatArray

    def get_active_key_mask(self) -> RowMask:
        """Return a mask of the keys whose weight can be non-zero."""
        return np.asarray(self.key_features.any(axis=0) | (self.scales is not None and self.scales.any(axis=0)))


class Objective:
    """The penalized loss, as a function of the parameters [b, β, θ, φ].

        W      = θ * scales + β @ key_features
        logits = b + (W @ X.T) * length_norms + φ @ encoder_features + offsets
        loss   = -Σ targets * log softmax(logits) + ½ Σ penalties * parameters²

        b                 (n_outputs, 1)                 X                   (n_texts, n_keys)
        β                 (n_outputs, n_key_features)    length_norms        (n_texts,)
        θ, W              (n_outputs, n_keys)            targets, offsets    (n_classes, n_texts)
        φ                 (n_outputs, n_encoder_features), and empty for a linear model

    A text whose targets are all 0 has logits, but does not contribute to the loss.

    Attributes:
        shape: The shape of the parameters.
        shared_count: The number of leading parameter columns, b and β, which all keys have in common.
        key_columns: The columns of θ.
        encoder_columns: The columns of φ.
    """

    def __init__(
        self,
        design_matrix: DesignMatrix,
        parametrization: Parametrization,
        targets: FloatArray,
        offsets: FloatArray | None,
    ) -> None:
        dtype = design_matrix.matrix.dtype
        self._matrix = design_matrix.matrix
        self._transposed_matrix = design_matrix.matrix.T
        self._length_norms = design_matrix.length_norms.astype(dtype)
        self._scales = parametrization.scales
        self._key_features = parametrization.key_features
        self._targets = targets.astype(dtype)
        self._offsets = offsets
        # Shape (shared_count, n_texts): the features that b and β multiply. They are constant, so compute them once.
        pooled_features = [self._matrix @ row.astype(dtype) * self._length_norms for row in self._key_features]
        self._shared_features = np.stack([np.ones_like(self._length_norms), *pooled_features])
        self.shared_count = len(self._shared_features)
        per_key_count = 0 if self._scales is None else len(design_matrix.keys)
        output_count = 1 if len(targets) == 2 else len(targets)
        self._encoder_features = design_matrix.encoder_features
        encoder_count = 0 if self._encoder_features is None else len(self._encoder_features)
        self.key_columns = slice(self.shared_count, self.shared_count + per_key_count)
        self.encoder_columns = slice(self.key_columns.stop, self.key_columns.stop + encoder_count)
        self.shape = (output_count, self.encoder_columns.stop)

    def compute_logits(self, parameters: FloatArray) -> FloatArray:
        """Return the logits, of shape (n_classes, n_texts)."""
        # BLAS's summation order depends on the thread count, and so would the model's hash. That of einsum does not.
        outputs = np.einsum("kd,dn->kn", parameters[:, : self.shared_count], self._shared_features)
        if self._scales is not None:
            for row, weights in zip(outputs, parameters[:, self.key_columns] * self._scales, strict=True):
                row += self._matrix @ weights * self._length_norms
        if self._encoder_features is not None:
            outputs += np.einsum("kd,dn->kn", parameters[:, self.encoder_columns], self._encoder_features)
        logits = expand_binary_outputs(outputs)
        return logits if self._offsets is None else logits + self._offsets

    def compute_loss_and_gradient(self, parameters: FloatArray, penalties: FloatArray) -> tuple[float, FloatArray]:
        """Return the penalized loss and its gradient. `penalties` must broadcast to the shape of `parameters`."""
        loss, residuals = compute_cross_entropy(self.compute_logits(parameters), self._targets)
        residuals = residuals[-self.shape[0] :]
        gradient = penalties * parameters
        loss += float((gradient * parameters).sum(dtype=np.float64)) / 2
        gradient[:, : self.shared_count] += (residuals[:, None] * self._shared_features).sum(axis=2)
        if self._scales is not None:
            for row, scales, residual in zip(gradient, self._scales, residuals, strict=True):
                row[self.key_columns] += self._transposed_matrix @ (residual * self._length_norms) * scales
        if self._encoder_features is not None:
            gradient[:, self.encoder_columns] += np.einsum("kn,dn->kd", residuals, self._encoder_features)
        return loss, gradient

    def sum_squared_features(self) -> FloatArray:
        """Return the weighted Σ x² of each parameter: the diagonal of the Hessian, up to a factor p(1 - p)."""
        text_weights = self._targets.sum(axis=0)
        squares = np.empty(self.shape, self._targets.dtype)
        squares[:, : self.shared_count] = (self._shared_features**2 * text_weights).sum(axis=1)
        if self._scales is not None:
            key_squares = self._transposed_matrix @ (text_weights * self._length_norms**2)
            squares[:, self.key_columns] = key_squares * self._scales**2
        if self._encoder_features is not None:
            features = self._encoder_features
            squares[:, self.encoder_columns] = np.einsum("dn,dn,n->d", features, features, text_weights)
        return squares

    def compute_intercepts_and_weights(self, parameters: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return b, of shape (n_classes,), and W, of shape (n_classes, n_keys)."""
        weights = np.einsum("kd,dv->kv", parameters[:, 1 : self.shared_count], self._key_features)
        if self._scales is not None:
            weights += parameters[:, self.key_columns] * self._scales
        weights = expand_binary_outputs(weights)
        # Centering does not change the softmax, and makes the sign of a weight interpretable.
        return expand_binary_outputs(parameters[:, 0]), weights - weights.mean(axis=0)


def minimize_gradient_descent(
    compute_loss: LossFunction, initial_parameters: FloatArray, step_size: float, iteration_count: int
) -> tuple[FloatArray, list[float]]:
    """Run gradient descent, and return the final parameters and the loss before each iteration.

    Raises:
        ConfigurationError: The final loss exceeds the initial loss, or is NaN.
    """
    parameters = initial_parameters
    losses = []
    with np.errstate(all="ignore"):
        for _ in range(iteration_count):
            loss, gradient = compute_loss(parameters)
            parameters = parameters - step_size * gradient
            losses.append(loss)
        final_loss, _ = compute_loss(parameters)
    if not final_loss <= losses[0]:
        raise ConfigurationError(
            f"gradient descent diverged, so {format_parameter('step')} is too large for this data; reduce or omit it"
        )
    return parameters, losses


@dataclass(frozen=True, kw_only=True)
class _CorrectionPair:
    """One iteration in the history of L-BFGS."""

    parameter_change: FloatArray  # s
    gradient_change: FloatArray  # y
    curvature: float  # s · y


def minimize_lbfgs(
    compute_loss: LossFunction,
    initial_parameters: FloatArray,
    hessian_diagonal: FloatArray,
    tolerance: float,
    max_iterations: int = MAX_ITERATIONS,
) -> tuple[FloatArray, list[float]]:
    """Run L-BFGS, and return the final parameters and the loss before each iteration.

    This is algorithm 7.5 of Nocedal and Wright. Unlike the implementation in SciPy, it supports float32 and is
    preconditioned, which on millions of parameters saves most of the memory and time.

    Args:
        compute_loss: The function to minimize.
        initial_parameters: Shape (n_outputs, n_parameters).
        hessian_diagonal: The preconditioner: a positive estimate of the curvature along each parameter.
        tolerance: Stop when recent iterations reduce the loss by no more than this on average.
        max_iterations: Stop after this many iterations.
    """
    history: deque[_CorrectionPair] = deque(maxlen=LBFGS_HISTORY_SIZE)
    parameters = initial_parameters
    losses = []
    loss, gradient = compute_loss(parameters)
    for _ in range(max_iterations):
        losses.append(loss)
        parameter_change = _compute_search_direction(gradient, history, hessian_diagonal)
        for _ in range(MAX_LINE_SEARCH_ITERATIONS):
            new_parameters = parameters + parameter_change
            new_loss, new_gradient = compute_loss(new_parameters)
            if new_loss <= loss + SUFFICIENT_DECREASE * _compute_dot_product(gradient, parameter_change):
                break
            parameter_change /= 2
        else:
            break
        gradient_change = new_gradient - gradient
        parameters = new_parameters
        loss = new_loss
        gradient = new_gradient
        curvature = _compute_dot_product(parameter_change, gradient_change)
        if curvature <= 0 or _has_converged(losses, loss, tolerance):
            break
        history.append(
            _CorrectionPair(parameter_change=parameter_change, gradient_change=gradient_change, curvature=curvature)
        )
    return parameters, losses


def _has_converged(previous_losses: list[float], loss: float, tolerance: float) -> bool:
    window_size = MAX_ITERATIONS_WITHOUT_IMPROVEMENT
    return len(previous_losses) >= window_size and previous_losses[-window_size] - loss <= window_size * tolerance


def _compute_search_direction(
    gradient: FloatArray, history: deque[_CorrectionPair], hessian_diagonal: FloatArray
) -> FloatArray:
    """Multiply the negative gradient by the inverse Hessian that `history` approximates (the two-loop recursion)."""
    direction = -gradient
    alphas = []
    for pair in reversed(history):
        alphas.append(_compute_dot_product(pair.parameter_change, direction) / pair.curvature)
        direction -= alphas[-1] * pair.gradient_change
    direction /= hessian_diagonal
    if history:
        gradient_change = history[-1].gradient_change
        direction *= history[-1].curvature / _compute_dot_product(gradient_change, gradient_change / hessian_diagonal)
    for pair in history:
        beta = _compute_dot_product(pair.gradient_change, direction) / pair.curvature
        direction += (alphas.pop() - beta) * pair.parameter_change
    return direction


def _compute_dot_product(first: FloatArray, second: FloatArray) -> float:
    return float(np.einsum("kp,kp->", first, second))
