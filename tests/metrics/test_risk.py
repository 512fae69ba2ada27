import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skuncertain import MCDropoutClassifier, predict_uncertainty
from skuncertain.metrics import aurc, neg_aurc_scorer, risk_coverage_curve
from tests import toys


def draw(seed, n_rows):
    rng = np.random.default_rng(seed)
    return rng.integers(2, size=(2, n_rows)), rng.integers(3, size=n_rows), rng


@pytest.mark.parametrize("seed", range(8))
def test_aurc_averages_every_order_of_tied_rows(seed):
    (true, predicted), uncertainty, _ = draw(seed, 6)
    areas = []
    for tie_break in itertools.permutations(range(6)):
        wrong = (true != predicted)[np.lexsort((tie_break, uncertainty))]
        areas.append(np.mean(wrong.cumsum() / np.arange(1, 7)))
    assert aurc(true, predicted, uncertainty) == pytest.approx(np.mean(areas))


@pytest.mark.parametrize("seed", range(4))
def test_curve_is_what_each_threshold_gives(seed):
    (true, predicted), uncertainty, _ = draw(seed, 50)
    names = pd.Series(np.array(["no", "yes"])[true], index=range(50, 0, -1))
    curve = risk_coverage_curve(names, np.array(["no", "yes"])[predicted], uncertainty)
    assert len(curve[0]) == 3
    for coverage, risk, threshold in zip(*curve, strict=True):
        accepted = uncertainty <= threshold
        assert coverage == pytest.approx(accepted.mean())
        assert risk == pytest.approx((true != predicted)[accepted].mean())


@pytest.mark.parametrize("function", [aurc, risk_coverage_curve])
def test_weights_equal_repeated_rows(function):
    labels, _, rng = draw(0, 40)
    rows, counts = [*labels, rng.random(40)], rng.integers(4, size=40)
    repeated = function(*(column.repeat(counts) for column in rows))
    assert_allclose(function(*rows, sample_weight=counts), repeated)
    assert_allclose(function(*rows, sample_weight=[0.01] * 40), function(*rows))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (([], [], []), "0 sample"),
        (([0, 1], [0], [1, 2]), "inconsistent"),
        (([0, 1], [0, 1], [1]), "one number a row"),
        (([0, 1], [0, 1], [1, np.nan]), "NaN"),
        ((["0", "1"], [0, 1], [1, 2]), "both as strings"),
        (([0, 1], [0.2, 0.9], [1, 2]), "continuous"),
    ],
)
def test_bad_input(rows, message):
    with pytest.raises(ValueError, match=message):
        aurc(*rows)


def test_scorer_reaches_through_a_pipeline():
    X, y = toys.blobs()
    model = make_pipeline(StandardScaler(), MCDropoutClassifier(toys.net())).fit(X, y)
    expected = aurc(y, model.predict(X), predict_uncertainty(model, X))
    assert neg_aurc_scorer(model, X, y) == -expected
