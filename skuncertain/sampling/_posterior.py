"""A Gaussian over the weights of a linear classifier, with Kronecker factors.

The Hessian of the log loss is the sum, over rows, of kron(f f', diag(p) - p p'), for
features f and probabilities p. It is replaced by the sum of the first factors times the
mean of the second (Ritter, Botev and Barber, 2018), which is exact where either is the
same for all rows. In the factors' eigenvectors, the weights are then independent.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.linalg import blas, eigh
from scipy.optimize import brentq

from .._arrays.containers import namespace
from .._arrays.logits import log_softmax, two_columns
from .._arrays.rows import iter_chunks
from .._steps.averaging import average_passes
from .._steps.block import BLOCK_VALUES
from .._typing import Array

# Above this many random numbers, passes share some. Changing it would change the
# predictions of saved models.
_MAX_NORMALS = 2**22
_MAX_DIVERGENCE = 0.002  # what the passes may add to a calibrated net's log loss


@dataclass(frozen=True)
class Posterior:
    """The Gaussian over the weights. The bias is the weight of a constant feature."""

    mean: Array  # (n_features, n_logits)
    feature_axes: Array  # (n_features, n_features), in columns
    logit_axes: Array  # (n_logits, n_logits), in columns
    scale: Array  # (n_features, n_logits), the standard deviation along a pair of axes
    prior_precision: float

    @classmethod
    def fit(
        cls,
        mean: Array,
        batches: Iterable[tuple[Array, Array]],
        row_weights: Array,
        prior_precision: float | None,
    ) -> Self:
        """Fit to features and logits. A `prior_precision` of None is estimated."""
        of_features, of_logits = _factors(batches, row_weights, *mean.shape)
        feature_values, feature_axes = _decompose(of_features)
        logit_values, logit_axes = _decompose(of_logits)
        curvature = np.outer(feature_values, logit_values)
        if prior_precision is None:
            prior_precision = _likeliest_precision(curvature, np.square(mean).sum())
        scale = 1 / np.sqrt(curvature + prior_precision)
        return cls(mean, feature_axes, logit_axes, scale, prior_precision)

    def narrowed(self, features: Array, logits: Array) -> Self:
        """Raise the prior precision until the passes keep the net's own answers.

        A net that fits its rows well has hardly any curvature on them, so the likeliest
        precision leaves noise that swamps its logits.
        """
        normals, own = self.draw_normals(0, 8), log_softmax(two_columns(logits))
        while True:
            moves = self.deviations(features, normals)
            drawn = average_passes(two_columns(logits + np.vstack([moves, -moves])))
            divergence = np.sum(np.exp(own) * (own - drawn.log_proba), axis=1).mean()
            if not divergence > _MAX_DIVERGENCE:
                return self
            more = self.prior_precision / 2
            scale, precision = (self.scale**-2 + more) ** -0.5, 3 * more
            self = replace(self, scale=scale, prior_precision=precision)

    def draw_normals(self, seed: int, n_passes: int) -> Array:
        """Return standard normal numbers of shape (n_passes, n_features, n_logits).

        Each pass is a slice of one table, and slices overlap only to keep that within
        `_MAX_NORMALS`. Each is still an exact draw, and no weight gets a number twice.
        """
        n_features, n_logits = self.mean.shape
        step = int(np.clip(_MAX_NORMALS // (n_passes * n_logits), 1, n_features))
        shape = n_features + step * (n_passes - 1), n_logits
        table = np.random.RandomState(seed).standard_normal(shape)
        return sliding_window_view(table, n_features, axis=0)[::step].swapaxes(1, 2)

    def deviations(self, features: Array, normals: Array) -> Array:
        """Return how far each pass moves the logits: (n_passes, n_rows, n_logits)."""
        xp = namespace(features)
        rotated, axes = features @ xp.asarray(self.feature_axes), self.logit_axes.T
        parts = iter_chunks(normals, max(1, BLOCK_VALUES // self.scale.size))
        scaled = (xp.asarray(part * self.scale) for part in parts)
        return xp.concat([rotated @ part @ xp.asarray(axes) for part in scaled])


def _factors(
    batches: Iterable[tuple[Array, Array]],
    row_weights: Array,
    n_features: int,
    n_logits: int,
) -> tuple[Array, Array]:
    """Return the upper triangles of the two factors."""
    of_features = np.zeros((n_features, n_features), order="F")
    products = np.zeros((n_logits, n_logits), order="F")
    shares, start = np.zeros(n_logits), 0
    for features, logits in batches:
        weights = row_weights[start : (start := start + len(features))]
        proba = np.exp(log_softmax(two_columns(logits)))[:, -n_logits:]
        of_features = _add_products(of_features, features, weights)
        products = _add_products(products, proba, weights)
        shares += weights @ proba
    if start != len(row_weights):
        raise ValueError(
            f"X has {len(row_weights)} rows, but the net got {start}. No step may add "
            "or drop rows when predicting."
        )
    return of_features, (np.diag(shares) - products) / row_weights.sum()


def _add_products(total: Array, rows: Array, weights: Array) -> Array:
    scaled = rows * np.sqrt(weights)[:, None]
    return blas.dsyrk(1.0, scaled.T, beta=1.0, c=total, overwrite_c=True)


def _decompose(factor: Array) -> tuple[Array, Array]:
    driver = "evd" if len(factor) > 1 else "ev"  # SciPy 1.11's "evd" fails on one value
    values, axes = eigh(factor, lower=False, overwrite_a=True, driver=driver)
    rounding = np.finfo(float).eps * np.abs(values).max()
    return np.where(values > rounding, values, 0), axes


def _likeliest_precision(curvature: Array, squared_norm: float) -> float:
    """Maximise the marginal likelihood (MacKay, 1992), which needs no labels.

    At the maximum, the precision times the weights' squared norm equals the effective
    number of weights. The first rises with the precision and the second falls, so
    there is just one solution.
    """
    if not (squared_norm > 0 and curvature.max() > 0):
        raise ValueError(
            "The marginal likelihood has no maximum: the last layer's weights or "
            "inputs are all zero, or the net is certain of every row. Check that the "
            "net is trained and X is scaled, or give prior_precision a number."
        )

    def slope(log_precision: float) -> float:
        precision = np.exp(log_precision)
        return (curvature / (curvature + precision)).sum() - precision * squared_norm

    low = min(curvature.max(), 0.25 / squared_norm)
    high = 2 * curvature.size / squared_norm
    return float(np.exp(brentq(slope, np.log(low), np.log(high), xtol=1e-10)))
