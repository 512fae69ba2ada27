"""Rows without a label, and the weights that let the labelled ones stand for them.

In a review loop, labels come for most reviewed rows and for few accepted ones. So each
of the two is a stratum, whose labelled rows are a random sample of it.
"""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.tree import DecisionTreeClassifier

from .._typing import Array, Data
from .answers import as_target, has_many
from .containers import is_missing, to_host
from .rows import take_rows
from .values import MISSING_WORDS

_NO_CHANCE = 1e-6  # anything less likely than this was not bad luck


def read_labels(y: Data | None, classes: Any) -> tuple[Array, Array | None, Array]:
    """Return what `as_target` does, and which rows have a label.

    The others get the first label in place of theirs, or zeros if there is none.
    """
    has_label = ~_is_missing(y := to_host(y), classes)
    if has_label.all() or y is None:  # which is refused
        return *as_target(y, classes), has_label
    if not has_label.any():
        return np.zeros(np.shape(y) if has_many(y) else len(y), int), None, has_label
    labels, names = as_target(take_rows(y, np.flatnonzero(has_label)), classes)
    return labels[(np.cumsum(has_label) - 1) * has_label], names, has_label


def _is_missing(y: Any, classes: Any) -> Array:
    """Tell which rows have nothing but missing values, or the text of one."""
    if sparse.issparse(y):
        return np.zeros(y.shape[0], bool)
    cells = np.atleast_1d(
        np.asarray(y, object if isinstance(y, list | tuple) else None)
    )
    if cells.dtype.kind in "OU":
        words = set(MISSING_WORDS).difference(() if classes is None else classes)
        found = [
            v in words if isinstance(v, str) else is_missing(v) for v in cells.flat
        ]
        missing = np.reshape(found, cells.shape).astype(bool)
    else:
        missing = cells != cells
    return np.asarray(missing.all(axis=tuple(range(1, cells.ndim))))


def sampling_weights(
    has_label: Array, accepted: Array, uncertainty: Array, n_units: int
) -> Array:
    """Return how many rows a labelled one like each stands for, or NaN if none does.

    A stratum is split further where the share with a label clearly jumps, as it does if
    the rows were served under another threshold.
    """
    n_rows, n_labelled = len(has_label), has_label.sum()
    if n_labelled == n_rows:
        return np.ones(n_rows)
    if not n_labelled:
        return np.full(n_rows, np.nan)
    strata = [accepted, ~accepted]
    for rows in strata:
        chance = (1 - n_labelled / n_rows) ** (n_units * rows.mean())
        if chance > _NO_CHANCE and not has_label[rows].any():
            strata = [np.ones(n_rows, bool)]
    weights = np.empty(n_rows)
    for rows in strata:
        ranks = np.unique(uncertainty[rows], return_inverse=True)[1][:, None]
        # This gain in bits is a likelihood ratio of e ** 25, on the independent units.
        gain = 25 / np.log(2) / (n_units * rows.mean())
        tree = DecisionTreeClassifier(criterion="log_loss", min_impurity_decrease=gain)
        leaves = tree.fit(ranks, has_label[rows]).apply(ranks)
        found = np.bincount(leaves, has_label[rows])[leaves]
        weights[rows] = np.bincount(leaves)[leaves] / np.where(found, found, np.nan)
    return weights


def refuse_unsampled(sampling: Array) -> None:
    """Raise if `sampling_weights` found rows that no labelled one stands for."""
    if n_rows := np.isnan(sampling).sum():
        raise ValueError(
            f"The labelled rows say nothing about {n_rows:,} of the {len(sampling):,} "
            "rows, since they include none that the model was as sure of. Label a "
            "random sample of the accepted rows, and a random sample of the others."
        )
