"""NeighborCalibratedClassifier against a temperature, probmetrics and a search."""

import pickle
import re
import sys
import warnings
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import TABLES, load, race, show, split_table, use_one_thread
from sklearn.metrics import log_loss
from sklearn.neighbors import NearestNeighbors
from skorch import NeuralNetClassifier
from skorch.callbacks import EarlyStopping
from skorch.dataset import ValidSplit
from torch import nn

import skuncertain as sku
from skuncertain import NeighborCalibratedClassifier as Neighbors
from skuncertain import TemperatureCalibratedClassifier as Temperature


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(800, 128), nn.ReLU(), nn.Dropout(), nn.Linear(128, 10)),
    )


def digits(seed):
    data, rows = load("mnist_test"), np.random.default_rng(seed).permutation(10_000)
    return np.float32(data["X"][rows, None] / 255), data["y"][rows].astype(int)


def problem(name, seed, n_rows):
    """Return a net that stops early, its rows, and other rows."""
    if name != "mnist":
        (X, y), test = split_table(name, seed, at_most=7500)
        return sku.MLPNet(), (X[:n_rows], y[:n_rows]), test
    net = NeuralNetClassifier(
        cnn,
        criterion=nn.CrossEntropyLoss,
        optimizer=torch.optim.Adam,
        lr=3e-3,
        max_epochs=30,
        train_split=ValidSplit(10, stratified=True),
        callbacks=[EarlyStopping(patience=3, load_best=True)],
        verbose=0,
    )
    X, y = digits(seed)
    return net, (X[:n_rows], y[:n_rows]), (X[6000:], y[6000:])


def figures(proba, y, classes):
    is_known = np.isin(y, classes)
    proba, y = proba[is_known], y[is_known]
    is_wrong = (classes[proba.argmax(1)] != y)[np.argsort(-proba.max(1))]
    risks = np.cumsum(is_wrong) / np.arange(1, len(y) + 1)
    return np.array([log_loss(y, proba, labels=classes), risks.mean()])


class KeepsLogits(Temperature):
    """So that the peer is fitted on the same held-out rows."""

    def _fit_step(self, outputs):
        super()._fit_step(outputs)
        self.held_ = outputs.answers()


def ratios(name, seed, n_rows):
    from probmetrics.calibrators import get_calibrator

    net, train, (X, y) = problem(name, seed, n_rows)
    base = KeepsLogits(net, random_state=seed).fit(*train)
    ours, classes = Neighbors(net, random_state=seed).fit(*train), base.classes_
    held = np.exp(base.held_.logits), np.searchsorted(classes, base.held_.labels)
    found = {"ours": ours.predict_proba(X)}
    for peer in ("sms", "ts-mix"):
        fitted = get_calibrator(peer).fit(*held)
        found[peer] = fitted.predict_proba(np.float64(base.estimator_.predict_proba(X)))
    before = figures(base.predict_proba(X), y, classes)
    return pd.Series(
        {
            f"{method} {figure}": np.log(ratio)
            for method, proba in found.items()
            for figure, ratio in zip(
                ("loss", "AURC"), figures(proba, y, classes) / before, strict=True
            )
        }
    )


def quality():
    for n_rows in (5000, 1000):
        logs = {
            name: sum(ratios(name, seed, n_rows) for seed in range(3)) / 3
            for name in [*TABLES, "mnist"]
        }
        logs["geometric mean"] = sum(logs.values()) / len(logs)
        table = {name: np.exp(row).to_dict() for name, row in logs.items()}
        show(f"Over a temperature, from {n_rows} rows", table)


def review():
    table = {}
    limits = {"mnist": 0.005, "optdigits": 0.005, "satimage": 0.03, "adult": 0.05}
    for name, limit in limits.items():
        runs = []
        for seed in range(3):
            net, train, (X, y) = problem(name, seed, 5000)
            runs.append(run := {})
            for calibrate in (Temperature, Neighbors):
                model = sku.SelectiveClassifier(calibrate(net), max_error=limit)
                accepted = model.set_params(random_state=seed).fit(*train).accept(X)
                wrong = (model.predict(X) != y)[accepted].sum() / max(accepted.sum(), 1)
                key = calibrate.__name__[:4]
                run |= {f"{key}. accepted": accepted.mean(), f"{key}. error": wrong}
        table[f"{name}, {limit}"] = pd.DataFrame(runs).mean().to_dict()
    show("Review under a promise", table, digits=4)


def search(at, features):
    """Return the peer's search for the nearest of each class's points, in one layer."""
    by_class = np.split(at.points[:-1].T / -2, at.starts[1:])
    fitted = [NearestNeighbors(n_neighbors=1).fit(points) for points in by_class]

    def run():
        rows = features @ at.directions - at.centre
        return [each.kneighbors(rows)[0] for each in fitted]

    return run


