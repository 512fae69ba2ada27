"""The manual's recipes for pretrained models, on the real ones."""

import pytest
import torch
from numpy.testing import assert_allclose

from skuncertain import MatrixCalibratedClassifier, from_torch

from ..manual import run_recipe

pytestmark = pytest.mark.pretrained

REVIEWS = ["Superb.", "It was dull from start to end.", "Awful.", "I loved it, truly."]


@pytest.fixture(scope="module")
def names():
    return run_recipe("A language model as a classifier")


def test_the_language_model_recipe(names):
    superb, awful = names["proba"][:, 1]
    assert superb > 0.5 > awful

    text, tokenizer = names["texts"][0], names["tokenizer"]
    inputs = tokenizer(f"{text} In a word, it was", return_tensors="pt")
    with torch.no_grad():
        logits = names["language_model"](**inputs).logits[0, -1]
    expected = logits[tokenizer.convert_tokens_to_ids(["Ġbad", "Ġgood"])].softmax(0)
    assert_allclose(names["net"].predict_proba(names["texts"])[0], expected, atol=1e-4)


@pytest.mark.parametrize("side", ["left", "right"])
def test_only_padding_to_the_longest_of_a_batch_is_harmless(names, side):
    tokenizer, expected = names["tokenizer"], names["net"].predict_proba(REVIEWS)
    tokenizer.pad_token = tokenizer.eos_token

    def prompt(texts, padding=True, **options):
        texts = [f"{text} In a word, it was" for text in texts]
        return tokenizer(texts, padding=padding, padding_side=side, **options)

    def gap(X, preprocess=None):
        model, select = names["language_model"], names["answers"]
        net = from_torch(model, preprocess=preprocess, select=select)
        return abs(net.predict_proba(X) - expected).max()

    assert gap(REVIEWS, prompt) < 1e-4
    assert gap(REVIEWS, lambda x: prompt(x, "max_length", max_length=24)) > 0.05
    assert gap(prompt(REVIEWS, return_tensors="pt")) > 0.05


def test_the_encoder_decoder_recipe():
    names = run_recipe("An encoder-decoder as a classifier")
    net, labels = names["net"], ["good", "bad", "bad", "good"]
    assert net.predict(REVIEWS).tolist() == labels

    inputs = names["prompt"](REVIEWS[:1])
    del inputs["decoder_input_ids"]
    written = names["t5"].generate(
        **inputs, max_new_tokens=1, output_logits=True, return_dict_in_generate=True
    )
    expected = written.logits[0][0, [names["negative"], names["positive"]]].softmax(0)
    assert_allclose(net.predict_proba(REVIEWS)[0], expected, atol=1e-4)

    model = MatrixCalibratedClassifier(net, structure="intercept")
    model.fit([*REVIEWS, "Superb!"], [*labels, "bad"])  # one label is wrong
    assert 0.5 < model.predict_proba(REVIEWS)[0, 1] < net.predict_proba(REVIEWS)[0, 1]


def test_the_nli_recipe():
    names = run_recipe("An NLI model as a classifier")
    net, topics = names["net"], names["topics"]
    texts = [
        "The striker scored twice in the final.",
        "Fry the onions in butter, and then add the rice and a little salt.",
        "The senate passed the bill.",
    ]
    assert net.predict(texts).tolist() == topics

    def entailment(topic):
        pair = texts[2], f"This text is about {topic}."
        inputs = names["tokenizer"](*pair, return_tensors="pt")
        return names["nli"](**inputs).logits[0, 1].item()

    expected = torch.tensor([*map(entailment, net.classes_)]).softmax(0)
    assert_allclose(net.predict_proba(texts)[2], expected, atol=1e-4)

    model = MatrixCalibratedClassifier(net, structure="intercept")
    model.fit([*texts, "They won the match."], [*topics, "food"])  # one label is wrong
    assert model.predict(texts).tolist() == topics
