"""A table's columns, one at a time, as numbers or as words."""

from decimal import Decimal
from numbers import Real

import numpy as np

from .._typing import Array, Data
from .containers import is_missing, to_host

_NUMBERS = Real | Decimal | np.bool_


def split_columns(X: Data) -> list[Array]:
    """Return the columns of a frame, or of a dense table that NumPy can hold."""
    if hasattr(X, "columns"):
        return [values_of(X[name]) for name in X.columns]
    # NumPy would turn the numbers of a list into strings, if it has any.
    table = np.asarray(to_host(X), object if isinstance(X, list | tuple) else None)
    return list(table.reshape(len(table), -1).T)


def values_of(series: Data) -> Array:
    """Return a frame's column as an array, in which a gap changes no other value."""
    dtype = str(getattr(series, "dtype", ""))
    if dtype.endswith("Int128"):  # polars has these, and NumPy does not
        return np.array(series.to_list(), object)
    if dtype != "category":
        return np.asarray(series)
    # With a gap, pandas would turn the interval (1, 2] into (1.0, 2.0].
    categories = np.asarray(series.cat.categories.astype(object))
    return np.append(categories, np.array([None]))[series.cat.codes]


def declared_categorical(X: Data, n_columns: int) -> list[bool]:
    """Tell which columns have pandas' dtype for categories, whatever they hold."""
    return [
        str(dtype) == "category" for dtype in getattr(X, "dtypes", [""] * n_columns)
    ]


def types_in(column: Array) -> set[type]:
    """Return the types of a column's values, other than its gaps."""
    if column.dtype != object:
        return {column.dtype.type}
    types = set(map(type, column))
    if types == {str}:
        return types
    return {type(value) for value in column if not is_missing(value)}


def are_numbers(types: set[type]) -> bool:
    # NumPy counts a duration as an integer.
    return all(issubclass(t, _NUMBERS) and t is not np.timedelta64 for t in types)


def as_numbers(column: Array) -> Array:
    """Return floats, with NaN for a gap."""
    if column.dtype != object:
        return column.astype(float, copy=False)
    return np.array([np.nan if is_missing(v) else v for v in column], float)


def as_words(column: Array) -> Array:
    """Return the name of each value's category, with "" for a gap."""
    return np.array([v if type(v) is str else _as_word(v) for v in column], object)


def _as_word(value: object) -> str:
    if is_missing(value):
        return ""
    if isinstance(value, float | np.floating):  # one gap turns a column's 1 into 1.0
        return str(int(value) if float(value).is_integer() else float(value))
    return str(value)
