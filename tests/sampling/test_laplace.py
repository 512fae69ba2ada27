import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.datasets import load_digits
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import train_test_split
from skorch import NeuralNetClassifier
from torch import nn

from skuncertain import (
    LaplaceClassifier,
    MCDropoutClassifier,
    MLPNet,
    NoveltyAwareClassifier,
    SelectiveClassifier,
    TemperatureCalibratedClassifier,
    predict_frame,
)
from skuncertain.sampling import _posterior
from tests import toys

X, y = toys.blobs()


def dense(**params):
    torch.manual_seed(0)
    return toys.Dense(dropout=0, **params)


def laplace(module, rows=X, make=toys.net, **params):
    net = toys.frozen(module, make)
    return LaplaceClassifier(net, **{"random_state": 0} | params).fit(rows)


@pytest.fixture(scope="module")
def model():
    return LaplaceClassifier(toys.net(module__dropout=0), random_state=0).fit(X, y)


def covariance(model):
    posterior = model._posterior
    root = np.kron(posterior.feature_axes, posterior.logit_axes)
    return root * posterior.scale.ravel() ** 2 @ root.T


def exact_case(n_out, bias):
    """A layer, rows that all get the same logits from it, and the loss's Hessian."""
    torch.manual_seed(0)
    layer, rows = nn.Linear(4, n_out, bias=bias).double(), X[:30].astype(float)
    layer.weight.data[:, 1:], rows[:, 0] = 0, 2
    features = torch.tensor(np.hstack([rows, np.ones((30, int(bias)))]))
    mean = torch.vstack([layer.weight.T, *[layer.bias] * bias]).detach()

    def loss(flat):
        logits = features @ flat.view_as(mean)
        logits = nn.functional.pad(logits, (int(n_out == 1), 0))
        return nn.CrossEntropyLoss(reduction="sum")(logits, torch.tensor(y[:30] % 2))

    hessian = torch.autograd.functional.hessian(loss, mean.flatten())
    return layer, rows, mean.flatten().numpy(), hessian.numpy()


@pytest.mark.parametrize(("n_out", "bias"), [(3, True), (3, False), (1, True)])
def test_the_exact_hessian_and_marginal_likelihood(n_out, bias):
    layer, rows, mean, hessian = exact_case(n_out, bias)
    fitted = laplace(layer, rows, toys.binary_net if n_out == 1 else toys.net)
    eye = np.eye(len(mean))
    precision = hessian + fitted.prior_precision_ * eye
    assert_allclose(np.linalg.inv(covariance(fitted)), precision, atol=1e-8)

    grid = np.geomspace(1e-2, 1e3, 4000)
    evidence = [
        -prior * mean @ mean - np.linalg.slogdet(hessian / prior + eye)[1]
        for prior in grid
    ]
    assert fitted.prior_precision_ == pytest.approx(grid[np.argmax(evidence)], rel=3e-3)


@pytest.mark.parametrize("max_normals", [2**22, 1])
def test_passes_are_draws_of_the_weights_across_rows_too(max_normals, monkeypatch):
    monkeypatch.setattr(_posterior, "_MAX_NORMALS", max_normals)
    torch.manual_seed(0)
    layer = nn.Linear(4, 3)
    fitted = laplace(layer, n_passes=10_000, prior_precision=2.0)
    assert fitted.prior_precision_ == 2
    contrasts = np.array([[1, -1, 0], [0, 1, -1]])
    gaps = np.log(fitted.sample_proba(X[:3])) @ contrasts.T
    jacobian = np.kron(np.c_[X[:3], np.ones(3)], contrasts)
    expected = jacobian @ covariance(fitted) @ jacobian.T
    found = np.cov(gaps.reshape(10_000, -1).T)
    assert_allclose(found, expected, atol=0.05 * expected.max())
    logits = layer(torch.tensor(X[:3])).detach().numpy()
    assert_allclose(gaps.mean(axis=0), logits @ contrasts.T, atol=0.03)


def test_a_row_depends_on_no_other_row_or_call(model):
    samples = model.sample_proba(X)
    assert samples.shape == (100, 240, 3)
    assert_array_equal(model.sample_proba(X), samples)
    assert_allclose(model.sample_proba(X[::-7]), samples[:, ::-7], atol=1e-5)
    assert_allclose(model.sample_proba(X[5:6]), samples[:, 5:6], atol=1e-5)
    assert_allclose(model.predict_proba(X), samples.mean(axis=0))
    assert_array_equal(pickle.loads(pickle.dumps(model)).sample_proba(X), samples)


def test_a_tight_prior_gives_the_net_and_far_rows_are_doubted(model):
    net = FrozenEstimator(model.estimator_)
    tight = LaplaceClassifier(net, prior_precision=1e16).fit(X)
    assert_allclose(tight.predict_proba(X), net.predict_proba(X), atol=1e-5)
    assert model.layer_ == "second"
    far = 10 * np.random.default_rng(0).normal(size=X.shape)
    near, far = (
        model.predict_uncertainty(rows, measure="mutual_information").mean()
        for rows in (X, far)
    )
    assert 0 < near < far


