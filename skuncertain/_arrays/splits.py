"""Choosing the rows that a model must not train on."""

from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.model_selection import (
    GroupKFold,
    PredefinedSplit,
    StratifiedGroupKFold,
    check_cv,
)

from .._typing import Array, Data
from .labels import distinct, encode
from .validation import check_fraction

Split = tuple[Array, Array]


def is_holdout(cv: Any) -> bool:
    """Tell whether `cv` asks for one holdout, and check it if so."""
    if not isinstance(cv, Real) or isinstance(cv, Integral):
        return False
    check_fraction(float(cv), "A float cv, the share of rows to hold out,")
    return True


def stratified_holdout(y: Array, fraction: float, rng: np.random.RandomState) -> Split:
    """Hold out a share of each class, leaving it at least one row to train on.

    scikit-learn's splitter refuses a class with one row, which real tables have.
    """
    codes = encode(y, distinct(y)) if y.ndim == 1 else np.zeros(len(y), int)
    counts = np.bincount(codes)
    ends = np.cumsum(counts)
    quotas = np.minimum(np.diff(np.round(ends * fraction), prepend=0), counts - 1)
    order = np.lexsort((rng.permutation(len(y)), codes))
    rank_in_class = np.arange(len(y)) - np.repeat(ends - counts, counts)
    held = np.zeros(len(y), dtype=bool)
    held[order] = rank_in_class < np.repeat(quotas, counts)
    return np.flatnonzero(~held), np.flatnonzero(held)


def make_holdout(
    fraction: float,
    y: Array | None,
    units: Array,
    rng: np.random.RandomState | None,
) -> Split:
    """Hold out a share of the units, which are sets of rows that must stay together.

    The split is stratified if there is a y. Without `rng`, the last units are held out.
    """
    first, of_row = np.unique(units, return_index=True, return_inverse=True)[1:]
    n_held = max(int(fraction * len(first) + 1e-9), 1 < len(first) < len(units))
    if rng is None:
        held = np.argsort(first)[len(first) - n_held :]
    elif y is not None and np.array_equal(y[first][of_row], y):
        held = stratified_holdout(y[first], max(fraction, n_held / len(first)), rng)[1]
    else:
        held = rng.permutation(len(first))[:n_held]
    is_held = np.isin(of_row, held)
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


def keep_whole(split: Split, units: Array, rng: np.random.RandomState) -> Split:
    """Move each unit that lies on both sides of a split to one of them.

    The larger the share of its rows that is held out, the likelier it is to go there.
    """
    train, held = split
    if not np.isin(units[held], units[train]).any():
        return split
    rows = np.concatenate(split)
    of_row = np.unique(units[rows], return_inverse=True)[1]
    shares = np.bincount(of_row, np.isin(rows, held)) / np.bincount(of_row)
    priority = np.where(shares == 1, np.inf, shares / (1 - rng.rand(len(shares))))
    n_held = min(max(round(shares.sum()), 1), len(shares) - 1)
    is_held = np.isin(of_row, np.argsort(-priority)[:n_held])
    return np.sort(rows[~is_held]), np.sort(rows[is_held])


def make_folds(cv: Any, X: Data, y: Array, groups: Data | None) -> list[Split]:
    """Return the splits of an int, a splitter or an iterable of splits."""
    if isinstance(cv, str):
        raise ValueError(
            f"cv={cv!r} names no way to split the rows. For a net that is already "
            "trained, wrap it in FrozenEstimator."
        )
    if groups is not None and (cv is None or isinstance(cv, Integral)):
        cv = (StratifiedGroupKFold if y.ndim == 1 else GroupKFold)(cv or 5)
    positions = np.arange(len(y))
    # Splitters may read a table's values, but cannot count a dict's rows.
    rows = X if hasattr(X, "shape") else positions
    splits = check_cv(cv, y, classifier=y.ndim == 1).split(rows, y, groups)
    folds = [(positions[train], positions[test]) for train, test in splits]
    if not folds:
        raise ValueError(
            "cv gave no splits. If it is a generator, which runs only once, pass "
            "list(cv)."
        )
    if any(np.isin(test, train).any() for train, test in folds):
        raise ValueError("A split of cv has the same row in its train and test sets.")
    return folds


def restrict_splits(cv: Any, rows: Array, n_rows: int) -> Any:
    """Renumber the row positions in `cv`, for a fit on only `rows` of the `n_rows`."""
    if isinstance(cv, PredefinedSplit) and len(cv.test_fold) == n_rows:
        return PredefinedSplit(cv.test_fold[rows])
    if not isinstance(cv, list | tuple):
        return cv
    positions = np.arange(n_rows)
    return [
        tuple(np.flatnonzero(np.isin(rows, positions[side])) for side in split)
        for split in cv
    ]
