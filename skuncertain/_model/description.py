"""Finding the parts of a nested estimator. Other modules ask here for its structure."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any, ClassVar, TypeGuard

from sklearn.base import MetaEstimatorMixin
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags
from sklearn.utils.validation import has_fit_parameter

from .._arrays.answers import YES_OR_NO, Task, is_multilabel
from .._arrays.containers import is_instance
from .._compat import SEARCH_METHOD
from .._steps.chain import Chain
from .._steps.measures import resolve_measure
from .._typing import Array, Data, Estimator, Measure, Net, Transformer

THRESHOLDS = FixedThresholdClassifier | TunedThresholdClassifierCV


class Wrapper(ABC):
    """The interface through which our meta-estimators describe themselves."""

    classes_: Array
    _task: Task | None = None  # if it gives many answers a row

    # Whether `fit` learns from the rows itself, even around a frozen estimator.
    _learns_from_rows: ClassVar[bool] = True
    _is_sampler: ClassVar[bool] = False
    _has_members: ClassVar[bool] = False  # whether it trains several estimators
    _shifts_priors: ClassVar[bool] = False
    # The names of the scores that the wrapper adds to a block. `_measures` are valid
    # values of `measure`. `_columns` appear in `predict_frame`, with these dtypes.
    _measures: ClassVar[tuple[str, ...]] = ()
    _columns: ClassVar[Mapping[str, type]] = {}

    @property
    def _answer_classes(self) -> Array:
        """The label of each column of the wrapper's blocks."""
        return YES_OR_NO if is_multilabel(self._task) else self.classes_

    @abstractmethod
    def _members(self) -> list[Estimator]:
        """Return the fitted inner models or, before fit, the one to clone."""

    @abstractmethod
    def _chain(self) -> Chain:
        """Return the chain of steps by which the fitted model predicts."""

    @abstractmethod
    def _predict_score(self, X: Data, name: str) -> Array:
        """Return one of the blocks' scores, for all rows."""


def is_net(value: object) -> TypeGuard[Net]:
    return is_instance(value, "skorch.net", "NeuralNet")


def is_search(value: object) -> bool:
    return hasattr(type(value), SEARCH_METHOD)


def describe(model: Estimator) -> "Description":
    """Follow a model through pipelines, searches, thresholds and freezing."""
    path: list[Any] = [model]
    while True:
        last = path[-1]
        if isinstance(last, FrozenEstimator):
            path.append(last.estimator)
        elif isinstance(last, Pipeline):
            path.append(last.steps[-1][1])
        elif isinstance(last, THRESHOLDS):
            path.append(getattr(last, "estimator_", last.estimator))
        elif hasattr(last, "best_estimator_"):
            path.append(last.best_estimator_)
        elif is_search(last) and not hasattr(last, "cv_results_"):
            path.append(last.estimator)
        else:
            return Description(tuple(path))


