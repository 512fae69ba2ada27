"""Which of `fit`'s metadata, such as weights and groups, an estimator can take."""

from typing import Any

from sklearn import get_config
from sklearn.frozen import FrozenEstimator
from sklearn.utils.metadata_routing import get_routing_for_object
from sklearn.utils.validation import has_fit_parameter

from ._compose import is_search, open_end
from ._reader import Streaming
from ._typing import Estimator


def pass_on(estimator: Estimator, **metadata: Any) -> dict[str, Any]:
    """Return the metadata that an estimator's `fit` uses, named as it takes them."""
    if get_config()["enable_metadata_routing"]:
        used = get_routing_for_object(estimator).consumes("fit", metadata)
        return {name: metadata[name] for name in used}
    prefix = open_end(estimator)[1]
    return {prefix + k: v for k, v in metadata.items() if takes(estimator, k)}


def takes(estimator: Estimator, parameter: str) -> bool:
    """Tell whether the last step's `fit` uses a parameter, at any depth."""
    last = open_end(estimator)[2]
    if isinstance(last, FrozenEstimator):
        return False
    if has_fit_parameter(last, parameter) or (
        is_search(last) and parameter == "groups"
    ):
        return True
    return isinstance(last, Streaming) and takes(last._template(), parameter)
