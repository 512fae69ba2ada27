import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

from skuncertain._steps.block import Block
from skuncertain._steps.decisions import Review, Screen, limit_for

BLOCK = Block(np.log([[0.9, 0.1], [0.7, 0.3], [0.2, 0.8]]))


def test_costs_give_the_bayes_decision_and_its_risk():
    scores = Review("review", np.array([[0.0, 1], [4, 0]]), 0.5)(BLOCK).scores
    assert_equal(scores["decision"](), [0, 1, 1])
    assert_allclose(scores["review"](), [0.4, 0.7, 0.2])
    assert_equal(scores["accepted"](), [True, False, True])


@pytest.mark.parametrize(
    ("thresholds", "subgroup", "expected"),
    [
        (0.25, None, [True, False, True]),
        ([0.35, 0.15], None, [True, True, False]),
        ([[0.05, 0.25], [0.35, 0.15]], "shop", [False, True, True]),
    ],
)
def test_each_row_meets_its_own_threshold(thresholds, subgroup, expected):
    block = BLOCK.with_scores(shop=lambda: np.array([[0], [1], [0]]))
    review = Review("least_confidence", None, np.array(thresholds), subgroup)
    assert_equal(review(block).scores["accepted"](), expected)


def test_only_rows_beyond_the_novelty_threshold_go_to_review():
    block = BLOCK.with_scores(features=lambda: np.array([-3.0, 2, 1]))
    block = Screen("features", np.abs, threshold=2)(block)
    scores = Review("least_confidence", None, 1.0)(block).scores
    assert_allclose(scores["review"](), [np.inf, 0.3, 0.2])
    assert_equal(scores["accepted"](), [False, True, True])


def test_a_multilabel_row_gets_the_lowest_threshold_that_applies():
    decision = np.array([[0, 0], [1, 0], [1, 1]])
    assert_equal(limit_for(np.array([0.1, 0.2, 0.3]), decision), [0.1, 0.2, 0.3])
