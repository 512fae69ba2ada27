"""ONNX converters for numeric transformers that skl2onnx gets wrong on some rows."""

from typing import Any

import numpy as np
from sklearn.impute import KNNImputer
from sklearn.preprocessing import MaxAbsScaler, Normalizer, PowerTransformer

from .._compat import rows_and_gaps_of_imputer, scaler_of_power_transformer
from ._categories import find_missing, indicate
from ._columns import Columns, columns_of, join
from ._graph import Graph

_ZERO, _ONE = np.array(0.0), np.array(1.0)


def scale_to_range(graph: Graph, scaler: Any, table: Columns) -> Columns:
    """Convert a `MinMaxScaler` or a `MaxAbsScaler`."""
    x, limits = join(graph, table), getattr(scaler, "feature_range", (-1, 1))
    if type(scaler) is MaxAbsScaler:
        x = graph.add("Div", x, scaler.scale_.astype(float))
    else:
        x = graph.add("Mul", x, scaler.scale_.astype(float))
        x = graph.add("Add", x, scaler.min_.astype(float))
    if getattr(scaler, "clip", False):
        x = graph.add("Clip", x, *(np.array(limit, float) for limit in limits))
    return columns_of(x, len(table))


def normalize(graph: Graph, step: Normalizer, table: Columns) -> Columns:
    add, x = graph.add, join(graph, table)
    reduce = {"l1": "ReduceL1", "l2": "ReduceL2", "max": "ReduceMax"}[step.norm]
    norms = add(reduce, add("Abs", x) if step.norm == "max" else x, np.array([1]))
    norms = add("Where", add("Less", norms, np.array(2e-15)), _ONE, norms)
    return columns_of(add("Div", x, norms), len(table))


def power(graph: Graph, step: PowerTransformer, table: Columns) -> Columns:
    """Convert a `PowerTransformer`.

    Yeo-Johnson is computed as Box-Cox of 1 + |x|, times the sign of x. The power is
    lambda where x >= 0, and 2 - lambda elsewhere.
    """
    add, x, powers = graph.add, join(graph, table), step.lambdas_.astype(float)

    def away_from_zero(powers: Any) -> Any:  # the limit at 0 is a logarithm
        return np.where(abs(powers) < 1e-8, 1e-8, powers)

    base, exponent = x, away_from_zero(powers)
    divisor = exponent
    if step.method == "yeo-johnson":
        is_negative, mirrored = add("Less", x, _ZERO), away_from_zero(2 - powers)
        base = add("Add", add("Abs", x), _ONE)
        divisor = add("Where", is_negative, -mirrored, exponent)
        exponent = add("Where", is_negative, mirrored, exponent)
    x = add("Div", add("Sub", add("Pow", base, exponent), _ONE), divisor)
    if step.lambdas_.dtype == np.float32:  # overflow where float32 does in Python
        x = graph.cast(graph.cast(x, np.float32), float)
    if step.standardize:
        graph.void(add("IsInf", x))
        scaler = scaler_of_power_transformer(step)
        x = add("Div", add("Sub", x, scaler.mean_), scaler.scale_)
    return columns_of(x, len(table))


def impute_by_neighbours(graph: Graph, step: KNNImputer, table: Columns) -> Columns:
    if step.metric != "nan_euclidean" or callable(step.weights):
        raise TypeError("its metric and weights must not be functions.")
    add, x, last = graph.add, join(graph, table), np.array([-1])
    is_gap = find_missing(graph, table, step.missing_values)
    rows, gaps = rows_and_gaps_of_imputer(step)
    has = ~gaps
    known = np.where(has, rows, 0).astype(float)
    means = known.sum(axis=0) / has.sum(axis=0).clip(min=1)
    centred = (known - means) * has

    # The mean squared difference from each training row, over the columns that both
    # rows have. It is infinite if there are none.
    present = graph.cast(add("Not", is_gap), float)
    given = add("Where", is_gap, _ZERO, add("Sub", x, means))
    terms = add("Concat", add("Mul", given, given), given, present, axis=1)
    sums = add("MatMul", terms, np.hstack([has, -2 * centred, centred**2]).T)
    counts = add("MatMul", present, has.T.astype(float))
    squares = add("Div", add("Max", sums, np.array(1e-200)), counts)

    result = []
    for i, donors in enumerate(map(np.flatnonzero, has.T)):
        if not donors.size:  # it was empty in fit
            zeros = add("MatMul", present, np.zeros((len(table), 1)))
            result += columns_of(zeros, 1) if step.keep_empty_features else []
            continue
        own, k = (
            add("Gather", squares, donors, axis=1),
            min(step.n_neighbors, len(donors)),
        )
        nearest = graph.top_k(own, k)
        weights = add(
            "Pow", add("GatherElements", own, nearest, axis=1), np.array(-0.5)
        )
        weights = weights if step.weights == "distance" else add("Sign", weights)
        values = add("Mul", weights, add("Gather", known[donors, i], nearest))
        fill = add(
            "Div", add("ReduceSum", values, last), add("ReduceSum", weights, last)
        )
        fill = add("Where", add("IsNaN", fill), np.array(means[i]), fill)
        is_own_gap = add("Gather", is_gap, np.array([i]), axis=1)
        result += columns_of(add("Where", is_own_gap, fill, join(graph, [table[i]])), 1)
    return result + indicate(graph, step, table)
