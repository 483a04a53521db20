import numpy as np
import pytest
from scipy.optimize import approx_fprime, minimize
from scipy.sparse import csr_array

from moodwire_trainer.fit.design_matrix import DesignMatrix
from moodwire_trainer.fit.optimization import (
    Objective,
    Parametrization,
    compute_cross_entropy,
    compute_log_softmax,
    expand_binary_outputs,
    minimize_lbfgs,
)

ROW_COUNT = 40
KEY_COUNT = 6


def build_random_objective(class_count):
    generator = np.random.default_rng(class_count)
    matrix = csr_array(generator.poisson(0.7, (ROW_COUNT, KEY_COUNT)).astype(float))
    design_matrix = DesignMatrix(
        keys=np.arange(KEY_COUNT), matrix=matrix, dictionary_matrix=matrix, length_norms=generator.random(ROW_COUNT)
    )
    parametrization = Parametrization(
        scales=generator.random((1 if class_count == 2 else class_count, KEY_COUNT)),
        key_features=generator.normal(size=(2, KEY_COUNT)),
    )
    targets = generator.dirichlet([0.3] * class_count, ROW_COUNT).T * generator.random(ROW_COUNT)
    objective = Objective(design_matrix, parametrization, targets, generator.normal(size=(class_count, ROW_COUNT)))
    return objective, generator.normal(size=objective.shape), 0.1 + generator.random(objective.shape[1])


def test_probabilities_and_log_likelihood_match_reference_values():
    logits = expand_binary_outputs(np.array([[1, 3, -1]]) @ np.array([[1, 2, 3], [1, -1, -1]]).T)
    assert np.exp(compute_log_softmax(logits))[1] == pytest.approx([0.98201379, 0.26894142], abs=1e-8)
    assert -compute_cross_entropy(logits, np.eye(2))[0] == pytest.approx(-5.33141161544, abs=1e-11)


@pytest.mark.parametrize("class_count", [2, 3])
def test_gradient_matches_finite_differences(class_count):
    objective, parameters, penalties = build_random_objective(class_count)
    numerical_gradient = approx_fprime(
        parameters.ravel(),
        lambda flat_parameters: objective.compute_loss_and_gradient(
            flat_parameters.reshape(objective.shape), penalties
        )[0],
    )
    assert objective.compute_loss_and_gradient(parameters, penalties)[1].ravel() == pytest.approx(
        numerical_gradient, abs=1e-4
    )


@pytest.mark.parametrize("class_count", [2, 3])
def test_lbfgs_matches_scipy_minimum(class_count):
    objective, initial_parameters, penalties = build_random_objective(class_count)

    def compute_loss(parameters):
        return objective.compute_loss_and_gradient(parameters.reshape(objective.shape), penalties)

    solution, losses = minimize_lbfgs(compute_loss, initial_parameters, np.ones(objective.shape), tolerance=1e-12)
    assert solution.ravel() == pytest.approx(
        minimize(lambda flat_parameters: compute_loss(flat_parameters)[0], initial_parameters.ravel()).x, abs=1e-3
    )
    assert losses == sorted(losses, reverse=True)
