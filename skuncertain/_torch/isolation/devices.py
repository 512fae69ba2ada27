"""Taking a net off its accelerator, to export it or to load it where there is none."""

import io
import pickle
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from ..._messages import warn
from ..._typing import Net
from ...exceptions import NetWarning
from .copies import ModuleCopy, modules_of, shallow_copy


def on_cpu(net: Net) -> Net:
    """Return the net or, if it is on an accelerator, a copy of it on the CPU."""
    if not getattr(net, "initialized_", False):
        return net
    tensors = (t for m in modules_of(net).values() for t in m.state_dict().values())
    if all(t.is_cpu or t.is_meta for t in tensors if isinstance(t, Tensor)) and str(
        net.device
    ) in ("cpu", "None"):
        return net
    copy = ModuleCopy(net)
    for layer in copy.layers():
        if isinstance(layer, nn.DataParallel):
            layer.device_ids = []
    return shallow_copy(
        net, **{k: m.cpu() for k, m in copy.modules.items()}, device="cpu"
    )


def cpu_by_default() -> AbstractContextManager[object]:
    return (
        nullcontext()
        if torch.get_default_device().type == "cpu"
        else torch.device("cpu")
    )


def available(device: Any) -> Any:
    """Return a device or, if this machine lacks it, the CPU, as skorch does."""
    try:
        torch.empty(0, device=device)
    except (AssertionError, RuntimeError, ImportError):
        warn(NetWarning, f"There is no device {device!r}, so the net loads on the CPU.")
        return "cpu"
    return device


def reduce_tensor(obj: Any) -> tuple | None:
    """Say how to pickle a tensor on an accelerator, so that it loads without one."""
    if type(obj) not in (Tensor, nn.Parameter) or obj.is_cpu or obj.is_meta:
        return None
    form = type(obj) is nn.Parameter, obj.requires_grad
    return _to_device, (obj.detach().cpu(), str(obj.device), *form)


def _to_device(values: Tensor, device: str, is_weight: bool, has_grad: bool) -> Tensor:
    values = values.to(available(device))
    return (nn.Parameter(values, False) if is_weight else values).requires_grad_(
        has_grad
    )


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        return reduce_tensor(obj) or super().reducer_override(obj)


class Portable(dict):
    """A dict whose tensors are saved by `reduce_tensor`. It loads as a plain dict."""

    def __reduce_ex__(self, protocol: object) -> tuple:
        _Pickler(file := io.BytesIO()).dump(dict(self))
        return pickle.loads, (file.getvalue(),)
