"""The input of one of a net's layers, as a table with one row for each of X's."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from ..._typing import Array, Data, Net
from ..data.batches import Batches, mask_in
from ..isolation.copies import ModuleCopy
from ..tensors import Batch, agree, list_tensors, map_tensors
from .outputs import to_float64

# A layer's name, and the axis of its input that indexes the rows. If the name is None,
# the module's output serves as the features. The axis is None if the module takes one
# row at a time and has no such axis. Saved models hold this as a plain tuple.
FeatureLayer = tuple[str | None, int | None]
Reading = FeatureLayer | list[FeatureLayer]  # a list's features are concatenated


def find_feature_layer(net: Net, X: Data, layer: str | None) -> FeatureLayer:
    """Run a few rows, to find the last linear layer and its input's axis of rows."""
    batches = Batches(net, X)
    with batches.cache.copies.borrow(net) as copy, torch.no_grad(), copy.protect_net():
        module = copy.modules["module_"]
        names = [name for name, _ in module.named_modules() if name]
        if layer is not None and layer not in names:
            raise ValueError(
                f"The layer {layer!r} is not one of the module's named_modules(), "
                f"which end with {names[-10:]}."
            )
        if (layer := layer or _last_linear(batches, copy)) is None:
            return None, 0
        # Run one row repeated twice, then three times. Only the axis of rows differs.
        counts, shapes = tuple(range(1, min(3, batches.size) + 1))[-2:], []
        for n in counts:
            forward = partial(batches.forward, copy, batches.take(np.zeros(n, int)), n)
            shapes.append(_watch_layers(module, [layer], forward)[1][layer].shape)
    axes = [a for a, sizes in enumerate(zip(*shapes, strict=True)) if sizes == counts]
    if counts == (1,):
        return layer, next(iter(axes), None)
    if len(axes) != 1:
        raise ValueError(
            f"The input of the layer {layer!r} has shape {tuple(shapes[-1])} for "
            f"{counts[-1]} rows, so it is unclear which axis holds the rows. Name "
            "another layer."
        )
    return layer, axes[0]


def _last_linear(batches: Batches, copy: ModuleCopy) -> str | None:
    """Name the last layer with a weight matrix that the output depends on."""
    layers = matrix_layers(copy.modules["module_"])
    first, *_ = batches.split(np.arange(min(2, batches.n_rows)))
    run = partial(batches.forward, copy, *first)
    order: list[str] = []
    with ExitStack() as hooks:
        for name, layer in layers.items():
            note = partial(lambda name, *_: order.append(name), name)
            hooks.enter_context(layer.register_forward_pre_hook(note))
        output = run()
    for name in dict.fromkeys(reversed(order)):
        with layers[name].register_forward_hook(_fill_with_nan):
            if not agree(run(), output):  # an auxiliary head changes nothing
                return name
    return None


def matrix_layers(module: nn.Module) -> dict[str, nn.Module]:
    return {
        name: layer
        for name, layer in module.named_modules()
        if _has_matrix(layer) and ".parametrizations" not in f".{name}"
    }


def _has_matrix(layer: nn.Module) -> bool:
    if isinstance(layer, torch.jit.ScriptModule | nn.Embedding | nn.EmbeddingBag):
        return False
    weights = layer.parameters(recurse=False)
    return hasattr(layer, "in_features") or any(weight.ndim > 1 for weight in weights)


def _fill_with_nan(layer: nn.Module, args: object, output: object) -> object:
    return map_tensors(lambda t: t * torch.nan if t.is_floating_point() else t, output)


def iter_features(net: Net, X: Data, at: Reading) -> Iterator[tuple[Tensor, Array]]:
    """Yield each batch's raw output, and its features from the same forward pass."""
    batches, width = Batches(net, X), 0
    with batches.cache.copies.borrow(net) as copy:

        def run(batch: Batch, rows: Array) -> Tensor:
            nonlocal width
            forward = partial(batches.forward, copy, batch, len(rows))
            with torch.no_grad(), copy.protect_net():
                output, features = read_features(
                    copy.modules["module_"], at, forward, batches, batch[0]
                )
            copy.has_run, width = True, output.shape[1]
            return torch.cat([output, features], dim=1)

        for both in batches.map(run, batches.size):
            yield both[:, :width], to_float64(both[:, width:])


