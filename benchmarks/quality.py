"""The quality of each method's probabilities, on real tables and saved logits."""

import time
import warnings

import numpy as np
import pandas as pd
from common import TABLES, load, show, split_table, use_one_thread
from joblib import Parallel, delayed
from probmetrics.calibrators import get_calibrator
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

from skuncertain import (
    DeepEnsembleClassifier,
    MatrixCalibratedClassifier,
    MCDropoutClassifier,
    MLPNet,
    TemperatureCalibratedClassifier,
)
from skuncertain.calibration import MatrixScaling, TemperatureScaling
from skuncertain.metrics import debiased_calibration_error

LOGITS = [
    *("cifar10_densenet40_ce", "cifar10_resnet50_brier"),
    *("cifar10_wrn26_10_focal", "cifar100_resnet50_brier"),
]
SKLEARN = ["temperature", "sigmoid", "isotonic"]
PROBMETRICS = ["ts-mix", "sms"]


class SavedLogits(ClassifierMixin, BaseEstimator):
    def fit(self, X, y):
        self.classes_ = np.unique(y)
        return self

    def decision_function(self, X):
        return X

    def predict(self, X):
        return X.argmax(axis=1)


class Probmetrics(BaseEstimator):
    """One of its calibrators, on a frozen net or on logits."""

    def __init__(self, method, net=None):
        self.method, self.net = method, net

    def _proba(self, X):
        proba = self.net.predict_proba(X) if self.net else softmax(X, axis=1)
        return proba / proba.sum(axis=1, keepdims=True, dtype=float)

    def fit(self, X, y):
        self.calibrator_ = get_calibrator(self.method).fit(self._proba(X), y)
        return self

    def predict_proba(self, X):
        return self.calibrator_.predict_proba(self._proba(X))


def measure(model, train, test, earlier=0):
    start = time.process_time()
    model.fit(*train)
    seconds = earlier + time.process_time() - start
    X, y = test
    proba = np.asarray(model.predict_proba(X), dtype=float)
    return score(y, proba) | {"fit, s": seconds}


def score(y, proba):
    n_classes = proba.shape[1]
    return {
        "accuracy": np.mean(proba.argmax(axis=1) == y),
        "log loss": log_loss(y, proba, labels=range(n_classes)),
        "Brier": np.square(proba - np.eye(n_classes)[y]).sum(axis=1).mean(),
        "debiased": debiased_calibration_error(y, proba, labels=range(n_classes)),
    }


def on_table(name, seed):
    train, test = split_table(name, seed)
    models = {
        "plain net": MLPNet(),
        "MC dropout": MCDropoutClassifier(),
        "temperature, cv=5": TemperatureCalibratedClassifier(cv=5),
        "temperature, default": TemperatureCalibratedClassifier(),
        "ensemble": DeepEnsembleClassifier(),
        "ensemble, temperature": TemperatureCalibratedClassifier(
            DeepEnsembleClassifier()
        ),
    }
    for model in models.values():
        model.set_params(random_state=seed)
    rival = CalibratedClassifierCV(
        MLPClassifier(random_state=seed), method="temperature"
    )
    models["sklearn MLPClassifier, temperature"] = rival
    results = {key: measure(model, train, test) for key, model in models.items()}

    # The calibrators share one net and one holdout.
    X, X_held, y, y_held = train_test_split(
        *train, test_size=0.2, stratify=train[1], random_state=seed
    )
    net = MLPNet(random_state=seed)
    results["plain net, 80% of rows"] = plain = measure(net, (X, y), test)
    net = FrozenEstimator(net)
    everything = [(np.arange(len(y_held)),) * 2]
    calibrators = {
        "temperature": TemperatureCalibratedClassifier(net),
        "matrix": MatrixCalibratedClassifier(net),
        "vector": MatrixCalibratedClassifier(net, structure="vector"),
        **{
            f"sklearn {m}": CalibratedClassifierCV(net, method=m, cv=everything)
            for m in SKLEARN
        },
        **{f"probmetrics {m}": Probmetrics(m, net) for m in PROBMETRICS},
    }
    for key, model in calibrators.items():
        results[key] = measure(model, (X_held, y_held), test, plain["fit, s"])
    return results


def on_logits(name, seed):
    data = load(name)
    train = data["logits_val"].astype(float), data["y_val"]
    test = data["logits_test"].astype(float), data["y_test"]
    saved = FrozenEstimator(SavedLogits().fit(*train))
    calibrators = {
        "temperature": TemperatureScaling(),
        "matrix": MatrixScaling(),
        "vector": MatrixScaling("vector"),
        **{f"sklearn {m}": CalibratedClassifierCV(saved, method=m) for m in SKLEARN},
        **{f"probmetrics {m}": Probmetrics(m) for m in PROBMETRICS},
    }
    plain = {"plain net": score(test[1], softmax(test[0], axis=1))}
    return plain | {key: measure(m, train, test) for key, m in calibrators.items()}


def job(function, name, seed):
    use_one_thread()
    warnings.simplefilter("ignore")  # MLPClassifier seldom converges
    results = function(name, seed).items()
    return [{"data": name, "method": key, **figures} for key, figures in results]


def report(function, names, seeds):
    jobs = (delayed(job)(function, name, seed) for name in names for seed in seeds)
    rows = pd.DataFrame([row for part in Parallel(n_jobs=-1)(jobs) for row in part])
    means = rows.drop(columns="data").groupby("method", sort=False).mean()
    show("Means", means.to_dict("index"), digits=4)
    losses = rows.pivot_table("log loss", "method", "data", sort=False)
    show("Log loss", losses.to_dict("index"), digits=4)


if __name__ == "__main__":
    report(on_logits, LOGITS, seeds=[0])  # the splits are fixed, and no fit is random
    report(on_table, TABLES, seeds=range(3))
