"""A cautious temperature, for the few rows that a net has already validated on.

Early stopping leaves most nets close to calibrated on those rows, so the noise of a
fitted temperature costs more than it gains. A prior with a sharp peak at T = 1 and
heavy tails ignores weak evidence, and still follows strong evidence.
"""

import numpy as np
from scipy.special import softmax

from .._arrays.validation import count_fitted_rows
from .._typing import Array
from ._matrix import smoothed_log_proba
from ._scaling import TemperatureScaling

_PRIOR_SCALE = 0.1  # of the Cauchy prior on log T
_LIMIT = 12.0  # of |log T|
_GRID = 41


class ShrunkTemperature(TemperatureScaling):
    """The posterior mean of log T, and a uniform share that bounds any row's loss."""

    def _solve(self, logits: Array, y: Array, weights: Array) -> None:
        n_rows = count_fitted_rows(weights)
        weights = weights * (n_rows / weights.sum())
        # Classes come first, since NumPy sums over a short last axis slowly.
        gaps = np.ascontiguousarray(
            (logits - logits.max(axis=1, keepdims=True)).T, float
        )
        true = weights @ gaps[y, np.arange(len(y))]
        # The grid is even in u = asinh(log T / scale), and so is dense near T = 1. The
        # prior's density in u is proportional to 1 / cosh(u).
        high = np.arcsinh(_LIMIT / _PRIOR_SCALE)
        low = -high
        for _ in range(4):  # each round zooms in on where the posterior lies
            grid = np.linspace(low, high, _GRID)
            logs = _PRIOR_SCALE * np.sinh(grid)
            losses = [
                weights @ np.log(np.exp(gaps / t).sum(axis=0)) - true / t
                for t in np.exp(logs)
            ]
            fit = -np.log(np.cosh(grid)) - losses
            likely = np.flatnonzero(fit > fit.max() - 12)
            if len(likely) > _GRID // 3:
                break
            low, high = grid[np.clip([likely[0] - 1, likely[-1] + 1], 0, _GRID - 1)]
        self.temperature_ = float(np.exp(softmax(fit) @ logs))
        self.smoothing_ = 0.1 / (n_rows + 1)

    def _scale(self, logits: Array) -> Array:
        return smoothed_log_proba(logits / self.temperature_, self.smoothing_)
