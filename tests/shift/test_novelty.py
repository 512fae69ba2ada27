import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

from skuncertain import (
    DeepEnsembleClassifier,
    MCDropoutClassifier,
    MLPNet,
    NoveltyAwareClassifier,
    PriorShiftClassifier,
    SelectiveClassifier,
    TemperatureCalibratedClassifier,
    predict_frame,
)
from skuncertain.metrics import neg_aurc_scorer
from skuncertain.plot import UncertaintyDisplay
from skuncertain.shift._reference import Reference
from tests import toys

X, y = toys.blobs(600)
NEW = toys.blobs(300, seed=1)[0]
FAR = NEW + np.float32([0, 0, 0, 60])
NET = toys.net(max_epochs=2)


def screen(estimator, **options):
    options = {"false_alarm_rate": 0.05, "random_state": 0} | options
    return NoveltyAwareClassifier(estimator, **options)


def novelty(model, rows):
    return model.predict_uncertainty(rows, measure="novelty")


def test_the_distance_is_mahalanobis_to_the_nearest_mean():
    # Five equal rows are their own mean.
    known, labels = X.astype(float).repeat(5, axis=0), y.repeat(5)
    new = NEW.astype(float)
    length = np.linalg.norm(known, axis=1).mean()
    a, b = (
        np.hstack([z, length * z / np.linalg.norm(z, axis=1, keepdims=True)])
        for z in (known, new)
    )
    within = sum(np.cov(a[labels == k].T, bias=True) for k in range(3)) / 3
    within += 0.1 * within.trace() / 8 * np.eye(8)
    expected = cdist(b, a, "mahalanobis", VI=np.linalg.inv(within)).min(axis=1)
    assert_allclose(Reference.fit(known, labels).distance(new), expected, atol=1e-5)


def test_what_lies_outside_the_kept_directions_counts():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(500, 20)) @ rng.normal(size=(20, 400))
    reference = Reference.fit(rows[:400], np.zeros(400, int))
    off_plane = rows[400:] + 3 * rng.normal(size=(100, 400))
    assert (
        reference.distance(off_plane).min() > 2 * reference.distance(rows[400:]).max()
    )


@pytest.mark.slow
@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("has_ties", [False, True])
def test_false_alarms_keep_their_rate(is_frozen, has_ties):
    """With 30 held-out rows, 10% gives the third highest, which flags 3 in 31."""

    def draw(n_rows, seed):
        rows, labels = toys.blobs(n_rows, seed=seed)
        return rows.round() if has_ties else rows, labels

    inner = FrozenEstimator(GaussianNB().fit(X, y)) if is_frozen else GaussianNB()
    rates = []
    for seed in range(150):
        model = screen(inner, false_alarm_rate=0.1, cv=0.25, random_state=seed)
        rates.append(
            1 - model.fit(*draw(120, seed)).is_familiar(draw(200, 999 + seed)[0]).mean()
        )
    error = np.std(rates) / len(rates) ** 0.5
    assert (
        (0.04 if has_ties else 3 / 31 - 3 * error) < np.mean(rates) < 3 / 31 + 3 * error
    )


def test_false_alarms_of_a_net_that_overfits():
    rates = []
    for seed in range(12):
        model = screen(
            toys.net(lr=0.2), false_alarm_rate=0.2, cv=0.7, random_state=seed
        )
        rates.append(
            1 - model.fit(*toys.blobs(150, seed=seed + 2)).is_familiar(X).mean()
        )
    assert np.mean(rates) == pytest.approx(0.2, abs=0.04)


def test_too_few_rows_still_flag_and_say_at_what_rate():
    model = NoveltyAwareClassifier(GaussianNB(), false_alarm_rate=0.03)
    with pytest.warns(UserWarning, match="takes 33 .* are 10, so about 9.1% of"):
        assert not model.fit(X[:100], y[:100]).is_familiar(FAR).any()
    assert model.threshold_ == pytest.approx(model.held_out_novelty_.max(), rel=0.01)
    model.fit(X[:330], y[:330])  # 33 rows, and so no warning


@pytest.mark.parametrize(
    "inner",
    [
        NET,
        make_pipeline(StandardScaler(), NET),
        GridSearchCV(NET, {}, cv=2),
        TemperatureCalibratedClassifier(MCDropoutClassifier(NET, n_passes=3)),
        PriorShiftClassifier(DeepEnsembleClassifier(NET, n_estimators=2)),
        HistGradientBoostingClassifier(max_iter=5),
    ],
)
@pytest.mark.filterwarnings("ignore:The class .* has a mean probability")
def test_it_flags_far_rows_through_any_layers(inner):
    model = screen(inner).fit(X, y)
    frame = predict_frame(model, np.vstack([NEW, FAR]))
    assert list(frame)[-2:] == ["novelty", "familiar"]
    assert frame["familiar"][:300].mean() > 0.85
    assert not frame["familiar"][300:].any()
    assert_allclose(
        model.predict_proba(NEW), model.estimator_.predict_proba(NEW), 0, 1e-6
    )
    for rows in ([5], [9, 200, 2]):
        assert_allclose(novelty(model, NEW[rows]), frame["novelty"][rows], atol=1e-4)
    assert_array_equal(
        novelty(pickle.loads(pickle.dumps(model)), NEW), novelty(model, NEW)
    )


