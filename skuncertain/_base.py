"""What every meta-estimator shares."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, get_tags
from sklearn.utils.metadata_routing import (
    MetadataRouter,
    MethodMapping,
    process_routing,
)
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from ._compose import final_step, has_threshold, open_end, unwrap
from ._labels import as_labels, check_label_count
from ._logits import OUTPUTS
from ._measures import Chunk, get_measure
from ._reader import Reader, Streaming, collect, has_samples, is_selective
from ._routing import pass_on, takes
from ._torch.mlp import MLPNet
from ._torch.nets import check_net, is_net, needs_encoding
from ._torch.rows import check_rows, count_rows, dataset_targets, is_dataset
from ._typing import Array, Data, Estimator
from ._validation import check_option, check_weights

NESTING_ORDER = (
    "Nest in the order net -> sample -> calibrate -> decide, such as "
    "SelectiveClassifier(TemperatureCalibratedClassifier(MCDropoutClassifier(net)))."
)


class BaseWrapper(Streaming, ClassifierMixin, MetaEstimatorMixin, BaseEstimator):
    """A classifier around another. A subclass writes `fit` and `_predict_chunks`."""

    estimator: Estimator
    output: str

    # Whether `fit` itself learns anything from the rows, beyond fitting `estimator`.
    _learns = True

    def predict(self, X: Data) -> Array:
        """Return the most probable label of each row.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict or Dataset
            Rows in any form that the inner estimator takes.

        Returns
        -------
        y_pred : ndarray of shape (n_samples,)
        """
        return self._collect(X, self._most_probable)[0]

    def predict_proba(self, X: Data) -> Array:
        """Return the probability of each class.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict or Dataset
            Rows in any form that the inner estimator takes.

        Returns
        -------
        y_proba : ndarray of shape (n_samples, n_classes)
            Columns follow `classes_`.
        """
        return self._collect(X, lambda chunk: chunk.proba)[0]

    def predict_log_proba(self, X: Data) -> Array:
        """Return the logarithm of `predict_proba`, exact where that underflows.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict or Dataset
            Rows in any form that the inner estimator takes.

        Returns
        -------
        y_log_proba : ndarray of shape (n_samples, n_classes)
        """
        return self._collect(X, lambda chunk: chunk.log_proba)[0]

    def predict_uncertainty(self, X: Data, *, measure: str = "auto") -> Array:
        """Return one number a row; higher means less sure.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict or Dataset
            Rows in any form that the inner estimator takes.
        measure : str, default="auto"
            From `predict_proba`: "least_confidence", "margin" or "entropy". From
            `sample_proba`: "variance", "mutual_information" or "expected_entropy".
            "auto" is "variance" where there are samples, else "least_confidence".

        Returns
        -------
        uncertainty : ndarray of shape (n_samples,)
            Never negative.
        """
        return self._collect(X, get_measure(measure, has_samples(self)))[0]

    def _has_samples(self) -> bool:
        return has_samples(self._inner())

    @available_if(lambda self: self._has_samples())
    def sample_proba(self, X: Data) -> Array:
        """Return the probabilities of each pass, before any calibration.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict or Dataset
            Rows in any form that the inner estimator takes.

        Returns
        -------
        samples : ndarray of shape (n_passes, n_samples, n_classes)
        """
        (by_row,) = self._collect(X, lambda c: np.swapaxes(np.asarray(c.samples), 0, 1))
        return by_row.swapaxes(0, 1)

    def _most_probable(self, chunk: Chunk) -> Array:
        return self.classes_[chunk.log_proba.argmax(axis=1)]

    def _collect(self, X: Data, *reducers: Callable[[Chunk], Array]) -> list[Array]:
        check_is_fitted(self, "classes_")
        X = check_rows(X)
        return collect(self._stream(X), count_rows(X), *reducers)

    def _stream(self, X: Data) -> Iterator[Chunk]:
        check_is_fitted(self, "classes_")
        transformers, final = unwrap(self._inner())
        is_bare_net = needs_encoding(final) and not transformers
        if not (is_bare_net and hasattr(self, "n_features_in_")):
            yield from self._predict_chunks(X)
            return
        # A bare net checks neither the names of its columns nor their number.
        if _is_table(X):
            validate_data(self, X, reset=False, skip_check_array=True, ensure_2d=False)
        elif getattr(X, "ndim", None) == 1 and np.ndim(next(iter(X))) == 0:
            raise ValueError(
                "X is flat, but the net was fitted on a table. Reshape your data: one "
                "row is X.reshape(1, -1)."
            )
        try:
            yield from self._predict_chunks(X)
        except (RuntimeError, IndexError):
            # Another width is an error only if the net fails: sequences may vary.
            if _is_table(X):
                validate_data(self, X, reset=False, skip_check_array=True)
            raise

    def _predict_chunks(self, X: Data) -> Iterator[Chunk]:
        return self._reader(self.estimator_).stream(X, self.classes_)

    def _reader(self, model: Estimator) -> Reader:
        return Reader(model, self._column_labels, self.output_)

    def _inner(self) -> Estimator:
        """Return the fitted inner model or, before fit, its template."""
        return getattr(self, "estimator_", self.estimator)

    def _template(self) -> Estimator:
        return MLPNet() if self.estimator is None else self.estimator

    def _check_estimator(self) -> Estimator:
        """Return the estimator to fit, having refused one that cannot work."""
        check_option(self.output, "output", ["auto", *OUTPUTS])
        estimator = self._template()
        final = final_step(estimator)
        if is_net(final):
            check_net(final, self.output)
        elif is_selective(final):
            raise TypeError(
                f"{type(final).__name__} must be outermost. {NESTING_ORDER}"
            )
        elif isinstance(final, type) or not hasattr(final, "predict_proba"):
            raise TypeError(
                "estimator must be a classifier with predict_proba, such as a torch "
                f"module inside skorch's NeuralNetClassifier; got {final!r}."
            )
        elif self.output != "auto":
            raise ValueError(
                f"output={self.output!r} describes a net's module, but the estimator "
                f"is a {type(final).__name__}. Set it on the wrapper next to the net."
            )
        if has_threshold(estimator):
            warnings.warn(
                "The estimator's decision threshold is not used: the wrapper predicts "
                "the most probable class. Put the threshold around the wrapper.",
                stacklevel=3,
            )
        if is_trained(open_end(estimator)[2]) and not is_trained(estimator):
            warnings.warn(
                "The pipeline's last step is frozen, but the steps before it will be "
                "fitted again, and so change its input. Freeze the whole pipeline.",
                stacklevel=3,
            )
        return estimator

    def _check_data(
        self, X: Data, y: Data, *, needs_y: bool = True
    ) -> tuple[Data, Any]:
        """Check the training data, and record the columns of a table."""
        X = check_rows(X)
        for name in ("n_features_in_", "feature_names_in_", "classes_"):
            self.__dict__.pop(name, None)
        if _is_table(X):
            validate_data(self, X, skip_check_array=True)
        if y is None and not needs_y:
            return X, None
        y = as_labels(dataset_targets(X) if y is None and is_dataset(X) else y)
        check_label_count(y, count_rows(X))
        if not is_trained(self._template()) and len(np.unique(y)) < 2:
            raise ValueError("y has only one class; a classifier needs two or more.")
        return X, y

    def _keep(self, reader: Reader, y: Array | None) -> None:
        """Record how to read the fitted model. `classes_` marks the fit as done."""
        self.output_ = reader.output
        self._column_labels = reader.labels
        self.classes_ = self._classes_of(reader, y)

    def _classes_of(self, reader: Reader, y: Array | None) -> Array:
        classes = np.unique(reader.labels)
        if y is None or is_trained(self._template()) or np.isin(y, classes).all():
            return classes
        return np.union1d(classes, y)  # the split left a class out of training

    def _route(self, y: Array, params: dict[str, Any], **own: Any) -> dict[str, Any]:
        """Return the parameters for the inner fit.

        `own` holds those that this estimator uses itself, and passes on if it can.
        """
        estimator = self._template()
        params = dict(params)
        weights = own.pop("sample_weight", params.pop("sample_weight", None))
        if weights is not None:
            own["sample_weight"] = weights = check_weights(weights, len(y))
        own = {name: value for name, value in own.items() if value is not None}
        if get_config()["enable_metadata_routing"]:
            params = dict(process_routing(self, "fit", **params, **own).estimator.fit)
        else:
            if "groups" in params and takes(estimator, "groups"):
                own["groups"] = params.pop("groups")
            params |= pass_on(estimator, **own)

        if weights is not None and not is_trained(estimator):
            if len(np.unique(y[weights > 0])) < 2:
                raise ValueError("sample_weight is zero for all but one class.")
            if not any(v is weights or k == "sample_weight" for k, v in params.items()):
                warnings.warn(
                    f"{type(final_step(estimator)).__name__} does not take "
                    "sample_weight, or has not requested it, so it is trained without "
                    "weights. They reach only the calibrator, if there is one.",
                    stacklevel=3,
                )
        return params

    def get_metadata_routing(self) -> MetadataRouter:
        """Return the routing of `fit`'s metadata to the estimator and the splitter."""
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        router.add(
            estimator=self._template(),
            method_mapping=MethodMapping().add(caller="fit", callee="fit"),
        )
        if hasattr(getattr(self, "cv", None), "split"):
            router.add(
                splitter=self.cv,
                method_mapping=MethodMapping().add(caller="fit", callee="split"),
            )
        return router

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "classes_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        estimator = self._template()
        if hasattr(estimator, "__sklearn_tags__"):
            inner = get_tags(estimator).input_tags
            tags.input_tags.sparse = inner.sparse or is_net(final_step(estimator))
            tags.input_tags.allow_nan = inner.allow_nan
        return tags


def is_trained(estimator: Estimator) -> bool:
    """Tell whether fitting an estimator would learn nothing from the rows."""
    if isinstance(estimator, FrozenEstimator):
        return True
    if isinstance(estimator, Pipeline):
        steps = [
            step for _, step in estimator.steps if step not in (None, "passthrough")
        ]
        return all(is_trained(s) or not get_tags(s).requires_fit for s in steps)
    if isinstance(estimator, BaseWrapper):
        return not estimator._learns and is_trained(estimator.estimator)
    return False


def _is_table(X: Data) -> bool:
    """Tell whether X has columns, as opposed to being a dict, a Dataset or texts."""
    return len(getattr(X, "shape", ())) > 1 or isinstance(X, list | tuple)
