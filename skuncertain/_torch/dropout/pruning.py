"""A fast path: skip the dropped units of dense layers.

With a fixed mask, a pass through dense layers is a smaller dense net. This finds such
layers at the start of a tape, and runs them on the kept rows and columns of each weight
matrix. Activations are held as (units, rows), so that choosing units copies whole spans
of memory.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..tensors import list_tensors, name_of, named_arguments
from .masks import MaskSpec
from .replay import RecordedCall, Slot, Tape

# Operators that act on each number alone.
_ACTIVATIONS = {
    *("relu", "relu6", "leaky_relu", "elu", "celu", "selu", "gelu", "silu", "mish"),
    *("softplus", "hardswish", "sigmoid", "hardsigmoid", "tanh", "hardtanh"),
}
_CACHED_VALUES = 2**24  # the most weights to keep for the next batch
_WIDE = 512  # a last layer with this many units is computed as (rows, units)
_SAFE_TERM = 32  # adding a larger term and taking it away again would lose precision

Draw = Callable[[MaskSpec], Tensor]


class DenseLayer(NamedTuple):
    """Dropout, if any, then a linear map, then calls that treat each unit alone."""

    spec: MaskSpec | None
    weight: Tensor
    bias: Tensor | None
    after: list[RecordedCall]


class DenseStack(NamedTuple):
    first_input: Tensor  # what the first dropout receives
    layers: list[DenseLayer]
    n_calls: int  # how many of the tape's calls these layers replace


def _arguments(call: RecordedCall) -> dict[str, Any]:
    return named_arguments(call.func, call.args, call.kwargs)


def find_dense_stack(tape: Tape) -> DenseStack | None:
    """Return the dense layers at the start of the tape, or `None` if there are none."""
    first_input = current = tape.calls[0].args[0] if tape.calls else None
    if tape.backups or not isinstance(first_input, Tensor) or first_input.ndim != 2:
        return None
    if first_input.dtype not in (torch.float32, torch.float64):
        return None  # half precision would round differently
    layers: list[DenseLayer] = []
    after: list[RecordedCall] = []
    spec, n_calls = None, 0
    for position, call in enumerate(tape.calls):
        # Each value must go to the next call and nowhere else.
        if not call.args or call.args[0] is not current:
            break
        if position and current.last_use > position:
            break
        name, others = name_of(call.func), call.inputs[1:] if position else call.inputs
        if spec is None and name == "mul" and _is_unit_mask(tape, call, others):
            spec = tape.specs[others[0]]
        elif others:
            break
        elif name == "linear" and _is_dense(a := _arguments(call)):
            if layers:
                layers[-1].after.extend(after)
            layers.append(DenseLayer(spec, a["weight"], a["bias"], []))
            spec, after, n_calls = None, [], position + 1
        elif spec is None and (name in _ACTIVATIONS or _is_fixed_norm(call)):
            after.append(call)
        else:
            break
        (current,) = call.outputs
    return DenseStack(first_input, layers, n_calls) if layers else None


def is_whole_pass(dense: DenseStack, tape: Tape) -> bool:
    """Tell whether only these layers follow the first mask, in any such batch."""
    is_all = dense.n_calls == len(tape.calls) and tape.result in tape.calls[-1].outputs
    constants = list_tensors(list(_describe(dense)))
    return is_all and tape.is_straight and not any(map(tape.computed.get, constants))


def _is_unit_mask(tape: Tape, call: RecordedCall, others: list[Slot]) -> bool:
    if len(others) != 1 or others[0] not in tape.specs:
        return False
    width = call.args[0].shape[1]
    return tape.specs[others[0]].keep is not None and others[0].shape == (1, width)


def _is_dense(linear: dict[str, Any]) -> bool:
    bias = linear["bias"]
    return linear["weight"].ndim == 2 and (bias is None or bias.ndim == 1)


def _is_fixed_norm(call: RecordedCall) -> bool:
    return name_of(call.func) == "batch_norm" and not _arguments(call)["training"]


def _as_affine(norm: RecordedCall) -> tuple[Tensor, Tensor]:
    """Return each unit's scale and shift, which batch normalisation amounts to."""
    a = _arguments(norm)
    scale = (a["running_var"] + a["eps"]).rsqrt()
    scale = scale if a["weight"] is None else scale * a["weight"]
    shift = (0 if a["bias"] is None else a["bias"]) - a["running_mean"] * scale
    return scale, shift


class PrunedLayer(NamedTuple):
    """A layer as one pass sees it."""

    weight: Tensor
    bias: Tensor
    after: list[Callable[[Tensor], Tensor]]


class PrunedNet(NamedTuple):
    """A pass through the dense layers."""

    inputs: Tensor  # the units of the input that the first layer reads
    outputs: Tensor  # the units of the first layer that are kept
    layers: list[PrunedLayer]


