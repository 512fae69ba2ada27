"""Giving a net its rows for prediction: every row, once, in order."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate
from torch.utils.data import DataLoader

from ..._arrays.answers import Task, is_multilabel
from ..._arrays.containers import is_dataset
from ..._arrays.datasets import as_pair, collate_of
from ..._arrays.rows import count_rows, iter_chunks, take_rows
from ..._messages import logger
from ..._steps.block import BLOCK_VALUES
from ..._typing import Array, Data, Net
from ..built_in_net import BuiltInNet
from ..isolation.copies import ModuleCopy, cache_for, shallow_copy
from ..tensors import ARRAYS, Batch, agree, list_tensors, map_tensors, with_tensors
from .inputs import (
    STRINGS_REMEDY,
    as_arguments,
    as_arrays,
    batch_size_of,
    cast_batch,
    cast_whole,
    find_dtypes,
    has_stock_collation,
    has_stock_loading,
    keeps_order,
    overrides,
)

_CHANGES_ROWS = ("shuffle", "sampler", "batch_sampler", "drop_last")
_WORKERS = (
    "num_workers",
    "persistent_workers",
    "prefetch_factor",
    "multiprocessing_context",
    "timeout",
)
_PICK = "To pick the scores out of another kind of output, use from_torch's `select`."

# Maps a batch and its rows' positions to outputs of shape (..., n_rows, width).
Run = Callable[[Batch, Array], Tensor]


def scores_in(output: object) -> Tensor:
    if not isinstance(output, Tensor):
        output = getattr(output, "logits", output)
        output = output.get("logits", output) if isinstance(output, Mapping) else output
    if isinstance(output, tuple):
        output = output[0]
    if not isinstance(output, Tensor):
        keys = f" with the keys {list(output)}" if isinstance(output, Mapping) else ""
        raise TypeError(
            f"The module returned a {type(output).__name__}{keys}. It must return "
            "scores, a tuple that starts with them, or something with `logits`. "
            + _PICK
        )
    return output


def _count_losses(returned: object, inputs: Batch, n_rows: int) -> int:
    """Count the losses returned before the scores. Raise if there is only a loss."""
    first = scores_in(returned)
    rest = returned[1:] if isinstance(returned, tuple) else ()
    has_labels = isinstance(inputs, Mapping) and {"labels", "label"} & inputs.keys()
    is_loss = first.numel() == 1 < n_rows or (has_labels and first.ndim == 0)
    if is_loss and rest:
        return 1 + _count_losses(rest, inputs, n_rows)
    # A vector before a table is ambiguous: it may hold logits, or each row's loss.
    ranks = [tensor.ndim for tensor in list_tensors([first, rest[:1]])]
    if is_loss or (has_labels and ranks == [1, 2]):
        raise ValueError(
            "What the module returns in place of its scores may be a loss. Leave any "
            f"labels out of X, or return (n_rows, n_classes) first. {_PICK}"
        )
    return 0


def as_table(output: Tensor, n_rows: int) -> Tensor:
    if output.ndim < 2 and n_rows in (1, output.numel()):
        return output.reshape(n_rows, -1)  # one logit a row, or one squeezed row
    if output.ndim < 2 or len(output) != n_rows:
        raise ValueError(
            f"The module returned shape {tuple(output.shape)} for {n_rows} rows. It "
            f"must return (n_rows, n_classes), or (n_rows,) for two classes. {_PICK}"
        )
    return output if output.ndim == 2 else output.flatten(1)


def mask_in(inputs: Batch, shape: tuple[int, ...]) -> Tensor | None:
    """Return where the batch's `attention_mask` is not 0, if its rows have `shape`."""
    mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
    if isinstance(mask, Tensor) and "input_values" in inputs and len(shape) == 1:
        # Audio has a mask for its samples. A frame counts if its last one does.
        mask = mask[
            :,
            torch.arange(1, shape[0] + 1, device="cpu") * mask.shape[1] // shape[0] - 1,
        ]
    return mask != 0 if isinstance(mask, Tensor) and mask.shape[1:] == shape else None


