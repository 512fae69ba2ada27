"""Rows of a shape that has come before run recorded operators, only if that is safe."""

import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.frozen import FrozenEstimator
from torch import nn

import skuncertain as sku
from skuncertain._torch.dropout.prepared import Prepared
from tests import toys

X, y = toys.blobs(300)
SETTINGS = {"scale": 1.0}


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.scale = nn.Linear(4, 16), nn.Linear(16, 3), 1.0
        self.norm = nn.BatchNorm1d(16)

    def forward(self, X):
        hidden = self.norm(self.first(X)).relu_()
        hidden = nn.functional.dropout(hidden, 0.3, self.training)
        return (
            self.scale * torch.cat([hidden, X], 1)[:, :16] @ self.last.weight.T.tanh()
        )


class ReadsGlobal(Plain):
    def forward(self, X):
        return super().forward(X) * SETTINGS["scale"]


class ReadsClass(Plain):
    factor = 1.0

    def forward(self, X):
        return super().forward(X) * self.factor


class ReadsDefault(Plain):
    def forward(self, X, settings=SETTINGS):
        return super().forward(X) * settings["scale"]


class Branches(Plain):
    def forward(self, X):
        return super().forward(X) * (2 if X[0, 0] > 9 else 1)


class Selects(Plain):
    def forward(self, X):
        return super().forward(X) * (1 + X[X > 9].shape[0] // X.shape[0])


@pytest.fixture
def replays(monkeypatch):
    calls, run = [], Prepared.__call__
    monkeypatch.setattr(Prepared, "__call__", lambda *a: calls.append(1) or run(*a))
    return calls


def warmed(module, rows=X[:1], **options):
    net = options.pop("net", None) or sku.from_torch(module, **options)
    model = sku.MCDropoutClassifier(net, random_state=0).fit(X)
    for _ in range(3):
        model.sample_proba(rows)
    return model


def assert_as_in_a_batch(model, row):
    expected = model.sample_proba(np.repeat(row, 17, axis=0))[:, :1]
    assert_allclose(model.sample_proba(row), expected, atol=1e-6)


@pytest.mark.parametrize("n_rows", [1, 10])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", [Plain, toys.Dense, None])
def test_recorded_passes_equal_the_general_ones(kind, dtype, n_rows, replays):
    rows, net = X.astype(dtype), None if kind else sku.MLPNet(max_epochs=1).fit(X, y)
    net = net and FrozenEstimator(net)
    model = warmed(kind and kind(), rows[:n_rows], net=net)
    expected, before = model.sample_proba(rows[:30]), rows.copy()
    replays.clear()
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(model.sample_proba, np.split(rows[:30], 30 // n_rows)))
    assert len(replays) == 30 // n_rows
    assert_allclose(np.hstack(found), expected, atol=1e-6)
    assert (rows == before).all()


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        (Plain, lambda m, p: m.last.weight.data.mul_(3)),
        (Plain, lambda m, p: m.norm.running_mean.data.add_(1)),
        (Plain, lambda m, p: setattr(m, "scale", 3.0)),
        (Plain, lambda m, p: m.first.register_forward_hook(lambda *call: 3 * call[2])),
        (
            Plain,
            lambda m, p: p.setattr(nn.Linear, "forward", lambda s, x: x @ s.weight.T),
        ),
        (ReadsGlobal, lambda m, p: p.setitem(SETTINGS, "scale", 3.0)),
        (ReadsDefault, lambda m, p: p.setitem(SETTINGS, "scale", 3.0)),
        (ReadsClass, lambda m, p: p.setattr(ReadsClass, "factor", 3.0)),
    ],
)
def test_a_change_counts_at_once(kind, change, monkeypatch):
    model = warmed(module := kind())
    before = model.sample_proba(X[:1])
    change(module, monkeypatch)
    assert abs(model.sample_proba(X[:1]) - before).max() > 1e-3
    assert_as_in_a_batch(model, X[:1])


def test_a_hook_on_all_modules_counts():
    model = warmed(Plain())
    with nn.modules.module.register_module_forward_hook(lambda *call: 2 * call[2]):
        assert_as_in_a_batch(model, X[:1])


def test_select_runs_each_time(monkeypatch):
    model = warmed(Plain(), select=lambda logits: logits * SETTINGS["scale"])
    monkeypatch.setitem(SETTINGS, "scale", 3.0)
    assert_as_in_a_batch(model, X[:1])


@pytest.mark.parametrize("kind", [Branches, Selects])
def test_code_that_depends_on_the_values_runs_each_time(kind):
    assert_as_in_a_batch(warmed(kind()), np.float32([[10, 0, 0, 0]]))


def test_a_bad_row_is_still_refused():
    with pytest.raises(ValueError, match="NaN or infinite"):
        warmed(Plain()).predict(np.full((1, 4), np.nan, np.float32))


def convolutional():
    body = nn.Unflatten(1, (1, 2, 2)), nn.Upsample(64), nn.Conv2d(1, 8, 1), nn.ReLU()
    head = nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Dropout(0.3), nn.Linear(32, 3)
    return nn.Sequential(*body, *head)


@pytest.mark.parametrize("batch_size", [5, 32, 100])
@pytest.mark.parametrize("is_recorded", [False, True])
def test_large_activations_run_in_small_batches(batch_size, is_recorded, replays):
    def run(m, x):
        sizes.append(len(x))
        return m.inner(x)

    sizes, inner = [], convolutional()
    module = inner if is_recorded else toys.Forward(run, inner=inner)
    model = sku.MCDropoutClassifier(sku.from_torch(module, batch_size=batch_size))
    expected = model.fit(X).sample_proba(X[-9:]), model.sample_proba(X[:9])
    sizes.clear()
    replays.clear()
    found = model.sample_proba(X)
    assert_allclose([found[:, -9:], found[:, :9]], expected, atol=1e-6)
    assert replays if is_recorded else max(sizes) == min(batch_size, 16)


@pytest.mark.parametrize("hidden", [[], [nn.Linear(16, 16), nn.Dropout(0.6)]])
def test_many_classes_are_pruned(hidden, caplog):
    first = nn.Linear(4, 16), nn.Dropout(0.3)
    net = sku.from_torch(nn.Sequential(*first, *hidden, nn.Linear(16, 600)))
    model = sku.MCDropoutClassifier(net).fit(X)
    with caplog.at_level(logging.DEBUG, "skuncertain"):
        found = model.sample_proba(X)
    assert "Pruning" in caplog.text
    assert_allclose(found[:, -3:], model.sample_proba(X[-3:]), rtol=1e-4)


class Counts(Plain):
    def forward(self, X):
        return super().forward(
            X / torch.tensor([row.gt(0).sum() + 1 for row in X])[:, None]
        )


def test_a_tensor_that_is_built_from_the_rows_is_not_kept():
    model = warmed(Counts())
    for row in (abs(X[:1]), -abs(X[:1])):
        assert_as_in_a_batch(model, row)


def test_code_that_is_reloaded_in_place_counts(monkeypatch):
    def forward(self, X):
        return self.last(nn.functional.dropout(self.first(X), 0.3, self.training))

    model = warmed(Plain())
    before = model.sample_proba(X[:1])
    monkeypatch.setattr(Plain.forward, "__code__", forward.__code__)
    assert abs(model.sample_proba(X[:1]) - before).max() > 1e-3
