"""A trained net is never reset, judged on its own rows or written over in silence."""

import copy
import pickle

import numpy as np
import pytest
import torch
from joblib import Parallel, delayed
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch.callbacks import Checkpoint, TrainEndCheckpoint
from torch import nn
from torch.utils.data import TensorDataset

import skuncertain as sku
from skuncertain import MLPNet
from skuncertain import SelectiveClassifier as Review
from skuncertain import TemperatureCalibratedClassifier as Temperature
from skuncertain._arrays.sketch import RowSketch
from tests import toys
from tests._torch.standins import MaxNorm, Merging

(X, y), (NEW, TRUE) = toys.blobs(600), toys.blobs(600, seed=1)


@pytest.mark.parametrize(
    "around", [lambda net: net, sku.MCDropoutClassifier, make_pipeline]
)
def test_a_fitted_instance_is_not_given_a_holdout(around):
    net = toys.net(toys.Dense()).fit(X, y)
    with pytest.raises(ValueError, match=r"already trained.*FrozenEstimator"):
        Review(around(net), max_error=0.3).fit(X, y)
    with pytest.raises(ValueError, match="already trained"):
        cross_val_score(Review(around(net)), X, y)
    assert Review(around(clone(net))).fit(NEW, TRUE).score(X, y) > 0.75


def test_a_warm_start_is_not_lost():
    net = toys.net(warm_start=True)
    assert Temperature(net).fit(X, y).score(X, y) > 0.75
    with pytest.raises(ValueError, match=r"would lose.*FrozenEstimator"):
        Temperature(net.fit(X, y)).fit(X, y)


def test_loaded_weights_are_not_lost(tmp_path):
    toys.net().fit(X, y).save_params(f_params=tmp_path / "params.pt")
    net = toys.net().initialize()
    assert sku.MCDropoutClassifier(net).fit(X, y).score(X, y) > 0.75
    net.load_params(f_params=tmp_path / "params.pt")
    with pytest.raises(ValueError, match="would lose"):
        sku.MCDropoutClassifier(net).fit(NEW, TRUE)


def test_rows_are_known_after_partial_fit_and_in_a_dataset():
    net = MLPNet(max_epochs=5).fit(X, y).partial_fit(NEW[:50], TRUE[:50])
    model = Review(FrozenEstimator(net), max_error=0.3)
    with pytest.raises(ValueError, match="was trained on many of these rows"):
        model.fit(TensorDataset(torch.tensor(X), torch.tensor(y)))
    new = TensorDataset(torch.tensor(NEW[50:]), torch.tensor(TRUE[50:]))
    assert model.fit(new).accept(NEW).mean() > 0.9


def test_a_promise_around_a_calibrated_sampler_of_a_frozen_net():
    inner = Temperature(sku.MCDropoutClassifier(FrozenEstimator(toys.net().fit(X, y))))
    assert Review(inner, max_error=0.3).fit(NEW, TRUE).accept(NEW).mean() > 0.9


def test_an_ensemble_does_not_reset_a_net_that_has_barely_trained():
    net = toys.net(toys.Dense(), lr=1e-5, max_epochs=1).fit(X, y)
    with pytest.raises(ValueError, match="reset="):
        sku.DeepEnsembleClassifier(net).fit(X, y)
    assert sku.DeepEnsembleClassifier(net, reset="all").fit(X, y).n_passes_ == 5


@pytest.mark.parametrize("net", [MLPNet(max_epochs=5), toys.tabular_net()])
def test_our_nets_know_their_training_rows(net):
    fitted = pickle.loads(pickle.dumps(make_pipeline(StandardScaler(), net).fit(X, y)))
    model = Review(FrozenEstimator(fitted), max_error=0.3)
    mixed = np.vstack([X[:200], NEW]), np.append(y[:200], TRUE)
    for rows in [(X[::-1].tolist(), y[::-1]), (X[:60], y[:60]), mixed]:
        with pytest.raises(ValueError, match="was trained on many of these rows"):
            model.fit(*rows)
    assert model.fit(NEW, TRUE).accept(NEW).mean() > 0.9
    with pytest.raises(ValueError, match="was trained on many of these rows"):
        Review(net, max_error=0.3).fit(X, y).refresh(X, y)


def test_a_calibrator_refuses_the_rows_that_a_net_has_memorised():
    rows = np.random.default_rng(0).normal(size=(300, 40))
    net = MLPNet(train_split=None, max_epochs=30).fit(rows, y[:300])
    with pytest.raises(ValueError, match="was trained on many of these rows"):
        Temperature(FrozenEstimator(net)).fit(rows, y[:300])


