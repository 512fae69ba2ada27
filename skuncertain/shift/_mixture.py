"""Checking whether prior shift alone explains a batch's predicted probabilities.

Under prior shift, the rows of each class look as they did. So any statistic of a row's
probabilities follows a mixture of its old distributions within the classes, weighted by
the new class shares. A poor fit to that mixture means that more has changed.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit

from .._typing import Array

_LEVELS = expit(np.linspace(-7, 7, 64))  # dense in the tails, where a rare class lies


@dataclass(frozen=True, eq=False)
class Mixture:
    """The cumulative distribution, within each class, of two statistics of a row."""

    edges: Array  # (2, n_levels), quantiles of the two statistics of `_summarise`
    below: Array  # (2, n_levels, n_classes), each class's share below each edge
    variances: Array  # bounds on one over each class's effective number of rows

    @classmethod
    def fit(cls, proba: Array, members: Array, weights: Array | None) -> Self:
        """Learn from rows, given each one's class, or its chance of each class."""
        if members.ndim == 1:  # a class without rows is estimated from its probability
            members = (members[:, None] == np.arange(proba.shape[1])) + 1e-9 * proba
        members = members if weights is None else members * weights[:, None]
        weights = members / np.maximum(members.sum(axis=0), 1e-300)
        numbers = _summarise(proba)
        edges = np.quantile(numbers, _LEVELS, axis=1).T + 1e-6  # keep ties together
        below = [[(x <= e) @ weights for e in edges[i]] for i, x in enumerate(numbers)]
        return cls(edges, np.array(below), weights.sum(axis=1) @ weights)

    def explains(self, proba: Array, shares: Array, tolerance: float) -> bool:
        """Tell whether the mixture with these class shares fits the probabilities.

        The Kolmogorov-Smirnov distance may reach `tolerance` or the test's critical
        value at the 1% level, whichever is larger.
        """
        pairs = zip(np.sort(_summarise(proba)), self.edges, strict=True)
        seen = np.array([np.searchsorted(x, e, "right") for x, e in pairs]) / len(proba)
        noise = np.sqrt(1 / len(proba) + self.variances @ shares**2)
        return np.abs(seen - self.below @ shares).max() <= max(tolerance, 1.63 * noise)


def _summarise(proba: Array) -> Array:
    """Return each row's confidence, and the expected index of its class."""
    return np.array([proba.max(axis=1), proba @ np.arange(proba.shape[1])])
