"""Plain modules, loaders, raw rows, listed members and a net's own validation rows."""

import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import get_scorer
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from skorch.dataset import Dataset, ValidSplit
from skorch.helper import predefined_split
from torch import nn
from torch.nn import functional as F
from torch.utils import data

from skuncertain import (
    DeepEnsembleClassifier,
    MCDropoutClassifier,
    NoveltyAwareClassifier,
    TemperatureCalibratedClassifier,
    export,
    from_torch,
    predict_frame,
)
from tests import toys

X, y = toys.blobs()
NAMES = np.array(["c", "a", "b"])


@pytest.fixture(scope="module")
def dense():
    torch.manual_seed(0)
    return toys.net().fit(X, y).module_.eval()


def own_proba(module):
    with torch.no_grad():
        return module(torch.tensor(X)).softmax(1).numpy()


def stack(net):
    sampler = MCDropoutClassifier(net, n_passes=3)
    return TemperatureCalibratedClassifier(sampler, random_state=0)


@pytest.mark.parametrize(
    ("wrap", "output"),
    [
        (lambda z: SimpleNamespace(logits=z), "logits"),
        (lambda z: {"loss": None, "logits": z}, "logits"),
        (lambda z: (z.softmax(1), z), "proba"),
    ],
)
def test_what_a_module_may_return(dense, wrap, output):
    module = toys.Forward(lambda m, x: wrap(m.dense(x)), dense=dense)
    net = from_torch(module, output=output)
    assert_allclose(net.predict_proba(X), own_proba(dense), atol=1e-6)
    expected = stack(toys.frozen(dense)).fit(X, y).predict_proba(X)
    assert_allclose(stack(net).fit(X, y).predict_proba(X), expected, atol=1e-5)


def test_a_configuration_names_the_classes(dense):
    module = nn.Sequential(dense).train()
    module.config = SimpleNamespace(id2label={1: "a", 0: "c", 2: "b"})
    before, net = toys.state_of(module), from_torch(module)
    assert_array_equal(predict_frame(net, X)["prediction"], net.predict(X))
    model = pickle.loads(pickle.dumps(stack(net).fit(X, NAMES[y])))
    assert model.score(X, NAMES[y]) > 0.75
    assert get_scorer("roc_auc_ovr")(net, X, NAMES[y]) > 0.9
    assert toys.state_of(module) == before
    module.eval().config.id2label = {i: f"LABEL_{i}" for i in range(3)}
    assert_array_equal(from_torch(module).predict(X), own_proba(dense).argmax(axis=1))


def test_another_device_gets_a_copy(dense):
    assert from_torch(dense, device="meta").module_.first.weight.is_meta
    assert from_torch(dense, device="cpu").module_ is dense
    assert not dense.first.weight.is_meta


@pytest.mark.parametrize("wrap", toys.WRAPPERS)
def test_a_bare_module_is_told_of_from_torch(wrap, dense):
    with pytest.raises(TypeError, match=r"^Dense is a bare torch module.*from_torch"):
        wrap(dense).fit(X, y)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(128, 6), nn.Linear(6, 3)

    def forward(self, ids, mask):
        letters = F.dropout(self.embed(ids), 0.3, self.training) * mask[..., None]
        return {"logits": self.head(letters.sum(1))}


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("hold", [list, np.array, pd.Series, data.DataLoader])
@pytest.mark.filterwarnings("ignore:The net is no better than chance")
def test_raw_strings(side, hold):
    def tokenize(texts):
        assert type(texts) is list
        assert len(texts) <= 8
        rows = [torch.tensor(list(text.encode())) for text in texts]
        ids = nn.utils.rnn.pad_sequence(rows, True, padding_side=side)
        return {"ids": ids, "mask": ids > 0}

    texts = [f"{n * 7919:x}"[: 1 + n % 5] for n in range(24)]
    net = from_torch(Reader(), preprocess=tokenize, batch_size=8)
    model = NoveltyAwareClassifier(stack(net), false_alarm_rate=0.2, cv=0.3)
    frame = predict_frame(model.fit(hold(texts), y[:24]), hold(texts))
    for row in (0, 9, 13):
        alone = predict_frame(model, texts[row : row + 1]).iloc[0]
        assert_allclose(alone.astype(float), frame.iloc[row].astype(float), atol=1e-3)
    with pytest.raises(TypeError, match="one string"):
        model.predict("abc")
    with pytest.raises((TypeError, ValueError), match="Cannot export"):
        export.to_module(model, texts)


