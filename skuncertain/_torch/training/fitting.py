"""Training a skorch classifier on labels of any type, and on X of any dtype."""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn.base import clone, is_classifier
from sklearn.utils.validation import has_fit_parameter
from skorch import NeuralNetBinaryClassifier
from skorch.callbacks import LoadInitState
from skorch.dataset import ValidSplit
from torch import nn

from ..._arrays.containers import is_dataset
from ..._arrays.datasets import sampler_weights
from ..._arrays.labels import NO_LABEL, encode
from ..._arrays.rows import sample_rows
from ..._arrays.validation import check_weights
from ..._seeding import seeded
from ..._typing import Array, Data, Net
from ..built_in_net import BuiltInNet
from ..data.inputs import cast_whole, check_precision, find_dtypes, float_dtype
from ..inference.inspection import check_batch_norm, declared_labels
from ..inference.output_kind import check_loss_input
from ..inference.outputs import iter_outputs, probe_output
from ..inference.tasks import SOFTMAX_LOSSES, criterion_of, find_task, has_sigmoids
from ..isolation.closures import rebind_clone
from ..tensors import Batch, map_tensors
from .checkpoints import own_checkpoints, prepare_loading
from .datasets import LabelledDataset, collate_changes
from .interrupts import interruptible
from .label_encoding import changed, label_changes
from .row_weights import weighted_rows


def train(
    net: Net, X: Data, y: Array, classes: Array, has_channel: bool, /, **params: Any
) -> Array:
    """Fit a net in place, and return the label of each of its outputs."""
    prepare_loading(net)
    with own_checkpoints(net):
        if isinstance(net, BuiltInNet):
            return net.fit(X, y, **params).classes_
        return _train_plain(net, X, y, classes, has_channel, params)


def _train_plain(
    net: Net, X: Data, y: Array, classes: Array, has_channel: bool, params: dict
) -> Array:
    is_binary = isinstance(net, NeuralNetBinaryClassifier)
    if is_binary and len(classes) > 2:
        raise ValueError(
            f"Only binary classification is supported by {type(net).__name__}, and "
            f"y has {len(classes)} classes. Use NeuralNetClassifier."
        )
    declared = declared_labels(net)
    labels = classes if declared is None else declared
    trial = initialised_clone(net)  # used to find the dtypes that the net takes
    real, run = float_dtype(trial), partial(_try_inputs, trial)
    cast = partial(cast_whole, trial, run=run)
    dtype = (float if real == torch.float64 else np.float32) if is_binary else np.int64
    if y.ndim > 1 or has_sigmoids(net) or not is_classifier(net):
        target, changes = _prepare_answers(net, trial, X, y)
        # torch's own losses take no channel axis, and those for segmentation need one.
        wants_channel = not issubclass(criterion_of(net), SOFTMAX_LOSSES)
        if has_channel and wants_channel and target.ndim == y.ndim:
            target = target[:, None]
    else:
        target = encode(y, labels).astype(dtype)
        changes = list(label_changes(net, labels, target.dtype, cast))
    if is_dataset(X):
        changes += collate_changes(net, X, partial(find_dtypes, trial, run=run))
    check_loss_input(trial, sample_rows(X, 2))
    check_batch_norm(trial)
    inputs = X if is_dataset(X) else cast(X)
    check_precision(X, inputs)
    number = partial(LabelledDataset if is_dataset(X) else net.get_dataset, inputs)
    rows = number(target) if is_dataset(X) else inputs
    is_own = has_fit_parameter(net, "sample_weight")
    weights = None if is_own else params.pop("sample_weight", None)
    weights = check_weights(weights, len(y))
    if (sampled := sampler_weights(X)) is not None:
        weights, vars(net)["had_weighted_sampler_"] = weights * sampled, True
    try:
        with (
            changed(changes),
            weighted_rows(net, number, target, weights),
            interruptible(net),
        ):
            net.fit(rows, target, **params)
    except IndexError as error:
        if is_binary or y.ndim > 1 or not _lacks_output(net, X, target.max()):
            raise
        raise ValueError(
            f"y has {len(classes)} classes, and the module has fewer outputs. Give it "
            "one output for each class."
        ) from error
    return labels


def starting_point(net: Net) -> object:
    """Return the weights that a net would start from, which may come from a file.

    Returns `None` if it resumes from a checkpoint.
    """
    trial = initialised_clone(net)
    if any(isinstance(c, LoadInitState) for _, c in getattr(trial, "callbacks_", ())):
        return None
    module = getattr(trial, "module_", None)
    return torch.get_default_dtype(), module and list(module.state_dict().values())


def _prepare_answers(net: Net, trial: Net, X: Data, y: Array) -> tuple[Array, list]:
    """Check a y with many answers against the module, and cast it for the loss."""
    with seeded(0, [getattr(trial, "device", None)]):
        task = find_task(trial, lambda: X, y, declared_labels(net))
        shape = probe_output(trial, lambda: X).shape
    assert task is not None
    if (
        task.class_axis is None
        or y.ndim > len(shape)
        or shape[min(task.class_axis, 0)] == 1
    ):
        # y has a value for each output.
        allowed = [0, 1] if has_sigmoids(net) else [0, 1, NO_LABEL]
        if not np.isin(y, allowed).all():
            raise ValueError(f"For a net with sigmoids, y must hold only {allowed}.")
        real = float if float_dtype(trial) == torch.float64 else np.float32
        target = (
            y if y.ndim > len(shape) else np.expand_dims(y, task.class_axis or 1)
        ).astype(real)
    else:
        target = y.astype(np.int64)
        target[target == NO_LABEL] = task.ignored
    # skorch's stratified split needs one class for each row. So does its accuracy
    # callback, except for a multilabel net with BCEWithLogitsLoss.
    changes: list = []
    if is_classifier(net) and (
        task.labels is None or criterion_of(net) is not nn.BCEWithLogitsLoss
    ):
        changes.append((net, "callbacks__valid_acc", None))
    if isinstance(net.train_split, ValidSplit):
        changes.append((net.train_split, "stratified", False))
    return target, changes


def initialised_clone(net: Net) -> Net:
    trial = clone(net).set_params(compile=False)
    rebind_clone(net, trial)
    # Errors are ignored here. If one matters, the real fit raises it again.
    with seeded(0, [getattr(net, "device", None)]), suppress(Exception):
        trial.initialize()  # this fails if the net builds its module in fit
    return trial


def _try_inputs(trial: Net, inputs: Batch) -> None:
    # A trial must not advance the generators that the real fit will draw from.
    with seeded(0, [getattr(trial, "device", None)]):
        trial.evaluation_step((map_tensors(torch.clone, inputs), None))


def _lacks_output(net: Net, X: Data, column: int) -> bool:
    with suppress(Exception):  # the module itself may be what fails
        return next(iter_outputs(net, sample_rows(X, 2))).shape[1] <= column
    return False
