"""Promises and budgets over groups, weights and missing labels, by simulation."""

import pickle

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import binom

from skuncertain import PriorShiftClassifier
from skuncertain import SelectiveClassifier as Review
from skuncertain import TemperatureCalibratedClassifier as Temperature
from tests.clinic import audited, draw, stated, true_rates

pytestmark = pytest.mark.filterwarnings(
    "ignore::skuncertain.exceptions.SampleSizeWarning"
)
PROMISES = {"max_error": 0.05, "max_miss": {True: 0.05}}
each_promise = pytest.mark.parametrize("promise", PROMISES)


def check(fit, promise, least_accepted, n_runs=80, **population):
    rng, broken, shares = np.random.default_rng(0), 0, []
    for seed in range(n_runs):
        model = Review(stated(), random_state=seed, **{promise: PROMISES[promise]})
        rates = true_rates(fit(model, rng), **population)
        broken += rates[promise] > 0.05
        shares.append(rates["accepted"])
    assert broken <= binom.isf(0.01, n_runs, 0.1)
    assert np.mean(shares) >= least_accepted


@each_promise
@pytest.mark.parametrize(
    ("size", "correlation", "accepted"), [(10, 0.5, 0.63), (20, 1, 0.35), (0, 0.9, 0.4)]
)
def test_groups(promise, size, correlation, accepted):
    def fit(model, rng):
        unequal = np.ceil(rng.pareto(1.2, 200)).clip(1, 100).astype(int)
        X, y, groups = draw(rng, np.full(200, size) if size else unequal, correlation)
        return model.fit(X, y, groups=groups)

    check(fit, promise, accepted)


@pytest.mark.parametrize("fresh_labels", [0, 0.5, 1])
def test_copies_of_unequal_size(fresh_labels):
    def fit(model, rng):
        X, y, _ = draw(rng, 300)
        rows = np.arange(300).repeat(rng.integers(1, 20, 300))
        fresh = rng.random(len(rows)) < expit(X[rows, 0])
        is_fresh = rng.random(len(rows)) < fresh_labels
        return model.fit(X[rows], np.where(is_fresh, fresh, y[rows]))

    check(fit, "max_error", 0.45)


def test_large_groups_count_no_more_than_small_ones():
    def fit(model, rng):
        X, y, _ = draw(rng, 600)
        rows = np.arange(600).repeat(np.where((X[:, 0] > 0) == y, 10, 1))
        return model.fit(X[rows], y[rows], groups=rows)

    check(fit, "max_error", 0.6)


@each_promise
@pytest.mark.parametrize(
    "weigh",
    [
        lambda X: [np.where(abs(X[:, 0]) < 4, 500, 100)] * 2,
        lambda X: (1, 8),
        lambda X: (1, 0.1),
    ],
)
def test_weights(promise, weigh):
    def fit(model, rng):
        X, y, _ = draw(rng, 3000)
        return model.fit(X, y, sample_weight=np.where(y, *weigh(X)[::-1]))

    check(fit, promise, 0.4, weigh=weigh)


def test_known_priors():
    def fit(model, rng):
        model.set_params(
            estimator=PriorShiftClassifier(stated(), priors={False: 0.1, True: 0.9})
        )
        return model.fit(*draw(rng, 3000)[:2])

    check(fit, "max_error", 0.7, n_runs=40, weigh=lambda X: (1, 9))


def test_a_budget_is_a_share_of_the_weight():
    X, y, _ = draw(np.random.default_rng(0), 3000)
    weights = np.where(abs(X[:, 0]) < 2, 1, 9)
    accepted = Review(stated()).fit(X, y, sample_weight=weights).accept(X)
    assert np.average(accepted, weights=weights) == pytest.approx(0.8, abs=0.001)


def test_a_budget_counts_every_row_of_a_group():
    X, y, _ = draw(np.random.default_rng(0), 3000)
    groups = np.where(abs(X[:, 0]) < 2, np.arange(3000) % 5, np.arange(3000))
    assert Review(stated()).fit(X, y, groups=groups).accept(X).mean() == 0.8


@each_promise
def test_a_refresh_from_review_and_an_audit(promise):
    def fit(model, rng):
        model.fit(*draw(rng, 2000)[:2])
        X, y, _ = draw(rng, 10_000, shift=1)
        return model.refresh(X, audited(rng, model, X, y))

    check(fit, promise, 0.5, n_runs=40, shift=1)


@pytest.mark.parametrize("scale", [0.5, 1, 2])
def test_a_refreshed_budget_and_temperature(scale):
    rng = np.random.default_rng(0)
    model = Review(Temperature(stated())).fit(*draw(rng, 3000)[:2])
    X, y, _ = draw(rng, 30_000)
    labels = audited(rng, model, scale * X, y)
    for _ in range(2):  # the second time, the rows were served under another threshold
        model.refresh(scale * X, labels)
        assert model.accept(scale * X).mean() == pytest.approx(0.8, abs=0.001)
        temperature = model.estimator_.calibrator_.temperature_
        assert temperature == pytest.approx(scale, rel=0.1)
        errors = np.sum((model.predict(scale * X) != y) & model.accept(scale * X))
        assert model.evidence_["errors"][0] == pytest.approx(errors, rel=0.3)


@pytest.mark.parametrize("has_reviews", [True, False])
def test_only_a_budget_needs_no_audit(has_reviews):
    rng = np.random.default_rng(0)
    X, y, _ = draw(rng, 3000)
    for model in (
        Review(stated(), max_error=0.05),
        Review(Temperature(stated())),
        Review(stated()),
    ):
        labels = audited(rng, model.fit(X, y), X / 2, y, share=0)
        labels = labels if has_reviews else np.full(3000, np.nan)
        if model.max_error is None and not hasattr(model.estimator_, "calibrator_"):
            assert model.refresh(X / 2, labels).accept(X / 2).mean() == 0.8
            assert np.isnan(model.evidence_["errors"][0])
            continue
        before = pickle.dumps(model)
        with pytest.raises(ValueError, match="random sample of the accepted rows"):
            model.refresh(X / 2, labels)
        assert pickle.dumps(model) == before
