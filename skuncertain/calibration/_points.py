"""How far a row lies from each class, and how much that says about its label."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import softmax

from .._arrays.containers import is_tensor, namespace
from .._arrays.logits import log_softmax, pick
from .._arrays.points import Features, local_means, squares, whiten
from .._arrays.validation import count_fitted_rows
from .._typing import Array

_MAX_DIRECTIONS = 64
_FAR = 1e12  # features are clipped here, so that their squares stay finite
_SEARCH_VALUES = 2**17  # the products of some rows with all points fit in the cache
_PRIOR_SCALES = 0.25, 0.5, 1, 2, 4


@dataclass(frozen=True, eq=False)
class ClassPoints:
    """Means of nearby rows of the same class, in the features of one layer."""

    limits: Array  # of each feature's size, so that no new extreme hides the others
    directions: Array  # (n_features, n_directions); projects and whitens
    centre: Array  # the mean row, projected
    points: Array  # (n_directions + 1, n_points): -2 * point, and its squared length
    has_points: Array  # for each class
    starts: Array  # where the points of each of those classes begin
    floor: float  # added to each squared distance, so that no row lies at 0

    @classmethod
    def fit(cls, features: Features, true: Array, n_classes: int, size: int) -> Self:
        """A class with fewer than `size` rows gets no point."""
        if not sparse.issparse(features):
            features = np.nan_to_num(features).clip(-_FAR, _FAR)
        largest = sparse.csr_matrix(abs(features).max(axis=0)).toarray()[0]
        # The largest value is someone's own, so it is rounded up.
        limits = np.where(largest > 0, 2 ** np.ceil(np.log2(largest.clip(1e-300))), 0)
        space = whiten(features, true, _MAX_DIRECTIONS)
        by_class = (space.rows[true == label] for label in range(n_classes))
        means = [local_means(z, size) if len(z) >= size else z[:0] for z in by_class]
        points, counts = np.vstack(means), np.array(list(map(len, means)))
        return cls(
            limits=limits * counts.any(),
            directions=space.directions * counts.any(),
            centre=space.mean @ space.directions * counts.any(),
            points=np.vstack([-2 * points.T, squares(points)]),
            has_points=counts > 0,
            starts=(counts.cumsum() - counts)[counts > 0],
            floor=1e-3 * max(np.median(squares(space.rows)), 1e-3),
        )

    def nearness(self, features: Features, log_proba: Array) -> Array:
        """Return minus the log of the squared distance to each class's nearest point.

        A class without points gets the mean of the others, weighted by their
        probabilities, so that it neither gains nor loses.
        """
        xp = namespace(log_proba)
        if len(self.starts) < 2:
            return xp.zeros_like(log_proba)
        near = -xp.log(self._distances(features).clip(min=0) + self.floor)
        if len(self.starts) == len(self.has_points):
            return near
        known = xp.take(log_proba, xp.asarray(np.flatnonzero(self.has_points)), axis=1)
        mean = (near * xp.exp(log_softmax(known))).sum(1)[:, None]
        columns = np.where(self.has_points, self.has_points.cumsum(), 0)
        return xp.take(xp.concat([mean, near], axis=1), xp.asarray(columns), axis=1)

    def _distances(self, features: Features) -> Array:
        if is_tensor(features):  # an exported graph cannot loop over chunks
            xp = namespace(features)
            rows = self._clip(features) @ xp.asarray(self.directions) - xp.asarray(
                self.centre
            )
            table = rows @ xp.asarray(self.points[:-1]) + xp.asarray(self.points[-1])
            edges = pairwise([*self.starts.tolist(), self.points.shape[1]])
            least = [xp.min(table[:, start:stop], axis=1) for start, stop in edges]
            return xp.stack(least, axis=1) + squares(rows)[:, None]
        rows = np.ones((features.shape[0], len(self.points)))
        np.subtract(
            self._clip(features) @ self.directions, self.centre, out=rows[:, :-1]
        )
        size = _SEARCH_VALUES // self.points.shape[1] + 1
        chunks = (rows[i : i + size] @ self.points for i in range(0, len(rows), size))
        least = [np.minimum.reduceat(chunk, self.starts, axis=1) for chunk in chunks]
        return np.vstack(least) + np.einsum("ij,ij->i", *[rows[:, :-1]] * 2)[:, None]

    def _clip(self, features: Features) -> Features:
        """Clip the features at their limits, and replace NaN by 0."""
        if sparse.issparse(features):
            (features := features.tocsr(copy=True)).sum_duplicates()
            limits = self.limits[features.indices]
            features.data = features.data.clip(-limits, limits)
            return features
        xp = namespace(features)
        limits = xp.asarray(self.limits)
        features = features.clip(-limits, limits)
        if is_tensor(features) or np.isnan(features.max()):
            return xp.where(xp.isnan(features), 0, features)
        return features


def fit_coefficients(scores: Array, true: Array, weights: Array) -> Array:
    """Fit a coefficient for each of `scores`, of shape (n_scores, n_rows, n_classes).

    The first score is the model's log-probability. A normal prior pulls its coefficient
    toward 1, and the others toward 0. The best fits under a few scales of that prior
    are averaged by their evidence, so that weak evidence changes little.
    """
    weights = weights * (count_fitted_rows(weights) / weights.sum())
    start, observed = np.eye(len(scores))[0], pick(scores, true) @ weights

    def predict(coef: Array) -> tuple[Array, Array]:
        log_proba = log_softmax(np.tensordot(coef, scores, 1))
        return log_proba, np.einsum("snk,nk->sn", scores, np.exp(log_proba))

    def loss_and_gradient(coef: Array, ridge: Array) -> tuple[float, Array]:
        (log_proba, expected), pull = predict(coef), ridge * (coef - start)
        loss = pull @ (coef - start) / 2 - weights @ pick(log_proba, true)
        return loss, expected @ weights - observed + pull

    fits, log_evidence = [start], []
    for scale in _PRIOR_SCALES:
        ridge = (1 + 3 * start) / scale**2  # the model's own is half as uncertain
        bounds = [(0, None)] * len(start)  # being near a class never counts against it
        fit = minimize(loss_and_gradient, fits[-1], (ridge,), jac=True, bounds=bounds)
        log_proba, expected = predict(fit.x)
        spread = np.sqrt(np.exp(log_proba) * weights[:, None])
        spread = (spread * (scores - expected[..., None])).reshape(len(start), -1)
        volume = np.linalg.slogdet(np.eye(len(start)) + spread @ spread.T / ridge)[1]
        fits.append(fit.x)
        log_evidence.append(-fit.fun - volume / 2)  # Laplace's approximation
    return softmax(log_evidence) @ fits[1:]
