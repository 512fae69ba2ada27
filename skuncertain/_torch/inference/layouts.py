"""Which axis holds the classes, in the output of a net for tokens or pixels."""

import math
from numbers import Integral
from typing import Any

from ..._arrays.answers import Task
from ..._typing import Array
from .hub import Hub
from .outputs import Probe, Shape


def _without(shape: Shape, axis: int) -> Shape:
    return shape[1:] if axis == 1 else shape[:-1]


class Layout:
    """Rules out axis 1 or the last. `both` describes the shapes, for an error."""

    def __init__(
        self, probe: Probe, y: Array | None, hub: Hub | None, both: str
    ) -> None:
        self.probe, self.y, self.hub, self.both = probe, y, hub, both
        # The length of each axis that is left. One that varies holds no classes.
        lengths = {axis: {s[min(axis, 0)] for s in probe.shapes} for axis in (1, -1)}
        self.sizes = {a: max(each) for a, each in lengths.items() if len(each) == 1}
        self.is_told = False

    def _keep(self, sizes: dict[int, int]) -> None:
        self.sizes, self.is_told = sizes, True

    def narrow(self, axis: Any, classes: Array | None, is_sigmoid: bool) -> None:
        """Use what the user or the configuration says."""
        items, rank = self.sizes.items(), len(self.probe.shape) + 1
        if isinstance(axis, Integral):
            self._keep({a: n for a, n in items if (a - int(axis)) % rank == 0})
        elif classes is not None:
            named = {a: n for a, n in items if len(classes) in (n, max(n, 2))}
            if named or not is_sigmoid:  # two names may also be those of no and yes
                self._keep(named)
        elif self.hub and self.hub.class_axis:
            self._keep(
                {a: n for a, n in items if n == self.hub.config.num_labels}
                or self.sizes
            )

    def _fits(self, found: Shape, wanted: Shape) -> bool:
        """Tell whether a row's answers fit y, which is padded to the largest row's."""
        is_within = len(found) == len(wanted) and all(map(int.__le__, found, wanted))
        return is_within if self.probe.may_vary else found == wanted

    def of_sigmoids(self) -> Task | None:
        """Return the task, unless an axis of length 1 is that of the classes."""
        shape = self.probe.shape
        if 1 in self.sizes.values() and (self.y is None or self.y.shape[1:] != shape):
            self.sizes = {axis: size for axis, size in self.sizes.items() if size == 1}
            return None
        if self.y is not None and not self._fits(shape, self.y.shape[1:]):
            self.sizes = {}
            return None
        # With two axes and no hint, this may be one mask, or tokens that have labels.
        if not self.sizes or (len(shape) == 2 and not self.is_told):
            return Task(None, math.prod(shape))
        axis = min(self.sizes, key=self.sizes.__getitem__)
        return Task(None, math.prod(shape), label_axis=axis, n_labels=self.sizes[axis])

    def _positions_in_y(self) -> dict[int, Shape]:
        """Return the shape of y's positions, for each axis that y allows."""
        if self.y is None:
            return {axis: _without(self.probe.shape, axis) for axis in self.sizes}
        if len(wanted := self.y.shape[1:]) != len(self.probe.shape):
            return dict.fromkeys(self.sizes, wanted)
        axes = [axis for axis, size in self.sizes.items() if self.y.shape[axis] == size]
        one_hot = [axis for axis in axes if self.y[:50].sum(axis).max() <= 1]
        return {axis: _without(wanted, axis) for axis in one_hot or axes[:1]}

    def of_classes(self, usual: int | None, enlarges: bool) -> Task:
        """Return the task. If both axes fit, the classes lie on the `usual` one."""
        shape, wanted, hub = self.probe.shape, self._positions_in_y(), self.hub
        is_coarse = hub and hub.class_axis == 1 and len(wanted.get(1, ())) == 2
        if is_coarse and enlarges and (self.y is None or wanted[1] != shape[1:]):
            is_own = self.y is None or self._fits(self.probe.image, wanted[1])
            size = self.probe.image if is_own else wanted[1]
            return Task(1, math.prod(size), size=() if is_own else size)
        axes = [a for a, found in wanted.items() if found == _without(shape, a)]
        if not axes or len(self.probe.shapes) > 1:
            axes = [a for a in wanted if self._fits(_without(shape, a), wanted[a])]
        if not axes:
            raise ValueError(
                f"{self.both}. To predict a class at each position, y must have the "
                "output's shape, without the class axis or one-hot along it. That is "
                "axis 1 or the last, and must be as long as `classes`. Enlarge logits "
                "that are coarser than the masks, or pool them for one answer a row, "
                "in the module or with from_torch's `select`."
            )
        if len(axes) > 1 and usual is None:
            raise ValueError(
                f"{self.both}, so the classes may lie on axis 1 or on the last. Say "
                "which, with from_torch(module, class_axis=...), or a class attribute "
                "`class_axis` on your skorch net. For one answer a row, use `select`."
            )
        axis = usual if usual in axes else axes[0]
        return Task(axis, math.prod(wanted[axis]))
