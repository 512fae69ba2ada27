"""MC dropout's linear method, against closed forms and torch's own dropout."""

import copy
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import spearmanr
from sklearn.frozen import FrozenEstimator
from skorch import NeuralNetClassifier
from torch import nn
from torch.nn import functional as F

import skuncertain as sku
from skuncertain import MCDropoutClassifier, export
from skuncertain.exceptions import NetWarning
from skuncertain.metrics import uncertainty_score
from tests import toys
from tests.architectures import ARCHITECTURES, custom, flat, sequences

X = sequences(10)
TABLE, y = toys.blobs()


def fit(module, X=X[:3], output="logits", **params):
    net = sku.from_torch(module, output=output)
    return toys.linear_dropout(net, random_state=0, **params).fit(X)


def gaps(samples):
    """Each logit but the first, less the first."""
    logits = np.log(samples)
    return logits[..., 1:] - logits[..., :1]


def covariances(values):
    values = values - values.mean(0)
    return np.einsum("pri,prj->rij", values, values) / len(values)


def real_passes(module, X, n_passes):
    with torch.no_grad():
        copies = copy.deepcopy(module).train()(torch.cat([X] * n_passes))
    return copies.double().softmax(1).unflatten(0, (n_passes, -1)).numpy()


@pytest.mark.parametrize(("width", "n_passes"), [(1, 2), (2, 3), (3, 20), (4, 7)])
def test_a_linear_net_gets_the_exact_mean_and_covariance(width, n_passes):
    module = nn.Sequential(nn.Dropout(0.4), nn.Linear(4, width)).eval()
    found = gaps(fit(module, TABLE, n_passes=n_passes).sample_proba(TABLE))
    weight, bias = (w.detach().numpy() for w in module[1].parameters())
    if width > 1:
        weight, bias = weight[1:] - weight[0], bias[1:] - bias[0]
    expected = 0.4 / 0.6 * np.einsum("ik,rk,jk->rij", weight, TABLE**2, weight)
    assert len(found) == n_passes
    assert_allclose(found.mean(0), TABLE @ weight.T + bias, atol=1e-5)
    assert_allclose(covariances(found), expected, atol=1e-3 * expected.max())


def test_a_channel_is_summed_before_it_is_squared():
    module = custom(lambda m, x: m.drop(x).sum(1), drop=nn.Dropout1d(0.5))
    weight = module[1].weight.detach()
    expected = (X @ (weight[1:] - weight[0]).T).square().sum(1)
    assert_allclose(gaps(fit(module).sample_proba(X)).var(0), expected, rtol=2e-3)


def test_with_many_classes_the_top_log_odds_are_exact():
    module = nn.Sequential(nn.Dropout(1e-4), nn.Linear(4, 30)).double()
    rows = torch.tensor(5 * TABLE[:20]).double()
    samples = fit(module, rows, n_passes=10_000).sample_proba(rows)
    top = samples.mean(0).argmax(1)
    chosen = samples[:, np.arange(20), top]
    logits = module[1](rows.requires_grad_())
    odds = logits.softmax(1)[np.arange(20), top].logit()
    expected = 1e-4 * (rows * torch.autograd.grad(odds.sum(), rows)[0]).square().sum(1)
    assert_allclose(np.log(chosen / (1 - chosen)).var(0), expected.detach(), rtol=0.01)


QUICK = ["alpha", "in place", "changed after use", "folded time first", "packed"]
QUICK += ["lstm", "fused attention"]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
        for name in ARCHITECTURES
        if name not in ("hand-made", "on weights", "batch norm")
    ],
)
def test_every_kind_of_dropout(name):
    module = ARCHITECTURES[name]().eval()
    before = toys.state_of(module), toys.global_generators(), X.tolist()
    model = fit(module)
    samples = model.sample_proba(X)
    for rows in ([3], [9, 2], [7, 1, 4, 0], [8, 6, 5, 3, 2]):
        assert_allclose(model.sample_proba(X[rows]), samples[:, rows], atol=1e-5)
    assert (toys.state_of(module), toys.global_generators(), X.tolist()) == before
    level = (
        gaps(samples).var(0).mean() / gaps(real_passes(module, X, 300)).var(0).mean()
    )
    assert 0.65 < level < 1.35


def plain(m, x):
    return (m.drop(x).tanh() * 2).sum(1)


def overwrites(m, x):
    h = m.drop(x).tanh()
    return h.mul_(2).sum(1)


def hides(m, x):
    with torch.no_grad():
        return plain(m, x).detach()


