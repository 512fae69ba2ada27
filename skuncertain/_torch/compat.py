"""Every private name of torch or skorch that we use, with its reason."""

from functools import cache
from operator import attrgetter
from typing import Any, TypeAlias

import torch
from skorch.callbacks import scoring
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

Operator: TypeAlias = Any  # one of `torch.ops`, whose class is private

BUFFERS = "_buffers"  # a layer looks up missing attributes here; see `branches`
RESET_METHODS = "reset_parameters", "_reset_parameters"  # attention has only the second
# Private operators that public functions dispatch to, and that we must recognise.
SORTING_OPERATORS = "_unique2", "_pack_padded_sequence"
VIEW_OPERATORS = torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default
ASSERTION_PREFIXES = "_assert", "sym_constrain_range"

is_view = Tensor._is_view  # inference mode leaves no public sign of a view
count_writes = attrgetter("_version")  # detects writes without reading the values
# What a trace assumed about a size. The public range constraints omit some of it.
assumptions_about = attrgetter("node.shape_env.guards")


class OperatorMode(TorchDispatchMode):
    """Calls `intercept` for each operator in its thread. No public hook sees all."""

    def __torch_dispatch__(
        self, func: Operator, types: object, args: tuple = (), kwargs: Any = None
    ) -> object:
        return self.intercept(func, args, kwargs or {})

    def intercept(self, func: Operator, args: tuple, kwargs: dict) -> object:
        raise NotImplementedError


def tracking_views(is_on: bool) -> Any:
    """Turn autograd's tracking of views and in-place writes on or off.

    Inference mode does not turn it off, and there is no public switch.
    """
    key = torch._C.DispatchKey.ADInplaceOrView
    return torch._C._SetExcludeDispatchKeyGuard(key, not is_on)


@cache
def default_arguments(func: Operator) -> dict[str, Any]:
    """Map an operator's arguments, which only its schema names, to their defaults."""
    return {a.name: a.default_value for a in func._schema.arguments}


@cache
def written_arguments(func: Operator) -> list[str]:
    """Name the arguments that an operator overwrites, which only its schema tells."""
    arguments = func._schema.arguments if hasattr(func, "_schema") else []
    return [a.name for a in arguments if a.alias_info and a.alias_info.is_write]


def has_hooks(layer: nn.Module) -> bool:
    """Tell whether a layer has forward hooks, which no public function lists."""
    return bool(layer._forward_hooks or layer._forward_pre_hooks)


def uncompiled(module: Any) -> Any:
    """Return what `torch.compile` wrapped, avoiding a slow, failing `getattr`."""
    return (
        module._orig_mod if "_orig_mod" in getattr(module, "_modules", ()) else module
    )


def has_cached_outputs(net: Any) -> bool:
    """Tell whether one of skorch's scoring callbacks is calling.

    Such a callback replaces `forward_iter` by one that yields the outputs cached during
    the epoch. They can be read only once, and are in the order of the callback's y.
    """
    return getattr(vars(net).get("forward_iter"), "__module__", "") == scoring.__name__
