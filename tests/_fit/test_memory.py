"""`memory` finds a net again only if everything that shaped it is the same."""

import functools
import importlib
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from skorch.callbacks import Checkpoint, LoadInitState
from torch import nn

from skuncertain import DeepEnsembleClassifier, MCDropoutClassifier, MLPNet, TabularNet
from skuncertain import SelectiveClassifier as Review
from skuncertain import TemperatureCalibratedClassifier as Temperature
from skuncertain._fit.fingerprint import Fingerprint
from tests import toys

from .spies import Log

X, y = toys.blobs(450)
SETTINGS = {"slope": 1.0}
pytestmark = pytest.mark.filterwarnings(
    "ignore::skuncertain.exceptions.AssumptionWarning"
)


def logged(module=toys.Dense, **params):
    return toys.net(module, **{"callbacks": [Log()], "max_epochs": 2} | params)


def search(memory, boundary=lambda inner: inner, prefix="estimator__", **options):
    net = MLPNet(max_epochs=1, module__hidden=8, callbacks=[Log()])
    inner = boundary(Temperature(MCDropoutClassifier(net)))
    grid = {
        prefix + "estimator__estimator__lr": [0.01, 0.1],
        prefix + "estimator__n_passes": [3, 5, 8],
        prefix + "shrinkage": [True, False],
    }
    model = Review(inner, memory=memory, random_state=0)
    found = GridSearchCV(model, grid, cv=3, scoring="neg_log_loss", **options)
    return found.fit(X, y).cv_results_["mean_test_score"]


@pytest.mark.filterwarnings("ignore::skuncertain.exceptions.SampleSizeWarning")
def test_a_search_trains_each_net_once(tmp_path, fits):
    scores = search(tmp_path)
    assert len(fits) == 7
    assert_array_equal(scores, search(None))
    assert len(fits) == 7 + 37
    assert len(set(scores)) == 12


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::skuncertain.exceptions.SampleSizeWarning")
def test_it_serves_wrappers_behind_a_pipeline(tmp_path, fits):
    prefix = "estimator__temperaturecalibratedclassifier__"
    search(tmp_path, lambda inner: make_pipeline(StandardScaler(), inner), prefix)
    assert len(fits) == 7


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::skuncertain.exceptions.SampleSizeWarning")
def test_parallel_searches_share_it(tmp_path, fits):
    scores = search(str(tmp_path), n_jobs=2)
    fits.clear()
    assert search(joblib.Memory(str(tmp_path), verbose=0)) == pytest.approx(scores)
    assert not fits


@pytest.mark.parametrize("wrap", toys.WRAPPERS)
@pytest.mark.filterwarnings("ignore::skuncertain.exceptions.SampleSizeWarning")
def test_every_wrapper_takes_it(wrap, tmp_path, fits):
    first = wrap(logged(), memory=tmp_path).fit(X, y)
    n_fits = len(fits)
    second = clone(first).fit(X, y)
    assert len(fits) == n_fits > 0
    expected = wrap(logged(), random_state=0).fit(X, y).predict_proba(X)
    assert_array_equal(first.predict_proba(X), expected)
    assert_array_equal(second.predict_proba(X), expected)


def test_a_found_net_is_a_copy_of_the_users_class(tmp_path):
    class Local(toys.Dense):
        pass

    model = MCDropoutClassifier(toys.net(Local), memory=tmp_path)
    first, second = (clone(model).fit(X, y).estimator_.module_ for _ in range(2))
    assert type(first) is type(second) is Local
    assert first.first.weight.data_ptr() != second.first.weight.data_ptr()


def changed(array, value):
    array = array.copy()
    array.flat[7] = value
    return array


@pytest.mark.parametrize(
    ("params", "data"),
    [
        ({}, {"X": changed(X, 9)}),
        ({}, {"y": changed(y, (y[7] + 1) % 3)}),
        ({}, {"y": np.array(list("abc"))[y]}),
        ({"random_state": 1}, {}),
        ({"estimator__lr": 0.031}, {}),
        ({"estimator__module__dropout": 0.2}, {}),
        ({"estimator__criterion__weight": torch.tensor([1.0, 2, 1])}, {}),
    ],
)
def test_any_change_trains_again(params, data, tmp_path, fits):
    model = MCDropoutClassifier(logged(), memory=tmp_path, random_state=0).fit(X, y)
    for _ in range(2):
        model.set_params(**params).fit(**{"X": X, "y": y} | data)
        assert len(fits) == 2


def test_the_weights_of_a_module_instance_count(tmp_path, fits):
    for module, n_fits in [(toys.Dense(), 1), (toys.Dense(), 2)]:
        MCDropoutClassifier(logged(module), memory=tmp_path).fit(X, y).fit(X, y)
        assert len(fits) == n_fits


def test_weights_and_groups_count(tmp_path):
    def fit(net, memory, **data):
        model = DeepEnsembleClassifier(
            net, n_estimators=2, memory=memory, random_state=0
        )
        return model.fit(X, y, **data).predict_proba(X)

    for net, name in [
        (TabularNet(max_epochs=1, n_members=2), "sample_weight"),
        (MLPNet(max_epochs=1), "groups"),
    ]:
        results = [
            fit(net, tmp_path, **{name: np.arange(450) % k + 1}) for k in (20, 30)
        ]
        assert_array_equal(
            results[1], fit(net, None, **{name: np.arange(450) % 30 + 1})
        )
        assert not np.array_equal(*results)


