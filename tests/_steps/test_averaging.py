import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import log_softmax, logsumexp

from skuncertain._steps.averaging import average_members, average_passes
from skuncertain._steps.block import Block


@pytest.mark.parametrize("hold", [np.float64, np.float32, torch.from_numpy])
def test_passes_average_as_in_scipy_whether_or_not_a_row_underflows(hold):
    logits = np.random.default_rng(0).normal(size=(5, 6, 2, 3))
    logits[:, ::2, :, 0] -= 1000
    expected = logsumexp(log_softmax(logits, -1), axis=0) - np.log(5)
    found = np.asarray(average_passes(hold(logits)).log_proba)
    assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


def test_members_count_equally_however_many_passes_they_have():
    sampler = average_passes(np.array([[[0.0, 0, -np.inf]]] * 3))
    block = average_members([sampler, Block(np.array([[0, -np.inf, -np.inf]]))])
    assert_allclose(block.proba, [[0.75, 0.25, 0]])
    assert_allclose(block.samples[:, 0, 0], [0.5, 0.5, 0.5, 1])
