"""The base of MLPNet and TabularNet, which build their module to suit a table."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import torch
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags, check_scalar
from skorch import NeuralNetClassifier
from skorch.callbacks import Callback
from skorch.dataset import Dataset
from skorch.utils import data_from_dataset
from torch import Tensor
from torch.utils.data import DataLoader, Subset

from .._arrays.answers import score_labels
from .._arrays.containers import is_dataset, to_host
from .._arrays.datasets import as_pair
from .._arrays.labels import as_labels, check_label_list, check_two_classes
from .._arrays.rows import count_rows, spread_rows, take_rows
from .._saved import Saved
from .._seeding import draw_seed, seeded
from .._typing import Array, Data, RandomState
from .tensors import Batch, as_tensor, with_tensors
from .training.interrupts import interruptible
from .training.label_encoding import changed, label_changes
from .training.row_weights import weighted_rows

SMALL_TABLE = 200


def check_layers(widths: Iterable[int], dropout: float) -> None:
    for width in widths:
        check_scalar(width, "module__hidden", Integral, min_val=1)
    bounds = {"min_val": 0, "max_val": 1, "include_boundaries": "left"}
    check_scalar(dropout, "module__dropout", Real, **bounds)


def flush_gradient(logits: object) -> None:
    """Round tiny gradients to zero, since arithmetic on subnormal floats is slow."""
    if isinstance(logits, Tensor) and logits.requires_grad:
        logits.register_hook(lambda grad: torch.nn.functional.hardshrink(grad, 1e-12))


class TableLoader:
    """Slice whole batches from a table; torch's loader fetches each row alone."""

    def __init__(self, dataset: Any, batch_size: int, shuffle: bool = False) -> None:
        self.X, self.y = data_from_dataset(dataset)
        self.batch_size = batch_size
        self.shuffle = shuffle

    def __len__(self) -> int:
        return math.ceil(count_rows(self.X) / self.batch_size)

    def __iter__(self) -> Iterator[tuple[Batch, Tensor | None]]:
        arrange = torch.randperm if self.shuffle else torch.arange
        order = arrange(count_rows(self.X), device="cpu")
        # Batches are equally large, so that no step has only a few leftover rows.
        for rows in np.array_split(order.numpy(), len(self)):
            y = None if self.y is None else as_tensor(self.y[rows])
            yield with_tensors(take_rows(self.X, rows)), y


