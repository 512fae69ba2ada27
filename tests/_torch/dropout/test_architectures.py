"""MC dropout follows torch's own dropout, for every kind of module."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats
from torch import nn
from torch.nn import functional as F

from skuncertain import MCDropoutClassifier
from tests import toys
from tests.architectures import ARCHITECTURES, custom, flat, sequences

X = sequences(10)
every_architecture = pytest.mark.parametrize("name", ARCHITECTURES)


def sampler(module, **params):
    estimator = toys.frozen(module, **params)
    return MCDropoutClassifier(estimator, n_passes=6, random_state=0).fit(X[:2])


def many_passes(module):
    model = sampler(module)
    model.n_passes_ = 500  # fit would run them all, several times over
    samples = model.sample_proba(X[:2])
    assert len(samples) == 500
    return samples


def brute_force(module, X, n_passes, at_once=True):
    """Use torch's own dropout, which gives each copy of a row its own masks."""
    module.train()
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm1d):
            layer.eval()
    with torch.no_grad():
        if at_once:
            copies = module(X.repeat(n_passes, 1, 1)).softmax(1)
            return copies.unflatten(0, (n_passes, -1)).numpy()
        return np.array([module(X.clone()).softmax(1) for _ in range(n_passes)])


def assert_same_distribution(samples, reference):
    # Rounding keeps a value that both take from counting as two.
    samples, reference = (
        np.round(s[..., 0].astype(float), 4) for s in (samples, reference)
    )
    columns = (np.reshape(a, (len(a), -1)).T for a in (samples, reference))
    for ours, theirs in zip(*columns, strict=True):
        assert stats.ks_2samp(ours, theirs, method="asymp").pvalue > 1e-3
    assert_allclose(samples.std(axis=0), reference.std(axis=0), rtol=0.2)


@every_architecture
def test_passes_follow_torchs_distribution(name):
    module = ARCHITECTURES[name]()
    samples = many_passes(module)
    at_once = name != "on weights"  # there, the rows of a batch share a mask
    assert_same_distribution(samples, brute_force(module, X[:2], 800, at_once))


def test_the_comparison_notices_a_wrong_rate():
    module = ARCHITECTURES["batch norm"]()
    samples = many_passes(module)
    module[2].p = 0.15
    with pytest.raises(AssertionError):
        assert_same_distribution(samples, brute_force(module, X[:2], 800))


@every_architecture
def test_a_row_ignores_its_neighbours_and_nothing_is_touched(name):
    module = ARCHITECTURES[name]().eval()
    before = toys.state_of(module), toys.global_generators(), X.tolist()
    model = sampler(module)
    expected = model.sample_proba(X)
    # Four and five rows are as many as the other axes are long.
    for rows in ([3], [9, 2], [7, 1, 4, 0], [8, 6, 5, 3, 2]):
        assert_allclose(model.sample_proba(X[rows]), expected[:, rows], atol=1e-5)
    assert (toys.state_of(module), toys.global_generators(), X.tolist()) == before


@pytest.mark.slow
@every_architecture
def test_batch_size_is_irrelevant(name):
    module = ARCHITECTURES[name]()
    dataset = torch.utils.data.TensorDataset(X, torch.zeros(len(X)))
    in_threes = sampler(module, batch_size=3).sample_proba(dataset)
    assert_allclose(in_threes, sampler(module).sample_proba(X), atol=1e-5)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@every_architecture
def test_a_gpu_gets_the_same_masks(name):
    module, rows = ARCHITECTURES[name](), sequences(300)
    expected = sampler(module).sample_proba(rows)
    actual = sampler(module, device="cuda").sample_proba(rows)
    assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compiled_net():
    module = ARCHITECTURES["dropout"]()
    compiled = sampler(module, compile=True, compile__backend="aot_eager")
    assert_allclose(compiled.sample_proba(X), sampler(module).sample_proba(X))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_module_compiled_in_place():
    module = ARCHITECTURES["functional"]().eval()
    expected = sampler(module).sample_proba(X)
    module.compile(backend="aot_eager")
    assert_allclose(sampler(module).sample_proba(X), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is")
def test_torchscript_is_never_a_quiet_zero():
    with pytest.raises(ValueError, match="TorchScript"):
        sampler(torch.jit.script(flat(nn.Dropout())))
    with pytest.raises(ValueError, match="TorchScript"):
        sampler(flat(nn.Dropout(), torch.jit.script(nn.Dropout())))


def test_a_forward_that_was_replaced_by_a_function():
    module = flat(nn.Dropout(), nn.Dropout()).eval()
    expected, inner = sampler(module).sample_proba(X), module[3]
    inner.forward = lambda x: F.dropout(x, 0.5, inner.training)
    assert_allclose(sampler(module).sample_proba(X), expected)


def test_muted_noise_gives_a_warning():
    module = custom(lambda m, x: F.dropout(x + torch.randn_like(x)).sum(1))
    with pytest.warns(UserWarning, match="Gaussian noise"):
        MCDropoutClassifier(toys.frozen(module)).fit(X)


def test_passes_that_depend_on_the_batch_are_refused():
    module = custom(lambda m, x: F.dropout(x - x.mean(0)).sum(1))
    with pytest.raises(ValueError, match="depends on the other rows"):
        MCDropoutClassifier(toys.frozen(module)).fit(X)


def test_rows_that_cannot_be_told_apart_run_alone():
    def run(m, x):
        return torch.stack([F.dropout(row).sum(0) for row in x])

    with pytest.warns(UserWarning, match="one at a time"):
        model = sampler(custom(run))
    assert_allclose(model.sample_proba(X)[:, 4:5], model.sample_proba(X[4:5]))


def test_other_random_operations_are_refused():
    with pytest.raises(ValueError, match="randperm"):
        sampler(custom(lambda m, x: F.dropout(x)[:, torch.randperm(5)[0]]))
