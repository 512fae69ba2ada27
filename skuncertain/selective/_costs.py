"""What each decision costs."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from .._arrays.labels import preview
from .._typing import Array, Data


def column_of(label: Any, classes: Array, name: str) -> int:
    """Return the position of a label that the parameter `name` mentions."""
    if label not in (labels := classes.tolist()):
        raise ValueError(
            f"{name} names the label {label!r}, but the classes are {preview(classes)}."
        )
    return labels.index(label)


def cost_matrix(costs: Data, classes: Array) -> Array:
    """Return a row of costs for each true class, with a column for each decision."""
    shape = len(classes), len(classes)
    if isinstance(costs, Mapping):
        matrix = 1 - np.eye(len(classes))
        for pair, cost in costs.items():
            is_pair = isinstance(pair, tuple) and len(pair) == 2
            if not (is_pair and isinstance(cost, Real)):
                raise ValueError(
                    "costs must map (true label, predicted label) to a number; got "
                    f"{pair!r}: {cost!r}."
                )
            matrix[tuple(column_of(label, classes, "costs") for label in pair)] = cost
    else:
        matrix = _as_numbers(costs, classes)
    if matrix.shape != shape or not np.isfinite(matrix).all():
        raise ValueError(
            f"costs must be finite numbers in a {shape[0]} x {shape[1]} array, by true "
            f"and predicted class in the order {preview(classes)}, or a dict such as "
            f"{{(true, predicted): cost}}; got {costs!r}."
        )
    right = matrix.diagonal()[:, None]
    if (matrix < right).any() or not (matrix > right).any():
        raise ValueError(
            "costs must make no error cheaper than the right label, and some error "
            "dearer. Write a gain as a negative cost."
        )
    return matrix


def _as_numbers(costs: Data, classes: Array) -> Array:
    labels = classes.tolist()
    is_frame = hasattr(costs, "loc") and hasattr(costs, "columns")
    if is_frame and set(costs.index) == set(costs.columns) == set(labels):
        costs = costs.reindex(index=labels, columns=labels)  # a frame names its order
    try:
        return np.array(costs, dtype=float)
    except (TypeError, ValueError):
        return np.empty(0)
