"""A skorch classifier for tables that needs no torch code."""

import copy
import itertools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from scipy import sparse
from sklearn.preprocessing import StandardScaler
from sklearn.utils import Tags, check_array, check_consistent_length
from sklearn.utils.validation import validate_data
from skorch.callbacks import Callback
from torch import Tensor, nn
from torch.utils.data import Subset

from .._arrays.answers import (
    ONE_HOT_REMEDY,
    as_target,
    check_label_names,
    has_many,
    is_one_hot,
)
from .._arrays.containers import column_names, to_host
from .._arrays.copies import find_originals
from .._arrays.labels import encode, respell
from .._arrays.rows import has_fitted_columns, refuse_columns
from .._arrays.sketch import RowSketch
from .._arrays.splits import make_holdout
from .._arrays.validation import check_weights
from .._typing import Array, Data, Net, RandomState
from .built_in_net import SMALL_TABLE, BuiltInNet, check_layers, flush_gradient
from .data.inputs import check_precision
from .tensors import as_tensor, has_float64
from .training.label_encoding import changed

# If a column's mean is this many times its scale, float32 keeps only three digits of
# the column's variation.
_FAR = 1e4
_MOST_SKETCHES = 16  # `partial_fit` recognises the rows of this many earlier calls


class MLP(nn.Module):
    """Standardise the columns, then apply dense layers with dropout."""

    mean: Tensor
    scale: Tensor

    def __init__(
        self,
        n_features: int,
        n_classes: int,
        hidden: int | Sequence[int],
        dropout: float,
    ) -> None:
        super().__init__()
        widths = [n_features, *np.atleast_1d(hidden).tolist()]
        check_layers(widths[1:], dropout)
        self.register_buffer("mean", torch.zeros(n_features))
        self.register_buffer("scale", torch.ones(n_features))
        self.layers = nn.Sequential()
        for n_in, n_out in itertools.pairwise(widths):
            self.layers.extend([nn.Linear(n_in, n_out), nn.ReLU(), nn.Dropout(dropout)])
        self.layers.append(nn.Linear(widths[-1], n_classes))

    def forward(self, X: Tensor) -> Tensor:
        scaled = (X.to(self.mean.dtype) - self.mean) / self.scale
        if scaled.dtype == torch.float64:  # the layers may be float32 all the same
            scaled = scaled.to(next(self.layers.parameters()).dtype)
        return self.layers(scaled)


def validation_split(dataset: Any, y: Array) -> tuple[Any, Any]:
    """Hold out a tenth of the rows for early stopping, unless the table is small."""
    if len(y) < SMALL_TABLE:
        return dataset, None
    rng = np.random.RandomState(int(torch.randint(2**31, (), device="cpu")))
    train, valid = make_holdout(0.1, y, find_originals(dataset.X), rng)
    return Subset(dataset, train.tolist()), Subset(dataset, valid.tolist())


class StopOnPlateau(Callback):
    """Halve the learning rate when the validation loss stalls, then stop early.

    The weights of the best epoch are restored at the end.
    """

    def __init__(self, patience: int = 12) -> None:
        self.patience = patience

    def on_train_begin(self, net: Net, **kwargs: Any) -> None:
        self.best_loss_, self.misses_ = math.inf, 0
        self.best_weights_: dict[str, Tensor] | None = None

    def on_epoch_end(self, net: Net, **kwargs: Any) -> None:
        loss = net.history[-1].get("valid_loss")
        if loss is None:
            return
        self.misses_ = 0 if loss < self.best_loss_ - 1e-4 else self.misses_ + 1
        if loss < self.best_loss_:
            self.best_loss_ = loss
            self.best_weights_ = copy.deepcopy(net.module_.state_dict())
        if self.misses_ >= self.patience:
            raise KeyboardInterrupt  # skorch's signal to stop training
        if self.misses_ and self.misses_ % 4 == 0:
            for group in net.optimizer_.param_groups:
                group["lr"] /= 2

    def on_train_end(self, net: Net, **kwargs: Any) -> None:
        if self.best_weights_ is not None:
            net.module_.load_state_dict(self.best_weights_)
            self.best_weights_ = None


def _scales(X: Any) -> tuple[Array, Array]:
    scaler = StandardScaler(with_mean=False).fit(X.astype(np.float64, copy=False))
    # The lower limit keeps a rare indicator from being scaled into an outlier.
    span = np.ravel(as_tensor(X.max(axis=0) - X.min(axis=0)))
    return scaler.mean_, np.maximum(scaler.scale_, span / 10)


