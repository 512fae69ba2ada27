"""The monitor on labels from review and an audit, and on groups."""

import pickle
from copy import deepcopy
from datetime import date

import joblib
import numpy as np
import pandas as pd
import pytest
from scipy.stats import binom
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.linear_model import SGDClassifier
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline

from skuncertain import MLPNet, PriorShiftClassifier, SelectiveClassifier
from skuncertain.exceptions import DataWarning
from skuncertain.monitoring import Monitor, _monitor
from skuncertain.monitoring._deliveries import GroupSizes
from tests import toys
from tests.clinic import audited, draw, stated, true_rates

RNG = np.random.default_rng
MODEL = SelectiveClassifier(
    stated(), max_error=0.05, max_miss={True: 0.05}, random_state=0
).fit(*draw(RNG(0), 20_000, centre=-3)[:2])
RATES = {
    "error": "error",
    "max_error": "max_error=0.05",
    "max_miss": "max_miss={True: 0.05}",
}

pytestmark = pytest.mark.filterwarnings("ignore:The monitor cannot know")


def start(rng, n_rows=3000):
    return Monitor(MODEL, columns=[]).fit(*draw(rng, n_rows, centre=-3)[:2])


def at_once(monitor, X, y, groups=None):
    monitor.update(X, y, groups=groups)


def later(*order):
    """Give the rows, and then the labels of the reviewed (0) or accepted (1) ones."""

    def deliver(monitor, X, y, groups=None):
        period, accepted = len(monitor.history_["period"]), MODEL.accept(X)
        monitor.update(X, period=period, groups=groups)
        for strata in order:
            if (rows := np.isin(accepted, strata) & ~np.isnan(y)).any():
                part = None if groups is None else groups[rows]
                monitor.update(X[rows], y[rows], period=period, groups=part)

    return deliver


def cumulative(monitor, X, y, groups=None):
    period = len(monitor.history_["period"])
    for known in (0.3, 0.7, 0.7, 1):
        part = np.where(np.arange(len(y)) < known * len(y), y, np.nan)
        monitor.update(X, part, period=period, groups=groups)


WAYS = [at_once, later((0, 1)), later(0, 1), later(1, 0, 0, 1), cumulative]


@pytest.mark.parametrize("deliver", WAYS[1:])
@pytest.mark.parametrize("has_groups", [False, True])
def test_each_way_to_deliver_labels_gives_one_history(deliver, has_groups):
    rng = RNG(0)
    X, y, groups = draw(rng, rng.integers(1, 12, 1000), 0.5, centre=-3)
    y, groups = audited(rng, MODEL, X, y), groups if has_groups else None
    monitor = start(rng)
    expected = deepcopy(monitor).update(X, y, groups=groups).history_
    deliver(monitor, X, y, groups)
    assert expected["n_labelled"] == [np.isfinite(y).sum()]
    assert monitor.history_ == {k: pytest.approx(v) for k, v in expected.items()}


@pytest.mark.parametrize("n_groups", [None, 600])
def test_the_rates_have_no_bias(n_groups):
    rng, monitor = RNG(0), start(RNG(1))
    for _ in range(300):
        sizes = 2000 if n_groups is None else rng.integers(1, 8, n_groups)
        X, y, groups = draw(rng, sizes, 0.5, shift=1.5, centre=-3)
        monitor.update(
            X, audited(rng, MODEL, X, y), groups=groups if n_groups else None
        )
    truth = true_rates(MODEL, shift=1.5, centre=-3)
    for name, column in RATES.items():
        found = np.array(monitor.history_[column])
        assert abs(found.mean() - truth[name]) < 3 * found.std() / 300**0.5


def test_each_group_counts_equally():
    X, y, _ = draw(RNG(0), 500, centre=-3)
    rows = np.arange(500).repeat(1 + 6 * (MODEL.predict(X) != y))
    expected = start(RNG(1)).update(X, y).history_
    found = start(RNG(1)).update(X[rows], y[rows], groups=rows).history_
    for name in [*RATES.values(), "log_loss", "accepted", "expected_error"]:
        assert found[name] == pytest.approx(expected[name])


