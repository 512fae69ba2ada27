"""Running the passes of a batch, in the quickest way that gives the same answer.

The general path calls the module once for each pass. There are three fast paths. Tiling
repeats a few rows once for each pass, and runs them as one batch. Replaying records one
pass, and repeats only the operators that depend on a mask. Pruning also skips the
dropped units of dense layers. A fast path is used only after it has reproduced the
general path on a real row. Where that is safe, `Prepared` keeps the operators of tiled
passes, or of the layers before the first mask, for later rows.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from ..._arrays.rows import iter_chunks
from ..._messages import attempt, logger
from ..._steps.block import BLOCK_VALUES
from ..._typing import Array
from ..compat import has_hooks
from ..data.batches import Batches, run_groups
from ..data.inputs import has_default_batch_size
from ..isolation.copies import ModuleCopy
from ..tensors import Batch, agree, map_tensors, new_empty
from .masks import Masks, MaskSpec, RowsNotFound, Shape, TiledMasks, Uniforms
from .operators import FirstMask, FixedDropout, UpToDropout
from .plan import DropoutPlan
from .prepared import Prepared, calls_only_its_module
from .profiles import MeasuringTape, RowProfile
from .pruning import DenseStack, Pruner, find_dense_stack, is_whole_pass
from .replay import CannotReplay, Tape

_BATCH_VALUES = 2**22  # a small module gets larger batches, up to this many numbers
_ROWS_WORTH_PRUNING, _HEAD_ROWS = 256, 1024
_FEW_ROWS = 3
_FEWEST_PARTS = 8  # with fewer, splitting a batch costs more than it saves
_CACHED_VALUES = 2**19  # larger activations leave the cache, and cause page faults
_CACHE_LINE = 16  # in float32 values; products run faster on rows in whole lines
_EFFICIENT_ROWS = 128  # with fewer, a product spends its time loading the weights

ROW_BY_ROW = (
    "The module mixes rows in a way that hides which part of a dropout mask belongs "
    "to which row, so rows are run one at a time. The results are right, but slow. "
    "Apply dropout to tensors that have an axis for the rows."
)


class PassRunner:
    """Runs the passes of one call, on one copy. `size` is the best batch size."""

    def __init__(
        self, batches: Batches, copy: ModuleCopy, plan: DropoutPlan, uniforms: Uniforms
    ) -> None:
        self._batches, self._copy, self.caveats = batches, copy, set[str]()
        self._uniforms, self._n_passes = uniforms, uniforms.n_passes
        self._pruner = Pruner()
        self._whole_dense: tuple[DenseStack, Masks] | None = None
        self._known = plan.profiles
        self._body_rows = 0  # if set, the most rows to run up to the first mask at once
        self._rows_first = True  # the guess to try first; see `Masks`

        # A few rows, such as one sentence of a new length, are not worth a new profile.
        shapes = batches.row_shapes()
        key = tuple(map(len, shapes)) if batches.n_rows <= _FEW_ROWS else shapes
        if (name := (type(self).__name__, key)) not in plan.profiles:
            plan.profiles[name] = self._run_first_row()
        self._profile: RowProfile = plan.profiles[name]
        self.size = self._choose_size()

    def _choose_size(self) -> int:
        size, n_passes, profile = self._batches.size, self._n_passes, self._profile
        # The module gets no more rows than the user has set. With a batch size of 1,
        # it may even be unable to keep several apart.
        if self._batches.is_sliced and has_default_batch_size(self._batches.net):
            room = _BATCH_VALUES // profile.n_values
            size = max(size, room - room % _CACHE_LINE)
        # Dense layers after the first mask do best on many rows, whatever came before.
        body_rows = min(size, profile.body_rows) if self._batches.is_sliced else 0
        if self._prunes and 1 < body_rows <= self._batches.n_rows / _FEWEST_PARTS:
            self._body_rows = body_rows
            widest = max(map(math.prod, [*profile.shapes, *self._batches.row_shapes()]))
            size = max(size, min(_HEAD_ROWS, _BATCH_VALUES // 4 // widest))
        most = BLOCK_VALUES / (n_passes * profile.width)
        # A product needs some rows to be efficient, unless its output is huge.
        efficient = (
            min(24, 8 * most)
            if self._prunes
            else min(_EFFICIENT_ROWS // n_passes, 16 * most)
        )
        return max(1, int(min(size, max(most, efficient))))

    @property
    def _prunes(self) -> bool:
        return self._profile.can_prune and self._batches.n_rows >= _ROWS_WORTH_PRUNING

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
        tape = MeasuringTape()
        can_replay = reproduces("replaying, and so pruning and tiling", replay)
        can_prune = can_replay and reproduces("pruning", prune)
        # If Python code reads masked values, one pass could steer a whole tiled batch.
        can_tile = can_replay and reproduces("tiling", tile)
        worth = tape.replay_cost / max(tape.shared_cost, 1) if can_tile else 0
        width, n_values, largest = expected.shape[1], tape.n_values, tape.largest
        dense = find_dense_stack(tape) if can_prune else None
        body_rows = 0
        if dense and self._is_whole(dense, tape) and expected.is_cpu:
            # Loading the weights must not take longer than the work that they do.
            body_rows = max(
                _CACHED_VALUES // largest, 4 * tape.n_weights // n_values, 2
            )
        return RowProfile(
            shapes, width, n_values, largest, worth, can_replay, can_prune, body_rows
        )

    def _is_whole(self, dense: DenseStack, tape: Tape) -> bool:
        return is_whole_pass(dense, tape) and not any(
            map(has_hooks, self._copy.layers())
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
        is_wide &= not self._prunes
        return (is_few or is_wide) and fits and n_rows <= profile.rows_worth_tiling

    def _tile(
        self, batch: Batch, n_rows: int, shapes: list[Shape], n_passes: int
    ) -> Tensor:
        def repeat(tensor: Tensor) -> Tensor:
            return torch.cat([tensor] * n_passes) if tensor.ndim else tensor.clone()

        tiled = map_tensors(repeat, batch)
        masks = TiledMasks(self._uniforms, n_rows, shapes, n_passes)
        return self._forward(tiled, masks, 0)[0].reshape(n_passes, n_rows, -1)

    @torch.inference_mode()
    def prepare(self, batch: Batch, other: Batch, n_rows: int) -> Prepared:
        """Record the tiled passes of a batch, for later ones of the same shape."""
        n_values = self._profile.n_values * n_rows * self._n_passes
        if not self._is_worth_tiling(n_rows) or n_values > _BATCH_VALUES // 4:
            raise CannotReplay("The passes take longer than the calls around them.")
        form = n_rows, self._profile.shapes, self._n_passes
        return Prepared(
            self._batches.net, self._copy, lambda b: self._tile(b, *form), batch, other
        )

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
        is_split = 0 < self._body_rows < masks.n_rows
        if is_split and self._whole_dense is None:
            few = Masks(self._uniforms, self._body_rows, masks.alone)
            self._first_pass(map_tensors(lambda x: x[: few.n_rows], batch), few)
        if resumed := self._resume_dense(batch, masks.n_rows):
            self._pruner.start(resumed[0])
            for index in range(self._n_passes):
                yield self._pruner.run(index, partial(resumed[1].draw, index=index))
            return
        if is_split and masks.n_rows > self._batches.size:
            raise RowsNotFound  # these rows were too many for the whole module
        tape, output, dense = self._first_pass(batch, masks)
        yield output
        logger.debug("%s the passes.", "Replaying" if dense is None else "Pruning")
        if dense is not None:
            self._pruner.start(dense)
        for index in range(1, self._n_passes):
            if dense is None:
                yield tape.replay(partial(masks.draw, index=index))
            else:
                yield _prune(self._pruner, dense, tape, masks, index)

    def _first_pass(
        self, batch: Batch, masks: Masks
    ) -> tuple[Tape, Tensor, DenseStack | None]:
        """Run the first pass, and find any dense layers that follow its first mask."""
        tape = Tape()
        tape.finish(output := self._forward(batch, masks, 0, tape)[0])
        dense = find_dense_stack(tape) if self._prunes else None
        if dense is not None and self._is_whole(dense, tape) and not masks.guessed:
            logger.debug("Pruning all passes of the later rows.")
            self._whole_dense = dense, masks
        return tape, output, dense

    def _resume_dense(
        self, batch: Batch, n_rows: int
    ) -> tuple[DenseStack, Masks] | None:
        """Run only up to the first mask, if all that follows is known dense layers.

        That is known for one number of rows, so any more are run in parts of that size.
        """
        if self._whole_dense is None:
            return None
        (dense, masks), parts = self._whole_dense, []
        if (size := masks.n_rows) != n_rows and not (self._body_rows and size < n_rows):
            return None
        body = self._body_for(dense, masks, batch, n_rows)
        for start in range(0, n_rows, size):
            rows = slice(first := min(start, n_rows - size), first + size)
            part = batch if size == n_rows else map_tensors(itemgetter(rows), batch)
            try:
                parts.append(body(map_tensors(torch.clone, part))[start - first :])
            except CannotReplay:
                return None
        whole = torch.cat(parts) if len(parts) > 1 else parts[0]
        return dense._replace(first_input=whole), masks

    def _body_for(
        self, dense: DenseStack, masks: Masks, batch: Batch, n_rows: int
    ) -> Callable[[Batch], Tensor]:
        """Return what runs a part up to the first mask: a recording, if it is safe."""
        body, size = partial(self._run_body, dense, masks), masks.n_rows
        if not (self._body_rows and calls_only_its_module(self._batches.net)):
            return body
        names = [(name, dtype) for name, _, dtype in self._batches.form]
        key = "body", size, *names, *self._batches.row_shapes()
        if key not in self._known and n_rows >= _FEWEST_PARTS * size:
            self._known[key], ends = None, (slice(size), slice(-size, None))
            parts = (map_tensors(itemgetter(rows), batch) for rows in ends)
            with attempt("recording the layers before the first mask"):
                self._known[key] = Prepared(self._batches.net, self._copy, body, *parts)
        known = self._known.get(key)
        return known if known and known.is_current() else body

    def _run_body(self, dense: DenseStack, masks: Masks, batch: Batch) -> Tensor:
        """Return what the first dropout receives. The batch may be overwritten."""
        try:
            with self._copy.protect_net(), UpToDropout(partial(masks.draw, index=0)):
                self._batches.forward(self._copy, batch, masks.n_rows, clone=False)
        except FirstMask as reached:
            if reached.args[0].shape == dense.first_input.shape:
                return reached.args[0]
        raise CannotReplay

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
