"""LaplaceClassifier against laplace-torch: agreement, time and memory."""

import copy
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import torch
from common import load, race, show, use_one_thread
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import log_loss
from skorch import NeuralNetClassifier
from torch import nn

from skuncertain import LaplaceClassifier, TemperatureCalibratedClassifier

BATCH = 128


def as_net(module, **params):
    return NeuralNetClassifier(
        module, criterion=nn.CrossEntropyLoss, batch_size=BATCH, verbose=0, **params
    )


def fit_ours(module, X, **params):
    net = FrozenEstimator(as_net(module).initialize())
    return LaplaceClassifier(net, random_state=0, **params).fit(X)


def fit_theirs(module, X, y, *, tune=True):
    from laplace import Laplace

    class Batches(list):  # torch's loader would spend longer than the net
        dataset = X

    rival = Laplace(copy.deepcopy(module), "classification", "last_layer", "kron")
    rival.fit(Batches(zip(in_batches(X), in_batches(y), strict=True)))
    if tune:
        rival.optimize_prior_precision(pred_type="glm", method="marglik")
    return rival


def in_batches(X):
    return torch.as_tensor(X).split(BATCH)


def predict_theirs(rival, X, pred_type, link):
    options = {"pred_type": pred_type, "link_approx": link, "n_samples": 100}
    return torch.cat([rival(part, **options) for part in in_batches(X)])


def train(X, y, *, bias=True, epochs=10):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10, bias))
    net = as_net(module, optimizer=torch.optim.Adam, lr=1e-3, train_split=None)
    net.fit(X, y, epochs=epochs)
    return module.eval()


def agreement(module, X, y, X_test):
    """Compare the chosen priors, and then the posteriors at our prior."""
    ours, rival = fit_ours(module, X, n_passes=10_000), fit_theirs(module, X, y)
    default = float(rival.prior_precision)
    rival.optimize_prior_precision(pred_type="glm", method="marglik", n_steps=1000)
    converged = float(rival.prior_precision)
    rival.prior_precision = ours.prior_precision_
    rows = torch.as_tensor(X_test[:200])

    posterior, features = ours._posterior, module[:-1](rows).detach().numpy()
    features = np.c_[features, np.ones(len(rows))][:, : len(posterior.mean)]
    variances = (features @ posterior.feature_axes) ** 2 @ posterior.scale**2
    centre = np.eye(10) - 1 / 10  # a shift of all the logits changes no probability
    axes = centre @ posterior.logit_axes
    covariance = axes * variances[:, None] @ axes.T
    theirs = centre @ rival._glm_predictive_distribution(rows)[1].numpy() @ centre
    gaps = np.linalg.norm(covariance - theirs, axis=(1, 2))
    proba = rival(rows, pred_type="nn", link_approx="mc", n_samples=10_000).numpy()
    return {
        "our prior": ours.prior_precision_,
        "theirs": default,
        "theirs, converged": converged,
        "covariance, worst relative gap": max(
            gaps / np.linalg.norm(theirs, axis=(1, 2))
        ),
        "probability, worst gap": np.abs(ours.predict_proba(rows) - proba).max(),
    }


def times(module, X, y, X_test):
    ours, rival = fit_ours(module, X), fit_theirs(module, X, y)
    fits = {
        "ours": lambda: fit_ours(module, X),
        "theirs": lambda: fit_theirs(module, X, y),
        "theirs, prior given": lambda: fit_theirs(module, X, y, tune=False),
    }
    predictions = {"ours": lambda: ours.predict_proba(X_test)} | {
        f"theirs, {how}": lambda how=how: predict_theirs(rival, X_test, *how.split())
        for how in ("nn mc", "glm mc", "glm probit")
    }
    for title, runners in [("Fit", fits), ("Predict", predictions)]:
        best = race(runners, rounds=3)
        table = {k: {"s": s, "ratio": s / best["ours"]} for k, s in best.items()}
        show(title, table)


def log_losses(X, y, X_test, y_test, epochs):
    """A temperature takes half of the test rows, and the other half judge."""
    model = fit_ours(train(X, y, epochs=epochs), X)
    models = {"net": model.estimator_, "Laplace": model}
    for name, inner in list(models.items()):
        calibrated = TemperatureCalibratedClassifier(FrozenEstimator(inner))
        models[f"{name}, temperature"] = calibrated.fit(X_test[::2], y_test[::2])
    return {
        name: log_loss(y_test[1::2], each.predict_proba(X_test[1::2]))
        for name, each in models.items()
    }


def wide_layer():
    """Run in a new process, whose peak includes Python, torch and the data."""
    use_one_thread()
    torch.manual_seed(0)
    X = np.random.default_rng(0).standard_normal((10_000, 2048), np.float32)
    start = time.perf_counter()
    model = fit_ours(nn.Linear(2048, 1000), X)
    fitted = time.perf_counter()
    model.predict_uncertainty(X[:256], measure="mutual_information")
    return {
        "fit, s": fitted - start,
        "predict, ms a row": 1000 * (time.perf_counter() - fitted) / 256,
        "peak, GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
    }


if __name__ == "__main__":
    use_one_thread()
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        show("2,048 features by 1,000 classes", {"": pool.submit(wide_layer).result()})
    del sys.path[0]  # this file would hide the rival, whose package is `laplace` too
    digits = load("mnist_test")
    X = (digits["X"].reshape(-1, 784) / 255).astype(np.float32)
    data = X[:8000], digits["y"][:8000].astype(np.int64), X[8000:]
    modules = {f"bias={bias}": train(*data[:2], bias=bias) for bias in (False, True)}
    times(modules["bias=True"], *data)
    table = {name: agreement(module, *data) for name, module in modules.items()}
    show("Agreement", table, digits=6)
    y_test = digits["y"][8000:]
    show("Log loss", {f"{n} epochs": log_losses(*data, y_test, n) for n in (10, 100)})