@pytest.mark.parametrize(
    "give", [np.float64, sparse.csr_matrix, lambda rows: {"X": rows}, torch.tensor]
)
def test_preprocessing_may_return_arrays(dense, give):
    net = from_torch(dense, preprocess=lambda rows: give(rows[:, ::-1].copy()))
    expected = stack(from_torch(dense)).fit(X, y).predict_proba(X)
    found = stack(net).fit(X[:, ::-1], y).predict_proba(X[:, ::-1])
    assert_allclose(found, expected, atol=1e-5)


def stack_arrays(items):
    rows, labels = data.default_collate(items)
    return rows.numpy(), labels


@pytest.mark.parametrize("source", ["net", "loader"])
def test_collation_may_return_arrays(source):
    expected = stack(toys.net()).fit(X, y).predict_proba(X)
    if source == "net":
        names = "iterator_train__collate_fn", "iterator_valid__collate_fn"
        net, rows = toys.net(**dict.fromkeys(names, stack_arrays)), X
    else:
        net, rows = toys.net(), data.DataLoader(Dataset(X, y), collate_fn=stack_arrays)
    assert_allclose(stack(net).fit(rows, y).predict_proba(rows), expected, atol=1e-5)


def halve(items):
    rows, labels = data.default_collate(items)
    return rows / 2, labels


PAIRS = data.TensorDataset(torch.tensor(X), torch.tensor(y))
DOUBLED = data.TensorDataset(torch.tensor(2 * X), torch.tensor(y))
DICTS = [
    {"X": row.astype(float), "label": label} for row, label in zip(X, y, strict=True)
]
LABELLED = {
    "shuffled": data.DataLoader(PAIRS, 7, shuffle=True, drop_last=True),
    "collated": data.DataLoader(DOUBLED, 7, collate_fn=halve),
    "dicts": data.DataLoader(DICTS, 7),
    "dataset of dicts": data.Subset(DICTS, range(len(y))),
}


@pytest.mark.parametrize("name", LABELLED)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_loaders_give_the_result_of_arrays(dense, name, is_frozen):
    model = stack(from_torch(dense) if is_frozen else toys.net(max_epochs=2))
    expected = model.fit(X, y).predict_proba(X)
    found = model.fit(LABELLED[name]).predict_proba(LABELLED[name])
    assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("items", [X, [(row,) for row in X], [{"X": row} for row in X]])
def test_datasets_without_labels(dense, items):
    rows, model = data.Subset(items, range(len(X))), stack(from_torch(dense))
    expected = model.fit(X, y).predict_proba(X)
    assert_allclose(model.fit(rows, y).predict_proba(rows), expected, atol=1e-6)
    with pytest.raises(ValueError, match="have no labels"):
        model.fit(rows)


def test_a_loader_over_some_rows(dense):
    net = from_torch(dense)
    loader = data.DataLoader(PAIRS, sampler=data.SubsetRandomSampler([9, 2, 5]))
    assert_allclose(net.predict_proba(loader), net.predict_proba(X[[2, 5, 9]]))
    with pytest.raises(ValueError, match="which rows are meant"):
        net.predict(data.DataLoader(PAIRS, sampler=[1, 2]))


def test_training_draws_new_augmentation_each_epoch():
    class Jittered(data.Dataset):
        n_loads = 0

        def __len__(self):
            return len(X)

        def __getitem__(self, row):
            Jittered.n_loads += 1
            return torch.tensor(X[row]) + 0.2 * torch.randn(4), NAMES[y[row]]

    net = toys.net(train_split=ValidSplit(5, stratified=True))
    model = stack(net).fit(Jittered())
    assert model.score(X, NAMES[y]) > 0.75
    assert Jittered.n_loads > 6 * 0.8 * len(X)
    assert "collate" not in str(model.estimator_.estimator_.get_params())


