"""Running the passes of a batch, in the quickest way that gives the same answer.

The general path calls the module once for each pass. There are three fast paths. Tiling
repeats a few rows once for each pass, and runs them as one batch. Replaying records one
pass, and repeats only the operators that depend on a mask. Pruning also skips the
dropped units of dense layers. A fast path is used only after it has reproduced the
general path on a real row.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..._arrays.rows import iter_chunks
from ..._messages import attempt, logger
from ..._steps.block import BLOCK_VALUES
from ..._typing import Array
from ..compat import SORTING_OPERATORS, Operator, has_hooks, is_view
from ..data.batches import Batches, run_groups
from ..isolation.copies import ModuleCopy
from ..isolation.snapshots import reachable
from ..tensors import Batch, agree, list_tensors, map_tensors, name_of, new_empty
from .masks import Masks, MaskSpec, RowsNotFound, Shape, TiledMasks, Uniforms
from .operators import FirstMask, FixedDropout, UpToDropout
from .plan import DropoutPlan
from .prepared import Prepared, forwards_of
from .pruning import DenseStack, Pruner, find_dense_stack, is_whole_pass
from .replay import CannotReplay, Tape

_BATCH_VALUES = 2**22  # a small module gets larger batches, up to this many numbers
_ROWS_WORTH_PRUNING = 256
FEW_ROWS = 3
_CACHE_LINE = 16  # in float32 values; products run faster on rows in whole lines
_EFFICIENT_ROWS = 128  # with fewer, a product spends its time loading the weights
# The time of one call in Python, and of moving one number, in multiplications.
_CALL_COST, _MOVE_COST = 400_000, 8

# Operators that may reorder rows, which would mix up the passes of a tiled batch.
_REORDERING = {
    *("sort", "argsort", "topk", "nonzero", "flip", "roll", "resolve_conj"),
    *("index_select", *SORTING_OPERATORS),
}

ROW_BY_ROW = (
    "The module mixes rows in a way that hides which part of a dropout mask belongs "
    "to which row, so rows are run one at a time. The results are right, but slow. "
    "Apply dropout to tensors that have an axis for the rows."
)


def may_reorder(func: Operator, result: object) -> bool:
    return name_of(func) in _REORDERING or type(result) in (int, float)


class _MeasuringTape(Tape):
    """Also estimates what one row's pass costs, and whether rows keep their order."""

    may_reorder = False  # true if, say, the module sorts its rows by length
    n_values = largest = 1
    shared_cost = 0  # the work that needs no mask, which tiling repeats for each pass
    replay_cost = 0  # the overhead of each replay, for any number of rows

    def intercept(self, func: Operator, args: tuple, kwargs: dict) -> object:
        n_before, inputs = len(self.calls), list_tensors((args, kwargs))
        result = super().intercept(func, args, kwargs)
        self.may_reorder |= may_reorder(func, result)
        made = [t for t in list_tensors(result) if not (t.is_nested or is_view(t))]
        size = sum(tensor.numel() for tensor in made)
        weights = [t for t in inputs if isinstance(t, nn.Parameter) and t.ndim > 1]
        self.n_values += size
        self.largest = max(self.largest, size)
        if len(self.calls) > n_before:
            self.replay_cost += _CALL_COST + _MOVE_COST * sum(map(torch.numel, weights))
        else:
            fan_in = sum(weight[0].numel() for weight in weights)
            self.shared_cost += size * (_MOVE_COST + fan_in)
        return result


class RowProfile(NamedTuple):
    """The sizes, and the usable fast paths, that running one row alone reveals."""

    shapes: list[Shape]  # of its masks
    width: int  # of its output
    n_values: int  # how many numbers a pass computes
    largest: int  # the size of its largest tensor
    rows_worth_tiling: float  # up to this many rows, tiling is faster; 0 if unusable
    can_replay: bool
    can_prune: bool


