"""Noticing that a net's weights have changed since a step was fitted to its outputs."""

from collections.abc import Collection
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor, nn

from ..._arrays.rows import spread_rows
from ..._typing import Array, Net
from ..tensors import is_dense
from .copies import ModuleCopy, cache_for, last_cache_for, modules_of

_SAMPLED = 32  # values of each tensor


def sample_weights(net: Net) -> Array:
    """Return some values of each weight and buffer of a net that has just predicted.

    They are NaN where the module changes a tensor itself, as it runs or switches mode.
    Max-norm constraints and LoRA layers do that, and the net is still the same.
    """
    copy = ModuleCopy(net)
    with suppress(Exception):  # a module may refuse to be trained
        copy.train(not net.module_.training)
    rewritten = copy.rewritten(net) | cache_for(net).copies.rewritten
    return _sample(_tensors(net), rewritten)


def _sample(tensors: dict[str, Tensor], skipped: Collection[str] = ()) -> Array:
    parts = [torch.zeros(0, dtype=torch.float64, device="cpu")]
    for name, tensor in tensors.items():
        rows = torch.from_numpy(spread_rows(tensor.numel(), _SAMPLED))
        values = tensor.take(rows.to(tensor.device)).cpu().double()
        parts.append(values * torch.nan if name in skipped else values)
    return torch.cat(parts).numpy()


def has_weights(net: Net, sample: Array) -> bool:
    """Tell whether a net that has just predicted still has these, up to a cast.

    The answer is kept in the net's cache, which any change to a weight replaces. Only a
    write through `.data` does not, so each call reads a few of the last values too.
    """
    cache = last_cache_for(net)
    last, values, checked = cache.get(("weights", id(sample)), (None, None, None))
    if checked is sample and last.tolist() == values:
        return True
    named = _tensors(net)
    now, tensors = _sample(named), list(named.values())
    eps = max((torch.finfo(t.dtype).eps for t in tensors), default=0)
    rounding = max(eps, torch.finfo(torch.float32).eps)
    if now.shape != sample.shape or not np.all(
        np.isclose(now, sample, rounding, rounding**2) | np.isnan(sample)
    ):
        return False
    last = tensors[-1].reshape(-1)[:4] if tensors else now
    cache["weights", id(sample)] = last, last.tolist(), sample
    return True


def _tensors(net: Net) -> dict[str, Tensor]:
    return {
        name: t
        for name, t in modules_of(net)["module_"].state_dict().items()
        if isinstance(t, Tensor) and not nn.parameter.is_lazy(t)
        if t.is_floating_point() and is_dense(t) and not t.is_meta
    }
