import pickle
import subprocess
import sys

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.base import BaseEstimator, clone
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyClassifier
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from skuncertain import MLPNet, NoveltyAwareClassifier, SelectiveClassifier
from skuncertain.exceptions import DataWarning
from skuncertain.monitoring import Monitor
from skuncertain.plot import MonitorDisplay


def table(n, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "signal": rng.normal(size=n),
            "size": rng.normal(size=n),
            "count": rng.poisson(2, n),
            "dose": rng.choice([0.1, 0.2, 0.7], n),
            "colour": rng.choice(["red", "green", "blue"], n),
            "town": [f"town {i}" for i in rng.integers(50, size=n)],
            "id": [f"customer-{seed}-{i}" for i in range(n)],
            "serial": 10**6 * seed + np.arange(n),
            "date": pd.Timestamp("2024") + pd.to_timedelta(np.full(n, 30 * seed), "D"),
            "wait": pd.to_timedelta(rng.exponential(size=n), "h"),
        }
    )
    X["day"], X["zoned"] = X["date"].astype(str), X["date"].dt.tz_localize("UTC")
    X["month"] = X["date"].dt.to_period("M")
    return X, np.where(4 * X["signal"] + rng.logistic(size=n) > 0, "yes", "no")


def logistic():
    keep = make_column_transformer(("passthrough", ["signal"]))
    return make_pipeline(keep, LogisticRegression())


def flip(y):
    return np.where(y == "yes", "no", "yes")


def raised(monitor):
    return [alarm[:3] for alarm in monitor.alarms_]


@pytest.fixture(scope="module")
def fitted():
    return Monitor(logistic().fit(*table(1000, 0))).fit(*table(1000, 1))


@pytest.fixture
def monitor(fitted):
    return pickle.loads(pickle.dumps(fitted))


def test_clean_months_are_quiet_and_add_only_a_line(monitor):
    before, model = len(pickle.dumps(monitor)), joblib.hash(monitor.model)
    for seed in range(2, 12):
        monitor.update(*table(300, seed))
    assert monitor.alarms_ == []
    assert monitor.history_["period"] == list(range(10))
    assert len(pickle.dumps(monitor)) < before + 10 * 100
    assert b"customer" not in pickle.dumps(monitor)
    assert joblib.hash(monitor.model) == model


SOME = np.arange(500) < 150
FAULTS = [
    ("size", lambda c: c.mask(SOME, 0.0), "-0.1 to 0.2 went from 11.1% to 3"),
    ("size", lambda c: c * 1.9, "total variation"),
    ("size", lambda c: c + 0.78, "total variation"),
    ("size", lambda c: c.mask(SOME), "missing went from 0.0% to 30.0%"),
    (
        "size",
        lambda c: c.astype(object).mask(SOME, "n/a"),
        "reference went from 0.0% to 30",
    ),
    ("count", lambda c: c.mask(SOME, -1), "reference went from 0.0% to 30"),
    ("dose", lambda c: c.replace(0.2, 0.3), "are 0.2 went from"),
    ("colour", lambda c: c.replace("red", "RED"), "are 'red' went from"),
    ("town", lambda c: c.mask(SOME, "town 7"), "total variation"),
    ("town", lambda c: c.mask(SOME, c.str.upper()), "new or rare went from"),
    ("wait", lambda c: c * 2.4, "total variation"),
    *(
        (name, lambda c: c.mask(SOME), "missing went from 0.0% to 30.0%")
        for name in ["id", "serial", "date", "day", "zoned", "wait"]
    ),
]


@pytest.mark.parametrize(("name", "spoil", "words"), FAULTS)
def test_a_broken_column_is_named_at_once_and_alone(monitor, name, spoil, words):
    X = table(500, 2)[0]
    monitor.update(X.assign(**{name: spoil(X[name])}), period="May")
    assert raised(monitor) == [("May", "column", name)]
    assert words in monitor.alarms_[0].message


def test_an_alarm_repeats_only_while_its_cause_lasts(monitor):
    for seed, scale in enumerate([0, 0, 1, 1, 0], start=2):
        X = table(300, seed)[0]
        monitor.update(X.assign(size=X["size"] * scale))
    assert raised(monitor) == [(period, "column", "size") for period in (0, 1, 4)]


def test_single_rows_add_up():
    X = np.random.default_rng(0).normal(size=(1120, 2))
    model = DummyClassifier().fit(X[:2], [0, 1])
    monitor = Monitor(model).fit(X[:1000])
    for row in X[1000:] + np.array([0, 2]):
        monitor.update([row.tolist()], [1])
    assert {alarm[1:3] for alarm in monitor.alarms_} == {("column", 1)}


