"""The binning that all calibration metrics and plots share."""

from numbers import Integral
from typing import NamedTuple

import numpy as np
from sklearn.utils import check_scalar

from .._arrays.validation import are_counts, check_option
from .._typing import Array
from ._forecasts import Forecast


class Bins(NamedTuple):
    """The occupied bins of a forecast, in rising order."""

    proba: Array  # mean stated probability
    frequency: Array  # how often the event happened
    weight: Array
    of_row: Array  # each row's bin
    forecast: Forecast

    @property
    def share(self) -> Array:
        return self.weight / self.weight.sum()

    @property
    def gap(self) -> Array:
        return self.frequency - self.proba

    @property
    def size(self) -> Array:
        """The number of independent rows that each bin is worth."""
        weights = self.forecast.weights
        if are_counts(weights):
            return self.weight
        return 1 / np.bincount(self.of_row, (weights / self.weight[self.of_row]) ** 2)

    @property
    def noise(self) -> Array:
        """An unbiased estimate of the variance of each frequency.

        A lone row gives none, so it gets the variance that its probability states.
        """
        spare = self.size - 1
        observed = self.frequency * (1 - self.frequency) / np.maximum(spare, 1e-9)
        return np.where(spare > 1e-9, observed, self.proba * (1 - self.proba))


def make_bins(forecast: Forecast, n_bins: int, strategy: str) -> Bins:
    check_scalar(n_bins, "n_bins", Integral, min_val=1, max_val=2**52)
    check_option(strategy, "strategy", _STRATEGIES)
    index = _STRATEGIES[strategy](forecast, int(n_bins))
    # Renumber the occupied bins, without ever holding more bins than rows.
    if n_bins > len(index):
        index = np.unique(index, return_inverse=True)[1]
    elif not (occupied := np.bincount(index) > 0).all():
        index = (np.cumsum(occupied) - 1)[index]
    weight = np.bincount(index, forecast.weights)
    proba, frequency = (
        np.bincount(index, forecast.weights * values) / weight
        for values in (forecast.proba, forecast.happened)
    )
    return Bins(proba, frequency, weight, index, forecast)


def _uniform(forecast: Forecast, n_bins: int) -> Array:
    """Use bins [lo, hi), with 1 in the last."""
    proba = forecast.proba
    # Compare with the nearest edge itself: 0.29 * 100 rounds to below 29.
    nearest = np.rint(np.multiply(proba, n_bins, dtype=np.float64))
    index = nearest.astype(np.int64) - (proba < (nearest / n_bins).astype(proba.dtype))
    return np.minimum(index, n_bins - 1)


def _quantile(forecast: Forecast, n_bins: int) -> Array:
    """Use bins of equal weight. Tied rows all go to the bin of their middle."""
    tie = np.unique(forecast.proba, return_inverse=True)[1]
    mass = np.bincount(tie, forecast.weights)
    below = np.cumsum(mass)
    # The nudge keeps a middle that lies on an edge there, however weights are scaled.
    index = ((below - mass / 2) * n_bins / below[-1] + 1e-9).astype(np.int64)
    return np.minimum(index, n_bins - 1)[tie]


_STRATEGIES = {"uniform": _uniform, "quantile": _quantile}
