"""Save the current version's models, and their answers. No file is written twice."""

from copy import deepcopy
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import torch
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from torch import nn

import skuncertain
from skuncertain import (
    DeepEnsembleClassifier,
    LaplaceClassifier,
    MatrixCalibratedClassifier,
    MCDropoutClassifier,
    MLPNet,
    NeighborCalibratedClassifier,
    NoveltyAwareClassifier,
    PriorShiftClassifier,
    SelectiveClassifier,
    TemperatureCalibratedClassifier,
    drift_test,
    from_torch,
    predict_frame,
)
from tests import toys
from tests.saved import modules


def as_rows(saved):
    """A frame is saved as lists, since pandas' own pickles may not last."""
    return pd.DataFrame(saved) if isinstance(saved, dict) else saved


def answers(model, X):
    if hasattr(model, "alarms_"):  # a monitor must carry on from where it was
        monitor = deepcopy(model).update(X.drop(columns="y"), X["y"], period="later")
        return monitor.history_ | {"alarms": [str(a[:3]) for a in monitor.alarms_]}
    if (proba := model.predict_proba(X)).ndim > 2:
        each = model.predict_uncertainty(X, reduce=None)
        return {"proba": proba.ravel().tolist(), "uncertainty": each.ravel().tolist()}
    found = predict_frame(model, X).to_dict("list")
    if hasattr(model, "sample_proba"):
        found["samples"] = model.sample_proba(X).ravel().tolist()
    if "novelty" in found:
        is_one_sided = skuncertain.__version__ == "0.2.0"
        options = {} if is_one_sided else {"alternative": "greater"}
        found["drift"] = list(drift_test(model, X, **options))
    return found


def table_models():
    X, y, _ = toys.raw_table(300)
    net = toys.tabular_net(class_weight={"late": 2}, random_state=0)
    screened = NoveltyAwareClassifier(net, false_alarm_rate=0.2)
    costs = {("late", "good"): 3}
    models = {
        "table": net,
        "table, screened": SelectiveClassifier(
            screened, review_fraction=0.5, costs=costs, by="owner"
        ),
        "table, by subgroup": MatrixCalibratedClassifier(
            net, structure="intercept", by="job"
        ),
    }
    for model in models.values():
        model.set_params(random_state=0).fit(X, y)
    return models, toys.raw_table(20, seed=1)[0].to_dict("list")


def monitors():
    from skuncertain.monitoring import Monitor  # save_more.py also runs under 0.2.0

    X, y, _ = toys.raw_table(3300)
    columns = make_column_transformer((OneHotEncoder(), ["job", "owner"]))
    classifier = make_pipeline(columns, LogisticRegression())
    model = SelectiveClassifier(classifier, max_error=0.45, random_state=0)
    monitor = Monitor(model.fit(X[:2000], y[:2000])).fit(X[2000:3000], y[2000:3000])
    monitor.update(X[3000:3150].assign(age=0), y[3000:3150])
    later = X[3150:].assign(job="cook", y="late")
    return {"monitor": monitor}, later.to_dict("list")


def many_answers():
    X, y = toys.blobs(600)
    labels = np.column_stack([y == 0, y > 0, X[:, 0] > 0]).astype(int)
    calibrated = MatrixCalibratedClassifier(
        MCDropoutClassifier(
            MLPNet(module__hidden=6, max_epochs=20, lr=0.05), n_passes=5
        ),
        structure="vector",
    )
    review = SelectiveClassifier(calibrated, max_wrong_share=0.4, random_state=0)
    torch.manual_seed(0)
    tagger = nn.Sequential(
        *(nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 6, 1), nn.ReLU()),
        *(nn.Dropout(0.2), nn.Conv1d(6, 3, 1)),
    )
    sampler = MCDropoutClassifier(toys.net(tagger), n_passes=5)
    positions = TemperatureCalibratedClassifier(sampler, random_state=0)
    models = {
        "multilabel": review.fit(X, labels),
        "positions": positions.fit(X, np.digitize(X, [-1, 1])),
    }
    return models, toys.blobs(20, seed=1)[0]


def array_models():
    X, y = toys.blobs(600)
    torch.manual_seed(0)
    mlp = MLPNet(module__hidden=6, max_epochs=20, lr=0.05)
    layers = nn.Linear(4, 8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3)
    body = toys.net(nn.Sequential(*layers)).fit(X, y).module_
    trained = from_torch(body, preprocess=modules.halve)
    body[0].requires_grad_(False)
    linear = FrozenEstimator(LogisticRegression().fit(X, y))
    models = {
        "Laplace": TemperatureCalibratedClassifier(LaplaceClassifier(mlp, n_passes=5)),
        "binary": LaplaceClassifier(toys.binary_net(modules.Binary), n_passes=5),
        "known priors": PriorShiftClassifier(mlp, priors={0: 0.7, 1: 0.2, 2: 0.1}),
        "adapted priors": PriorShiftClassifier(MatrixCalibratedClassifier(mlp)),
        "novelty of features": NoveltyAwareClassifier(
            MCDropoutClassifier(mlp, n_passes=5), false_alarm_rate=0.2
        ),
        "novelty of columns": NoveltyAwareClassifier(linear, false_alarm_rate=0.2),
        "promises by class": SelectiveClassifier(
            linear, max_error={0: 0.1}, max_miss={1: 0.1}
        ),
        "some layers": MCDropoutClassifier(
            from_torch(modules.Attentive()), n_passes=5, layers="encode.layers.1"
        ),
        "listed members": DeepEnsembleClassifier([trained, linear, mlp]),
        "one body": DeepEnsembleClassifier(toys.net(body), n_estimators=2, reset="3"),
        "linear": MCDropoutClassifier(mlp, n_passes=5, method="linear"),
        "selected head": TemperatureCalibratedClassifier(
            from_torch(body, select=modules.halve), by=modules.is_positive
        ),
        "neighbours": NeighborCalibratedClassifier(mlp),
        "neighbours in a table": NeighborCalibratedClassifier(linear),
        "validation rows": TemperatureCalibratedClassifier(mlp, cv="train_split"),
    }
    for name, model in models.items():
        model.set_params(random_state=0).fit(X, y > 0 if name == "binary" else y)
    models["adapted priors"].adapt(X[(y == 0) | (np.arange(len(y)) < 200)])
    return models, toys.blobs(20, seed=1)[0] * np.float32(1.5)


def save(stem, *sets):
    cases = {
        name: (model, rows, answers(model, as_rows(rows)))
        for models, rows in sets
        for name, model in models.items()
    }
    with Path(__file__).with_name(f"{stem}.joblib").open("xb") as file:
        joblib.dump(cases, file, compress=9)


if __name__ == "__main__":
    sets = table_models(), array_models(), many_answers(), monitors()
    save(skuncertain.__version__, *sets)
