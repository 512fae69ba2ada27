"""What a net holds about rows, labels and files stays right through our fits."""

import pickle

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.metrics import make_scorer, recall_score
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from skorch import callbacks
from skorch.dataset import Dataset, ValidSplit
from skorch.helper import DataFrameTransformer, predefined_split
from torch import nn
from torch.utils import data

from skuncertain import (
    DeepEnsembleClassifier,
    MCDropoutClassifier,
    MLPNet,
    SelectiveClassifier,
    TemperatureCalibratedClassifier,
    predict_uncertainty,
)
from skuncertain.metrics import aurc, make_ece_scorer, neg_aurc_scorer, neg_ece_scorer
from skuncertain.model_selection import cross_val_uncertainty
from tests import toys

X, y = toys.blobs(150)
VALID_X, VALID_Y = toys.blobs(60, seed=1)
NAMES = np.array(["a", "b", "c"])


def fitted(net, labels=y, rows=X):
    return MCDropoutClassifier(net, n_passes=2, random_state=0).fit(rows, labels)


def saving(folder, **options):
    checkpoint = callbacks.Checkpoint(dirname=folder, load_best=True, **options)
    return toys.net(callbacks=[checkpoint], train_split=ValidSplit(3), max_epochs=3)


def holds(path, net):
    return torch.equal(torch.load(path)["first.weight"], net.module_.first.weight)


def test_members_keep_their_own_checkpoints(tmp_path):
    model = DeepEnsembleClassifier(saving(tmp_path), n_estimators=3, random_state=0)
    serial = clone(model).fit(X, y).sample_proba(X)
    with joblib.parallel_config(backend="threading"):
        assert_array_equal(model.set_params(n_jobs=2).fit(X, y).sample_proba(X), serial)
    for number, member in enumerate(model.estimators_):
        assert holds(tmp_path / f"member_{number}" / "params.pt", member)


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: TemperatureCalibratedClassifier(net, cv=3),
        lambda net: TemperatureCalibratedClassifier(MCDropoutClassifier(net), cv=3),
        lambda net: MCDropoutClassifier(GridSearchCV(net, {"lr": [0.01, 0.1]}, cv=2)),
    ],
)
@pytest.mark.parametrize("how", ["dirname", "absolute", "set_params"])
@pytest.mark.filterwarnings("ignore:.*mean probability")  # the nets train badly
def test_the_files_left_are_the_final_nets(tmp_path, wrap, how, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = saving(tmp_path if how == "dirname" else "")
    if how == "absolute":
        net = saving("", f_params=tmp_path / "params.pt")
    elif how == "set_params":
        net.set_params(callbacks__Checkpoint__dirname=str(tmp_path))
    inner = wrap(net).fit(X, y).estimator_
    inner = getattr(inner, "best_estimator_", getattr(inner, "estimator_", inner))
    assert holds(tmp_path / "params.pt", inner)
    assert len(list(tmp_path.iterdir())) == 4


@pytest.mark.parametrize("kind", [callbacks.Checkpoint, callbacks.TrainEndCheckpoint])
def test_a_fold_never_resumes_from_the_net_that_saw_its_rows(tmp_path, kind):
    def temperature(*extra):
        net = toys.net(callbacks=list(extra), train_split=ValidSplit(3), max_epochs=2)
        model = TemperatureCalibratedClassifier(net, cv=2, random_state=0)
        return model.fit(X, y).temperature_

    checkpoint = kind(dirname=tmp_path)
    assert temperature(checkpoint, callbacks.LoadInitState(checkpoint)) == temperature()


def test_every_fold_starts_from_pretrained_files(tmp_path):
    saved = callbacks.Checkpoint(monitor=None, dirname=tmp_path, f_optimizer=None)
    trained = toys.net(callbacks=[saved]).fit(X, y)
    net = toys.net(callbacks=[callbacks.LoadInitState(saved)], lr=0, max_epochs=1)
    found = cross_val_uncertainty(net, X, y, cv=2)
    assert_allclose(found, predict_uncertainty(trained, X), atol=1e-6)
    assert not list(tmp_path.glob("*/"))


class Pairs(data.Dataset):
    def __init__(self, X, y):
        self.pairs = list(zip(X, y, strict=True))

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, row):
        return self.pairs[row]


