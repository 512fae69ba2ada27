"""Finding sharp thresholds, which a net is slow to learn by gradients."""

import numpy as np
import torch

from ..._arrays.rows import iter_chunks
from ..._typing import Array

N_CUTS = 15
_MAX_ROWS = 50_000  # their positions fit in 16 bits
_CHUNK_VALUES = 2**15  # a chunk of columns and its temporaries fit in the cache


def find_cut_points(
    table: Array, target: Array, weights: Array, folds: Array, n_members: int
) -> tuple[Array, Array]:
    """Return the columns and thresholds at which a small tree splits a member's rows.

    Both have shape (n_members, N_CUTS). An unused cut has an infinite threshold.
    """
    rows = torch.randperm(len(table), device="cpu")[:_MAX_ROWS].numpy()
    target, weights, folds = target[rows], weights[rows], folds[rows]
    ranked = [  # NaN ranks lowest
        np.unique(np.nan_to_num(column[rows], nan=-np.inf), return_inverse=True)
        for column in table.T
    ]
    ranks = np.array([ranks for _, ranks in ranked], np.uint16)
    order = np.argsort(ranks, axis=1, kind="stable").astype(np.uint16)
    # To prevent overfitting, a split must gain twice as many bits of information as it
    # takes to describe the split (minimum description length).
    bits = 2 * (np.log2(ranks.size) + target.max())
    columns = np.zeros((n_members, N_CUTS), int)
    thresholds = np.full((n_members, N_CUTS), np.inf)
    for member in range(n_members):
        own = weights * (folds != member)
        own /= own.sum()
        splits = grow_tree(ranks, order, target, own, bits * own @ own)
        for cut, (column, rank) in enumerate(splits):
            columns[member, cut] = column
            thresholds[member, cut] = ranked[column][0][rank : rank + 2].mean()
    return columns, thresholds


def grow_tree(
    ranks: Array, order: Array, target: Array, weights: Array, least_bits: float
) -> list[tuple[int, int]]:
    """Return each split's column, and the highest rank that goes left.

    It grows the tree of scikit-learn's `DecisionTreeClassifier`, by entropy and best
    first. That one's time grows with the number of classes, and this one's does not.
    `ranks` and `order` have a row for each column, and the weights sum to 1.
    """
    target = target.astype(
        np.min_scalar_type(target.max())
    )  # these sort in linear time

    def leaf(number: int, rows: Array, is_in: Array) -> tuple:
        rows = rows[is_in[rows]].reshape(len(rows), -1)
        return *_best_split(ranks, rows, target, weights), number, rows

    leaves, splits = [leaf(0, order, weights > 0)], dict[int, tuple[int, int]]()
    while len(splits) < N_CUTS:
        best = max(range(len(leaves)), key=lambda i: leaves[i][0])
        gain, column, rank, number, rows = leaves.pop(best)
        if gain < least_bits * np.log(2) or gain <= 0:
            break
        splits[number], is_left = (column, rank), ranks[column] <= rank
        if len(splits) < N_CUTS:
            leaves.append(leaf(2 * len(splits) - 1, rows, is_left))
            leaves.append(leaf(2 * len(splits), rows, ~is_left))
    return [splits[number] for number in sorted(splits)]


def _best_split(
    ranks: Array, rows: Array, target: Array, weights: Array
) -> tuple[float, int, int]:
    """Return the most information that splitting a leaf gains, the column and rank."""
    best = 0.0, 0, 0
    totals = np.bincount(target[rows[0]], weights[rows[0]])
    if np.count_nonzero(totals) < 2:
        return best
    for columns in iter_chunks(
        np.arange(len(rows)), _CHUNK_VALUES // rows.shape[1] + 1
    ):
        ordered = rows[columns].astype(np.intp)
        values = np.take_along_axis(ranks[columns], ordered, axis=1)
        gains = _gains(target[ordered], weights[ordered], totals)
        gains[values[:, :-1] == values[:, 1:]] = 0  # equal values stay together
        i, at = np.unravel_index(gains.argmax(), gains.shape)
        if gains[i, at] > best[0] + 1e-12:
            best = gains[i, at], columns[i], values[i, at : at + 2].sum(dtype=int) // 2
    return best


def _gains(labels: Array, weights: Array, totals: Array) -> Array:
    """Return the information that each split of each column's sorted rows gains.

    Moving one row from the right to the left changes only its own class's term.
    """
    by_class = np.argsort(labels, axis=1, kind="stable")
    own = np.take_along_axis(weights, by_class, axis=1)
    classes = np.sort(labels[0])
    total = totals[classes]
    left = own.cumsum(axis=1) - (totals.cumsum() - totals)[classes]
    terms = _mixing(left, total)
    terms[:, 1:] -= terms[:, :-1] * (classes[1:] == classes[:-1])
    np.put_along_axis(changes := np.empty_like(terms), by_class, terms, axis=1)
    whole = _mixing(weights.cumsum(axis=1), totals.sum())
    return (whole - changes.cumsum(axis=1))[:, :-1]


def _mixing(part: Array, total: Array) -> Array:
    """Return a total weight times the entropy of dividing it in two."""
    part, rest = part.clip(min=1e-300), (total - part).clip(min=1e-300)
    return total * np.log(total) - part * np.log(part) - rest * np.log(rest)
