"""A value is the same value in any form, and values that differed in fit still do."""

import datetime
import enum
import unicodedata
from contextlib import suppress
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.dummy import DummyClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.tree import DecisionTreeClassifier

import skuncertain as sku
from skuncertain._arrays.values import Vocabulary
from skuncertain.calibration import TemperatureScaling
from skuncertain.metrics import aurc, expected_calibration_error
from tests import toys

WORDS = ["red", "Dark blue", "none", "MÜNCHEN", "straße", "a-1", "007", "1.10"]
Word = enum.Enum("Word", {f"N{i}": word for i, word in enumerate(WORDS)}, type=str)


def forms_of(value):
    if value is None:
        return [np.nan, pd.NA, "", "nan", "<NA>", " "]
    if isinstance(value, str):
        cased = [value.upper(), value.lower(), value.swapcase(), np.str_(value)]
        padded = [f" {value}", f"{value.upper()}\r\n", f"\t{value}\xa0 "]
        return [*cased, *padded, unicodedata.normalize("NFD", value), Word(value)]
    texts = [str(value), f"{value}.0", f" {value} "]
    return [*texts, float(value), Decimal(f"{value}.00")]


def reworded(values, rng, only=object):
    """Give each value another form, at random."""
    options = [[f for f in forms_of(v) if isinstance(f, only)] for v in values]
    return np.fromiter((each[rng.integers(len(each))] for each in options), object)


@pytest.mark.parametrize("seed", range(20))
def test_any_form_is_found_and_nothing_else_is(seed):
    rng = np.random.default_rng(seed)
    values = rng.permutation(np.array([*WORDS, *range(-3, 9), None], object))
    known, unseen = values[:12], [v for v in values[12:] if v is not None]
    for fitted in (known, reworded(known, rng)):
        vocabulary = Vocabulary(fitted)
        assert vocabulary.find(fitted).tolist() == list(range(12))
        # Upper case loses the letter ß.
        found = vocabulary.find(known)[known != "straße"]
        assert found.tolist() == np.flatnonzero(known != "straße").tolist()
        assert (vocabulary.find(reworded(unseen, rng)) == -1).all()
    assert Vocabulary(known).find(reworded(known, rng)).tolist() == list(range(12))


@pytest.mark.parametrize(
    ("known", "later"),
    [
        (True, ["True", "TRUE", 1, 1.0, "1", np.True_]),
        (0.1, ["0.1", np.float32(0.1), Decimal("0.10")]),
        (np.float32(0.1), ["0.1", 0.1]),
        (2**60 + 1, [str(2**60 + 1), np.uint64(2**60 + 1)]),
        ("red", [b"red"]),
        ("1.50", ["1.5", 1.5, Decimal("1.500")]),
        ("2020-01-02 10:00:00", ["2020-01-02T10:00:00"]),
        ("Word.N0", [Word.N0]),
        (pd.Timestamp("2020-01-02"), [datetime.date(2020, 1, 2), "2020-01-02"]),
        (datetime.date(2020, 1, 2), [np.datetime64("2020-01-02T00:00", "ns")]),
    ],
)
def test_other_types(known, later):
    assert set(Vocabulary(["other", known, 2**60]).find(later)) == {1}


def test_values_that_differed_in_fit_stay_different():
    known = ["red", "Red", "1", "1.0", 2, "2", "", None, "None"]
    assert Vocabulary(known).find(known).tolist() == list(range(9))
    assert Vocabulary(known).find(["RED", " 1", np.nan]).tolist() == [-1, -1, 7]
    assert Vocabulary(["red"], ["Red"]).find(["red", "Red"]).tolist() == [0, -1]


def table(rng, n_rows=400):
    words = rng.choice(np.array([*WORDS, None]), n_rows)
    codes = rng.integers(-3, 12, n_rows)
    X = pd.DataFrame({"word": words, "code": pd.Categorical(codes)})
    odds = 0.15 + 0.7 * ((codes % 2 == 0) ^ np.isin(words, WORDS[:4]))
    return X.astype({"word": object}), words, codes.tolist(), rng.random(n_rows) < odds


@pytest.mark.filterwarnings("ignore:Many rows")
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("inner", ["net", "table"])
def test_models_answer_the_same_for_any_form(inner, seed):
    rng = np.random.default_rng(seed)
    X, words, codes, y = table(rng)
    model = toys.tabular_net() if inner == "net" else DummyClassifier()
    model = sku.NoveltyAwareClassifier(model, false_alarm_rate=0.1, cv=0.3)
    by = ["word", "code"][seed]
    model = sku.SelectiveClassifier(model, by=by, measure="novelty", cv=0.5)
    model.set_params(review_fraction=0.5, random_state=0).fit(X, y)
    later = pd.DataFrame({"word": reworded(words, rng), "code": reworded(codes, rng)})
    expected = sku.predict_frame(model, X)
    assert expected["accepted"].any()
    pd.testing.assert_frame_equal(sku.predict_frame(model, later), expected)


