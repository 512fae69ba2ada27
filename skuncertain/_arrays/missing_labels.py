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
    y = (
        y
        if has_many(y)
        else np.asarray(y, None if isinstance(y, np.ndarray) else object)
    )
    labels, names = as_target(take_rows(y, np.flatnonzero(has_label)), classes)
    return labels[(np.cumsum(has_label) - 1) * has_label], names, has_label


def _is_missing(y: Any, classes: Any) -> Array:
    """Tell which rows have nothing but missing values, or the text of one."""
    if sparse.issparse(y):
        return np.zeros(y.shape[0], bool)
    cells = np.atleast_1d(
        np.asarray(y, object if isinstance(y, list | tuple) else None)
    )
    if cells.dtype.kind in "OUT":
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
    leaves = np.empty(n_rows, int)
    for number, rows in enumerate([accepted, ~accepted]):
        if rows.any():
            ranks = np.unique(uncertainty[rows], return_inverse=True)[1][:, None]
            # This gain in bits is a likelihood ratio of e ** 25, on independent units.
            gain = 25 / np.log(2) / (n_units * rows.mean())
            tree = DecisionTreeClassifier(
                criterion="log_loss", min_impurity_decrease=gain
            )
            leaves[rows] = 2 * tree.fit(ranks, has_label[rows]).apply(ranks) + number
    # Rows that the sparsest sample could have missed by chance count as part of it.
    sizes, found = np.bincount(leaves), np.bincount(leaves, has_label)
    sparsest = np.argmax(np.divide(sizes, found, np.zeros(len(found)), where=found > 0))
    chance = (1 - found[sparsest] / sizes[sparsest]) ** (sizes * n_units / n_rows)
    leaves[((found == 0) & (chance > _NO_CHANCE))[leaves]] = sparsest
    found = np.bincount(leaves, has_label)[leaves]
    return np.bincount(leaves)[leaves] / np.where(found, found, np.nan)


def refuse_unsampled(sampling: Array) -> None:
    """Raise if `sampling_weights` found rows that no labelled one stands for."""
    if n_rows := np.isnan(sampling).sum():
        raise ValueError(
            f"The labelled rows say nothing about {n_rows:,} of the {len(sampling):,} "
            "rows, since they include none that the model was as sure of. Label a "
            "random sample of the accepted rows, and a random sample of the others."
        )
