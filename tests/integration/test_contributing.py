"""The extensions that the contributor's guide shows do work."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import make_classification
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression

from skuncertain import SelectiveClassifier, export, predict_frame
from tests import toys
from tests.export.checks import assert_agrees, run_onnx

X, y = toys.blobs()


@pytest.fixture(scope="module")
def guide():
    text = (Path(__file__).parents[2] / "CONTRIBUTING.md").read_text(encoding="utf-8")
    names = {"__name__": __name__}
    exec("".join(re.findall(r"```python\n(.*?)```", text, re.S)), names)
    return names


def test_a_sampler_a_score_and_a_calibrator_nest(guide):
    sampler = guide["RunnerUpClassifier"](
        guide["JitterClassifier"](LogisticRegression())
    )
    calibrated = guide["ShareCalibratedClassifier"](sampler)
    model = SelectiveClassifier(calibrated, measure="runner_up").fit(X, y)
    frame, mean = predict_frame(model, X), model.sample_proba(X).mean(axis=0)
    usual = model.estimator_.estimator_.usual_
    assert_allclose(frame["runner_up"], np.sort(mean)[:, 1] / usual)
    assert frame["accepted"].equals(frame["runner_up"] <= model.threshold_)
    assert frame["uncertainty"].min() > 0


def test_a_score_is_refreshed_with_no_line_added(guide):
    model = guide["RunnerUpClassifier"](LogisticRegression(), random_state=0)
    model.fit(X[::2], y[::2]).refresh(X[1::2], y[1::2])
    runner_up = model.predict_uncertainty(X[1::2], measure="runner_up")
    assert runner_up.mean() == pytest.approx(1)


def test_the_calibrator_leaves_a_promise_its_own_rows(guide):
    X, y = make_classification(1000, random_state=0)
    frozen = FrozenEstimator(LogisticRegression().fit(X[:500], y[:500]))
    calibrated = guide["ShareCalibratedClassifier"](frozen)
    model = SelectiveClassifier(calibrated, max_error=0.5, random_state=0)
    assert model.fit(X[500:], y[500:]).evidence_["rows"] == [350]


@pytest.mark.slow
def test_a_score_and_a_calibrator_export_with_no_line_added(guide, tmp_path):
    model = guide["RunnerUpClassifier"](guide["ShareCalibratedClassifier"](toys.net()))
    export.to_onnx(model.fit(X, y), X[:5], tmp_path / "file", measure="runner_up")
    assert_agrees(run_onnx(tmp_path / "file", X), model, X, "runner_up")


def test_what_cannot_be_exported_is_refused(guide):
    with pytest.raises(TypeError, match="Cannot export JitterClassifier"):
        export.to_module(guide["JitterClassifier"](toys.net()).fit(X, y), X)

    class Branching(guide["RunnerUpClassifier"]):
        def _extend(self, chain):
            chain = chain.then(lambda block: block if block.proba.max() > 0 else None)
            return super()._extend(chain)

    with pytest.raises(ValueError, match="not branch on the rows' values"):
        export.to_module(Branching(toys.net()).fit(X, y), X)


def test_a_metric(guide):
    error = guide["median_calibration_error"]([1, 1, 1, 0], [0.9] * 4)
    assert error == pytest.approx(0.15)
