"""How well an uncertainty ranks the errors."""

import numpy as np
from scipy.special import digamma
from sklearn.utils import assert_all_finite, check_array, check_consistent_length

from .._arrays.answers import as_target, has_many, ignoring, is_labelled
from .._arrays.containers import column_names, to_host
from .._arrays.labels import as_labels, distinct, preview, refuse_padding
from .._arrays.validation import check_weights, count_fitted_rows
from .._typing import Array, Data


def risk_coverage_curve(
    y_true: Data,
    y_pred: Data,
    uncertainty: Data,
    *,
    sample_weight: Data | None = None,
    ignore_index: int = -100,
) -> tuple[Array, Array, Array]:
    """Return the error rate of the accepted rows, at each threshold of uncertainty.

    This is the risk-coverage curve [1]_. It shows how far the error rate falls as more
    of the uncertain rows are sent to review.

    Parameters
    ----------
    y_true : array-like of shape (n_samples,)
        True labels.
    y_pred : array-like of shape (n_samples,)
        Predicted labels.
    uncertainty : array-like of shape (n_samples,)
        Higher means less sure.
    sample_weight : array-like of shape (n_samples,), default=None
        A weight of 2 counts as the row twice.
    ignore_index : int, default=-100
        The label of a token or pixel that has none, such as 255 in many masks.

    Returns
    -------
    coverage : ndarray of shape (n_thresholds,)
        The share of rows whose uncertainty is at most the threshold. It rises to 1.
    risk : ndarray of shape (n_thresholds,)
        The error rate of those rows.
    thresholds : ndarray of shape (n_thresholds,)
        The distinct uncertainties, so tied rows are accepted together.

    References
    ----------
    .. [1] R. El-Yaniv and Y. Wiener, "On the Foundations of Noise-free Selective
       Classification", Journal of Machine Learning Research, 2010.

    Examples
    --------
    >>> from skuncertain.metrics import risk_coverage_curve
    >>> risk_coverage_curve([0, 1, 1, 0], [0, 1, 0, 0], [0.1, 0.2, 0.4, 0.4])
    (array([0.25, 0.5 , 1.  ]), array([0.  , 0.  , 0.25]), array([0.1, 0.2, 0.4]))
    """
    thresholds, rows, errors = _tally(
        *ignoring(y_true, sample_weight, ignore_index), y_pred, uncertainty
    )
    accepted = np.cumsum(rows)
    return accepted / accepted[-1], np.cumsum(errors) / accepted, thresholds


def aurc(
    y_true: Data,
    y_pred: Data,
    uncertainty: Data,
    *,
    sample_weight: Data | None = None,
    ignore_index: int = -100,
) -> float:
    """Return the area under the risk-coverage curve (AURC).

    The AURC [1]_ is low if the model makes few errors and gives them the highest
    uncertainty. It is the mean, over k from 1 to `n_samples`, of the error rate of the
    k most certain rows. Tied rows count as the average over all their orders. A random
    uncertainty scores the overall error rate, so compare the AURC with that.

    Parameters
    ----------
    y_true, y_pred, uncertainty, sample_weight, ignore_index : any
        See :func:`risk_coverage_curve`.

    Returns
    -------
    area : float
        Between 0 and 1; lower is better.

    References
    ----------
    .. [1] Y. Geifman, G. Uziel and R. El-Yaniv, "Bias-Reduced Uncertainty Estimation
       for Deep Neural Classifiers", ICLR, 2019.

    Examples
    --------
    >>> from skuncertain.metrics import aurc
    >>> round(aurc([0, 1, 1, 0], [0, 1, 0, 0], [0.1, 0.2, 0.4, 0.3]), 4)
    0.0625
    """
    _, rows, errors = _tally(
        *ignoring(y_true, sample_weight, ignore_index), y_pred, uncertainty
    )
    after = np.cumsum(rows)
    before, rate = after - rows, errors / rows
    # Within a tie, errors accrue evenly: the risk at k is rate + surplus / k.
    surplus = np.cumsum(errors) - rate * after
    total = errors.sum() + surplus @ (digamma(after + 1) - digamma(before + 1))
    return float(np.clip(total / after[-1], 0, 1))


def find_errors(y_true: Data, y_pred: Data) -> Array:
    """Tell which predictions are wrong."""
    if has_many(y_true):  # a row is wrong if any of its answers is
        predicted, true = (
            np.asarray(to_host(y_pred)),
            as_target(y_true, column_names(y_pred) or None, "y_true")[0],
        )
        if predicted.dtype.kind not in "biuf" or true.shape != predicted.shape:
            raise ValueError(
                f"y_true has shape {true.shape}, so y_pred must be class numbers of "
                f"that shape; got {predicted.dtype} of shape {predicted.shape}."
            )
        return (
            ((true != predicted) & is_labelled(true)).reshape(len(true), -1).any(axis=1)
        )
    true, predicted = as_labels(y_true, "y_true"), as_labels(y_pred, "y_pred")
    check_consistent_length(true, predicted)
    refuse_padding(true, distinct(predicted))
    if (true.dtype.kind in "biuf") != (predicted.dtype.kind in "biuf"):
        raise ValueError(
            f"y_true has labels such as {preview(true[:2])} and y_pred such as "
            f"{preview(predicted[:2])}. Give both as strings, or both as numbers."
        )
    return true != predicted


def check_uncertainty(uncertainty: Data, n_rows: int) -> Array:
    values = check_array(
        to_host(uncertainty),
        ensure_2d=False,
        dtype=np.float64,
        ensure_all_finite=False,
    )
    # Review counts an unfamiliar row as infinitely uncertain.
    assert_all_finite(values[values != np.inf], input_name="uncertainty")
    if values.shape not in [(n_rows,), (n_rows, 1)]:
        raise ValueError(
            f"uncertainty has shape {values.shape}; expected ({n_rows},), one number "
            "a row."
        )
    return values.ravel()


def _tally(
    y_true: Data, sample_weight: Data | None, y_pred: Data, uncertainty: Data
) -> tuple[Array, Array, Array]:
    """Return each distinct uncertainty, with its numbers of rows and of errors."""
    wrong = find_errors(y_true, y_pred)
    values = check_uncertainty(uncertainty, len(wrong))
    weights = check_weights(sample_weight, len(wrong))
    weights = weights * (count_fitted_rows(weights) / weights.sum())
    values, wrong, weights = (a[weights > 0] for a in (values, wrong, weights))
    thresholds, tie = np.unique(values, return_inverse=True)
    return thresholds, np.bincount(tie, weights), np.bincount(tie, weights * wrong)
