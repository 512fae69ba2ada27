"""What wrapping a net costs: in log loss, and in the time of a search."""

import tempfile
import time
import warnings
from functools import partial

import numpy as np
from common import TABLES, column_encoder, load_table, race, show, use_one_thread
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_classification
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, StratifiedShuffleSplit
from skorch import NeuralNetClassifier
from torch import nn
from torch.optim import Adam

from skuncertain import (
    MCDropoutClassifier,
    MLPNet,
    SelectiveClassifier,
    TemperatureCalibratedClassifier,
)
from skuncertain.metrics import neg_ece_scorer


def split(name, seed, n_rows):
    """Train on `n_rows`, or on two thirds of a smaller table. Test on 4,000 at most."""
    X, y = load_table(name, seed, n_rows + 4000)
    n_rows = min(n_rows, max(1000, 2 * len(y) // 3))
    X = column_encoder().fit(X[:n_rows]).transform(X)
    is_known = np.isin(y[n_rows:], y[:n_rows])
    return (X[:n_rows], y[:n_rows]), (X[n_rows:][is_known], y[n_rows:][is_known])


def log_loss_ratios():
    settings = {
        "default": {},
        "shrinkage=False": {"shrinkage": False},
        "cv=0.2": {"cv": 0.2},
    }
    table = {}
    for n_rows in (1000, 4000):
        ratios = {name: [] for name in settings}
        for name in TABLES:
            for seed in range(3):
                train, (X, y) = split(name, seed, n_rows)
                net = MLPNet(random_state=seed)
                bare = net.fit(*train).predict_proba(X)
                for setting, options in settings.items():
                    model = TemperatureCalibratedClassifier(
                        net, random_state=seed, **options
                    )
                    proba = model.fit(*train).predict_proba(X)
                    if "cv" not in options:
                        assert (proba.argmax(axis=1) == bare.argmax(axis=1)).all()
                    losses = [
                        log_loss(y, p, labels=net.classes_) for p in (proba, bare)
                    ]
                    ratios[setting].append(losses[0] / losses[1])
        for setting, values in ratios.items():
            table[f"{n_rows} rows, {setting}"] = {
                "mean": np.mean(values),
                "worst": max(values),
            }
    show("Log loss of a temperature around MLPNet, over the bare net's", table)


def search_times(name, net):
    (X, y), _ = split(name, 0, 4000)
    rates = [0.001, 0.003]

    def search(model, grid):
        GridSearchCV(model, grid, cv=3, scoring="neg_log_loss").fit(X, y)

    def ours(has_memory):
        grid = {
            "estimator__estimator__lr": rates,
            "estimator__shrinkage": [True, False],
            "review_fraction": [0.1, 0.2, 0.3],
        }
        with tempfile.TemporaryDirectory() as folder:
            model = SelectiveClassifier(TemperatureCalibratedClassifier(net))
            search(model.set_params(memory=folder if has_memory else None), grid)

    def peer():
        holdouts = [
            StratifiedShuffleSplit(1, test_size=0.2, random_state=s) for s in (0, 1)
        ]
        methods = ["sigmoid", "isotonic", "temperature"]
        grid = {"estimator__lr": rates, "method": methods, "cv": holdouts}
        search(CalibratedClassifierCV(net), grid)

    runners = {
        "memory": lambda: ours(True),
        "its nets alone": lambda: search(net, {"lr": rates}),
        "no memory": lambda: ours(False),
        "peer": peer,
    }
    times = race(runners, rounds=1)
    return {key: value / times["peer"] for key, value in times.items()} | {
        "peer": times["peer"]
    }


class TimedNet(NeuralNetClassifier):
    seconds = 0.0

    def fit_loop(self, *args, **kwargs):
        start = time.perf_counter()
        super().fit_loop(*args, **kwargs)
        TimedNet.seconds += time.perf_counter() - start
        return self


def overhead():
    """The README's model on 10,000 rows: the time outside its net's training loop."""
    X, y = make_classification(10_000, n_informative=10, n_classes=4, random_state=0)
    layers = nn.Linear(20, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 4)
    options = {"criterion": nn.CrossEntropyLoss, "optimizer": Adam, "verbose": 0}
    net = TimedNet(nn.Sequential(*layers), max_epochs=40, **options)
    model = TemperatureCalibratedClassifier(MCDropoutClassifier(net), random_state=0)
    search = partial(GridSearchCV, model, scoring=neg_ece_scorer, cv=2)
    jobs = {
        "warm-up": model,
        "one fit": model,
        "search, 1 or 10 epochs": search({"estimator__estimator__max_epochs": [1, 10]}),
        "search, two rates": search({"estimator__estimator__lr": [0.003, 0.01]}),
    }
    table = {}
    for name, job in jobs.items():
        TimedNet.seconds, start = 0, time.perf_counter()
        job.fit(X, y)
        table[name] = {"added": (time.perf_counter() - start) / TimedNet.seconds - 1}
    show("Time beyond the net's own training", table)


if __name__ == "__main__":
    use_one_thread()
    warnings.simplefilter("ignore")
    overhead()
    log_loss_ratios()
    nets = {
        "stops early": MLPNet(random_state=0),
        "40 epochs": MLPNet(
            max_epochs=40, callbacks__stop__patience=40, random_state=0
        ),
    }
    show(
        "Time of a search over CalibratedClassifierCV's, and that one's in seconds",
        {
            f"{name}, {kind}": search_times(name, net)
            for name in ("adult", "magic")
            for kind, net in nets.items()
        },
    )
