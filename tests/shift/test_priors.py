import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize_scalar
from scipy.special import expit
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from skuncertain import (
    MatrixCalibratedClassifier,
    MCDropoutClassifier,
    PriorShiftClassifier,
    SelectiveClassifier,
    TemperatureCalibratedClassifier,
)
from skuncertain.calibration import MatrixScaling, TemperatureScaling
from tests import toys


def draw(n_rows, share, seed=0):
    """Two unit normals, at -1 and 1. The log-odds are 2 x plus those of the share."""
    rng = np.random.default_rng(seed)
    y = rng.random(n_rows) < share
    return rng.normal(2.0 * y - 1)[:, None], np.where(y, "yes", "no")


X, y = draw(20_000, 0.5)


@pytest.mark.parametrize("hold", [dict, pd.Series])
def test_known_priors_undo_undersampling(hold):
    priors = hold({"yes": 0.05, "no": 0.95})
    model = PriorShiftClassifier(LogisticRegression(), priors=priors).fit(X, y)
    assert_array_equal(model.priors_, [0.95, 0.05])
    assert_allclose(model.source_priors_, 0.5, atol=0.01)
    expected = expit(2 * X[:, 0] + np.log(0.05 / 0.95))
    assert_allclose(model.predict_proba(X)[:, 1], expected, atol=0.02)


def test_probabilities_pass_through_until_it_adapts():
    model = PriorShiftClassifier(LogisticRegression()).fit(X, y)
    new = draw(3000, 0.2, seed=1)[0]
    proba, source = model.estimator_.predict_proba(new), model.source_priors_
    assert_allclose(model.predict_proba(new), proba)

    def loss(share):
        shares = np.array([1 - share, share])
        return -np.log(proba / source @ shares).sum() - source @ np.log(shares)

    best = minimize_scalar(loss, bounds=(0.01, 0.99), options={"xatol": 1e-8}).x
    assert model.adapt(X).adapt(new) is model
    assert model.priors_[1] == pytest.approx(best, abs=1e-5)
    assert best == pytest.approx(0.2, abs=0.03)


def test_adapting_on_real_logits(load):
    data = load("cifar10_densenet40_ce")
    scaling = MatrixScaling("vector").fit(data["logits_val"], data["y_val"])
    model = PriorShiftClassifier(FrozenEstimator(scaling)).fit(data["logits_val"])
    logits, labels, rng = data["logits_test"], data["y_test"], np.random.default_rng(0)

    def losses(shares):
        rows = rng.choice(len(labels), 2000, p=shares[labels] / shares[labels].sum())
        known = PriorShiftClassifier(model.estimator, priors=dict(enumerate(shares)))
        models = scaling, model.adapt(logits[rows]), known.fit(data["logits_val"])
        proba = (m.predict_proba(logits[rows]) for m in models)
        return [log_loss(labels[rows], p, labels=range(10)) for p in proba]

    plain, adapted, best = np.mean(
        [losses(s) for s in rng.dirichlet([0.5] * 10, 15)], 0
    )
    assert plain - adapted > 0.9 * (plain - best) > 0.03
    plain, adapted, _ = np.mean([losses(np.full(10, 0.1)) for _ in range(5)], axis=0)
    assert adapted < 1.01 * plain


def test_a_class_can_be_ruled_out_and_samples_pass_through():
    rows, labels = toys.blobs()
    inner = MCDropoutClassifier(toys.net(max_epochs=20))
    model = PriorShiftClassifier(inner, priors={0: 0, 1: 0.5, 2: 0.5}).fit(rows, labels)
    assert not model.predict_proba(rows * 100)[:, 0].any()
    assert_allclose(model.predict_proba(rows * 100).sum(axis=1), 1)
    assert_array_equal(model.sample_proba(rows), model.estimator_.sample_proba(rows))


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ([0.5, 0.5], "must be a dict"),
        ({"no": 0.5, "yes": 0.6}, "sum of 1"),
        ({"no": 1.5, "yes": -0.5}, "at least 0"),
        ({0: 0.5, 1: 0.5}, r"no share for \['no', 'yes'\]"),
        ({"no": 0.5, "yes": 0.4, "maybe": 0.1}, "labels that the model lacks"),
    ],
)
def test_bad_priors(priors, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PriorShiftClassifier(LogisticRegression(), priors=priors).fit(X, y)


def test_a_calibrator_outside_is_refused():
    with pytest.raises(TypeError, match="undo PriorShiftClassifier"):
        TemperatureCalibratedClassifier(PriorShiftClassifier()).fit(X, y)


def test_a_bias_of_unknown_cause_gives_a_warning():
    rows, labels = draw(20_000, 0.18)
    inner = FrozenEstimator(LogisticRegression().fit(*draw(2000, 0.5)))
    with pytest.warns(UserWarning, match="'yes' has a mean.*MatrixCalibratedClass"):
        TemperatureCalibratedClassifier(inner).fit(rows, labels)
    mended = MatrixCalibratedClassifier(inner).fit(rows, labels)
    assert mended.predict_proba(rows)[:, 1].mean() == pytest.approx(0.18, rel=0.05)


@pytest.mark.parametrize("n_rows", [30, 300])
@pytest.mark.filterwarnings(
    "ignore:Every calibration row", "ignore:The net is no better"
)
def test_chance_alone_gives_no_warning_of_bias(n_rows):
    for seed in range(100):
        rows, labels = draw(n_rows, 0.2, seed)
        scaling = TemperatureScaling(labels=["no", "yes"])
        assert scaling.fit(6 * rows + 3 * np.log(0.25), labels).temperature_ > 0


def test_rebalancing_inside_the_estimator_is_undone():
    rows, labels = draw(20_000, 0.05)
    inner = LogisticRegression(class_weight="balanced")
    model = PriorShiftClassifier(inner, priors={"no": 0.9, "yes": 0.1}).fit(
        rows, labels
    )
    assert_allclose(model.source_priors_, 0.5, atol=0.03)
    expected = expit(2 * rows[:, 0] + np.log(1 / 9))
    assert_allclose(model.predict_proba(rows)[:, 1], expected, atol=0.04)


def test_review_on_rows_with_the_old_shares_holds_under_the_new():
    inner = PriorShiftClassifier(LogisticRegression(), priors={"no": 0.95, "yes": 0.05})
    new = draw(4000, 0.05, seed=2)
    model = SelectiveClassifier(inner, random_state=0).fit(*draw(20_000, 0.5))
    assert model.accept(new[0]).mean() == pytest.approx(0.8, abs=0.03)
    model = SelectiveClassifier(FrozenEstimator(inner.fit(X, y)))
    assert model.fit(*new).accept(new[0]).mean() == pytest.approx(0.8, abs=0.01)