class BuiltInNet(Saved, NeuralNetClassifier):
    """A subclass must define `fit`, `initialize_module` and `_check_table`."""

    _prepares_data = True  # tells wrappers to pass X and y on unchanged
    _default_batch_size = 256
    random_state: RandomState
    is_multilabel_ = False

    def _check_table(self, X: Data) -> Any:
        """Return X as the module takes it."""
        raise NotImplementedError

    def _as_floats(self, X: Data) -> Any:
        """Like `_check_table`, but a subclass may skip checks for speed."""
        return self._check_table(X)

    @property
    def classes_(self) -> Array:
        return self.classes_inferred_

    def predict(self, X: Data) -> Array:
        """Return each row's most probable label or, if multilabel, 0 or 1 for each."""
        if self.is_multilabel_:
            return (self.predict_proba(X) > 0.5).astype(int)
        columns = super().predict(X)
        return self.classes_[columns]

    def predict_proba(self, X: Data) -> Array:
        """Return the probability of each class or, if multilabel, of each label."""
        if not self.is_multilabel_:
            return super().predict_proba(X)
        return self.forward(X).double().sigmoid().numpy()

    def score(self, X: Data, y: Data, sample_weight: Data | None = None) -> float:
        """Return the accuracy. A multilabel row is right only if all its labels are."""
        return score_labels(self.predict(X), y, self.classes_, sample_weight)

    def initialize(self) -> Self:
        if not hasattr(self, "classes_inferred_"):
            raise NotFittedError(
                f"{type(self).__name__} takes its size from a table, so only fit can "
                "initialize it. Save it with joblib or pickle, not with save_params."
            )
        return super().initialize()

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if "labels_in_training_" in state:  # a checkpoint is being saved
            state["classes_inferred_"] = state.pop("labels_in_training_")
        return state

    @contextmanager
    def _fitting(self) -> Iterator[None]:
        """Seed a fit, and restore the net's attributes if the fit fails."""
        check_scalar(self.max_epochs, "max_epochs", Integral, min_val=1)
        before, state = dict(vars(self)), self.random_state
        try:
            seed = None if state is None else draw_seed(state)
            with nullcontext() if seed is None else seeded(seed, [self.device]):
                yield
        except BaseException:
            # Otherwise the old weights could be left with the new columns and classes.
            self.__dict__ = before
            raise

    def _check_labels(self, X: Data, y: Data) -> Array:
        if is_dataset(X):
            name = type(self).__name__
            raise TypeError(f"{name} trains on a table X and labels y, not a Dataset.")
        return as_labels(y)

    def _learn_classes(self, y: Array, classes: Data | None = None) -> None:
        classes = self.classes if classes is None else classes
        known = y if classes is None else check_label_list(classes, "classes")
        self.classes_inferred_ = check_two_classes(known)

    def _has_seen(self, X: Data) -> bool:
        """Tell whether the net was trained on many of these rows."""
        if is_dataset(X):
            X = np.array([to_host(as_pair(X[i])[0]) for i in spread_rows(len(X), 2000)])
        table = self._check_table(X)
        return any(sketch.overlaps(table) for sketch in self.row_sketches_)

    def _new_module(self, n_rows: int) -> None:
        self.__dict__.pop("module_", None)
        self.initialize()
        # In float32, a row's output varies slightly with the batch that it is in. On a
        # small table, float64 avoids that at no cost.
        if n_rows < SMALL_TABLE and self.device == "cpu":
            self.module_.double()

    def _run_epochs(self, X: Data, target: Array, weights: Array | None = None) -> None:
        """Train on validated X. `target` holds positions in `classes_`."""
        labels, target = self.classes_, target.astype(np.int64)
        with changed(label_changes(self, labels, np.int64, self._check_table)):
            # Scoring callbacks compare `predict` with `target`, so it must give
            # positions.
            self.labels_in_training_ = labels
            self.classes_inferred_ = np.arange(len(labels))
            with (
                weighted_rows(self, partial(Dataset, X), target, weights),
                interruptible(self),
            ):
                super().partial_fit(Dataset(X, target), target)
            self.classes_inferred_ = labels
            del self.labels_in_training_

    def get_default_callbacks(self) -> list[tuple[str, Callback]]:
        # On a small table, computing the accuracy would take longer than the epoch.
        return [c for c in super().get_default_callbacks() if c[0] != "valid_acc"]

    def on_batch_end(self, net: Any, *args: Any, **kwargs: Any) -> None:
        """Every 16 steps, zero the optimiser's tiny moments.

        Those of a dead unit would decay into subnormal floats, which are very slow.
        """
        if (len(self.history) + len(self.history[-1]["batches"])) % 16 == 0:
            for state in self.optimizer_.state.values():
                for moment in filter(torch.is_tensor, state.values()):
                    moment.masked_fill_(moment.abs() < 1e-30, 0)

    def check_data(self, X: Data, y: Data) -> None:
        """Do nothing: skorch would reset `classes_` to the labels in this y."""

    def get_dataset(self, X: Data, y: Data | None = None) -> Any:
        return X if is_dataset(X) else Dataset(self._check_table(X), y)

    def get_iterator(self, dataset: Any, training: bool = False) -> Any:
        table = dataset.dataset if isinstance(dataset, Subset) else dataset
        prefix = "iterator_train" if training else "iterator_valid"
        has_options = bool(self.get_params_for(prefix))
        is_stock = getattr(self, prefix) is DataLoader and not has_options
        if type(table) is not Dataset or not is_stock:
            return super().get_iterator(dataset, training)
        return TableLoader(dataset, self._batch_rows(len(dataset)), shuffle=training)

    def _batch_rows(self, n_rows: int) -> int:
        size = n_rows if self.batch_size == -1 else self.batch_size
        return check_scalar(size, "batch_size", Integral, min_val=1)

    def __sklearn_is_fitted__(self) -> bool:
        return self.initialized_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
