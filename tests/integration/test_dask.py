"""A real cluster on loopback: two processes of two threads each."""

import dask.dataframe as dd
import joblib
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skuncertain import (
    DeepEnsembleClassifier,
    MCDropoutClassifier,
    SelectiveClassifier,
    TemperatureCalibratedClassifier,
    predict_frame,
)
from skuncertain.metrics import neg_ece_scorer
from tests import toys

pytestmark = pytest.mark.slow
X, y = toys.blobs(400)


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.mark.parametrize(
    "model",
    [
        TemperatureCalibratedClassifier(toys.net(), cv=6, n_jobs=-1, random_state=0),
        DeepEnsembleClassifier(toys.net(), n_estimators=8, n_jobs=-1, random_state=0),
        GridSearchCV(
            MCDropoutClassifier(toys.net(), random_state=0),
            {"estimator__module__dropout": [0.1, 0.5]},
            scoring=neg_ece_scorer,
            n_jobs=-1,
            error_score="raise",
        ),
    ],
    ids=["folds", "members", "search"],
)
def test_a_cluster_fits_the_single_process_model(client, model):
    alone = clone(model).set_params(n_jobs=None).fit(X, y)

    def count_tasks():
        return sum(
            client.run(lambda dask_worker: dask_worker.state.executed_count).values()
        )

    before = count_tasks()
    with joblib.parallel_config(backend="dask"):
        spread = clone(model).fit(X, y)
    assert count_tasks() > before
    assert_allclose(spread.predict_proba(X), alone.predict_proba(X), atol=1e-6)
    if isinstance(model, GridSearchCV):
        scores = (search.cv_results_["mean_test_score"] for search in (spread, alone))
        assert_allclose(*scores, atol=1e-6)


@pytest.mark.parametrize("n_partitions", [1, 3, 16])
def test_any_partitioning_gives_the_same_scores(client, n_partitions):
    table = pd.DataFrame(X, columns=list("abcd"))
    selective = SelectiveClassifier(MCDropoutClassifier(toys.net()), random_state=0)
    model = make_pipeline(StandardScaler(), selective).fit(table, y)
    parts = dd.from_pandas(table, npartitions=n_partitions)
    parts = parts.map_partitions(
        lambda p: p[~p.index.isin(range(100, 300))]
    )  # empties some
    scores = parts.map_partitions(
        lambda part: predict_frame(model, part), meta=predict_frame(model, table[:0])
    )
    expected = predict_frame(model, table).drop(range(100, 300))
    pd.testing.assert_frame_equal(scores.compute(), expected, atol=1e-5)
