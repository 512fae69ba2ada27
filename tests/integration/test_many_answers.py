"""Multilabel nets, taggers and segmentation, through every wrapper."""

import pickle
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit, softmax
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from skorch import NeuralNet, NeuralNetClassifier
from torch import nn

import skuncertain as sku
from skuncertain import export, metrics, plot
from skuncertain.calibration import MatrixScaling, TemperatureScaling
from skuncertain.model_selection import cross_val_uncertainty, refit_best_calibrated
from tests import toys
from tests.export.checks import run_module, run_onnx

pytestmark = pytest.mark.filterwarnings(
    "ignore:false_alarm_rate", "ignore:The class .* has a mean probability"
)
rng = np.random.default_rng(0)
N = 160


class Tagger(nn.Module):
    """Each token sees the mean of those that the mask shows."""

    def __init__(self, classes_first=False):
        super().__init__()
        self.embed, self.drop, self.out = (
            nn.Embedding(9, 8),
            nn.Dropout(0.2),
            nn.Linear(8, 3),
        )
        self.classes_first = classes_first

    def forward(self, ids, attention_mask):
        words, seen = self.embed(ids), attention_mask[..., None].float()
        context = (words * seen).sum(1, keepdim=True) / seen.sum(1, keepdim=True).clamp(
            min=1
        )
        logits = self.out(self.drop(words + context))
        return logits.mT if self.classes_first else logits


def segmenter(n_classes=3):
    layers = nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Dropout2d(0.2)
    return nn.Sequential(*layers, nn.Conv2d(4, n_classes, 1))


TABLE = rng.normal(size=(N, 4)).astype("float32")
LABELS = (TABLE[:, :3] + rng.normal(0, 0.7, (N, 3)) > 0.3).astype(int)
MASK = (np.arange(7) < rng.integers(2, 8, (N, 1))).astype(int)
TOKENS = {"ids": rng.integers(1, 9, (N, 7)) * MASK, "attention_mask": MASK}
TAGS = np.where(MASK, (TOKENS["ids"] + (rng.random((N, 7)) < 0.1)) % 3, -100)
IMAGES = rng.normal(size=(N, 1, 5, 6)).astype("float32")
PIXELS = np.digitize(IMAGES[:, 0] + rng.normal(0, 0.3, (N, 5, 6)), [-0.5, 0.5])
PIXELS[:, 0, 0] = 255
BCE = {"criterion": nn.BCEWithLogitsLoss}
SPLIT = {k: v for k, v in toys.QUICK.items() if k != "train_split"}

# A net, X, y and the shape of the probabilities.
TASKS = {
    "multilabel": lambda: (
        NeuralNetClassifier(toys.Dense, **SPLIT, **BCE),
        TABLE,
        LABELS,
        (N, 3),
    ),
    "MLPNet": lambda: (
        sku.MLPNet(module__hidden=16, max_epochs=25, lr=0.03),
        TABLE,
        LABELS,
        (N, 3),
    ),
    "tokens": lambda: (
        toys.net(Tagger, module__classes_first=True),
        TOKENS,
        TAGS,
        (N, 7, 3),
    ),
    "pixels": lambda: (
        NeuralNet(
            segmenter(),
            nn.CrossEntropyLoss,
            criterion__ignore_index=255,
            **toys.QUICK | {"max_epochs": 12},
        ),
        IMAGES,
        PIXELS,
        (N, 5, 6, 3),
    ),
    "one logit a pixel": lambda: (
        toys.net(segmenter(1), **BCE),
        IMAGES,
        (IMAGES + rng.normal(0, 0.3, IMAGES.shape) > 0).astype(int)[:, 0],
        (N, 5, 6, 2),
    ),
}
ONE_ANSWER = [
    sku.LaplaceClassifier,
    sku.NeighborCalibratedClassifier,
    sku.PriorShiftClassifier,
]
WRAPPERS = [cls for cls in toys.WRAPPERS if cls not in ONE_ANSWER]


