"""Classifiers whose X is logits."""

from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import assert_all_finite, check_consistent_length
from sklearn.utils.validation import check_is_fitted, validate_data

from .._arrays.answers import (
    as_target,
    check_label_names,
    flatten_answers,
    has_many,
    is_one_hot,
    order_by_name,
    score_labels,
)
from .._arrays.containers import namespace, to_host
from .._arrays.labels import as_labels, column_labels, encode, preview, respell
from .._arrays.logits import (
    log_softmax,
    make_finite,
    refuse_probabilities,
    two_columns,
)
from .._arrays.rows import spread_rows
from .._arrays.validation import check_option, check_weights, count_fitted_rows
from .._fit.bias import describe_bias
from .._fit.stack import restored_on_failure
from .._messages import warn
from .._saved import Saved
from .._typing import Array, Data
from ..exceptions import AssumptionWarning
from ._matrix import Penalty, apply_linear, fit_linear, smoothed_log_proba
from ._multilabel import fit_label_maps
from ._temperature import best_temperature, fit_temperature

MAX_MATRIX_CLASSES = 300
_LOWEST = -1e38


class BaseScaling(ABC, Saved, ClassifierMixin, BaseEstimator):
    """A map from logits to better logits. A subclass writes `_solve` and `_scale`."""

    labels: Data | None
    _n_labels: int  # above 0 only for multilabel

    @abstractmethod
    def _solve(self, logits: Array, y: Array, weights: Array) -> None:
        """Learn the map from logits of shape (n, K) and each row's class index."""

    @abstractmethod
    def _scale(self, logits: Array) -> Array:
        """Apply the map to float64 logits, an array or a tensor with classes last."""

    def fit(self, X: Data, y: Data, sample_weight: Data | None = None) -> Self:
        """Learn the calibration from logits of rows that the net did not train on.

        If the call fails or is interrupted, an earlier fit stays as it was.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_classes) or (n_samples,)
            Logits or log-probabilities. A single column is the positive class's logit.
            For multilabel, there is one logit for each label. With a class for each
            token or pixel, the shape is (n_samples, ..., n_classes).
        y : array-like of shape (n_samples,)
            True labels. For multilabel, 0 and 1 in the shape of X. For tokens or
            pixels, class indices of shape (n_samples, ...), with -100 for no label.
        sample_weight : array-like of shape (n_samples,), default=None
            A weight of 2 counts as the row twice.

        Returns
        -------
        self : object
        """
        if (order := order_by_name(X, y, self.labels)) is not None:
            raise ValueError(
                "The columns of X name the labels in another order than y or `labels`. "
                f"Reorder them, as in X.iloc[:, {order[:20].tolist()}]."
            )
        with restored_on_failure([self]):
            if has_many(y):
                return self._fit_many(X, y, sample_weight)
            return self._fit(X, y, sample_weight, slice(None))

    def _fit_many(self, X: Data, y: Data, sample_weight: Data | None) -> Self:
        logits, (y, names) = np.asarray(to_host(X)), as_target(y, self.labels)
        is_multilabel = y.ndim == 2 and logits.shape == y.shape
        if is_multilabel:
            check_label_names(names)
        elif names is not None and names.dtype == object:
            names = None  # the columns of a frame are only positions
        if logits.shape == y.shape and is_one_hot(y):
            raise ValueError(
                f"X and y both have shape {y.shape}, and y is one-hot. Pass its argmax "
                "over the classes."
            )
        if names is not None and len(names) != logits.shape[-1]:
            raise ValueError(
                f"X has {logits.shape[-1]} columns, and y names {preview(names)}. Pass "
                "`labels`, one for each column."
            )
        logits, true, rows, columns = flatten_answers(logits, y)
        weights = check_weights(sample_weight, len(y))[rows]
        n_labels = y.shape[1] * is_multilabel
        self._fit_answers(logits, true, weights, rows, columns, n_labels)
        self.classes_: Array = self.classes_ if names is None else names
        return self

    def _fit_answers(
        self,
        logits: Array,
        y: Array,
        weights: Any,
        rows: Array,
        columns: Array,
        n_labels: int,
    ) -> Self:
        """Fit on flattened answers. `rows` and `columns` say where each came from."""
        order = np.random.default_rng(0).permutation(len(y))
        apart = order[np.unique(rows[order], return_index=True)[1]]  # one of each row
        n_classes = max(logits.shape[1], 2)
        given = np.arange(n_classes) if self.labels is None or n_labels else self.labels
        classes = column_labels(y, n_classes, given)
        if not n_labels:
            return self._fit(logits, classes[y], weights, apart, classes)
        refuse_probabilities(logits[:10_000])
        logit = np.diff(two_columns(_tame_masks(logits)).astype(float))[:, 0]
        self._solve_labels(logit, y, check_weights(weights, len(y)), columns, n_labels)
        self._n_labels = self.n_features_in_ = n_labels
        names = np.arange(n_labels) if self.labels is None else self.labels
        self.classes_ = column_labels(y, n_labels, names)
        return self

    def _solve_labels(
        self, logit: Array, y: Array, weights: Array, labels: Array, n_labels: int
    ) -> None:
        """Learn from a multilabel net's answers; by default, one map for all labels."""
        self._solve(two_columns(logit[:, None]), y, weights)

    def _fit(
        self,
        X: Data,
        y: Data,
        sample_weight: Any,
        apart: Array | slice,
        labels: Any = None,
    ) -> Self:
        """Fit on all rows, and check the result on the independent ones in `apart`."""
        self._n_labels = 0
        y = respell(as_labels(y), self.labels)
        X = self._check_logits(X, reset=True)
        check_consistent_length(X, y)
        refuse_probabilities(X[:1000])
        logits = two_columns(X)
        classes = column_labels(
            y, logits.shape[1], self.labels if labels is None else labels
        )
        true, weights = encode(y, classes), check_weights(sample_weight, len(y))
        self._solve(logits, true, weights)
        self.classes_ = classes
        self._check_result(logits[apart], true[apart], weights[apart])
        return self

    def _check_result(self, logits: Array, y: Array, weights: Array) -> None:
        """Warn of any problem that remains after calibration."""

    def _check_logits(self, X: Any, reset: bool) -> Array:
        X = to_host(X)
        if len(X.shape if hasattr(X, "shape") else np.asarray(X).shape) == 1:
            X = np.asarray(X).reshape(-1, 1)
        dtypes = [np.float64, np.float32]
        X = validate_data(self, X, reset=reset, dtype=dtypes, ensure_all_finite=False)
        return (
            _tame_masks(X.reshape(-1, 1)).reshape(X.shape)
            if self._n_labels
            else _tame_masks(X)
        )

    def predict_log_proba(self, X: Data) -> Array:
        """Return the logarithm of the calibrated probabilities.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_classes) or (n_samples,)
            Logits.

        Returns
        -------
        y_log_proba : ndarray of shape (n_samples, n_classes)
        """
        check_is_fitted(self, "classes_")
        if np.ndim(X := to_host(X)) > 2:
            flat = np.reshape(X, (-1, np.shape(X)[-1]))
            return self.predict_log_proba(flat).reshape(*np.shape(X)[:-1], -1)
        logits = self._check_logits(X, reset=False).astype(np.float64)
        if self._n_labels:
            return self._log_proba(two_columns(logits[..., None]))[..., 1]
        return self._log_proba(two_columns(logits))

    def _log_proba(self, logits: Array) -> Array:
        return log_softmax(self._scale(logits))

    def predict_proba(self, X: Data) -> Array:
        """Return the calibrated probabilities.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_classes) or (n_samples,)
            Logits.

        Returns
        -------
        y_proba : ndarray of shape (n_samples, n_classes)
        """
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Data) -> Array:
        """Return the most probable label of each row.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_classes) or (n_samples,)
            Logits.

        Returns
        -------
        y_pred : ndarray of shape (n_samples,)
        """
        log_proba = self.predict_log_proba(X)
        if self._n_labels:
            return (log_proba > -np.log(2)).astype(int)
        return self.classes_[log_proba.argmax(axis=-1)]

    def score(self, X: Data, y: Data, sample_weight: Data | None = None) -> float:
        """Return the accuracy. A row with many answers needs all of them right."""
        predicted = self.predict(X)
        if predicted.ndim > 1 and not self._n_labels:
            predicted = self.predict_log_proba(X).argmax(axis=-1)
        return score_labels(predicted, y, self.classes_, sample_weight)


