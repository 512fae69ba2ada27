"""Models that an earlier release saved must load, and predict the same.

`python -m tests.saved.save` adds a file for the current version, and `save_more` one
for the states that it lacks.
"""

import pickle
import sys
from collections import defaultdict
from functools import cache
from importlib.metadata import version
from pathlib import Path
from types import FunctionType, ModuleType
from unittest.mock import Mock

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_equal
from packaging.version import Version
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from torch.optim import Optimizer

import skuncertain
from skuncertain import (
    DeepEnsembleClassifier,
    MLPNet,
    NoveltyAwareClassifier,
    TemperatureCalibratedClassifier,
    _saved,
    from_torch,
    predict_frame,
)
from skuncertain._model.description import describe
from skuncertain._torch.adapters import TrainedNet
from skuncertain.calibration import MatrixScaling, TemperatureScaling
from skuncertain.monitoring import Monitor
from tests import toys
from tests.saved import modules
from tests.saved.save import answers, as_rows
from tests.saved.save_more import dated_table

FOLDER = Path(__file__).parents[1] / "saved"
FILES = sorted(path.stem for path in FOLDER.glob("*.joblib"))
WITH_WRAPPERS = [file for file in FILES if file != "0.3.0-more"]
SAVED_WITH = {"scikit-learn": "1.9", "skorch": "1.4", "torch": "2.13"}

pytestmark = [
    pytest.mark.skipif(
        any(Version(version(name)) < Version(v) for name, v in SAVED_WITH.items()),
        reason="an older dependency cannot load a newer one's objects",
    ),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning"),
    # The refits have few rows, and their nets barely train.
    pytest.mark.filterwarnings("ignore::skuncertain.exceptions.AssumptionWarning"),
    pytest.mark.filterwarnings("ignore::skuncertain.exceptions.SampleSizeWarning"),
]


def load(file):
    """Return a file's models by name, each with rows that it takes."""
    saved = joblib.load(FOLDER / f"{file}.joblib")
    if file == "0.1.0":
        return {str(i): (model, saved[0]) for i, (model, _) in enumerate(saved[1])}
    if file == "0.1.0-more":
        return {name: (case["model"], saved[0]) for name, case in saved[1].items()}
    return {name: (model, as_rows(rows)) for name, (model, rows, _) in saved.items()}


def assert_same(found, expected, name):
    for key, values in expected.items():
        pd.testing.assert_series_equal(
            pd.Series(found[key]), pd.Series(values), atol=1e-5, obj=(name, key)
        )


def new_data(name, model, rows):
    """Return rows and labels of the kind that the model was fitted on."""
    if name == "dates as categories":
        return dated_table()
    if isinstance(rows, pd.DataFrame):
        return toys.raw_table(1500 if name == "monitor" else 300, seed=2)[:2]
    X, y = toys.blobs(400, seed=2)
    if name == "multilabel":
        return X, np.column_stack([y == 0, y > 0, X[:, 0] > 0]).astype(int)
    if name == "positions":
        return X, np.digitize(X, [-1, 1])
    X = sparse.csr_matrix(X) if name == "sparse novelty" else X
    return X, model.classes_[y % len(model.classes_)]


def parts_of(model):
    """Return all the objects of our classes that a model holds, itself included."""
    seen, left = {}, [model]
    while left:
        part = left.pop()
        if id(part) in seen or isinstance(part, type | FunctionType | ModuleType):
            continue
        seen[id(part)] = part
        left += getattr(part, "__dict__", {}).values()
        if isinstance(part, dict | list | tuple):
            left += part.values() if isinstance(part, dict) else part
    ours = (p for p in seen.values() if type(p).__module__.startswith("skuncertain."))
    # Unpickling checks a named tuple's fields, and torch decides an optimiser's state.
    return [part for part in ours if not isinstance(part, tuple | Optimizer)]


def names_of(part):
    return frozenset(vars(part))


def finished(file):
    """Return a file's models, without the checkpoints of nets in training."""
    return {k: v for k, v in load(file).items() if not k.startswith("checkpoint")}


@cache
def refitted(file):
    """Return a fitted clone of each of a file's models."""
    clones = {}
    for name, (model, rows) in finished(file).items():
        X, y = new_data(name, model, rows)
        clones[name] = clone(model)
        if isinstance(model, Monitor):
            clones[name].set_params(model=clone(model.model).fit(X, y))
        clones[name].fit(X, y)
    return clones


