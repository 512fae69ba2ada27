import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from skuncertain import MatrixCalibratedClassifier
from skuncertain.calibration import MatrixScaling, TemperatureScaling
from tests import toys

both_structures = pytest.mark.parametrize("structure", ["matrix", "vector"])


def draw(n_rows, n_classes):
    """Return calibrated logits and their labels."""
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(n_rows, n_classes))
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


@pytest.mark.parametrize(
    ("name", "probmetrics_sms"),
    [
        ("cifar10_densenet40_ce", 0.2206),
        ("cifar10_resnet50_brier", 0.1766),
        ("cifar10_wrn26_10_focal", 0.1413),
        ("cifar100_resnet50_brier", 0.9880),
    ],
)
def test_real_logits(load, name, probmetrics_sms):
    data = load(name)
    scaling = MatrixScaling().fit(data["logits_val"], data["y_val"])
    proba = scaling.predict_proba(data["logits_test"])
    assert log_loss(data["y_test"], proba) < probmetrics_sms


@both_structures
def test_it_minimises_the_documented_objective(structure):
    logits, y = draw(300, 4)
    logits = 3 * logits + [2, 0, 0, -1]
    fit = MatrixScaling(structure).fit(logits, y)
    mix = 0.1 / 301
    x = torch.tensor((1 - mix) * softmax(logits / fit.temperature_, 1) + mix / 4).log()
    coef, b = (torch.tensor(a, requires_grad=True) for a in (fit.coef_, fit.intercept_))
    matrix = coef if structure == "matrix" else coef.diag()
    diagonal = matrix.diag()
    loss = torch.nn.functional.cross_entropy(x @ matrix.T + b, torch.tensor(y))
    loss += 4 / 300 * ((diagonal - 1).square().sum() + b.square().sum())
    loss += 12 / 300 * (matrix - diagonal.diag()).square().sum()
    assert max(g.abs().max() for g in torch.autograd.grad(loss, [coef, b])) < 1e-5


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("bias", [2, 6])
def test_it_removes_a_bias_even_where_that_is_worse_than_chance(n_classes, bias):
    logits, y = draw(20_000, n_classes)
    keep = (y > 0) | (np.arange(len(y)) % 4 == 0)
    logits, y = logits[keep], y[keep]
    truth = softmax(logits - np.log(4) * np.eye(n_classes)[0], axis=1)
    biased = logits + bias * np.eye(n_classes)[0]
    proba = MatrixScaling().fit(biased, y).predict_proba(biased)
    assert log_loss(y, proba) < log_loss(y, truth) + 0.02


@pytest.mark.parametrize("scale", [0.01, 1, 30])
def test_two_classes_get_logistic_regression(scale):
    logits, y = draw(5000, 2)
    z = np.diff(logits) + 3
    expected = LogisticRegression(C=1e9, tol=1e-9).fit(z, y).predict_proba(z)
    fit = MatrixScaling().fit(z[:, 0] * scale, y)
    assert_allclose(fit.predict_proba(z * scale), expected, atol=3e-3)
    assert_allclose(
        expit(fit.coef_ * z * scale + fit.intercept_), expected[:, 1:], atol=3e-3
    )


@both_structures
@pytest.mark.parametrize("n_classes", [2, 4])
def test_weights_equal_repeated_rows(structure, n_classes):
    logits, y = draw(200, n_classes)
    counts = np.arange(200) % 4
    weighted = MatrixScaling(structure).fit(logits, y, counts)
    repeated = MatrixScaling(structure).fit(logits.repeat(counts, 0), y.repeat(counts))
    assert_allclose(
        weighted.predict_proba(logits), repeated.predict_proba(logits), atol=1e-4
    )
    small = MatrixScaling(structure).fit(logits, y, np.full(200, 0.001))
    assert_allclose(
        small.coef_, MatrixScaling(structure).fit(logits, y).coef_, atol=1e-4
    )


@both_structures
def test_an_absent_class_keeps_its_column_and_some_chance(structure):
    logits, y = draw(300, 4)
    logits[:, 2] -= 8  # a rare class, which the net knows to be rare
    fit = MatrixScaling(structure).fit(logits[y != 2], y[y != 2])
    assert list(fit.classes_) == [0, 1, 2, 3]
    assert fit.predict([[0, 0, 12, 0]]) == [2]


@pytest.mark.parametrize("y", [[0, 0, 1, 1], [1, 1, 1, 1]])
def test_a_few_easy_rows_do_not_make_it_certain(y):
    assert MatrixScaling().fit([-3, -2, 2, 3], y).predict_proba([1]).min() > 0.005


def test_limit_on_classes_comes_before_any_training():
    X, y = np.zeros((602, 1)), np.arange(602) % 301
    with pytest.raises(ValueError, match="Use structure='vector'"):
        MatrixCalibratedClassifier(toys.net()).fit(X, y)
    with pytest.raises(ValueError, match="structure must be"):
        MatrixScaling("full").fit(*draw(9, 2))
    assert MatrixScaling("vector", labels=range(301)).fit(
        *draw(900, 301)
    ).coef_.shape == (301,)


def test_logits_that_are_right_but_for_a_bias():
    noise, y = draw(300, 3)
    logits = 6 * np.eye(3)[y] + noise / 4 + [7, 0, 0]
    assert MatrixScaling().fit(logits, y).score(logits, y) > 0.99


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("lowest", [lambda d: np.finfo(d).min, lambda d: -np.inf])
@pytest.mark.parametrize("scaling", [MatrixScaling, TemperatureScaling])
def test_masked_classes(scaling, lowest, dtype):
    logits, y = draw(2000, 4)
    masked = (np.arange(4) != y[:, None]) & (np.arange(4) == logits.argmin(1)[:, None])
    mild, extreme = (
        np.where(masked, value, 1.5 * logits).astype(dtype)
        for value in (-100, lowest(dtype))
    )
    found, expected = (scaling().fit(z, y).predict_proba(z) for z in (extreme, mild))
    assert_allclose(found, expected, atol=1e-3)
