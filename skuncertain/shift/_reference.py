"""Novelty: the distance from a row's features to the nearest few training rows' mean.

An unusual row may change the size of the features, as an extreme number does, or only
their direction, as a strange image does. To catch both, the features are concatenated
with a copy of themselves that is rescaled to a fixed length.

The distance is the Mahalanobis distance, under the covariance within classes. It is
computed on the leading principal components, plus one term for the residual.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.neighbors import NearestNeighbors
from sklearn.utils.extmath import randomized_svd, row_norms

from .._arrays.containers import is_tensor, namespace
from .._arrays.rows import iter_chunks
from .._arrays.validation import FEWEST_STORED
from .._typing import Array

MAX_ROWS = 4096
MAX_DIRECTIONS = 128
_SHRINKAGE = 0.1  # this share of the mean variance is added in every direction
_FAR = 1e12  # coordinates are clipped here, so that their squares fit in float32
_TINY = 1e-30
_SEARCH_ROWS = 128  # their products with the known rows fit in the cache

Features = Any  # an array, or a CSR matrix


@dataclass(frozen=True, eq=False)
class Reference:
    length: float  # to which the copy of the features is rescaled
    mean: Array
    directions: Array  # (2 * n_features, n_directions); projects and whitens
    variances: Array  # along each direction, before whitening
    rest_variance: float  # the mean variance of the discarded components
    points: Array  # means of nearby rows, projected and whitened
    half_squares: Array  # half of each point's squared length

    @classmethod
    def fit(cls, features: Features, classes: Array) -> Self:
        """Learn from at most `MAX_ROWS` rows, whose classes are numbered."""
        length = float(row_norms(features).mean())
        table = _beside_copy(features, length)
        (n_rows, width), mean = table.shape, np.asarray(table.mean(axis=0)).ravel()
        # Centring would make a sparse table dense, so its SVD is left uncentred.
        centred = table if sparse.issparse(table) else table - mean
        basis = randomized_svd(centred, MAX_DIRECTIONS, n_iter=4, random_state=0)[2].T
        inside = table @ basis - mean @ basis
        total = _squared_distances(table, mean).mean()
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
        whiten = rotation / np.sqrt(variances)
        points = _local_means((inside @ whiten).astype(np.float32))
        return cls(
            length=length,
            mean=mean,
            directions=basis @ whiten,
            variances=variances,
            rest_variance=rest / max(width - len(variances), 1) + floor,
            points=points,
            half_squares=row_norms(points, squared=True) / 2,
        )

    def distance(self, features: Features) -> Array:
        """Return each row's distance, which no other row affects."""
        xp, table = namespace(features), _beside_copy(features, self.length)
        points = table @ xp.asarray(self.directions)
        points = points - xp.asarray(self.mean @ self.directions)
        rest = _squared_distances(table, xp.asarray(self.mean))
        rest = rest - (points * points) @ xp.asarray(self.variances)
        points = points.clip(-_FAR, _FAR)
        # float32 rounding varies with the batch, so use it only to find the neighbour.
        nearest = self._nearest(xp.astype(points, xp.float32))
        squares = _squares(points - xp.asarray(self.points)[nearest])
        return xp.sqrt(squares + rest.clip(min=0) / self.rest_variance)

    def _nearest(self, points: Array) -> Array:
        known, halves = map(namespace(points).asarray, (self.points, self.half_squares))
        if is_tensor(points):  # an exported graph cannot loop over chunks
            return (points @ known.T - halves).argmax(1)
        products = (rows @ known.T for rows in iter_chunks(points, _SEARCH_ROWS))
        return np.concatenate([np.subtract(p, halves, p).argmax(1) for p in products])


def _local_means(points: Array) -> Array:
    """Replace points by the means of small clusters, so that no one row is stored.

    This is known as microaggregation. The most isolated point that is left takes its
    nearest neighbours, and any spare points join the last cluster.
    """
    search = NearestNeighbors(algorithm="brute").fit(points)
    reach = search.kneighbors(points, min(FEWEST_STORED, len(points)))[0][:, -1]
    cost = row_norms(points, squared=True) / 2  # it is infinite once a point is taken
    means, n_left = [], len(points)
    for point in np.argsort(-reach, kind="stable"):
        if cost[point] < np.inf:
            size = FEWEST_STORED if n_left >= 2 * FEWEST_STORED else n_left
            near = np.argpartition(cost - points @ points[point], size - 1)[:size]
            means.append(points[near].mean(axis=0))
            cost[near], n_left = np.inf, n_left - size
    return np.array(means)


def _beside_copy(features: Features, length: float) -> Features:
    if sparse.issparse(features):
        scales = sparse.diags(length / (row_norms(features) + _TINY))
        return sparse.hstack([features, scales @ features], format="csr")
    xp = namespace(features)
    features = xp.where(xp.isnan(features), _FAR, features).clip(-_FAR, _FAR)
    scales = length / xp.sqrt(_squares(features)).clip(min=_TINY)
    return xp.concat([features, scales[:, None] * features], axis=1)


def _squared_distances(table: Features, mean: Array) -> Array:
    if sparse.issparse(table):
        return row_norms(table, squared=True) - 2 * (table @ mean) + mean @ mean
    return _squares(table - mean)


def _squares(table: Array) -> Array:
    return (table * table).sum(1)
