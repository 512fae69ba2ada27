"""Finding unfamiliar rows, against pytorch-ood, and following new class shares."""

import sys
import warnings
from functools import partial
from unittest.mock import MagicMock

import numpy as np
import pandas as pd
import torch
from common import load, race, show, split_table, use_one_thread
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.neighbors import NearestNeighbors
from skorch import NeuralNetClassifier
from torch import nn

import skuncertain as sku
from skuncertain.calibration import MatrixScaling

# pytorch-ood imports torchvision for its data sets, which its detectors do not use.
for unused in ("dataset", "loss", "model", "utils.transforms"):
    sys.modules[f"pytorch_ood.{unused}"] = MagicMock(__all__=[])
from pytorch_ood import detector  # noqa: E402

TRAINING = {
    "criterion": nn.CrossEntropyLoss,
    "optimizer": torch.optim.Adam,
    "lr": 2e-3,
    "iterator_train__shuffle": True,
    "train_split": None,
    "verbose": 0,
}


def novelty(model, X):
    return model.predict_uncertainty(X, measure="novelty")


@torch.no_grad()
def features(net, X):
    module = net.module_.eval()
    return module.layers[:-1]((torch.tensor(X).float() - module.mean) / module.scale)


def peers(net, X, y, X_test):
    """Yield each detector's scores at several settings, from the same net."""
    known, new, head = features(net, X), features(net, X_test), net.module_.layers[-1]
    labels = torch.tensor(np.unique(y, return_inverse=True)[1])
    weight, bias = head.weight.detach(), head.bias.detach()
    settings = [
        *(
            (f"KNN, k={k}, unit={unit}", detector.KNN(None, k, unit))
            for k in (1, 5, 50)
            for unit in (False, True)
        ),
        ("Mahalanobis", detector.Mahalanobis(None)),
        *(
            (f"ViM, d={d}", detector.ViM(None, d, weight, bias))
            for d in (8, 32, 64, 96)
        ),
    ]
    for name, method in settings:
        yield name, method.fit_features(known, labels).predict_features(new)
    yield "energy", detector.EnergyBased(None).predict_logits(new @ weight.T + bias)


def left_out(name):
    (X, y), (X_test, y_test) = split_table(name, seed=1)
    results = []
    for label in np.unique(y):
        rows = X[y != label], y[y != label]
        model = sku.NoveltyAwareClassifier(random_state=0).fit(*rows)
        boosting = sku.NoveltyAwareClassifier(
            HistGradientBoostingClassifier(max_iter=5)
        )
        scores = {
            "ours": novelty(model, X_test),
            "ours, on the table": novelty(boosting.fit(*rows), X_test),
            "least confidence": model.predict_uncertainty(X_test),
            **dict(peers(model.estimator_, *rows, X_test)),
        }
        result = {k: roc_auc_score(y_test == label, s) for k, s in scores.items()}
        results.append(result | drift(model, X_test, y_test == label))
    return pd.DataFrame(results).mean()


def drift(model, X, is_new):
    """How often 500 rows, a fifth of them of the new class, give p < 0.05."""
    rng, old, new = np.random.default_rng(0), X[~is_new], X[is_new]
    batches = (
        np.vstack([rng.choice(old, 400, replace=False), rng.choice(new, 100)])
        for _ in range(20)
    )
    found = [sku.drift_test(model, batch).pvalue < 0.05 for batch in batches]
    return {"drift found": np.mean(found)}


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(800, 128), nn.ReLU(), nn.Dropout(), nn.Linear(128, 10)),
    )


@torch.no_grad()
def through_resnet(*image_sets):
    from transformers import AutoModel

    resnet = AutoModel.from_pretrained("microsoft/resnet-50").eval()

    def encode(batch):
        batch = nn.functional.interpolate(batch, 64, mode="bilinear")
        return resnet((batch.expand(-1, 3, -1, -1) - 0.45) / 0.225).pooler_output

    for images in image_sets:
        batches = torch.tensor(images).split(100)
        yield torch.cat(list(map(encode, batches))).flatten(1).numpy()


