import numpy as np
from numpy.testing import assert_allclose
from sklearn.preprocessing import normalize

from skuncertain._steps.block import Block
from skuncertain._steps.probabilities import (
    Arrange,
    Calibrate,
    CorrectBySubgroup,
    Reweight,
)

PROBA = np.random.default_rng(0).dirichlet(np.ones(3), 4)
BLOCK = Block(np.log(PROBA), PROBA[None])


def test_a_temperature_takes_a_root_and_leaves_the_passes():
    block = Calibrate(lambda logits: logits / 2)(BLOCK)
    assert_allclose(block.proba, normalize(np.sqrt(PROBA), "l1"))
    assert block.samples is BLOCK.samples


def test_reweighting_is_bayes_rule_even_against_certainty():
    step = Reweight(np.array([-np.inf, np.log(3), 0]))
    assert_allclose(step(BLOCK).proba, normalize(PROBA * [0, 3, 1], "l1"))
    certain = Block(np.array([[0, -np.inf, -np.inf]]))
    assert_allclose(step(certain).proba, [[0, 0.75, 0.25]])


def test_each_subgroup_has_its_own_correction():
    block = BLOCK.with_scores(shop=lambda: np.array([[1], [0], [0], [1]]))
    step = CorrectBySubgroup("shop", np.c_[[1.0, 2]], np.log([[1, 1, 1], [5, 1, 1]]))
    expected = PROBA.copy()
    expected[[0, 3]] = normalize(PROBA[[0, 3]] ** 2 * [5, 1, 1], "l1")
    assert_allclose(step(block).proba, expected)


def test_columns_follow_the_classes():
    block = Arrange(np.array(["c", "a", "b"]), np.array(["a", "b", "c", "d"]))(BLOCK)
    expected = np.c_[PROBA[:, [1, 2, 0]], np.zeros(4)]
    assert_allclose(block.proba, expected)
    assert_allclose(block.samples, [expected])


def test_a_nets_extra_column_is_dropped():
    block = Arrange(np.arange(2), np.arange(2))(BLOCK)
    assert_allclose(block.proba, normalize(PROBA[:, :2], "l1"))
