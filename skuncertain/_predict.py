"""Predicting with any fitted classifier, even one inside a pipeline or a search."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ._arrays.answers import (
    ONE_HOT_REMEDY,
    Task,
    as_public,
    as_target,
    has_many,
    is_multilabel,
    refuse_many,
)
from ._arrays.labels import check_label_count, encode
from ._arrays.rows import check_rows, count_rows
from ._arrays.validation import import_optional
from ._base import BaseWrapper
from ._model.description import Description, describe
from ._model.inspection import default_predictor, describe_fitted
from ._steps.answers import share_wrong
from ._steps.block import score_named
from ._steps.chain import Chain
from ._steps.measures import reducer_of
from ._typing import Array, Data, Estimator, Measure

if TYPE_CHECKING:
    import pandas as pd


def predict_uncertainty(
    model: Estimator, X: Data, *, measure: Measure = "auto", reduce: str | None = "mean"
) -> Array:
    """Return each row's uncertainty, even for a model inside a pipeline or a search.

    Parameters
    ----------
    model : estimator
        A fitted classifier with `predict_proba`, on its own or inside a `Pipeline`, a
        fitted search or a `FrozenEstimator`.
    X : array-like, sparse matrix, frame, dict or Dataset
        Rows in any form that the model takes.
    measure : str or callable, default="auto"
        See :meth:`MCDropoutClassifier.predict_uncertainty`.
    reduce : {"mean", "max", None}, default="mean"
        How to combine the uncertainties of a row's labels, tokens or pixels, if it has
        several. `None` returns them all.

    Returns
    -------
    uncertainty : ndarray of shape (n_samples,)
        Higher means less sure. A named measure is never negative.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.decomposition import PCA
    >>> from sklearn.pipeline import make_pipeline
    >>> from skuncertain import MCDropoutClassifier, predict_uncertainty
    >>> X, y = load_iris(return_X_y=True)
    >>> model = make_pipeline(PCA(2), MCDropoutClassifier(random_state=0)).fit(X, y)
    >>> predict_uncertainty(model, X).shape
    (150,)
    """
    description = describe_fitted(model)
    reducer = reducer_of(description.resolve(measure), reduce)
    X = check_rows(X)
    predictor = default_predictor(description, X)
    return predictor.collect(X, predictor.labels, reducer)[0]


def predict_frame(
    model: Estimator, X: Data, *, measure: Measure = "auto"
) -> "pd.DataFrame":
    """Return predictions, probabilities and uncertainty together in one DataFrame.

    Parameters
    ----------
    model : estimator
        A fitted classifier with `predict_proba`, on its own or inside a `Pipeline`, a
        fitted search or a `FrozenEstimator`.
    X : array-like, sparse matrix, frame, dict or Dataset
        Rows in any form that the model takes.
    measure : str or callable, default="auto"
        See :meth:`MCDropoutClassifier.predict_uncertainty`.

    Returns
    -------
    frame : pandas.DataFrame
        With X's index, and the columns `prediction`, `probability_<class>` for each
        class and `uncertainty`. A :class:`NoveltyAwareClassifier` adds `novelty` and
        `familiar`, and a :class:`SelectiveClassifier` adds `accepted`.
        A multilabel model has `prediction_<label>` for each label.
        An empty pandas X gives an empty frame with the same columns.

    Examples
    --------
    >>> from sklearn.datasets import load_breast_cancer
    >>> from skuncertain import MCDropoutClassifier, predict_frame
    >>> X, y = load_breast_cancer(return_X_y=True, as_frame=True)
    >>> model = MCDropoutClassifier(random_state=0).fit(X, y)
    >>> list(predict_frame(model, X))
    ['prediction', 'probability_0', 'probability_1', 'uncertainty']
    """
    pandas = import_optional("pandas", extra="pandas")
    index = X.index if isinstance(X, pandas.DataFrame | pandas.Series) else None
    if index is not None and index.empty:  # as a partition of a larger table may be
        result = _predict_nothing(model, measure)
    else:
        result = predict_all(model, X, measure, caller=None)
    names = [f"probability_{label}" for label in result.classes]
    if result.labels.ndim == 1:
        # Taking from the classes gives an empty frame the dtype of a full one.
        labels = {"prediction": pandas.Index(result.classes)[result.columns]}
    elif result.proba.ndim == 2:
        labels = {
            f"prediction_{c}": x
            for c, x in zip(result.classes, result.labels.T, strict=True)
        }
    else:
        raise TypeError(
            "predict_frame has no columns for a class at each token or pixel. Use "
            "predict_proba, and predict_uncertainty with reduce=None."
        )
    columns = {
        **labels,
        **dict(zip(names, result.proba.T, strict=True)),
        "uncertainty": result.uncertainty,
        **result.scores,
    }
    return pandas.DataFrame(columns, index=index)


class Predictions(NamedTuple):
    """All that a model says about some rows."""

    classes: Array
    labels: Array
    proba: Array
    uncertainty: Array
    scores: dict[str, Array]  # extra columns, such as "novelty" or "accepted"

    @property
    def columns(self) -> Array:
        """Each predicted label's index in `classes`; for multilabel, the 0s and 1s."""
        if self.labels.shape == self.proba.shape:
            return self.labels
        return encode(self.labels.ravel(), self.classes).reshape(self.labels.shape)


