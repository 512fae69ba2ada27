"""Every estimator, function and export on the accelerator that DEVICE names.

The simulated one changes torch for the whole process, so `test_devices.py` runs this.
"""

import os
import pickle
import runpy
import subprocess
import sys
from contextlib import nullcontext
from copy import deepcopy

import numpy as np
import onnxruntime
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import skuncertain as sku
from skuncertain import export, metrics, plot
from skuncertain.calibration import MatrixScaling, TemperatureScaling
from skuncertain.model_selection import cross_val_uncertainty
from skuncertain.monitoring import Monitor
from skuncertain.report import to_html
from tests import toys

DEVICE = os.environ.get("DEVICE")
if DEVICE == "sim":
    runpy.run_path(
        os.path.join(os.environ["SKUNCERTAIN_DEVICES"], "simulated_device.py")
    )
    torch.sim.device = lambda device: nullcontext()  # unpickling a tensor asks for it

pytestmark = pytest.mark.filterwarnings("ignore:false_alarm_rate")
X, y = toys.blobs(300)
X = X.astype(float)
WRAPPERS = [*toys.WRAPPERS, toys.linear_dropout]


@pytest.fixture(params=["host", "no float64", "device", "mixed", "default device"])
def rows(request, monkeypatch):
    """Return X and y, in one of the ways to work with an accelerator."""
    if request.param == "no float64":
        if DEVICE != "sim":
            pytest.skip("only the simulated device can lack float64")
        monkeypatch.setenv("SIM_NO_F64", "1")
    moved = torch.tensor(X, dtype=torch.float32).to(DEVICE), torch.tensor(y).to(DEVICE)
    with torch.device(DEVICE) if request.param == "default device" else nullcontext():
        yield {"device": moved, "mixed": (X, moved[1])}.get(request.param, (X, y))


@pytest.fixture(scope="module")
def module():
    torch.manual_seed(0)
    return toys.net(toys.Dense(batch_norm=True)).fit(X.astype("float32"), y).module_


def stack(net):
    sampler = sku.MCDropoutClassifier(net, n_passes=4)
    screen = sku.NoveltyAwareClassifier(sku.TemperatureCalibratedClassifier(sampler))
    return sku.SelectiveClassifier(screen, random_state=0)


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_trained_module_answers_as_on_the_cpu(module, rows, wrap):
    def fit(device, X, y):
        net = sku.from_torch(module, device=device)
        if wrap is sku.DeepEnsembleClassifier:
            net = [net, sku.from_torch(module, device=device, select=torch.neg)]
        return wrap(net, random_state=0).fit(X, y)

    model = fit(DEVICE, *rows)
    found = model.predict_proba(rows[0]), model.predict_uncertainty(rows[0])
    score = model.score(*rows)
    with torch.device("cpu"):
        reference = fit("cpu", X, y)
        assert_allclose(found[0], reference.predict_proba(X), atol=1e-3)
        assert_allclose(found[1], reference.predict_uncertainty(X), atol=1e-3)
    assert score == pytest.approx(reference.score(X, y), abs=0.02)


NETS = {
    "skorch": lambda: toys.net(device=DEVICE, max_epochs=3),
    "MLPNet": lambda: sku.MLPNet(
        device=DEVICE, max_epochs=4, lr=0.03, module__hidden=16
    ),
    "TabularNet": lambda: toys.tabular_net(device=DEVICE, max_epochs=2),
}


@pytest.mark.parametrize("net", NETS)
@pytest.mark.parametrize(
    "wrap",
    [
        stack,
        sku.LaplaceClassifier,
        lambda net: sku.DeepEnsembleClassifier(net, n_estimators=2),
    ],
)
def test_a_net_trains_there(rows, net, wrap):
    model = wrap(NETS[net]()).fit(*rows)
    assert model.score(*rows) > 0.6
    loaded = pickle.loads(pickle.dumps(model))
    assert_allclose(loaded.predict_proba(rows[0]), model.predict_proba(rows[0]), 1e-5)


