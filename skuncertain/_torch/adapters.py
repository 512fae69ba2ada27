"""A module that was trained elsewhere, as a skorch classifier.

Saved models name the classes of this file, so they must keep their import paths.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import torch
from skorch import NeuralNetClassifier
from torch import Tensor, nn
from torch.utils import data

from .._arrays.containers import is_dataset
from .._arrays.datasets import as_pair, collate_of
from .._arrays.logits import normalise
from .._arrays.rows import check_rows, count_rows, iter_runs
from .._typing import Array, Data
from .batches import batch_size_of
from .reading import iter_logits
from .tensors import ARRAYS, Batch


class TrainedNet(NeuralNetClassifier):
    """Predicts with a module as it is, and cannot train it."""

    def __init__(self, module: nn.Module, *, output: str, **kwargs: Any) -> None:
        super().__init__(module, **kwargs)
        self.output = output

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
        """The labels, sorted as scikit-learn's scorers assume."""
        if self.classes is None:
            raise AttributeError("To have classes_, pass `classes` to from_torch.")
        return np.sort(self.classes)

    def predict_proba(self, X: Data) -> Array:
        logits = np.concatenate(list(iter_logits(self, check_rows(X), self.output)))
        if self.classes is not None and len(self.classes) != logits.shape[1]:
            raise ValueError(
                f"The module has {logits.shape[1]} outputs, but there are "
                f"{len(self.classes)} classes."
            )
        proba = np.exp(normalise(logits))
        return proba if self.classes is None else proba[:, np.argsort(self.classes)]

    def predict(self, X: Data) -> Array:
        columns = self.predict_proba(X).argmax(axis=1)
        return columns if self.classes is None else self.classes_[columns]

    # skorch would save the module twice, and lose what it shares with others.
    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)


class PreprocessingNet(TrainedNet):
    """Also turns each batch of raw rows into the module's input."""

    def __init__(
        self, module: nn.Module, *, preprocess: Callable[[Data], Batch], **kwargs: Any
    ) -> None:
        super().__init__(module, **kwargs)
        self.preprocess = preprocess

    def get_dataset(self, X: Data, y: Data = None) -> data.Dataset:
        return X if is_dataset(X) else _RawRows(X)

    def get_iterator(self, dataset: Any, training: bool = False) -> Iterator[Batch]:
        source = dataset.X if isinstance(dataset, _RawRows) else dataset
        for rows in iter_runs(source, batch_size_of(self)):
            yield self.preprocess(_raw_batch(rows)), torch.zeros(count_rows(rows))


class _RawRows(data.Dataset):
    def __init__(self, X: Data) -> None:
        self.X = X

    def __len__(self) -> int:
        return count_rows(self.X)

    def __getitem__(self, index: int) -> tuple:
        """Return nothing with a shape: only preprocessing shows a row's."""
        return None, None


def _raw_batch(rows: Data) -> Data:
    """Return rows as they were held, but texts and other objects as a list."""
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
    tensors = [*module.parameters(), *module.buffers()]
    home = tensors[0].device if tensors else torch.device("cpu")
    device = home if device is None else torch.empty(0, device=device).device
    if device != home:
        module = copy.deepcopy(module).to(device)
    params |= {"classes": classes, "device": None, "train_split": None, "verbose": 0}
    if preprocess is None:
        net = TrainedNet(module, **params).initialize()
    else:
        net = PreprocessingNet(module, preprocess=preprocess, **params).initialize()
    net.device = str(device)  # only now, so that skorch does not move the module
    return net
