"""We read a net as it reads itself, and each row as if it were alone."""

from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import softmax
from sklearn.frozen import FrozenEstimator
from skorch import NeuralNet, NeuralNetClassifier
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from skuncertain import (
    DeepEnsembleClassifier,
    MCDropoutClassifier,
    MLPNet,
    TemperatureCalibratedClassifier,
    predict_frame,
)
from tests import toys

X, y = toys.blobs(90)


class Rescaling(NeuralNetClassifier):
    def get_iterator(self, dataset, training=False):
        for batch in super().get_iterator(dataset, training):
            yield batch[0] / 3 - 1, batch[1]


class OwnBatchSize(NeuralNetClassifier):
    def get_iterator(self, dataset, training=False):
        return DataLoader(dataset, batch_size=7)


class Inferring(NeuralNetClassifier):
    def infer(self, x, **params):
        return 2 * super().infer(x, **params)


class Smoothing(NeuralNetClassifier):
    def predict_proba(self, X):
        return 0.7 * super().predict_proba(X) + 0.1


class Shifting(NeuralNetClassifier):
    def forward_iter(self, X, **options):
        return super().forward_iter(X + 1, **options)


def make(kind=NeuralNetClassifier, **params):
    return kind(toys.Dense, criterion=nn.CrossEntropyLoss, **toys.QUICK | params)


NETS = {
    "get_iterator": lambda: make(Rescaling),
    "own batch size": lambda: make(OwnBatchSize),
    "infer": lambda: make(Inferring),
    "predict_proba": lambda: make(Smoothing),
    "forward_iter": lambda: make(Shifting),
    "own loader": lambda: make(Smoothing, iterator_valid=partial(DataLoader)),
    "nonlinearity": lambda: make(predict_nonlinearity=lambda z: (z / 3).softmax(1)),
}


@pytest.mark.parametrize("name", NETS)
def test_we_read_what_the_net_predicts(name):
    net = NETS[name]().fit(X, y)
    own, rows = net.predict_proba(X), X.astype(float)
    assert_allclose(predict_frame(net, rows).filter(like="probab"), own, atol=1e-6)
    model = TemperatureCalibratedClassifier(FrozenEstimator(net)).fit(rows, y)
    expected = softmax(np.log(own) / model.temperature_, axis=1)
    assert_allclose(model.predict_proba(rows), expected, atol=1e-5)


@pytest.mark.parametrize("name", NETS)
@pytest.mark.filterwarnings("ignore:.*rows are run one at a time")
def test_passes_are_of_what_the_net_predicts(name):
    net = NETS[name]().fit(X, y)
    model = MCDropoutClassifier(FrozenEstimator(net), n_passes=3).fit(X)
    assert model.sample_proba(X[:20]).std(axis=0).mean() > 0.003
    net.module_.dropout.p = 1e-9
    assert_allclose(model.predict_proba(X[:20]), net.predict_proba(X[:20]), atol=1e-6)


def test_an_explicit_output_that_differs_gives_a_warning():
    net = FrozenEstimator(NETS["nonlinearity"]().fit(X, y))
    with pytest.warns(UserWarning, match="differs from the net's own predict_proba"):
        TemperatureCalibratedClassifier(net, output="logits").fit(X, y)


def test_a_subclass_of_our_net_keeps_its_loader():
    class Halving(MLPNet):
        def get_iterator(self, dataset, training=False):
            return ((X / 2, y) for X, y in super().get_iterator(dataset, training))

    net = Halving(max_epochs=3).fit(X, y)
    found = predict_frame(net, X).filter(like="probab")
    assert_allclose(found, net.predict_proba(X), atol=1e-6)


class Windows(Dataset):
    """Like braindecode's, it yields a third item that the net's loader drops."""

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return X[row].astype(float), y[row], [row, 0, 4]


