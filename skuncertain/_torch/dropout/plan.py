"""Finding, by trial on real rows, which parts of training mode are dropout.

A switch stays on only if turning it off would lose a mask. What stays on must then
reproduce evaluation mode when its dropout is made the identity.
"""

import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..._typing import Net
from ..tensors import agree
from ..twins import Twin, Twins
from .audit import Audit, Fill
from .masks import Masks, Uniforms
from .operators import FixedDropout
from .switches import Switch, board_of, install_switches

Switches = frozenset[Switch]
_SAME = 1e-3  # evaluation mode may use fused kernels, which round differently


class Plan(NamedTuple):
    twins: Twins  # in evaluation mode, but for dropout
    caveats: tuple[str, ...]  # what the user should know about the passes


def make_plan(net: Net, evaluating: Twins, forward: Callable[[Twin], Tensor]) -> Plan:
    """Plan the passes of a net. `forward` runs a twin on a few real rows."""
    with evaluating.borrow(net) as twin:
        layers = twin.layers()
    search = _Search(net, evaluating, forward, flags_only=False)
    # A `train` method of the module's own may change more than the flags.
    if not search.is_clean and any(
        type(x).train is not nn.Module.train for x in layers
    ):
        other = _Search(net, evaluating, forward, flags_only=True)
        if other.rank > search.rank:
            if other.n_dropouts < search.n_dropouts:
                other.caveats.append(_OWN_TRAIN)
            search = other
    caveats = search.caveats
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in layers):
        caveats.append(_SCRIPTED)
    prepare = partial(install_switches, off=search.off, flags_only=search.flags_only)
    return Plan(Twins(prepare), tuple(caveats))


class _Trial(NamedTuple):
    output: Tensor | Exception
    on: list[Switch]  # in the order in which they were asked
    audit: Audit
    muted_noise: bool
    drew_outside: bool

    @property
    def n_dropouts(self) -> int:
        if isinstance(self.output, Exception):
            return -1
        return len(self.audit.rates) + self.audit.n_masks