def stale_attributes(file):
    """Yield each part of a loaded model whose attributes no fresh one has."""
    module = toys.Dense()
    # Cloning leaves a trained net as it is, so build those anew.
    trained = from_torch(module), from_torch(module, preprocess=modules.halve)
    for name, (model, _) in finished(file).items():
        cloned = [p for p in parts_of(refitted(file)[name]) if not is_trained(p)]
        fresh = defaultdict(set)
        for part in cloned + parts_of(trained):
            fresh[type(part)].add(names_of(part))
        for part in parts_of(model):
            if names_of(part) not in (known := fresh[type(part)]):
                yield name, type(part), [names_of(part) ^ names for names in known]


def is_trained(part):
    return isinstance(part, TrainedNet)


@pytest.mark.parametrize("file", [f for f in FILES if not f.startswith("0.1.0")])
def test_saved_models_answer_the_same(file):
    cases = joblib.load(FOLDER / f"{file}.joblib")
    assert len(cases) >= (2 if file.endswith("-more") else 10)
    for name, (model, rows, expected) in cases.items():
        assert_same(answers(model, as_rows(rows)), expected, name)


@pytest.mark.slow
@pytest.mark.parametrize("file", WITH_WRAPPERS)
def test_loaded_models_have_the_attributes_of_fresh_ones(file):
    assert not list(stale_attributes(file))


@pytest.mark.parametrize("file", FILES)
def test_loaded_models_can_be_saved_again(file):
    for name, (model, rows) in load(file).items():
        again = pickle.loads(pickle.dumps(model))
        names = [list(map(names_of, parts_of(each))) for each in (again, model)]
        assert names[0] == names[1], name
        assert_same(answers(again, rows), answers(model, rows), name)


@pytest.mark.slow
@pytest.mark.parametrize("file", WITH_WRAPPERS)
def test_a_loaded_model_refits_as_its_clone_does(file):
    for name, (model, rows) in finished(file).items():
        if getattr(model, "random_state", None) is not None:
            model.fit(*new_data(name, model, rows))
            assert_same(answers(model, rows), answers(refitted(file)[name], rows), name)


@pytest.mark.parametrize("file", WITH_WRAPPERS)
def test_loaded_models_can_be_refreshed(file):
    cases = {n: case for n, case in load(file).items() if hasattr(case[0], "refresh")}
    assert cases
    for name, (model, rows) in cases.items():
        X, y = new_data(name, model, rows)
        if isinstance(model, NoveltyAwareClassifier):
            with pytest.raises(TypeError, match="There is no calibrator"):
                model.refresh(X, y)
            continue
        nets, before = describe(model).nets, answers(model, rows)
        after = answers(model.refresh(X, y), rows)
        assert describe(model).nets == nets
        assert after != before or name == "known priors", name


