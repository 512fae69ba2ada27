"""A proxy that replaces each net while a pipeline or a search fits it.

The proxy encodes labels, casts X and sets the seed, which a plain skorch net does not.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
from sklearn.base import clone, is_regressor
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import (
    MetadataRequest,
    MetadataRouter,
    MethodMapping,
)

from .._arrays.answers import as_target, has_channel_axis
from .._arrays.labels import as_labels, encode
from .._seeding import seeded
from .._typing import Array, Data, Estimator, Net
from .description import (
    THRESHOLDS,
    Description,
    all_params,
    describe,
    is_net,
    is_search,
)

# Where searches and thresholds keep estimators, before fit and after.
_HOLDERS = (
    *("estimator", "param_grid", "param_distributions"),
    *("estimator_", "best_estimator_", "best_params_", "cv_results_"),
)


def clone_deeply(estimator: Description) -> Any:
    """Clone an estimator, and point the closures in its modules at the clone."""
    model = clone(estimator.model)
    originals, copies = all_params(estimator.model), all_params(model)
    for key, copy in copies.items():
        if is_net(copy) and copy is not originals[key]:  # a frozen net is not copied
            from .._torch.isolation.closures import rebind_clone

            rebind_clone(originals[key], copy)
    return model


@contextmanager
def temporary_checkpoints(nets: list[Net]) -> Iterator[None]:
    """Send the checkpoints of cloned nets to a folder that is removed afterwards."""
    with (
        TemporaryDirectory() if any(n.callbacks for n in nets) else nullcontext() as to
    ):
        for net in nets if to else ():
            from .._torch.training.checkpoints import move_checkpoints

            move_checkpoints(net, str(to))
        yield


@dataclass(eq=False)
class NetProxy:
    """A net that takes any labels and any X, and trains from its own seed."""

    net: Net
    classes: Array
    seed: int | None
    n_rows: int  # a fit on fewer rows than this is a search's trial

    def fit(self, X: Data, y: Data, **params: Any) -> Self:
        from .._torch.training.fitting import train

        with (
            temporary_checkpoints([self.net] if len(y) < self.n_rows else []),
            seeded(self.seed, [getattr(self.net, "device", None)]),
        ):
            given = as_target(y)[0], self.classes, has_channel_axis(y)
            self.classes_ = train(self.net, X, *given, **params)
        return self

    def predict(self, X: Data) -> Array:
        if not describe(self.net).is_plain_net:
            return self.net.predict(X)
        columns = np.asarray(self._call("predict", X), int)
        if columns.max() >= len(self.classes_):  # the net chose an output with no class
            columns = self.predict_proba(X).argmax(axis=1)
        return self.classes_[columns]

    def predict_proba(self, X: Data) -> Array:
        return self._drop_spare_outputs(self._call("predict_proba", X))

    def score(self, X: Data, y: Data) -> float:
        from .._torch.data.batches import cast_for

        if describe(self.net).is_plain_net:
            y = encode(as_labels(y), self.classes_)
        return self.net.score(cast_for(self.net, X), y)

    def _call(self, method: str, X: Data) -> Array:
        from .._torch.inference.outputs import call_privately

        return call_privately(self.net, method, X)

    def _drop_spare_outputs(self, proba: Array) -> Array:
        kept = proba[..., : len(self.classes_)]
        if kept.shape == proba.shape or proba.min() < 0:  # it may hold raw scores
            return kept
        return kept / kept.sum(axis=-1, keepdims=True)

    def get_metadata_routing(self) -> Any:
        """Request weights for a plain net, whose `fit` does not name them."""
        request = MetadataRequest(owner="net")
        if describe(self.net).is_plain_net:
            request.fit.add_request(param="sample_weight", alias=True)
        to_net = MethodMapping().add(caller="fit", callee="fit")
        router = MetadataRouter(owner="net").add_self_request(request)
        return router.add(net=self.net, method_mapping=to_net)

    def set_params(self, **params: Any) -> Self:
        self.net.set_params(**params)
        return self

    def __sklearn_clone__(self) -> Self:
        return replace(self, net=clone_deeply(describe(self.net)))

    def __sklearn_is_fitted__(self) -> bool:
        return "classes_" in vars(self)

    def __getattr__(self, name: str) -> Any:
        if "net" not in vars(self):  # it is being unpickled
            raise AttributeError(name)
        value = getattr(self.net, name)
        if name == "sample_proba":
            return lambda X: self._drop_spare_outputs(np.asarray(self._call(name, X)))
        return value


@contextmanager
def proxied_nets(
    model: Estimator, classes: Any, seed: int | None, n_rows: int
) -> Iterator[tuple[Estimator, list[Net]]]:
    """Replace the nets in a cloned model with proxies, and restore them on exit.

    Yields the estimator to fit, and a list that is filled with the nets on exit.
    """
    nets: list[Net] = []
    if describe(model).is_pipeline:
        n_rows = 0  # without a search no fit is a trial, even if a resampler drops rows

    def enrol(value: Any) -> Any:
        is_ours = is_net(value) and not is_regressor(value)
        return NetProxy(value, classes, seed, n_rows) if is_ours else value

    def release(value: Any) -> Any:
        if not isinstance(value, NetProxy):
            return value
        nets.append(value.net)
        return value.net

    proxy = _swap(model, enrol)
    yield proxy, nets
    _swap(proxy, release)


def _swap(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to whatever may end up as the model's final step."""
    if isinstance(value, Pipeline):
        name, last = value.steps[-1]
        value.steps = [*value.steps[:-1], (name, _swap(last, change))]
    elif is_search(value) or isinstance(value, THRESHOLDS):
        for name in vars(value).keys() & _HOLDERS:
            setattr(value, name, _swap(getattr(value, name), change))
    elif type(value) is dict:
        return {key: _swap(item, change) for key, item in value.items()}
    elif type(value) in (list, tuple):
        return type(value)(_swap(item, change) for item in value)
    elif np.ma.isMaskedArray(value) and value.dtype == object:  # in cv_results_
        for index, item in enumerate(value.data):
            value.data[index] = _swap(item, change)
    return change(value)
