import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.frozen import FrozenEstimator
from torch import nn
from torch.nn import functional as F

from skuncertain import MCDropoutClassifier
from tests import toys

X, y = toys.blobs()


@pytest.fixture
def trained():
    return toys.net(module__batch_norm=True).fit(X, y)


@pytest.mark.parametrize(
    "module",
    [nn.Dropout(0.5), toys.Forward(lambda m, x: 1 * F.dropout(x, 0.5, m.training))],
)
def test_oracle(module):
    model = MCDropoutClassifier(toys.frozen(module, toys.binary_net)).fit([[1.0]])
    assert model.predict_proba([[1]])[0, 1] == pytest.approx(0.6904, abs=1e-4)
    expected = {"variance": 0.03625, "entropy": 0.6188, "mutual_information": 0.0895}
    for measure, value in expected.items():
        actual = model.predict_uncertainty([[1]], measure=measure)
        assert actual == pytest.approx(value, abs=1e-4)


@pytest.mark.parametrize(
    "module",
    [
        toys.Dense(dropout=0),
        toys.Dense(dropout=1),
        nn.Sequential(nn.Linear(4, 3), nn.RReLU()),
        toys.Forward(lambda m, x: x, unused=nn.Dropout()),
        toys.Forward(lambda m, x: F.dropout(x, training=False)),
    ],
)
def test_no_dropout_is_an_error(module):
    with pytest.raises(ValueError, match="All passes gave the same output"):
        MCDropoutClassifier(toys.frozen(module)).fit(X)


def test_methods_describe_the_same_passes():
    model = MCDropoutClassifier(toys.net(), n_passes=7).fit(X, y)
    samples = model.sample_proba(X)
    assert samples.shape == (7, len(X), 3)
    assert_allclose(model.predict_proba(X), samples.mean(axis=0))
    assert_allclose(model.predict_log_proba(X), np.log(samples.mean(axis=0)))
    top = samples[:, np.arange(len(X)), model.predict(X)]
    assert_allclose(model.predict_uncertainty(X), top.var(axis=0))


def test_the_same_row_gets_one_answer(trained):
    model = MCDropoutClassifier(FrozenEstimator(trained)).fit(X)
    alone = model.sample_proba(X[:1])
    assert_allclose(
        model.sample_proba(X[[0, 5, 0]])[:, ::2], alone[:, [0, 0]], atol=1e-6
    )


@pytest.mark.parametrize("training", [False, True])
def test_nothing_is_touched_even_by_an_exception(trained, training):
    model = MCDropoutClassifier(FrozenEstimator(trained))
    before = trained.predict_proba(X)
    trained.module_.train(training)
    state = toys.state_of(trained.module_), toys.global_generators()
    model.set_params(random_state=0).fit(X, y).predict(X)

    def fail_on_a_batch(module, inputs):
        if len(inputs[0]) > 2:
            raise KeyError("midway")

    with trained.module_.second.register_forward_pre_hook(fail_on_a_batch):  # noqa: SIM117
        with pytest.raises(KeyError, match="midway"):
            model.predict(X)
    assert (toys.state_of(trained.module_), toys.global_generators()) == state
    assert not torch.is_inference_mode_enabled()
    assert_array_equal(trained.predict_proba(X), before)


def test_threads_share_a_net(trained):
    models = [
        MCDropoutClassifier(FrozenEstimator(trained), random_state=seed).fit(X)
        for seed in (0, 1)
    ] + [trained]
    expected = [model.predict_proba(X) for model in models]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            results = list(pool.map(lambda model: model.predict_proba(X), models * 15))
    finally:
        sys.setswitchinterval(interval)
    assert_array_equal(results, expected * 15)


@pytest.mark.parametrize("n_passes", [1, 10_001, 10**12, 2.5, "20"])
def test_bad_n_passes_is_refused_before_training(n_passes):
    with pytest.raises((TypeError, ValueError), match="n_passes"):
        MCDropoutClassifier(n_passes=n_passes).fit(None, None)


def test_progress_bar(capsys):
    model = MCDropoutClassifier(toys.net()).fit(X, y)
    model.predict(X)
    assert capsys.readouterr() == ("", "")
    model.set_params(verbose=1).predict(X)
    assert "240/240" in capsys.readouterr().err
