import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.preprocessing import OneHotEncoder, scale

from skuncertain._arrays.copies import find_originals


def distinct_rows(n_rows):
    return np.random.default_rng(0).normal(size=(n_rows, 3))


def test_each_row_points_to_its_first_copy():
    drawn = np.random.default_rng(1).integers(200, size=300)
    expected = [drawn.tolist().index(row) for row in drawn]
    assert_array_equal(find_originals(distinct_rows(200)[drawn]), expected)


@pytest.mark.parametrize(
    ("n_rows", "n_equal", "are_copies"),
    [(100, 20, True), (100, 21, False), (3000, 30, True), (3000, 31, False)],
)
def test_a_common_row_is_no_copy(n_rows, n_equal, are_copies):
    X = distinct_rows(n_rows)
    X[:n_equal] = 0
    assert (find_originals(X) != np.arange(n_rows)).sum() == are_copies * (n_equal - 1)


def test_rows_that_are_equal_by_chance_are_no_copies():
    rng = np.random.default_rng(0)
    narrow, wide = rng.integers(4, size=(300, 4)), rng.integers(4, size=(150, 20))
    assert len(np.unique(narrow, axis=0)) < 200
    assert_array_equal(find_originals(narrow), range(300))
    assert_array_equal(find_originals(np.r_[wide, wide]), [*range(150)] * 2)


def test_missing_values_are_equal_and_long_ids_are_not():
    ids = 2**60 + np.array([0, 1, 2, 1])
    X = pd.DataFrame({"id": ids, "size": np.nan, "job": ["a", None, None, None]})
    assert_array_equal(find_originals(X), [0, 1, 2, 1])


@pytest.mark.parametrize(
    "X",
    [
        ["ab", "a", "b", "a"],
        [[1, 2], [1], [2, 1], [1]],
        {"a": np.array([1, 2, 3, 2]), "b": np.ones((4, 2, 2), np.float32)},
    ],
)
def test_rows_that_are_no_table(X):
    assert_array_equal(find_originals(X), [0, 1, 2, 1])


@pytest.mark.parametrize("form", ["codes", "dense", "sparse", "scaled"])
@pytest.mark.parametrize("sizes", [(300,), (6, 8, 10)])
def test_categories_repeat_by_chance_in_any_encoding(sizes, form):
    def encode(codes):
        X = OneHotEncoder(sparse_output=form == "sparse").fit_transform(codes)
        return codes if form == "codes" else scale(X) if form == "scaled" else X

    rng = np.random.default_rng(0)
    assert_array_equal(
        find_originals(encode(rng.integers(sizes, size=(900, len(sizes))))), range(900)
    )
    wide = rng.integers(10, size=(300, 8))
    assert_array_equal(find_originals(encode(np.r_[wide, wide[:99]]))[300:], range(99))
