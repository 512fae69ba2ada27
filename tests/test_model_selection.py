import pickle

import numpy as np
import pytest
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import Pipeline

from skuncertain import MLPNet, metrics
from skuncertain.model_selection import refit_best_calibrated
from tests import toys

X, y = toys.blobs()
GRID = {"model": [DummyClassifier(), MLPNet(max_epochs=20, random_state=0)]}
PIPELINE = Pipeline([("model", DummyClassifier())])


def test_ece_alone_picks_a_constant_model_and_the_rule_does_not():
    alone = GridSearchCV(PIPELINE, GRID, scoring=metrics.neg_ece_scorer).fit(X, y)
    rule = refit_best_calibrated()
    ruled = GridSearchCV(PIPELINE, GRID, scoring=rule.scoring, refit=rule).fit(X, y)
    assert (alone.best_index_, ruled.best_index_) == (0, 1)
    assert pickle.loads(pickle.dumps(ruled)).refit(ruled.cv_results_) == 1


def results(log_loss, ece):
    return {f"split{i}_test_neg_ece": None for i in range(5)} | {
        "mean_test_neg_log_loss": -np.array(log_loss),
        "std_test_neg_log_loss": np.full(len(ece), 0.2),  # a standard error of 0.1
        "mean_test_neg_ece": -np.array(ece),
    }


def test_rule_keeps_one_standard_error_and_skips_failed_candidates():
    table = results([np.nan, 0.5, 0.599, 0.601, 0.4], [0, 0.05, 0.03, 0.01, np.nan])
    assert refit_best_calibrated()(table) == 2


def test_mistakes_name_their_remedy():
    with pytest.raises(ValueError, match="error_score"):
        refit_best_calibrated()(results([np.nan], [np.nan]))
    with pytest.raises(ValueError, match=r"scoring=rule\.scoring"):
        refit_best_calibrated()({"mean_test_score": [1]})
    with pytest.raises(TypeError, match="brackets"):
        refit_best_calibrated(results([1], [1]))


def test_log_loss_is_scikit_learns_and_survives_a_missing_class():
    scorer, model = (
        refit_best_calibrated().scoring["neg_log_loss"],
        LogisticRegression(),
    )
    ours = cross_val_score(model, X.astype(float), y, scoring=scorer)
    theirs = cross_val_score(model, X.astype(float), y, scoring="neg_log_loss")
    assert ours == pytest.approx(theirs)
    expected = model.fit(X, y).predict_log_proba(X[y == 2])[:, 2].mean()
    assert scorer(model, X[y == 2], y[y == 2]) == pytest.approx(expected)