@pytest.mark.parametrize("n_values", [2, 6, 12, 20, 40, 1000])
def test_new_rows_that_repeat_old_ones_by_chance_pass(n_values):
    rng = np.random.default_rng(0)
    for n_rows in (30, 300, 3000, 100_000):
        old, new = np.floor(n_values * rng.beta(1, 3, (2, n_rows, 4)))
        assert not RowSketch.of(old).overlaps(new)
    assert RowSketch.of(sparse.csr_array(old)).overlaps(old) or n_values < 1000


def scaled(weight):
    weight.data.mul_(1.01)


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net.partial_fit(X, y),
        lambda net: net.fit(X, y),
        lambda net: net.module_.load_state_dict(toys.Dense().state_dict()),
        lambda net: setattr(net.module_, "first", nn.Linear(4, 16)),
        lambda net: [scaled(weight) for weight in net.module_.parameters()],
    ],
)
@pytest.mark.parametrize("around", [lambda net: net, sku.MCDropoutClassifier])
def test_a_frozen_net_that_changes_is_refused(change, around):
    net = toys.net().fit(X, y)
    model = Review(around(FrozenEstimator(net))).fit(NEW, TRUE)
    model.accept(NEW)
    change(net)
    for same in (model, pickle.loads(pickle.dumps(model))):
        with pytest.raises(ValueError, match="weights have changed"):
            same.accept(NEW[:1])
    assert model.refresh(NEW, TRUE).accept(NEW).mean() == pytest.approx(0.8, abs=0.01)


def test_a_frozen_tabular_net_that_is_fitted_again_is_refused():
    net = toys.tabular_net().fit(X, y)
    model = Temperature(FrozenEstimator(net)).fit(NEW, TRUE)
    model.predict(NEW)
    net.fit(X, (y + 1) % 3)
    with pytest.raises(ValueError, match="weights have changed"):
        model.predict(NEW)


@pytest.mark.filterwarnings("ignore:The class . has a mean probability")
@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("layer", [Merging, MaxNorm])
def test_weights_that_a_module_rewrites_itself_are_no_change(layer, is_training):
    module = nn.Sequential(layer(4, 8), nn.ReLU(), nn.Linear(8, 3))
    net = toys.net(module, train_split=None).fit(X, y)
    module[0].weight.data *= 3  # past any limit on its norm
    module.train(is_training)
    model = Temperature(FrozenEstimator(net)).fit(NEW, TRUE)
    expected = model.predict_proba(NEW)
    for mode in (False, True):
        net.predict(NEW)
        module.train(mode)
        assert_allclose(model.predict_proba(NEW), expected, atol=1e-4)
    net.partial_fit(X, y)
    with pytest.raises(ValueError, match="weights have changed"):
        model.predict(NEW)


def test_a_move_a_cast_or_a_mode_is_no_change():
    module = toys.net().fit(X, y).module_
    model = Temperature(sku.from_torch(module)).fit(NEW, TRUE)
    expected = model.predict_proba(NEW)
    module.train()
    module.load_state_dict(copy.deepcopy(module.state_dict()), assign=True)
    assert_array_equal(model.predict_proba(NEW), expected)
    for dtype in (torch.float64, torch.bfloat16):
        module.to(dtype)
        assert_allclose(model.predict_proba(NEW), expected, atol=0.03)


@pytest.mark.parametrize("name", ["params.pt", "params_{last_epoch[epoch]}.pt"])
def test_checkpoints_that_exist_are_left_as_they_were(name, tmp_path):
    saving = Checkpoint(monitor=None, f_params=name, dirname=tmp_path)
    net = toys.net(callbacks=[saving, TrainEndCheckpoint(dirname=tmp_path)]).fit(X, y)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for _ in range(2):
        Temperature(net).fit(NEW, TRUE)
    assert {path: path.read_bytes() for path in before} == before
    new = set(tmp_path.iterdir()) - set(before)
    assert {path.name for path in new} == {"fit_1", "fit_2"}
    assert {p.name for p in (tmp_path / "fit_2").iterdir()} == {p.name for p in before}


def test_fits_at_once_load_their_own_checkpoints(tmp_path):
    saving = Checkpoint(monitor="train_loss_best", load_best=True, dirname=tmp_path)
    net = toys.net(callbacks=[saving], max_epochs=10)

    def score(shift):
        labels = (y + shift) % 3
        return Temperature(net).fit(X, labels).score(X, labels)

    assert min(Parallel(3, prefer="threads")(map(delayed(score), range(3)))) > 0.75
    assert len(list(tmp_path.rglob("params.pt"))) == 3


def test_a_tabular_net_takes_no_other_fits_weights(tmp_path):
    net = toys.tabular_net().fit(X, y)
    net.save_params(f_params=tmp_path / "params.pt")
    with pytest.raises(TypeError, match="joblib"):
        toys.tabular_net().fit(NEW, TRUE).load_params(f_params=tmp_path / "params.pt")
