"""How much some rows show about a rate, if they come in groups or carry weights.

Each row belongs to a unit, such as a patient, and only units are independent. A rate is
a ratio of weighted sums over the rows.

To test that a rate is below a limit, give each unit a gain: the weighted sum, over its
rows, of `limit - failed`. Add one more unit, the worst that there could be, multiply
each gain by an exponential random number, and take the chance that the total is
negative (Gaffke, 2005). The gains and the losses are each matched by a gamma
distribution (Fay and Feuer, 1997), which gives that chance in closed form. For rows
that are independent and of equal weight, this is just the exact binomial test.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import betainc, stdtrit

from .._typing import Array, Data
from .validation import check_groups, count_effective_rows


class Estimate(NamedTuple):
    """A value, with the ends of its confidence interval."""

    value: float
    low: float
    high: float


class Evidence(NamedTuple):
    """The unit and the weight of each of some rows."""

    units: Array  # a number, which the rows of a unit share
    weights: Array
    bounds: Array  # the most that a unit like this row's can weigh

    @classmethod
    def of(cls, n_rows: int, groups: Data | None = None) -> "Evidence":
        """Let each group count equally, or each row if there are no groups."""
        if groups is None:
            return cls(np.arange(n_rows), np.ones(n_rows), np.ones(n_rows))
        _, units, sizes = np.unique(check_groups(groups, n_rows), False, True, True)
        return cls(units, 1 / sizes[units], np.ones(n_rows))

    def weighted(self, factors: Array, is_kept: Array | bool = True) -> "Evidence":
        """Multiply the weights. Rows that are not kept get 0, but keep their bound."""
        weights = self.weights * factors
        totals = np.bincount(self.units, weights * is_kept)[self.units]
        return Evidence(self.units, weights * is_kept, np.maximum(totals, weights))

    def take(self, rows: Array) -> "Evidence":
        units = np.unique(self.units[rows], return_inverse=True)[1]
        return Evidence(units, self.weights[rows], self.bounds[rows])

    @property
    def bound(self) -> float:
        return float(self.bounds.max(initial=0)) or 1.0

    @property
    def size(self) -> float:
        """The number of independent rows of equal weight that would show as much."""
        return count_effective_rows(self.totals(1)) if self.weights.any() else 0

    def totals(self, values: Array | float) -> Array:
        """Return each unit's weighted sum."""
        return np.bincount(self.units, self.weights * values)

    def one_per_unit(self, rng: np.random.RandomState) -> Array:
        """Return the positions of independent rows: a random one from each unit."""
        order = rng.permutation(len(self.units))
        return np.sort(order[np.unique(self.units[order], return_index=True)[1]])

    def running_pvalues(self, rows: Array, gains: Array, limit: float) -> Array:
        """Test that a rate is below `limit`, before and after each gain of a row."""
        units, steps = self.units[rows], self.weights[rows] * gains / self.bound
        order = np.argsort(units, kind="stable")
        running = np.cumsum(steps[order]) - steps[order]
        before = np.empty(len(rows))  # the unit's gain so far
        before[order] = running - running[np.searchsorted(units[order], units[order])]
        changes = _moments(before + steps) - _moments(before)
        return _pvalue(np.cumsum(np.insert(changes, 0, 0, axis=1), axis=1), limit)

    def rate(
        self, counted: Array | bool, failed: Array, risk: float = 0.05
    ) -> Estimate:
        """Return the share of the counted rows that failed, and its interval."""
        n, k = self.totals(counted), self.totals(counted & failed)
        if not n.any():
            return Estimate(np.nan, 0, 1)
        n, k = n[n > 0] / self.bound, k[n > 0] / self.bound
        low, high = 1 - _upper_bound(n, n - k, risk / 2), _upper_bound(n, k, risk / 2)
        return Estimate(k.sum() / n.sum(), low, high)

    def mean(self, values: Array, risk: float = 0.05) -> Estimate:
        """Return a mean, with Student's interval from the spread between the units."""
        mean, spare = np.average(values, weights=self.weights), self.size - 1
        errors = self.totals(values - mean) / self.weights.sum()
        margin = stdtrit(spare, 1 - risk / 2) * np.sqrt(
            errors @ errors * (1 + 1 / spare)
        )
        return Estimate(mean, mean - margin, mean + margin)


def _moments(gains: Array) -> Array:
    """Return each gain, its square, each loss and its square, as four rows."""
    won, lost = gains.clip(min=0), (-gains).clip(min=0)
    return np.array([won, won**2, lost, lost**2])


def _pvalue(sums: Array, limit: float) -> Array:
    """Return the p-value from the sums of `_moments`, in units of the bound."""
    won, won_squares = sums[:2].clip(min=1e-100)
    lost, lost_squares = sums[2] + (1 - limit), sums[3] + (1 - limit) ** 2
    won_scale = (won_squares / won).clip(max=won)  # as it is, but for rounding
    lost_scale = lost_squares / lost
    share = lost_scale / (won_scale + lost_scale)
    return betainc(won / won_scale, lost / lost_scale, share)


def _upper_bound(n: Array, k: Array, risk: float) -> float:
    """Return the lowest limit that units with these sums show a rate to be under."""

    def excess(limit: float) -> float:
        return float(_pvalue(_moments(limit * n - k).sum(axis=1), limit)) - risk

    highest = 1 - 1e-12
    return brentq(excess, 1e-12, highest) if excess(highest) < 0 else 1.0
