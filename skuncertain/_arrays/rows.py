"""Counting and selecting rows in any container, skorch's included."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import _safe_indexing, indexable  # both are documented API
from sklearn.utils.validation import validate_data

from .._typing import Array, Data
from .containers import (
    column_names,
    is_dataset,
    is_instance,
    is_tensor,
    stack_rows,
    to_host,
    unmask,
)
from .datasets import LABEL_KEYS, as_pair, collate_of, load_once, rows_of_loader, subset
from .labels import NO_LABEL
from .values import Vocabulary


def check_rows(X: Data) -> Data:
    """Return X in a form whose rows can be selected, and refuse an empty one."""
    if type(X) is np.ndarray and X.ndim and len(X):
        return X
    if isinstance(X, str):
        raise TypeError("X is one string. Pass a list of rows: [X].")
    if is_instance(X, "torch.utils.data", "DataLoader"):
        X = rows_of_loader(X)
    if is_instance(X, "torch.utils.data", "IterableDataset"):
        raise TypeError(
            "An IterableDataset has no fixed rows. Pass a Dataset with __getitem__ and "
            "__len__, or predict one array of rows at a time."
        )
    if sparse.issparse(X) or not (is_dataset(X) or isinstance(X, Mapping)):
        (X,) = indexable(unmask(X))
    if count_rows(X) == 0:
        raise ValueError("X has no rows (0 samples); at least 1 is required.")
    return X


def count_rows(X: Any) -> int:
    if type(X) is np.ndarray:
        return len(X)
    if not isinstance(X, Mapping):
        return X.shape[0] if sparse.issparse(X) else len(X)
    counts = {key: count_rows(value) for key, value in X.items()}
    if len(set(counts.values())) != 1:
        raise ValueError(f"The entries of X must have equally many rows; got {counts}.")
    return max(counts.values())


def take_rows(X: Any, rows: Array | slice) -> Any:
    """Select rows by position."""
    if isinstance(X, np.ndarray) or is_tensor(X):
        return X[rows]
    if isinstance(X, Mapping):
        taken = {key: take_rows(value, rows) for key, value in X.items()}
        is_sliceable = is_instance(X, "skorch.helper", "SliceDict")
        return type(X)(**taken) if is_sliceable else taken
    if is_dataset(X):
        positions = range(len(X))[rows] if isinstance(rows, slice) else rows.tolist()
        return subset(X, positions)
    if sparse.issparse(X):
        return X.tocsr()[rows]
    taken = _safe_indexing(X, rows)
    if type(taken) is list and not isinstance(X, list | tuple):
        # A net may know a container, such as MNE's Epochs, but not a list of its rows.
        with suppress(Exception):
            if type(own := X[rows]) is type(X) and len(own) == len(taken):
                return own
    return taken


def iter_chunks(X: Data, size: int) -> Iterator[Any]:
    """Yield X in consecutive chunks of at most `size` rows."""
    n_rows = count_rows(X)
    if n_rows <= size:
        yield X
    else:
        for start in range(0, n_rows, size):
            yield take_rows(X, slice(start, min(start + size, n_rows)))


def has_fitted_columns(X: Data, fitted: object) -> bool:
    """Tell, quicker than scikit-learn can, that X has the columns that a fit saw."""
    names = getattr(fitted, "feature_names_in_", None)
    if names is not None:
        return column_names(X) == names.tolist()
    width = getattr(fitted, "n_features_in_", None)
    return type(X) is np.ndarray and X.ndim > 1 and X.shape[1] == width


def frames_in(X: Data) -> dict[tuple, Data]:
    """Return the frames in X, by the dict keys that lead to each: () for X itself."""
    if isinstance(X, Mapping):
        return {(k, *at): f for k, v in X.items() for at, f in frames_in(v).items()}
    return {(): X} if hasattr(X, "columns") else {}


def in_order_of(known: list, names: list) -> list:
    """Sort the names that are in `known` into its order. The others stay in place."""
    ranks = Vocabulary(known).find(names).tolist()
    pairs = zip(ranks, range(len(names)), strict=True)
    ordered = (names[i] for rank, i in sorted(pairs) if rank >= 0)
    return [n if r < 0 else next(ordered) for n, r in zip(names, ranks, strict=True)]


def refuse_columns(frame: Data, known: list) -> None:
    """Raise scikit-learn's error for a frame whose columns are not the known ones."""
    names = column_names(frame)
    if {*map(type, known), *map(type, names)} == {str}:
        fitted = BaseEstimator()
        fitted.feature_names_in_ = np.array(known, object)
        validate_data(fitted, frame, reset=False, skip_check_array=True)
    if names != in_order_of(known, names):  # scikit-learn checks only string names
        raise ValueError(f"The columns must be in the same order as in fit: {known}.")


def is_table(X: Data) -> bool:
    """Tell whether X has columns, unlike images, a dict, a Dataset or texts."""
    if isinstance(X, list | tuple):
        return len(getattr(X[0], "shape", ())) < 2
    return len(getattr(X, "shape", ())) == 2


def spread_rows(n_rows: int, at_most: int) -> Array:
    """Return evenly spaced row positions, since the data may be sorted."""
    return np.linspace(0, n_rows - 1, min(n_rows, at_most)).astype(int)


def sample_rows(X: Data, at_most: int) -> Data:
    """Return a few rows for a check. They are the same each time that they are read."""
    few = take_rows(X, spread_rows(count_rows(X), at_most))
    return load_once(few) if is_dataset(few) else few


def dataset_targets(dataset: Data) -> Array:
    """Return the labels that a Dataset yields, padded if their shapes differ."""
    labels = [_label_of(dataset, row) for row in range(len(dataset))]
    if all(label.size == 1 for label in labels):
        return np.reshape(labels, -1)
    for row in spread_rows(len(dataset), 30):
        if not np.array_equal(labels[row], _label_of(dataset, row)):
            raise ValueError(
                "The Dataset's labels change each time that a row is read, as under "
                "random crops or flips, so they would not match its inputs. Train the "
                "net on it yourself, freeze it, and pass rows without such transforms."
            )
    return stack_rows(labels, NO_LABEL)


def _label_of(dataset: Data, row: int) -> Array:
    """Return a row's label, as the Dataset's loader would give it."""
    item, collate = dataset[row], collate_of(dataset)
    collated = None if collate is None else as_pair(collate([item]))[1]
    if (label := as_pair(item)[1] if collated is None else collated[0]) is None:
        raise ValueError(
            "The Dataset's rows have no labels. Pass y, in the dataset's order, or "
            f"yield (inputs, label), or a dict with one of the keys {LABEL_KEYS}."
        )
    return np.array(to_host(label))
