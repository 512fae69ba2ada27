"""Running the passes of MC dropout.

The general path calls the module once for each pass. The fast paths of `replay` and
`pruning` are taken where they have reproduced it, and only while they can.
"""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._arrays.blocks import BLOCK_VALUES
from ..._typing import Array, Data, Net
from ..batches import Batches, OwnBatches
from ..reading import to_logits
from ..tensors import Batch, agree
from ..twins import Twin
from .masks import Masks, RowsNotFound, Shape, Site, Uniforms
from .operators import FixedDropout
from .plan import Plan, make_plan
from .pruning import Chain, Pruner, find_chain
from .replay import CannotReplay, Tape

_BATCH_VALUES = 2**22  # a small module gets larger batches, up to this many numbers
_ROWS_WORTH_PRUNING = 256
_CACHE_LINE = 16  # in float32 values; products run faster on rows in whole lines

_ROW_BY_ROW = (
    "The module mixes rows in a way that hides which part of a dropout mask is whose, "
    "so rows are run one at a time. The results are right, but slow. Apply dropout to "
    "tensors that have an axis for the rows."
)


class Passes:
    """The sampled networks of one net and one seed.

    Attributes
    ----------
    caveats : set of str
        What the user should know about the passes that have run.
    """

    def __init__(
        self, net: Net, output: str, source: str, seed: int, n_passes: int
    ) -> None:
        self._net, self._source = net, source
        self._output = output if source == "module" else source.removeprefix("predict_")
        self._uniforms = Uniforms(seed, n_passes)
        self.caveats: set[str] = set()

    def iter_logits(self, X: Data) -> Iterator[Array]:
        """Yield logits of shape (n_passes, n_rows, width), a batch at a time."""
        net, source = self._net, self._source
        batches = Batches(net, X) if source == "module" else OwnBatches(net, X, source)
        plan = batches.kept.get(("passes", source), partial(_plan, batches))
        self.caveats.update(plan.caveats)
        with plan.twins.borrow(net) as twin:
            runner = _Runner(batches, twin, self._uniforms, self.caveats)
            for outputs in batches.map(runner.run, runner.size):
                yield to_logits(outputs, self._output)


def _plan(batches: Batches | OwnBatches) -> Plan:
    rows = np.arange(min(2, batches.n_rows))
    batch = batches.take(rows)
    forward = partial(batches.forward, batch=batch, n_rows=len(rows))
    return make_plan(batches.net, batches.kept.twins, forward)


class _Row(NamedTuple):
    """What running one row alone shows."""

    shapes: list[Shape]  # of its masks
    width: int  # of its output
    n_values: int  # that a pass computes
    can_replay: bool
    can_prune: bool


class _Runner:
    """Runs the passes of one call's batches on one twin."""

    def __init__(
        self,
        batches: Batches | OwnBatches,
        twin: Twin,
        uniforms: Uniforms,
        caveats: set[str],
    ) -> None:
        self._batches, self._twin, self._caveats = batches, twin, caveats
        self._uniforms, self._n_passes = uniforms, uniforms.n_passes
        self._pruner = Pruner()
        self._rows_first = True  # which way of folding rows to try first
        self._row = row = self._probe()
        size = batches.size
        if batches.is_sliced:
            room = _BATCH_VALUES // max(row.n_values, 1)
            size = max(size, room - room % _CACHE_LINE)
        self.size = max(1, min(size, BLOCK_VALUES // (self._n_passes * row.width)))

    @torch.inference_mode()
    def _probe(self) -> _Row:
        """Run the first row, and see which fast paths give its second pass."""
        batch, masks = self._batches.take(np.arange(1)), Masks(self._uniforms)
        with self._twin.guard():
            expected, shapes = self._forward(batch, masks, 1)
        self._twin.has_run = True
        tape, draw = Tape(), partial(masks.draw, index=1)
        can_replay = can_prune = False
        # An extension that computes outside torch's operators is invisible to a tape.
        with suppress(CannotReplay):
            tape.finish(self._forward(batch, masks, 0, tape)[0])
            can_replay = agree(tape.replay(draw), expected)
            is_worthwhile = can_replay and self._batches.n_rows >= _ROWS_WORTH_PRUNING
            if is_worthwhile and (chain := find_chain(tape)):
                (pruner := Pruner()).start(chain)
                can_prune = agree(_prune(pruner, chain, tape, masks, 1), expected, 1e-4)
        return _Row(shapes, expected.shape[1], tape.n_values, can_replay, can_prune)

    @torch.inference_mode()
    def run(self, batch: Batch, rows: Array) -> Tensor:
        """Return raw outputs of shape (n_passes, n_rows, width)."""
        with suppress(RowsNotFound):
            return self._run_together(batch, rows)
        self._caveats.add(_ROW_BY_ROW)
        return torch.cat([self._run_alone(row) for row in rows], dim=1)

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
            masks = Masks(self._uniforms, len(rows), self._row.shapes, rows_first)
            outputs = self._run_all(batch, masks)
            # A wrong guess can suit the first or the last row, but not two neighbours.
            if not masks.guessed or all(map(is_as_alone, {0, 1, len(rows) - 1})):
                self._rows_first = rows_first
                return outputs
        raise RowsNotFound

    def _run_all(self, batch: Batch, masks: Masks) -> Tensor:
        if self._row.can_replay:
            with suppress(CannotReplay):
                return self._stack(self._fast_passes(batch, masks))
        indices = range(self._n_passes)
        return self._stack(self._forward(batch, masks, i)[0] for i in indices)

    def _fast_passes(self, batch: Batch, masks: Masks) -> Iterator[Tensor]:
        tape = Tape()
        output = self._forward(batch, masks, 0, tape)[0]
        tape.finish(output)
        yield output
        if chain := find_chain(tape) if self._row.can_prune else None:
            self._pruner.start(chain)
        for index in range(1, self._n_passes):
            if chain is None:
                yield tape.replay(partial(masks.draw, index=index))
            else:
                yield _prune(self._pruner, chain, tape, masks, index)

    def _stack(self, outputs: Iterator[Tensor]) -> Tensor:
        """Copy each output before the next pass can overwrite it."""
        for index, output in enumerate(outputs):
            if index == 0:
                # With rows innermost in memory, NumPy reduces over classes quickly.
                stack = output.new_empty(self._n_passes, *output.shape[::-1]).mT
            stack[index] = output
        return stack

    def _forward(
        self, batch: Batch, masks: Masks, index: int, tape: Tape | None = None
    ) -> tuple[Tensor, list[Shape]]:
        """Call the module for one pass, and return the shapes of its masks too."""

        def draw(site: Site) -> Tensor:
            mask = masks.draw(site, index)
            return mask if tape is None else tape.add_mask(site, mask)

        with tape or nullcontext(), FixedDropout(draw) as mode:
            output = self._batches.forward(self._twin, batch, masks.n_rows)
        if masks.n_rows > 1 and len(mode.shapes) != len(masks.alone):
            raise RowsNotFound
        return output, mode.shapes


def _prune(
    pruner: Pruner, chain: Chain, tape: Tape, masks: Masks, index: int
) -> Tensor:
    """Run a pass through the pruned chain, and replay whatever follows it."""
    draw = partial(masks.draw, index=index)
    (slot,) = tape.steps[chain.n_steps - 1].outputs
    output = pruner.run(index, draw)
    if slot is tape.result and chain.n_steps == len(tape.steps):
        return output
    return tape.replay(draw, chain.n_steps, {slot: output.contiguous()})
