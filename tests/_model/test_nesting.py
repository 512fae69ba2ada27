"""Wrappers with thresholds, searches and groups between them."""

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skuncertain import (
    DeepEnsembleClassifier,
    MCDropoutClassifier,
    SelectiveClassifier,
    TemperatureCalibratedClassifier,
    predict_frame,
)
from skuncertain.model_selection import cross_val_uncertainty
from tests import toys

X, y = toys.blobs(n_classes=2)
GROUPS = np.arange(240) // 6
NET = toys.binary_net(max_epochs=2)


def test_threshold_outside_decides_and_the_sampler_gives_the_uncertainty():
    model = FixedThresholdClassifier(MCDropoutClassifier(NET), threshold=0.1).fit(X, y)
    frame = predict_frame(model, X)
    assert_array_equal(frame["prediction"], frame["probability_1"] >= 0.1)
    assert_allclose(frame["uncertainty"], model.estimator_.predict_uncertainty(X))


def test_threshold_around_a_promise_is_refused():
    model = FixedThresholdClassifier(
        SelectiveClassifier(NET, max_error=0.6), threshold=0.1
    )
    model.fit(X, y)
    with pytest.raises(TypeError, match="outermost"):
        predict_frame(model, X)


@pytest.mark.parametrize("around", [lambda net: net, MCDropoutClassifier])
def test_refitting_the_steps_before_a_frozen_net_is_refused(around):
    scaler, net = StandardScaler().fit(X), around(toys.frozen(toys.Dense(2)))
    with pytest.raises(ValueError, match="Freeze the whole"):
        SelectiveClassifier(make_pipeline(scaler, net)).fit(X, y)
    with pytest.raises(ValueError, match="Freeze the whole"):
        SelectiveClassifier(GridSearchCV(make_pipeline(scaler, net), {})).fit(X, y)
    model = SelectiveClassifier(make_pipeline(FrozenEstimator(scaler), net))
    assert model.fit(X, y).accept(X).mean() == pytest.approx(0.8, abs=0.02)


def test_review_by_variance_around_a_search():
    search = GridSearchCV(MCDropoutClassifier(NET), {"n_passes": [3]}, cv=2)
    model = SelectiveClassifier(search, measure="variance").fit(X, y)
    assert 0.6 < model.accept(X).mean() < 0.95


@pytest.mark.parametrize("routing", [False, True])
def test_groups_reach_splitters_at_any_depth(routing):
    """Each `GroupKFold` raises if they do not."""
    inner = TemperatureCalibratedClassifier(NET, cv=GroupKFold(2))
    inner = make_pipeline(StandardScaler(), inner)
    with sklearn.config_context(enable_metadata_routing=routing):
        for middle in (
            DeepEnsembleClassifier(inner, n_estimators=2),
            GridSearchCV(LogisticRegression(), {}, cv=GroupKFold(2)),
        ):
            assert (
                SelectiveClassifier(middle).fit(X, y, groups=GROUPS).score(X, y) > 0.7
            )
        assert cross_val_uncertainty(inner, X, y, groups=GROUPS, cv=2).shape == (240,)
