"""Turning X into the inputs of an ONNX graph, and tracking columns inside the graph."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from .._arrays.columns import are_times, as_seconds, types_in, values_of
from .._arrays.containers import column_names, is_missing, to_host
from .._arrays.values import MISSING_WORDS, Vocabulary, as_text
from .._typing import Array, Data

if TYPE_CHECKING:  # `to_module` needs no ONNX
    from ._graph import Graph


def as_inputs(X: Data) -> dict[str, Array]:
    """Return the rows as ONNX Runtime takes them."""
    if isinstance(X, Mapping):
        return {name: _as_array(entry) for name, entry in X.items()}
    if not hasattr(X, "columns"):
        return {"X": _as_array(X)}
    inputs = {str(name): _as_column(X[name]) for name in column_names(X)}
    if len(inputs) < len(X.columns):
        raise ValueError(
            "Each column of X needs a name of its own, because it becomes an ONNX "
            "input of that name. Rename the duplicates."
        )
    return inputs


def _as_array(X: Any, others: Iterable = ()) -> Array:
    array = X.toarray() if sparse.issparse(X) else np.asarray(to_host(X))
    if array.dtype.kind in "biuf":
        return array
    values = np.asarray(X, object)
    known = [value for value in values.flat if not is_missing(value)]
    are_numbers = [isinstance(value, Real | np.bool_) for value in known]
    if known and all(are_numbers):
        if len(known) == values.size and (dtype := _dtype_of_ids(known + list(others))):
            return values.astype(dtype)
        return _fill_gaps(values, np.nan).astype(float)
    if any(are_numbers):
        raise TypeError(
            "Cannot export an input that mixes numbers and strings. Pass X as a frame, "
            "with one kind in each column."
        )
    words = set(map(as_text, known))
    gap = next((word for word in MISSING_WORDS if word not in words), "")
    return np.vectorize(as_text, [object])(_fill_gaps(values, gap))


def _dtype_of_ids(values: list[Any]) -> type | None:
    """Return the dtype for whole numbers, if floats would merge them."""
    if not all(isinstance(value, Integral) for value in values):
        return None
    low, high = int(min(values)), int(max(values))
    if max(-low, high) < 2**53:
        return None
    dtypes = (np.int64, np.uint64)
    return next(
        (t for t in dtypes if np.iinfo(t).min <= low <= high <= np.iinfo(t).max), None
    )


def _as_column(column: Any) -> Array:
    dtype = getattr(column, "dtype", None)
    categories = column.cat.categories if str(dtype) == "category" else ()
    values = values_of(column)
    if not len(categories) and are_times(types_in(values)):
        values = as_seconds(values)
    values = _as_array(values, categories).reshape(-1, 1)
    # pandas' nullable numbers may have missing values, even if these rows have none.
    is_nullable = hasattr(dtype, "na_value") and values.dtype.kind in "biu"
    are_ids = is_nullable and len(categories) and _dtype_of_ids(list(categories))
    return values.astype(float) if is_nullable and not are_ids else values


def _fill_gaps(values: Array, fill: object) -> Array:
    filled = values.copy()
    filled.flat[[i for i, value in enumerate(values.flat) if is_missing(value)]] = fill
    return filled


def numbers_in(
    vocabulary: Vocabulary, dtype: np.dtype, name: object
) -> tuple[Array, Array]:
    """Return the numbers to put in a lookup table, and the position of each."""
    is_whole = dtype.kind in "iu"
    keys: list[Any] = [0, 1] if is_whole else [0, 1, np.nan]
    for text in filter(
        lambda key: type(key) is str, vocabulary.exact | vocabulary.folded
    ):
        with suppress(ValueError, OverflowError):
            keys.append(np.int64(text) if is_whole else float(text))
    values = np.unique(np.array(keys, np.int64 if is_whole else float))
    codes = vocabulary.find(values.astype(bool) if dtype == np.bool_ else values)
    if not (codes[values == values] >= 0).any() and any(vocabulary.folded):
        raise TypeError(
            f"the column {name!r} held strings in fit, and has none in X. Pass rows "
            "in which it has some."
        )
    return values, codes


class Column(NamedTuple):
    """One column of an ONNX tensor of shape (n_rows, width), which `value` names."""

    value: str
    position: int
    width: int
    dtype: np.dtype
    # For strings, the (missing value, replacement) pairs of earlier imputers. The
    # encoder applies them, since only it knows whether "None" is missing or a category.
    imputed: tuple[tuple[Any, Any], ...] = ()
    absent: tuple[str, ...] = ()  # the kinds of unusual value that it cannot hold

    @property
    def is_text(self) -> bool:
        return self.dtype.kind == "O"


Columns = Sequence[Column]


def columns_of(value: str, width: int, dtype: DTypeLike = np.float64) -> list[Column]:
    return [Column(value, i, width, np.dtype(dtype)) for i in range(width)]


def join(graph: "Graph", table: Columns, dtype: DTypeLike = np.float64) -> str:
    """Concatenate columns into one ONNX tensor, and return its name."""
    if np.dtype(dtype).kind != "O" and any(column.is_text for column in table):
        raise TypeError(
            "strings can go only to SimpleImputer, OneHotEncoder, OrdinalEncoder and "
            "TargetEncoder."
        )
    parts = []
    for value, group in itertools.groupby(table, key=lambda column: column.value):
        columns = list(group)
        positions = [column.position for column in columns]
        if positions != list(range(columns[0].width)):
            value = graph.add("Gather", value, np.array(positions, np.int64), axis=1)
        parts.append(value if columns[0].dtype == dtype else graph.cast(value, dtype))
    return parts[0] if len(parts) == 1 else graph.add("Concat", *parts, axis=1)
