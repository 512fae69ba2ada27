"""Awkward ways to hold data give the clean result, or the true cause."""

import enum

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from torch import nn

from skuncertain import (
    MCDropoutClassifier,
    MLPNet,
    NoveltyAwareClassifier,
    TemperatureCalibratedClassifier,
    metrics,
    predict_frame,
)
from skuncertain.calibration import TemperatureScaling
from skuncertain.model_selection import refit_best_calibrated
from tests import toys

X, y = toys.blobs()
FRAME = pd.DataFrame(X, columns=list("abcd"))
TOKENS = np.round(4 * np.abs(X)).astype(np.int64)


def sampler(net):
    return MCDropoutClassifier(net, n_passes=3, random_state=0)


@pytest.mark.parametrize("n_rows", [100, 240])
def test_mlp_centres_timestamps_before_it_rounds_them(n_rows):
    rows, net = X[:n_rows].astype(float), MLPNet(max_epochs=5)
    expected = sampler(net).fit(rows, y[:n_rows]).predict_proba(rows)
    rows += [1.7e9, 0, 0, 0]
    found = sampler(net).fit(rows, y[:n_rows]).predict_proba(rows)
    assert_allclose(found, expected, atol=1e-4)


def test_timestamps_that_another_net_would_round_are_refused():
    with pytest.raises(ValueError, match=r"Columns \[1\].*StandardScaler"):
        sampler(toys.net(lr=0, max_epochs=1)).fit(X + np.array([0, 1.7e9, 0, 0]), y)


@pytest.mark.parametrize("hold", [pd.DataFrame, pl.from_pandas])
def test_reordered_columns_are_refused_wherever_a_frame_arrives(hold):
    pipeline = make_pipeline(FunctionTransformer(np.array), toys.net())
    frame, reordered = hold(FRAME), hold(FRAME[list("dcba")])
    with pytest.raises(ValueError, match="same order"):
        sampler(pipeline).fit(frame, y).predict(reordered)
    pipeline.fit(frame, y)
    with pytest.raises(ValueError, match="same order"):
        predict_frame(pipeline, reordered)
    with pytest.raises(ValueError, match="same order"):
        sampler(FrozenEstimator(pipeline)).fit(reordered)


@pytest.mark.parametrize(
    "model", [MLPNet(max_epochs=1), toys.tabular_net(), sampler(toys.net())]
)
def test_the_order_of_names_that_scikit_learn_ignores_is_checked(model):
    numbered = pd.DataFrame(X, columns=[3, 1, 4, 2])
    model = sklearn.clone(model).fit(numbered, y)
    assert_allclose(model.predict_proba(numbered), model.predict_proba(X), atol=1e-6)
    with pytest.raises(ValueError, match="same order"):
        model.predict_proba(numbered[[1, 2, 3, 4]])


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_module_that_centres_large_values_gets_them_in_full(is_frozen):
    def build():
        centre = toys.Forward(lambda m, x: (x - 1.7e9).float())
        return nn.Sequential(centre, toys.Dense())

    rows, net = X.astype(float) + 1.7e9, toys.net(build)
    torch.manual_seed(0)
    expected = net.fit(rows, y).predict_proba(rows)
    model = NoveltyAwareClassifier(FrozenEstimator(net), false_alarm_rate=0.1)
    if is_frozen:
        assert_allclose(model.fit(rows).predict_proba(rows), expected, atol=1e-6)
    else:
        assert sampler(net).fit(rows, y).score(rows, y) > 0.75


@pytest.mark.parametrize(
    "picker",
    [
        FunctionTransformer(lambda frame: frame[list("abcd")]),
        make_column_transformer(("passthrough", list("abcd"))),
    ],
)
def test_a_pipeline_that_picks_by_name_takes_any_order(picker):
    model = sampler(make_pipeline(picker, toys.net())).fit(FRAME, y)
    found = model.predict_proba(FRAME[list("dcba")].assign(e=1))
    assert_array_equal(found, model.predict_proba(FRAME))


@pytest.mark.parametrize("net", [toys.net(), MLPNet(max_epochs=2)])
def test_reversed_rows(net):
    model = sampler(net).fit(X[::-1], y[::-1])
    assert_allclose(model.predict_proba(X[::-1]), model.predict_proba(X)[::-1], 0, 1e-6)
    assert model.predict(X[::-1][:1]) == model.predict(X[-1:])


