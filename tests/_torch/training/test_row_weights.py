"""Sample weights reach a net's loss, from whichever source they come."""

import pickle

import numpy as np
import pytest
import sklearn
import torch
from numpy.testing import assert_allclose
from sklearn.ensemble import VotingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from skorch import NeuralNetClassifier
from skorch.callbacks import Checkpoint
from skorch.dataset import ValidSplit
from torch import nn
from torch.nn import functional as F
from torch.utils import data

from skuncertain import DeepEnsembleClassifier, MCDropoutClassifier, MLPNet
from skuncertain import TemperatureCalibratedClassifier as Temperature
from tests import toys

X, TRUE = toys.blobs(600)
IS_GOOD = np.random.default_rng(0).random(600) < 0.4
y = np.where(IS_GOOD, TRUE, (TRUE + 1) % 3)  # the other rows teach a wrong rule
PAIRS = data.TensorDataset(torch.tensor(X), torch.tensor(y))


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize(
    "inner",
    [
        MLPNet(max_epochs=15),
        toys.net(train_split=ValidSplit(5), iterator_train__shuffle=True),
        toys.net(module__last="softmax", criterion=nn.NLLLoss),
        MCDropoutClassifier(make_pipeline(toys.net())),
        DeepEnsembleClassifier([toys.net(), MLPNet(max_epochs=15)]),
        GridSearchCV(make_pipeline(toys.net()), {}, cv=2, scoring="neg_log_loss"),
    ],
)
@pytest.mark.filterwarnings("ignore:The scoring .* does not support sample_weight")
def test_rows_of_weight_0_are_not_learnt(inner, routing):
    if routing and isinstance(inner, GridSearchCV):
        pytest.skip("scikit-learn wants the scorer's request too")
    model = Temperature(inner, random_state=0)
    with sklearn.config_context(enable_metadata_routing=routing):
        assert model.fit(X, y, sample_weight=IS_GOOD).score(X, TRUE) > 0.75


def test_a_meta_estimator_passes_them_on():
    model = Temperature(VotingClassifier([("a", GaussianNB())], voting="soft"))
    assert model.fit(X, y, sample_weight=IS_GOOD).score(X, TRUE) > 0.75


def test_datasets_take_weights_and_a_loader_gives_its_own():
    model = MCDropoutClassifier(toys.net(), random_state=0)
    expected = model.fit(X, y, sample_weight=IS_GOOD).predict_proba(X)
    sampler = data.WeightedRandomSampler(IS_GOOD, len(y))
    assert_allclose(
        model.fit(data.DataLoader(PAIRS, sampler=sampler)).predict_proba(X),
        expected,
        atol=1e-5,
    )
    assert_allclose(
        model.fit(PAIRS, sample_weight=IS_GOOD).predict_proba(X), expected, atol=1e-5
    )
    assert (
        Temperature(toys.net())
        .fit(data.DataLoader(PAIRS, sampler=sampler), TRUE)
        .score(X, TRUE)
        > 0.75
    )


@pytest.mark.parametrize("options", [{}, {"criterion__reduction": "sum", "lr": 1e-4}])
def test_a_weight_of_two_is_the_row_twice(options):
    counts = 1 + np.arange(600) % 2 * 2  # their mean is 2
    settings = {"module__dropout": 0, "batch_size": -1, "optimizer": torch.optim.SGD}
    net = toys.net(**settings | options)
    weighted = DeepEnsembleClassifier(net, n_estimators=2, random_state=0).fit(
        X, y, counts
    )
    net.set_params(lr=net.lr / 2 if options else net.lr)
    repeated = DeepEnsembleClassifier(net, n_estimators=2, random_state=0).fit(
        X.repeat(counts, 0), y.repeat(counts)
    )
    assert_allclose(weighted.predict_proba(X), repeated.predict_proba(X), atol=1e-5)


def test_a_bare_mlp_takes_them_also_for_many_labels():
    labels = np.column_stack([y == 0, X[:, 3] > 0])
    weights = np.where(IS_GOOD, 1, 0.01)
    net = MLPNet(max_epochs=20, random_state=0).fit(X, labels, weights)
    assert np.mean(net.predict(X)[:, 0] == (TRUE == 0)) > 0.85


def test_a_checkpoint_holds_no_weights_of_rows(tmp_path):
    saving = Checkpoint(monitor=None, f_pickle="net.pkl", dirname=tmp_path)
    MCDropoutClassifier(toys.net(callbacks=[saving])).fit(X, y, IS_GOOD)
    saved = (tmp_path / "net.pkl").read_bytes()
    assert X[0].tobytes() not in saved
    assert pickle.loads(saved).score(X, TRUE) > 0.75


class Whole(nn.Module):
    def forward(self, logits, y):
        return F.cross_entropy(logits, y)


class Skipping(NeuralNetClassifier):
    def get_loss(self, logits, y, **kwargs):
        return F.cross_entropy(logits, y)


@pytest.mark.parametrize(
    "inner",
    [
        toys.net(criterion=Whole),
        Skipping(toys.Dense, criterion=nn.CrossEntropyLoss, **toys.QUICK),
        KNeighborsClassifier(),
    ],
)
def test_what_cannot_take_them_is_refused(inner):
    output = "auto" if isinstance(inner, KNeighborsClassifier) else "logits"
    with pytest.raises(ValueError, match=r"cannot train with sample_weight.*Frozen"):
        Temperature(inner, output=output).fit(X, y, IS_GOOD)
    frozen = FrozenEstimator(inner.fit(X[:300], TRUE[:300]))
    model = Temperature(frozen, output=output).fit(X[300:], y[300:], IS_GOOD[300:])
    assert model.score(X, TRUE) > 0.75
