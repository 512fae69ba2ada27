"""What every meta-estimator shares: the steps of fit, and the prediction methods."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin
from sklearn.utils import Tags, get_tags
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from ._arrays.answers import as_public, as_target, has_channel_axis, score_labels
from ._arrays.containers import is_dataset
from ._arrays.labels import check_label_count, check_two_classes
from ._arrays.logits import OUTPUTS
from ._arrays.rows import (
    check_rows,
    count_rows,
    dataset_targets,
    has_fitted_columns,
    is_table,
)
from ._arrays.validation import check_groups, check_option, check_weights
from ._fit.data import FitData
from ._fit.memory import as_memory
from ._fit.stack import restored_on_failure
from ._fit.trainer import Trainer
from ._messages import recording_warnings
from ._model.description import Description, Wrapper, describe, is_search
from ._model.inspection import refuse_module
from ._model.predictor import Predictor
from ._model.routing import check_weighted_fit, route
from ._saved import Saved
from ._seeding import as_seed
from ._steps.answers import score_answers
from ._steps.block import Reducer, samples_by_row, score_named
from ._steps.chain import Chain, InputStep
from ._steps.measures import reducer_of
from ._typing import Array, Data, Estimator, Measure, MemoryLike, Net, RandomState

NESTING_ORDER = (
    "Nest in the order net -> sample -> calibrate -> shift priors -> screen for "
    "novelty -> decide, such as "
    "SelectiveClassifier(TemperatureCalibratedClassifier(MCDropoutClassifier(net)))."
)


class BaseWrapper(Wrapper, Saved, ClassifierMixin, MetaEstimatorMixin, BaseEstimator):
    """A classifier that wraps another. Subclasses implement `_fit` and `_extend`.

    Predictions go through a `Chain`: a source of probabilities, followed by steps that
    change them. A `Predictor` knows how to get probabilities from one fitted model.
    """

    estimator: Any  # an estimator or None, or an ensemble's list
    output: str
    memory: MemoryLike = None
    random_state: RandomState

    # Whether `fit` needs y even around a frozen estimator.
    _needs_labels: ClassVar[bool] = True
    _takes_many_answers: ClassVar[bool] = True
    _takes_scores: ClassVar[bool] = False  # whether `decision_function` will do

    # With metadata routing on, request these by default, as GroupKFold does `groups`.
    __metadata_request__fit: ClassVar = {"groups": True, "sample_weight": True}

    @abstractmethod
    def _fit(self, trainer: Trainer) -> None:
        """Train the estimator, learn from it, and pass its predictor to `_adopt`."""

    @abstractmethod
    def _extend(self, chain: Chain) -> Chain:
        """Add this wrapper's steps to the inner chain, which follows `classes_`."""

    def _check_params(self, template: Description) -> None:
        """Refuse bad parameters, before any data is read."""

    def _refuses_many(self) -> str | None:
        """Return the name to give in the error, if a row may have only one answer."""
        return None if self._takes_many_answers else type(self).__name__

    def fit(
        self,
        X: Data,
        y: Data | None = None,
        sample_weight: Data | None = None,
        *,
        groups: Data | None = None,
        **fit_params: Any,
    ) -> Self:
        """Train a clone of the estimator, unless it is frozen, and fit the wrapper.

        Nested wrappers share one split of the rows, and train the estimator once. If
        the call fails or is interrupted, an earlier fit stays as it was.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, Dataset or DataLoader
            Rows in any form that the estimator takes.
        y : array-like of shape (n_samples,), default=None
            Labels. Optional if X is a Dataset that holds them. Around a frozen
            estimator, only a calibrator and a `SelectiveClassifier` need them.
        sample_weight : array-like of shape (n_samples,), default=None
            Weights for the training, the calibration and review, whose budget or
            promises are then about the weighted rows. A net's criterion needs a
            `reduction` to take them.
        groups : array-like of shape (n_samples,), default=None
            The rows of a group stay on one side of every split, the net's own included.
            Without groups, so do exact copies of a row. A splitter receives them. In a
            promise, each group counts equally.
        **fit_params : dict
            Passed to the estimator's `fit`.

        Returns
        -------
        self : object
        """
        params = fit_params | {"sample_weight": sample_weight, "groups": groups}
        with restored_on_failure([self]), recording_warnings() as messages:
            self._fit(self._prepare(X, y, params))
            self._fit_warnings = messages
        return self

    def _prepare(self, X: Data, y: Data | None, params: dict[str, Any]) -> Trainer:
        """Check the parameters and the data, and return the estimator's trainer."""
        self._check_trained_nets()
        templates = list(map(describe, self._templates()))
        for template in templates:
            refuse_module(template.final)
            self._check_params(template)
            self._check_estimator(template)
        # Check the data against an estimator that will be trained, if there is one.
        template = min(templates, key=lambda template: template.is_trained)
        X = check_rows(X)
        for name in ("n_features_in_", "feature_names_in_", "classes_"):
            self.__dict__.pop(name, None)
        if is_table(X):
            validate_data(self, X, skip_check_array=True)
        weights, groups = params.pop("sample_weight", None), params.pop("groups", None)
        is_optional = template.is_trained and not self._needs_labels
        data = self._check_data(template, X, y, weights, groups, is_optional)
        if len(templates) == 1:  # an ensemble of a list routes to each member itself
            weights = data.weights
            params = route(self, template, params, sample_weight=weights, groups=groups)
            check_weighted_fit(template, data.y, weights)
        seed, memory = as_seed(self.random_state), as_memory(self.memory)
        trainer = Trainer(
            template, data, params, seed, self.output, self._refuses_many(), memory
        )
        self._check_rows(trainer)
        return trainer

    def _check_trained_nets(self) -> None:
        for net in (net for net in describe(self).nets if net.initialized_):
            from ._torch.training.trained_nets import check_clone

            check_clone(net, holds_out=not self._is_sampler)

    def __sklearn_clone__(self) -> Self:
        self._check_trained_nets()  # a search's clone could no longer tell
        return super().__sklearn_clone__()

    def _check_rows(self, trainer: Trainer) -> None:
        """Refuse parameters that do not suit the data, before any training."""

    def _adopt(self, predictor: Predictor, classes: Array) -> None:
        """Keep the trained estimator, and how to read it."""
        if not self._has_members:
            self.estimator_ = predictor.description.model
        self._column_labels, self.output_, self._source = predictor[1:4]
        self._names, self._task, self._offsets = predictor[4:]
        self._weights: list[Array] = []
        # For a report. A refresh replaces those that the wrapper's own step gave.
        self._fit_warnings, self._step_warnings = list[str](), list[str]()
        labels = predictor.task and predictor.task.labels
        self.classes_ = classes if labels is None else labels

    def _check_estimator(self, template: Description) -> None:
        check_option(self.output, "output", ["auto", *OUTPUTS])
        final = template.final
        if template.is_net:
            from ._torch.inference.output_kind import infer_output

            infer_output(final, self.output)
        elif template.is_selective:
            raise TypeError(
                f"{type(final).__name__} must be outermost. {NESTING_ORDER}"
            )
        elif isinstance(final, type) or not (
            hasattr(final, "predict_proba")
            or template.has_samples
            or (self._takes_scores and hasattr(final, "decision_function"))
        ):
            raise TypeError(
                "estimator must be a classifier with predict_proba, such as a torch "
                f"module inside skorch's NeuralNetClassifier; got {final!r}."
            )
        elif self.output != "auto":
            raise ValueError(
                f"output={self.output!r} describes a net's module, but the estimator "
                f"is a {type(final).__name__}. Set it on the wrapper next to the net."
            )
        if template.refits_steps and any(
            part.is_frozen for part in describe(template.last_step).nested
        ):
            raise ValueError(
                "The pipeline ends in a frozen model, but the steps before it would be "
                "fitted again, and so change its input. Freeze the whole fitted "
                "pipeline, or each of its steps."
            )

    def _check_data(
        self,
        template: Description,
        X: Data,
        y: Any,
        weights: Any,
        groups: Any,
        may_lack_y: bool = False,
    ) -> FitData:
        """Check the labels, weights and groups of the rows."""
        n_rows, names, has_channel = count_rows(X), None, False
        weights = None if weights is None else check_weights(weights, n_rows)
        groups = None if groups is None else check_groups(groups, n_rows)
        if y is not None or not may_lack_y:
            y = dataset_targets(X) if y is None and is_dataset(X) else y
            has_channel = has_channel_axis(y)
            y, names = as_target(y, template.known_labels())
            check_label_count(y, n_rows)
            if y.ndim > 1:
                self._check_many_answers(template, y)
            elif not template.is_trained:
                check_two_classes(y)
        return FitData(X, y, weights, groups, names, has_channel=has_channel)

    def _check_many_answers(self, template: Description, y: Array) -> None:
        others = [m.final for m in template.leaves if m.has_samples or not m.is_net]
        if not template.is_trained:  # a search's scorers expect one label a row
            others += [p for m in template.nested for p in m.path if is_search(p)]
        if name := type(others[0]).__name__ if others else self._refuses_many():
            raise ValueError(
                f"y has shape {y.shape}, and {name} takes one label a row here. "
                "Multilabel targets, and those with a class for each token or pixel, "
                "need a skorch net, with only wrappers that support them. Put any "
                "search outside the wrappers. For one-hot rows, pass y.argmax(axis=1)."
            )

    def predict(self, X: Data) -> Array:
        """Return each row's label: as a rule, the most probable one.

        The estimator's own threshold or class weights, and review's `costs`, move it.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, Dataset or DataLoader
            Rows in any form that the inner estimator takes.

        Returns
        -------
        y_pred : ndarray of shape (n_samples,)
        """
        columns = self._collect(X, lambda block: block.decision)
        return self._answer_classes[columns]

    def predict_proba(self, X: Data) -> Array:
        """Return the probability of each class.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, Dataset or DataLoader
            Rows in any form that the inner estimator takes.

        Returns
        -------
        y_proba : ndarray of shape (n_samples, n_classes)
            Columns follow `classes_`. If the net gives a class for each token or pixel,
            the shape is (n_samples, ..., n_classes), with those axes in the middle.
        """
        return self._collect(X, lambda block: as_public(block.proba, self._task))

    def predict_log_proba(self, X: Data) -> Array:
        """Return log-probabilities, which stay accurate where probabilities underflow.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, Dataset or DataLoader
            Rows in any form that the inner estimator takes.

        Returns
        -------
        y_log_proba : ndarray of shape (n_samples, n_classes)
        """
        found = self._collect(X, lambda block: as_public(block.log_proba, self._task))
        if found.ndim > 2:
            found[~found.any(axis=-1)] = -np.inf  # the padding of a shorter row
        return found

    def predict_uncertainty(
        self, X: Data, *, measure: Measure = "auto", reduce: str | None = "mean"
    ) -> Array:
        """Return the uncertainty of each row; higher means less sure.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, Dataset or DataLoader
            Rows in any form that the inner estimator takes.
        measure : str or callable, default="auto"
            "least_confidence", "margin" and "entropy" work for any model. "variance",
            "mutual_information" and "expected_entropy" need a model with
            `sample_proba`. "auto" is "variance" for those, and else "least_confidence".
            "novelty" comes from a :class:`NoveltyAwareClassifier`, and "review" is the
            number that a :class:`SelectiveClassifier` compares with its threshold.
            A function `f(proba, samples)` is called on chunks of rows, and returns one
            number a row; `samples` is `None` if the model has no `sample_proba`.
        reduce : {"mean", "max", None}, default="mean"
            How to combine the uncertainties of a row's labels, tokens or pixels, if it
            has several. `None` returns them all, with 0 where `attention_mask` is 0.

        Returns
        -------
        uncertainty : ndarray of shape (n_samples,)
            Never negative, for a named measure.
        """
        return self._collect(X, reducer_of(describe(self).resolve(measure), reduce))

    @available_if(
        lambda self: self._is_sampler or describe(self._members()[0]).has_samples
    )
    def sample_proba(self, X: Data) -> Array:
        """Return the probabilities of each pass, before calibration or prior shift.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, Dataset or DataLoader
            Rows in any form that the inner estimator takes.

        Returns
        -------
        samples : ndarray of shape (n_passes, n_samples, n_classes)
        """
        by_row = self._collect(X, lambda block: samples_by_row(block).astype(float))
        return as_public(by_row.swapaxes(0, 1), self._task)

    def score(self, X: Data, y: Data, sample_weight: Data | None = None) -> float:
        """Return the accuracy. A multilabel row is right only if all its labels are.

        With a class for each token or pixel, it is the mean of the rows' accuracies.
        """
        if self._task is None:
            return score_labels(self.predict(X), y, self.classes_, sample_weight)
        X, y = check_rows(X), as_target(y, self.classes_)[0]
        return score_answers(self._chain(), X, y, self._task, sample_weight)

    def _predict_score(self, X: Data, name: str) -> Array:
        return self._collect(X, score_named(name))

    def _collect(self, X: Data, reducer: Reducer) -> Array:
        return self._chain().collect(check_rows(X), reducer)[0]

    def _chain(self) -> Chain:
        self._check_fitted()
        chain = self._extend(self._inner_chain(self._predictor(), self._answer_classes))
        if not self._weights:
            return chain
        check = partial(self._check_weights, chain.nets)
        return chain._replace(checks=(*chain.checks, check))

    def _note_weights(self, nets: tuple[Net, ...]) -> None:
        """Keep a sample of the weights of the nets whose outputs were learnt from."""
        self._weights = [weights_module().sample_weights(net) for net in nets]

    def _check_weights(self, nets: tuple[Net, ...]) -> None:
        if not all(map(weights_module().has_weights, nets, self._weights)):
            raise ValueError(
                f"The net's weights have changed since {type(self).__name__} was "
                "fitted, so what it learnt no longer holds. Fit it again. To go on "
                "training a net that a wrapper holds, give the wrapper a deep copy."
            )

    def _inner_chain(self, predictor: Predictor, classes: Array) -> Chain:
        """Return an inner model's chain, with a check that X has the fitted columns."""
        chain, inner = predictor.chain(classes), predictor.description
        # A plain net checks neither the names of its columns nor their number.
        is_bare = inner.is_plain_net and not inner.transformers
        if is_bare and hasattr(self, "n_features_in_"):
            return chain._replace(guard=self._checking_columns)
        return chain.after(InputStep(self))

    @contextmanager
    def _checking_columns(self, X: Data) -> Iterator[None]:
        if has_fitted_columns(X, self):
            pass
        elif is_table(X):
            validate_data(self, X, reset=False, skip_check_array=True, ensure_2d=False)
        elif getattr(X, "ndim", None) == 1 and np.ndim(next(iter(X))) == 0:
            raise ValueError(
                "X has one dimension, but the net was fitted on a table. Reshape your "
                "data, with X.reshape(1, -1) if it is a single row."
            )
        try:
            yield
        except (RuntimeError, IndexError):
            # Sequences may vary in length, so check the width only if the net failed.
            if is_table(X):
                validate_data(self, X, reset=False, skip_check_array=True)
            raise

    def _predictor(self) -> Predictor:
        """Return the predictor of the fitted estimator, or of the first of several."""
        inner = describe(self._members()[0])
        reading = self._column_labels, self.output_, self._source, self._names
        return Predictor(inner, *reading, self._task, self._offsets)

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():  # quicker than check_is_fitted alone
            check_is_fitted(self)

    def _members(self) -> list[Estimator]:
        if not self.__sklearn_is_fitted__():
            return self._templates()
        return self.estimators_ if self._has_members else [self.estimator_]

    def _templates(self) -> list[Estimator]:
        """Return the estimators that `fit` clones. Only an ensemble has several."""
        if self.estimator is not None:
            return [self.estimator]
        from ._torch.mlp import MLPNet

        return [MLPNet()]

    def set_params(self, **params: Any) -> Self:
        """Set the parameters of this estimator, and of those inside it."""
        nested = [key for key in params if key.startswith("estimator__")]
        if nested and params.get("estimator", self.estimator) is None:
            raise ValueError(
                f"Cannot set {nested[0]} while estimator is None. Pass the default net "
                f"yourself: {type(self).__name__}(MLPNet())."
            )
        return super().set_params(**params)

    def get_metadata_routing(self) -> MetadataRouter:
        """Return the routing of `fit`'s metadata to the estimator and the splitter."""
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        router.add(
            estimator=self._templates()[0],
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
        estimator = self._templates()[0]
        if hasattr(estimator, "__sklearn_tags__"):
            inner = get_tags(estimator).input_tags
            tags.input_tags.sparse = inner.sparse or describe(estimator).is_net
            tags.input_tags.allow_nan = inner.allow_nan
            leaf = describe(estimator).leaves[0]
            if not self._refuses_many() and leaf.is_net and not leaf.is_plain_net:
                tags.classifier_tags = get_tags(leaf.final).classifier_tags
        return tags


@cache
def weights_module() -> Any:
    """Import it when a net needs it, since it imports torch."""
    return import_module("._torch.isolation.weights", __package__)
