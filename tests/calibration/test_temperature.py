import numpy as np
import pytest
import sklearn.calibration
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_softmax, softmax
from sklearn.calibration import CalibratedClassifierCV
from torch import nn

from skuncertain import TemperatureCalibratedClassifier
from skuncertain.calibration import TemperatureScaling
from skuncertain.metrics import expected_calibration_error as ece
from tests import toys

THREE_OF_FOUR = [1, 1, 1, 0]


def from_logits(z, y, **params):
    return TemperatureScaling().fit(np.array(z), y, **params)


def from_net(z, y, **params):
    z = np.reshape(z, (len(y), -1))
    net = toys.frozen(nn.Identity(), toys.binary_net if z.shape[1] == 1 else toys.net)
    return TemperatureCalibratedClassifier(net).fit(z, y, **params).calibrator_


both = pytest.mark.parametrize("fit", [from_logits, from_net])


def proba_at(scaling, z):
    logits = [z] if scaling.n_features_in_ == 1 else [[0, z]]
    return scaling.predict_proba(logits)[0, 1]


def log_loss_at(temperature, logits, y, weights=None):
    log_proba = log_softmax(logits.astype(float) / temperature, axis=1)
    return -np.average(log_proba[np.arange(len(y)), y], weights=weights)


def draw(n_rows, n_classes, temperature, seed=0):
    rng = np.random.default_rng(seed)
    logits = 1.5 * rng.normal(size=(n_rows, n_classes))
    return logits * temperature, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


@both
@pytest.mark.parametrize(
    ("z", "y", "expected"),
    [
        (20.0, THREE_OF_FOUR, 18.2048),
        (0.1, THREE_OF_FOUR, 0.09102),
        (-3.0, [0, 0, 0, 1], 2.7307),
        (np.log([0.25, 0.75]), THREE_OF_FOUR, 1),
        (1e30, THREE_OF_FOUR, 1e30 / np.log(3)),
    ],
)
def test_known_temperatures(fit, z, y, expected):
    assert fit([z] * 4, y).temperature_ == pytest.approx(expected, rel=1e-4)


@both
def test_worse_than_chance_keeps_the_predicted_class(fit):
    with pytest.warns(UserWarning, match="no better than chance"):
        scaling = fit([2.0] * 4, [0, 0, 0, 1])
    assert 0 < scaling.temperature_ < np.inf
    assert proba_at(scaling, 2.0) > 0.5


@both
@pytest.mark.parametrize("z", [2.0, 0.0])
def test_chance_gives_even_probabilities(fit, z):
    with pytest.warns(UserWarning, match="no better than chance"):
        scaling = fit([z, z], [1, 0])
    assert np.isfinite(scaling.temperature_)
    assert proba_at(scaling, z) == pytest.approx(0.5, abs=1e-3)


@both
@pytest.mark.parametrize(("z", "y"), [([2.0, -1.0], [1, 0]), ([2.0, 3.0], [1, 1])])
def test_all_rows_right_keeps_one(fit, z, y):
    with pytest.warns(UserWarning, match="Every calibration row"):
        assert fit(z, y).temperature_ == 1


@both
def test_a_wrong_row_without_weight_does_not_count(fit):
    with pytest.warns(UserWarning, match="Every calibration row"):
        fit([2.0, 2.0], [1, 0], sample_weight=[1, 0])


@both
def test_nan(fit):
    with pytest.raises(ValueError, match="NaN"):
        fit([np.nan, 1.0], [0, 1])


@both
def test_mixed_float_widths(fit):
    scaling = fit(np.float32([2, 2]), [1, 0], sample_weight=np.float64([3, 1]))
    assert scaling.temperature_ == pytest.approx(1.8205, abs=1e-4)


@pytest.mark.parametrize(
    ("p", "y", "expected"), [(expit(-3), [0, 0, 0, 1], 2.7307), (0.9, THREE_OF_FOUR, 2)]
)
def test_net_that_returns_a_probability(p, y, expected):
    net, X = (
        toys.frozen(nn.Identity(), toys.binary_net, criterion=nn.BCELoss),
        [[p]] * 4,
    )
    model = TemperatureCalibratedClassifier(net).fit(X, y)
    assert model.temperature_ == pytest.approx(expected, abs=1e-4)
    assert_allclose(model.predict_proba(X)[:, 1], np.mean(y), atol=1e-6)
    assert ece(y, [p] * 4) == pytest.approx(abs(p - np.mean(y)))
    assert ece(y, model.predict_proba(X)) == pytest.approx(0, abs=1e-6)


