import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import log_softmax, softmax
from sklearn.frozen import FrozenEstimator
from skorch.dataset import ValidSplit

from skuncertain import TemperatureCalibratedClassifier
from skuncertain.calibration import TemperatureScaling
from tests import toys

FROZEN = FrozenEstimator(toys.Softmax().fit(np.eye(3)))


def draw(n_rows, temperature):
    rng = np.random.default_rng(0)
    z = rng.normal(0, 2, (n_rows, 3))
    return z * temperature, (z + rng.gumbel(size=z.shape)).argmax(axis=1)


@pytest.mark.parametrize("temperature", [0.3, 1, 1.5, 8])
@pytest.mark.parametrize("n_rows", [10, 100, 3000])
def test_it_is_the_posterior_mean_mixed_with_the_uniform(n_rows, temperature):
    z, y = draw(n_rows, temperature)
    logs = np.linspace(-12, 12, 1201)
    fit = [log_softmax(z / t, axis=1)[np.arange(n_rows), y].sum() for t in np.exp(logs)]
    expected = softmax(fit + stats.cauchy.logpdf(logs, scale=0.1)) @ logs
    model = TemperatureCalibratedClassifier(FROZEN, shrinkage=True).fit(z, y)
    assert np.log(model.temperature_) == pytest.approx(expected, abs=0.03)
    share = 0.1 / (n_rows + 1)
    mixed = (1 - share) * softmax(z / model.temperature_, axis=1) + share / 3
    assert_allclose(model.predict_proba(z), mixed)


def test_rows_that_are_all_right_need_no_warning():
    z, _ = draw(50, 5)
    model = TemperatureCalibratedClassifier(FROZEN, shrinkage=True).fit(z, z.argmax(1))
    assert 0 < model.temperature_ < 1
    assert model.predict_proba(z).min() > 1e-4


@pytest.mark.parametrize(
    ("options", "shrinks"),
    [
        ({}, True),
        ({"shrinkage": False}, False),
        ({"cv": "train_split"}, False),
        ({"cv": 0.2}, False),
        ({"estimator__train_split": None}, False),
        ({"estimator": FROZEN}, False),
    ],
)
def test_auto_shrinks_only_on_the_nets_validation_rows(options, shrinks):
    X, y = draw(300, 1) if "estimator" in options else toys.blobs()
    model = TemperatureCalibratedClassifier(toys.net(train_split=ValidSplit(5)))
    calibrator = model.set_params(**options).fit(X, y).calibrator_
    assert (type(calibrator) is not TemperatureScaling) == shrinks


def test_a_bad_value():
    with pytest.raises(ValueError, match="shrinkage"):
        TemperatureCalibratedClassifier(shrinkage=0.5).fit(*toys.blobs())
