"""Every kind of dropout, rewritten to use a mask that we supply.

Under `torch.inference_mode`, a dispatch mode sees operators such as `dropout`, `lstm`
and `scaled_dot_product_attention` before torch decomposes them. That holds however the
module calls them, and comes before a fused kernel could draw its own random numbers.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..compat import Operator, OperatorMode, written_arguments
from ..tensors import list_tensors, name_of, named_arguments
from .masks import MaskSpec, Shape

# SELU's limit for large negative input, which alpha dropout gives a dropped unit.
_SELU_FLOOR = -1.7580993408473766


@cache
def _rewrite_for(func: Operator) -> Callable[..., Any] | None:
    rewrite = _REWRITES.get(name_of(func))
    if rewrite is None and torch.Tag.nondeterministic_seeded in getattr(
        func, "tags", ()
    ):
        raise ValueError(
            f"The module calls torch's {name_of(func)}, a random operation that is not "
            "dropout, so its passes cannot be made repeatable. Put it behind an "
            "`if self.training` of its own."
        )
    return rewrite


class FixedDropout(OperatorMode):
    """Run one forward pass with masks from `draw`. It affects only its own thread.

    Attributes
    ----------
    shapes : list of shapes
        The shape of each draw so far.
    muted_noise : bool
        Whether the module asked for Gaussian noise, and got its mean.
    """

    def __init__(self, draw: Callable[[MaskSpec], Tensor]) -> None:
        super().__init__()
        self._draw = draw
        self.shapes: list[Shape] = []
        self.muted_noise = False

    def intercept(self, func: Operator, args: tuple, kwargs: dict) -> object:
        if (rewrite := _rewrite_for(func)) is None:
            return func(*args, **kwargs)
        named = named_arguments(func, args, kwargs)
        result = rewrite(self, func, named)
        if result is None:  # this call is not random
            return self.run(func, args, kwargs)
        if named.get("out") is not None:
            return named["out"].resize_(result.shape).copy_(result)
        return args[0].copy_(result) if written_arguments(func) else result

    def run(self, func: Operator, args: tuple, kwargs: dict) -> Any:
        """Run an operator that can be random, in a call that is not."""
        return func(*args, **kwargs)

    def mask(
        self, like: Tensor, shape: Any, keep: float | None, scale: float = 1.0
    ) -> Tensor:
        """Make the next draw; see `MaskSpec`."""
        dtype = like.dtype if like.is_floating_point() else torch.float32
        spec = MaskSpec(len(self.shapes), tuple(shape), keep, scale, dtype, like.device)
        self.shapes.append(spec.shape)
        return self._draw(spec)

    def dropout_mask(self, like: Tensor, shape: Any, p: float) -> Tensor:
        return self.mask(like, shape, 1 - p, 1 / (1 - p) if p < 1 else 0.0)


class FirstMask(Exception):
    """Ends a forward pass at its first mask. It holds the tensor to be masked."""


class UpToDropout(FixedDropout):
    def mask(self, like: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        raise FirstMask(like)


def _dropout(mode: FixedDropout, func: Operator, a: dict[str, Any]) -> Tensor | None:
    x = a["input"] if "input" in a else a["self"]
    p, name = a["p"], name_of(func)
    if not a["train"] or p == 0 or x.numel() == 0:
        return None
    shape = (*x.shape[:2], *[1] * (x.ndim - 2)) if "feature" in name else x.shape
    if "alpha" not in name or p == 1:
        return x * mode.dropout_mask(x, shape, p)
    gain = ((1 - p) * (1 + p * _SELU_FLOOR**2)) ** -0.5
    kept = (x - _SELU_FLOOR) * mode.mask(x, shape, 1 - p, gain)
    return kept + gain * (1 - p) * _SELU_FLOOR


def _native_dropout(mode: FixedDropout, func: Operator, a: dict[str, Any]) -> Any:
    if a["train"] is False:
        return None
    x = a["input"]
    mask = mode.dropout_mask(x, x.shape, a["p"])
    return x * mask, (mask != 0).expand_as(x)


def _recurrent(mode: FixedDropout, func: Operator, a: dict[str, Any]) -> Any:
    """Run a stack of recurrent layers one at a time, with dropout between them."""
    n_layers, p = a["num_layers"], a["dropout"]
    if not a["train"] or p == 0 or n_layers == 1:
        return None
    name = "data" if "data" in a else "input"  # packed sequences have `data`
    x, is_lstm = a[name], isinstance(a["hx"], list | tuple)
    starts = [state.chunk(n_layers) for state in (a["hx"] if is_lstm else [a["hx"]])]
    n_weights = len(a["params"]) // n_layers
    ends = []
    for layer in range(n_layers):
        if layer and name == "input":
            x = x * mode.dropout_mask(x, x.shape, p)
        elif layer:
            # Draw as if padded, so that a time step's mask ignores the other rows.
            sizes = a["batch_sizes"]
            present = torch.arange(int(sizes[0]), device=sizes.device) < sizes[:, None]
            shape = (*present.shape, x.shape[1])
            x = x * mode.dropout_mask(x, shape, p).expand(shape)[present.to(x.device)]
        states = [start[layer] for start in starts]
        one_layer = {
            name: x,
            "hx": states if is_lstm else states[0],
            "params": a["params"][layer * n_weights : (layer + 1) * n_weights],
            "num_layers": 1,
            "dropout": 0.0,
            "train": False,
        }
        x, *end = mode.run(func, tuple((a | one_layer).values()), {})
        ends.append(end)
    return x, *map(torch.cat, zip(*ends, strict=True))


def _attention(mode: FixedDropout, func: Operator, a: dict[str, Any]) -> Tensor | None:
    if a["dropout_p"] == 0:
        return None
    query, key, value, allowed = a["query"], a["key"], a["value"], a["attn_mask"]
    if a.get("enable_gqa"):
        key, value = (
            t.repeat_interleave(query.size(-3) // t.size(-3), -3) for t in (key, value)
        )
    scale = query.size(-1) ** -0.5 if a["scale"] is None else a["scale"]
    scores = (query * scale) @ key.transpose(-2, -1)
    if a["is_causal"]:
        allowed = query.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if allowed is None:
        weights = scores.softmax(-1)
    else:
        if allowed.dtype == torch.bool:
            allowed = query.new_zeros(allowed.shape).masked_fill(~allowed, -math.inf)
        # Like torch, give zeros to a query that may attend to nothing.
        is_blind = allowed.isneginf().all(-1, keepdim=True)
        weights = (scores + allowed.masked_fill(is_blind, 0)).softmax(-1) * ~is_blind
    return weights * mode.dropout_mask(weights, weights.shape, a["dropout_p"]) @ value


def _blank(a: dict[str, Any]) -> Tensor:
    """Return an empty tensor like the one that a sampling operator would return."""
    options = {"dtype": a.get("dtype"), "device": a.get("device")}
    if (out := a.get("out")) is not None:
        options = {"dtype": out.dtype, "device": out.device}
    if "size" in a:
        return torch.empty(a["size"], **options)
    given = list_tensors([a.get("self"), a.get("mean"), a.get("std")])
    return torch.empty_like(given[0], **options)


def _bernoulli(mode: FixedDropout, func: Operator, a: dict[str, Any]) -> Tensor:
    blank, keep = _blank(a), a.get("p", a["self"])
    if isinstance(keep, Tensor):
        return blank.copy_(mode.mask(blank, blank.shape, None) < keep)
    return blank.copy_(mode.mask(blank, blank.shape, keep))


def _uniform(mode: FixedDropout, func: Operator, a: dict[str, Any]) -> Tensor:
    blank, low, high = _blank(a), a.get("from", 0), a.get("to", 1)
    return blank.copy_(low + mode.mask(blank, blank.shape, None) * (high - low))


def _integers(mode: FixedDropout, func: Operator, a: dict[str, Any]) -> Tensor:
    is_default = "size" in a and not isinstance(a.get("dtype"), torch.dtype)
    blank = _blank(a | {"dtype": torch.int64} if is_default else a)
    low = a.get("low", 0)
    spread = mode.mask(blank, blank.shape, None) * (a["high"] - low)
    return blank.copy_(low + spread.floor().clamp(max=a["high"] - low - 1))


def _normal(mode: FixedDropout, func: Operator, a: dict[str, Any]) -> Tensor:
    mode.muted_noise = True
    return _blank(a).zero_() + a.get("mean", 0)


def _rrelu(mode: FixedDropout, func: Operator, a: dict[str, Any]) -> Tensor:
    return torch.nn.functional.leaky_relu(a["self"], (a["lower"] + a["upper"]) / 2)


def _loader_seed(mode: FixedDropout, func: Operator, a: dict[str, Any]) -> Tensor:
    """Answer a DataLoader's request for a seed, and refuse other uses of `random_`."""
    if a["self"].ndim or a.get("to") is not None:
        raise ValueError(
            "The module calls torch's random_, which is not dropout. Put it behind an "
            "`if self.training` of its own."
        )
    return torch.zeros_like(a["self"])


# By operator name; the in-place form of each is covered too.
_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_REAL, _WHOLE = ("rand", "rand_like", "uniform"), ("randint", "randint_like")
UNIFORM = _REAL + _WHOLE
# The argument that holds each dropout operator's rate.
RATES = {
    **dict.fromkeys([*_DROPOUTS, "native_dropout"], "p"),
    **dict.fromkeys(RECURRENT, "dropout"),
    "scaled_dot_product_attention": "dropout_p",
}
_REWRITES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_DROPOUTS, _dropout),
    "native_dropout": _native_dropout,
    **dict.fromkeys(RECURRENT, _recurrent),
    "scaled_dot_product_attention": _attention,
    # Hand-made masks.
    "bernoulli": _bernoulli,
    **dict.fromkeys(_REAL, _uniform),
    **dict.fromkeys(_WHOLE, _integers),
    # Random, but not dropout.
    **dict.fromkeys(["normal", "randn", "randn_like"], _normal),
    "rrelu": _rrelu,
    "random": _loader_seed,
}