def test_features_come_from_the_predictions_own_pass():
    module, seen = toys.Dense(), []
    module.register_forward_pre_hook(lambda layer, args: seen.append(len(args[0])))
    model = screen(toys.frozen(module)).fit(X)
    seen.clear()
    predict_frame(model, NEW)
    assert sum(seen) == len(NEW)


def test_the_model_does_not_grow_with_the_rows():
    def size(n_rows):
        model = screen(GaussianNB(), cv=0.5).fit(*toys.blobs(n_rows))
        return len(pickle.dumps(model))

    assert size(60_000) == pytest.approx(size(20_000), abs=20)


def with_layers(function):
    torch.manual_seed(0)
    layers = {"head": nn.Linear(8, 3), "body": nn.Linear(4, 8), "aux": nn.Linear(3, 2)}
    return toys.frozen(toys.Forward(function, **layers))


def steps(m, x):
    return m.body(torch.stack([0 * x, x, x.flip(1)], 1)).tanh()


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: (z := m.head(m.body(x).tanh()), m.aux(z)),
        lambda m, x: m.head(input=m.body(x).tanh()).log_softmax(1),
        lambda m, x: m.head(steps(m, x))[:, 1],
        lambda m, x: m.head(steps(m, x).transpose(0, 1))[1],
    ],
)
def test_it_finds_the_last_linear_layer_and_its_position(function):
    expected = screen(with_layers(lambda m, x: m.head(m.body(x).tanh()))).fit(X, y)
    model = screen(with_layers(function)).fit(X, y)
    assert model.layer_ == "head"
    assert_allclose(novelty(model, NEW), novelty(expected, NEW), atol=1e-3)


def test_a_convolution_can_be_the_last_layer():
    layers = (
        nn.Unflatten(1, (1, 4)),
        nn.Conv1d(1, 8, 3),
        nn.Conv1d(8, 3, 2),
        nn.Flatten(),
    )
    model = screen(toys.frozen(nn.Sequential(*layers))).fit(X)
    assert model.layer_ == "2"
    assert not model.is_familiar(FAR).any()


def test_another_layer():
    model = screen(toys.frozen(toys.Dense()), layer="first").fit(X, y)
    head = toys.frozen(nn.Linear(4, 3))
    assert_allclose(novelty(model, NEW), novelty(screen(head).fit(X, y), NEW))


def test_a_net_without_layers_is_measured_on_its_output():
    with pytest.warns(UserWarning, match="measured on its output"):
        model = screen(toys.frozen(toys.Forward(lambda m, x: x[:, 1:]))).fit(X, y)
    assert not model.is_familiar(FAR).any()


