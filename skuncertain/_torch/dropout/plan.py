"""Finding out, by trials on real rows, which parts of training mode are dropout.

A branch is a line of code that reads `self.training`. It stays on only if turning it
off would lose a dropout mask. As a check, a pass with those branches on and the dropout
skipped must give the same output as evaluation mode.
"""

import random
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from ..._typing import Net
from ..isolation.copies import CopyPool, ModuleCopy, cache_for
from ..layer_names import Patterns
from ..tensors import agree
from .branches import TrainingBranch, TrainingFlags, control_branches, flags_of
from .draws import DrawClassifier, Fill, OutsideMasks
from .masks import Masks, MaskSpec, Uniforms
from .operators import FixedDropout

Branches = frozenset[TrainingBranch]
Forward = Callable[[ModuleCopy], Tensor]  # it runs a copy on a few real rows
# A plan's verdicts and its `flags_only`, in a form that a saved model can hold.
Decisions = tuple[tuple[tuple[str, bool], ...], bool | None]
_SAME = 1e-3  # evaluation mode may use fused kernels, which round differently


class DropoutPlan(NamedTuple):
    """Which branches are on in a pass. All others are off."""

    copies: CopyPool
    # For each branch's key: True if it is dropout, and False if it must stay off
    # because it also does something else. A fitted model saves these and `flags_only`,
    # since trials on other rows might decide differently.
    verdicts: dict[str, bool]
    flags_only: bool  # see `control_branches`, also for `only`
    only: Patterns | None
    tried: Branches
    caveats: tuple[str, ...]  # what the user should know about the passes
    profiles: dict[
        Hashable, Any
    ]  # a `RowProfile` for each shape of row, and recordings

    def is_on(self, branch: TrainingBranch) -> bool:
        return self.verdicts.get(branch.key, False)


def make_plan(
    net: Net, forward: Forward, before: Decisions, only: Patterns | None
) -> DropoutPlan:
    """Plan the passes of a net, keeping what has been decided before."""
    verdicts, flags_only = dict(before[0]), before[1]
    with cache_for(net).copies.borrow(net) as copy:
        layers = copy.layers()
    start = partial(_BranchSearch, net, forward, verdicts, only)
    search = start(bool(flags_only))
    # A `train` method of the module's own may change more than the flags.
    has_own_train = any(type(layer).train is not nn.Module.train for layer in layers)
    if flags_only is None and has_own_train and not search.is_clean:
        other = start(flags_only=True)
        if other.rank > search.rank:
            if other.n_dropouts < search.n_dropouts:
                other.caveats.append(_OWN_TRAIN)
            search = other
    caveats = search.caveats
    graphs = (
        getattr(x, "inlined_graph", "") for x in layers if isinstance(x, ScriptModule)
    )
    if only is None and any("aten::dropout" in str(graph) for graph in graphs):
        caveats.append(_SCRIPTED)
    if not verdicts and search.has_outside_masks():
        caveats.append(_OUTSIDE)
    found = {s.key: s not in search.off for s in search.with_dropout}
    return DropoutPlan(
        copies=search.copies,
        verdicts=found | verdicts,
        flags_only=search.flags_only,
        only=only,
        tried=frozenset(search.tried),
        caveats=tuple(caveats),
        profiles={},
    )


class _Trial(NamedTuple):
    output: Tensor | Exception
    on: list[TrainingBranch]  # in the order in which they were last read
    draws: DrawClassifier
    muted_noise: bool
    drew_outside: bool  # whether it used Python's or NumPy's global generator

    @property
    def n_dropouts(self) -> int:
        if isinstance(self.output, Exception):
            return -1
        return len(self.draws.rates) + self.draws.n_masks