class _Search:
    """Decides which switches to turn `off`."""

    def __init__(
        self,
        net: Net,
        evaluating: Twins,
        forward: Callable[[Twin], Tensor],
        flags_only: bool,
    ) -> None:
        self._net, self._evaluating, self._forward = net, evaluating, forward
        self.flags_only = flags_only
        self._twins = Twins(
            partial(install_switches, off=frozenset(), flags_only=flags_only)
        )
        self.caveats: list[str] = []
        self._hand_made: set[Switch] = set()
        self._eval = self._run(None, Audit(skips_dropout=True))
        if isinstance(self._eval.output, Exception):
            raise self._eval.output

        self.off, trial = self._drop_needless()
        self.is_clean = self.is_faithful = self._is_identity(self.off)
        if not self.is_faithful:
            trial = self._drop_unfaithful(trial)
        self.n_dropouts = trial.n_dropouts
        self._check_other_draws(trial)

    @property
    def rank(self) -> tuple[bool, int]:
        return self.is_faithful, self.n_dropouts

    def _run(self, off: Switches | None, audit: Audit | None = None) -> _Trial:
        """Try a pass with these switches off or, for `None`, evaluation mode."""
        audit, before = audit or Audit(), _outside_state()
        asked: list[Switch] = []
        draw = partial(Masks(Uniforms(0, 2)).draw, index=0)
        output: Tensor | Exception
        with (self._evaluating if off is None else self._twins).borrow(
            self._net
        ) as twin:
            if off is not None:
                board = board_of(twin)
                board.off, board.asked = off, asked
            try:
                with torch.inference_mode(), twin.guard(), FixedDropout(draw) as mode:  # noqa: SIM117
                    with audit:
                        output = self._forward(twin)
            except Exception as error:
                output = error
        return _Trial(
            output, asked, audit, mode.muted_noise, _outside_state() != before
        )

    def _drop_needless(self) -> tuple[Switches, _Trial]:
        """Turn off each switch that no mask depends on."""
        off: Switches = frozenset()
        best = self._run(off)
        while isinstance(best.output, Exception) and best.on:
            off |= {best.on[-1]}  # the likeliest cause; the last loop reconsiders it
            best = self._run(off)
        tried = set(off)
        while untried := [switch for switch in best.on if switch not in tried]:
            tried.add(switch := untried[0])
            trial = self._run(off | {switch})
            if trial.n_dropouts > best.n_dropouts or (
                (trial.n_dropouts, trial.audit.rates)
                == (best.n_dropouts, best.audit.rates)
            ):
                off, best = off | {switch}, trial
            elif trial.audit.n_masks < best.audit.n_masks and trial.n_dropouts >= 0:
                self._hand_made.add(switch)
        # A layer that was skipped at random may have hidden a switch's masks.
        for switch in sorted(off, key=str):
            trial = self._run(off - {switch})
            if trial.n_dropouts > best.n_dropouts:
                if trial.audit.n_masks > best.audit.n_masks:
                    self._hand_made.add(switch)
                off, best = off - {switch}, trial
        return off, best

    def _is_identity(self, off: Switches) -> bool:
        """Tell whether a pass is evaluation mode once its dropout is taken away."""
        trial = self._run(off | self._hand_made, Audit(skips_dropout=True))
        return _reproduces(trial, self._eval)

    def _drop_unfaithful(self, best: _Trial) -> _Trial:
        """Turn off the switches whose dropout comes with something else."""
        suspects = [s for s in dict.fromkeys(best.on) if s not in self._hand_made]
        suspects.sort(key=lambda switch: self._run(self.off | {switch}).n_dropouts)
        off = self.off.union(suspects)
        for switch in suspects:
            if self._is_identity(off - {switch}):
                off -= {switch}
        trial, culprits = self._run(off), _names(off - self.off)
        if trial.n_dropouts > 0 and self._is_identity(off):
            self.off, self.is_faithful = off, True
            self.caveats.append(_MIXED.format(culprits, "so that dropout stays off"))
            return trial
        culprits = culprits or "The module's train method"
        self.caveats.append(_MIXED.format(culprits, "and the passes include it"))
        return best

    def _check_other_draws(self, trial: _Trial) -> None:
        if isinstance(trial.output, Exception):
            raise trial.output
        if trial.muted_noise:
            self.caveats.append(_MUTED_NOISE)
        if self.caveats:
            return
        # Twice, since another thread may have drawn in the meantime.
        draws_outside = trial.drew_outside and self._run(self.off).drew_outside
        if (
            (draws_outside and not self._eval.drew_outside)
            or trial.audit.n_other_draws > self._eval.audit.n_other_draws
            or not self._are_masks_alone()
        ):
            culprits = _names(self._hand_made or set(trial.on))
            self.caveats.append(_MIXED.format(culprits, "and the passes include it"))

    def _are_masks_alone(self) -> bool:
        """Tell whether hand-made masks are all that their switches add, if we can."""
        fills: list[Fill] = ["mean", 1, 0] if self._hand_made else []
        for fill in fills:
            trial = self._run(self.off, Audit(True, fill))
            if isinstance(trial.output, Exception) or not trial.audit.is_filled_exactly:
                return True
            if _reproduces(trial, self._run(None, Audit(True, fill))):
                return True
        return not fills


def _reproduces(trial: _Trial, reference: _Trial) -> bool:
    first, second = trial.output, reference.output
    are_outputs = isinstance(first, Tensor) and isinstance(second, Tensor)
    return are_outputs and agree(first, second, _SAME)  # type: ignore[arg-type]


def _outside_state() -> tuple[object, ...]:
    numpy_state = np.random.get_state(legacy=False)["state"]  # noqa: NPY002
    return random.getstate(), *map(
        np.ndarray.tobytes, map(np.asarray, numpy_state.values())
    )


def _names(switches: set[Switch] | Switches) -> str:
    return " or ".join(sorted(map(str, switches)))


_MIXED = (
    "{} does more than dropout in training mode, {}. Put the dropout and the rest "
    "behind separate `if self.training` lines, or in separate layers."
)
_OWN_TRAIN = (
    "The module's train method does more than turn on dropout, so only its flags are "
    "set, and some dropout stays off. Let that dropout depend on `self.training`."
)
_SCRIPTED = (
    "The module has TorchScript parts. They stay in evaluation mode, so any dropout "
    "inside them is off. Use the module as it was before torch.jit.script or trace."
)
_MUTED_NOISE = (
    "The module draws Gaussian noise. Only dropout is random in a pass, so the noise "
    "is replaced by its mean."
)
