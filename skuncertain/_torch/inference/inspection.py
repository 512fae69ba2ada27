"""What kind of classifier a skorch net is, and what its outputs mean."""

import math

import numpy as np
import torch
from scipy.special import softmax
from skorch import NeuralNetBinaryClassifier, NeuralNetClassifier
from torch import nn

from ..._arrays.answers import Task
from ..._arrays.containers import to_host
from ..._arrays.labels import check_label_list
from ..._arrays.logits import are_probabilities, refuse_probabilities
from ..._arrays.rows import take_rows
from ..._messages import warn
from ..._typing import Array, Data, Net
from ...exceptions import NetWarning
from ..adapters import TrainedNet
from ..built_in_net import BuiltInNet
from ..compat import has_cached_outputs, uncompiled
from ..data.inputs import overrides
from .outputs import call_privately, iter_outputs, to_float64, to_logits


def declared_labels(net: Net) -> Array | None:
    """Return the label of each output, if the net has been told them."""
    if isinstance(net, BuiltInNet):
        return net.classes_
    classes = getattr(net, "classes", None)
    if classes is None or not len(classes) or has_cached_outputs(net):
        return None  # also for a scoring callback, whose y is already encoded
    return check_label_list(classes, "classes")


def predicts_its_own_way(net: Net, method: str) -> bool:
    """Tell whether code other than skorch's stands between module and prediction."""
    stock = (NeuralNetClassifier, NeuralNetBinaryClassifier, TrainedNet, BuiltInNet)
    return not has_cached_outputs(net) and (
        method != "predict_proba"
        or callable(net.predict_nonlinearity)
        or all(overrides(net, method, "forward_iter", base=kind) for kind in stock)
    )


def own_probabilities(net: Net, method: str, X: Data) -> Array | None:
    """Return what the net's own method predicts, if that is probabilities."""
    values = np.asarray(to_host(call_privately(net, method, X)), dtype=float)
    proba = values if method == "predict_proba" else np.exp(np.minimum(values, 1))
    is_table = proba.ndim == 2 and proba.shape[1] > 1
    if is_table and are_probabilities(proba, 1e-2):
        return proba
    # They look like probabilities.
    if is_table and 0 <= values.min() <= values.max() <= 1:
        warn(
            NetWarning,
            f"The rows of the net's own {method} do not sum to 1, so its module's "
            "output is read instead. To make the two agree, remove the net's "
            "predict_nonlinearity.",
        )
    return None


def inspect_trained(net: Net, X: Data, output: str, method: str) -> tuple[int, bool]:
    """Check a trained net on a few rows.

    Return the number of its classes, and whether its module's output reproduces the
    net's own `method`.
    """
    is_own = predicts_its_own_way(net, method)
    own = own_probabilities(net, method, X) if is_own else None
    raw = torch.cat(list(iter_outputs(net, X)))
    if own is not None and not _reproduces(raw, output, own):
        return own.shape[1], False
    n_classes = to_logits(raw, output).shape[1]
    if output == "logits":
        refuse_probabilities(to_float64(raw))
    return n_classes, True


def count_classes(net: Net, X: Data, output: str, task: Task) -> int:
    """Check a net with many answers on a row, and count the classes of one answer."""
    raw = next(iter_outputs(net, take_rows(X, slice(1)), task))
    if output == "logits":
        refuse_probabilities(to_float64(raw))
    return to_logits(raw, output).shape[-1]


def _reproduces(raw: torch.Tensor, output: str, own: Array) -> bool:
    try:
        proba = softmax(to_logits(raw, output), axis=1)
    except ValueError:  # the output is not what the criterion implies
        return False
    tolerance = max(1e-5, 4 * torch.finfo(raw.dtype).eps)
    return proba.shape == own.shape and np.allclose(proba, own, 0, tolerance)


def check_training(net: Net) -> None:
    """Refuse a net that did not learn."""
    is_nll = isinstance(uncompiled(getattr(net, "criterion_", None)), nn.NLLLoss)
    if is_nll and net.history and math.isnan(net.history[-1].get("train_loss", 0)):
        raise ValueError(
            "The net did not learn: its training loss is NaN. NeuralNetClassifier "
            "takes the logarithm of the module's output for NLLLoss. If the module "
            "returns logits or log-probabilities, train with "
            "criterion=torch.nn.CrossEntropyLoss."
        )


def check_batch_norm(net: Net) -> None:
    """Refuse batch normalisation that uses the batch even in evaluation mode."""
    kinds = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
    for name, layer in net.module_.named_modules() if hasattr(net, "module_") else ():
        if isinstance(layer, kinds) and layer.running_mean is None:
            raise ValueError(
                f"The layer {name!r} keeps no running statistics, so a row's result "
                "depends on the other rows in its batch. Build it with "
                "track_running_stats=True, or use LayerNorm or GroupNorm."
            )
