"""Each promise, by simulation on a population whose rates are known."""

import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from scipy.stats import binom
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from skuncertain import SelectiveClassifier, predict_frame
from tests import toys


def population(n_classes, n_rows):
    """Return logits with a last column for the subgroup, and the true probabilities.

    In subgroup 1 the model is overconfident.
    """
    rng = np.random.default_rng(0)
    logits = 3 * rng.normal(size=(n_rows, n_classes)) + np.eye(n_classes)[0]
    subgroup = rng.random(n_rows) < 0.4
    truth = softmax(logits / (1 + 0.7 * subgroup[:, None]), axis=1)
    return np.column_stack([logits, subgroup]), truth


class FirstColumns(toys.Softmax):
    def fit(self, X, y=None):
        return super().fit(X[:, :-1])

    def predict_proba(self, X):
        return super().predict_proba(X[:, :-1])


def draw(X, truth, n_rows, seed):
    rng = np.random.default_rng(seed)
    rows = rng.integers(len(X), size=n_rows)
    return X[rows], (rng.random((n_rows, 1)) > truth[rows].cumsum(axis=1)).sum(axis=1)


def review(X, **options):
    return SelectiveClassifier(FrozenEstimator(FirstColumns().fit(X)), **options)


def excess(options, truth, predicted, accepted):
    """Return by how much the worst promise is broken, on the population."""
    wrong = 1 - truth[np.arange(len(truth)), predicted]
    errors, worst = options.get("max_error", {}), -1
    for label, limit in (
        errors.items() if isinstance(errors, dict) else [(None, errors)]
    ):
        rows = accepted if label is None else accepted & (predicted == label)
        worst = max(worst, wrong[rows].sum() / max(rows.sum(), 1) - limit)
    for label, limit in options.get("max_miss", {}).items():
        missed = truth[accepted & (predicted != label), label].sum()
        worst = max(worst, missed / truth[:, label].sum() - limit)
    return worst


COSTS = {(1, 0): 5}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n_classes", "options", "least_share"),
    [
        (2, {"max_error": {0: 0.05}}, 0.7),
        (2, {"max_miss": {1: 0.05}}, 0.75),
        (2, {"max_miss": {0: 0.05, 1: 0.03}}, 0.6),
        (2, {"max_error": 0.06, "max_miss": {1: 0.04}}, 0.5),
        (2, {"max_error": {1: 0.2}, "max_miss": {1: 0.02}, "costs": COSTS}, 0.6),
        (2, {"max_error": 0.08, "by": 2}, 0.65),
        (3, {"max_error": {0: 0.1, 2: 0.15}, "max_miss": {1: 0.1}}, 0.55),
        (3, {"max_miss": {1: 0.1}, "by": 3, "costs": COSTS}, 0.8),
    ],
)
@pytest.mark.filterwarnings("ignore:No threshold")
def test_promises_hold_together_and_accept_rows(n_classes, options, least_share):
    X, truth = population(n_classes, 5000)
    model = review(X, confidence_level=0.8, **options)
    parts = [X[:, -1] == g for g in (0, 1)] if "by" in options else [slice(None)]
    broken, shares = 0, []
    for seed in range(80):
        model.set_params(random_state=seed).fit(*draw(X, truth, 2000, seed))
        predicted, accepted = model.predict(X), model.accept(X)
        broken += (
            max(excess(options, truth[p], predicted[p], accepted[p]) for p in parts) > 0
        )
        shares.append(accepted.mean())
    assert broken <= binom.ppf(0.99, 80, 0.2)
    assert np.mean(shares) > least_share


def test_a_miss_is_promised_no_more_safely_than_asked():
    X, truth = population(2, 5000)
    options = {"max_miss": {1: 0.05}}
    model, broken = review(X, confidence_level=0.7, **options), 0
    for seed in range(150):
        model.fit(*draw(X, truth, 3000, seed))
        broken += excess(options, truth, model.predict(X), model.accept(X)) > 0
    assert 25 < broken < 60


@pytest.mark.filterwarnings("ignore:No threshold")
def test_noisy_labels_rarely_leave_nothing():
    """Even the surest rows err 5% of the time, and 12% is promised."""
    rng = np.random.default_rng(0)
    chance = 0.05 + 0.15 * rng.random(5000) + 0.3 * rng.random(5000) ** 6
    truth = np.column_stack([1 - chance, chance])
    X = np.column_stack([np.log(truth), 0 * chance])
    empty = broken = 0
    for seed in range(300):
        model = review(X, max_error=0.12, random_state=seed)
        accepted = chance <= model.fit(*draw(X, truth, 1000, seed)).threshold_
        empty += not accepted.any()
        broken += chance[accepted].sum() > 0.12 * accepted.sum()
    assert broken <= binom.ppf(0.99, 300, 0.1)
    assert empty < 90


X, TRUTH = population(2, 4000)
ROWS, LABELS = draw(X, TRUTH, 3000, 0)


@pytest.mark.parametrize(
    "costs",
    [COSTS, [[0, 1], [5, 0]], pd.DataFrame([[0, 5], [1, 0]], [1, 0], [1, 0])],
)
def test_costs_decide_and_rank(costs):
    model = review(X, costs=costs).fit(ROWS, LABELS)
    proba, frame = model.predict_proba(X), predict_frame(model, X, measure="review")
    assert_array_equal(model.predict(X), proba[:, 1] > 1 / 6)
    assert_array_equal(frame["prediction"], model.predict(X))
    assert_allclose(frame["uncertainty"], np.minimum(5 * proba[:, 1], proba[:, 0]))
    assert_array_equal(frame["accepted"], frame["uncertainty"] <= model.threshold_)
    assert frame["accepted"].mean() == pytest.approx(0.8, abs=0.03)


