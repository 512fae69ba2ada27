"""Which rows, weights and groups reach the calibration."""

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    cross_val_predict,
    cross_validate,
)
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn

from skuncertain import (
    MCDropoutClassifier,
    TemperatureCalibratedClassifier,
    predict_uncertainty,
)
from skuncertain._arrays.splits import stratified_holdout
from skuncertain.calibration import TemperatureScaling
from skuncertain.metrics import neg_ece_scorer
from tests import toys

X, y = toys.blobs()
WEIGHTS = np.random.default_rng(0).integers(1, 5, len(y))


def test_holdout_is_stratified_and_unseen():
    model = TemperatureCalibratedClassifier(KNeighborsClassifier(1), random_state=0)
    neighbours = model.fit(X, y).estimator_
    held = neighbours.kneighbors(X)[0][:, 0] > 0
    assert_array_equal(np.bincount(y[held]), [16, 16, 16])
    # The best that a temperature can do for a certain model is to state its accuracy.
    assert_allclose(
        model.predict_proba(X).max(axis=1), neighbours.score(X[held], y[held])
    )


@pytest.mark.parametrize("seed", range(10))
def test_holdout_leaves_every_class_in_training(seed):
    rng = np.random.RandomState(seed)
    labels, fraction = rng.geometric(0.3, 60), rng.uniform(0.1, 0.9)
    train, held = stratified_holdout(labels, fraction, rng)
    assert sorted([*train, *held]) == list(range(60))
    for label in np.unique(labels):
        assert label in labels[train]
        assert (
            abs(np.sum(labels[held] == label) - fraction * np.sum(labels == label)) <= 1
        )


def test_cross_fitting_pools_out_of_fold_logits_and_refits():
    inner = LogisticRegression(C=0.02)
    logits = cross_val_predict(inner, X, y, cv=4, method="decision_function")
    model = TemperatureCalibratedClassifier(inner, cv=4).fit(X, y)
    expected = TemperatureScaling().fit(logits, y).temperature_
    assert model.temperature_ == pytest.approx(expected, rel=1e-5)
    assert_allclose(model.estimator_.coef_, inner.fit(X, y).coef_)


@pytest.mark.parametrize("sample", [False, True])
def test_frozen_net_is_calibrated_on_every_weighted_row(sample):
    inner = FrozenEstimator(toys.net().fit(X, y))
    weights = WEIGHTS + 2 * (inner.predict(X) != y)  # random ones may barely move T
    inner = MCDropoutClassifier(inner, random_state=0) if sample else inner
    model = TemperatureCalibratedClassifier(inner)
    repeated = model.fit(X.repeat(weights, axis=0), y.repeat(weights)).temperature_
    assert model.fit(X, y, weights).temperature_ == pytest.approx(repeated, rel=1e-6)
    assert model.fit(X, y).temperature_ != pytest.approx(repeated, rel=1e-3)


def test_weights_reach_an_estimator_that_takes_them():
    inner = make_pipeline(StandardScaler(), LogisticRegression())
    model = TemperatureCalibratedClassifier(inner, cv=3).fit(X, y, WEIGHTS)
    inner.fit(X, y, logisticregression__sample_weight=WEIGHTS)
    assert_allclose(model.estimator_[-1].coef_, inner[-1].coef_)


@pytest.mark.parametrize("cv", [0.2, 3, GroupKFold(3)])
def test_groups_keep_copies_of_a_row_together(cv):
    groups = np.arange(len(y)).repeat(10)
    model = TemperatureCalibratedClassifier(
        KNeighborsClassifier(1), cv=cv, random_state=0
    )
    model.fit(X[groups], y[groups], groups=groups)
    assert model.predict_proba(X).max() < 0.9


def test_routing_through_cross_validate():
    groups = np.arange(len(y)) // 10
    with sklearn.config_context(enable_metadata_routing=True):
        inner = LogisticRegression().set_fit_request(sample_weight=True)
        model = TemperatureCalibratedClassifier(inner, cv=GroupKFold(2))
        model.set_fit_request(sample_weight=True).set_score_request(sample_weight=False)
        fitted = cross_validate(
            model,
            X,
            y,
            cv=[(np.arange(len(y)),) * 2],
            params={"groups": groups, "sample_weight": WEIGHTS},
            return_estimator=True,
        )["estimator"][0]
    assert fitted.temperature_ == model.fit(X, y, WEIGHTS, groups=groups).temperature_


@pytest.mark.parametrize("inner", [toys.net(), LogisticRegression()])
def test_a_fold_that_lacks_a_class(inner):
    first = (y == 2) | (np.arange(len(y)) < 100)
    cv = [(np.flatnonzero(~first), np.flatnonzero(first))]
    with pytest.warns(UserWarning, match="80 held-out rows are of a class"):
        model = TemperatureCalibratedClassifier(inner, cv=cv, random_state=0).fit(X, y)
    assert log_loss(y, model.predict_proba(X)) < 0.7


def test_classifier_without_logits():
    forest = RandomForestClassifier(5)
    model = TemperatureCalibratedClassifier(forest, cv=3, random_state=0).fit(X, y)
    new, labels = toys.blobs(1000, seed=1)
    before = log_loss(labels, model.estimator_.predict_proba(new))
    assert log_loss(labels, model.predict_proba(new)) < 0.6 * before


@pytest.mark.parametrize(
    ("params", "n_rows", "message"),
    [
        ({}, 4, "Too few rows"),
        ({"cv": 1.0}, 99, "between 0 and 1"),
        ({"cv": 1}, 99, "n_splits"),
        ({"cv": "prefit"}, 99, "FrozenEstimator"),
        ({"cv": [([0, 1, 2], [2, 3])]}, 99, "same row"),
        ({"cv": []}, 99, "no splits"),
        ({"output": "scores"}, 99, "output must be"),
    ],
)
def test_bad_parameters(params, n_rows, message):
    with pytest.raises(ValueError, match=message):
        TemperatureCalibratedClassifier(toys.net(), **params).fit(
            X[:n_rows], y[:n_rows]
        )


def wide_net(dropout):
    def block():
        return nn.LazyLinear(128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(dropout)

    return nn.Sequential(*block(), *block(), nn.Linear(128, 2))


@pytest.mark.slow
def test_adult_as_it_comes(load):
    adult = load("adult")
    labels = adult.pop("target")
    train, test = slice(0, 2500), slice(32_561, None)
    encoder = make_column_transformer(
        (StandardScaler(), make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )
    net = toys.net(
        wide_net, max_epochs=40, lr=0.003, batch_size=200, module__dropout=0.1
    )
    search = GridSearchCV(
        nested := make_pipeline(
            encoder,
            TemperatureCalibratedClassifier(MCDropoutClassifier(net), random_state=0),
        ),
        {f"{nested.steps[-1][0]}__estimator__estimator__module__dropout": [0.05, 0.1]},
        scoring=neg_ece_scorer,
        cv=2,
        error_score="raise",
    ).fit(adult[train], labels[train])

    encoder, calibrated = search.best_estimator_
    before = neg_ece_scorer(
        calibrated.estimator_, encoder.transform(adult[test]), labels[test]
    )
    assert -search.score(adult[test], labels[test]) < -before / 2
    wrong = search.predict(adult[test]) != labels[test]
    uncertainty = predict_uncertainty(search, adult[test])
    doubtful = uncertainty > np.quantile(uncertainty, 0.8)
    assert wrong[doubtful].mean() > 2 * wrong[~doubtful].mean()
