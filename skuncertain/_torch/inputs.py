"""From data as people hold it to what a module takes."""

import inspect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import skorch
import torch
from scipy import sparse
from sklearn.utils import check_array
from skorch.helper import SliceDataset
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .._typing import Data, Estimator
from .private import forward, list_tensors, map_tensors, uncompiled
from .rows import count_rows, is_dataset, take_rows

ARRAYS = (np.ndarray, Tensor, sparse.csr_matrix)


def has_stock_loading(net: Estimator) -> bool:
    """Tell whether skorch's own code turns this net's X into batches."""
    return (
        net.dataset is skorch.dataset.Dataset
        and net.iterator_valid is DataLoader
        and "collate_fn" not in net.get_params_for("iterator_valid")
        and type(net).get_dataset is skorch.NeuralNet.get_dataset
        and type(net).get_iterator is skorch.NeuralNet.get_iterator
    )


def as_arrays(net: Estimator, X: Data) -> Data:
    """Turn frames, lists and sparse containers into what skorch can load."""
    if isinstance(X, Mapping):
        return {key: as_arrays(net, value) for key, value in X.items()}
    if sparse.issparse(X):
        return sparse.csr_matrix(X)
    if isinstance(X, Tensor):
        return X.detach()
    if is_dataset(X) or isinstance(X, SliceDataset) or not has_stock_loading(net):
        return X  # the user's own loading code knows what to do with it
    if hasattr(X, "columns") and _takes_columns(net, list(X.columns)):
        return {name: as_arrays(net, X[name]).reshape(-1, 1) for name in X.columns}
    try:
        return check_array(X, ensure_2d=False, allow_nd=True, ensure_all_finite=False)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The net needs rectangular, numeric X ({error}). Encode strings in a "
            "Pipeline before the net, and pass several inputs as a dict of arrays."
        ) from error


def _takes_columns(net: Estimator, columns: list[Any]) -> bool:
    """Tell whether `forward` has an argument for each column of a frame."""
    module = uncompiled(getattr(net, "module_", net.module))
    if not hasattr(module, "forward") or not all(isinstance(c, str) for c in columns):
        return False
    unbound = [None] if isinstance(module, type) else []
    try:
        inspect.signature(module.forward).bind(*unbound, **dict.fromkeys(columns))
    except (TypeError, ValueError):
        return False
    return True


def float_dtype(net: Estimator) -> torch.dtype:
    """Return the dtype that a net computes in."""
    weights = net.module_.parameters() if hasattr(net, "module_") else []
    floats = (weight.dtype for weight in weights if weight.is_floating_point())
    return next(floats, torch.get_default_dtype())


def as_tensor(array: Any, dtype: torch.dtype | None = None) -> Tensor:
    """Return a dense tensor, which may share the array's memory."""
    if sparse.issparse(array):
        array = array.toarray()
    if isinstance(array, np.ndarray):
        array = torch.from_numpy(np.require(array, requirements=["C", "W"]))
    return array.to(dtype or array.dtype)


def cast(inputs: Any, dtypes: list[torch.dtype]) -> Any:
    """Turn the arrays in `inputs` into tensors, with one dtype for each."""
    remaining = iter(dtypes)
    return map_tensors(lambda array: as_tensor(array, next(remaining)), inputs, ARRAYS)


def choose_dtypes(net: Estimator, inputs: Any, n_rows: int) -> list[torch.dtype]:
    """Return the dtype that the module needs for each tensor of a few rows' inputs.

    Floats get the module's dtype. Integers may be token ids or plain numbers, which
    only the module knows, so the first reading that it accepts is taken. `net` must
    be a private copy.
    """
    real = float_dtype(net)
    given = [real if t.is_floating_point() else t.dtype for t in list_tensors(inputs)]
    if set(given) <= {real}:
        return given
    for dtypes in itertools.islice(_readings(given, real), 100):
        try:
            with torch.no_grad():
                forward(net, (cast(inputs, dtypes), None), n_rows)
        except Exception:  # if no reading works, the real run reports why
            continue
        return dtypes
    layers = net.module_.modules() if hasattr(net, "module_") else []
    embeds = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in layers)
    return given if embeds else [real] * len(given)


def _readings(given: list[torch.dtype], real: torch.dtype) -> Iterator[list[Any]]:
    yield given
    yield [real] * len(given)
    options = [[d] if d in (real, torch.bool) else [torch.int64, real] for d in given]
    yield from map(list, itertools.product(*options))


def for_training(net: Estimator, X: Data) -> Data:
    """Cast X as a whole, for skorch's `fit`. `net` must be a private copy."""
    X = as_arrays(net, X)
    real = float_dtype(net)
    if not (has_stock_loading(net) and list_tensors(X, ARRAYS)):
        return map_tensors(lambda a: _cast_floats(a, real), X, ARRAYS)
    n_rows = min(2, count_rows(X))
    few = map_tensors(as_tensor, take_rows(X, slice(n_rows)), ARRAYS)
    dtypes = iter(choose_dtypes(net, few, n_rows))
    return map_tensors(lambda array: _with_dtype(array, next(dtypes)), X, ARRAYS)


def _cast_floats(array: Any, real: torch.dtype) -> Any:
    if isinstance(array, Tensor):
        is_float = array.is_floating_point()
    else:
        is_float = array.dtype.kind == "f"
    return _with_dtype(array, real) if is_float else array


def _with_dtype(array: Any, dtype: torch.dtype) -> Any:
    """Cast an array, keeping its kind of container where NumPy has the dtype."""
    if isinstance(array, Tensor) or dtype == torch.bfloat16:
        return as_tensor(array, dtype)
    numpy_dtype = torch.empty(0, dtype=dtype).numpy().dtype
    if sparse.issparse(array):
        return array.astype(numpy_dtype, copy=False)
    return np.require(array, numpy_dtype, requirements=["C", "W"])