def wrap(cls, net):
    model = cls(net, random_state=0)
    return model.set_params(n_estimators=2) if hasattr(model, "n_estimators") else model


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("cls", WRAPPERS)
def test_every_wrapper_trains_and_predicts(cls, task):
    net, X, y, shape = TASKS[task]()
    model = pickle.loads(pickle.dumps(wrap(cls, net).fit(X, y)))
    proba, predicted = model.predict_proba(X), model.predict(X)
    assert (proba.shape, predicted.shape) == (shape, y.shape)
    assert_array_equal(predicted, proba > 0.5 if y is LABELS else proba.argmax(axis=-1))
    assert np.mean((predicted == y)[(y >= 0) & (y < 255)]) > 0.6
    each, seen = model.predict_uncertainty(X, reduce=None), y != -100
    assert each.shape == y.shape
    axes = tuple(range(1, y.ndim))
    assert_allclose(model.predict_uncertainty(X), each.mean(axes, where=seen))
    assert_allclose(sku.predict_uncertainty(model, X, reduce="max"), each.max(axes))
    if hasattr(model, "sample_proba"):
        assert_allclose(model.sample_proba(X).mean(axis=0), proba, atol=1e-6)
    flat = np.where(y == 255, -100, y)
    ece = metrics.expected_calibration_error(flat, proba)
    assert metrics.neg_ece_scorer(model, X, y) == pytest.approx(-ece)


def stack(net):
    model = sku.MatrixCalibratedClassifier(
        sku.MCDropoutClassifier(net, n_passes=4), structure="vector"
    )
    model = sku.NoveltyAwareClassifier(model, false_alarm_rate=0.2, cv=0.3)
    return sku.SelectiveClassifier(model, random_state=0)


def test_a_frozen_module_is_read_as_it_computes():
    module = Tagger().eval()
    logits = module(**{k: torch.tensor(v) for k, v in TOKENS.items()}).detach().numpy()
    net = sku.from_torch(module, classes=["O", "B", "I"])
    assert_allclose(net.predict_proba(TOKENS), softmax(logits, axis=-1), atol=1e-6)
    model = sku.TemperatureCalibratedClassifier(net)
    with pytest.warns(UserWarning, match="no better than chance"):
        model.fit(TOKENS, np.where(MASK, logits.argmin(axis=-1), -100))
    assert model.classes_.tolist() == net.classes_.tolist() == ["O", "B", "I"]
    assert_array_equal(model.predict(TOKENS), model.classes_[logits.argmax(axis=-1)])

    dense = toys.Dense().eval()
    expected = expit(dense(torch.tensor(TABLE)).detach().numpy())
    net = sku.from_torch(dense, task="multilabel", classes=["c", "a", "b"])
    assert_allclose(net.predict_proba(TABLE), expected, atol=1e-6)
    frame = sku.predict_frame(net, TABLE, measure="least_confidence")
    assert_allclose(frame[[f"probability_{c}" for c in "cab"]], expected, atol=1e-6)
    assert_array_equal(frame["prediction_a"], expected[:, 1] > 0.5)
    assert_allclose(
        frame["uncertainty"], np.minimum(expected, 1 - expected).mean(1), 1e-5
    )


@pytest.fixture(scope="module")
def tagger():
    torch.manual_seed(0)
    module = toys.net(Tagger, module__classes_first=True).fit(TOKENS, TAGS).module_
    module.classes_first = False
    return sku.from_torch(module)


def test_padding_changes_no_answer(tagger):
    def pad(values, fill):
        return np.pad(values, [(0, 0), (0, 4)], constant_values=fill)

    longer = {"ids": pad(TOKENS["ids"], 5), "attention_mask": pad(MASK, 0)}
    short, long = (
        stack(tagger).fit(TOKENS, TAGS),
        stack(tagger).fit(longer, pad(TAGS, 1)),
    )
    for model in (short, long):
        for measure in ("auto", "review", "novelty"):
            found = model.predict_uncertainty(longer, measure=measure)
            expected = short.predict_uncertainty(TOKENS, measure=measure)
            assert_allclose(found, expected, rtol=1e-3, atol=1e-5)
        assert_array_equal(model.accept(longer), short.accept(TOKENS))
    members = sku.DeepEnsembleClassifier([tagger, sku.MCDropoutClassifier(tagger)]).fit(
        TOKENS, TAGS
    )
    assert_allclose(
        members.predict_uncertainty(longer), members.predict_uncertainty(TOKENS), 1e-3
    )


