"""The checked rows of one call to `fit` or `refresh`."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from .._arrays.copies import find_originals
from .._arrays.rows import count_rows, take_rows
from .._typing import Array, Data


@dataclass(frozen=True, eq=False)
class FitData:
    """Rows, with their labels, weights and groups."""

    X: Data
    y: Any  # None only around a frozen estimator, for a wrapper that needs no labels
    weights: Array | None = None
    groups: Array | None = None
    names: Array | None = None  # label or class names, from a y with many answers
    shuffle: bool = True  # False if the rows are in time order

    def __len__(self) -> int:
        return count_rows(self.X)

    @cached_property
    def units(self) -> Array:
        """A number for each row, shared by the rows of a group, or else by copies."""
        if self.groups is None:
            return find_originals(self.X)
        return np.unique(self.groups, return_inverse=True)[1]

    def take(self, rows: Array) -> "FitData":
        if np.array_equal(rows, np.arange(len(self))):
            return self
        given = {"y": self.y, "weights": self.weights, "groups": self.groups}
        taken = {name: v[rows] for name, v in given.items() if v is not None}
        part = replace(self, X=take_rows(self.X, rows), **taken)
        vars(part)["units"] = self.units[rows]  # copies are judged on all rows
        return part

    def with_inputs(self, X: Data) -> "FitData":
        """Return the same rows, as a pipeline's steps have transformed them."""
        if X is self.X:
            return self
        vars(transformed := replace(self, X=X))["units"] = self.units
        return transformed

    def one_per_unit(self, rng: np.random.RandomState) -> Array:
        """Return the positions of independent rows: a random one from each unit."""
        order = rng.permutation(len(self))
        return np.sort(order[np.unique(self.units[order], return_index=True)[1]])

    def is_evidence(self) -> Array:
        """Tell which rows are new evidence, as opposed to a copy of one that is.

        A copy has its original's label. Rows that are equal by chance often do not, and
        then they all count.
        """
        first, of_row = np.unique(self.units, True, True)[1:]
        originals = first[of_row]
        n_others = np.sum(self.y != self.y[originals]) if self.y.ndim == 1 else 0
        if n_others > 0.05 * (len(self) - len(first)):
            return np.ones(len(self), bool)
        return originals == np.arange(len(self))
