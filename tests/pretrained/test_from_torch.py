"""The guide's two recipes, on the real models."""

from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.datasets import load_sample_images
from sklearn.frozen import FrozenEstimator
from torch.utils.data import DataLoader, TensorDataset

from skuncertain import (
    LaplaceClassifier,
    MCDropoutClassifier,
    NoveltyAwareClassifier,
    TemperatureCalibratedClassifier,
    from_torch,
    predict_frame,
)

pytestmark = pytest.mark.pretrained
SCREEN = {"false_alarm_rate": 0.1, "cv": 0.3, "random_state": 0}


def test_distilbert_from_raw_strings():
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    words = {"superb": 1, "fine": 1, "not bad": 1, "dull": 0, "awful": 0, "so-so": 1}
    things = ["film", "plot", "lead actor", "ending", "score", "whole second half"]
    pairs = list(product(things, words))
    texts = [f"The {thing} was {word}." for thing, word in pairs]
    labels = [["NEGATIVE", "POSITIVE"][words[word]] for _, word in pairs]

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenize = partial(tokenizer, padding=True, truncation=True, return_tensors="pt")
    module = AutoModelForSequenceClassification.from_pretrained(name)
    net = from_torch(module, preprocess=tokenize)
    sampler = MCDropoutClassifier(net, n_passes=4, layers=["*.layer.5", "dropout"])
    model = NoveltyAwareClassifier(TemperatureCalibratedClassifier(sampler), **SCREEN)
    new = ["The acting was awful.", "The music was superb.", "SELECT * FROM t; 42 42"]
    frame = predict_frame(model.fit(texts, labels), new)

    assert list(frame["prediction"][:2]) == ["NEGATIVE", "POSITIVE"]
    assert frame["uncertainty"].min() > 0
    assert frame["novelty"][2] > 2 * frame["novelty"][:2].max()
    assert_allclose(
        model.predict_proba(new[:1]), model.predict_proba(new)[:1], atol=1e-5
    )
    with torch.no_grad():
        expected = module(**tokenize(new)).logits.softmax(1)
    assert_allclose(net.predict_proba(new), expected, atol=1e-5)


def test_resnet_from_a_loader():
    from transformers import AutoModelForImageClassification

    flower = torch.tensor(load_sample_images().images[1]).permute(2, 0, 1) / 255
    corners = np.random.default_rng(0).integers([60, 180], [160, 280], (72, 2))
    crops = [flower[:, r : r + 192 : 3, c : c + 192 : 3] for r, c in corners]
    images = (torch.stack(crops) - 0.45) / 0.225

    module = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    net = from_torch(module, classes=range(1000))
    labels = torch.tensor(net.predict(images))  # model-labelled
    labels[::5] = labels.roll(1)[::5]
    train, valid = (
        DataLoader(TensorDataset(images[rows], labels[rows]), 8, shuffle=True)
        for rows in (slice(24), slice(24, 64))
    )
    laplace = LaplaceClassifier(net, n_passes=10, random_state=0)
    sampler = FrozenEstimator(laplace.fit(train))
    model = NoveltyAwareClassifier(TemperatureCalibratedClassifier(sampler), **SCREEN)
    new = torch.cat([images[64:], torch.randn(4, 3, 64, 64) * 3])
    frame = predict_frame(model.fit(valid), DataLoader(new, 5, shuffle=True))

    assert_allclose(frame.filter(like="probab"), model.predict_proba(new), atol=1e-5)
    assert frame["uncertainty"].min() > 0
    assert frame["novelty"][8:].min() > frame["novelty"][:8].max()
