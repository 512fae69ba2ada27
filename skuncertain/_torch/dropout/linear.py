"""A first-order approximation of MC dropout: a Gaussian over each row's logits.

Each entry of a mask adds its variance, times the outer product of its gradient, to the
covariance. To save backward passes, only a few directions are computed. The k-th is the
log-odds of a row's k-th most probable class against all less probable ones. The logits
of the remaining classes keep their distances from each other.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from ..._arrays.answers import Task
from ..._arrays.logits import as_logits
from ..._messages import warn
from ..._steps.block import Block
from ..._typing import Array, Data
from ...exceptions import NetWarning
from ..inference.outputs import to_logits
from ..tensors import Batch
from .gradients import CANNOT, MeanDropout
from .masks import Masks, RowsNotFound
from .passes import Passes
from .profiles import RowProfile
from .runner import PassRunner

# With 100 classes, three directions rank rows barely better than 20 real passes do.
_MAX_DIRECTIONS = 5
_TIE = 2**-6  # logits are ranked to this precision, so that rounding splits no tie
_GRAPH_VALUES = 2**27  # the most numbers that a batch's graph may compute


class LinearPasses(Passes):
    """Samples logits from the Gaussian, instead of running the net for each pass."""

    def iter_logits(self, X: Data, task: Task | None = None) -> Iterator[Block]:
        for logits in self._iter_outputs(self._batches(X)):
            yield Block(logits.numpy(), logits.softmax(-1).numpy())

    def compare(self, real: Passes, X: Data) -> str | None:
        """Say how real passes disagree on the top two logits' margin, if they do."""
        if self._method != "module":
            raise ValueError(CANNOT.format(f"the net's own {self._method} hides it"))
        theirs = np.hstack([passes.log_proba for passes in real.iter_logits(X)])
        try:
            ours = np.hstack([passes.log_proba for passes in self.iter_logits(X)])
        except RuntimeError as error:
            raise ValueError(CANNOT.format(f"torch says {str(error)!r}")) from error
        both = np.array([ours, theirs])
        top = np.argsort(both[:1].mean(axis=1, keepdims=True))[..., -2:]
        gaps = np.diff(np.take_along_axis(both, top, 3).clip(min=-1e6))
        means, spreads = gaps.mean(axis=1), gaps.std(axis=1) + 1e-3
        factor = np.median(spreads.max(axis=0) / spreads.min(axis=0))
        shift = np.median(np.abs(means[0] - means[1]) / spreads[1])
        for caveat in self.caveats - real.caveats:
            warn(NetWarning, caveat)
        # At a very low rate, the real passes may have dropped nothing.
        if max(factor, shift) <= 2 or np.median(gaps[1].std(axis=0)) < 1e-9:
            return None
        return (
            "method='linear' disagrees with real passes. In a typical row, the logits' "
            f"standard deviation is off by a factor of {factor:.1f}, and their mean by "
            f"{shift:.1f} standard deviations. Use method='sample'."
        )

    def _runner(self, *args: Any) -> PassRunner:
        normals = _draw_normals(self._seed, self._n_passes)
        return _LinearRunner(self._output, torch.from_numpy(normals), *args)


