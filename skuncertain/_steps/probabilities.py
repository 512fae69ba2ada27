"""The steps that change a block's probabilities."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .._arrays.containers import namespace
from .._arrays.labels import find_columns
from .._arrays.logits import make_finite
from .._typing import Array
from .block import Block


@dataclass(frozen=True, eq=False)
class Calibrate:
    scale: Callable[[Array], Array]  # from finite logits to better ones
    has_channels: bool = False  # whether axis 1 holds labels, which `scale` takes last

    def __call__(self, block: Block) -> Block:
        logits: Any = make_finite(block.log_proba)
        if not self.has_channels:
            return block.with_logits(self.scale(logits))
        return block.with_logits(self.scale(logits.swapaxes(1, -2)).swapaxes(1, -2))


@dataclass(frozen=True, eq=False)
class CorrectBySubgroup:
    subgroup: str  # the name of the score that holds each row's subgroup
    slopes: Array  # (n_subgroups, 1)
    intercepts: Array  # (n_subgroups, n_classes)

    def __call__(self, block: Block) -> Block:
        rows = block.scores[self.subgroup]()[:, 0]
        slopes, intercepts = map(block.xp.asarray, (self.slopes, self.intercepts))
        return block.with_logits(block.log_proba * slopes[rows] + intercepts[rows])


@dataclass(frozen=True, eq=False)
class Reweight:
    log_factors: Array  # one for each class

    def __call__(self, block: Block) -> Block:
        logits = make_finite(block.log_proba)  # the only class left may have share 0
        return block.with_logits(logits + block.xp.asarray(self.log_factors))


@dataclass(frozen=True, eq=False)
class Arrange:
    """Orders the columns by `classes`. A class without a column gets probability 0."""

    labels: Array | None  # of the incoming columns; a net may have extra columns
    classes: Array | None

    def __call__(self, block: Block) -> Block:
        samples = None if block.samples is None else self.columns(block.samples, 0)
        block = Block(block.log_proba, samples, block.scores)
        return block.with_logits(self.columns(block.log_proba))

    def is_needed(self, width: int) -> bool:
        if self.classes is None or self.labels is None:
            return False
        return width != len(self.classes) or not self._is_in_order

    @cached_property
    def _is_in_order(self) -> bool:
        return np.asarray(self.classes).tolist() == np.asarray(self.labels).tolist()

    def columns(self, values: Array, missing: float = -np.inf) -> Array:
        if not self.is_needed(values.shape[-1]):
            return values
        assert self.classes is not None
        assert self.labels is not None
        xp, columns = namespace(values), find_columns(self.classes, self.labels)
        taken = xp.take(values, xp.asarray(columns.clip(min=0)), axis=-1)
        return xp.where(xp.asarray(columns >= 0), taken, missing)
