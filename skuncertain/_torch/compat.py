"""Every private name of torch, skorch or accelerate that we use, with its reason."""

import sys
from contextlib import ExitStack, nullcontext
from functools import cache
from operator import attrgetter
from threading import Lock
from typing import Any, TypeAlias

import torch
from skorch.callbacks import scoring
from torch import Tensor, nn
from torch.overrides import enable_reentrant_dispatch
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

    supports_higher_order_operators = True  # such as `flex_attention`

    def __torch_dispatch__(
        self, func: Operator, types: object, args: tuple = (), kwargs: Any = None
    ) -> object:
        torch.autocast_increment_nesting()
        if not torch.autocast_decrement_nesting():  # it is in no `autocast` block
            return self.intercept(func, args, kwargs or {})
        # torch has switched autocast off, but an operator that calls others needs it.
        kind = next((a.device.type for a in args if isinstance(a, Tensor)), "cpu")
        if kind == "meta" or not hasattr(func, "tags"):
            return self.intercept(func, args, kwargs or {})
        with enable_reentrant_dispatch():
            is_on = torch.is_autocast_enabled(kind)
        with (
            torch.autocast(kind, torch.get_autocast_dtype(kind))
            if is_on
            else nullcontext()
        ):
            return self.intercept(func, args, kwargs or {})

    def intercept(self, func: Operator, args: tuple, kwargs: dict) -> object:
        raise NotImplementedError

    def __enter__(self) -> Any:
        EAGER.__enter__()
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        EAGER.__exit__()


class _Eager:
    """Turns `torch.compile` off, in all threads, for as long as any needs that.

    Code that torch meets under an `OperatorMode` is marked never to be compiled.
    """

    _lock, _n_users, _undo = Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._n_users and "torch._dynamo" in sys.modules:
                self._undo.enter_context(torch.compiler.set_stance("force_eager"))
            self._n_users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._n_users -= 1
            if not self._n_users:
                self._undo.close()


EAGER = _Eager()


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


def has_global_hooks() -> bool:
    hooks = nn.modules.module
    return bool(hooks._global_forward_hooks or hooks._global_forward_pre_hooks)


def uncompiled(module: Any) -> Any:
    """Return what `torch.compile` wrapped, avoiding a slow, failing `getattr`."""
    return (
        module._orig_mod if "_orig_mod" in getattr(module, "_modules", ()) else module
    )


def is_offloaded(module: nn.Module) -> bool:
    """Tell whether accelerate's hooks fetch the weights as they are needed."""
    return any("_hf_hook" in vars(layer) for layer in module.modules())


def has_cached_outputs(net: Any) -> bool:
    """Tell whether one of skorch's scoring callbacks is calling.

    Such a callback replaces `forward_iter` by one that yields the outputs cached during
    the epoch. They can be read only once, and are in the order of the callback's y.
    """
    return getattr(vars(net).get("forward_iter"), "__module__", "") == scoring.__name__
