"""Novelty: the distance from a row's features to the nearest few training rows' mean.

An unusual row may change the size of the features, as an extreme number does, or only
their direction, as a strange image does. To catch both, the features are concatenated
with a copy of themselves that is rescaled to a fixed length.

The distance is the Mahalanobis distance, under the covariance within classes. It is
computed on the leading principal components, plus one term for the residual.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse
from sklearn.utils.extmath import row_norms

from .._arrays.containers import is_tensor, namespace
from .._arrays.points import Features, local_means, squared_distances, squares, whiten
from .._arrays.rows import iter_chunks
from .._arrays.validation import FEWEST_STORED
from .._typing import Array

MAX_ROWS = 4096
MAX_DIRECTIONS = 128
_FAR = 1e12  # coordinates are clipped here, so that their squares fit in float32
_TINY = 1e-30
_SEARCH_ROWS = 128  # their products with the known rows fit in the cache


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
        space = whiten(_beside_copy(features, length), classes, MAX_DIRECTIONS)
        points = local_means(space.rows.astype(np.float32), FEWEST_STORED)
        return cls(length, *space[:-1], points, row_norms(points, squared=True) / 2)

    def distance(self, features: Features) -> Array:
        """Return each row's distance, which no other row affects."""
        xp, table = namespace(features), _beside_copy(features, self.length)
        points = table @ xp.asarray(self.directions)
        points = points - xp.asarray(self.mean @ self.directions)
        rest = squared_distances(table, xp.asarray(self.mean))
        rest = rest - (points * points) @ xp.asarray(self.variances)
        points = points.clip(-_FAR, _FAR)
        # float32 rounding varies with the batch, so use it only to find the neighbour.
        nearest = self._nearest(xp.astype(points, xp.float32))
        inside = squares(points - xp.asarray(self.points)[nearest])
        return xp.sqrt(inside + rest.clip(min=0) / self.rest_variance)

    def _nearest(self, points: Array) -> Array:
        known, halves = map(namespace(points).asarray, (self.points, self.half_squares))
        if is_tensor(points):  # an exported graph cannot loop over chunks
            return (points @ known.T - halves).argmax(1)
        products = (rows @ known.T for rows in iter_chunks(points, _SEARCH_ROWS))
        return np.concatenate([np.subtract(p, halves, p).argmax(1) for p in products])


def _beside_copy(features: Features, length: float) -> Features:
    if sparse.issparse(features):
        scales = sparse.diags(length / (row_norms(features) + _TINY))
        return sparse.hstack([features, scales @ features], format="csr")
    xp = namespace(features)
    features = xp.where(xp.isnan(features), _FAR, features).clip(-_FAR, _FAR)
    scales = length / xp.sqrt(squares(features)).clip(min=_TINY)
    return xp.concat([features, scales[:, None] * features], axis=1)
