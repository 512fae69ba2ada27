"""The cost of few rows, of many classes and of a deep net's memory."""

import multiprocessing
import resource
import sys
import warnings
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime
import torch
from common import race, show, use_one_thread
from nets import N_PASSES, as_net, cases, loop, mlp, rows, sampler, with_dropout_on
from scipy.stats import spearmanr
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.frozen import FrozenEstimator
from torch import nn

from skuncertain import (
    MCDropoutClassifier,
    MLPNet,
    SelectiveClassifier,
    TemperatureCalibratedClassifier,
    export,
    predict_frame,
)


@torch.inference_mode()
def tiled(module, X, batch_size):
    """Like `loop`, with all the passes of some rows in one batch."""
    parts = []
    for batch in torch.from_numpy(X).split(batch_size):
        samples = module(torch.cat([batch] * N_PASSES)).softmax(1)
        samples = samples.view(N_PASSES, len(batch), -1)
        top = samples.mean(0).argmax(1)
        parts.append(samples[:, torch.arange(len(top)), top].var(0, correction=0))
    return torch.cat(parts)


def one_row():
    X, y = load_digits(return_X_y=True)
    X, table = np.float32(X), {}
    plain = as_net(mlp(64, 128, 128, 10)).set_params(verbose=0).fit(X, y)
    narrow = as_net(mlp(40, 128, 128, 4)).set_params(verbose=0).fit(X[:, :40], y % 4)
    holder = as_net(mlp(64, 128, 128, 10))
    holder.module_.register_buffer("table", torch.zeros(120_000_000))
    holder.module_.words = {str(word): word for word in range(400_000)}
    for name, net in [
        ("MLPNet", MLPNet(max_epochs=5).fit(X[1::2], y[1::2])),
        ("MLP 64-128-128-10", plain),
        ("  with 480 MB and a dict", holder),
        ("MLP 40-128-128-4", narrow),
    ]:
        X, y = (X[:, :40].copy(), y % 4) if net is narrow else (X, y)
        passes = MCDropoutClassifier(FrozenEstimator(net))
        models = {
            "temperature": TemperatureCalibratedClassifier(passes.estimator),
            "20 passes": passes,
            "with review": SelectiveClassifier(TemperatureCalibratedClassifier(passes)),
        }
        runs = {"skorch": partial(net.predict_proba, X[:1])}
        for key, model in models.items():
            method = getattr(model.fit(X[::2], y[::2]), "accept", model.predict_proba)
            runs[key] = partial(method, X[:1])
        times = race(runs, rounds=200)
        table[name] = {key: times[key] / times["skorch"] for key in models}
        table[name]["skorch, ms"] = 1000 * times["skorch"]
    show("One row, in calls of skorch's predict_proba", table, digits=2)


def exported():
    X, y = load_digits(return_X_y=True)
    X, inner = np.float32(X), MCDropoutClassifier(MLPNet(max_epochs=5))
    model = SelectiveClassifier(TemperatureCalibratedClassifier(inner)).fit(X, y)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with TemporaryDirectory() as folder:
        export.to_onnx(model, X[:9], f"{folder}/model.onnx")
        session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options)
    module, table = torch.inference_mode()(export.to_module(model, X[:9]).forward), {}
    for n_rows in (1, 100):
        part = X[:n_rows]
        runs = {
            "predict_frame": partial(predict_frame, model, part),
            "accept": partial(model.accept, part),
            "module": partial(module, torch.tensor(part)),
            "ONNX Runtime": partial(session.run, None, {"X": part}),
        }
        table[n_rows] = {name: 1000 * t for name, t in race(runs, 200).items()}
    show("Milliseconds by rows, for 20 passes, a temperature and review", table, 2)


def against_peers(module, model, X, rounds):
    """Return our time over that of the best loop or tiled batch."""
    runs = {"ours": partial(model.predict_uncertainty, X)}
    sizes = {min(size, len(X)) for size in (32, 256, 2048)}
    runs |= {("loop", size): partial(loop, module, X, size) for size in sizes}
    runs |= {("tiled", size): partial(tiled, module, X, size) for size in (4, 32)}
    runs["ours"]()
    times = race(runs, rounds)
    return times.pop("ours") / min(times.values())


