"""The page, as its reader and its caller meet it."""

import pickle
from concurrent.futures import ThreadPoolExecutor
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
from sklearn.metrics import confusion_matrix, log_loss, roc_auc_score
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.tree import DecisionTreeClassifier

from skuncertain import (
    DeepEnsembleClassifier,
    MCDropoutClassifier,
    MLPNet,
    NoveltyAwareClassifier,
    SelectiveClassifier,
    TemperatureCalibratedClassifier,
    from_torch,
)
from skuncertain.metrics import calibration_error_interval, debiased_calibration_error
from skuncertain.monitoring import Monitor
from skuncertain.report import to_html
from tests import clinic, toys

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
    assert page.source.count("<tr>") < 20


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


def share(hits):
    test = stats.binomtest(int(hits.sum()), len(hits))
    return percent(test.statistic, *test.proportion_ci())


@pytest.mark.parametrize("n_classes", [2, 3])
def test_each_class_matches_references(report, n_classes):
    X, y = make_classification(
        2000,
        n_informative=4,
        n_classes=n_classes,
        weights=[0.04, 0.48][: n_classes - 1],
        random_state=0,
    )
    model = LogisticRegression(C=0.01).fit(X, y)
    text, said = report(model, X, y).text, model.predict(X)
    for label, counts in enumerate(confusion_matrix(y, said)):
        has, is_said = y == label, said == label
        auc = roc_auc_score(has, model.predict_proba(X)[:, label])
        precision = share(has[is_said]) if is_said.any() else "\N{EN DASH}"
        rates = f"{share(is_said[has])} {precision} {share(~is_said[~has])}"
        assert f"{label} {has.sum():,} {rates} {auc:.3f}" in text
        assert f"{label} " + " ".join(f"{n:,}" for n in counts) in text
        assert (f"“{label}” is mostly missed" in text) == (label == 0)


def test_many_classes_give_a_short_page(report):
    y = np.arange(3000) % 300
    model = DecisionTreeClassifier().fit(y[:, None], y)
    page = report(model, np.where(y < 5, 7, y)[:, None], y)
    assert "2 more are mostly missed too" in page.text
    assert "Predicted Rows 0 7 10 1 7 10" in page.text
    assert page.source.count("<tr>") < 120


def test_subgroups_in_other_spellings(report):
    def table(names):
        return pd.DataFrame({"x": X[:, 0], "region": np.resize(names, len(y))})

    clean = table(["north", "south", "east"])
    inner = make_pipeline(FunctionTransformer(lambda f: f[["x"]]), LogisticRegression())
    model = SelectiveClassifier(inner, max_error=0.4, by="region", random_state=0)
    true = np.where(
        clean["region"] == "north", 1 - model.fit(clean, y).predict(clean), y
    )
    names = [
        "north",
        "south",
        "east",
        "NORTH",
        "South",
        "east ",
        " north",
        "south",
        "East",
    ]
    text = report(model, table(names), true, by="region").text
    assert "3 promises, counting each subgroup: 1 broken" in text
    assert "lowest in the subgroup “north”, at 0.0% of 667 rows" in text
    assert text == report(model, clean, true, by="region").text
    assert "NORTH" not in report(inner.fit(clean, y), table(names), y, by="region").text


def test_labels_from_review_and_an_audit(report):
    rng = np.random.default_rng(0)
    model = SelectiveClassifier(clinic.stated(), max_miss={True: 0.05}, random_state=0)
    model.fit(*clinic.draw(rng, 3000)[:2])
    X, y, groups = clinic.draw(rng, np.full(5000, 4), 0.5, shift=2)
    text = report(model, X, clinic.audited(rng, model, X, y), groups=groups).text
    assert "from 5,000 groups" in text
    assert "%: broken." in text
    accuracy = float(text.split("right label to ")[1].split("%")[0])
    assert accuracy == pytest.approx(100 * model.score(X, y), abs=2)
    with pytest.raises(ValueError, match="random sample of the accepted rows"):
        report(model, X, clinic.audited(rng, model, X, y, share=0))


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_a_multilabel_model(report, is_wrapped):
    labels = pd.DataFrame({"cat": y, "dog": X[:, 1] > 0, "rare": X[:, 0] > 9}).astype(
        int
    )
    labels.iloc[::50, 2] = 1
    model = MLPNet(max_epochs=5, random_state=0)
    if is_wrapped:
        model = SelectiveClassifier(model, max_miss={"dog": 0.1}, random_state=0)
    said = model.fit(X, labels).predict(X) == 1
    text, has = report(model, X, labels, by=side).text, labels.to_numpy() == 1
    assert f"right labels to {(said == has).all(axis=1).mean():.1%} of" in text
    assert f"cat {has[:, 0].sum():,} {share(said[has[:, 0], 0])}" in text
    assert "rare 0 40 0 1,960" in text
    assert "The label “rare” is mostly missed" in text
    assert ("How often is “dog” missed?" in text) == is_wrapped


@pytest.mark.filterwarnings("ignore")
def test_the_warnings_of_fit_and_of_the_last_refresh(report):
    model = SelectiveClassifier(TemperatureCalibratedClassifier(TRAINED), max_error=0.3)
    model = pickle.loads(pickle.dumps(model.fit(X[:5], y[:5])))
    assert "No threshold is shown to keep max_error=0.3" in report(model, X, y).text
    assert "arning" not in report(model.refresh(X, y), X, y).text


def test_it_says_when_no_test_of_harm_could_run(report):
    monitor = Monitor(PLAIN).fit(X).update(X, 1 - y)
    text = report(PLAIN, X, y, monitor=monitor).text
    assert "No test of harm could run" in text
    assert "0 alarms of harm" not in text
    model = SelectiveClassifier(TRAINED, max_error=0.3).fit(X, y)
    text = report(model, X, y, monitor=Monitor(model).fit(X).update(X, y)).text
    assert "0 alarms of harm and 0 of change. It lacked the labels to test the" in text


def test_many_alarms_give_a_short_page(report):
    monitor = Monitor(PLAIN).fit(X, y).update(X + 9)
    monitor.alarms_ *= 10_000
    assert len(report(PLAIN, X, y, monitor=monitor).source) < 300_000


def test_no_private_name_is_shown(report):
    rows, module = X.astype("float32"), toys.Dense(n_out=2)
    members = [MLPNet(max_epochs=1), make_pipeline(MLPNet(max_epochs=1))]
    text = report(DeepEnsembleClassifier(members).fit(rows, y), rows, y).text
    assert "estimator=[MLPNet, Pipeline(" in text
    assert "._" not in text
    text = report(from_torch(module), rows, y).text
    assert "from_torch: " in text
    assert "module=Dense," in text
    assert not any(name in text for name in ("TrainedNet", "class_axis", "select="))


def test_threads_leave_matplotlib_as_it_was(tmp_path):
    with (
        matplotlib.rc_context({"text.color": "#123456"}),
        ThreadPoolExecutor(3) as pool,
    ):
        settings = dict(matplotlib.rcParams)
        list(pool.map(lambda i: to_html(PLAIN, X, y, tmp_path / f"{i}.html"), range(3)))
        assert dict(matplotlib.rcParams) == settings
