"""What the recipes claim beyond the results that their doctests show."""

import numpy as np
import onnxruntime
import pytest
import torch
from mapie.classification import SplitConformalClassifier
from numpy.testing import assert_allclose
from scipy.special import expit
from scipy.stats import norm
from sklearn.datasets import load_digits
from skorch import NeuralNetClassifier
from torch import nn

from skuncertain import TemperatureCalibratedClassifier
from skuncertain.metrics import expected_calibration_error

from ..manual import run_recipe, sections

DOCTESTS = [title for title, text in sections("recipes").items() if ">>>" in text]


@pytest.mark.slow
@pytest.mark.parametrize("title", sorted({*DOCTESTS} - {"Test-time augmentation"}))
def test_a_recipe_needs_no_other(title):
    run_recipe(title)


@pytest.mark.slow
def test_the_flips_are_averaged_and_exported(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    names = run_recipe("Test-time augmentation")
    model, net, X = names["model"], names["net"], names["X"][1000:1100]

    flips = [np.flip(X, axes).copy() for axes in [(), 2, 1, (1, 2)]]
    expected = [net.predict_proba(images) for images in flips]
    assert_allclose(model.sample_proba(X), expected, atol=1e-5)
    session = onnxruntime.InferenceSession("flips.onnx")
    proba, uncertainty = session.run(["probabilities", "uncertainty"], {"X": X})
    assert_allclose(proba, model.predict_proba(X), atol=1e-4)
    assert_allclose(uncertainty, model.predict_uncertainty(X), atol=1e-4)


@pytest.mark.slow
def test_the_paired_bootstrap_seldom_parts_equally_calibrated_models():
    names = run_recipe("Is one model better calibrated than another?")
    rng = np.random.default_rng(0)

    def both_calibrated(a, b):
        y = 2 * a + 3 * b + rng.normal(size=len(a)) > 0
        return y, norm.cdf(2 * a / np.sqrt(10)), norm.cdf(2 * a + 3 * b)

    def equally_wrong(a, b):
        return rng.random(len(a)) < expit(a + b), expit(2 * a + b), expit(a + 2 * b)

    def false_alarms(draw):
        rows = (draw(*rng.normal(size=(2, 1000))) for _ in range(60))
        intervals = (names["difference_interval"](*each, 100) for each in rows)
        return np.mean([not low <= 0 <= high for low, high in intervals])

    assert false_alarms(both_calibrated) <= 0.1
    assert false_alarms(equally_wrong) <= 0.12
    names["error"] = expected_calibration_error  # which the recipe advises against
    assert false_alarms(both_calibrated) > 0.15


def test_mapie_gives_sets_around_a_calibrated_image_model():
    X, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    X, y = X[order].reshape(-1, 1, 8, 8), y[order]
    module = nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 10)
    )
    net = NeuralNetClassifier(
        module, criterion=nn.CrossEntropyLoss, optimizer=torch.optim.Adam, verbose=0
    )
    model = TemperatureCalibratedClassifier(net).fit(X[:400], y[:400])

    conformal = SplitConformalClassifier(model, confidence_level=0.95)
    sets = conformal.conformalize(X[400:1100], y[400:1100]).predict_set(X[1100:])[1]
    assert sets[range(697), y[1100:], 0].mean() == pytest.approx(0.95, abs=0.035)
    assert sets.sum(axis=1).mean() < 2
