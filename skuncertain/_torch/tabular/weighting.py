"""Class weights, and tables in which rows repeat."""

from collections.abc import Mapping

import numpy as np

from ..._arrays.labels import columns_named
from ..._typing import Array
from .folds import MIN_FOLDS
from .schema import ParsedTable


def class_factors(by_class: object, labels: Array, totals: Array) -> Array:
    """Return each class's factor under `class_weight`, given its total weight."""
    if isinstance(by_class, Mapping):
        factors = np.ones(len(labels))
        factors[columns_named(by_class, labels, "class_weight")] = [*by_class.values()]
        if not np.all((factors >= 0) & (factors < np.inf)):
            raise ValueError("class_weight must hold finite numbers, none below 0.")
    elif by_class is None:
        factors = np.ones(len(labels))
    elif isinstance(by_class, str) and by_class == "balanced":
        factors = 1 / np.where(totals > 0, totals, 1)
    else:
        raise ValueError(
            f"class_weight must be a dict, 'balanced' or None; got {by_class!r}."
        )
    if np.count_nonzero(totals * factors) < 2:
        raise ValueError(
            "Only one class has rows with a weight above zero; a classifier needs "
            "two or more. Check y, sample_weight and class_weight."
        )
    return factors


def count_copies(cells: ParsedTable, target: Array, weights: Array) -> Array | None:
    """Return how many copies to make of each row, if the table is aggregated.

    In an aggregated table, rows with equal features always have different labels. A
    member would train on one label and be validated on another. Copying a row spreads
    its weight over the folds, which prevents that.
    """
    keys = [hash((row.tobytes(), *words)) for row, words in zip(*cells, strict=True)]
    distinct, ids = np.unique(keys, return_inverse=True)
    pairs = np.unique(np.c_[ids, target], axis=0)
    if len(pairs) == len(target) and len(distinct) < 0.9 * len(target):
        return np.rint(weights / weights.min()).clip(max=MIN_FOLDS).astype(int)
    return None
