"""The steps that decide which rows to trust."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from .._arrays.containers import namespace
from .._arrays.logits import pick
from .._typing import Array, Measure
from .block import Block
from .measures import reducer_of


@dataclass(frozen=True, eq=False)
class Screen:
    """Adds each row's "novelty", and whether it is "familiar"."""

    features: str  # the name of the score that holds each row's features
    distance: Callable[[Array], Array]
    threshold: float

    def __call__(self, block: Block) -> Block:
        features = block.scores[self.features]
        block = block.with_scores(novelty=lambda: self.distance(features()))
        novelty, limit = block.scores["novelty"], np.array(self.threshold)
        return block.with_scores(familiar=lambda: novelty() <= block.xp.asarray(limit))


@dataclass(frozen=True, eq=False)
class Review:
    """Adds each row's "decision", its uncertainty as "review", and "accepted"."""

    measure: Measure  # "review" here means the expected cost
    costs: Array | None  # by true and predicted class
    # One threshold, one per predicted class, or an array of those for each subgroup.
    thresholds: Array | float = np.inf
    subgroup: str | None = None  # the name of the score that holds the subgroups
    reduce: str = "max"  # how the uncertainties of a row's answers are combined
    offsets: Array | None = None  # the model's own rule, which `costs` replace

    def __call__(self, inner: Block) -> Block:
        inner = inner if self.offsets is None else inner.favouring(self.offsets)
        block = inner.with_scores(
            decision=lambda: self._decide(inner),
            review=lambda: self._uncertainty(inner),
        )
        return block.with_scores(accepted=lambda: self._accept(block))

    def _expected_costs(self, block: Block) -> Array:
        if self.costs is not None:
            return block.proba @ block.xp.asarray(self.costs)
        # The rule is the best one if missing each class costs this much.
        missed = block.proba * block.xp.asarray(softmax(self.offsets))
        return (missed.sum(-1)[:, None] - missed).clip(min=0)

    def _decide(self, block: Block) -> Array:
        if self.costs is None:
            return block.decision
        return self._expected_costs(block).argmin(-1)

    def _uncertainty(self, block: Block) -> Array:
        if self.measure == "review":
            values = block.xp.min(self._expected_costs(block), axis=-1)
        else:
            values = reducer_of(self.measure, self.reduce)(block)
        if "familiar" in block.scores:
            return block.xp.where(block.scores["familiar"](), values, np.inf)
        return values

    def _accept(self, block: Block) -> Array:
        limits = block.xp.asarray(np.array(self.thresholds))
        if self.subgroup is not None:
            limits = limits[block.scores[self.subgroup]()[:, 0]]
        if limits.ndim:
            limits = limit_for(limits, block.decision)
        return block.scores["review"]() <= limits


def limit_for(thresholds: Array, decision: Array) -> Array:
    """Return each row's threshold, given its predicted class.

    `thresholds` is one array for all rows, or has an array for each row. With many
    answers, the last entry always applies. Any earlier entries belong to the labels,
    and apply where that label is predicted "no". A row gets the lowest that applies.
    """
    xp = namespace(thresholds)
    if decision.ndim == 1:
        return (
            thresholds[decision] if thresholds.ndim == 1 else pick(thresholds, decision)
        )
    if thresholds.shape[-1] == 1:
        return thresholds[..., 0]
    by_label = xp.where(decision == 0, thresholds[..., :-1], thresholds[..., -1:])
    return xp.min(by_label, axis=-1)
