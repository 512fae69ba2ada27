"""Recognising the containers of libraries that we need not import."""

import sys
from typing import Any

import array_api_compat.numpy
import numpy as np

from .._typing import Data


def is_instance(value: object, module: str, name: str) -> bool:
    """Like `isinstance`, but without importing the module that defines the class."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_tensor(X: Data) -> bool:
    return is_instance(X, "torch", "Tensor")


def namespace(array: Data) -> Any:
    """Return the array API's functions for a tensor, or else for NumPy's arrays."""
    is_numpy = type(array) is np.ndarray or not is_tensor(array)
    return (
        array_api_compat.numpy if is_numpy else array_api_compat.array_namespace(array)
    )


def is_dataset(X: Data) -> bool:
    return is_instance(X, "torch.utils.data", "Dataset")


def is_missing(value: object) -> bool:
    is_nan = isinstance(value, float | np.floating | np.datetime64) and value != value
    return is_nan or value is None or type(value).__name__ in ("NAType", "NaTType")


def column_names(X: Data) -> list[Any]:
    """Return the names of a frame's columns, and none for any other container."""
    is_arrow = type(X).__module__ == "pyarrow.lib"  # its `columns` are the values
    return list(getattr(X, "column_names" if is_arrow else "columns", ()))


def unmask(X: Data) -> Data:
    """Replace a masked array's hidden values with NaN or None, so they stay missing."""
    if not np.ma.isMaskedArray(X):
        return X
    if not np.ma.is_masked(X):
        return X.data
    return np.where(X.mask, np.nan if X.dtype.kind in "biuf" else None, X.data)  # type: ignore[arg-type]


def to_host(X: Any) -> Any:
    """Turn a tensor or a masked array into a plain array, and leave the rest."""
    if not is_tensor(X):
        return unmask(X)
    X = X.detach().cpu()
    is_narrow = X.is_floating_point() and X.element_size() < 4  # NumPy lacks bfloat16
    return (X.float() if is_narrow else X).numpy()


def pad_to(array: Any, shape: Any, fill: Any = 0) -> Any:
    """Extend each axis but the first, at its end, to at least these sizes."""
    extra = np.subtract(shape[1:], array.shape[1:]).clip(min=0)
    if not extra.any():
        return array
    return np.pad(array, [(0, 0), *((0, n) for n in extra)], constant_values=fill)


def stack_rows(rows: list[Any], fill: int) -> Any:
    """Stack arrays, and pad those that are smaller than the others."""
    if len(shapes := {row.shape for row in rows}) == 1:
        return np.array(rows)
    dtype = np.result_type(np.int8, *{row.dtype for row in rows})
    shape = 1, *np.max([*shapes], axis=0)
    return np.vstack([pad_to(row.astype(dtype)[None], shape, fill) for row in rows])
