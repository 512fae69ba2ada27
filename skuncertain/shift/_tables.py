"""Putting a table's columns on one scale, whatever they hold."""

from numbers import Real
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.preprocessing import MaxAbsScaler, OneHotEncoder

from .._arrays.containers import is_missing, to_host
from .._typing import Array, Data

_MOST_CATEGORIES = 100
_GAP = 2.0  # a missing value is this many standard deviations from any other
_FAR = 1e12


class TableEncoder:
    """Standardises numbers, marks gaps, and one-hot encodes the other columns."""

    def fit(self, X: Data) -> Self:
        self.is_sparse = sparse.issparse(X)
        if self.is_sparse:
            self.scaler = MaxAbsScaler().fit(X)
            return self
        self.names = list(getattr(X, "columns", ()))
        columns = _columns(X)
        self.is_numeric = [
            _is_numeric(X, i, column) for i, column in enumerate(columns)
        ]
        numbers, words = self._split(X)
        known = np.ma.masked_invalid(numbers)
        self.mean = known.mean(axis=0).filled(0)
        # Standardising a rare indicator would turn it into an outlier.
        span = np.ma.ptp(known, axis=0).filled(0)
        spread = known.std(axis=0).filled(0)
        is_indicator = (known == known.min(axis=0)) | (known == known.max(axis=0))
        spread = np.where(is_indicator.all(axis=0).filled(True), span / 2, spread)
        self.scale = np.where(span > 0, spread, 1.0)
        self.encoder = OneHotEncoder(
            handle_unknown="ignore",
            max_categories=_MOST_CATEGORIES,
            sparse_output=False,
        )
        if words.size:
            self.encoder.fit(words)
        return self

    def transform(self, X: Data) -> Any:
        if self.is_sparse:
            return self.scaler.transform(sparse.csr_matrix(X, dtype=float))
        numbers, words = self._split(X.toarray() if sparse.issparse(X) else X)
        scaled = ((numbers - self.mean) / self.scale).clip(-_FAR, _FAR)
        parts = [np.nan_to_num(scaled), _GAP * np.isnan(scaled)]
        return np.hstack(
            [*parts, self.encoder.transform(words)] if words.size else parts
        )

    def _split(self, X: Data) -> tuple[Array, Array]:
        """Return the numeric columns as floats, and the others as strings."""
        is_named = self.names and set(self.names) <= set(getattr(X, "columns", ()))
        columns = _columns(X[self.names] if is_named else X)
        numbers: list[Any] = []
        words = []
        for column, is_numeric in zip(columns, self.is_numeric, strict=True):
            if not is_numeric:
                words.append(list(map(_as_word, column)))
            elif column.dtype == object:
                numbers.append([np.nan if is_missing(v) else v for v in column])
            else:
                numbers.append(column)
        shape = (-1, len(columns[0]))
        return (
            np.array(numbers, float).reshape(shape).T,
            np.array(words, object).reshape(shape).T,
        )


def _columns(X: Data) -> list[Array]:
    if hasattr(X, "columns"):
        return [np.asarray(X[name]) for name in X.columns]
    is_list = isinstance(X, list | tuple)
    table = np.asarray(X, object) if is_list else to_host(X)
    if not hasattr(table, "__array__") or np.ndim(table) < 2:
        raise ValueError(
            "For a classifier that is no net, novelty is measured on the table that it "
            f"receives, but it receives a {type(X).__name__} without columns. Put the "
            "step that makes the table in a Pipeline before it."
        )
    table = np.asarray(table)
    return list(table.reshape(len(table), -1).T)


def _as_word(value: object) -> str:
    """Name a category. One gap turns a column's 1 into 1.0."""
    if is_missing(value):
        return ""
    is_whole = isinstance(value, float | np.floating) and float(value).is_integer()
    return str(int(value) if is_whole else value)  # type: ignore[call-overload]


def _is_numeric(X: Data, position: int, column: Array) -> bool:
    if hasattr(X, "dtypes") and str(list(X.dtypes)[position]) == "category":
        return False
    if column.dtype != object:
        return column.dtype.kind in "biuf"
    return all(is_missing(v) or isinstance(v, Real | np.bool_) for v in column)