class MLPNet(BuiltInNet):
    """A multilayer perceptron (MLP) for numeric tables, which needs no torch code.

    It takes its numbers of inputs and outputs from the data, and standardises the
    columns itself. X may be dense or sparse. y holds one label for each row or, for
    multilabel classification, a column of 0 and 1 for each label. Each hidden layer is
    followed by dropout [1]_, and the weights are trained by AdamW [2]_.

    If X has 200 rows or more, a tenth of them are held out for early stopping. Training
    stops when the loss on those rows has not improved for 12 epochs, and the weights of
    the best epoch are kept.

    Read more in the :doc:`User Guide </start>`.

    Parameters
    ----------
    module__hidden : int or sequence of int, default=(128, 128)
        Width of each hidden layer. An int gives one hidden layer.
    module__dropout : float, default=0.2
        Dropout rate after each hidden layer.
    lr : float, default=0.003
        Initial learning rate. It is halved after every four epochs in a row in which
        the loss on the held-out rows does not improve.
    max_epochs : int, default=100
        Maximum number of epochs.
    batch_size : int, default=256
        Maximum number of rows in a training step.
    random_state : int, RandomState instance or None, default=None
        Makes training repeatable. `None` draws from torch's global generator.
    **kwargs : dict
        Any other parameter of :class:`skorch.classifier.NeuralNetClassifier`, such as
        `device`. Use `classes` to list all classes if some do not occur in y.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted. For a multilabel y, the names or positions of its columns.
    is_multilabel_ : bool
        Whether y had a column for each of several labels.
    n_features_in_ : int
        Number of columns seen in fit.
    feature_names_in_ : ndarray of shape (n_features,)
        Names of those columns, if X was a frame whose column names are all strings.

    See Also
    --------
    skuncertain.TabularNet : A calibrated ensemble that also takes strings and NaN.
    skuncertain.MCDropoutClassifier : Estimates uncertainty from this net's dropout.
    sklearn.neural_network.MLPClassifier : scikit-learn's MLP, which has no dropout.

    References
    ----------
    .. [1] N. Srivastava, G. Hinton, A. Krizhevsky, I. Sutskever and R. Salakhutdinov,
       "Dropout: A Simple Way to Prevent Neural Networks from Overfitting", Journal of
       Machine Learning Research, 2014.
    .. [2] I. Loshchilov and F. Hutter, "Decoupled Weight Decay Regularization", ICLR,
       2019.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from skuncertain import MLPNet
    >>> X, y = load_wine(return_X_y=True)
    >>> net = MLPNet(module__hidden=32, random_state=0).fit(X[::2], y[::2])
    >>> net.score(X[1::2], y[1::2]) > 0.9
    True
    """

    # With metadata routing on, request the weights by default, as the wrappers do.
    __metadata_request__fit: ClassVar = {"sample_weight": True}

    def __init__(
        self,
        *,
        module__hidden: int | Sequence[int] = (128, 128),
        module__dropout: float = 0.2,
        lr: float = 3e-3,
        max_epochs: int = 100,
        batch_size: int = 256,
        random_state: RandomState = None,
        **kwargs: Any,
    ) -> None:
        defaults = {
            "module": MLP,
            "criterion": nn.CrossEntropyLoss,
            "optimizer": torch.optim.AdamW,
            "train_split": validation_split,
            "verbose": 0,
        }
        super().__init__(
            module__hidden=module__hidden,
            module__dropout=module__dropout,
            lr=lr,
            max_epochs=max_epochs,
            batch_size=batch_size,
            **defaults | kwargs,
        )
        self.random_state = random_state

    def fit(self, X: Data, y: Data, sample_weight: Data | None = None) -> Self:
        """Build a module that suits X and y, and train it."""
        restart = not (self.warm_start and self.initialized_)
        return self._train(X, y, None, sample_weight, restart)

    def partial_fit(
        self,
        X: Data,
        y: Data,
        classes: Data | None = None,
        sample_weight: Data | None = None,
    ) -> Self:
        """Train further. The first call fixes the classes and the standardisation."""
        return self._train(X, y, classes, sample_weight, not self.initialized_)

    def _train(
        self, X: Data, y: Data, classes: Any, weights: Any, restart: bool
    ) -> Self:
        with self._fitting():
            y, names = self._check_target(X, y, restart)
            X = self._check_table(X, reset=restart)
            check_consistent_length(X, y)
            weights = check_weights(weights, len(y))
            if restart:
                if self.is_multilabel_:
                    self.classes_inferred_ = (
                        np.arange(y.shape[1]) if names is None else names
                    )
                else:
                    self._learn_classes(y, classes)
            if not weights.all():  # such rows must not even set the scale
                X, y, weights = (a[np.flatnonzero(weights)] for a in (X, y, weights))
            X = self._start(X) if restart else X
            earlier = [] if restart else self.row_sketches_[:_MOST_SKETCHES]
            self.row_sketches_: list[RowSketch] = [*earlier, RowSketch.of(X)]
            is_default = type(self.criterion_) is nn.CrossEntropyLoss
            loss = (
                nn.BCEWithLogitsLoss() if is_default and y.ndim > 1 else self.criterion_
            )
            with changed([(self, "criterion_", loss)]):
                self._run_epochs(
                    X, y if y.ndim > 1 else encode(y, self.classes_), weights
                )
        return self

    def _check_target(
        self, X: Data, y: Any, restart: bool
    ) -> tuple[Array, Array | None]:
        if restart:
            self.is_multilabel_ = has_many(y)
        if not self.is_multilabel_:
            return respell(
                self._check_labels(X, y), None if restart else self.classes_
            ), None
        y, names = as_target(y, self.classes if restart else self.classes_)
        check_label_names(names)
        if y.ndim != 2 or not np.isin(y, (0, 1)).all():
            raise ValueError(
                "Unknown label type: MLPNet takes one label for each row or, for "
                f"multilabel, a table of 0 and 1; got y of shape {y.shape}."
            )
        if restart and is_one_hot(y) and self.criterion is nn.CrossEntropyLoss:
            raise ValueError(f"y of shape {y.shape} is one-hot. {ONE_HOT_REMEDY}")
        return y, names

    def get_loss(
        self, y_pred: Tensor, y_true: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        flush_gradient(y_pred)
        y_true = y_true.to(y_pred) if self.is_multilabel_ else y_true
        return super().get_loss(y_pred, y_true, *args, **kwargs)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _check_table(self, X: Data, reset: bool = False) -> Any:
        """Return X as floats, keeping float64 in a new fit or if the module uses it."""
        if reset:
            self.columns_ = column_names(X)
        elif self.columns_ and column_names(X) not in ([], self.columns_):
            refuse_columns(X, self.columns_)
        is_wide = reset or self.module_.mean.dtype == torch.float64
        dtypes = [np.float64, np.float32] if is_wide else np.float32
        X = validate_data(
            self, to_host(X), reset=reset, accept_sparse="csr", dtype=dtypes
        )
        return sparse.csr_matrix(X) if sparse.issparse(X) else X

    def _as_floats(self, X: Data) -> Any:
        """Like `_check_table`, but quick for a clean array or frame."""
        if has_fitted_columns(X, self) and column_names(X) in ([], self.columns_):
            table = np.asarray(X)
            is_clean = table.ndim == 2 and table.dtype.kind in "biuf"
            if is_clean and np.abs(table).max() < np.finfo(np.float32).max:
                return table if has_float64(self.device) else table.astype(np.float32)
        return self._check_table(X)

    def _start(self, X: Any) -> Any:
        """Make a module that standardises X, and return X in a dtype that suits it."""
        self._new_module(X.shape[0])
        mean, scale = _scales(X)
        is_far = (np.abs(mean) > _FAR * scale).any()  # as in a timestamp column
        dtype = torch.float64 if is_far else self.module_.mean.dtype
        if not has_float64(self.device):
            check_precision(
                X, torch.zeros(1, dtype=(dtype := torch.float32), device="cpu")
            )
        if dtype != torch.float64:
            X = check_array(X, accept_sparse=True, dtype=np.float32)
            mean, scale = _scales(X)
        device = self.module_.mean.device
        self.module_.mean = as_tensor(mean, dtype).to(device)
        self.module_.scale = as_tensor(scale, dtype).to(device)
        return X

    def initialize_module(self) -> Self:
        previous = getattr(self, "module_", None)
        self.module_ = self.module(
            self.n_features_in_, len(self.classes_), **self.get_params_for("module")
        )
        # `set_params` rebuilds the module without seeing X, so keep the scaling.
        if previous is not None:
            self.module_.to(next(previous.parameters()).dtype)
            self.module_.mean, self.module_.scale = previous.mean, previous.scale
        return self

    def get_default_callbacks(self) -> list[tuple[str, Callback]]:
        return [*super().get_default_callbacks(), ("stop", StopOnPlateau())]
