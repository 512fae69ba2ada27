"""The types that recur in signatures. scikit-learn and skorch publish none."""

from collections.abc import Callable, Iterable
from os import PathLike
from typing import Any, Protocol, TypeAlias

import numpy as np
from joblib import Memory
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
RandomState: TypeAlias = int | np.random.RandomState | None
MemoryLike: TypeAlias = str | PathLike | Memory | None
# A name, or a function of the probabilities and the samples.
Measure: TypeAlias = str | Callable[[Array, Array | None], Any]


class Data(Protocol):
    """Rows: an array, a sparse matrix, a frame, a list, a Dataset, or a dict of them.

    Labels and weights, with one item a row, come in the same containers. Code that asks
    which container it has takes `Any`.
    """

    def __len__(self) -> int: ...
    def __getitem__(self, key: Any, /) -> Any: ...


class Estimator(Protocol):
    def fit(self, *args: Any, **params: Any) -> Any: ...
    def get_params(self, deep: bool = True) -> dict[str, Any]: ...
    def set_params(self, **params: Any) -> Any: ...


class Transformer(Estimator, Protocol):
    def transform(self, X: Data) -> Data: ...


class Classifier(Estimator, Protocol):
    @property
    def classes_(self) -> Array: ...
    def predict(self, X: Data) -> Array: ...
    def predict_proba(self, X: Data) -> Array: ...


class Sampler(Classifier, Protocol):
    def sample_proba(self, X: Data) -> Array:
        """Return probabilities of shape (n_passes, n_rows, n_classes)."""


class Net(Classifier, Protocol):
    """What we use of a skorch classifier."""

    module: Any
    module_: Any
    criterion: Any
    criterion_: Any
    device: Any
    initialized_: bool
    warm_start: bool
    optimizer_: Any
    callbacks: Any
    callbacks_: list[tuple[str, Any]]
    history: Any
    dataset: Any
    iterator_valid: Any
    train_split: Any
    predict_nonlinearity: Any
    batch_size: int

    def initialize(self) -> Any: ...
    def fit_loop(self, *args: Any, **params: Any) -> Any: ...
    def initialize_callbacks(self) -> Any: ...
    def check_is_fitted(self) -> None: ...
    def get_params_for(self, prefix: str) -> dict[str, Any]: ...
    def get_dataset(self, X: Data, y: Data | None = None) -> Any: ...
    def get_iterator(self, dataset: Any, training: bool = False) -> Iterable[Any]: ...
    def evaluation_step(self, batch: Any, training: bool = False) -> Any: ...
    def forward_iter(self, X: Data) -> Iterable[Any]: ...
    def score(self, X: Data, y: Data) -> float: ...