def blocks(*rates):
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Linear(4, 4), nn.Dropout(p)) for p in rates]
    return nn.Sequential(nn.Sequential(*layers), nn.Linear(4, 3))


def passes(module, **options):
    model = MCDropoutClassifier(
        from_torch(module), n_passes=4, random_state=0, **options
    )
    return model.fit(X).sample_proba(X[:20])


@pytest.mark.parametrize("layers", [["0.1"], "*.1.1", ["0.[1]"]])
def test_only_the_chosen_dropout_is_on(layers):
    assert_array_equal(
        passes(blocks(0.5, 0.3, 0.2), layers=layers), passes(blocks(0, 0.3, 0))
    )


def test_dropout_inside_a_fused_transformer_layer():
    layer = nn.TransformerEncoderLayer(2, 2, 8, 0.4, batch_first=True)
    module = nn.Sequential(nn.Unflatten(1, (2, 2)), layer, nn.Flatten())
    found = passes(module, layers=["1.dropout1"])
    layer.dropout.p = layer.dropout2.p = layer.self_attn.dropout = 0.0
    assert_allclose(found, passes(module), atol=1e-5)


def test_layers_that_cannot_be_had_are_refused():
    with pytest.raises(
        ValueError, match=r"'0.1', which matches no.*\['0.0.1', '0.2.1'\]"
    ):
        passes(blocks(0.5, 0, 0.2), layers=["0.0", "0.1"])
    gated = toys.Forward(lambda m, x: m.drop(x) if m.training else x, drop=nn.Dropout())
    with pytest.raises(ValueError, match="Name that layer instead"):
        passes(gated, layers=["drop"])


def test_listed_members_are_aligned_by_label(dense):
    labels = NAMES[y]
    members = [
        from_torch(dense, classes=NAMES),
        FrozenEstimator(LogisticRegression().fit(X[y > 0], labels[y > 0])),
        make_pipeline(StandardScaler(), toys.net()),
    ]
    model = DeepEnsembleClassifier(members).fit(X, labels)
    samples = pickle.loads(pickle.dumps(model)).sample_proba(X)
    assert_array_equal(model.classes_, ["a", "b", "c"])
    assert_allclose(samples[0], own_proba(dense)[:, [1, 2, 0]], atol=1e-6)
    assert_allclose(samples[1, :, :2], members[1].predict_proba(X), atol=1e-6)
    assert_allclose(samples[2], model.estimators_[2].predict_proba(X), atol=1e-6)
    with pytest.raises(ValueError, match="no class in common"):
        DeepEnsembleClassifier([members[0], from_torch(dense)]).fit(X)