@pytest.mark.parametrize("deliver", WAYS)
def test_no_false_alarm_and_then_a_true_one(deliver):
    rng, monitor = RNG(0), start(RNG(1))
    for shift in [0] * 12 + [2.5] * 6:
        X, y, _ = draw(rng, 3000, shift=shift, centre=-3)
        deliver(monitor, X, audited(rng, MODEL, X, y))
    assert min(alarm.period for alarm in monitor.alarms_) >= 12
    assert {alarm.subject for alarm in monitor.alarms_} == {
        None,
        *[*RATES.values()][1:],
    }


def test_rows_that_come_one_at_a_time_raise_no_false_alarm():
    rng, monitor = RNG(0), start(RNG(1))
    X, y, _ = draw(rng, 1200, centre=-3)
    for row, label in zip(X, audited(rng, MODEL, X, y), strict=True):
        monitor.update([row], [label])
    assert monitor.alarms_ == []


@pytest.mark.slow
@pytest.mark.parametrize("share", [1, 0.05])
@pytest.mark.parametrize("correlation", [0.5, 1])
def test_groups_seldom_raise_a_false_alarm(share, correlation):
    rng, n_false = RNG(0), 0
    for _ in range(40):
        X, y, groups = draw(rng, np.full(100, 30), correlation, centre=-3)
        monitor = Monitor(MODEL, tolerance=0.01).fit(X, y, groups=groups)
        for _ in range(15):
            X, y, groups = draw(rng, rng.integers(1, 60, 60), correlation, centre=-3)
            monitor.update(X, audited(rng, MODEL, X, y, share), groups=groups)
        n_false += bool(monitor.alarms_)
    assert n_false <= binom.isf(0.01, 40, 0.05)


@pytest.mark.parametrize("deliver", [at_once, later(0)])
def test_without_an_audit_it_says_what_it_cannot_know(deliver):
    rng, monitor = RNG(0), start(RNG(1))
    X, y, _ = draw(rng, 3000, centre=-3)
    with pytest.warns(DataWarning, match=r"know log_loss, error, max_miss.*max_error"):
        deliver(monitor, X, audited(rng, MODEL, X, y, share=0))
    assert np.isnan([monitor.history_[name] for name in RATES.values()]).all()
    assert monitor.alarms_ == []


def test_an_audit_alone_tests_max_error():
    X, y, _ = draw(RNG(0), 3000, shift=4, centre=-3)
    with pytest.warns(DataWarning, match=r"max_miss={True: 0.05} until"):
        monitor = start(RNG(1)).update(X, np.where(MODEL.accept(X), y, np.nan))
    wrong = (MODEL.predict(X) != y)[MODEL.accept(X)]
    assert monitor.history_["max_error=0.05"] == [pytest.approx(wrong.mean())]
    assert [alarm.subject for alarm in monitor.alarms_] == ["max_error=0.05"]


def test_a_random_sample_that_misses_the_few_reviewed_rows_still_counts():
    rng = RNG(0)
    model = SelectiveClassifier(stated(), review_fraction=0.001).fit(
        *draw(rng, 5000)[:2]
    )
    monitor = Monitor(model).fit(*draw(rng, 5000)[:2])
    X, y, _ = draw(rng, 10_000)
    rows = np.flatnonzero(model.accept(X))[:100]
    monitor.update(X, period=0).update(X[rows], ~y[rows], period=0)
    assert monitor.history_["error"] == [pytest.approx(model.score(X[rows], y[rows]))]
    assert [alarm.kind for alarm in monitor.alarms_] == ["error"]


@pytest.mark.parametrize("decimals", [9, 0])
def test_labels_that_come_twice_count_once(decimals):
    X, y, _ = draw(RNG(0), 3000, centre=-3)
    X, monitor = X.round(decimals), start(RNG(1))
    monitor.update(X, period=0)
    for part in (slice(200), slice(200, 500)):
        monitor.update(X[part], y[part], period=0)
    monitor = pickle.loads(before := pickle.dumps(monitor))
    monitor.update(X[:200].tolist(), y[:200], period=0)
    assert monitor.history_["n_labelled"] == [500]
    assert joblib.hash(monitor._harm) == joblib.hash(pickle.loads(before)._harm)
    if decimals:
        with pytest.raises(ValueError, match="already have a label"):
            monitor.update(X[300:600], y[300:600], period=0)
        monitor.update(X[:900][::-1], y[:900][::-1], period=0)
        assert monitor.history_["n_labelled"] == [900]