def as_answers(
    table: Tensor, shape: tuple[int, ...], inputs: Batch, task: Task | None
) -> tuple[Tensor, Tensor | None]:
    """Undo `as_table`, put the classes last, and find the attention mask.

    `shape` is that of one row's output. The output of every net with many answers
    passes through here.
    """
    if task is None:
        if len(shape) > 1:
            raise ValueError(
                f"The module returned shape {shape} for each row, but earlier gave "
                f"one answer a row. {_PICK}"
            )
        return table, None
    values, n_leading = table.unflatten(-1, shape), table.ndim - 1
    if task.class_axis is None:
        values = values[..., None]
    elif task.class_axis == 1:
        if task.size is not None:  # as transformers does for its loss
            flat, size = (
                values.flatten(0, n_leading - 1),
                task.size or image_size(inputs),
            )
            flat = interpolate(flat, size, mode="bilinear", align_corners=False)
            values = flat.unflatten(0, (*values.shape[: n_leading - 1], -1))
        values = values.movedim(n_leading, -1)
    if is_multilabel(task):
        return values, None
    answers = values.shape[n_leading:-1]
    is_seen = mask_in(inputs, answers)
    # With several labels for each token, the mask lacks their axis.
    if is_seen is None and task.class_axis is None and len(answers) == 2:
        for axis in [1] if task.label_axis == 1 else [2, 1]:
            if (found := mask_in(inputs, (answers[2 - axis],))) is not None:
                return values, found.unsqueeze(axis).expand(-1, *answers)
    return values, is_seen


def image_size(inputs: Batch) -> tuple[int, ...]:
    return next((tuple(x.shape[2:]) for x in list_tensors(inputs) if x.ndim == 4), ())


def ordered_net(net: Net, size: int, X: Data) -> Net:
    """Return a copy of the net that loads every row in order, in batches of `size`."""
    other = shallow_copy(net, iterator_valid__batch_size=size)
    for option in _CHANGES_ROWS + (_WORKERS if count_rows(X) <= size else ()):
        vars(other).pop(f"iterator_valid__{option}", None)
    if (collate := collate_of(X)) is not None:
        vars(other)["iterator_valid__collate_fn"] = collate
    if net.iterator_valid is DataLoader:  # keep the loader off the global generator
        vars(other)["iterator_valid__generator"] = torch.Generator()
    return other


def cast_for(net: Net, X: Data) -> Data:
    """Cast all of X to the dtypes that a trained net's own methods need."""
    if isinstance(net, BuiltInNet):
        return X
    return cast_whole(net, X, lambda inputs: _try_batch(net, (inputs, None)))


def _try_batch(net: Net, batch: Batch) -> object:
    with cache_for(net).copies.borrow(net) as copy, torch.no_grad(), copy.protect_net():
        return copy.as_net(net).evaluation_step(map_tensors(torch.clone, batch))


