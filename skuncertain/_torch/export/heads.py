"""What each wrapper does to its inner model's predictions, in torch and in float64.

Functions that return a `Head` make its constants, which a trace must find ready.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._typing import Array
from .measures import OF_PROBA, OF_SAMPLES, constant

_FLOOR = math.log(np.finfo(np.float64).eps)


class Block(NamedTuple):
    """Like the `Block` of arrays."""

    log_proba: Tensor
    samples: Tensor | None = None
    scores: Mapping[str, Tensor] = MappingProxyType({})
    # For each output that is a decision, the rows for which rounding could change it.
    is_close: Mapping[str, Tensor] = MappingProxyType({})

    def measure(self, name: str) -> Tensor:
        if name in OF_SAMPLES and self.samples is not None:
            return OF_SAMPLES[name](self.samples)
        if name in OF_PROBA:
            return OF_PROBA[name](self.log_proba.exp())
        return self.scores[name]


Head = Callable[[Block], Block]


def read_module(output: str, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """Return `to_logits`, for a module that computes in `dtype`."""
    info = torch.finfo(dtype)
    tiny, gap = constant(info.smallest_normal * info.eps), constant(info.eps / 2)

    def read(raw: Tensor) -> Tensor:
        logits = values = raw.double()
        if output == "proba":
            logits = torch.where(values < tiny, tiny, values).log()
        if values.shape[-1] > 1:
            return logits
        if output != "logits":
            rest = 1 - (values if output == "proba" else values.exp())
            logits = logits - torch.where(rest < gap, gap, rest).log()
        return _two_columns(logits)

    return read


def _two_columns(logit: Tensor) -> Tensor:
    return torch.cat([torch.zeros_like(logit), logit], dim=-1)


def arrange(columns: Array, width: int) -> Callable[[Tensor, float], Tensor]:
    """Return `Reader.arrange`. A class that has no column has -1 in `columns`."""
    if np.array_equal(columns, np.arange(width)):
        return lambda values, missing: values
    index, is_missing = torch.tensor(columns.clip(min=0)), torch.tensor(columns < 0)
    return lambda values, missing: values.index_select(-1, index).masked_fill(
        is_missing, missing
    )


def linear_passes(drawn: Array, has_bias: bool) -> Callable[[Tensor], Tensor]:
    """Return the function from features to logits, for each draw of a linear layer."""
    weights = constant(np.ascontiguousarray(drawn[:, :-1] if has_bias else drawn))
    bias = constant(drawn[:, -1:] * has_bias)
    return lambda features: features.double()[None] @ weights + bias


def average_passes(logits: Tensor) -> Block:
    log_samples = logits.log_softmax(dim=2)
    return Block(_log_mean(log_samples), log_samples.exp())


def average_members(blocks: Sequence[Block]) -> Block:
    samples = [
        block.log_proba.exp()[None] if block.samples is None else block.samples
        for block in blocks
    ]
    log_proba = _log_mean(torch.stack([block.log_proba for block in blocks]))
    return Block(log_proba, torch.cat(samples))


def _log_mean(log_proba: Tensor) -> Tensor:
    top = log_proba.amax(dim=0).clamp(min=-1e30)  # a class may be -inf throughout
    return (log_proba - top).exp().mean(dim=0).log() + top


def _make_finite(log_proba: Tensor) -> Tensor:
    is_impossible = log_proba == -math.inf
    lowest = log_proba.masked_fill(is_impossible, 0).amin(dim=1, keepdim=True)
    return torch.where(is_impossible, lowest.clamp(max=_FLOOR), log_proba)


def _rescale(scale: Callable[[Tensor], Tensor]) -> Head:
    return lambda block: block._replace(
        log_proba=scale(_make_finite(block.log_proba)).log_softmax(dim=1)
    )


def temperature_scaling(temperature: float) -> Head:
    divisor = constant(temperature)
    return _rescale(lambda logits: logits / divisor)


def matrix_scaling(
    temperature: float, smoothing: float, coef: Array, intercept: Array
) -> Head:
    weights, bias = constant(coef.T.copy()), constant(intercept)
    if len(intercept) == 1:
        return _rescale(lambda z: _two_columns((z[:, 1:] - z[:, :1]) * weights + bias))
    divisor, uniform = constant(temperature), constant(1 / len(intercept))
    share = constant(smoothing)

    def scale(logits: Tensor) -> Tensor:
        proba = (logits / divisor).softmax(dim=1)
        x = (proba + share * (uniform - proba)).log()
        return (x @ weights if weights.ndim == 2 else x * weights) + bias

    return _rescale(scale)


def prior_shift(priors: Array, source_priors: Array) -> Head:
    if np.array_equal(priors, source_priors):
        return lambda block: block
    shift = constant(priors / source_priors).log()
    return _rescale(lambda logits: logits + shift)


def screen(
    distance: Callable[[Tensor], Tensor], threshold: float
) -> Callable[[Block, Sequence[Tensor]], Block]:
    """Return what adds novelty to a block, from the features of each of its nets."""
    limit = constant(threshold)

    def add(block: Block, features: Sequence[Tensor]) -> Block:
        novelty = distance(torch.cat([part.double() for part in features], dim=1))
        return block._replace(
            scores={**block.scores, "novelty": novelty, "familiar": novelty <= limit},
            is_close={**block.is_close, "familiar": _is_close(novelty, limit)},
        )

    return add


def review(measure: str, threshold: Array | float, costs: Array | None) -> Head:
    """Decide and review, by one threshold or by one for each predicted class."""
    limits, matrix = constant(threshold), None if costs is None else constant(costs)

    def add(block: Block) -> Block:
        proba = block.log_proba.exp()
        gains = proba if matrix is None else -(proba @ matrix)
        decision, is_tied = gains.argmax(dim=1), _is_tied(gains)
        values = -gains.amax(dim=1) if measure == "review" else block.measure(measure)
        limit = limits.index_select(0, decision) if limits.ndim else limits
        is_close = _is_close(values, limit) | (is_tied & (limits.ndim > 0))
        if "familiar" in block.scores:
            values = values.masked_fill(~block.scores["familiar"], math.inf)
            is_close = is_close | block.is_close["familiar"]
        scores = {"decision": decision, "review": values, "accepted": values <= limit}
        return block._replace(
            scores={**block.scores, **scores},
            is_close={**block.is_close, "prediction": is_tied, "accepted": is_close},
        )

    return add


def _is_tied(gains: Tensor) -> Tensor:
    return _is_close(gains, gains.amax(dim=1, keepdim=True)).sum(dim=1) > 1


def _is_close(values: Tensor, limit: Tensor) -> Tensor:
    return (values - limit).abs() <= 1e-4 * values.abs() + 1e-6


def close_calls(block: Block) -> dict[str, Tensor]:
    """Return, for each output that is a decision, the rows where it may differ."""
    return {"prediction": _is_tied(block.log_proba.exp()), **block.is_close}


def outputs(block: Block, measure: str, columns: Sequence[str]) -> dict[str, Tensor]:
    """Return what an exported model does. A row of NaN gets no class, and no trust."""
    proba = block.log_proba.exp()
    is_void = proba.sum(dim=1).isnan()
    decision = block.scores.get("decision", proba.argmax(dim=1))
    scores = {"uncertainty": block.measure(measure)}
    scores |= {name: block.scores[name] for name in columns}
    return {
        "probabilities": proba,
        "prediction": decision.masked_fill(is_void, proba.shape[1]),
        **{
            name: score & ~is_void
            if score.dtype == torch.bool
            else score.masked_fill(is_void, math.nan)
            for name, score in scores.items()
        },
    }
