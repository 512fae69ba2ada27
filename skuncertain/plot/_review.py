"""What the displays show of a `SelectiveClassifier`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._model.description import Description
from .._typing import Measure


def is_thresholded(model: Description, measure: Measure) -> bool:
    """Tell whether the model sends rows to review by this resolved measure."""
    return model.is_selective and measure in ("review", model.final.measure_)


def named_thresholds(selective: Any) -> float | dict[str, float]:
    """Return the one threshold, or each under its subgroup and predicted class."""
    threshold = selective.threshold_
    has_groups = isinstance(threshold, Mapping)
    if not has_groups and np.ndim(threshold) == 0:
        return float(threshold)
    groups = threshold if has_groups else {None: threshold}
    named = {}
    for group, values in groups.items():
        if np.ndim(values) == 0:
            named[str(group)] = float(values)
            continue
        prefix = f"{group}, " if has_groups else ""
        for label, value in zip(selective.classes_, values, strict=True):
            named[f"{prefix}predicted {label}"] = float(value)
    return named
