"""Running a net without touching it."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._typing import Estimator


def uncompiled(module: Any) -> Any:
    """Return what `torch.compile` wrapped."""
    return getattr(module, "_orig_mod", module)


def modules_of(net: Estimator) -> dict[str, nn.Module]:
    """Return the initialised modules and criteria of a net, by attribute name."""
    return {
        name: uncompiled(value)
        for name, value in vars(net).items()
        if name.endswith("_") and isinstance(value, nn.Module)
    }


def private_copy(
    net: Estimator, set_mode: Callable[[nn.Module], object] = nn.Module.eval
) -> Estimator:
    """Copy a net's flags and buffers, share its weights, and fix the copy's mode.

    Toggling the user's flags instead would race with any thread that uses the net.
    """
    modules = modules_of(net)
    weights = {id(p): p for module in modules.values() for p in module.parameters()}
    with _DetachCopies():
        modules = copy.deepcopy(modules, weights)
    for module in modules.values():
        set_mode(module)
        vars(module)["train"] = _keep_mode  # skorch calls it before every batch
    twin = object.__new__(type(net))  # copy.copy would pickle the module
    vars(twin).update(vars(net), **modules)
    return twin


def _keep_mode(mode: bool = True) -> None:
    pass


class _DetachCopies(TorchFunctionMode):
    """Let `deepcopy` pass tensors that training left attached to a graph."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__deepcopy__:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def forward(net: Estimator, batch: Any, n_rows: int) -> Tensor:
    """Return the module's output for a batch, with shape (n_rows, width)."""
    # In-place layers may overwrite their input.
    output = net.evaluation_step(map_tensors(torch.clone, batch), training=False)
    if isinstance(output, tuple):
        output = output[0]
    if not isinstance(output, Tensor):
        raise TypeError(
            f"The module returned a {type(output).__name__}. It must return a tensor "
            "of scores, or a tuple that starts with one."
        )
    if output.ndim < 2 and n_rows in (1, output.numel()):
        return output.reshape(n_rows, -1)  # a lone logit, or a squeezed lone row
    if output.ndim != 2 or len(output) != n_rows:
        raise ValueError(
            f"The module returned shape {tuple(output.shape)} for {n_rows} rows. It "
            "must return (n_rows, n_classes), or (n_rows,) for two classes."
        )
    return output


def map_tensors(func: Callable[[Any], Any], value: Any, kind: Any = Tensor) -> Any:
    """Apply `func` to each instance of `kind` in nested lists, tuples and dicts."""
    if isinstance(value, kind):
        return func(value)
    if isinstance(value, list | tuple):
        items = [map_tensors(func, item, kind) for item in value]
        if hasattr(value, "_fields"):
            return type(value)(*items)
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, Mapping):
        return {key: map_tensors(func, item, kind) for key, item in value.items()}
    return value


def list_tensors(value: Any, kind: Any = Tensor) -> list[Any]:
    """Return each instance of `kind` in nested lists, tuples and dicts."""
    found: list[Any] = []
    map_tensors(lambda item: found.append(item) or item, value, kind)  # type: ignore[func-returns-value]
    return found
