"""Blocks: the predictions for a batch of consecutive rows.

Prediction methods work through one block at a time to bound their memory. Only
`sample_proba` has to hold all the passes of all the rows.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from .._arrays.containers import namespace, pad_to
from .._arrays.logits import log_softmax
from .._typing import Array

# The most values that a sampler holds at once, over passes, rows and classes.
BLOCK_VALUES = 2**20

Score = Callable[[], Array]  # returns one item per row, and is called only if needed


class Block(NamedTuple):
    """What a model says about consecutive rows, in NumPy arrays or torch tensors.

    With many answers a row, their axes lie between the rows and the classes, and the
    score "mask" may tell which of them count.
    """

    log_proba: Array  # (n_rows, n_classes)
    samples: Array | None = None  # (n_passes, n_rows, n_classes), probabilities
    scores: Mapping[str, Score] = MappingProxyType({})

    @property
    def xp(self) -> Any:
        """The functions of the array API standard, for the block's kind of array."""
        return namespace(self.log_proba)

    @property
    def proba(self) -> Array:
        return self.xp.exp(self.log_proba)

    @property
    def decision(self) -> Array:
        """Each row's predicted column: the most probable, unless a step chose."""
        if "decision" in self.scores:
            return self.scores["decision"]()
        return self.log_proba.argmax(-1)

    def with_logits(self, logits: Array) -> "Block":
        return Block(log_softmax(logits), self.samples, self.scores)

    def with_scores(self, **scores: Score) -> "Block":
        """Add scores, each of which is computed at most once."""
        added = {name: _once(score) for name, score in scores.items()}
        return Block(self.log_proba, self.samples, {**self.scores, **added})

    def favouring(self, offsets: Array) -> "Block":
        """Decide by the log-probabilities plus offsets."""
        shifted = self.log_proba + self.xp.asarray(offsets)
        return self.with_scores(decision=lambda: shifted.argmax(-1))

    def take(self, rows: slice) -> "Block":
        samples = None if self.samples is None else self.samples[:, rows]
        return Block(self.log_proba[rows], samples, part_of(self.scores, rows))


def part_of(scores: Mapping[str, Score], rows: slice) -> dict[str, Score]:
    return {k: partial(lambda f: f()[rows], score) for k, score in scores.items()}


def _once(score: Score) -> Score:
    """Like `functools.cache`, which takes longer to set up than most scores do."""
    if not callable(score):
        raise TypeError("A score must be a function: pass `lambda: values`.")
    found: list[Array] = []

    def cached() -> Array:
        if not found:
            found.append(score())
        return found[0]

    return cached


Reducer = Callable[[Block], Array]  # one item for each row of a block


def score_named(name: str) -> Reducer:
    return lambda block: block.scores[name]()


def samples_by_row(block: Block) -> Array:
    """Return (n_rows, n_passes, n_classes). A model without passes gives one."""
    samples = block.proba[None] if block.samples is None else block.samples
    return samples.swapaxes(0, 1)


def collect(blocks: Iterable[Block], n_rows: int, *reducers: Reducer) -> list[Array]:
    """Apply each reducer to every block, and return one array per reducer.

    Rows with fewer positions than others are padded with zeros.
    """
    results: list[Array] = []
    start = 0
    for block in blocks:
        parts = [reducer(block) for reducer in reducers]
        results = results or [np.empty((n_rows, *p.shape[1:]), p.dtype) for p in parts]
        stop = start + len(block.log_proba)
        for i, part in enumerate(parts):
            if part.shape[1:] != results[i].shape[1:]:
                results[i] = pad_to(results[i], part.shape)
                part = pad_to(part, results[i].shape)
            results[i][start:stop] = part[: max(n_rows - start, 0)]
        start = stop
    if start != n_rows:
        raise ValueError(
            f"X has {n_rows} rows, but the model predicted {start}. No step may add or "
            "drop rows when predicting."
        )
    return results
