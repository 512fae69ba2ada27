"""The nets that speed is measured on, and the plain loop that they are run in."""

import copy
from itertools import pairwise

import numpy as np
import torch
from sklearn.frozen import FrozenEstimator
from skorch import NeuralNetClassifier
from torch import nn

from skuncertain import MCDropoutClassifier, MLPNet

N_PASSES = 20


def mlp(*widths, p=0.3, norm=nn.Identity):
    layers = []
    for n_in, n_out in pairwise(widths[:-1]):
        layers += [nn.Linear(n_in, n_out), norm(n_out), nn.ReLU(), nn.Dropout(p)]
    return nn.Sequential(*layers, nn.Linear(*widths[-2:]))


class HandWritten(nn.Module):
    def __init__(self, norm=nn.Identity):
        super().__init__()
        self.first, self.second = nn.Linear(54, 256), nn.Linear(256, 256)
        self.first_norm, self.second_norm = norm(256), norm(256)
        self.drop, self.last = nn.Dropout(0.3), nn.Linear(256, 7)

    def forward(self, X):
        X = self.drop(torch.relu(self.first_norm(self.first(X))))
        X = self.drop(torch.relu(self.second_norm(self.second(X))))
        return self.last(X)


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), mlp(1600, 128, 10, p=0.5)),
    )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(16, 64, 2, dropout=0.3, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(0.3), nn.Linear(64, 4))

    def forward(self, X):
        return self.head(self.lstm(X)[0][:, -1])


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
        self.embed, self.head = nn.Linear(16, 64), nn.Linear(64, 4)
        self.encode = nn.TransformerEncoder(layer, 2)

    def forward(self, X):
        return self.head(self.encode(self.embed(X)).mean(1))


def rows(*shape):
    return np.random.default_rng(0).standard_normal(shape, dtype=np.float32)


def as_net(module):
    return NeuralNetClassifier(module, criterion=nn.CrossEntropyLoss).initialize()


def sampler(net, X, n_passes=N_PASSES, seed=0):
    model = MCDropoutClassifier(FrozenEstimator(net), n_passes=n_passes)
    return model.set_params(random_state=seed).fit(X[:16])


def cases():
    table = rows(20_000, 54)
    yield "MLP 54-256-256-7", as_net(mlp(54, 256, 256, 7)), table
    yield "  with BatchNorm", as_net(mlp(54, 256, 256, 7, norm=nn.BatchNorm1d)), table
    yield "  hand-written", as_net(HandWritten()), table
    yield "  hand-written, BatchNorm", as_net(HandWritten(nn.BatchNorm1d)), table
    wide = mlp(784, 512, 512, 512, 10, p=0.5)
    yield "MLP 784-512-512-512-10", as_net(wide), rows(8_000, 784)
    table = rows(50_000, 12)
    yield "MLPNet", MLPNet(max_epochs=1).fit(table, table[:, 0] > 0), table
    yield "CNN, dropout in head", as_net(cnn()), rows(2_000, 1, 28, 28)
    yield "LSTM", as_net(Recurrent()), rows(1_000, 32, 16)
    yield "Transformer", as_net(Transformer()), rows(256, 32, 16)


@torch.inference_mode()
def loop(module, X, batch_size, n_passes=N_PASSES):
    """Return the variance of the favoured class, as `predict_uncertainty` does."""
    parts = []
    for batch in torch.from_numpy(X).split(batch_size):
        samples = torch.stack([module(batch).softmax(1) for _ in range(n_passes)])
        top = samples.mean(0).argmax(1)
        parts.append(samples[:, torch.arange(len(top)), top].var(0, correction=0))
    return torch.cat(parts)


def with_dropout_on(module):
    plain = copy.deepcopy(module).train()
    for layer in plain.modules():
        layer.training = not hasattr(layer, "running_mean")
    return plain
