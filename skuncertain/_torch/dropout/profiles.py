"""What running one row reveals about the sizes and the cost of a pass."""

from typing import NamedTuple

import torch
from torch import nn

from ..compat import SORTING_OPERATORS, Operator, is_view
from ..tensors import list_tensors, name_of
from .masks import Shape
from .replay import Tape

# The time of one call in Python, and of moving one number, in multiplications.
_CALL_COST, _MOVE_COST = 400_000, 8

# Operators that may reorder rows, which would mix up the passes of a tiled batch.
_REORDERING = {
    *("sort", "argsort", "topk", "nonzero", "flip", "roll", "resolve_conj"),
    *("index_select", *SORTING_OPERATORS),
}


def may_reorder(func: Operator, result: object) -> bool:
    return name_of(func) in _REORDERING or type(result) in (int, float)


class MeasuringTape(Tape):
    """Also estimates what one row's pass costs, and whether rows keep their order."""

    may_reorder = False  # true if, say, the module sorts its rows by length
    n_values = largest = 1
    n_weights = 0
    shared_cost = 0  # the work that needs no mask, which tiling repeats for each pass
    replay_cost = 0  # the overhead of each replay, for any number of rows

    def intercept(self, func: Operator, args: tuple, kwargs: dict) -> object:
        n_before, inputs = len(self.calls), list_tensors((args, kwargs))
        result = super().intercept(func, args, kwargs)
        self.may_reorder |= may_reorder(func, result)
        made = [t for t in list_tensors(result) if not (t.is_nested or is_view(t))]
        size = sum(tensor.numel() for tensor in made)
        weights = [t for t in inputs if isinstance(t, nn.Parameter) and t.ndim > 1]
        self.n_values += size
        self.n_weights += sum(map(torch.numel, weights))
        self.largest = max(self.largest, size)
        if len(self.calls) > n_before:
            self.replay_cost += _CALL_COST + _MOVE_COST * sum(map(torch.numel, weights))
        else:
            fan_in = sum(weight[0].numel() for weight in weights)
            self.shared_cost += size * (_MOVE_COST + fan_in)
        return result


class RowProfile(NamedTuple):
    """The sizes, and the usable fast paths, that running one row alone reveals."""

    shapes: list[Shape]  # of its masks
    width: int  # of its output
    n_values: int  # how many numbers a pass computes
    largest: int  # the size of its largest tensor
    rows_worth_tiling: float  # up to this many rows, tiling is faster; 0 if unusable
    can_replay: bool
    can_prune: bool
    # If only dense layers follow the first mask, the best number of rows for the rest.
    body_rows: int = 0
