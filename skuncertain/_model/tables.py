"""Putting a table's columns on one scale, whatever they hold."""

from collections import Counter
from collections.abc import Iterable
from itertools import repeat
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.preprocessing import MaxAbsScaler, OneHotEncoder

from .._arrays.columns import (
    are_numbers,
    as_numbers,
    as_words,
    declared_categorical,
    split_columns,
    types_in,
    values_of,
)
from .._arrays.containers import column_names
from .._arrays.validation import FEWEST_STORED
from .._arrays.values import Vocabulary
from .._typing import Array, Data

_MOST_CATEGORIES = 100
_RARE = "\ufffd rare"  # names the categories that fit saw seldom, or never
_MISSING_DISTANCE = 2.0  # how far a missing value lies from the mean, after scaling
_FAR = 1e12


class TableEncoder:
    """Standardises numbers, marks missing values, and one-hot encodes other columns."""

    def fit(self, X: Any) -> Self:
        self.is_sparse = sparse.issparse(X)
        if self.is_sparse:
            X = sparse.csc_matrix(X, dtype=float, copy=True)
            self._find_sentinels(np.split(X.data, X.indptr[1:-1]), repeat(0))
            # A column's largest value is someone's own, so it is rounded.
            largest = abs(self._hide_sentinels(X)).nanmax(axis=0).toarray().clip(1e-300)
            rounded = np.where(largest > 1e-300, 2 ** np.log2(largest).round(), 1)
            self.scaler = MaxAbsScaler().fit(rounded)
            return self
        self.names = column_names(X)
        columns = _columns(X)
        declared = declared_categorical(X, len(columns))
        self.is_numeric = [
            not is_declared and are_numbers(types_in(column))
            for column, is_declared in zip(columns, declared, strict=True)
        ]
        numbers, words = self._split(X)
        medians = np.ma.median(np.ma.masked_invalid(numbers), axis=0).filled(0)
        self._find_sentinels(numbers.T, medians)
        known = np.ma.masked_invalid(self._hide_sentinels(numbers))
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
        if words:
            self.encoder.fit(np.column_stack(list(map(_pool_rare, words))))
        columns = getattr(self.encoder, "categories_", [])
        self.vocabularies = list(map(Vocabulary, columns))
        return self

    def transform(self, X: Any) -> Any:
        if self.is_sparse:
            X = self._hide_sentinels(sparse.csc_matrix(X, dtype=float, copy=True))
            X = self.scaler.transform(X.tocsr())
            X.data[np.isnan(X.data)] = -_MISSING_DISTANCE
            return X
        numbers, words = self._split(X.toarray() if sparse.issparse(X) else X)
        numbers = self._hide_sentinels(numbers)
        scaled = ((numbers - self.mean) / self.scale).clip(-_FAR, _FAR)
        parts = [np.nan_to_num(scaled), _MISSING_DISTANCE * np.isnan(scaled)]
        if words:
            known = zip(self.encoder.categories_, self.vocabularies, words, strict=True)
            names = [np.append(c, _RARE)[v.find(x)] for c, v, x in known]
            parts.append(self.encoder.transform(np.column_stack(names)))
        return np.hstack(parts)

    def _find_sentinels(
        self, columns: Iterable[Array], centres: Iterable[float]
    ) -> None:
        found = _find_sentinels(columns, centres)
        self.sentinels = {j: values for j, (values, _) in found.items()}
        self.common_sentinels = {
            j: v[n >= FEWEST_STORED] for j, (v, n) in found.items()
        }

    def _hide_sentinels(self, X: Any) -> Any:
        """Replace sentinel values by NaN, in place, in an array or a CSC matrix."""
        for j, values in self.sentinels.items():
            column = X.data[slice(*X.indptr[j : j + 2])] if self.is_sparse else X[:, j]
            column[np.isin(column, values)] = np.nan
        return X

    def _split(self, X: Data) -> tuple[Array, list[Array]]:
        """Return the numeric columns as a table of floats, and the others."""
        is_named = self.names and set(self.names) <= set(column_names(X))
        columns = [values_of(X[n]) for n in self.names] if is_named else _columns(X)
        pairs = list(zip(columns, self.is_numeric, strict=True))
        numbers = [as_numbers(column) for column, is_numeric in pairs if is_numeric]
        words = [column for column, is_numeric in pairs if not is_numeric]
        return np.array(numbers, float).reshape(-1, len(columns[0])).T, words


def _find_sentinels(
    columns: Iterable[Array], centres: Iterable[float]
) -> dict[int, tuple[Array, Array]]:
    """Find placeholder values, such as 999999, that would dominate a column's scale.

    They lie five times as far from the centre as any other value, which is rare in a
    long tail. There are at most five, in at most a tenth of the rows off the centre.
    """
    found = {}
    for j, (column, centre) in enumerate(zip(columns, centres, strict=False)):
        if len(column := column[(column != centre) & ~np.isnan(column)]) < 10:
            continue
        distances = np.abs(column - centre)
        top = np.unique(distances)[-6:]
        for last in top[:-1][top[1:] / 5 > top[:-1]]:
            if np.mean(distances > last) <= 0.1:
                found[j] = np.unique(column[distances > last], return_counts=True)
                break
    return found


def _pool_rare(column: Array) -> Array:
    """Return a column as words, with one name for all that are too rare to store."""
    counts = Counter(words := as_words(column))
    return np.array([w if counts[w] >= FEWEST_STORED else _RARE for w in words], object)


def _columns(X: Any) -> list[Array]:
    if np.ndim(np.asarray(X, object) if isinstance(X, list | tuple) else X) < 2:
        raise ValueError(
            "For a classifier that is not a net, rows are compared in its input "
            f"table, but this one receives a {type(X).__name__} without columns. Put "
            "the step that makes the table in a Pipeline before it."
        )
    return split_columns(X)
