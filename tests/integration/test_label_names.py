"""Labels are matched by name wherever y goes, and by position only without names."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn import config_context
from sklearn.base import ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC, LinearSVC
from torch import nn

import skuncertain as sku
from skuncertain import TemperatureCalibratedClassifier as Temperature
from skuncertain import metrics
from skuncertain.calibration import MatrixScaling
from skuncertain.monitoring import Monitor
from tests import toys

RNG = np.random.default_rng(0)
X = RNG.normal(0, 3, (400, 3)).astype("float32")
NAMES = ["cat", "dog", "eel"]
Y = pd.DataFrame(X + RNG.logistic(size=X.shape) > 0, columns=NAMES).astype(int)
NET = sku.from_torch(nn.Identity(), task="multilabel", classes=NAMES)

READERS = {
    "from_torch": lambda y: NET.score(X, y),
    "MLPNet": lambda y: sku.MLPNet(max_epochs=3, random_state=0).fit(X, Y).score(X, y),
    "partial_fit": lambda y: (
        sku.MLPNet(max_epochs=1, random_state=0).fit(X, Y).partial_fit(X, y).score(X, Y)
    ),
    "scaling": lambda y: MatrixScaling().fit(X, Y).score(X, y),
    "its fit": lambda y: MatrixScaling(labels=NAMES).fit(X, y).coef_,
    "fit": lambda y: Temperature(NET).fit(X, y).calibrator_.temperature_,
    "score": lambda y: Temperature(NET).fit(X, Y).score(X, y),
    "refresh": lambda y: Temperature(NET).fit(X, Y).refresh(X, y).predict_proba(X),
    "scorer": lambda y: metrics.neg_ece_scorer(NET, X, y),
    "metric": lambda y: metrics.expected_calibration_error(y, expit(X), labels=NAMES),
    "aurc": lambda y: metrics.aurc(y, pd.DataFrame(X > 0, columns=NAMES), X[:, 0]),
    "monitor": lambda y: Monitor(NET).fit(X).update(X, y).history_["error"],
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_columns_in_any_order_and_spelling(read):
    other = Y[["eel", "cat", "dog"]].set_axis([" EEL", "Cat", "dog "], axis=1)
    expected = read(Y)
    for y in other, pl.from_pandas(other), Y.to_numpy(), pl.DataFrame(Y.to_numpy()):
        assert_allclose(read(y), expected)
    for names in ["cat", "dog", "fox"], ["a", "b", "c"]:
        with pytest.raises(ValueError, match="model's labels are"):
            read(Y.set_axis(names, axis=1))


def test_columns_that_are_named_by_number():
    net, y = (
        sku.from_torch(nn.Identity(), task="multilabel"),
        pd.DataFrame(Y.to_numpy()),
    )
    model = Temperature(net).fit(X, y)
    assert model.score(X, y[[2, 0, 1]]) == model.score(X, y)


@pytest.mark.parametrize(
    "fit",
    [
        lambda y: sku.MLPNet().fit(X[:, :2], y),
        lambda y: Temperature().fit(X[:, :2], y),
        lambda y: Temperature(sku.from_torch(nn.Identity(), task="multilabel")).fit(
            X[:, :2], y
        ),
        lambda y: MatrixScaling().fit(X[:, :2], y),
        lambda y: metrics.expected_calibration_error(y, expit(X[:, :2])),
    ],
)
def test_words_in_place_of_0_and_1_are_refused(fit):
    with pytest.raises(ValueError, match="needs 0 and 1"):
        fit(Y[["cat", "dog"]].replace({1: "Ja", 0: "Nein"}))


def test_too_few_labels_are_refused():
    with pytest.raises(ValueError, match="2 labels for 3"):
        metrics.expected_calibration_error(Y.to_numpy(), expit(X), labels=[0, 1])


def test_one_label_a_row_in_another_case():
    y = np.array(NAMES)[(X + RNG.gumbel(size=X.shape)).argmax(axis=1)]
    plain, loud = FrozenEstimator(LogisticRegression().fit(X, y)), np.char.upper(y)
    for inner in plain, sku.from_torch(nn.Identity(), classes=NAMES):
        model = sku.SelectiveClassifier(
            Temperature(inner), max_error=0.2, random_state=0
        )
        assert model.fit(X, loud).evidence_ == model.fit(X, y).evidence_
        for read in (
            model.score,
            lambda X, y, model=model: metrics.neg_ece_scorer(model, X, y),
            lambda X, y, model=model: metrics.neg_aurc_scorer(model, X, y),
            lambda X, y, model=model: Monitor(model).fit(X).update(X, y).history_,
        ):
            assert read(X, loud) == read(X, y)


@pytest.mark.parametrize("reads_first", [True, False])
def test_a_taggers_classes_always_name_its_columns(reads_first):
    logits = RNG.normal(0, 2, (300, 12, 3)).astype("float32")
    tags = np.array(["O", "B", "I"])[RNG.gumbel(logits).argmax(axis=-1)]
    net = sku.from_torch(nn.Identity(), classes=["O", "B", "I"])
    Temperature(sku.from_torch(nn.Identity(), classes=["O", "B", "I"])).fit(
        logits, tags
    )
    before = list(net.classes_) if reads_first else ["O", "B", "I"]
    proba = net.predict_proba(logits)
    assert list(net.classes_) == before
    assert metrics.expected_calibration_error(tags, proba, labels=before) < 0.03
    assert net.score(logits, tags) == pytest.approx(
        np.mean(net.predict(logits) == tags)
    )


@pytest.mark.parametrize("name", [n for n in metrics.__all__ if "calibration_" in n])
def test_a_metric_skips_the_ignored_label(name):
    proba = RNG.dirichlet(np.ones(3), (40, 6, 6))
    y, void = RNG.integers(3, size=(40, 6, 6)), RNG.random((40, 6, 6)) < 0.3
    metric, options = (
        getattr(metrics, name),
        {"random_state": 0} if "test" in name else {},
    )
    masks = np.where(void, 255, y).astype(np.uint8)
    found = metric(masks, proba, ignore_index=255, **options)
    assert found == metric(np.where(void, -100, y), proba, **options)
    flat = metric(masks.ravel(), proba.reshape(-1, 3), ignore_index=255, **options)
    assert flat == pytest.approx(metric(y[~void], proba[~void], **options))


def test_aurc_and_scorers_skip_the_ignored_label():
    logits, y = torch.randn(40, 3, 4, 4), RNG.integers(3, size=(40, 4, 4))
    net, marked = sku.from_torch(nn.Identity(), class_axis=1), np.where(y == 0, -100, y)
    said, doubt = np.where(y == 0, 1, y), np.arange(40)
    assert metrics.aurc(y, said, doubt, ignore_index=0) == 0
    found = metrics.make_ece_scorer(ignore_index=0)(net, logits, y)
    assert found == metrics.neg_ece_scorer(net, logits, marked)
    told = sku.from_torch(nn.Identity(), class_axis=1, ignore_index=0)
    assert found == metrics.neg_ece_scorer(told, logits, y)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_scores_are_logits_as_in_scikit_learn(n_classes):
    X, y = toys.blobs(600, n_classes)
    svm = FrozenEstimator(LinearSVC().fit(X[:300], y[:300]))
    theirs = CalibratedClassifierCV(svm, method="temperature").fit(X[300:], y[300:])
    ours = Temperature(svm).fit(X[300:], y[300:])
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-3)
    nested = sku.SelectiveClassifier(sku.MatrixCalibratedClassifier(SVC())).fit(X, y)
    assert nested.score(X, y) > 0.75
    with pytest.raises(TypeError, match="predict_proba"):
        sku.SelectiveClassifier(svm).fit(X, y)


def test_scores_of_pairs_are_refused():
    with pytest.raises(ValueError, match="'ovr'"):
        Temperature(SVC(decision_function_shape="ovo")).fit(*toys.blobs())


class Booster(ClassifierMixin):
    """Like CatBoost, it lists only the parameters that were set, and has two seeds."""

    def __init__(self, random_seed=None, random_state=None):
        given = {"random_seed": random_seed, "random_state": random_state}
        self._given = {
            name: value for name, value in given.items() if value is not None
        }

    def get_params(self, deep=True):
        return dict(self._given)

    def set_params(self, **params):
        self._given |= params
        return self

    def __sklearn_tags__(self):
        return LogisticRegression().__sklearn_tags__()

    def fit(self, X, y):
        (seed,) = self._given.values() or [0]
        self.classes_, self.weights_ = (
            np.unique(y),
            np.random.default_rng(+seed).random(3),
        )
        return self

    def predict_proba(self, X):
        return np.tile(self.weights_ / self.weights_.sum(), (len(X), 1))


@pytest.mark.parametrize("seed", [{}, {"random_state": 1}, {"random_seed": 1}])
def test_members_that_hide_their_seed_differ(seed):
    model = sku.DeepEnsembleClassifier(Booster(**seed), random_state=0).fit(
        *toys.blobs()
    )
    assert len({member.weights_[0] for member in model.estimators_}) == 5


@pytest.mark.parametrize("output", ["pandas", "polars"])
def test_choosing_rows_under_another_output_setting(output):
    X, y = toys.blobs()
    model = LogisticRegression().fit(X, y)
    expected = sku.select_to_label(model, X, 5, random_state=0)
    with config_context(transform_output=output):
        assert_allclose(sku.select_to_label(model, X, 5, random_state=0), expected)


def test_a_frame_of_scores_is_matched_by_name():
    rng, names = np.random.default_rng(0), ["cat", "dog", "eel"]
    logits = pd.DataFrame(rng.normal(0, 3, (400, 3)), columns=names)
    proba = np.exp(logits).div(np.exp(logits).sum(axis=1), axis=0)
    one = np.array(names)[rng.gumbel(logits).argmax(axis=1)]
    many = logits + rng.logistic(size=(400, 3)) > 0
    ece = sku.metrics.expected_calibration_error
    for true, scores in ((one, proba), (many, 1 / (1 + np.exp(-logits)))):
        expected = ece(np.asarray(true), scores.to_numpy())
        assert expected < 0.07
        assert ece(true, scores[names[::-1]]) == pytest.approx(expected)
        assert ece(true, scores[names[::-1]], labels=names) == pytest.approx(expected)
        with pytest.raises(ValueError, match="another order"):
            sku.calibration.TemperatureScaling().fit(logits[names[::-1]], true)
    net = sku.from_torch(nn.Identity(), task="multilabel", classes=names)
    nested = pd.concat({"y": many[names[::-1]]}, axis=1)
    assert net.score(logits.to_numpy(), nested) == net.score(logits.to_numpy(), many)
