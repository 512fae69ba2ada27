"""Reading a table as people hold it: which columns are numbers, and which words."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from ..._arrays.columns import (
    are_numbers,
    as_numbers,
    as_words,
    declared_categorical,
    split_columns,
    types_in,
)
from ..._arrays.containers import is_instance, to_host
from ..._typing import Array, Data

MAX_SPARSE_VALUES = 2**27  # a gigabyte, once dense


def as_table(X: Data) -> Data:
    """Return a frame as it is, and any other table as a dense array."""
    if is_instance(X, "polars", "LazyFrame"):
        raise TypeError("X is a LazyFrame, which has no rows yet. Pass X.collect().")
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


class Cells(NamedTuple):
    """A table's numeric columns as floats, and the others as strings."""

    numbers: Array  # with NaN for a gap
    words: Array  # with "" for a gap


@dataclass(frozen=True, eq=False)
class Schema:
    """What each column held in fit."""

    names: list[object]
    contents: list[set[str]]  # as `_contents` calls them; empty if there were only gaps
    is_categorical: Array

    @classmethod
    def of(cls, X: Data) -> Self:
        names = list(getattr(X, "columns", range(X.shape[1])))
        contents = list(map(_contents, split_columns(X)))
        is_categorical = np.array(declared_categorical(X, len(names)))
        for i in np.flatnonzero(~is_categorical):
            is_categorical[i] = _holds_words(contents[i], names[i])
        return cls(names, contents, is_categorical)

    def split(self, X: Data) -> list[Array]:
        """Return X's columns. scikit-learn checks only names that are strings."""
        names = list(getattr(X, "columns", self.names))
        if names != self.names and set(names) == set(self.names):
            raise ValueError(
                f"The columns must be in the same order as in fit: {self.names}."
            )
        return split_columns(X)

    def read(self, columns: list[Array]) -> Cells:
        n_rows = len(columns[0])
        numbers = np.full((n_rows, np.sum(~self.is_categorical)), np.nan)
        for position, i in enumerate(np.flatnonzero(~self.is_categorical)):
            if self.contents[i]:  # nothing was learnt about an empty column
                numbers[:, position] = _check_numbers(columns[i], self.names[i])
        words = [as_words(columns[i]) for i in np.flatnonzero(self.is_categorical)]
        return Cells(numbers, np.array(words, object).reshape(-1, n_rows).T)

    def check_new(self, i: int, values: Array) -> None:
        """Refuse new categories of another type, as 1000 is beside "01000"."""
        if self.contents[i] and (others := _contents(values) - self.contents[i]):
            raise ValueError(
                f"The column {self.names[i]!r} held {_join(self.contents[i])} in fit, "
                f"but now holds {_join(others)} that match none of its categories. "
                "Give it the type that it had."
            )


def _contents(column: Array) -> set[str]:
    """Name the kinds of a column's values, other than its gaps."""
    if column.ndim > 1:
        return {"lists"}
    if column.dtype.kind == "f":
        column = column[~np.isnan(column)]
    return set(map(_kind, types_in(column))) if len(column) else set()


def _kind(cls: type) -> str:
    if issubclass(cls, bool | np.bool_):
        return "booleans"
    if issubclass(cls, str):
        return "strings"
    return "numbers" if are_numbers({cls}) else cls.__name__


def _join(contents: set[str]) -> str:
    return " and ".join(sorted(contents))


def _holds_words(contents: set[str], name: object) -> bool:
    """Tell strings from numbers, and refuse a column that is neither."""
    if contents == {"strings"} or contents <= {"numbers", "booleans"}:
        return "strings" in contents
    raise TypeError(
        f"The column {name!r} holds {_join(contents)}. Each column of the X "
        "argument must be all strings or all numbers, apart from gaps. Turn a date "
        "into numbers such as an age in days, write a placeholder as a gap, give the "
        "column the dtype 'category', or drop it."
    )


def _check_numbers(column: Array, name: object) -> Array:
    if _holds_words(_contents(column), name):
        raise ValueError(
            f"The column {name!r} holds strings, but held numbers in fit. Convert it "
            "to numbers."
        )
    numbers = as_numbers(column)
    if np.isinf(numbers).any():
        raise ValueError(
            f"The column {name!r} holds infinity. Replace that with NaN or a number."
        )
    return numbers
