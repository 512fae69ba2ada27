"""Summarising rows as points, in a space where distances are comparable."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.neighbors import NearestNeighbors
from sklearn.utils.extmath import randomized_svd, row_norms

from .._typing import Array

_SHRINKAGE = 0.1  # this share of the mean variance is added in every direction

Features = Any  # an array, or a CSR matrix


class Whitened(NamedTuple):
    mean: Array
    directions: Array  # (n_features, n_directions); projects and whitens
    variances: Array  # along each direction, before whitening
    rest_variance: float  # the mean variance of the discarded components
    rows: Array  # centred, projected and whitened


def whiten(table: Features, classes: Array, n_directions: int) -> Whitened:
    """Take the leading principal components, with unit variance within the classes."""
    (n_rows, width), mean = table.shape, np.asarray(table.mean(axis=0)).ravel()
    # Centring would make a sparse table dense, so its SVD is left uncentred.
    centred = table if sparse.issparse(table) else table - mean
    basis = randomized_svd(centred, n_directions, n_iter=4, random_state=0)[2].T
    inside = table @ basis - mean @ basis
    total = squared_distances(table, mean).mean()
    rest = max(total - row_norms(inside, squared=True).mean(), 0)

    counts = np.bincount(classes)
    sums = np.zeros((len(counts), inside.shape[1]))
    np.add.at(sums, classes, inside)
    within = inside - sums[classes] / counts[classes, None]
    variances, rotation = np.linalg.eigh(within.T @ within / n_rows)
    # A class with one row, or with equal rows, shows no variance.
    floor = _SHRINKAGE * max(variances.sum() + rest, total / 100) / width
    floor = floor if total > 1e-12 * (mean @ mean) else 1.0
    variances = variances.clip(min=0) + floor
    scaled = rotation / np.sqrt(variances)
    rest_variance = rest / max(width - len(variances), 1) + floor
    return Whitened(mean, basis @ scaled, variances, rest_variance, inside @ scaled)


def local_means(points: Array, size: int) -> Array:
    """Replace points by the means of small clusters, so that no one row is stored.

    This is known as microaggregation. The most isolated point that is left takes its
    nearest neighbours, and any spare points join the last cluster.
    """
    search = NearestNeighbors(algorithm="brute").fit(points)
    reach = search.kneighbors(points, min(size, len(points)))[0][:, -1]
    cost = row_norms(points, squared=True) / 2  # it is infinite once a point is taken
    means, n_left = [], len(points)
    for point in np.argsort(-reach, kind="stable"):
        if cost[point] < np.inf:
            n_taken = size if n_left >= 2 * size else n_left
            near = np.argpartition(cost - points @ points[point], n_taken - 1)[:n_taken]
            means.append(points[near].mean(axis=0))
            cost[near], n_left = np.inf, n_left - n_taken
    return np.array(means)


def squared_distances(table: Features, mean: Array) -> Array:
    if sparse.issparse(table):
        return row_norms(table, squared=True) - 2 * (table @ mean) + mean @ mean
    return squares(table - mean)


def squares(table: Array) -> Array:
    return (table * table).sum(1)
