"""A confidence interval and a hypothesis test for the calibration error."""

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import chndtr
from scipy.stats import chi2
from sklearn.utils import check_random_state, check_scalar

from .._arrays.validation import check_fraction
from .._typing import Array, Data, RandomState
from ._bins import Bins, make_bins
from ._forecasts import one_forecast


def calibration_error_interval(
    y_true: Data,
    y_proba: Data,
    *,
    confidence_level: float = 0.95,
    n_bins: int = 10,
    strategy: str = "quantile",
    kind: str = "auto",
    labels: Data | None = None,
    pos_label: Any = None,
    sample_weight: Data | None = None,
    ignore_index: int = -100,
    groups: Data | None = None,
) -> tuple[float, float]:
    """Return a confidence interval for the true calibration error.

    Use it to see how large an error these rows leave possible. The error is the one
    that :func:`debiased_calibration_error` estimates: the root mean square of the bins'
    calibration gaps. The interval tends to be too wide rather than too narrow. Unlike a
    bootstrap interval, it can include 0.

    The observed mean squared gap roughly follows a scaled noncentral chi-square
    distribution, whose noncentrality grows with the true error. The interval holds each
    true error under which the observed value would be unsurprising.

    Parameters
    ----------
    y_true, y_proba : array-like
        True labels and probabilities, as in :func:`expected_calibration_error`. Each
        row may have one class, several labels, or a class for each token or pixel.
    confidence_level : float, default=0.95
        How often the interval should hold the true error.
    n_bins, strategy, kind, labels, pos_label, sample_weight, ignore_index : optional
        See :func:`debiased_calibration_error`. `kind` cannot be "classwise".
    groups : array-like of shape (n_samples,), default=None
        Each row's group, such as its patient, if only the groups are independent. Each
        group then counts equally.

    Returns
    -------
    low, high : float
        The ends of the interval, between 0 and 1.

    Examples
    --------
    >>> from skuncertain.metrics import calibration_error_interval
    >>> low, high = calibration_error_interval([1, 1, 1, 0] * 100, [0.9] * 400)
    >>> print(f"{low:.2f} to {high:.2f}")
    0.11 to 0.19
    """
    check_fraction(confidence_level, "confidence_level")
    forecast = one_forecast(
        y_true, y_proba, kind, labels, pos_label, sample_weight, ignore_index, groups
    )
    return error_interval(make_bins(forecast, n_bins, strategy), confidence_level)


def error_interval(bins: Bins, confidence_level: float) -> tuple[float, float]:
    share, size, squares = bins.share, bins.safe_size, bins.gap**2
    square = share @ squares

    # The error could lie in any bin, so take the scale from the noisiest. Adding two
    # successes and two failures keeps a frequency of 0 or 1 from having no variance.
    padded = (bins.frequency * size + 2) / (size + 4)
    scale = np.max(share * padded * (1 - padded) / size) * bins.correlation
    if square > 0:  # the bins' shares vary by chance too
        scale += share**2 / size @ (squares - square) ** 2 / (4 * square)
    scale = max(scale, 1e-8 * square)  # beyond this, SciPy's series are too long

    # Of two estimates of the noise, each end uses the one that widens the interval.
    stated = bins.proba * (1 - bins.proba) / size
    most = max(share @ np.maximum(bins.noise, stated) / scale, 1)
    least = max(share @ np.minimum(bins.noise, stated) / scale, 1)
    tail = (1 - confidence_level) / 2
    low = _noncentrality(square / scale, most, 1 - tail)
    # A value below the median is luck, and must not narrow the interval.
    high = _noncentrality(max(square / scale, chi2.median(least)), least, tail)
    return min(float(np.sqrt(low * scale)), 1.0), min(float(np.sqrt(high * scale)), 1.0)


