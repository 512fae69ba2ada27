"""A fast path: run once whatever no mask has touched.

One pass runs for real, while a tape notes the operators whose input depends on a mask.
Each other pass repeats only those, with its own masks. This works below Python, so it
needs no tracing and takes any `forward`, in-place code included.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..tensors import (
    Operator,
    list_tensors,
    map_tensors,
    memory_of,
    name_of,
    written_by,
)
from .masks import Site

# `numpy` and `tolist` read memory directly, but call this operator first.
_EXPORTS = "resolve_conj"


class CannotReplay(Exception):
    """Another pass could take another course than the recorded one."""


class Slot:
    """Stands for a tensor that each pass makes anew."""

    def __init__(self, recorded: Tensor) -> None:
        self.shape = recorded.shape
        self.last_use = -1  # the position of the last step that reads it


class Step(NamedTuple):
    func: Operator
    args: Any  # with slots in place of the tensors that depend on a mask
    kwargs: Any
    inputs: list[Slot]
    outputs: list[Slot]


class Tape(TorchDispatchMode):
    """Records one pass, and replays it with other masks.

    Attributes
    ----------
    steps : list of Step
    sites : dict
        The site of each slot that holds a mask.
    result : Slot
        The module's output.
    backups : list of pairs of tensors
        Each shared tensor that a step overwrites, and what it held before.
    n_values : int
        How many numbers the pass wrote, as a measure of its memory.
    """

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.sites: dict[Slot, Site] = {}
        self.backups: list[tuple[Tensor, Tensor]] = []
        self.n_values = 0
        self._is_sound = True
        # Tensors stay alive while recording, so that no id or address is used twice.
        self._slots: dict[int, tuple[Slot, Tensor]] = {}
        self._fresh: set[int] = set()  # memory that each pass allocates
        self._varying: set[int] = set()  # that, and shared memory that steps write to
        self._read: set[int] = set()  # memory that steps read

    def add_mask(self, site: Site, mask: Tensor) -> Tensor:
        self.sites[self._add_slot(mask)] = site
        return mask

    def finish(self, output: Tensor) -> None:
        """End the recording, and raise unless it can be replayed."""
        self.result = self._refer(output)
        self._slots.clear()
        if not self._is_sound or memory_of(output) not in self._varying:
            raise CannotReplay
        if isinstance(self.result, Slot):
            self.result.last_use = len(self.steps)

    def __torch_dispatch__(
        self,
        func: Operator,
        types: object,
        args: tuple = (),
        kwargs: dict | None = None,
    ) -> object:
        kwargs = kwargs or {}
        read = set(map(memory_of, list_tensors((args, kwargs))))
        written = written_by(func, args, kwargs)
        is_step = not self._varying.isdisjoint(read) or any(
            memory_of(tensor) in self._read for tensor in written
        )
        if is_step:
            template = map_tensors(self._refer, (args, kwargs))
            self._read |= read
            for tensor in written:
                if memory_of(tensor) not in self._fresh:
                    self.backups.append((tensor, tensor.clone()))
                    self._varying.add(memory_of(tensor))
        result = func(*args, **kwargs)
        outputs = list_tensors(result)
        self.n_values += sum(t.numel() for t in outputs if memory_of(t) not in read)
        if is_step:
            leaves_torch = name_of(func) == _EXPORTS or list_tensors(
                result, int | float | complex
            )
            has_shapes = not any(tensor.is_nested for tensor in outputs)
            if leaves_torch or not has_shapes or torch.Tag.inplace_view in func.tags:
                self._is_sound = False
                return result
            slots = [self._add_slot(tensor) for tensor in outputs]
            inputs = list_tensors(template, Slot)
            self.steps.append(Step(func, template[0], template[1], inputs, slots))
        return result

    def _add_slot(self, tensor: Tensor) -> Slot:
        slot = Slot(tensor)
        self._slots[id(tensor)] = slot, tensor
        if memory_of(tensor) not in self._read:
            self._fresh.add(memory_of(tensor))
            self._varying.add(memory_of(tensor))
        return slot

    def _refer(self, tensor: Tensor) -> Any:
        if id(tensor) not in self._slots:
            if memory_of(tensor) in self._fresh:  # a view that no operator made
                self._is_sound = False
            return tensor
        slot = self._slots[id(tensor)][0]
        slot.last_use = len(self.steps)
        return slot

    def replay(
        self,
        draw: Callable[[Site], Tensor],
        start: int = 0,
        known: dict[Slot, Tensor] | None = None,
    ) -> Tensor:
        """Return the output with masks from `draw`, resuming at step `start`."""
        for tensor, before in reversed(self.backups):
            tensor.copy_(before)
        values = known or {}

        def look_up(slot: Slot) -> Tensor:
            if slot not in values:
                values[slot] = draw(self.sites[slot])
            return values[slot]

        for position, step in enumerate(self.steps[start:], start):
            args, kwargs = map_tensors(look_up, (step.args, step.kwargs), Slot)
            outputs = list_tensors(step.func(*args, **kwargs))
            if [t.shape for t in outputs] != [slot.shape for slot in step.outputs]:
                raise CannotReplay
            values.update(zip(step.outputs, outputs, strict=True))
            for slot in step.inputs + step.outputs:
                if slot.last_use <= position:
                    values.pop(slot, None)
        return map_tensors(look_up, self.result, Slot)
