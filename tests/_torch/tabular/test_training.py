"""What TabularNet learns, and how."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_softmax, logit
from sklearn.datasets import load_digits
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.exceptions import NotFittedError
from sklearn.metrics import log_loss
from sklearn.preprocessing import TargetEncoder
from skorch.callbacks import Checkpoint, EpochScoring
from skorch.dataset import ValidSplit

from skuncertain import MLPNet, TabularNet
from skuncertain._torch.tabular import folds as folds_module
from skuncertain._torch.tabular import net as net_module
from skuncertain._torch.tabular.cut_points import find_cut_points
from skuncertain._torch.tabular.folds import deal_folds
from skuncertain._torch.tabular.layout import Layout
from skuncertain._torch.tabular.optimizer import MuonAdam, orthogonalise
from tests import toys

pytestmark = pytest.mark.slow

X, y, _ = toys.raw_table(400)


def test_probabilities_are_near_the_true_ones_and_calibrated():
    net = TabularNet(random_state=0).fit(*toys.raw_table(3000)[:2])
    new, _, risk = toys.raw_table(3000, seed=1)
    found, samples = net.predict_proba(new), net.sample_proba(new)
    assert samples.shape == (8, 3000, 2)
    assert_allclose(samples.mean(axis=0), found, atol=1e-6)
    assert np.abs(found[:, 1] - risk).mean() < 0.06

    def true_loss(slope):
        late = expit(slope * logit(found[:, 1]))
        return -np.mean(risk * np.log(late) + (1 - risk) * np.log1p(-late))

    assert minimize_scalar(true_loss, bounds=(0.5, 2)).x == pytest.approx(1, abs=0.12)


def test_a_rare_class_behind_sharp_thresholds():
    rng = np.random.default_rng(0)
    rows = rng.lognormal(size=(8000, 15))
    risk = 0.005 + 0.9 * ((rows[:, 0] > 3) & (rows[:, 1] < 0.7))
    labels = rng.random(8000) < risk
    ours, trees = (
        log_loss(
            labels[3000:],
            model.fit(rows[:3000], labels[:3000]).predict_proba(rows[3000:]),
        )
        for model in (
            TabularNet(random_state=0),
            HistGradientBoostingClassifier(early_stopping=True, random_state=0),
        )
    )
    assert ours < trees


def test_noise_gives_no_confidence():
    rng, losses = np.random.default_rng(0), []
    for _ in range(5):
        rows, labels = rng.normal(size=(1200, 20)), rng.random(200) < 0.5
        net = TabularNet(random_state=0).fit(rows[:200], labels)
        losses.append(-np.log(net.predict_proba(rows[200:])).mean())
    assert np.mean(losses) < np.log(2) + 0.015


def test_adult_as_it_comes_beats_boosting(load):
    table = load("adult").sample(12_000, random_state=0)
    labels = table.pop("target")
    words = dict.fromkeys(table.select_dtypes(exclude="number"), "category")
    ours, trees = (
        log_loss(
            labels[4000:],
            model.fit(rows[:4000], labels[:4000]).predict_proba(rows[4000:]),
        )
        for model, rows in [
            (TabularNet(random_state=0), table),
            (
                HistGradientBoostingClassifier(early_stopping=True, random_state=0),
                table.astype(words),
            ),
        ]
    )
    assert ours < trees


@pytest.mark.parametrize("n_members", [2, 8, 11])
def test_folds_share_out_every_class(n_members):
    target = np.repeat([0, 1, 2], [500, 37, 1])
    counts = pd.crosstab(deal_folds(target, *[np.arange(538)] * 2, n_members), target)
    assert len(counts) == max(n_members, 8)
    assert (counts.max() - counts.min()).max() == 1


def test_a_member_learns_from_every_row_but_those_of_its_fold(monkeypatch):
    rows, labels = toys.blobs(160, n_classes=2)
    folds = np.arange(160) % 8
    monkeypatch.setattr(net_module, "deal_folds", lambda *_: folds)
    swapped = labels.copy()
    swapped[folds == 1] = labels[folds == 1][::-1]
    first, second = (
        toys.tabular_net(max_epochs=1, random_state=0).fit(rows, v).module_.head.weight
        for v in (labels, swapped)
    )
    assert [torch.equal(*pair) for pair in zip(first, second, strict=True)] == [
        False,
        True,
        False,
    ]


def test_it_ends_on_its_best_out_of_fold_loss(monkeypatch):
    rows, labels = toys.blobs(400)
    folds = np.arange(400) % 8
    monkeypatch.setattr(net_module, "deal_folds", lambda *_: folds)
    monkeypatch.setattr(folds_module, "fit_mean", lambda *_: (1, 0))
    net = TabularNet(module__hidden=16, random_state=0).fit(rows, labels)
    losses = net.history[:, "valid_loss"]
    assert np.argmin(losses) < len(losses) - 1 < 100
    left_out = np.log(net.sample_proba(rows)[folds, np.arange(400)])
    targets = np.eye(3)[labels] * 401 / 402 + 1 / 402 / 3

    def loss(slope):
        return -(targets * log_softmax(slope * left_out, axis=1)).sum(axis=1).mean()

    penalty = 2 * float(net.module_.intercept.square().sum()) / 400
    assert loss(1) + penalty == pytest.approx(min(losses), abs=1e-5)
    assert loss(1) < min(loss(0.95), loss(1.05))


def test_sharpening_lowers_the_loss_on_new_digits(monkeypatch):
    rows, labels = load_digits(return_X_y=True)

    def loss():
        net = TabularNet(max_epochs=15, random_state=0).fit(rows[::4], labels[::4])
        return log_loss(labels[1::2], net.predict_proba(rows[1::2]))

    sharpened = loss()
    monkeypatch.setattr(folds_module, "fit_mean", lambda *_: (1, 0))
    assert sharpened < 0.98 * loss()


def test_orthogonalise_keeps_the_singular_vectors():
    matrices = torch.randn(3, 12, 5, dtype=torch.float64)
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    core = left.mT @ orthogonalise(matrices) @ right.mT
    values = core.diagonal(dim1=1, dim2=2)
    assert_allclose(core, torch.diag_embed(values), atol=1e-12)
    assert_allclose(values, 1, atol=0.35)


@pytest.mark.parametrize(
    ("class_weight", "row_weight", "share"),
    [
        (None, 1, 0.2),
        ({"b": 4}, 1, 0.5),
        (None, 12, 0.75),
        ({"a": 3}, 12, 0.5),
        ("balanced", 12, 0.5),
    ],
)
def test_weights_give_the_weighted_shares(class_weight, row_weight, share):
    labels = np.tile(list("aaaab"), 80)
    net = toys.tabular_net(class_weight=class_weight, random_state=0)
    net.fit(np.ones((400, 1)), labels, np.where(labels == "b", row_weight, 1))
    assert net.predict_proba([[1]])[0, 1] == pytest.approx(share, abs=0.03)


def test_weights_act_within_a_class():
    rows, labels = np.tile([[0], [0], [1], [1]], (100, 1)), np.tile([0, 1], 200)
    net = toys.tabular_net(max_epochs=20, random_state=0)
    net.fit(rows, labels, np.tile([9, 1, 1, 9], 100))
    assert_allclose(net.predict_proba([[0], [1]])[:, 1], [0.1, 0.9], atol=0.05)


@pytest.mark.parametrize("as_counts", [False, True])
def test_weights_reach_a_column_of_many_categories(as_counts):
    rng = np.random.default_rng(0)
    risk, rows = rng.beta(2, 2, 200), np.arange(400 if as_counts else 8000)
    shop, labels = rows // 2 % 200, rows % 2
    weights = np.where(labels, risk[shop], 1 - risk[shop])
    table = pd.DataFrame({"shop": shop.astype(str)})
    net = toys.tabular_net(max_epochs=15, random_state=0)
    net.fit(table, labels, np.ceil(100 * weights) if as_counts else weights)
    assert np.abs(net.predict_proba(table)[:, 1] - risk[shop]).mean() < 0.06


def test_a_table_of_counts_is_as_good_as_its_rows(load):
    table = load("adult")[["education", "marital_status", "sex", "target"]]
    counts = table[:30_000].value_counts().reset_index()
    weights, labels = counts.pop("count"), counts.pop("target")
    net = TabularNet(random_state=0).fit(counts, labels, weights)
    new = table[30_000:]
    # Boosting gets 0.383, and the base rate 0.553.
    assert log_loss(new["target"], net.predict_proba(new[counts.columns])) < 0.39


@pytest.mark.parametrize("has_groups", [False, True])
def test_copies_and_groups_share_a_fold(has_groups, monkeypatch):
    def deal(*args):
        dealt.append(deal_folds(*args))
        return dealt[0]

    dealt = []
    monkeypatch.setattr(net_module, "deal_folds", deal)
    rows = np.repeat(np.arange(400), 1 if has_groups else np.where(y == "late", 3, 1))
    units = rows // 5 if has_groups else rows
    net = toys.tabular_net(max_epochs=1)
    net.fit(X.iloc[rows], y[rows], groups=units if has_groups else None)
    assert pd.Series(dealt[0]).groupby(units).nunique().max() == 1
    assert len(set(dealt[0])) == 8


def test_target_encoding_agrees_with_scikit_learns():
    net = toys.tabular_net(max_epochs=1).fit(X[["shop"]], y)
    expected = TargetEncoder(smooth=10.0).fit(X[["shop"]], y).transform(X[["shop"]])
    assert_allclose(net.encoder_.transform(X[["shop"]])[:, :1], expected)


def test_steps_are_found_only_where_the_label_jumps():
    rng = np.random.default_rng(0)
    rows, folds = 1.7e12 + rng.random((4000, 5)), np.arange(4000) % 8
    labels = rng.random(4000) < np.where(rows[:, 3] > 1.7e12 + 0.97, 0.9, 0.1)
    columns, thresholds = find_cut_points(
        rows, labels.astype(int), np.ones(4000), folds, 3
    )
    assert_array_equal(columns[:, 0], 3)
    assert_allclose(thresholds[:, 0] - 1.7e12, 0.97, atol=0.003)
    assert np.isinf(thresholds[:, 1:]).all()


def test_a_row_of_no_weight_is_left_out_and_the_scale_is_free():
    net, weights = toys.tabular_net(random_state=0), np.arange(400) % 4
    expected = net.fit(
        X[weights > 0], y[weights > 0], weights[weights > 0]
    ).predict_proba(X)
    assert_allclose(net.fit(X, y, weights * 2.0**40).predict_proba(X), expected)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"n_members": 1}, "n_members"),
        ({"class_weight": {"later": 2}}, "names the label 'later'"),
        ({"class_weight": {"late": -1}}, "none below 0"),
        ({"class_weight": {"late": 0}}, "Only one class"),
        ({"class_weight": "auto"}, "must be a dict"),
        ({"train_split": ValidSplit(5)}, "neither train_split"),
        ({"warm_start": True}, "nor warm_start"),
        ({"module__dropout": 1}, "module__dropout"),
    ],
)
def test_bad_parameters(params, message):
    with pytest.raises(ValueError, match=message):
        toys.tabular_net(**params).fit(X, y)


def test_a_failed_fit_leaves_the_net_as_it_was():
    net = toys.tabular_net().fit(X, y)
    expected = net.predict_proba(X)
    with pytest.raises(ValueError, match="infinity"):
        net.fit(X.assign(odd=np.inf), y == "late")
    assert_array_equal(net.predict_proba(X), expected)
    assert net.classes_.tolist() == ["good", "late"]
    with pytest.raises(AttributeError, match="no partial_fit"):
        net.partial_fit(X, y)


def test_rare_and_absent_classes():
    labels = np.where(np.arange(400) == 0, "lone", y)
    net = toys.tabular_net(classes=["good", "late", "lone", "none"]).fit(X, labels)
    assert_allclose(net.predict_proba(X).mean(axis=0)[2:], 0, atol=0.02)


def test_progress_is_printed_only_on_request(capsys):
    toys.tabular_net().fit(X, y)
    assert not capsys.readouterr().out
    toys.tabular_net(verbose=1).fit(X, y)
    header, _, *epochs = capsys.readouterr().out.splitlines()
    assert ("valid_loss" in header, len(epochs)) == (True, 4)


def test_callbacks_see_a_finished_model(tmp_path):
    net = toys.tabular_net(max_epochs=100, random_state=0)
    expected, n_epochs = net.fit(X, y).predict_proba(X), len(net.history)
    for callback in (
        Checkpoint(dirname=tmp_path, load_best=True),
        EpochScoring("roc_auc", on_train=True, name="auc", use_caching=False),
    ):
        net.set_params(callbacks=[callback]).fit(X, y)
        assert_array_equal(net.predict_proba(X), expected)
    assert len(net.history[:, "auc"]) == n_epochs < 100
    assert net.history[-1, "auc"] > 0.6


@pytest.mark.parametrize("make", [MLPNet, toys.tabular_net])
def test_a_checkpoint_knows_the_labels(make, tmp_path):
    rows, labels = toys.blobs(240)
    saver = Checkpoint(dirname=tmp_path, f_pickle="net.pkl")
    net = make(max_epochs=1, callbacks=[saver]).fit(rows, labels + 1)
    saved = pickle.loads((tmp_path / "net.pkl").read_bytes())
    assert_array_equal(saved.predict(rows), net.predict(rows))
    with pytest.raises(NotFittedError, match="joblib or pickle"):
        make().initialize()


def test_torchs_seed_repeats_a_fit_and_a_pickle_is_small():
    found = []
    for _ in range(2):
        torch.manual_seed(3)
        found.append(toys.tabular_net(module__hidden=96).fit(X, y))
    saved = pickle.dumps(found[0])
    assert_array_equal(pickle.loads(saved).predict_proba(X), found[1].predict_proba(X))
    assert len(saved) < 1.5 * 4 * sum(w.numel() for w in found[0].module_.parameters())


def test_muon_with_a_period_moves_seldom_and_further():
    gradient, moves = torch.randn(2, 5, 4), {}
    for period in (1, 3):
        weight, moves[period] = torch.zeros(2, 5, 4), []
        optimizer = MuonAdam([{"params": weight, "muon": True, "period": period}], 0.1)
        for _ in range(3):
            weight.grad = gradient.clone()
            optimizer.step()
            moves[period].append(weight.clone())
    assert [bool(weight.any()) for weight in moves[3]] == [False, False, True]
    assert_allclose(moves[3][-1], moves[1][-1], atol=1e-4)


@pytest.mark.parametrize(
    ("n_steps", "patience", "n_epochs"), [(4, None, 7), (150, None, 3), (150, 3, 4)]
)
def test_long_epochs_take_less_patience(n_steps, patience, n_epochs):
    net = toys.tabular_net(lr=0, max_epochs=10, callbacks__stop__patience=patience)
    net.set_params(batch_size=300 // n_steps).fit(*toys.blobs(300))
    assert [len(steps) for steps in net.history[:, "batches"]] == [n_steps] * n_epochs


@pytest.mark.parametrize(("n_rows", "n_bins"), [(5000, 24), (20_000, 40), (50_000, 72)])
def test_more_rows_get_more_bins(n_rows, n_bins):
    table = np.random.default_rng(0).lognormal(size=(n_rows, 1))
    fills = Layout.of(table, 1, (None, None)).fills
    # A bin is full for the rows above it, and about half full for its own.
    assert_allclose(fills[0], 1 - (np.arange(n_bins) + 0.5) / n_bins, atol=0.01)
