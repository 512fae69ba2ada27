import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_array_equal
from scipy import sparse
from torch.utils.data import TensorDataset

from skuncertain._arrays.rows import count_rows, in_order_of, iter_chunks, take_rows

# How to hold a table, and how to get it back.
CONTAINERS = {
    "list": (np.ndarray.tolist, np.array),
    "frame": (lambda X: pd.DataFrame(X, index=range(7, 0, -1)), np.array),
    "sparse": (sparse.coo_matrix, lambda X: X.toarray()),
    "dict": (lambda X: {"a": torch.tensor(X)}, lambda X: X["a"].numpy()),
    "Dataset": (
        lambda X: TensorDataset(torch.tensor(X)),
        lambda X: [X[row][0].tolist() for row in range(len(X))],
    ),
}


@pytest.mark.parametrize(("hold", "read"), CONTAINERS.values(), ids=CONTAINERS)
def test_rows_are_taken_by_position(hold, read):
    X, rows = np.arange(14).reshape(7, 2), np.array([5, 1, 1])
    assert_array_equal(read(take_rows(hold(X), rows)), X[rows])
    chunks = list(iter_chunks(hold(X), 3))
    assert list(map(count_rows, chunks)) == [3, 3, 1]
    assert_array_equal(np.vstack(list(map(read, chunks))), X)


def test_unknown_names_stay_in_place_when_sorting():
    assert in_order_of(list("abc"), list("cxayb")) == list("axbyc")
