"""New initial weights for a net that was given a module instance, not a class."""

from fnmatch import fnmatch

import torch
from sklearn.base import clone
from skorch.callbacks import ParamMapper
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..._messages import warn
from ..._seeding import seeded
from ..._typing import Net
from ...exceptions import NetWarning
from ..compat import RESET_METHODS
from ..layer_names import Patterns, layers_within, matching


def redraw_weights(net: Net, seed: int, only: Patterns | None) -> None:
    """Reinitialise a clone's trainable layers, so that clones start differently."""
    if not isinstance(net.module, nn.Module):
        return
    with seeded(seed, {weight.device for weight in net.module.parameters()}):
        layers = _layers_to_reset(net)
        if only is not None:
            layers &= layers_within(net.module, only)
        # Children go first, as in a constructor, since a parent may overwrite them.
        net.module.apply(lambda layer: _reset(layer) if layer in layers else None)


def check_reset(net: Net, only: Patterns | None, protects: bool) -> None:
    """Refuse to erase trained weights, and warn if all members start with some."""
    for name, value in net.get_params_for("module").items():
        weights = value.parameters() if isinstance(value, nn.Module) else []
        if any(weight.requires_grad for weight in weights):
            warn(
                NetWarning,
                f"Every member starts with the same weights in module__{name}, "
                "which suits only a pretrained part. Otherwise, build that part in "
                "the module's __init__.",
            )
    is_instance = isinstance(net.module, nn.Module)
    names = [name for name, _ in net.module.named_modules()] if is_instance else []
    for pattern in only or ():
        if not matching(names, pattern):
            raise ValueError(
                f"reset has {pattern!r}, which matches none of the named_modules() of "
                f"a module instance. The last of those are {names[-10:]}."
            )
    if not is_instance or only is not None:
        return
    after, trained = _redraw_blank(net), _trained_names(net)
    varied = {
        name: weight.detach()
        for name, weight in net.module.named_parameters()
        if name in trained and not (is_lazy(weight) or _is_constant(weight))
    }
    kept = [name for name in varied if after[name].isnan().any()]
    if kept:
        warn(
            NetWarning,
            f"Every member starts with the same {kept[:5]}, since no reset_parameters "
            "method resets them. Give the net the module's class, not an instance.",
        )
    if not protects:
        return
    is_fitted = net.initialized_ and net.history
    for name, weight in varied.items():
        if name not in kept and (is_fitted or _looks_trained(weight, name, after)):
            raise ValueError(
                f"The module's weights, such as {name}, look pretrained, and each "
                "member would replace them by random ones. Name the layers to reset, "
                "as in reset=['head'], or pass reset='none' or reset='all'."
            )


def _redraw_blank(net: Net) -> dict[str, Tensor]:
    """Return the weights after a reset, with NaN in those that it does not change."""
    blank = clone(net)
    for weight in blank.module.parameters():
        if weight.is_floating_point() and not is_lazy(weight):
            weight.data = torch.full_like(weight, torch.nan)
    redraw_weights(blank, 0, None)
    return dict(blank.module.named_parameters())


def _trained_names(net: Net) -> set[str]:
    """Name the weights that the first epoch will change."""
    weights = dict(net.module.named_parameters())
    callbacks = clone(net).initialize_callbacks().callbacks_ if net.callbacks else []
    if mappers := [c for _, c in callbacks if isinstance(c, ParamMapper)]:
        with seeded(0):
            trial = clone(net).set_params(compile=False).initialize()
            trial.history.new_epoch()
            for mapper in mappers:
                mapper.on_epoch_begin(trial)
        weights = dict(trial.module_.named_parameters())
    groups = getattr(net, "optimizer__param_groups", [])
    still = [pattern for pattern, options in groups if options.get("lr") == 0]
    return {
        name
        for name, weight in weights.items()
        if weight.requires_grad and not any(fnmatch(name, p) for p in still)
    }


def _layers_to_reset(net: Net) -> set[nn.Module]:
    trained = _trained_names(net)
    named = dict(net.module.named_parameters())
    frozen = {id(weight) for name, weight in named.items() if name not in trained}
    layers = set()
    for layer in net.module.modules():
        weights = set(map(id, layer.parameters()))
        # A layer without weights may hold running statistics of the frozen part.
        if frozen.isdisjoint(weights) and (weights or not frozen):
            layers.add(layer)
    return layers


def _reset(layer: nn.Module) -> None:
    for name in RESET_METHODS:
        if hasattr(layer, name):
            getattr(layer, name)()


def _is_constant(weight: Tensor) -> bool:
    return not weight.numel() or bool(weight.min() == weight.max())


def _looks_trained(weight: Tensor, name: str, redrawn: dict[str, Tensor]) -> bool:
    """Tell whether a weight has a pattern that no usual initialiser leaves."""
    if weight.ndim < 2:
        # A new bias is constant or within a known bound. Other vectors obey no rule.
        if not name.endswith("bias"):
            return False
        matrix = redrawn.get(name.removesuffix("bias") + "weight")
        if matrix is None or matrix.ndim < 2:
            return _is_constant(redrawn[name])
        return bool(weight.abs().max() > 1.001 * matrix.size(1) ** -0.5)
    # In a random matrix, the largest singular value stays near this bound.
    corner = weight.flatten(1)[:128, :128].cpu().float()
    corner = corner - corner.mean()
    bound = corner.square().mean().sqrt() * sum(n**0.5 for n in corner.shape)
    return bool(torch.linalg.matrix_norm(corner, 2) > 1.4 * bound)