@pytest.mark.parametrize(("n_rows", "first"), [(2000, 5), (2000, 500), (50_000, 100)])
@pytest.mark.parametrize("repeats", [0, 0.3])
def test_all_labels_so_far_take_the_place_of_the_first(n_rows, first, repeats):
    X, y, _ = draw(RNG(0), n_rows)
    X[RNG(1).random(n_rows) < repeats * (first == 500)] = X[0]
    X = pd.DataFrame({"x": X[:, 0], "z": X[:, 0].round(1)})
    model = make_pipeline(
        make_column_transformer(("passthrough", ["x"])), stated().estimator
    )
    monitor = Monitor(clone(model).fit(X, y)).fit(X).update(X, period=0)
    monitor.update(X[:first], y[:first], period=0)
    monitor.update(X[: 2 * first][["z", "x"]].assign(day=1), y[: 2 * first], period=0)
    assert monitor.history_["n_labelled"] == [2 * first]


def test_review_outside_the_model():
    X, y, _ = draw(rng := RNG(0), 20_000)
    labels = np.where((abs(X[:, 0]) < 1.5) | (rng.random(20_000) < 0.05), y, np.nan)
    monitor = Monitor(stated()).fit(X, labels).update(X, labels)
    error = 1 - stated().score(X, y)
    assert monitor.history_["error"] == [pytest.approx(error, abs=0.015)]
    assert monitor.alarms_ == []
    with pytest.warns(DataWarning, match="cannot know"):
        monitor.update(X, np.where(abs(X[:, 0]) < 1.5, y, np.nan))
    assert np.isnan(monitor.history_["error"][1])


def test_a_table_of_few_values_takes_all_its_labels_so_far():
    X, y, _ = draw(RNG(0), 3000, centre=-3)
    cumulative(monitor := start(RNG(1)), X.round(), y)
    assert monitor.history_["n_labelled"] == [3000]


def test_equal_rows_that_come_one_at_a_time_all_count():
    monitor = start(RNG(1)).update([[-9.0]] * 50, period=0)
    for _ in range(10):
        monitor.update([[-9.0]], [False], period=0)
    assert monitor.history_["n_labelled"] == [10]


def test_the_sizes_of_groups_are_found_and_their_names_are_not_kept():
    sizes = RNG(0).integers(1, 300, 2000)
    names = np.array([f"patient {i}" for i in range(2000)])
    table = GroupSizes.of(names.repeat(sizes), sizes.sum())
    assert table.find(names[::-1].tolist(), 2000).tolist() == sizes[::-1].tolist()
    assert table.find(np.arange(2000), 2000).min() > 0
    assert b"patient" not in pickle.dumps(table)


def test_groups_that_are_given_only_sometimes():
    X, y, groups = draw(RNG(0), np.full(100, 5), centre=-3)
    monitor = Monitor(MODEL).fit(X, y, groups=groups).update(X, period=0, groups=groups)
    with pytest.raises(ValueError, match="groups with both"):
        monitor.update(X, y, period=0)
    with pytest.raises(ValueError, match="Name each group as"):
        monitor.update(X, y, period=0, groups=groups // 2)
    with pytest.warns(DataWarning, match="reference had groups"):
        monitor.update(X)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (pd.Timestamp("2024-03-01"), "2024-03-01"),
        (date(2024, 3, 1), np.datetime64("2024-03-01")),
        (pd.Timestamp("2024-03-01 06:00"), "2024-03-01T06:00:00"),
        (pd.Period("2024-03"), "2024-03"),
        (pd.Timestamp("2024-03-01", tz="UTC"), "2024-03-01T00:00:00.000"),
        (3, "3"),
        (3, "03"),
        (np.int64(3), 3.0),
        ("May", " may"),
        ((2024, 2), (np.int64(2024), "2")),
    ],
)
def test_a_period_is_one_however_it_is_written(first, second):
    X, y, _ = draw(RNG(0), 300, centre=-3)
    monitor = start(RNG(1)).update(X, ~y, period=np.int64(1))
    monitor.update(X, period=first).update(X, ~y, period=second)
    assert monitor.history_["period"][1:] == [first]
    assert monitor.alarms_[-1].period is first


