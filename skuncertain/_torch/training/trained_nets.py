"""Refusing to train the clone of a net whose weights would be lost, or would leak."""

from skorch.callbacks import LoadInitState
from torch import nn

from ..._typing import Net
from ..compat import count_writes
from .fitting import initialised_clone


def check_clone(net: Net, holds_out: bool) -> None:
    """Check an initialised net that is not frozen, for a wrapper that will clone it."""
    given = [net.module, *net.get_params_for("module").values()]
    modules = [part for part in given if isinstance(part, nn.Module)]
    is_kept = any(weight.requires_grad for m in modules for weight in m.parameters())
    callbacks = dict(getattr(net, "callbacks_", ())).values()
    resumes = any(isinstance(callback, LoadInitState) for callback in callbacks)
    if net.history and (resumes or (is_kept and holds_out)):
        problem = "is already trained, and its clone would go on from those weights"
    elif not is_kept and (net.warm_start if net.history else _was_loaded(net)):
        problem = "has weights that its clone would lose"
    else:
        return
    raise ValueError(
        f"The net {problem}. To use it as it is, wrap it in FrozenEstimator, and fit "
        "on new rows. If it should be trained, and has seen none of these rows, pass "
        "sklearn.base.clone(net)."
    )


def _was_loaded(net: Net) -> bool:
    """Tell whether weights were written to since `initialize`, as by `load_params`."""
    modules = getattr(initialised_clone(net), "module_", net.module_), net.module_
    fresh, ours = (list(map(count_writes, m.parameters())) for m in modules)
    return ours != fresh
