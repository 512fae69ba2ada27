import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_array_equal

from skuncertain._arrays.validation import (
    check_groups,
    check_weights,
    count_effective_rows,
    count_fitted_rows,
)

IDS = [2**60 + 1, 2**60, 2**60 + 1]


@pytest.mark.parametrize(
    "groups",
    [
        IDS,
        ["b", "a", "b"],
        [0.5, 0.25, 0.5],
        np.array([[2], [1], [2]]),
        torch.tensor(IDS),
        pd.Series(IDS, index=[7, 5, 6], dtype="Int64"),
        pd.Series(["b", "a", "b"], dtype="category"),
        pd.DataFrame({"shop": ["b", "a", "b"]}),
        pd.to_datetime(["2021", "2020", "2021"]),
    ],
)
def test_groups_can_be_sorted_whatever_holds_them(groups):
    codes = np.unique(check_groups(groups, 3), return_inverse=True)[1]
    assert_array_equal(codes, [1, 0, 1])


@pytest.mark.parametrize(
    "groups",
    [
        [1, np.nan, 2],
        ["a", None, "b"],
        ["a", np.nan, "b"],
        pd.Series(["a", None, "b"]),
        pd.Series(["a", None, "b"], dtype="category"),
        pd.Series([1, None, 2], dtype="Int64"),
        pd.to_datetime(["2020", None, "2021"]),
        np.array(["2020", "NaT", "2021"], "M8[ns]"),
    ],
)
def test_missing_groups_are_refused(groups):
    with pytest.raises(ValueError, match="groups has missing values"):
        check_groups(groups, 3)


@pytest.mark.parametrize("groups", [[1, 2], np.ones((3, 2)), [[1, 2, 3]], "abc"])
def test_groups_need_one_value_a_row(groups):
    with pytest.raises(ValueError, match="each of the 3 rows"):
        check_groups(groups, 3)


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1], "shape"), ([1, -1], "negative"), ([0, 0], "zero"), ([1, np.nan], "NaN")],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(ValueError, match=message):
        check_weights(weights, 2)


def test_only_a_fit_takes_small_whole_weights_for_repeats():
    assert count_fitted_rows(np.array([1.0, 3, 0])) == 4
    assert count_fitted_rows(np.array([500.0, 1500])) == pytest.approx(16 / 10)
    for scale in (1e-200, 0.1, 1, 100.1):
        assert count_effective_rows(scale * np.array([1, 3])) == pytest.approx(16 / 10)