def test_frozen_members_are_calibrated_on_all_rows_and_export(dense):
    members = [from_torch(dense), from_torch(blocks(0.2), classes=[2, 0, 1])]
    model = TemperatureCalibratedClassifier(DeepEnsembleClassifier(members))
    first, second = (
        model.set_params(cv=cv).fit(X, y).temperature_ for cv in (0.2, 0.5)
    )
    assert first == second
    found = export.to_module(model, X[:9])(torch.tensor(X))["probabilities"]
    assert_allclose(found, model.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize(
    ("reset", "kept"),
    [(["sec*"], [True, False]), ("none", [True, True]), ("all", [False] * 2)],
)
def test_reset(dense, reset, kept):
    net = toys.net(dense, lr=1e-6, max_epochs=1)
    model = DeepEnsembleClassifier(
        MCDropoutClassifier(net), n_estimators=2, reset=reset
    )
    module = model.fit(X, y).estimators_[1].estimator_.module_
    pairs = (module.first, dense.first), (module.second, dense.second)
    assert [torch.allclose(a.weight, b.weight, atol=1e-3) for a, b in pairs] == kept
    with pytest.raises(ValueError, match=r"reset has 'head'.*second"):
        model.set_params(reset=["head"]).fit(X, y)


def test_a_frozen_body_is_held_once():
    body = nn.Sequential(nn.Linear(4, 500), nn.Linear(500, 500)).requires_grad_(False)
    net = toys.net(nn.Sequential(body, nn.Linear(500, 3)), max_epochs=1, lr=1e-3)
    model = DeepEnsembleClassifier(net, n_estimators=3).fit(X, y)
    saved = pickle.dumps(model)
    assert len(saved) < 1.25 * 4 * 500 * 500
    for ensemble in (model, pickle.loads(saved)):
        addresses = {m.module_[0][1].weight.data_ptr() for m in ensemble.estimators_}
        assert len(addresses) == 1
        assert body[1].weight.data_ptr() not in addresses
        assert_array_equal(ensemble.predict_proba(X), model.predict_proba(X))


VALID = toys.blobs(90, seed=3)


@pytest.mark.parametrize("wrap", [lambda net: net, MCDropoutClassifier, make_pipeline])
@pytest.mark.parametrize("is_predefined", [False, True])
def test_calibrating_on_the_nets_own_validation_rows(wrap, is_predefined):
    rows = next(StratifiedKFold(3).split(X, y))[1]
    split, valid = ValidSplit(3, stratified=True), (X[rows], NAMES[y[rows]])
    if is_predefined:
        valid = VALID[0], NAMES[VALID[1]]
        split = predefined_split(Dataset(*valid))
    model = TemperatureCalibratedClassifier(wrap(toys.net(train_split=split)))
    model.set_params(cv="train_split").fit(X, NAMES[y])
    assert b"Witness" not in pickle.dumps(model)
    inner = model.estimator_
    reference = TemperatureCalibratedClassifier(FrozenEstimator(inner))
    if not hasattr(inner, "sample_proba"):  # a bare net has only numbered the labels
        valid = valid[0], np.searchsorted(model.classes_, valid[1])
    assert model.temperature_ == pytest.approx(reference.fit(*valid).temperature_, 1e-5)


@pytest.mark.parametrize(
    ("inner", "message"),
    [
        (toys.net(), "held out none"),
        (LogisticRegression(), "needs a skorch net"),
        (
            DeepEnsembleClassifier(
                [toys.net(train_split=ValidSplit(k)) for k in (3, 4)]
            ),
            "split differently",
        ),
    ],
)
def test_where_there_are_no_such_rows(inner, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TemperatureCalibratedClassifier(inner, cv="train_split").fit(X, y)


def sort_and_shift(items):
    rows, labels = data.default_collate(sorted(items, key=lambda item: item[0][0]))
    return rows, labels - 1


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_collate_function_that_sorts_rows_and_maps_labels(dense, is_frozen):
    rows = data.TensorDataset(torch.tensor(X), torch.tensor(y + 1))
    loader = data.DataLoader(rows, collate_fn=sort_and_shift)
    model = TemperatureCalibratedClassifier(
        from_torch(dense) if is_frozen else toys.net()
    )
    assert model.fit(loader).score(X, y) > 0.75
    assert_allclose(model.predict_proba(loader), model.predict_proba(X), atol=1e-5)
    if not is_frozen:
        with pytest.raises(ValueError, match="changes the order"):
            model.fit(loader, y[::-1])


def test_a_collate_function_that_sorts_arrays(dense):
    loader = data.DataLoader(X, collate_fn=lambda rows: np.array(sorted(rows, key=sum)))
    found = from_torch(dense).predict_proba(loader)
    assert_allclose(found, own_proba(dense), atol=1e-5)


def test_every_listed_member_checks_its_columns():
    frame = pd.DataFrame(X, columns=list("abcd"))
    by_name = make_pipeline(FunctionTransformer(lambda f: f[list("abcd")]), toys.net())
    model = DeepEnsembleClassifier([by_name, toys.net()]).fit(frame, y)
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame[list("dcba")])


def test_outputs_that_share_a_name_are_numbered(dense):
    module = nn.Sequential(dense)
    module.config = SimpleNamespace(
        id2label=dict(enumerate(["crane", "crane", "kite"]))
    )
    with pytest.warns(UserWarning, match="two outputs one name"):
        assert from_torch(module).score(X, y) > 0.75
