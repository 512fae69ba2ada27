"""The binning that all calibration metrics and plots share."""

from numbers import Integral
from typing import Any, NamedTuple, cast

import numpy as np
from scipy import sparse
from scipy.special import stdtrit
from sklearn.utils import check_scalar

from .._arrays.validation import check_option
from .._typing import Array
from ._forecasts import Forecast


class Bins(NamedTuple):
    """The non-empty bins of a forecast, by rising probability."""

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
        """The calibration gap of each bin."""
        return self.frequency - self.proba

    @property
    def size(self) -> Array:
        """The effective sample size of each bin."""
        weights = self.forecast.weights
        scale = weights.max()  # so that equal weights give whole numbers
        size = (self.weight / scale) ** 2 / np.bincount(
            self.of_row, (weights / scale) ** 2
        )
        if self.forecast.units is None:
            return size
        # The answers within a unit may be correlated. Estimate the effective size from
        # the variance between units, as for cluster-robust standard errors.
        alone = np.bincount(self.of_row, weights * self._residuals**2) / self.weight
        between = self.by_unit().power(2).sum(axis=0)
        return np.minimum(size, np.maximum((alone + 1e-12) / (between + 1e-300), 1))

    @property
    def _residuals(self) -> Array:
        return self.forecast.happened - self.forecast.proba - self.gap[self.of_row]

    def by_unit(self) -> Any:
        """Return each unit's contribution to the sampling error of each bin's mean.

        The shape is (n_units, n_bins).
        """
        parts = self._shares_by_unit(self._residuals)
        # With few units the variance is itself uncertain, so widen as Student's t does.
        spare = max(parts.shape[0] - 1, 1)
        return parts * (stdtrit(spare, 0.975) / 1.96 * (1 + 0.5 / spare))

    def _shares_by_unit(self, values: Array | float) -> Any:
        units = np.unique(cast(Array, self.forecast.units), return_inverse=True)[1]
        parts = self.forecast.weights * values / self.weight[self.of_row]
        return sparse.coo_array((parts, (units, self.of_row))).tocsr()

    @property
    def safe_size(self) -> Array:
        """Like `size`, but as if one more unit had surprised in all its answers.

        A few events cannot show how strongly a unit's answers go together.
        """
        if self.forecast.units is None:
            return self.size
        shares = self._shares_by_unit(1)
        usual = shares.power(2).sum(axis=0)  # the share of a unit, on average
        variance = self.frequency * (1 - self.frequency)
        return (variance + usual) / (variance / self.size + usual**2)

    @property
    def correlation(self) -> float:
        """The largest factor by which correlation between bins inflates a variance.

        Bins are correlated when one unit has answers in several of them.
        """
        if self.forecast.units is None:
            return 1.0
        covariance = ((parts := self.by_unit()).T @ parts).toarray()
        scaled = covariance * np.sqrt(np.outer(self.share, self.share))
        return max(1.0, np.linalg.eigvalsh(scaled)[-1] / (scaled.max() + 1e-300))

    @property
    def noise(self) -> Array:
        """An unbiased estimate of the variance of each frequency.

        A bin with one row has no such estimate, so it gets p * (1 - p) from its stated
        probability p.
        """
        spare = self.size - 1
        observed = self.frequency * (1 - self.frequency) / np.maximum(spare, 1e-9)
        return np.where(spare > 1e-9, observed, self.proba * (1 - self.proba))

    @property
    def debiased_square(self) -> float:
        """An unbiased estimate of the true mean squared gap."""
        return float(self.share @ (self.gap**2 - self.noise))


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
    """Use bins of equal weight. Tied rows all go to the bin of their middle rank."""
    tie = np.unique(forecast.proba, return_inverse=True)[1]
    mass = np.bincount(tie, forecast.weights)
    below = np.cumsum(mass)
    # The 1e-9 keeps rounding from moving a middle rank that lies exactly on an edge.
    index = ((below - mass / 2) * n_bins / below[-1] + 1e-9).astype(np.int64)
    return np.minimum(index, n_bins - 1)[tie]


_STRATEGIES = {"uniform": _uniform, "quantile": _quantile}
