"""Reading a raw table: which columns hold numbers, categories or times."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from ..._arrays.columns import (
    are_numbers,
    are_times,
    as_numbers,
    as_seconds,
    as_words,
    declared_categorical,
    split_columns,
    types_in,
)
from ..._arrays.containers import column_names, is_instance, is_missing, to_host
from ..._arrays.rows import refuse_columns, spread_rows
from ..._arrays.values import reads_as_number
from ..._typing import Array, Data

MAX_SPARSE_VALUES = 2**27  # a gigabyte, once dense
# A time becomes three features: its hour, weekday and month. Each entry holds a unit in
# seconds, the feature's value for each unit since 1970 until the pattern repeats, and
# the length of one cycle in days.
CYCLES = (
    (3600, np.arange(24), 1),
    (86_400, (np.arange(7) + 3) % 7, 7),
    (86_400, np.arange(1461).astype("M8[D]").astype("M8[M]").astype(int) % 12, 365),
)
_TIMES = {"times"}, {"times with a zone"}
_PLAIN = re.compile(r"[-+]?(0|[1-9]\d*)(\.\d+)?")
# A number with separators, a currency or a unit.
_AMOUNT = re.compile(
    r"[-+(]?[^\w\s#]? ?-?(\d{1,3}(([,' \xa0]\d{2,3})+|(\.\d{3}){1,2})|\d+)([.,]\d+)?"
    r"( ?[^\w\s]| [^\W\d]{1,5})?\)?"
)


def as_table(X: Any) -> Any:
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


class ParsedTable(NamedTuple):
    """A table's numeric columns as floats, and the others as strings."""

    numbers: Array  # with NaN for a missing value
    words: Array  # with "" for a missing value


@dataclass(frozen=True, eq=False)
class Schema:
    """What each column held in fit."""

    names: list[object]
    contents: list[set[str]]  # kinds of values; empty if all were missing
    is_categorical: Array
    cycles: tuple[tuple[int, int], ...]  # pairs of (column, position in `CYCLES`)

    @classmethod
    def of(cls, X: Any) -> Self:
        names, columns = column_names(X) or list(range(X.shape[1])), split_columns(X)
        contents, cycles = list(map(_contents, columns)), []
        is_categorical = np.array(declared_categorical(X, len(names)))
        for i in np.flatnonzero(~is_categorical).tolist():
            if contents[i] in _TIMES:
                # Use a cycle only if the rows span most of it. Otherwise, later rows
                # would have values that the net has never seen.
                seconds = as_seconds(columns[i])
                days = (np.nanmax(seconds) - np.nanmin(seconds)) / 86_400
                cycles += [(i, c) for c in range(3) if days > 0.75 * CYCLES[c][2]]
            else:
                is_categorical[i] = _holds_words(contents[i], names[i])
                if is_categorical[i]:
                    _refuse_amounts(columns[i], names[i])
        return cls(names, contents, is_categorical, tuple(cycles))

    def holds_times(self, i: int) -> bool:
        return self.contents[i] in _TIMES and not self.is_categorical[i]

    def split(self, X: Data) -> list[Array]:
        """Check the names of X's columns, and return the columns."""
        if column_names(X) not in ([], self.names):
            refuse_columns(X, self.names)
        return split_columns(X)

    def read(self, columns: list[Array]) -> ParsedTable:
        words = [as_words(columns[i]) for i in np.flatnonzero(self.is_categorical)]
        words_by_row = np.array(words, object).reshape(-1, len(columns[0])).T
        return ParsedTable(self.read_numbers(columns), words_by_row)

    def read_numbers(self, columns: list[Array]) -> Array:
        """Return a column of floats for each non-categorical column and each cycle."""
        positions, seconds = np.flatnonzero(~self.is_categorical).tolist(), {}
        numbers = np.full((len(columns[0]), len(positions) + len(self.cycles)), np.nan)
        for j, i in enumerate(positions):
            if self.holds_times(i):  # keep only whether the time is missing
                self.check_new(i, columns[i])
                seconds[i] = as_seconds(columns[i])
                numbers[:, j] = 0 * seconds[i]
            elif self.contents[i]:  # nothing was learnt about an empty column
                numbers[:, j] = _check_numbers(columns[i], self.names[i])
        for j, (i, cycle) in enumerate(self.cycles, len(positions)):
            unit, places, _ = CYCLES[cycle]
            ticks = np.floor(np.nan_to_num(seconds[i]) / unit).astype(int)
            numbers[:, j] = places[ticks % len(places)] + 0 * seconds[i]
        return numbers

    def check_new(self, i: int, values: Array, known: Iterable | None = None) -> None:
        """Refuse unseen values of a new type, such as 1000 where fit saw "01000"."""
        others = self.contents[i] and _contents(values) - self.contents[i]
        if others and (
            known is None or not all(map(reads_as_number, [*values, *known]))
        ):
            raise ValueError(
                f"The column {self.names[i]!r} held {_join(self.contents[i])} in fit, "
                f"but now holds {_join(others)} that match none of its values. "
                "Give it the type that it had."
            )


