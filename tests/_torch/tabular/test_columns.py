"""TabularNet takes columns as they come, or names the one that it cannot use."""

import cProfile
import datetime
import pstats
import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context

from skuncertain import NoveltyAwareClassifier
from tests import toys

X, y, _ = toys.raw_table(300)


def fit(X, y=y, **params):
    return toys.tabular_net(random_state=0, **params).fit(X, y)


@pytest.fixture(scope="module")
def net():
    return fit(X)


def as_polars(X):
    columns = X.astype(object).where(X.notna(), None).to_dict("list")
    return pl.DataFrame(columns).with_columns(
        pl.col("region").cast(pl.String).cast(pl.Categorical)
    )


HOLDERS = {
    "another index": lambda X: X.set_axis(np.arange(len(X))[::-1] // 2),
    "nullable": lambda X: X.convert_dtypes(),
    "categoricals": lambda X: X.astype({"job": "category", "shop": "category"}),
    "objects": lambda X: X.astype({"region": str}).astype(object),
    "decimals": lambda X: X.assign(age=[Decimal(age) for age in X["age"]]),
    "polars": as_polars,
    "array": lambda X: X.astype({"region": str}).to_numpy(),
    "list": lambda X: X.astype({"region": str}).to_numpy().tolist(),
}


@pytest.mark.slow
@pytest.mark.parametrize("holder", HOLDERS)
def test_every_way_to_hold_a_table_gives_one_result(net, holder):
    held = HOLDERS[holder](X)
    assert_allclose(fit(held).predict_proba(held), net.predict_proba(X), atol=1e-6)


def test_dtypes_may_differ_between_fit_and_prediction(net):
    assert X.columns[net.is_categorical_].tolist() == ["job", "shop", "region", "id"]
    expected = net.predict_proba(X)
    assert_array_equal(net.predict_proba(as_polars(X)), expected)
    assert_array_equal(net.predict_proba(X.astype({"region": float})), expected)
    # A lone row's gap has no type.
    row = np.flatnonzero(X["job"].isna() & X["income"].isna())[0]
    lone = X.iloc[[row]].assign(job=np.nan, income=None)
    assert_allclose(net.predict_proba(lone)[0], expected[row], atol=1e-6)


def test_the_frame_and_global_settings_change_nothing(net):
    before = X.copy()
    with config_context(transform_output="pandas", enable_metadata_routing=True):
        assert_array_equal(fit(X).predict_proba(X), net.predict_proba(X))
    pd.testing.assert_frame_equal(X, before)


def test_new_categories_are_all_alike(net):
    with pytest.warns(UserWarning, match=r"column '(job|shop)' are new"):
        first, second = (net.predict_proba(X.assign(job=w, shop=w)) for w in "ab")
    assert_array_equal(first, second)
    assert first[:, 1].mean() == pytest.approx(np.mean(y == "late"), abs=0.2)


def test_an_id_does_not_give_its_label_away(net):
    renamed = X.assign(id=X["id"] + "new")
    assert_allclose(net.predict_proba(X)[1:], net.predict_proba(renamed)[1:])


@pytest.mark.parametrize("factor", [1e-150, 1e150])
def test_units_do_not_matter(net, factor):
    scaled = X.assign(income=X["income"] * factor, age=X["age"] + 1.7e12)
    assert_allclose(fit(scaled).predict_proba(scaled), net.predict_proba(X), atol=1e-3)


def test_wild_values_saturate(net):
    far, further = (net.predict_proba(X.assign(income=v)) for v in (1e12, 1e300))
    assert_allclose(far, further, atol=1e-5)


@pytest.mark.parametrize(
    "columns", [["job"], ["id"], ["constant"], ["owner"], ["empty"], ["empty", "shop"]]
)
def test_degenerate_tables(columns):
    table = X.assign(empty=np.nan)[columns]
    late = fit(table).predict_proba(table)[:, 1]
    assert late.mean() == pytest.approx(np.mean(y == "late"), abs=0.08)


DAY = datetime.date(2020, 1, 1)


@pytest.mark.parametrize(
    "values",
    [
        pd.to_timedelta(np.arange(len(X)), "D"),
        [DAY, 1] * (len(X) // 2),
        [[1, 2]] * len(X),
        [1.5, "?"] * (len(X) // 2),
        [1j] * len(X),
        np.inf,
    ],
)
def test_a_column_that_cannot_be_used_is_named(values):
    with pytest.raises((TypeError, ValueError), match="The column 'odd' holds"):
        fit(X.assign(odd=values))


def test_integers_too_wide_for_numpy_are_numbers():
    narrow = as_polars(X).with_columns(count=pl.Series([None, *range(1, len(X))]))
    wide = narrow.cast({"count": pl.Int128})
    assert_array_equal(fit(wide).predict_proba(wide), fit(narrow).predict_proba(narrow))


def test_a_polars_struct_is_named():
    with pytest.raises(TypeError, match="The column 'odd' holds lists"):
        fit(as_polars(X).with_columns(odd=pl.struct("age", "income")))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (X.assign(age="old"), "'age' holds strings"),
        (X.assign(income=-np.inf), "'income' holds infinity"),
        (X[X.columns[::-1]], "same order"),
        (X.drop(columns="job"), "job"),
        (X[:0], "0 sample"),
        (X.assign(shop=7), "'shop' held strings in fit, but now holds numbers"),
        (X.assign(region="01"), "'region' held numbers in fit, but now holds strings"),
    ],
)
def test_bad_rows_to_predict(net, rows, message):
    with pytest.raises(ValueError, match=message):
        net.predict(rows)


def test_columns_with_integer_names_keep_their_order():
    table = X.set_axis(range(X.shape[1]), axis=1)[[0, 1]]
    with pytest.raises(ValueError, match="same order"):
        fit(table).predict(table[[1, 0]])


def test_a_lazy_frame_is_refused():
    with pytest.raises(TypeError, match="collect"):
        fit(as_polars(X).lazy())


@pytest.mark.slow
@pytest.mark.parametrize(
    "categories",
    [
        pd.interval_range(0, 3),
        pd.date_range(DAY, periods=3),
        2**60 + np.arange(3),
        np.float32([0.1, 0.2, 0.3]),
    ],
)
def test_a_gap_renames_no_other_category(categories):
    codes = np.arange(300) % 4 - 1
    table = pd.DataFrame({"bin": pd.Categorical.from_codes(codes, categories)})
    net = fit(table, codes == 1, max_epochs=10)
    assert_array_equal(net.predict(table[1:4]), [False, True, False])
    assert_allclose(net.predict_proba(table[1:4]), net.predict_proba(table)[1:4], 1e-5)


def test_what_training_never_saw_change_has_no_effect():
    table = X.assign(note=None, empty=np.nan, land="here")
    later = table.assign(note="fraud", empty=3.0, constant=2.0, land="there")
    net = fit(table)
    assert_array_equal(net.predict_proba(later), net.predict_proba(table))


@pytest.mark.slow
def test_many_classes_do_not_widen_a_target_encoding():
    codes = np.arange(4000) % 200
    table = pd.DataFrame({"code": codes.astype(str)})
    net = fit(table, codes % 50, max_epochs=8, module__hidden=48)
    assert net.encoder_.transform(table).shape[1] == 17
    assert net.score(table, codes % 50) > 0.95


def test_a_huge_sparse_table_is_refused():
    with pytest.raises(ValueError, match="MLPNet, which keeps X sparse"):
        fit(sparse.csr_array((len(y), 10**6)))


def test_a_thousand_categories_are_learnt_in_little_memory():
    rng = np.random.default_rng(0)
    codes = rng.integers(1300, size=20_000)
    table = pd.DataFrame({"code": codes.astype(str)})
    tracemalloc.start()
    net = fit(table[:16_000], codes[:16_000] % 2, max_epochs=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert net.score(table[16_000:], codes[16_000:] % 2) > 0.98
    assert peak < 16_000 * 1000  # less than one-hot booleans would take


def test_few_new_categories_give_no_warning(net):
    """Fresh rows like those of fit never warn, though every `id` is new."""
    for seed in range(1, 40):
        net.encoder_.transform(toys.raw_table(10 * seed, seed=seed)[0])
    net.predict(X[:9].assign(job="pilot"))


def test_a_row_costs_the_same_with_many_categories():
    """It counts Python's calls, since a time would vary."""
    calls = []
    for n_categories in (20, 5000):
        table = pd.DataFrame({"code": (np.arange(10_000) % n_categories).astype(str)})
        net = fit(table, np.arange(10_000) % 2, max_epochs=1, batch_size=2500)
        with cProfile.Profile() as profile:
            net.encoder_.transform(table[:1])
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[1] < 1.2 * calls[0]


TIMES = pd.Timestamp("2023-01-01") + pd.to_timedelta(
    np.random.default_rng(0).integers(365 * 24 * 60, size=3000), "min"
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "rule",
    [lambda t: t.day_of_week >= 5, lambda t: t.hour < 6, lambda t: t.month == 12],
    ids=["weekday", "hour", "month"],
)
def test_times_are_read_by_their_cycles(rule):
    net = toys.tabular_net(max_epochs=8)
    model = NoveltyAwareClassifier(net, false_alarm_rate=0.02, random_state=0)
    model.fit(pd.DataFrame({"when": TIMES}), rule(TIMES))
    later = pd.DataFrame({"when": TIMES + pd.Timedelta(days=400)})
    assert model.score(later, rule(pd.DatetimeIndex(later["when"]))) > 0.98
    assert model.is_familiar(later).mean() > 0.93


def test_a_cycle_that_fit_hardly_covers_is_not_used():
    spring = TIMES[TIMES.month.isin([3, 4])]
    model = NoveltyAwareClassifier(toys.tabular_net(), false_alarm_rate=0.05)
    model.fit(pd.DataFrame({"when": spring}), spring.hour < 6)
    now, autumn = (
        model.predict_uncertainty(pd.DataFrame({"when": t}), measure="novelty")
        for t in (spring, spring + pd.Timedelta(weeks=26))
    )
    assert_array_equal(autumn, now)


def test_a_time_is_the_same_in_any_form():
    times = pd.Series(TIMES[:300]).where(np.arange(300) % 9 > 0)
    naive, aware = pd.DataFrame({"t": times}), times.dt.tz_localize("UTC").to_frame("t")
    net, zoned = fit(naive), fit(aware)
    expected = net.predict_proba(naive)
    objects = [None if pd.isna(t) else t.to_pydatetime() for t in times]
    polars = pl.DataFrame({"t": objects})
    for form in (naive.astype("datetime64[s]"), naive.astype(object), polars):
        assert_array_equal(net.predict_proba(form), expected)
    elsewhere = aware["t"].dt.tz_convert("Asia/Tokyo").to_frame()
    in_utc = polars.with_columns(pl.col("t").dt.replace_time_zone("UTC"))
    for form in (aware, elsewhere, in_utc):
        assert_array_equal(zoned.predict_proba(form), expected)
    for form in (aware, naive.astype(str), naive.assign(t=1.0)):
        with pytest.raises(ValueError, match="'t' held times in fit"):
            net.predict(form)


@pytest.mark.parametrize(
    "form", ["{:,.0f}", "${:,.2f}", "{:.2f}", "{:.1f}%", "{:,.0f} EUR", "₹{:.0f}"]
)
def test_amounts_that_are_written_as_text_are_refused(form):
    amounts = np.random.default_rng(0).lognormal(8, 1, len(y))
    table = X.assign(paid=[form.format(amount) for amount in amounts])
    with pytest.raises(ValueError, match="'paid' holds numbers as text"):
        fit(table)
    assert fit(table.astype({"paid": "category"}), max_epochs=1).is_categorical_[-1]


def test_numbers_with_a_placeholder_are_refused():
    amounts = np.random.default_rng(0).lognormal(8, 1, len(y)).astype(int).astype(str)
    with pytest.raises(ValueError, match="numbers as text"):
        fit(X.assign(paid=np.where(np.arange(len(y)) % 50, amounts, "?")))


def test_a_few_set_doses_are_categories():
    doses = [f"{5 + 5 * (row % 30)} mg" for row in range(len(y))]
    assert fit(X.assign(dose=doses), max_epochs=1).is_categorical_[-1]


def test_codes_of_digits_are_categories():
    codes = [f"{code:05}" for code in range(len(y))]
    table = X.assign(
        zip=codes, icd=[f"{250 + row % 40}.{row % 3}" for row in range(len(y))]
    )
    table["ip"] = [
        f"192.168.{100 + row % 99}.{100 + row % 97}" for row in range(len(y))
    ]
    table["number"] = np.arange(len(y)).astype(str)
    assert fit(table, max_epochs=1).is_categorical_[-4:].all()
