"""Nested wrappers train one net, which is the net that would be trained alone."""

import _thread
import pickle
import time

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from skorch import NeuralNetClassifier
from skorch.callbacks import Callback, Checkpoint, EarlyStopping
from skorch.dataset import Dataset, ValidSplit
from skorch.helper import predefined_split

from skuncertain import (
    DeepEnsembleClassifier,
    LaplaceClassifier,
    MCDropoutClassifier,
    MLPNet,
    PriorShiftClassifier,
    TabularNet,
)
from skuncertain import MatrixCalibratedClassifier as Matrix
from skuncertain import NoveltyAwareClassifier as Novelty
from skuncertain import SelectiveClassifier as Review
from skuncertain import TemperatureCalibratedClassifier as Temperature
from skuncertain._fit import outputs
from skuncertain.exceptions import UnusedSettingWarning
from tests import toys

from .spies import Log, Logistic, ids

X, y = toys.blobs(1000)
ALL = ids(X)


def logged(**params):
    return toys.net(**{"callbacks": [Log()], "max_epochs": 2} | params)


def stack(inner, **params):
    return Review(Novelty(Temperature(inner), false_alarm_rate=0.05), **params)


@pytest.mark.parametrize("copies", [1, 3])
@pytest.mark.parametrize("where", ["net", "wrapper"])
def test_the_default_net_is_the_bare_one(where, copies):
    rows = X[:300].repeat(copies, axis=0), y[:300].repeat(copies)
    bare = MLPNet(max_epochs=5, random_state=3).fit(*rows)
    net = MLPNet(max_epochs=5, random_state=3 if where == "net" else None)
    model = Temperature(net, random_state=3 if where == "wrapper" else None).fit(*rows)
    assert_array_equal(model.estimator_.predict_proba(X), bare.predict_proba(X))
    assert_array_equal(model.predict(X), bare.predict(X))


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("split", [ValidSplit(5), ValidSplit(0.2, stratified=True)])
def test_a_plain_net_is_the_bare_one(split, seed):
    def fit(model):
        torch.manual_seed(3)
        np.random.seed(3)  # noqa: NPY002
        return model.fit(X, y)

    net = toys.net(train_split=split, iterator_train__shuffle=True)
    model = fit(stack(MCDropoutClassifier(net), random_state=seed))
    inner = model.estimator_.estimator_.estimator_.estimator_
    assert_array_equal(inner.predict_proba(X), fit(net).predict_proba(X))
    assert inner.callbacks is None
    assert [name for name, _ in inner.callbacks_] == [
        name for name, _ in net.callbacks_
    ]


@pytest.mark.parametrize(("terms", "n_trained"), [({}, 900), ({"max_error": 0.2}, 630)])
def test_four_wrappers_share_the_validation_rows(terms, n_trained, fits, given):
    net = MLPNet(max_epochs=2, callbacks=[Log()])
    stack(MCDropoutClassifier(net), **terms).fit(X, y)
    ((trained, validated),) = fits
    assert len(trained) == n_trained
    assert given[Temperature] == given[Novelty] == validated
    assert given[Review] == (ALL - trained - validated if terms else validated)


def test_without_validation_they_share_one_holdout(fits, given):
    Review(Novelty(PriorShiftClassifier(Matrix(logged())))).fit(X, y)
    ((trained, _),) = fits
    assert len(trained) == 800
    assert len(given) == 4
    assert all(rows == ALL - trained for rows in given.values())


def test_an_explicit_share_is_of_the_rows_that_reach_the_wrapper(fits, given):
    Review(Temperature(logged(train_split=ValidSplit(4)), cv=0.5), cv=0.2).fit(X, y)
    ((trained, validated),) = fits
    parts = trained, validated, given[Temperature], given[Review]
    assert list(map(len, parts)) == [300, 100, 400, 200]
    assert set.union(*parts) == ALL


def test_folds_leave_out_the_rows_of_a_promise(fits, given):
    Review(Matrix(Logistic(), cv=3), max_error=0.2).fit(X, y)
    assert sorted(len(trained) for trained, _ in fits) == [466, 467, 467, 700]
    assert not any(trained & given[Review] for trained, _ in fits)


def test_priors_alone_hold_out_nothing(fits):
    PriorShiftClassifier(Logistic()).fit(X, y)
    assert fits == [[ALL, set()]]


def test_the_members_of_an_ensemble_validate_on_the_same_rows(fits, given):
    net = MLPNet(max_epochs=1, callbacks=[Log()])
    Temperature(DeepEnsembleClassifier(net, n_estimators=3)).fit(X, y)
    assert [len(trained) for trained, _ in fits] == [900] * 3
    assert all(validated == given[Temperature] for _, validated in fits)


