"""The test and the intervals for units with weights, against references."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from skuncertain._arrays.evidence import Evidence
from skuncertain._arrays.missing_labels import read_labels, sampling_weights


@pytest.mark.parametrize(("k", "n"), [(0, 1), (1, 1), (0, 40), (7, 40), (999, 1000)])
@pytest.mark.parametrize("copies", [1, 7])
def test_independent_rows_get_the_exact_interval(k, n, copies):
    rows = np.arange(n).repeat(copies)
    found = Evidence.of(len(rows), rows).rate(True, rows < k)
    assert found == pytest.approx((k / n, *stats.binomtest(k, n).proportion_ci()))


def test_no_rows_say_nothing():
    found = Evidence.of(3).rate(False, np.ones(3, bool))
    assert found == pytest.approx((np.nan, 0, 1), nan_ok=True)


def test_independent_rows_get_the_binomial_test():
    wrong, rows = np.random.default_rng(0).random(5000) < 0.045, np.arange(5000)
    found = Evidence.of(5000).running_pvalues(rows, 0.05 - wrong, 0.05)
    assert_allclose(found, [1, *stats.binom.cdf(wrong.cumsum(), rows + 1, 0.05)], 1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_groups_get_nearly_gaffkes_test(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(150, size=1000)
    wrong = rng.random(1000) < rng.beta(0.3, 3.5, 150)[groups]
    evidence = Evidence.of(1000, groups)
    found = evidence.running_pvalues(np.arange(1000), 0.1 - wrong, 0.1)[-1]
    gains = np.append(evidence.totals(0.1 - wrong), -0.9)
    totals = rng.exponential(size=(20_000, len(gains))) @ gains
    assert found == pytest.approx(np.mean(totals < 0), abs=0.015)


@pytest.mark.parametrize(
    "shares",
    [
        lambda rng, n: rng.random(n) < 0.05,
        lambda rng, n: np.where(rng.random(n) < 0.02, 1, 0.03 / 0.98),
        lambda rng, n: rng.beta(0.05, 0.95, n),
        lambda rng, n: rng.uniform(0, 0.1, n),
    ],
)
@pytest.mark.parametrize("n_groups", [30, 150])
def test_the_interval_holds_however_the_errors_are_shared_out(shares, n_groups):
    rng, groups = np.random.default_rng(0), np.arange(n_groups).repeat(20)
    evidence, misses = Evidence.of(len(groups), groups), np.zeros(2)
    for _ in range(300):
        wrong = rng.random(len(groups)) < shares(rng, n_groups)[groups]
        _, low, high = evidence.rate(True, wrong, risk=0.2)
        misses += low > 0.05, high < 0.05
    assert (misses <= stats.binom.isf(0.01, 300, 0.1)).all()


def test_a_mean_gets_students_interval_on_the_groups_means():
    rng = np.random.default_rng(0)
    groups, values = rng.integers(20, size=300), rng.normal(size=300)
    means = pd.Series(values).groupby(groups).mean()
    expected = means.mean(), *stats.ttest_1samp(means, 0).confidence_interval()
    assert Evidence.of(300, groups).mean(values) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        ([None, 1, 0], [0, 1]),
        (np.array([np.nan, 1, 0]), [0, 1]),
        ([np.nan, True, False], [False, True]),
        (np.ma.array([7, 1, 0], mask=[1, 0, 0]), [0, 1]),
        (pd.Series([pd.NA, 1, 0], [5, 5, 2], "Int64"), [0, 1]),
        (pd.Series([None, True, False], dtype="boolean"), [False, True]),
        (pd.Series([None, "b", "a"], dtype="category"), ["a", "b"]),
        (pd.Series([None, "b", "a"]).values, ["a", "b"]),
        (pl.Series([None, "b", "a"]), ["a", "b"]),
        (pl.Series([None, 1, 0]), [0, 1]),
        (np.array(["nan", "None", "a"]), ["a", "None"]),
        (["", "b", "a"], ["a", "b"]),
    ],
)
def test_each_way_to_write_a_missing_label(y, classes):
    labels, _, has_label = read_labels(y, np.array(classes))
    assert has_label.tolist() == [False, True, True]
    assert labels[1:].tolist() == classes[::-1]


RANKS = np.arange(10_000)


def test_the_weights_are_the_inverse_shares():
    has_label = (RANKS >= 8000) | (RANKS % 20 == 0)
    found = sampling_weights(has_label, RANKS < 8000, RANKS, 10_000)
    assert_array_equal(found, np.where(RANKS < 8000, 20, 1))


def test_an_earlier_threshold_is_found():
    has_label = (RANKS >= 7000) | (RANKS % 20 == 0)
    found = sampling_weights(has_label, RANKS < 8000, RANKS, 10_000)
    assert_array_equal(found, np.where(RANKS < 7000, 20, 1))


def test_only_a_stratum_that_chance_could_miss_needs_no_label():
    has_label = (RANKS % 20 == 0) & (RANKS < 9000)
    unknown = np.isnan(sampling_weights(has_label, RANKS < 9000, RANKS, 10_000))
    assert_array_equal(unknown, RANKS >= 9000)
    found = sampling_weights(RANKS % 20 == 0, RANKS < 9990, RANKS, 10_000)
    assert_array_equal(found, 20)


def test_a_thin_band_that_the_audit_missed_counts_with_the_audit():
    has_label = (RANKS >= 8015) | ((RANKS % 20 == 0) & (RANKS < 8000))
    found = sampling_weights(has_label, RANKS < 8000, RANKS, 10_000)
    assert_array_equal(found, np.where(RANKS < 8015, 8015 / 400, 1))