def test_y_in_any_form(tagger):
    def fit(net, X, y):
        return sku.TemperatureCalibratedClassifier(net, random_state=0).fit(X, y)

    net = FrozenEstimator(sku.MLPNet(max_epochs=3).fit(TABLE, LABELS))
    frame = pd.DataFrame(LABELS, np.arange(N)[::-1], ["z", "x", "y"])
    forms = LABELS.tolist(), LABELS > 0, 1.0 * LABELS, sparse.csr_array(LABELS), frame
    models = [fit(net, TABLE, y) for y in (LABELS, *forms)]
    assert len({model.temperature_ for model in models}) == 1
    assert models[-1].classes_.tolist() == ["z", "x", "y"]
    words = [["abc"[tag] if tag >= 0 else -100 for tag in row] for row in TAGS]
    named = fit(tagger, TOKENS, words)
    assert named.temperature_ == fit(tagger, TOKENS, torch.tensor(TAGS)).temperature_
    assert set(named.predict(TOKENS).ravel()) == set("abc")


def test_searches_folds_and_plots():
    model = sku.TemperatureCalibratedClassifier(toys.net(**BCE), cv=2, random_state=0)
    rule = refit_best_calibrated()
    scoring = rule.scoring | {"aurc": metrics.neg_aurc_scorer}
    search = GridSearchCV(
        model,
        {"estimator__lr": [1e-4, 0.03]},
        scoring=scoring,
        refit=rule,
        cv=2,
        error_score="raise",
    )
    assert search.fit(TABLE, LABELS).best_params_ == {"estimator__lr": 0.03}
    assert cross_val_uncertainty(model, TABLE, LABELS, cv=2).shape == (N,)
    proba = search.predict_proba(TABLE)
    shown = plot.ReliabilityDisplay.from_estimator(search, TABLE, LABELS)
    assert shown.ece == pytest.approx(
        metrics.expected_calibration_error(LABELS.ravel(), proba.ravel())
    )
    curve = plot.RiskCoverageDisplay.from_estimator(search, TABLE, LABELS)
    assert curve.risk[-1] == pytest.approx(((proba > 0.5) != LABELS).any(axis=1).mean())


def test_a_bare_multilabel_net_is_measured_as_it_comes():
    net = toys.net(**BCE).fit(TABLE, LABELS.astype("float32"))
    proba, frame = net.predict_proba(TABLE), pd.DataFrame(LABELS, columns=list("cab"))
    assert proba.shape == (N, 2, 3)
    expected = metrics.expected_calibration_error(LABELS[:, 1], proba[:, 1, 1])
    assert metrics.expected_calibration_error(frame, proba, pos_label="a") == expected
    scorer = metrics.make_ece_scorer(pos_label="a")
    assert scorer(net, TABLE, frame) == pytest.approx(-expected, abs=1e-6)


def test_one_label_of_several_is_measured_alone():
    proba = expit(2 * TABLE[:, :3].astype(float))
    each = [
        metrics.expected_calibration_error(LABELS[:, j], proba[:, j]) for j in range(3)
    ]
    assert metrics.expected_calibration_error(LABELS, proba, pos_label=2) == each[2]
    classwise = metrics.expected_calibration_error(LABELS, proba, kind="classwise")
    assert classwise == pytest.approx(np.mean(each))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Many rows are unfamiliar")  # by chance, with so few
@pytest.mark.parametrize("task", ["multilabel", "pixels"])
def test_export_as_a_module(task):
    net, X, y, _ = TASKS[task]()
    check_export(
        model := stack(net).fit(X, y), run_module(export.to_module(model, X[:5]), X), X
    )


@pytest.mark.slow
def test_export_of_a_tagger(tagger, tmp_path):
    model = stack(tagger).fit(TOKENS, TAGS)
    export.to_onnx(model, {k: v[:5] for k, v in TOKENS.items()}, tmp_path / "file")
    check_export(model, run_onnx(tmp_path / "file", TOKENS), TOKENS)


def check_export(model, results, X):
    assert_allclose(results["probabilities"], model.predict_proba(X), atol=1e-5)
    assert_array_equal(results["prediction"], model.predict(X))
    assert_allclose(results["uncertainty"], model.predict_uncertainty(X), atol=1e-5)
    assert_array_equal(results["accepted"], model.accept(X))


