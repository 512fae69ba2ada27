"""The gradient of a module's output with respect to its dropout masks.

We can intercept operators such as `dropout` only under `torch.inference_mode`, where
autograd is off. So the module runs in that mode, and we leave the mode for the duration
of each operator, which lets autograd record it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import grad
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import BaseTorchFunctionMode

from ..compat import Operator, tracking_views
from ..tensors import (
    list_tensors,
    map_tensors,
    memory_of,
    name_of,
    named_arguments,
    written_by,
)
from .masks import MaskSpec
from .operators import RECURRENT, FixedDropout
from .profiles import may_reorder

CANNOT = "method='linear' needs the output's gradient, but {}. Use method='sample'."
_HAND_MADE = CANNOT.format(
    "a dropout mask that comes from a comparison, or is used as a condition, has none"
)
_STEPS = {"round", "floor", "ceil", "trunc", "sign", "sgn", "heaviside"}
_CHOICES = {"gt", "ge", "lt", "le", "argmin", "argmax"}  # steps, if a `detach` follows


class MeanDropout(FixedDropout):
    """Runs one forward pass with each mask at its mean, and records its graph."""

    def __init__(self) -> None:
        super().__init__(self._draw_mean)
        self.n_values, self.may_reorder = 1, False  # as in `_MeasuringTape`
        self._noise: dict[MaskSpec, Tensor] = {}  # each mask's noise, of variance 1
        self._saved: dict[int, list[list[Tensor]]] = {}  # autograd's tensors, by memory
        self._written: list[int] = []
        self._has_chosen = False

    def record(self, forward: Callable[[], Tensor]) -> Tensor:
        hooks = saved_tensors_hooks(self._save, lambda box: box[0])
        unfused = BaseTorchFunctionMode()  # torch's fused transformers have no gradient
        with hooks, torch.inference_mode(), tracking_views(False), unfused, self:
            return forward()

    def intercept(self, func: Operator, args: tuple, kwargs: dict) -> object:
        with torch.inference_mode(False), tracking_views(True):
            args, kwargs = map_tensors(_as_constant, (args, kwargs))
            self._refuse_steps(name_of(func), args)
            if name_of(func) == "detach":  # it would hide the dropout before it
                return torch.ops.aten.alias(args[0])
            # The module may overwrite what its gradient needs.
            self._written = list(map(memory_of, written_by(func, args, kwargs)))
            for box in [b for m in self._written for b in self._saved.pop(m, ())]:
                box[0] = box[0].clone()
            result = super().intercept(func, args, kwargs)
        self.n_values += sum(t.numel() for t in list_tensors(result) if t.requires_grad)
        is_lookup = name_of(func) == "index" and len(list_tensors(args[1])) == 1
        self.may_reorder |= is_lookup or may_reorder(func, result)
        return result

    def run(self, func: Operator, args: tuple, kwargs: dict) -> Any:
        if name_of(func) in RECURRENT:  # cuDNN has a gradient only in training mode
            named = named_arguments(func, args, kwargs) | {
                "dropout": 0.0,
                "train": True,
            }
            return func(*named.values())
        return func(*args, **kwargs)

    def _refuse_steps(self, name: str, args: tuple) -> None:
        """Refuse to round what dropout has reached, as in a straight-through layer."""
        if any(tensor.requires_grad for tensor in list_tensors(args[:1])):
            self._has_chosen |= name in _CHOICES
            if name in _STEPS or (name == "detach" and self._has_chosen):
                raise ValueError(
                    CANNOT.format("the module rounds values after dropout")
                )

    def _save(self, tensor: Tensor) -> list[Tensor]:
        box, memory = [tensor.detach()], memory_of(tensor)
        self._saved.setdefault(memory, []).append(box)
        return [box[0].clone()] if memory in self._written else box

    def _draw_mean(self, spec: MaskSpec) -> Tensor:
        if spec.keep is None and spec.shape:  # a lone number only chooses a branch
            raise ValueError(_HAND_MADE)
        keep = 0.5 if spec.keep is None else spec.keep
        noise = torch.zeros((), dtype=spec.dtype, device=spec.device).expand(spec.shape)
        if spec.keep is not None and 0 < keep < 1:
            self._noise[spec] = noise.requires_grad_()
        spread = spec.scale * (keep * (1 - keep)) ** 0.5
        return noise.new_tensor(spec.scale * keep).add(noise, alpha=spread)

    def gradients(self, output: Tensor, by: Tensor) -> dict[MaskSpec, Tensor]:
        """Return the gradient of `(output * by).sum()` for each mask's noise."""
        noise = [*self._noise.values()]
        found = noise and grad(output, noise, by, retain_graph=True, allow_unused=True)
        used = {s: g for s, g in zip(self._noise, found, strict=True) if g is not None}
        # A mask without a gradient is fine if it is torch's own (its scale is not 1),
        # since it then feeds only some other output of the module.
        if any(spec.scale == 1 for spec in self._noise.keys() - used):
            raise ValueError(_HAND_MADE)
        return used


def _as_constant(tensor: Tensor) -> Tensor:
    """Return a weight as a tensor that a graph can hold, and that gets no gradient."""
    if tensor.is_inference():
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.new_empty(0).set_(tensor.untyped_storage(), *layout)
    return tensor.detach() if tensor.requires_grad and tensor.is_leaf else tensor
