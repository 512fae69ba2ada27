"""scikit-learn's transformers in ONNX.

Pipelines and column transformers are unpacked here, because skl2onnx casts joined
columns to the dtype of the first. Each step is checked on its own example rows, so that
an error can name the step that failed.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MaxAbsScaler,
    MinMaxScaler,
    Normalizer,
    OneHotEncoder,
    OrdinalEncoder,
    PowerTransformer,
    TargetEncoder,
)
from sklearn.utils import _safe_indexing

from .._arrays.containers import column_names, is_instance
from .._arrays.validation import first_line, import_optional
from .._steps.subgroups import SubgroupEncoder
from .._torch.tabular.encoder import CategoryEncoder
from .._typing import Array, Data
from ._categories import encode, impute
from ._checked_transformer import CheckedTransformer, Converter
from ._columns import Columns, columns_of, join
from ._graph import OPSETS, Graph
from ._numbers import impute_by_neighbours, normalize, power, scale_to_range
from ._tabular import encode_subgroups, encode_table

_CONVERTERS: dict[type, Converter] = {
    CategoryEncoder: encode_table,
    KNNImputer: impute_by_neighbours,
    MaxAbsScaler: scale_to_range,
    MinMaxScaler: scale_to_range,
    Normalizer: normalize,
    OneHotEncoder: encode,
    OrdinalEncoder: encode,
    PowerTransformer: power,
    SimpleImputer: impute,
    TargetEncoder: encode,
}
Branch = tuple[str, Any, Columns, Data]  # a name, a step, its columns and its rows


def transform(graph: Graph, step: Any, table: Columns, X: Data) -> Columns:
    """Add a fitted step that receives `table`, of which X is an example."""
    kind = type(step)
    if step in (None, "passthrough") or (kind is FunctionTransformer and not step.func):
        return table
    if kind is FrozenEstimator:
        return transform(graph, step.estimator, table, X)
    if kind is Pipeline:
        for _, part in step.steps:
            table = transform(graph, part, table, X)
            X = X if part in (None, "passthrough") else part.transform(X)
        return table
    if kind is ColumnTransformer:
        return _side_by_side(graph, step, _iter_branches(step, table, X))
    if kind is FeatureUnion:
        branches = ((name, part, table, X) for name, part in step.transformer_list)
        return _side_by_side(graph, step, branches)
    try:
        graph.sentinels.append(getattr(step, "missing_values", None))
        if kind is SimpleImputer and is_instance(X, "polars", "DataFrame"):
            return CheckedTransformer(step, table, X).add(
                graph, partial(impute, is_polars=True)
            )
        if kind is SubgroupEncoder:
            convert = partial(encode_subgroups, step.position_in(X))
            return CheckedTransformer(step, table, X).add(graph, convert)
        if kind in _CONVERTERS:
            return CheckedTransformer(step, table, X).add(graph, _CONVERTERS[kind])
        return _through_skl2onnx(graph, step, table, X)
    except (TypeError, ValueError) as error:
        refusal = TypeError if isinstance(error, TypeError) else ValueError
        raise refusal(f"Cannot export the step {kind.__name__}: {error}") from error


def _side_by_side(graph: Graph, union: Any, branches: Iterable[Branch]) -> Columns:
    result: list[Any] = []
    for name, step, table, X in branches:
        if step == "drop" or not table:
            continue
        table = transform(graph, step, table, X)
        if (weight := (union.transformer_weights or {}).get(name)) is not None:
            weighted = graph.add("Mul", join(graph, table), np.array(weight, float))
            table = columns_of(weighted, len(table))
        result += table
    return result


def _iter_branches(
    step: ColumnTransformer, table: Columns, X: Data
) -> Iterator[Branch]:
    names = column_names(X)
    fitted = list(getattr(step, "feature_names_in_", ()))
    for name, part, key in step.transformers_:
        if part == "drop":
            continue
        positions = _positions(key, fitted or names, step.n_features_in_)
        if names and fitted:  # X may have its columns in another order
            positions = [names.index(fitted[i]) for i in positions]
        if positions:
            rows = _safe_indexing(X, positions, axis=1)
            yield name, part, [table[i] for i in positions], rows


def _positions(key: Any, names: list[str], width: int) -> list[int]:
    """Return the positions of the columns that a `ColumnTransformer`'s key selects."""
    if isinstance(key, slice):
        start = names.index(key.start) if isinstance(key.start, str) else key.start
        stop = names.index(key.stop) + 1 if isinstance(key.stop, str) else key.stop
        return list(range(width)[start : stop : key.step])
    keys = np.atleast_1d(key).tolist()
    if all(isinstance(item, str) for item in keys):
        return list(map(names.index, keys))
    return np.arange(width)[keys].tolist()


def _through_skl2onnx(graph: Graph, step: Any, table: Columns, X: Data) -> Columns:
    """Convert a step in float64 or, if its converter cannot do that, in float32."""
    skl2onnx = import_optional("skl2onnx", extra="onnx")
    join(Graph(), table)  # this refuses strings
    checked, width = CheckedTransformer(step, table, X), step.transform(X).shape[1]

    def convert(dtype: type, graph: Graph, step: Any, table: Columns) -> Columns:
        example: Array = np.zeros((1, len(table)), dtype)
        opsets = OPSETS | {"ai.onnx.ml": 3}
        model = skl2onnx.to_onnx(step, example, target_opset=opsets)
        # A clusterer gives its labels first.
        result = graph.include(model, [graph.cast(join(graph, table), dtype)])[-1]
        return columns_of(graph.cast(result, float), width)

    for dtype in (np.float64, np.float32):
        try:
            return checked.add(graph, partial(convert, dtype))
        except Exception as error:
            failure = error
    raise TypeError(f"skl2onnx cannot convert it: {first_line(failure)}") from failure