def speed():
    (X, y), (new, _) = split_table("covertype_sample", 0, at_most=30_000)
    table, rng = {}, np.random.default_rng(0)
    for n_rows in (5000, 20_000, 200_000):
        rows = rng.permutation(n_rows) % len(X)
        noisy = X[rows] + rng.normal(0, 0.01, (n_rows, X.shape[1]))
        model = Neighbors(sku.MLPNet(max_epochs=3), random_state=0).fit(noisy, y[rows])
        features = model._features.transform(model._predictor().description, new)
        searches = [search(at, features[:, part]) for part, at in model._layers]
        runs = {"ours": model.predict_proba, "net": model.estimator_.predict_proba}
        runs = {name: partial(run, new) for name, run in runs.items()}
        times = race(runs | dict(enumerate(searches)), rounds=9)
        extra = times.pop("ours") - (own := times.pop("net"))
        table[n_rows] = {
            "over NearestNeighbors": extra / sum(times.values()),
            "ms": 1000 * extra,
            "the net's ms": 1000 * own,
            "MB": len(pickle.dumps(model._layers)) / 1e6,
        }
    show("10,000 rows, beyond the net's own time", table, digits=2)


def docstrings():
    """Return the first lines of some libraries' docstrings, and each one's library."""
    found = {}
    for name in ("matplotlib", "numpy", "pandas", "scipy", "sklearn", "torch"):
        files = sorted(Path(import_module(name).__file__).parent.rglob("*.py"))
        code = "".join(f.read_text("utf-8") for f in files if "test" not in str(f))
        lines = sorted(set(re.findall(r'"""\s*([A-Z][\w ,]{30,80}\.)\n', code)))
        found |= dict.fromkeys(np.random.default_rng(0).permutation(lines)[:1000], name)
    rows = np.random.default_rng(0).permutation(list(found.items()))
    return rows[:, 0].astype(object), np.unique(rows[:, 1], return_inverse=True)[1]


def frozen_ratios(module, head, preprocess, X, y):
    """Train a head on 1,500 rows, calibrate on 200 or 2,000, and test on 1,200."""
    inputs, table, rng = [], {}, np.random.default_rng(0)
    with head.register_forward_pre_hook(lambda _, x: inputs.extend(x)), torch.no_grad():
        for start in range(0, 1500, 100):
            module.eval()(**preprocess(X[start : start + 100]))
    options = {"optimizer": torch.optim.Adam, "lr": 0.01, "max_epochs": 30}
    trainer = NeuralNetClassifier(head, criterion=nn.CrossEntropyLoss, **options)
    trainer.set_params(verbose=0).fit(torch.cat(inputs), y[:1500])
    net = sku.from_torch(module, classes=np.unique(y), preprocess=preprocess)
    for n_rows, n_draws in ((200, 3), (2000, 1)):
        logs = []
        for seed in range(n_draws):
            rows, found = rng.permutation(np.arange(1500, 3500))[:n_rows], []
            for calibrate in (Temperature, Neighbors):
                model = calibrate(net, random_state=seed).fit(X[rows], y[rows])
                proba = model.predict_proba(X[3500:4700])
                found.append(figures(proba, y[3500:4700], model.classes_))
            logs.append(np.log(found[1] / found[0]))
        loss, aurc = np.exp(np.mean(logs, axis=0))
        table |= {f"{n_rows}: loss": loss, f"{n_rows}: AURC": aurc}
    return table


def as_pixels(images):
    images = nn.functional.interpolate(torch.as_tensor(images), 32, mode="bilinear")
    return {"pixel_values": (images.expand(-1, 3, -1, -1) - 0.45) / 0.225}


def pretrained():
    import transformers as hf

    torch.manual_seed(0)
    resnet = hf.AutoModelForImageClassification.from_pretrained(
        "microsoft/resnet-50", num_labels=10, ignore_mismatched_sizes=True
    )
    name = "sentence-transformers/all-MiniLM-L6-v2"
    text = hf.AutoModelForSequenceClassification.from_pretrained(name, num_labels=6)
    tokenizer = hf.AutoTokenizer.from_pretrained(name)

    def tokenize(lines):
        return tokenizer(list(map(str, lines)), padding=True, return_tensors="pt")

    table = {
        "ResNet-50": frozen_ratios(resnet, resnet.classifier[1], as_pixels, *digits(0)),
        "MiniLM": frozen_ratios(text, text.classifier, tokenize, *docstrings()),
    }
    show("Frozen, over a temperature", table)


PARTS = {"quality": quality, "review": review, "speed": speed, "pretrained": pretrained}

if __name__ == "__main__":
    use_one_thread()
    warnings.simplefilter("ignore")
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
