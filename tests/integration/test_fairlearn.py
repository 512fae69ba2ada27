"""Calibration by subgroup, with the real package."""

from functools import partial

import numpy as np
import pytest
from fairlearn.metrics import MetricFrame

from skuncertain import metrics

ERRORS = {
    "ECE": metrics.expected_calibration_error,
    "debiased": metrics.debiased_calibration_error,
    "smooth": metrics.smooth_calibration_error,
}


def test_subgroups_show_errors_that_cancel_overall():
    rng = np.random.default_rng(0)
    shift = rng.choice([-0.15, 0, 0.15], 30_000)
    proba = rng.uniform(0.2, 0.8, len(shift))
    y = rng.random(len(shift)) < proba + shift
    table = MetricFrame(
        metrics=ERRORS, y_true=y, y_pred=proba, sensitive_features=shift
    )
    assert table.overall.max() < 0.02
    for group, errors in table.by_group.iterrows():
        assert errors.to_numpy() == pytest.approx(abs(group), abs=0.02)


@pytest.mark.parametrize("metric", ERRORS.values())
def test_many_classes_with_weights_and_a_group_that_lacks_a_class(metric):
    rng = np.random.default_rng(0)
    labels = np.array(["a", "b", "c"])
    proba, y = rng.dirichlet([1, 1, 1], 300), rng.choice(labels, 300)
    group = np.where((y != "b") & (rng.random(300) < 0.5), "north", "south")
    weights = rng.random(300)
    table = MetricFrame(
        metrics={"error": partial(metric, labels=labels)},
        y_true=y,
        y_pred=proba,
        sensitive_features=group,
        sample_params={"error": {"sample_weight": weights}},
    )
    for name in ["north", "south"]:
        rows = group == name
        alone = metric(y[rows], proba[rows], labels=labels, sample_weight=weights[rows])
        assert table.by_group["error"][name] == pytest.approx(alone)
