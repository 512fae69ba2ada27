"""Running the passes of MC dropout.

The general path calls the module once for each pass. The fast paths of `replay` and
`pruning` give the same outputs, and hand back to it wherever they might not.
"""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import partial
from inspect import isfunction
from typing import Any

import torch
from torch import Tensor

from .._measures import CHUNK_VALUES
from .._typing import Data, Estimator
from .batches import Batches
from .dropout import FixedDropout, enable_dropout
from .masks import Masks, RowsNotFound, Shape, Site, Uniforms
from .private import forward, private_copy
from .pruning import Pruner, find_chain
from .replay import CannotReplay, Tape

_BATCH_VALUES = 2**22  # a small module gets larger batches, up to this many numbers
_ROWS_WORTH_PRUNING = 256
_CACHE_LINE = 16  # in float32 values; products run faster on rows in whole lines


class Passes:
    """The sampled networks of one net and one seed, for the length of one call.

    Attributes
    ----------
    caveats : set of str
        What the user should know about the passes that have run.
    """

    def __init__(self, net: Estimator, seed: int, n_passes: int) -> None:
        self._original = net
        self._net = private_copy(net, enable_dropout)
        self._uniforms = Uniforms(seed, n_passes)
        self._n_passes = n_passes
        self._fold_orders = [True, False]
        self._pruner = Pruner()
        self._can_replay = self._prunes = self._sketches = False  # until `_probe`
        self.caveats: set[str] = set()
        layers = list(self._net.module_.modules())
        self._has_hooks = any(
            layer._forward_hooks or layer._forward_pre_hooks for layer in layers
        )
        if any(isfunction(vars(layer).get("forward")) for layer in layers):
            self.caveats.add(_REPLACED_FORWARD)
        if any(isinstance(layer, torch.jit.ScriptModule) for layer in layers):
            self.caveats.add(_SCRIPTED)

    def iterate(self, X: Data) -> Iterator[Tensor]:
        """Yield raw outputs of shape (n_passes, n_rows, width), a batch at a time."""
        batches = Batches(self._original, X)
        with torch.inference_mode():
            alone, size = self._probe(batches)
        for rows, batch in batches.iterate(max(size, 1)):
            with torch.inference_mode():
                outputs = self._run_together(batches, rows, batch, alone)
                if outputs is None:
                    self.caveats.add(_ROW_BY_ROW)
                    singles = range(rows.start, rows.stop)
                    outputs = torch.cat(
                        [self._run_alone(batches, r) for r in singles], 1
                    )
            yield outputs

    def _probe(self, batches: Batches) -> tuple[list[Shape], int]:
        """Run one row, to learn the shapes of its masks and a good batch size."""
        row, masks, tape = batches.one(0), Masks(self._uniforms), Tape()
        output, shapes = self._forward(row, masks, 0, tape)
        # An extension that computes outside torch's operators is invisible to a tape.
        self._can_replay = False
        with suppress(CannotReplay):
            self._can_replay = tape.finish(output) and _agree(
                tape.replay(partial(masks.draw, index=1)),
                self._forward(row, masks, 1)[0],
            )
        self._prunes = batches.n_rows >= _ROWS_WORTH_PRUNING
        chain = find_chain(tape) if self._can_replay and self._prunes else None
        is_all_dense = chain is not None and chain.n_steps == len(tape.steps)
        self._sketches = is_all_dense and not self._has_hooks  # a hook would see zeros
        size = batches.size
        if batches.is_sliced:
            room = _BATCH_VALUES // tape.n_values
            size = max(size, room - room % _CACHE_LINE)
        return shapes, min(size, CHUNK_VALUES // (self._n_passes * output.shape[1]))

    def _run_alone(self, batches: Batches, row: int) -> Tensor:
        return self._run_all(batches.one(row), Masks(self._uniforms))

    def _run_together(
        self, batches: Batches, rows: slice, batch: Any, alone: list[Shape]
    ) -> Tensor | None:
        """Run a batch at once, if that gives each row the masks that it gets alone."""
        for rows_first in self._fold_orders:
            masks = Masks(self._uniforms, rows.stop - rows.start, alone, rows_first)
            try:
                outputs = self._run_all(batch, masks)
            except RowsNotFound:
                return None
            if not masks.guessed or _agree(
                outputs[:, -1:], self._run_alone(batches, rows.stop - 1)
            ):
                self._fold_orders = [rows_first, not rows_first]
                return outputs
        return None

    def _run_all(self, batch: Any, masks: Masks) -> Tensor:
        if self._can_replay:
            try:
                return self._stack(self._fast_passes(batch, masks))
            except CannotReplay:
                self._can_replay = False
        indices = range(self._n_passes)
        return self._stack(self._forward(batch, masks, i)[0] for i in indices)

    def _fast_passes(self, batch: Any, masks: Masks) -> Iterator[Tensor]:
        tape = Tape(self._sketches)
        output = self._forward(batch, masks, 0, tape)[0]
        if not tape.finish(output):
            raise CannotReplay
        if not tape.sketch:
            yield output
        if chain := find_chain(tape) if self._prunes else None:
            self._pruner.start(chain)
        for index in range(0 if tape.sketch else 1, self._n_passes):
            draw = partial(masks.draw, index=index)
            if chain is None:
                yield tape.replay(draw)
                continue
            (slot,) = tape.steps[chain.n_steps - 1].outputs
            output = self._pruner.run(index, draw)
            if slot is not tape.result or chain.n_steps < len(tape.steps):
                output = tape.replay(draw, chain.n_steps, {slot: output.contiguous()})
            yield output

    def _stack(self, outputs: Iterator[Tensor]) -> Tensor:
        """Copy each output before the next pass can overwrite it."""
        for index, output in enumerate(outputs):
            if index == 0:
                # With rows innermost in memory, NumPy reduces over classes quickly.
                stack = output.new_empty(self._n_passes, *output.shape[::-1]).mT
            stack[index] = output
        return stack

    def _forward(
        self, batch: Any, masks: Masks, index: int, tape: Tape | None = None
    ) -> tuple[Tensor, list[Shape]]:
        """Call the module for one pass, and return the shapes of its masks too."""

        def draw(site: Site) -> Tensor:
            mask = masks.draw(site, index)
            return mask if tape is None else tape.add_mask(site, mask)

        with tape or nullcontext(), FixedDropout(draw) as mode:
            output = forward(self._net, batch, masks.n_rows)
        if masks.n_rows > 1 and len(mode.shapes) != len(masks.alone):
            raise RowsNotFound
        if mode.muted_noise:
            self.caveats.add(_MUTED_NOISE)
        return output, mode.shapes


def _agree(first: Tensor, second: Tensor) -> bool:
    """Tell whether two runs differ by no more than rounding."""
    tolerance = max(1e-5, 8 * torch.finfo(first.dtype).eps)
    largest = float(second.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(first, second, 0, tolerance * largest, equal_nan=True)


_SCRIPTED = (
    "The module has TorchScript parts. They stay in evaluation mode, so any dropout "
    "inside them is off. Use the module as it was before torch.jit.script or trace."
)
_MUTED_NOISE = (
    "The module draws Gaussian noise. Only dropout is random in a pass, so the noise "
    "is replaced by its mean."
)
_ROW_BY_ROW = (
    "The module mixes rows in a way that hides which part of a dropout mask is whose, "
    "so rows are run one at a time. The results are right, but slow. Apply dropout to "
    "tensors that have an axis for the rows."
)
_REPLACED_FORWARD = (
    "A layer has a function that replaced `forward`. Passes run on a copy of the "
    "module, so dropout may stay off in any layer that the function calls. Subclass "
    "the layer instead."
)
