"""Both main wrappers against plain references, on real models: `make test-pretrained`.

Warnings are errors, and none of these nets deserves one.
"""

import copy
import warnings
from types import MethodType
from typing import NamedTuple

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import log_softmax
from sklearn.frozen import FrozenEstimator
from torch import nn
from torch.utils.data import Dataset, Subset

from skuncertain import MCDropoutClassifier, TemperatureCalibratedClassifier

from . import models

pytestmark = pytest.mark.pretrained

N_PASSES = 30
ROUNDING = 1e-3  # in log-probabilities


class Case(NamedTuple):
    net: object
    X: object
    y: np.ndarray
    own: np.ndarray  # the net's own log-probabilities, for each row alone


def build(function, *args):
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):  # the other libraries' own
        return function(*args)


def take(X, rows):
    if isinstance(X, dict):
        return {name: values[rows] for name, values in X.items()}
    return Subset(X, rows) if isinstance(X, Dataset) else X[rows]


def for_net(X):
    """The wrappers cast float64, and a bare net does not."""
    return X.astype("float32") if getattr(X, "dtype", None) == np.float64 else X


def make_case(net, X):
    rows = (for_net(take(X, [row])) for row in range(6))
    own = np.log(np.concatenate([net.predict_proba(row) for row in rows]))
    ranks = np.argsort(own)
    y, closest = ranks[:, -1], np.diff(np.sort(own))[:, -1].argmin()
    y[closest] = ranks[closest, -2]  # one mistake, so that there is a best temperature
    return Case(net, X, y, own)


@pytest.fixture(scope="module", params=models.TRAINED)
def case(request):
    return make_case(*build(models.TRAINED[request.param]))


def fit_calibrator(case):
    return TemperatureCalibratedClassifier(FrozenEstimator(case.net)).fit(
        case.X, case.y
    )


def fit_sampler(net, X, n_passes=2):
    frozen = FrozenEstimator(net)
    return MCDropoutClassifier(frozen, n_passes=n_passes, random_state=0).fit(X)


@pytest.fixture(scope="module")
def sampler(case):
    return fit_sampler(case.net, case.X)


def assert_rows_stand_alone(predict, X):
    together = predict(X)
    assert_array_equal(predict(X), together)
    for rows in ([0], [5], [2, 1]):
        assert_allclose(predict(take(X, rows)), together[..., rows, :], atol=ROUNDING)
    return together


def assert_scales(model, X, own):
    log_proba = assert_rows_stand_alone(model.predict_log_proba, X)
    unscaled = log_softmax(log_proba * model.temperature_, axis=1)
    assert_allclose(unscaled, own, atol=ROUNDING)


def plain_passes(net, row, n_passes):
    """Run copies of a row in training mode, less what is known not to be dropout."""
    module = copy.deepcopy(net.module_).train()
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.eval()
        if hasattr(config := getattr(layer, "config", None), "apply_spec_augment"):
            config.apply_spec_augment, config.layerdrop = False, 0
    dataset = net.get_dataset(for_net(take(row, [0] * n_passes)))
    with torch.no_grad():
        outputs = [
            module(**inputs) if isinstance(inputs, dict) else module(inputs)
            for inputs, _ in net.get_iterator(dataset)
        ]
    return torch.cat(outputs).log_softmax(1).numpy()


def assert_follows_a_plain_loop(model, net, row):
    ours, plain = np.log(model.sample_proba(row)[:, 0]), plain_passes(net, row, 100)
    first, second = np.argsort(plain.mean(axis=0))[-2:]
    ours, plain = (passes[:, first] - passes[:, second] for passes in (ours, plain))
    assert stats.ks_2samp(ours, plain).pvalue > 1e-3
    assert 0.6 < ours.std() / plain.std() < 1 / 0.6


def state_of(module):
    """Return the weights, and each layer's class and plain attributes."""
    plain = (bool, int, float, str)
    layers = [
        (type(layer), {k: isinstance(v, plain) and v for k, v in vars(layer).items()})
        for layer in module.modules()
    ]
    tensors = dict(module.named_buffers()) | module.state_dict()
    return layers, {name: hash(t.numpy().tobytes()) for name, t in tensors.items()}


