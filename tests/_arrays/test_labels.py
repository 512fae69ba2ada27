import numpy as np
import pytest
from numpy.testing import assert_array_equal

from skuncertain._arrays.labels import as_labels, column_labels, distinct, find_columns


@pytest.mark.parametrize("dtype", [int, np.int8, float, str, object])
def test_shortcuts_agree_with_plain_lookups(dtype):
    for rng in map(np.random.default_rng, range(30)):
        y = rng.integers(rng.integers(-1, 1), rng.integers(2, 6), 12).astype(dtype)
        assert_array_equal(distinct(y), np.unique(y), strict=True)
        for labels in (np.arange(4).astype(dtype), rng.permutation(4).astype(dtype)):
            expected = [labels.tolist().index(v) if v in labels else -1 for v in y]
            assert_array_equal(find_columns(y, labels), expected)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (["a", np.nan], "missing labels"),
        (["a", 1], "mixed types"),
        ([0, 0.5], "continuous"),
        (np.eye(2), "argmax"),
    ],
)
def test_what_is_no_label_is_refused(y, message):
    with pytest.raises(ValueError, match=message):
        as_labels(y)


@pytest.mark.parametrize(
    ("y", "expected"), [([7, 3, 5], [3, 5, 7]), ([2, 0], [0, 1, 2]), ([1], [0, 1])]
)
def test_columns_are_labelled_where_that_is_clear(y, expected):
    assert_array_equal(column_labels(np.array(y), len(expected)), expected)


@pytest.mark.parametrize(
    ("y", "message"),
    [([1, 2], "not clear"), (["a", "b"], "not clear"), ([-100, 0, 1], "padding")],
)
def test_ambiguous_columns_are_refused(y, message):
    with pytest.raises(ValueError, match=message):
        column_labels(np.array(y), 3)