def test_a_spelling_that_fit_saw_once_is_not_the_common_one():
    X = pd.DataFrame({"word": ["red", "blue"] * 100 + ["Red"]})
    net = toys.tabular_net().fit(X, X["word"] == "red")
    red, once, new = net.predict_proba(pd.DataFrame({"word": ["red", "Red", "?"]}))
    assert_array_equal(once, new)
    assert abs(red - once).max() > 0.01


def test_codes_may_change_their_type_though_some_are_rare():
    codes = pd.DataFrame({"code": [0, 1, 2] * 60 + [7]})
    net = toys.tabular_net().fit(codes.astype(str), codes["code"] == 1)
    assert_array_equal(net.predict_proba(codes), net.predict_proba(codes.astype(str)))


def test_none_is_missing_beside_the_category_none():
    assert Vocabulary(["none", ""]).find(["None", None, "NONE"]).tolist() == [1, 1, 0]


def test_long_ids_beside_a_missing_one_stay_apart():
    ids = [2**60, 2**60 + 1, None] * 100
    y = np.arange(300) % 3 == 1
    net = toys.tabular_net(max_epochs=10)
    net.fit(pd.DataFrame({"id": pd.Categorical(pd.array(ids, "Int64"))}), y)
    nullable = pd.DataFrame({"id": pd.array(ids, "Int64")})
    for form in (nullable, pl.DataFrame({"id": ids}), pa.table({"id": ids})):
        assert_array_equal(net.predict(form), y)


X, y = toys.blobs(n_classes=2)
FRAME = pd.DataFrame(X, columns=list("abcd"))
LINEAR = FrozenEstimator(LogisticRegression().fit(X, y))


@pytest.mark.parametrize(
    "costs",
    [
        {("1", "0"): 5},
        pd.DataFrame([[0, 5], [1, 0]], [1, 0], ["1", "0"]),
        pd.DataFrame([[1, 0], [0, 5]], ["0.0", "1.0"], [True, False]),
        pd.DataFrame([[0, 1], [5, 0]]),
        pl.DataFrame({"0": [0, 5], "1": [1, 0]}),
    ],
)
def test_costs_are_aligned_by_label(costs):
    model = sku.SelectiveClassifier(LINEAR, costs=costs).fit(X, y)
    assert model.costs_.tolist() == [[0, 1], [5, 0]]


@pytest.mark.parametrize(
    "params",
    [
        {"costs": pd.DataFrame([[0, 5], [1, 0]], ["yes", "no"], ["yes", "no"])},
        {"costs": pl.DataFrame({"1": [1, 0], "0": [0, 5]})},
        {"max_miss": {1: 0.1, "1": 0.2}},
    ],
)
def test_labels_that_cannot_be_aligned_are_refused(params):
    with pytest.raises(ValueError, match=r"do not both name|in two ways"):
        sku.SelectiveClassifier(LINEAR, **params).fit(X, y)


def test_parameters_name_labels_in_any_form():
    """JSON, for one, has only strings as keys."""
    shifted = sku.PriorShiftClassifier(LINEAR, priors={"1": 0.2, "0": 0.8}).fit(X, y)
    assert_allclose(shifted.priors_, [0.8, 0.2])
    review = sku.SelectiveClassifier(LINEAR, max_miss={"1.0": 0.3}).fit(X, y)
    assert review.evidence_["label"] == [1]
    first, second = (
        toys.tabular_net(class_weight={key: 3}, random_state=0).fit(X, y)
        for key in (1, "1")
    )
    assert_array_equal(first.predict_proba(X), second.predict_proba(X))


@pytest.mark.parametrize(
    "by",
    [
        lambda X: X["a"] > X["a"].quantile(0.9),
        lambda X: X["a"] >= X["a"].quantile(0.1),
        lambda X: X["a"] > X["a"].mean() + 2 * X["a"].std(),
        lambda X: X["a"].rank() > len(X) - 30,
    ],
)
def test_subgroups_by_a_statistic_of_the_rows_are_refused(by):
    with pytest.raises(ValueError, match="Use fixed bands"):
        sku.SelectiveClassifier(LogisticRegression(), by=by).fit(FRAME, y)


class Apply(TransformerMixin, BaseEstimator):
    """Like `FunctionTransformer`, which takes no dict."""

    def __init__(self, function):
        self.function = function

    def fit(self, X, y):
        return self

    def transform(self, X):
        return self.function(X)


def step(function, kind=Apply):
    return make_pipeline(kind(function), toys.net(module__n_out=2))


