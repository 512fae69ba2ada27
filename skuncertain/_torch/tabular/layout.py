"""The statistics of an encoded table from which the module is built."""

from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np
from torch import Tensor

from ..._arrays.validation import FEWEST_STORED
from ..._typing import Array

MIN_BINS, _MAX_BINS = 24, 72
_BIN_ROWS = 500  # rows for each bin, within those limits
FAR = 1e6  # scaled values are clipped here, so that their squares fit in float32
_MAX_LEVELS = 32  # only this many of a column's categories get an indicator

Values = TypeVar("Values", Array, Tensor)


def squash(scaled: Values) -> Values:
    """Map values smoothly into (-3, 3), which limits the effect of outliers."""
    return scaled / (1 + scaled * scaled / 9) ** 0.5


@dataclass(frozen=True, eq=False)
class Layout:
    """Statistics of a table that has numeric columns first, and then category codes."""

    # One row for each column of numbers.
    centre: Array
    scale: Array  # usually the interquartile range; infinite for a constant column
    spread: Array  # the standard deviation, but at least a tenth of the range
    edges: Array  # of its bins, after `squash`
    fills: Array  # the mean of each bin's feature, which rises from 0 to 1 across it
    # The numeric columns that have both missing and present values.
    gappy: Array
    # Each category that gets an indicator, as its column and its code.
    level_columns: Array
    level_codes: Array
    # One row for each member, as `find_cut_points` gives them.
    step_columns: Array
    step_thresholds: Array
    n_columns: int

    @classmethod
    def of(cls, table: Array, n_numbers: int, cuts: tuple[Array, Array]) -> Self:
        numbers, codes = table[:, :n_numbers], table[:, n_numbers:]
        centre, scale, spread = np.empty((3, n_numbers))
        n_bins = min(max(len(table) // _BIN_ROWS, MIN_BINS), _MAX_BINS)
        edges, fills = np.empty((n_numbers, n_bins + 1)), np.empty((n_numbers, n_bins))
        for i, column in enumerate(numbers.T):
            centre[i], scale[i], spread[i] = _scales(column[~np.isnan(column)])
            scaled = np.nan_to_num((column - centre[i]) / scale[i]).clip(-FAR, FAR)
            edges[i], fills[i] = _bins(squash(scaled), n_bins)
        n_levels = (codes.max(axis=0) + 1).clip(max=_MAX_LEVELS).astype(int)
        n_levels[(codes == 0).all(axis=0)] = 0  # a constant column has no effect
        is_nan = np.isnan(numbers)
        return cls(
            centre=centre,
            scale=scale,
            spread=spread,
            edges=edges,
            fills=fills,
            gappy=np.flatnonzero(is_nan.any(axis=0) & ~is_nan.all(axis=0)),
            level_columns=n_numbers + np.repeat(np.arange(len(n_levels)), n_levels),
            level_codes=np.array([code for n in n_levels for code in range(n)], float),
            step_columns=cuts[0],
            step_thresholds=cuts[1],
            n_columns=table.shape[1],
        )


def slopes(edges: Array) -> Array:
    """Return one over each bin's width, or zero for a bin of zero width."""
    widths = np.diff(edges)
    return 1 / np.where(widths > 1e-6, widths, np.inf)


def _scales(known: Array) -> tuple[float, float, float]:
    """Return the `centre`, `scale` and `spread` of a column's non-missing values."""
    if not len(known):
        return 0, np.inf, 1
    lowest, lower, median, upper, highest = np.quantile(known, np.linspace(0, 1, 5))
    if (span := highest - lowest) == 0:
        return median, np.inf, 1
    # The lower limit keeps a rare indicator from being scaled into an outlier.
    spread = span * max(((known - median) / span).std(), 0.1)
    return median, upper - lower or span / 2, spread


def _bins(column: Array, n_bins: int) -> tuple[Array, Array]:
    """Return the `edges` and `fills` of bins with about equally many rows."""
    values, counts = np.unique(column, return_counts=True)
    # A value that most rows share must not use up most of the bins.
    capped = counts.clip(max=len(column) / n_bins)
    ranks = np.cumsum(capped) - capped / 2
    at = np.searchsorted(ranks, np.linspace(ranks[0], ranks[-1], n_bins + 1))
    few = min(FEWEST_STORED, len(column) // 2 + 1)  # the extremes are someone's own
    edges = values[at].clip(*np.sort(np.sort(column)[[few - 1, -few]]))
    shares, bins = counts / len(column), zip(edges[:-1], slopes(edges), strict=True)
    fills = [shares @ ((values - low) * slope).clip(0, 1) for low, slope in bins]
    return edges, np.array(fills)
