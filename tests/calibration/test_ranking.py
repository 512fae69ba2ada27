import warnings

import numpy as np
import pytest
from scipy.special import softmax

from skuncertain.calibration import MatrixScaling, TemperatureScaling


def draw(n_rows, n_classes, seed=0):
    """Return calibrated logits, and their labels."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(n_rows) % n_classes
    return rng.normal(size=(n_rows, n_classes)) + np.eye(n_classes)[y], y


@pytest.mark.filterwarnings("ignore:.*no better than chance")
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("structure", ["vector", "matrix"])
def test_few_rows_never_reverse_the_ranking(structure, n_classes):
    logits, _ = draw(2000, n_classes)
    rng, before = np.random.default_rng(0), softmax(logits, axis=1)
    for _ in range(20):
        scaling = MatrixScaling(structure, labels=range(n_classes))
        scaling.fit(logits[:40], rng.integers(n_classes, size=40))
        assert (np.diag(np.atleast_2d(scaling.coef_)) > 0).all()
        after = scaling.predict_proba(logits[:40])
        assert all(
            np.cov(*pair)[0, 1] > -1e-9
            for pair in zip(before[:40].T, after.T, strict=True)
        )


@pytest.mark.parametrize("structure", ["vector", "matrix"])
def test_a_class_that_the_net_ranks_backwards_gives_a_warning(structure):
    logits, y = draw(3000, 4)
    logits = logits * [1, 1, -1, 1]
    with pytest.warns(UserWarning, match="ranks 1 of the classes no better"):
        proba = MatrixScaling(structure).fit(logits, y).predict_proba(logits)
    assert np.corrcoef(softmax(logits, axis=1)[:, 2], proba[:, 2])[0, 1] > 0


def test_two_swapped_labels_give_a_warning():
    logits, y = draw(3000, 5)
    with pytest.warns(UserWarning, match="ranks 2 of the classes.*mislabelled"):
        MatrixScaling().fit(logits, np.array([1, 0, 2, 3, 4])[y])


def test_a_temperature_warns_of_reversed_labels_and_keeps_the_ranking():
    logits, y = draw(500, 2)
    with pytest.warns(UserWarning, match="no better than chance"):
        assert TemperatureScaling().fit(logits, 1 - y).temperature_ > 0


@pytest.mark.slow
@pytest.mark.parametrize("n_rows", [50, 500])
@pytest.mark.parametrize(
    ("n_classes", "structure"), [(2, "vector"), (5, "vector"), (5, "matrix")]
)
def test_it_is_quiet_where_the_logits_rank_well(n_rows, n_classes, structure):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for seed in range(100):
            MatrixScaling(structure).fit(*draw(n_rows, n_classes, seed))
    assert not caught
