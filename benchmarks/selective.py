"""Rows accepted under promises about errors and misses, against MAPIE's controller."""

import warnings
from functools import partial

import numpy as np
from common import load, show
from mapie.risk_control import BinaryClassificationController
from mapie.risk_control.fwer_control import FWERFixedSequenceTesting
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.frozen import FrozenEstimator

from skuncertain import SelectiveClassifier, TemperatureCalibratedClassifier
from skuncertain.calibration import TemperatureScaling

MAX_ERROR, N_ROWS, N_DRAWS = 0.02, 1000, 200
GRIDS = {
    "even": np.linspace(0, 0.99, 100),
    "0.5 to 0.99": np.linspace(0.5, 0.99, 50),
    "logarithmic": 1 - np.geomspace(0.5, 0.003, 50),
}


class Given(ClassifierMixin, BaseEstimator):
    """A classifier whose rows are its probabilities."""

    def fit(self, X, y=None):
        self.classes_ = np.arange(X.shape[1])
        return self

    def predict_proba(self, X):
        return X


def ours(proba, y, rows):
    given = FrozenEstimator(Given().fit(proba))
    model = SelectiveClassifier(given, max_error=MAX_ERROR, random_state=0)
    return model.fit(proba[rows], y[rows]).accept(proba)


def mapie(proba, y, rows, grid, method):
    """The precision of "this row is right" is one minus the accepted rows' error."""
    confidence = proba.max(axis=1)
    controller = BinaryClassificationController(
        lambda top: np.column_stack([1 - top, top]),
        "precision",
        1 - MAX_ERROR,
        list_predict_params=grid,
        fwer_method=method
        if isinstance(method, str)
        else FWERFixedSequenceTesting(method),
    ).calibrate(confidence[rows], (proba.argmax(axis=1) == y)[rows].astype(int))
    return confidence >= min(controller.valid_predict_params, default=np.inf)


def read_off(proba, y, rows):
    """The lowest threshold whose observed error is small enough."""
    rows = rows[np.argsort(-proba[rows].max(axis=1))]
    errors = np.cumsum(proba[rows].argmax(axis=1) != y[rows])
    last = rows[errors <= MAX_ERROR * np.arange(1, len(rows) + 1)][-1]
    return proba.max(axis=1) >= proba[last].max()


def compare(name):
    data = load(name)
    scaling = TemperatureScaling().fit(data["logits_val"], data["y_val"])
    proba, y = scaling.predict_proba(data["logits_test"]), data["y_test"]
    wrong = proba.argmax(axis=1) != y
    methods = {
        "skuncertain": ours,
        "read off the rows": read_off,
        "oracle": lambda proba, y, rows: read_off(proba, y, np.arange(len(y))),
    }
    for label, grid in GRIDS.items():
        for method in ("bonferroni_holm", 1, 2, 3, 5):
            key = f"MAPIE, {label} grid, {method}" + " starts" * isinstance(method, int)
            methods[key] = partial(mapie, grid=grid, method=method)
    draws = np.random.default_rng(0).integers(len(y), size=(N_DRAWS, N_ROWS))
    table = {}
    for key, method in methods.items():
        accepted = np.array([method(proba, y, rows) for rows in draws])
        broken = (accepted & wrong).sum(axis=1) > MAX_ERROR * accepted.sum(axis=1)
        table[key] = {"accepted": accepted.mean(), "promise broken": broken.mean()}
    show(name, table)


def credit_population():
    X = load("credit_default").sample(frac=1, random_state=0)
    y = X.pop("target").to_numpy()
    model = TemperatureCalibratedClassifier(random_state=0).fit(X[:15_000], y[:15_000])
    return model.predict_proba(X[15_000:]), y[15_000:]


def noisy_labels(proba, y):
    given, wrong = FrozenEstimator(Given().fit(proba)), proba.argmax(axis=1) != y
    accepted = []
    for seed in range(1000):
        rows = np.random.default_rng(seed).integers(len(y), size=N_ROWS)
        model = SelectiveClassifier(given, max_error=0.12, random_state=seed)
        accepted.append(model.fit(proba[rows], y[rows]).accept(proba))
    n_accepted = np.sum(accepted, axis=1)
    figures = {
        "accepted": np.mean(accepted),
        "nothing accepted": np.mean(n_accepted == 0),
        "promise broken": np.mean((accepted & wrong).sum(axis=1) > 0.12 * n_accepted),
    }
    show("Credit, 12% error", {"skuncertain": figures})


def misses(proba, y, limit):
    """Compare the share of applicants who are approved without review."""

    def approved_by_us(rows):
        given = FrozenEstimator(Given().fit(proba))
        model = SelectiveClassifier(given, max_miss={1: limit}).fit(
            proba[rows], y[rows]
        )
        return model.accept(proba) & (model.predict(proba) == 0)

    def approved_by_mapie(rows, method):
        controller = BinaryClassificationController(
            lambda proba: proba,
            "recall",
            1 - limit,
            list_predict_params=np.linspace(0, 0.5, 251),
            fwer_method=method,
        ).calibrate(proba[rows], y[rows])
        return proba[:, 1] < max(controller.valid_predict_params, default=0)

    methods = {"skuncertain": approved_by_us} | {
        f"MAPIE, {name}": partial(approved_by_mapie, method=name)
        for name in ("bonferroni_holm", "fixed_sequence")
    }
    draws = np.random.default_rng(0).integers(len(y), size=(N_DRAWS, N_ROWS))
    table = {}
    for name, method in methods.items():
        approved = np.array(list(map(method, draws)))
        broken = approved[:, y == 1].mean(axis=1) > limit
        table[name] = {"approved": approved.mean(), "promise broken": broken.mean()}
    show(f"Credit, at most {limit:.0%} of defaulters approved", table)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # either may find no threshold
    for model in ("densenet40_ce", "resnet50_brier", "wrn26_10_focal"):
        compare(f"cifar10_{model}")
    population = credit_population()
    noisy_labels(*population)
    for limit in (0.05, 0.2):
        misses(*population, limit)