def tensors(X, y):
    return data.TensorDataset(torch.tensor(X), torch.tensor(y))


@pytest.mark.parametrize("make", [toys.net, MLPNet])
@pytest.mark.parametrize(
    ("hold", "labels", "valid_labels"),
    [
        (Dataset, y + 1, VALID_Y + 1),
        (Dataset, NAMES[y], NAMES[VALID_Y]),
        (Dataset, NAMES[y], VALID_Y),
        (tensors, y + 1, VALID_Y + 1),
        (Pairs, NAMES[y], NAMES[VALID_Y]),
    ],
)
def test_a_predefined_validation_set_is_numbered_too(make, hold, labels, valid_labels):
    def losses(valid, labels):
        split = predefined_split(valid)
        net = fitted(make(train_split=split, max_epochs=3), labels).estimator_
        assert net.train_split.func is split.func
        return net.history[:, "valid_loss"]

    found = losses(hold(VALID_X.astype(float), valid_labels), labels)
    assert_allclose(found, losses(hold(VALID_X, VALID_Y), y), atol=1e-5)


def test_a_validation_set_with_other_labels_is_refused():
    net = toys.net(train_split=predefined_split(Dataset(VALID_X, VALID_Y + 2)))
    with pytest.raises(ValueError, match=r"validation set.*\[4\]"):
        fitted(net, y + 1)


class Seen(callbacks.Callback):
    def on_epoch_begin(self, net, dataset_valid=None, **kwargs):
        net.valid_ = {float(row[0]) for row, _ in dataset_valid or []}

    def on_batch_begin(self, net, batch, training, **kwargs):
        net.trained_ = getattr(net, "trained_", set()) | set(batch[0][:, 0].tolist())


MARKED = np.arange(150) % 4 == 0


@pytest.mark.parametrize(
    "cv", [PredefinedSplit(MARKED - 1), [(np.flatnonzero(~MARKED), MARKED)]]
)
def test_a_split_by_position_follows_its_rows(cv):
    net = toys.net(train_split=ValidSplit(cv), callbacks=[Seen()], max_epochs=1)
    seen = SelectiveClassifier(net).fit(X, y).estimator_.valid_
    assert len(seen) > 20
    assert seen <= set(X[MARKED, 0].tolist())
    search = GridSearchCV(toys.net(max_epochs=1), {}, cv=cv, error_score="raise")
    assert SelectiveClassifier(search).fit(X, y).estimator_.n_splits_ == 1


def test_a_weighted_sampler_follows_its_rows():
    sampler = data.WeightedRandomSampler(MARKED.astype(float), 150)
    net = toys.net(iterator_train__sampler=sampler, callbacks=[Seen()])
    seen = SelectiveClassifier(net).fit(X, y).estimator_.trained_
    assert len(seen) > 20
    assert seen <= set(X[MARKED, 0].tolist())
    assert len(sampler.weights) == 150


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"iterator_train__sampler": data.SubsetRandomSampler([1, 2])}, "SubsetRandom"),
        ({"iterator_train__batch_sampler": [[1, 2]]}, "batch_sampler"),
        ({"dataset": Dataset(X, y)}, "dataset is an instance"),
    ],
)
def test_other_positions_are_refused_by_name(params, message):
    with pytest.raises(ValueError, match=f"{message}.*FrozenEstimator"):
        TemperatureCalibratedClassifier(toys.net(**params)).fit(X, y)


