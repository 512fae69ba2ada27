"""Noticing that a net's weights have changed since a step was fitted to its outputs."""

import numpy as np
import torch
from torch import Tensor, nn

from ..._arrays.rows import spread_rows
from ..._typing import Array, Net
from ..tensors import is_dense
from .copies import last_cache_for

_SAMPLED = 32  # values of each tensor


def sample_weights(net: Net) -> Array:
    """Return some values of each weight and buffer, wherever they are held."""
    parts = [torch.zeros(0, dtype=torch.float64, device="cpu")]
    for tensor in _tensors(net):
        rows = torch.from_numpy(spread_rows(tensor.numel(), _SAMPLED))
        parts.append(tensor.take(rows.to(tensor.device)).cpu().double())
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
    now, tensors = sample_weights(net), _tensors(net)
    eps = max((torch.finfo(t.dtype).eps for t in tensors), default=0)
    rounding = max(eps, torch.finfo(torch.float32).eps)
    if now.shape != sample.shape or not np.allclose(
        now, sample, rounding, rounding**2, True
    ):
        return False
    last = tensors[-1].reshape(-1)[:4] if tensors else now
    cache["weights", id(sample)] = last, last.tolist(), sample
    return True


def _tensors(net: Net) -> list[Tensor]:
    held = net.module_.state_dict().values()
    tensors = (t for t in held if isinstance(t, Tensor) and not nn.parameter.is_lazy(t))
    return [
        t for t in tensors if t.is_floating_point() and is_dense(t) and not t.is_meta
    ]