@pytest.mark.parametrize("file", ["0.2.0-more", "0.3.0-more"])
@pytest.mark.parametrize("kind", ["validation rows", "Datasets"])
def test_a_checkpoint_trains_on(file, kind, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # it writes more checkpoints
    net, rows = load(file)[f"checkpoint, {kind}"]
    before = net.predict_proba(rows)
    net.partial_fit(*toys.blobs(90))
    assert net.history[:, "epoch"] == [1, 2, 3, 4]
    assert not np.allclose(net.predict_proba(rows), before)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("name", ["Laplace", "table, by subgroup", "multilabel"])
def test_a_failed_refit_leaves_a_scaling_whole(name, error, monkeypatch):
    parts = parts_of(load("0.3.0")[name][0])
    (scaling,) = (p for p in parts if isinstance(p, TemperatureScaling | MatrixScaling))
    logits = toys.blobs()[0][:, : scaling.n_features_in_]
    before = scaling.predict_proba(logits), scaling.predict(logits)
    scaling.set_params(labels=None)
    monkeypatch.setattr(type(scaling), "_check_result", Mock(side_effect=error))
    with pytest.raises(error):
        scaling.fit(*toys.blobs(n_classes=4))
    assert_equal((scaling.predict_proba(logits), scaling.predict(logits)), before)


def test_an_old_wrapper_keeps_its_cv_and_gains_the_new_parameters():
    defaults = TemperatureCalibratedClassifier().get_params()
    models = (
        load("0.1.0")["0"][0].estimator_,
        load("0.2.0")["Laplace"][0],
        load("0.3.0")["Laplace"][0],
    )
    for model in models:
        params = clone(model).get_params()
        assert params["cv"] == 0.2 != defaults["cv"]
        for name in ("shuffle", "shrinkage", "memory"):
            assert vars(model)[name] == params[name] == defaults[name]


@pytest.mark.slow
@pytest.mark.parametrize("upgrade", _saved._UPGRADES, ids=lambda entry: entry[1])
def test_some_file_needs_each_upgrade(upgrade, monkeypatch):
    files = "0.2.0", "0.3.0", "0.1.0"
    for file in files:
        refitted(file)
    others = [entry for entry in _saved._UPGRADES if entry is not upgrade]
    monkeypatch.setattr(_saved, "_UPGRADES", others)
    try:
        is_needed = any(any(stale_attributes(file)) for file in files)
    except AttributeError:  # loading itself reads what the upgrade adds
        is_needed = True
    assert is_needed


@pytest.mark.parametrize("path", _saved._MOVED)
def test_some_file_needs_each_old_path(path, monkeypatch):
    monkeypatch.delitem(sys.modules, f"skuncertain.{path}")
    with pytest.raises(ModuleNotFoundError, match=path):
        list(map(load, FILES[::-1]))


@pytest.mark.parametrize("name", _saved._RENAMED)
def test_some_file_needs_each_old_name(name, monkeypatch):
    monkeypatch.delitem(_saved._RENAMED, name)
    with pytest.raises(AttributeError, match=name):
        list(map(load, FILES[::-1]))


@pytest.mark.parametrize(
    "make",
    [
        TemperatureCalibratedClassifier,
        DeepEnsembleClassifier,
        TemperatureScaling,
        MLPNet,
        lambda: Monitor(LogisticRegression()),
        lambda: from_torch(toys.Dense()),
    ],
)
def test_a_newer_format_is_refused_by_name(make, monkeypatch):
    model, newer = make(), _saved.FORMAT + 1
    with monkeypatch.context() as patch:
        patch.setattr(_saved, "FORMAT", newer)
        saved = pickle.dumps(model)
    with pytest.raises(ValueError, match=f"release of skuncertain, in format {newer}"):
        pickle.loads(saved)


def test_a_newer_format_is_refused_before_its_unknown_classes(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_saved, "FORMAT", _saved.FORMAT + 1)
        saved = pickle.dumps(TemperatureCalibratedClassifier(toys.Softmax()))
    monkeypatch.delattr(toys, "Softmax")
    with pytest.raises(ValueError, match="newer release"):
        pickle.loads(saved)


def test_the_current_format_is_not_upgraded(monkeypatch):
    upgraded = []
    entry = _saved.FORMAT, "BaseScaling", upgraded.append
    monkeypatch.setattr(_saved, "_UPGRADES", [entry])
    assert vars(pickle.loads(pickle.dumps(TemperatureScaling()))) == {"labels": None}
    assert not upgraded


def test_this_version_has_saved_every_estimator():
    cases = joblib.load(FOLDER / f"{skuncertain.__version__}.joblib")
    parts = {
        type(part).__name__
        for model, _, _ in cases.values()
        for part in [model, *vars(model).values()]
    }
    assert {name for name in skuncertain.__all__ if name[0].isupper()} <= parts


def test_the_first_saved_models():
    X, cases = joblib.load(FOLDER / "0.1.0.joblib")
    assert len(cases) == 3
    for model, expected in cases:
        found = predict_frame(model, X, measure="mutual_information")
        pd.testing.assert_frame_equal(found, pd.DataFrame(expected), atol=1e-5)


def test_other_kinds_of_dropout_and_fitted_searches():
    X, cases, test_result = joblib.load(FOLDER / "0.1.0-more.joblib")
    assert (len(cases), test_result._fields) == (12, ("statistic", "pvalue"))
    for case in cases.values():
        model, frame = case["model"], pd.DataFrame(case["frame"])
        pd.testing.assert_frame_equal(predict_frame(model, X), frame, atol=1e-5)
        if "samples" in case:
            assert_allclose(model.sample_proba(X), case["samples"], atol=1e-5)
        for name, score in case.get("scores", {}).items():
            scorer = model.scorer_ if name == "score" else model.scorer_[name]
            assert scorer(model, X, case["y"]) == pytest.approx(score, abs=1e-5)
    search = cases["search by the refit rule"]["model"]
    assert search.refit(search.cv_results_) == search.best_index_
