"""Whether a module returns logits, probabilities or their logarithms.

Its criterion says what it should return, but it may end in a softmax or a sigmoid all
the same. Its values cannot tell, since logits may lie between 0 and 1 too. So we watch
the operators that it runs.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sklearn.base import is_regressor
from skorch import NeuralNet, NeuralNetClassifier
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ..._arrays.answers import Task
from ..._arrays.logits import are_probabilities
from ..._arrays.rows import sample_rows
from ..._messages import attempt
from ..._seeding import seeded
from ..._typing import Data, Net
from ..built_in_net import BuiltInNet
from ..compat import Operator, OperatorMode, has_cached_outputs
from ..data.batches import Batches
from ..data.inputs import overrides
from ..isolation.copies import ModuleCopy, cache_for
from ..tensors import list_tensors, map_tensors, name_of
from .outputs import iter_outputs, to_float64
from .tasks import (
    SIGMOID_LOSSES,
    SOFTMAX_LOSSES,
    activation_of,
    check_classifier,
    criterion_of,
)

_LOGIT_LOSSES = nn.CrossEntropyLoss, nn.BCEWithLogitsLoss, nn.MultiLabelSoftMarginLoss
# What each operator's result may be. A hand-written sigmoid starts with `exp`.
_RESULTS = dict.fromkeys(("sigmoid", "hardsigmoid", "softmax", "exp", "erf"), "proba")
_RESULTS |= dict.fromkeys(("log_sigmoid_forward", "log_softmax"), "log_proba")
_RESULTS |= {"logit": "logits"}
# What an operator makes of such results. The logarithm of a ratio may be log-odds.
_CHANGES = {("log", "proba"): "log_proba", ("sub", "log_proba"): "logits"}
_CHANGES |= {("div", "proba"): "ratio", ("reciprocal", "proba"): "ratio"}
_CHANGES |= {("log", "ratio"): "logits"}


def infer_output(net: Net, output: str) -> str:
    """Refuse a net that is no classifier, and return the output that it expects."""
    kind = criterion_of(net)
    # skorch's plain NeuralNet often trains the nets that have many answers.
    is_known = output != "auto" or issubclass(kind, SIGMOID_LOSSES + SOFTMAX_LOSSES)
    if is_regressor(net) or not (is_known or activation_of(net)):
        check_classifier(net)
    if output != "auto":
        return output
    if (given := getattr(net, "_output", None)) is not None:  # from `from_torch`
        return given
    if issubclass(kind, nn.CrossEntropyLoss) or activation_of(net):
        return "logits"
    if issubclass(kind, nn.NLLLoss) and isinstance(net, NeuralNetClassifier):
        if net.compile and not _has_own_loss(net):
            raise ValueError(
                "With compile=True, skorch does not take the logarithm that NLLLoss "
                "needs, so the net trains on the wrong loss. Use CrossEntropyLoss, or "
                "pass output='log_proba' if the module returns log-probabilities."
            )
        return "proba"
    if issubclass(kind, SIGMOID_LOSSES):
        return "proba" if issubclass(kind, nn.BCELoss) else "logits"
    raise ValueError(
        "Cannot tell what the module returns from its criterion "
        f"({'none' if kind is type(None) else kind.__name__}). Pass output='logits', "
        "'proba' or 'log_proba' to the wrapper that holds the net. A multilabel net "
        "also needs y in fit, or from_torch(net.module_, task='multilabel', "
        "output=...); otherwise its outputs are read as classes that exclude each "
        "other."
    )


def _has_own_loss(net: Net) -> bool:
    base = NeuralNetClassifier if isinstance(net, NeuralNetClassifier) else NeuralNet
    return overrides(net, "get_loss", base=base)


def read_output(
    net: Net, output: str, get_rows: Callable[[], Data], task: Task | None = None
) -> str:
    """Return what a trained net's module outputs. Every entry point asks here."""
    kind = infer_output(net, output)
    is_told = output != "auto" or getattr(net, "_output", "auto") != "auto"
    if is_told or isinstance(net, BuiltInNet) or has_cached_outputs(net):
        return kind
    cache = cache_for(net)
    if ("output", task is None) not in cache:
        cache["output", task is None] = _check_output(net, kind, get_rows(), task)
    return cache["output", task is None]


