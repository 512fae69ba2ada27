"""The kinds of skorch net, and the traps that they hold."""

import numpy as np
import pytest
import skorch
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.frozen import FrozenEstimator
from torch import nn

from skuncertain import (
    MCDropoutClassifier,
    TemperatureCalibratedClassifier,
    predict_frame,
)
from tests import toys

X, y = toys.blobs()
NAMES = np.array(["a", "b", "c"])
both = pytest.mark.parametrize(
    "wrap", [MCDropoutClassifier, TemperatureCalibratedClassifier]
)


class Focal(nn.Module):
    def forward(self, logits, target):
        loss = nn.functional.cross_entropy(logits, target, reduction="none")
        return ((1 - (-loss).exp()) * loss).mean()


def proba(model, labels=y):
    return model.set_params(random_state=0).fit(X, labels).predict_proba(X)


@pytest.mark.slow
@both
@pytest.mark.parametrize(
    ("make", "params", "output"),
    [
        (toys.net, {"criterion": nn.CrossEntropyLoss()}, "auto"),
        (toys.net, {"criterion": nn.NLLLoss, "module__last": "softmax"}, "auto"),
        (toys.net, {"module__last": "log_softmax"}, "auto"),
        (toys.net, {"module__last": "log_softmax"}, "log_proba"),
        (toys.net, {"predict_nonlinearity": None}, "auto"),
        (toys.binary_net, {"criterion": nn.BCELoss, "module__last": "sigmoid"}, "auto"),
    ],
)
def test_equivalent_nets_agree(wrap, make, params, output):
    labels = y if make is toys.net else y % 2
    expected = proba(wrap(make()), labels)
    assert_allclose(
        proba(wrap(make(**params), output=output), labels), expected, atol=1e-4
    )


@both
def test_custom_criterion_needs_output(wrap):
    with pytest.raises(ValueError, match=r"Focal.*output='logits'"):
        wrap(toys.net(criterion=Focal)).fit(X, y)
    model = wrap(toys.net(criterion=Focal), output="logits").fit(X, y)
    assert model.score(X, y) > 0.7


@both
@pytest.mark.parametrize("output", ["auto", "log_proba"])
@pytest.mark.parametrize("last", [None, "log_softmax"])
def test_logarithm_taken_twice(wrap, last, output):
    net = toys.net(criterion=nn.NLLLoss, module__last=last)
    with pytest.raises(ValueError, match="CrossEntropyLoss"):
        wrap(net, output=output).fit(X, y)


@both
def test_spare_outputs_give_a_warning(wrap):
    with pytest.warns(UserWarning, match="3 outputs for the 2 classes"):
        result = proba(wrap(toys.net()), y % 2)
    assert result.shape == (len(y), 2)
    assert_allclose(result.sum(axis=1), 1)