def test_the_functions(module, rows, tmp_path):
    model = stack(sku.from_torch(module, device=DEVICE)).fit(*rows).refresh(*rows)
    assert len(sku.predict_frame(model, rows[0])) == len(y)
    assert len(sku.select_to_label(model, rows[0], 5)) == 5
    assert sku.drift_test(model, rows[0][:50] * 9).pvalue < 0.01
    assert -0.2 < metrics.neg_ece_scorer(model, *rows) < 0
    assert -0.3 < metrics.neg_aurc_scorer(model, *rows) < 0
    for display in (
        plot.ReliabilityDisplay,
        plot.RiskCoverageDisplay,
        plot.UncertaintyDisplay,
    ):
        assert display.from_estimator(model, *rows).ax_.has_data()
    monitor = Monitor(model).fit(*rows).update(rows[0], period=0)
    monitor.update(rows[0][:99], rows[1][:99], period=0)
    assert monitor.history_["n_labelled"] == [99]
    to_html(model, *rows, tmp_path / "page.html", monitor=monitor)
    shift = sku.PriorShiftClassifier(sku.from_torch(module, device=DEVICE)).fit(*rows)
    assert_allclose(shift.adapt(rows[0]).priors_, 1 / 3, atol=0.05)
    sampler = sku.MCDropoutClassifier(NETS["skorch"]())
    assert cross_val_uncertainty(sampler, *rows, cv=2).min() > 0


def test_saved_logits(module):
    logits, labels = (
        module(torch.tensor(X).float()).to(DEVICE),
        torch.tensor(y).to(DEVICE),
    )
    for scaling in TemperatureScaling(), MatrixScaling():
        assert scaling.fit(logits, labels).score(logits, labels) > 0.7
    proba, groups = logits.softmax(1), torch.arange(300).to(DEVICE) // 2
    for name in metrics.__all__:
        if name.endswith("calibration_error"):
            assert getattr(metrics, name)(labels, proba, sample_weight=labels + 1) < 0.9
    assert metrics.calibration_test(labels, proba, groups=groups).statistic < 0.2
    doubt = metrics.uncertainty_score(proba)
    assert metrics.aurc(labels, proba.argmax(1), doubt) < 0.2


@pytest.mark.parametrize("net", NETS)
def test_an_export_runs_on_the_cpu(rows, net):
    model = stack(NETS[net]()).fit(*rows)
    exported, expected = export.to_module(model, rows[0][:20]), model.predict_proba(X)
    with torch.device("cpu"):
        assert_allclose(exported(torch.tensor(X))["probabilities"], expected, atol=1e-3)


def convolution():
    layers = (
        nn.Conv2d(2, 16, 3),
        nn.ReLU(),
        nn.Dropout(),
        nn.Conv2d(16, 3, 3, padding=2),
    )
    return nn.Sequential(*layers).to(DEVICE)


@pytest.mark.parametrize("is_default", [False, True])
def test_a_segmenter_with_tf32_goes_to_onnx(monkeypatch, tmp_path, is_default):
    monkeypatch.setenv("SIM_TF32", "1")
    images = np.random.default_rng(0).normal(0, 9, (30, 2, 6, 6)).astype("float32")
    net = sku.from_torch(convolution(), class_axis=1)
    with torch.device(DEVICE) if is_default else nullcontext():
        model = sku.MatrixCalibratedClassifier(sku.MCDropoutClassifier(net, n_passes=3))
        model.fit(images, net.predict(images))
        export.to_onnx(model, images[:6], tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (found,) = session.run(["probabilities"], {session.get_inputs()[0].name: images})
    assert_allclose(found, model.predict_proba(images), atol=0.03)
    assert next(net.module_.parameters()).device.type == DEVICE


def test_saved_models_load_on_a_machine_without_the_device(module, tmp_path):
    body = deepcopy(module).requires_grad_(False)
    headed = toys.net(nn.Sequential(body, nn.Linear(3, 3)), device=DEVICE, max_epochs=1)
    models = [
        stack(sku.from_torch(module, device=DEVICE)).fit(X, y),
        sku.DeepEnsembleClassifier(headed, n_estimators=2).fit(X, y),
    ]
    saved = pickle.dumps([(model, X, model.predict_proba(X)) for model in models])
    assert (
        pickle.loads(saved)[0][0].estimator.estimator.estimator.estimator.device
        != "cpu"
    )
    code = """
import pickle, sys, numpy
for model, X, proba in pickle.load(sys.stdin.buffer):
    numpy.testing.assert_allclose(model.predict_proba(X), proba, atol=1e-3)
"""
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-c", code],
        input=saved,
        env=env,
        capture_output=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr.decode()[-2000:]
    assert b"loads on the CPU" in done.stderr


@pytest.mark.skipif(DEVICE != "sim", reason="only it can lack float64")
@pytest.mark.parametrize("net", ["MLPNet", "TabularNet"])
def test_a_column_that_needs_float64_is_refused(monkeypatch, net):
    monkeypatch.setenv("SIM_NO_F64", "1")
    with pytest.raises(ValueError, match="StandardScaler"):
        NETS[net]().fit(X + np.array([1e9, 0, 0, 0]), y)
