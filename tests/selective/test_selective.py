import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy.stats import binom
from sklearn.frozen import FrozenEstimator
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skuncertain import (
    DeepEnsembleClassifier,
    MCDropoutClassifier,
    SelectiveClassifier,
    TemperatureCalibratedClassifier,
    predict_frame,
)
from skuncertain._arrays.evidence import Evidence
from skuncertain.metrics import aurc, neg_aurc_scorer
from skuncertain.selective._thresholds import _fall_back, threshold_for_errors
from tests import toys

X, y = toys.blobs(600)
RNG = np.random.RandomState


def as_given(logits):
    return FrozenEstimator(toys.Softmax().fit(logits))


def test_promise_holds_on_real_logits_and_accepts_most_rows(load):
    data = load("cifar10_densenet40_ce")
    logits, labels = data["logits_test"], data["y_test"]
    calibrated = TemperatureCalibratedClassifier(as_given(logits))
    calibrated.fit(data["logits_val"], data["y_val"])
    wrong = calibrated.predict(logits) != labels
    uncertainty = calibrated.predict_uncertainty(logits)
    shares, broken = [], 0
    for seed in range(300):  # the 10,000 rows are the population
        rows = RNG(seed).randint(len(labels), size=1000)
        model = SelectiveClassifier(
            FrozenEstimator(calibrated), max_error=0.02, random_state=seed
        )
        accepted = uncertainty <= model.fit(logits[rows], labels[rows]).threshold_
        shares.append(accepted.mean())
        broken += wrong[accepted].sum() > 0.02 * accepted.sum()
    assert broken <= 30
    assert np.mean(shares) > 0.76


# The chance of an error as a function of the uncertainty. The limit is 0.05.
RISKS = {
    "just above": lambda u: 0.0501 + 0 * u,
    "bump": lambda u: np.where(u < 0.2, 0, np.where(u < 0.3, 0.151, 0.0501)),
    "wave": lambda u: 0.05 + 0.04 * np.cos(20 * u),
    "rising": lambda u: 0.3 * u,
}
# The least share to accept on average, by risk and number of distinct uncertainties.
# Elsewhere no threshold errs clearly less than the limit, so none need be found.
SHARES = {
    ("bump", 3): 0.95,
    ("bump", 1000): 0.22,  # an oracle accepts 0.30
    ("wave", 1): 0.95,
    ("wave", 3): 0.95,
    ("rising", 1000): 0.09,  # an oracle accepts 0.33
}


@pytest.mark.slow
@pytest.mark.parametrize("n_values", [1, 3, 1000])
@pytest.mark.parametrize("risk", RISKS)
def test_promise_holds_with_ties_and_any_shape_of_risk(risk, n_values):
    values, chance = (np.arange(n_values) + 0.5) / n_values, RISKS[risk]
    rng, broken, shares = RNG(0), 0, []
    for _ in range(600):
        uncertainty = rng.choice(values, 1000)
        wrong = rng.random_sample(1000) < chance(uncertainty)
        accepted = values[
            values
            <= threshold_for_errors(
                uncertainty, wrong, Evidence.of(1000), 0.05, 0.2, rng
            )
        ]
        broken += chance(accepted).sum() > 0.05 * len(accepted)
        shares.append(len(accepted) / n_values)
    assert broken <= binom.ppf(0.99, 600, 0.2)
    assert np.mean(shares) >= SHARES.get((risk, n_values), 0)


def test_a_run_that_reaches_the_next_start_hands_on_its_level():
    pvalues = np.array([0, 0.01, 0.01, 0.02, 0.03, 0, 0.02, 0])
    assert list(np.flatnonzero(_fall_back(pvalues, [1, 3, 6], 0.01))) == [1, 2, 3]


def test_rounding_cannot_carry_a_tie_over_the_threshold():
    uncertainty = np.repeat([0.1, 0.2], 500) * (1 + 1e-7 * RNG(0).rand(1000))
    wrong = (np.arange(1000) >= 500) & (np.arange(1000) % 2 == 0)
    assert (
        0.11
        < threshold_for_errors(uncertainty, wrong, Evidence.of(1000), 0.05, 0.1, RNG(0))
        < 0.19
    )


def test_the_advised_number_of_rows_is_enough():
    def fit(n_rows):
        logits = np.column_stack([np.zeros(n_rows), RNG(0).uniform(1, 9, n_rows)])
        model = SelectiveClassifier(as_given(logits), max_error=0.01, random_state=0)
        return model.fit(logits, np.ones(n_rows, int)).accept(logits)

    with pytest.warns(UserWarning, match="no row is accepted") as caught:
        assert not fit(100).any()
    assert fit(int(re.search(r"about (\d+)", str(caught[0].message))[1])).all()


