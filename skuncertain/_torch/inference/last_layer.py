"""A net as features and one linear layer, checked against its own output."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..._arrays.logits import log_softmax, two_columns
from ..._typing import Array, Data, Net
from ..data.batches import Batches
from .features import FeatureLayer, iter_features
from .outputs import to_float64, to_logits

_REMEDY = (
    "Set `layer` to the name of the nn.Linear that gives the logits. If anything but a "
    "softmax, log-softmax or sigmoid follows it, such as a `select` of some outputs, "
    "fold that into its weights, or use MCDropoutClassifier or DeepEnsembleClassifier."
)


def read_weights(net: Net, X: Data, at: FeatureLayer) -> tuple[Array, bool]:
    """Return the (n_features, n_logits) weights, and whether the last row is a bias."""
    if (name := at[0]) is None:
        raise ValueError(
            "The module has no linear layer that a hook can reach. End it in an "
            "nn.Linear, or use the module as it was before torch.jit.script."
        )
    batches = Batches(net, X)
    with batches.cache.copies.borrow(net) as copy, torch.no_grad(), copy.protect_net():
        # Run a row first: a normalised weight is recomputed in each forward pass, and
        # its value from training mode may differ.
        batches.forward(copy, batches.take(np.arange(1)), 1)
        layer = copy.modules["module_"].get_submodule(name)
        weight, bias = getattr(layer, "weight", None), getattr(layer, "bias", None)
        if not isinstance(weight, Tensor) or weight.ndim < 2:
            raise ValueError(f"The layer {name!r} has no matrix of weights. {_REMEDY}")
        parts = [weight.flatten(1).T]
        if has_bias := isinstance(bias, Tensor):
            parts.append(bias.reshape(1, -1))
        if parts[-1].shape[1] != len(weight):
            raise ValueError(f"The layer {name!r} is not an nn.Linear. {_REMEDY}")
        return to_float64(torch.cat(parts)), has_bias


def iter_linear(
    net: Net, X: Data, output: str, at: FeatureLayer, weights: Array, has_bias: bool
) -> Iterator[tuple[Array, Array]]:
    """Yield each batch's features, with a column of ones for a bias, and its logits.

    The logits are exact even where the module's probabilities have rounded to 0 or 1.
    """
    for raw, given in iter_features(net, X, at):
        own = to_logits(raw, output)
        features = np.hstack([given, np.ones((len(given), int(has_bias)))])
        fits = weights.shape == (features.shape[1], raw.shape[1])
        if not fits or not _are_alike(
            logits := features @ weights, own, output, _precision_of(raw)
        ):
            raise ValueError(
                f"The weights of the layer {at[0]!r} do not give the net's logits for "
                f"these rows. {_REMEDY} If the net has changed, fit again."
            )
        yield features, logits


def _precision_of(raw: Tensor) -> float:
    """Return the rounding error of outputs, which may come from autocast."""
    dtypes = torch.bfloat16, torch.float16, raw.dtype
    return next(
        torch.finfo(d).eps
        for d in dtypes
        if d is raw.dtype or raw.to(d).to(raw).equal(raw)
    )


def _are_alike(logits: Array, own: Array, output: str, eps: float) -> bool:
    """Tell whether two tables of logits have the same softmax, but for rounding."""
    floor = -np.inf if output == "logits" else np.log(eps) / 2
    ours, theirs = (
        np.maximum(log_softmax(z), floor) for z in (two_columns(logits), own)
    )
    tolerance = max(2e-3, 8 * eps) * (1 + np.abs(logits).max())
    return bool(np.abs(ours - theirs).max() <= tolerance < np.inf)