class Sloped(toys.Dense):
    def forward(self, X):
        return super().forward(X) * SETTINGS["slope"]


def test_a_global_that_the_module_reads_counts(tmp_path, fits, monkeypatch):
    model = MCDropoutClassifier(logged(Sloped), memory=tmp_path).fit(X, y).fit(X, y)
    monkeypatch.setitem(SETTINGS, "slope", 2.0)
    model.fit(X, y).fit(X, y)
    assert len(fits) == 2


@pytest.mark.parametrize("kind", ["cached", "beside a file", "beside a counter"])
def test_a_setting_counts_wherever_it_lies(kind, tmp_path, fits):
    def make(slope):
        config = SimpleNamespace(slope=slope, log=sys.stderr, steps=0)
        cached = functools.cache((lambda: 1) if slope == 1 else (lambda: 2))

        def count():
            config.steps += 1
            return config.slope

        read = {"cached": cached, "beside a file": lambda: config.slope}.get(
            kind, count
        )
        return type(
            "Net",
            (toys.Dense,),
            {"forward": lambda m, X: toys.Dense.forward(m, X) * read()},
        )

    for slope, n_fits in [(1, 1), (1, 1), (2, 2)]:
        MCDropoutClassifier(logged(make(slope)), memory=tmp_path).fit(X, y)
        assert len(fits) == n_fits


SOURCE = """
from torch import nn

def activate(z):
    return z.{activation}()

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 3)])

    def forward(self, X):
        return self.layers[2](self.layers[1](activate(self.layers[0](X))))
"""


def test_an_edited_helper_of_the_module_counts(tmp_path, fits, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for activation, n_fits in [("relu", 1), ("relu", 1), ("sigmoid", 2)]:
        (tmp_path / "edited.py").write_text(SOURCE.format(activation=activation))
        monkeypatch.delitem(sys.modules, "edited", raising=False)
        importlib.invalidate_caches()
        module = importlib.import_module("edited").Net
        MCDropoutClassifier(logged(module), memory=tmp_path / "nets").fit(X, y)
        assert len(fits) == n_fits


@pytest.mark.slow
def test_another_process_finds_a_scripts_net(tmp_path):
    script = SOURCE.format(activation="relu") + textwrap.dedent(f"""
        from sklearn.datasets import load_iris
        from skorch import NeuralNetClassifier
        from skuncertain import MCDropoutClassifier
        net = NeuralNetClassifier(Net, criterion=nn.CrossEntropyLoss, max_epochs=1)
        model = MCDropoutClassifier(net, memory={str(tmp_path)!r})
        model.fit(*load_iris(return_X_y=True))
    """)
    printed = [subprocess.check_output([sys.executable, "-c", script]) for _ in "ab"]
    assert [b"train_loss" in text for text in printed] == [True, False]


def test_weights_in_a_file_count(tmp_path, fits):
    class Pretrained(toys.Dense):
        def __init__(self):
            super().__init__()
            self.load_state_dict(torch.load(tmp_path / "weights.pt"))

    for n_fits in (1, 2):
        torch.save(toys.Dense().state_dict(), tmp_path / "weights.pt")
        MCDropoutClassifier(logged(Pretrained), memory=tmp_path).fit(X, y).fit(X, y)
        assert len(fits) == n_fits


def test_rows_in_a_file_count(tmp_path, fits):
    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 30

        def __getitem__(self, row):
            return np.load(tmp_path / "rows.npy")[row], y[row]

    for n_fits in (1, 2):
        np.save(tmp_path / "rows.npy", X[:30] * n_fits)
        MCDropoutClassifier(logged(), memory=tmp_path).fit(Rows()).fit(Rows())
        assert len(fits) == n_fits


def test_a_net_that_resumes_is_always_trained(tmp_path):
    save = Checkpoint(dirname=tmp_path, monitor=None)
    net = toys.net(callbacks=[save, LoadInitState(save)], max_epochs=1)
    model = MCDropoutClassifier(net, memory=tmp_path / "nets")
    assert [len(model.fit(X, y).estimator_.history) for _ in "ab"] == [1, 2]


def scaled_by(factor):
    return FunctionTransformer(lambda rows: rows * factor)


@pytest.mark.parametrize(
    "make",
    [
        scaled_by,
        lambda v: pd.DataFrame({"a": ["x", str(v)], "b": pd.Categorical([1, 2])}),
        lambda v: sparse.csr_matrix([[0, v]]),
        lambda v: torch.tensor([v], dtype=torch.bfloat16),
        lambda v: np.zeros((v, 2 // v)),
        lambda v: np.array([None, v]),
        lambda v: np.array(["2020", f"202{v}"], "M8[D]"),
        lambda v: {"a", v},
        lambda v: [1, 1.0][v - 1],
        lambda v: nn.Sequential(*[nn.ReLU()] * 2 if v == 1 else (nn.ReLU(), nn.ReLU())),
        lambda v: [torch.relu, torch.tanh][v - 1],
        lambda v: np.random.RandomState(v),
    ],
)
def test_fingerprints_tell_values_apart(make):
    one, same, other = (
        (f.digest, f.variables) for f in map(Fingerprint, map(make, (1, 1, 2)))
    )
    assert one == same
    assert one != other


def test_a_bad_memory():
    with pytest.raises(ValueError, match="memory"):
        Temperature(memory=3).fit(X, y)