def test_scoring_the_shuffled_training_rows():
    scoring = callbacks.EpochScoring(neg_aurc_scorer, name="score", on_train=True)
    module = toys.net(module__dropout=0).fit(X, y).module_
    net = toys.net(module, lr=0, callbacks=[scoring], iterator_train__shuffle=True)
    proba = net.set_params(max_epochs=1).fit(X, y).predict_proba(X)
    expected = aurc(y, proba.argmax(axis=1), 1 - proba.max(axis=1))
    assert net.history[-1, "score"] == pytest.approx(-expected, abs=1e-4)


@pytest.mark.parametrize("caching", [False, True])
@pytest.mark.parametrize("classes", [[1, 2, 3], ["a", "b", "c"]])
@pytest.mark.parametrize(
    "make",
    [
        lambda label: neg_ece_scorer,
        lambda label: "neg_log_loss",
        lambda label: make_ece_scorer(kind="positive", pos_label=label),
        lambda label: make_scorer(recall_score, labels=[label], average="macro"),
    ],
)
def test_scoring_callbacks_mean_the_users_labels(make, classes, caching):
    def scores(classes):
        scoring = callbacks.EpochScoring(
            make(classes[1]), name="score", use_caching=caching
        )
        net = toys.net(
            callbacks=[scoring],
            classes=classes,
            train_split=ValidSplit(2),
            max_epochs=2,
        )
        net = fitted(net, np.array(classes)[y]).estimator_
        assert net.classes == classes
        return net.history[:, "score"]

    assert scores(classes) == scores([0, 1, 2])


@pytest.mark.parametrize("is_instance", [False, True])
@pytest.mark.filterwarnings("ignore:The module has 4 outputs")
def test_class_weights_follow_their_labels(is_instance):
    def proba(weight, labels):
        weight = torch.tensor(weight)
        loss = {"criterion__weight": weight}
        loss = {"criterion": nn.CrossEntropyLoss(weight)} if is_instance else loss
        return fitted(toys.net(module__n_out=4, **loss), labels).predict_proba(X)

    assert_array_equal(proba([0.0, 1, 2, 9], y + 1), proba([1.0, 2, 9, 0], y))


def test_an_ignored_label_is_refused():
    with pytest.raises(ValueError, match="ignore_index=0"):
        fitted(toys.net(criterion__ignore_index=0), y + 1)


@pytest.mark.parametrize(
    "callback",
    [
        callbacks.BatchScoring("accuracy", name="batch_accuracy"),
        callbacks.EarlyStopping(patience=1, load_best=True),
        callbacks.EpochTimer(),
        callbacks.Freezer("first.*"),
        callbacks.GradientNormClipping(0.1),
        callbacks.Initializer("*.bias", nn.init.zeros_),
        callbacks.LRScheduler("StepLR", step_size=1),
        callbacks.PassthroughScoring("valid_loss"),
        callbacks.Unfreezer("first.*", at=2),
    ],
    ids=lambda callback: type(callback).__name__,
)
def test_other_callbacks_do_what_they_do_in_a_bare_net(callback):
    net = toys.net(
        toys.Dense(dropout=1e-9), callbacks=[callback], train_split=ValidSplit(3)
    )
    bare = clone(net).fit(X, y)
    model = TemperatureCalibratedClassifier(net, cv=2).fit(X.astype(float), NAMES[y])
    assert_allclose(model.estimator_.predict_proba(X), bare.predict_proba(X), atol=1e-6)


class Sized(nn.Linear):
    def __init__(self, input_dim=1):
        super().__init__(input_dim, 3)

    def forward(self, X):
        return super().forward(X)


def test_helpers_that_shape_the_input():
    sizing = callbacks.InputShapeSetter(input_dim_fn=lambda X: X["X"].shape[1])
    net = toys.net(Sized, callbacks=[sizing], max_epochs=20)
    model = Pipeline([("frame", DataFrameTransformer()), ("net", net)])
    frame = pd.DataFrame(X.astype(float), columns=list("abcd"))
    model = TemperatureCalibratedClassifier(model, random_state=0).fit(frame, NAMES[y])
    assert model.score(frame, NAMES[y]) > 0.7


