"""Models with many answers per row: reducing answers, and selecting labelled ones."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._arrays.answers import Task, check_answers, fit_answers, is_labelled
from .._arrays.labels import check_label_count
from .._arrays.rows import count_rows
from .._arrays.validation import check_weights
from .._typing import Array, Data
from .block import Block

MAX_VALUES = 2**23  # the most log-probabilities that `sample_answers` keeps


def reduce_answers(values: Array, block: Block, how: str | None) -> Array:
    """Return each row's "mean" or "max" over the answers that no mask hides."""
    if values.ndim == 1:
        return values
    xp, axes = block.xp, tuple(range(1, values.ndim))
    is_seen = block.scores["mask"]() if "mask" in block.scores else values == values
    if how == "max":
        most = xp.max(xp.where(is_seen, values, -np.inf), axis=axes)
        return xp.where(most == -np.inf, 0, most)
    values = xp.where(is_seen, values, 0)
    if how is None:
        return values
    return xp.sum(values, axis=axes) / xp.sum(is_seen, axis=axes).clip(min=1)


def subsample_answers(values: Array, n_leading: int = 1) -> Array:
    """Keep a few of each row's answers, which is enough to compare two runs."""
    if values.ndim == n_leading + 1:
        return values
    flat = values.reshape(*values.shape[:n_leading], -1, values.shape[-1])
    return flat[..., :: flat.shape[-2] // 500 + 1, :].copy()


def iter_labelled(
    chain: Any, X: Data, y: Array, task: Task
) -> Iterator[tuple[Block, Array, Array]]:
    """Yield each block with its rows of y, and which of its answers count."""
    start = 0
    for block in chain.blocks(X):
        true = y[start : (start := start + len(block.log_proba))]
        true = fit_answers(true, block.log_proba.shape, task)
        counts = check_answers(true, block.log_proba.shape, task.ignored)
        if "mask" in block.scores:
            counts &= block.scores["mask"]()
        yield block, true, counts


def sample_answers(
    chain: Any, X: Data, y: Array, task: Task, n_classes: int
) -> tuple[Array, Array, Array, Array]:
    """Return the labelled answers' log-probabilities, classes, rows and columns.

    If that is over `MAX_VALUES` numbers, a random sample of the answers is returned,
    except for a multilabel net.
    """
    n_values = n_classes * sum(is_labelled(row, task.ignored).sum() for row in y)
    chance = 1 if task.labels is not None else MAX_VALUES / max(n_values, 1)
    rng, parts, start = np.random.default_rng(0), [], 0
    for block, true, counts in iter_labelled(chain, X, y, task):
        if chance < 1:
            counts[counts] = rng.random(counts.sum()) < chance
        rows, columns = np.nonzero(counts.reshape(len(true), -1))
        parts.append((block.log_proba[counts], true[counts], start + rows, columns))
        start += len(true)
    log_proba, true, rows, columns = map(np.concatenate, zip(*parts, strict=True))
    if not len(true):
        raise ValueError(
            "y has no label at any position that counts: each is marked as "
            "unlabelled, or hidden by the input's mask."
        )
    return log_proba, true.astype(int), rows, columns


def share_wrong(
    chain: Any, X: Data, y: Array, task: Task, *reducers: Any
) -> list[Array]:
    """Return each row's share of wrong answers, or NaN, and each reducer's result."""
    parts = []
    for block, true, counts in iter_labelled(chain, X, y, task):
        wrong = ((block.decision != true) & counts).reshape(len(true), -1).sum(axis=1)
        with np.errstate(invalid="ignore"):  # a row may have no label
            share = wrong / counts.reshape(len(true), -1).sum(axis=1)
        parts.append((share, *(reducer(block) for reducer in reducers)))
    return list(map(np.concatenate, zip(*parts, strict=True)))


def score_answers(chain: Any, X: Data, y: Array, task: Task, weights: Any) -> float:
    """Return the mean accuracy of the rows. A multilabel row needs all labels right."""
    check_label_count(y, count_rows(X))
    (share,) = share_wrong(chain, X, y, task)
    right = 1 - share if task.labels is None else share == 0
    weights = check_weights(weights, len(y)) * (share >= 0)
    return float(np.average(np.nan_to_num(right), weights=weights))
