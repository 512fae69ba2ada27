"""Fitting a copy of the user's estimator, repeatably, on data as it comes."""

from contextlib import nullcontext
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.utils.metadata_routing import get_routing_for_object

from ._compose import open_end
from ._inspect import make_reader
from ._reader import Reader, Streaming
from ._torch.nets import needs_encoding, train
from ._torch.rows import count_rows, take_rows
from ._torch.seeding import draw_seed, seeded
from ._typing import Array, Data, Estimator


def fit_clone(
    estimator: Estimator,
    X: Data,
    y: Array,
    *,
    rows: Array | None = None,
    seed: int,
    output: str,
    params: dict[str, Any],
) -> Reader:
    """Fit a clone on some rows, or on all. A frozen estimator stays as it is."""
    model = clone(estimator)
    classes = None if y is None else np.unique(y)
    if rows is not None:
        params = {key: _take(value, rows, len(y)) for key, value in params.items()}
        X, y = take_rows(X, rows), y[rows]

    nested = model.get_params()
    rng = np.random.RandomState(seed)
    unseeded = [key for key in random_state_keys(model) if nested[key] is None]
    model.set_params(**{key: draw_seed(rng) for key in unseeded})
    # Our own estimators seed themselves, and may do so from other threads.
    seeds_itself = any(
        isinstance(part, Streaming) for part in [model, *nested.values()]
    )

    pipeline, _, last = open_end(model)
    with nullcontext() if seeds_itself else seeded(seed):
        if not needs_encoding(last):
            model.fit(X, y, **params)
            return make_reader(model, X, y, output=output)
        if pipeline is None:
            _NetStep(last, classes).fit(X, y, **params)
        else:
            name = pipeline.steps[-1][0]
            pipeline.steps = [*pipeline.steps[:-1], (name, _NetStep(last, classes))]
            model.fit(X, y, **params)
            pipeline.steps[-1] = (name, last)
        return make_reader(model, X, y, output=output, trained_on=classes)


def random_state_keys(estimator: Estimator) -> list[str]:
    """Return the name of each `random_state` parameter, nested ones included."""
    keys = estimator.get_params()
    return sorted(key for key in keys if key.split("__")[-1] == "random_state")


def _take(value: Any, rows: Array, n_rows: int) -> Any:
    """Select rows from a fit parameter, if it has one item a row."""
    is_array = isinstance(value, list | tuple) or len(getattr(value, "shape", ())) > 0
    return take_rows(value, rows) if is_array and count_rows(value) == n_rows else value


class _NetStep(BaseEstimator):
    """Stands in for a net while its pipeline fits, to cast what reaches it."""

    def __init__(self, net: Estimator, classes: Any) -> None:
        self.net = net
        self.classes = classes

    def fit(self, X: Data, y: Array, **params: Any) -> Self:
        train(self.net, X, np.asarray(y), self.classes, **params)
        return self

    def get_metadata_routing(self) -> Any:
        return get_routing_for_object(self.net)
