"""Converting the user's X to the containers and dtypes that a module takes."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import islice, product
from typing import Any

import numpy as np
import skorch
import torch
from scipy import sparse
from sklearn.utils import check_array
from skorch.helper import SliceDataset
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..._arrays.containers import column_names, is_dataset, is_missing, unmask
from ..._arrays.datasets import Collate, as_pair
from ..._arrays.rows import sample_rows
from ..._typing import Data, Net
from ..compat import uncompiled
from ..tensors import (
    ARRAYS,
    Batch,
    as_native,
    as_tensor,
    list_tensors,
    map_tensors,
    shareable,
    with_tensors,
)

STRINGS_REMEDY = "Encode strings in a Pipeline, or with from_torch's `preprocess`."


def overrides(net: Net, *methods: str, base: type = skorch.NeuralNet) -> bool:
    """Tell whether a net's class or the net itself replaces any of these methods."""
    return any(
        name in vars(net) or getattr(type(net), name) is not getattr(base, name)
        for name in methods
    )


def batch_size_of(net: Net) -> int:
    """Return the net's batch size for prediction, or 128 if it sets no limit."""
    size = getattr(net, "iterator_valid__batch_size", net.batch_size)
    return size if size and size > 0 else 128


def has_default_batch_size(net: Net) -> bool:
    """Tell whether the user has left the batch size as the net's class has it."""
    return batch_size_of(net) == getattr(net, "_default_batch_size", 128)


def has_stock_collation(net: Net) -> bool:
    return net.iterator_valid is DataLoader and not getattr(
        net, "iterator_valid__collate_fn", None
    )


def has_stock_loading(net: Net) -> bool:
    """Tell whether skorch's own code turns this net's X into batches."""
    return (
        net.dataset is skorch.dataset.Dataset
        and has_stock_collation(net)
        and not overrides(net, "get_dataset", "get_iterator")
    )


def keeps_order(collate: Collate, items: list[Any]) -> bool:
    """Tell whether `collate` keeps the order of rows, by giving it them reversed.

    If the batch looks the same both ways, the order counts as kept.
    """
    forward, backward = (_tensors(collate(rows)) for rows in (items[:], items[::-1]))
    verdicts = []
    for first, second in zip(forward, backward, strict=False):
        axes = [axis for axis, size in enumerate(first.shape) if size == len(items)]
        flips = [first.flip(axis) for axis in axes]
        if flips and not any(torch.equal(first, flipped) for flipped in flips):
            verdicts.append(any(torch.equal(second, flipped) for flipped in flips))
    return any(verdicts) or not verdicts


def _tensors(batch: Batch) -> list[Tensor]:
    inputs, *rest = as_pair(batch)
    return list_tensors([with_tensors(inputs), rest])


def as_arrays(net: Net, X: Any) -> Any:
    """Turn frames, lists and sparse containers into what skorch can load."""
    if type(X) is np.ndarray and X.dtype.kind in "biuf" and X.size > 0:
        return as_native(X)
    if isinstance(X, Mapping):
        return {key: as_arrays(net, value) for key, value in X.items()}
    if sparse.issparse(X):
        return sparse.csr_matrix(X)
    if isinstance(X, Tensor):
        return X.detach()
    X = unmask(X)
    if is_dataset(X) or isinstance(X, SliceDataset):
        return X
    if not has_stock_loading(net):
        return X  # the user's own loading code knows what to do with it
    if hasattr(X, "columns") and _takes_columns(net, column_names(X)):
        return {
            name: as_arrays(net, X[name]).reshape(-1, 1) for name in column_names(X)
        }
    options = {"ensure_2d": False, "allow_nd": True, "ensure_all_finite": False}
    try:
        # Categorical columns arrive as objects.
        if (array := check_array(X, **options)).dtype == object:
            values = [np.nan if is_missing(value) else value for value in array.flat]
            array = check_array(np.reshape(values, array.shape), **options)
        return as_native(array)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The net needs rectangular, numeric X ({error}). {STRINGS_REMEDY} Pass "
            "several inputs as a dict of arrays."
        ) from error


def _takes_columns(net: Net, columns: list[object]) -> bool:
    """Tell whether `forward` has an argument for each column of a frame."""
    module = uncompiled(getattr(net, "module_", net.module))
    if not hasattr(module, "forward") or not all(isinstance(c, str) for c in columns):
        return False
    unbound = [None] if isinstance(module, type) else []
    named = dict.fromkeys(map(str, columns))
    try:
        inspect.signature(module.forward).bind(*unbound, **named)
    except (TypeError, ValueError):
        return False
    return True


def as_arguments(net: Net, inputs: Batch) -> Batch:
    """Take the image out of a dict, such as MONAI's, if `forward` takes no dict."""
    if not isinstance(inputs, Mapping) or (
        overrides(net, "infer") and not hasattr(net, "select")
    ):
        return inputs
    tensors = [key for key, value in inputs.items() if isinstance(value, Tensor)]
    keys = [key for key in tensors if key in ("image", "img")] or tensors
    is_lone = len(keys) == 1 and not any(
        _takes_columns(net, k) for k in (keys, [*inputs])
    )
    return inputs[keys[0]] if is_lone else inputs


