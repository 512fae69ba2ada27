"""A correction for each subgroup, after the calibration that all share.

Each is a slope on the shared log-probabilities and an intercept for each class, with
Gaussian priors around no correction. The priors' variances are those that make the
subgroups' rows likeliest (empirical Bayes). So a small subgroup stays near the shared
calibration, and all subgroups do if they differ by no more than chance.
"""

import numpy as np

from .._arrays.logits import pick
from .._arrays.validation import count_fitted_rows
from .._typing import Array
from ._matrix import Penalty, fit_linear

_VARIANCES = np.geomspace(1e-8, 4, 60)
_LOWEST_SLOPE = 0.01


def fit_corrections(
    log_proba: Array, y: Array, weights: Array, subgroups: Array, has_intercepts: bool
) -> tuple[Array, Array]:
    """Return each subgroup's slope and intercepts. A last row serves unseen ones."""
    n_subgroups, n_classes = subgroups.max() + 1, log_proba.shape[1]
    weights = weights * (count_fitted_rows(weights) / weights.sum())
    proba, order = np.exp(log_proba), np.argsort(subgroups, kind="stable")
    parts = np.split(order, np.cumsum(np.bincount(subgroups))[:-1])

    def likeliest_variance(gradients: Array, curvatures: Array) -> float:
        g, h = (
            np.array([weights[p] @ x[p] for p in parts])
            for x in (gradients, curvatures)
        )
        evidence = [np.sum(g**2 / (h + 1 / v) - np.log1p(h * v)) for v in _VARIANCES]
        return _VARIANCES[np.argmax(evidence)]

    mean = np.sum(proba * log_proba, axis=1)
    of_slope = likeliest_variance(
        pick(log_proba, y) - mean, np.sum(proba * log_proba**2, axis=1) - mean**2
    )
    of_intercept = 1e-20
    if has_intercepts:  # only their differences matter
        errors = (y[:, None] == np.arange(n_classes)) - proba
        of_intercept = likeliest_variance(errors, proba * (1 - proba))
        of_intercept *= 1 - 1 / n_classes

    slopes = np.ones((n_subgroups + 1, 1))
    intercepts = np.zeros((n_subgroups + 1, n_classes))
    for i, rows in enumerate(parts):
        if n_rows := weights[rows].sum():
            ridges = 1 / (2 * n_rows * np.array([of_slope, of_intercept]))
            penalty = Penalty(ridges[:1], ridges[1], _LOWEST_SLOPE)
            slopes[i], intercepts[i] = fit_linear(
                log_proba[rows], y[rows], weights[rows], penalty
            )
    return slopes, intercepts * has_intercepts