class Pruner:
    """Runs passes through dense layers, and keeps their pruned nets between batches.

    If dropout keeps most units, the first layer is cheaper to compute by subtraction:
    take its output without dropout, which all passes share, and subtract what the
    dropped units contributed.
    """

    def __init__(self) -> None:
        self._key: list[Any] = []
        self._nets: dict[int, PrunedNet] = {}

    def start(self, dense: DenseStack) -> None:
        """Take the dense layers of a new batch."""
        self._layers = [_fold(layer) for layer in dense.layers]
        self._input = dense.first_input.T.contiguous()
        spec, weight, bias, _ = self._layers[0]
        self._whole = None
        if spec.keep > 0.5 and _largest(self._input) * _largest(weight) < _SAFE_TERM:
            self._whole = _affine(
                bias[:, None], weight, self._input, spec.scale, self._is_wide(0)
            )
        key = [self._whole is None, *_describe(dense)]
        if not _is_same(key, self._key):
            self._key, self._nets = key, {}
            self._by_input = self._layers[-1].weight.T.contiguous()

    def _is_wide(self, position: int) -> bool:
        is_last = position == len(self._layers) - 1
        return is_last and len(self._layers[-1].weight) >= _WIDE

    def run(self, index: int, draw: Draw) -> Tensor:
        """Return the layers' output in pass `index`, with shape (n_rows, width)."""
        net = self._nets.get(index) or self._shrink(draw)
        size = sum(layer.weight.numel() for layer in net.layers)
        if size * len(self._nets) < _CACHED_VALUES:
            self._nets[index] = net
        values = self._input.index_select(0, net.inputs)
        for position, layer in enumerate(net.layers):
            is_wide, whole = self._is_wide(position), self._whole
            if position or whole is None:
                values = _affine(layer.bias, layer.weight, values, 1, is_wide)
            elif is_wide:
                values = _affine(whole, layer.weight, values, -1, is_wide)
            else:
                whole = whole.index_select(0, net.outputs)
                values = whole.addmm_(layer.weight, values, alpha=-1)
            for function in layer.after:
                values = function(values)
        return values.T

    def _shrink(self, draw: Draw) -> PrunedNet:
        masks = [
            weight.new_ones(weight.shape[1]) if spec is None else draw(spec)[0]
            for spec, weight, *_ in self._layers
        ]
        masks.append(torch.ones_like(self._layers[-1].bias))  # every output is kept
        units = [mask.nonzero()[:, 0] for mask in masks]
        if self._whole is not None:
            units[0] = (masks[0] == 0).nonzero()[:, 0]
        layers = []
        for layer, inputs, outputs in zip(self._layers, units, units[1:], strict=False):
            if layer is self._layers[-1]:
                weight = self._by_input.index_select(0, inputs).T
            else:
                weight = layer.weight.index_select(0, outputs).index_select(1, inputs)
            weight *= 1 if layer.spec is None else layer.spec.scale
            after = [_on_units(call, outputs) for call in layer.after]
            layers.append(PrunedLayer(weight, layer.bias[outputs, None], after))
        return PrunedNet(units[0], units[1], layers)


def _affine(
    start: Tensor, weight: Tensor, values: Tensor, factor: float, by_row: bool
) -> Tensor:
    """Return (units, rows). With `by_row`, each row's units lie together in memory."""
    if by_row:
        return torch.addmm(start.T, values.T, weight.T, alpha=factor).T
    return torch.addmm(start, weight, values, alpha=factor)


def _largest(values: Tensor) -> float:
    return max(-float(values.amin()), float(values.amax()))


def _describe(dense: DenseStack) -> Iterator[Any]:
    """Yield all that the pruned nets depend on."""
    for spec, weight, bias, after in dense.layers:
        yield from (spec and (spec.number, spec.keep, spec.scale), weight, bias)
        for call in after:
            yield from (call.func, *call.args[1:], call.kwargs)


def _is_same(first: list[Any], second: list[Any]) -> bool:
    """Compare tensors by identity, and anything else by value."""
    return len(first) == len(second) and all(
        a is b or (not list_tensors([a, b]) and a == b)
        for a, b in zip(first, second, strict=True)
    )


def _fold(layer: DenseLayer) -> Any:
    """Give a layer a bias, and absorb a batch normalisation that follows at once."""
    spec, weight, bias, after = layer
    bias = weight.new_zeros(len(weight)) + (0 if bias is None else bias)
    if after and _is_fixed_norm(after[0]):
        scale, shift = _as_affine(after[0])
        return DenseLayer(
            spec, weight * scale[:, None], bias * scale + shift, after[1:]
        )
    return DenseLayer(spec, weight, bias, after)


def _on_units(call: RecordedCall, units: Tensor) -> Callable[[Tensor], Tensor]:
    if _is_fixed_norm(call):
        scale, shift = (values[units, None] for values in _as_affine(call))
        return lambda values: torch.addcmul(shift, values, scale, out=values)
    in_place: Any = getattr(torch.ops.aten, name_of(call.func) + "_", call.func)
    return lambda values: in_place(values, *call.args[1:], **call.kwargs)
