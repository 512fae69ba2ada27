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
from ..._arrays.rows import spread_rows
from ..._typing import Array, Data, Net
from ..batches import Batches, OwnBatches, run_groups
from ..reading import to_logits
from ..tensors import Batch, agree
from ..twins import Twin
from .masks import Masks, RowsNotFound, Shape, Site, Uniforms
from .operators import FixedDropout
from .plan import Plan, make_plan
from .pruning import Chain, Pruner, find_chain
from .replay import CannotReplay, Tape
from .switches import board_of

_BATCH_VALUES = 2**22  # a small module gets larger batches, up to this many numbers
_ROWS_WORTH_PRUNING = 256
_CACHE_LINE = 16  # in float32 values; products run faster on rows in whole lines

_ROW_BY_ROW = (
    "The module mixes rows in a way that hides which part of a dropout mask is whose, "
    "so rows are run one at a time. The results are right, but slow. Apply dropout to "
    "tensors that have an axis for the rows."
)


# A plan's verdicts and its `flags_only`, in a form that a saved model can hold.
Decisions = tuple[tuple[tuple[str, bool], ...], bool | None]


class Passes:
    """The sampled networks of one net and one seed.

    Attributes
    ----------
    decisions : tuple
        Which parts of training mode are on, as given or as found since.
    caveats : set of str
        What the user should know about the passes that have run.
    """

    def __init__(
        self,
        net: Net,
        output: str,
        source: str,
        uniforms: Uniforms,
        decisions: Decisions | None,
    ) -> None:
        self._net, self._source, self._uniforms = net, source, uniforms
        self._output = output if source == "module" else source.removeprefix("predict_")
        self.decisions = decisions or ((), None)
        self.caveats: set[str] = set()

    def iter_logits(self, X: Data) -> Iterator[Array]:
        """Yield logits of shape (n_passes, n_rows, width), a batch at a time."""
        net, source = self._net, self._source
        batches = Batches(net, X) if source == "module" else OwnBatches(net, X, source)
        kept = batches.kept.get((source, self.decisions))
        plan = self._adopt(batches, kept or self._plan(batches))
        with plan.twins.borrow(net) as twin:
            board = board_of(twin).reset(plan.is_on)
            runner = _Runner(batches, twin, self._uniforms, self.caveats)

            def run(batch: Batch, rows: Array) -> Tensor:
                nonlocal plan, runner
                outputs = runner.run(batch, rows)
                if plan.tried.issuperset(board.asked):
                    return outputs
                # These rows took a branch that the plan has not seen.
                tried, wider = plan.tried.union(board.asked), self._plan(batches, rows)
                plan = self._adopt(batches, wider._replace(tried=wider.tried | tried))
                board.reset(plan.is_on)
                runner = _Runner(batches, twin, self._uniforms, self.caveats)
                return run(batch, rows)

            for outputs in batches.map(run, runner.size):
                yield to_logits(outputs, self._output)

    def _plan(self, batches: Batches | OwnBatches, rows: Array | None = None) -> Plan:
        rows = spread_rows(batches.n_rows, 3) if rows is None else rows
        batch, (verdicts, flags_only) = batches.take(rows), self.decisions

        def forward(twin: Twin) -> Tensor:
            output = batches.forward(twin, batch, len(rows))
            # Probabilities near 0 and 1 would hide a difference.
            return output.clamp(min=1e-12).log() if self._output == "proba" else output

        twins = batches.kept.twins
        return make_plan(self._net, twins, forward, dict(verdicts), flags_only)

    def _adopt(self, batches: Batches | OwnBatches, plan: Plan) -> Plan:
        """Keep a plan for later calls, under the old decisions and the new."""
        batches.kept[self._source, self.decisions] = plan
        self.decisions = tuple(sorted(plan.verdicts.items())), plan.flags_only
        batches.kept[self._source, self.decisions] = plan
        self.caveats.update(plan.caveats)
        return plan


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
        # Padding, too, makes rows differ from what they get alone.
        if len(groups := self._batches.group_by_shape(rows)) > 1:
            return run_groups(self.run, self._batches.take, groups)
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

        with self._twin.guard(), tape or nullcontext(), FixedDropout(draw) as mode:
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
