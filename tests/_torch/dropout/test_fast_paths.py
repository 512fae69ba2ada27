"""Every fast path gives the general path's answer, and runs where it should."""

import ctypes
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.nn import functional as F

from skuncertain import MCDropoutClassifier, MLPNet
from skuncertain._torch.dropout import passes, pruning, replay
from tests import toys
from tests.architectures import ARCHITECTURES, custom, sequences

X = sequences(300)


def counted(method, calls):
    def wrapper(*args):
        calls[method.__name__] += 1
        return method(*args)

    return wrapper


def refuse(*args):
    raise replay.CannotReplay


@pytest.fixture
def paths(monkeypatch):
    """Return a function that compares the paths, and counts each one's passes."""
    monkeypatch.setattr(passes, "_BATCH_VALUES", 1)  # so that there are five batches

    def compare(module, X=X):
        model = MCDropoutClassifier(toys.frozen(module), n_passes=5).fit(X[:8])
        calls = Counter()
        with monkeypatch.context() as patch:
            for owner, name in [(replay.Tape, "replay"), (pruning.Pruner, "run")]:
                patch.setattr(owner, name, counted(getattr(owner, name), calls))
            fast = model.sample_proba(X)
            patch.setattr(replay.Tape, "finish", refuse)
            assert_allclose(fast, model.sample_proba(X), atol=1e-5)
        return calls

    return compare


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_takes_a_fast_path(paths, name):
    assert paths(ARCHITECTURES[name]()).total() >= 20


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class InPlaceResidual(nn.Sequential):
    def forward(self, x):
        x += super().forward(x.clone())
        return x


def batch_norm(width, affine=True):
    layer = nn.BatchNorm1d(width, affine=affine)
    for tensor in [layer.running_mean, layer.running_var, *layer.parameters()]:
        tensor.data.uniform_(0.5, 2)
    return layer


def generated_net(seed):
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    def dropout():
        return nn.Dropout(pick(0.05, 0.3, 0.5, 0.8), inplace=rng.random() < 0.1)

    def extra(width):
        block = [nn.Linear(width, width), nn.Tanh(), dropout()]
        return pick(
            *(nn.ReLU(), nn.ReLU(inplace=True), nn.GELU("tanh"), nn.Sigmoid()),
            *(nn.LeakyReLU(0.3), nn.Softplus(2), nn.ELU(0.5), nn.Hardtanh(-0.2, 0.4)),
            *(batch_norm(width), batch_norm(width), batch_norm(width, affine=False)),
            *(nn.LayerNorm(width), nn.PReLU(width), nn.Dropout(0), dropout()),
            *(Residual(*block), InPlaceResidual(*block), nn.AlphaDropout(0.2)),
        )

    layers, width = [nn.Flatten(), nn.Linear(20, 9), dropout()], 9
    for _ in range(rng.integers(4)):
        layers.append(nn.Linear(width, width := pick(3, 8, 17), rng.random() < 0.8))
        layers += [extra(width) for _ in range(rng.integers(3))]
        layers += [dropout()] * (rng.random() < 0.8)
    layers += [nn.Linear(width, 3), pick(nn.Identity(), nn.LogSoftmax(1))]
    return nn.Sequential(*layers).to(pick(torch.float32, torch.float64))


def test_generated_nets(paths):
    pruned = []
    for seed in range(120):
        try:
            pruned.append(paths(generated_net(seed))["run"] > 0)
        except ValueError as error:  # a narrow layer may lose every unit in each pass
            if "All passes gave the same output" not in str(error):
                raise
    assert len(pruned) > 110
    assert 60 < sum(pruned) < len(pruned)


@pytest.mark.parametrize("make", [toys.net, MLPNet])
def test_ordinary_mlps_are_pruned_throughout(paths, make):
    table, y = toys.blobs(300)
    calls = paths(make(max_epochs=1).fit(table, y).module_, table)
    assert calls == {"run": 21, "replay": 1}  # one of each is a check


def test_weights_that_change_between_batches_are_not_cached(paths):
    def run(m, x):
        return F.linear(F.dropout(x.sum(1)), m.dense.weight * len(x) / 1e5 + 1)

    assert paths(custom(run, dense=nn.Linear(4, 4)))["run"]


def outside_torch(h):
    copy = torch.empty_like(h)
    ctypes.memmove(copy.data_ptr(), h.data_ptr(), h.nbytes)
    return copy


@pytest.mark.parametrize(
    "escape",
    [
        lambda h: h + 1 if (h[0] == 0).sum() > 1 else h,
        lambda h: h + float((h[0] == 0).sum()),
        lambda h: h + (h[0] == 0).tolist().count(True),
        lambda h: h + len(h[0].nonzero()),
        lambda h: h + torch.from_numpy(np.sin(h.numpy())),
        lambda h: h + nn.Parameter(h, requires_grad=False),
        lambda h: h + outside_torch(h),
        lambda h: h.unsqueeze_(0)[0],
    ],
)
def test_code_that_a_tape_cannot_follow_runs_in_full(paths, escape):
    assert paths(custom(lambda m, x: escape(F.dropout(x.sum(1))))).total() < 10


def test_memory_does_not_grow_with_the_rows():
    module = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 20))
    table = np.ones((40_000, 4), np.float32)
    model = MCDropoutClassifier(toys.frozen(module), n_passes=50).fit(table)
    tracemalloc.start()
    model.predict_uncertainty(table)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6  # all the samples would take 320 MB


def test_twenty_passes_are_worth_fifty_independent_ones():
    table, y = toys.blobs(400)
    net = MLPNet(max_epochs=30, random_state=0).fit(table, y)
    model = MCDropoutClassifier(toys.FrozenEstimator(net), n_passes=2000)
    samples = model.fit(table).sample_proba(table)
    errors = [
        model.set_params(n_passes=20, random_state=seed).fit(table).predict_proba(table)
        - samples.mean(axis=0)
        for seed in range(20)
    ]
    assert samples.var(axis=0).mean() / np.mean(np.square(errors)) > 50


def test_a_huge_column_that_is_dropped_leaves_no_rounding_behind(paths):
    table = toys.blobs(300)[0]
    table[100:, 0] += 1.7e9
    assert paths(nn.Sequential(nn.Dropout(0.2), nn.Linear(4, 3)), table)["run"]


def test_a_bias_with_two_axes(paths):
    def run(m, x):
        return F.linear(F.dropout(x.sum(1)), m.dense.weight, m.dense.bias[None])

    assert paths(custom(run, dense=nn.Linear(4, 4)))["replay"] > 20


def test_hooks_see_real_values(paths):
    seen, module = [], toys.Dense()
    module.second.register_forward_hook(lambda m, x, out: seen.append(out))
    assert paths(module, toys.blobs(300)[0])["run"]
    assert all(output.any() for output in seen)