class _LinearRunner(PassRunner):
    def __init__(self, output: str, normals: Tensor, *args: Any) -> None:
        super().__init__(*args)
        self._output, self._normals = output, normals
        room = max(1, _GRAPH_VALUES // self._profile.n_values)
        self.size = min(self.size, self._batches.size, room)

    def _run_first_row(self) -> RowProfile:
        raw, mode = self._record(self._batches.take(np.arange(1)), 1)
        return RowProfile(mode.shapes, raw.shape[1], mode.n_values, 1, 0, False, False)

    def _record(self, batch: Batch, n_rows: int) -> tuple[Tensor, MeanDropout]:
        mode, copy = MeanDropout(), self._copy
        with copy.protect_net():
            raw = mode.record(partial(self._batches.forward, copy, batch, n_rows))
        copy.has_run = True
        return raw, mode

    @torch.inference_mode(False)
    def _run_all(self, batch: Batch, masks: Masks) -> Tensor:
        raw, mode = self._record(batch, masks.n_rows)
        mean = torch.from_numpy(to_logits(raw.detach(), self._output))
        info = torch.finfo(raw.dtype)  # a lower floor would overflow the gradient
        scores: Any = raw.cpu().double()
        logits: Any = as_logits(scores, self._output, (info.eps, info.tiny))
        normals = self._normals[:, : mean.shape[1] - 1]
        directions, top = _choose_directions(mean, normals.shape[1])
        factor = torch.linalg.cholesky(_covariance(mode, logits, directions, masks))
        factor = directions.take_along_dim(top[:, None], 2).inverse() @ factor
        moves = (factor @ normals.T).permute(2, 0, 1)
        return mean.repeat(len(moves), 1, 1).scatter_add(2, top.expand_as(moves), moves)


def _choose_directions(logits: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return directions of shape (n_rows, size, n_classes), and the class of each."""
    ranks = ((logits - logits.amax(1, keepdim=True)) / _TIE).round()
    # With two classes, the same direction serves every row.
    ranks = ranks if logits.shape[1] > 2 else torch.zeros_like(ranks)
    top = ranks.argsort(dim=1, descending=True, stable=True)[:, :size]
    is_own = top[..., None] == torch.arange(logits.shape[1], device="cpu")
    rest = logits[:, None].clamp(min=-1e300).where(is_own.cumsum(1) == 0, -torch.inf)
    return is_own.double() - rest.softmax(2), top


def _covariance(mode: MeanDropout, z: Tensor, along: Tensor, masks: Masks) -> Tensor:
    """Return the covariance of each row's logits `z` along its directions."""
    n_rows, size, _ = along.shape
    found = [mode.gradients(z, direction) for direction in along.unbind(1)]
    axes = {spec: masks.shape_of_one_row(spec)[1] for spec in found[0]}
    numbers = torch.arange(n_rows, device="cpu")
    is_odd = masks.guessed or mode.may_reorder or len(mode.shapes) != len(masks.alone)
    # If the rows' layout is unclear, weight each row by its number to trace it.
    if is_odd and n_rows > 1:
        found += [mode.gradients(z, along[:, 0] * (numbers[:, None] + 1))]
    masks.guessed, total = False, along.new_zeros(n_rows, size, size)
    for spec, axis in axes.items():
        stack = torch.stack([gradients.pop(spec) for gradients in found]).float()
        slices = stack[None] if axis is None else stack.movedim(axis + 1, 0)
        slices = slices.reshape(len(slices), len(found), -1)
        rows = _find_rows(slices, n_rows) if len(found) > size else numbers
        total.index_add_(0, rows, (slices @ slices.mT)[:, :size, :size].cpu().to(total))
    if not total.isfinite().all():
        raise ValueError(CANNOT.format("for some rows it is not finite"))
    # Without jitter, a singular covariance's Cholesky factor would depend on rounding.
    jitter = 1e-4 * total.amax((1, 2), keepdim=True) + 1e-300
    return total + jitter * torch.eye(size, device="cpu")


def _find_rows(slices: Tensor, n_rows: int) -> Tensor:
    """Return the row that each slice of a mask belongs to.

    A slice's last gradient is its first one times the row's number, counted from 1.
    """
    plain, weighted = slices[:, 0], slices[:, -1]
    ratios = weighted.norm(dim=1) / plain.norm(dim=1)
    numbers = ratios.nan_to_num(1).round().clamp(1, n_rows)
    if (weighted - numbers[:, None] * plain).norm() > 1e-3 * plain.norm():
        raise RowsNotFound  # rows share a slice, as they do a mask on weights
    return numbers.long().cpu() - 1


def _draw_normals(seed: int, n_passes: int) -> Array:
    """Return antithetic normal samples, with exactly zero mean and unit covariance."""
    rng, half = np.random.RandomState(seed), n_passes // 2
    columns = rng.standard_normal((half, min(half, _MAX_DIRECTIONS)))
    # Stratify the first direction, which matters most.
    columns[:, 0] = ndtri((rng.permutation(half) + 0.5) / n_passes)
    q, r = np.linalg.qr(columns)
    q *= np.sign(r.diagonal()) * np.sqrt(n_passes / 2)
    return np.vstack([q, -q, np.zeros((n_passes % 2, len(r)))])
