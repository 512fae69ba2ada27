"""Choosing the largest uncertainty to accept, from rows that the model never saw.

The promise uses Learn then Test (Angelopoulos et al., 2021). Each threshold t has the
hypothesis "the true error of rows with uncertainty <= t is above the limit", and an
exact binomial test. Thresholds are tested upwards from a few starts, each start with a
share of the allowed chance of failure. A run stops at its first failure; one that
reaches the next start hands its share on. That is the fallback procedure, which holds
the chance of any false rejection, so any rejected threshold may be chosen.

The hypotheses and their order must not depend on the rows that test them. So every
number is a candidate threshold, and a few rows are spent on placing the starts.
"""

import math
import warnings

import numpy as np
from scipy.special import rel_entr
from scipy.stats import binom

from .._typing import Array

_N_STARTS = 3
# Rounding moves a row's uncertainty by less than this share of it.
_ROUNDING = 1e-5
# Among dense scores no gap is that wide. This share of the rows may lie so close.
_NEAR_THRESHOLD = 1e-3


def threshold_for_budget(uncertainty: Array, review_fraction: float) -> float:
    """Return the threshold that sends the closest share of the rows to review."""
    values, n_rows = np.sort(uncertainty[uncertainty < np.inf]), len(uncertainty)
    cuts = 1 + np.flatnonzero(_is_safe(values, values[:-1], values[1:]))
    accepted = np.concatenate([[0], cuts, [len(values)]])
    thresholds = [-np.inf, *(values[cuts - 1] + values[cuts]) / 2, np.inf]
    misses = np.abs(1 - accepted / n_rows - review_fraction)
    best = int(misses.argmin())
    if misses[best] > 0.05 + 1 / n_rows:
        cause, remedy = "have the same uncertainty", "Use a measure with fewer ties."
        if len(values) < (1 - review_fraction) * n_rows:
            cause, remedy = "are unfamiliar", "Fit the whole model on rows like these."
        warnings.warn(
            f"Many rows {cause}, so the closest to review_fraction={review_fraction} "
            f"is {1 - accepted[best] / n_rows:.0%} of them. {remedy}",
            stacklevel=5,
        )
    return float(thresholds[best])


def threshold_for_promise(
    uncertainty: Array,
    wrong: Array,
    max_error: float,
    confidence_level: float,
    rng: np.random.RandomState,
) -> float:
    """Return the highest threshold whose error is shown to be at most `max_error`."""
    n_rows, level = len(wrong), (1 - confidence_level) / _N_STARTS
    rows = rng.permutation(n_rows)
    rows = rows[uncertainty[rows] < np.inf]  # no threshold accepts the others
    pilot, rows = np.split(rows, [math.isqrt(len(rows))])
    rows = rows[np.argsort(uncertainty[rows])]
    values, errors = uncertainty[rows], np.append(0, np.cumsum(wrong[rows]))

    fewest = math.ceil(math.log(level) / math.log1p(-max_error))
    first = min(1.3 * fewest / max(len(rows), 1), 1)
    starts = np.quantile(
        uncertainty[pilot] if len(pilot) else 0.0,
        np.geomspace(first, 1, _N_STARTS + 1)[:-1],
    )
    # All thresholds from one edge up to the next accept the same rows.
    edges = np.union1d(values, starts)
    ends = np.append(edges[1:], np.inf)
    accepted = np.searchsorted(values, edges, side="right")
    pvalues = binom.cdf(errors[accepted], accepted, max_error)

    rejected = _fall_back(pvalues, np.searchsorted(edges, starts), level)
    # Rounding must not carry the threshold to a hypothesis that stands.
    first_near, last_near = _near(edges, edges, ends)
    standing = np.append(0, np.cumsum(~rejected))
    is_shown = standing[last_near] == standing[np.maximum(first_near - 1, 0)]
    usable = np.flatnonzero(rejected & is_shown & _is_safe(values, edges, ends))
    if len(usable):
        return float((edges[usable[-1]] + ends[usable[-1]]) / 2)
    warnings.warn(
        f"No threshold keeps the error at most {max_error} with confidence "
        f"{confidence_level} on {n_rows} calibration rows, so no row is accepted. "
        + _advice(accepted, errors[accepted], n_rows, max_error, level, fewest),
        stacklevel=5,
    )
    return -np.inf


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


def _advice(
    accepted: Array,
    errors: Array,
    n_rows: int,
    max_error: float,
    level: float,
    fewest: int,
) -> str:
    """Say how many rows it would take, by the Chernoff bound at the observed rates."""
    floor = f"Even with no errors, that can take {fewest} rows below the threshold."
    hopeful = errors < max_error * accepted
    if not hopeful.any():
        return f"{floor} Here every threshold errs too often: raise max_error."
    rate = errors[hopeful] / accepted[hopeful]
    divergence = rel_entr(rate, max_error) + rel_entr(1 - rate, 1 - max_error)
    growth = max(-math.log(level) / np.max(accepted[hopeful] * divergence), 1.2)
    return (
        f"{floor} At the error rates seen here, about {math.ceil(growth * n_rows)} "
        "calibration rows or more would be needed. Add rows, or raise max_error."
    )
