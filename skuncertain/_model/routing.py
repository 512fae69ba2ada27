"""Which of `fit`'s metadata, such as weights and groups, reaches an estimator."""

from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.utils.metadata_routing import get_routing_for_object, process_routing

from .._arrays.labels import distinct
from .._typing import Array
from .description import Description, Wrapper


def pass_on(estimator: Description, **metadata: Any) -> dict[str, Any]:
    """Return the metadata that an estimator's `fit` uses, named as it takes them."""
    if not get_config()["enable_metadata_routing"]:
        names = {name: estimator.parameter_for(name) for name in metadata}
        return {key: metadata[name] for name, key in names.items() if key}
    used = get_routing_for_object(estimator.model).consumes("fit", metadata)
    if estimator.is_plain_net and not estimator.is_frozen:  # its proxy requests them
        used = {*used, *metadata.keys() & {"sample_weight"}}
    return {name: metadata[name] for name in used}


def route(
    wrapper: Wrapper, estimator: Description, params: dict[str, Any], **optional: Any
) -> dict[str, Any]:
    """Return the parameters for a wrapper's inner fit.

    `params` come from the user and are always passed on. Those in `optional` are passed
    on only if the inner estimator accepts them.
    """
    optional = {name: value for name, value in optional.items() if value is not None}
    if get_config()["enable_metadata_routing"]:
        params = process_routing(wrapper, "fit", **params, **optional).estimator.fit
    return pass_on(estimator, **optional) | dict(params)


def check_weighted_fit(estimator: Description, y: Array, weights: Array | None) -> None:
    """Refuse weights that leave nothing to learn, or that training cannot use."""
    if weights is None or estimator.is_trained or estimator.is_frozen:
        return
    if y.ndim == 1 and len(distinct(y[np.flatnonzero(weights)])) < 2:
        raise ValueError(
            "sample_weight is zero for all but one class. A classifier needs two or "
            "more classes with positive weight."
        )
    if np.ptp(weights) and not estimator.parameter_for("sample_weight"):
        raise ValueError(
            f"{type(estimator.final).__name__} cannot train with sample_weight. To "
            "weight only the calibration, train it on other rows, and wrap it in "
            "FrozenEstimator."
        )