class _BranchSearch:
    """Decides which branches to turn `off`."""

    def __init__(
        self,
        net: Net,
        forward: Forward,
        verdicts: dict[str, bool],
        only: Patterns | None,
        flags_only: bool,
    ) -> None:
        self._net, self._forward = net, forward
        self._verdicts, self.flags_only = verdicts, flags_only
        self.copies = CopyPool(
            partial(control_branches, flags_only=flags_only, only=only)
        )
        self.tried: set[TrainingBranch] = set()
        self.caveats: list[str] = []
        self._hand_made: set[TrainingBranch] = set()
        self._eval = self._run(None, DrawClassifier(skips_dropout=True))
        if isinstance(self._eval.output, Exception):
            raise self._eval.output

        self.off, trial = self._drop_needless()
        self.with_dropout = trial.on
        is_settled = bool(verdicts) and not trial.on
        # A pass is faithful if skipping its dropout gives evaluation mode. The search
        # is clean if no dropout had to be turned off to achieve that.
        self.is_clean = is_faithful = is_settled or self._is_identity(self.off)
        if not is_faithful:
            trial, is_faithful = self._drop_unfaithful(trial)
        self.n_dropouts = trial.n_dropouts
        self.rank = is_faithful, trial.n_dropouts
        self._check_other_draws(trial)

    def _run(
        self,
        off: Branches | None,
        draws: DrawClassifier | None = None,
        make_mask: Callable[[MaskSpec], Tensor] | None = None,
    ) -> _Trial:
        """Try a pass with these branches off or, for `None`, evaluation mode."""
        draws, before = draws or DrawClassifier(), _outside_state()
        output: Tensor | Exception
        copies = cache_for(self._net).copies if off is None else self.copies
        with copies.borrow(self._net) as copy:
            flags = TrainingFlags() if off is None else flags_of(copy)
            flags.reset(lambda s: self._verdicts.get(s.key, s not in (off or ())))
            mode = FixedDropout(make_mask or _draw_both_ways)
            try:
                with torch.inference_mode(), copy.protect_net(), mode, draws:
                    output = self._forward(copy)
            except Exception as error:
                output = error
            self.tried.update(flags.asked)
            undecided = [s for s in flags.asked if s.key not in self._verdicts]
            on = list(filter(flags.is_on, undecided))
        return _Trial(output, on, draws, mode.muted_noise, _outside_state() != before)

    def has_outside_masks(self) -> bool:
        """Tell whether a branch that is off holds a mask that torch did not draw."""
        found = []
        for _ in range(2 if self.off else 0):
            with OutsideMasks() as mode:  # our usual masks come from NumPy too
                self._run(frozenset(), make_mask=_draw_ones)
            found.append(mode.masks)
            if not mode.masks:
                break
        # A layer that is skipped at random takes a constant mask away, but adds none.
        return len(found) == 2 and not (found[0] <= found[1] or found[1] <= found[0])

    def _drop_needless(self) -> tuple[Branches, _Trial]:
        """Turn off each branch that no mask depends on."""
        off: Branches = frozenset()
        best = self._run(off)
        while isinstance(best.output, Exception) and best.on:
            off |= {best.on[-1]}  # the likeliest cause; retried further down
            best = self._run(off)
        tried = set(off)
        while untried := [branch for branch in best.on if branch not in tried]:
            tried.add(branch := untried[0])
            trial = self._run(off | {branch})
            gain = trial.n_dropouts - best.n_dropouts
            if gain > 0 or (gain == 0 and trial.draws.rates == best.draws.rates):
                off, best = off | {branch}, trial
            elif trial.draws.n_masks < best.draws.n_masks and trial.n_dropouts >= 0:
                self._hand_made.add(branch)
        # A layer that was skipped at random may have hidden a branch's masks.
        for branch in sorted(off, key=lambda branch: branch.key):
            trial = self._run(off - {branch})
            if trial.n_dropouts > best.n_dropouts:
                if trial.draws.n_masks > best.draws.n_masks:
                    self._hand_made.add(branch)
                off, best = off - {branch}, trial
        return off, best

    def _is_identity(self, off: Branches) -> bool:
        """Tell whether a pass with its dropout skipped matches evaluation mode."""
        trial = self._run(off | self._hand_made, DrawClassifier(skips_dropout=True))
        return _reproduces(trial, self._eval)

    def _drop_unfaithful(self, best: _Trial) -> tuple[_Trial, bool]:
        """Turn off the branches that add more than dropout. Say if that worked."""
        suspects = [s for s in best.on if s not in self._hand_made]
        suspects.sort(key=lambda branch: self._run(self.off | {branch}).n_dropouts)
        off = self.off.union(suspects)
        for branch in suspects:
            if self._is_identity(off - {branch}):
                off -= {branch}
        trial, culprits = self._run(off), _names(off - self.off)
        if trial.n_dropouts > 0 and self._is_identity(off):
            self.off = off
            self.caveats.append(_MIXED.format(culprits, "so it cannot be sampled"))
            return trial, True
        culprits = culprits or "The module's train method"
        self.caveats.append(_MIXED.format(culprits, "which the passes would include"))
        return best, False

    def _check_other_draws(self, trial: _Trial) -> None:
        if isinstance(trial.output, Exception):
            raise trial.output
        if trial.muted_noise:
            self.caveats.append(MUTED_NOISE)
        if self.caveats:
            return
        # Check twice, since another thread may have used the global generators.
        draws_outside = trial.drew_outside and self._run(self.off).drew_outside
        if (
            (draws_outside and not self._eval.drew_outside)
            or trial.draws.n_other_draws > self._eval.draws.n_other_draws
            or not self._are_masks_alone(trial.draws.blends)
        ):
            culprits = _names(self._hand_made or set(trial.on))
            self.caveats.append(
                _MIXED.format(culprits, "which the passes would include")
            )

    def _are_masks_alone(self, blends: bool) -> bool:
        """Return False if a branch with a hand-made mask provably does more."""
        fills: list[Fill] = ["mean", 1, 0] if self._hand_made else []
        # A constant mask would pick one of two blended tensors, and hide the blend.
        if blends:
            fills = fills[:1]
        for fill in fills:
            trial = self._run(self.off, DrawClassifier(True, fill))
            if isinstance(trial.output, Exception) or not trial.draws.is_filled_exactly:
                return True
            if _reproduces(trial, self._run(None, DrawClassifier(True, fill))):
                return True
        return not fills


