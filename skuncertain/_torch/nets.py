"""Training a skorch classifier on any labels, and reading its logits."""

import math
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from sklearn.base import clone, is_classifier
from skorch import NeuralNet, NeuralNetBinaryClassifier, NeuralNetClassifier
from torch import Tensor, nn

from .._labels import check_label_list, encode
from .._logits import as_logits, warn_if_probabilities
from .._typing import Array, Data, Estimator
from .batches import Batches
from .inputs import float_dtype, for_training
from .mlp import MLPNet
from .private import forward, private_copy, uncompiled
from .rows import is_dataset
from .seeding import seeded


def is_net(estimator: Estimator) -> bool:
    return isinstance(estimator, NeuralNet)


def needs_encoding(estimator: Estimator) -> bool:
    """Tell whether an estimator is a net that takes only clean X and numbered y."""
    return is_net(estimator) and not isinstance(estimator, MLPNet)


def declared_labels(net: Estimator) -> Array | None:
    """Return the label of each output, if the net has been told them."""
    if isinstance(net, MLPNet):
        return net.classes_
    classes = getattr(net, "classes", None)
    if classes is None or not len(classes):
        return None
    return check_label_list(classes, "classes")


def check_net(net: Estimator, output: str) -> str:
    """Refuse a net that is no classifier, and return what its module outputs."""
    if not is_classifier(net):
        raise TypeError(
            f"{type(net).__name__} is not a classifier. Use skorch's "
            "NeuralNetClassifier or NeuralNetBinaryClassifier."
        )
    if output != "auto":
        return output
    criterion = uncompiled(getattr(net, "criterion_", net.criterion))
    kind = criterion if isinstance(criterion, type) else type(criterion)
    if issubclass(kind, nn.CrossEntropyLoss):
        return "logits"
    if issubclass(kind, nn.NLLLoss) and isinstance(net, NeuralNetClassifier):
        return "proba"
    if issubclass(kind, nn.BCEWithLogitsLoss | nn.BCELoss):
        if not isinstance(net, NeuralNetBinaryClassifier):
            raise ValueError(
                f"{kind.__name__} makes this a multilabel net, which is not supported. "
                "Use NeuralNetBinaryClassifier for one output, or CrossEntropyLoss."
            )
        return "proba" if issubclass(kind, nn.BCELoss) else "logits"
    raise ValueError(
        "Cannot tell what the module returns from its criterion "
        f"({'none' if criterion is None else kind.__name__}). Pass output='logits', "
        "'proba' or 'log_proba' to the wrapper that holds the net."
    )


def train(net: Estimator, X: Data, y: Array, classes: Array, **params: Any) -> None:
    """Fit a net in place, on X cast for it and y as positions in `classes`."""
    if is_dataset(X):
        raise TypeError(
            "A net cannot be trained here on a Dataset, whose labels are out of reach. "
            "Pass skorch.helper.SliceDataset(dataset) and y, or train the net first "
            "and wrap it in sklearn.frozen.FrozenEstimator."
        )
    labels = declared_labels(net)
    target = encode(y, classes if labels is None else labels).astype(np.int64)
    with seeded(0):  # the trial must not shift the real net's random numbers
        trial = clone(net).set_params(compile=False)
        with suppress(TypeError):  # a net that sizes its module in fit has none yet
            trial.initialize()
        X = for_training(trial, X)
    if isinstance(net, NeuralNetBinaryClassifier):
        if len(classes) > 2:
            raise ValueError(
                f"Only binary classification is supported by {type(net).__name__}, and "
                f"y has {len(classes)} classes. Use NeuralNetClassifier."
            )
        target = target.astype(float if float_dtype(trial) == torch.float64 else "f4")
    del trial
    try:
        net.fit(X, target, **params)
    except IndexError as error:
        if "Target" not in str(error):
            raise
        raise ValueError(
            f"y has {len(classes)} classes, and the module has fewer outputs. Give it "
            "one output for each class."
        ) from error


def inspect_trained(net: Estimator, X: Data, output: str) -> int:
    """Check a trained net on a few rows, and return the number of its classes."""
    raw = torch.cat(list(_iter_outputs(net, X)))
    n_classes = to_logits(raw, output).shape[1]
    if output == "logits":
        warn_if_probabilities(raw.double().numpy(force=True))
    is_nll = isinstance(uncompiled(getattr(net, "criterion_", None)), nn.NLLLoss)
    if is_nll and net.history and math.isnan(net.history[-1].get("train_loss", 0)):
        raise ValueError(
            "The net did not learn: its training loss is NaN. NeuralNetClassifier "
            "takes the logarithm of the module's output for NLLLoss. If the module "
            "returns logits or log-probabilities, train with "
            "criterion=torch.nn.CrossEntropyLoss."
        )
    if getattr(net, "threshold", 0.5) != 0.5:
        warnings.warn(
            f"The net's threshold={net.threshold} is not used: the wrapper predicts "
            "the most probable class. Put scikit-learn's FixedThresholdClassifier "
            "around the wrapper to keep a threshold.",
            stacklevel=2,
        )
    return n_classes


def iter_logits(net: Estimator, X: Data, output: str) -> Iterator[Array]:
    """Yield the logits of evaluation mode, one batch at a time."""
    for raw in _iter_outputs(net, X):
        yield to_logits(raw, output)


def _iter_outputs(net: Estimator, X: Data) -> Iterator[Tensor]:
    net.check_is_fitted()
    net = private_copy(net)
    batches = Batches(net, X)
    for rows, batch in batches.iterate(batches.size):
        with torch.no_grad():
            raw = forward(net, batch, rows.stop - rows.start)
        yield raw


def to_logits(raw: Tensor, output: str) -> Array:
    """Return a module's output as float64 logits, with one column a class."""
    info = torch.finfo(raw.dtype)
    values = raw.cpu().double().numpy()
    return as_logits(values, output, (info.eps, info.smallest_normal * info.eps))
