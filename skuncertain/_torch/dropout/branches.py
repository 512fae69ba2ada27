"""Turning training mode on and off for single lines of code.

One `forward` may read `self.training` for dropout and, a line later, for augmentation.
So in a copy of the module, the value of `self.training` depends on which line reads it.
"""

import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import BUFFERS
from ..isolation.copies import ModuleCopy
from ..layer_names import Patterns, layers_within

_FLAGS = "_skuncertain_flags"
_LOOKUPS = ("__getattr__", "module_getattr_wrapper")  # a trace adds the second


@dataclass(frozen=True)
class TrainingBranch:
    """A line of code that reads a layer's `training`."""

    key: str  # the same in any process, wherever the function lies in its file
    place: str = field(compare=False)


@lru_cache(maxsize=4096)
def _branch_at(code: CodeType, line: int) -> TrainingBranch:
    checksum = zlib.crc32(code.co_code + repr(code.co_names).encode())
    key = f"{code.co_qualname}:{line - code.co_firstlineno}:{checksum}"
    place = f"{code.co_qualname} ({Path(code.co_filename).name}, line {line})"
    return TrainingBranch(key, place)


class TrainingFlags:
    """Decides `training` for each branch by `is_on`, and records those `asked`."""

    __slots__ = ("asked", "is_on")  # slots hide these from the copy's `Snapshot`

    def reset(self, is_on: Callable[[TrainingBranch], bool]) -> "TrainingFlags":
        self.is_on = is_on
        self.asked: dict[TrainingBranch, None] = {}  # the latest comes last
        return self


def flags_of(copy: ModuleCopy) -> TrainingFlags:
    return vars(next(iter(copy.modules.values())))[_FLAGS]


def control_branches(copy: ModuleCopy, flags_only: bool, only: Patterns | None) -> None:
    """Put a copy in training mode, and let `TrainingFlags` decide `self.training`.

    `flags_only` undoes whatever else the modules' own `train` methods did. With `only`,
    all but the named layers and their sublayers stay in evaluation mode.
    """
    copy.train(True)
    layers = copy.layers()
    modes = [layer.training for layer in layers]
    if only is not None:
        chosen = layers_within(copy.modules["module_"], only)
        modes = [layer.training and layer in chosen for layer in layers]
        for layer in chosen:
            if isinstance(layer, nn.Dropout | nn.MultiheadAttention):
                # A hook keeps a transformer layer around it off its fused path.
                layer.register_forward_pre_hook(lambda layer, args: None)
    if flags_only:
        copy.train(False)
    flags = TrainingFlags().reset(lambda branch: False)
    for layer, mode in zip(layers, modes, strict=True):
        vars(layer)[_FLAGS] = flags
        # Normalisation is never dropout, and we cannot intercept TorchScript's reads.
        is_norm = hasattr(layer, "track_running_stats")
        is_scripted = isinstance(layer, torch.jit.ScriptModule)
        layer.training = mode and not is_norm and not is_scripted
        if layer.training and vars(layer).pop("training", False):
            vars(layer)[BUFFERS] = _BuffersWithFlag(vars(layer)[BUFFERS], flags)
        if isinstance(layer, nn.TransformerEncoder):
            pad_like_evaluation(layer)


class _BuffersWithFlag(dict):
    """A layer's buffers, where `Module.__getattr__` looks for the missing `training`.

    A property would need a subclass, which code that tests `type(layer)` could see.
    """

    __slots__ = ("_flags",)

    def __init__(self, buffers: dict[str, Any], flags: TrainingFlags) -> None:
        super().__init__(buffers)
        self._flags = flags

    def copy(self) -> "_BuffersWithFlag":  # for a replica of the layer
        return _BuffersWithFlag(self, self._flags)

    def __contains__(self, name: object) -> bool:
        if name == "training":
            return sys._getframe(1).f_code.co_name == "__getattr__"
        return super().__contains__(name)

    def __missing__(self, name: str) -> bool:
        if name != "training":
            raise KeyError(name)
        caller: Any = sys._getframe(1)
        while caller.f_code.co_name in _LOOKUPS:
            caller = caller.f_back
        branch, asked = _branch_at(caller.f_code, caller.f_lineno), self._flags.asked
        asked[branch] = asked.pop(branch, None)  # this moves it to the end
        return self._flags.is_on(branch)


def pad_like_evaluation(encoder: nn.TransformerEncoder) -> None:
    """Give padded positions the zeros that they get in evaluation mode.

    In that mode the encoder packs its rows into a nested tensor, to which we cannot
    apply a dropout mask. So turn the packing off, and imitate its effect.
    """
    if getattr(encoder, "use_nested_tensor", False):
        encoder.use_nested_tensor = False
        encoder.layers[-1].register_forward_hook(
            _zero_padding, prepend=True, with_kwargs=True
        )


def _zero_padding(
    layer: nn.Module, args: tuple, kwargs: dict, output: Tensor
) -> Tensor:
    mask = kwargs.get("src_key_padding_mask")
    is_packed = kwargs.get("src_mask") is None and output.ndim == 3
    if mask is None or not (is_packed and torch.backends.mha.get_fastpath_enabled()):
        return output
    is_padding = mask != 0
    is_at_end = (is_padding[:, :-1] <= is_padding[:, 1:]).all(dim=1, keepdim=True)
    return output.masked_fill((is_padding & is_at_end)[..., None], 0)
