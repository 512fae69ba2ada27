"""A module that was trained elsewhere, as a skorch classifier."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from skorch import NeuralNetClassifier
from torch import Tensor, nn
from torch.utils import data

from .._arrays.answers import Task, as_public, as_target, has_many, score_labels
from .._arrays.containers import is_dataset
from .._arrays.datasets import as_pair, collate_of
from .._arrays.labels import encode
from .._arrays.rows import check_rows, count_rows, iter_chunks, sample_rows
from .._saved import Saved, stamped, upgrade
from .._steps.answers import score_answers
from .._steps.block import Block
from .._steps.chain import Chain, Source
from .._typing import Array, Data
from .compat import is_offloaded
from .data.inputs import batch_size_of
from .inference.output_kind import read_output
from .inference.outputs import iter_blocks
from .inference.tasks import find_task
from .isolation.closures import layers_used_by
from .isolation.devices import Portable
from .tensors import ARRAYS, Batch, list_tensors


class TrainedNet(Saved, NeuralNetClassifier):
    """Predicts with a module as it is, and cannot train it."""

    _default_batch_size = 32  # of `from_torch`

    def __init__(
        self,
        module: nn.Module,
        *,
        output: str,
        select: Callable[[Any], Tensor] | None,
        task: str,
        class_axis: int | str,
        ignore_index: int | str,
        **kwargs: Any,
    ) -> None:
        # Set these first: after its `__init__`, skorch refuses a layer as `select`.
        self.output, self.select = output, select
        self.task, self.class_axis = task, class_axis
        self.ignore_index, self.enlarges_ = ignore_index, True
        self.has_positions_ = self.is_sorted_ = False  # see `classes_`
        super().__init__(module, **kwargs)
        self._hold_select()

    def _hold_select(self) -> None:
        """Let any layers that `select` uses be copied and run as the module is."""
        if layers := layers_used_by(self.select):
            self.__dict__["select_"] = _Select(self.select, layers)

    @property
    def _output(self) -> str:
        return self.output

    @property
    def is_multilabel_(self) -> bool:
        return self.task == "multilabel"

    @property
    def device(self) -> str | None:
        """The module's device. It is `None` until setup, so skorch does not move it."""
        given = vars(self)["device"]
        return _device_of(self.module_, given) if self.initialized_ else None

    @device.setter
    def device(self, device: str | None) -> None:
        self.__dict__["device"] = device

    def infer(self, x: Batch, **fit_params: Any) -> Any:
        returned = super().infer(x, **fit_params)
        select = vars(self).get("select_", self.select)
        return returned if select is None else select(returned)

    def initialize_optimizer(self, *args: object, **kwargs: object) -> Self:
        self.optimizer_ = None
        return self

    def partial_fit(self, *args: object, **kwargs: object) -> Self:
        raise TypeError(
            "from_torch gives a net that only predicts. To train the module, put it in "
            "skorch's NeuralNetClassifier."
        )

    @property
    def classes_(self) -> Array:
        """The label of each column of `predict_proba`.

        They are sorted, as scorers assume, unless the net gives many answers. Only a
        prediction may show that it does, so an order that was read before is kept.
        """
        if self.classes is None:
            raise AttributeError("To have classes_, pass `classes` to from_torch.")
        has_many = (
            self.is_multilabel_ or self.has_positions_ or self.class_axis != "auto"
        )
        self.is_sorted_ |= not has_many
        return np.sort(self.classes) if self.is_sorted_ else self.classes

    def _read(self, X: Data, y: Array | None = None) -> tuple[Chain, Task | None]:
        task = find_task(self, lambda: sample_rows(X, 8), y, self.classes)
        output = read_output(self, "auto", lambda: X, task)
        return Chain(_Outputs(self, output, task)), task

    def predict_proba(self, X: Data) -> Array:
        chain, task = self._read(X := check_rows(X))
        (proba,) = chain.collect(X, lambda block: as_public(block.proba, task))
        if self.classes is None or (task and task.n_labels):
            return proba
        if len(self.classes) != proba.shape[-1]:
            raise ValueError(
                f"The module has {proba.shape[-1]} outputs, but there are "
                f"{len(self.classes)} classes. Give from_torch one class for each "
                "output."
            )
        return proba[..., encode(self.classes_, self.classes)]

    def score(self, X: Data, y: Data, sample_weight: Data | None = None) -> float:
        """Return the accuracy, as a wrapper's `score` does."""
        if not has_many(y):
            return score_labels(self.predict(X), y, self.classes, sample_weight)
        y = as_target(y, self.classes)[0]
        chain, task = self._read(X := check_rows(X), y)
        assert task is not None
        return score_answers(chain, X, y, task, sample_weight)

    def predict(self, X: Data) -> Array:
        proba = self.predict_proba(X)
        if self.is_multilabel_ and proba.ndim == 2:
            return (proba > 0.5).astype(int)
        columns = proba.argmax(axis=-1)
        are_named = self.classes is not None and len(self.classes) == proba.shape[-1]
        return (
            self.classes_[columns] if are_named and not self.is_multilabel_ else columns
        )

    # skorch's pickling would save the module twice, and duplicate any shared weights.
    def __getstate__(self) -> dict[str, Any]:
        if self.device in (None, "cpu", "meta"):
            return stamped(vars(self))
        return stamped({"_parcel": Portable(vars(self))})  # it loads without a GPU

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.__dict__.update(self.__dict__.pop("_parcel", {}))
        upgrade(self)
        self._hold_select()


