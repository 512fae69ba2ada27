"""Calibration errors."""

from typing import Any

import numpy as np

from .._typing import Data
from ._bins import make_bins
from ._forecasts import iter_forecasts


def expected_calibration_error(
    y_true: Data,
    y_proba: Data,
    *,
    n_bins: int = 10,
    strategy: str = "uniform",
    kind: str = "auto",
    labels: Data = None,
    pos_label: Any = None,
    sample_weight: Data = None,
) -> float:
    """Return the mean gap between stated probability and observed frequency.

    Rows are binned by probability, and each row takes the gap of its bin. Chance alone
    makes it about 0.06 on 200 rows, and predicting the class frequencies scores about
    0, so read it beside the log loss.

    Parameters
    ----------
    y_true : array-like of shape (n_samples,)
        True labels.
    y_proba : array-like of shape (n_samples, n_classes) or (n_samples,)
        Probabilities. One column is the probability of the positive class.
    n_bins : int, default=10
        Number of bins.
    strategy : {"uniform", "quantile"}, default="uniform"
        Uniform bins are `[lo, hi)`, and the last includes 1. Quantile bins hold equal
        weight, and never split rows of equal probability.
    kind : {"auto", "positive", "top_label", "classwise"}, default="auto"
        Which probability to judge: the positive class's, the highest, or each class's
        against the rest, averaging the results. "auto" is "positive" for two classes
        and "top_label" otherwise.
    labels : array-like of shape (n_classes,), default=None
        The label of each column. A true label that is not among them counts as a miss.
        By default they are `y_true`'s labels in sorted order, or column numbers where
        a class is absent and that reading is not in doubt.
    pos_label : label, default=None
        The positive class. By default it is the second of two.
    sample_weight : array-like of shape (n_samples,), default=None
        A weight of 2 counts as the row twice.

    Returns
    -------
    error : float
        Between 0 and 1; lower is better.

    Examples
    --------
    >>> from skuncertain.metrics import expected_calibration_error
    >>> round(expected_calibration_error([1, 1, 1, 0], [0.9, 0.9, 0.9, 0.9]), 2)
    0.15
    """
    forecasts = iter_forecasts(y_true, y_proba, kind, labels, pos_label, sample_weight)
    binned = (make_bins(forecast, n_bins, strategy) for forecast in forecasts)
    return float(np.mean([bins.share @ np.abs(bins.gap) for bins in binned]))
