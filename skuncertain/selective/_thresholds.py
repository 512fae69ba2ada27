"""Choosing the largest uncertainty to accept, from rows that the model never saw.

A promise about errors uses Learn then Test (Angelopoulos et al., 2025). Each threshold
t has the hypothesis "the true error of rows with uncertainty <= t is above the limit",
and the test of `Evidence`. Thresholds are tested upwards from a few starts, each with
a share of the allowed chance of failure. A run of tests stops at its first failure, and
a run that reaches the next start adds its share to that start's. This is the fallback
procedure. It bounds the chance of any false rejection, so any threshold whose
hypothesis is rejected may be chosen.

The hypotheses and their order must not depend on the rows that test them. So every
number is a candidate threshold, and a few units are set aside to place the starts.

Misses only grow with the threshold, so a promise about them sets no rows aside: its
threshold is an order statistic.

Throughout, an infinite uncertainty marks a row that is never accepted.
"""

import math

import numpy as np
from scipy.special import rel_entr

from .._arrays.evidence import Evidence
from .._typing import Array

_N_STARTS = 3
_SPARE = 1.3  # a run starts at this many times the fewest rows that could pass
# Rounding moves a row's uncertainty by less than this share of it.
_ROUNDING = 1e-5
# Dense scores leave no interval that wide, so this share of the rows may lie within it.
_NEAR_THRESHOLD = 1e-3


def threshold_for_budget(
    uncertainty: Array, weights: Array, review_fraction: float
) -> float:
    """Return the threshold that sends the closest share of the weight to review."""
    order = np.argsort(uncertainty)[: np.sum(uncertainty < np.inf)]
    values, below = uncertainty[order], np.append(0, np.cumsum(weights[order]))
    cuts = 1 + np.flatnonzero(_is_safe(values, values[:-1], values[1:]))
    accepted = below[np.concatenate([[0], cuts, [len(values)]])]
    thresholds = [-np.inf, *(values[cuts - 1] + values[cuts]) / 2, np.inf]
    misses = np.abs(1 - accepted / weights.sum() - review_fraction)
    return float(thresholds[misses.argmin()])


def threshold_for_misses(
    missed_at: Array, evidence: Evidence, limit: float, risk: float
) -> float:
    """Return the highest threshold that is shown to miss at most `limit` of a class.

    Each row of the class is missed from the threshold `missed_at` on. `risk` is the
    allowed chance that the promise fails.
    """
    order, n_rows = np.argsort(missed_at), len(missed_at)
    # Every row gains the limit, and then each in turn is missed.
    gains = np.repeat([limit, -1], n_rows)
    pvalues = evidence.running_pvalues(np.tile(order, 2), gains, limit)[n_rows:]
    if pvalues[0] > risk:
        return -np.inf
    first_too_many = missed_at[order[np.argmax(pvalues > risk) - 1]]
    if first_too_many == np.inf:
        return np.inf
    return float(first_too_many - max(_ROUNDING * abs(first_too_many), 1e-300))


def threshold_for_errors(
    uncertainty: Array,
    wrong: Array,
    evidence: Evidence,
    limit: float,
    risk: float,
    rng: np.random.RandomState,
    *,
    expected: Array | None = None,
    at_most: float = np.inf,
) -> float:
    """Return the highest threshold whose error rate is shown to be at most `limit`.

    `expected` is the model's own chance that each row is wrong.
    """
    units, weights = evidence.units, evidence.weights
    rows = np.flatnonzero((uncertainty < np.inf) & (weights > 0))
    drawn = rng.permutation(units.max(initial=-1) + 1)
    if len(drawn := drawn[np.isin(drawn, units[rows])]) < 2:
        return -np.inf
    rows = rows[np.argsort(uncertainty[rows])]
    is_pilot = np.isin(units[rows], drawn[: math.isqrt(len(drawn))])
    pilot, rows = rows[is_pilot], rows[~is_pilot]
    hint = np.zeros(len(pilot)) if expected is None else expected[pilot]
    n_rows = weights[rows].sum() / evidence.bound
    shares = _place_starts(hint, weights[pilot], n_rows, limit, risk)
    below = np.cumsum(weights[pilot]) - weights[pilot]
    starts = np.interp(shares * below[-1], below, uncertainty[pilot])

    # All thresholds from one edge up to the next accept the same rows.
    edges = np.union1d(values := uncertainty[rows], starts)
    ends = np.append(edges[1:], np.inf)
    pvalues = evidence.running_pvalues(rows, limit - wrong[rows], limit)
    pvalues = pvalues[np.searchsorted(values, edges, side="right")]
    rejected = _fall_back(pvalues, np.searchsorted(edges, starts), risk / len(starts))

    # Skip thresholds that rounding could move to a hypothesis that was not rejected.
    ends = np.minimum(ends, at_most)
    first_near, last_near = _near(edges, edges, ends)
    standing = np.append(0, np.cumsum(~rejected))
    is_shown = standing[last_near] == standing[np.maximum(first_near - 1, 0)]
    usable = np.flatnonzero(rejected & is_shown & _is_safe(values, edges, ends))
    return float((edges[usable[-1]] + ends[usable[-1]]) / 2) if len(usable) else -np.inf


