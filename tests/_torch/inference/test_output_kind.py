"""A softmax or a sigmoid is applied once, wherever the module has it."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import expit, softmax
from sklearn.frozen import FrozenEstimator
from skorch import NeuralNetClassifier
from torch import nn
from torch.nn import functional as F

import skuncertain as sku
from skuncertain import export, from_torch, predict_frame
from skuncertain.calibration import TemperatureScaling
from tests import toys

X, y = toys.blobs()
SIGMOIDS = [
    torch.sigmoid,
    lambda z: z.sigmoid_().squeeze(1),
    lambda z: 1 / (1 + torch.exp(-z)),
    lambda z: z.sigmoid().clamp(1e-7, 1 - 1e-7),
    lambda z: torch.stack([z, z]).sigmoid().mean(0),
    lambda z: torch.cat([1 - z.sigmoid(), z.sigmoid()], 1),
    F.logsigmoid,
    lambda z: z.sigmoid().log(),
    lambda z: z.exp() / (1 + z.exp()),
    lambda z: F.pad(z, (1, 0)).log_softmax(1)[:, 1:],
]


def ending_in(last, width):
    """Return a module, and its logits for X."""
    dense = toys.Dense(width).eval()
    logits = dense(torch.tensor(X)).detach().numpy()
    return toys.Forward(lambda m, x: last(m.dense(x)), dense=dense), logits


@pytest.mark.parametrize("last", SIGMOIDS)
def test_a_sigmoid_is_read_as_a_probability_from_any_row(last):
    module, logits = ending_in(last, 1)
    expected = expit(logits[:, 0])
    assert_allclose(from_torch(module).predict_proba(X[:1])[0, 1], expected[0], 1e-5)
    assert_allclose(
        predict_frame(from_torch(module), X)["probability_1"], expected, 1e-5
    )
    model = sku.PriorShiftClassifier(from_torch(module)).fit(X)
    assert_allclose(model.predict_proba(X)[:, 1], expected, 1e-5)


@pytest.mark.parametrize(
    "last", [nn.Softmax(1), nn.LogSoftmax(1), lambda z: z.log_softmax(1).exp()]
)
def test_a_softmax_is_applied_once_and_exports(last):
    module, logits = ending_in(last, 3)
    assert_allclose(from_torch(module).predict_proba(X), softmax(logits, 1), 1e-5)
    exported = export.to_module(from_torch(module), X[:5])(torch.tensor(X))
    assert_allclose(exported["probabilities"], softmax(logits, 1), 1e-5)


@pytest.mark.parametrize(
    "last",
    [
        lambda z: 0.5 + z / 100,
        lambda z: (0.5 + z / 100) * z.sigmoid(),
        lambda z: F.linear(z.sigmoid(), torch.ones(1, 1)),
        lambda z: (0.5 + z / 100).sigmoid().logit(),
    ],
)
def test_logits_between_0_and_1_stay_logits(last):
    module, _ = ending_in(last, 1)
    logits = module(torch.tensor(X)).detach().numpy()[:, 0]
    assert 0 < logits.min() < logits.max() < 1
    assert_allclose(from_torch(module).predict_proba(X)[:, 1], expit(logits), 1e-5)


@pytest.mark.parametrize(
    "last",
    [
        lambda z: (z.sigmoid() / (1 - z.sigmoid())).log(),
        lambda z: F.logsigmoid(z) - F.logsigmoid(-z),
    ],
)
def test_negative_log_odds_stay_logits(last):
    module, logits = ending_in(lambda z: last(z - 5), 1)
    assert_allclose(
        from_torch(module).predict_proba(X)[:, 1], expit(logits[:, 0] - 5), 1e-4
    )


def test_several_sigmoids_are_labels_or_refused():
    module, logits = ending_in(torch.sigmoid, 14)
    with pytest.raises(ValueError, match=r"14 sigmoids.*task='multilabel'"):
        from_torch(module).predict_proba(X)
    found = from_torch(module, task="multilabel").predict_proba(X)
    assert_allclose(found, expit(logits), 1e-5)


@pytest.mark.parametrize(
    ("make", "last", "labels"),
    [
        (toys.net, "softmax", y),
        (toys.net, "sigmoid", y),
        (toys.binary_net, "sigmoid", y % 2),
    ],
)
def test_a_loss_that_applies_it_again_is_refused(make, last, labels):
    untrainable = make(module__last=last, iterator_train=None)
    with pytest.raises(ValueError, match="trains on the wrong loss"):
        sku.MCDropoutClassifier(untrainable).fit(X, labels)
    net = make(module__last=last).initialize()
    with pytest.raises(ValueError, match="trains on the wrong loss"):
        sku.TemperatureCalibratedClassifier(FrozenEstimator(net)).fit(X, labels)
    with pytest.raises(ValueError, match="trains on the wrong loss"):
        sku.predict_uncertainty(net, X)


def test_a_softmax_only_for_prediction_is_read_as_such():
    def run(m, x):
        return m.dense(x) if m.training else m.dense(x).softmax(1)

    net = toys.net(lambda: toys.Forward(run, dense=toys.Dense()))
    model = sku.PriorShiftClassifier(net).fit(X, y)
    assert_allclose(model.predict_proba(X), model.estimator_.forward(X), 1e-5)


def test_a_compiled_nll_loss_is_refused():
    net = NeuralNetClassifier(toys.Dense, module__last="softmax", compile=True)
    with pytest.raises(ValueError, match=r"compile=True.*CrossEntropyLoss"):
        sku.MCDropoutClassifier(net).fit(X, y)


@pytest.mark.parametrize("shape", [(500,), (500, 3)])
def test_saved_sigmoids_are_not_taken_for_logits(shape):
    rng = np.random.default_rng(0)
    proba = rng.random(shape)
    with pytest.raises(ValueError, match="are probabilities"):
        TemperatureScaling().fit(proba, (rng.random(shape) < proba).astype(int))
