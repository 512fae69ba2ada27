"""The cost of 20 passes, against a plain loop and baal with its caching."""

import copy
import multiprocessing
import resource
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from baal.bayesian.caching_utils import MCCachingModule
from baal.bayesian.dropout import MCDropoutModule
from common import load, race, show, use_one_thread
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


@torch.inference_mode()
def single_pass(module, X, batch_size):
    return [module(batch).softmax(1) for batch in torch.from_numpy(X).split(batch_size)]


def peers(module):
    plain = copy.deepcopy(module).train()
    for layer in plain.modules():
        layer.training = not isinstance(layer, nn.BatchNorm1d)
    yield "loop", plain
    if not isinstance(module, Recurrent | Transformer):  # baal misses their dropout
        yield "baal", MCCachingModule(MCDropoutModule(copy.deepcopy(module))).eval()


def at_best_batch_size(run, module, X):
    few = X[: max(256, len(X) // 5)]
    sizes = [size for size in (16, 64, 256, 1024, 4096) if size <= len(few)]
    times = race({size: partial(run, module, few, size) for size in sizes}, rounds=2)
    return partial(run, module, X, min(times, key=times.get))


def speed():
    table = {}
    for name, net, X in cases():
        model, module = sampler(net, X), net.module_.eval()
        others = {key: at_best_batch_size(loop, m, X) for key, m in peers(module)}
        runners = {
            "ours": partial(model.predict_uncertainty, X),
            "skorch": partial(net.predict_proba, X),
            "single": at_best_batch_size(single_pass, module, X),
        }
        times = race(runners | others, rounds=3)
        one_row = race({"ours": partial(model.predict_uncertainty, X[:1])}, rounds=20)
        table[name] = {
            "vs loop": times["loop"] / times["ours"],
            "vs best peer": min(times[key] for key in others) / times["ours"],
            "single passes": times["ours"] / times["single"],
            "predict_proba calls": times["ours"] / times["skorch"],
            "one row, ms": 1000 * one_row["ours"],
        }
    show("Speed-up, and cost in other units", table, digits=1)


def worth():
    """How many independent passes would estimate the mean as well as our 20."""
    table = {}
    for name in ("optdigits", "magic", "satimage"):
        X = load(name).sample(frac=1, random_state=0)
        y = X.pop("target")
        net, X = MLPNet(random_state=0).fit(X[500:], y[500:]), X[:500]
        samples = sampler(net, X, n_passes=5000, seed=100).sample_proba(X)
        means = [sampler(net, X, seed=seed).predict_proba(X) for seed in range(50)]
        error = np.mean(np.square(means - samples.mean(axis=0)))
        table[name] = {"independent passes": samples.var(axis=0).mean() / error}
    show("Worth of 20 passes", table, digits=0)


def scale():
    use_one_thread()
    X = rows(500_000, 32)
    model = sampler(as_net(mlp(32, 128, 128, 20)), X, n_passes=50)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    runs = {n: partial(model.predict_uncertainty, X[:n]) for n in (50_000, 500_000)}
    times = race(runs, rounds=2)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    figures = {
        "extra peak memory, MB": (peak - before) / 1024,
        "time against a tenth of the rows": times[500_000] / times[50_000],
    }
    show("500,000 rows, 50 passes, 20 classes", {"": figures}, digits=1)


if __name__ == "__main__":
    # First, and in a process of its own, so that no earlier peak hides this one.
    process = multiprocessing.get_context("spawn").Process(target=scale)
    process.start()
    process.join()
    use_one_thread()
    speed()
    worth()
