"""Fitting a clone of the user's estimator, with a fixed seed and any kind of X."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from inspect import signature
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from joblib import Memory, effective_n_jobs
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state

from .._arrays.answers import YES_OR_NO, refuse_many
from .._arrays.labels import distinct, encode, is_among
from .._arrays.rows import count_rows, take_rows
from .._arrays.splits import restrict_splits
from .._model.description import Description, Wrapper, describe
from .._model.inspection import check_batches, inspect
from .._model.net_proxy import clone_deeply, proxied_nets, temporary_checkpoints
from .._model.predictor import Predictor
from .._seeding import draw_seed, seeded, seeded_in_parallel
from .._typing import Array, Estimator, Net
from .data import FitData
from .memory import remember


class Fitted(NamedTuple):
    model: Estimator
    trained_on: Array | None  # the labels that its net saw as 0, 1, ..., if any
    # The rows that its nets validated on: their positions, or a Dataset of other rows.
    validation: Any = None


@dataclass(frozen=True)
class Trainer:
    """Fits clones of an estimator on checked data, or finds them in `memory`."""

    template: Description
    data: FitData
    params: dict[str, Any] = field(default_factory=dict)  # for the estimator's fit
    seed: int | None = None  # None leaves the global generators to run on
    output: str = "auto"
    refuses_many: str | None = None  # the wrapper's name, if it needs one answer a row
    memory: Memory | None = None

    @property
    def _seed(self) -> int | None:
        return 0 if self.seed is None and self.memory is not None else self.seed

    def random_state(self) -> np.random.RandomState:
        return check_random_state(self._seed)

    def fit(self) -> Predictor:
        """Fit a clone on all rows, check it, and return its predictor."""
        return self.inspect(self.fit_clone(), checks_batches=True)

    def inspect(self, fitted: Fitted, *, checks_batches: bool = False) -> Predictor:
        X, y, model = self.data.X, self.data.y, describe(fitted.model)
        predictor = inspect(model, X, y, self.output, fitted.trained_on)
        if self.refuses_many:
            refuse_many(predictor.task, self.refuses_many)
        predictor = (
            predictor.with_labels(self.data.names).with_names(X).with_threshold()
        )
        if checks_batches:
            check_batches(predictor, X)
        return predictor

    def fit_clone(
        self,
        rows: Array | None = None,
        *,
        is_scratch: bool = False,
        needs_validation: bool = False,
    ) -> Fitted:
        """Fit a clone on some rows, or on all. A frozen estimator stays as it is.

        A scratch clone will be thrown away, and so must leave no files.
        """
        model, data, params = clone_deeply(self.template), self.data, self.params
        y, n_rows, seed = data.y, len(data), self._seed
        classes = None if y is None else distinct(y) if y.ndim == 1 else YES_OR_NO
        rows = np.arange(n_rows) if rows is None else rows
        _restrict_positions(describe(model), rows, n_rows)
        if (data := data.take(rows)) is not self.data:
            params = {key: _take(value, rows, n_rows) for key, value in params.items()}
        self._hand_down(model)
        if seed is not None:
            _set_seeds(model, seed)

        def train() -> Fitted:
            seeding = seeded_in_parallel if _has_jobs(model) else seeded
            with (
                temporary_checkpoints(describe(model).nets if is_scratch else []),
                _guarded_splits(model, data, seed, needs_validation) as validation,
                seeding(seed, params_named(model, "device").values()),
                proxied_nets(model, classes, seed, len(data)) as (proxy, nets),
            ):
                proxy.fit(
                    data.X, data.y[:, None] if data.has_channel else data.y, **params
                )
            is_numbered = any(net is describe(model).final for net in nets)
            return Fitted(model, classes if is_numbered else None, *validation)

        # A wrapper inside keeps its own nets, so that its other settings may change.
        if self.memory is None or self.template.is_trained or self.template.wrappers:
            fitted = train()
        else:
            split = data.units, data.groups is None, data.shuffle, needs_validation
            job = model, data.X, data.y, data.has_channel, params, classes, seed, *split
            fitted = remember(self.memory, describe(model), job, train)
        if isinstance(fitted.validation, np.ndarray):
            return fitted._replace(validation=np.unique(rows[fitted.validation]))
        return fitted

    def _hand_down(self, model: Estimator) -> None:
        """Give the wrappers inside a clone the settings that serve a whole stack."""
        for part in describe(model).parts:
            if isinstance(part, Wrapper):
                inner: Any = part
                if inner.estimator is None:  # so that the default net can be reached
                    (inner.estimator,) = inner._templates()
                if self.memory is not None:
                    inner.memory = self.memory
                if not self.data.shuffle and hasattr(inner, "shuffle"):
                    inner.shuffle = False

    def count_classes(self) -> int:
        """Return the number of classes that the model has, or will have."""
        if self.template.is_trained:
            return len(self.classes(self.inspect(self.fit_clone())))
        return len(self.expected_classes())

    def expected_classes(self) -> Array:
        """Return the classes that training will give. A net may declare more."""
        bottom, y = self.template.nested[-1], self.data.y
        declared = getattr(bottom.final, "classes", None) if bottom.is_net else None
        if declared is not None:
            return np.unique(np.asarray(declared))
        return distinct(y) if y.ndim == 1 else YES_OR_NO

    def check_labels(self, classes: Array) -> None:
        """Refuse labels that a frozen estimator does not know."""
        if self.data.y is not None and self.data.y.ndim == 1:
            encode(self.data.y, classes)

    def classes(self, predictor: Predictor) -> Array:
        """Return the model's classes, and any in y that its training rows lacked."""
        assert predictor.labels is not None
        if predictor.task is not None:  # y numbers them in the net's order
            return predictor.labels
        classes = np.unique(predictor.labels)
        if self.template.is_trained or is_among(self.data.y, classes).all():
            return classes
        return np.union1d(classes, distinct(self.data.y))


