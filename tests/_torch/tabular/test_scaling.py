"""The calibration of TabularNet's members, and of their mean."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar
from scipy.special import softmax

from skuncertain._torch.tabular.scaling import fit_mean, fit_members


def draw(n_classes, n_rows=10_000):
    """Return true logits, in which the first class is rare, and labels from them."""
    rng = np.random.default_rng(0)
    truth = 2 * rng.normal(size=(n_rows, n_classes))
    truth[:, 0] -= 3
    return truth, np.argmax(truth + rng.gumbel(size=truth.shape), axis=1)


def test_a_known_distortion_is_undone():
    truth, labels = draw(3, 40_000)
    bias = np.array([1, -0.25, -0.75])
    slope, intercept, _ = fit_members(2 * (truth + bias), labels, np.ones(40_000))
    assert slope == pytest.approx(0.5, abs=0.01)
    assert_allclose(intercept, -bias, atol=0.05)


def test_weights_move_the_intercept_by_their_log():
    truth, labels = draw(2, 40_000)
    slope, intercept, _ = fit_members(truth, labels, np.where(labels, 1, 5))
    assert slope == pytest.approx(1, abs=0.03)
    assert intercept[0] - intercept[1] == pytest.approx(np.log(5), abs=0.06)


def test_rows_that_are_all_right_give_no_certainty():
    labels = np.arange(18) % 2
    slope, _, _ = fit_members(np.eye(2)[labels], labels, np.ones(18))
    assert softmax([slope, 0])[1] == pytest.approx(1 / 40, abs=0.002)


@pytest.mark.parametrize("n_classes", [2, 10])
@pytest.mark.parametrize("noise", [0, 0.5, 1])
def test_sharpening_wins_most_of_what_labels_would_and_keeps_shares(n_classes, noise):
    (truth, labels), weights = draw(n_classes), np.ones(10_000)
    logits = truth + noise * np.random.default_rng(1).normal(size=(8, *truth.shape))
    slope, intercept, _ = fit_members(logits[0], labels, weights)
    logits = slope * logits + intercept
    slope, intercept = fit_mean(logits, weights)

    def mean(slope, intercept):
        return softmax(slope * logits + intercept, axis=2).mean(axis=0)

    def true_loss(*scaling):
        return -(softmax(truth, axis=1) * np.log(mean(*scaling))).sum(axis=1).mean()

    best = minimize_scalar(true_loss, bounds=(0.5, 2), args=(intercept,)).fun
    assert true_loss(slope, intercept) - best < 0.2 * (true_loss(1, 0) - best) + 1e-4
    shares = mean(1, 0).mean(axis=0)
    assert_allclose(mean(slope, intercept).mean(axis=0), shares, rtol=0.02)