@pytest.mark.parametrize(
    ("n_out", "last", "output"),
    [(3, "softmax", "proba"), (3, "log_softmax", "log_proba"), (1, "sigmoid", "proba")],
)
def test_a_final_softmax_changes_nothing_even_where_it_saturates(n_out, last, output):
    make = toys.binary_net if n_out == 1 else toys.net
    criterion = {"softmax": nn.NLLLoss, "sigmoid": nn.BCELoss}.get(last)
    params = {"criterion": criterion} if criterion else {}
    net = toys.frozen(dense(n_out=n_out, last=last), make, **params)
    ended = LaplaceClassifier(net, output=output, random_state=0).fit(X)
    plain, rows = laplace(dense(n_out=n_out), make=make), np.vstack([X, 500 * X])
    assert_allclose(ended.predict_log_proba(rows), plain.predict_log_proba(rows))


def test_whole_weights_are_repeated_rows():
    counts = np.arange(len(X)) % 3
    weighted = LaplaceClassifier(toys.frozen(dense())).fit(X, sample_weight=counts)
    repeated = laplace(dense(), X.repeat(counts, axis=0))
    assert_allclose(covariance(weighted), covariance(repeated), atol=1e-6)


def test_nesting(model):
    calibrated = TemperatureCalibratedClassifier(FrozenEstimator(model))
    novelty = NoveltyAwareClassifier(calibrated, false_alarm_rate=0.1, cv=0.3)
    whole = SelectiveClassifier(novelty, random_state=0).fit(*toys.blobs(900, seed=1))
    assert_allclose(whole.sample_proba(X), model.sample_proba(X))
    frame = predict_frame(whole, np.vstack([X, 100 + X[:1]]))
    assert frame["accepted"].mean() > 0.5
    assert not frame["accepted"].iloc[-1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The passes give the net")
def test_memory_grows_with_neither_the_rows_nor_the_draws():
    rows = np.random.default_rng(0).normal(size=(40_000, 400)).astype(np.float32)
    layer = nn.Linear(400, 200)
    laplace(layer, rows[:9])  # imports
    tracemalloc.start()
    fitted = laplace(layer, rows, n_passes=500)
    fitted.predict_proba(rows[:2])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 80e6  # the features would take 128 MB, and the draws 320 MB
    assert len(pickle.dumps(fitted)) < 5e6


@pytest.mark.parametrize(
    "function",
    [
        lambda self, X: self.head(X) / 2,
        lambda self, X: self.head(X).tanh(),
        lambda self, X: self.head(X) + X[:, :3],
        lambda self, X: self.head(X).flip(1),
        lambda self, X: self.head(X)[:, :2],
    ],
)
def test_a_layer_that_does_not_give_the_logits_is_refused(function):
    with pytest.raises(ValueError, match=r"'head' do not give the net's logits.*fold"):
        laplace(toys.Forward(function, head=nn.Linear(4, 3)))


def test_a_net_that_changed_after_fit_is_refused():
    module = dense()
    fitted = laplace(module)
    module.second.weight.data *= 2
    with pytest.raises(ValueError, match="fit again"):
        fitted.predict(X)


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        ({"layer": "first"}, ValueError, "do not give the net's logits"),
        ({"layer": "norm"}, ValueError, "no matrix of weights"),
        ({"layer": "third"}, ValueError, "named_modules"),
        ({"layer": -1}, TypeError, "a layer's name"),
        ({"n_passes": 1}, ValueError, "n_passes"),
        *[
            ({"prior_precision": prior}, ValueError, "'auto' or a positive number")
            for prior in (0, np.nan, np.inf, None, "marglik")
        ],
    ],
)
def test_bad_parameters(params, error, message):
    with pytest.raises(error, match=message):
        laplace(dense(), **params)


def test_other_refusals():
    class Sharpened(NeuralNetClassifier):
        def predict_proba(self, X):
            return softmax(3 * self.forward(X).numpy(), axis=1)

    own = Sharpened(dense(), criterion=nn.CrossEntropyLoss).initialize()
    with pytest.raises(ValueError, match="own predict_proba"):
        LaplaceClassifier(FrozenEstimator(own)).fit(X)
    with pytest.raises(TypeError, match="needs a skorch classifier"):
        LaplaceClassifier(LogisticRegression()).fit(X, y)
    with pytest.raises(ValueError, match="no linear layer"):
        laplace(nn.Identity())
    with pytest.raises(ValueError, match="no maximum"):
        laplace(nn.Linear(4, 3, bias=False), 0 * X)
    with pytest.raises(ValueError, match="LaplaceClassifier"):
        MCDropoutClassifier(toys.frozen(dense())).fit(X)


@pytest.mark.parametrize("n_rows", [100, 1000])
def test_the_default_prior_keeps_a_well_trained_nets_answers(n_rows):
    X, y = load_digits(return_X_y=True)
    X, X_new, y, y_new = train_test_split(X, y, train_size=1000, random_state=0)
    net = MLPNet(train_split=None, max_epochs=40, random_state=0).fit(X, y)
    model = LaplaceClassifier(FrozenEstimator(net), random_state=0).fit(X[:n_rows])
    own, drawn = (log_loss(y_new, m.predict_proba(X_new)) for m in (net, model))
    assert drawn < 1.05 * own
    assert (
        roc_auc_score(net.predict(X_new) != y_new, model.predict_uncertainty(X_new))
        > 0.9
    )
