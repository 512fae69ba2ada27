"""Whether a net gives one answer a row or many, and which axis holds the classes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sklearn.base import is_classifier
from skorch import NeuralNet, NeuralNetBinaryClassifier, NeuralNetClassifier
from torch import nn

from ..._arrays.answers import ONE_HOT_REMEDY, Task, is_one_hot
from ..._arrays.labels import NO_LABEL
from ..._messages import attempt
from ..._typing import Array, Data, Net
from ..compat import has_cached_outputs, uncompiled
from ..data.inputs import overrides
from .hub import Hub, find_hub
from .layouts import Layout
from .outputs import Probe, probe_output

SIGMOID_LOSSES = nn.BCEWithLogitsLoss, nn.BCELoss, nn.MultiLabelSoftMarginLoss
SOFTMAX_LOSSES = nn.CrossEntropyLoss, nn.NLLLoss


def criterion_of(net: Net) -> type:
    criterion = uncompiled(getattr(net, "criterion_", net.criterion))
    return criterion if isinstance(criterion, type) else type(criterion)


def activation_of(net: Net) -> str | None:
    """Return "sigmoid" or "softmax" if the loss applies one, as MONAI's say."""
    loss = uncompiled(getattr(net, "criterion_", net.criterion))
    parts = loss.modules() if isinstance(loss, nn.Module) else ()
    settings = [*map(vars, parts), net.get_params_for("criterion")]
    names = "sigmoid", "softmax"
    return next((n for n in names for each in settings if each.get(n) is True), None)


def has_sigmoids(net: Net) -> bool:
    """Tell whether each of a net's outputs is a separate yes-or-no prediction."""
    is_binary = isinstance(net, NeuralNetBinaryClassifier)
    by_loss = (
        issubclass(criterion_of(net), SIGMOID_LOSSES) or activation_of(net) == "sigmoid"
    )
    return (by_loss and not is_binary) or getattr(net, "is_multilabel_", False)


def ignored_label(net: Net, hub: Hub | None) -> int:
    if (given := getattr(net, "ignore_index", None)) is not None:  # from `from_torch`
        return (hub.ignore_index if hub else NO_LABEL) if given == "auto" else given
    held = getattr(getattr(net, "criterion_", net.criterion), "ignore_index", NO_LABEL)
    return getattr(net, "criterion__ignore_index", held)


def find_task(
    net: Net, get_rows: Callable[[], Data], y: Array | None, classes: Array | None
) -> Task | None:
    """Return the net's task, or None if it gives one answer for each row.

    Raise if the shapes of the output and of y fit no task, or more than one.
    """
    probe = Probe([(2,)]) if has_cached_outputs(net) else probe_output(net, get_rows)
    shape, wanted = probe.shape, None if y is None else y.shape[1:]
    both = f"The module returns shape {('n', *shape)}".replace("'", "")
    both += "" if y is None else f", and y has shape {y.shape}"
    is_sigmoid = has_sigmoids(net)
    is_told = (
        is_sigmoid
        or activation_of(net)
        or issubclass(criterion_of(net), SOFTMAX_LOSSES)
    )
    if not is_told and y is not None and y.ndim > 1 and y[0].size == math.prod(shape):
        is_sigmoid = _has_own_sigmoids(net, y, shape, both)
    if len(shape) > 1:
        if hasattr(net, "has_positions_"):
            net.has_positions_ = True
        hub = None if getattr(net, "select", None) else find_hub(net.module_)
        layout = Layout(probe, y, hub, both)
        layout.narrow(getattr(net, "class_axis", None), classes, is_sigmoid)
        usual = 1 if _trains_with_classes_first(net) else None
        usual = hub.class_axis if hub and probe.is_hubs_own else usual
        enlarges = getattr(net, "enlarges_", True)
        task = layout.of_sigmoids() if is_sigmoid else None
        task = task or layout.of_classes(usual, enlarges)
        return task._replace(ignored=ignored_label(net, hub))
    if is_sigmoid:
        if wanted not in (None, shape) or (y is not None and y.max() > 1):
            raise ValueError(
                f"{both}. A multilabel net needs a y of 0 and 1, with a column for "
                "each output. For one class a row, use CrossEntropyLoss, or "
                "NeuralNetBinaryClassifier."
            )
        return Task(None, shape[0], np.arange(shape[0]) if classes is None else classes)
    if wanted:
        raise ValueError(f"{both}, but the net gives one class a row. {ONE_HOT_REMEDY}")
    check_classifier(net)
    return None


def _has_own_sigmoids(net: Any, y: Array, shape: tuple[int, ...], both: str) -> bool:
    """Tell whether a custom loss, whose y has a value for each output, has sigmoids."""
    if y.ndim == 2 or y.shape[1:] != shape or all(y.sum(a).max() > 1 for a in (1, -1)):
        return not is_one_hot(y)
    # Only a softmax ignores a number that is added to all of a position's logits.
    logits = torch.from_numpy(np.random.default_rng(0).random((2, *shape), np.float32))
    with attempt("a trial of the loss"), torch.no_grad():
        target = torch.from_numpy(y[[0, -1]].astype(np.float32))
        shifts: list[Any] = [0, *(logits.amax(axis, keepdim=True) for axis in (1, -1))]
        plain, *shifted = (
            net.get_loss(((logits + shift) / 2).to(net.device), target).sum().item()
            for shift in shifts
        )
        if np.isclose(shifted, plain, 1e-6).any():
            return False
        if not is_one_hot(y):
            return True
    raise ValueError(
        f"{both}. Its masks never overlap, so they may be the classes of a softmax, or "
        "each have a sigmoid. Say which, by giving the criterion the attribute "
        "`softmax = True` or `sigmoid = True`."
    )


def _trains_with_classes_first(net: Net) -> bool:
    """Tell whether the output goes straight to a torch loss, whose class axis is 1."""
    bases = NeuralNet, NeuralNetClassifier
    is_stock = not all(overrides(net, "get_loss", base=base) for base in bases)
    forwards = [loss.forward for loss in SOFTMAX_LOSSES]
    is_trained_here = not hasattr(net, "class_axis")
    return (
        is_stock
        and is_trained_here
        and getattr(criterion_of(net), "forward", None) in forwards
    )


def check_classifier(net: Net) -> None:
    if not is_classifier(net):
        raise TypeError(
            f"{type(net).__name__} is not a classifier. Use skorch's "
            "NeuralNetClassifier or NeuralNetBinaryClassifier."
        )
