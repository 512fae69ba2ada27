"""A cheap copy of a fitted model, whose attributes can change apart from its own."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from .._typing import Estimator, Net
from .description import is_net


def copy_model(
    model: Estimator, copy_net: Callable[[Net], Net] = lambda net: net
) -> Any:
    """Copy a model's estimators, lists and arrays. All else is shared."""
    copies: dict[int, Any] = {}

    def visit(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(visit, value))
        if not isinstance(value, BaseEstimator):
            return value.copy() if type(value) is np.ndarray else value
        if id(value) not in copies and is_net(value):
            copies[id(value)] = copy_net(value)
        elif id(value) not in copies:
            copies[id(value)] = twin = object.__new__(type(value))
            vars(twin).update({name: visit(v) for name, v in vars(value).items()})
        return copies[id(value)]

    return visit(model)