def test_other_containers_of_the_same_values_are_no_change(monitor):
    X, y = table(1000, 2)
    other = {"dose": "float32", "count": "Int64", "colour": "category", "size": str}
    monitor.update(X.astype(other), pd.Series(y, index=range(5, 1005)))
    monitor.update(X[X.columns[::-1]].assign(extra=1), y.tolist())
    monitor.update(pl.from_pandas(X), pl.Series(y))
    assert monitor.alarms_ == []
    assert len(set(monitor.history_["log_loss"])) == 1
    other = Monitor(monitor.model).fit(pl.from_pandas(table(1000, 1)[0].iloc[:, :-1]))
    assert raised(other.update(X.assign(colour="red"))) == [(0, "column", "colour")]


@pytest.mark.parametrize(
    "form", [np.array, np.ndarray.tolist, sparse.csr_array, sparse.coo_matrix]
)
def test_columns_without_names_are_numbered(form):
    X = np.random.default_rng(0).poisson(0.5, (1500, 4)).astype(float)
    monitor = Monitor(DummyClassifier().fit(X[:2], [0, 1])).fit(form(X[:1000]))
    X[:, 2] *= 10
    assert raised(monitor.update(form(X[1000:]))) == [(0, "column", 2)]
    with pytest.warns(DataWarning, match="not compared"):
        monitor.update(form(X[:, :3]))
    assert len(monitor.alarms_) == 1


@pytest.mark.parametrize(
    ("values", "other"),
    [
        ([np.nan], 1.0),
        ([None], "text"),
        ([0.0], 1e-9),
        ([1.0, np.inf, -np.inf], 2.0),
        ([True, False, None], None),
        ([[1], [1, 2]], "text"),
        (["a", 1, 2.5], "b"),
    ],
)
def test_unusual_columns(values, other):
    X = pd.DataFrame({"x": values * 300})
    monitor = Monitor(DummyClassifier().fit([[0], [0]], [0, 1])).fit(X).update(X)
    assert raised(monitor.update(X.assign(x=other))) == [(1, "column", "x")]


class Entry(BaseEstimator):
    def fit(self, X, y):
        return self

    def transform(self, X):
        return X["a"]


def flatten(images):
    return images.reshape(len(images), -1)


@pytest.mark.parametrize(
    ("step", "form"),
    [
        (CountVectorizer(), lambda y: [["bad film", "good film"][i] for i in y]),
        (DictVectorizer(), lambda y: [{"good": i} for i in y]),
        (FunctionTransformer(flatten), lambda y: np.ones((3, 3)) * y[:, None, None]),
        (Entry(), lambda y: {"a": y[:, None]}),
    ],
)
def test_x_that_is_no_table(step, form):
    y = np.arange(400) % 2
    model = make_pipeline(step, LogisticRegression()).fit(form(y), y)
    monitor = Monitor(model).fit(form(y), y).update(form(y), y).update(form(y * 0), y)
    expected = [(1, "decisions", 0), (1, "decisions", 1), (1, "error", None)]
    assert raised(monitor) == expected


def test_late_labels_in_parts_and_out_of_order(monitor):
    (X, y), (X_june, y_june) = table(300, 2), table(200, 3)
    monitor.update(X, period="May").update(X_june, period="June")
    assert np.isnan(monitor.history_["error"]).all()
    monitor.update(X_june[:50], y_june[:50], period="June")
    for part in (slice(100, 300), slice(100)):
        monitor.update(X[part], flip(y)[part], period="May")
    history = pd.DataFrame(monitor.history_).set_index("period")
    assert history["n_rows"].tolist() == [300, 200]
    assert history["n_labelled"].tolist() == [300, 50]
    proba, may = monitor.model.predict_proba(X), history.loc["May"]
    assert may["error"] == pytest.approx(monitor.model.score(X, y))
    assert may["log_loss"] == pytest.approx(log_loss(flip(y), proba))
    assert may["expected_error"] == pytest.approx(proba.min(axis=1).mean())
    assert raised(monitor) == [("May", "error", None)]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda m, X, y: m.update(X[:0]), "no rows"),
        (lambda m, X, y: m.update(X, y[1:]), "inconsistent"),
        (lambda m, X, y: m.update(X, y == "yes"), "does not know"),
        (lambda m, X, y: m.update(X, [1, *y[1:]]), "mixed types"),
        (lambda m, X, y: m.update(X.drop(columns="town")), "town"),
        (lambda m, X, y: m.update(X.assign(signal=np.nan)), "NaN"),
        (lambda m, X, y: m.update(X, period=X["date"]), "one name"),
        (lambda m, X, y: m.update(X, period="May"), "already has its rows"),
        (lambda m, X, y: m.update(*table(50, 3), period="May"), "40 lack a label"),
        (lambda m, X, y: m.fit(X, y == "yes"), "does not know"),
    ],
)
def test_a_bad_batch_changes_nothing(monitor, call, words):
    X, y = table(50, 2)
    monitor.update(X, period="May").update(X[:10], y[:10], period="May")
    before = joblib.hash(monitor)
    with pytest.raises((ValueError, TypeError), match=words):
        call(monitor, X, y)
    assert joblib.hash(monitor) == before


