import pickle

import numpy as np
import pytest
import sklearn
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from skorch.callbacks import EpochScoring

from skuncertain import MLPNet, metrics
from skuncertain.metrics import expected_calibration_error as ece
from skuncertain.metrics import make_ece_scorer, neg_ece_scorer
from tests import toys

X, y = toys.blobs()
NAMES = np.array(["a", "b", "c"])


def test_test_fold_lacks_a_class():
    model = LogisticRegression().fit(X, NAMES[y])
    rows = y > 0
    expected = ece(y[rows], model.predict_proba(X[rows]), labels=[0, 1, 2])
    scorer = pickle.loads(pickle.dumps(neg_ece_scorer))
    assert scorer(model, X[rows], NAMES[y[rows]]) == -expected


def test_training_fold_lacks_a_class():
    model = LogisticRegression().fit(X[y < 2], NAMES[y[y < 2]])
    proba = np.column_stack([model.predict_proba(X), np.zeros(len(X))])
    assert make_ece_scorer(kind="top_label")(model, X, NAMES[y]) == -ece(y, proba)


def test_net_with_an_output_that_it_never_saw():
    net = toys.net().fit(X[y != 1], y[y != 1])
    assert neg_ece_scorer(net, X, y) == -ece(y, net.predict_proba(X))


@pytest.mark.parametrize("routing", [False, True])
def test_weights_in_a_multi_metric_search(routing):
    weights = np.random.default_rng(0).exponential(size=len(y))
    train, test = np.arange(120), np.arange(120, 240)
    with sklearn.config_context(enable_metadata_routing=routing):
        model = LogisticRegression()
        scoring = {n: make_ece_scorer(kind="positive", pos_label=n) for n in "ab"}
        if routing:
            model.set_fit_request(sample_weight=True)
            for scorer in scoring.values():
                scorer.set_score_request(sample_weight=True)
        search = GridSearchCV(
            model,
            {},
            scoring=scoring,
            refit=False,
            cv=[(train, test)],
            error_score="raise",
        ).fit(X, NAMES[y], sample_weight=weights)
    proba = model.fit(X[train], y[train], weights[train]).predict_proba(X[test])
    for column, name in enumerate("ab"):
        expected = ece(y[test] == column, proba[:, column], sample_weight=weights[test])
        assert search.cv_results_[f"mean_test_{name}"] == pytest.approx([-expected])


@pytest.mark.parametrize("caching", [False, True])
@pytest.mark.parametrize("make", [toys.net, MLPNet])
def test_epoch_scoring(make, caching):
    callback = EpochScoring(neg_ece_scorer, name="score", use_caching=caching)
    labels = y + 1 if make is MLPNet else y
    net = make(callbacks=[callback], max_epochs=1, train_split=lambda d, y: (d, d))
    net.fit(X, labels)
    assert net.history[-1, "score"] == pytest.approx(neg_ece_scorer(net, X, labels))


@pytest.mark.parametrize("options", [{"n_bins": 0}, {"bins": 5}, {"labels": [0, 1]}])
def test_bad_options_fail_before_the_search(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        make_ece_scorer(**options)


@pytest.mark.parametrize("name", ["maximum", "debiased", "smooth"])
def test_any_error_can_score(name):
    error = getattr(metrics, f"{name}_calibration_error")
    model, weights = LogisticRegression(C=0.01).fit(X, y), np.arange(len(y)) % 3
    expected = error(y, model.predict_proba(X), sample_weight=weights)
    assert make_ece_scorer(metric=error)(model, X, y, weights) == -expected < 0


def test_an_interval_cannot_score():
    with pytest.raises(TypeError, match="one number"):
        make_ece_scorer(metric=metrics.calibration_error_interval)