@pytest.mark.parametrize(
    ("estimator", "options", "message"),
    [
        (NET, {"layer": "last"}, "named_modules.*second"),
        (NET, {"layer": -1}, "name"),
        (GaussianNB(), {"layer": "first"}, "whose table is measured"),
        (NET, {"cv": 5}, "cv must be a float"),
        (NET, {"false_alarm_rate": 1}, "false_alarm_rate"),
        (SelectiveClassifier(), {}, "outermost"),
        (
            with_layers(lambda m, x: x[:, :3] + 0 * m.body(x)[:, :3]),
            {"layer": "aux"},
            "not called",
        ),
    ],
)
def test_refusals(estimator, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        screen(estimator, **options).fit(X, y)


def test_an_ensemble_of_screens_is_refused():
    with pytest.raises(TypeError, match=r"novelty and familiar.*outside"):
        DeepEnsembleClassifier(screen(NET)).fit(X, y)


@pytest.mark.parametrize("hold", [pd.DataFrame, pl.DataFrame])
def test_a_table_with_strings_and_gaps(hold):
    def table(rows, **changes):
        gaps = [None if v > 1 else float(v) for v in rows[:, 1]]
        words = np.where(rows[:, 0] > 0, "a", "b").tolist()
        return hold({"x": rows[:, 0] * 1e6, "gaps": gaps, "word": words} | changes)

    model = screen(DummyClassifier()).fit(table(X), y)
    assert model.is_familiar(table(NEW)).mean() > 0.85
    for changes in (
        {"word": ["c"] * 300},
        {"x": np.full(300, np.nan)},
        {"gaps": FAR[:, 3]},
    ):
        assert not model.is_familiar(table(NEW, **changes)).any()


def test_a_wide_sparse_table():
    def words(n_rows, first, seed):
        rows = sparse.random(n_rows, 300, 0.05, "csr", random_state=seed)
        rows.resize(n_rows, 5000)
        return rows[:, np.roll(np.arange(5000), first)]

    model = screen(LogisticRegression()).fit(words(600, 0, 0), y)
    assert model.is_familiar(words(200, 0, 1)).mean() > 0.85
    assert model.is_familiar(words(200, 1000, 1)).mean() < 0.5


def test_review_never_accepts_an_unfamiliar_row_and_keeps_its_budget():
    rows, labels = toys.blobs(12_000)
    inner = screen(GaussianNB(), false_alarm_rate=0.1)
    model = SelectiveClassifier(inner, review_fraction=0.2, cv=0.5, random_state=0)
    frame = predict_frame(
        model.fit(rows[:6000], labels[:6000]), rows[6000:], measure="review"
    )
    assert 1 - frame["accepted"].mean() == pytest.approx(0.2, abs=0.025)
    assert_array_equal(frame["accepted"], frame["uncertainty"] <= model.threshold_)
    assert_array_equal(np.isinf(frame["uncertainty"]), ~frame["familiar"])
    assert -0.2 < neg_aurc_scorer(model, rows[6000:], labels[6000:]) < 0
    display = UncertaintyDisplay.from_estimator(model, rows[:500], labels[:500])
    assert display.right_.get_data().values.sum() == display.correct.sum()
    with pytest.warns(UserWarning, match="Many rows are unfamiliar"):
        model.set_params(review_fraction=0.01).fit(rows[:3000], labels[:3000])
    assert_array_equal(model.accept(NEW), model.estimator_.is_familiar(NEW))


def test_the_promise_holds_among_familiar_rows():
    rows, labels = toys.blobs(6000, seed=5)
    inner = screen(GaussianNB(), false_alarm_rate=0.3).fit(X, y)
    frame, broken, shares = predict_frame(inner, rows), 0, []
    wrong = (frame["prediction"] != labels).to_numpy()
    for seed in range(100):
        draw = np.random.RandomState(seed).randint(6000, size=1000)
        model = SelectiveClassifier(
            FrozenEstimator(inner), max_error=0.1, random_state=seed
        )
        threshold = model.fit(rows[draw], labels[draw]).threshold_
        accepted = (frame["familiar"] & (frame["uncertainty"] <= threshold)).to_numpy()
        broken += wrong[accepted].mean() > 0.1
        shares.append(accepted.mean())
    assert broken <= 15
    assert np.mean(shares) > 0.3


@pytest.mark.slow
def test_garbage_is_not_accepted_on_the_credit_table(load):
    table = load("credit_default").sample(6000, random_state=0)
    labels = table.pop("target")
    inner = NoveltyAwareClassifier(MLPNet(max_epochs=10))
    model = SelectiveClassifier(inner, random_state=0).fit(table[:5000], labels[:5000])
    rows = table[5000:]
    cents = {name: rows[name] * 100 for name in rows if "AMT" in name or "BAL" in name}
    assert model.accept(rows).mean() > 0.72
    for garbage in (rows.assign(AGE=999), rows.assign(**cents), 0 * rows - 9999):
        assert model.accept(garbage).mean() <= 0.01


def test_a_table_is_read_by_name_and_a_gap_changes_no_other_row():
    def table(rows):
        return pd.DataFrame(
            {"x": rows[:, 0], "code": pd.Categorical(1 * (rows[:, 1] > 0))}
        )

    model, new = screen(DummyClassifier()).fit(table(X), y), table(NEW)
    expected = novelty(model, new)
    new.loc[0, "code"] = np.nan
    assert_allclose(novelty(model, new[["code", "x"]])[1:], expected[1:])


def test_the_rate_holds_for_new_groups():
    def draw(seed, n_groups):
        rng = np.random.default_rng(seed)
        centres = rng.normal(size=(n_groups, 4)).repeat(10, axis=0)
        return centres + 0.05 * rng.normal(size=centres.shape)

    groups, rates = np.arange(600) // 10, []
    model = screen(GaussianNB(), false_alarm_rate=0.1, cv=0.2)
    for seed in range(40):
        model.fit(draw(seed, 60), y, groups=groups)
        rates.append(1 - model.is_familiar(draw(99 + seed, 50)).mean())
    assert 0.04 < np.mean(rates) < 0.11
    with pytest.warns(UserWarning, match="takes 99 held-out groups"):
        model.set_params(false_alarm_rate=0.01).fit(X, y, groups=groups)