def predict_all(
    model: Estimator, X: Data, measure: Measure, caller: str | None = "This function"
) -> Predictions:
    """Return labels, probabilities and uncertainty, computed together.

    Unless `caller` is None, a model with many answers a row is refused in that name.
    """
    description = describe_fitted(model)
    final, names = description.final, description.columns
    reducers = reducer_of(description.resolve(measure)), *map(score_named, names)
    if description.is_selective and description.has_threshold:
        terms = final.max_error, final.max_miss, final.costs
        if any(term is not None for term in terms):
            raise TypeError(
                "SelectiveClassifier must be outermost: it checks its own predictions, "
                "which a decision threshold around it would change. Give it `costs` "
                "instead."
            )
    X = check_rows(X)
    predictor = default_predictor(description, X)
    if caller is not None:
        refuse_many(predictor.task, caller)
    proba, decision, uncertainty, *scores = predictor.collect(
        X, predictor.labels, lambda b: b.proba, lambda b: b.decision, *reducers
    )
    classes = (
        np.arange(proba.shape[1]) if predictor.labels is None else predictor.labels
    )
    if has_own_rule(description):
        labels = description.model.predict(X)
    else:
        labels = classes[decision]
    named = dict(zip(names, scores, strict=True))
    proba = as_public(proba, predictor.task)
    if predictor.task and predictor.task.labels is not None:
        classes = predictor.task.labels
    return Predictions(classes, labels, proba, uncertainty, named)


def read_answers(
    model: Estimator, X: Data, y: Data
) -> tuple[Chain, Task, Array, Array]:
    """For a model with many answers, return its chain, task and classes, and y."""
    description = describe_fitted(model)
    y, names = as_target(y, description.known_labels(keeps_fit=True))
    check_label_count(y, count_rows(X))
    predictor = default_predictor(description, X, y)
    if is_multilabel(predictor.task):  # a bare net knows its labels only by number
        predictor = predictor.with_labels(names)
    if predictor.task is None or predictor.labels is None:
        raise ValueError(
            f"y has shape {y.shape}, but {type(description.final).__name__} gives one "
            f"class a row. {ONE_HOT_REMEDY}"
        )
    return predictor.chain(predictor.labels), predictor.task, predictor.labels, y


def predict_for_review(
    model: Estimator, X: Data, y: Data, measure: Measure
) -> tuple[Data, Array, Array, dict[str, Array]]:
    """Return true and predicted labels, uncertainty, and the wrappers' scores.

    With many answers a row, the "true" label is whether the row is wrong, and the
    "predicted" label is always False. So the two differ just where a row is wrong.
    """
    if not has_many(y):
        result = predict_all(model, X, measure)
        return (
            as_target(y, result.classes)[0],
            result.labels,
            result.uncertainty,
            result.scores,
        )
    chain, task, _, y = read_answers(model, X := check_rows(X), y)
    description = describe(model)
    reducers = (
        reducer_of(description.resolve(measure)),
        *map(score_named, description.columns),
    )
    share, uncertainty, *scores = share_wrong(chain, X, y, task, *reducers)
    if np.isnan(share).any():
        raise ValueError(
            "Some rows have no label, so are neither right nor wrong. Drop them."
        )
    wrong = share > getattr(description.final, "max_wrong_share", 0) + 1e-12
    named = dict(zip(description.columns, scores, strict=True))
    return wrong, np.zeros_like(wrong), uncertainty, named


def has_own_rule(model: Description) -> bool:
    """Tell whether `predict` may return a class other than the most probable one."""
    if model.has_threshold:
        return True
    if model.is_wrapper:
        return type(model.final).predict is not BaseWrapper.predict
    return not (model.is_net or model.has_samples)  # a sampler would draw again


def _predict_nothing(model: Estimator, measure: Measure) -> Predictions:
    description = describe_fitted(model)
    description.resolve(measure)
    if description.is_plain_net:
        raise ValueError(
            "X has no rows, and a plain net's classes are known only from its output. "
            "Wrap the net in one of skuncertain's estimators."
        )
    classes = np.asarray(description.final.classes_)
    scores: dict[str, Array] = {
        name: np.empty(0, kind) for name, kind in description.columns.items()
    }
    proba = np.empty((0, len(classes)))
    is_table = is_multilabel(getattr(description.final, "_task", None))
    labels = proba.astype(int) if is_table else classes[:0]
    return Predictions(classes, labels, proba, np.empty(0), scores)


def review_measure(model: Estimator, measure: Measure = "auto") -> Measure:
    """Resolve a measure. For a SelectiveClassifier, "auto" means "review"."""
    description = describe_fitted(model)
    is_default = measure == "auto" and description.is_selective
    return "review" if is_default else description.resolve(measure)