class Batches:
    """The rows of X as batches for a net, cast to the dtypes that it needs.

    If X is arrays and the net does not customise its loading, the arrays are sliced
    directly, which is many times faster. Anything else goes through the net's
    `get_dataset` and `get_iterator`.
    """

    output_shape: tuple[int, ...] = ()  # of one row; known after the first batch
    _inputs: Batch = None  # of the batch that `map` has last run

    def __init__(self, net: Net, X: Data) -> None:
        self.net, self.cache, self.size = net, cache_for(net), batch_size_of(net)
        if isinstance(net, BuiltInNet) and not is_dataset(X):
            is_stock = has_stock_collation(net) and not overrides(
                net, "get_dataset", "get_iterator", base=BuiltInNet
            )
            X = net._as_floats(X) if is_stock else X
        else:
            X, is_stock = as_arrays(net, X), has_stock_loading(net)
        entries = X.values() if isinstance(X, dict) else [X]
        # An `evaluation_step` of the net's own may read the batch's y.
        is_stock = is_stock and not overrides(net, "evaluation_step")
        self.is_sliced = is_stock and all(isinstance(e, ARRAYS) for e in entries)
        reason = "X is not arrays" if is_stock else "the net reads batches its own way"
        logger.debug("Slicing X." if self.is_sliced else f"Using the loader: {reason}.")
        self._X, self.n_rows, self._n_losses = X, count_rows(X), 0

    def forward(
        self, copy: ModuleCopy, batch: Batch, n_rows: int, clone: bool = True
    ) -> Tensor:
        """Return the module's scores for a batch, with shape (n_rows, width)."""
        if clone:  # in-place layers may overwrite it
            batch = map_tensors(torch.clone, batch)
        scores = self.scores(copy.as_net(self.net), batch)
        table = as_table(scores, n_rows)
        self.output_shape = tuple((scores if scores.ndim > 2 else table).shape[1:])
        return table

    def answers(self, table: Tensor, task: Task | None) -> tuple[Tensor, dict]:
        """Put the classes last in `map`'s latest output, and return any mask too."""
        values, mask = as_answers(table, self.output_shape, self._inputs, task)
        return values, {} if mask is None else {"mask": mask.cpu().numpy}

    def scores(self, net: Net, batch: Batch, training: bool = False) -> Tensor:
        """Run a copy of the net, and skip any losses that it returns first."""
        returned = net.evaluation_step(batch, training=training)
        return scores_in(returned[n:] if (n := self._n_losses) else returned)

    def take(self, rows: Array) -> Batch:
        """Return one batch of these rows, which are known to fit in one."""
        return self._cast(next(self._load(take_rows(self._X, rows), len(rows)))[1])

    @property
    def form(self) -> tuple:
        """The names, shapes and dtypes of X's arrays, if X `is_sliced`."""
        named: Any = self._X.items() if isinstance(self._X, dict) else [(None, self._X)]
        return tuple([(name, array.shape, array.dtype) for name, array in named])

    def whole(self, output_shape: tuple[int, ...]) -> Batch:
        """Return all of such an X as one batch, to run without `map` and `forward`."""
        self._inputs, self.output_shape = with_tensors(self._X), output_shape
        return self._cast((self._inputs, None))

    def split(self, rows: Array) -> list[tuple[Batch, int]]:
        """Return any rows as the net would batch them, each batch with its size."""
        loaded = self._load(take_rows(self._X, rows), min(self.size, len(rows)))
        return [(self._cast(batch), n_rows) for n_rows, batch in loaded]

    def row_shapes(self) -> tuple[tuple[int, ...], ...]:
        """Return the shapes of the first row's inputs."""
        if self.is_sliced:
            return tuple(shape[1:] for shape in _shapes(self._X))
        return _shapes(self.take(np.arange(1))[0])

    def map(self, run: Run, size: int) -> Iterator[Tensor]:
        """Run each batch, such that no row's output depends on how it was padded."""
        start = 0
        if "growth" not in self.cache:
            self.cache["growth"] = 0
            self.take(np.arange(1))
        # "growth" is the ratio of output to input size. Limit the batch if outputs are
        # large, as with a class for each pixel.
        if growth := self.cache["growth"]:
            n_values = growth * max(map(math.prod, self.row_shapes()), default=1)
            size = max(1, min(size, int(2 * BLOCK_VALUES / n_values)))
        for n_rows, batch in self._load(self._X, size):
            rows, self._inputs = np.arange(start, start + n_rows), batch[0]
            groups, start = self.group_by_shape(rows), start + n_rows
            if len(groups) == 1 or not growth:
                yield self._run_unpadded(run, batch, rows, groups)
                continue
            for row in rows[:, None]:  # each has positions of its own, and no padding
                self._inputs = (alone := self.take(row))[0]
                yield run(alone, row)
        if start != self.n_rows:
            raise ValueError("The net's iterator_valid must yield every row, once.")

    def _run_unpadded(
        self, run: Run, batch: Batch, rows: Array, groups: list[Array]
    ) -> Tensor:
        if len(groups) == 1:
            return run(self._cast(batch), rows)
        if "padding matters" not in self.cache:
            outputs, smallest = run(self._cast(batch), rows), groups[0][:1]
            alone = run(self.take(smallest), smallest)
            if agree(outputs[..., smallest - rows[0], :], alone):
                return outputs
            self.cache["padding matters"] = True
        return run_groups(run, self.take, groups)

    def _cast(self, batch: Batch) -> Batch:
        if isinstance(self.net, BuiltInNet):  # its module casts
            return batch
        inputs, *rest = batch
        names = tuple(inputs) if isinstance(inputs, Mapping) else ()
        key = "dtypes", names, *[tensor.dtype for tensor in list_tensors(inputs)]
        dtypes, self._n_losses = self.cache.get(key) or self._try_rows(key)
        return cast_batch(inputs, dtypes), *rest

    def _try_rows(self, key: Hashable) -> tuple[list[torch.dtype], int]:
        """Find the dtypes that the module takes, and count the losses it returns."""
        few = take_rows(self._X, slice(size := min(2, self.size, self.n_rows)))
        n_rows, (inputs, *rest) = next(self._load(few, size))
        returned = []

        def run(tried: Batch) -> None:
            returned.append(_try_batch(self.net, (tried, *rest)))

        dtypes = find_dtypes(self.net, inputs, run)
        if not returned:
            if list_tensors(inputs, str):
                raise ValueError(f"The module cannot take strings. {STRINGS_REMEDY}")
            return dtypes, 0
        if scores_in(returned[0]).numel() == 1 == n_rows < self.size:
            with suppress(Exception):  # with one row, a loss looks like a logit
                twice = take_rows(few, np.zeros(2, int))
                count, (inputs, *rest) = next(self._load(twice, 2))
                run(cast_batch(inputs, dtypes))
                n_rows = count
        n_losses = _count_losses(last := returned[-1], inputs, n_rows)
        scores = scores_in(cast(tuple, last)[n_losses:] if n_losses else last)
        largest = max((x.numel() for x in list_tensors(inputs)), default=1)
        # An image's logits may yet be enlarged to the size of the input.
        least = scores.shape[1] / 3 if scores.ndim == 4 and image_size(inputs) else 0
        self.cache["growth"] = max(scores.numel() / largest, least) * (scores.ndim > 2)
        self.cache[key] = dtypes, n_losses
        return self.cache[key]

    def _load(self, X: Data, size: int) -> Iterator[tuple[int, Batch]]:
        """Yield each batch with its number of rows."""
        n_rows = count_rows(X)
        if self.is_sliced:
            for chunk in iter_chunks(X, size):
                yield count_rows(chunk), (with_tensors(chunk), None)
            return
        net = ordered_net(self.net, size, X)
        has_own_size = overrides(self.net, "get_iterator")
        loader = map(as_pair, net.get_iterator(net.get_dataset(X), training=False))
        for batch in loader:
            count = min(size, n_rows)
            if has_own_size and getattr(batch[1], "ndim", 0) > 0:
                count = len(batch[1])
            n_rows -= count
            # End the loader now, as the caller may stop at the last batch. One that
            # accelerate has prepared would then go on cutting outputs to that size.
            if n_rows <= 0 and next(loader, None) is not None:
                raise ValueError("The net's iterator_valid must yield every row, once.")
            yield count, (with_tensors(as_arguments(self.net, batch[0])), *batch[1:])

    @property
    def may_pad(self) -> bool:
        """Whether code of the user's own makes the batches."""
        return not self.is_sliced and (
            not has_stock_collation(self.net)
            or collate_of(self._X) is not None
            or overrides(self.net, "get_iterator")
        )

    def group_by_shape(self, rows: Array) -> list[Array]:
        """Group the rows that need no padding to share a batch, the smallest first."""
        if len(rows) == 1 or not self.may_pad:
            return [rows]
        dataset = self.net.get_dataset(take_rows(self._X, rows))
        items = [dataset[position] for position in range(len(rows))]
        collate = collate_of(self._X) or getattr(
            self.net, "iterator_valid__collate_fn", None
        )
        if collate and not keeps_order(collate, items):
            self.cache["padding matters"] = True
            return list(rows[:, None])
        groups: dict[Any, list[int]] = {}
        for item, row in zip(items, rows, strict=True):
            shapes = _shapes(as_pair(item)[0])
            shapes = shapes or _shapes(self.take(np.array([row]))[0])
            groups.setdefault(shapes, []).append(row)
        by_size = sorted(groups, key=lambda shapes: sum(map(np.prod, shapes)))
        return [np.array(groups[shapes]) for shapes in by_size]


