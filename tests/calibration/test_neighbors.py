"""Calibration by the classes that lie near a row in a net's layers."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from scipy.special import log_softmax, softmax
from sklearn.datasets import load_digits, make_circles
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch.helper import predefined_split
from torch import nn
from torch.utils.data import TensorDataset

import skuncertain as sku
from skuncertain import NeighborCalibratedClassifier as Neighbors
from skuncertain import TemperatureCalibratedClassifier as Temperature
from skuncertain import export
from skuncertain.calibration import _neighbors
from skuncertain.calibration._points import ClassPoints, fit_coefficients
from tests import toys

pytestmark = pytest.mark.filterwarnings(
    "ignore::skuncertain.exceptions.AssumptionWarning"
)
RNG = np.random.default_rng(0)
X, y = toys.blobs(400)
# No linear model tells these rings apart, and any neighbour does.
RINGS, RING = make_circles(1600, noise=0.1, factor=0.5, random_state=0)
LINEAR = FrozenEstimator(LogisticRegression().fit(RINGS[:200], RING[:200]))


def loss(model, rows=RINGS[1000:], labels=RING[1000:]):
    return log_loss(labels, model.predict_proba(rows))


def points_of(at):
    return np.split(at.points[:-1].T / -2, at.starts[1:])


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_nearness_is_the_log_distance_to_each_classs_nearest_point(convert):
    at, new = ClassPoints.fit(X.astype(float), y, 3, 5), RNG.normal(size=(50, 4))
    rows = new @ at.directions - at.centre
    least = [cdist(rows, points, "sqeuclidean").min(1) for points in points_of(at)]
    found = at.nearness(convert(new), convert(np.zeros((50, 3))))
    assert_allclose(found, -np.log(np.transpose(least) + at.floor), atol=1e-9)


def test_the_coefficients_of_a_known_model_are_found():
    scores = RNG.normal(size=(4, 20_000, 3))
    true = RNG.gumbel(np.tensordot([0.5, 2, 0, -1], scores, 1)).argmax(axis=1)
    found = fit_coefficients(scores[:3], true, np.ones(20_000))
    assert_allclose(found / found[1], [0.25, 1, 0], atol=0.02)
    assert fit_coefficients(scores, true, np.ones(20_000))[3] == 0
    true = RNG.gumbel(np.tensordot([0.5, 2], scores[:2], 1)).argmax(axis=1)
    assert_allclose(fit_coefficients(scores[:2], true, np.ones(20_000)), [0.5, 2], 0.05)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix, pd.DataFrame])
@pytest.mark.parametrize("inner", [LINEAR, LogisticRegression()])
def test_a_table_tells_what_a_linear_model_cannot(inner, form):
    model = Neighbors(inner, random_state=0).fit(form(RINGS[:1000]), RING[:1000])
    assert model.layers_ == [None]
    assert loss(model, form(RINGS[1000:])) < 0.1


@pytest.mark.parametrize(
    "inner",
    [
        sku.MLPNet(),
        pytest.param(sku.MCDropoutClassifier(), marks=pytest.mark.slow),
        pytest.param(
            sku.DeepEnsembleClassifier(n_estimators=2), marks=pytest.mark.slow
        ),
    ],
)
def test_it_beats_a_temperature_on_digits(inner):
    images, digit = load_digits(return_X_y=True)
    ours, plain = (
        loss(
            wrap(inner, random_state=0).fit(images[::2], digit[::2]),
            images[1::2],
            digit[1::2],
        )
        for wrap in (Neighbors, Temperature)
    )
    is_ensemble = isinstance(inner, sku.DeepEnsembleClassifier)  # less is left to gain
    assert ours < (0.97 if is_ensemble else 0.9) * plain


@pytest.mark.parametrize("size", [1, 5])
@pytest.mark.parametrize("copies", ["none", "exact", "groups", "in time"])
def test_no_row_votes_for_itself(size, copies):
    """The labels are noise, which only a row or its twins could predict."""
    rng, inner = (
        np.random.default_rng(0),
        FrozenEstimator(toys.Softmax().fit(np.eye(30))),
    )
    rows, labels = rng.normal(0, 0.01, (300, 30)), rng.integers(30, size=300)
    groups = np.repeat(np.arange(300), 1 if copies == "none" else 5)
    rows = rows[groups] + rng.normal(0, 1e-4 * (copies != "exact"), (len(groups), 30))
    model = Neighbors(inner, rows_per_point=size, shuffle=copies != "in time")
    model.set_params(random_state=0)
    model.fit(rows, labels[groups], groups=groups if copies == "groups" else None)
    assert model.coef_[1] < 1
    assert model.predict_proba(rng.normal(0, 0.01, (100, 30))).max() < 0.07


def test_where_the_logits_know_all_it_loses_nothing():
    inner, ratios = FrozenEstimator(toys.Softmax().fit(np.eye(4))), []
    new = RNG.normal(0, 2, (2000, 4))
    for seed in range(10):
        logits = np.random.default_rng(seed).normal(0, 2, (200, 4))
        labels = np.random.default_rng(seed + 99).gumbel(logits).argmax(axis=1)
        ours, plain = (
            (
                softmax(new, 1)
                * wrap(inner, random_state=0).fit(logits, labels).predict_log_proba(new)
            ).sum()
            for wrap in (Neighbors, Temperature)
        )
        ratios.append(ours / plain)
    assert np.mean(ratios) < 1.01


@pytest.mark.parametrize("refreshes", [False, True])
def test_a_budget_around_a_frozen_model_is_not_set_on_stored_rows(refreshes):
    rows, labels = make_circles(6000, noise=0.25, factor=0.5, random_state=1)
    model = sku.SelectiveClassifier(Neighbors(LINEAR, rows_per_point=1), random_state=0)
    model.fit(rows[:1500], labels[:1500])
    if refreshes:
        model.refresh(rows[1500:3000], labels[1500:3000])
    assert model.accept(rows[3000:]).mean() == pytest.approx(0.8, abs=0.04)


def test_refresh_keeps_the_points_of_training_rows_and_replaces_a_frozen_models():
    new = RINGS[500:1000], 1 - RING[500:1000]
    trained = Neighbors(LogisticRegression(), random_state=0).fit(
        RINGS[:500], RING[:500]
    )
    layers = trained._layers
    assert trained.refresh(*new)._layers is layers
    assert trained.coef_[1] == 0
    frozen = (
        Neighbors(LINEAR, random_state=0).fit(RINGS[:500], RING[:500]).refresh(*new)
    )
    expected = Neighbors(LINEAR, random_state=0).fit(*new)
    assert_allclose(frozen.predict_proba(RINGS), expected.predict_proba(RINGS))


def test_a_class_without_points_keeps_its_probability():
    labels = np.where(np.arange(400) < 4, 0, 1 + y % 2)
    at = ClassPoints.fit(X.astype(float), labels, 3, 5)
    log_proba = log_softmax(RNG.normal(size=(400, 3)), axis=1)
    moved = softmax(log_proba + 1e-4 * at.nearness(X.astype(float), log_proba), axis=1)
    change = abs(moved - np.exp(log_proba)).max(axis=0)
    assert change[0] < 1e-3 * change[1]


def test_rows_of_weight_zero_are_not_stored_and_do_not_count():
    is_wrong = np.arange(1000) % 2 == 0
    labels = np.where(is_wrong, 1 - RING[:1000], RING[:1000])
    model = Neighbors(LINEAR, random_state=0).fit(RINGS[:1000], labels, ~is_wrong)
    assert loss(model) < 0.1


def test_class_weights_leave_the_probabilities_and_stay_in_the_decisions():
    rows, labels = toys.blobs(3000, 2)
    rows, labels = (
        rows[kept := (labels == 0) | (np.arange(3000) % 4 == 0)] / 3,
        labels[kept],
    )
    model = Neighbors(LogisticRegression(class_weight="balanced"), random_state=0)
    proba = model.fit(rows, labels).predict_proba(rows)[:, 1]
    assert proba.mean() == pytest.approx(labels.mean(), abs=0.02)
    assert model.predict(rows).sum() > 1.1 * (proba > 0.5).sum()


def test_the_size_stops_growing(monkeypatch):
    monkeypatch.setattr(_neighbors, "MAX_ROWS", 150)
    small, large = (
        len(pickle.dumps(Neighbors(LINEAR).fit(RINGS[:n], RING[:n])))
        for n in (160, 1600)
    )
    assert large == pytest.approx(small, rel=0.02)


@pytest.mark.parametrize("size", [3, 5, 8])
def test_each_point_is_a_mean_of_enough_distinct_rows(size):
    rows, labels = np.tile(np.eye(40), (3, 1)), np.tile(np.arange(40) % 2, 3)
    inner = FrozenEstimator(LogisticRegression().fit(rows, labels))
    model = Neighbors(inner, rows_per_point=size).fit(rows, labels)
    ((_, at),) = model._layers
    projected = (
        model._features.leaves[0].transform(rows[:40]) @ at.directions - at.centre
    )
    known = np.c_[projected, np.ones(40)]
    for label, points in enumerate(points_of(at)):
        shares = np.linalg.lstsq(known.T, np.c_[points, np.ones(len(points))].T)[0]
        assert shares.max() < 1 / size + 1e-6
        assert_allclose(shares[labels[:40] != label], 0, atol=1e-6)


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = (
            nn.Embedding(9, 6),
            nn.Linear(6, 6),
            nn.Linear(6, 2),
        )

    def forward(self, input_ids, attention_mask):
        mask = attention_mask[..., None]
        return self.head((self.mix(self.embed(input_ids)) * mask).sum(1) / mask.sum(1))


def test_padding_changes_no_answer():
    ids, mask = (
        RNG.integers(9, size=(300, 12)),
        np.tile(np.arange(12) < 4, (300, 1)) + 0,
    )
    short = {"input_ids": ids[:, :4], "attention_mask": mask[:, :4]}
    model = Neighbors(sku.from_torch(Text())).fit(
        short, (ids[:, :4] == 3).any(axis=1) + 0
    )
    assert model.layers_ == ["mix", "head"]
    assert model.coef_[1] > 0.1
    padded = model.predict_proba({"input_ids": ids, "attention_mask": mask})
    assert_allclose(padded, model.predict_proba(short), atol=1e-5)


def test_a_layer_that_sees_the_rows_in_another_order_is_not_chosen():
    def run(m, x):
        order = x[:, 0].argsort()
        return m.head(m.first(x[order])[order.argsort()])

    module = toys.Forward(run, first=nn.Linear(4, 8), head=nn.Linear(8, 3))
    assert Neighbors(sku.from_torch(module)).fit(X, y).layers_ == ["head"]


def test_an_answer_does_not_depend_on_its_batch():
    model = Neighbors(toys.net(), random_state=0).fit(X, y)
    alone = [model.predict_proba(row[None])[0] for row in X[:20]]
    assert_allclose(alone, model.predict_proba(X)[:20], atol=1e-6)


def test_validation_rows_from_outside_pass_no_step_twice():
    rows, labels = np.float32(RINGS * 50), RING
    scaled = torch.tensor(StandardScaler().fit(rows[:700]).transform(rows[700:1000]))
    split = predefined_split(TensorDataset(scaled, torch.tensor(labels[700:1000])))
    inner = make_pipeline(
        StandardScaler(), toys.net(nn.Linear(2, 2), train_split=split)
    )
    model = Neighbors(inner, cv="train_split", random_state=0).fit(
        rows[:700], labels[:700]
    )
    assert loss(model, rows[1000:]) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    "inner",
    [
        toys.net(),
        sku.MCDropoutClassifier(toys.net(), n_passes=3),
        sku.DeepEnsembleClassifier(toys.net(), n_estimators=2),
        toys.tabular_net(),
    ],
)
def test_it_exports(inner, tmp_path):
    import onnxruntime

    labels = np.where(np.arange(400) < 3, 2, (X[:, 0] * X[:, 1] > 0) + 0)
    model = Neighbors(inner, random_state=0).fit(X, labels)
    assert model.coef_[1:].sum() > 0.3
    export.to_onnx(model, X[:8], path := tmp_path / "model.onnx")
    (found,) = onnxruntime.InferenceSession(path).run(["probabilities"], {"X": X})
    assert_allclose(found, model.predict_proba(X), atol=1e-4)


def test_named_layers_are_read():
    model = Neighbors(toys.net(), layers="first").fit(X, y)
    assert (model.layers_, model.coef_.shape) == (["first"], (2,))
    assert_array_equal(
        model.set_params(layers="auto").fit(X, y).layers_, ["first", "second"]
    )


@pytest.mark.parametrize(
    ("inner", "params", "message"),
    [
        (toys.net(), {"cv": 3}, "other hidden layers"),
        (toys.net(), {"layers": ["third"]}, "'third' is not one of"),
        (toys.net(), {"layers": []}, "names of layers"),
        (toys.net(), {"layers": 2}, "names of layers"),
        (toys.net(), {"rows_per_point": 0}, "rows_per_point"),
        (LogisticRegression(), {"layers": "first"}, "whose table is read"),
    ],
)
def test_bad_settings_are_refused(inner, params, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Neighbors(inner, **params).fit(X, y)


def test_padding_that_only_the_module_knows_changes_no_answer():
    def run(m, ids):
        hidden = m.mix(m.embed(ids).mT).masked_fill(ids[:, None] == 0, -9)
        return m.head(hidden.amax(2))

    layers = {"embed": nn.Embedding(9, 6), "mix": nn.Conv1d(6, 6, 1)}
    net = sku.from_torch(toys.Forward(run, head=nn.Linear(6, 2), **layers))
    ids = RNG.integers(1, 9, size=(300, 4))
    model = Neighbors(net).fit(ids, (ids == 3).any(axis=1) + 0)
    padded = np.pad(ids, [(0, 0), (0, 30)])
    assert_allclose(model.predict_proba(padded), model.predict_proba(ids), atol=1e-5)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
def test_an_extreme_value_in_a_constant_column_changes_nothing(form):
    rows = np.c_[RINGS, np.zeros(1600)]
    model = Neighbors(LogisticRegression(), random_state=0).fit(form(rows), RING)
    expected = model.predict_proba(form(rows))
    rows[:, 2] = -999
    assert_allclose(model.predict_proba(form(rows)), expected)


def test_a_class_without_points_leaves_no_trace():
    inner, labels = FrozenEstimator(LogisticRegression().fit(X, y)), np.r_[2, y[1:] % 2]
    stored = []
    for rows in (X, np.vstack([5 * X[0], X[1:]])):
        model = Neighbors(inner, random_state=0).fit(rows, labels)
        stored.append(pickle.dumps((model._features, model._layers)))
    assert stored[0] == stored[1]


@pytest.mark.filterwarnings("ignore::skuncertain.exceptions.SampleSizeWarning")
def test_copies_within_groups_are_not_stored():
    rows, labels, groups = (
        np.tile(X[:60], (5, 1)),
        np.tile(y[:60], 5),
        np.arange(300) % 60,
    )
    inner = FrozenEstimator(LogisticRegression().fit(X, y))
    model = Neighbors(inner).fit(rows, labels, groups=groups)
    assert model._layers[0][1].points.shape[1] <= 60 / 5
    model = sku.NoveltyAwareClassifier(inner).fit(rows, labels, groups=groups)
    assert len(model._reference.points) <= 30 / 5
