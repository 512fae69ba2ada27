import copy
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.frozen import FrozenEstimator
from torch import nn

from skuncertain import (
    DeepEnsembleClassifier,
    MatrixCalibratedClassifier,
    MCDropoutClassifier,
    MLPNet,
    NoveltyAwareClassifier,
    PriorShiftClassifier,
    SelectiveClassifier,
    TemperatureCalibratedClassifier,
    export,
)
from skuncertain._steps import measures
from skuncertain._steps.averaging import average_passes
from tests import toys
from tests.architectures import ARCHITECTURES, sequences
from tests.export.checks import assert_agrees, run_module

X, y = toys.blobs(400)
NEW = np.vstack([toys.blobs(90, seed=1)[0], 30 * X[:10], np.zeros((1, 4), "float32")])
KINDS = ["hand-made", "in place", "on weights", "folded time first", "gru"]


def sampler(module, rows, n_passes=4):
    model = MCDropoutClassifier(toys.frozen(module), n_passes=n_passes, random_state=0)
    return model.fit(rows)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_kinds_of_dropout(kind):
    rows = sequences(11).numpy()
    model = sampler(ARCHITECTURES[kind](), rows)
    module = pickle.loads(pickle.dumps(export.to_module(model, rows[:2])))
    for part in (rows, rows[5:6]):
        assert_agrees(run_module(module, part), model, part)


@pytest.fixture(scope="module")
def stack():
    model = MCDropoutClassifier(toys.net(), n_passes=5)
    model = MatrixCalibratedClassifier(DeepEnsembleClassifier(model, n_estimators=2))
    model = PriorShiftClassifier(model, priors={"a": 0.7, "b": 0.3, "c": 0})
    model = NoveltyAwareClassifier(model, false_alarm_rate=0.05)
    model = SelectiveClassifier(model, measure="mutual_information", random_state=0)
    model.fit(X, np.array(["a", "b", "c"])[y])
    return model, export.to_module(model, X[:5], measure="review")


def test_the_whole_stack(stack):
    model, module = stack
    results = run_module(module, NEW)
    assert_agrees(results, model, NEW, "review")
    assert 0 < results["accepted"].mean() < results["familiar"].mean() < 1


def test_costs_and_a_threshold_for_each_class():
    model = SelectiveClassifier(
        toys.frozen(toys.net().fit(X, y).module_),
        costs={(0, 1): 9},
        max_error={0: 0.3, 1: 0.1},
        random_state=0,
    ).fit(*toys.blobs(2000, seed=2))
    assert len(set(model.threshold_)) == 3
    assert (model.predict(NEW) != model.predict_proba(NEW).argmax(axis=1)).any()
    module = export.to_module(model, X[:2], measure="review")
    assert_agrees(run_module(module, NEW), model, NEW, "review")


