"""Adding a transformer to an ONNX graph, after checking that its conversion agrees."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from scipy import sparse

from .._arrays.rows import sample_rows
from .._typing import Array, Data
from ._columns import Columns, columns_of, join
from ._graph import Graph, load
from ._probes import (
    FAR,
    INFINITE,
    MISSING,
    NEGATIVE,
    ZERO,
    Probes,
    inputs_of,
    row_results,
)

Converter = Callable[[Graph, Any, Columns], Columns]

_MAX_COLUMNS = 32
# The ONNX operator that detects each kind of value that a transformer may refuse.
_TESTS: dict[str, tuple[Any, ...]] = {
    MISSING: ("IsNaN",),
    INFINITE[0]: ("IsInf",),
    NEGATIVE: ("Less", np.array(0.0)),
    ZERO: ("Equal", np.array(0.0)),
}


class CheckedTransformer:
    """A fitted transformer, its input `table`, and its results on unusual rows."""

    def __init__(self, step: Any, table: Columns, X: Data) -> None:
        self._step, self._table, self._X = step, table, sample_rows(X, 1000)
        is_frame = hasattr(X, "columns")
        runs = itertools.groupby(
            enumerate(table), lambda item: (item[0] * is_frame, item[1].dtype)
        )
        dtypes, widths = zip(*((k[1], len(list(run))) for k, run in runs), strict=True)
        named = {f"x{i}": dtype for i, dtype in enumerate(dtypes)}
        self._inputs = inputs_of(self._X, named, np.cumsum(widths)[:-1])
        sentinels = [getattr(step, "missing_values", None), *_next_ids(step)]
        self._probes = Probes(self._X, self._inputs, sentinels, _MAX_COLUMNS)
        # An earlier step, such as an imputer, may let no such value through.
        absent = set.intersection(*(set(column.absent) for column in table))
        self._rows = {
            k: self._probes.rows(k) for k in self._probes.kinds if k not in absent
        }
        self._expected = {
            k: row_results(self._python, x) for k, x in self._rows.items()
        }

    def add(self, graph: Graph, convert: Converter) -> Columns:
        """Check a conversion, and then add it."""
        trial = Graph()
        table = [
            column
            for name, x in self._inputs.items()
            for column in columns_of(trial.input(name, x), x.shape[1], x.dtype)
        ]
        result = self._add(trial, convert, table)
        if any(column.is_text for column in result):  # checked later, with the model
            return self._add(graph, convert, self._table)
        self._check(trial, result)
        seen = [x for each in self._expected.values() for x in each if x is not None]
        absent = () if np.isnan(seen).any() else (MISSING,)
        absent += () if np.isinf(seen).any() else INFINITE  # type: ignore[assignment]
        result = self._add(graph, convert, self._table)
        return [column._replace(absent=absent) for column in result]

    def _python(self, X: Data) -> Array:
        X = self._step.transform(X)
        if sparse.issparse(X):
            X = X.toarray()
        elif hasattr(X, "iloc"):  # pd.NA is not a float
            X = X.to_numpy(float, na_value=np.nan)
        return np.asarray(X, float)

    def _add(self, graph: Graph, convert: Converter, table: Columns) -> Columns:
        """Convert the step, and give no prediction to rows on which Python raises."""
        # Skip the columns of an encoder that refuses every unknown value, because its
        # ONNX lookup already fails on those.
        closed = self._refusing(FAR)
        for kind, (operator, *limit) in _TESTS.items():
            refusing = sorted(self._refusing(kind) - closed)
            columns = [table[i] for i in refusing if not table[i].is_text]
            if columns := [c for c in columns if limit or c.dtype.kind == "f"]:
                graph.void(graph.add(operator, join(graph, columns), *limit))
        return convert(graph, self._step, table)

    def _refusing(self, kind: str) -> set[int]:
        """Return the columns in which the step refuses a kind of value."""
        tried = self._probes.columns.tolist()
        found = zip(tried, self._expected.get(kind, ()), strict=False)
        refusing = {column for column, answer in found if answer is None}
        others = [self._table[i].dtype.kind for i in set(tried) - refusing]
        # Assume that the columns that were not probed refuse the value too.
        if refusing and (kind in INFINITE or "f" not in others):
            return refusing | set(range(len(self._table))).difference(tried)
        return refusing

    def _check(self, trial: Graph, result: Columns) -> None:
        expected = self._python(self._X)
        trial.output("result", join(trial, result), expected)
        if is_void := trial.is_void():
            trial.output("is_void", is_void, np.empty((0, 1), bool))
        run = load(trial.model.SerializeToString())

        def export(inputs: dict[str, Array]) -> Any:
            found = run(inputs)
            is_void = found.get("is_void", np.zeros(len(found["result"])))
            pairs = zip(found["result"], is_void, strict=True)
            return [None if void else row for row, void in pairs]

        found = run(self._inputs)["result"]
        scale = np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).max()
        if found.shape != expected.shape or not np.allclose(
            found, expected, 0, 1e-4 * scale, equal_nan=True
        ):
            raise ValueError(
                "its ONNX version differs from the step's own result on X."
            )
        for kind, rows in self._rows.items():
            self._probes.compare(
                kind,
                self._python,
                self._expected[kind],
                row_results(export, self._probes.as_inputs(rows)),
                lambda sizes: 1e-4 * max(scale, sizes.max()) + 1e-7,
            )


def _next_ids(step: Any) -> Iterable[int]:
    """Yield each column's largest id and its neighbour, if float64 would merge them."""
    for categories in getattr(step, "categories_", ()):
        ids = [value for value in categories.tolist() if isinstance(value, int)]
        if abs(largest := max(ids, key=abs, default=0)) >= 2**53:
            yield from (largest, largest ^ 1)