def embedding():
    return nn.Sequential(nn.EmbeddingBag(40, 4), toys.Dense())


@pytest.mark.parametrize(
    "dtype", ["Int64", "UInt8", "uint32", "category", object, float, "Float32"]
)
def test_token_ids_in_any_numeric_column(dtype):
    net, frame = toys.net(embedding, max_epochs=1), pd.DataFrame(TOKENS).astype(dtype)
    expected = sampler(net).fit(TOKENS, y).predict_proba(TOKENS)
    assert_array_equal(sampler(net).fit(frame, y).predict_proba(frame), expected)


def test_token_ids_with_a_gap_are_refused():
    model = sampler(toys.net(embedding, max_epochs=1)).fit(TOKENS, y)
    frame = pd.DataFrame(TOKENS).astype("Int64")
    frame.iloc[100, 0] = pd.NA
    with pytest.raises(ValueError, match="whole numbers"):
        model.predict(frame)


@pytest.mark.parametrize(
    "model",
    [
        sampler(toys.net()),
        MLPNet(max_epochs=1),
        TemperatureCalibratedClassifier(LogisticRegression()),
        TemperatureScaling(),
    ],
)
@pytest.mark.filterwarnings("ignore:The module has 3 outputs")
def test_masked_values_are_missing(model):
    rows = X[:, :3] if isinstance(model, TemperatureScaling) else X
    for labels in (y, y.astype(str)):
        with pytest.raises(ValueError, match=r"NaN|missing"):
            model.fit(rows, np.ma.masked_array(labels, y == 2))
    model.fit(np.ma.masked_array(rows), np.ma.masked_array(y))
    with pytest.raises(ValueError, match="NaN"):
        model.predict(np.ma.masked_greater(rows, 3))


def test_masked_probabilities_are_missing():
    with pytest.raises(ValueError, match="NaN"):
        metrics.expected_calibration_error([0, 1], np.ma.masked_less([0.1, 0.9], 0.5))


@pytest.mark.parametrize(
    ("labels", "kind"),
    [
        (pd.cut(X[:, 0], 3), "Interval"),
        (np.array(list(enum.Enum("Colour", "red green blue")))[y], "Colour"),
    ],
)
def test_other_objects_as_labels_get_the_true_cause(labels, kind):
    with pytest.raises(ValueError, match=rf"holds {kind} objects.*str\(label\)"):
        sampler(toys.net()).fit(X, labels)
    assert len(sampler(toys.net()).fit(X, [str(v) for v in labels]).classes_) == 3


@pytest.mark.parametrize("dispatch", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_tensors_into_scalings_and_metrics(dtype, dispatch, monkeypatch):
    if dispatch:
        pytest.importorskip("scipy", minversion="1.14")
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")
    logits = torch.tensor(X[:, :3], dtype=dtype, requires_grad=True)
    labels, weights = torch.tensor(y), torch.ones(len(y), dtype=dtype)
    plain = logits.detach().float().numpy()
    expected = TemperatureScaling().fit(plain, y).predict_proba(plain)
    with sklearn.config_context(array_api_dispatch=dispatch):
        found = TemperatureScaling().fit(logits, labels, weights).predict_proba(logits)
        error = metrics.expected_calibration_error(labels, logits.softmax(1))
        for net in (toys.net(max_epochs=1), MLPNet(max_epochs=1)):
            assert sampler(net).fit(logits[:, [0, 1, 2, 2]], labels).n_features_in_ == 4
    assert_allclose(found, expected)
    assert 0 < error < 0.2


def test_weights_without_labels():
    model = sampler(toys.frozen(toys.Dense())).fit(X, sample_weight=np.ones(len(X)))
    assert_array_equal(model.classes_, [0, 1, 2])


def test_a_search_with_the_refit_rule_has_a_score():
    rule = refit_best_calibrated()
    search = GridSearchCV(LogisticRegression(), {}, scoring=rule.scoring, refit=rule)
    expected = sklearn.metrics.log_loss(y, search.fit(X, y).predict_proba(X))
    assert search.score(X, y) == pytest.approx(-expected)


def test_setting_the_default_nets_parameters():
    with pytest.raises(ValueError, match=r"MCDropoutClassifier\(MLPNet\(\)\)"):
        MCDropoutClassifier().set_params(estimator__lr=0.1)
    model = MCDropoutClassifier().set_params(estimator=MLPNet(), estimator__lr=0.1)
    assert model.estimator.lr == 0.1
