"""Training on a Dataset one batch at a time, with our encoded labels."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from ..._arrays.datasets import Collate, as_pair, collate_of
from ..._arrays.labels import NO_LABEL
from ..._typing import Array, Data, Net
from ..data.inputs import as_arguments, batch_size_of, cast_batch, keeps_order
from ..tensors import Batch, list_tensors, with_tensors
from .label_encoding import Change


def collate_changes(
    net: Net, X: Data, dtypes_of: Callable[[Batch], list[torch.dtype]]
) -> Iterator[Change]:
    """Yield the collate functions with which the net can batch a `LabelledDataset`."""
    for name in ("iterator_train__collate_fn", "iterator_valid__collate_fn"):
        collate = collate_of(X) or vars(net).get(name, data.default_collate)
        few = collate([X[row] for row in range(min(2, len(X), batch_size_of(net)))])
        inputs = as_arguments(net, whole := as_pair(few)[0])
        key = None if inputs is whole else next(k for k in whole if whole[k] is inputs)
        yield net, name, _Collator(collate, dtypes_of(with_tensors(inputs)), key)


class _Item(NamedTuple):
    row: Any  # as the user's dataset gave it, for the user's collate function
    label: Any


class LabelledDataset(data.Dataset):
    def __init__(self, rows: Data, y: Array) -> None:
        self._rows, self._y = rows, y

    def __len__(self) -> int:
        return len(self._y)

    def __getitem__(self, index: int) -> _Item:
        return _Item(self._rows[index], self._y[index])


class _Collator(NamedTuple):
    collate: Collate
    dtypes: list[torch.dtype]
    key: str | None = None  # of the one input that the module takes from a dict

    def __call__(self, items: list[Any]) -> Batch:
        if not isinstance(items[0], _Item):  # rows of a predefined validation set
            inputs, *rest = as_pair(self.collate(items))
            return inputs if self.key is None else inputs[self.key], *rest
        rows = [item.row for item in items]
        inputs, given, *_ = as_pair(self.collate(rows[:]))
        labels = torch.from_numpy(np.array([item.label for item in items]))
        is_stock = self.collate is data.default_collate
        if not is_stock and not keeps_order(self.collate, rows):
            labels = labels[self._order_of(given, rows, labels)]
        inputs = cast_batch(
            inputs if self.key is None else inputs[self.key], self.dtypes
        )
        return inputs, labels if is_stock or labels.ndim < 2 else _repad(
            labels, given, inputs
        )

    def _order_of(self, given: Any, rows: list[Any], labels: torch.Tensor) -> list[int]:
        """For each row of a reordered batch, find an original row with its label."""
        own = [as_pair(self.collate([row]))[1] for row in rows]
        if given is not None:
            keys = [np.asarray(label).item() for label in own]
            if len(set(zip(keys, labels.tolist(), strict=True))) == len(set(keys)):
                return [keys.index(key) for key in np.ravel(given).tolist()]
        raise ValueError(
            "The collate function changes the order of its rows, so a separate y "
            "cannot be matched to them. Let the Dataset yield the labels, or make the "
            "collate function keep the order."
        )


def _repad(labels: torch.Tensor, given: Any, inputs: Batch) -> torch.Tensor:
    """Pad tags as the collate function padded this batch, not to the longest row."""
    if not (labels == NO_LABEL).any():
        return labels
    like = given if isinstance(given, torch.Tensor) else list_tensors(inputs)[0]
    if like is given and (given != NO_LABEL).sum() == (labels != NO_LABEL).sum():
        return given.masked_scatter(
            given != NO_LABEL, labels[labels != NO_LABEL].to(given)
        )
    is_spare = like.ndim > 1 and (labels[:, like.shape[1] :] == NO_LABEL).all()
    return labels[:, : like.shape[1]] if is_spare and labels.ndim == 2 else labels