def test_a_hopeless_promise_accepts_nothing_and_still_predicts():
    with pytest.warns(UserWarning, match="raise max_error"):
        model = SelectiveClassifier(toys.net(), max_error=0.001).fit(X, y)
    assert not model.accept(X).any()
    assert model.score(X, y) > 0.7


@pytest.mark.parametrize("fraction", [0.05, 0.2, 0.9])
def test_budget(fraction):
    rows, labels = toys.blobs(8000)
    model = SelectiveClassifier(
        toys.net(max_epochs=1), review_fraction=fraction, cv=0.5
    )
    accepted = model.fit(rows[:4000], labels[:4000]).accept(rows[4000:])
    assert 1 - accepted.mean() == pytest.approx(fraction, abs=0.03)


def test_ties_that_defeat_a_budget_give_a_warning():
    logits = np.repeat([[0, 5.0], [0, 1.0]], [65, 35], axis=0)
    with pytest.warns(UserWarning, match="35%"):
        model = SelectiveClassifier(as_given(logits)).fit(logits, [1] * 100)
    assert model.accept(logits).sum() == 65


class Spy(toys.Softmax):
    def fit(self, X, y):
        self.seen_ = set(X[:, 0])
        self.asked_ = set()
        return super().fit(X)

    def predict_proba(self, X):
        self.asked_ |= set(X[:, 0])
        return super().predict_proba(X)


@pytest.mark.parametrize("groups", [None, np.arange(600) // 10])
def test_threshold_rows_are_new_to_the_model(groups):
    spy = SelectiveClassifier(Spy()).fit(X[:, :3], y, groups=groups).estimator_
    assert (len(spy.seen_), len(spy.asked_)) == (480, 120)
    assert not spy.seen_ & spy.asked_
    if groups is not None:
        assert len(set(groups[np.isin(X[:, 0], list(spy.asked_))])) == 12


@pytest.mark.parametrize("measure", ["least_confidence", "mutual_information"])
def test_whole_stack_in_a_pipeline(measure):
    frame = pd.DataFrame(X, index=np.arange(600)[::-1])
    inner = TemperatureCalibratedClassifier(MCDropoutClassifier(toys.net()))
    model = SelectiveClassifier(inner, measure=measure, max_error=0.3)
    pipeline = make_pipeline(StandardScaler(), model).fit(frame, y)
    result, rows = predict_frame(pipeline, frame), pipeline[0].transform(frame)
    uncertainty = model.predict_uncertainty(rows, measure=measure)
    assert_array_equal(result["accepted"], model.accept(rows))
    assert_array_equal(result["accepted"], uncertainty <= model.threshold_)
    assert neg_aurc_scorer(pipeline, frame, y) == -aurc(
        y, model.predict(rows), uncertainty
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cv": 5}, "cv must be a float"),
        ({"review_fraction": 20}, "review_fraction"),
        ({"max_error": 0}, "max_error"),
        ({"confidence_level": 1}, "confidence_level"),
        ({"measure": "variance"}, "MCDropoutClassifier"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        SelectiveClassifier(**options).fit(X, y)


@pytest.mark.parametrize(
    "wrap", [TemperatureCalibratedClassifier, DeepEnsembleClassifier]
)
def test_it_must_be_outermost(wrap):
    with pytest.raises(TypeError, match="outermost"):
        wrap(SelectiveClassifier()).fit(X, y)


def test_a_promise_counts_a_group_once_and_no_row_of_weight_0():
    def count(**metadata):
        model = SelectiveClassifier(as_given(X[:, :3]), max_error=0.9)
        return model.fit(X[:, :3], y, **metadata).evidence_["rows"][0]

    assert count() == 600
    assert count(groups=np.arange(600) // 2) == 300
    assert count(sample_weight=np.arange(600) < 400) == 400
    assert count(sample_weight=np.full(600, 500)) == 600
    assert count(sample_weight=1 + y) == np.sum(1 + y) / 3


@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_promise_counts_classes_that_the_model_never_saw():
    rows, labels = toys.blobs(1500)
    rows = rows + 9 * np.eye(4)[labels]  # easy, but for the rows of one-off classes
    labels[::12] = 3 + np.arange(125)
    model = SelectiveClassifier(GaussianNB(), max_error=0.02, cv=0.5, random_state=0)
    with pytest.warns(UserWarning, match="no row is accepted"):
        assert not model.fit(rows, labels).accept(rows).any()
    known = FrozenEstimator(GaussianNB().fit(rows[labels < 3], labels[labels < 3]))
    with pytest.warns(UserWarning, match=r"count as errors|no row is accepted"):
        model.set_params(estimator=known).fit(rows, labels)
    assert not model.accept(rows).any()
