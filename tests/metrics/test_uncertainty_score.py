import numpy as np
import pytest
from numpy.testing import assert_allclose

from skuncertain import MCDropoutClassifier
from skuncertain.metrics import uncertainty_score
from tests import toys


def test_it_agrees_with_a_sampler():
    X, y = toys.blobs()
    model = MCDropoutClassifier(toys.net(), n_passes=4).fit(X, y)
    samples = model.sample_proba(X)
    for measure in ["auto", "mutual_information", "margin", lambda p, s: s.max((0, 2))]:
        expected = model.predict_uncertainty(X, measure=measure)
        assert_allclose(
            uncertainty_score(samples, measure=measure), expected, atol=1e-12
        )


@pytest.mark.parametrize("proba", [[0.2, 1.0], [[0.2], [1]], [[0.8, 0.2], [0, 1]]])
def test_binary_forms(proba):
    assert_allclose(uncertainty_score(proba), [0.2, 0])


@pytest.mark.parametrize(
    ("proba", "measure", "message"),
    [
        ([[2.0, -1]], "auto", "softmax"),
        ([[np.nan, 1]], "auto", "NaN"),
        ([[[0.5, 0.5]]], "auto", "two passes"),
        ([[0.5, 0.5]], "variance", "several predictions"),
        ([[0.5, 0.5]], "review", "SelectiveClassifier"),
        ([[0.5, 0.5]], lambda p, s: p, "one number a row"),
        ([[0.5, 0.5]], lambda p, s: [np.nan], "NaN"),
    ],
)
def test_bad_input(proba, measure, message):
    with pytest.raises(ValueError, match=message):
        uncertainty_score(proba, measure=measure)
