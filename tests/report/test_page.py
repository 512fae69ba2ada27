"""The page, as its reader and its caller meet it."""

import pickle
from html.parser import HTMLParser
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib import pyplot
from scipy import sparse, stats
from sklearn.datasets import make_classification
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.tree import DecisionTreeClassifier

from skuncertain import MCDropoutClassifier, NoveltyAwareClassifier, SelectiveClassifier
from skuncertain.metrics import calibration_error_interval, debiased_calibration_error
from skuncertain.monitoring import Monitor
from skuncertain.report import to_html
from tests import toys

X, y = make_classification(2000, 4, class_sep=0.8, random_state=0)
PLAIN = LogisticRegression().fit(X, y)
TRAINED = FrozenEstimator(PLAIN)


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.source, self.tags, self.links, self.parts = source, set(), [], []
        self.feed(source)
        self.text = " ".join("".join(self.parts).split())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for key, value in attrs if key.endswith(("href", "src"))]
        self.parts += [" "] * (tag in ("td", "th"))

    def handle_data(self, data):
        self.parts.append(data)


@pytest.fixture
def report(tmp_path):
    def report(*args, **options):
        to_html(*args, tmp_path / "report.html", **options)
        return Page((tmp_path / "report.html").read_text(encoding="utf-8"))

    return report


def side(X):
    return np.where(X[:, 0] < 0, "left", "right")


def percent(*values):
    shown = [f"{v:.2%}" if 0 < v < 0.01 or 0.99 < v < 1 else f"{v:.1%}" for v in values]
    return "{} {} to {}".format(*shown)


def test_figures_match_references_overall_and_by_subgroup(report):
    text = report(PLAIN, X, y, by=side).text
    for rows in np.full(len(y), True), side(X) == "left", side(X) == "right":
        true, proba = y[rows], PLAIN.predict_proba(X[rows])
        test = stats.binomtest((proba.argmax(1) == true).sum(), len(true))
        assert percent(test.statistic, *test.proportion_ci()) in text
        losses = -np.log(proba[np.arange(len(true)), true])
        low, high = stats.ttest_1samp(losses, 0).confidence_interval()
        assert f"{log_loss(true, proba):.3f} {low:.3f} to {high:.3f}" in text
        error = debiased_calibration_error(true, proba)
        assert percent(error, *calibration_error_interval(true, proba)) in text


def test_promises_are_counted_in_the_models_own_subgroups(report):
    options = {"max_error": {0: 0.2}, "max_miss": {1: 0.2}, "by": side}
    review = SelectiveClassifier(TRAINED, random_state=0, **options)
    model = make_pipeline(FunctionTransformer(np.negative), review).fit(-X, y)
    true = np.where(side(X) == "left", 1 - y, y)
    text = report(model, -X, true).text
    as_zero = review.accept(X) & (review.predict(X) == 0)
    for name in "left", "right":
        rows = side(X) == name
        bad, start = (rows & as_zero & (true == 1)).sum(), f"{name}: At most 20% of the"
        n = (rows & (true == 1)).sum()
        assert f"{start} true “1” rows are missed {bad} of {n}" in text
        n = (rows & as_zero).sum()
        assert f"{start} rows accepted as “0” are wrong {bad} of {n}" in text
    assert "4 promises, counting each subgroup: 2 broken" in text


def test_other_subgroups_break_no_promise(report):
    model = SelectiveClassifier(TRAINED, max_error=0.3, random_state=0).fit(X, y)
    text = report(model, X, np.where(X[:, 0] > 2, 1 - y, y), by=lambda X: X[:, 0] > 2)
    assert "In 1 subgroup, for which no separate promise was made" in text.text
    assert "%: kept." in text.text


def test_tiny_and_missing_subgroups(report):
    names = [None] * 100 + [f"shop {i}" for i in range(300)] + ["main"] * 1600
    frame = pd.DataFrame(X).rename(columns=str).assign(shop=names)
    drop = FunctionTransformer(lambda frame: frame.drop(columns="shop").to_numpy())
    page = report(make_pipeline(drop, PLAIN), frame, y, by="shop")
    assert "missing value 100 " in page.text
    assert "Smaller subgroups, together 300 " in page.text
    assert "shop 299" not in page.text
    assert page.source.count("<tr>") < 10


@pytest.mark.parametrize(
    ("model", "rows", "labels"),
    [
        (GridSearchCV(LogisticRegression(), {"C": [1]}, cv=2), X.tolist(), y == 1),
        (make_pipeline(StandardScaler(), LogisticRegression()), pl.DataFrame(X), y),
        (FixedThresholdClassifier(LogisticRegression(), threshold=0.9), X, y),
        (
            DecisionTreeClassifier(max_depth=1),
            sparse.csr_array(X),
            y + 2 * (X[:, 0] > 1),
        ),
        (
            make_pipeline(CountVectorizer(), LogisticRegression()),
            side(X).tolist(),
            pd.Series(np.where(y, "yes", "no"), index=range(2000, 0, -1)),
        ),
        (toys.net(module__n_out=2, max_epochs=1), X.astype("float32"), y),
        (SelectiveClassifier(NoveltyAwareClassifier(TRAINED)), X, y),
    ],
)
@pytest.mark.slow
def test_any_classifier(report, model, rows, labels):
    accuracy = np.mean(model.fit(rows, labels).predict(rows) == np.asarray(labels))
    assert f"right label to {accuracy:.1%} of" in report(model, rows, labels).text


