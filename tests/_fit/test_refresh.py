"""`refresh` fits the steps again, as they would be fitted around the frozen net."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skuncertain import MatrixCalibratedClassifier as Matrix
from skuncertain import MCDropoutClassifier, MLPNet, PriorShiftClassifier
from skuncertain import NoveltyAwareClassifier as Novelty
from skuncertain import SelectiveClassifier as Review
from skuncertain import TemperatureCalibratedClassifier as Temperature
from tests import toys

from .spies import Logistic, ids

X, y = toys.blobs(1000)
NEW, LABELS = toys.blobs(800, seed=1)
LABELS = np.where(np.arange(800) % 5, LABELS, (LABELS + 1) % 3)  # more errors


@pytest.mark.parametrize("terms", [{}, {"max_error": 0.35}, {"cv": 0.4}])
@pytest.mark.parametrize("calibrate", toys.CALIBRATORS)
def test_it_equals_a_fit_around_the_frozen_net(calibrate, terms):
    def build(inner):
        return Review(PriorShiftClassifier(calibrate(inner)), random_state=0, **terms)

    model = build(MCDropoutClassifier(MLPNet(max_epochs=5))).fit(X, y)
    sampler, before = model.estimator_.estimator_.estimator_, model.predict_proba(X)
    weights = None if terms else np.ones(800)
    expected = build(FrozenEstimator(sampler)).fit(NEW, LABELS)
    assert model.refresh(NEW, LABELS, sample_weight=weights) is model
    assert model.estimator_.estimator_.estimator_ is sampler
    assert_allclose(model.predict_proba(X), expected.predict_proba(X))
    assert model.threshold_ == pytest.approx(expected.threshold_)
    assert np.abs(model.predict_proba(X) - before).max() > 0.02


def test_novelty_stays_and_takes_no_rows(fits, given):
    model = Review(Novelty(Temperature(Logistic()))).fit(X, y)
    before = (
        model.predict_uncertainty(NEW, measure="novelty"),
        model.estimator_.threshold_,
    )
    given.clear()
    model.refresh(NEW, LABELS)
    assert len(fits) == 1
    assert given == {Temperature: ids(NEW), Review: ids(NEW)}
    assert_array_equal(model.predict_uncertainty(NEW, measure="novelty"), before[0])
    assert model.estimator_.threshold_ == before[1]
    assert model.accept(NEW).mean() == pytest.approx(0.8, abs=0.005)


def test_it_reaches_through_a_pipeline_and_folds():
    model = Review(make_pipeline(StandardScaler(), Matrix(Logistic(), cv=3))).fit(X, y)
    scaler, inner = model.estimator_
    expected = Matrix(FrozenEstimator(inner.estimator_)).fit(
        scaler.transform(NEW), LABELS
    )
    model.refresh(NEW, LABELS)
    assert_allclose(model.predict_proba(X), expected.predict_proba(scaler.transform(X)))


def test_it_stops_at_a_frozen_model():
    inner = Temperature(Logistic()).fit(X, y)
    before = inner.temperature_
    model = Review(FrozenEstimator(inner)).fit(X, y)
    threshold = model.threshold_
    assert model.refresh(NEW / 2, LABELS).threshold_ != threshold
    assert inner.temperature_ == before


def test_weights_groups_and_time_order(given):
    model = Temperature(Logistic()).fit(X, y)
    weights = np.arange(800) % 3
    expected = model.refresh(
        NEW.repeat(weights, 0), LABELS.repeat(weights)
    ).temperature_
    model.refresh(NEW, LABELS, sample_weight=weights)
    assert model.temperature_ == pytest.approx(expected)
    model = Review(Matrix(Logistic()), cv=0.25, shuffle=False).fit(X, y)
    model.refresh(NEW, LABELS, groups=np.arange(800) // 300)
    assert given == {
        Temperature: ids(NEW),
        Matrix: ids(NEW[:600]),
        Review: ids(NEW[600:]),
    }


def test_a_failure_changes_nothing():
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = Review(Temperature(toys.net())).fit(frame, y)
    before = model.predict_proba(frame), model.threshold_
    new = pd.DataFrame(NEW, columns=list("abcd"))
    with pytest.raises(ValueError, match="feature names"):
        model.refresh(new[list("dcba")], LABELS)
    with pytest.raises(ValueError, match="7"):
        model.refresh(new, LABELS + 5)
    with pytest.raises(
        ValueError, match="max_error"
    ):  # after the temperature is fitted
        model.set_params(max_error={9: 0.1}).refresh(new, LABELS)
    assert_array_equal(model.predict_proba(frame), before[0])
    assert model.threshold_ == before[1]


def test_many_answers():
    Y = np.eye(3, dtype=int)[y] | (X[:, :3] > 1)
    labels = pd.DataFrame(Y, columns=list("abc"))
    model = Review(Matrix(MLPNet(max_epochs=3))).fit(X[:500], labels[:500])
    expected = Matrix(FrozenEstimator(model.estimator_.estimator_)).fit(
        X[500:], Y[500:]
    )
    model.refresh(X[500:], labels[500:])
    assert_allclose(model.predict_proba(X), expected.predict_proba(X))
    assert model.classes_.tolist() == list("abc")


def test_refusals():
    with pytest.raises(NotFittedError):
        Temperature().refresh(X, y)
    with pytest.raises(TypeError, match="no calibrator"):
        Novelty(Logistic()).fit(X, y).refresh(NEW, LABELS)
    with pytest.raises(ValueError, match="y"):
        Novelty(Temperature(Logistic())).fit(X, y).refresh(NEW)
