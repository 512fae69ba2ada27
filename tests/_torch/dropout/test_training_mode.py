"""A pass is the net plus dropout, and nothing else."""

import pickle
import random

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn
from torch.nn import functional as F

from skuncertain import MCDropoutClassifier
from tests import toys
from tests._torch.standins import EXTRAS, Merging, Mixed, SetByTrain, samples

X = toys.blobs(24)[0]


RNG = np.random.default_rng(0)


def around(*layers):
    torch.manual_seed(0)
    first, last = nn.Linear(4, 8), nn.Linear(8, 3)
    return nn.Sequential(first, *layers, last)


def behind_a_flag(function):
    return toys.Forward(lambda m, x: function(x) if m.training else x)


@pytest.mark.parametrize("name", EXTRAS)
def test_the_rest_of_training_mode_stays_off(name):
    expected = samples(around(Mixed()), X)
    frozen = toys.frozen(around(Mixed(EXTRAS[name])))
    before = toys.global_generators(), random.getstate()
    model = MCDropoutClassifier(frozen, n_passes=6, random_state=0).fit(X)
    assert (toys.global_generators(), random.getstate()) == before
    assert_array_equal(model.sample_proba(X), expected)


class Skipping(nn.Sequential):
    """It skips layers, and their dropout with them."""

    chance = 0.0

    def forward(self, x):
        for layer in self:
            if not (self.training and self.draw() < self.chance):
                x = layer(x)
        return x


@pytest.mark.slow
@pytest.mark.parametrize("chance", [0.1, 0.5, 0.9])
def test_skipped_layers_never_hide_their_dropout(chance):
    def stack(chance):
        layers = Skipping(Mixed(), nn.Dropout(0.2), nn.Dropout(0.3), Mixed())
        layers.chance, layers.draw = chance, lambda: rng.random()
        return around(layers)

    rng = np.random.default_rng(0)
    expected = samples(stack(0), X[:3], 3)
    for _ in range(8):
        assert_array_equal(samples(stack(chance), X[:3], 3), expected)


@pytest.mark.parametrize("name", ["Block", "PreNormBlock"])
def test_a_name_decides_nothing(name):
    block = type(name, (Mixed,), {})()
    block.register_buffer("table", torch.ones(2))
    assert_array_equal(samples(around(block), X), samples(around(Mixed()), X))


def test_normalisation_of_any_name_keeps_its_statistics():
    def whiten(m, x):
        return F.batch_norm(x, m.mean, m.var, training=m.training)

    layer = toys.Forward(whiten)
    layer.register_buffer("mean", torch.zeros(8))
    layer.register_buffer("var", torch.ones(8))
    expected = samples(around(Mixed(), nn.BatchNorm1d(8)), X)
    assert_allclose(samples(around(Mixed(), layer), X), expected, atol=1e-6)


def test_another_output_in_training_mode():
    def run(m, x):
        return {"logits": m.net(x), "loss": 0} if m.training else m.net(x)

    module = toys.Forward(run, net=around(Mixed()))
    assert_array_equal(samples(module, X), samples(module.net, X))


def test_what_a_train_method_turns_on_stays_off():
    expected = samples(around(Mixed()), X)
    assert_array_equal(samples(around(SetByTrain(), Mixed()), X), expected)


def test_dropout_that_only_unmerged_weights_have():
    layer = Merging(8, 8, p=0.5)
    assert samples(around(layer).eval(), X).std(axis=0).mean() > 0.01
    with pytest.raises(ValueError, match="train method does more"):
        samples(around(layer, SetByTrain(), Mixed()).eval(), X)


def concrete(x):
    noise = torch.rand_like(x)
    return x * (1 - ((noise.log() - (1 - noise).log()) / 0.1).sigmoid()) * 2


def into_out(x):
    mask = torch.full_like(x, 7)
    torch.bernoulli(torch.full_like(x, 0.5), out=mask)
    return x * mask * 2