def images():
    digits, rng = load("mnist_test"), np.random.default_rng(1)
    rows = rng.permutation(10_000)
    X, y = digits["X"][rows], digits["y"][rows]
    noise = rng.integers(256, size=(300, 28, 28))
    sets = X[:6000], X[9000:], load("fashion_mnist_900")["X"], noise
    sets = [np.float32(images[:, None] / 255) for images in sets]
    linear = NeuralNetClassifier(partial(nn.Linear, 2048, 10), **TRAINING)
    table = {}
    for name, net, (train, test, *strangers) in [
        ("MLP", sku.MLPNet(), [s.reshape(-1, 784) for s in sets]),
        ("CNN", NeuralNetClassifier(cnn, **TRAINING), sets),
        ("ResNet-50", linear, through_resnet(sets[0][:3000], *sets[1:])),
    ]:
        model = sku.NoveltyAwareClassifier(net, random_state=0)
        model.fit(train, y[: len(train)])
        table[name] = {"digits flagged": 1 - model.is_familiar(test).mean()}
        for kind, strange in zip(("clothes", "noise"), strangers, strict=True):
            scores = np.append(novelty(model, test), novelty(model, strange))
            table[name][f"{kind}, AUC"] = roc_auc_score(
                np.arange(len(scores)) >= 1000, scores
            )
            table[name][f"{kind} flagged"] = 1 - model.is_familiar(strange).mean()
    show("Clothes and noise among digits", table, digits=4)


def credit():
    X = load("credit_default").sample(frac=1, random_state=0)
    y, rows = X.pop("target"), X[20_000:]
    cents = {name: rows[name] * 100 for name in rows if "AMT" in name or "BAL" in name}
    kinds = {
        "clean": rows,
        "age 999": rows.assign(AGE=999),
        "cents": rows.assign(**cents),
        "all -9999": 0 * rows - 9999,
    }
    ensemble = sku.TemperatureCalibratedClassifier(sku.DeepEnsembleClassifier())
    table = {}
    for name, inner in [
        ("ensemble, no screen", ensemble),
        ("ensemble", sku.NoveltyAwareClassifier(ensemble)),
        ("MLPNet", sku.NoveltyAwareClassifier()),
        ("boosting", sku.NoveltyAwareClassifier(HistGradientBoostingClassifier())),
    ]:
        model = sku.SelectiveClassifier(inner, random_state=0).fit(
            X[:20_000], y[:20_000]
        )
        table[name] = {kind: model.accept(X).mean() for kind, X in kinds.items()}
    show("Credit rows accepted", table, digits=4)


def speed():
    (X, y), (X_test, _) = split_table("covertype_sample", 0, at_most=30_000)
    table = {}
    for n_rows in (4096, 20_000):
        net = sku.MLPNet(max_epochs=5, random_state=0).fit(X, y)
        model = sku.NoveltyAwareClassifier(FrozenEstimator(net)).fit(X, y)
        known, new = features(net, X[:n_rows]).numpy(), features(net, X_test).numpy()
        times = race(
            {
                "ours": partial(novelty, model, X_test),
                "net": partial(net.predict_proba, X_test),
                "peer": partial(
                    NearestNeighbors(n_neighbors=1).fit(known).kneighbors, new
                ),
            }
        )
        table[f"{n_rows} known rows"] = {
            "speed-up": times["peer"] / (times["ours"] - times["net"])
        }
    show("10,000 rows, against NearestNeighbors", table, digits=1)


def priors(name):
    data, rng = load(name), np.random.default_rng(0)
    scaling = MatrixScaling("vector").fit(data["logits_val"], data["y_val"])
    logits, y, n_classes = data["logits_test"], data["y_test"], len(scaling.classes_)

    def losses(shares):
        rows = rng.choice(len(y), 2000, p=shares[y] / shares[y].sum())
        adapted, known = (
            sku.PriorShiftClassifier(FrozenEstimator(scaling), priors=given).fit(
                data["logits_val"]
            )
            for given in (None, dict(enumerate(shares)))
        )
        models = scaling, adapted.adapt(logits[rows]), known
        proba = (model.predict_proba(logits[rows]) for model in models)
        return [log_loss(y[rows], p, labels=range(n_classes)) for p in proba]

    moved = np.mean(list(map(losses, rng.dirichlet([0.5] * n_classes, 30))), axis=0)
    still = np.mean([losses(np.ones(n_classes) / n_classes) for _ in range(30)], axis=0)
    return dict(zip(["unadapted", "adapted", "shares known"], moved, strict=True)) | {
        "share of the gain": (moved[0] - moved[1]) / (moved[0] - moved[2]),
        "cost with no shift": still[1] / still[0] - 1,
    }


if __name__ == "__main__":
    use_one_thread()
    warnings.simplefilter("ignore")
    speed()
    names = ["optdigits", "satimage", "covertype_sample"]
    table = pd.concat(map(left_out, names), axis=1, keys=names)
    show(
        "A class left out, AUC", table.assign(mean=table.mean(axis=1)).to_dict("index")
    )
    credit()
    nets = [
        "cifar10_densenet40_ce",
        "cifar10_resnet50_brier",
        "cifar100_resnet50_brier",
    ]
    show("New class shares: log loss", {net: priors(net) for net in nets}, digits=4)
    images()
