"""Choosing a few layers that lie at different depths of a net."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from ..._arrays.rows import count_rows, sample_rows, take_rows
from ..._messages import attempt
from ..._typing import Array, Data, Net
from ..data.batches import Batches, mask_in
from ..tensors import list_tensors
from .features import FeatureLayer, find_feature_layer, iter_features, matrix_layers

_WIDEST = 4096
_TRIED_ROWS = 16


def choose_layers(
    net: Net, X: Data, names: list[str] | None
) -> dict[FeatureLayer, int]:
    """Return the named layers, or else up to three good ones, with their widths."""
    X = sample_rows(X, _TRIED_ROWS)
    wanted: list[Any] = names or [None]
    sure = [find_feature_layer(net, X, name) for name in wanted]
    widths = {at: _read(net, X, at).shape[1] for at in sure}
    if names or (last := sure[0][0]) is None:
        return widths
    for name in _earlier_layers(net, X, last):
        with attempt(f"reading the layer {name}"):
            found = _read(net, X, at := find_feature_layer(net, X, name))
            # A layer may see the rows sorted, or only some, as an expert does.
            again = _read(net, take_rows(X, np.arange(count_rows(X))[::-1].copy()), at)
            scale = np.nanmax(abs(found))
            if np.allclose(found, again[::-1], atol=scale / 100, equal_nan=True):
                widths = {at: found.shape[1]} | widths
    return widths


def _read(net: Net, X: Data, at: FeatureLayer) -> Array:
    return np.vstack([features for _, features in iter_features(net, X, [at])])


def _earlier_layers(net: Net, X: Data, last: str) -> list[str]:
    """Name the middle and the first of the layers that take a vector for each row.

    If those are too few, add one that takes pixels, or tokens whose padding is known.
    """
    batches, flat, pooled = Batches(net, X), dict[str, None](), dict[str, None]()
    (batch, n_rows), called = batches.split(np.arange(min(2, batches.n_rows)))[0], set()
    # A mean over other positions would count padding that the net may ignore.
    is_image = any(x.ndim > 3 and x.is_floating_point() for x in list_tensors(batch[0]))

    def note(name: str, layer: nn.Module, args: tuple) -> None:
        shape: Any = next((x.shape for x in list_tensors(args) if not x.is_nested), ())
        called.add(name)
        if last in called or len(shape) < 2:
            return
        if len(shape) == 2 and shape[0] == n_rows and shape[1] <= _WIDEST:
            flat[name] = None
        elif (is_image and hasattr(layer, "in_channels")) or (
            len(shape) == 3
            and hasattr(layer, "in_features")
            and mask_in(batch[0], shape[1:2]) is not None
        ):
            pooled[name] = None

    with batches.cache.copies.borrow(net) as copy, ExitStack() as hooks:
        for name, layer in matrix_layers(copy.modules["module_"]).items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(note, name)))
        with torch.no_grad(), copy.protect_net():
            batches.forward(copy, batch, n_rows)
    first, middle = list(flat)[:1], list(flat)[len(flat) // 2 :][:1]
    deep = list(pooled)[len(pooled) * 2 // 3 :][:1]
    return list(dict.fromkeys(middle + first + deep))[:2]
