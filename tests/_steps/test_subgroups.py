import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_equal
from scipy import sparse

from skuncertain._steps.subgroups import SubgroupEncoder, find_subgroups

X = np.array([[0, 2], [0, np.nan], [0, 1], [0, 2]])


@pytest.mark.parametrize(
    ("by", "rows"),
    [
        (1, X),
        (1, X.tolist()),
        (1, sparse.csr_matrix(X)),
        ("shop", {"shop": X[:, 1]}),
        ("shop", pd.DataFrame(X, columns=["age", "shop"])),
        (lambda X: X[:, 1], X),
    ],
)
def test_subgroups_are_found_in_any_container(by, rows):
    assert_equal(find_subgroups(by, rows), ([1, 2, None], [1, 2, 0, 1]))
    encoded = SubgroupEncoder(by, (None, 2)).transform(rows)
    assert_equal(encoded, [[1], [0], [-1], [1]])


@pytest.mark.parametrize(
    ("by", "message"),
    [(2, "not a column"), (np.asarray, "one subgroup a row"), (0, "most is 1000")],
)
def test_bad_subgroups_are_refused(by, message):
    with pytest.raises(ValueError, match=message):
        find_subgroups(by, np.arange(2002).reshape(-1, 2))
