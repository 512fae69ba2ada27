"""Rows with unusual values, on which an export is compared with the Python model."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse

from .._arrays.columns import are_numbers, types_in, values_of
from .._arrays.containers import is_missing, to_host
from .._arrays.rows import count_rows, spread_rows, take_rows
from .._typing import Array, Data
from ._columns import as_inputs

MISSING, INFINITE = "a missing value", ("infinity", "minus infinity")
ZERO, NEGATIVE, FAR = "zero", "-1", "a far value"
_INEXACT = (FAR, "a far negative value", "a negated value", "a fraction")

Function = Callable[[Any], Array]  # it returns a table, or raises
RowResults = list[Array | None]  # None for a row that gets no answer


class Probes:
    """Rows of X in which values are replaced by unusual ones, such as NaN or zero.

    For each kind of value, there is one row for each of up to `at_most` columns, and a
    last row with the value in every column. `inputs` is X as the export takes it.
    `sentinels` are further values to try, such as an imputer's `missing_values`.

    Attributes
    ----------
    columns : ndarray
        The column that each row but the last changes.
    kinds : list of str
    """

    def __init__(
        self, X: Data, inputs: Mapping[str, Array], sentinels: Iterable, at_most: int
    ) -> None:
        self._dtypes = {name: x.dtype for name, x in inputs.items()}
        ends = np.cumsum([x[0].size for x in inputs.values()])
        self._ends, self.columns = ends[:-1], spread_rows(ends[-1], at_most)
        is_chosen = np.arange(ends[-1]) == self.columns[:, None]
        masks = np.vstack([is_chosen, np.ones(ends[-1], bool)])
        self._masks = np.hsplit(masks, self._ends)
        rows = np.resize(spread_rows(count_rows(X), len(masks)), len(masks))
        self._X = take_rows(X, rows)
        self._parts = split(self._X, self._ends)
        self._changes = [
            _unusual(part, dtype, sentinels)
            for part, dtype in zip(self._parts, self._dtypes.values(), strict=True)
        ]
        self.kinds = list(dict.fromkeys(k for each in self._changes for k in each))

    def rows(self, kind: str, adjust: Callable = lambda values: values) -> Data:
        """Return the rows of one kind, in the container of X."""
        parts = [
            np.where(mask.reshape(part.shape), adjust(changes[kind]), part)
            if kind in changes
            else part
            for part, mask, changes in zip(
                self._parts, self._masks, self._changes, strict=True
            )
        ]
        return _assemble(parts, self._X)

    def as_inputs(self, rows: Data) -> dict[str, Array]:
        return inputs_of(rows, self._dtypes, self._ends)

    def compare(
        self,
        kind: str,
        python: Function,
        expected: RowResults,
        found: RowResults,
        tolerance: Callable[[Array], Array],
    ) -> None:
        """Raise a ValueError unless the export's results agree with Python's."""
        for row, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
            # The export may always refuse infinity, as Python's result there is
            # arbitrary.
            if _agree(ours, theirs, tolerance) or (ours is None and kind in INFINITE):
                continue
            alone = (take_rows(X, np.array([row])) for X in self._alike(kind))
            alike = [row_results(python, X)[0] for X in alone]
            if any(_agree(ours, other, tolerance) for other in alike):
                continue
            if kind in _INEXACT and theirs is not None:
                moves = [abs(other - theirs) for other in alike if other is not None]
                if _agree(ours, theirs, tolerance, np.nan_to_num(sum(moves))):
                    continue
            names = list(getattr(self._X, "columns", range(self.columns[-1] + 1)))
            places = [*(f"column {names[i]!r}" for i in self.columns), "each column"]
            with np.printoptions(precision=5, threshold=8):
                raise ValueError(
                    f"for a row with {kind} in {places[row]}, the export gives "
                    f"{'no answer' if ours is None else ours}, but Python "
                    f"{'raises an error' if theirs is None else f'gives {theirs}'}."
                )

    def _alike(self, kind: str) -> Iterator[Data]:
        """Yield variants of a kind's rows. The export may match Python on any one."""
        yield self.rows(kind)
        if kind == MISSING:  # in ONNX, None and NaN are the same missing string
            yield self.rows(kind, lambda x: None if x.dtype == object else x)
        for factor in (1 - 1e-5, 1 + 1e-5) if kind in _INEXACT else ():  # rounding
            yield self.rows(
                kind, lambda x, f=factor: x * f if x.dtype.kind == "f" else x
            )


def row_results(function: Function, X: Data) -> RowResults:
    """Return what a function gives for each row, or None where it raises."""
    with suppress(Exception):
        return list(function(X))
    if (n_rows := count_rows(X)) == 1:
        return [None]
    return [
        row_results(function, take_rows(X, np.array([i])))[0] for i in range(n_rows)
    ]


