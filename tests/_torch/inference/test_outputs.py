"""A module's output is read as its author meant it."""

import pickle
from operator import itemgetter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import expit
from torch import nn
from torch.nn import functional as F

from skuncertain import (
    LaplaceClassifier,
    MCDropoutClassifier,
    NoveltyAwareClassifier,
    export,
    from_torch,
    predict_frame,
    predict_uncertainty,
)
from tests import toys
from tests._torch.standins import wrapped

X, y = toys.blobs(60)
pytestmark = pytest.mark.filterwarnings("ignore:The net is no better than chance")


@pytest.fixture(scope="module")
def dense():
    torch.manual_seed(0)
    return toys.net().fit(X, y).module_.eval()


def two_heads(m, x):
    return {"second": m.dense(x), "logits": m.other(x)}


@pytest.mark.parametrize("wrap", toys.WRAPPERS)
def test_select_gives_the_result_of_the_head_alone(wrap, dense):
    module = toys.Forward(two_heads, dense=dense, other=nn.Linear(4, 3))
    model = wrapped(wrap, from_torch(module, select=itemgetter("second"))).fit(X, y)
    expected = predict_frame(wrapped(wrap, from_torch(dense)).fit(X, y), X)
    found = predict_frame(pickle.loads(pickle.dumps(model)), X)
    assert_allclose(found.astype(float), expected.astype(float), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [MCDropoutClassifier, LaplaceClassifier])
def test_select_is_exported(wrap, dense):
    module = toys.Forward(two_heads, dense=dense, other=nn.Linear(4, 3))
    model = wrapped(wrap, from_torch(module, select=itemgetter("second"))).fit(X, y)
    found = export.to_module(model, X)(torch.tensor(-X))["probabilities"]
    assert_allclose(found, model.predict_proba(-X), atol=1e-5)


def test_select_of_some_outputs(dense):
    net = from_torch(dense, select=lambda z: z[:, [2, 0]])
    part = MCDropoutClassifier(net, random_state=0).fit(X).sample_proba(X)
    whole = MCDropoutClassifier(from_torch(dense), random_state=0).fit(X)
    expected = whole.sample_proba(X)[..., [2, 0]]
    assert_allclose(part, expected / expected.sum(axis=2, keepdims=True), atol=1e-5)
    with pytest.raises(ValueError, match="`select`"):
        LaplaceClassifier(net).fit(X)


def test_select_and_preprocess_may_be_layers(dense):
    layers = {"preprocess": nn.Identity(), "select": nn.Softmax(1)}
    found = from_torch(dense, output="proba", **layers).predict_proba(X)
    assert_allclose(found, from_torch(dense).predict_proba(X), atol=1e-6)
    with pytest.raises(TypeError, match="select must be a function"):
        from_torch(dense, select="second")


@pytest.mark.parametrize(
    "give", [lambda z: {"head": z}, lambda z: z[:, None], torch.sum]
)
@pytest.mark.parametrize("n_rows", [1, 5])
def test_other_outputs_are_told_of_select(dense, give, n_rows):
    module = toys.Forward(lambda m, x: give(m.dense(x)), dense=dense)
    with pytest.raises((TypeError, ValueError), match="`select`"):
        from_torch(module).predict(X[:n_rows])


def configured(problem_type, n_labels):
    module = nn.Identity()
    module.config = SimpleNamespace(
        problem_type=problem_type,
        num_labels=n_labels,
        id2label=dict(enumerate("abc"[:n_labels])),
    )
    return module


def test_a_multilabel_head_gets_a_sigmoid_for_each_label():
    net = from_torch(configured("multi_label_classification", 3))
    assert net.classes_.tolist() == ["a", "b", "c"]
    assert net.predict_proba([[-4.0, 0, 2]])[0] == pytest.approx(expit([-4, 0, 2]))


def test_a_regression_head_is_refused():
    with pytest.raises(ValueError, match=r"problem_type is 'regression'.*`select"):
        from_torch(configured("regression", 3), classes=[0, 1, 2])
    net = from_torch(configured("regression", 3), select=lambda z: z[:, 0])
    assert net.predict_proba([[-4.0, -8, -8]])[0, 1] == pytest.approx(expit(-4))


def test_one_output():
    net = from_torch(configured("multi_label_classification", 1))
    assert net.predict_proba([[-4.0]])[0, 1] == pytest.approx(expit(-4))
    with pytest.raises(ValueError, match="regression"):
        from_torch(configured("regression", 1))


class WithLoss(nn.Module):
    def __init__(self, dense, give):
        super().__init__()
        self.dense, self.give = dense, give

    def forward(self, x, labels):
        logits = self.dense(x)
        return self.give(F.cross_entropy(logits, labels, reduction="none"), logits)


@pytest.mark.parametrize(
    "give",
    [
        lambda loss, z: (loss.mean(), z),
        lambda loss, z: (loss.mean(), z, z),
        lambda loss, z: (loss.mean(), loss.sum(), z),
        lambda loss, z: (z, loss.mean()),
    ],
)
@pytest.mark.parametrize("make", [from_torch, toys.frozen])
@pytest.mark.parametrize(("n_rows", "batch_size"), [(1, 4), (5, 4), (2, 1)])
def test_a_loss_is_skipped(dense, give, make, n_rows, batch_size):
    net = make(WithLoss(dense, give), batch_size=batch_size)
    rows = {"x": X[:n_rows], "labels": y[:n_rows]}
    expected = predict_uncertainty(from_torch(dense), X[:n_rows])
    assert_allclose(predict_uncertainty(net, rows), expected, atol=1e-6)


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("give", [lambda loss, z: loss.sum(), lambda *both: both])
def test_what_may_be_a_loss_is_refused(dense, give, batch_size):
    net = from_torch(WithLoss(dense, give), batch_size=batch_size)
    with pytest.raises(ValueError, match="may be a loss"):
        net.predict({"x": X[:1], "labels": y[:1]})


def test_one_row_tells_a_penalty_from_a_squeezed_logit():
    logits = np.array([[1.0, 3.0]])
    penalised = toys.Forward(lambda m, z: (z.square().mean(), z))
    squeezed = toys.Forward(lambda m, z: (z[:, 0].squeeze(), z))
    assert from_torch(penalised).predict_proba(logits)[0, 1] == pytest.approx(expit(2))
    assert from_torch(squeezed).predict_proba(logits)[0, 1] == pytest.approx(expit(1))


@pytest.mark.parametrize("wrap", [MCDropoutClassifier, NoveltyAwareClassifier])
def test_wrappers_skip_a_loss(wrap, dense):
    net = from_torch(WithLoss(dense, lambda loss, z: (loss.mean(), z)))
    model = wrapped(wrap, net).fit({"x": X, "labels": y}, y)
    found = predict_frame(model, {"x": X[:1], "labels": y[:1]})
    expected = predict_frame(wrapped(wrap, from_torch(dense)).fit(X, y), X[:1])
    assert_allclose(found.astype(float), expected.astype(float), atol=1e-5)


@pytest.mark.slow
def test_a_leading_loss_is_skipped_in_export(dense):
    module = toys.Forward(lambda m, x: ((z := m.dense(x)).mean(), z), dense=dense)
    model = MCDropoutClassifier(from_torch(module), random_state=0).fit(X, y)
    found = export.to_module(model, X)(torch.tensor(-X))["probabilities"]
    assert_allclose(found, model.predict_proba(-X), atol=1e-5)
