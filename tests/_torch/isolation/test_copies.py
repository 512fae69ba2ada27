"""The user's net is untouched, and what we keep of it follows it."""

import gc
import pickle
import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import VotingClassifier
from sklearn.frozen import FrozenEstimator
from torch import nn

from skuncertain import (
    MCDropoutClassifier,
    TemperatureCalibratedClassifier,
    predict_frame,
)
from tests import toys
from tests._torch.standins import (
    Clamping,
    Closed,
    Counting,
    MaxNorm,
    Merging,
    everything_about,
    samples,
)

X, y = toys.blobs(60)
both = pytest.mark.parametrize(
    "wrap", [MCDropoutClassifier, TemperatureCalibratedClassifier]
)
pytestmark = pytest.mark.filterwarnings("ignore:The net is no better than chance")


@both
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "make",
    [partial(kind, 4, 4) for kind in (Merging, MaxNorm, Clamping)]
    + [partial(Closed, 4), Counting],
)
def test_nothing_changes_and_calls_agree(wrap, make, training):
    module = nn.Sequential(make(), toys.Dense()).train(training)
    net = toys.frozen(module)
    before = everything_about(module)
    model = wrap(net, random_state=0).fit(X, y)
    assert_array_equal(model.predict_proba(X), model.predict_proba(X))
    assert everything_about(module) == before


@pytest.mark.parametrize("training", [False, True])
def test_merged_weights_are_counted_once(training):
    layer, plain = Merging(4, 3), nn.Linear(4, 3)
    plain.weight.data, plain.bias = layer.weight + layer.up @ layer.down, layer.bias
    found = samples(nn.Sequential(nn.Dropout(), layer).train(training), X)
    assert_allclose(found, samples(nn.Sequential(nn.Dropout(), plain), X), atol=1e-5)


def through_a_helper(m):
    helper = SimpleNamespace(call=lambda x: m.drop(m.norm(x)))
    m.helper = helper
    return lambda x: helper.call(x)


@pytest.mark.parametrize(
    "close",
    [
        lambda m: lambda x: m.drop(m.norm(x)),
        lambda m: lambda x, drop=m.drop, *, norm=m.norm: drop(norm(x)),
        lambda m: partial(lambda layers, x: m.drop(layers[0](x)), [m.norm]),
        lambda m: (lambda both: lambda x: both[1](both[0](x)))(
            (m.norm.forward, m.drop)
        ),
        lambda m: eval("lambda x: model.drop(model.norm(x))", {"model": m}),
        through_a_helper,
    ],
)
def test_closures_reach_the_copy(close):
    block, head = Closed(4).eval(), nn.Linear(4, 3)
    expected = samples(nn.Sequential(block.norm, block.drop, head), X)
    block.block = close(block)
    assert_array_equal(samples(nn.Sequential(block, head), X), expected)


@both
def test_training_a_clone_does_not_reach_through_a_closure(wrap):
    module = nn.Sequential(Closed(4, p=0.1), nn.Linear(4, 3))
    before = everything_about(module)
    model = wrap(toys.net(module, max_epochs=20), random_state=0).fit(X, y)
    assert everything_about(module) == before
    assert model.estimator_.module_[0].norm.num_batches_tracked >= 20


def test_a_write_that_cannot_be_diverted_is_refused():
    class Leaky(nn.Linear):
        def forward(self, x):
            type(self).original.data.add_(0)
            type(self).original.add_(1)
            return super().forward(x)

    module = Leaky(4, 3)
    Leaky.original, before = module.weight, toys.state_of(module)
    with pytest.raises(ValueError, match="would change your net"):
        TemperatureCalibratedClassifier(toys.frozen(module)).fit(X, y)
    assert toys.state_of(module) == before


def configured():
    def run(m, x):
        return (
            m.dense(x) * m.config.scale * m.table["scale"] + m.dense.norm.running_var[0]
        )

    module = toys.Forward(run, dense=toys.Dense(batch_norm=True))
    module.config, module.table = SimpleNamespace(scale=1.0), {"scale": 1.0}
    return module


NEW_WEIGHTS = [
    lambda net: net.partial_fit(X, y),
    lambda net: net.module_.dense.first.weight.data.mul_(2),
    lambda net: net.module_.dense.norm.running_mean.data.add_(1),
    lambda net: setattr(net.module_.dense.first.weight, "data", torch.ones(16, 4)),
    lambda net: setattr(net.module_.dense, "second", nn.Linear(16, 3)),
    lambda net: net.module_.double().dense.first.bias.data.add_(1),
    lambda net: net.set_params(module=configured()),
]
NEW_SETTINGS = [
    lambda net: setattr(net.module_.config, "scale", 2.0),
    lambda net: net.module_.table.update(scale=2.0),
    lambda net: net.module_.register_forward_hook(lambda m, x, out: 2 * out),
]