def hand_made(m, x):
    return ((x * torch.empty_like(x).bernoulli_(0.7).div_(0.7)).tanh() * 2).sum(1)


def reverses(m, x):
    order = torch.arange(len(x) - 1, -1, -1)
    return plain(m, x[order])[order]


def has_a_second_head(m, x):
    return plain(m, x), m.drop(x)


@pytest.mark.parametrize(
    "function",
    [overwrites, hides, hand_made, reverses, lambda m, x: has_a_second_head(m, x)[0]],
)
def test_the_same_net_written_another_way(function):
    module = custom(plain, drop=nn.Dropout(0.3))
    expected = fit(module).sample_proba(X / 4)
    module[0].function = function
    assert_allclose(fit(module).sample_proba(X / 4), expected, atol=1e-6)


def test_a_mask_on_weights_runs_row_by_row():
    module = ARCHITECTURES["on weights"]()
    with pytest.warns(NetWarning, match="one at a time"):
        model = fit(module)
    assert_allclose(model.sample_proba(X)[:, 4:5], model.sample_proba(X[4:5]))


@pytest.mark.parametrize(
    ("width", "last", "output"),
    [
        (6, nn.Softmax(1), "proba"),
        (6, nn.LogSoftmax(1), "log_proba"),
        (1, nn.Sigmoid(), "proba"),
    ],
)
def test_nets_that_return_probabilities(width, last, output):
    module = nn.Sequential(nn.Dropout(0.3), nn.Linear(4, width))
    model = fit(nn.Sequential(module, last), TABLE, output)
    expected = fit(module, TABLE).sample_proba(TABLE)
    assert_allclose(model.sample_proba(TABLE), expected, atol=1e-5)
    assert np.isfinite(model.sample_proba(TABLE * 200)).all()  # they underflow


def test_an_impossible_class_stays_so():
    blocked = torch.tensor([0, -torch.inf, 0])
    module = nn.Sequential(flat(nn.Dropout()), toys.Forward(lambda m, z: z + blocked))
    samples = fit(module).sample_proba(X)
    assert not samples[..., 1].any()
    assert samples[..., 0].std(0).min() > 0.01


def test_rounding_does_not_split_a_tie():
    module = nn.Sequential(nn.Dropout(0.3), nn.Linear(4, 6, bias=False))
    module[1].weight.data = torch.eye(6, 4) + torch.eye(6, 4).roll(2, 0) / 2
    rows = 1 + np.random.default_rng(0).normal(0, 1e-6, (20, 4))
    samples = fit(module, rows).sample_proba(rows)
    assert np.ptp(samples, axis=1).max() < 1e-4


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_mode_and_the_weights_kind_are_irrelevant(mode):
    module = flat(nn.Dropout(), nn.Linear(8, 8), nn.LayerNorm(8))
    expected = fit(module).sample_proba(X)
    with mode():
        made_inside = copy.deepcopy(module).requires_grad_(False)
        assert_array_equal(fit(module).sample_proba(X.clone()), expected)
        assert not torch.is_grad_enabled()
    assert_array_equal(fit(made_inside).sample_proba(X), expected)


def test_no_gradient_reaches_the_weights_the_rows_or_what_precedes_the_layers():
    seen = set()

    def spy(m, x):
        seen.add(x.requires_grad)
        return x

    module = flat(nn.Dropout(), toys.Forward(spy), nn.Dropout())
    module[-1].weight.grad = torch.ones(3, 8)
    rows = X.clone().requires_grad_()
    samples = fit(module, layers="4").sample_proba(rows)
    assert seen == {False}
    assert rows.grad is module[1].weight.grad is None
    assert (module[-1].weight.grad == 1).all()
    module[2].p = 0
    assert_allclose(samples, fit(module).sample_proba(X), atol=1e-6)
    module[2].p = 0.5
    fit(module)
    assert seen == {False, True}


def test_layers_before_one_that_torch_would_fuse():
    module = ARCHITECTURES["encoder, batch first"]()
    samples = fit(module, layers="*.layers.0").sample_proba(X)
    for layer in module[0].encode.layers[1].modules():
        layer.p = 0.0
    module[0].encode.layers[1].self_attn.dropout = 0.0
    assert_allclose(samples, fit(module).sample_proba(X), atol=1e-5)


