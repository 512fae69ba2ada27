import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

from skuncertain.metrics import expected_calibration_error as ece


@pytest.mark.parametrize(
    ("proba", "y", "options", "expected"),
    [
        ([0.92, 1], [1, 0], {}, 0.46),
        ([0, 0, 1, 1], [0, 1, 1, 1], {}, 0.25),
        ([0.2, 0.8], [1, 1], {}, 0.5),
        ([0.2, 0.8], [1, 1], {"kind": "top_label"}, 0.3),
        ([0.91] * 4, [1] * 4, {}, 0.09),
        ([[0.7, 0.2, 0.1], [0.6, 0.3, 0.1]], [0, 0], {}, 0.35),
        (
            [[0.8, 0.2]] * 2,
            ["a", "c"],
            {"labels": ["a", "b"], "kind": "top_label"},
            0.3,
        ),
        ([1, 1], [0, 0], {}, 1),
        ([0.5, 0.9], [1, 0], {"n_bins": 2}, 0.2),
        ([1.00001, -0.00001], [1, 0], {}, 0),
        ([0.9, 0.9], ["no", "no"], {"pos_label": "yes"}, 0.9),
        ([0.9, 0.3], ["a", "b"], {"pos_label": "a"}, 0.2),
        ([[0.7, 0.2, 0.1]] * 2, [0, 2], {"kind": "positive", "pos_label": 2}, 0.4),
        ([[0.7, 0.2, 0.1]] * 2, [0, 2], {"kind": "classwise"}, 0.8 / 3),
        (
            [0.1, 0.2, 0.3, 0.4],
            [0, 1, 0, 0],
            {"strategy": "quantile", "n_bins": 2},
            0.35,
        ),
        ([0.5] * 4, [0, 0, 1, 1], {"strategy": "quantile"}, 0),
    ],
)
def test_known_answers(proba, y, options, expected):
    assert ece(y, proba, **options) == pytest.approx(expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n_bins", [10, 15, 100])
def test_every_edge_belongs_to_the_bin_above(dtype, n_bins):
    for edge in np.arange(n_bins) / n_bins:
        proba = np.array([edge, edge + 0.5 / n_bins], dtype)
        one_bin = abs(proba.mean() - 0.5)
        assert ece([1, 0], proba, n_bins=n_bins) == pytest.approx(one_bin, abs=1e-6)


@pytest.mark.parametrize(
    "hold",
    [
        lambda y, p: (y.tolist(), p.tolist()),
        lambda y, p: (y.astype(bool), p[:, 1]),
        lambda y, p: (y.astype(float), p[:, 1:]),
        lambda y, p: (2 * y - 1, p),
        lambda y, p: (torch.tensor(y), torch.tensor(p)),
        lambda y, p: (pl.Series(y).cast(pl.String), pl.DataFrame(p)),
        lambda y, p: (pd.Series(y, index=y + 5, dtype="Int64"), pd.DataFrame(p)),
        lambda y, p: (pd.Series(y, dtype="boolean"), pd.Series(p[:, 1], index=y)),
        lambda y, p: (pd.Categorical(np.array(["no", "yes"])[y]), p),
    ],
)
def test_containers(hold):
    rng = np.random.default_rng(0)
    y, proba = rng.integers(2, size=50), rng.dirichlet([1, 1], 50)
    assert ece(*hold(y, proba)) == pytest.approx(ece(y, proba))


def test_published_imagenet_figure(load):
    data = load("top1_imagenet_resnext101")
    error = ece(data["y"] == data["y_pred"], data["confidence"], n_bins=20)
    assert error == pytest.approx(0.0807363, abs=5e-8)


@pytest.mark.parametrize(
    ("name", "expected"), [("imdb_proba", 0.04040), ("20news_proba", 0.20114)]
)
def test_awkward_real_probabilities(load, name, expected):
    data = load(name)
    error = ece(data["y"], data["proba"], n_bins=15, kind="top_label")
    assert error == pytest.approx(expected, abs=2e-5)


def test_the_labels_of_a_multilabel_y_are_averaged_so_errors_cannot_cancel():
    y = np.tile(np.c_[np.arange(20) < 7, np.arange(20) < 13], (5, 1)).astype(int)
    proba = np.full(y.shape, 0.5)
    assert ece(y, proba) == pytest.approx(0.15)
    assert ece(y, proba, kind="positive") == pytest.approx(0)
