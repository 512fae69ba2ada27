"""Watching a pass, to tell which of its random draws are dropout.

Torch's dropout operators are, by name. A hand-made draw is a mask if it is thresholded
and then applied to the data. It is not if it is added as it is, steers Python's
control flow, or chooses between versions of the data.
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..tensors import Operator, list_tensors, name_of, named_arguments
from .operators import RATES, UNIFORM

_BELOW, _ABOVE = {"lt", "le"}, {"gt", "ge"}
# A sigmoid is the soft threshold of concrete dropout.
_THRESHOLDS = _BELOW | _ABOVE | {"floor", "ceil", "round", "sigmoid", "sign", "trunc"}
# These keep a mask's mean where it is, up to a factor.
_LINEAR = {"mul", "div", "to", "type_as", "view", "unsqueeze", "expand", "expand_as"}

Fill = Literal["mean", 0, 1] | None


@dataclass(eq=False)
class _Draw:
    is_thresholded: bool
    is_applied: bool = False
    steers: bool = False
    chooses: bool = False

    @property
    def is_mask(self) -> bool:
        is_coin = self.steers and not self.is_applied
        return self.is_thresholded and not (is_coin or self.chooses)


class Audit(TorchDispatchMode):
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
    """

    def __init__(self, skips_dropout: bool = False, fill: Fill = None) -> None:
        super().__init__()
        self._skips_dropout, self._fill = skips_dropout, fill
        self.rates: list[float] = []
        self.is_filled_exactly = True
        self._draws: list[_Draw] = []
        # The tensors that are made of one draw and no data. They are kept alive.
        self._made_of: dict[int, tuple[_Draw, Tensor]] = {}

    @property
    def n_masks(self) -> int:
        """The number of hand-made masks."""
        return sum(draw.is_mask for draw in self._draws)

    @property
    def n_other_draws(self) -> int:
        return len(self._draws) - self.n_masks

    def __torch_dispatch__(
        self,
        func: Operator,
        types: object,
        args: tuple = (),
        kwargs: dict | None = None,
    ) -> object:
        name, kwargs = name_of(func), kwargs or {}
        if name in RATES:
            return self._drop(func, RATES[name], args, kwargs)
        inputs = list_tensors((args, kwargs))
        if name == "bernoulli":
            keep = named_arguments(func, args, kwargs).get("p", args[0])
            keep = keep.clone() if isinstance(keep, Tensor) else keep
            return self._start(self._filled(func(*args, **kwargs), keep), True)
        result = func(*args, **kwargs)
        if name in UNIFORM:
            return self._start(result, False)
        draws = [self._made_of[id(t)][0] for t in inputs if id(t) in self._made_of]
        data = [t for t in inputs if id(t) not in self._made_of and t.numel() > 1]
        for draw in draws:
            result = self._follow(draw, name, args, data, result)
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
        self, draw: _Draw, name: str, args: tuple, data: list[Tensor], result: Any
    ) -> object:
        """Note what an operator does with a draw."""
        if not (outputs := list_tensors(result)) or name == "resolve_conj":
            draw.steers = True
        elif data and name not in _THRESHOLDS | _LINEAR - {"mul", "div"}:
            draw.is_applied = True
            varied = [t for t in data if not t.is_meta and t.min() < t.max()]
            draw.chooses |= name == "index" or (name == "where" and len(varied) > 1)
            self.is_filled_exactly &= name == "mul"
            for tensor in outputs:
                self._made_of.pop(id(tensor), None)  # it was overwritten with data
        else:
            if name in _BELOW | _ABOVE and not draw.is_thresholded:
                result = self._filled_comparison(name, args, result)
            else:
                self.is_filled_exactly &= (
                    name in _LINEAR and outputs[0].is_floating_point()
                )
            draw.is_thresholded |= name in _THRESHOLDS
            self._made_of |= {id(t): (draw, t) for t in list_tensors(result)}
        return result

    def _filled_comparison(self, name: str, args: tuple, result: Tensor) -> Tensor:
        if isinstance(args[1], Tensor):
            self.is_filled_exactly = False
        if self._fill is None or not self.is_filled_exactly:
            return result
        mean = args[1] if name in _BELOW else 1 - args[1]
        return self._filled(torch.empty_like(args[0]), mean)
