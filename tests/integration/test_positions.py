"""Taggers and segmenters, with their data in the forms that the field gives it."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import expit
from skorch import NeuralNet
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

import skuncertain as sku
from skuncertain import MatrixCalibratedClassifier as Matrix
from skuncertain import TemperatureCalibratedClassifier as Temperature
from skuncertain import export, metrics
from tests import toys

RNG = np.random.default_rng(0)
pytestmark = pytest.mark.filterwarnings("ignore:false_alarm_rate")


class Rows(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class Tagger(nn.Module):
    def __init__(self, n_tags=4):
        super().__init__()
        self.table, self.dropout = nn.Embedding(9, n_tags), nn.Dropout(0.2)
        self.head = nn.Linear(n_tags, n_tags, bias=False)
        nn.init.eye_(self.head.weight)

    def forward(self, input_ids, attention_mask=None):
        return self.head(self.dropout(self.table(input_ids)))


def collator(side="right"):
    def collate(items):
        fills = {"input_ids": 0, "attention_mask": 0, "labels": -100}
        return {
            key: pad_sequence([item[key] for item in items], True, fills[key], side)
            for key in items[0]
        }

    return collate


IDS = [torch.from_numpy(RNG.integers(1, 9, RNG.integers(2, 12))) for _ in range(120)]
TAGS = [(ids + (torch.arange(len(ids)) % 5 == 4)) % 4 for ids in IDS]
ITEMS = [
    {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": tags}
    for ids, tags in zip(IDS, TAGS, strict=True)
]
PADDED = collator()(ITEMS)
Y = PADDED.pop("labels").numpy()


def trained_tagger(noise=0.0):
    module = Tagger()
    module.table.weight.data = 4 * torch.eye(4)[
        torch.arange(9) % 4
    ] + noise * torch.rand(9, 4)
    return sku.from_torch(module, batch_size=16)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: Temperature(trained_tagger()),
        lambda: Matrix(sku.MCDropoutClassifier(trained_tagger(), random_state=0)),
        lambda: sku.DeepEnsembleClassifier([trained_tagger(), trained_tagger(1)]),
        lambda: sku.SelectiveClassifier(
            sku.NoveltyAwareClassifier(trained_tagger(1), cv=0.5),
            max_wrong_share=0.1,
            random_state=0,
        ),
    ],
)
def test_batches_of_different_lengths_answer_as_one_padded_table(make, side):
    loader = DataLoader(Rows(ITEMS), batch_size=8, collate_fn=collator(side))
    torch.manual_seed(0)
    model = make().fit(loader)
    torch.manual_seed(0)
    reference = make().fit(PADDED, Y)
    proba, is_real = model.predict_proba(loader), Y >= 0
    assert_allclose(proba[is_real], reference.predict_proba(PADDED)[is_real], atol=1e-5)
    assert not proba[~is_real].any()
    assert_allclose(np.exp(model.predict_log_proba(loader)), proba)
    for reduce in ("mean", None):
        expected = reference.predict_uncertainty(PADDED, reduce=reduce)
        assert_allclose(
            model.predict_uncertainty(loader, reduce=reduce), expected, atol=1e-5
        )
    lists = [tags.tolist() for tags in TAGS]
    assert model.score(loader, lists) == pytest.approx(reference.score(PADDED, Y))
    expected = metrics.neg_ece_scorer(reference, PADDED, Y)
    assert metrics.neg_ece_scorer(model, loader, lists) == pytest.approx(
        expected, abs=1e-5
    )


def test_tags_that_do_not_fit_their_row_are_refused():
    loader = DataLoader(Rows(ITEMS), batch_size=8, collate_fn=collator())
    with pytest.raises(ValueError, match="one label for each answer"):
        Temperature(trained_tagger()).fit(
            loader, [tags.tolist() for tags in TAGS[::-1]]
        )


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_tagger_trains_on_its_collators_batches(side):
    class Loss(nn.CrossEntropyLoss):
        def forward(self, logits, y):
            return super().forward(logits.mT, y)

    loader = DataLoader(Rows(ITEMS), batch_size=8, collate_fn=collator(side))
    net = toys.net(Tagger, criterion=Loss, lr=0.3, batch_size=8)
    assert Temperature(net, random_state=0).fit(loader).score(loader, Y) > 0.8


@pytest.mark.parametrize("n_labels", [3, 5])
def test_padding_changes_nothing_with_several_sigmoids_a_token(n_labels):
    net, ids = (
        sku.from_torch(Tagger(n_labels), task="multilabel"),
        RNG.integers(9, size=(9, 20)),
    )
    mask = np.tile(np.arange(20) < 5, (9, 1)).astype(int)
    short = {"input_ids": ids[:, :5], "attention_mask": mask[:, :5]}
    found = sku.predict_uncertainty(net, {"input_ids": ids, "attention_mask": mask})
    assert_allclose(found, sku.predict_uncertainty(net, short))


LOGITS = RNG.normal(0, 3, (60, 3, 8, 8)).astype("float32")
MASKS = RNG.gumbel(LOGITS / 2).argmax(axis=1)
ONE_HOT = np.eye(3, dtype=np.uint8)[MASKS].transpose(0, 3, 1, 2)
VOID = RNG.random(MASKS.shape) < 0.2


class Dice(nn.Module):
    """Like MONAI's, it takes masks with one channel, or with one for each class."""

    def forward(self, logits, y):
        assert y.ndim == 4
        if y.shape[1] == 1:
            y = torch.zeros_like(logits).scatter(1, y.long(), 1)
        proba = logits.softmax(1)
        return 1 - 2 * (proba * y).sum() / (proba.sum() + y.sum())


