"""New first weights for a net that was given a module instance."""

import warnings

import torch
from torch import nn

from .._typing import Estimator
from .nets import is_net
from .seeding import seeded


def redraw_weights(clone: Estimator, original: Estimator, seed: int) -> None:
    """Reset each module instance in a clone, which would start where the others do."""
    # A frozen net is the same object in both.
    theirs = {id(part) for part in original.get_params().values()}
    for part in [clone, *clone.get_params().values()]:
        if not is_net(part) or id(part) in theirs:
            continue
        if isinstance(part.module, nn.Module):
            with seeded(seed):
                _reset(part.module)
        for name, value in part.get_params_for("module").items():
            weights = value.parameters() if isinstance(value, nn.Module) else []
            if any(weight.requires_grad for weight in weights):
                warnings.warn(
                    f"Every member starts with the same weights in module__{name}, "
                    "which suits only a pretrained part. Otherwise, build that part in "
                    "the module's __init__.",
                    stacklevel=2,
                )


def _reset(module: nn.Module) -> None:
    before = {
        name: weight.detach().clone()
        for name, weight in module.named_parameters()
        if weight.requires_grad and not nn.parameter.is_lazy(weight)
    }
    # Children first, as in a constructor: a parent may redraw what they drew.
    module.apply(_reset_layer)
    after = dict(module.named_parameters())
    kept = [
        name
        for name, weight in before.items()
        if torch.equal(weight, after[name]) and weight.unique().numel() > 1
    ]
    if kept:
        warnings.warn(
            f"Every member starts with the same {kept[:5]}, since no reset_parameters "
            "method redraws them. Give the net the module's class, not an instance.",
            stacklevel=2,
        )


def _reset_layer(layer: nn.Module) -> None:
    if all(weight.requires_grad for weight in layer.parameters()):
        # Attention layers have only the private spelling.
        for name in ("reset_parameters", "_reset_parameters"):
            if hasattr(layer, name):
                getattr(layer, name)()
