"""Which of `fit`'s metadata, such as weights and groups, reaches an estimator."""

from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.utils.metadata_routing import get_routing_for_object, process_routing

from .._arrays.labels import distinct
from .._messages import warn
from .._typing import Array
from ..exceptions import UnusedSettingWarning
from .description import Description, Wrapper


def pass_on(estimator: Description, **metadata: Any) -> dict[str, Any]:
    """Return the metadata that an estimator's `fit` uses, named as it takes them."""
    if get_config()["enable_metadata_routing"]:
        used = get_routing_for_object(estimator.model).consumes("fit", metadata)
        return {name: metadata[name] for name in used}
    prefix = estimator.prefix
    return {prefix + k: v for k, v in metadata.items() if estimator.takes(k)}


def route(
    wrapper: Wrapper, estimator: Description, params: dict[str, Any], **optional: Any
) -> dict[str, Any]:
    """Return the parameters for a wrapper's inner fit.

    `params` come from the user and are always passed on. Those in `optional` are passed
    on only if the inner estimator accepts them.
    """
    params = dict(params)
    optional = {name: value for name, value in optional.items() if value is not None}
    if get_config()["enable_metadata_routing"]:
        return dict(process_routing(wrapper, "fit", **params, **optional).estimator.fit)
    return params | pass_on(estimator, **optional)


def check_weighted_fit(
    estimator: Description, y: Array, weights: Array | None, params: dict[str, Any]
) -> None:
    """Refuse weights that leave nothing to learn, and say where they are not used."""
    if weights is None or estimator.is_trained:
        return
    if y.ndim == 1 and len(distinct(y[np.flatnonzero(weights)])) < 2:
        raise ValueError(
            "sample_weight is zero for all but one class. A classifier needs two or "
            "more classes with positive weight."
        )
    if not any(v is weights or k == "sample_weight" for k, v in params.items()):
        warn(
            UnusedSettingWarning,
            f"{type(estimator.last_step).__name__} does not take sample_weight, or "
            "has not requested it, so it is trained without weights. The weights "
            "reach only the calibrator, if there is one. To train with them, use an "
            "estimator that accepts sample_weight and, under metadata routing, "
            "requests it.",
        )
