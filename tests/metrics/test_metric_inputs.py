"""What every calibration metric does with its arguments."""

import numpy as np
import pytest

from skuncertain import metrics

ERRORS = [
    getattr(metrics, n) for n in metrics.__all__ if n.endswith("calibration_error")
]
every_error = pytest.mark.parametrize("error", ERRORS)
THIRDS = [[0.5, 0.3, 0.2]] * 2


@every_error
@pytest.mark.parametrize(
    ("y", "proba", "options", "message"),
    [
        ([0], [[2, -1]], {}, "softmax or sigmoid"),
        ([0, 1], [[0.5, 0.4]] * 2, {}, "sum to 1"),
        ([0, 1], [0.5, 1.1], {}, "between 0 and 1"),
        ([], [], {}, "0 sample"),
        ([0, 1], [0.5, np.nan], {}, "NaN"),
        ([0, np.nan], [0.5, 0.5], {}, "NaN"),
        (["a", np.nan], [0.5, 0.5], {}, "missing labels"),
        (["a", None], [0.5, 0.5], {}, "missing labels"),
        ([0.2, 0.7], [0, 1], {}, "continuous"),
        ([[0, 1], [1, 0]], [0.5, 0.5], {}, "Multilabel"),
        ([0, 1, 1], [0.5, 0.5], {}, "inconsistent"),
        ([0, 1], [0.5, 0.5], {"sample_weight": [1, -1]}, "negative"),
        ([0, 1], [0.5, 0.5], {"sample_weight": [0, 0]}, "zero"),
        ([0, 1], [0.5, 0.5], {"sample_weight": [1]}, "one weight a row"),
        ([0, 1], [0.5, 0.5], {"kind": "top"}, "kind must be"),
        ([0, 1], [0.5, 0.5], {"pos_label": "1"}, "pos_label"),
        ([0, 1], [0.5, 0.5], {"labels": ["0", "1"]}, "None of y_true"),
        ([0, 1], [0.5, 0.5], {"labels": [0, 0]}, "twice"),
        ([0, 1], THIRDS, {"labels": [0, 1]}, "2 labels for 3"),
        ([1, 2], THIRDS, {}, "Pass `labels`"),
        (["a", "a"], [0.5, 0.5], {}, "Pass `labels`"),
        ([0, 1], THIRDS, {"kind": "positive"}, "go together"),
        ([0, 1], THIRDS, {"pos_label": 1}, "go together"),
    ],
)
def test_bad_input(error, y, proba, options, message):
    with pytest.raises(ValueError, match=message):
        error(y, proba, **options)


def draw(seed, n_rows=300):
    rng = np.random.default_rng(seed)
    n_classes = rng.integers(2, 5)
    proba = rng.dirichlet(np.ones(n_classes), 60)[rng.integers(60, size=n_rows)]  # ties
    return rng.integers(n_classes, size=n_rows), proba, rng


@pytest.mark.parametrize(
    "error", [e for e in ERRORS if e is not metrics.debiased_calibration_error]
)
@pytest.mark.parametrize("kind", ["auto", "top_label", "classwise"])
@pytest.mark.parametrize("seed", range(4))
def test_weights_equal_repeated_rows(error, kind, seed):
    y, proba, rng = draw(seed)
    counts = rng.integers(4, size=len(y))
    repeated = error(y.repeat(counts), proba.repeat(counts, axis=0), kind=kind)
    assert error(y, proba, kind=kind, sample_weight=counts) == pytest.approx(repeated)


@every_error
@pytest.mark.parametrize("seed", range(4))
def test_order_of_rows_and_columns_is_irrelevant(error, seed):
    y, proba, rng = draw(seed)
    rows, columns = rng.permutation(len(y)), rng.permutation(proba.shape[1])
    names = np.array(list("wxyz"))
    shuffled = error(
        names[y[rows]], proba[rows][:, columns], labels=names[columns], kind="classwise"
    )
    assert shuffled == pytest.approx(error(y, proba, kind="classwise"))


@pytest.mark.parametrize("strategy", ["uniform", "quantile"])
def test_absurd_n_bins_allocates_nothing(strategy):
    error = metrics.expected_calibration_error
    assert error([0, 1], [0.2, 0.6], n_bins=10**15, strategy=strategy) == pytest.approx(
        0.3
    )
    for n_bins in (0, 2.5, 10**30):
        with pytest.raises((TypeError, ValueError), match="n_bins"):
            error([0, 1], [0.2, 0.6], n_bins=n_bins, strategy=strategy)
