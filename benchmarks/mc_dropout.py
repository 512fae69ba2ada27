"""The cost of 20 passes, against a plain loop and baal with its caching."""

import copy
import multiprocessing
import resource
from functools import partial

import numpy as np
import torch
from baal.bayesian.caching_utils import MCCachingModule
from baal.bayesian.dropout import MCDropoutModule
from common import load, race, show, use_one_thread
from nets import (
    Recurrent,
    Transformer,
    as_net,
    cases,
    loop,
    mlp,
    rows,
    sampler,
    with_dropout_on,
)

from skuncertain import MLPNet


@torch.inference_mode()
def single_pass(module, X, batch_size):
    return [module(batch).softmax(1) for batch in torch.from_numpy(X).split(batch_size)]


def peers(module):
    yield "loop", with_dropout_on(module)
    if not isinstance(module, Recurrent | Transformer):  # baal misses their dropout
        yield "baal", MCCachingModule(MCDropoutModule(copy.deepcopy(module))).eval()


def at_best_batch_size(run, module, X):
    few = X[: max(256, len(X) // 5)]
    sizes = [size for size in (16, 64, 256, 1024, 4096) if size <= len(few)]
    times = race({size: partial(run, module, few, size) for size in sizes}, rounds=2)
    return partial(run, module, X, min(times, key=times.get))


def speed():
    table = {}
    for name, net, X in cases():
        model, module = sampler(net, X), net.module_.eval()
        others = {key: at_best_batch_size(loop, m, X) for key, m in peers(module)}
        runners = {
            "ours": partial(model.predict_uncertainty, X),
            "skorch": partial(net.predict_proba, X),
            "single": at_best_batch_size(single_pass, module, X),
        }
        times = race(runners | others, rounds=3)
        table[name] = {
            "vs loop": times["loop"] / times["ours"],
            "vs best peer": min(times[key] for key in others) / times["ours"],
            "single passes": times["ours"] / times["single"],
            "predict_proba calls": times["ours"] / times["skorch"],
        }
    show("Speed-up, and cost in other units", table, digits=1)


def worth():
    """How many independent passes would estimate the mean as well as our 20."""
    table = {}
    for name in ("optdigits", "magic", "satimage"):
        X = load(name).sample(frac=1, random_state=0)
        y = X.pop("target")
        net, X = MLPNet(random_state=0).fit(X[500:], y[500:]), X[:500]
        samples = sampler(net, X, n_passes=5000, seed=100).sample_proba(X)
        means = [sampler(net, X, seed=seed).predict_proba(X) for seed in range(50)]
        error = np.mean(np.square(means - samples.mean(axis=0)))
        table[name] = {"independent passes": samples.var(axis=0).mean() / error}
    show("Worth of 20 passes", table, digits=0)


def scale():
    use_one_thread()
    X = rows(500_000, 32)
    model = sampler(as_net(mlp(32, 128, 128, 20)), X, n_passes=50)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    runs = {n: partial(model.predict_uncertainty, X[:n]) for n in (50_000, 500_000)}
    times = race(runs, rounds=2)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    figures = {
        "extra peak memory, MB": (peak - before) / 1024,
        "time against a tenth of the rows": times[500_000] / times[50_000],
    }
    show("500,000 rows, 50 passes, 20 classes", {"": figures}, digits=1)


if __name__ == "__main__":
    # First, and in a process of its own, so that no earlier peak hides this one.
    process = multiprocessing.get_context("spawn").Process(target=scale)
    process.start()
    process.join()
    use_one_thread()
    speed()
    worth()
