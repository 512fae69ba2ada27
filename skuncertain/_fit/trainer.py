"""Fitting a clone of the user's estimator, with a fixed seed and any kind of X."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from joblib import effective_n_jobs

from .._arrays.answers import YES_OR_NO, refuse_many
from .._arrays.labels import distinct, encode, is_among
from .._arrays.rows import count_rows, take_rows
from .._arrays.splits import restrict_splits
from .._model.description import Description, describe
from .._model.inspection import inspect, warn_if_batch_dependent
from .._model.net_proxy import clone_deeply, proxied_nets, temporary_checkpoints
from .._model.predictor import Predictor
from .._seeding import draw_seed, seeded, seeded_in_parallel
from .._typing import Array, Data, Estimator


class Fitted(NamedTuple):
    model: Estimator
    trained_on: Array | None  # the labels that its net saw as 0, 1, ..., if any


@dataclass(frozen=True)
class Training:
    """An estimator, and the checked data that clones of it are fitted on."""

    template: Description
    X: Data
    y: Any  # labels; None only for a frozen net, where the wrapper needs none
    params: dict[str, Any] = field(default_factory=dict)  # for the estimator's fit
    output: str = "auto"
    weights: Array | None = None
    groups: Data | None = None
    names: Array | None = None  # label or class names, from a y with many answers
    refuses_many: str | None = None  # the wrapper's name, if it needs one answer a row

    def fit(self, seed: int, rows: Array | None = None) -> Predictor:
        """Fit a clone on some rows, or on all, check it, and return its predictor."""
        predictor = self.inspect(self.fit_clone(seed, rows))
        warn_if_batch_dependent(predictor, self.X)
        return predictor

    def fit_fold(self, seed: int, rows: Array) -> Predictor:
        """Fit a clone that will be thrown away, and so must leave no files."""
        return self.inspect(self.fit_clone(seed, rows, is_scratch=True))

    def inspect(self, fitted: Fitted) -> Predictor:
        model = describe(fitted.model)
        predictor = inspect(model, self.X, self.y, self.output, fitted.trained_on)
        if self.refuses_many:
            refuse_many(predictor.task, self.refuses_many)
        return predictor.with_labels(self.names).with_names(self.X)

    def fit_clone(
        self, seed: int, rows: Array | None = None, *, is_scratch: bool = False
    ) -> Fitted:
        """Fit a clone without checking it. A frozen estimator stays as it is."""
        model, X, y, params = clone_deeply(self.template), self.X, self.y, self.params
        classes = None if y is None else distinct(y) if y.ndim == 1 else YES_OR_NO
        if rows is not None:
            params = {key: _take(value, rows, len(y)) for key, value in params.items()}
            _restrict_positions(describe(model), rows, len(y))
            X, y = take_rows(X, rows), y[rows]

        rng = np.random.RandomState(seed)
        states = params_named(model, "random_state")
        model.set_params(**{k: draw_seed(rng) for k, v in states.items() if v is None})
        seeding = seeded_in_parallel if _has_jobs(model) else seeded
        with (
            temporary_checkpoints(describe(model).nets)
            if is_scratch
            else nullcontext(),
            seeding(seed, params_named(model, "device").values()),
            proxied_nets(model, classes, seed, count_rows(X)) as (proxy, nets),
        ):
            proxy.fit(X, y, **params)
        is_numbered = any(net is describe(model).final for net in nets)
        return Fitted(model, classes if is_numbered else None)

    def check_labels(self, classes: Array) -> None:
        """Refuse labels that a frozen estimator does not know."""
        if self.y is not None and self.y.ndim == 1:
            encode(self.y, classes)

    def classes(self, predictor: Predictor) -> Array:
        """Return the model's classes, and any in y that its training rows lacked."""
        assert predictor.labels is not None
        if predictor.task is not None:  # y numbers them in the net's order
            return predictor.labels
        classes = np.unique(predictor.labels)
        if self.template.is_trained or is_among(self.y, classes).all():
            return classes
        return np.union1d(classes, distinct(self.y))


def params_named(estimator: Estimator, *names: str) -> dict[str, Any]:
    """Return the parameters with any of these names, nested ones included."""
    params = estimator.get_params()
    return {key: params[key] for key in sorted(params) if key.split("__")[-1] in names}


def _has_jobs(model: Estimator) -> bool:
    return any(
        isinstance(n_jobs, Integral | None) and effective_n_jobs(n_jobs or None) > 1
        for n_jobs in params_named(model, "n_jobs").values()
    )


def _take(value: Any, rows: Array, n_rows: int) -> Any:
    """Select rows from a fit parameter, if it has one item a row."""
    is_array = isinstance(value, list | tuple) or len(getattr(value, "shape", ())) > 0
    return take_rows(value, rows) if is_array and count_rows(value) == n_rows else value


def _restrict_positions(clone: Description, rows: Array, n_rows: int) -> None:
    """Renumber the row positions in splits and torch samplers, for a fit on `rows`."""
    for part in clone.parts:
        if "cv" in vars(part):
            part.cv = restrict_splits(part.cv, rows, n_rows)
    for net in clone.nets:
        from .._torch.training.row_positions import restrict_positions

        restrict_positions(net, rows, n_rows)