PLACES = {
    "in a dict": (toys.net(module__n_out=2), lambda frame: {"X": frame}),
    "with numbers as names": (
        toys.net(module__n_out=2),
        lambda f: f.rename(columns="abcd".index),
    ),
    "taken from a dict": (step(lambda X: X["table"]), lambda f: {"table": f}),
    "made an array": (step(lambda X: X["t"].to_numpy()), lambda f: {"t": f}),
    "made of records": (
        step(pd.DataFrame, FunctionTransformer),
        lambda f: f.to_dict("records"),
    ),
    "beside a dropped column": (
        step(lambda X: X.drop(columns="id"), FunctionTransformer),
        lambda f: pd.concat([f.iloc[:, 0].rename("id"), f], axis=1),
    ),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("wrapper", [sku.MCDropoutClassifier, sku.SelectiveClassifier])
def test_column_names_are_checked_wherever_a_frame_sits(place, wrapper):
    net, hold = PLACES[place]
    model = wrapper(net).fit(hold(FRAME), y)
    assert model.score(hold(FRAME), y) > 0.8
    with pytest.raises(ValueError, match="same order"):
        model.predict(hold(FRAME[list("bacd")]))


def test_reordered_columns_are_never_misread():
    tree = make_pipeline(Apply(np.asarray), DecisionTreeClassifier(max_depth=2))
    model = sku.PriorShiftClassifier(tree).fit(FRAME, y)
    for row in range(40):  # one row may get the same answer in several orders
        with suppress(ValueError):
            found = model.predict_proba(FRAME[list("bcad")][row : row + 1])
            assert_array_equal(found, model.predict_proba(FRAME[row : row + 1]))
    drop = step(lambda X: X["t"].drop(columns="id", errors="ignore"))
    model = sku.MCDropoutClassifier(drop).fit({"t": FRAME.assign(id=1)}, y)
    with pytest.raises(ValueError, match="feature names should match"):
        model.predict({"t": FRAME[list("bacd")]})
    model = sku.MCDropoutClassifier(step(np.asarray)).fit(pd.DataFrame(X), y)
    with pytest.raises(ValueError, match="same order"):
        model.predict(pd.DataFrame(X, columns=list("1023")))


def test_a_transformer_may_need_many_rows():
    model = make_pipeline(Apply(lambda X: X + 0 * X[19]), LogisticRegression())
    assert sku.PriorShiftClassifier(model).fit(X, y).score(X, y) > 0.8


def test_subgroups_of_another_type_that_match_none_are_refused():
    padded = FRAME.assign(g=np.where(X[:, 3] > 0, "01", "02"))
    model = sku.SelectiveClassifier(DummyClassifier(), by="g", max_miss={0: 0.9})
    with pytest.raises(ValueError, match="by gave strings in fit, but now gives numb"):
        model.fit(padded, y).accept(padded.astype({"g": int}))


def test_a_step_that_picks_columns_by_name_takes_any_order():
    model = sku.MCDropoutClassifier(step(lambda X: X["t"][list("abcd")]))
    expected = model.fit({"t": FRAME}, y).predict_proba({"t": FRAME})
    assert_array_equal(model.predict_proba({"t": FRAME[list("bacd")]}), expected)


@pytest.mark.parametrize(
    "inner",
    [
        toys.net(module__n_out=2),
        toys.tabular_net(),
        sku.MLPNet(max_epochs=2),
        make_pipeline(StandardScaler(), toys.net(module__n_out=2)),
        LogisticRegression(),
    ],
    ids=["net", "TabularNet", "MLPNet", "pipeline", "linear"],
)
def test_an_arrow_table_is_like_a_frame(inner):
    model = sku.NoveltyAwareClassifier(inner, false_alarm_rate=0.2, random_state=0)
    expected = sku.predict_frame(model.fit(FRAME, y), FRAME)
    arrow = pa.Table.from_pandas(FRAME)
    found = sku.predict_frame(model.fit(arrow, y), arrow)
    pd.testing.assert_frame_equal(found, expected, atol=1e-3)
    with pytest.raises(ValueError, match="same order"):
        model.predict(arrow.select(list("bacd")))


def test_padding_is_not_taken_for_a_class():
    padded, proba = np.array([-100, 1, 2, -100]), np.full((4, 3), 1 / 3)
    for call in (
        lambda: expected_calibration_error(padded, proba),
        lambda: expected_calibration_error(padded, proba, labels=[0, 1, 2]),
        lambda: aurc(padded, [0, 1, 2, 0], [0.1, 0.2, 0.3, 0.4]),
        lambda: TemperatureScaling().fit(np.log(proba), padded),
        lambda: sku.SelectiveClassifier(LINEAR).fit(X, np.where(y, 1, -100)),
    ):
        with pytest.raises(ValueError, match="-100, which marks padding"):
            call()
    error = expected_calibration_error(padded, proba, labels=[-100, 1, 2])
    assert error == pytest.approx(1 / 2 - 1 / 3)
