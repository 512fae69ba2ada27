"""The extensions that the contributor's guide shows do work."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression

from skuncertain import SelectiveClassifier, predict_frame
from tests import toys

X, y = toys.blobs()


@pytest.fixture(scope="module")
def guide():
    text = (Path(__file__).parents[2] / "CONTRIBUTING.md").read_text(encoding="utf-8")
    names = {"__name__": __name__}
    exec("".join(re.findall(r"```python\n(.*?)```", text, re.S)), names)
    return names


def test_a_sampler_a_score_and_a_calibrator_nest(guide):
    sampler = guide["RunnerUpClassifier"](LogisticRegression())
    calibrated = guide["ShareCalibratedClassifier"](sampler)
    model = SelectiveClassifier(calibrated, measure="runner_up").fit(X, y)
    frame, mean = predict_frame(model, X), model.sample_proba(X).mean(axis=0)
    assert_allclose(frame["runner_up"], np.sort(mean)[:, 1])
    assert frame["accepted"].equals(frame["runner_up"] <= model.threshold_)
    assert frame["uncertainty"].min() > 0


def test_a_metric(guide):
    error = guide["median_calibration_error"]([1, 1, 1, 0], [0.9] * 4)
    assert error == pytest.approx(0.15)
