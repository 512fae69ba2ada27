"""Running the passes of MC dropout."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._measures import CHUNK_VALUES
from .._typing import Data, Estimator
from .batches import Batches
from .dropout import FixedDropout, enable_dropout
from .masks import Masks, RowsNotFound, Shape, Uniforms
from .private import forward, private_copy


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
        self.caveats: set[str] = set()
        layers = self._net.module_.modules()
        if any(isinstance(layer, torch.jit.ScriptModule) for layer in layers):
            self.caveats.add(_SCRIPTED)

    def iterate(self, X: Data) -> Iterator[Tensor]:
        """Yield raw outputs of shape (n_passes, n_rows, width), a batch at a time."""
        batches = Batches(self._original, X)
        with torch.inference_mode():
            output, alone = self._run_one(batches.one(0), Masks(self._uniforms), 0)
        size = min(batches.size, CHUNK_VALUES // (self._n_passes * output.shape[1]))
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
        indices = range(self._n_passes)
        return torch.stack([self._run_one(batch, masks, i)[0] for i in indices])

    def _run_one(
        self, batch: Any, masks: Masks, index: int
    ) -> tuple[Tensor, list[Shape]]:
        with FixedDropout(partial(masks.draw, index=index)) as mode:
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
