"""Translating a net's settings that name labels, while it trains on 0, 1, 2, ..."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from skorch.dataset import Dataset
from torch.utils import data

from ..._arrays.labels import (
    are_column_numbers,
    as_labels,
    distinct,
    find_columns,
    preview,
)
from ..._arrays.rows import dataset_targets
from ..._compat import SCORER_OPTIONS
from ..._seeding import seeded
from ..._typing import Array, Data, Net
from ..data.inputs import cast_batch
from ..tensors import ARRAYS, as_tensor, list_tensors, map_tensors

Cast = Callable[[Data], Data]
Change = tuple[object, str, object]  # an object, its attribute, and a new value


@contextmanager
def changed(changes: Iterable[Change]) -> Iterator[None]:
    """Set attributes temporarily, bypassing skorch's `__setattr__`."""
    with ExitStack() as undo:
        for owner, name, value in changes:
            if name in (held := vars(owner)):
                undo.callback(held.__setitem__, name, held[name])
            else:
                undo.callback(held.pop, name)
            held[name] = value
        yield


def label_changes(net: Net, labels: Array, dtype: Any, cast: Cast) -> Iterator[Change]:
    """Yield the changes that replace each label in a net's settings by its position."""
    if net.train_split and (valid := predefined_rows(net.train_split)) is not None:
        valid = _encode_dataset(valid, labels, dtype, cast)
        yield net, "train_split", _FixedSplit(valid)
    if not np.array_equal(labels, np.arange(len(labels))):
        if getattr(net, "classes", None) is not None:
            yield net, "classes", np.arange(len(labels))
        yield from _scorer_changes(net, labels)
        yield from _loss_changes(net, labels)


class _FixedSplit(NamedTuple):
    valid: data.Dataset

    def __call__(self, dataset: Data, *args: object, **params: object) -> tuple:
        return dataset, self.valid


def predefined_rows(split: Callable[..., Any]) -> Any:
    """Return a split's fixed validation set, as from `predefined_split`, or `None`.

    Such a split is recognised by giving it no rows: it still returns validation rows.
    """
    blank = Dataset(np.zeros((0, 1)), np.zeros(0))
    try:
        with seeded(0):
            train, valid = split(blank, blank.y)
    except Exception:  # an ordinary split fails on no rows
        return None
    return valid if train is blank and valid is not None and len(valid) else None


def _encode_dataset(valid: Any, labels: Array, dtype: Any, cast: Cast) -> data.Dataset:
    if type(valid) is data.TensorDataset and len(valid.tensors) == 2:
        valid = Dataset(*valid.tensors)
    has_arrays = isinstance(valid, Dataset) and valid.y is not None
    y = valid.y if has_arrays else dataset_targets(valid)
    target = _encode_labels(as_labels(y, "the validation set's y"), labels)
    if not has_arrays:
        return _Relabelled(valid, target.astype(dtype), cast)
    if type(valid) is Dataset:
        return Dataset(cast(valid.X), target.astype(dtype))
    valid = copy.copy(valid)  # a subclass has settings of its own
    valid.X, valid.y = cast(valid.X), target.astype(dtype)
    valid.y_indexing = Dataset(valid.y).X_indexing
    return valid


def _encode_labels(y: Array, labels: Array) -> Array:
    if (columns := find_columns(y, labels)).min() >= 0:
        return columns
    # Accept labels that the user has already encoded, if that is unambiguous.
    is_clear = labels.dtype.kind not in "biuf" or len(distinct(y)) == len(labels)
    if is_clear and are_column_numbers(y, len(labels)):
        return y
    raise ValueError(
        f"The validation set of the net's train_split has labels that y lacks: "
        f"{preview(distinct(y[columns < 0]))}. Label it like y, whose classes are "
        f"{preview(labels)}, or name them all with the net's `classes`."
    )


class _Relabelled(data.Dataset):
    """Another Dataset's rows, with new labels and the dtypes that the net takes."""

    def __init__(self, rows: Data, y: Array, cast: Cast) -> None:
        self._rows, self._y = rows, y
        first = map_tensors(lambda array: as_tensor(array)[None], rows[0][0], ARRAYS)
        first = cast(first) if isinstance(first, torch.Tensor | dict) else first
        self._dtypes = [as_tensor(a).dtype for a in list_tensors(first, ARRAYS)]

    def __len__(self) -> int:
        return len(self._y)

    def __getitem__(self, index: int) -> tuple:
        inputs, _, *rest = self._rows[index]
        return cast_batch(inputs, self._dtypes), self._y[index], *rest


def _scorer_changes(net: Net, labels: Array) -> Iterator[Change]:
    """Renumber the classes that scoring callbacks name."""
    if not hasattr(net, "callbacks_"):
        net.initialize_callbacks()
    scorers = [getattr(callback, "scoring", None) for _, callback in net.callbacks_]
    for scorer in {id(scorer): scorer for scorer in scorers}.values():
        # Where scikit-learn's scorers and ours keep their options.
        for name in {SCORER_OPTIONS, "_options"} & set(getattr(scorer, "__dict__", ())):
            options = dict(getattr(scorer, name))
            for key in {"pos_label", "labels"} & set(options):
                columns = find_columns(np.array(options[key], object).ravel(), labels)
                if len(columns) and columns.min() >= 0:
                    options[key] = columns.reshape(np.shape(options[key])).tolist()
            yield scorer, name, options


def _loss_changes(net: Net, labels: Array) -> Iterator[Change]:
    """Reorder class weights that are indexed by label. Refuse an ignored label."""
    criterion, options = net.criterion, net.get_params_for("criterion")
    ignored = options.get("ignore_index", getattr(criterion, "ignore_index", -100))
    if labels.dtype.kind in "iuf" and ignored in [*labels, *range(len(labels))]:
        raise ValueError(
            f"The criterion has ignore_index={ignored}, but the labels "
            f"{preview(labels)} are numbered from 0 for training. Drop the rows that "
            "it should ignore, and leave ignore_index unset."
        )
    weight: Any = options.get("weight", getattr(criterion, "weight", None))
    if getattr(weight, "ndim", 0) == 1 and len(weight) > len(labels):
        if not are_column_numbers(labels, len(weight)):
            return
        used = labels.astype(int)
        weight = weight[np.append(used, np.setdiff1d(np.arange(len(weight)), used))]
        if "weight" in options:
            yield net, "criterion__weight", weight
        else:
            criterion = copy.deepcopy(criterion)
            criterion.weight = weight
            yield net, "criterion", criterion