def params_named(estimator: Estimator, *names: str) -> dict[str, Any]:
    """Return the parameters with any of these names, nested ones included."""
    params = estimator.get_params()
    return {key: params[key] for key in sorted(params) if key.split("__")[-1] in names}


def clear_seeds(model: Estimator, seed: int) -> None:
    """Drop a clone's own seeds, so that it trains from the one that a `Trainer` has."""
    final = describe(model).final
    if not isinstance(final, BaseEstimator) and hasattr(final, "get_params"):
        # CatBoost lists only the parameters that were set, and has two names for this.
        given, takes = final.get_params(), signature(type(final)).parameters
        names = [n for n in ("random_state", "random_seed") if n in given or n in takes]
        names.sort(key=lambda name: name not in given)
        final.set_params(**dict.fromkeys(names[:1], seed))
    states = params_named(model, "random_state")
    model.set_params(**{name: None for name, value in states.items() if value != seed})
    # Unlike a random_state, these may not take None.
    model.set_params(**dict.fromkeys(params_named(model, "seed", "random_seed"), seed))


def _set_seeds(model: Estimator, seed: int) -> None:
    """Set each `random_state` that is None. The classifier's is `seed` itself."""
    final, rng = describe(model).final, np.random.RandomState(seed)
    is_ours = any(part is final for part in describe(model).parts)
    if is_ours and final.get_params(deep=False).get("random_state", 0) is None:
        final.set_params(random_state=seed)
    states = params_named(model, "random_state")
    model.set_params(**{k: draw_seed(rng) for k, v in states.items() if v is None})


@contextmanager
def _guarded_splits(
    model: Estimator, data: FitData, seed: int | None, is_needed: bool
) -> Iterator[list[Any]]:
    """Keep units whole in the nets' own splits. The list gets their validation rows."""
    parts = describe(model)
    nets = [n for n in parts.nets if n.train_split and n.callbacks != "disable"]
    found: list[Any] = []
    if not nets or data.y is None:
        yield found
        return
    from .._torch.training.validation import SplitGuard, add_guard, remove_guard

    is_shared = is_needed and any(w._has_members for w in parts.wrappers)
    has_groups = data.groups is not None
    settings = data.units, has_groups, data.shuffle, seed or 0, is_shared, is_needed
    name = f"skuncertain_split_{max(len(net.callbacks or []) for net in nets)}"
    for net in nets:
        add_guard(net, name, SplitGuard(*settings))
    yield found
    leaves = [leaf.final for leaf in describe(model).leaves]
    first, *others = (remove_guard(net, name) for net in leaves)
    is_rows = isinstance(first, np.ndarray)
    if all(np.array_equal(first, o) if is_rows else o is not None for o in others):
        found.append(first)
    for net in _all_nets(describe(model)):
        remove_guard(net, name)


def _all_nets(model: Description) -> list[Net]:
    """Return the nets of a fitted model, the untrained ones that it cloned included."""
    return model.nets + [net for member in model.members for net in _all_nets(member)]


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