def test_a_threshold_acts_as_costs_would():
    inner = FixedThresholdClassifier(GaussianNB(), threshold=0.2).fit(ROWS, LABELS)
    model = SelectiveClassifier(FrozenEstimator(inner), costs=[[0, 0.2], [0.8, 0]])
    assert_array_equal(model.fit(ROWS, LABELS).predict(X), inner.predict(X))
    plain = SelectiveClassifier(FrozenEstimator(inner)).fit(ROWS, LABELS)
    pd.testing.assert_frame_equal(
        *(predict_frame(m, X, measure="review") for m in (plain, model))
    )
    outer = FixedThresholdClassifier(review(X, max_miss={1: 0.1})).fit(ROWS, LABELS)
    with pytest.raises(TypeError, match="Give it `costs`"):
        predict_frame(outer, X)


def test_an_unconstrained_prediction_is_accepted():
    model = review(X, max_error={0: 0.05}).fit(ROWS, LABELS)
    assert model.threshold_[0] < 0.5 < model.threshold_[1]
    assert model.accept(X)[model.predict(X) == 1].all()


def test_the_evidence_can_be_counted_again():
    model = review(X, max_error={0: 0.1}, max_miss={1: 0.1}, by=2).fit(ROWS, LABELS)
    evidence = pd.DataFrame(model.evidence_).set_index(["subgroup", "promise"])
    assert len(evidence) == 4
    for subgroup in (0, 1):
        rows = ROWS[:, 2] == subgroup
        approved = rows & model.accept(ROWS) & (model.predict(ROWS) == 0)
        bad, limit = np.sum(approved & (LABELS == 1)), model.threshold_[subgroup][0]
        found = evidence.loc[subgroup].to_dict("split")["data"]
        assert found == [
            [1, 0.1, np.sum(rows & (LABELS == 1)), bad, limit],
            [0, 0.1, approved.sum(), bad, limit],
        ]


@pytest.mark.parametrize("hold", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("by", ["region", lambda frame: frame["region"]])
def test_a_budget_within_named_subgroups(hold, by):
    def table(rows, names=("north", None)):
        region = [names[int(g)] for g in rows[:, 2]]
        return hold(
            {"z": (rows[:, 1] - rows[:, 0]) / (1 + 3 * rows[:, 2]), "region": region}
        )

    inner = make_pipeline(FunctionTransformer(lambda f: f[["z"]]), GaussianNB())
    model = SelectiveClassifier(inner, by=by, cv=0.5, random_state=0)
    accepted = model.fit(table(ROWS), LABELS).accept(table(X))
    assert set(model.threshold_) == {"north", None}
    for subgroup in (0, 1):
        assert accepted[X[:, 2] == subgroup].mean() == pytest.approx(0.8, abs=0.05)
    assert_array_equal(
        model.accept(table(X, ("north", "new"))), accepted & (X[:, 2] == 0)
    )


@pytest.mark.parametrize(
    "options",
    [{"review_fraction": 0.1}, {"max_error": 0.05}, {"max_miss": {0: 0.05, 1: 0.05}}],
)
def test_a_small_subgroup_accepts_nothing_and_the_advice_is_enough(options):
    def fit(n_rows):
        sure = np.tile([[0, 9, 7], [9, 0, 7]], (n_rows, 1))[:n_rows].astype(float)
        sure[:, :2] *= np.random.default_rng(0).uniform(0.5, 1, (n_rows, 1))
        rows, labels = (
            np.vstack([ROWS, sure]),
            np.append(LABELS, sure[:, :2].argmax(axis=1)),
        )
        rows[: len(ROWS), 2] = 0
        return review(X, by=2, random_state=0, **options).fit(rows, labels).accept(sure)

    with pytest.warns(
        UserWarning, match="subgroup 7.0, so no row is accepted"
    ) as caught:
        assert not fit(5).any()
    needed = int(re.search(r"about (\d+)", str(caught[0].message))[1])
    assert fit(needed * (2 if "max_miss" in options else 1)).mean() >= 0.8


class Untrainable(GaussianNB):
    def fit(self, X, y):
        raise AssertionError("the terms were not checked first")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_error": {2: 0.1}}, "max_error names the label 2"),
        ({"max_miss": {"9": 0.1}}, "max_miss names the label '9'"),
        ({"max_miss": {1: 5}}, r"max_miss\[1\] must be between"),
        ({"max_error": {}}, "empty"),
        ({"costs": {(0, 2): 1}}, "costs names the label 2"),
        ({"costs": {1: 5}}, "true label, predicted label"),
        ({"costs": np.ones((3, 3))}, "2 x 2"),
        ({"costs": [[0, np.nan], [1, 0]]}, "finite"),
        ({"costs": np.eye(2)}, "no error cheaper"),
        ({"by": "age"}, "not a column of X"),
        ({"by": 0}, "put.* it in bands"),
        ({"by": lambda X: X}, "one subgroup a row"),
        ({"by": lambda X: X[:, 0] > np.median(X[:, 0])}, "when it is alone"),
    ],
)
def test_bad_terms_are_refused_before_training(options, message):
    with pytest.raises(ValueError, match=message):
        SelectiveClassifier(Untrainable(), **options).fit(ROWS, LABELS)


def test_string_labels_and_cloning():
    options = {"costs": {("bad", "good"): 5}, "max_miss": {"bad": 0.1}}
    names = np.array(["good", "bad"])[LABELS]
    model = clone(SelectiveClassifier(GaussianNB(), random_state=0, **options))
    reference = clone(model).set_params(costs=COSTS, max_miss={1: 0.1})
    assert_array_equal(
        model.fit(ROWS, names).accept(X), reference.fit(ROWS, LABELS).accept(X)
    )