ONE_HOT = np.eye(3, dtype=int)[LABELS.sum(axis=1) % 3]
SQUARE = {key: values[:, :3] for key, values in TOKENS.items()}
Temperature = sku.TemperatureCalibratedClassifier


@pytest.mark.parametrize(
    ("model", "X", "y", "message"),
    [
        (
            Temperature(toys.net()),
            TABLE,
            ONE_HOT,
            r"\(n, 3\), and y has shape \(1.., 3\).*argmax",
        ),
        (Temperature(sku.MLPNet()), TABLE, ONE_HOT, "is one-hot"),
        (Temperature(sku.from_torch(toys.Dense())), TABLE, LABELS, "task='multilabel'"),
        (
            Temperature(toys.net(**BCE)),
            TABLE,
            LABELS[:, :2],
            "a column for each output",
        ),
        (
            Temperature(sku.from_torch(Tagger())),
            TOKENS,
            TAGS[:, :5],
            r"\(n, 7, 3\), and y has shape \(160, 5\)",
        ),
        (
            Temperature(sku.from_torch(Tagger())),
            TOKENS,
            TAGS[:, 0],
            "pool them for one",
        ),
        (Temperature(sku.from_torch(Tagger())), SQUARE, TAGS[:, :3], "class_axis"),
        (Temperature(sku.from_torch(Tagger())), TOKENS, abs(TAGS), r"y holds \[100\]"),
        (
            Temperature(sku.from_torch(Tagger())),
            TOKENS,
            [[0, 1], [1]] * 80,
            r"y has shape \(160, 2\)",
        ),
        (Temperature(toys.net(**BCE)), TABLE, 2 * LABELS - 1, r"only \[0, 1\]"),
        (Temperature(toys.net(**BCE, classes=[0, 1])), TABLE, LABELS, "has 3 outputs"),
        (
            sku.MCDropoutClassifier(toys.net(**BCE), method="linear"),
            TABLE,
            LABELS,
            "linear",
        ),
        (Temperature(LogisticRegression()), TABLE, LABELS, "LogisticRegression takes"),
        (Temperature(toys.tabular_net()), TABLE, LABELS, "TabularNet takes"),
        (Temperature(toys.net(**BCE), by=0), TABLE, LABELS, "by takes only"),
        *((cls(toys.net(**BCE)), TABLE, LABELS, cls.__name__) for cls in ONE_ANSWER),
        (
            sku.LaplaceClassifier(sku.from_torch(segmenter(), class_axis=1)),
            IMAGES,
            None,
            "LaplaceClassifier takes",
        ),
        (
            sku.SelectiveClassifier(toys.net(**BCE), costs={(0, 1): 2}),
            TABLE,
            LABELS,
            "costs",
        ),
    ],
)
def test_refusals(model, X, y, message):
    with pytest.raises((TypeError, ValueError), match=message):
        model.fit(X, y)


