import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import stats

from skuncertain._torch.dropout.masks import Uniforms


def draw(seed=0, n_passes=20, site=0, shape=(1, 4000)):
    uniforms = Uniforms(seed, n_passes)
    return np.array([uniforms.draw(site, shape, k) for k in range(n_passes)]) / 2**32


@pytest.mark.parametrize("n_passes", [2, 7, 20, 300])
@pytest.mark.parametrize("p", [0.1, 0.25, 0.5])
def test_each_unit_is_dropped_in_its_share_of_passes(n_passes, p):
    dropped = (draw(n_passes=n_passes) < p).sum(axis=0)
    assert np.abs(dropped - p * n_passes).max() < 1


def test_a_pass_is_uniform_and_independent():
    values = draw(shape=(60, 70))
    assert min(stats.kstest(one.ravel(), "uniform").pvalue for one in values) > 1e-4
    for other in (
        np.roll(values, 1, axis=1),
        np.roll(values, 1, axis=2),
        draw(site=1, shape=(60, 70)),
        draw(seed=1, shape=(60, 70)),
    ):
        assert abs(np.corrcoef(values.ravel(), other.ravel())[0, 1]) < 0.015


def test_two_units_are_no_more_alike_than_chance():
    correlations = np.corrcoef(draw(n_passes=200, shape=(300,)).T)
    assert correlations[np.triu_indices(300, 1)].std() < 1.1 / np.sqrt(200)


def test_padding_keeps_an_elements_number():
    assert_array_equal(draw(shape=(1, 9, 5))[:, 0, :4], draw(shape=(4, 5)))