def segmenter(**options):
    quick = toys.QUICK | {"lr": 0.1, "max_epochs": 15}
    return NeuralNet(nn.Conv2d(3, 3, 1), criterion=Dice, **quick | options)


@pytest.mark.parametrize("net", [sku.from_torch(nn.Identity()), None])
def test_each_form_of_a_mask_gives_one_temperature(net):
    net = net or toys.frozen(nn.Identity(), criterion=Dice)
    options = {"output": "logits"}

    def temperature(y):
        return Temperature(net, **options).fit(LOGITS, y).calibrator_.temperature_

    assert temperature(MASKS) == pytest.approx(2, rel=0.1)
    assert temperature(MASKS[:, None]) == temperature(ONE_HOT) == temperature(MASKS)
    assert temperature(ONE_HOT * ~VOID[:, None]) == temperature(
        np.where(VOID, -100, MASKS)
    )


def test_overlapping_masks_are_refused_for_a_softmax():
    with pytest.raises(ValueError, match="task='multilabel'"):
        Temperature(sku.from_torch(nn.Identity())).fit(LOGITS, LOGITS > 0)


@pytest.mark.parametrize("y", [MASKS[:, None], ONE_HOT * ~VOID[:, None]])
@pytest.mark.parametrize("as_dicts", [False, True])
def test_a_loss_gets_the_masks_as_they_came(y, as_dicts):
    items = [
        {"image": x, "label": mask, "name": "a"}
        for x, mask in zip(LOGITS, y, strict=True)
    ]
    given = (Rows(items),) if as_dicts else (LOGITS, y)
    net = segmenter()
    sampler = sku.DeepEnsembleClassifier(net, n_estimators=2, output="logits")
    model = Temperature(sampler, random_state=0).fit(*given)
    assert model.predict_proba(given[0]).shape == (60, 8, 8, 3)
    assert model.score(given[0], y) > 0.55


def test_masks_that_change_with_each_reading_are_refused():
    class Flipped(Rows):
        def __getitem__(self, index):
            step = RNG.choice([1, -1])
            return LOGITS[index, :, ::step].copy(), MASKS[index, ::step].copy()

    with pytest.raises(ValueError, match="random crops or flips"):
        Temperature(sku.from_torch(nn.Identity())).fit(Flipped(LOGITS))


@pytest.mark.parametrize("axis", [1, -1])
def test_overlapping_masks_each_get_their_calibration(axis):
    slopes, shifts = np.array([[0.5, 1, 2], [-2, 0, 1]])[..., None, None]
    truth = np.moveaxis(expit(slopes * LOGITS + shifts), 1, axis)
    X, y = np.moveaxis(LOGITS, 1, axis), RNG.random(truth.shape) < truth
    net = sku.from_torch(nn.Identity(), task="multilabel", classes=["a", "b", "c"])
    model = Matrix(net).fit(X, y)
    assert abs(model.predict_proba(X)[..., 1] - truth).max() < 0.05
    assert (net.predict(X) == (X > 0)).all()
    found = export.to_module(model, X[:4])(torch.tensor(X))["probabilities"]
    assert_allclose(found, model.predict_proba(X), atol=1e-4)


def test_images_have_no_number_of_columns():
    net = sku.from_torch(nn.Sequential(nn.Flatten(), nn.Linear(192, 3)))
    model = sku.SelectiveClassifier(net).fit(LOGITS, MASKS[:, 0, 0])
    assert not hasattr(model, "n_features_in_")  # MAPIE would try a table that wide