@pytest.mark.slow
@pytest.mark.parametrize("change", NEW_WEIGHTS)
def test_a_calibrator_refuses_new_weights(change):
    net = toys.net(configured()).fit(X, y)
    model = TemperatureCalibratedClassifier(FrozenEstimator(net)).fit(X, y)
    change(net)
    with pytest.raises(ValueError, match="weights have changed"):
        model.predict_proba(X)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrap", "change"),
    [(MCDropoutClassifier, change) for change in NEW_WEIGHTS + NEW_SETTINGS]
    + [(TemperatureCalibratedClassifier, change) for change in NEW_SETTINGS],
)
def test_what_is_kept_follows_the_net(wrap, change):
    def fresh_answer():
        other = toys.frozen(net.module_)
        model.estimator_, kept = other, model.estimator_
        proba, model.estimator_ = model.predict_proba(X), kept
        return proba

    net = toys.net(configured()).fit(X, y)
    model = wrap(FrozenEstimator(net), random_state=0).fit(X, y)
    before = model.predict_proba(X)
    change(net)
    assert_array_equal(model.predict_proba(X), fresh_answer())
    assert not np.allclose(model.predict_proba(X), before, atol=1e-3)


class Negated(nn.Linear):
    def forward(self, x):
        return -super().forward(x)


def with_weight(view):
    return lambda layer: setattr(layer.weight, "data", view(layer.weight.data))


@pytest.mark.parametrize(
    "change",
    [
        with_weight(lambda weight: weight.T),
        with_weight(lambda weight: weight[:1].expand(4, 4)),
        with_weight(lambda weight: weight[:1]),
        lambda layer: layer.weight.detach_().t_(),
        lambda layer: setattr(layer, "__class__", Negated),
    ],
)
def test_a_change_that_keeps_the_memory(change):
    layer = nn.Linear(4, 4, bias=False)
    module = toys.Forward(
        lambda m, x: m.dense(x + m.layer(x)), layer=layer, dense=toys.Dense()
    )
    model = MCDropoutClassifier(toys.frozen(module), random_state=0).fit(X, y)
    before = model.predict_proba(X)
    change(layer)
    after = model.predict_proba(X)
    model.estimator_ = toys.frozen(module)
    assert_array_equal(after, model.predict_proba(X))
    assert not np.array_equal(after, before)


def test_what_is_kept_is_not_saved_and_dies_with_the_net():
    model = MCDropoutClassifier(toys.net()).fit(X, y)
    model.predict(X)
    assert b"twins" not in pickle.dumps(model)
    weight = weakref.ref(model.estimator_.module_.first)
    del model
    gc.collect()
    assert weight() is None


def test_a_large_buffer_that_only_later_rows_write_to():
    def late(m, x):
        if x.max() > 50:
            m.table += 1
        return m.dense(x)

    module = toys.Forward(late, dense=toys.Dense())
    module.register_buffer("table", torch.zeros(20_000))
    MCDropoutClassifier(toys.frozen(module)).fit(X).predict(X * 100)
    assert not module.table.any()


class Fused(nn.Linear):
    def train(self, mode=True):
        self.fused = 2 * self.weight.detach()
        return super().train(mode)

    def forward(self, x):
        return x @ self.fused.T


def test_what_train_computes_follows_the_weights():
    net = toys.frozen(Fused(4, 3))
    predict_frame(net, X)
    net.module_.weight.data.neg_()
    assert_array_equal(predict_frame(net, X)["prediction"], net.predict(X))


def test_one_net_in_two_places():
    net = toys.net()
    vote = VotingClassifier([("a", net), ("b", net)], voting="soft")
    assert TemperatureCalibratedClassifier(vote).fit(*toys.blobs()).score(X, y) > 0.7


@both
def test_bulk_is_shared_and_not_copied(wrap):
    seen, module = [], toys.Dense()
    module.register_buffer("table", torch.zeros(20_000))
    module.words = dict.fromkeys(range(20_000))
    module.register_forward_pre_hook(
        lambda twin, args: seen.append((twin.table.data_ptr(), id(twin.words)))
    )
    wrap(toys.frozen(module)).fit(X, y).predict(X[:1])
    assert set(seen) == {(module.table.data_ptr(), id(module.words))}