def test_a_query_that_attends_to_nothing():
    def attend(m, x):
        allowed = torch.ones(5, 5, dtype=torch.bool).tril(-1)
        h = F.dropout(x, 0.1, m.training)
        return F.scaled_dot_product_attention(h, h, h, allowed, 0.1 * m.training).sum(1)

    assert fit(custom(attend)).predict_uncertainty(X).min() > 0


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: (m.drop(x) - x).square().sum(1) + 0.01 * m.drop(x).sum(1),
        lambda m, x: (5 * m.drop(x)).sin().sum(1),
        lambda m, x: (m.drop(x) - x).square().mean(1) * 50 + m.drop(x).sum(1) * 2,
    ],
)
def test_a_net_far_from_linear_is_refused(function):
    with pytest.raises(ValueError, match="disagrees with real passes"):
        fit(custom(function, drop=nn.Dropout()), X)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, x: x * (torch.rand_like(x) > 0.3), "comparison"),
        (lambda m, x: m.drop(x) * x.clone().bernoulli_(0.7).bool(), "comparison"),
        (lambda m, x: torch.from_numpy(m.drop(x).detach().numpy()), "torch says"),
        (lambda m, x: (m.drop(x) * (x > 0)).abs().sqrt(), "not finite"),
    ],
)
def test_a_net_with_no_gradient_is_refused(function, message):
    module = custom(lambda m, x: function(m, x).sum(1), drop=nn.Dropout())
    with pytest.raises(ValueError, match=f"method='linear' needs.*{message}"):
        fit(module)


def test_other_refusals():
    class Sharper(NeuralNetClassifier):
        def predict_proba(self, X):
            return torch.tensor(super().predict_proba(X) * 5).softmax(1).numpy()

    net = Sharper(toys.Dense, criterion=nn.CrossEntropyLoss).initialize()
    with pytest.raises(ValueError, match="own predict_proba"):
        toys.linear_dropout(FrozenEstimator(net)).fit(TABLE)
    with pytest.raises(ValueError, match="method must be one of"):
        MCDropoutClassifier(method="taylor").fit(TABLE, y)
    with pytest.raises(TypeError, match="Cannot export method='linear'"):
        export.to_module(fit(toys.Dense(), TABLE), TABLE)


def test_it_nests_and_is_saved_as_fitted():
    sampler = toys.linear_dropout(toys.net())
    calibrated = sku.TemperatureCalibratedClassifier(sampler)
    model = sku.SelectiveClassifier(calibrated, random_state=0).fit(TABLE, y)
    assert model.predict_uncertainty(TABLE, measure="mutual_information").min() > 0
    expected = sampler.fit(TABLE, y).sample_proba(TABLE)
    saved = pickle.loads(pickle.dumps(sampler.set_params(method="sample")))
    assert_array_equal(saved.sample_proba(TABLE), expected)


def cnn():
    return nn.Sequential(
        *(nn.Unflatten(1, (1, 14)), nn.Conv2d(1, 16, 3, 2), nn.ReLU()),
        *(nn.Dropout2d(0.2), nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Dropout2d(0.2)),
        *(nn.Flatten(), nn.Linear(256, 10)),
    )


def lstm():
    rnn = nn.LSTM(14, 24, 2, dropout=0.3, batch_first=True)
    last = toys.Forward(lambda m, x: m.rnn(x)[0][:, -1], rnn=rnn)
    return nn.Sequential(last, nn.Linear(24, 10))


@pytest.mark.slow
@pytest.mark.parametrize("build", [cnn, lstm])
def test_trained_nets_rank_digits_as_real_passes_do(load, build):
    mnist = load("mnist_test")
    images, digits = torch.tensor(mnist["X"][:, ::2, ::2] / 255).float(), mnist["y"]
    net = toys.net(build(), lr=0.01).fit(images[-2000:], digits[-2000:].astype(int))
    found = fit(net.module_, images).predict_uncertainty(images[:100])
    expected = uncertainty_score(real_passes(net.module_, images[:100], 200))
    assert spearmanr(found, expected)[0] > 0.9
    assert 0.7 < found.mean() / expected.mean() < 1.3


@pytest.mark.parametrize(
    "quantise", [lambda h: (4 * h).round() / 4, torch.sign, lambda h: (h > 0).float()]
)
def test_a_straight_through_layer_after_dropout_is_refused(quantise):
    step = toys.Forward(lambda m, h: h + (quantise(h) - h).detach())
    with pytest.raises(ValueError, match="rounds values after dropout"):
        fit(nn.Sequential(nn.Dropout(), step, toys.Dense()), TABLE[:9])
    assert (
        fit(nn.Sequential(step, nn.Dropout(), nn.Linear(4, 2)), TABLE[:9]).n_passes_
        == 20
    )
