"""Refusing to train the clone of a net whose weights would be lost, or would leak."""

from skorch.callbacks import LoadInitState
from torch import nn

from ..._typing import Net


def check_clone(net: Net, holds_out: bool) -> None:
    """Check an initialised net that is not frozen, for a wrapper that will clone it."""
    given = [net.module, *net.get_params_for("module").values()]
    modules = [part for part in given if isinstance(part, nn.Module)]
    is_kept = any(weight.requires_grad for m in modules for weight in m.parameters())
    callbacks = dict(getattr(net, "callbacks_", ())).values()
    resumes = any(isinstance(callback, LoadInitState) for callback in callbacks)
    if net.history and (resumes or (is_kept and holds_out)):
        problem = "is already trained, and its clone would go on from those weights"
    elif not is_kept and (net.warm_start or not net.history):  # as after `load_params`
        problem = "has weights that its clone would lose"
    else:
        return
    raise ValueError(
        f"The net {problem}. To use it as it is, wrap it in FrozenEstimator, and fit "
        "on new rows. If it should be trained, and has seen none of these rows, pass "
        "sklearn.base.clone(net)."
    )
