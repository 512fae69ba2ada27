"""Tests that stay valid if repeated after every batch, for many quantities at once."""

import numpy as np
from scipy.special import logsumexp
from scipy.stats import hypergeom

from .._typing import Array

_WINDOWS = 2 ** np.arange(16)  # each window starts afresh after this many updates
_ODDS_RATIOS = np.array([1.1, 1.25, 1.5, 2, 3, 5, 10])[:, None]

Move = tuple[Array, Array, int]  # each bin's share before and after, and the rows


def _weight(t: int) -> float:
    """Return update t's part of the false alarm rate. All parts together make 1."""
    return float(1 / np.log(t + np.e) - 1 / np.log(t + 1 + np.e))


class ChangeTest:
    """Finds histograms that lie further than `tolerance` from their reference."""

    def __init__(self, reference: list[Array], tolerance: float, risk: float) -> None:
        self.reference = np.hstack(reference)
        self.tolerance, self.risk, self.t = tolerance, risk, 0
        self.sizes = np.array([len(counts) for counts in reference])
        self.starts = self.sizes.cumsum() - self.sizes
        self.windows = np.zeros((len(_WINDOWS), len(self.reference)), int)

    def update(self, counts: list[Array]) -> dict[int, Move]:
        ages = self.t % _WINDOWS
        self.windows = np.where(ages[:, None], self.windows, 0) + np.hstack(counts)
        windows = self.windows[np.unique(ages, return_index=True)[1]]
        risk = self.risk * _weight(self.t) / len(windows) / len(self.sizes)
        self.t += 1

        (before, m), (after, n) = self._shares(self.reference), self._shares(windows)
        distance = np.add.reduceat(np.abs(after - before), self.starts, axis=1) / 2
        # In standard errors, at the most that a difference of two shares can have.
        excess = (distance - self.tolerance) / np.sqrt((1 / n + 1 / m) / 4)
        moves = {}
        for i in np.flatnonzero(excess.max(axis=0) > 3).tolist():
            at = excess[:, i].argmax()
            bins = slice(self.starts[i], self.starts[i] + self.sizes[i])
            if _p_value(self.reference[bins], windows[at, bins]) <= risk:
                moves[i] = before[bins], after[at, bins], n[at, i]
                self.windows[:, bins] = 0
        return moves

    def _shares(self, counts: Array) -> tuple[Array, Array]:
        totals = np.add.reduceat(counts, self.starts, axis=-1).clip(min=1)
        return counts / totals.repeat(self.sizes, axis=-1), totals


def _p_value(old: Array, new: Array) -> float:
    """Run Fisher's exact test on the bins that grew most, corrected for that choice."""
    order = np.argsort((old + 0.5) / (new + 0.5))
    m, n = old.sum(), new.sum()
    # One more reference row stands for the one that a bin's edge was read from.
    r, k = (old[order].cumsum() + 1).clip(max=m), new[order].cumsum()
    best = np.argmax((k / n - r / m) / np.sqrt((k + r) * (m + n + 1.0 - k - r)))
    return 2.0 ** len(old) * hypergeom.sf(k[best] - 1, m + n, k[best] + r[best], n)


class RateTest:
    """Finds rates above their limits, with an e-detector (Shin et al., 2023).

    Each update adds a stake to bets that the odds of an error exceed the limit's by one
    of `_ODDS_RATIOS`. An alarm is raised when their mean wealth reaches 1 / risk.

    Counts may be fractions, if no independent unit adds more than 1. They are then the
    expected counts of a random sample, so the bets stay fair by Jensen's inequality.
    """

    def __init__(self, limits: list[float], risks: list[float]) -> None:
        self.log_cost = np.log1p((_ODDS_RATIOS - 1) * np.array(limits))  # of a row
        self.log_goal = np.log(len(_ODDS_RATIOS) / np.array(risks))
        self.log_wealth = np.full(self.log_cost.shape, -np.inf)
        self.counts = np.zeros((*self.log_cost.shape, 2), int)
        self.t = 0

    def surplus(self, rate: int, n: Array, k: Array) -> Array:
        """Return what bets on whole units gain, beyond those on their counts."""
        cost, (n, k) = self.log_cost[:, [rate]], (n[n > 0], k[n > 0])
        won = k * (_ODDS_RATIOS - 1) * np.exp(-cost) + n * np.expm1(-cost)
        return np.sum(np.log1p(won) - k * np.log(_ODDS_RATIOS) + n * cost, axis=1)

    def update(self, counts: Array, surplus: Array | float = 0) -> dict[int, Array]:
        """Take each rate's rows and errors; return those since the start of a rise."""
        stake = np.log(_weight(self.t))
        self.t += 1
        self.counts = self.counts * (self.log_wealth > stake)[..., None] + counts
        gain = counts[:, 1] * np.log(_ODDS_RATIOS) - counts[:, 0] * self.log_cost
        self.log_wealth = np.logaddexp(self.log_wealth, stake) + gain + surplus
        found = np.flatnonzero(logsumexp(self.log_wealth, axis=0) >= self.log_goal)
        best = self.log_wealth.argmax(axis=0)
        self.log_wealth[:, found] = -np.inf
        return {i: self.counts[best[i], i] for i in found.tolist()}