def test_rows_without_a_label_prove_nothing(tagger):
    wrong = np.where(MASK, (TAGS + 1) % 3, -100)
    wrong[N // 8 :] = -100
    with pytest.warns(UserWarning, match="No threshold"):
        model = sku.SelectiveClassifier(tagger, max_error=0.5).fit(TOKENS, wrong)
    assert not model.accept(TOKENS).any()
    assert model.score(TOKENS, wrong) < 0.3
    hidden = TOKENS | {"attention_mask": 0 * MASK}
    assert not model.predict_uncertainty(hidden, reduce="max").any()


def test_names_keep_their_columns(tagger):
    words = np.where(MASK, np.array(list("abc"))[TAGS.clip(0)], None)
    inner = FrozenEstimator(Temperature(tagger).fit(TOKENS, words))
    without_a = np.where(TAGS > 0, words, None), np.where(TAGS > 0, TAGS, -100)
    assert len({Temperature(inner).fit(TOKENS, y).temperature_ for y in without_a}) == 1
    with pytest.raises(ValueError, match="Name all its outputs"):
        Temperature(tagger).fit(TOKENS, without_a[0])

    frame = pd.DataFrame(LABELS, columns=list("cab"))
    model = Temperature(toys.net(**BCE)).fit(TABLE, frame)
    for score in (metrics.neg_ece_scorer, metrics.neg_aurc_scorer, Temperature.score):
        assert score(model, TABLE, frame[list("abc")]) == score(model, TABLE, LABELS)


class Focal(nn.Module):
    def forward(self, logits, y):
        losses = nn.functional.binary_cross_entropy_with_logits(
            logits, y, reduction="none"
        )
        return (losses * (1 - (-losses).exp())).mean()


def test_a_loss_of_ones_own():
    class ClassesLast(nn.CrossEntropyLoss):
        def forward(self, logits, y):
            return super().forward(logits.mT, y)

    for kind in (NeuralNet, NeuralNetClassifier):
        model = Temperature(kind(toys.Dense, criterion=Focal, **SPLIT), output="logits")
        assert np.mean(model.fit(TABLE, LABELS).predict(TABLE) == LABELS) > 0.7
    one_hot = np.eye(3, dtype=int)[PIXELS % 3].transpose(0, 3, 1, 2)
    with pytest.raises(ValueError, match="softmax, or each have a sigmoid"):
        Temperature(toys.net(segmenter(), criterion=Focal), output="logits").fit(
            IMAGES, one_hot
        )
    with pytest.raises(ValueError, match="class_axis"):
        Temperature(toys.net(Tagger, criterion=ClassesLast)).fit(SQUARE, TAGS[:, :3])


def test_a_frozen_multilabel_net_with_a_loss_of_ones_own():
    net = NeuralNetClassifier(toys.Dense, criterion=Focal, **SPLIT)
    net = Temperature(net, output="logits").fit(TABLE, LABELS).estimator_
    with pytest.raises(ValueError, match="multilabel net also needs y"):
        sku.MCDropoutClassifier(FrozenEstimator(net)).fit(TABLE)

    def proba(estimator, y=None, **params):
        model = sku.MCDropoutClassifier(estimator, random_state=0, **params)
        assert np.mean(model.fit(TABLE, y).predict(TABLE) == LABELS) > 0.7
        return model.predict_proba(TABLE)

    given_y = proba(FrozenEstimator(net), LABELS, output="logits")
    of_logits = sku.from_torch(net.module_, task="multilabel")
    assert_allclose(given_y, proba(of_logits), atol=1e-6)
    ends_in_sigmoid = nn.Sequential(net.module_, nn.Sigmoid())
    of_proba = sku.from_torch(ends_in_sigmoid, task="multilabel", output="proba")
    assert_allclose(given_y, proba(of_proba), atol=1e-6)


def test_other_refusals(tagger):
    model = sku.MCDropoutClassifier(tagger).fit(TOKENS, TAGS)
    with pytest.raises(TypeError, match="predict_frame has no columns"):
        sku.predict_frame(model, TOKENS)
    with pytest.raises(TypeError, match="UncertaintyDisplay takes only"):
        plot.UncertaintyDisplay.from_estimator(model, TOKENS, TAGS)
    with pytest.raises(ValueError, match="multilabel model must be a skorch net"):
        sku.predict_uncertainty(
            OneVsRestClassifier(LogisticRegression()).fit(TABLE, LABELS), TABLE
        )
    with pytest.raises(ValueError, match="argmax"):
        metrics.expected_calibration_error(ONE_HOT, softmax(TABLE[:, :3], axis=1))
    with pytest.raises(ValueError, match="one-hot"):
        TemperatureScaling().fit(TABLE[:, :3], ONE_HOT)


def test_each_label_gets_its_slope_and_intercept():
    logits = rng.normal(0, 2, (20_000, 4))
    slopes, intercepts = np.array([0.5, 1, 2, 1]), np.array([1, -2, 0, -99])
    y = rng.random(logits.shape) < expit(slopes * logits + intercepts)
    scaling = MatrixScaling("vector").fit(logits, y)
    assert_allclose(scaling.coef_[:3], slopes[:3], rtol=0.06)
    assert_allclose(scaling.intercept_[:3], intercepts[:3], atol=0.08)
    expected = expit(scaling.coef_ * logits + scaling.intercept_)
    assert_allclose(scaling.predict_proba(logits), expected)
    assert 0 < expected[:, 3].mean() < 1e-3  # it has no positive row
    with pytest.raises(ValueError, match="For multilabel, structure must be"):
        MatrixScaling("intercept").fit(logits, y)


class Given(nn.Module):
    """A module whose rows are its logits."""

    def forward(self, logits, attention_mask=None):
        return logits


def test_wnut(load):
    dev, test = load("wnut17_dev"), load("wnut17_test")
    scaling = TemperatureScaling().fit(dev["logits"], dev["y"])
    assert scaling.temperature_ == pytest.approx(2.0629, abs=1e-4)
    X = {k: np.concatenate([dev[k], test[k]]) for k in ("logits", "attention_mask")}
    y, net = np.concatenate([dev["y"], test["y"]]), sku.from_torch(Given())
    model = Temperature(net).fit({k: dev[k] for k in X}, dev["y"])
    assert model.temperature_ == pytest.approx(2.0629, abs=1e-4)
    review = sku.SelectiveClassifier(
        FrozenEstimator(model), max_error=0.3, random_state=0
    )
    accepted = review.fit(X, y).accept(X)
    wrong = ((review.predict(X) != y) & (y != -100)).any(axis=1)
    assert accepted.mean() >= 0.35
    assert wrong[accepted].mean() <= 0.3


def clustered(n_rows, seed, shift=0.0):
    """Return logits and labels of 12 answers a row, which err together."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 3, (n_rows, 1)) + rng.normal(0, 0.5, (n_rows, 12))
    shared = rng.random((n_rows, 12)) < 0.8
    chance = np.where(shared, rng.random((n_rows, 1)), rng.random((n_rows, 12)))
    return logits.astype("float32"), (chance < expit(logits + shift)).astype(int)


@pytest.mark.slow
@pytest.mark.parametrize("shift", [0, 0.5])
def test_intervals_and_tests_count_rows(shift):
    logits, y = clustered(100_000, 0, shift)
    truth = metrics.debiased_calibration_error(y, expit(logits)) * (shift > 0)
    missed, flat_missed, rejected = [], [], []
    for seed in range(1, 101):
        logits, y = clustered(200, seed, shift)
        proba = expit(logits)
        low, high = metrics.calibration_error_interval(y, proba)
        missed.append(not low <= truth <= high)
        low, high = metrics.calibration_error_interval(y.ravel(), proba.ravel())
        flat_missed.append(not low <= truth <= high)
        test = metrics.calibration_test(y, proba, n_resamples=99, random_state=0)
        rejected.append(test.pvalue <= 0.05)
    assert np.mean(missed) <= 0.08 < np.mean(flat_missed)
    assert np.mean(rejected) > 0.3 if shift else np.mean(rejected) <= 0.09


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:No threshold")
@pytest.mark.parametrize(
    "promise",
    [
        {"max_error": 0.3},
        {"max_error": 0.1, "max_wrong_share": 0.25},
        {"max_miss": {3: 0.03}},
    ],
)
def test_promises_count_rows(promise):
    net, (X, y) = (
        sku.from_torch(Given(), task="multilabel", batch_size=10**4),
        clustered(10_000, 0),
    )
    is_wrong = ((X > 0) != y).mean(axis=1) > promise.get("max_wrong_share", 0)
    broken, shares = [], []
    for seed in range(1, 41):
        model = sku.SelectiveClassifier(net, random_state=0, **promise)
        shares.append((accepted := model.fit(*clustered(600, seed)).accept(X)).mean())
        if "max_miss" in promise:
            broken.append((accepted & (X[:, 3] < 0))[y[:, 3] == 1].mean() > 0.03)
        else:
            broken.append(
                is_wrong[accepted].sum() > promise["max_error"] * accepted.sum()
            )
    assert np.mean(broken) <= 0.175
    assert np.mean(shares) > 0.2


@pytest.mark.slow
def test_memory_does_not_grow_with_the_images(monkeypatch):
    monkeypatch.setattr("skuncertain._steps.answers.MAX_VALUES", 2**15)
    net, peaks = sku.from_torch(segmenter(20), batch_size=4), []
    for n_images in (10, 150, 600):  # the first fit imports much
        X = rng.normal(size=(n_images, 1, 32, 32)).astype("float32")
        y = rng.integers(20, size=(n_images, 32, 32))
        tracemalloc.start()
        with warnings.catch_warnings(action="ignore"):
            model = Temperature(sku.MCDropoutClassifier(net, n_passes=3)).fit(X, y)
        assert metrics.neg_ece_scorer(model, X, y) > -0.05
        assert model.predict_uncertainty(X).shape == (n_images,)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]
