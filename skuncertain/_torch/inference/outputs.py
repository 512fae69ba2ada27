"""A net's predictions in evaluation mode."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._arrays.answers import Task
from ..._arrays.logits import as_logits
from ..._steps.block import Block
from ..._typing import Array, Data, Net
from ..compat import has_cached_outputs
from ..data.batches import (
    Batches,
    as_answers,
    as_table,
    cast_for,
    image_size,
    ordered_net,
    scores_in,
)
from ..data.inputs import batch_size_of
from ..isolation.copies import ModuleCopy, cache_for
from ..tensors import Batch, list_tensors
from .hub import find_hub

Shape = tuple[int, ...]


def iter_blocks(net: Net, X: Data, output: str, task: Task | None) -> Iterator[Block]:
    """Yield the module's logits, not yet normalised, one batch at a time."""
    for raw, scores in _iter_answers(net, X, task):
        yield Block(to_logits(raw, output), None, scores)


def iter_outputs(net: Net, X: Data, task: Task | None = None) -> Iterator[Tensor]:
    return (raw for raw, _ in _iter_answers(net, X, task))


def _iter_answers(
    net: Net, X: Data, task: Task | None
) -> Iterator[tuple[Tensor, dict]]:
    if has_cached_outputs(net):
        for output in net.forward_iter(X):
            table = as_table((scores := scores_in(output)).detach(), len(scores))
            yield as_answers(table, scores.shape[1:] or (1,), None, task)[0], {}
        return
    batches = Batches(net, X)
    with batches.cache.copies.borrow(net) as copy:

        def run(batch: Batch, rows: Array) -> Tensor:
            with torch.no_grad(), copy.protect_net():
                output = batches.forward(copy, batch, len(rows))
            copy.has_run = True
            return output

        for table in batches.map(run, batches.size):
            yield batches.answers(table, task)


class Probe(NamedTuple):
    """What a few rows show about a module's output."""

    shapes: list[Shape]  # the distinct shapes of one row's output
    may_vary: bool = False  # whether a collate function could give other rows others
    image: Shape = ()  # the height and width of the input
    is_hubs_own: bool = False  # whether it is a hub model's logits, unchanged

    @property
    def shape(self) -> Shape:
        return max(self.shapes, key=math.prod)


def probe_output(net: Net, get_rows: Callable[[], Data]) -> Probe:
    if shape := cache_for(net).get("output shape"):
        return Probe([shape])
    batches = Batches(net, get_rows())

    def run(rows: Array) -> Probe:
        (batch, n_rows), inner = batches.split(rows)[0], list[Any]()
        with batches.cache.copies.borrow(net) as copy, ExitStack() as hooks:
            if (hub := find_hub(copy.modules["module_"])) and hub.class_axis:
                hook = hub.model.register_forward_hook(
                    lambda *call: inner.append(call[2])
                )
                hooks.enter_context(hook)
            with torch.no_grad(), copy.protect_net():
                table = batches.forward(copy, batch, n_rows)
        is_own = any(
            torch.equal(table.flatten(), t.flatten().to(table))
            for t in list_tensors(inner)
        )
        return Probe([batches.output_shape], False, image_size(batch[0]), is_own)

    probe = run(np.arange(min(2, batches.n_rows)))
    if len(probe.shape) == 1:  # other shapes may depend on X
        batches.cache["output shape"] = probe.shape
    elif batches.may_pad:
        groups = batches.group_by_shape(np.arange(min(8, batches.n_rows)))
        shapes = [*{run(rows[:1]).shape for rows in groups}]
        probe = probe._replace(shapes=shapes, may_vary=True)
    return probe


def call_privately(net: Net, method: str, X: Data) -> Array:
    """Call one of the net's own methods, on a copy whose mode it may set."""
    cache_for(net)  # so that `last_cache_for` is current
    X, copy = cast_for(net, X), ModuleCopy(net)
    other = ordered_net(copy.as_net(net), batch_size_of(net), X)
    with copy.protect_net():
        return getattr(other, method)(X)


def to_float64(raw: Tensor) -> Array:
    return raw.cpu().double().numpy()  # in this order, since Apple's GPUs lack float64


def to_logits(raw: Tensor, output: str) -> Array:
    """Return a module's output as float64 logits, with one column a class."""
    info = torch.finfo(raw.dtype)
    return as_logits(
        to_float64(raw), output, (info.eps, info.smallest_normal * info.eps)
    )
