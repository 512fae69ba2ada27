"""Checks of the arguments that several modules take."""

import importlib
from collections.abc import Collection
from numbers import Real
from types import ModuleType
from typing import Any

import numpy as np
from sklearn.utils import check_array

from .._typing import Array, Data
from .containers import is_missing, to_host

# A saved model holds no value, and no mean, that comes from fewer rows than this.
FEWEST_STORED = 5


def check_option(value: object, name: str, options: Collection[str]) -> None:
    """Raise unless `value` is one of `options`."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {list(options)}; got {value!r}.")


def check_patterns(value: object, name: str) -> tuple[str, ...]:
    """Return one pattern or several as a tuple."""
    patterns: Any = [value] if isinstance(value, str) else value
    is_list = isinstance(patterns, list | tuple) and len(patterns) > 0
    if not (is_list and all(isinstance(p, str) for p in patterns)):
        raise TypeError(
            f"{name} must be names or glob patterns, as in the module's "
            f"named_modules(); got {value!r}."
        )
    return tuple(patterns)


def check_fraction(value: float, name: str) -> None:
    """Raise unless `value` lies strictly between 0 and 1."""
    if not (isinstance(value, Real) and 0 < float(value) < 1):
        raise ValueError(f"{name} must be between 0 and 1, exclusive; got {value!r}.")


def check_weights(sample_weight: Data | None, n_rows: int) -> Array:
    """Return one float64 weight a row; `None` gives ones."""
    if sample_weight is None:
        return np.broadcast_to(1.0, n_rows)
    weights = check_array(
        to_host(sample_weight),
        ensure_2d=False,
        dtype=np.float64,
        input_name="sample_weight",
    )
    if weights.shape != (n_rows,):
        raise ValueError(
            f"sample_weight has shape {weights.shape}; expected ({n_rows},), one "
            "weight a row."
        )
    if weights.min() < 0:
        raise ValueError("sample_weight has negative values; weights must be >= 0.")
    if not weights.any():
        raise ValueError("Every sample_weight is zero; at least one must be positive.")
    return weights


def count_effective_rows(weights: Array) -> float:
    """Return how many rows of equal weight would show as much, by Kish's formula."""
    return 1 / float(np.square(weights / weights.sum()).sum())


def count_fitted_rows(weights: Array) -> float:
    """Return the number of rows that a fit sets against its prior or its penalty.

    Small whole numbers stand for repeated rows, as in scikit-learn. Other weights, such
    as a survey's, add no evidence whatever their scale.
    """
    are_repeats = weights.mean() <= 10 and (weights == np.rint(weights)).all()
    return float(weights.sum()) if are_repeats else count_effective_rows(weights)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def import_optional(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This feature needs {module.partition('.')[0]}. Install skuncertain with "
            f"its '{extra}' extra: skuncertain[{extra}]."
        ) from error


def check_groups(groups: Data, n_rows: int) -> Array:
    """Return each row's group, in an array whose values can be sorted."""
    given = groups.to_list() if hasattr(groups, "to_list") else to_host(groups)
    values = np.asarray(given)
    if values.shape not in [(n_rows,), (n_rows, 1)]:
        raise ValueError(
            f"groups must have one value for each of the {n_rows} rows; got shape "
            f"{values.shape}."
        )
    # NumPy reads a NaN among strings as "nan".
    cells = np.asarray(given, object).flat if values.dtype.kind in "fOUM" else ()
    if any(map(is_missing, set(cells))):
        raise ValueError(
            "groups has missing values. Give each of those rows a group of its own, or "
            "the one that it belongs to."
        )
    is_mixed = values.dtype == object and len(set(map(type, values.flat))) > 1
    return values.ravel().astype(str) if is_mixed else values.ravel()