class PassRunner:
    """Runs the passes of one call, on one copy. `size` is the best batch size."""

    def __init__(
        self, batches: Batches, copy: ModuleCopy, plan: DropoutPlan, uniforms: Uniforms
    ) -> None:
        self._batches, self._copy, self.caveats = batches, copy, set[str]()
        self._uniforms, self._n_passes = uniforms, uniforms.n_passes
        self._pruner = Pruner()
        self._whole_dense: DenseStack | None = None
        self._rows_first = True  # the guess to try first; see `Masks`

        # A few rows, such as one sentence of a new length, are not worth a new profile.
        shapes = batches.row_shapes()
        key = tuple(map(len, shapes)) if batches.n_rows <= FEW_ROWS else shapes
        if (name := (type(self).__name__, key)) not in plan.profiles:
            plan.profiles[name] = self._run_first_row()
        self._profile: RowProfile = plan.profiles[name]
        self.size = self._choose_size()

    def _choose_size(self) -> int:
        size, n_passes = self._batches.size, self._n_passes
        # With a batch size of 1, the module may be unable to keep several rows apart.
        if self._batches.is_sliced and size > 1:
            room = _BATCH_VALUES // self._profile.n_values
            size = max(size, room - room % _CACHE_LINE)
        most = BLOCK_VALUES / (n_passes * self._profile.width)
        efficient = min(_EFFICIENT_ROWS // n_passes, 16 * most)  # less for huge outputs
        return max(1, int(min(size, max(most, efficient))))

    @torch.inference_mode()
    def _run_first_row(self) -> RowProfile:
        """Profile the first row, and test each fast path on its second pass."""
        batch, masks = self._batches.take(np.arange(1)), Masks(self._uniforms)
        expected, shapes = self._forward(batch, masks, 1)

        def reproduces(path: str, run: Callable[[], Tensor]) -> bool:
            with attempt(path):
                if agree(run(), expected):
                    return True
                raise ValueError("It gives another output than the module.")
            return False

        def replay() -> Tensor:
            tape.finish(self._forward(batch, masks, 0, tape)[0])
            return tape.replay(partial(masks.draw, index=1))

        def prune() -> Tensor:
            if (dense := find_dense_stack(tape)) is None:
                raise ValueError("No dense layer follows the first mask.")
            (pruner := Pruner()).start(dense)
            return _prune(pruner, dense, tape, masks, 1)

        def tile() -> Tensor:
            if tape.may_reorder:
                raise ValueError("The module may reorder its rows.")
            return self._tile(batch, 1, shapes, 2)[1]

        # An extension that computes outside torch's operators is invisible to a tape.
        tape = _MeasuringTape()
        can_replay = reproduces("replaying, and so pruning and tiling", replay)
        can_prune = can_replay and reproduces("pruning", prune)
        # If Python code reads masked values, one pass could steer a whole tiled batch.
        can_tile = can_replay and reproduces("tiling", tile)
        worth = tape.replay_cost / max(tape.shared_cost, 1) if can_tile else 0
        width, n_values, largest = expected.shape[1], tape.n_values, tape.largest
        return RowProfile(
            shapes, width, n_values, largest, worth, can_replay, can_prune
        )

    @torch.inference_mode()
    def run(self, batch: Batch, rows: Array) -> Tensor:
        """Return raw outputs of shape (n_passes, n_rows, width)."""
        if self._is_worth_tiling(len(rows)):
            # A net may refuse a batch that its loader did not make. Any other error is
            # raised again below.
            with attempt("tiling"):
                logger.debug("Tiling all passes of %d rows into one batch.", len(rows))
                return self._tile(
                    batch, len(rows), self._profile.shapes, self._n_passes
                )
        size = self._batches.size
        with attempt("one batch", Exception if len(rows) > size else RowsNotFound):
            return self._run_together(batch, rows)
        if len(rows) > size:  # we enlarged the batch, and the module may not take that
            return run_groups(self.run, self._batches.take, [*iter_chunks(rows, size)])
        # Padding may be why the rows did not get the masks that they get alone.
        if len(groups := self._batches.group_by_shape(rows)) > 1:
            return run_groups(self.run, self._batches.take, groups)
        self.caveats.add(ROW_BY_ROW)
        return torch.cat([self._run_alone(row) for row in rows], dim=1)

    def _is_worth_tiling(self, n_rows: int) -> bool:
        profile, n_passes = self._profile, self._n_passes
        is_few = self._batches.n_rows < _ROWS_WORTH_PRUNING
        # With very many classes, even a long call runs a few rows at a time.
        is_wide = n_passes * profile.width > BLOCK_VALUES // _EFFICIENT_ROWS
        fits = n_rows * n_passes * profile.largest <= _BATCH_VALUES
        return (is_few or is_wide) and fits and n_rows <= profile.rows_worth_tiling

    def _tile(
        self,
        batch: Batch,
        n_rows: int,
        shapes: list[Shape],
        n_passes: int,
        tape: Tape | None = None,
    ) -> Tensor:
        def repeat(tensor: Tensor) -> Tensor:
            return (
                tensor.repeat(n_passes, *[1] * (tensor.ndim - 1))
                if tensor.ndim
                else tensor.clone()
            )

        masks = TiledMasks(self._uniforms, n_rows, shapes, n_passes)
        with tape or nullcontext():
            output = self._forward(map_tensors(repeat, batch), masks, 0)[0]
            return output.reshape(n_passes, n_rows, -1)

    @torch.inference_mode()
    def prepare(self, batch: Batch, n_rows: int, expected: Tensor) -> Prepared:
        """Record the tiled passes of a batch, for later ones of the same shape."""
        n_values = self._profile.n_values * n_rows * self._n_passes
        if not self._is_worth_tiling(n_rows) or n_values > _BATCH_VALUES // 4:
            raise CannotReplay("The passes take longer than the calls around them.")
        forwards = forwards_of(self._batches.net.module_)
        module, tape = self._copy.modules["module_"], Tape()
        # Each input needs memory of its own, or the tape could not tell them apart.
        batch, held = map_tensors(torch.clone, batch), reachable(module)
        slots = tape.add_inputs(list_tensors(batch), list_tensors(held))
        tape.finish(
            self._tile(batch, n_rows, self._profile.shapes, self._n_passes, tape)
        )
        prepared = Prepared(tape, slots, forwards)
        if not (self._copy.is_unchanged() and agree(prepared(batch), expected)):
            raise CannotReplay("It gives another output than the module.")
        return prepared

    def _run_alone(self, row: int) -> Tensor:
        return self._run_all(self._batches.take(np.array([row])), Masks(self._uniforms))

    def _run_together(self, batch: Batch, rows: Array) -> Tensor:
        """Run a batch at once, if that gives each row the masks that it gets alone."""
        alone: dict[int, Tensor] = {}

        def is_as_alone(position: int) -> bool:
            if position not in alone:
                alone[position] = self._run_alone(rows[position])[:, 0]
            return agree(outputs[:, position], alone[position])

        for rows_first in (self._rows_first, not self._rows_first):
            masks = Masks(self._uniforms, len(rows), self._profile.shapes, rows_first)
            outputs = self._run_all(batch, masks)
            # A wrong guess at the layout may suit the first or last row, but not row 1.
            if not masks.guessed or all(map(is_as_alone, {0, 1, len(rows) - 1})):
                self._rows_first = rows_first
                return outputs
        raise RowsNotFound

    def _run_all(self, batch: Batch, masks: Masks) -> Tensor:
        if self._profile.can_replay:
            with attempt("replaying", CannotReplay):
                return self._stack(self._fast_passes(batch, masks))
        logger.debug("Calling the module once for each pass.")
        indices = range(self._n_passes)
        return self._stack(self._forward(batch, masks, i)[0] for i in indices)

    def _fast_passes(self, batch: Batch, masks: Masks) -> Iterator[Tensor]:
        if dense := self._resume_dense(batch, masks):
            self._pruner.start(dense)
            for index in range(self._n_passes):
                yield self._pruner.run(index, partial(masks.draw, index=index))
            return
        tape = Tape()
        output = self._forward(batch, masks, 0, tape)[0]
        tape.finish(output)
        yield output
        prunes = self._profile.can_prune and self._batches.n_rows >= _ROWS_WORTH_PRUNING
        dense = find_dense_stack(tape) if prunes else None
        logger.debug("%s the passes.", "Replaying" if dense is None else "Pruning")
        if dense is not None:
            self._pruner.start(dense)
            layers = self._copy.layers()
            if is_whole_pass(dense, tape) and not any(map(has_hooks, layers)):
                self._whole_dense = dense
        for index in range(1, self._n_passes):
            if dense is None:
                yield tape.replay(partial(masks.draw, index=index))
            else:
                yield _prune(self._pruner, dense, tape, masks, index)

    def _resume_dense(self, batch: Batch, masks: Masks) -> DenseStack | None:
        """Run only up to the first mask, if all that follows is known dense layers."""
        dense = self._whole_dense
        if dense is None or len(dense.first_input) != masks.n_rows:
            return None
        try:
            with self._copy.protect_net(), UpToDropout(partial(masks.draw, index=0)):
                self._batches.forward(self._copy, batch, masks.n_rows)
        except FirstMask as reached:
            if (given := reached.args[0]).shape == dense.first_input.shape:
                return dense._replace(first_input=given)
        return None

    def _stack(self, outputs: Iterator[Tensor]) -> Tensor:
        """Copy each output before the next pass can overwrite it."""
        for index, output in enumerate(outputs):
            if index == 0:
                n_rows, width = output.shape
                # NumPy reduces over few classes quickly only if rows are innermost.
                if width < n_rows:
                    stack = output.new_empty(self._n_passes, width, n_rows).mT
                else:
                    stack = new_empty(output, (self._n_passes, n_rows, width))
            stack[index] = output
        return stack

    def _forward(
        self, batch: Batch, masks: Masks, index: int, tape: Tape | None = None
    ) -> tuple[Tensor, list[Shape]]:
        """Call the module for one pass, and return the shapes of its masks too."""

        def draw(spec: MaskSpec) -> Tensor:
            mask = masks.draw(spec, index)
            # A cached mask shares its memory with other passes and draws.
            return mask if tape is None else tape.add_mask(spec, mask.clone())

        clone = not isinstance(masks, TiledMasks)  # tiling has made new tensors
        mode = FixedDropout(draw)
        with self._copy.protect_net(), tape or nullcontext(), mode:
            output = self._batches.forward(self._copy, batch, masks.n_rows, clone)
        self._copy.has_run = True
        if masks.n_rows > 1 and len(mode.shapes) != len(masks.alone):
            raise RowsNotFound
        return output, mode.shapes


def _prune(
    pruner: Pruner, dense: DenseStack, tape: Tape, masks: Masks, index: int
) -> Tensor:
    """Run a pass through the pruned layers, and replay whatever follows."""
    draw = partial(masks.draw, index=index)
    (slot,) = tape.calls[dense.n_calls - 1].outputs
    output = pruner.run(index, draw)
    if slot is tape.result and dense.n_calls == len(tape.calls):
        return output
    return tape.replay(draw, dense.n_calls, {slot: output.contiguous()})