@pytest.mark.parametrize("scoring", [None, "neg_log_loss", neg_aurc_scorer])
@pytest.mark.parametrize("in_grid", [False, True])
def test_a_search_over_a_net_takes_data_as_it_comes(scoring, in_grid):
    net = toys.net(max_epochs=2)
    grid = {"net": [net]} if in_grid else {"net__lr": [1e-4, 0.1]}
    pipeline = Pipeline([("scale", StandardScaler()), ("net", net)])
    search = GridSearchCV(pipeline, grid, scoring=scoring, cv=2, error_score="raise")
    model = TemperatureCalibratedClassifier(search, random_state=0)
    expected = clone(model).fit(X, y).predict_proba(X)
    model.fit(X.astype(float), NAMES[y])
    assert_allclose(model.predict_proba(X), expected, atol=1e-4)
    assert model.estimator_.best_params_.get("net__lr", 0.1) == 0.1
    assert b"NetProxy" not in pickle.dumps(model)


@pytest.mark.parametrize(
    "params",
    [
        {"callbacks": [callbacks.Freezer("first.*")]},
        {"optimizer__param_groups": [("first.*", {"lr": 0})]},
    ],
)
def test_members_keep_a_body_that_the_net_does_not_train(params):
    module = toys.net().fit(X, y).module_
    module.second.reset_parameters()
    model = DeepEnsembleClassifier(toys.net(module, **params), n_estimators=2).fit(X, y)
    for member in model.estimators_:
        assert torch.equal(member.module_.first.weight, module.first.weight)


def test_erasing_trained_weights_is_refused():
    net = toys.net(toys.net().fit(X, y).module_, max_epochs=1)
    with pytest.raises(ValueError, match=r"look pretrained.*reset="):
        DeepEnsembleClassifier(net, n_estimators=2).fit(X, y)


@pytest.mark.parametrize(
    "init", [nn.init.xavier_uniform_, nn.init.normal_, nn.init.orthogonal_, torch.clone]
)
def test_a_fresh_instance_gives_no_warning(init):
    wide = nn.Sequential(nn.Linear(4, 200), nn.LayerNorm(200), nn.Linear(200, 200))
    module = nn.Sequential(wide, nn.Linear(200, 3))
    for weight in module.parameters():
        if weight.ndim > 1:
            init(weight)
    model = DeepEnsembleClassifier(toys.net(module, max_epochs=1), n_estimators=2)
    assert len(model.fit(X, y).estimators_) == 2


class SeededLikeTabNet(ClassifierMixin, BaseEstimator):
    def __init__(self, seed=0):
        self.seed = seed

    def fit(self, X, y):
        self.classes_ = np.unique(y)
        self.proba_ = np.random.default_rng(int(self.seed)).dirichlet([1, 1, 1])
        return self

    def predict_proba(self, X):
        return np.tile(self.proba_, (len(X), 1))


def test_a_seed_by_another_name():
    model = DeepEnsembleClassifier(SeededLikeTabNet(), n_estimators=3).fit(X, y)
    assert len({member.seed for member in model.estimators_}) == 3


def test_mlp_keeps_its_scales_when_its_module_is_redrawn():
    rows = X * 1000 + 5000
    net = MLPNet(warm_start=True, max_epochs=20, random_state=0).fit(rows, y)
    assert net.set_params(module__dropout=0.1).fit(rows, y).score(rows, y) > 0.75


def test_mlp_is_as_before_after_a_refit_that_raised():
    frame = pd.DataFrame(X, columns=list("abcd"))
    net = MLPNet(max_epochs=2).fit(frame, y)
    before = net.predict_proba(frame)
    with pytest.raises(ValueError, match="one class"):
        net.fit(frame[list("dcba")], 0 * y)
    assert_array_equal(net.predict_proba(frame), before)