def _draw_both_ways(spec: MaskSpec) -> Tensor:
    """Draw a mask with a low and a high value, which any threshold separates."""
    values = Masks(Uniforms(0, 2)).draw(spec, 0).clone()
    if values.numel() > 1:
        ends = (1e-3, 0.996) if spec.keep is None else (0, spec.scale)
        values.view(-1)[0], values.view(-1)[-1] = ends
    return values


def _draw_ones(spec: MaskSpec) -> Tensor:
    return torch.ones(spec.shape, dtype=spec.dtype, device=spec.device)


def _reproduces(trial: _Trial, reference: _Trial) -> bool:
    first, second = trial.output, reference.output
    if isinstance(first, Exception) or isinstance(second, Exception):
        return False
    return agree(first, second, max(_SAME, 8 * reference.draws.eps))


def _outside_state() -> tuple[object, list[bytes]]:
    """Return the states of Python's and NumPy's global generators."""
    state = np.random.get_state(legacy=False)["state"]  # noqa: NPY002
    return random.getstate(), [np.asarray(part).tobytes() for part in state.values()]


def _names(branches: set[TrainingBranch] | Branches) -> str:
    return " or ".join(sorted(branch.place for branch in branches))


_MIXED = (
    "{} does more than dropout in training mode, {}. Put the dropout and the rest "
    "behind separate `if self.training` lines, or in separate layers."
)
_OWN_TRAIN = (
    "The module's train method does more than turn on dropout, so some dropout cannot "
    "be sampled alone. Let that dropout depend on `self.training`."
)
_SCRIPTED = (
    "The module has dropout in TorchScript parts, which cannot be sampled. Use the "
    "module as it was before torch.jit.script or trace, or name other `layers`."
)
_OUTSIDE = (
    "The module draws a dropout mask outside torch, as with NumPy, so it cannot be "
    "sampled. Draw it with torch.rand_like or F.dropout."
)
MUTED_NOISE = (
    "The module draws Gaussian noise. Only dropout is random in a pass, so the noise "
    "is replaced by its mean."
)
