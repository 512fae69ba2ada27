"""A calibration error without bins."""

from typing import Any

import numpy as np
from scipy.fft import dct, idct
from scipy.integrate import trapezoid
from scipy.optimize import brentq

from .._typing import Data
from ._forecasts import Forecast, iter_forecasts

_N_CELLS = 2**13


def smooth_calibration_error(
    y_true: Data,
    y_proba: Data,
    *,
    kind: str = "auto",
    labels: Data | None = None,
    pos_label: Any = None,
    sample_weight: Data | None = None,
    ignore_index: int = -100,
) -> float:
    """Return a calibration error that needs no bins (the smooth ECE).

    It has nothing to tune, and a small change in the probabilities makes only a small
    change in the result. The differences between outcomes and probabilities are
    smoothed with a Gaussian kernel, reflected at 0 and 1, and the error is their mean
    absolute value. The kernel's width is chosen to equal the resulting error [1]_.

    Parameters
    ----------
    y_true, y_proba : array-like
        True labels and probabilities, as in :func:`expected_calibration_error`. Each
        row may have one class, several labels, or a class for each token or pixel.
    kind, labels, pos_label, sample_weight, ignore_index : optional
        See :func:`expected_calibration_error`.

    Returns
    -------
    error : float
        Between 0 and 1; lower is better.

    References
    ----------
    .. [1] J. Błasiok and P. Nakkiran, "Smooth ECE: Principled Reliability Diagrams via
       Kernel Smoothing", ICLR, 2024.

    Examples
    --------
    >>> from skuncertain.metrics import smooth_calibration_error
    >>> round(smooth_calibration_error([1, 1, 1, 0], [0.9, 0.9, 0.9, 0.9]), 2)
    0.15
    """
    forecasts = iter_forecasts(
        y_true, y_proba, kind, labels, pos_label, sample_weight, ignore_index
    )
    return float(np.mean([_smooth_error(forecast) for forecast in forecasts]))


def _smooth_error(forecast: Forecast) -> float:
    proba = forecast.proba.astype(np.float64)
    residuals = (forecast.happened - proba) * forecast.weights / forecast.weights.sum()
    # Share each residual between the two nearest points of a grid.
    left = np.minimum((proba * _N_CELLS).astype(int), _N_CELLS - 1)
    to_right = residuals * (proba * _N_CELLS - left)
    mass = np.bincount(left, residuals - to_right, _N_CELLS + 1)
    mass += np.bincount(left + 1, to_right, _N_CELLS + 1)
    mass[[0, -1]] *= 2  # each end coincides with its reflection
    # After a cosine transform, smoothing with a reflected Gaussian is a multiplication.
    cosines, frequencies = dct(mass, type=1), np.pi * np.arange(_N_CELLS + 1)

    def excess(width: float) -> float:
        damping = np.exp(-np.minimum((frequencies * width) ** 2 / 2, 100))
        return trapezoid(np.abs(idct(cosines * damping, type=1))) - width

    return min(brentq(excess, 0, 2), 1.0)
