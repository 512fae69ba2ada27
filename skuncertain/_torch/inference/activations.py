"""Whether a module ends in a softmax or a sigmoid.

Its values cannot tell, since logits may lie between 0 and 1 too. So we watch the
operators that it runs.
"""

from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..._arrays.logits import are_probabilities
from ..._seeding import seeded
from ..._typing import Data, Net
from ..compat import Operator, OperatorMode
from ..data.batches import Batches
from ..isolation.copies import ModuleCopy
from ..tensors import list_tensors, map_tensors, name_of

# What each operator's result may be. A hand-written sigmoid starts with `exp`.
_RESULTS = dict.fromkeys(("sigmoid", "hardsigmoid", "softmax", "exp"), "proba")
_RESULTS |= {"log_sigmoid_forward": "log_proba", "log": "logits", "logit": "logits"}


def observe_output(net: Net, X: Data, training: bool = False) -> str:
    """Return "proba", "log_proba" or "logits", by running a copy on two rows."""
    batches, copy, watcher = Batches(net, X), ModuleCopy(net), _Watcher()
    batch, _ = batches.split(np.arange(min(2, batches.n_rows)))[0]
    with seeded(0, [net.device]), torch.no_grad(), copy.protect_net(), watcher:
        scores = batches.scores(
            copy.as_net(net), map_tensors(torch.clone, batch), training
        )
    kind, values = watcher.kind_of(scores), scores.cpu().double().numpy()
    if values.ndim == 2 and values.shape[1] > 1 and are_probabilities(values, 1e-5):
        return "proba"
    low, high = (0, 1) if kind == "proba" else (-np.inf, 0)
    return "logits" if ((values < low) | (values > high)).any() else kind


class _Watcher(OperatorMode):
    """Follows the results of activations, until they meet a weight or other data."""

    supports_higher_order_operators = True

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
        if hasattr(func, "overloadpacket"):
            kind = _RESULTS.get(name_of(func).lstrip("_"), kind)
        self._kinds.update((tensor, kind) for tensor in list_tensors(result))
        return result
