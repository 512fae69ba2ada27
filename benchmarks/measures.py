"""Which measure finds errors, and which finds unfamiliar input.

Arguments name the models to run, such as `Laplace`. With none, all run.
"""

import sys
import warnings

import numpy as np
import pandas as pd
from common import load, show, split_table, use_one_thread
from joblib import Parallel, delayed
from sklearn.metrics import roc_auc_score

from skuncertain import (
    DeepEnsembleClassifier,
    LaplaceClassifier,
    MCDropoutClassifier,
    MLPNet,
)
from skuncertain import predict_uncertainty as uncertainty
from skuncertain.metrics import aurc

OF_PROBA = ["least_confidence", "margin", "entropy"]
OF_SAMPLES = ["expected_entropy", "variance", "mutual_information"]
TABLES = ["adult", "covertype_sample", "magic", "optdigits", "satimage"]


def readings(train, seed, only):
    for name, model, measures in [
        ("plain net", MLPNet(), OF_PROBA),
        ("MC dropout", MCDropoutClassifier(), OF_PROBA + OF_SAMPLES),
        ("ensemble", DeepEnsembleClassifier(), OF_PROBA + OF_SAMPLES),
        ("Laplace", LaplaceClassifier(), OF_PROBA + OF_SAMPLES),
    ]:
        if only and name not in only:
            continue
        model.set_params(random_state=seed).fit(*train)
        for measure in measures:
            yield (name, measure), model, measure


def finding_errors(name, seed, only):
    train, (X, y) = split_table(name, seed)
    return {
        key: aurc(y, model.predict(X), uncertainty(model, X, measure=measure))
        for key, model, measure in readings(train, seed, only)
    }


def finding_strangers(name, seed, only):
    if name == "fashion":
        digits = load("mnist_test")
        rows = np.random.default_rng(seed).permutation(10_000)
        X, y = digits["X"][rows].reshape(-1, 784), digits["y"][rows]
        clothes = load("fashion_mnist_900")["X"].reshape(-1, 784)
        train, X = (X[:8000], y[:8000]), np.vstack([X[8000:], clothes])
        is_strange = np.arange(len(X)) >= 2000
    else:  # each seed holds out another class
        (X_train, y_train), (X, y) = split_table(name, seed)
        train, is_strange = (
            (X_train[y_train != seed], y_train[y_train != seed]),
            y == seed,
        )
    return {
        key: roc_auc_score(is_strange, uncertainty(model, X, measure=measure))
        for key, model, measure in readings(train, seed, only)
    }


def mean_over_seeds(function, name, only):
    use_one_thread()
    warnings.simplefilter("ignore")
    return pd.DataFrame([function(name, seed, only) for seed in range(3)]).mean()


def report(title, function, names):
    jobs = (delayed(mean_over_seeds)(function, name, sys.argv[1:]) for name in names)
    means = Parallel(n_jobs=-1)(jobs)
    table = pd.concat(means, axis=1, keys=names).assign(mean=lambda t: t.mean(axis=1))
    show(title, table.to_dict("index"), digits=4)


if __name__ == "__main__":
    report("Errors: AURC, lower is better", finding_errors, TABLES)
    strangers = ["fashion", "optdigits", "satimage"]
    report("Unfamiliar input: ROC AUC, higher is better", finding_strangers, strangers)