def is_large(X):
    return X[:, 1] > 0


@pytest.mark.parametrize(
    "wrap", [lambda m: m, FrozenEstimator, lambda m: GridSearchCV(m, {}, cv=2)]
)
def test_promises_by_class_and_subgroup(wrap):
    terms = {"max_error": 0.1, "max_miss": {"yes": 0.1}, "by": is_large}
    review = SelectiveClassifier(LogisticRegression(), random_state=0, **terms)
    keep = make_column_transformer(("passthrough", ["signal", "size"]))
    model = wrap(make_pipeline(keep, review).fit(*table(4000, 0))).fit(*table(4000, 0))
    monitor = Monitor(model).fit(table(500, 1)[0])
    X, y = table(1000, 2)
    y[(X["size"] > 0) & (X.index % 2 == 0)] = "yes"
    monitor.update(X, period=0).update(X[:1], y[:1], period=0)
    monitor.update(X[1:], y[1:], period=0)
    names = ["max_miss={'yes': 0.1}", "max_error=0.1"]
    names = [f"{name} in the subgroup True" for name in names]
    assert raised(monitor) == [(0, "promise", name) for name in names]
    accepted, large = review.accept(keep.transform(X)), X["size"].to_numpy() > 0
    wrong = model.predict(X) != y
    rates = (wrong & accepted)[large & (y == "yes")], wrong[large & accepted]
    for name, rate in zip(names, rates, strict=True):
        assert monitor.history_[name] == [pytest.approx(rate.mean())]
    assert monitor.history_["accepted"] == [accepted.mean()]
    display = MonitorDisplay.from_monitor(monitor)
    assert set(names) < set(display.lines_)


def test_a_net_with_a_screen_and_a_budget():
    X = np.random.default_rng(0).normal(size=(1200, 3))
    screen = NoveltyAwareClassifier(MLPNet(max_epochs=3), cv=0.4)
    model = SelectiveClassifier(screen, random_state=0).fit(X[:600], X[:600, 0] > 0)
    monitor = Monitor(model).fit(X[600:900]).update(X[900:] * 20)
    assert {(0, "unfamiliar", None), (0, "decisions", None)} < set(raised(monitor))
    assert monitor.history_["unfamiliar"][0] > 0.8
    assert list(monitor.history_)[-1] == "log_loss"


def test_it_is_an_estimator_that_saves(monitor, tmp_path):
    twin = clone(monitor).set_params(tolerance=0.2)
    assert twin.model is monitor.model
    assert "tolerance=0.2" in repr(twin)
    with pytest.raises(NotFittedError):
        twin.update(table(5, 2)[0])
    with pytest.raises(NotFittedError):
        Monitor(logistic()).fit(*table(5, 2))
    for name in ["tolerance", "false_alarm_rate"]:
        with pytest.raises(ValueError, match=name):
            Monitor(monitor.model, **{name: 5}).fit(*table(5, 2))
    X, y = table(100, 2)
    joblib.dump(monitor.update(X, period=1), tmp_path / "monitor")
    loaded = joblib.load(tmp_path / "monitor")
    for each in (monitor, loaded):
        each.update(X, flip(y), period=1).update(X, y)
    assert loaded.history_ == monitor.history_
    assert loaded.history_["period"] == [1, 2]
    assert raised(loaded) == raised(monitor) == [(1, "error", None)]


def test_a_model_with_other_classes_is_refused(monitor):
    X, y = table(50, 2)
    monitor.model.fit(X, y == "yes")
    with pytest.raises(ValueError, match="Call fit again"):
        monitor.update(X)


