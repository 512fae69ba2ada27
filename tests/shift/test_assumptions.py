"""Each method notices data outside its assumptions, and is quiet on the rest."""

import pickle
import warnings
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder
from torch.utils.data import TensorDataset

from skuncertain import (
    MatrixCalibratedClassifier,
    MLPNet,
    NoveltyAwareClassifier,
    PriorShiftClassifier,
    TemperatureCalibratedClassifier,
    drift_test,
)
from skuncertain._arrays.copies import find_originals
from skuncertain._model.tables import TableEncoder
from skuncertain.shift._drift import _savage_test
from tests import toys


def draw(n_rows, shares, rng, spacing=1.8):
    y = rng.choice(len(shares), n_rows, p=shares)
    return rng.normal(size=(n_rows, 5)) + spacing * np.eye(5)[y], y


def refuses(model, X):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.adapt(X)
    return any("do not explain" in str(warning.message) for warning in caught)


def most_typical(model, X):
    return X[model.predict_uncertainty(X, measure="novelty").argsort()[: len(X) // 2]]


def screen(estimator=None, seed=0, **options):
    estimator = DummyClassifier() if estimator is None else estimator
    return NoveltyAwareClassifier(estimator, random_state=seed, **options)


@pytest.mark.parametrize("source", [[0.95, 0.05], [0.25] * 4])
@pytest.mark.parametrize(
    "inner",
    [
        LogisticRegression(),
        LogisticRegression(class_weight="balanced"),
        MatrixCalibratedClassifier(LogisticRegression()),
        pytest.param(RandomForestClassifier(30), marks=pytest.mark.slow),
        pytest.param(
            MatrixCalibratedClassifier(RandomForestClassifier(30), cv=0.4),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_adapt_accepts_true_shifts(inner, source):
    rng, refused = np.random.default_rng(0), []
    for seed in range(5):
        model = PriorShiftClassifier(inner, random_state=seed)
        model.fit(*draw(3000, source, rng))
        for n_rows in [1, 20, 200, 2000] * 5:
            shares = rng.dirichlet(np.ones(len(source)))
            refused.append(refuses(model, draw(n_rows, shares, rng)[0]))
    assert np.mean(refused) <= 0.03


@pytest.mark.parametrize("source", [[0.9, 0.1], [0.7, 0.2, 0.1]])
@pytest.mark.parametrize("kind", ["plain", "calibrated", "frozen", "no labels"])
def test_adapt_keeps_the_shares_if_the_classes_moved(source, kind):
    rng = np.random.default_rng(0)
    inner = LogisticRegression().fit(*draw(4000, source, rng, 1))
    inner = {"plain": inner, "calibrated": TemperatureCalibratedClassifier(inner)}.get(
        kind, FrozenEstimator(inner)
    )
    X, y = draw(4000, source, rng, 1)
    model = PriorShiftClassifier(inner, random_state=0)
    model.fit(X, None if kind == "no labels" else y)
    assert model.adapt(X[y == 1]).priors_[1] > 0.8
    with pytest.warns(UserWarning, match="do not explain these rows"):
        model.adapt(X + np.array([-2, 2, 0, 0, 0]))
    assert_array_equal(model.priors_, model.source_priors_)


def test_adapt_goes_back_to_known_priors_and_stores_little():
    X, y = draw(30_000, [0.5, 0.5], np.random.default_rng(0))
    model = PriorShiftClassifier(LogisticRegression(), priors={0: 0.9, 1: 0.1})
    assert refuses(model.fit(X, y), X / 10)
    assert_allclose(model.priors_, [0.9, 0.1])
    assert len(pickle.dumps(model)) < 10_000


def test_a_frozen_forest_with_only_its_training_rows_adapts_unchecked():
    rng = np.random.default_rng(0)
    X, y = draw(1000, [0.8, 0.2], rng, 1)
    forest = FrozenEstimator(RandomForestClassifier(20, random_state=0).fit(X, y))
    model = PriorShiftClassifier(forest).fit(X, y)
    assert model.adapt(draw(1000, [0.6, 0.4], rng, 1)[0]).priors_[1] > 0.3
    with pytest.warns(UserWarning, match="cannot check them"):
        model.adapt(X[(abs(forest.predict_proba(X)[:, 1] - 0.35) < 0.12)])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_a_saved_model_without_a_summary_still_adapts():
    pytest.importorskip("sklearn", "1.9")
    cases = joblib.load(Path(__file__).parents[1] / "saved" / "0.2.0.joblib")
    model, (X, y) = cases["adapted priors"][0], toys.blobs(600, seed=3)
    assert model.adapt(X[y == 2]).priors_[2] > 0.8


@pytest.mark.slow
def test_the_bank_months(load):
    X = load("bank_marketing")
    y, month = X.pop("target"), (X["month"] != X["month"].shift()).cumsum()
    X = X.drop(columns=["duration", "month", "day"])
    words = make_column_selector(dtype_exclude="number")
    table = make_column_transformer((OrdinalEncoder(), words), remainder="passthrough")
    X = table.fit_transform(X)
    trees = HistGradientBoostingClassifier()
    for inner in (trees, TemperatureCalibratedClassifier(trees)):
        model = PriorShiftClassifier(inner, random_state=0)
        model.fit(X[month <= 6], y[month <= 6])
        with pytest.warns(UserWarning, match="do not explain"):
            model.adapt(X[month == 8])
        assert model.score(X[month == 8], y[month == 8]) > 0.96
    monthly = MatrixCalibratedClassifier(FrozenEstimator(model), structure="vector")
    with pytest.warns(UserWarning, match="no better than chance"):
        monthly.fit(X[month == 10], y[month == 10])
    assert (monthly.calibrator_.coef_ > 0).all()


def test_a_move_toward_typical_rows_is_drift():
    model, X = screen(cv=0.3).fit(*toys.blobs(1000)), toys.blobs(300, seed=1)[0]
    typical = most_typical(model, X)
    result = drift_test(model, typical)
    assert result.statistic < 0
    assert result.pvalue < 0.001
    assert drift_test(model, typical, alternative="greater").pvalue > 0.99
    assert drift_test(model, 1.2 * X).pvalue == pytest.approx(
        2 * drift_test(model, 1.2 * X, alternative="greater").pvalue
    )
    with pytest.raises(ValueError, match="alternative"):
        drift_test(model, X, alternative="both")


@pytest.mark.slow
def test_stuck_or_shrunken_credit_columns_are_drift(load):
    X = load("credit_default").sample(14_000, random_state=0)
    y, rows = X.pop("target"), X[12_000:]
    model = screen(MLPNet(max_epochs=10)).fit(X[:12_000], y[:12_000])
    stuck = {name: 0 for name in X if "PAY_" in name and "AMT" not in name}
    small = {name: rows[name] / 30 for name in X if "AMT" in name or "BAL" in name}
    assert drift_test(model, rows).pvalue > 0.01
    for changes in (stuck, small):
        assert drift_test(model, rows.assign(**changes)).pvalue < 0.01


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "n_new", [1, 2, 5, 30, pytest.param(400, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("n_high", [1, 8, 30])
def test_the_exact_size_among_tied_scores(n_new, n_high, sign):
    """With two distinct scores, the batch's count of high ones is hypergeometric."""
    counts = np.arange(min(n_new, n_high) + 1)
    chances = stats.hypergeom.pmf(counts, 200 + n_new, n_high, n_new)
    pvalues = np.array(
        [
            _savage_test(np.arange(n_new) < k, np.arange(200) < n_high - k, sign)[1]
            for k in counts
        ]
    )
    for level in (0.001, 0.01, 0.05, 0.2):
        assert chances[pvalues <= level].sum() <= level
    assert pvalues.min() < 2 * chances[-1 if sign > 0 else 0] + 0.002


@pytest.mark.slow
@pytest.mark.parametrize("n_new", [1, 5, 20, 100])
@pytest.mark.parametrize("tied", [0, 0.5, 0.96])
def test_the_two_sided_size(n_new, tied):
    rng = np.random.default_rng(0)
    shape = 400, 200 + n_new
    draws = rng.exponential(size=shape) * (rng.random(shape) > tied)
    sides = (1, 1), (-1, 1), (-1, -1)
    tails = [[_savage_test(d[200:], d[:200], *s)[1] for s in sides] for d in draws]
    pvalues = np.min(np.multiply(tails, [2, 4, 4]), axis=1)
    for level in (0.01, 0.05):
        assert np.sum(pvalues <= level) <= stats.binom.isf(0.01 / 24, 400, level)


@pytest.mark.parametrize("sentinel", [999_999, -9999, [1e4, 1e6, 1e9], np.inf])
@pytest.mark.parametrize("hold", [np.asarray, sparse.csr_matrix])
def test_a_few_sentinels_do_not_hide_their_column(sentinel, hold):
    (X, y), new = toys.blobs(1200), toys.blobs(300, seed=1)[0]
    X[:3, 3] = sentinel
    given = hold(X.copy())
    model = screen().fit(given, y)
    assert model.is_familiar(hold(new)).mean() > 0.95
    assert model.is_familiar(hold(new * [1, 1, 1, 100])).mean() < 0.08
    assert_array_equal(sparse.csr_matrix(given).toarray(), X)


def test_sentinels_around_trees():
    X, y = toys.blobs(1200)
    X[:3, 3], new = 999_999, toys.blobs(300, seed=1)[0] * [1, 1, 1, 100]
    model = screen(HistGradientBoostingClassifier(max_iter=3)).fit(X, y)
    assert model.is_familiar(new).mean() < 0.06


@pytest.mark.parametrize(
    ("distribution", "at_most"),
    [
        (stats.norm(), 0),
        (stats.bernoulli(0.02), 0),
        (stats.poisson(0.1), 0),
        (stats.lognorm(1), 0.01),
        (stats.t(3), 0.03),
    ],
)
def test_ordinary_columns_have_no_sentinel(distribution, at_most):
    columns = distribution.rvs((1000, 500), random_state=0)
    assert len(TableEncoder().fit(columns).sentinels) <= at_most * 500


@pytest.mark.parametrize(
    "hold",
    [
        np.asarray,
        np.ndarray.tolist,
        torch.tensor,
        sparse.csr_matrix,
        sparse.coo_array,
        lambda X: X.reshape(-1, 2, 2),
        lambda X: X[:, :1],
        lambda X: pd.DataFrame(X).assign(word="a", gap=np.nan, none=None, yes=True),
        lambda X: pd.DataFrame(
            {"id": 2**62 + X[:, 0].view("i4").astype(int), "x": 0.5}
        ),
        lambda X: pl.DataFrame({"a": X[:, 0], "b": X[:, 1].astype(str)}),
        lambda X: {"a": torch.tensor(X), "b": list(X[:, 0])},
        lambda X: TensorDataset(torch.tensor(X), torch.arange(len(X))),
        lambda X: [str(row) for row in X],
        lambda X: pd.Series(map(str, X), index=-np.arange(len(X))),
        lambda X: [row[: 2 + (row[0] > 0)] for row in X.tolist()],
        lambda X: [{"x": row[0], "word": "a"} for row in X],
    ],
)
def test_copies_are_found_in_any_container(hold):
    X, rng = toys.blobs(60)[0], np.random.default_rng(0)
    originals = np.append(np.arange(60), rng.integers(60, size=80))
    assert_array_equal(find_originals(hold(X[originals])), originals)


def test_no_copy_of_a_held_out_row_is_trained_on():
    X, y = toys.blobs(1200)
    model = screen(make_pipeline(GaussianNB())).fit(X.repeat(2, axis=0), y.repeat(2))
    single = screen(make_pipeline(GaussianNB())).fit(X, y)
    assert_allclose(model.estimator_[0].theta_, single.estimator_[0].theta_, atol=1e-5)
    assert_allclose(model.held_out_novelty_, single.held_out_novelty_)
    new = toys.blobs(300, seed=1)[0]
    assert drift_test(single, new.repeat(3, axis=0)) == pytest.approx(
        drift_test(single, new)
    )
    some = screen().fit(np.vstack([X, X[:50]]), np.append(y, y[:50]))
    assert drift_test(some, most_typical(some, new)).pvalue < 0.001
    with pytest.warns(UserWarning, match="99 held-out distinct rows"):
        model.fit(X[:600].repeat(2, axis=0), y[:600].repeat(2))


def with_repeats(kind, n_rows, rng, is_training):
    X = rng.normal(size=(n_rows, 3))
    if kind == "few values":
        return X.round()
    if kind == "one usual row":
        return X * (rng.random((n_rows, 1)) > 0.3)
    if kind == "some rows recur":
        usual = np.random.default_rng(0).normal(size=(60, 3))
        is_new = rng.random((n_rows, 1)) > 0.4
        return np.where(is_new, X, usual[rng.integers(60, size=n_rows)])
    return X.repeat(2, axis=0) if is_training else X


@pytest.mark.parametrize("n_fits", [6, pytest.param(150, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "kind", ["all twice", "few values", "one usual row", "some rows recur"]
)
def test_repeated_rows_raise_no_alarm(kind, n_fits):
    rng, results = np.random.default_rng(0), []
    for seed in range(n_fits):
        X, new = (with_repeats(kind, 400, rng, flag) for flag in (True, False))
        model = screen(seed=seed, false_alarm_rate=0.05, cv=0.25)
        results.append(drift_test(model.fit(X, np.arange(len(X)) % 2), new[:200]))
    _, pvalues, flagged = np.transpose(results)
    assert np.sum(pvalues <= 0.05) <= stats.binom.isf(0.005, n_fits, 0.05)
    assert flagged.mean() < 0.05 + 3 * stats.sem(flagged)


def test_a_table_of_few_values_keeps_every_kind_of_row():
    X = np.random.default_rng(0).integers(5, size=(1200, 3))
    model = screen().fit(X, X[:, 0] % 2)
    assert len(model.held_out_novelty_) == 120
    assert model.is_familiar(X).mean() >= 0.99
    assert not model.is_familiar(X + np.array([0, 0, 5])).any()