@pytest.mark.slow
def test_one_round_of_predictions_and_layers_in_order(report):
    seen = []
    spy = FunctionTransformer(lambda X: seen.append(len(X)) or X.astype("float32"))
    sampler = MCDropoutClassifier(toys.net(module__n_out=2, max_epochs=1))
    model = SelectiveClassifier(make_pipeline(spy, sampler), by=side).fit(X, y)
    seen.clear()
    text = report(model, X, y, by=side).text
    assert sum(seen) == len(y)
    names = "FunctionTransformer NeuralNetClassifier MCDropoutClassifier Selective"
    places = [text.index(name) for name in names.split()]
    assert places == sorted(places)


def test_one_row_and_unknown_labels(report):
    assert "probabilities cannot be judged" in report(PLAIN, X[:1], y[:1]).text
    text = report(PLAIN, X, np.where(X[:, 0] < 0, 7, y), by=side).text
    assert f"true label of {(X[:, 0] < 0).sum():,} rows" in text


def test_users_text_stays_text(report):
    name = '<script>"猫" & $\\x$ {{ 1 }}</svg>'
    labels = np.where(y, name, "!")
    model = SelectiveClassifier(LogisticRegression(), max_miss={name: 0.2})
    page = report(model.fit(X, labels), X, labels, by=lambda X: [name] * len(X))
    assert f"Miss rate of class {name}" in page.text
    assert f"Probability of class {name}" in page.text
    assert f"{name} 2,000 " in page.text
    assert "script" not in page.tags
    assert page.source.count("</svg>") == 3
    assert "http" not in page.source
    assert all(link.startswith("#") for link in page.links)


@pytest.mark.slow
def test_the_monitors_history_and_alarms(report):
    name = "<script>$\\x$"
    frame = pd.DataFrame(X, columns=[name, "b", "c", "d"])
    model = SelectiveClassifier(LogisticRegression(), max_error=0.2, random_state=0)
    monitor = Monitor(model.fit(frame, y)).fit(frame, y)
    assert "seen no batch yet" in report(model, frame, y, monitor=monitor).text
    monitor.update(frame.assign(**{name: 99.0}), period=name)
    assert "could not have seen harm" in report(model, frame, y, monitor=monitor).text
    monitor.update(frame, 1 - y, period="May").update(frame, 1 - y, period="June")
    page = report(model, frame, y, monitor=monitor)
    assert {"column", "promise"} <= {alarm.kind for alarm in monitor.alarms_}
    assert all(alarm.message in page.text for alarm in monitor.alarms_)
    assert f"{name} 2,000 0 " in page.text
    assert f" {monitor.history_['error'][-1]:.1%} " in page.text
    assert "script" not in page.tags


def test_nothing_else_changes(report):
    figure, before = pyplot.figure(), pickle.dumps(PLAIN)
    with matplotlib.rc_context({"text.usetex": True, "text.color": "#123456"}):
        settings = dict(matplotlib.rcParams)
        assert "#123456" not in report(PLAIN, X, y).source
        assert dict(matplotlib.rcParams) == settings
    assert pyplot.get_fignums() == [figure.number]
    assert not figure.axes
    assert pickle.dumps(PLAIN) == before


def test_a_failure_leaves_the_old_file(report, tmp_path, monkeypatch):
    def fill_disk(path, text, **options):
        path.write_bytes(b"half")
        raise OSError("disk full")

    (tmp_path / "report.html").write_text("old")
    with pytest.raises(ValueError, match="2000 rows and y has 5"):
        report(PLAIN, X, y[:5])
    with pytest.raises(TypeError, match="fitted Monitor"):
        report(PLAIN, X, y, monitor=PLAIN)
    with pytest.raises(FileNotFoundError, match="Create it"):
        to_html(PLAIN, X, y, tmp_path / "absent" / "report.html")
    monkeypatch.setattr(Path, "write_text", fill_disk)
    with pytest.raises(OSError, match="disk full"):
        report(PLAIN, X, y)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_monitor_of_another_model_is_named_as_such(report):
    monitor = pickle.loads(pickle.dumps(Monitor(PLAIN).fit(X, y).update(X, y)))
    assert "another model" not in report(PLAIN, X, y, monitor=monitor).text
    refreshed = LogisticRegression(C=0.001).fit(X, y)
    assert "watched another model" in report(refreshed, X, y, monitor=monitor).text
