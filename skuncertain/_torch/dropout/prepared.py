"""A fast path: record a batch's operators once, and run them on later rows.

Those rows have the same shapes, and skip the module's code. That is the same only if
the code reads nothing but its arguments and the module, whose cache ends with any
change. So any module that might read more takes the general path.
"""

import dis
from collections.abc import Callable
from functools import cache
from itertools import chain
from types import CodeType, ModuleType
from typing import Any, cast

import torch
from skorch import NeuralNet
from torch import Tensor, nn

from ..._typing import Net
from ..adapters import TrainedNet
from ..compat import has_global_hooks, has_hooks
from ..data.inputs import overrides
from ..isolation.copies import ModuleCopy
from ..isolation.snapshots import is_bulk, reachable
from ..mlp import MLP
from ..tensors import Batch, agree, list_tensors, map_tensors
from .replay import CannotReplay, Slot, Tape

_TORCH = torch, nn, nn.functional
_BUILT_INS = {"len", "range", "zip", "enumerate", "isinstance", "tuple", "list"}
_BUILT_INS |= {"super", "getattr", "min", "max", "sum"}
_PLAIN = nn.Module, Tensor, dict, list, tuple, set, torch.dtype, torch.device
# What any class may hold, in some version of Python.
_USUAL = {"__init__", "__module__", "__doc__", "__annotations__", "__slotnames__"}
_USUAL |= {"__firstlineno__", "__static_attributes__"}


def calls_only_its_module(net: Net) -> bool:
    """Tell whether nothing lies between the net's batch and its module's `forward`."""
    is_adapted = isinstance(net, TrainedNet) and net.select is None
    is_stock = not overrides(net, "infer", base=TrainedNet if is_adapted else NeuralNet)
    is_ambient = has_global_hooks() or torch.is_autocast_enabled("cpu")
    return is_stock and net.device == "cpu" and not is_ambient


def _forwards_of(module: nn.Module) -> dict[Any, CodeType]:
    """Return the code of each kind of layer. Raise unless all are self-contained."""
    for value in reachable(module):
        is_table = is_bulk(value) and not isinstance(value, Tensor)  # it is not watched
        if is_table or not isinstance(value, _PLAIN):
            raise CannotReplay(f"The module holds a {type(value).__name__}.")
    for layer in module.modules():
        held = (v for v in vars(layer).values() if isinstance(v, type | ModuleType))
        own = (k for k in type(layer).__mro__[:-1] if not _is_stock(k))
        if has_hooks(layer) or any(held) or not all(map(_is_self_contained, own)):
            raise CannotReplay(f"{type(layer).__name__} may read other state.")
    return {type(layer): type(layer).forward.__code__ for layer in module.modules()}


def _is_stock(kind: type) -> bool:
    return kind is MLP or kind.__module__.startswith("torch.nn.modules.")


def _is_self_contained(kind: type) -> bool:
    """Tell whether a class adds only a `forward`, whose global names are torch's."""
    if (added := vars(kind).keys() - _USUAL) != {"forward"}:
        return not added
    code, names = (forward := vars(kind)["forward"]).__code__, forward.__globals__
    allowed = _BUILT_INS - names.keys()
    allowed |= {k for k, v in names.items() if any(v is module for module in _TORCH)}
    defaults = *(forward.__defaults__ or ()), *(forward.__kwdefaults__ or {}).values()
    return (
        all(isinstance(value, int | float | str | None) for value in defaults)
        and {*code.co_freevars} <= {"__class__"}
        and _outside_names(code) <= allowed
    )


@cache
def _outside_names(code: CodeType) -> set[str]:
    inner = (_outside_names(c) for c in code.co_consts if isinstance(c, CodeType))
    steps = dis.get_instructions(code)
    used = (s.argval for s in steps if "GLOBAL" in s.opname or "IMPORT" in s.opname)
    return set(chain(used, *inner))


class Prepared:
    """A function of a batch, as the operators that it called on one of that shape."""

    def __init__(
        self,
        net: Net,
        copy: ModuleCopy,
        run: Callable[[Batch], Tensor],
        batch: Batch,
        other: Batch,
    ) -> None:
        """Record `run`, which calls the copy, and check the result on another batch.

        The caller must check `calls_only_its_module`, now and before each use.
        """
        self._forwards, tape = _forwards_of(net.module_), Tape()
        # Each input needs memory of its own, or the tape could not tell them apart.
        inputs, held = map_tensors(torch.clone, batch), reachable(copy.modules)
        self._slots = tape.add_inputs(list_tensors(inputs), list_tensors(held))
        with tape:
            output = run(inputs)
        tape.finish(output)
        reads_values = tape.has_literals or not tape.is_straight
        if tape.backups or reads_values or not copy.is_unchanged():
            raise CannotReplay("The module keeps state, or reads a tensor's values.")
        if any(torch.Tag.dynamic_output_shape in call.func.tags for call in tape.calls):
            raise CannotReplay("A shape may depend on the rows' values.")
        self._result = cast(Slot, tape.result)
        self._calls = [
            (
                *call[:3],
                sum(type(a) is Slot for a in call.args) < len(call.inputs),
                call.outputs,
                {slot for slot in call.inputs if slot.last_use == position},
            )
            for position, call in enumerate(tape.calls)
        ]
        found, expected = (f(map_tensors(torch.clone, other)) for f in (self, run))
        if not agree(found, expected):
            raise CannotReplay("It gives another output than the module.")

    def is_current(self) -> bool:
        return all(
            getattr(kind.forward, "__code__", None) is code
            for kind, code in self._forwards.items()
        )

    def __call__(self, batch: Batch) -> Tensor:
        """Run a batch, which it may overwrite if the recorded function did."""
        values = dict(zip(self._slots, list_tensors(batch), strict=True))
        with torch.inference_mode():
            for func, args, kwargs, is_nested, made, spent in self._calls:
                if is_nested:
                    args, kwargs = map_tensors(values.get, (args, kwargs), Slot)
                else:
                    args = [values[a] if type(a) is Slot else a for a in args]
                if type(result := func(*args, **kwargs)) is Tensor:
                    values[made[0]] = result
                else:
                    values.update(zip(made, list_tensors(result), strict=True))
                for slot in spent:
                    del values[slot]
        return values[self._result]