def test_what_precedes_dropout_runs_once(stack):
    rows = []

    class Counter(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.linear.default:
                rows.append((len(args[0]), args[0].shape[1]))
            return func(*args, **kwargs or {})

    with Counter():
        run_module(stack[1], NEW[:7])
    assert rows == [(7, 4), (35, 16)] * 2  # for the passes and the novelty together


def test_the_module_is_an_ordinary_one(stack):
    model, module = stack
    shapes = ({0: torch.export.Dim("n_rows")},)
    program = torch.export.export(module, (torch.tensor(X),), dynamic_shapes=shapes)
    for other in (program.module(), copy.deepcopy(module).train()):
        assert_agrees(run_module(other, NEW), model, NEW, "review")
    assert_agrees(run_module(module, NEW.astype(float)), model, NEW, "review")
    with pytest.raises(AssertionError, match=r"must have the shape \(4,\)"):
        run_module(module, NEW[:, :1])


WITHOUT_US = """
import sys
sys.modules.update(dict.fromkeys(["skuncertain", "skorch", "sklearn", "tests"]))
import torch

module, X, expected = torch.load(sys.argv[1], weights_only=False)
torch.testing.assert_close(module(X), expected)
"""


@pytest.mark.slow
def test_the_module_needs_only_torch(stack, tmp_path):
    module, rows = stack[1], torch.tensor(NEW)
    torch.save((module, rows, module(rows)), tmp_path / "module")
    subprocess.run([sys.executable, "-c", WITHOUT_US, tmp_path / "module"], check=True)


@pytest.mark.parametrize("name", [*measures._OF_SAMPLES, *measures._OF_PROBA])
def test_measures_are_those_of_the_arrays(name):
    samples = np.random.default_rng(0).dirichlet(np.ones(3), (5, 8))
    samples[:, 0], samples[:, 1] = [1, 0, 0], [0.5, 0.5, 0]
    block = average_passes(torch.tensor(samples).log())
    expected = measures.apply_measure(name, samples.mean(axis=0), samples)
    assert_allclose(measures.reducer_of(name)(block), expected, atol=1e-12)


def test_export_leaves_all_else_alone(capfd):
    module = toys.Dense(batch_norm=True)
    model = sampler(module, X)
    before = toys.state_of(module), toys.global_generators()
    exported = export.to_module(model, X[:1])
    assert (toys.state_of(module), toys.global_generators()) == before
    assert capfd.readouterr() == ("", "")
    expected = model.predict_proba(NEW)
    with torch.no_grad():
        for tensor in module.state_dict().values():
            tensor.zero_()
    assert_allclose(run_module(exported, NEW)["probabilities"], expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "n_classes"),
    [
        (MatrixCalibratedClassifier(toys.binary_net()), 2),
        (toys.binary_net(module__last="sigmoid", criterion=nn.BCELoss), 2),
        (toys.net(module__last="softmax", criterion=nn.NLLLoss), 3),
        (
            MatrixCalibratedClassifier(toys.net(classes=[2, 0, 1]), structure="vector"),
            3,
        ),
        (NoveltyAwareClassifier(MLPNet(max_epochs=3), false_alarm_rate=0.1), 3),
    ],
    ids=["binary", "sigmoid", "softmax", "other order", "novelty"],
)
def test_kinds_of_output(model, n_classes):
    is_binary_net = hasattr(model, "threshold")
    model.fit(X, (y % n_classes).astype("float32" if is_binary_net else int))
    assert_agrees(run_module(export.to_module(model, X[:9]), NEW), model, NEW)


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.drop, self.head = (
            nn.Embedding(9, 6),
            nn.Dropout(),
            toys.Dense(),
        )

    def forward(self, ids, lengths):
        last = self.drop(self.embed(ids))[torch.arange(len(ids)), lengths - 1]
        return self.head(last[:, :4])


def test_a_dict_of_token_ids():
    rng = np.random.default_rng(0)
    rows = {"lengths": rng.integers(1, 6, 20), "ids": rng.integers(9, size=(20, 5))}
    model = sampler(Tokens(), rows)
    module = export.to_module(model, rows)
    assert_agrees(run_module(module, rows), model, rows)
    # The model raises for a fraction, which a graph cannot.
    results = run_module(module, rows | {"ids": rows["ids"] + 0.5 * np.eye(20, 5)})
    assert_array_equal(np.isnan(results["uncertainty"]), np.arange(20) < 5)
    assert_array_equal(results["prediction"] == 3, np.arange(20) < 5)


class Columns(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(3, 3)

    def forward(self, size, kind):
        return self.embed(kind[:, 0]) * size.nan_to_num()


def test_a_frame_is_one_tensor_and_may_have_gaps_if_the_net_takes_them():
    frame = pd.DataFrame({"kind": y, "size": X[:, 0]})
    net = toys.net(Columns, max_epochs=1)
    model = PriorShiftClassifier(FrozenEstimator(net.initialize())).fit(frame)
    module = export.to_module(model, frame[:5])
    frame.loc[7, "size"] = np.nan
    assert_agrees(run_module(module, frame), model, frame)


def test_masked_classes_can_be_calibrated():
    def masked(m, x):
        return m.dense(x).masked_fill(x[:, :3] < x[:, :3].amax(1, True) - 4, -torch.inf)

    dense = toys.net().fit(X, y).module_
    inner = FrozenEstimator(sampler(toys.Forward(masked, dense=dense), X))
    model = TemperatureCalibratedClassifier(inner).fit(X, y)
    assert_agrees(run_module(export.to_module(model, X[:9]), NEW), model, NEW)