def test_a_dataset_that_only_the_nets_loader_understands():
    class Dropping(NeuralNetClassifier):
        def get_iterator(self, dataset, training=False):
            return (batch[:2] for batch in super().get_iterator(dataset, training))

    net = FrozenEstimator(make(Dropping).fit(X, y))
    model = TemperatureCalibratedClassifier(MCDropoutClassifier(net, random_state=0))
    expected = model.fit(X, y).predict_proba(X)
    assert_allclose(model.fit(Windows()).predict_proba(Windows()), expected, atol=1e-6)


@pytest.mark.parametrize("wrap", [MCDropoutClassifier, TemperatureCalibratedClassifier])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("pool", [torch.sum, torch.mean])
@pytest.mark.filterwarnings("ignore:The net is no better than chance")
def test_padding_by_the_loader_changes_no_row(wrap, side, pool):
    def collate(items):
        rows = [torch.as_tensor(row) for row, _ in items]
        padded = nn.utils.rnn.pad_sequence(rows, True, padding_side=side)
        return padded, torch.zeros(len(items))

    module = toys.Forward(lambda m, x: pool(F.dropout(x, 0.3, m.training), 1)[:, :3])
    rows = [(X[row : row + 1 + row * 7 % 5], y[row]) for row in range(14)]
    data = torch.utils.data.Subset(rows, range(14))
    net = toys.frozen(module, iterator_valid__collate_fn=collate, batch_size=6)
    model = wrap(net, random_state=0).fit(data)
    alone = [model.predict_proba(torch.utils.data.Subset(rows, [i])) for i in range(14)]
    assert_allclose(model.predict_proba(data), np.vstack(alone), atol=1e-6)


def after(step):
    return lambda: nn.Sequential(toys.Forward(lambda m, x: step(x)), toys.Dense())


@pytest.mark.parametrize(
    "wrap", [TemperatureCalibratedClassifier, DeepEnsembleClassifier]
)
def test_a_net_whose_rows_are_not_apart_is_refused(wrap):
    with pytest.raises(ValueError, match="depends on the other rows"):
        wrap(toys.net(after(lambda x: x - x.mean(0)))).fit(X, y)
    with pytest.warns(UserWarning, match="varies with the call"):
        wrap(toys.net(after(F.dropout))).fit(X, y)


def test_batch_norm_without_statistics_is_refused_before_training():
    norm = nn.BatchNorm1d(4, track_running_stats=False)
    net = toys.net(nn.Sequential(norm, toys.Dense()), iterator_train=None)
    for model in (net, toys.frozen(net.module)):
        with pytest.raises(ValueError, match="track_running_stats=True"):
            TemperatureCalibratedClassifier(model).fit(X, y)


def test_own_predictions_that_are_no_distribution_give_a_warning():
    with pytest.warns(UserWarning, match="do not sum to 1"):
        predict_frame(make(predict_nonlinearity=torch.sigmoid).fit(X, y), X)


def test_a_loss_of_its_own_that_takes_log_probabilities():
    kind = type("Logs", (NeuralNetClassifier,), {"get_loss": NeuralNet.get_loss})
    net = kind(toys.Dense, module__last="log_softmax", **toys.QUICK).fit(X, y)
    assert MCDropoutClassifier(FrozenEstimator(net)).fit(X).output_ == "log_proba"
    found = predict_frame(net, X).filter(like="probab")
    assert_allclose(found, np.exp(net.predict_proba(X)), atol=1e-6)


class Epochs:
    """Like MNE's, a container that only the net's `get_dataset` can open."""

    def __init__(self, data):
        self.data = data

    def __len__(self):
        return len(self.data)

    def __getitem__(self, rows):
        return Epochs(np.atleast_2d(self.data[rows]))


def test_a_container_that_selects_its_own_rows():
    class Opening(NeuralNetClassifier):
        def get_dataset(self, X, y=None):
            return super().get_dataset(X.data if isinstance(X, Epochs) else X, y)

    model = MCDropoutClassifier(FrozenEstimator(make(Opening).initialize()))
    found = model.fit(Epochs(X)).predict_proba(Epochs(X))
    assert_allclose(found, model.predict_proba(X), atol=1e-6)
