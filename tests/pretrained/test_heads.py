"""Each kind of head that transformers has is read as its own loss reads it."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.utils.data import DataLoader

import skuncertain as sku
from skuncertain import TemperatureCalibratedClassifier as Temperature
from skuncertain import export
from skuncertain.metrics._scorers import neg_log_loss_scorer
from tests.pretrained.heads import build, own_loss, rows_for
from tests.pretrained.models import Logits

pytestmark = [
    pytest.mark.pretrained,
    pytest.mark.filterwarnings("ignore::skuncertain.exceptions.AssumptionWarning"),
    pytest.mark.filterwarnings("ignore::skuncertain.exceptions.SampleSizeWarning"),
]
AROUND = [
    lambda model: model,
    Logits,
    nn.DataParallel,
    lambda model: torch.compile(nn.DataParallel(model), backend="eager"),
]
HEADS = [
    ("SEQUENCE_CLASSIFICATION", "bert", {}),
    ("SEQUENCE_CLASSIFICATION", "llama", {}),
    ("SEQUENCE_CLASSIFICATION", "bart", {}),
    ("TOKEN_CLASSIFICATION", "roberta", {"problem_type": "multi_label_classification"}),
    ("TOKEN_CLASSIFICATION", "gpt2", {}),
    ("MULTIPLE_CHOICE", "bert", {"id2label": dict(enumerate("abcde"))}),
    ("NEXT_SENTENCE_PREDICTION", "bert", {}),
    ("IMAGE_CLASSIFICATION", "vit", {"image_size": 32}),
    ("VIDEO_CLASSIFICATION", "videomae", {"image_size": 32, "num_frames": 4}),
    ("AUDIO_CLASSIFICATION", "wav2vec2", {}),
    ("AUDIO_FRAME_CLASSIFICATION", "wavlm", {}),
    ("SEMANTIC_SEGMENTATION", "segformer", {"shrinks": False}),
    ("SEMANTIC_SEGMENTATION", "mobilenet_v2", {"image_size": 64}),
    ("TIME_SERIES_CLASSIFICATION", "patchtst", {"num_targets": 5}),
]


@pytest.mark.parametrize(("kind", "family", "settings"), HEADS)
def test_the_log_loss_is_the_models_own(kind, family, settings):
    model = build(kind, family, **settings)
    X, y = rows_for(kind, model.config)
    nets = [sku.from_torch(around(model)) for around in AROUND]
    if "TIME" in kind:  # its output has another name
        nets = [sku.from_torch(model, select=lambda out: out.prediction_logits)]
    expected = own_loss(model, kind, X, y)
    for net in nets:
        assert -neg_log_loss_scorer(net, X, y) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("around", AROUND)
def test_a_multilabel_model_has_sigmoids_through_any_module(around):
    kind = "SEQUENCE_CLASSIFICATION"
    model = build(kind, "bert", problem_type="multi_label_classification")
    X, _ = rows_for(kind, model.config)
    expected = model(**X).logits.sigmoid().detach()
    assert_allclose(sku.from_torch(around(model)).predict_proba(X), expected, atol=1e-6)


def test_a_new_head_or_a_new_order_is_not_read_from_the_configuration():
    class Transposed(Logits):
        def forward(self, **inputs):
            return super().forward(**inputs).mT

    model = build(
        "SEQUENCE_CLASSIFICATION", "bert", problem_type="multi_label_classification"
    )
    X, _ = rows_for("SEQUENCE_CLASSIFICATION", model.config)
    headed = Logits(model)
    headed.head = nn.Linear(5, 3)
    assert_allclose(sku.from_torch(headed).predict_proba(X).sum(axis=1), 1)
    with pytest.raises(ValueError, match="axis 1 or on the last"):
        sku.from_torch(Transposed(build("TOKEN_CLASSIFICATION", "bert"))).predict(X)


@pytest.mark.parametrize("void", [0, 255])
def test_a_segformer(void):
    kind = "SEMANTIC_SEGMENTATION"
    model = build(kind, "segformer", shrinks=False, semantic_loss_ignore_index=void)
    model.decode_head.classifier.weight.data *= 3000
    X, _ = rows_for(kind, model.config)
    small = model(**X).logits.detach()
    logits = nn.functional.interpolate(small, (64, 64), mode="bilinear").numpy()
    rng = np.random.default_rng(0)
    y = rng.gumbel(logits / 2).argmax(axis=1).astype(np.uint8)
    y[:, :20] = void
    expected = sku.calibration.TemperatureScaling().fit(
        np.moveaxis(logits, 1, -1), np.where(y == void, np.int16(-100), y)
    )
    found = Temperature(sku.from_torch(model)).fit(X, y)
    assert found.calibrator_.temperature_ == pytest.approx(expected.temperature_, 1e-4)
    coarse = Temperature(sku.from_torch(model)).fit(X, small.argmax(1))
    assert coarse.predict(X).shape == (6, 16, 16)
    sampler = sku.MCDropoutClassifier(sku.from_torch(model), n_passes=3).fit(X)
    assert sampler.predict_uncertainty(X, reduce=None).shape == y.shape
    exported = export.to_module(found, X)(**X)["probabilities"]
    assert_allclose(exported, found.predict_proba(X), atol=1e-4)


def test_padded_audio_frames_do_not_count():
    model = build("AUDIO_FRAME_CLASSIFICATION", "wav2vec2")
    mask = torch.arange(4000) < torch.tensor([[4000], [2100]])
    X = {"input_values": torch.randn(2, 4000) * mask, "attention_mask": mask.long()}
    each = sku.predict_uncertainty(sku.from_torch(model), X, reduce=None)
    assert (each > 0).sum(axis=1).tolist() == [12, 6]


@pytest.mark.parametrize(
    "wrap", [Temperature, sku.MCDropoutClassifier, sku.NoveltyAwareClassifier]
)
def test_offloaded_weights(wrap, tmp_path):
    from accelerate import cpu_offload, disk_offload

    kind, cpu = "SEQUENCE_CLASSIFICATION", torch.device("cpu")
    X, y = {"input_ids": torch.randint(3, 90, (40, 5))}, torch.arange(40) % 5
    models = [
        build(kind, "bert"),
        cpu_offload(build(kind, "bert"), cpu),
        disk_offload(build(kind, "bert"), tmp_path, cpu),
    ]
    expected, *found = (
        wrap(sku.from_torch(m), random_state=0).fit(X, y).predict_uncertainty(X)
        for m in models
    )
    assert_allclose(found, [expected] * 2, rtol=1e-3)
    assert next(models[1].parameters()).is_meta


def test_a_real_tagger_with_its_collator():
    import transformers

    name = "dslim/bert-base-NER"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForTokenClassification.from_pretrained(name).eval()
    texts = [
        "Ada lives in Leeds.",
        "Hello",
        "The Bank of England hired Tom from Oslo.",
    ] * 2
    items = [dict(tokenizer(text + " ." * i)) for i, text in enumerate(texts)]
    for item in items:
        item["labels"] = [-100, *(i % 2 for i in item["input_ids"][1:-1]), -100]
    collate = transformers.DataCollatorForTokenClassification(tokenizer)
    loader = DataLoader(items, batch_size=2, collate_fn=collate)
    padded = collate([dict(item) for item in items])
    y = padded.pop("labels")
    found = Temperature(sku.from_torch(model)).fit(loader)
    expected = Temperature(sku.from_torch(model)).fit(padded, y)
    assert found.calibrator_.temperature_ == pytest.approx(
        expected.calibrator_.temperature_, 1e-3
    )
    assert_allclose(
        found.predict_uncertainty(loader), expected.predict_uncertainty(padded), 1e-3
    )
    net = sku.from_torch(
        model, preprocess=lambda rows: tokenizer(rows, padding=True), batch_size=2
    )
    assert net.predict(texts)[0, 1] == "B-PER"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("masks", ["channel", "one-hot", "overlapping"])
def test_a_monai_net_with_its_loss_and_its_dicts(masks):
    from monai.data import Dataset
    from monai.losses import DiceCELoss, DiceLoss
    from monai.networks.nets import UNet
    from monai.transforms import EnsureTyped
    from skorch import NeuralNet

    images = np.random.default_rng(0).normal(size=(60, 1, 16, 16)).astype("float32")
    classes = np.digitize(images, [-0.5, 0.5])
    y, loss = {
        "channel": (classes, DiceCELoss(to_onehot_y=True, softmax=True)),
        "one-hot": (
            np.hstack([classes == c for c in range(3)]),
            DiceLoss(softmax=True),
        ),
        "overlapping": (
            np.hstack([images > t for t in (-0.5, 0, 0.5)]),
            DiceLoss(sigmoid=True),
        ),
    }[masks]
    items = [
        {"image": x, "label": mask.astype("float32")}
        for x, mask in zip(images, y, strict=True)
    ]
    rows = Dataset(items, EnsureTyped(["image", "label"]))
    module = UNet(
        2, 1, 3, channels=(16, 32), strides=(2,), num_res_units=1, dropout=0.05
    )
    options = {"optimizer": torch.optim.Adam, "lr": 0.02, "batch_size": 8, "verbose": 0}
    net = NeuralNet(module, criterion=loss, **options)
    sampler = sku.MCDropoutClassifier(net, n_passes=4)
    model = sku.MatrixCalibratedClassifier(sampler, random_state=0).fit(rows)
    assert model.score(rows, y) > 0.8
    assert model.predict_uncertainty(rows).shape == (60,)
    frozen = Temperature(
        sku.from_torch(
            model.estimator_.estimator_.module_,
            task="multilabel" if masks == "overlapping" else "auto",
        )
    ).fit(rows)
    assert frozen.score(rows, y) > 0.8


@pytest.mark.parametrize("extra", ["config", "shared config", "ema"])
def test_a_module_with_more_attributes_does_not_hide_the_model(extra):
    kind, settings = (
        "SEQUENCE_CLASSIFICATION",
        {"problem_type": "multi_label_classification"},
    )
    module = Logits(model := build(kind, "bert", **settings))
    values = {
        "config": {"lr": 1},
        "shared config": model.config,
        "ema": build(kind, "bert", **settings),
    }
    setattr(module, extra.split()[-1], values[extra])
    X, _ = rows_for(kind, model.config)
    expected = model(**X).logits.sigmoid().detach()
    assert_allclose(sku.from_torch(module).predict_proba(X), expected, atol=1e-6)