@both
@pytest.mark.parametrize(
    ("net", "message"),
    [
        (toys.net(module__n_out=2), "fewer outputs"),
        (toys.binary_net(), "Only binary"),
        (toys.net(criterion=nn.BCEWithLogitsLoss), "multilabel"),
        (skorch.NeuralNet(toys.Dense, nn.CrossEntropyLoss), "not a classifier"),
        (toys.Dense(), "NeuralNetClassifier|skorch classifier"),
        (toys.frozen(toys.Forward(lambda m, x: {"z": x})), "returned a dict"),
        (toys.frozen(toys.Forward(lambda m, x: x[None])), "returned shape"),
        (FrozenEstimator(toys.net()), "not fitted|not initialized"),
    ],
)
def test_refusals(wrap, net, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wrap(net).fit(X, y)


@both
def test_output_is_decided_once(wrap):
    net = toys.net().fit(X, y)
    model = wrap(FrozenEstimator(net)).fit(X, y)
    before = model.predict_proba(X)
    net.trim_for_prediction()
    assert_array_equal(model.predict_proba(X), before)
    with pytest.raises(ValueError, match="output='logits'"):
        model.fit(X, y)


@both
@pytest.mark.parametrize(
    "function", [lambda m, x: (m.dense(x), x), lambda m, x: m.dense(x).squeeze()]
)
def test_tuples_and_squeezed_outputs(wrap, function):
    dense = toys.net().fit(X, y).module_
    expected = proba(wrap(toys.frozen(dense)))
    model = wrap(toys.frozen(toys.Forward(function, dense=dense)), random_state=0)
    for n_rows in (1, 3, 129):
        actual = model.fit(X, y).predict_proba(X[:n_rows])
        assert_allclose(actual, expected[:n_rows], atol=1e-6)


@both
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(wrap, dtype):
    net = toys.net(criterion=nn.NLLLoss, module__last="softmax").fit(X, y)
    expected = proba(wrap(FrozenEstimator(net)))
    net.module_.to(dtype)
    actual = proba(wrap(FrozenEstimator(net)))
    assert_allclose(actual, expected, atol=0.02)
    assert_allclose(actual.sum(axis=1), 1, atol=1e-12)


def test_probabilities_of_exactly_zero_and_one():
    net = toys.frozen(nn.Identity(), toys.binary_net, criterion=nn.BCELoss)
    rows = [[1.0]] * 4 + [[0.0]]
    model = TemperatureCalibratedClassifier(net).fit(rows, [1, 1, 1, 0, 0])
    assert_allclose(model.predict_proba(rows)[:, 1], [0.75] * 4 + [0], atol=0.02)


@both
@pytest.mark.parametrize(
    "loader",
    [
        {"iterator_valid__sampler": [2, 1, 0]},
        {"iterator_valid__drop_last": True},
        {"iterator_valid__batch_size": -1},
    ],
)
def test_loader_settings_cannot_move_or_drop_rows(wrap, loader):
    model = wrap(toys.net(**loader), random_state=0).fit(X, y)
    actual = model.predict_proba(skorch.dataset.Dataset(X))
    assert_allclose(actual, proba(wrap(toys.net())), atol=1e-6)


class Doubling(skorch.dataset.Dataset):
    def transform(self, X, y):
        return super().transform(2 * X, y)


@both
def test_custom_dataset_is_used(wrap):
    expected = wrap(toys.net(), random_state=0).fit(2 * X, y).predict_proba(2 * X)
    assert_allclose(proba(wrap(toys.net(dataset=Doubling))), expected, atol=1e-6)


@both
def test_declared_classes_keep_their_columns(wrap):
    net = toys.net(classes=["c", "a", "b"])
    labels = np.array(["c", "a", "b"])[y]
    for estimator in (net, FrozenEstimator(toys.net(classes=net.classes).fit(X, y))):
        model = wrap(estimator).fit(X[y != 1], labels[y != 1])
        assert_array_equal(model.classes_, NAMES)
        assert model.score(X[y != 1], labels[y != 1]) > 0.75


@both
def test_frozen_net_and_labels(wrap):
    net = FrozenEstimator(toys.net().fit(X, y))
    assert_array_equal(wrap(net).fit(X[y > 0], y[y > 0]).classes_, [0, 1, 2])
    assert_array_equal(proba(wrap(net), NAMES[y]), proba(wrap(net)))
    for labels in (NAMES[[1, 0, 2]][y], NAMES[y % 2]):
        with pytest.raises(ValueError, match=r"net\.classes = "):
            wrap(net).fit(X, labels)


@both
def test_module_instance_is_not_trained(wrap):
    module = toys.Dense(batch_norm=True)
    before = toys.state_of(module)
    assert wrap(toys.net(module)).fit(X, y).score(X, y) > 0.7
    assert toys.state_of(module) == before


@both
@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
def test_net_that_cannot_be_copied(wrap):
    class Local(toys.Dense):
        def __init__(self):
            super().__init__()
            nn.utils.weight_norm(self.first)

    assert wrap(FrozenEstimator(toys.net(Local).fit(X, y))).fit(X, y).score(X, y) > 0.7


class SizesItself(skorch.NeuralNetClassifier):
    def fit(self, X, y):
        self.set_params(module__n_classes=len(np.unique(y)))
        return super().fit(X, y)


@both
def test_net_that_sizes_its_module_in_fit(wrap):
    net = SizesItself(
        lambda n_classes: toys.Dense(n_classes),
        criterion=nn.CrossEntropyLoss,
        **toys.QUICK,
    )
    model = wrap(net, random_state=0).fit(X.astype(float), y)
    assert_array_equal(model.predict_proba(X), proba(wrap(toys.net())))


def test_functions_read_a_bare_net():
    net = toys.net().fit(X, y)
    frame = predict_frame(net, X.astype(float))
    expected = softmax(net.forward(X).numpy(), axis=1)
    assert_allclose(frame.filter(like="probability"), expected, atol=1e-6)