def test_laplace_does_not_count_the_validation_rows():
    net = toys.net(train_split=ValidSplit(2, stratified=False))
    model = LaplaceClassifier(net, random_state=0).fit(X, y)
    frozen = LaplaceClassifier(FrozenEstimator(model.estimator_), random_state=0)
    expected = frozen.fit(X[500:], y[500:]).predict_uncertainty(X)
    assert model.predict_uncertainty(X) == pytest.approx(expected)


class Peeks(FunctionTransformer):
    def fit(self, X, y):
        self.n_positive_, self.rows_ = sum(y), ids(X)
        return self


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_step_that_learns_from_y_never_sees_the_held_out_rows(is_inside, given):
    net = make_pipeline(Peeks(), logged(train_split=ValidSplit(5)))
    model = Temperature(MCDropoutClassifier(net) if is_inside else net).fit(X, y)
    pipeline = model.estimator_.estimator_ if is_inside else model.estimator_
    assert pipeline[0].rows_ == ALL - given[Temperature]
    with pytest.raises(ValueError, match="learns from y"):
        Temperature(make_pipeline(SelectKBest(k=4), net[-1]), cv="train_split").fit(
            X, y
        )


def test_a_step_that_does_not_costs_no_rows():
    net = make_pipeline(StandardScaler(), logged(train_split=ValidSplit(5)))
    assert Temperature(net).fit(X, y).estimator_[0].n_samples_seen_ == 1000


@pytest.mark.parametrize(
    ("order", "split"),
    [
        (np.argsort(X[:, 3]), ValidSplit(5, stratified=True)),
        (np.argsort(np.abs(X[:, 3])), ValidSplit(5, stratified=True)),
        (np.argsort(y, kind="stable"), ValidSplit(5)),
        (np.arange(1000), ValidSplit(0.01)),
    ],
)
def test_validation_rows_that_are_no_fair_sample_are_not_used(
    order, split, fits, given
):
    Review(logged(train_split=split)).fit(X[order], y[order])
    assert len(given[Review]) == 200
    assert given[Review] == ALL - set.union(*fits[0])


def test_nor_are_rows_that_a_later_stage_trains_on(fits, given):
    class TwoStages(NeuralNetClassifier):
        def fit(self, X, y):
            super().fit(X, y).train_split = None
            return self.partial_fit(X, y)

    net = TwoStages(toys.Dense, criterion=torch.nn.CrossEntropyLoss, verbose=0)
    Review(net.set_params(max_epochs=1, callbacks=[Log()])).fit(X, y)
    assert given[Review] == ALL - set.union(*fits[-1])


def test_groups_reach_a_wrapper_behind_a_pipeline(fits, given):
    groups = np.arange(1000) // 5
    inner = make_pipeline(FunctionTransformer(), Temperature(Logistic()))
    Review(inner).fit(X, y, groups=groups)
    group_of = dict(zip(X[:, 0].tolist(), groups, strict=True))
    sides = fits[0][0], given[Temperature], given[Review]
    assert sum(len({group_of[row] for row in side}) for side in sides) == 200


def test_a_search_never_sees_the_held_out_rows(fits, given):
    search = GridSearchCV(logged(train_split=ValidSplit(5)), {"lr": [0.1]}, cv=2)
    Temperature(search).fit(X, y)
    assert not any((a | b) & given[Temperature] for a, b in fits)


def test_a_predefined_set_serves_unless_it_was_trained_on(fits):
    def fit(valid):
        net = logged(train_split=predefined_split(Dataset(X[valid], y[valid])))
        model = Temperature(net, shrinkage=False).fit(X[:700], y[:700])
        return model, len(fits[-1][0])

    model, n_trained = fit(slice(650, None))
    textbook = Temperature(FrozenEstimator(model.estimator_)).fit(X[700:], y[700:])
    assert n_trained == 700
    assert model.temperature_ == pytest.approx(textbook.temperature_, 1e-5)
    assert fit(slice(200))[1] == 560


@pytest.mark.parametrize("by_copies", [False, True])
@pytest.mark.parametrize(
    "net",
    [MLPNet(max_epochs=1, callbacks=[Log()]), logged(train_split=ValidSplit(5))],
)
def test_groups_and_copies_stay_on_one_side(net, by_copies, fits, given):
    groups = np.arange(900) % 300
    rows = X[groups] if by_copies else X[:900]
    group_of = dict(zip(rows[:, 0].tolist(), groups, strict=True))
    model = stack(MCDropoutClassifier(net), max_error=0.9)
    model.fit(rows, y[groups], groups=None if by_copies else groups)
    sides = [{group_of[row] for row in side} for side in (*fits[0], given[Review])]
    assert sum(map(len, sides)) == len(set.union(*sides)) == 300
    assert len(sides[1]) in (21, 42)


