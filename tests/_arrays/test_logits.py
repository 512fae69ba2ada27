import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from skuncertain._arrays.logits import as_logits, log_softmax, make_finite, pick

PRECISION = EPS, TINY = 2.0**-23, 2.0**-126
in_both = pytest.mark.parametrize("hold", [np.asarray, torch.from_numpy])


@in_both
@pytest.mark.parametrize("width", [1, 4])
def test_each_kind_of_output_gives_the_same_probabilities(hold, width):
    z = 3 * np.random.default_rng(0).normal(size=(20, 2, width))
    proba = special.expit(z) if width == 1 else special.softmax(z, axis=-1)
    expected = np.concatenate([1 - proba, proba], -1) if width == 1 else proba
    for output, values in {
        "logits": z,
        "proba": proba,
        "log_proba": np.log(proba),
    }.items():
        found = log_softmax(as_logits(hold(values), output, PRECISION))
        assert_allclose(np.exp(np.asarray(found)), expected)


def test_a_rounded_probability_moves_by_the_precision():
    logits = as_logits(np.array([[0.0], [1.0]]), "proba", PRECISION)
    assert_allclose(logits, [[0, np.log(TINY)], [0, -np.log(EPS / 2)]])


@pytest.mark.parametrize(
    ("row", "output", "message"),
    [
        ([0, np.nan], "logits", "NaN or infinite"),
        ([-np.inf, -np.inf], "logits", "NaN or infinite"),
        ([0.6, 0.6], "proba", "is not that"),
        ([0.4, 0.6], "log_proba", "is not that"),
    ],
)
def test_bad_outputs_are_refused(row, output, message):
    with pytest.raises(ValueError, match=message):
        as_logits(np.array([row]), output, PRECISION)


@in_both
def test_an_impossible_class_becomes_finite_and_stays_last(hold):
    found = make_finite(hold(np.array([[0, -1, -np.inf], [0, -900, -np.inf]])))
    assert_allclose(np.asarray(found), [[0, -1, -52 * np.log(2)], [0, -900, -900]])


@in_both
def test_pick_takes_the_same_column_in_each_pass(hold):
    rng = np.random.default_rng(0)
    values, columns = rng.random((2, 5, 3, 4)), rng.integers(4, size=(5, 3))
    expected = np.take_along_axis(values, columns[None, ..., None], -1)[..., 0]
    assert_array_equal(np.asarray(pick(hold(values), hold(columns))), expected)
