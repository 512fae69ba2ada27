"""The checked rows of one call to `fit` or `refresh`."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from .._arrays.copies import find_originals
from .._arrays.evidence import Evidence
from .._arrays.missing_labels import refuse_unsampled
from .._arrays.rows import count_rows, take_rows
from .._arrays.validation import check_weights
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
    # Set if only some rows have a label. `sampling` is the number of rows that a
    # labelled one like each stands for, or NaN if none does.
    has_label: Array | None = None
    sampling: Array | None = None
    has_channel: bool = False  # whether y came as masks with an axis of one channel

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
        given |= {"has_label": self.has_label, "sampling": self.sampling}
        taken = {name: v[rows] for name, v in given.items() if v is not None}
        part = replace(self, X=take_rows(self.X, rows), **taken)
        vars(part)["units"] = self.units[rows]  # copies are judged on all rows
        return part

    def to_store(self, rows: Array, at_most: int, rng: np.random.RandomState) -> Array:
        """Sample these rows to take means of, without copies or weights of 0."""
        rows = rows if self.weights is None else rows[self.weights[rows] > 0]
        if self.groups is None:
            rows = rows[np.unique(self.units[rows], return_index=True)[1]]
        rows = np.sort(rng.permutation(rows)[:at_most])
        if self.groups is not None and len(rows):
            rows = rows[np.unique(find_originals(take_rows(self.X, rows)), True)[1]]
        return np.sort(rows)

    def with_inputs(self, X: Data) -> "FitData":
        """Return the same rows, as a pipeline's steps have transformed them."""
        if X is self.X:
            return self
        vars(transformed := replace(self, X=X))["units"] = self.units
        return transformed

    def labelled(self) -> "FitData":
        """Return the rows that have a label, weighted to stand for all."""
        if self.has_label is None:
            return self
        weights = check_weights(self.weights, len(self)) * self._known_sampling()
        rows = np.flatnonzero(self.has_label)
        weights = weights / weights[rows].mean()
        return replace(self, weights=weights, has_label=None).take(rows)

    def evidence(self, weights: Array) -> Evidence:
        """Return what each row counts for in a promise, given its own weight."""
        if self.has_label is not None:
            weights = weights * self._known_sampling()
        has_label = True if self.has_label is None else self.has_label
        _, first, units, sizes = np.unique(self.units, True, True, True)
        n_others = np.sum(self.y != self.y[first[units]]) if self.y.ndim == 1 else 0
        if self.groups is not None or n_others <= 0.05 * (len(self) - len(first)):
            return Evidence.of(len(self), units).weighted(weights, has_label)
        # A copy has its original's label, and these often do not. So they may be equal
        # by chance, and each keeps its weight, although they need not be independent.
        rows = Evidence.of(len(self)).weighted(weights, has_label)
        sizes = sizes[units].clip(max=sizes[units].mean())  # not a rare, large one
        return Evidence(units, rows.weights, rows.bounds * sizes)

    def _known_sampling(self) -> Array:
        assert self.sampling is not None
        refuse_unsampled(self.sampling)
        return self.sampling