def test_copies_stay_on_one_side_of_each_fold(fits):
    rows = np.tile(X[:300], (3, 1)), np.tile(y[:300], 3)
    Temperature(Logistic(), cv=3).fit(*rows)
    assert sorted(len(trained) for trained, _ in fits) == [200, 200, 200, 300]


def test_a_group_splitter_in_the_net_gets_the_groups(fits):
    net = logged(train_split=ValidSplit(GroupKFold(4)))
    MCDropoutClassifier(net).fit(X, y, groups=np.arange(1000) % 4)
    assert any(fits[0][1] == ids(X[start::4]) for start in range(4))


@pytest.mark.parametrize("groups", [[0, 1], [None] + [1] * 999, [np.nan] * 1000])
def test_bad_groups(groups):
    with pytest.raises(ValueError, match="groups"):
        Temperature(Logistic()).fit(X, y, groups=groups)


@pytest.mark.parametrize("has_pipeline", [False, True])
def test_in_time_order_the_last_rows_are_held_out(has_pipeline, fits, given):
    inner = Temperature(MLPNet(max_epochs=1, callbacks=[Log()]))
    inner = make_pipeline(FunctionTransformer(), inner) if has_pipeline else inner
    Review(inner, max_error=0.3, shuffle=False).fit(X, y)
    assert fits == [[ids(X[:630]), ids(X[630:700])]]
    assert given == {Temperature: ids(X[630:700]), Review: ids(X[700:])}


def test_an_inner_shuffle_is_not_dropped_silently(given):
    with pytest.warns(UnusedSettingWarning, match="outermost"):
        Review(Temperature(Logistic(), shuffle=False)).fit(X, y)
    assert given[Temperature] != ids(X[800:])


@pytest.mark.parametrize("limit", [outputs.MAX_KEPT, 10])
def test_steps_on_the_same_rows_read_the_model_once(limit, monkeypatch):
    def fit():
        return Review(PriorShiftClassifier(Matrix(frozen)), random_state=0).fit(X, y)

    def count(rows):
        sizes.append(len(rows))
        return rows

    sizes = []
    frozen = FrozenEstimator(Logistic().fit(X, y))
    expected = fit().threshold_
    monkeypatch.setattr(outputs, "MAX_KEPT", limit)
    predict = Logistic.predict_proba
    monkeypatch.setattr(Logistic, "predict_proba", lambda m, X: predict(m, count(X)))
    assert fit().threshold_ == pytest.approx(expected)
    assert sizes.count(1000) == (3 if limit == 10 else 1)


def test_a_subclass_keeps_its_own_fit():
    class Marked(Temperature):
        def fit(self, X, y):
            self.marked_ = True
            return super().fit(X, y)

    assert Review(Marked(Logistic())).fit(X, y).estimator_.marked_


class Interrupt(Callback):
    def on_epoch_end(self, net, **kwargs):
        _thread.interrupt_main()
        time.sleep(0.01)


@pytest.mark.parametrize("wrap", [*toys.WRAPPERS, stack])
def test_a_failed_or_interrupted_fit_leaves_the_old_one(wrap):
    model = wrap(toys.net(max_epochs=2)).fit(X, y)
    before = dict(vars(model))
    with pytest.raises(ValueError, match=r"rows|samples"):
        model.fit(X[:, :2], y[:-1])
    name = next(key for key in model.get_params() if key.endswith("__callbacks"))
    with pytest.raises(KeyboardInterrupt):
        model.set_params(**{name: [Interrupt()]}).fit(X, np.array(list("abc"))[y])
    assert vars(model).keys() == before.keys()
    assert all(vars(model)[key] is value for key, value in before.items())
    assert set(model.predict(X)) == {0, 1, 2}
    assert model.n_features_in_ == 4


@pytest.mark.parametrize("make", [MLPNet, TabularNet])
def test_our_nets_raise_when_interrupted(make):
    with pytest.raises(KeyboardInterrupt):
        make(callbacks=[Interrupt()]).fit(X, y)


def test_early_stopping_is_no_interruption_and_checkpoints_load(tmp_path):
    stop = EarlyStopping(patience=1, threshold=0.5)
    save = Checkpoint(dirname=tmp_path, f_pickle="net.pkl")
    net = toys.net(train_split=ValidSplit(5), callbacks=[stop, save], max_epochs=50)
    assert len(Temperature(net).fit(X, y).estimator_.history) < 5
    saved = pickle.loads((tmp_path / "net.pkl").read_bytes())
    assert saved.fit(X[:100], y[:100]).predict(X).shape == (1000,)
