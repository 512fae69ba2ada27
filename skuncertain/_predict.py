"""Uncertainty from a model that does not forward `predict_uncertainty`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from sklearn.utils.validation import check_is_fitted

from ._compose import final_step, has_threshold
from ._inspect import make_reader
from ._labels import encode
from ._measures import Chunk, get_measure, resolve_measure
from ._reader import Streaming, collect, has_samples, is_selective
from ._torch.nets import is_net, needs_encoding
from ._torch.rows import check_rows, count_rows
from ._typing import Array, Data, Estimator
from ._validation import import_optional

if TYPE_CHECKING:
    import pandas as pd


def predict_uncertainty(model: Estimator, X: Data, *, measure: str = "auto") -> Array:
    """Return one uncertainty a row, reaching through pipelines and searches.

    Parameters
    ----------
    model : estimator
        A fitted classifier with `predict_proba`, on its own or inside a `Pipeline`, a
        fitted search or a `FrozenEstimator`.
    X : array-like, sparse matrix, frame, dict or Dataset
        Rows in any form that the model takes.
    measure : str, default="auto"
        See :meth:`MCDropoutClassifier.predict_uncertainty`.

    Returns
    -------
    uncertainty : ndarray of shape (n_samples,)
        Never negative; higher means less sure.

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
    _check_model(model)
    reducer = get_measure(measure, has_samples(model))
    X = check_rows(X)
    return collect(_stream(model, X)[1], count_rows(X), reducer)[0]


def predict_frame(
    model: Estimator, X: Data, *, measure: str = "auto"
) -> "pd.DataFrame":
    """Return predictions, probabilities and uncertainty, from one round of passes.

    Parameters
    ----------
    model : estimator
        A fitted classifier with `predict_proba`, on its own or inside a `Pipeline`, a
        fitted search or a `FrozenEstimator`.
    X : array-like, sparse matrix, frame, dict or Dataset
        Rows in any form that the model takes.
    measure : str, default="auto"
        See :meth:`MCDropoutClassifier.predict_uncertainty`.

    Returns
    -------
    frame : pandas.DataFrame
        With X's index, and the columns `prediction`, `probability_<class>` for each
        class and `uncertainty`. A :class:`SelectiveClassifier` adds `accepted`.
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
        result = predict_all(model, X, measure)
    names = [f"probability_{label}" for label in result.classes]
    columns = {
        # Taking from the classes gives an empty frame the dtype of a full one.
        "prediction": pandas.Index(result.classes)[
            encode(result.labels, result.classes)
        ],
        **dict(zip(names, result.proba.T, strict=True)),
        "uncertainty": result.uncertainty,
    }
    if result.accepted is not None:
        columns["accepted"] = result.accepted
    return pandas.DataFrame(columns, index=index)


class Predictions(NamedTuple):
    """All that a model says about some rows."""

    classes: Array
    labels: Array
    proba: Array
    uncertainty: Array
    accepted: Array | None = None


def predict_all(model: Estimator, X: Data, measure: str) -> Predictions:
    """Predict everything from one round of passes."""
    final = _check_model(model)
    reducers = [lambda chunk: chunk.log_proba, get_measure(measure, has_samples(model))]
    if is_selective(final):
        if has_threshold(model) and final.max_error is not None:
            raise TypeError(
                "SelectiveClassifier must be outermost: its promise is about the most "
                "probable class, not the decision of a threshold around it."
            )
        reducers.append(final._accepts)
    X = check_rows(X)
    classes, chunks = _stream(model, X)
    log_proba, *others = collect(chunks, count_rows(X), *reducers)
    if (isinstance(final, Streaming) or is_net(final)) and not has_threshold(model):
        labels = classes[log_proba.argmax(axis=1)]
    else:  # it may have a decision rule of its own
        labels = model.predict(X)
    return Predictions(classes, labels, np.exp(log_proba), *others)


def _predict_nothing(model: Estimator, measure: str) -> Predictions:
    final = _check_model(model)
    resolve_measure(measure, has_samples(model))
    if needs_encoding(final):
        raise ValueError(
            "X has no rows, and a bare net's classes are known only from its output. "
            "Wrap the net in one of skuncertain's estimators."
        )
    classes = np.asarray(final.classes_)
    accepted = np.empty(0, bool) if is_selective(final) else None
    proba = np.empty((0, len(classes)))
    return Predictions(classes, classes[:0], proba, np.empty(0), accepted)


def review_measure(model: Estimator, measure: str = "auto") -> str:
    """Resolve a measure, reading "auto" as the one that the model reviews by."""
    final = _check_model(model)
    if measure == "auto" and is_selective(final):
        return final.measure_
    return resolve_measure(measure, has_samples(model))


def _check_model(model: Estimator) -> Estimator:
    """Return the final step of a fitted, probabilistic model."""
    final = final_step(model)
    check_is_fitted(final)
    if not (
        hasattr(final, "predict_proba")
        and (is_net(final) or hasattr(final, "classes_"))
    ):
        raise TypeError(
            "model must be a classifier with predict_proba, or a pipeline or a search "
            f"with refit that ends in one; got {type(final).__name__}."
        )
    return final


def _stream(model: Estimator, X: Data) -> tuple[Array, Iterator[Chunk]]:
    reader = make_reader(model, X)
    return reader.labels, reader.stream(X, reader.labels)