class TemperatureScaling(BaseScaling):
    """Divide logits by the temperature that minimises the log loss.

    This calibrates saved logits, and never changes the predicted class [1]_. `fit`
    warns if no finite, positive temperature is best, and says which one it uses. It
    also warns if a clear bias toward a class remains.

    Read more in the :doc:`User Guide </calibration>`.

    Parameters
    ----------
    labels : array-like of shape (n_classes,), default=None
        The label of each column. By default these are y's labels in sorted order. If y
        lacks a class, its labels are read as column numbers, unless that is ambiguous.

    Attributes
    ----------
    temperature_ : float
        Probabilities are `softmax(z / T)`, or `sigmoid(z / T)` for one column.
    classes_ : ndarray of shape (n_classes,)
        The label of each column.
    n_features_in_ : int
        Number of columns of logits.

    See Also
    --------
    skuncertain.TemperatureCalibratedClassifier : The same method, around a classifier.
    skuncertain.calibration.MatrixScaling : Also corrects a bias toward some classes.

    References
    ----------
    .. [1] C. Guo, G. Pleiss, Y. Sun and K. Q. Weinberger, "On calibration of modern
       neural networks", ICML, 2017.

    Examples
    --------
    >>> from skuncertain.calibration import TemperatureScaling
    >>> scaling = TemperatureScaling().fit([20, 20, 20, 20], [1, 1, 1, 0])
    >>> round(scaling.temperature_, 4)
    18.2048
    >>> scaling.predict_proba([20]).round(2)
    array([[0.25, 0.75]])
    """

    def __init__(self, *, labels: Data | None = None) -> None:
        self.labels = labels

    def _solve(self, logits: Array, y: Array, weights: Array) -> None:
        self.temperature_ = fit_temperature(logits, y, weights)

    def _scale(self, logits: Array) -> Array:
        return logits / self.temperature_

    def _check_result(self, logits: Array, y: Array, weights: Array) -> None:
        # A subsample is enough to show a clear bias, and keeps this check cheap.
        size = min(len(y), max(2**16 // logits.shape[1], 200))
        rows = np.random.default_rng(0).choice(len(y), size, replace=False)
        proba = np.exp(self._log_proba(logits[rows].astype(float)))
        y, weights = y[rows], weights[rows]
        if weights.any() and (bias := describe_bias(proba, y, weights, self.classes_)):
            warn(
                AssumptionWarning,
                f"{bias} A temperature cannot correct such a bias, which often comes "
                "from class weights or resampling. Use MatrixCalibratedClassifier, or "
                "MatrixScaling for saved logits.",
            )


class MatrixScaling(BaseScaling):
    """Correct logits class by class, with penalties that need no tuning.

    This calibrates saved logits. Unlike a temperature, it can remove a bias toward some
    classes, and so may change the predicted class. It never reverses the order of the
    rows by a class's probability.

    The method is structured matrix scaling [1]_. For n rows and K classes, it fits a
    temperature, mixes the probabilities with uniform ones at weight 0.1 / (n + 1), and
    fits a linear map of their logarithms. A ridge penalty pulls the map toward the
    identity, by K / n on the diagonal and the intercept, and K (K - 1) / n elsewhere.

    Two classes get a lightly penalised slope and intercept on their one logit (Platt
    scaling). For multilabel, each label gets its own, shrunk toward the other labels'.

    Read more in the :doc:`User Guide </calibration>`.

    Parameters
    ----------
    structure : {"matrix", "vector", "intercept"}, default="matrix"
        "vector" keeps only the diagonal and the intercept. "intercept" fits one
        positive temperature and a lightly penalised intercept for each class, which
        suits few rows, but is refused for multilabel. "matrix" takes up to 300 classes.
    labels : array-like of shape (n_classes,), default=None
        See :class:`TemperatureScaling`.

    Attributes
    ----------
    temperature_ : float
        Divides the logits before the linear map. It is 1 for multilabel, and for two
        classes unless `structure="intercept"`.
    smoothing_ : float
        The weight of the uniform probabilities. It is 0 for two classes, multilabel
        and "intercept".
    coef_ : ndarray of shape (n_classes, n_classes), (n_classes,) or (1,)
        The matrix, its diagonal, or the one slope for two classes. It is all ones for
        "intercept", and has a slope for each label for multilabel.
    intercept_ : ndarray of shape (n_classes,) or (1,)
        Added after multiplying by `coef_`.
    classes_ : ndarray of shape (n_classes,)
        The label of each column.
    n_features_in_ : int
        Number of columns of logits.

    See Also
    --------
    skuncertain.MatrixCalibratedClassifier : The same method, around a classifier.
    skuncertain.calibration.TemperatureScaling : Never changes the predicted class.

    References
    ----------
    .. [1] E. Berta et al., "Structured matrix scaling for multi-class calibration",
       arXiv:2511.03685, 2025.

    Examples
    --------
    >>> from skuncertain.calibration import MatrixScaling
    >>> logits, y = [2] * 400 + [4] * 400, [0, 0, 0, 1] * 100 + [0, 1, 1, 1] * 100
    >>> MatrixScaling().fit(logits, y).predict_proba([2, 4]).round(2)
    array([[0.75, 0.25],
           [0.25, 0.75]])
    """

    def __init__(
        self, structure: str = "matrix", *, labels: Data | None = None
    ) -> None:
        self.structure = structure
        self.labels = labels

    def _check_structure(self, n_classes: int) -> None:
        check_option(self.structure, "structure", ["matrix", "vector", "intercept"])
        if self.structure == "matrix" and n_classes > MAX_MATRIX_CLASSES:
            raise ValueError(
                f"structure='matrix' takes up to {MAX_MATRIX_CLASSES} classes; got "
                f"{n_classes}. Use structure='vector'."
            )

    def _solve(self, logits: Array, y: Array, weights: Array) -> None:
        n_rows, n_classes = count_fitted_rows(weights), logits.shape[1]
        self._check_structure(n_classes)
        logits = logits.astype(np.float64, copy=False)
        if self.structure == "intercept":
            self._solve_intercept(log_softmax(logits), y, weights, n_rows)
            return
        solve = self._solve_binary if n_classes == 2 else self._solve_classes
        solve(logits, y, weights, n_rows, 1.0)
        if not (is_reversed := self._find_reversed(logits)).any():
            return
        warn(
            AssumptionWarning,
            f"On the calibration rows, the net ranks {is_reversed.sum()} of the "
            "classes no better than chance, so the calibration stays closer to it. The "
            "rows may be too few, unusual or mislabelled.",
        )
        for pull in 4.0 ** np.arange(1, 20):  # the slopes tend to 1
            solve(logits, y, weights, n_rows, pull)
            if not self._find_reversed(logits).any():
                break

    def _solve_classes(
        self, logits: Array, y: Array, weights: Array, n_rows: float, pull: float
    ) -> None:
        n_classes = logits.shape[1]
        self.temperature_ = _temperature_despite_bias(logits, y, weights)
        self.smoothing_ = 0.1 / (n_rows + 1)
        ridge = np.full(n_classes, pull * n_classes / n_rows)
        if self.structure == "matrix":
            ridge = ridge * np.where(np.eye(n_classes), 1, n_classes - 1)
        x = smoothed_log_proba(logits / self.temperature_, self.smoothing_)
        penalty = Penalty(ridge, n_classes / n_rows)
        self.coef_, self.intercept_ = fit_linear(x, y, weights, penalty)

    def _solve_binary(
        self, logits: Array, y: Array, weights: Array, n_rows: float, pull: float
    ) -> None:
        x = logits - logits[:, :1]
        # Gaussian priors, with standard deviations of about 1 for the slope and 5 for
        # the intercept. The slope's is wider if the logits vary little.
        spread = np.cov(x[:, 1], aweights=weights, ddof=0).clip(1e-6, 1)
        penalty = Penalty(np.full(2, pull * spread / (2 * n_rows)), 1 / (25 * n_rows))
        coef, intercept = fit_linear(x, y, weights, penalty)
        self.temperature_, self.smoothing_ = 1.0, 0.0
        self.coef_, self.intercept_ = coef[1:], np.diff(intercept)

    def _solve_intercept(
        self, x: Array, y: Array, weights: Array, n_rows: float
    ) -> None:
        centred = x - x.mean(axis=1, keepdims=True)
        spread = 4 * np.mean((centred - np.average(centred, 0, weights)) ** 2)
        ridge = np.array([np.clip(spread, 1e-6, 1) / (2 * n_rows)])
        penalty = Penalty(ridge, 1 / (25 * n_rows), 0.01 / max(spread**0.5, 1))
        (slope,), self.intercept_ = fit_linear(x, y, weights, penalty)
        self.temperature_, self.smoothing_ = float(1 / slope), 0.0
        self.coef_ = np.ones(x.shape[1])
        if slope < 1.001 * penalty.lowest:
            warn(
                AssumptionWarning,
                "The net is no better than chance on the calibration rows, so every "
                "row's probabilities will be close to the classes' overall shares. Use "
                "more rows, or train the net again.",
            )

    def _solve_labels(
        self, logit: Array, y: Array, weights: Array, labels: Array, n_labels: int
    ) -> None:
        check_option(self.structure, "For multilabel, structure", ["matrix", "vector"])
        self.temperature_, self.smoothing_ = 1.0, 0.0
        self.coef_, self.intercept_ = fit_label_maps(
            logit, y, weights, labels, n_labels
        )

    def _scale(self, logits: Array) -> Array:
        coef, intercept = map(namespace(logits).asarray, (self.coef_, self.intercept_))
        if self._n_labels:
            coef, intercept = coef[:, None], intercept[:, None]
            return two_columns((logits[..., 1:] - logits[..., :1]) * coef + intercept)
        if len(self.intercept_) == 1:
            logit = logits[..., 1:] - logits[..., :1]
            return two_columns(apply_linear(logit, coef, intercept))
        x = logits / self.temperature_
        x = smoothed_log_proba(x, self.smoothing_) if self.smoothing_ else x
        return apply_linear(x, coef, intercept)

    def _find_reversed(self, logits: Array) -> Array:
        """Tell for which classes the net's likelier rows get lower probabilities."""
        slopes = np.diag(self.coef_) if self.coef_.ndim == 2 else self.coef_
        logits = logits[spread_rows(len(logits), 2000)]
        old, new = np.exp(log_softmax(logits)), np.exp(self._log_proba(logits))
        # Other classes' logits can outweigh a class's own.
        return (slopes <= 0) | (np.sum((old - old.mean(0)) * new, 0) < -1e-9)


def _tame_masks(X: Array) -> Array:
    """Make masked logits finite, in a copy, and refuse NaN and +inf.

    Nets mask a class with -inf or the lowest float, either of which would overflow.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        if _LOWEST < X.sum() < np.inf:
            return X
    X = np.where(X < _LOWEST, -np.inf, X)
    top = X.max(axis=1, keepdims=True)
    if X.shape[1] > 1 and np.isfinite(top).all():
        X -= top
    X = make_finite(X)
    assert_all_finite(X, input_name="X")
    return X


def _temperature_despite_bias(logits: Array, y: Array, weights: Array) -> float:
    """Fit a temperature, but none so high that it only hides a bias toward a class.

    That would flatten the logits beyond what the penalised map can restore.
    """
    centred = logits - np.average(logits, axis=0, weights=weights)
    limit = max(2 * best_temperature(centred, y, weights), 1.0)
    temperature = min(best_temperature(logits, y, weights), limit)
    if 0 < temperature < np.inf:
        return temperature
    return fit_temperature(logits, y, weights)  # it warns, and picks a safe one
