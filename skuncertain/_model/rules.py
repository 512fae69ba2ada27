"""A model's own way to decide: by a threshold, or under weights for the classes.

Either comes down to offsets, which are added to the log-probabilities before the top
class is taken.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import logit

from .._arrays.containers import is_instance, to_host
from .._arrays.labels import encode
from .._arrays.values import Vocabulary
from .._compat import SCORER_OPTIONS
from .._typing import Array
from .description import THRESHOLDS, Description

_TIE = 1e-9  # keeps a probability that equals a threshold on its proper side


def has_rule(model: Description) -> bool:
    """Tell whether a model, fitted or not, has a threshold or weights its classes."""
    has_threshold = any(_thresholded(part) for part in model.nested)
    return has_threshold or _class_weights(model) is not None


def _thresholded(model: Description) -> Any:
    """Return the part of a model whose threshold decides, if any."""
    is_set = model.is_net and getattr(model.final, "threshold", 0.5) != 0.5
    outer = (part for part in model.path if isinstance(part, THRESHOLDS))
    return next(outer, model.final if is_set else None)


def threshold_offsets(model: Description, labels: Array | None) -> Array | None:
    """Return the offsets for a fitted model's threshold, in the order of `labels`."""
    if (part := _thresholded(model)) is None:
        return None
    if part is model.final:
        return np.array([0, -logit(part.threshold) - _TIE])
    if part.response_method == "decision_function":
        raise ValueError(
            f"{type(part).__name__} has a threshold on decision_function, which "
            "probabilities cannot follow. Set its response_method='predict_proba'."
        )
    threshold = part.best_threshold_ if hasattr(part, "scoring") else part.threshold
    label = getattr(part, "pos_label", None)
    if hasattr(part, "scoring"):
        label = getattr(part.scoring, SCORER_OPTIONS, {}).get("pos_label")
    known = np.arange(2) if labels is None else labels[:2]
    positive = encode(np.array([part.classes_[1] if label is None else label]), known)
    threshold = np.clip(0.5 if threshold == "auto" else threshold, 1e-300, 1 - 1e-16)
    return np.eye(2)[positive[0]] * (_TIE - logit(threshold))


def _class_weights(model: Description) -> Any:
    """Return the classes' weights, "balanced" if they are unknown, or None."""
    steps = (step for part in model.nested for step in part.first_steps)
    if any(hasattr(step, "fit_resample") for step in steps):
        return "balanced"
    return next((w for w in map(_weights_of, model.leaves) if w is not None), None)


def _weights_of(leaf: Description) -> Any:
    final = leaf.final
    sampler = getattr(final, "iterator_train__sampler", None)
    is_sampled = is_instance(sampler, "torch.utils.data", "WeightedRandomSampler")
    if is_sampled or getattr(final, "had_weighted_sampler_", False):
        return "balanced"
    if leaf.is_net:
        loss = getattr(final, "criterion_", final.criterion)
        is_sigmoid = "BCE" in getattr(loss, "__name__", type(loss).__name__)
        name = "pos_weight" if is_sigmoid else "weight"
        weight = getattr(loss, name, getattr(final, f"criterion__{name}", None))
        if is_instance(weight, "torch", "Tensor"):
            weight = np.squeeze(np.asarray(to_host(weight), float))
            return np.stack([weight**0, weight], axis=-1) if is_sigmoid else weight
    return getattr(final, "class_weight", None)


def log_class_weights(
    model: Description, labels: Array, classes: Array, y: Array | None
) -> Array | None:
    """Return what a model's class weights add to the logit of each of `classes`.

    `labels` names the model's outputs, and y gives the classes' true shares. Each label
    of a multilabel net may have a row of its own.
    """
    weights = _class_weights(model)
    if isinstance(weights, Mapping):
        labels, weights = (
            np.array([*weights], object),
            np.array([*weights.values()], float),
        )
    elif isinstance(weights, str) and y is not None:
        counts = np.bincount(encode(y, classes), minlength=len(classes))
        labels, weights = classes, 1 / (counts + 0.5)
    elif not isinstance(weights, np.ndarray):
        return None
    if weights.ndim == 1 and len(weights) >= len(labels):
        found = Vocabulary(list(labels)).find(classes)
        weights = np.where(found < 0, 1, weights[found])
    if weights.ndim > 2 or weights.shape[-1:] != (len(classes),):
        return None
    logs = np.log(weights.clip(min=weights.max() * 1e-6))
    return logs - logs.mean(axis=-1, keepdims=True) if np.ptp(logs) else None
