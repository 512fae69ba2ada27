"""The calibration errors beyond the ECE, against closed forms and other libraries."""

import numpy as np
import pytest
import relplot
import torch
from scipy.optimize import brentq
from scipy.special import softmax
from scipy.stats import norm
from torchmetrics.functional.classification import multiclass_calibration_error

from skuncertain import metrics
from skuncertain.metrics import debiased_calibration_error as debiased
from skuncertain.metrics import smooth_calibration_error as smooth

LOGITS = ["cifar10_densenet40_ce", "cifar10_wrn26_10_focal", "cifar100_resnet50_brier"]


def real_predictions(load, name):
    data = load(name)
    return data["y_test"], softmax(data["logits_test"].astype(float), axis=1)


@pytest.mark.parametrize("name", LOGITS)
@pytest.mark.parametrize(
    ("error", "order"),
    [
        (metrics.expected_calibration_error, "l1"),
        (metrics.maximum_calibration_error, "max"),
    ],
)
def test_agrees_with_torchmetrics(load, name, error, order):
    y, proba = real_predictions(load, name)
    inside = proba.max(axis=1) < 1 - 1e-6  # torchmetrics gives 1 a bin of its own
    y, proba = y[inside], proba[inside]
    expected = multiclass_calibration_error(
        torch.tensor(proba), torch.tensor(y), proba.shape[1], n_bins=15, norm=order
    )
    assert error(y, proba, n_bins=15) == pytest.approx(float(expected), abs=2e-5)


@pytest.mark.parametrize("name", LOGITS)
def test_smooth_error_agrees_with_relplot(load, name):
    y, proba = real_predictions(load, name)
    # relplot does not reflect the last point of its grid, so rows there count half.
    # It finds the width only to 0.001.
    confidence, right = np.minimum(proba.max(axis=1), 0.999), proba.argmax(axis=1) == y
    expected = relplot.smECE(confidence, right)
    assert smooth(right, confidence) == pytest.approx(expected, abs=1e-3)
    assert smooth(y, proba) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("seed", range(3))
def test_smooth_error_follows_its_definition(seed):
    rng = np.random.default_rng(seed)
    proba = np.append(rng.beta(0.4, 0.4, 60), [0, 1, 1])
    y = rng.random(63) < 0.1 + 0.8 * proba
    grid = (np.arange(2000)[:, None] + 0.5) / 2000
    images = [sign * proba + shift for sign in (1, -1) for shift in (-2, 0, 2)]

    def error_at(width):
        kernel = sum(norm.pdf(grid, image, width) for image in images)
        return np.abs(kernel @ (y - proba)).mean() / len(y)

    expected = brentq(lambda width: error_at(width) - width, 0.01, 0.5)
    assert smooth(y, proba) == pytest.approx(expected, abs=1e-6)


def test_extremes():
    for error in (smooth, debiased, metrics.maximum_calibration_error):
        assert error([0, 1] * 9, [0, 1] * 9) == 0
        assert error([0] * 9, [1] * 9) == pytest.approx(1)


def test_debiased_closed_form():
    y = [1] * 5 + [0] * 5 + [1] * 6 + [0] * 4
    square = (0.4**2 - 0.25 / 9 + 0.3**2 - 0.24 / 9) / 2
    assert debiased(y, [0.1] * 10 + [0.9] * 10) == pytest.approx(square**0.5)


def test_debiased_error_does_not_vanish_in_bins_of_one_row():
    assert debiased([1, 0], [0.1, 0.9]) == pytest.approx((0.81 - 0.09) ** 0.5)


def test_scale_of_fractional_weights_is_irrelevant():
    rng = np.random.default_rng(0)
    y, proba, weights = rng.integers(2, size=200), rng.random(200), rng.random(200)
    for function in (debiased, metrics.calibration_error_interval):
        results = [function(y, proba, sample_weight=weights * s) for s in (1e-6, 1e3)]
        assert results[0] == pytest.approx(results[1])
        equal = function(y, proba, sample_weight=np.full(200, 0.1))
        assert equal == pytest.approx(function(y, proba))
