"""One period's labels so far, and what they show about all its rows.

The reviewed rows and the accepted ones are two strata, in that order. The labels are a
random sample of each, perhaps in different shares. Sums have the shape (rate, stratum,
2), with the denominator before the numerator. The first rate counts every labelled row.
"""

import re
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from .._arrays.values import as_text, fold
from .._typing import Array
from ._deliveries import Deliveries, GroupSizes


def key_of(period: Hashable) -> Hashable:
    """Return the same key for each way to write a period, such as 3 and "3"."""
    if isinstance(period, tuple):
        return tuple(map(key_of, period))
    text = re.sub(r"(?<=-\d\d)t(?=\d\d:)", " ", fold(as_text(period)))
    text = re.sub(r"(?<=:\d\d)(\.0+)?(z|\+00:00)?$", "", text)
    return re.sub(r"^0*(\d+)(\.0)?$", r"\1", text.removesuffix(" 00:00:00"))


def imbalance(rows: Array, labelled: Array) -> float:
    """Return by how many standard errors the strata's shares with a label differ."""
    share, n_labelled = rows[0] / rows.sum(), labelled.sum()
    variance = n_labelled * share * (1 - share) * (1 - n_labelled / rows.sum())
    return abs(labelled[0] - n_labelled * share) / np.sqrt(max(variance, 1e-9))


class Period(NamedTuple):
    line: int  # its place in the history
    rows: Any = None  # the weight of each stratum; None if it needs no more labels
    sizes: GroupSizes | None = None
    deliveries: Deliveries | None = None
    sums: Any = 0
    unused: Any = 0  # the part of `sums` that the tests of harm have yet to see
    alarms: tuple = ()  # the kind and the subject of those raised

    @property
    def labelled(self) -> Array:
        return self.sums[0, :, 0] if np.ndim(self.sums) else np.zeros(2)

    def estimate(self, reads: Array, is_random: bool, row_weight: float) -> Array:
        """Return each rate, or NaN if a stratum that it `reads` has no label.

        If the labels look like a plain random sample, the other stratum stands in.
        """
        labelled = np.where(self.labelled > 0, self.labelled, np.nan)
        weights = np.where(self.rows > 0, self.rows / labelled, 1).clip(min=1)
        if is_random and np.isnan(weights).any():
            weights = np.ones(2)
        weights, counted = np.where(reads, weights, 0), self.sums[..., 0]
        n, k = np.einsum("rs,rsi->ir", weights, self.sums)
        # Beale's correction. Without it, a ratio is too low if the audit is small.
        spread = weights * (weights - 1) * np.nan_to_num(1 - counted / labelled)
        with np.errstate(invalid="ignore", divide="ignore"):
            more = np.einsum("rs,rsi->ir", spread, self.sums) * row_weight / n
            return (k + more[1]) / (n + more[0])

    def balance(self, usual: Array) -> Array:
        """Return the part of each stratum's unused labels that makes a random sample.

        A stratum that this period lacks is taken to have its `usual` share labelled.
        """
        shares = np.divide(
            self.unused[0, :, 0], self.rows, usual.copy(), where=self.rows > 0
        )
        return np.divide(shares.min(), shares, np.zeros(2), where=shares > 0)
