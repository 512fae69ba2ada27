"""A promise holds whatever shares its rows, and gets the rows that it safely can."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import stats
from scipy.special import softmax
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from skorch.dataset import ValidSplit

from skuncertain import MatrixCalibratedClassifier as Matrix
from skuncertain import MCDropoutClassifier, PriorShiftClassifier
from skuncertain import NeighborCalibratedClassifier as Neighbors
from skuncertain import NoveltyAwareClassifier as Novelty
from skuncertain import SelectiveClassifier as Review
from skuncertain import TemperatureCalibratedClassifier as Temperature
from tests import toys

from .spies import ids

pytestmark = pytest.mark.filterwarnings(
    "ignore::skuncertain.exceptions.SkuncertainWarning"
)


def draw(n_rows, n_classes, rng):
    """Return rows that are overconfident logits, labels, and the true probabilities."""
    z = rng.normal(0, 2.5, (n_rows, n_classes))
    proba = softmax(z, axis=1)
    return 1.5 * z, (proba.cumsum(1) < rng.random((n_rows, 1))).sum(1), proba


def frozen(n_classes):
    return FrozenEstimator(toys.Softmax().fit(np.eye(n_classes)))


def breaks(model, X, proba, limit):
    wrong = 1 - proba[np.arange(len(X)), model.predict(X)]
    return (
        wrong[accepted].mean() > limit if (accepted := model.accept(X)).any() else False
    )


@pytest.mark.parametrize("n_runs", [12, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_frozen", [True, False])
@pytest.mark.parametrize(
    ("calibrate", "n_classes"), [(Temperature, 2), (Temperature, 8), (Matrix, 8)]
)
def test_promises_hold_under_each_calibrator(calibrate, n_classes, is_frozen, n_runs):
    rng, n_broken, shares = np.random.default_rng(0), 0, []
    new, _, proba = draw(10_000, n_classes, rng)
    limit = 0.1 if n_classes == 2 else 0.25
    for seed in range(n_runs):
        inner = frozen(n_classes) if is_frozen else LogisticRegression()
        model = Review(calibrate(inner), max_error=limit, random_state=seed)
        model.fit(*draw(400 if is_frozen else 1000, n_classes, rng)[:2])
        n_broken += breaks(model, new, proba, limit)
        shares.append(model.accept(new).mean())
    assert n_broken <= stats.binom.isf(0.01, n_runs, 0.1)
    assert np.mean(shares) > 0.25


@pytest.mark.slow
@pytest.mark.parametrize("calibrate", [*toys.CALIBRATORS, Neighbors])
def test_promises_hold_around_a_net_that_validates(calibrate):
    rng, n_broken = np.random.default_rng(0), 0
    new, _, proba = draw(10_000, 4, rng)
    net = toys.net(module__n_out=4, train_split=ValidSplit(5), max_epochs=3)
    for seed in range(100):
        model = Review(calibrate(net), max_error=0.2, random_state=seed)
        n_broken += breaks(model.fit(*draw(800, 4, rng)[:2]), new, proba, 0.2)
    assert n_broken <= stats.binom.isf(0.01, 100, 0.1)


@pytest.mark.parametrize("is_frozen", [True, False])
def test_copies_are_no_evidence(is_frozen):
    rng, n_broken = np.random.default_rng(0), 0
    new, _, proba = draw(4000, 2, rng)
    for seed in range(20):
        X, y, _ = draw(300, 2, rng)
        inner = frozen(2) if is_frozen else KNeighborsClassifier(weights="distance")
        model = Review(inner, max_error=0.1, random_state=seed)
        model.fit(np.tile(X, (5, 1)), np.tile(y, 5))
        assert model.evidence_["rows"][0] <= (300 if is_frozen else 90)
        n_broken += breaks(model, new, proba, 0.1)
    assert n_broken <= stats.binom.isf(0.01, 20, 0.1)


def test_rows_that_are_equal_by_chance_all_count():
    rng = np.random.default_rng(0)
    X, _, proba = draw(300, 2, rng)
    rows = rng.integers(300, size=2000)
    y = (rng.random(2000) < proba[rows, 1]).astype(int)
    assert Review(frozen(2), max_error=0.3).fit(X[rows], y).evidence_["rows"] == [2000]


@pytest.mark.parametrize(
    "wrap", [Temperature, lambda inner: PriorShiftClassifier(Temperature(inner))]
)
@pytest.mark.parametrize("terms", [{"max_error": 0.1}, {"max_miss": {1: 0.05}}])
def test_a_temperature_for_two_classes_changes_no_decision(wrap, terms):
    X, y, _ = draw(300, 2, rng := np.random.default_rng(0))
    bare, wrapped = (
        Review(inner, random_state=0, **terms).fit(X, y)
        for inner in (frozen(2), wrap(frozen(2)))
    )
    new = draw(2000, 2, rng)[0]
    assert bare.accept(new).mean() > 0.3
    assert_array_equal(wrapped.accept(new), bare.accept(new))


def test_nor_does_one_under_a_measure_of_the_passes(given):
    X, y = toys.blobs(300)
    sampler = FrozenEstimator(MCDropoutClassifier(toys.net()).fit(X, y))
    Review(Temperature(sampler), max_error=0.3, measure="variance").fit(X, y)
    assert given[Review] == given[Temperature] == ids(X)


@pytest.mark.parametrize(
    ("inner", "options"),
    [
        (Temperature(frozen(3)), {}),
        (Matrix(frozen(2)), {}),
        (Temperature(frozen(2), by=lambda X: X[:, 0] > 0), {}),
        (Temperature(frozen(2)), {"costs": [[0, 1], [5, 0]]}),
        (Temperature(frozen(2)), {"measure": lambda proba, _: proba[:, 0]}),
        (PriorShiftClassifier(frozen(2), priors={0: 0.4, 1: 0.6}), {}),
    ],
)
def test_any_other_step_keeps_off_its_rows(inner, options, given):
    X, y, _ = draw(500, len(inner.estimator.classes_), np.random.default_rng(0))
    y = y % 2  # so the labels alone do not tell the number of classes
    Review(inner, max_error=0.3, **options).fit(X, y)
    assert len(given[Review]) == 350
    assert given[type(inner)] == ids(X) - given[Review]


@pytest.mark.parametrize("cv", ["auto", 0.3])
def test_a_budget_does_not_judge_the_stored_rows(cv):
    X, y, _ = draw(2000, 3, rng := np.random.default_rng(0))
    model = Review(Novelty(Temperature(frozen(3)), cv=cv), measure="novelty").fit(X, y)
    assert model.accept(draw(5000, 3, rng)[0]).mean() == pytest.approx(0.8, abs=0.04)


@pytest.mark.slow
def test_the_false_alarm_rate_holds_on_the_validation_rows():
    new, rates = toys.blobs(4000, seed=1000)[0], []
    for seed in range(60):
        net = toys.net(train_split=ValidSplit(5), max_epochs=3)
        model = Novelty(Temperature(net), false_alarm_rate=0.05, random_state=seed)
        rates.append(1 - model.fit(*toys.blobs(500, seed=seed)).is_familiar(new).mean())
    assert np.mean(rates) == pytest.approx(0.05, abs=3 * stats.sem(rates))
