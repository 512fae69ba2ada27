import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

from skuncertain import DeepEnsembleClassifier, MCDropoutClassifier, MLPNet
from skuncertain.sampling import _ensemble
from tests import toys

X, y = toys.blobs()


def ensemble(estimator, **options):
    return DeepEnsembleClassifier(estimator, n_estimators=3, random_state=0, **options)


@pytest.mark.parametrize(
    "estimator",
    [
        toys.net(),
        MLPNet(max_epochs=3, random_state=0),
        make_pipeline(StandardScaler(), RandomForestClassifier(5, random_state=0)),
    ],
)
def test_samples_are_the_members_predictions(estimator):
    model = ensemble(estimator).fit(X, y)
    expected = np.array([member.predict_proba(X) for member in model.estimators_])
    assert_allclose(model.sample_proba(X), expected, atol=1e-6)
    assert_allclose(model.predict_proba(X), expected.mean(axis=0), atol=1e-6)
    assert model.predict_uncertainty(X).mean() > 1e-5


def test_it_pools_the_passes_of_mc_dropout_in_blocks(monkeypatch):
    model = ensemble(MCDropoutClassifier(toys.net(), n_passes=4, random_state=0)).fit(
        X, y
    )
    monkeypatch.setattr(_ensemble, "BLOCK_VALUES", 900)  # blocks of 100 rows
    passes = np.concatenate([member.sample_proba(X) for member in model.estimators_])
    assert passes.shape == (12, 240, 3)
    assert_allclose(model.sample_proba(X), passes, atol=1e-6)
    assert_allclose(model.predict_proba(X), passes.mean(axis=0), atol=1e-6)


@pytest.mark.parametrize("wrap", [lambda net: net, MCDropoutClassifier])
def test_a_module_instance_gets_new_weights_and_stays_as_it_was(wrap):
    module = toys.Dense()
    module.first.requires_grad_(False)
    before = toys.state_of(module)
    model = ensemble(wrap(toys.net(module, lr=0))).fit(X, y)
    modules = [getattr(m, "estimator_", m).module_ for m in model.estimators_]
    assert len({m.second.weight.sum().item() for m in [module, *modules]}) == 4
    assert all(torch.equal(m.first.weight, module.first.weight) for m in modules)
    assert toys.state_of(module) == before


def test_a_frozen_net_inside_is_not_reset():
    trained = toys.frozen(toys.Dense())
    before = toys.state_of(trained.module_)
    assert ensemble(MCDropoutClassifier(trained)).fit(X, y).n_passes_ == 60
    assert toys.state_of(trained.module_) == before


def test_weights_that_cannot_be_redrawn_give_a_warning():
    module = toys.Dense()
    module.table = nn.Parameter(torch.randn(3))
    with pytest.warns(UserWarning, match="same .'table'"):
        ensemble(toys.net(module)).fit(X, y)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [(LogisticRegression(), "must be random"), (toys.frozen(toys.Dense()), "frozen")],
)
def test_identical_members_are_an_error(estimator, message):
    with pytest.raises(ValueError, match=f"identical.*{message}"):
        ensemble(estimator).fit(X, y)


@pytest.mark.slow
def test_two_processes_give_the_same_model_and_a_progress_bar(capsys):
    class Local(toys.Dense):
        """Like a class in a notebook, workers cannot import it."""

    serial = ensemble(toys.net(Local)).fit(X, y)
    assert not capsys.readouterr().err
    parallel = ensemble(toys.net(Local), n_jobs=2, verbose=1).fit(X, y)
    assert type(parallel.estimators_[0].module_) is Local
    assert "3/3" in capsys.readouterr().err
    assert_allclose(parallel.sample_proba(X), serial.sample_proba(X), atol=1e-6)


def test_one_member_is_refused():
    with pytest.raises(ValueError, match="n_estimators"):
        DeepEnsembleClassifier(n_estimators=1).fit(X, y)


def test_an_instance_among_the_modules_arguments_gives_a_warning():
    def build(body):
        return nn.Sequential(body, nn.Linear(3, 3))

    with pytest.warns(UserWarning, match="same weights in module__body"):
        ensemble(toys.net(build, module__body=toys.Dense())).fit(X, y)