def run_groups(run: Run, take: Callable[[Array], Batch], groups: list[Array]) -> Tensor:
    """Run each group of rows as a batch, and put the rows back in order."""
    parts = [run(take(group), group) for group in groups]
    return torch.cat(parts, dim=-2)[..., np.argsort(np.concatenate(groups)), :]


def _shapes(inputs: Batch) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(array.shape) for array in list_tensors(inputs, ARRAYS))


class MethodBatches(Batches):
    """Plain chunks of X, for a net that we must call through its own method."""

    def __init__(self, net: Net, X: Data, method: str) -> None:
        self.net, self.cache, self.size = net, cache_for(net), batch_size_of(net)
        self._X, self.n_rows, self._method = cast_for(net, X), count_rows(X), method
        self.is_sliced = False

    def forward(
        self, copy: ModuleCopy, batch: Batch, n_rows: int, clone: bool = True
    ) -> Tensor:
        net = ordered_net(copy.as_net(self.net), n_rows, batch[0])
        return as_table(with_tensors(getattr(net, self._method)(batch[0])), n_rows)

    def group_by_shape(self, rows: Array) -> list[Array]:
        return [rows]

    def _cast(self, batch: Batch) -> Batch:
        return batch

    def _load(self, X: Data, size: int) -> Iterator[tuple[int, Batch]]:
        for rows in iter_chunks(np.arange(count_rows(X)), size):
            # Copy the rows: the net could overwrite a slice, which is a view of X.
            yield len(rows), (take_rows(X, rows), None)
