"""Time and peak memory of every estimator and metric, at ten times the usual size."""

import multiprocessing
import resource
import time
import warnings
from functools import partial

import numpy as np
import pandas as pd
from common import show, use_one_thread
from matplotlib.figure import Figure
from scipy.special import softmax

import skuncertain as sku
from skuncertain import calibration, metrics, plot
from skuncertain.model_selection import cross_val_uncertainty

SIZES = {"usual": (10_000, 10), "10x rows": (100_000, 10), "10x classes": (10_000, 100)}
NET = sku.MLPNet(module__hidden=32, max_epochs=1)


def table(n_rows, n_classes):
    """Return logits, which serve as X too, and labels as a pandas string column."""
    rng = np.random.default_rng(0)
    logits = 3 * rng.standard_normal((n_rows, n_classes), dtype=np.float32)
    y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return logits, pd.Series([f"class {label:03}" for label in y])


def estimator(model):
    return lambda X, y, proba: sku.predict_frame(model.fit(X, y), X)


def metric(function):
    return lambda X, y, proba: function(y, proba)


def of_errors(function):
    return lambda X, y, proba: function(y, np.roll(y, 1), X[:, 0])


def on_axes(display):
    return lambda *args: display.from_predictions(*args, ax=Figure().subplots())


JOBS = {
    "MLPNet": estimator(NET),
    "TabularNet": estimator(sku.TabularNet(max_epochs=1)),
    **{
        name: estimator(getattr(sku, name)(NET))
        for name in sku.__all__
        if name.endswith("Classifier")
    },
    "  with a promise": estimator(sku.SelectiveClassifier(NET, max_error=0.3)),
    **{name: estimator(getattr(calibration, name)()) for name in calibration.__all__},
    **{
        name: metric(getattr(metrics, name))
        for name in metrics.__all__
        if "calibration" in name
    },
    "  classwise": metric(
        partial(metrics.expected_calibration_error, kind="classwise")
    ),
    "aurc": of_errors(metrics.aurc),
    "risk_coverage_curve": of_errors(metrics.risk_coverage_curve),
    "uncertainty_score": lambda X, y, proba: metrics.uncertainty_score(proba),
    "cross_val_uncertainty": lambda X, y, proba: cross_val_uncertainty(NET, X, y, cv=2),
    "ReliabilityDisplay": metric(on_axes(plot.ReliabilityDisplay)),
    "RiskCoverageDisplay": of_errors(on_axes(plot.RiskCoverageDisplay)),
    "UncertaintyDisplay": lambda X, y, proba: on_axes(plot.UncertaintyDisplay)(
        y, proba, X[:, 0]
    ),
}


def measure(name):
    """Return the seconds and the extra peak megabytes of one job on `DATA`."""
    before, start = resource.getrusage(resource.RUSAGE_SELF), time.process_time()
    JOBS[name](*DATA)
    seconds, after = (
        time.process_time() - start,
        resource.getrusage(resource.RUSAGE_SELF),
    )
    return seconds, (after.ru_maxrss - before.ru_maxrss) / 1024


if __name__ == "__main__":
    use_one_thread()
    warnings.simplefilter("ignore")  # the nets barely train
    X, y = table(1000, 3)
    for job in JOBS.values():  # imports are then behind us
        job(X, y, softmax(X, axis=1))
    results = {name: {} for name in JOBS}
    for size, shape in SIZES.items():
        X, y = table(*shape)
        DATA = X, y, softmax(X, axis=1)
        # A process for each job, so that no earlier peak hides its own.
        with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
            for name, (seconds, peak) in zip(
                JOBS, pool.map(measure, JOBS, 1), strict=True
            ):
                results[name] |= {f"{size}, s": seconds, f"{size}, MB": peak}
    show("Growth", results, digits=2)
