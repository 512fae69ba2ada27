"""Watching a pass, to tell which of its random draws are dropout.

Torch's dropout operators are recognised by name. Any other draw, such as `torch.rand`,
is a "hand-made" mask if it erases some of the data and keeps the rest. It is no mask if
it adds noise, steers Python's control flow, or chooses between versions of the data.
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ..compat import Operator, OperatorMode
from ..tensors import list_tensors, name_of, named_arguments
from .operators import RATES, UNIFORM

_BELOW = {"lt", "le"}
_COMPARISONS = _BELOW | {"gt", "ge"}
_RESHAPES = {"to", "type_as", "view", "unsqueeze", "expand", "expand_as"}
_LINEAR = _RESHAPES | {"mul", "div", "rsub"}  # a mask's mean passes through these
_BLOCKED = -1e4  # added to an attention score, this erases it
_HALVES = torch.float16, torch.bfloat16

Fill = Literal["mean", 0, 1] | None


@dataclass(eq=False)
class _Draw:
    is_thresholded: bool
    is_soft: bool = False  # concrete dropout thresholds with a sigmoid
    kept: Tensor | None = None  # where it first kept the data
    erases: bool = False
    chooses: bool = False


class DrawClassifier(OperatorMode):
    """Classifies the draws of one pass. It must be entered after `FixedDropout`.

    Parameters
    ----------
    skips_dropout : bool
        Whether to make torch's dropout operators the identity.
    fill : "mean", 0, 1 or None
        What to put in place of each hand-made mask.

    Attributes
    ----------
    rates : list of float
        The rate of each dropout operator that was on.
    is_filled_exactly : bool
        Whether the masks were used simply enough for a fill to make them the identity.
    blends : bool
        Whether a mask kept one tensor exactly where it erased another.
    eps : float
        The machine epsilon of any half-precision dtype used inside the pass, else 0.
    """

    def __init__(self, skips_dropout: bool = False, fill: Fill = None) -> None:
        super().__init__()
        self._skips_dropout, self._fill = skips_dropout, fill
        self.rates: list[float] = []
        self.eps = 0.0
        self.is_filled_exactly, self.blends = True, False
        self._draws: list[_Draw] = []
        # Tensors computed from one draw and no data, kept alive so no id is reused.
        self._made_of: dict[int, tuple[_Draw, Tensor]] = {}

    @property
    def n_masks(self) -> int:
        """The number of hand-made masks."""
        return sum(draw.erases and not draw.chooses for draw in self._draws)

    @property
    def n_other_draws(self) -> int:
        return len(self._draws) - self.n_masks

    def intercept(self, func: Operator, args: tuple, kwargs: dict) -> object:
        name = name_of(func)
        if name in RATES:
            return self._drop(func, RATES[name], args, kwargs)
        inputs = list_tensors((args, kwargs))
        if name == "bernoulli":
            keep = named_arguments(func, args, kwargs).get("p", args[0])
            keep = keep.clone() if isinstance(keep, Tensor) else keep
            return self._start(self._filled(func(*args, **kwargs), keep), True)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.dtype in _HALVES:
            self.eps = max(self.eps, torch.finfo(result.dtype).eps)
        if name in UNIFORM:
            return self._start(result, False)
        for tensor in inputs:
            if id(tensor) in self._made_of:
                return self._follow(tensor, name, args, inputs, result)
        return result

    def _drop(self, func: Operator, rate: str, args: tuple, kwargs: dict) -> object:
        named = named_arguments(func, args, kwargs)
        is_on = named.get("train") is not False and named.get("num_layers") != 1
        if is_on and named[rate] > 0:
            self.rates.append(named[rate])
        if not self._skips_dropout:
            return func(*args, **kwargs)
        position = list(named).index(rate)
        if position < len(args):
            return func(*args[:position], 0.0, *args[position + 1 :], **kwargs)
        return func(*args, **kwargs | {rate: 0.0})

    def _start(self, result: Tensor, is_thresholded: bool) -> Tensor:
        self._draws.append(_Draw(is_thresholded))
        self._made_of[id(result)] = self._draws[-1], result
        return result

    def _filled(self, mask: Tensor, mean: Any) -> Tensor:
        self.is_filled_exactly &= mask.is_floating_point()
        if self._fill is None:
            return mask
        return mask.zero_().add_(mean if self._fill == "mean" else self._fill)

    def _follow(
        self, drawn: Tensor, name: str, args: tuple, inputs: list[Tensor], result: Any
    ) -> object:
        """Note what an operator does with a tensor that was computed from a draw."""
        draw, outputs = self._made_of[id(drawn)][0], list_tensors(result)
        others = [t for t in inputs if id(t) not in self._made_of]
        data = [t for t in others if _varies(t)]
        if others and _erases(draw, drawn, name, args):
            draw.erases = True
        if data and name not in _COMPARISONS | _RESHAPES:
            draw.chooses |= name == "index" or (name == "where" and len(data) > 1)
            self.is_filled_exactly &= name == "mul"
            if name == "mul":
                if draw.kept is None:
                    draw.kept = drawn != 0
                else:
                    self.blends |= torch.equal(draw.kept, drawn == 0)
            for tensor in outputs:
                self._made_of.pop(id(tensor), None)  # it was overwritten with data
            return result
        if name in _COMPARISONS and not draw.is_thresholded:
            result = self._filled_comparison(name, args, result)
        elif outputs:
            self.is_filled_exactly &= name in _LINEAR and outputs[0].is_floating_point()
        draw.is_thresholded |= name in _COMPARISONS | {"floor", "round"}
        draw.is_soft |= name == "sigmoid"
        self._made_of |= {id(t): (draw, t) for t in list_tensors(result)}
        return result

    def _filled_comparison(self, name: str, args: tuple, result: Tensor) -> Tensor:
        if isinstance(args[1], Tensor):
            self.is_filled_exactly = False
        if self._fill is None or not self.is_filled_exactly:
            return result
        mean = args[1] if name in _BELOW else 1 - args[1]
        return self._filled(torch.empty_like(args[0]), mean)


def _varies(tensor: Tensor) -> bool:
    return tensor.numel() > 1 and bool((tensor != tensor.flatten()[0]).any())


def _erases(draw: _Draw, drawn: Tensor, name: str, args: tuple) -> bool:
    """Tell whether an operator uses a draw to blank some values, and keeps the rest."""
    if name in ("mul", "add", "sub"):
        values = drawn.unique().tolist()
        if name != "mul":
            is_blocking = max(map(abs, values), default=0) >= -_BLOCKED
            return len(values) == 2 and 0 in values and is_blocking
        if draw.is_soft:
            return 0 <= values[0] < 0.1 * values[-1]
        is_lone = drawn.numel() == 1 and draw.is_thresholded
        return is_lone or (len(values) <= 2 and 0 in values)
    fills = {"masked_fill": args[2:3], "index_put": args[2:3], "where": args[1:3]}
    return any(map(_is_blank, fills.get(name, ())))


def _is_blank(value: Any) -> bool:
    """Tell whether a fill value is zero, a blocked attention score, or one token id."""
    value = torch.as_tensor(value, device="cpu")
    if _varies(value) or not value.numel():
        return False
    first = value.flatten()[0].item()
    return first == 0 or first <= _BLOCKED or not value.is_floating_point()


class OutsideMasks(OperatorMode):
    """Collects the masks that were made outside torch, as by NumPy, and erase data."""

    def __init__(self) -> None:
        super().__init__()
        self.masks: set[str] = set()
        self._made: dict[int, Tensor] = {}

    def intercept(self, func: Operator, args: tuple, kwargs: dict) -> object:
        name, result = name_of(func), func(*args, **kwargs)
        inputs = [tensor for tensor in list_tensors(args) if tensor.numel() > 1]
        made = [tensor for tensor in inputs if id(tensor) in self._made]
        if (
            name == "lift_fresh"
            or 0 < len(made) == len(inputs)
            or (made and name in _RESHAPES)
        ):
            self._made |= {id(tensor): tensor for tensor in list_tensors(result)}
        elif made and (
            _erases(_Draw(False), made[0], name, args)
            or (name in ("index_fill", "scatter") and _is_blank(args[-1]))
        ):
            self.masks.add(str(made[0].tolist()))
        return result
