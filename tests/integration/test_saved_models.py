"""Models that an earlier release saved must load, and predict the same.

`python -m tests.integration.test_saved_models` adds a file for the current
version. Files that exist are never written again.
"""

from importlib.metadata import version
from pathlib import Path

import joblib
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from packaging.version import Version

import skuncertain
from skuncertain import (
    DeepEnsembleClassifier,
    MatrixCalibratedClassifier,
    MCDropoutClassifier,
    MLPNet,
    SelectiveClassifier,
    TemperatureCalibratedClassifier,
    predict_frame,
)
from tests import toys

FOLDER = Path(__file__).parents[1] / "saved"
SAVED_WITH = {"scikit-learn": "1.9", "skorch": "1.4", "torch": "2.13"}

pytestmark = [
    pytest.mark.skipif(
        any(Version(version(name)) < Version(v) for name, v in SAVED_WITH.items()),
        reason="an older dependency cannot load a newer one's objects",
    ),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning"),
]


@pytest.mark.parametrize("release", ["0.1.0"])
def test_saved_models_predict_the_same(release):
    X, cases = joblib.load(FOLDER / f"{release}.joblib")
    assert len(cases) == 3
    for model, expected in cases:
        found = predict_frame(model, X, measure="mutual_information")
        pd.testing.assert_frame_equal(found, pd.DataFrame(expected), atol=1e-5)


def test_other_kinds_of_dropout_and_fitted_searches():
    X, cases, test_result = joblib.load(FOLDER / "0.1.0-more.joblib")
    assert (len(cases), test_result._fields) == (12, ("statistic", "pvalue"))
    for case in cases.values():
        model, frame = case["model"], pd.DataFrame(case["frame"])
        pd.testing.assert_frame_equal(predict_frame(model, X), frame, atol=1e-5)
        if "samples" in case:
            assert_allclose(model.sample_proba(X), case["samples"], atol=1e-5)
        for name, score in case.get("scores", {}).items():
            scorer = model.scorer_ if name == "score" else model.scorer_[name]
            assert scorer(model, X, case["y"]) == pytest.approx(score, abs=1e-5)
    search = cases["search by the refit rule"]["model"]
    assert search.refit(search.cv_results_) == search.best_index_


def save(path):
    X, y = toys.blobs()
    net = MLPNet(module__hidden=6, max_epochs=20, lr=0.05)
    ensemble = DeepEnsembleClassifier(net, n_estimators=2)
    sampler = MCDropoutClassifier(net)
    cases = []
    for model, labels in [
        (SelectiveClassifier(TemperatureCalibratedClassifier(sampler)), y),
        (MatrixCalibratedClassifier(ensemble), y),
        (MatrixCalibratedClassifier(sampler), y > 0),
    ]:
        model.set_params(random_state=0).fit(X, labels)
        frame = predict_frame(model, X[:20], measure="mutual_information")
        cases.append((model, frame.to_dict("list")))
    with path.open("xb") as file:
        joblib.dump((X[:20], cases), file, compress=9)


if __name__ == "__main__":
    save(FOLDER / f"{skuncertain.__version__}.joblib")
