"""A model's threshold and class weights survive every wrapper, and exports."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, recall_score
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.neighbors import KNeighborsClassifier
from skorch.dataset import ValidSplit
from torch import nn
from torch.utils import data

import skuncertain as sku
from skuncertain import MatrixCalibratedClassifier as Matrix
from skuncertain import SelectiveClassifier as Review
from skuncertain import TemperatureCalibratedClassifier as Temperature
from skuncertain import export
from tests import toys


def draw(n_rows, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 4)).astype(np.float32)
    risk = expit(1.5 * X[:, 0] - 1.8)
    return X, (rng.random(n_rows) < risk).astype(int), risk


(X, y, _), (NEW, TRUE, RISK) = draw(3000, 0), draw(3000, 1)
WEIGHTS = torch.tensor([1.0, 6.0])
WEIGHTED = {
    "weight": toys.net(module__n_out=2, criterion__weight=WEIGHTS),
    "instance": toys.net(
        module__n_out=2,
        criterion=nn.CrossEntropyLoss(WEIGHTS),
        train_split=ValidSplit(4),
    ),
    "pos_weight": toys.binary_net(criterion__pos_weight=WEIGHTS[1]),
    "sampler": toys.net(
        module__n_out=2,
        iterator_train__sampler=data.WeightedRandomSampler(WEIGHTS[y], len(y)),
    ),
    "balanced": LogisticRegression(class_weight="balanced"),
    "dict": toys.tabular_net(class_weight={1: 6}),
}


@pytest.mark.parametrize("wrap", toys.WRAPPERS)
def test_a_threshold_applies_to_the_final_probabilities(wrap):
    net = toys.binary_net(threshold=0.2, max_epochs=2)
    model = Review(wrap(net)) if wrap is not Review else wrap(net)
    model.fit(X, np.array(["no", "yes"])[y])
    for part in [model] if wrap is Review else [model, model.estimator_]:
        expected = np.where(part.predict_proba(NEW)[:, 1] > 0.2, "yes", "no")
        assert_array_equal(part.predict(NEW), expected)
        assert_array_equal(sku.predict_frame(part, NEW)["prediction"], expected)


@pytest.mark.parametrize(
    "inner",
    [
        FixedThresholdClassifier(KNeighborsClassifier(), threshold=0.2),
        FixedThresholdClassifier(KNeighborsClassifier(), threshold=0.8, pos_label=0),
        TunedThresholdClassifierCV(LogisticRegression()),
    ],
)
@pytest.mark.filterwarnings("ignore:Many rows have the same")
def test_scikit_learns_thresholds_survive_with_their_ties(inner):
    model = Review(FrozenEstimator(inner.fit(X, y))).fit(NEW, TRUE)
    assert_array_equal(model.predict(NEW), inner.predict(NEW))


def test_a_bare_nets_threshold_counts_in_a_frame():
    net = toys.binary_net(threshold=0.2).fit(X, y.astype(np.float32))
    assert_array_equal(sku.predict_frame(net, NEW)["prediction"], net.predict(NEW))


@pytest.mark.parametrize("name", WEIGHTED)
def test_class_weights_leave_the_probabilities_and_not_the_decisions(name):
    model = Temperature(WEIGHTED[name], random_state=0).fit(X, y)
    assert model.estimator_.predict_proba(NEW)[:, 1].mean() > RISK.mean() + 0.1
    assert np.abs(model.predict_proba(NEW)[:, 1] - RISK).mean() < 0.05
    assert_array_equal(model.predict(NEW), model.estimator_.predict(NEW))
    loaded = pickle.loads(pickle.dumps(model)).refresh(NEW, TRUE)
    assert loaded.predict_proba(NEW)[:, 1].mean() == pytest.approx(
        TRUE.mean(), abs=0.01
    )
    assert_array_equal(loaded.predict(NEW), model.predict(NEW))


@pytest.mark.parametrize(
    "wrap",
    [
        Matrix,
        lambda net: Review(Temperature(sku.MCDropoutClassifier(net))),
        lambda net: Matrix(sku.DeepEnsembleClassifier(net, n_estimators=2)),
        lambda net: sku.PriorShiftClassifier(net, priors={0: 0.78, 1: 0.22}),
    ],
)
def test_other_wrappers_keep_a_weighted_nets_recall(wrap):
    model = wrap(WEIGHTED["weight"]).set_params(random_state=0).fit(X, y)
    assert model.predict_proba(NEW)[:, 1].mean() == pytest.approx(RISK.mean(), abs=0.03)
    best = recall_score(TRUE, RISK > 1 / 7)
    assert recall_score(TRUE, model.predict(NEW)) == pytest.approx(best, abs=0.07)


def test_weights_that_left_no_trace_are_not_taken_out():
    plain = toys.net(module__n_out=2).fit(X, y)
    net = toys.frozen(plain.module_, criterion__weight=torch.tensor([1.0, 30.0]))
    model = Temperature(net).fit(*draw(1000, 2)[:2])
    own, ours = (log_loss(TRUE, m.predict_proba(NEW)) for m in (plain, model))
    assert ours < 1.01 * own


def test_each_label_of_a_multilabel_net_has_its_own_weight():
    labels = np.column_stack(
        [y, X[:, 1] > np.random.default_rng(0).logistic(size=len(y))]
    ).astype(int)
    weight = torch.tensor([8.0, 1.0])
    net = toys.net(
        module__n_out=2, criterion=nn.BCEWithLogitsLoss, criterion__pos_weight=weight
    )
    model = Temperature(net, random_state=0).fit(X, labels)
    assert_allclose(
        model.predict_proba(NEW).mean(axis=0), labels.mean(axis=0), atol=0.04
    )
    assert_array_equal(model.predict(NEW), model.estimator_.forward(NEW) > 0)


def test_both_rules_export():
    net = toys.binary_net(criterion__pos_weight=WEIGHTS[1], threshold=0.7)
    for model in (Temperature(net).fit(X, y), Review(Temperature(net)).fit(X, y)):
        results = export.to_module(model, X[:5])(torch.tensor(NEW))
        assert_array_equal(results["prediction"], model.predict(NEW))
        assert (model.predict(NEW) != model.predict_proba(NEW).argmax(axis=1)).any()
