"""Small nets and data for the tests."""

import numpy as np
import pandas as pd
import torch
from scipy.special import expit, softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.frozen import FrozenEstimator
from skorch import NeuralNetBinaryClassifier, NeuralNetClassifier
from torch import nn

from skuncertain import (
    DeepEnsembleClassifier,
    LaplaceClassifier,
    MatrixCalibratedClassifier,
    MCDropoutClassifier,
    NeighborCalibratedClassifier,
    NoveltyAwareClassifier,
    PriorShiftClassifier,
    SelectiveClassifier,
    TabularNet,
    TemperatureCalibratedClassifier,
)


def linear_dropout(*args, **params):
    return MCDropoutClassifier(*args, method="linear", **params)


SAMPLERS = [MCDropoutClassifier, DeepEnsembleClassifier, LaplaceClassifier]
CALIBRATORS = [TemperatureCalibratedClassifier, MatrixCalibratedClassifier]
SHIFTS = [PriorShiftClassifier, NoveltyAwareClassifier]
WRAPPERS = [
    *SAMPLERS,
    *CALIBRATORS,
    NeighborCalibratedClassifier,
    *SHIFTS,
    SelectiveClassifier,
]


def blobs(n_rows=240, n_classes=3, seed=0):
    """Overlapping classes in four columns, so that some rows are always wrong."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(n_rows) % n_classes
    X = rng.normal(size=(n_rows, 4)) + 1.8 * np.eye(4)[y]
    return X.astype(np.float32), y


class Dense(nn.Module):
    def __init__(self, n_out=3, dropout=0.3, batch_norm=False, last=None):
        super().__init__()
        self.first = nn.Linear(4, 16)
        self.norm = nn.BatchNorm1d(16) if batch_norm else nn.Identity()
        self.dropout = nn.Dropout(dropout)
        self.second = nn.Linear(16, n_out)
        self.last = last

    def forward(self, X):
        z = self.second(self.dropout(self.norm(self.first(X)).relu()))
        if self.last is None:
            return z
        return z.sigmoid() if self.last == "sigmoid" else getattr(z, self.last)(-1)


class Forward(nn.Module):
    """A module from a function of (self, X) and named layers."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, X):
        return self.function(self, X)


class Softmax(ClassifierMixin, BaseEstimator):
    """A classifier whose rows are its logits."""

    def fit(self, X, y=None):
        self.classes_ = np.arange(X.shape[1])
        return self

    def predict_proba(self, X):
        return softmax(X.astype(float), axis=1)


QUICK = {
    "max_epochs": 6,
    "lr": 0.03,
    "batch_size": 64,
    "optimizer": torch.optim.Adam,
    "train_split": None,
    "verbose": 0,
}


def net(module=Dense, **params):
    defaults = QUICK | {"criterion": nn.CrossEntropyLoss}
    return NeuralNetClassifier(module, **defaults | params)


def binary_net(module=Dense, **params):
    sizes = {"module__n_out": 1} if module is Dense else {}
    return NeuralNetBinaryClassifier(module, **QUICK | sizes | params)


def frozen(module, make=net, **params):
    """Wrap a module as it is, as one does with loaded weights."""
    if not list(module.parameters()):
        module.unused = nn.Parameter(torch.zeros(1))  # an optimiser needs one
    return FrozenEstimator(make(module, **params).initialize())


def state_of(module):
    """Everything about a module that a prediction could disturb."""
    tensors = {name: value.tolist() for name, value in module.state_dict().items()}
    return tensors, [layer.training for layer in module.modules()]


def global_generators():
    numpy_state = np.random.get_state()  # noqa: NPY002
    return torch.get_rng_state().tolist(), numpy_state[1].tolist(), numpy_state[2]


def raw_table(n_rows=600, seed=0):
    """A frame with every kind of column, its labels, and their true probabilities."""
    rng = np.random.default_rng(seed)
    income, shop = rng.lognormal(8, 1, n_rows), rng.integers(40, size=n_rows)
    job = rng.choice(np.array(["cook", "clerk", "nurse", None]), n_rows)
    is_hidden, owner = rng.random((2, n_rows)) < 0.3
    X = pd.DataFrame(
        {
            "age": rng.integers(18, 80, n_rows),
            "income": np.where(is_hidden, np.nan, income),
            "job": job,
            "shop": [f"shop {number}" for number in shop],
            "region": pd.Categorical(rng.integers(1, 4, n_rows)),
            "owner": owner,
            "constant": 1.0,
            "id": [f"{seed}-{row}" for row in range(n_rows)],
        }
    )
    logit = (
        2.0 * (X["age"] < 30) + 1.5 * is_hidden + 2 * (shop < 10) - 2 * (job == "cook")
    )
    risk = expit(logit.to_numpy() - 1)
    return X, np.where(rng.random(n_rows) < risk, "late", "good"), risk


def tabular_net(**params):
    quick = {"n_members": 3, "module__hidden": 16, "max_epochs": 4, "lr": 0.02}
    return TabularNet(**quick | params)
