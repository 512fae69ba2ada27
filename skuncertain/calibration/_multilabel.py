"""A slope and an intercept for each label of a multilabel net.

The pairs have one Gaussian prior, whose mean and covariance are learnt from all labels
by expectation maximisation. So a rare label's pair stays close to those of the others.
"""

import numpy as np
from scipy.special import expit

from .._arrays.validation import count_fitted_rows
from .._typing import Array

_LOWEST_SLOPE = 0.01  # no label's ranking is reversed


def fit_label_maps(
    logit: Array, y: Array, weights: Array, labels: Array, n_labels: int
) -> tuple[Array, Array]:
    """Return the slopes and intercepts, from each answer's logit and its label."""
    weights = weights * (count_fitted_rows(weights) / weights.sum())
    centre = np.average(logit, weights=weights)
    spread = max(np.average((logit - centre) ** 2, weights=weights) ** 0.5, 1e-6)
    x = (logit - centre) / spread

    def by_label(*terms: Array) -> Array:
        return np.column_stack([np.bincount(labels, t, n_labels) for t in terms])

    pairs, precision = np.zeros((n_labels, 2)), np.eye(2)
    for _ in range(40):
        proba = expit(pairs[labels, 0] * x + pairs[labels, 1])
        error, noise = weights * (y - proba), weights * proba * (1 - proba)
        gradient = by_label(error * x, error) - (pairs - pairs.mean(0)) @ precision
        curvature = by_label(noise * x * x, noise * x, noise * x, noise)
        covariances = np.linalg.inv(curvature.reshape(-1, 2, 2) + precision)
        step = np.einsum("lij,lj->li", covariances, gradient)
        pairs += step / np.abs(step).max(axis=1, keepdims=True).clip(min=1)
        pairs[:, 0] = pairs[:, 0].clip(min=_LOWEST_SLOPE)
        apart = pairs - pairs.mean(0)
        # Adding the identity keeps the covariance from collapsing if labels are few.
        scatter = apart.T @ apart + covariances.sum(axis=0) + np.eye(2)
        precision = np.linalg.inv(scatter / (n_labels + 1))
    return pairs[:, 0] / spread, pairs[:, 1] - pairs[:, 0] * centre / spread
