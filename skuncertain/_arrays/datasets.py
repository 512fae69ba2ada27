"""Adapting torch's Datasets and DataLoaders to the (X, y) pairs that skorch expects."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from .._typing import Data
from .containers import is_instance

LABEL_KEYS = ("labels", "label", "target", "y", "seg")
Collate = Callable[[list[Any]], Any]


class _Items:
    """A dataset's items, with the `collate_fn` of their DataLoader, if it had one."""

    def __init__(
        self, items: Data, collate: Collate | None, weights: Any = None
    ) -> None:
        self.items, self.collate, self.weights = items, collate, weights

    def __getitem__(self, index: int) -> Any:
        return self.items[int(index)]


def _torch_data() -> Any:
    """Return `torch.utils.data`, which is already imported if a Dataset exists."""
    return sys.modules["torch.utils.data"]


def subset(X: Any, positions: Data) -> Data:
    return _torch_data().Subset(X, positions)


def _source(X: Any) -> _Items:
    while is_instance(X, "torch.utils.data", "Subset"):
        X = X.dataset
    return X if isinstance(X, _Items) else _Items(X, None)


def collate_of(X: Data) -> Collate | None:
    return _source(X).collate


def sampler_weights(X: Any) -> Any:
    """Return each row's weight in its DataLoader's `WeightedRandomSampler`, if any."""
    if not is_instance(X, "torch.utils.data", "Subset"):
        return X.weights if isinstance(X, _Items) else None
    weights = sampler_weights(X.dataset)
    return None if weights is None else weights[list(X.indices)]


def load_once(X: Data) -> Data:
    """Load a small Dataset into memory, so that random augmentation happens once."""
    items = [X[row] for row in range(len(X))]
    return subset(_Items(items, collate_of(X)), range(len(items)))


def rows_of_loader(loader: Any) -> Any:
    """Return the rows that a loader draws from, as a Dataset in their own order."""
    data, dataset = _torch_data(), loader.dataset
    if isinstance(dataset, data.IterableDataset):
        return dataset
    positions: Data = range(len(dataset))
    if isinstance(loader.sampler, data.SubsetRandomSampler):
        positions = sorted(map(int, loader.sampler.indices))
    elif not _draws_all_rows(loader):
        raise ValueError(
            "The DataLoader's sampler does not draw each row of its dataset once, so "
            "it is not clear which rows are meant. Pass a loader with a batch_size and "
            "no sampler, over a Subset if you want some of the rows."
        )
    collate = None if loader.collate_fn is data.default_collate else loader.collate_fn
    is_weighted = isinstance(loader.sampler, data.WeightedRandomSampler)
    weights = loader.sampler.weights.cpu().numpy() if is_weighted else None
    return subset(_Items(dataset, collate, weights), positions)


def _draws_all_rows(loader: Any) -> bool:
    data, n_rows, batches = _torch_data(), len(loader.dataset), loader.batch_sampler
    if type(batches) is not data.BatchSampler:
        return batches is not None and sum(map(len, batches)) == n_rows
    is_weighted = isinstance(batches.sampler, data.WeightedRandomSampler)
    return len(batches.sampler.weights if is_weighted else batches.sampler) == n_rows


def as_pair(batch: Data) -> tuple:
    """Return an item or a batch as (inputs, labels), with `None` for no labels."""
    if isinstance(batch, Mapping):
        key = next((key for key in LABEL_KEYS if key in batch), None)
        return {k: v for k, v in batch.items() if k != key}, key and batch[key]
    if not isinstance(batch, tuple | list):
        return batch, None
    return (batch[0], None) if len(batch) == 1 else tuple(batch)
