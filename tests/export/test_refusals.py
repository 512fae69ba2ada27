from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, SplineTransformer, StandardScaler
from torch.utils.data import default_collate

from skuncertain import (
    MCDropoutClassifier,
    MLPNet,
    SelectiveClassifier,
    TemperatureCalibratedClassifier,
    export,
)
from skuncertain._steps.decisions import Review
from tests import toys

X, y = toys.blobs(n_classes=2)
NET = MLPNet(module__hidden=4, max_epochs=1)


class Sharper(MCDropoutClassifier):
    def predict_proba(self, X):
        return super().predict_proba(X).round()


def doubling(items):
    inputs, labels = default_collate(items)
    return 2 * inputs, labels


def branching(m, x):
    return m.dense(x if x.max() < 100 else x.tanh())


def two_classes(**params):
    return toys.net(module__n_out=2, max_epochs=1, **params)


REFUSED = {
    "LogisticRegression": TemperatureCalibratedClassifier(LogisticRegression()),
    "FixedThresholdClassifier": FixedThresholdClassifier(MCDropoutClassifier(NET)),
    "Sharper": Sharper(NET),
    "SelectiveClassifier": SelectiveClassifier(NET, measure=lambda p, s: p[:, 0]),
    "`by` that is a function": SelectiveClassifier(NET, by=lambda X: X[:, 0] > 0),
    "own predict_proba": MCDropoutClassifier(
        two_classes(predict_nonlinearity=lambda z: (2 * z).softmax(-1))
    ),
    "loader of NeuralNetClassifier": two_classes(iterator_valid__collate_fn=doubling),
    "module Forward: torch.export": toys.net(
        toys.Forward(branching, dense=toys.Dense(2)), max_epochs=1
    ),
    "FunctionTransformer": make_pipeline(FunctionTransformer(np.tanh), NET),
    "SplineTransformer": make_pipeline(SplineTransformer(), NET),
}


@pytest.mark.parametrize("step", REFUSED)
def test_the_step_is_named_and_no_file_is_left(step, tmp_path, capfd):
    model = REFUSED[step].fit(X, y)
    with pytest.raises((TypeError, ValueError), match=f"Cannot export .*{step}"):
        export.to_onnx(model, X[:5], tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")


def test_a_module_has_no_transformers():
    model = MCDropoutClassifier(make_pipeline(StandardScaler(), NET)).fit(X, y)
    with pytest.raises(TypeError, match=r"StandardScaler .* Use to_onnx"):
        export.to_module(model, X)


def test_a_measure_needs_a_name():
    with pytest.raises(TypeError, match="measure that is a function"):
        export.to_module(NET.fit(X, y), X, measure=lambda proba, samples: proba[:, 0])


def test_texts_are_refused(tmp_path):
    frame = pd.DataFrame({"text": np.array(["so good", "so bad"])[y]})
    model = make_pipeline(make_column_transformer((TfidfVectorizer(), "text")), NET)
    with pytest.raises(TypeError, match="TfidfVectorizer: strings"):
        export.to_onnx(model.fit(frame, y), frame, tmp_path / "model.onnx")


@pytest.mark.slow
def test_a_net_that_mixes_rows_fails_the_check_and_spares_the_old_file(tmp_path):
    module = toys.Forward(lambda m, x: m.dense(x - x.mean(0)), dense=toys.Dense())
    (path := tmp_path / "model.onnx").write_text("the last good one")
    with pytest.raises(ValueError, match="in a batch of 1, the export gives row 0"):
        export.to_onnx(toys.frozen(module), X[:8], path)
    assert path.read_text() == "the last good one"
    assert list(tmp_path.iterdir()) == [path]


def test_a_decision_may_differ_only_at_its_threshold(monkeypatch):
    model = SelectiveClassifier(NET, random_state=0).fit(X, y)
    model.threshold_ = model.predict_uncertainty(X[:20], measure="review").max()
    accept = Review._accept

    def lower_in_export(step, block):
        shift = error * torch.is_tensor(block.log_proba)
        return accept(replace(step, thresholds=step.thresholds - shift), block)

    monkeypatch.setattr(Review, "_accept", lower_in_export)
    error = 5e-7
    assert not export.to_module(model, X[:20])(torch.tensor(X[:20]))["accepted"].all()
    error = 0.02
    with pytest.raises(
        ValueError, match="the accepted False, but the model gives True"
    ):
        export.to_module(model, X[:20])