def _agree(
    found: Array | None, expected: Array | None, tolerance: Callable, slack: Any = 0
) -> bool:
    if found is None or expected is None or found.shape != expected.shape:
        return found is expected
    limit = tolerance(np.abs(np.nan_to_num(expected, posinf=0, neginf=0))) + slack
    # NumPy 1.26 takes no array of tolerances beside values that are not finite.
    return np.allclose(found / limit, expected / limit, 0, 1, equal_nan=True)


def _unusual(part: Array, dtype: np.dtype, sentinels: Iterable) -> dict[str, Array]:
    """Return each kind of value that can replace these in an input of this dtype."""
    types = types_in(part.ravel())
    if dtype.kind == "O":
        words = {repr(word): word for word in sentinels if isinstance(word, str)}
        words = {"an unknown category": "never seen"} | words if types <= {str} else {}
        return {k: np.array(v, object) for k, v in ({MISSING: np.nan} | words).items()}
    if not are_numbers(types):
        return {}
    if part.dtype == object:
        known = [False if is_missing(value) else value for value in part.flat]
        part = np.reshape(known, part.shape)
    changes = {MISSING: np.array(np.nan, dtype)} if dtype.kind == "f" else {}
    if "b" in (dtype.kind, part.dtype.kind):
        return changes | {"the other truth value": (part == 0).astype(part.dtype)}
    x = np.nan_to_num(part.astype(np.int64 if part.dtype.kind in "iu" else float))
    far = 1000 * (abs(x) + 1)
    values = {ZERO: 0, NEGATIVE: -1, "the next number": x + 1}
    values |= dict(zip(_INEXACT, [far, -far, -x], strict=False))
    values |= {repr(s): s for s in sentinels if isinstance(s, Real) and s == s}
    if dtype.kind == "f":
        values |= {_INEXACT[-1]: x + 0.37} if part.dtype.kind == "f" else {}
        changes |= dict(zip(INFINITE, np.array([np.inf, -np.inf], dtype), strict=True))
    held = dtype if dtype.kind != "f" else part.dtype  # whole numbers wrap around
    return changes | {kind: np.array(v).astype(held) for kind, v in values.items()}


def split(X: Data, ends: Iterable[int]) -> list[Array]:
    """Return a dict's entries, a frame's columns, or an array split at `ends`."""
    if isinstance(X, Mapping):
        return [part for entry in X.values() for part in split_array(entry, [])]
    if hasattr(X, "columns"):
        return [values_of(X[name])[:, None] for name in X.columns]
    return split_array(X, list(ends))


def split_array(X: Any, ends: list[int]) -> list[Array]:
    array = X.toarray() if sparse.issparse(X) else np.asarray(to_host(X))
    if array.dtype.kind == "U":
        array = np.asarray(X, object)
    return np.hsplit(array, ends) if ends else [array]


def _assemble(parts: list[Array], like: Any) -> Any:
    """Undo `split`."""
    if isinstance(like, Mapping):
        return dict(zip(like, parts, strict=True))
    if not hasattr(like, "columns"):
        return (
            type(like)(np.hstack(parts)) if sparse.issparse(like) else np.hstack(parts)
        )
    columns = zip(like.columns, parts, strict=True)
    return type(like)({name: _column(x[:, 0], like[name]) for name, x in columns})


def _column(values: Array, like: Any) -> Any:
    """Return a pandas or polars column, in the dtype of `like` if the values fit it."""
    if not hasattr(like, "iloc"):
        cells = [None if is_missing(value) else value for value in values.tolist()]
        is_typed = values.dtype == object
        return type(like)(cells, dtype=like.dtype, strict=False) if is_typed else values
    column = type(like)(values, dtype=values.dtype)
    if like.dtype == "category":
        return column.astype("category")
    if hasattr(like.dtype, "numpy_dtype") and like.dtype.kind in "biuf":  # nullable
        with suppress(TypeError, ValueError, OverflowError):
            return column.astype(like.dtype)
    return column


def inputs_of(
    X: Data, dtypes: Mapping[str, np.dtype], ends: Iterable[int]
) -> dict[str, Array]:
    """Return rows as the inputs of a graph, whose names and dtypes are known."""
    is_array = not (isinstance(X, Mapping) or hasattr(X, "columns"))
    inputs = as_inputs(
        dict(zip(dtypes, split(X, ends), strict=True)) if is_array else X
    )
    return {
        # Objects that are all missing are taken for strings.
        name: (x if dtype.kind == "O" else np.where(x == "", np.nan, x)).astype(dtype)
        if x.dtype == object
        else x.astype(dtype)
        for (name, dtype), x in zip(dtypes.items(), inputs.values(), strict=True)
    }
