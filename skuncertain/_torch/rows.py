"""Counting and selecting rows in any container, skorch's included."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from scipy import sparse
from sklearn.utils import _safe_indexing, indexable  # both are documented API
from skorch.helper import SliceDict
from torch.utils.data import Dataset, IterableDataset, Subset

from .._typing import Array, Data


def is_dataset(X: Data) -> bool:
    return isinstance(X, Dataset)


def check_rows(X: Data) -> Data:
    """Return X in a form whose rows can be selected, and refuse an empty one."""
    if isinstance(X, IterableDataset):
        raise TypeError(
            "An IterableDataset has no fixed rows. Pass a Dataset with __getitem__ and "
            "__len__, or predict one array of rows at a time."
        )
    if sparse.issparse(X) or not (is_dataset(X) or isinstance(X, Mapping)):
        (X,) = indexable(X)
    if count_rows(X) == 0:
        raise ValueError("X has no rows (0 samples); at least 1 is required.")
    return X


def count_rows(X: Data) -> int:
    if not isinstance(X, Mapping):
        return X.shape[0] if sparse.issparse(X) else len(X)
    counts = {key: count_rows(value) for key, value in X.items()}
    if len(set(counts.values())) != 1:
        raise ValueError(f"The entries of X must have equally many rows; got {counts}.")
    return max(counts.values())


def take_rows(X: Data, rows: Array | slice) -> Data:
    """Select rows by position."""
    if isinstance(X, Mapping):
        taken = {key: take_rows(value, rows) for key, value in X.items()}
        return SliceDict(**taken) if isinstance(X, SliceDict) else taken
    if is_dataset(X):
        everything = range(len(X))
        return Subset(X, everything[rows] if isinstance(rows, slice) else rows.tolist())
    if isinstance(X, np.ndarray | torch.Tensor):
        return X[rows]
    return X.tocsr()[rows] if sparse.issparse(X) else _safe_indexing(X, rows)


def iter_blocks(X: Data, size: int) -> Iterator[Data]:
    """Cut X into runs of at most `size` rows."""
    n_rows = count_rows(X)
    if n_rows <= size:
        yield X
    else:
        for start in range(0, n_rows, size):
            yield take_rows(X, slice(start, min(start + size, n_rows)))


def spread_rows(n_rows: int, at_most: int) -> Array:
    """Pick a few rows from all over the data, which may be sorted."""
    return np.linspace(0, n_rows - 1, min(n_rows, at_most)).astype(int)


def dataset_targets(dataset: Data) -> Array:
    """Return the labels that a Dataset yields beside its rows."""
    labels = [np.asarray(dataset[row][1]) for row in range(len(dataset))]
    return np.reshape(labels, -1) if labels[0].size == 1 else np.array(labels)
