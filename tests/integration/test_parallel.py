"""No nesting of our estimators, searches and `n_jobs` can hang."""

import multiprocessing
import threading

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.ensemble import VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import Pipeline

from skuncertain import DeepEnsembleClassifier, MLPNet, TemperatureCalibratedClassifier
from skuncertain._seeding import seeded
from tests import toys

X, y = toys.blobs(120)
NET = MLPNet(module__hidden=4, max_epochs=8, lr=0.1, random_state=0)


class Opaque(ClassifierMixin, BaseEstimator):
    """It runs our nets in jobs that none of its parameters shows."""

    def fit(self, X, y):
        search = GridSearchCV(NET, {"lr": [0.1, 0.2]}, cv=2, n_jobs=2).fit(X, y)
        self.classes_, self.predict_proba = search.classes_, search.predict_proba
        return self

    def predict_proba(self, X):
        raise NotImplementedError


def nestings(n_jobs):
    search = GridSearchCV(NET, {"lr": [0.1, 0.2]}, cv=2, n_jobs=n_jobs)
    steps = Pipeline([("last", LogisticRegression())])
    return {
        "search": search,
        "net in a grid": GridSearchCV(steps, {"last": [NET]}, cv=2, n_jobs=n_jobs),
        "vote": VotingClassifier(
            [("a", NET), ("b", NET)], voting="soft", n_jobs=n_jobs
        ),
        "ensemble of searches": DeepEnsembleClassifier(
            search, n_estimators=2, n_jobs=n_jobs
        ),
        "opaque": Opaque(),
    }


def score(name, n_jobs):
    model = TemperatureCalibratedClassifier(nestings(n_jobs)[name], random_state=0)
    return cross_val_score(
        model, X, y, cv=2, n_jobs=n_jobs, scoring="neg_log_loss", error_score="raise"
    )


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "threading") for name in nestings(1)),
        pytest.param("search", "loky", marks=pytest.mark.slow),
    ],
)
def test_nested_jobs_finish_with_the_serial_result(name, backend):
    def run():
        with joblib.parallel_config(backend=backend):
            found.append(score(name, 2))

    found, before = [], toys.global_generators()[1:]
    thread = threading.Thread(target=run, daemon=True)  # a hang must fail, not block
    thread.start()
    thread.join(120)
    assert toys.global_generators()[1:] == before
    (scores,) = found
    assert np.isfinite(scores).all()
    if name == "search" and backend == "loky":
        assert_allclose(scores, score(name, 1), atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_backend_that_cannot_stream_results():
    model = DeepEnsembleClassifier(NET, n_estimators=2, random_state=0)
    expected = model.fit(X, y).predict_proba(X)
    with joblib.parallel_config(backend="multiprocessing"):
        assert_allclose(model.set_params(n_jobs=2).fit(X, y).predict_proba(X), expected)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_job_does_not_wait_for_a_thread_that_it_lacks():
    def hold():
        with seeded(0):
            is_held.set()
            is_done.wait(60)

    is_held, is_done = threading.Event(), threading.Event()
    threading.Thread(target=hold, daemon=True).start()
    is_held.wait(60)
    job = multiprocessing.get_context("fork").Process(target=NET.fit, args=(X, y))
    job.start()
    is_done.set()
    job.join(60)
    job.kill()
    assert job.exitcode == 0
