"""Imputers and encoders in ONNX.

skl2onnx's converters mishandle missing values and unknown categories, and lose
precision. Here an encoder becomes a lookup table, which is filled by running the fitted
encoder on each of its categories.
"""

import copy
from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np
from onnx import numpy_helper
from scipy import sparse
from sklearn import config_context
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder

from .._arrays.containers import is_missing
from .._arrays.values import MISSING_WORDS
from .._typing import Array
from ._columns import Column, Columns, columns_of, join
from ._graph import Graph


def impute(
    graph: Graph, imputer: SimpleImputer, table: Columns, is_polars: bool = False
) -> Columns:
    missing, fills = imputer.missing_values, imputer.statistics_
    # A column that was empty in fit has no fill, and is dropped.
    keeps_empty = imputer.keep_empty_features
    kept = {
        i: c for i, c in enumerate(table) if keeps_empty or not is_missing(fills[i])
    }
    numbers = {}
    for i, column in kept.items():
        if column.is_text and is_polars and isinstance(missing, float):
            continue  # polars' missing strings are None, which is not NaN
        if column.is_text:
            kept[i] = column._replace(imputed=(*column.imputed, (missing, fills[i])))
        elif column.dtype.kind == "f" or not is_missing(missing):
            numbers[i] = column
    if columns := list(numbers.values()):
        values = fills[list(numbers)].astype(float)
        are_ids = all(c.dtype == np.int64 for c in columns) and not (values % 1).any()
        values = fills[list(numbers)].astype(np.int64) if are_ids else values
        is_gap = find_missing(graph, columns, missing)
        filled = graph.add("Where", is_gap, values, join(graph, columns, values.dtype))
        kept |= zip(
            numbers, columns_of(filled, len(columns), values.dtype), strict=True
        )
    return [*kept.values(), *indicate(graph, imputer, table)]


def indicate(graph: Graph, imputer: Any, table: Columns) -> list[Column]:
    """Return the columns in which an imputer marks what was missing."""
    if not (imputer.add_indicator and (marked := imputer.indicator_.features_).size):
        return []
    is_gap = find_missing(graph, [table[i] for i in marked], imputer.missing_values)
    return columns_of(is_gap, len(marked), bool)


def find_missing(graph: Graph, table: Columns, missing: Any) -> str:
    if is_missing(missing):
        return graph.add("IsNaN", join(graph, table))
    # NumPy compares float32 with the nearest float32.
    held = [c.dtype.type(missing) if c.dtype.kind == "f" else missing for c in table]
    return graph.add("Equal", join(graph, table), np.array(held, float))


def encode(graph: Graph, encoder: Any, table: Columns) -> Columns:
    """Convert a `OneHotEncoder`, an `OrdinalEncoder` or a `TargetEncoder`."""
    encoder, result = copy.deepcopy(encoder), []
    vars(encoder).pop("feature_names_in_", None)
    encoder.set_output(transform="default")
    if is_one_hot := isinstance(encoder, OneHotEncoder):
        encoder.set_params(sparse_output=True, feature_name_combiner=lambda f, _: f)
    owners = np.array(
        [name.partition("_")[0] for name in encoder.get_feature_names_out()]
    )
    categories = encoder.categories_
    encoder.categories_ = [c.astype(object) for c in categories]  # ids stay exact
    for position, column in enumerate(table):
        is_own, known = owners == f"x{position}", categories[position]
        codes = _codes(encoder, position)[:, np.flatnonzero(is_own)]
        index = _look_up(graph, column, known)
        if not is_own.any():  # its only category was dropped
            graph.void(graph.add("Equal", index, np.array(codes.shape[0])))
            continue
        note = f"met an unknown category in {column.value}"
        width = int(is_own.sum())
        if is_one_hot:  # store the position of the 1, which is far smaller than the row
            ones = codes @ np.arange(1, width + 1) - 1
            found = graph.add("Gather", ones.astype(np.int64), index, note=note)
            found = graph.add("Equal", found, np.arange(width, dtype=np.int64))
            result += columns_of(found, width, bool)
        else:
            found = graph.add("Gather", codes.astype(float), index, note=note)
            result += columns_of(graph.add("Flatten", found), width)
    return result


def _codes(encoder: Any, position: int) -> Any:
    """Encode each category of a column, and then an unknown one if that is allowed."""
    known = encoder.categories_[position]
    present = [value for value in known.tolist() if not is_missing(value)]
    if any(isinstance(value, str) for value in present):
        unknown: Any = max(present, key=len) + "?"
    else:
        unknown = 2 * max(map(abs, present), default=0) + 2

    def transform(values: list[Any]) -> Any:
        firsts = [categories[0] for categories in encoder.categories_]
        rows = np.array([firsts] * len(values), object)
        rows[:, position] = values
        with config_context(assume_finite=True):
            codes = encoder.transform(rows)
        return sparse.csc_matrix(codes) if sparse.issparse(codes) else codes

    with suppress(ValueError):
        return transform([*known.tolist(), unknown])
    return transform(known.tolist())


def check_missing_words(codes: dict[Any, int], missing: int) -> None:
    """Refuse a category that is spelt as a missing value reaches the graph."""
    for word in ("", "nan"):  # ONNX Runtime turns NaN into the second
        if codes.get(word, missing) != missing:
            raise TypeError(
                f"a column has the category {word!r}, which ONNX cannot tell from a "
                "missing value. Rename it, or make it missing, and fit again."
            )


def _look_up(graph: Graph, column: Column, categories: Array) -> str:
    """Return each value's position in `categories`, or `len(categories)` if unknown."""
    positions = {c: i for i, c in enumerate(categories.tolist()) if not is_missing(c)}
    gaps = [i for i, category in enumerate(categories) if is_missing(category)]
    if any(isinstance(key, str) != column.is_text for key in positions):
        raise TypeError("its categories must be strings or numbers, like their column.")
    unknown = len(categories)
    if column.is_text:
        gap = gaps[-1] if gaps else unknown
        for missing, fill in reversed(column.imputed):
            if not is_missing(missing):
                positions[missing] = positions.get(fill, unknown)
            elif not gaps:  # otherwise missing values survived the imputer in fit
                gap = positions.get(fill, unknown)
        positions = dict.fromkeys(MISSING_WORDS, gap) | positions
        fills_gaps = any(is_missing(missing) for missing, _ in column.imputed)
        if gaps or fills_gaps or positions[""] != gap:
            check_missing_words(positions, gap)
        dtype: Any = object
    elif column.dtype.kind in "iu" and all(isinstance(k, Integral) for k in positions):
        # Wrap unsigned ids above 2**63 around, as ONNX's Cast to int64 does.
        positions = {(int(k) + 2**63) % 2**64 - 2**63: i for k, i in positions.items()}
        dtype = np.int64
    else:
        positions, dtype = positions | {np.nan: gaps[-1] if gaps else unknown}, float
    tensors = {
        "keys_tensor": np.array(list(positions), dtype),
        "values_tensor": np.array(list(positions.values()), np.int64),
        "default_tensor": np.array([unknown], np.int64),
    }
    attributes: dict[str, Any] = {
        name: numpy_helper.from_array(values) for name, values in tensors.items()
    }
    values = join(graph, [column], dtype)
    return graph.add("LabelEncoder", values, domain="ai.onnx.ml", **attributes)
