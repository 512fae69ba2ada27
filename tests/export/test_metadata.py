"""An export says which release wrote it, and what it promises."""

import io
import json

import numpy as np
import onnx
import pytest
import torch

import skuncertain as sku
from skuncertain import export
from tests import toys

X, y = toys.blobs(900)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        (None, None),
        ({}, {"review_fraction": 0.2}),
        (
            {"max_error": np.float32(0.25), "max_miss": {np.int64(1): 0.3}},
            {"max_error": 0.25, "max_miss": {"1": 0.3}, "confidence_level": 0.9},
        ),
    ],
)
def test_the_metadata(terms, expected, tmp_path):
    net = toys.net().fit(X, y)
    model = (
        net if terms is None else sku.SelectiveClassifier(toys.net(), **terms).fit(X, y)
    )
    export.to_onnx(model, X[:5], path := tmp_path / "model.onnx")
    found = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    assert found["skuncertain_version"] == sku.__version__
    assert json.loads(found.get("review", "null")) == expected
    torch.save(export.to_module(model, X[:5]), file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=False).metadata == found