def _place_starts(
    expected: Array, weights: Array, n_rows: float, limit: float, risk: float
) -> Array:
    """Return the shares of rows at which runs of tests start.

    Usually several starts are spread out. The tests have little power if the rows are
    few, or if the model expects even its surest rows to be wrong often. One start then
    gets all of `risk`, near the share at which the model expects the most evidence.
    """

    def earliest(risk: float) -> float:
        return min(_SPARE * fewest_rows(limit, risk) / n_rows, 1)

    counts = np.cumsum(weights := weights / weights.mean())
    shares, rates = counts / (len(counts) + 1), np.cumsum(weights * expected) / counts
    if (least := min(fewest_rows(limit, risk) / n_rows, 1)) > 0.15:
        best = 0.9 * shares[np.argmax((limit - rates) * shares)]
        # The model may be too sure of itself, so never start late.
        return np.array([min(max(best, 1.2 * least), least**0.3)])
    evidence = (limit - rates) * np.sqrt(shares * n_rows / (limit * (1 - limit)))
    best = 0.9 * shares[evidence.argmax()]  # to start early is the safer mistake
    is_noisy = rates[len(rates) // 4] > limit / 5
    if is_noisy and 0.5 < evidence.max() < 5 and best > 2 * earliest(risk):
        return np.array([best])
    return np.geomspace(earliest(risk / _N_STARTS), 1, _N_STARTS + 1)[:-1]


def fewest_rows(limit: float, risk: float) -> int:
    """Return how many rows without an error show that the rate is at most `limit`."""
    return math.ceil(math.log(risk) / math.log1p(-limit))


def rows_for_errors(
    uncertainty: Array, wrong: Array, weights: Array, limit: float, risk: float
) -> int | None:
    """Estimate how many held-out rows the promise needs, or None if none would do.

    The estimate is the Chernoff bound at the observed error rates.
    """
    level, n_rows = risk / _N_STARTS, weights.sum()
    order = np.argsort(uncertainty)
    order = order[((uncertainty < np.inf) & (weights > 0))[order]]
    last = np.searchsorted(uncertainty[order], uncertainty[order], side="right") - 1
    accepted = np.cumsum(weights[order])[last]
    rate = np.cumsum((weights * wrong)[order])[last] / accepted
    if not (hopeful := rate < limit).any():
        fewest = fewest_rows(limit, level)
        is_too_few_to_tell = n_rows < fewest and weights @ wrong < 3
        return math.ceil(_SPARE * fewest) if is_too_few_to_tell else None
    rate, accepted = rate[hopeful], accepted[hopeful]
    divergence = rel_entr(rate, limit) + rel_entr(1 - rate, 1 - limit)
    rows = n_rows * max(-math.log(level) / np.max(accepted * divergence), 1.2)
    return math.ceil(rows + 1.5 * math.sqrt(rows))  # with those that place the starts


def _near(values: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """Return the range of sorted values that could be rounded across each midpoint."""
    middle = (low + high) / 2
    reach = np.where(np.isfinite(middle), np.abs(middle), 0) * _ROUNDING / 2
    first = np.searchsorted(values, middle - reach)
    return first, np.searchsorted(values, middle + reach, side="right")


def _is_safe(values: Array, low: Array, high: Array) -> Array:
    """Tell where a threshold can lie without rounding moving a tie across it."""
    first, last = _near(values, low, high)
    return (low < high) & (last - first <= _NEAR_THRESHOLD * len(values))


def _fall_back(pvalues: Array, starts: Array, level: float) -> Array:
    """Return which hypotheses are rejected, given `level` at each of the starts."""
    rejected = np.zeros(len(pvalues), dtype=bool)
    held = 0.0
    for start, stop in zip(starts, [*starts[1:], len(pvalues)], strict=True):
        held += level
        rejected[start:stop] = np.logical_and.accumulate(pvalues[start:stop] <= held)
        if (pvalues[start:stop] > held).any():
            held = 0.0
    return rejected