def test_logits_are_read_in_evaluation_mode():
    X, y = toys.blobs()
    net = toys.net(module__batch_norm=True).fit(X, y)
    expected = from_logits(net.forward(X).numpy(), y).temperature_
    net.module_.train()
    before = toys.state_of(net.module_)
    model = TemperatureCalibratedClassifier(toys.FrozenEstimator(net)).fit(X, y)
    assert model.temperature_ == pytest.approx(expected, rel=1e-5)
    assert toys.state_of(net.module_) == before


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_matches_a_bounded_search(seed):
    rng = np.random.default_rng(seed)
    n_rows, n_classes = rng.choice([60, 500, 8000]), rng.choice([2, 3, 10, 150])
    logits, y = draw(n_rows, n_classes, 10 ** rng.uniform(-4, 4), seed)
    logits = logits.astype(rng.choice([np.float32, np.float64]))
    weights = rng.exponential(size=n_rows)
    search = minimize_scalar(
        lambda t: log_loss_at(np.exp(t), logits, y, weights), bounds=(-12, 12)
    )
    scaling = TemperatureScaling(labels=range(n_classes)).fit(logits, y, weights)
    assert scaling.temperature_ == pytest.approx(np.exp(search.x), rel=3e-5)
    best = log_loss_at(scaling.temperature_, logits, y, weights)
    assert best <= log_loss_at(1, logits, y, weights)
    assert_array_equal(scaling.predict(logits), logits.argmax(axis=1))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_masked_class_changes_nothing(dtype):
    logits, y = draw(500, 3, 2)
    masked = np.column_stack([logits, np.full(500, -1e9)]).astype(dtype)
    expected = from_logits(logits, y).temperature_
    assert from_logits(masked, y).temperature_ == pytest.approx(expected, rel=1e-5)


def test_weights_equal_repeated_rows():
    logits, y = draw(200, 4, 3)
    counts = np.random.default_rng(0).integers(4, size=200)
    repeated = from_logits(logits.repeat(counts, axis=0), y.repeat(counts))
    weighted = from_logits(logits, y, sample_weight=counts)
    assert weighted.temperature_ == pytest.approx(repeated.temperature_, rel=1e-9)


@pytest.mark.skipif(
    not hasattr(sklearn.calibration, "_TemperatureScaling"), reason="new in version 1.8"
)
def test_agrees_with_scikit_learn_at_a_mild_scale():
    X, y = toys.blobs()
    net = toys.FrozenEstimator(toys.net().fit(X, y))
    theirs = CalibratedClassifierCV(net, method="temperature").fit(X, y)
    ours = TemperatureCalibratedClassifier(net).fit(X, y)
    # It searches in float32.
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=2e-4)


def test_recovers_a_temperature_that_probabilities_would_lose():
    logits, y = draw(20_000, 3, 28.6)
    assert from_net(logits, y).temperature_ == pytest.approx(28.6, rel=0.03)


@pytest.mark.parametrize("n_rows", [2000, 110_000])
@pytest.mark.parametrize(
    "huge", [np.float64(1e60), np.float32(1e37), np.float32(3e38)], ids=repr
)
def test_a_logit_that_overflows_float32_sums_in_the_last_row(n_rows, huge):
    logits, y = draw(n_rows, 10, 2)
    logits = logits.astype(huge.dtype)
    logits[-1, y[-1]] = huge  # a row that is certain and right adds no loss
    expected = from_logits(logits[:-1], y[:-1]).temperature_
    assert from_logits(logits, y).temperature_ == pytest.approx(expected, rel=1e-6)


def test_labels_name_the_columns():
    logits, y = draw(100, 3, 2)
    names = np.array(["c", "a", "b"])
    scaling = TemperatureScaling(labels=names).fit(logits, names[y])
    assert scaling.temperature_ == from_logits(logits, y).temperature_
    assert_array_equal(scaling.predict(logits), names[logits.argmax(axis=1)])
    with pytest.raises(ValueError, match="Pass `labels`"):
        from_logits(logits[y > 0], y[y > 0])


def test_probabilities_passed_as_logits_are_refused():
    logits, y = draw(100, 3, 1)
    with pytest.raises(ValueError, match="would be applied twice"):
        from_logits(softmax(logits, axis=1), y)


def test_published_densenet_figures(load):
    data = load("cifar10_densenet40_ce")
    scaling = from_logits(data["logits_val"], data["y_val"])
    logits, y = data["logits_test"], data["y_test"]
    assert scaling.temperature_ == pytest.approx(2.8826, abs=5e-5)
    assert round(ece(y, softmax(logits.astype(float), axis=1), n_bins=15), 5) == 0.05500
    assert round(ece(y, scaling.predict_proba(logits), n_bins=15), 5) == 0.00946