@dataclass(frozen=True)
class Description:
    """A model, and the path of estimators from it down to its final classifier."""

    path: tuple[Any, ...]

    @property
    def model(self) -> Any:
        return self.path[0]

    @property
    def final(self) -> Any:
        """The classifier that makes the predictions."""
        return self.path[-1]

    @property
    def first_steps(self) -> list[Any]:
        """The pipelines' steps before `final`."""
        return [step for part in self.path for step in _first_steps(part)]

    @property
    def transformers(self) -> tuple[Transformer, ...]:
        """The steps that rows pass through before `final`."""
        if len(self.path) == 1:
            return ()
        # imbalanced-learn's resamplers act only in fit.
        return tuple(s for s in self.first_steps if not hasattr(s, "fit_resample"))

    def transform(self, X: Data) -> Data:
        for transformer in self.transformers:
            X = transformer.transform(X)
        return X

    @property
    def is_pipeline(self) -> bool:
        """Whether nothing but pipelines, if even those, lies around `final`."""
        return all(isinstance(part, Pipeline) for part in self.path[:-1])

    @property
    def is_frozen(self) -> bool:
        return any(isinstance(part, FrozenEstimator) for part in self.path)

    @property
    def is_net(self) -> bool:
        return is_net(self.final)

    @property
    def is_plain_net(self) -> bool:
        """Whether `final` is a net that does not encode its own columns and labels."""
        return self.is_net and not getattr(self.final, "_prepares_data", False)

    @property
    def is_wrapper(self) -> bool:
        return isinstance(self.final, Wrapper)

    @cached_property
    def inner(self) -> "Description | None":
        """The first model inside `final`, if `final` is one of our wrappers."""
        return describe(self.final._members()[0]) if self.is_wrapper else None

    @property
    def members(self) -> "list[Description]":
        return list(map(describe, self.final._members())) if self.is_wrapper else []

    @property
    def nested(self) -> "list[Description]":
        """This description, then `inner`, then its `inner`, down to the innermost."""
        return [self, *self.inner.nested] if self.inner else [self]

    @property
    def wrappers(self) -> list[Any]:
        """Our wrappers around the model, from the outside in."""
        return [part.final for part in self.nested[:-1]]

    @property
    def leaves(self) -> "list[Description]":
        """The innermost models under all wrappers, one for each ensemble member."""
        return [leaf for member in self.members for leaf in member.leaves] or [self]

    def leaf_inputs(
        self, X: Any, transform: Callable = transform
    ) -> Iterator[tuple["Description", Any]]:
        """Yield each innermost model, and the rows as that model receives them."""
        rows = transform(self, X)
        if not self.is_wrapper:
            yield self, rows
        for member in self.members:
            yield from member.leaf_inputs(rows, transform)

    def known_labels(self, keeps_fit: bool = False) -> Array | None:
        """Return the labels of a model that will not be fitted again, or of its net."""
        is_frozen = False
        for part in self.nested:
            is_frozen |= part.is_frozen
            is_fitted = not part.is_plain_net and hasattr(part.final, "classes_")
            if is_fitted and (is_frozen or keeps_fit):
                return part.final.classes_
        return getattr(part.final, "classes", None)

    @property
    def has_threshold(self) -> bool:
        """Whether the model decides by a threshold, not by the top probability."""
        return any(isinstance(part, THRESHOLDS) for part in self.path)

    @property
    def has_samples(self) -> bool:
        return hasattr(self.final, "sample_proba")

    @property
    def measures(self) -> tuple[str, ...]:
        """The measures that wrappers add."""
        return self.inner.measures + self.final._measures if self.inner else ()

    @property
    def columns(self) -> dict[str, type]:
        """The scores that wrappers add to `predict_frame`."""
        return self.inner.columns | self.final._columns if self.inner else {}

    @property
    def is_selective(self) -> bool:
        return self.is_wrapper and "review" in self.final._measures

    def resolve(self, measure: Measure) -> Measure:
        """Resolve "auto", and refuse a measure that this model lacks."""
        return resolve_measure(measure, self.has_samples, self.measures)

    @property
    def refits_steps(self) -> bool:
        """Whether fitting would change a pipeline's steps before `final`."""
        path = takewhile(lambda part: not isinstance(part, FrozenEstimator), self.path)
        steps = (step for part in path for step in _first_steps(part))
        return not all(describe(s).is_trained or _is_stateless(s) for s in steps)

    @cached_property
    def is_trained(self) -> bool:
        """Whether fitting would learn nothing from the rows."""
        *pipelines, last = self._fit_path
        if self.refits_steps:
            return False
        if last is self.final and self.is_wrapper and not last._learns_from_rows:
            return all(member.is_trained for member in self.members)
        return isinstance(last, FrozenEstimator) or (
            bool(pipelines) and _is_stateless(last)
        )

    @property
    def last_step(self) -> Estimator:
        """The estimator whose `fit` gets a pipeline's rows, or the model itself."""
        return self._fit_path[-1]

    def parameter_for(self, name: str) -> str | None:
        """Return how `fit` takes some metadata, such as "net__groups", if it does."""
        if name == "groups":  # a search takes those itself
            path = self._fit_path
            is_taken = is_search(path[-1]) or has_fit_parameter(path[-1], name)
        else:  # nets and meta-estimators take weights among their other parameters
            path, is_taken = self.path, has_fit_parameter(self.final, name)
            is_taken |= self.is_net or isinstance(self.final, MetaEstimatorMixin)
        if self.is_frozen or not is_taken:
            return None
        pipelines = (part for part in path if isinstance(part, Pipeline))
        return "".join(f"{part.steps[-1][0]}__" for part in pipelines) + name

    @property
    def _fit_path(self) -> tuple[Any, ...]:
        """The path up to the first estimator that is not a Pipeline."""
        is_pipeline = [isinstance(part, Pipeline) for part in self.path]
        return self.path[: is_pipeline.index(False) + 1]

    @property
    def parts(self) -> list[Any]:
        """Every estimator in the model that a fit may change, at any depth."""
        values = list(all_params(self.model).values())
        frozen = {id(v.estimator) for v in values if isinstance(v, FrozenEstimator)}
        return [
            value
            for key, value in {id(value): value for value in values}.items()
            if key not in frozen
            and hasattr(type(value), "fit")
            and not isinstance(value, FrozenEstimator)
        ]

    @property
    def nets(self) -> list[Net]:
        return [part for part in self.parts if is_net(part)]


def all_params(model: Estimator) -> dict[str, Any]:
    """Return the model and its parameters, and those of members in a list."""
    params = {"": model} | model.get_params()
    for key, value in list(params.items()):
        if key.split("__")[-1] == "estimator" and isinstance(value, list | tuple):
            for number, member in enumerate(value):
                params |= {
                    f"{key}[{number}]{k}": v for k, v in all_params(member).items()
                }
    return params


def _first_steps(part: object) -> list[Any]:
    steps = part.steps[:-1] if isinstance(part, Pipeline) else []
    return [step for _, step in steps if step not in (None, "passthrough")]


def _is_stateless(step: object) -> bool:
    return hasattr(step, "__sklearn_tags__") and not get_tags(step).requires_fit
