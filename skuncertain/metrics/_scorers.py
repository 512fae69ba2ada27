"""Scorers for scikit-learn's searches and skorch's callbacks.

`make_scorer` does not tell a metric the estimator's classes, and can hand it the wrong
column when a fold lacks one, so these call the estimator themselves.
"""

from collections.abc import Callable
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.utils.metadata_routing import MetadataRequest

from .._arrays.answers import as_public, as_target, flatten_answers, has_many, ignoring
from .._arrays.containers import is_dataset
from .._arrays.labels import NO_LABEL, find_columns, refuse_padding
from .._arrays.rows import check_rows, count_rows, dataset_targets
from .._arrays.validation import check_weights
from .._model.description import describe
from .._predict import predict_for_review, read_answers, review_measure
from .._steps.answers import sample_answers
from .._typing import Array, Classifier, Data
from ._errors import expected_calibration_error
from ._risk import aurc


def predict_with_labels(
    estimator: Classifier, X: Data, y: Any
) -> tuple[Any, Array, Array]:
    """Return y, an estimator's probabilities, and the label of each column."""
    model = describe(estimator)
    if has_many(y) and (model.is_net or model.is_wrapper):
        return _predict_answers(estimator, check_rows(X), y)
    proba = estimator.predict_proba(X)
    if not model.is_net:
        return y, proba, estimator.classes_
    from .._torch.inference.inspection import declared_labels

    if declared_labels(model.final) is None:  # its classes_ omits unseen outputs
        return y, proba, np.arange(proba.shape[1])
    return y, proba, model.final.classes_


def _predict_answers(
    estimator: Classifier, X: Data, y: Data
) -> tuple[Array, Array, Array]:
    """Like `predict_with_labels`, for many answers. It may keep only a sample."""
    chain, task, classes, y = read_answers(estimator, X, y)
    log_proba, true, rows, columns = sample_answers(chain, X, y, task, len(classes))
    if task.labels is None:
        columns = np.arange(len(rows)) - np.searchsorted(rows, rows)
    shape = len(y), max(columns.max() + 1, 2) if task.labels is None else task.n_answers
    kept, proba = np.full(shape, NO_LABEL), np.zeros((*shape, len(classes)))
    kept[rows, columns], proba[rows, columns] = true, np.exp(log_proba)
    return kept, as_public(proba, task), classes if task.labels is None else task.labels


class Scorer:
    """Scores an estimator with minus a loss; `loss` takes (estimator, X, y)."""

    def __init__(self, loss: Callable[..., float], **options: Any) -> None:
        self._loss = loss
        self._options = options
        self._weight_request: bool | str | None = None

    def __call__(
        self,
        estimator: Classifier,
        X: Data,
        y: Data | None = None,
        sample_weight: Data | None = None,
    ) -> float:
        y = dataset_targets(X) if y is None and is_dataset(X) else y
        return -self._loss(
            estimator, X, y, sample_weight=sample_weight, **self._options
        )

    def set_score_request(self, *, sample_weight: bool | str | None) -> Self:
        """Say whether metadata routing should pass weights to this scorer."""
        self._weight_request = sample_weight
        return self

    def get_metadata_routing(self) -> MetadataRequest:
        request = MetadataRequest(owner=repr(self))
        request.score.add_request(param="sample_weight", alias=self._weight_request)
        return request

    def _accept_sample_weight(self) -> bool:
        """Answer a multi-metric search, which asks this when routing is off."""
        return True

    def __repr__(self) -> str:
        shown = (
            f"{k}={getattr(v, '__name__', repr(v))}" for k, v in self._options.items()
        )
        return f"Scorer({', '.join([self._loss.__name__.lstrip('_'), *shown])})"


def _calibration_loss(
    estimator: Classifier,
    X: Data,
    y: Data,
    metric: Callable[..., float],
    **options: Any,
) -> float:
    ignored = options.pop("ignore_index", NO_LABEL)
    y, options["sample_weight"] = ignoring(y, options["sample_weight"], ignored)
    y, proba, labels = predict_with_labels(estimator, X, y)
    return metric(y, proba, labels=labels, **options)


def make_ece_scorer(
    *, metric: Callable[..., float] = expected_calibration_error, **options: Any
) -> Scorer:
    """Make a scorer that returns the negated calibration error, for `scoring=`.

    Columns are matched by the estimator's `classes_`, so a fold may lack a class. The
    scorer takes `sample_weight`; with metadata routing on, ask for it with
    `scorer.set_score_request(sample_weight=True)`.

    Parameters
    ----------
    metric : callable, default=expected_calibration_error
        One of this module's calibration errors.
    **options : dict
        Passed to `metric`, such as `n_bins` or `kind`.

    Returns
    -------
    scorer : callable
        Called as `scorer(estimator, X, y)`; higher is better.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.model_selection import cross_val_score
    >>> from sklearn.naive_bayes import GaussianNB
    >>> from skuncertain.metrics import make_ece_scorer
    >>> scorer = make_ece_scorer(n_bins=5, strategy="quantile")
    >>> cross_val_score(GaussianNB(), *load_iris(return_X_y=True), scoring=scorer).shape
    (5,)
    """
    if reserved := sorted({"labels", "sample_weight"} & set(options)):
        raise TypeError(
            f"The scorer supplies {reserved} itself, when it is called. Remove that "
            "from the options of make_ece_scorer."
        )
    # A search turns a scorer's error into NaN, so try the options here, where it
    # raises.
    trial = options | {"pos_label": None} if "pos_label" in options else options
    trial = {name: value for name, value in trial.items() if name != "ignore_index"}
    if not isinstance(metric([0, 1], [0.2, 0.8], labels=[0, 1], **trial), Real):
        raise TypeError("metric must return one number, as the calibration errors do.")
    return Scorer(_calibration_loss, metric=metric, **options)


def _log_loss(estimator: Classifier, X: Any, y: Any, sample_weight: Any) -> float:
    """Return scikit-learn's log loss, also where a fold lacks a class."""
    y, proba, labels = predict_with_labels(estimator, X, y)
    if has_many(y):
        proba, y, rows, _ = flatten_answers(proba, as_target(y)[0])
        proba = np.hstack([1 - proba, proba]) if proba.shape[1] == 1 else proba
        labels, weights = (
            np.arange(proba.shape[1]),
            check_weights(sample_weight, count_rows(X)),
        )
        sample_weight = weights[rows]
    y, labels = as_target(y, labels)[0], np.asarray(labels)
    refuse_padding(y, labels)
    true = find_columns(y, labels)
    stated = np.where(true >= 0, proba[np.arange(len(true)), true], 0).astype(float)
    losses = -np.log(np.maximum(stated, np.finfo(float).eps))
    return float(np.average(losses, weights=sample_weight))


def _aurc(estimator: Classifier, X: Data, y: Data, sample_weight: Data | None) -> float:
    found = predict_for_review(estimator, X, y, review_measure(estimator))
    return aurc(*found[:3], sample_weight=sample_weight)


neg_log_loss_scorer = Scorer(_log_loss)

#: Minus the :func:`aurc` of `predict_uncertainty`, for `scoring=`. A
#: `SelectiveClassifier` is scored on its own `measure`.
neg_aurc_scorer = Scorer(_aurc)

#: Minus the expected calibration error with its default options, for `scoring=`.
neg_ece_scorer = make_ece_scorer()
