"""The statistical promises of the metrics, by simulation with a known true error."""

from functools import cache

import numpy as np
import pytest
from scipy.special import expit, logit
from scipy.stats import beta, binom, norm

from skuncertain import metrics
from skuncertain.metrics import calibration_error_interval, calibration_test

# The distribution of the stated probability, and the true one as a function of it.
WORLDS = {
    "calibrated": (beta(1, 1), lambda p: p),
    "calibrated and sure": (beta(5, 0.3), lambda p: p),
    "calibrated and unsure": (beta(20, 20), lambda p: p),
    "slightly off": (beta(2, 2), lambda p: p * 0.96),
    "overconfident": (beta(0.5, 0.5), lambda p: expit(logit(p) / 2)),
    "overconfident and sure": (beta(5, 0.2), lambda p: p - 0.03),
    "off in one place": (beta(1, 1), lambda p: p + 0.2 * (abs(p - 0.45) < 0.05)),
    "underconfident": (beta(2, 2), lambda p: expit(logit(p) * 4)),
    "reversed": (beta(1, 1), lambda p: 1 - p),
}


def samples(world, n_runs, n_rows=1000):
    stated, truth = WORLDS[world]
    rng = np.random.default_rng(0)
    for _ in range(n_runs):
        proba = stated.rvs(n_rows, random_state=rng)
        yield rng.random(n_rows) < truth(proba), proba


@cache
def true_error(world):
    stated, truth = WORLDS[world]
    proba = stated.ppf((np.arange(20_000) + 0.5) / 20_000)
    return np.sqrt(np.mean((truth(proba) - proba).reshape(10, -1).mean(axis=1) ** 2))


def mean_error(error, world):
    return np.mean([error(*sample) for sample in samples(world, 200)])


def test_debiased_error_is_small_when_calibrated_and_right_when_not():
    plain = mean_error(metrics.expected_calibration_error, "calibrated")
    assert mean_error(metrics.debiased_calibration_error, "calibrated") < 0.6 * plain
    estimate = mean_error(metrics.debiased_calibration_error, "overconfident")
    assert estimate == pytest.approx(true_error("overconfident"), rel=0.04)


@pytest.mark.slow
@pytest.mark.parametrize("n_rows", [60, 1000])
@pytest.mark.parametrize("world", WORLDS)
def test_interval_covers_the_truth(world, n_rows):
    runs = samples(world, 300, n_rows)
    low, high = np.array([calibration_error_interval(*run) for run in runs]).T
    assert np.mean((low <= true_error(world)) & (true_error(world) <= high)) >= 0.93
    assert n_rows < 1000 or np.max(high - low) < 0.09


def test_interval_without_a_single_miss():
    low, high = calibration_error_interval([1] * 20, [1.0] * 20)
    assert low == 0
    assert high == pytest.approx(1 - 0.025 ** (1 / 20), abs=0.02)  # Clopper-Pearson


@pytest.mark.parametrize("scale", [1e-9, 500, 1e14])
def test_weights_add_no_evidence(scale):
    y, proba = next(samples("overconfident", 1))
    counts = np.arange(len(y)) % 4
    for figure in (calibration_error_interval, metrics.debiased_calibration_error):
        assert figure(y, proba, sample_weight=np.full(len(y), scale)) == pytest.approx(
            figure(y, proba)
        )
        assert figure(y, proba, sample_weight=scale * counts) == pytest.approx(
            figure(y, proba, sample_weight=counts)
        )


def grouped(n_groups, size, correlation, rate, spread, temperature=1):
    """Yield labels and probabilities whose noise is shared within a group."""
    rng = np.random.default_rng(0)
    for _ in range(150):
        sizes = size or np.ceil(rng.pareto(1.2, n_groups)).clip(1, 100).astype(int)
        groups = np.arange(n_groups).repeat(sizes)
        shared, own = rng.normal(size=(2, n_groups)), rng.normal(size=(2, len(groups)))
        noise = correlation**0.5 * shared[:, groups] + (1 - correlation) ** 0.5 * own
        logits = logit(rate) + spread * noise[0]
        yield norm.cdf(noise[1]) < expit(logits / temperature), expit(logits), groups