HAND_MADE = {
    "bernoulli": lambda x: x * torch.empty_like(x).bernoulli_(0.5) / 0.5,
    "bernoulli, out": into_out,
    "compared": lambda x: x * (torch.rand_like(x) > 0.5).float() / 0.5,
    "floored": lambda x: x / 0.5 * (0.5 + torch.rand(x.shape)).floor_(),
    "filled": lambda x: x.masked_fill(torch.rand_like(x) < 0.5, 0) * 2,
    "where": lambda x: torch.where(torch.rand_like(x) < 0.5, 2 * x, 0 * x),
    "concrete": concrete,
    "integers": lambda x: x * torch.randint(0, 2, x.shape) * 2,
    "fixed count": lambda x: (
        2 * x * torch.ones_like(x).scatter(1, torch.rand_like(x).argsort()[:, :4], 0)
    ),
}


@pytest.mark.parametrize("name", HAND_MADE)
def test_hand_made_masks_are_dropout(name):
    expected = samples(around(nn.Dropout(0.5)), X[:4], 300).std(axis=0).mean()
    found = samples(around(behind_a_flag(HAND_MADE[name])), X[:4], 300)
    assert found.std(axis=0).mean() == pytest.approx(expected, rel=0.15)


def test_masks_that_are_not_rescaled_are_dropout():
    layer = behind_a_flag(lambda x: x * (torch.rand_like(x) > 0.5))
    assert samples(around(layer), X).std(axis=0).mean() > 0.01


@pytest.mark.parametrize("extra", ["shift", "uniform noise", "rare skip"])
@pytest.mark.parametrize("drop", [F.dropout, HAND_MADE["bernoulli"]])
@pytest.mark.filterwarnings("ignore:A row's result varies")
def test_dropout_that_shares_its_line_is_named_every_time(extra, drop):
    layer = behind_a_flag(lambda x: drop(EXTRAS[extra](x)))
    for _ in range(3):
        with pytest.raises(ValueError, match=r"test_training_mode.py, line \d+\) does"):
            samples(around(layer), X[:4], 3)


def test_layers_can_leave_out_a_shared_line():
    module = around(nn.Dropout(), behind_a_flag(lambda x: F.dropout(x + 1)))
    with pytest.raises(ValueError, match="cannot be sampled"):
        samples(module, X)
    model = MCDropoutClassifier(toys.frozen(module), n_passes=6, layers="1")
    found = model.set_params(random_state=0).fit(X).sample_proba(X)
    assert_array_equal(found, samples(around(nn.Dropout()), X))


@pytest.mark.parametrize(
    "mask",
    [
        lambda x: x * torch.from_numpy(RNG.random(x.shape) > 0.3).float() / 0.7,
        lambda x: x * torch.tensor(RNG.binomial(1, 0.5, x.shape[1:])).to(x),
        lambda x: x.index_fill(1, torch.from_numpy(RNG.permutation(8)[:4]), 0),
        lambda x: x.masked_fill(torch.as_tensor(RNG.random(x.shape)) < 0.5, 0),
    ],
)
def test_a_mask_from_numpy_is_refused(mask):
    with pytest.raises(ValueError, match="outside torch"):
        samples(around(nn.Dropout(0.01), behind_a_flag(mask)), X)


def test_noise_from_numpy_and_a_fixed_mask_stay_off():
    def other(x):
        noise = torch.from_numpy(RNG.normal(size=x.shape)).float()
        return (x + noise) * torch.tensor([1.0, 0] * 4)

    found = samples(around(Mixed(), behind_a_flag(other)), X)
    assert_array_equal(found, samples(around(Mixed()), X))


class Pooled(nn.Module):
    """It pools over padded positions too, which evaluation mode sets to zero."""

    def __init__(self, p, stays_in_eval):
        super().__init__()
        self.embed, self.drop = nn.Linear(1, 4), nn.Dropout(p)
        layer = nn.TransformerEncoderLayer(4, 2, 8, p, batch_first=True)
        self.encode, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(4, 3)
        self.stays_in_eval = stays_in_eval

    def train(self, mode=True):
        super().train(mode)
        self.encode.train(mode and not self.stays_in_eval)
        return self

    def forward(self, x):
        steps, padding = self.drop(self.embed(x[..., None])), (x > 0).cumsum(1) > 1
        return self.head(self.encode(steps, src_key_padding_mask=padding).mean(1))


