"""A module that was trained elsewhere, as a skorch classifier."""

import copy
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from skorch import NeuralNetClassifier
from torch import Tensor, nn
from torch.utils import data

from .._arrays.answers import as_public, is_multilabel
from .._arrays.containers import is_dataset
from .._arrays.datasets import as_pair, collate_of
from .._arrays.labels import encode
from .._arrays.logits import log_softmax
from .._arrays.rows import check_rows, count_rows, iter_chunks
from .._saved import Saved, stamped, upgrade
from .._typing import Array, Data
from .data.inputs import batch_size_of
from .inference.output_kind import read_output
from .inference.outputs import iter_blocks
from .inference.tasks import find_task
from .tensors import ARRAYS, Batch, list_tensors


class TrainedNet(Saved, NeuralNetClassifier):
    """Predicts with a module as it is, and cannot train it."""

    def __init__(
        self,
        module: nn.Module,
        *,
        output: str,
        select: Callable[[Any], Tensor] | None,
        task: str,
        class_axis: int | str,
        **kwargs: Any,
    ) -> None:
        # Set these first: after its `__init__`, skorch refuses a layer as `select`.
        self.output, self.select = output, select
        self.task, self.class_axis = task, class_axis
        self.has_positions_ = False  # until a prediction shows otherwise
        super().__init__(module, **kwargs)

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
        return returned if self.select is None else self.select(returned)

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
        """The labels, sorted as scorers assume, unless the net has many answers."""
        if self.classes is None:
            raise AttributeError("To have classes_, pass `classes` to from_torch.")
        has_many = (
            self.is_multilabel_ or self.has_positions_ or self.class_axis != "auto"
        )
        return self.classes if has_many else np.sort(self.classes)

    def predict_proba(self, X: Data) -> Array:
        X = check_rows(X)
        task = find_task(self, lambda: X, None, self.classes)
        self.has_positions_ = task is not None and not is_multilabel(task)
        blocks = iter_blocks(self, X, read_output(self, "auto", lambda: X, task), task)
        parts = [as_public(np.exp(log_softmax(b.log_proba)), task) for b in blocks]
        if self.classes is None:
            return np.concatenate(parts)
        if len(self.classes) != parts[0].shape[-1]:
            raise ValueError(
                f"The module has {parts[0].shape[-1]} outputs, but there are "
                f"{len(self.classes)} classes. Give from_torch one class for each "
                "output."
            )
        return np.concatenate(parts)[..., encode(self.classes_, self.classes)]

    def predict(self, X: Data) -> Array:
        proba = self.predict_proba(X)
        if self.is_multilabel_ and not self.has_positions_:
            return (proba > 0.5).astype(int)
        columns = proba.argmax(axis=-1)
        return columns if self.classes is None else self.classes_[columns]

    # skorch's pickling would save the module twice, and duplicate any shared weights.
    def __getstate__(self) -> dict[str, Any]:
        return stamped(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        upgrade(self)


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
    return default if first is None else str(first.device)


def adapt(
    module: object,
    classes: Array | None,
    preprocess: Callable[[Data], Batch] | None,
    device: Any,
    **params: Any,
) -> TrainedNet:
    """Return an initialised net. The user's module stays on its device."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a trained torch.nn.Module; got {module!r}.")
    home = _device_of(module, "cpu")
    device = home if device is None else str(torch.empty(0, device=device).device)
    if device != home:
        module = copy.deepcopy(module).to(device)
    params |= {"classes": classes, "device": device, "train_split": None, "verbose": 0}
    if preprocess is None:
        return TrainedNet(module, **params).initialize()
    return PreprocessingNet(module, preprocess=preprocess, **params).initialize()
