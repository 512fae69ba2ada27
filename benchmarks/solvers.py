"""The temperature fit against scikit-learn's, and the ECE against torchmetrics'."""

import tracemalloc
from functools import partial

import numpy as np
import torch
from common import race, show, use_one_thread
from scipy.special import softmax
from sklearn.calibration import (
    _TemperatureScaling,
)  # the solver, with no wrapper's cost
from torchmetrics.functional.classification import multiclass_calibration_error

from skuncertain.calibration import TemperatureScaling
from skuncertain.metrics import expected_calibration_error


def overconfident(n_rows, n_classes, dtype):
    rng = np.random.default_rng(0)
    logits = 3 * rng.standard_normal((n_rows, n_classes))
    y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return (2.5 * logits).astype(dtype), y


def temperature():
    table = {}
    for shape in [(1_000_000, 2), (500_000, 10), (100_000, 100), (25_000, 1000)]:
        for dtype in ("float32", "float64"):
            logits, y = overconfident(*shape, dtype)
            ours, theirs = TemperatureScaling(), _TemperatureScaling()
            times = race({m: partial(m.fit, logits, y) for m in (ours, theirs)}, 3)
            tracemalloc.start()
            ours.fit(logits, y)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            table["{:,} x {:,}".format(*shape), dtype] = {
                "speed-up": times[theirs] / times[ours],
                "ms": 1000 * times[ours],
                "gap in T, millionths": 1e6 * abs(ours.temperature_ * theirs.beta_ - 1),
                "extra memory, in copies": peak / logits.nbytes,
            }
    show("Temperature fit", table, digits=2)


def ece():
    logits, y = overconfident(1_000_000, 10, "float32")
    proba = softmax(logits, axis=1)
    tensors = torch.from_numpy(proba), torch.from_numpy(y)
    times = race(
        {
            "ours": partial(expected_calibration_error, y, proba),
            "torchmetrics": partial(multiclass_calibration_error, *tensors, 10, 10),
        }
    )
    figures = {
        "ms": 1000 * times["ours"],
        "time": times["ours"] / times["torchmetrics"],
    }
    show("ECE of 1,000,000 x 10, against torchmetrics", {"": figures}, digits=2)


if __name__ == "__main__":
    use_one_thread()
    temperature()
    ece()