def read_features(
    module: nn.Module,
    at: Reading,
    forward: Callable[[], Tensor],
    batches: Batches,
    inputs: Batch,
) -> tuple[Tensor, Tensor]:
    """Return the output of `forward`, which runs the module, and the features."""
    layers = at if isinstance(at, list) else [at]
    names = [name for name, _ in layers if name is not None]
    output, given, results = _watch_layers(module, names, forward)

    def features_at(name: str | None, axis: int | None) -> Tensor:
        if name is None:
            return output.nan_to_num(neginf=-100)
        layer, x, result = module.get_submodule(name), given[name], results.get(name)
        is_head = isinstance(result, Tensor) and result.size(-1) == output.size(1)
        # A lone layer of a net with one answer keeps its padding, as saved models need.
        unpads = len(batches.output_shape) > 1 or (layers is at and not is_head)
        if unpads and x.ndim == 3 and axis is not None:
            by_token = x.movedim(axis, 0)
            by_token = by_token.mT if hasattr(layer, "in_channels") else by_token
            if (mask := mask_in(inputs, by_token.shape[1:2])) is not None:
                seen = mask[..., None].to(by_token)
                return (by_token * seen).sum(dim=1) / seen.sum(dim=1).clamp(min=1)
        return _as_features(layer, x, result, output, axis)

    parts = [features_at(*layer).to(output) for layer in layers]
    return output, torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]


def _watch_layers(
    module: nn.Module, names: list[str], forward: Callable[[], Tensor]
) -> tuple[Tensor, dict[str, Tensor], dict[str, object]]:
    """Return the net's output, and what each layer took and gave in its last call."""
    given, results = dict[str, Tensor](), dict[str, object]()

    def note_input(name: str, layer: nn.Module, args: tuple, kwargs: dict) -> None:
        floats = (t for t in list_tensors((args, kwargs)) if t.is_floating_point())
        if (x := next(floats, None)) is not None:
            # A transformer may pass a nested tensor. Any layer may overwrite its input.
            given[name] = x.to_padded_tensor(0) if x.is_nested else x.clone()

    def note_result(name: str, layer: nn.Module, args: tuple, result: object) -> None:
        results[name] = result

    with ExitStack() as hooks:
        for name in names:
            layer, before = module.get_submodule(name), partial(note_input, name)
            hooks.enter_context(
                layer.register_forward_pre_hook(before, with_kwargs=True)
            )
            hooks.enter_context(layer.register_forward_hook(partial(note_result, name)))
        output = forward()
    if missed := [name for name in names if name not in given]:
        raise ValueError(
            f"The layer {missed[0]!r} is not called on a tensor of floats for these "
            "rows. Name another layer."
        )
    return output, given, results


def _as_features(
    layer: nn.Module, given: Tensor, result: object, output: Tensor, axis: int | None
) -> Tensor:
    """Reduce a layer's input to (n_rows, n_features), averaging over positions."""
    if axis is None:
        given, result, axis = map_tensors(lambda t: t[None], (given, result, 0))
    given = given.movedim(axis, 0)
    if given.ndim < 3:
        return given.reshape(given.shape[0], -1)
    is_linear = hasattr(layer, "in_features")
    if hasattr(layer, "in_channels") or (given.ndim > 3 and not is_linear):
        return given.flatten(2).mean(dim=2)
    given = given.flatten(1, -2)
    width = output.size(1)
    if not (is_linear and isinstance(result, Tensor)) or result.size(-1) != width:
        return given.mean(dim=1)
    # A language model scores every position, but returns the scores of only one. Use
    # the features of that position.
    scores = result.movedim(axis, 0).flatten(1, -2)
    is_used = (scores == output[:, None]).all(dim=2, keepdim=True)
    weights = (is_used | ~is_used.any(dim=1, keepdim=True)).to(given.dtype)
    return (given * weights).sum(dim=1) / weights.sum(dim=1)