@dataclass
class _Outputs(Source):
    estimator: TrainedNet
    output: str
    task: Task | None

    def blocks(self, X: Data) -> Iterator[Block]:
        blocks = iter_blocks(self.estimator, X, self.output, self.task)
        return (block.with_logits(block.log_proba) for block in blocks)


class _Select(nn.Module):
    def __init__(self, function: Any, layers: list[nn.Module]) -> None:
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, returned: Any) -> Any:
        return self.function(returned)


class PreprocessingNet(TrainedNet):
    """Also turns each batch of raw rows into the module's input."""

    def __init__(
        self, module: nn.Module, *, preprocess: Callable[[Data], Batch], **kwargs: Any
    ) -> None:
        self.preprocess = preprocess
        super().__init__(module, **kwargs)

    def get_dataset(self, X: Any, y: Any = None) -> data.Dataset:
        return X if is_dataset(X) else _RawRows(X)

    def get_iterator(self, dataset: Any, training: bool = False) -> Iterator[Batch]:
        X = dataset.X if isinstance(dataset, _RawRows) else dataset
        for rows in iter_chunks(X, batch_size_of(self)):
            try:
                yield self._as_batch(rows)
            except _Unpadded:
                yield from map(self._as_batch, iter_chunks(rows, 1))

    def _as_batch(self, rows: Data) -> Batch:
        inputs = self.preprocess(_raw_batch(rows))
        return _stack_lists(inputs), torch.zeros(count_rows(rows))


class _Unpadded(ValueError):
    """Lists of unequal length cannot be stacked into a batch."""


def _stack_lists(inputs: Batch, leaves: Any = int | float) -> Batch:
    """Turn lists of numbers into arrays. Lists of tensors stay lists."""
    if isinstance(inputs, Mapping):
        if hasattr(inputs, "convert_to_tensors"):  # a Hugging Face tokenizer's output
            leaves |= np.ndarray
        return {key: _stack_lists(value, leaves) for key, value in inputs.items()}
    if not (isinstance(inputs, list) and list_tensors(inputs[:1], leaves)):
        return inputs
    try:
        return np.array(inputs)
    except ValueError as error:
        raise _Unpadded("preprocess returned lists of unequal length.") from error


class _RawRows(data.Dataset):
    def __init__(self, X: Data) -> None:
        self.X = X

    def __len__(self) -> int:
        return count_rows(self.X)

    def __getitem__(self, index: int) -> tuple:
        """Return a placeholder, since a row's shape is unknown until preprocessing."""
        return None, None


def _raw_batch(rows: Data) -> Data:
    """Return rows for `preprocess`. Texts and other objects become a list."""
    if is_dataset(rows):
        items = [rows[row] for row in range(len(rows))]
        if (collate := collate_of(rows)) is not None:
            batch = collate(items)
            is_texts = isinstance(batch, list) and isinstance(batch[0], str)
            return batch if is_texts else as_pair(batch)[0]
        inputs = [as_pair(item)[0] for item in items]
        is_even = all(
            isinstance(x, ARRAYS) and x.shape == inputs[0].shape for x in inputs
        )
        return data.default_collate(inputs) if is_even else inputs
    is_flat = len(getattr(rows, "shape", ())) == 1 and not isinstance(rows, Tensor)
    is_objects = is_flat and np.asarray(rows).dtype.kind in "OUT"
    return np.asarray(rows).tolist() if is_objects else rows


def _device_of(module: nn.Module, default: str) -> str:
    first = next(chain(module.parameters(), module.buffers()), None)
    if first is not None and first.is_meta and is_offloaded(module):
        return "cpu"  # accelerate's hooks move the inputs
    return default if first is None else str(first.device)


def check_module(module: object) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a trained torch.nn.Module; got {module!r}.")
    return module


def adapt(
    module: nn.Module,
    classes: Array | None,
    preprocess: Callable[[Data], Batch] | None,
    device: Any,
    **params: Any,
) -> TrainedNet:
    """Return an initialised net. The user's module stays on its device."""
    home = _device_of(module, "cpu")
    device = home if device is None else str(torch.empty(0, device=device).device)
    if device != home:
        module = copy.deepcopy(module).to(device)
    params |= {"classes": classes, "device": device, "train_split": None, "verbose": 0}
    if preprocess is None:
        return TrainedNet(module, **params).initialize()
    return PreprocessingNet(module, preprocess=preprocess, **params).initialize()