def float_dtype(net: Net) -> torch.dtype:
    """Return the dtype that a net computes in."""
    weights = net.module_.parameters() if hasattr(net, "module_") else []
    floats = (weight.dtype for weight in weights if weight.is_floating_point())
    return next(floats, torch.get_default_dtype())


def _dtype_options(tensor: Tensor, real: torch.dtype) -> tuple[torch.dtype, ...]:
    """Return the dtypes that an input may be meant as, the likeliest first.

    Whole numbers may be token ids or plain numbers, whichever type they came in.
    """
    if tensor.is_floating_point():
        return (real, torch.int64) if _is_whole(tensor) else (real,)
    if tensor.dtype == torch.bool:
        return torch.bool, real
    return tuple(dict.fromkeys([tensor.dtype, real, torch.int64]))


def find_dtypes(
    net: Net, inputs: Batch, run: Callable[[Batch], object]
) -> list[torch.dtype]:
    """Return the likeliest dtypes for a batch's tensors with which `run` succeeds."""
    real = float_dtype(net)
    options = [_dtype_options(tensor, real) for tensor in list_tensors(inputs)]
    likeliest, floats = [choices[0] for choices in options], [real] * len(options)
    mixes = [c if c[0] in (real, torch.bool) else (torch.int64, real) for c in options]
    # A module that takes float64 casts it itself, perhaps after centring large values.
    pairs = zip(list_tensors(inputs), likeliest, strict=True)
    given = [t.dtype if t.dtype == torch.float64 else dtype for t, dtype in pairs]
    first = [given] if given != likeliest else []
    for dtypes in [*first, likeliest, floats, *map(list, islice(product(*mixes), 98))]:
        with suppress(Exception):
            run(cast_batch(inputs, dtypes))
            return dtypes
    # None worked. Guess, so that the real run reports the real cause.
    layers = net.module_.modules() if hasattr(net, "module_") else []
    embeds = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in layers)
    return likeliest if embeds else floats


def cast_batch(inputs: Batch, dtypes: list[torch.dtype]) -> Batch:
    """Turn the arrays in `inputs` into tensors, with one dtype for each."""
    remaining = dtypes[::-1]
    return map_tensors(
        lambda array: _cast_tensor(as_tensor(array), remaining.pop()), inputs, ARRAYS
    )


def _cast_tensor(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    needs_whole = tensor.is_floating_point() and not dtype.is_floating_point
    if needs_whole and not _is_whole(tensor):
        raise ValueError(
            "The module takes whole numbers, such as token ids, but X has fractions or "
            "missing values. Replace those that are missing with your padding id."
        )
    return as_tensor(tensor, dtype)


def _is_whole(tensor: Tensor) -> bool:
    return not (tensor.is_meta or tensor.is_sparse or tensor.frac().any())


def cast_whole(net: Net, X: Data, run: Callable[[Batch], object]) -> Data:
    """Cast all of X, for one of the net's own methods. `run` tries out the dtypes."""
    X, real = as_arrays(net, X), float_dtype(net)
    is_stock = has_stock_loading(net) and list_tensors(X, ARRAYS)
    few = with_tensors(sample_rows(X, min(2, batch_size_of(net)))) if is_stock else []
    tensors = list_tensors(few)
    is_wide = any(tensor.dtype == torch.float64 != real for tensor in tensors)
    if not is_wide and all(len(_dtype_options(t, real)) == 1 for t in tensors):
        return map_tensors(lambda array: _cast_floats(array, real), X, ARRAYS)
    dtypes = iter(find_dtypes(net, few, run))
    return map_tensors(lambda array: _with_dtype(array, next(dtypes)), X, ARRAYS)


def _cast_floats(array: Any, real: torch.dtype) -> Any:
    is_tensor = isinstance(array, Tensor)
    is_float = array.is_floating_point() if is_tensor else array.dtype.kind == "f"
    return _with_dtype(array, real) if is_float else array


def _with_dtype(array: Any, dtype: torch.dtype) -> Any:
    """Cast an array, keeping its kind of container where NumPy has the dtype."""
    if isinstance(array, Tensor) or dtype == torch.bfloat16:
        return _cast_tensor(as_tensor(array), dtype)
    numpy_dtype = torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    if array.dtype.kind == "f" and not dtype.is_floating_point:
        values = array.data if sparse.issparse(array) else array
        _cast_tensor(as_tensor(values), dtype)  # this refuses fractions
    if sparse.issparse(array):
        return array.astype(numpy_dtype, copy=False)
    return shareable(array, numpy_dtype)


def check_precision(X: Data, cast: Data) -> None:
    """Refuse a float64 column whose variation is lost in the dtype that a net takes."""
    is_table = isinstance(X, np.ndarray) or hasattr(X, "columns")
    few = np.asarray(sample_rows(X, 100)) if is_table else np.empty(0)
    if few.ndim != 2 or few.dtype != np.float64 or not isinstance(cast, ARRAYS):
        return
    if (real := as_tensor(cast[:1]).dtype).is_floating_point:
        spread, size = np.ptp(few, axis=0), np.abs(few[0])
        is_lost = (spread > 1e-3) & (spread < 8 * torch.finfo(real).eps * size)
        if is_lost.any() and real.itemsize > 2:
            raise ValueError(
                f"Columns {np.flatnonzero(is_lost)[:5].tolist()} of X vary by too "
                f"little for their size: rounding to the net's {real} erases the "
                "differences. Put a StandardScaler before the net."
            )
