"""From a table as people hold it to one array of floats."""

import warnings
from collections import Counter

import numpy as np
from scipy import sparse
from sklearn import config_context
from sklearn.preprocessing import OrdinalEncoder, TargetEncoder
from sklearn.utils import check_array

from ..._arrays.columns import (
    are_numbers,
    as_numbers,
    as_words,
    declared_categorical,
    split_columns,
    types_in,
)
from ..._arrays.containers import to_host
from ..._typing import Array, Data

RARE = -1  # the code of a category that training saw once, or never
MAX_SPARSE_VALUES = 2**27  # a gigabyte, once dense
_MANY_CATEGORIES = 10
_TARGET_FOLDS = 5  # as in `TargetEncoder`


def as_table(X: Data) -> Data:
    """Return a frame as it is, and any other table as a dense array."""
    if hasattr(X, "columns") and min(X.shape) > 0:
        return X
    if sparse.issparse(X):
        if np.prod(X.shape) > MAX_SPARSE_VALUES:
            raise ValueError(
                f"TabularNet makes sparse input dense, up to {MAX_SPARSE_VALUES:,} "
                f"values, and X has shape {X.shape}. Pass the columns as they were "
                "before one-hot encoding, or use MLPNet, which keeps X sparse."
            )
        X = X.toarray()
    X = np.asarray(X, object) if isinstance(X, list | tuple) else to_host(X)
    return check_array(X, dtype=None, ensure_all_finite=False, estimator="TabularNet")


class CategoryEncoder:
    """Gives a table's numbers as they are, then target encodings, then category codes.

    A gap is NaN among numbers, and a category of its own among words. Codes count from
    a column's commonest category.

    Attributes
    ----------
    is_categorical : ndarray of shape (n_columns,) and dtype bool
    ordinal : OrdinalEncoder or None
        From words to codes.
    target : TargetEncoder or None
        From the codes that `is_many` marks, to the shares of the classes.
    """

    ordinal: OrdinalEncoder | None = None
    target: TargetEncoder | None = None

    def fit_transform(self, X: Data, y: Array) -> Array:
        """Learn the columns. No row's target encoding comes from its own label."""
        self.names = list(getattr(X, "columns", range(X.shape[1])))
        columns, declared = split_columns(X), declared_categorical(X, len(self.names))
        self.is_categorical = np.array(
            [
                is_declared or _holds_words(column, name)
                for column, name, is_declared in zip(
                    columns, self.names, declared, strict=True
                )
            ]
        )
        numbers, words = self._read(columns)
        if not words.size:
            return numbers
        self.ordinal = OrdinalEncoder(
            categories=list(map(_repeated, words.T)),
            handle_unknown="use_encoded_value",
            unknown_value=RARE,
        ).set_output(transform="default")
        codes = self.ordinal.fit_transform(words)
        self.is_many = codes.max(axis=0) >= _MANY_CATEGORIES
        if not self.is_many.any() or np.bincount(y).max() < _TARGET_FOLDS:
            return np.hstack([numbers, codes])
        self.target = TargetEncoder(smooth=10.0).set_output(transform="default")
        # With routing on, scikit-learn 1.9's encoder fails for want of `groups`.
        with warnings.catch_warnings(), config_context(enable_metadata_routing=False):
            warnings.filterwarnings("ignore", "The least populated class")
            shares = self.target.fit_transform(codes[:, self.is_many], y)
        return np.hstack([numbers, shares, codes])

    def transform(self, X: Data) -> Array:
        numbers, words = self._read(split_columns(as_table(X)))
        if self.ordinal is None:
            return numbers
        codes = self.ordinal.transform(words)
        if self.target is None:
            return np.hstack([numbers, codes])
        shares = self.target.transform(codes[:, self.is_many])
        return np.hstack([numbers, shares, codes])

    def _read(self, columns: list[Array]) -> tuple[Array, Array]:
        """Return the numeric columns as floats, and the others as strings."""
        n_rows = len(columns[0])
        numbers = np.empty((n_rows, np.sum(~self.is_categorical)))
        for position, i in enumerate(np.flatnonzero(~self.is_categorical)):
            numbers[:, position] = _check_numbers(columns[i], self.names[i])
        words = [as_words(columns[i]) for i in np.flatnonzero(self.is_categorical)]
        return numbers, np.array(words, object).reshape(-1, n_rows).T


def _holds_words(column: Array, name: object) -> bool:
    """Tell strings from numbers, and refuse a column that is neither."""
    types = types_in(column)
    if column.ndim == 1 and are_numbers(types):
        return False
    if column.ndim == 1 and all(issubclass(kind, str) for kind in types):
        return True
    found = sorted(kind.__name__ for kind in types) if column.ndim == 1 else ["lists"]
    raise TypeError(
        f"The column {name!r} holds {' and '.join(found)}. Each column of the X "
        "argument must be all strings or all numbers, apart from gaps. Turn a date "
        "into numbers such as an age in days, write a placeholder as a gap, give the "
        "column the dtype 'category', or drop it."
    )


def _check_numbers(column: Array, name: object) -> Array:
    if _holds_words(column, name):
        raise ValueError(
            f"The column {name!r} holds strings, but held only numbers or gaps in fit. "
            "Convert it to numbers."
        )
    numbers = as_numbers(column)
    if np.isinf(numbers).any():
        raise ValueError(
            f"The column {name!r} holds infinity. Replace that with NaN or a number."
        )
    return numbers


def _repeated(words: Array) -> list[str]:
    """Return the categories that have several rows, or else one, commonest first."""
    counts = sorted(Counter(words).items(), key=lambda item: (-item[1], item[0]))
    return [word for word, count in counts if count > 1] or [counts[0][0]]
