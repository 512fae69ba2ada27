import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from threadpoolctl import threadpool_limits


@pytest.fixture(autouse=True, scope="session")
def _one_thread():
    """Test processes run side by side, and the nets are tiny."""
    torch.set_num_threads(1)
    with threadpool_limits(1):
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
    np.random.seed(0)  # noqa: NPY002


@pytest.fixture(scope="session")
def load():
    """Read a file of the real data, or skip where there is none."""
    if "SKUNCERTAIN_DATA" not in os.environ:
        pytest.skip("SKUNCERTAIN_DATA is not set")

    def load(name):
        (path,) = Path(os.environ["SKUNCERTAIN_DATA"]).glob(f"*/{name}.*")
        if path.suffix != ".npz":
            return pd.read_csv(path)
        with np.load(path) as arrays:
            return dict(arrays)

    return load