def _noncentrality(value: float, degrees: float, quantile: float) -> float:
    """Return the noncentrality that puts `value` at a quantile, or 0 if none does."""
    if chi2.cdf(value, degrees) <= quantile:
        return 0.0
    beyond = (np.sqrt(value) + 10) ** 2
    return brentq(lambda nc: chndtr(value, degrees, nc) - quantile, 0, beyond)


class CalibrationTestResult(NamedTuple):
    """The root-mean-square calibration gap, and its p-value."""

    statistic: float
    pvalue: float


def calibration_test(
    y_true: Data,
    y_proba: Data,
    *,
    random_state: RandomState = None,
    n_resamples: int = 999,
    n_bins: int = 10,
    strategy: str = "quantile",
    kind: str = "auto",
    labels: Data | None = None,
    pos_label: Any = None,
    sample_weight: Data | None = None,
    ignore_index: int = -100,
    groups: Data | None = None,
) -> CalibrationTestResult:
    """Test the hypothesis that the probabilities are calibrated.

    A small p-value is evidence that they are not. The test draws new labels from the
    stated probabilities, and counts how often their calibration gaps are as large as
    the observed ones. This is known as consistency resampling [1]_. For independent
    rows, the p-value is valid at any sample size.

    A large p-value does not prove calibration: :func:`calibration_error_interval` shows
    how large an error remains possible.

    Parameters
    ----------
    y_true, y_proba : array-like
        True labels and probabilities, as in :func:`expected_calibration_error`. Each
        row may have one class, several labels, or a class for each token or pixel.
    random_state : int, RandomState instance or None, default=None
        Controls the draws.
    n_resamples : int, default=999
        Number of draws. The p-value is at least `1 / (n_resamples + 1)`.
    n_bins, strategy, kind, labels, pos_label, sample_weight, ignore_index : optional
        See :func:`debiased_calibration_error`. `kind` cannot be "classwise".
    groups : array-like of shape (n_samples,), default=None
        Each row's group, such as its patient, if only the groups are independent. Each
        group then counts equally.

    Returns
    -------
    result : named tuple
        `statistic`, the root mean square of the bins' calibration gaps, and `pvalue`.

    References
    ----------
    .. [1] J. Bröcker and L. A. Smith, "Increasing the Reliability of Reliability
       Diagrams", Weather and Forecasting, 2007.

    Examples
    --------
    >>> from skuncertain.metrics import calibration_test
    >>> calibration_test([1, 1, 1, 0] * 100, [0.9] * 400, random_state=0).pvalue
    0.001
    """
    check_scalar(n_resamples, "n_resamples", Integral, min_val=1)
    forecast = one_forecast(
        y_true, y_proba, kind, labels, pos_label, sample_weight, ignore_index, groups
    )
    bins = make_bins(forecast, n_bins, strategy)
    rng = check_random_state(random_state)
    proba, weights, share = forecast.proba, forecast.weights, bins.share

    def draw_labels() -> Array:
        hits = weights * (rng.random_sample(len(proba)) < proba)
        return np.bincount(bins.of_row, hits) / bins.weight - bins.proba

    def draw_counts() -> Array:
        return rng.binomial(size, bins.proba.clip(0, 1)) / size - bins.proba

    def draw_signs() -> Array:  # the wild cluster bootstrap
        return rng.choice([-1, 1], by_unit.shape[0]) @ by_unit

    draws = [draw_labels]
    if forecast.units is not None:
        # Signs keep the correlation between bins, and counts the skew of rare events.
        draws, by_unit = [draw_signs, draw_counts], bins.by_unit()
        size = np.ceil(bins.safe_size).astype(int)
    square = share @ bins.gap**2
    least = square * (1 - 1e-9)  # rounding must not turn a tie into evidence
    n_as_large = max(
        sum(share @ draw() ** 2 >= least for _ in range(n_resamples)) for draw in draws
    )
    pvalue = float((1 + n_as_large) / (1 + n_resamples))
    return CalibrationTestResult(float(np.sqrt(square)), pvalue)