@pytest.mark.parametrize("step", ["_add_labels", "_test_harm"])
def test_an_interrupted_update_changes_nothing(monkeypatch, step):
    def interrupt(*args, **kwargs):
        finish(*args, **kwargs)
        raise KeyboardInterrupt

    X, y, _ = draw(RNG(0), 300, centre=-3)
    monitor = Monitor(MODEL).fit(X, y).update(X, period=0)
    before, finish = joblib.hash(monitor), getattr(Monitor, step)
    monkeypatch.setattr(_monitor.Monitor, step, interrupt)
    for period in (0, 1):
        with pytest.raises(KeyboardInterrupt):
            monitor.update(X + 5, ~y, period=period)
        assert joblib.hash(monitor) == before


@pytest.mark.parametrize(
    ("model", "change"),
    [
        (PriorShiftClassifier(stated()), lambda m, X, y: m.adapt(X[y])),
        (SelectiveClassifier(stated()), lambda m, X, y: m.refresh(X / 2, y)),
        (SGDClassifier("log_loss"), lambda m, X, y: m.partial_fit(X, ~y)),
        (SGDClassifier("log_loss"), lambda m, X, y: m.fit(X, ~y)),
    ],
)
def test_late_labels_judge_the_model_that_served_them(model, change, tmp_path):
    X, y, _ = draw(RNG(0), 2000)
    monitor = Monitor(model.fit(X, y)).fit(X, y).update(X, period=0)
    joblib.dump(monitor, tmp_path / "monitor")
    monitor = joblib.load(tmp_path / "monitor").update(X, period=1)
    change(monitor.model, X, y)
    monitor.update(X, y, period=0)
    assert monitor.history_["error"][0] == pytest.approx(1 - model.score(X, y))
    assert monitor.alarms_ == []
    with pytest.raises(ValueError, match="Fit a new monitor"):
        monitor.update(X)


def test_a_net_that_trains_on_is_refused():
    X, y = toys.blobs(300)
    net = toys.net(max_epochs=1).fit(X, y)
    monitor = Monitor(net).fit(X, y).update(X, period=0)
    net.partial_fit(X, y)
    with pytest.raises(ValueError, match="weights have changed"):
        monitor.update(X, y, period=0)


@pytest.mark.parametrize("share", [0, 0.4])
def test_a_multilabel_model(share):
    X = RNG(0).normal(size=(4500, 3)).astype("float32")
    y = pd.DataFrame(4 * X + RNG(1).logistic(size=X.shape) > 0, columns=[*"abc"])
    terms = {"max_miss": {"b": 0.1}, "max_wrong_share": share, "random_state": 0}
    model = SelectiveClassifier(MLPNet(max_epochs=20), **terms).fit(X[:2500], y[:2500])
    monitor = Monitor(model).fit(X[2500:3500], y[2500:3500])
    X, y = X[3500:], y[3500:]
    history = monitor.update(X, y[[*"cab"]]).history_
    wrong, missed = model.predict(X) != y.to_numpy(), model.predict(X)[:, 1] == 0
    assert history["error"] == [pytest.approx(np.mean(wrong.mean(axis=1) > share))]
    assert history["expected_error"] == pytest.approx(history["error"], abs=0.05)
    loss = log_loss(y.to_numpy().ravel(), model.predict_proba(X).ravel())
    assert history["log_loss"] == [pytest.approx(loss, rel=1e-4)]
    miss = (missed & model.accept(X))[y["b"]].mean()
    assert history["max_miss={'b': 0.1}"] == [pytest.approx(miss)]
    assert monitor.alarms_ == []
    flipped = (~y).astype(float)
    flipped.iloc[::2] = np.nan
    assert {a.kind for a in monitor.update(X, flipped).alarms_} == {"error", "promise"}
    assert monitor.history_["n_labelled"] == [1000, 500]
    model.refresh(X, y.astype(float).mask(flipped.isna()))
