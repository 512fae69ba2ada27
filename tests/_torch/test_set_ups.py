"""Whatever runs bare runs in a wrapper, and the user's module is left as it was."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.metrics import log_loss
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import skuncertain as sku
from tests import toys

X, y = toys.blobs()
pytestmark = pytest.mark.filterwarnings(
    "ignore::skuncertain.exceptions.SampleSizeWarning",
    "ignore::skuncertain.exceptions.AssumptionWarning",
    "ignore:The module mixes rows",
)
WRAPPERS = [
    sku.TemperatureCalibratedClassifier,
    sku.MCDropoutClassifier,
    toys.linear_dropout,
    sku.LaplaceClassifier,
    sku.NoveltyAwareClassifier,
    sku.NeighborCalibratedClassifier,
]


def bare(module):
    with torch.no_grad():
        return module.eval()(torch.tensor(X)).float().softmax(1).numpy()


@pytest.mark.slow
@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("kind", ["layer", "in place", "function", "whole"])
def test_a_part_is_still_compiled_afterwards(wrap, kind):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    graphs, dense = [], toys.Dense()
    compile_ = partial(torch.compile, backend=backend)
    if kind == "in place":
        dense.compile(backend=backend)
    module = {
        "layer": lambda: nn.Sequential(compile_(dense)),
        "in place": lambda: nn.Sequential(dense),
        "function": lambda: toys.Forward(
            compile_(lambda m, x: m.dense(x)), dense=dense
        ),
        "whole": lambda: compile_(dense),
    }[kind]()
    proba = wrap(sku.from_torch(module)).fit(X, y).predict_proba(X)
    assert proba.shape == (len(X), 3)
    assert not graphs
    module(torch.tensor(X))
    assert graphs


class Mixed(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.first, self.dropout = nn.Linear(2, 8), nn.Dropout(0.1)
        self.body = {
            "dense": nn.Linear(8, 8),
            "lstm": nn.LSTM(8, 8, 2, batch_first=True, dropout=0.1),
            "gru": nn.GRU(8, 8, batch_first=True),
            "encoder": nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
            "attention": nn.MultiheadAttention(8, 2, 0.1, batch_first=True),
        }[kind]
        self.head = nn.Linear(8, 3)

    def forward(self, X):
        with torch.autocast("cpu", torch.bfloat16):
            x = self.first(X.unflatten(1, (2, 2)))
            x = self.body(
                *[x] * (3 if isinstance(self.body, nn.MultiheadAttention) else 1)
            )
            x = x[0] if isinstance(x, tuple) else x
            return self.head(self.dropout(x.mean(1)))


def assert_answers_like(wrap, module, tolerance):
    model = wrap(sku.from_torch(module), random_state=0).fit(X, y)
    expected, proba = bare(module), model.predict_proba(X)
    if hasattr(model, "layers_"):  # the neighbours improve on an untrained net
        assert log_loss(y, proba) < log_loss(y, expected)
        return
    if hasattr(model, "calibrator_"):
        expected = model.calibrator_.predict_proba(np.log(expected))
    assert_allclose(proba, expected, atol=tolerance)
    assert model.predict_uncertainty(X).min() > 0


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("kind", ["dense", "lstm", "gru", "encoder", "attention"])
@pytest.mark.parametrize("is_wide", [False, True])
def test_autocast(wrap, kind, is_wide):
    module = toys.Forward(
        lambda m, x: m.mixed(x).float() if is_wide else m.mixed(x), mixed=Mixed(kind)
    )
    assert_answers_like(wrap, module, 0.1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("wrap", WRAPPERS)
def test_flex_attention(wrap):
    def run(m, x):
        heads = m.dropout(m.first(x)).reshape(-1, 1, 2, 16)
        return m.head(flex_attention(heads, heads, heads).flatten(1))

    layers = {"first": nn.Linear(4, 32), "dropout": nn.Dropout(0.1)}
    module = toys.Forward(run, head=nn.Linear(32, 3), **layers)
    if wrap is toys.linear_dropout:
        with pytest.raises(ValueError, match=r"FlexAttention.*Use method=.sample"):
            assert_answers_like(wrap, module, 0.1)
    else:
        assert_answers_like(wrap, module, 0.1)


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_data_parallel_runs_on_one_device(wrap, monkeypatch):
    def forward(parallel, x):
        assert len(parallel.device_ids) == 1
        return parallel.module(x)

    module = nn.DataParallel(toys.Dense())
    expected = wrap(sku.from_torch(module.module), random_state=0).fit(X, y)
    module.device_ids = [0, 1]
    monkeypatch.setattr(nn.DataParallel, "forward", forward)
    model = wrap(sku.from_torch(module), random_state=0).fit(X, y)
    assert_allclose(model.predict_proba(X), expected.predict_proba(X))
    assert module.device_ids == [0, 1]


def test_a_replica_of_a_layer_is_sampled():
    def run(m, x):
        return m.head(m.dropout._replicate_for_data_parallel()(x))

    module = toys.Forward(run, dropout=nn.Dropout(), head=nn.Linear(4, 3))
    model = sku.MCDropoutClassifier(sku.from_torch(module)).fit(X)
    assert model.predict_uncertainty(X).mean() > 1e-3


def test_the_linear_method_runs_recurrent_layers_as_cudnn_needs(monkeypatch):
    def run(m, x):
        return m.head(m.lstm(m.dropout(x).unflatten(1, (2, 2)))[0][:, -1])

    lstm, modes = nn.LSTM(2, 8, 2, batch_first=True, dropout=0.1), []
    module = toys.Forward(run, dropout=nn.Dropout(0.1), lstm=lstm, head=nn.Linear(8, 3))
    real = torch.ops.aten.lstm.input.__class__.__call__

    def spy(op, *args, **kwargs):
        if op is torch.ops.aten.lstm.input and args[0].requires_grad:
            modes.append(args[6])
        return real(op, *args, **kwargs)

    monkeypatch.setattr(type(torch.ops.aten.lstm.input), "__call__", spy)
    toys.linear_dropout(sku.from_torch(module)).fit(X).predict(X)
    assert set(modes) == {True}


def test_deep_supervision_gives_no_warning():
    def run(m, x):
        logits = m.head(m.dropout(x[:, :, None].expand(-1, -1, 5)))
        return torch.stack([logits, 2 * logits], 1) if m.training else logits

    module = toys.Forward(run, dropout=nn.Dropout(), head=nn.Conv1d(4, 3, 1))
    model = sku.MCDropoutClassifier(sku.from_torch(module, class_axis=1)).fit(X)
    assert model.predict_proba(X).shape == (len(X), 5, 3)


@pytest.mark.parametrize(
    "give",
    [lambda head: head, lambda head: lambda out: head(out), lambda head: head.forward],
)
@pytest.mark.parametrize("wrap", WRAPPERS[:2])
def test_a_head_in_select_runs_in_evaluation_mode_and_is_untouched(give, wrap):
    body = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.01))
    head = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.01), nn.Linear(8, 3))
    net, before = sku.from_torch(body, select=give(head)), toys.state_of(head)
    proba, _ = net.predict_proba(X), wrap(net).fit(X, y).predict(X)
    assert toys.state_of(head) == before
    assert_allclose(proba, bare(nn.Sequential(body, head)), atol=1e-6)


def test_a_head_in_select_is_saved():
    net = sku.from_torch(
        nn.Linear(4, 8), select=nn.Sequential(nn.Dropout(), nn.Linear(8, 3))
    )
    assert_allclose(
        pickle.loads(pickle.dumps(net)).predict_proba(X), net.predict_proba(X)
    )
