"""Other people's samplers, subclasses and measures, and life without torch."""

import subprocess
import sys

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch import NeuralNetClassifier
from torch import nn

from skuncertain import (
    DeepEnsembleClassifier,
    MCDropoutClassifier,
    SelectiveClassifier,
    TemperatureCalibratedClassifier,
    predict_frame,
    predict_uncertainty,
)
from skuncertain.model_selection import cross_val_uncertainty
from skuncertain.plot import UncertaintyDisplay
from tests import toys

X, y = toys.blobs()


class Noisy(GaussianNB):
    def sample_proba(self, X):
        noise = np.random.default_rng().normal(size=(5, len(X), 3))
        self.draws_ = [*getattr(self, "draws_", []), None]
        self.draws_[-1] = softmax(self.predict_joint_log_proba(X) + noise, axis=2)
        return self.draws_[-1]


def test_mean_and_samples_come_from_one_draw():
    model = Noisy().fit(X, y)
    frame = predict_frame(model, X, measure=lambda p, s: s[0, :, 0])
    (draw,) = model.draws_
    assert_allclose(frame.filter(like="probab"), draw.mean(axis=0))
    assert_array_equal(frame["uncertainty"], draw[0, :, 0])
    assert_array_equal(frame["prediction"], draw.mean(axis=0).argmax(axis=1))


class SamplingNet(NeuralNetClassifier):
    def sample_proba(self, X):
        return np.array([self.forward(X, True).detach().softmax(1) for _ in range(4)])


@pytest.mark.parametrize(
    "wrap",
    [TemperatureCalibratedClassifier, SelectiveClassifier, DeepEnsembleClassifier],
)
def test_a_skorch_subclass_is_a_sampler(wrap):
    options = toys.QUICK | {"module__batch_norm": True}
    net = SamplingNet(toys.Dense, criterion=nn.CrossEntropyLoss, **options)
    model = wrap(net, random_state=0).fit(X.astype(float), y.astype(str))
    inner = getattr(model, "estimators_", None) or [model.estimator_]
    before = toys.state_of(inner[0].module_)
    assert model.sample_proba(X.astype(float)).shape == (4 * len(inner), 240, 3)
    assert model.predict_uncertainty(X).mean() > 1e-3
    assert predict_uncertainty(inner[0], X).mean() > 1e-3
    assert toys.state_of(inner[0].module_) == before


@pytest.mark.parametrize(
    ("result", "message"),
    [(np.ones((240, 5, 3)) / 3, "returned shape"), (np.ones((5, 240, 3)), "sum to 1")],
)
def test_bad_samples_are_refused(result, message):
    model = type("Bad", (GaussianNB,), {"sample_proba": lambda self, X: result})()
    with pytest.raises(ValueError, match=message):
        predict_uncertainty(model.fit(X, y), X)


def smoothed(base, method):
    def predict(self, X):
        proba = 0.7 * base.predict_proba(self, X) + 0.1
        return proba if method == "predict_proba" else np.log(proba)

    return type("Smoothed", (base,), {method: predict})


@pytest.mark.parametrize("method", ["predict_proba", "predict_log_proba"])
@pytest.mark.parametrize("base", [MCDropoutClassifier, TemperatureCalibratedClassifier])
def test_an_override_is_honoured(base, method):
    model = smoothed(base, method)(toys.net()).fit(X, y)
    expected = 0.7 * base.predict_proba(model, X) + 0.1
    assert_allclose(predict_frame(model, X).filter(like="probab"), expected)
    outer = SelectiveClassifier(FrozenEstimator(model)).fit(X, y)
    assert_allclose(outer.predict_proba(X), expected)
    assert hasattr(outer, "sample_proba") == (base is MCDropoutClassifier)


def test_an_override_in_another_librarys_classifier_is_honoured():
    model = smoothed(GaussianNB, "predict_proba")().fit(X.astype(float), y)
    assert_allclose(
        predict_frame(model, X).filter(like="probab"), model.predict_proba(X)
    )


def test_a_subclass_of_review_keeps_its_decisions():
    model = smoothed(SelectiveClassifier, "predict_proba")(GaussianNB()).fit(X, y)
    assert_array_equal(predict_frame(model, X)["accepted"], model.accept(X))


def negative_top(proba, samples):
    proba.sort()  # this must do no harm
    return -proba[:, -1]


def test_a_function_is_a_measure_everywhere():
    model = SelectiveClassifier(GaussianNB(), measure=negative_top, random_state=0)
    reference = SelectiveClassifier(GaussianNB(), random_state=0).fit(X, y)
    assert_array_equal(model.fit(X, y).accept(X), reference.accept(X))
    frame = predict_frame(model, X, measure=negative_top)
    assert_allclose(frame.filter(like="probab"), reference.predict_proba(X))
    assert_allclose(frame["uncertainty"], reference.predict_uncertainty(X) - 1)
    assert cross_val_uncertainty(GaussianNB(), X, y, measure=negative_top).max() < 0
    display = UncertaintyDisplay.from_estimator(model, X, y)
    assert display.ax_.get_xlabel() == "Negative top"


def test_review_is_the_number_that_is_thresholded():
    review = SelectiveClassifier(MCDropoutClassifier(toys.net()), measure="margin")
    model = make_pipeline(StandardScaler(), review).fit(X, y)
    frame = predict_frame(model, X, measure="review")
    assert_array_equal(frame["accepted"], frame["uncertainty"] <= review.threshold_)
    assert_allclose(
        frame["uncertainty"], predict_uncertainty(model, X, measure="margin")
    )
    with pytest.raises(ValueError, match="'review' needs SelectiveClassifier"):
        review.estimator_.predict_uncertainty(X, measure="review")


WITHOUT_TORCH = """
import sys
from importlib.machinery import PathFinder

find, blocked = PathFinder.find_spec, ("torch", "skorch")
PathFinder.find_spec = lambda name, *a: None if name in blocked else find(name, *a)
import joblib, matplotlib, sklearn.base
import skuncertain
from skuncertain import calibration, metrics, model_selection, plot

matplotlib.use("agg")
model, X, y, expected = joblib.load(sys.argv[1])
assert skuncertain.predict_frame(model, X).equals(expected)
model = sklearn.base.clone(model).fit(X, y)
assert metrics.neg_ece_scorer(model, X, y) < 0
assert plot.RiskCoverageDisplay.from_estimator(model, X, y).aurc < 0.2
assert calibration.MatrixScaling().fit(X[:, :3], y).score(X[:, :3], y) > 0.7
assert model_selection.cross_val_uncertainty(model, X, y, cv=2).max() > 0
"""


@pytest.mark.slow
def test_all_but_nets_works_without_torch(tmp_path):
    forest = RandomForestClassifier(3, min_samples_leaf=5)
    model = DeepEnsembleClassifier(forest, n_estimators=2)
    model = SelectiveClassifier(TemperatureCalibratedClassifier(model), random_state=0)
    joblib.dump((model.fit(X, y), X, y, predict_frame(model, X)), tmp_path / "model")
    subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCH, tmp_path / "model"], check=True
    )