def rejections(runs):
    """Return how often the test rejects, and how often the interval excludes 0."""
    found = []
    for y, proba, groups in runs:
        options = {"groups": groups, "labels": [False, True]}
        test = calibration_test(y, proba, n_resamples=39, random_state=0, **options)
        low, _ = calibration_error_interval(y, proba, **options)
        found.append((test.pvalue <= 0.05, low > 0))
    return np.sum(found, axis=0)


@pytest.mark.parametrize(
    "design",
    [
        (200, 10, 0.5, 0.3, 2),
        (30, 50, 0.9, 0.3, 2),
        (100, None, 0.9, 0.3, 2),
        (200, 20, 1, 0.002, 0.5),
    ],
)
def test_calibrated_groups_are_seldom_rejected(design):
    assert (rejections(grouped(*design)) <= binom.isf(0.01, 150, 0.05)).all()


def test_groups_still_show_a_real_error():
    assert (rejections(grouped(200, 10, 0.5, 0.3, 2, temperature=1.5)) > 110).all()


def test_each_group_counts_equally():
    y, proba = next(samples("overconfident", 1))
    groups = np.arange(len(y)).repeat(1 + 4 * y)
    options = {"random_state": 0, "n_resamples": 9, "strategy": "uniform"}
    alone = calibration_test(y, proba, **options)
    found = calibration_test(y[groups], proba[groups], groups=groups, **options)
    assert found.statistic == pytest.approx(alone.statistic)
    assert calibration_test(y, proba, groups=np.arange(len(y)), **options) == alone


def test_rare_labels_are_seldom_rejected():
    rng, proba = np.random.default_rng(0), np.full((200, 5), 0.002)
    runs = [(rng.random((200, 5)) < proba, proba) for _ in range(150)]
    assert np.sum(pvalues(runs) <= 0.05) <= binom.isf(0.01, 150, 0.05)


def pvalues(runs, **options):
    return np.array(
        [
            calibration_test(*run, n_resamples=99, random_state=i, **options).pvalue
            for i, run in enumerate(runs)
        ]
    )


@pytest.mark.slow
@pytest.mark.parametrize("weights", [None, np.linspace(0.1, 3, 1000)])
@pytest.mark.parametrize("world", ["calibrated", "calibrated and sure"])
def test_level(world, weights):
    found = pvalues(samples(world, 400), sample_weight=weights)
    low, high = binom.interval(0.99, 400, 0.05)
    assert low <= np.sum(found <= 0.05) <= high


def test_power_against_a_gap_of_eight_points():
    rng = np.random.default_rng(0)
    proba = rng.uniform(0.3, 0.8, (200, 1000))
    runs = zip(rng.random(proba.shape) < proba - 0.08, proba, strict=True)
    assert np.mean(pvalues(runs) <= 0.05) >= 0.9


@pytest.mark.parametrize("weights", [None, [500] * 10])
def test_pvalue_is_the_binomial_tail(weights):
    y = [1] * 8 + [0] * 2
    options = {"sample_weight": weights, "n_resamples": 9999, "random_state": 0}
    result = calibration_test(y, [0.5] * len(y), **options)
    assert result.statistic == pytest.approx(0.3)
    assert result.pvalue == pytest.approx(2 * binom.cdf(2, 10, 0.5), abs=0.01)


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (calibration_test, {"kind": "classwise"}),
        (calibration_test, {"n_resamples": 0}),
        (calibration_error_interval, {"kind": "classwise"}),
        (calibration_error_interval, {"confidence_level": 95}),
    ],
)
def test_bad_options(function, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        function([0, 1], [0.2, 0.7], **options)
