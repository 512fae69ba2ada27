from datetime import date

import numpy as np
import pandas as pd
from numpy.testing import assert_array_equal

from skuncertain._arrays.columns import as_numbers, as_seconds, as_words, split_columns


def test_a_list_keeps_its_numbers_beside_strings():
    numbers, words = split_columns([[1.5, "a"], [None, np.nan], [True, 2.0]])
    assert_array_equal(as_numbers(numbers), [1.5, np.nan, 1])
    assert as_words(words).tolist() == ["a", "", "2"]


def test_times_count_seconds_in_utc():
    naive = pd.to_datetime(["1970-01-02", None])
    zoned, days = naive.tz_localize("+01:00"), [date(1970, 1, 2), None]
    columns = split_columns(pd.DataFrame({"a": naive, "b": zoned, "c": days}))
    expected = [[86_400, np.nan], [82_800, np.nan], [86_400, np.nan]]
    assert_array_equal(list(map(as_seconds, columns)), expected)
