"""Save the states that a release's main file lacks, such as skorch's checkpoints.

Run it with that release's package first on the path. No file is written twice.
"""

import pickle
from contextlib import chdir
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import torch
from scipy import sparse
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from skorch.callbacks import Checkpoint
from skorch.dataset import ValidSplit
from skorch.helper import predefined_split
from torch.utils.data import Subset, TensorDataset

import skuncertain
from skuncertain import NoveltyAwareClassifier, TemperatureCalibratedClassifier
from tests import toys
from tests.saved import modules
from tests.saved.save import save


def dated_table(n_rows=120, n_days=4):
    X, y = toys.blobs(n_rows)
    days = [date(2020, 1, 1 + row % n_days) for row in range(n_rows)]
    return pd.DataFrame({"size": X[:, 0], "day": pd.Categorical(days)}), y


def dated_models():
    net = toys.tabular_net(module__hidden=4, random_state=0).fit(*dated_table())
    with_new_days = dated_table(12, n_days=6)[0]
    return {"dates as categories": net}, with_new_days.to_dict("list")


def sparse_models():
    X, y = toys.blobs(200)
    linear = FrozenEstimator(LogisticRegression().fit(X, y))
    model = NoveltyAwareClassifier(linear, false_alarm_rate=0.2, random_state=0)
    return {"sparse novelty": model.fit(sparse.csr_matrix(X), y)}, toys.blobs(20, 3, 1)[
        0
    ]


def checkpoint(X, y, cv, train_split, *callbacks):
    """Return the net that skorch pickles while a wrapper trains it."""
    saver = Checkpoint(
        None, f_params=None, f_optimizer=None, f_criterion=None, f_pickle="net.pkl"
    )
    net = toys.net(max_epochs=2, train_split=train_split, callbacks=[saver, *callbacks])
    with TemporaryDirectory() as folder, chdir(folder):
        TemperatureCalibratedClassifier(net, cv=cv, random_state=0).fit(X, y)
        return pickle.loads(Path("net.pkl").read_bytes())


def checkpoints():
    X, y = toys.blobs(90)
    rows = TensorDataset(torch.from_numpy(X), torch.from_numpy(y))
    valid = predefined_split(Subset(rows, range(30)))
    models = {
        "checkpoint, validation rows": checkpoint(X, y, "train_split", ValidSplit(3)),
        "checkpoint, Datasets": checkpoint(rows, y, 0.3, valid, modules.KeepsRows()),
    }
    return models, toys.blobs(20, seed=1)[0]


if __name__ == "__main__":
    torch.manual_seed(0)
    sets = [checkpoints()]
    if skuncertain.__version__ == "0.2.0":
        sets += [dated_models(), sparse_models()]
    save(f"{skuncertain.__version__}-more", *sets)
