"""Comparing an export with `predict_frame`, on rows that it has not seen."""

import numpy as np
import onnxruntime
import torch
from numpy.testing import assert_allclose

from skuncertain import predict_frame


def run_module(module, X):
    if isinstance(X, dict):
        results = module(**{name: torch.as_tensor(x) for name, x in X.items()})
    else:
        results = module(torch.as_tensor(np.array(X)))
    return {name: tensor.numpy() for name, tensor in results.items()}


def open_onnx(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, options)


def run_onnx(path, X):
    """Feed a frame's columns as they are, with gaps among the strings."""
    if hasattr(X, "columns"):
        X = {name: X[name].to_numpy().reshape(-1, 1) for name in X.columns}
    session = open_onnx(path)
    names = [output.name for output in session.get_outputs()]
    results = session.run(None, X if isinstance(X, dict) else {"X": X})
    return dict(zip(names, results, strict=True))


def assert_agrees(results, model, X, measure="auto"):
    frame = predict_frame(model, X, measure=measure)
    proba = frame.filter(like="probability_")
    scores = frame.drop(columns=["prediction", *proba])
    assert list(results) == ["probabilities", "prediction", *scores]
    assert_allclose(results["probabilities"], proba, atol=1e-5)
    chosen = proba.columns[results["prediction"]]
    assert list(chosen) == [f"probability_{label}" for label in frame["prediction"]]
    for name, values in scores.items():
        assert results[name].dtype == values.dtype
        assert_allclose(results[name], values.astype(float), rtol=1e-4, atol=1e-4)
