"""A fast path: compute only once whatever does not depend on a mask.

One pass runs in full, while a `Tape` records the operators whose input depends on a
mask. Each other pass repeats only those, with its own masks. Recording happens in
torch's dispatcher, so it needs no tracing and takes any `forward`, even in-place code.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..compat import Operator, OperatorMode
from ..tensors import is_dense, list_tensors, map_tensors, name_of, written_by
from .masks import MaskSpec

# `numpy` and `tolist` read memory directly, but call this operator first.
_BEFORE_NUMPY = "resolve_conj"
_NUMBERS = (int, float, complex)


class CannotReplay(Exception):
    """Another pass could take another course than the recorded one."""


class Slot:
    """A placeholder for a tensor that each pass computes again."""

    def __init__(self, recorded: Tensor) -> None:
        self.shape = recorded.shape
        self.last_use = -1  # the position of the last call that reads it


class RecordedCall(NamedTuple):
    func: Operator
    args: Any  # with slots in place of the tensors that depend on a mask
    kwargs: Any
    inputs: list[Slot]
    outputs: list[Slot]


def _memory(tensor: Tensor) -> object:
    """Return an object that lives as long as a tensor's memory, which views share."""
    return tensor.untyped_storage() if is_dense(tensor) else tensor


class Tape(OperatorMode):
    """Records one pass, and replays it with other masks.

    Attributes
    ----------
    calls : list of RecordedCall
    specs : dict
        The spec of each slot that holds a mask.
    result : Slot
        The module's output.
    backups : list of pairs of tensors
        Each shared tensor that a call overwrites, and what it held before.
    is_straight : bool
        True if Python code never read a tensor's values. Any batch of this shape then
        leads to the same calls.
    has_literals : bool
        True if the code called `torch.tensor`, which reads other tensors unseen.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[RecordedCall] = []
        self.specs: dict[Slot, MaskSpec] = {}
        self.backups: list[tuple[Tensor, Tensor]] = []
        self.is_straight = self._is_sound = True
        self.has_literals = False
        # Holding every tensor of a pass would take many times the memory of running it.
        self.computed = WeakIdKeyDictionary()  # tensors that the pass computed
        self._slots = WeakIdKeyDictionary()
        self._fresh = WeakIdKeyDictionary()  # memory that each pass allocates
        self._varying = WeakIdKeyDictionary()  # memory that differs between passes
        self._read = WeakIdKeyDictionary()  # memory that calls read

    def add_mask(self, spec: MaskSpec, mask: Tensor) -> Tensor:
        self.specs[self._add_slot(mask)] = spec
        return mask

    def add_inputs(self, inputs: list[Tensor], weights: Iterable[Tensor]) -> list[Slot]:
        """Record also what depends on these, so that a replay can take other rows."""
        for weight in weights:
            self._varying[_memory(weight)] = True
        return list(map(self._add_slot, inputs))

    def finish(self, output: Tensor) -> None:
        """End the recording, and raise unless it can be replayed."""
        self.result = self._refer(output)
        if not self._is_sound or not self._varying.get(_memory(output)):
            raise CannotReplay("A mask's effect leaves torch, or misses the output.")
        if isinstance(self.result, Slot):
            self.result.last_use = len(self.calls)

    def intercept(self, func: Operator, args: tuple, kwargs: dict) -> object:
        read = list(map(_memory, list_tensors((args, kwargs))))
        written = written_by(func, args, kwargs)
        is_recorded = any(map(self._varying.get, read)) or any(
            self._read.get(_memory(tensor)) for tensor in written
        )
        if is_recorded:
            template = map_tensors(self._refer, (args, kwargs))
            for memory in read:
                self._read[memory] = True
            for tensor in written:
                if not self._fresh.get(_memory(tensor)):
                    self.backups.append((tensor, tensor.clone()))
                    self._varying[_memory(tensor)] = True
        result = func(*args, **kwargs)
        outputs = list_tensors(result)
        leaves_torch = name_of(func) == _BEFORE_NUMPY or list_tensors(result, _NUMBERS)
        self.is_straight &= not leaves_torch
        self.has_literals |= name_of(func) == "lift_fresh"
        for tensor in outputs:
            self.computed[tensor] = True
        if is_recorded:
            has_shapes = not any(tensor.is_nested for tensor in outputs)
            if (
                leaves_torch
                or not has_shapes
                or torch.Tag.inplace_view in getattr(func, "tags", ())
            ):
                self._is_sound = False
                return result
            slots = [self._add_slot(tensor) for tensor in outputs]
            used = list_tensors(template, Slot)
            self.calls.append(RecordedCall(func, template[0], template[1], used, slots))
        return result

    def _add_slot(self, tensor: Tensor) -> Slot:
        slot, memory = Slot(tensor), _memory(tensor)
        self._slots[tensor] = slot
        if not self._read.get(memory):
            self._fresh[memory] = self._varying[memory] = True
        return slot

    def _refer(self, tensor: Tensor) -> Tensor | Slot:
        if (slot := self._slots.get(tensor)) is None:
            if self._fresh.get(_memory(tensor)):  # a view that no operator made
                self._is_sound = False
            return tensor
        slot.last_use = len(self.calls)
        return slot

    def replay(
        self,
        draw: Callable[[MaskSpec], Tensor],
        start: int = 0,
        known: dict[Slot, Tensor] | None = None,
    ) -> Tensor:
        """Return the output with masks from `draw`, resuming at call `start`."""
        for tensor, before in reversed(self.backups):
            tensor.copy_(before)
        values = known or {}

        def look_up(slot: Slot) -> Tensor:
            if slot not in values:
                values[slot] = draw(self.specs[slot])
            return values[slot]

        for position, call in enumerate(self.calls[start:], start):
            args = [map_tensors(look_up, arg, Slot) for arg in call.args]
            kwargs = map_tensors(look_up, call.kwargs, Slot) if call.kwargs else {}
            outputs = list_tensors(call.func(*args, **kwargs))
            if [t.shape for t in outputs] != [slot.shape for slot in call.outputs]:
                raise CannotReplay("A shape depends on the masks.")
            values.update(zip(call.outputs, outputs, strict=True))
            for slot in call.inputs + call.outputs:
                if slot.last_use <= position:
                    values.pop(slot, None)
        return map_tensors(look_up, self.result, Slot)
