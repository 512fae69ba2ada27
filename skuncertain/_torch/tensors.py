"""Tensors in nested containers, and the operators that act on them."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from .compat import Operator, default_arguments, written_arguments

Batch: TypeAlias = Any  # whatever a net's loader yields

ARRAYS = (np.ndarray, Tensor, sparse.csr_matrix)


def map_tensors(func: Callable[[Any], Any], value: Any, kind: Any = Tensor) -> Any:
    """Apply `func` to each instance of `kind` in nested lists, tuples and dicts."""
    if isinstance(value, kind):
        return func(value)
    if isinstance(value, list | tuple):
        items = [map_tensors(func, item, kind) for item in value]
        if hasattr(value, "_fields"):
            return type(value)(*items)
        return items if isinstance(value, list) else tuple(items)
    if value is not None and isinstance(value, Mapping):  # testing for Mapping is slow
        return {key: map_tensors(func, item, kind) for key, item in value.items()}
    return value


def list_tensors(value: object, kind: Any = Tensor) -> list[Any]:
    """Return each instance of `kind` in nested lists, tuples and dicts."""
    if isinstance(value, kind):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    if not isinstance(value, list | tuple):
        return []
    return [found for item in value for found in list_tensors(item, kind)]


def as_tensor(array: Any, dtype: torch.dtype | None = None) -> Tensor:
    """Return a dense tensor, which may share the array's memory."""
    if not isinstance(array, Tensor):
        dense = array if isinstance(array, np.ndarray) else array.toarray()
        array = torch.from_numpy(shareable(dense))
    return array if dtype in (None, array.dtype) else array.to(dtype)


def with_tensors(inputs: Batch) -> Batch:
    """Turn each array into a tensor, as skorch does before it calls a module."""
    return map_tensors(as_tensor, inputs, ARRAYS)


def shareable(array: np.ndarray, dtype: Any = None) -> np.ndarray:
    """Return the array, or a copy if torch could not share its memory."""
    array = as_native(np.asarray(array, dtype, order="C"))
    # torch refuses negative strides, which even a contiguous array of one row can have.
    is_reversed = min(array.strides, default=0) < 0
    return array.copy() if is_reversed or not array.flags.writeable else array


def as_native(array: np.ndarray) -> np.ndarray:
    """Return the array in a byte order and a precision that torch has."""
    kind = np.float64 if array.dtype.type is np.longdouble else array.dtype.type
    return array.astype(kind, copy=False)


def new_empty(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Like `Tensor.new_empty`, but faster to fill, since NumPy asks for huge pages."""
    if like.is_cpu and like.dtype == torch.float32:
        return torch.from_numpy(np.empty(shape, np.float32))
    return like.new_empty(shape)


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def memory_of(tensor: Tensor) -> int:
    """Return an id for a tensor's memory, which is the same for all of its views."""
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    address = is_plain and is_dense(tensor) and tensor.untyped_storage().data_ptr()
    return address or id(tensor)


def agree(first: Tensor, second: Tensor, tolerance: float = 1e-5) -> bool:
    """Tell whether two outputs differ by no more than rounding error."""
    tolerance = max(tolerance, 8 * torch.finfo(first.dtype).eps)
    largest = float(second.nan_to_num(0, 0, 0).abs().max())
    return first.shape == second.shape and torch.allclose(
        first, second.to(first.dtype), 0, tolerance * largest, equal_nan=True
    )


def comparable(outputs: Tensor, kind: str) -> Tensor:
    """Take the logarithm of probabilities, so that differences near 0 show."""
    return outputs.clamp(min=1e-12).log() if kind == "proba" else outputs


@cache
def name_of(func: Operator) -> str:
    """Return an operator's name, without the underscore of an in-place form."""
    packet: Any = getattr(func, "overloadpacket", func)
    return packet.__name__.removesuffix("_")


def named_arguments(func: Operator, args: tuple, kwargs: dict) -> dict[str, Any]:
    """Return all of an operator's arguments by name, defaults included."""
    named = default_arguments(func)
    return named | dict(zip(named, args, strict=False)) | kwargs


def written_by(func: Operator, args: tuple, kwargs: dict) -> list[Tensor]:
    """Return the arguments that an operator overwrites."""
    if not (names := written_arguments(func)):
        return []
    named = named_arguments(func, args, kwargs)
    return list_tensors([named[name] for name in names])


def tensor_contents(tensor: Tensor) -> tuple:
    """Return all that tells a tensor from another, with its values as NumPy bytes."""
    if torch.nn.parameter.is_lazy(tensor):
        return (type(tensor),)
    flat = tensor.detach().to_dense().cpu().contiguous().reshape(-1)
    form = str(tensor.dtype), tuple(tensor.shape), tensor.requires_grad
    return type(tensor), *form, flat.view(torch.uint8).numpy()


def has_float64(device: Any) -> bool:
    """Tell whether a device has float64, which Apple's GPUs lack."""
    try:
        return (
            device == "cpu"
            or torch.empty(0, dtype=torch.float64, device=device) is not None
        )
    except TypeError:
        return False