def few_rows(n_threads):
    torch.set_num_threads(n_threads)
    table = {}
    for name, net, X in cases():
        model, module = sampler(net, X), with_dropout_on(net.module_)
        table[name] = {
            n_rows: against_peers(module, model, X[:n_rows], rounds)
            for n_rows, rounds in ((1, 30), (10, 8), (100, 2), (10_000, 1))
        }
    show(f"Our time over the best peer's, by rows, on {n_threads} threads", table, 2)


def many_classes():
    net, X = as_net(mlp(64, 128, 20_000)), rows(300, 64)
    ratio = against_peers(with_dropout_on(net.module_), sampler(net, X), X, rounds=2)
    show("300 rows, 20,000 classes", {"": {"time over the best peer's": ratio}}, 2)


class Residual(nn.Sequential):
    def forward(self, X):
        return X + super().forward(X)


def peak_megabytes(is_ours):
    use_one_thread()
    convolve = partial(nn.Conv2d, 32, 32, 3, padding=1)
    blocks = [Residual(convolve(), nn.ReLU(), convolve()) for _ in range(16)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)
    module = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.Dropout(), *blocks, *head)
    X = rows(128, 3, 32, 32)
    model, plain = sampler(as_net(module), X[:2], n_passes=2), with_dropout_on(module)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    model.predict_uncertainty(X) if is_ours else loop(plain, X, 128, n_passes=2)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def memory():
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        ours, plain = pool.map(peak_megabytes, [True, False], 1)
    show("Peak MB, a 16-block residual CNN", {"": {"ours": ours, "loop": plain}}, 0)


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, X):
        return self.model(X).logits


def transformers():
    from transformers import AutoModelForSequenceClassification

    table, rng = {}, np.random.default_rng(0)
    for name in (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "sentence-transformers/all-MiniLM-L6-v2",
    ):
        module = Logits(AutoModelForSequenceClassification.from_pretrained(name))
        X = rng.integers(1000, 20_000, (10, 20))
        model, plain = sampler(as_net(module), X[:2]), with_dropout_on(module)
        table[name.split("/")[1][:16]] = {
            n_rows: against_peers(plain, model, X[:n_rows], rounds)
            for n_rows, rounds in ((1, 3), (10, 1))
        }
    show("Our time over the best peer's, by sentences of 20 tokens", table, digits=2)


def last_layers():
    """Dropout in DistilBERT's last block and head, against all of it."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    module = Logits(AutoModelForSequenceClassification.from_pretrained(name))
    words = [
        "superb",
        "fine",
        "odd",
        "long",
        "slow",
        "dark",
        "loud",
        "plain",
        "dull",
        "awful",
    ]
    pairs = [f"The film was {a}, but {b}." for a in words[::2] for b in words]
    X = AutoTokenizer.from_pretrained(name)(pairs, return_tensors="np")["input_ids"]
    full = sampler(as_net(module), X[:2])
    last = clone(full).set_params(layers=["*.layer.5", "model.dropout"]).fit(X[:2])
    peer = partial(loop, with_dropout_on(module), X, len(X))
    times = race({"ours": partial(last.predict_uncertainty, X), "loop": peer}, rounds=1)
    ours, whole = (model.predict_uncertainty(X) for model in (last, full))
    figures = {
        "speed-up": times["loop"] / times["ours"],
        "rank correlation": spearmanr(ours, whole).statistic,
        "share of the variance": ours.mean() / whole.mean(),
    }
    show("The last block and the head", {"DistilBERT": figures}, digits=2)


PARTS = {
    "memory": memory,
    "one_row": one_row,
    "exported": exported,
    "many_classes": many_classes,
    "transformers": transformers,
    "last_layers": last_layers,
    "one_thread": partial(few_rows, 1),
    "all_threads": partial(few_rows, multiprocessing.cpu_count()),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")  # some nets are not trained
    for part in sys.argv[1:] or PARTS:
        use_one_thread()
        PARTS[part]()
