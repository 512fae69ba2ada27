"""A net's own validation rows: keeping groups whole in them, and finding them out."""

import inspect
import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from sklearn.utils.metadata_routing import get_routing_for_object
from skorch.callbacks import Callback
from skorch.dataset import Dataset, ValidSplit
from torch.utils.data import ConcatDataset, Subset

from ..._arrays.copies import find_originals
from ..._arrays.labels import distinct, encode
from ..._arrays.splits import Split, keep_whole, make_holdout
from ..._seeding import seeded
from ..._typing import Array, Data, Net

_SPLIT = "get_split_datasets"


@dataclass(eq=False)
class SplitGuard(Callback):
    """Mends the net's split where it parts a unit's rows, and notes the result.

    It is a callback so that it stays with the net through clones and processes.
    """

    units: Array  # a number for each row; a fit on other rows is left alone
    has_groups: bool
    shuffle: bool  # if False, the last rows validate
    split_seed: int
    is_shared: bool  # whether an ensemble's members must all split alike
    is_needed: bool  # whether a step will be fitted on the validation rows

    def initialize(self) -> "SplitGuard":
        self.splits_: list[Any] = []  # the validation rows of each call to fit
        return self

    def on_train_begin(self, net: Net, y: Any = None, **kwargs: Any) -> None:
        self.splits_.append(None)
        self.is_new_ = y is not None and len(y) == len(self.units)
        if self.is_new_:
            vars(net)[_SPLIT] = partial(self._split, net, getattr(net, _SPLIT))

    def _split(self, net: Net, split: Callable, *data: Data, **params: Any) -> Any:
        vars(net).pop(_SPLIT, None)  # a checkpoint must not hold it
        if self.has_groups and _takes_groups(net.train_split):
            params = {"groups": self.units} | params
        with seeded(self.split_seed) if self.is_shared else nullcontext():
            train, valid = split(*data, **params)
        if (old := _positions(train, valid)) is None:
            return train, valid
        if self.shuffle:
            new = keep_whole(old, self.units, np.random.RandomState(self.split_seed))
        else:
            new = make_holdout(len(old[1]) / len(self.units), None, self.units, None)
        if new is old or not len(new[1]):
            return train, valid
        return tuple(Subset(train.dataset, rows.tolist()) for rows in new)

    def on_epoch_begin(self, net: Net, **datasets: Any) -> None:
        vars(net).pop(_SPLIT, None)
        if not self.is_new_:
            return
        self.is_new_ = False
        train, valid = datasets["dataset_train"], datasets["dataset_valid"]
        if (split := _positions(train, valid)) is not None:
            is_whole = not np.isin(self.units[split[1]], self.units[split[0]]).any()
            self.splits_[-1] = split[1] if is_whole else None
        elif valid is not None and self.is_needed:
            self.splits_[-1] = _without_copies(valid, train)


def _positions(train: Any, valid: Any) -> Split | None:
    """Return the rows of a split, if it divides one dataset in two."""
    are_parts = isinstance(train, Subset) and isinstance(valid, Subset)
    if not (are_parts and train.dataset is valid.dataset):
        return None
    split = np.asarray(train.indices, int), np.asarray(valid.indices, int)
    return None if np.isin(*split).any() else split


def _without_copies(valid: Any, train: Any) -> Any:
    """Return the rows of a predefined set that are not among the training rows."""
    with seeded(0):
        originals = find_originals(ConcatDataset([train, valid]))[len(train) :]
    new = np.flatnonzero(originals >= len(train))
    return Subset(valid, new.tolist()) if 2 * len(new) > len(valid) else None


def _takes_groups(split: Any) -> bool:
    if isinstance(split, ValidSplit):
        return bool(get_routing_for_object(split.cv).consumes("split", ["groups"]))
    return "groups" in inspect.signature(split).parameters


def add_guard(net: Net, name: str, guard: SplitGuard) -> None:
    net.callbacks = [(name, guard), *(net.callbacks or [])]


def remove_guard(net: Any, name: str) -> Any:
    """Remove a guard, and return the net's validation rows, or `None`.

    They are positions among the rows of its fit, or a Dataset of other rows.
    """
    splits: list[Any] = []
    for attribute in ("callbacks", "callbacks_"):
        callbacks: Any = getattr(net, attribute, None)
        for pair in callbacks if isinstance(callbacks, list) else ():
            if isinstance(pair, tuple) and pair[0] == name:
                splits = getattr(pair[1], "splits_", [])
                rest = [other for other in callbacks if other is not pair]
                vars(net)[attribute] = rest or (
                    None if attribute == "callbacks" else []
                )
    # A net's own `fit` may train in stages, which must all leave out the same rows.
    if not splits or any(split is None for split in splits) or len(splits[0]) < 2:
        return None
    if isinstance(splits[0], np.ndarray):
        return splits[0] if all(np.array_equal(splits[0], s) for s in splits) else None
    return splits[0]


def try_split(net: Net, y: Array, seed: int) -> Any:
    """Return what the net's split holds out of blank rows with these labels, if any."""
    if not net.train_split or net.callbacks == "disable":
        return None
    target = encode(y, distinct(y)) if y.ndim == 1 else np.zeros(len(y), int)
    rows = Dataset(np.arange(len(y), dtype=np.float32)[:, None], target)
    with suppress(Exception), seeded(seed), warnings.catch_warnings(action="ignore"):
        train, valid = net.train_split(rows, target)
        if valid is not train and len(valid) > 1:
            split = _positions(train, valid)
            return valid if split is None else split[1]
    return None
