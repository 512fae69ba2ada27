"""Finding the rows that are copies of another, and so are not independent."""

import pickle
from collections.abc import Mapping
from contextlib import suppress
from hashlib import blake2b
from typing import Any

import numpy as np
from scipy import sparse

from .._typing import Array, Data
from .columns import split_columns
from .containers import is_dataset, to_host
from .datasets import as_pair

_MAX_CELLS = 32  # enough of a sparse row to tell chance from copying


def find_originals(X: Data) -> Array:
    """Return the position of each row's first copy, which may be the row itself.

    Equal rows do not count as copies if new rows would often equal them too. That is
    assumed for a row that occurs over 20 times and makes up over 1% of X, and for all
    rows if the columns have so few values that chance explains the repeats.
    """
    table = as_comparable(X)
    first, which, counts = np.unique(_quick_keys(table), True, True, True)[1:]
    positions = np.arange(len(table))
    if len(first) == len(table) or _repeats_by_chance(X, table, counts):
        return positions
    return np.where(counts[which] > max(20, len(table) / 100), positions, first[which])


def _repeats_by_chance(X: Any, table: Array, counts: Array) -> bool:
    """Tell whether shuffling each column separately leaves half the repeats."""
    few = table[:: len(table) // 100 + 1]
    if (few != few.min(axis=0)).sum(axis=1).mean() > 2 * _MAX_CELLS:
        return False  # such as images, which are never equal by chance
    is_column = table.shape[1] == 1
    if sparse.issparse(X):
        table = _undo_one_hot(sparse.csr_array(X))
    elif table.shape[1] > 3 and (is_set := table != table.min(axis=0)).mean() < 0.5:
        rows, columns = np.nonzero(is_set)
        codes = np.unique(table[rows, columns], return_inverse=True)[1]
        table = _undo_one_hot(sparse.csr_array((codes, (rows, columns)), table.shape))
    if table.shape[1] == 1:  # categories, unless it has fractions or was tiled
        if len(getattr(X, "shape", ())) != 2 or counts.min() == counts.max() <= 10:
            return False
        values = np.asarray(to_host(X))
        return not (is_column and values.dtype.kind == "f" and (values % 1 > 0).any())
    if any(len(np.unique(column)) >= 0.9 * len(counts) for column in table.T):
        return False
    shuffled = np.random.default_rng(0).permuted(table, axis=0)
    n_repeats = len(table) - len(counts)
    return len(table) - len(set(_quick_keys(shuffled))) >= n_repeats / 2


def _undo_one_hot(X: Any) -> Array:
    """Return a column for each row's first stored cell, one for its second, ..."""
    X = X.sorted_indices()
    lengths = np.diff(X.indptr)
    ranks = np.arange(X.nnz) - np.repeat(X.indptr[:-1], lengths)
    rows, is_kept = np.repeat(np.arange(len(lengths)), lengths), ranks < _MAX_CELLS
    table = np.zeros((len(lengths), np.clip(lengths.max(), 1, _MAX_CELLS)), complex)
    table[rows[is_kept], ranks[is_kept]] = (X.indices + 1 + 1j * X.data)[is_kept]
    return table


def as_comparable(X: Any) -> Array:
    """Return a table of numbers, whose rows are equal where those of X are."""
    X = to_host(X)
    if isinstance(X, list | tuple) and isinstance(X[0], list | tuple):
        with suppress(ValueError):  # the rows may be sequences of any length
            X = np.array(X, object)
    if isinstance(X, np.ndarray) and X.dtype.kind in "biuf":
        return X.reshape(len(X), -1)
    if sparse.issparse(X):
        X = X.tolil()
        X = map(str, zip(X.rows, X.data, strict=True))
    elif is_dataset(X):
        X = (as_pair(item)[0] for item in map(X.__getitem__, range(len(X))))
    elif isinstance(X, Mapping) or len(getattr(X, "shape", ())) == 2:
        parts = X.values() if isinstance(X, Mapping) else split_columns(X)
        # Take the numbers' bits, since a shared float type would merge long ids.
        return np.hstack([t.view(f"i{t.itemsize}") for t in map(as_comparable, parts)])
    return np.array(list(map(_key, X)))[:, None]


def row_keys(X: Data) -> Array:
    """Return a hash of each row, which is the same in any process."""
    return np.array([_digest(row.tobytes()) for row in as_comparable(X)], np.int64)


def _digest(data: bytes) -> int:
    return int.from_bytes(blake2b(data, digest_size=7).digest())


def _quick_keys(table: Array) -> list[int]:
    return list(map(hash, map(np.ndarray.tobytes, table)))


def _key(value: Data) -> int:
    """Return a hash of a row, or of a part of one."""
    if isinstance(value, str | float | int):
        return _digest(str(value).encode(errors="surrogatepass"))
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value := to_host(value), np.ndarray) and value.dtype != object:
        return _digest(value.tobytes())
    if isinstance(value, list | tuple | np.ndarray):
        return hash(tuple(map(_key, value)))
    return _digest(pickle.dumps(value))
