import numpy as np
import pytest
from numpy.testing import assert_equal

from skuncertain._arrays.answers import Task
from skuncertain._steps import answers
from skuncertain._steps.answers import reduce_answers, sample_answers, share_wrong
from skuncertain._steps.block import Block
from tests._steps.sources import Echo

TASK = Task(class_axis=-1, n_answers=3, ignored=255)


@pytest.mark.parametrize(
    ("how", "expected"),
    [("mean", [2, 0]), ("max", [3, 0]), (None, [[1, 3, 0], [0, 0, 0]])],
)
def test_masked_answers_do_not_count(how, expected):
    values, mask = np.array([[1.0, 3, 9], [5, 5, 5]]), np.array([[1, 1, 0], [0, 0, 0]])
    block = Block(np.zeros((2, 3, 2))).with_scores(mask=lambda: mask == 1)
    assert_equal(reduce_answers(values, block, how), expected)


def test_only_labelled_answers_can_be_wrong():
    says_one = np.tile([-1, 0], (3, 3, 1))
    y = np.array([[1, 1, 0], [-100, 255, -100], [255, 0, 1]])
    assert_equal(share_wrong(Echo(), says_one, y, TASK), [[1 / 3, np.nan, 1 / 2]])


@pytest.mark.parametrize(("limit", "share"), [(10**6, 1), (400, 0.25)])
def test_sampled_answers_keep_their_places(limit, share, monkeypatch):
    monkeypatch.setattr(answers, "MAX_VALUES", limit)
    rng = np.random.default_rng(1)
    X, y = rng.normal(size=(400, 3, 2)), rng.integers(2, size=(400, 3))
    y[:, 1] = 255
    log_proba, true, rows, columns = sample_answers(Echo(), X, y, TASK, 2)
    assert_equal((log_proba, true), (X[rows, columns], y[rows, columns]))
    assert set(columns) == {0, 2}
    assert len(true) / 800 == pytest.approx(share, abs=0.04)
    assert rows.mean() == pytest.approx(200, abs=25)