@pytest.mark.parametrize("stays_in_eval", [False, True])
def test_an_encoder_with_a_padding_mask(stays_in_eval):
    module = Pooled(1e-7, stays_in_eval).eval()
    found = samples(nn.Sequential(module, nn.Dropout(0.5)), X, 8)
    with torch.no_grad():
        logits = module.eval()(torch.tensor(X)).numpy()
    # Each logit is dropped or doubled.
    odds = np.log(found[..., 0] / found[..., 1])
    options = [0 * logits[:, 0], 2 * logits[:, 0], -2 * logits[:, 1]]
    options.append(options[1] + options[2])
    assert np.abs(odds - np.array(options)[:, None]).min(axis=0).max() < 1e-4
    assert odds.std(axis=0).min() > 0


@pytest.mark.slow
@pytest.mark.parametrize("step", [0, -1])
@pytest.mark.parametrize("n_rows", [2, 5, 6, 11])
def test_rows_folded_into_time_and_read_at_one_step(step, n_rows):
    def run(m, x):
        states = m.rnn(x.transpose(0, 1))[0]
        return m.drop(states.flatten(0, 1)).view_as(states)[step]

    module = toys.Forward(run, rnn=nn.GRU(4, 3), drop=nn.Dropout())
    rows = torch.randn(n_rows, 5, 4)
    alone = [samples(module, row[None], 3) for row in rows[:4]]
    assert_allclose(samples(module, rows, 3)[:, :4], np.hstack(alone), atol=1e-6)


def blend(x):
    mask = torch.empty(len(x), 1).bernoulli_(0.5)
    return mask * x + (1 - mask) * x.flip(1)


def test_a_mask_that_blends_two_versions_is_named():
    with pytest.raises(ValueError, match="does more than dropout"):
        samples(around(behind_a_flag(blend)), X)


def test_layers_keep_their_classes():
    def run(m, x):
        for layer in m.net:
            x = layer(x).relu() if type(layer) is nn.Linear else layer(x)
        return x

    net = around(nn.Dropout())
    plain = nn.Sequential(net[0], nn.ReLU(), net[1], net[2], nn.ReLU())
    assert_array_equal(samples(toys.Forward(run, net=net), X), samples(plain, X))


def test_a_branch_that_is_rarely_taken_stays_off():
    def run(m, x):
        return -x if random.random() < 0.1 and m.training else x

    expected = samples(around(Mixed()), X)
    for _ in range(5):
        assert_array_equal(samples(around(toys.Forward(run), Mixed()), X), expected)


@pytest.mark.parametrize("branch", [lambda x: x + 1, lambda x: F.dropout(x, 0.5)])
def test_a_branch_that_only_later_rows_take(branch):
    def run(m, x):
        return branch(x) if x.abs().max() > 50 and m.training else x

    module, far = around(toys.Forward(run), Mixed()), X[:1] * 200
    model = MCDropoutClassifier(toys.frozen(module), n_passes=6, random_state=0).fit(X)
    assert_array_equal(model.sample_proba(far), samples(module, far))
    is_dropout = branch(torch.zeros(1)) == 0
    is_same = np.array_equal(samples(module, far), samples(around(Mixed()), far))
    assert is_same != is_dropout


class Clipped(nn.Module):
    def forward(self, x):
        return F.dropout(x.clamp(-1, 1)) if self.training else x


def test_a_loaded_model_keeps_what_its_fit_decided(monkeypatch):
    frozen = toys.frozen(nn.Sequential(Clipped(), around(nn.Dropout())))
    with monkeypatch.context() as patch:  # as an earlier release fitted it
        patch.setattr("skuncertain.sampling._mc_dropout.refuse_unsound", lambda _: None)
        model = MCDropoutClassifier(frozen).fit(X)
    loaded = pickle.loads(pickle.dumps(model))
    loaded.predict(X[:2] / 100)  # these rows do not show the clipping
    assert_array_equal(loaded.sample_proba(X), model.sample_proba(X))


def test_rounding_under_autocast_is_no_difference():
    def run(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            return m.net(x).float()

    module = toys.Forward(run, net=around(Merging(8, 8, p=0.3)))
    assert samples(module, X).std(axis=0).mean() > 0.01