@pytest.mark.parametrize("n_reference", [1, 5, 40, 300])
def test_small_references_with_many_columns_and_values(n_reference):
    rng = np.random.default_rng(0)

    def rows(n):
        words = rng.integers(n_values, size=(n, 40)).astype(str).astype(object)
        return np.hstack([words, rng.normal(size=(n, 60))]), rng.integers(2, size=n)

    n_values = np.repeat([3, 16, 40, 300], 10)
    model = DummyClassifier().fit([[0], [0]], [0, 1])
    monitor = Monitor(model, tolerance=1e-6).fit(*rows(n_reference))
    assert monitor.update(*rows(1)).update(*rows(2000)).alarms_ == []


def test_the_display(monitor):
    assert MonitorDisplay.from_monitor(monitor).lines_ == {}
    X, y = table(300, 2)
    monitor.update(X, y, period="$a^$").update(X.assign(size=0), period="_b")
    display = MonitorDisplay.from_monitor(monitor.update(X, flip(y)), linewidth=3)
    display.figure_.canvas.draw()
    x, errors = display.lines_["error"].get_data()
    assert x.tolist() == [0, 2]
    assert errors.tolist() == monitor.history_["error"][::2]
    assert display.lines_["error"].get_linewidth() == 3
    marks = {m.get_label(): list(m.get_xdata()) for m in display.marks_.values()}
    assert marks == {"Error alarm": [2], "Column alarm: size": [1]}


@pytest.mark.slow
def test_it_needs_no_torch():
    code = """
import sys
from sklearn.dummy import DummyClassifier
from skuncertain.monitoring import Monitor
X, y = [[0], [1]], [0, 1]
Monitor(DummyClassifier().fit(X, y)).fit(X, y).update(X, y)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def watching(X, **options):
    return Monitor(DummyClassifier().fit([[0], [0]], [0, 1]), **options).fit(X)


@pytest.mark.parametrize("first", [123_456_781, 2**60 + 1, 1e9 + 0.25])
def test_long_codes_that_collapse(first):
    X = pd.DataFrame({"code": first + np.arange(900) % 3})
    monitor = watching(X).update(X).update(X.assign(code=first))
    assert raised(monitor) == [(1, "column", "code")]


@pytest.mark.parametrize("form", ["{:.0f}", "{:.2f}", "${:,.0f}"])
@pytest.mark.parametrize("first", ["?", "12"])
def test_amounts_that_came_as_text(form, first):
    def incomes(seed, scale=1):
        values = scale * np.random.default_rng(seed).lognormal(10, 1, 1000)
        return pd.DataFrame({"income": [first, *map(form.format, values)]})

    monitor = watching(incomes(0)).update(incomes(1)).update(incomes(2, scale=100))
    assert raised(monitor) == [(1, "column", "income")]


@pytest.mark.parametrize(
    "form",
    [
        *("%m/%d/%y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%d %B %Y", "%d.%m.%y"),
        *(
            "%Y%m%d",
            "%m/%Y",
            "%Y.%m.%d",
            "%b-%y",
            "%B %Y",
            "%G-W%V",
            "%d%b%Y",
            "%a, %d %b %Y %H:%M",
        ),
    ],
)
def test_dates_in_any_form_are_no_change(form):
    days = pd.date_range("2024-03-01", periods=120).strftime(form).repeat(10)
    X = pd.DataFrame({"day": days})
    monitor = watching(X[:300]).update(X[900:]).update(X[900:].assign(day=None))
    assert raised(monitor) == [(1, "column", "day")]


def test_nested_polars_columns_are_not_watched():
    def rows(value):
        nested = {"a": np.full((300, 2), value), "s": [{"u": value, "v": "w"}] * 300}
        return pl.DataFrame(nested | {"x": [value] * 300})

    assert raised(watching(rows(1.0)).update(rows(2.0))) == [(0, "column", "x")]


@pytest.mark.parametrize(
    "columns", [["size", "dose"], [3, 1], pd.Index(["dose", "size"])]
)
def test_only_the_chosen_columns_are_watched(columns):
    X = table(500, 0)[0]
    monitor = watching(X, columns=columns)
    monitor.update(X.assign(size=0, count=0).drop(columns="town"))
    assert raised(monitor) == [(0, "column", "size")]
    numbers = X.iloc[:, :4].to_numpy()
    assert raised(watching(numbers, columns=2).update(0 * numbers)) == [
        (0, "column", 2)
    ]
    with pytest.raises(ValueError, match=r"columns names \['sise'\], but X has"):
        watching(X, columns="sise")
