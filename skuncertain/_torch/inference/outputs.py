"""A net's predictions in evaluation mode."""

from collections.abc import Callable, Iterator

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
    ordered_net,
    scores_in,
)
from ..data.inputs import batch_size_of
from ..isolation.copies import ModuleCopy, cache_for
from ..tensors import Batch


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


def output_shape(net: Net, get_rows: Callable[[], Data]) -> tuple[int, ...]:
    """Return the shape of the module's output for one row."""
    if shape := cache_for(net).get("output shape"):
        return shape
    batches = Batches(net, get_rows())
    with batches.cache.copies.borrow(net) as copy, torch.no_grad(), copy.protect_net():
        batches.forward(copy, *batches.split(np.arange(min(2, batches.n_rows)))[0])
    if len(shape := batches.output_shape) == 1:  # other shapes may depend on X
        batches.cache["output shape"] = shape
    return shape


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
