"""The report's intervals and verdicts."""

import numpy as np
import pytest
from scipy.special import logit
from scipy.stats import binom

from skuncertain import SelectiveClassifier
from skuncertain.monitoring._batch import Batch
from skuncertain.report._evidence import Sample
from tests.clinic import audited, draw, stated, true_rates

SURE = np.random.default_rng(0).normal(-9, 0.1, (500, 1))
LENIENT = SelectiveClassifier(stated(), max_error=0.1).fit(SURE, [False] * 500)


def verdicts(wrong, names):
    sample = Sample(Batch(LENIENT, np.full((len(wrong), 1), -9.0), wrong, None))
    checks = sample.judge(sample.split(names, np.arange(len(wrong))))
    return [check["verdict"] for check in checks]


@pytest.mark.parametrize(
    ("k", "n", "verdict"),
    # 0.9 ** 35 > 0.025 > 0.9 ** 36, and 0.1 > 0.025 > 0.1 ** 2.
    [(0, 35, "open"), (0, 36, "kept"), (1, 1, "open"), (2, 2, "broken")],
)
def test_verdicts_turn_where_the_binomial_does(k, n, verdict):
    assert verdicts(np.arange(n) < k, [None] * n) == [verdict]


def test_many_subgroups_at_the_limit_rarely_get_any_verdict():
    rng, names = np.random.default_rng(0), list(range(20)) * 100
    runs = [verdicts(rng.random(2000) < 0.1, names) for _ in range(100)]
    assert np.mean([set(run) != {"open"} for run in runs]) <= 0.05


def test_a_broken_promise_comes_first():
    names, errors = np.repeat([0, 1, 2], 100), np.repeat([0, 10, 40], 100)
    wrong = np.arange(300) % 100 < errors
    assert verdicts(wrong, names.tolist()) == ["broken", "open", "kept"]


def test_a_small_subgroups_bias_is_not_lost_among_bins():
    X, y = logit(np.linspace(0.02, 0.1, 40))[:, None], np.arange(40) % 4 == 0
    found = Sample(Batch(stated(), X, y, None)).measure(np.arange(40))
    # The gap is 0.25 - 0.06, less the variance of the frequency.
    expected = np.sqrt(0.19**2 - 0.25 * 0.75 / 39)
    assert found["calibration"].value == pytest.approx(expected)


@pytest.mark.parametrize(("size", "share"), [(1, 0.05), (20, 1), (20, 0.05)])
def test_the_intervals_hold_for_groups_and_audits(size, share):
    rng = np.random.default_rng(0)
    model = SelectiveClassifier(stated(), max_miss={True: 0.05}, random_state=0)
    truth, misses = true_rates(model.fit(*draw(rng, 3000)[:2])), np.zeros(4)
    for _ in range(60):
        X, y, groups = draw(rng, np.full(3000 // size, size), 0.9)
        sample = Sample(Batch(model, X, audited(rng, model, X, y, share), groups))
        found, (check,) = (
            sample.measure(rows := np.arange(3000)),
            sample.judge({0: rows}),
        )
        figures = found["accuracy"], found["error"], found["accepted"], check["rate"]
        values = (
            1 - truth["error"],
            *map(truth.get, ["max_error", "accepted", "max_miss"]),
        )
        misses += [
            not f.low <= v <= f.high for f, v in zip(figures, values, strict=True)
        ]
    assert (misses <= binom.isf(0.01, 60, 0.05)).all()
