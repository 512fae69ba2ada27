"""Weighting each row in a net's loss, for which skorch has no parameter.

The loader is given each row's number in place of its label. So the weights follow the
rows through any split, sampler or worker process.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset

from ..._typing import Array, Data, Net
from ..compat import uncompiled
from ..tensors import as_tensor
from .label_encoding import changed

_CANNOT = (
    "The net cannot train with sample_weight, since {}. Use a criterion with a "
    "`reduction`, as torch's have. Or train the net yourself, and wrap it in "
    "FrozenEstimator: the weights then serve the calibration alone."
)


@contextmanager
def weighted_rows(
    net: Net, number: Callable[[Array], Data], y: Array, weights: Array | None
) -> Iterator[None]:
    """Weight a fit's losses. `number` makes a Dataset of its rows and any labels."""
    if weights is None or not np.ptp(weights):
        yield
        return
    numbered = number(np.arange(len(y)))
    loaders = _Loaders(net, numbered, as_tensor(y), as_tensor(weights / weights.mean()))
    with changed([(net, "get_iterator", loaders)]):
        yield


@dataclass(eq=False)
class _Loaders:
    """Stands in for a net's `get_iterator`."""

    net: Net
    numbered: Any  # a Dataset of all rows
    y: Tensor
    weights: Tensor
    whole: Any = None  # the net's own Dataset of those rows

    def __call__(self, dataset: Any, training: bool = False) -> Any:
        load = partial(type(self.net).get_iterator, self.net, training=training)
        rows, whole = np.arange(len(dataset)), dataset
        while isinstance(whole, Subset):
            rows, whole = np.asarray(whole.indices)[rows], whole.dataset
        if training and len(whole) != len(self.y):
            raise ValueError(_CANNOT.format("its train_split does not give Subsets"))
        self.whole = whole if training else self.whole
        if whole is not self.whole:  # such as a predefined validation set
            return load(dataset)
        return _Loader(self, load(Subset(self.numbered, rows.tolist())), training)

    def __reduce__(self) -> tuple:  # a checkpoint must not hold the rows
        return partial, (type(self.net).get_iterator, self.net)


@dataclass(eq=False)
class _Loader:
    of: _Loaders
    batches: Any
    training: bool

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[tuple]:
        net, y, weights = self.of.net, self.of.y, self.of.weights
        criterion = uncompiled(net.criterion_)
        if getattr(criterion, "reduction", "none") == "none":
            raise ValueError(
                _CANNOT.format("its criterion has no reduction to replace")
            )
        apart, weighted = copy.copy(criterion), copy.copy(criterion)
        apart.reduction = "none"
        for inputs, rows in self.batches:
            unused = [weights[rows]]

            def forward(*args: Any, each: Tensor = unused[0], **kwargs: Any) -> Tensor:
                unused.clear()  # noqa: B023
                loss, losses = criterion(*args, **kwargs), apart(*args, **kwargs)
                if losses.shape[:1] != each.shape:
                    raise ValueError(_CANNOT.format("its losses are not one a row"))
                # This keeps the criterion's own scale, be it a mean or a sum.
                scale = (loss / losses.sum()).nan_to_num(0, 0, 0).detach()
                return scale * (each.to(losses) @ losses.reshape(len(each), -1)).sum()

            weighted.forward = forward
            with changed([(net, "criterion_", weighted)]):
                yield inputs, y[rows]
            if unused and self.training:
                raise ValueError(_CANNOT.format("its get_loss skips the criterion"))
