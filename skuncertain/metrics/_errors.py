"""Calibration errors over bins."""

from typing import Any

import numpy as np

from .._typing import Data
from ._bins import Bins, make_bins
from ._forecasts import iter_forecasts


def expected_calibration_error(
    y_true: Data,
    y_proba: Data,
    *,
    n_bins: int = 10,
    strategy: str = "uniform",
    kind: str = "auto",
    labels: Data | None = None,
    pos_label: Any = None,
    sample_weight: Data | None = None,
    ignore_index: int = -100,
) -> float:
    """Return the expected calibration error (ECE).

    The ECE [1]_ measures how far stated probabilities are from observed frequencies.
    Rows are binned by probability. A bin's calibration gap is the difference between
    its mean probability and how often the event happened, and the ECE is the mean
    absolute gap, weighted by the size of the bins.

    Read it together with the log loss. Chance alone can give a calibrated model an ECE
    of 0.07 on 200 rows, and a useless model that always predicts the class frequencies
    scores about 0.

    Read more in the :doc:`User Guide </measuring>`.

    Parameters
    ----------
    y_true : array-like of shape (n_samples,)
        True labels. With :doc:`many answers a row </many_answers>`, it has the shape
        `(n_samples, n_labels)` or `(n_samples, *positions)`; -100 marks no label.
    y_proba : array-like of shape (n_samples, n_classes) or (n_samples,)
        Probabilities. One column is the probability of the positive class. For
        multilabel it has the shape of `y_true`, with its columns in the same order.
        For positions, the classes are on one more axis at the end.
    n_bins : int, default=10
        Number of bins.
    strategy : {"uniform", "quantile"}, default="uniform"
        Uniform bins are `[lo, hi)`, and the last includes 1. Quantile bins hold equal
        weight, and never split rows of equal probability.
    kind : {"auto", "positive", "top_label", "classwise"}, default="auto"
        Which probability to judge. "positive" takes that of the positive class, and
        "top_label" that of the predicted class. "classwise" judges each class against
        the rest, and averages the results. "auto" is "positive" for two classes and
        "top_label" otherwise. For multilabel, "auto" averages over the labels, and
        "positive" pools them.
    labels : array-like of shape (n_classes,), default=None
        The label of each column of `y_proba`. A row whose true label is not among them
        counts as wrong. By default they are the sorted labels of `y_true`. If `y_true`
        lacks a class but clearly holds column numbers, they are 0, 1, 2, ...
    pos_label : label, default=None
        The positive class. By default it is the second of two. For multilabel, it is
        the one label to measure.
    sample_weight : array-like of shape (n_samples,), default=None
        A weight of 2 counts as the row twice.
    ignore_index : int, default=-100
        The label of a token or pixel that has none, such as 255 in many masks.

    Returns
    -------
    error : float
        Between 0 and 1; lower is better.

    References
    ----------
    .. [1] M. P. Naeini, G. F. Cooper and M. Hauskrecht, "Obtaining Well Calibrated
       Probabilities Using Bayesian Binning", AAAI, 2015.

    Examples
    --------
    >>> from skuncertain.metrics import expected_calibration_error
    >>> round(expected_calibration_error([1, 1, 1, 0], [0.9, 0.9, 0.9, 0.9]), 2)
    0.15
    """
    forecasts = iter_forecasts(
        y_true, y_proba, kind, labels, pos_label, sample_weight, ignore_index
    )
    binned = (make_bins(forecast, n_bins, strategy) for forecast in forecasts)
    return float(np.mean([mean_gap(bins) for bins in binned]))


def mean_gap(bins: Bins) -> float:
    return float(bins.share @ np.abs(bins.gap))


def maximum_calibration_error(
    y_true: Data,
    y_proba: Data,
    *,
    n_bins: int = 10,
    strategy: str = "uniform",
    kind: str = "auto",
    labels: Data | None = None,
    pos_label: Any = None,
    sample_weight: Data | None = None,
    ignore_index: int = -100,
) -> float:
    """Return the largest calibration gap of any bin.

    This is the maximum calibration error (MCE) [1]_. A bin's calibration gap is the
    difference between its mean probability and its observed frequency. A bin with few
    rows often has the largest by chance, so `strategy="quantile"` is steadier.

    Parameters
    ----------
    y_true, y_proba : array-like
        True labels and probabilities, as in :func:`expected_calibration_error`. Each
        row may have one class, several labels, or a class for each token or pixel.
    n_bins, strategy, kind, labels, pos_label, sample_weight, ignore_index : optional
        See :func:`expected_calibration_error`. "classwise" averages the largest
        calibration gap of each class.

    Returns
    -------
    error : float
        Between 0 and 1; lower is better.

    References
    ----------
    .. [1] M. P. Naeini, G. F. Cooper and M. Hauskrecht, "Obtaining Well Calibrated
       Probabilities Using Bayesian Binning", AAAI, 2015.

    Examples
    --------
    >>> from skuncertain.metrics import maximum_calibration_error
    >>> maximum_calibration_error([0, 0, 1], [0.25, 0.25, 0.5])
    0.5
    """
    forecasts = iter_forecasts(
        y_true, y_proba, kind, labels, pos_label, sample_weight, ignore_index
    )
    binned = (make_bins(forecast, n_bins, strategy) for forecast in forecasts)
    return float(np.mean([np.abs(bins.gap).max() for bins in binned]))


def debiased_calibration_error(
    y_true: Data,
    y_proba: Data,
    *,
    n_bins: int = 10,
    strategy: str = "quantile",
    kind: str = "auto",
    labels: Data | None = None,
    pos_label: Any = None,
    sample_weight: Data | None = None,
    ignore_index: int = -100,
) -> float:
    """Return a calibration error that is corrected for sampling noise.

    Unlike the ECE, it can be compared between samples of different sizes. It is the
    root mean square of the bins' calibration gaps (observed frequency minus mean
    probability), after the variance of each bin's frequency has been subtracted from
    its squared gap [1]_.

    Parameters
    ----------
    y_true, y_proba : array-like
        True labels and probabilities, as in :func:`expected_calibration_error`. Each
        row may have one class, several labels, or a class for each token or pixel.
    n_bins, strategy, kind, labels, pos_label, ignore_index : optional
        See :func:`expected_calibration_error`; here bins hold equal weight by default.
        "classwise" averages the classes' squared errors, then takes the root.
    sample_weight : array-like of shape (n_samples,), default=None
        Weights add no evidence: whatever their scale, they count as
        `sum(w) ** 2 / sum(w ** 2)` rows.

    Returns
    -------
    error : float
        Between 0 and 1. It is 0 if the calibration gaps are no larger than chance would
        make them.

    References
    ----------
    .. [1] A. Kumar, P. Liang and T. Ma, "Verified Uncertainty Calibration", NeurIPS,
       2019.

    Examples
    --------
    >>> from skuncertain.metrics import debiased_calibration_error
    >>> y, proba = [1, 1, 1, 0], [0.9, 0.9, 0.9, 0.9]
    >>> debiased_calibration_error(y, proba)
    0.0
    >>> round(debiased_calibration_error(y * 1000, proba * 1000), 2)
    0.15
    """
    forecasts = iter_forecasts(
        y_true, y_proba, kind, labels, pos_label, sample_weight, ignore_index
    )
    binned = (make_bins(forecast, n_bins, strategy) for forecast in forecasts)
    square = np.mean([bins.debiased_square for bins in binned])
    return float(np.sqrt(np.maximum(square, 0.0)))
