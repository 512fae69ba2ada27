"""Set-up for the tests and the docstring examples alike."""

import gc

import matplotlib
import pytest
from matplotlib import pyplot

matplotlib.use("agg")


def pytest_collection_finish():
    """Spare the garbage collector all that the imports have made."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")
