"""What fails only with many rows or classes. `benchmarks/growth.py` has the times."""

import tracemalloc

import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.frozen import FrozenEstimator
from sklearn.naive_bayes import GaussianNB

from skuncertain import SelectiveClassifier, TemperatureCalibratedClassifier
from skuncertain.plot import ReliabilityDisplay
from tests import toys


class Counted(str):
    """A label that counts how often it is compared."""

    calls = 0
    __hash__ = str.__hash__

    def __eq__(self, other):
        Counted.calls += 1
        return str.__eq__(self, other)

    def __ne__(self, other):
        return not self == other


@pytest.mark.parametrize("wrap", [TemperatureCalibratedClassifier, SelectiveClassifier])
def test_string_labels_are_compared_a_few_times_a_row(wrap):
    X, y = toys.blobs(3000)
    labels = np.array([Counted(label) for label in y], dtype=object)
    Counted.calls = 0
    wrap(GaussianNB()).fit(X, labels)
    assert 0 < Counted.calls < 40 * len(y)


@pytest.mark.parametrize("options", [{"max_error": 0.3}, {"review_fraction": 0.1}])
def test_more_rows_never_hurt(options):
    rng = np.random.default_rng(0)
    logits = np.column_stack([np.zeros(500_000), rng.normal(size=500_000)])
    y = rng.random(500_000) < expit(logits[:, 1])
    given = FrozenEstimator(toys.Softmax().fit(logits))
    model = SelectiveClassifier(given, measure="entropy", random_state=0, **options)
    few, many = (
        model.fit(logits[:n], y[:n]).accept(logits).mean() for n in (30_000, None)
    )
    assert many > few - 0.01 > 0.8


def lookup(n_classes):
    """A net that predicts the class that its one column names."""
    classes = torch.arange(n_classes)
    return toys.frozen(toys.Forward(lambda m, x: 9.0 * (x == classes)))


@pytest.mark.slow
@pytest.mark.parametrize("n_classes", [1000, 4000])
def test_many_sorted_string_labels(n_classes):
    rng = np.random.default_rng(0)
    y = np.arange(5000) % n_classes
    X = np.where(rng.random(len(y)) < 0.92, y, rng.permutation(y))[:, None]
    names = np.array([f"{label:05}" for label in range(n_classes)])
    model = SelectiveClassifier(lookup(n_classes), max_error=0.2)
    tracemalloc.start()
    model.fit(X, names[y])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e4 * n_classes
    if n_classes == 1000:
        with pytest.raises(ValueError, match="another order"):
            model.fit(X, rng.permutation(names)[y])


def test_a_net_at_chance_is_not_accused_of_another_order():
    rng = np.random.default_rng(0)
    names = np.array([f"{label:02}" for label in range(30)])
    for _ in range(10):
        X, y = rng.integers(30, size=(1000, 1)), names[rng.integers(30, size=1000)]
        with pytest.warns(UserWarning, match="same uncertainty"):
            SelectiveClassifier(lookup(30)).fit(X, y)


def test_huge_weights_do_not_narrow_the_band():
    display = ReliabilityDisplay.from_predictions(
        [0, 1, 1, 0], [0.3, 0.3, 0.8, 0.8], sample_weight=[1e17] * 4
    )
    assert display.band.tolist() == [[0, 0], [1, 1]]
