"""What the benchmarks share: the real data, a timer and a table printer."""

import os
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from threadpoolctl import threadpool_limits

TABLES = [
    *("wine_quality_red", "wine_quality_white", "covertype_sample", "adult"),
    *("bank_marketing", "credit_default", "magic", "optdigits", "satimage"),
]


def use_one_thread():
    torch.set_num_threads(1)
    threadpool_limits(1)


def load(name):
    """Read a table or an archive of arrays from the folder `SKUNCERTAIN_DATA`."""
    if "SKUNCERTAIN_DATA" not in os.environ:
        raise SystemExit("Set SKUNCERTAIN_DATA to the folder that holds the data.")
    (path,) = Path(os.environ["SKUNCERTAIN_DATA"]).glob(f"*/{name}.*")
    return dict(np.load(path)) if path.suffix == ".npz" else pd.read_csv(path)


def load_table(name, seed, at_most=None):
    """Return a shuffled frame with no repeated row, and its numbered labels."""
    X = load(name).drop_duplicates().sample(frac=1, random_state=seed)[:at_most]
    y = X.pop("target")
    y = np.unique(y >= 7 if name == "wine_quality_red" else y, return_inverse=True)[1]
    return X.astype({"Soil_Type": str}) if name == "covertype_sample" else X, y


def column_encoder():
    return make_column_transformer(
        (StandardScaler(), make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )


def split_table(name, seed, at_most=6000):
    """Return encoded (X, y) for training and for testing."""
    X, y = load_table(name, seed, at_most)
    X, X_test, y, y_test = train_test_split(
        X, y, test_size=1 / 3, stratify=y, random_state=seed
    )
    encoder = column_encoder().fit(X)
    return (encoder.transform(X), y), (encoder.transform(X_test), y_test)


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