def test_calibrator_scales_the_nets_own_prediction(case):
    assert_scales(fit_calibrator(case), case.X, case.own)


def test_passes_follow_a_plain_loop(case):
    row = take(case.X, [2])
    assert_follows_a_plain_loop(fit_sampler(case.net, row, N_PASSES), case.net, row)


def test_a_rows_passes_depend_on_that_row_only(case, sampler):
    assert_rows_stand_alone(lambda X: np.log(sampler.sample_proba(X)), case.X)


def test_a_pass_with_next_to_no_dropout_is_evaluation_mode(case, sampler, monkeypatch):
    """The rates fall after fit, which refuses passes that are all the same."""
    for layer in case.net.module_.modules():
        for name in ("p", "dropout"):  # attention layers hold their rate as a number
            if isinstance(rate := getattr(layer, name, None), float) and rate > 0:
                monkeypatch.setattr(layer, name, 1e-12)
    for log_proba in np.log(sampler.sample_proba(case.X)):
        assert_allclose(log_proba, case.own, atol=ROUNDING)


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_the_module_is_untouched(case, mode):
    module = case.net.module_.train(mode == "train")
    before = state_of(module)  # this has `training`, and loralib's `merged`
    model = fit_calibrator(case)
    log_proba = model.predict_log_proba(case.X)
    unscaled = log_proba * model.temperature_
    assert_allclose(log_softmax(unscaled, axis=1), case.own, atol=ROUNDING)
    assert state_of(module) == before
    fit_sampler(case.net, row := take(case.X, [2])).predict(row)
    assert state_of(module) == before


def test_a_resnet_without_dropout_is_calibrated_but_not_sampled():
    case = make_case(*build(models.resnet, 0))
    assert_scales(fit_calibrator(case), case.X, case.own)
    with pytest.raises(ValueError, match=r"needs dropout.*use LaplaceClassifier\.$"):
        fit_sampler(case.net, case.X)


@pytest.mark.filterwarnings(
    "ignore:LogSoftmax final layer:UserWarning"
)  # braindecode's
@pytest.mark.parametrize("name", models.UNTRAINED)
@pytest.mark.parametrize("kind", [TemperatureCalibratedClassifier, MCDropoutClassifier])
def test_trained_by_the_wrapper(name, kind):
    net, X, y = build(models.UNTRAINED[name])
    labels = np.array(["rest", "wave"])[y]
    before = isinstance(net.module, nn.Module) and state_of(net.module)
    model = kind(net, random_state=0)
    if kind is MCDropoutClassifier:
        model.set_params(n_passes=200)
    model.fit(X, labels)
    assert not net.initialized_
    assert not before or state_of(net.module) == before
    assert model.score(X, labels) > 0.7
    if kind is MCDropoutClassifier:
        assert_rows_stand_alone(model.sample_proba, X)
        assert_follows_a_plain_loop(model, model.estimator_, X[:1])
    else:
        assert_scales(model, X, np.log(model.estimator_.predict_proba(X)))


@pytest.mark.filterwarnings("ignore:LogSoftmax final layer:UserWarning")
def test_a_net_that_gives_nll_loss_its_log_probabilities():
    net, X, y = build(lambda: models.eeg(criterion=nn.NLLLoss))
    model = TemperatureCalibratedClassifier(net, random_state=0).fit(X, y)
    assert_scales(model, X, model.estimator_.predict_proba(X))  # it gives logarithms
    sampler = fit_sampler(model.estimator_, X, 200)
    assert_follows_a_plain_loop(sampler, model.estimator_, X[:1])


def test_mixed_precision_is_not_taken_for_more_than_dropout():
    from accelerate.utils import convert_outputs_to_fp32

    net, X = build(models.trained, models.loralib_mlp)
    module = net.module_  # wrapped as Accelerator.prepare does, less its global state
    forward = torch.autocast("cpu", torch.bfloat16)(type(module).forward)
    module.forward = MethodType(convert_outputs_to_fp32(forward), module)
    assert_follows_a_plain_loop(fit_sampler(net, X, 200), net, X[:1])
