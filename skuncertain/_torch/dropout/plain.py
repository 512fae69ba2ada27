"""A fast path: give `F.dropout` its masks without watching torch's dispatcher.

For a few rows, the dispatcher's callbacks cost more than the arithmetic. The module's
own code still runs, so its hooks and its state count as they do on the general path.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.functional import dropout
from torch.overrides import TorchFunctionMode

from ..compat import Operator, OperatorMode
from .masks import MaskSpec
from .operators import FixedDropout, rewrite_for


class PlainDropout(TorchFunctionMode):
    """Like `FixedDropout`, for a pass whose other functions are known to draw nothing.

    Any function that is not `known` raises, before it runs. With `known=None`, all are
    let through, and noted in `seen`. `ready` keeps the masks for the next such pass.
    """

    def __init__(
        self, draw: Callable[[MaskSpec], Tensor], known: set | None, ready: dict
    ) -> None:
        self._draw, self._known, self._ready = draw, known, ready
        self.seen: set[Callable] = set()
        self.n_draws = 0

    def __torch_function__(
        self, func: Any, types: object, args: tuple = (), kwargs: Any = None
    ) -> object:
        if func is dropout:
            return self._drop(*args, **kwargs)
        if self._known is None:
            self.seen.add(func)
        elif func not in self._known:
            raise ValueError(f"The module calls {func} for the first time.")
        return func(*args, **kwargs) if kwargs else func(*args)

    def _drop(self, x: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
        if not training or p == 0 or x.numel() == 0:
            return x
        key, self.n_draws = (self.n_draws, x.shape, x.dtype, p), self.n_draws + 1
        if (mask := self._ready.get(key)) is None:
            general = FixedDropout(
                lambda spec: self._draw(spec._replace(number=key[0]))
            )
            mask = self._ready[key] = general.dropout_mask(x, x.shape, p)
        return x.mul_(mask) if inplace else x * mask


class NoDraws(OperatorMode):
    """Refuses each operator that can be random, even in a call that is not."""

    def intercept(self, func: Operator, args: tuple, kwargs: dict) -> object:
        if rewrite_for(func) is not None:
            raise ValueError(f"The module also calls {func}.")
        return func(*args, **kwargs)
