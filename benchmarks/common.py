"""What the benchmarks share: the real data, a timer and a table printer."""

import os
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from threadpoolctl import threadpool_limits


def use_one_thread():
    torch.set_num_threads(1)
    threadpool_limits(1)


def load(name):
    """Read a table or an archive of arrays from the folder `SKUNCERTAIN_DATA`."""
    if "SKUNCERTAIN_DATA" not in os.environ:
        raise SystemExit("Set SKUNCERTAIN_DATA to the folder that holds the data.")
    (path,) = Path(os.environ["SKUNCERTAIN_DATA"]).glob(f"*/{name}.*")
    return dict(np.load(path)) if path.suffix == ".npz" else pd.read_csv(path)


def race(runners, rounds=5):
    """Return each function's best time. They take turns, so a busy spell hits all."""
    best = dict.fromkeys(runners, np.inf)
    for _ in range(rounds):
        for name, run in runners.items():
            start = time.perf_counter()
            run()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def show(title, table, digits=3):
    """Print a dict of rows, each a dict of figures."""
    text = pd.DataFrame.from_dict(table, orient="index").round(digits).to_string()
    print(f"\n{title}\n{text}", flush=True)