def _contents(column: Array) -> set[str]:
    """Name the kinds of a column's values, other than the missing ones."""
    if column.ndim > 1:
        return {"lists"}
    if column.dtype.kind in "fM":
        column = column[~np.isnan(column)]
    kinds = set(map(_kind, types_in(column))) if len(column) else set()
    if "times" in kinds and column.dtype == object:
        zones = {
            getattr(v, "tzinfo", None) is None for v in column if not is_missing(v)
        }
        kinds.remove("times")
        kinds |= {"times" if is_naive else "times with a zone" for is_naive in zones}
    return kinds


def _kind(cls: type) -> str:
    if issubclass(cls, bool | np.bool_):
        return "booleans"
    if issubclass(cls, str):
        return "strings"
    if are_times({cls}):
        return "times"
    return "numbers" if are_numbers({cls}) else cls.__name__


def _join(contents: set[str]) -> str:
    return " and ".join(sorted(contents))


def _holds_words(contents: set[str], name: object) -> bool:
    """Tell whether a column holds strings. Refuse one that is not numbers either."""
    if contents == {"strings"} or contents <= {"numbers", "booleans"}:
        return "strings" in contents
    raise TypeError(
        f"The column {name!r} holds {_join(contents)}. Each column of the X "
        "argument must be all strings, all numbers or all times, apart from missing "
        "values. Turn a duration into days, write a placeholder as a missing value, "
        "give the column the dtype 'category', or drop it."
    )


def _refuse_amounts(column: Array, name: object) -> None:
    """Refuse a column of quantities that are written as text, such as "1,234"."""
    sample = as_words(column[spread_rows(len(column), 1000)])
    words = {word.strip() for word in sample} - {""}
    amounts = set(filter(_AMOUNT.fullmatch, words))
    marked = [
        w for w in amounts if not (_PLAIN.fullmatch(w) or w.replace(".", "").isdigit())
    ]
    # Plain numbers may be codes. Quantities seldom repeat, and have decimals, or came
    # as text because of a placeholder.
    plain = set(filter(_PLAIN.fullmatch, words))
    is_varied = len(plain) > max(20, len(sample) / 2) and len(set(map(len, plain))) > 1
    is_quantity = is_varied and (plain != words or any("." in word for word in plain))
    is_quantity |= len(marked) > max(20, len(sample) / 10)  # unlike a few set doses
    if len(amounts) > 0.9 * len(words) and is_quantity:
        example = max(sorted(marked or plain), key=len)
        raise ValueError(
            f"The column {name!r} holds numbers as text, such as {example!r}. "
            "Convert it to numbers, as with pandas.read_csv(..., thousands=','). If "
            "they are codes, give it the dtype 'category'."
        )


def _check_numbers(column: Array, name: object) -> Array:
    if (contents := _contents(column)) in _TIMES or _holds_words(contents, name):
        raise ValueError(
            f"The column {name!r} holds {_join(contents)}, but held numbers in fit. "
            "Convert it to numbers."
        )
    numbers = as_numbers(column)
    if np.isinf(numbers).any():
        raise ValueError(
            f"The column {name!r} holds infinity. Replace that with NaN or a number."
        )
    return numbers
