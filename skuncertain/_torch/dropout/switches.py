"""Training mode, switched on and off line by line.

One `forward` may use `self.training` for dropout and, a line later, for augmentation.
So a twin's layers answer that question by where in the code it is asked.
"""

import sys
from functools import lru_cache
from pathlib import Path
from types import CodeType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..twins import Twin

_BOARD = "_skuncertain_board"


class Switch(NamedTuple):
    """A line of code that reads a layer's `training`."""

    code: CodeType
    line: int

    def __str__(self) -> str:
        code = self.code
        return f"{code.co_qualname} ({Path(code.co_filename).name}, line {self.line})"


class Board:
    """The switches of one twin. Those that are not `off` are on."""

    __slots__ = ("asked", "off")  # a snapshot of the twin does not look inside

    def __init__(self, off: frozenset[Switch]) -> None:
        self.off = off
        self.asked: list[Switch] | None = None  # a list records those that were on


def board_of(twin: Twin) -> Board:
    return vars(next(iter(twin.modules.values())))[_BOARD]


def install_switches(twin: Twin, off: frozenset[Switch], flags_only: bool) -> None:
    """Put a twin in training mode, apart from the switches that are `off`.

    `flags_only` undoes whatever else the modules' own `train` methods did.
    """
    twin.train(True)
    layers = twin.layers()
    flags = [layer.training for layer in layers]
    if flags_only:
        twin.train(False)
    board = Board(off)
    for layer, flag in zip(layers, flags, strict=True):
        vars(layer)[_BOARD] = board
        if isinstance(layer, torch.jit.ScriptModule):
            layer.training = False
            continue
        # Even if the rows that the plan was made on never reached the layer.
        layer.training = flag and not hasattr(layer, "track_running_stats")
        layer.__class__ = _switched(type(layer))  # type: ignore[arg-type]
        if isinstance(layer, nn.TransformerEncoder):
            _pad_like_evaluation(layer)


class _Switched:
    def __init_subclass__(cls) -> None:
        """Keep the subclass out of any registry that the layer's class has."""

    @property
    def training(self) -> bool:
        state = vars(self)
        if not state["training"]:
            return False
        caller, board = sys._getframe(1), state[_BOARD]
        switch = Switch(caller.f_code, caller.f_lineno)
        if switch in board.off:
            return False
        if board.asked is not None:
            board.asked.append(switch)
        return True

    @training.setter
    def training(self, mode: bool) -> None:
        vars(self)["training"] = mode


@lru_cache(maxsize=1024)
def _switched(kind: type) -> type:
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind)(kind.__name__, (_Switched, kind), names)


def _pad_like_evaluation(encoder: nn.TransformerEncoder) -> None:
    """Give padded positions the zeros that they get in evaluation mode.

    There, the encoder packs its rows into a nested tensor, which no mask fits.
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