def _check_output(net: Net, expected: str, X: Data, task: Task | None) -> str:
    """Compare what the criterion expects with what the module does."""
    X = sample_rows(X, 2)
    values = to_float64(next(iter_outputs(net, X, task)))
    if expected == "proba":  # NLLLoss expects logarithms, unless `get_loss` takes them
        is_log = _has_own_loss(net) and values.max() <= 0 and values.min() < 0
        return "log_proba" if is_log else expected
    is_log = values.shape[-1] == 1 and not (values > 0).any()
    if not is_log and ((values < 0) | (values > 1)).any():
        return "logits"
    if (kind := _observe(net, X)) != "logits" and expected == "logits":
        check_loss_input(net, X)  # it passes if only evaluation mode has the softmax
    are_apart = values.shape[-1] > 1 and (abs(values.sum(-1) - 1) > 0.02).any()
    if kind == "proba" and are_apart:
        raise ValueError(
            f"The module ends in {values.shape[-1]} sigmoids, so its outputs are not "
            "classes that exclude each other. Use from_torch(module, "
            "task='multilabel'), or remove the sigmoid."
        )
    return kind


def check_loss_input(net: Net, X: Data) -> None:
    """Refuse a module that applies a softmax or sigmoid that its loss applies again."""
    loss, kind = criterion_of(net), "logits"
    if loss in _LOGIT_LOSSES and not _has_own_loss(net):
        with attempt("a trial in training mode"):  # which may need labels, or more rows
            kind = _observe(net, X, training=True)
    # A log-softmax does no harm before a softmax.
    if kind == "proba" or (kind == "log_proba" and loss is not nn.CrossEntropyLoss):
        raise ValueError(
            f"The module ends in a softmax or a sigmoid, and {loss.__name__} applies "
            "another, so the net trains on the wrong loss. Remove it from the module. "
            "To use a trained module as it is, pass from_torch(net.module_)."
        )


def _observe(net: Net, X: Data, training: bool = False) -> str:
    """Return "proba", "log_proba" or "logits", by running a copy on two rows."""
    batches, copy, watcher = Batches(net, X), ModuleCopy(net), _Watcher()
    batch, _ = batches.split(np.arange(min(2, batches.n_rows)))[0]
    with seeded(0, [net.device]), torch.no_grad(), copy.protect_net(), watcher:
        scores = batches.scores(
            copy.as_net(net), map_tensors(torch.clone, batch), training
        )
    kind, values = watcher.kind_of(scores), to_float64(scores.detach())
    if values.ndim == 2 and values.shape[1] > 1 and are_probabilities(values, 1e-5):
        return "proba"
    kind = "proba" if kind == "ratio" else kind
    low, high = (0, 1) if kind == "proba" else (-np.inf, 0)
    return "logits" if ((values < low) | (values > high)).any() else kind


class _Watcher(OperatorMode):
    """Follows the results of activations, until they meet a weight or other data."""

    def __init__(self) -> None:
        super().__init__()
        self._kinds: WeakIdKeyDictionary = WeakIdKeyDictionary()

    def kind_of(self, tensor: torch.Tensor) -> str:
        return self._kinds.get(tensor, "logits")

    def intercept(self, func: Operator, args: tuple, kwargs: dict) -> object:
        result: Any = func(*args, **kwargs)
        inputs = (t for t in list_tensors(args) if t.is_floating_point() and t.ndim)
        kinds = set(map(self.kind_of, inputs))
        kind = kinds.pop() if len(kinds) == 1 else "logits"
        name = name_of(func).lstrip("_")
        kind = _RESULTS.get(name) or _CHANGES.get((name, kind), kind)
        self._kinds.update((tensor, kind) for tensor in list_tensors(result))
        return result
