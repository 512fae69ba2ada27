"""The model as it was when a monitor was fitted, since users change it in place."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from .._base import weights_module
from .._model.copies import copy_model
from .._model.description import describe, is_net
from .._predict import predict_all
from .._typing import Data, Estimator, Net


class ServedModel:
    """A copy of a model's estimators and arrays. It shares all else, such as nets."""

    def __init__(self, model: Estimator) -> None:
        self.model = copy_model(model)
        self.weights: list[Any] = []

    @property
    def _nets(self) -> list[Net]:
        return [leaf.final for leaf in describe(self.model).leaves if leaf.is_net]

    def note_weights(self) -> None:
        self.weights = [weights_module().sample_weights(net) for net in self._nets]

    def check_weights(self) -> None:
        for net, sample in zip(self._nets, self.weights, strict=False):
            if not weights_module().has_weights(net, sample):
                raise ValueError(
                    "The net's weights have changed since the monitor was fitted. Fit "
                    "a new one. To go on training a net, give the monitor a deep copy."
                )

    def predicts_like(self, model: Estimator, X: Data) -> bool:
        """Tell whether a model is still the same, or at least says the same about X."""
        if _is_same(self.model, model, set()):
            return True
        ours, its = (
            {"proba": found.proba, "columns": found.columns, **found.scores}
            | {("class", label): 0 for label in found.classes.tolist()}
            for found in (
                predict_all(m, X, "margin", None) for m in (self.model, model)
            )
        )
        return ours.keys() == its.keys() and all(
            np.allclose(ours[key], its[key], atol=1e-5) for key in ours
        )


def _is_same(copy: Any, value: Any, seen: set[int]) -> bool:
    if copy is value or id(copy) in seen:
        return True
    if type(copy) is not type(value):
        return False
    if isinstance(copy, BaseEstimator) and not is_net(copy):
        seen.add(id(copy))
        now = vars(value)
        return all(_is_same(v, now.get(k), seen) for k, v in vars(copy).items())
    if type(copy) in (list, tuple):
        pairs = zip(copy, value, strict=True)
        return len(copy) == len(value) and all(_is_same(*p, seen) for p in pairs)
    if isinstance(copy, np.ndarray | np.generic | int | float | str):
        copy, value = np.asarray(copy), np.asarray(value)
        return np.array_equal(
            copy, value, equal_nan=copy.dtype.kind == value.dtype.kind == "f"
        )
    return False
