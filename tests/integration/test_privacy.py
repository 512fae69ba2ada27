"""Saved models, exports, monitors and reports hold no one's row or rare value."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import skuncertain as sku
from skuncertain import export, report
from skuncertain._arrays.points import local_means
from skuncertain.monitoring import Monitor
from tests import toys

NUMBERS, y = toys.blobs(1200)
SALARIES = np.random.default_rng(0).lognormal(10, 1, 1200).round(2)
SALARIES[7] = 98_765_432.1
X = pd.DataFrame(NUMBERS, columns=[*"abcd"]).assign(
    salary=SALARIES,
    name=[f"person{row // 4}x" for row in range(1200)],
    town=["Thorpe"] * 2 + ["Leeds", "York"] * 599,
)
PLAIN = make_pipeline(
    make_column_transformer(("passthrough", [*"abcd"])), LogisticRegression()
).fit(X, y)


def assert_holds_no_one(saved):
    assert not re.search(rb"person\d|Thorpe", saved)
    assert not re.search("person|Thorpe".encode("utf-32-le"), saved)
    for value in (SALARIES.max(), SALARIES.min()):
        assert not any(
            np.array(value, t).tobytes() in saved for t in ("<f8", ">f8", "f4")
        )
    assert not any(row.tobytes() in saved for row in NUMBERS[::10])


@pytest.mark.parametrize(
    "model",
    [
        toys.tabular_net(),
        sku.NoveltyAwareClassifier(DummyClassifier()),
        sku.NoveltyAwareClassifier(toys.tabular_net()),
        sku.MatrixCalibratedClassifier(FrozenEstimator(PLAIN), by="town"),
        sku.SelectiveClassifier(FrozenEstimator(PLAIN), by="town"),
        sku.PriorShiftClassifier(FrozenEstimator(PLAIN)),
    ],
)
def test_saved_models(model):
    assert_holds_no_one(pickle.dumps(model.fit(X, y)))


def test_a_sparse_tables_extremes():
    table = sparse.csr_array(np.c_[NUMBERS, SALARIES.clip(max=3e5 + 0.5)])
    model = sku.NoveltyAwareClassifier(DummyClassifier()).fit(table, y)
    assert np.float64(3e5 + 0.5).tobytes() not in pickle.dumps(model)


def test_an_export(tmp_path):
    model = sku.NoveltyAwareClassifier(toys.tabular_net()).fit(X, y)
    export.to_onnx(model, X[:20], tmp_path / "model.onnx")
    assert_holds_no_one((tmp_path / "model.onnx").read_bytes())


@pytest.mark.parametrize("n_points", [5, 9, 10, 103])
def test_each_stored_point_is_a_mean_of_five_rows_or_more(n_points):
    shares = local_means(np.eye(n_points, dtype=np.float32), 5)
    assert ((shares > 0).sum(axis=1) >= 5).all()
    assert ((shares > 0).sum(axis=0) == 1).all()


def test_no_training_row_can_be_found_among_the_points():
    model = sku.NoveltyAwareClassifier(DummyClassifier(), random_state=0).fit(
        NUMBERS, y
    )
    assert model.predict_uncertainty(NUMBERS, measure="novelty").min() > 0.01
    assert len(model._reference.points) <= len(y) / 5


def test_a_monitor_and_its_report(tmp_path):
    often = X.assign(name=[f"person{row // 12}x" for row in range(1200)])
    monitor = Monitor(PLAIN).fit(often, y)
    monitor.update(
        often.assign(salary=SALARIES.max() * 0.99, name="person5x", town="York")
    )
    said = {alarm.subject: alarm.message for alarm in monitor.alarms_}
    assert set(said) == {"salary", "name", "town"}
    assert "'York'" in said["town"]
    assert not re.search(r"9\.?8765", said["salary"])
    assert_holds_no_one(pickle.dumps(monitor))
    report.to_html(PLAIN, X, y, tmp_path / "page.html", monitor=monitor)
    assert_holds_no_one((tmp_path / "page.html").read_bytes())


def test_a_report_pools_small_subgroups_everywhere(tmp_path):
    review = sku.SelectiveClassifier(
        FrozenEstimator(PLAIN), max_miss={0: 0.3}, by="town"
    )
    rows = X.assign(
        town=["Thorpe"] + ["Leeds"] * 1198 + ["York"],
        ward=["Thorpe"] + ["n", "s", "s"] * 399 + ["s"] * 2,
    )
    report.to_html(review.fit(X, y), rows, y, tmp_path / "page.html", by="ward")
    page = (tmp_path / "page.html").read_text()
    assert "Thorpe" not in page
    assert not re.search(r">[01] of 1<|>1</td>", page)
    assert page.count("Smaller subgroups, together") == 3
