"""What Hugging Face models return, and the rows that they can take."""

import pickle
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from skuncertain import (
    LaplaceClassifier,
    MCDropoutClassifier,
    NoveltyAwareClassifier,
    export,
    from_torch,
    predict_frame,
)
from tests import toys
from tests._torch.standins import wrapped

pytestmark = [
    pytest.mark.pretrained,
    pytest.mark.filterwarnings("ignore:.*no better than chance"),
]
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
GPT2 = "distilbert/distilgpt2"
WORDS = {"superb": 1, "dull": 0, "not bad": 1, "awful": 0, "so-so": 1}
PAIRS = list(product(["film", "plot", "lead actor", "whole second half"], WORDS))
TEXTS = [f"The {thing} was {word}." for thing, word in PAIRS]
y = np.array([WORDS[word] for _, word in PAIRS])


def load(name, kind="AutoModelForSequenceClassification", **options):
    import transformers

    module = getattr(transformers, kind).from_pretrained(name, **options)
    return module, transformers.AutoTokenizer.from_pretrained(name)


def small_gpt2():
    from transformers import GPT2Config, GPT2ForSequenceClassification

    config = GPT2Config(n_embd=8, n_layer=1, n_head=2, initializer_range=0.3)
    return GPT2ForSequenceClassification(config).eval()


@torch.no_grad()
def each_alone(module, tokenizer, texts, select=lambda output: output.logits):
    outputs = [module(**tokenizer(text, return_tensors="pt")) for text in texts]
    return torch.cat(list(map(select, outputs)))


def test_a_multilabel_head():
    module, tokenizer = load(SST2, problem_type="multi_label_classification")
    proba = from_torch(module, preprocess=tokenizer).predict_proba(TEXTS[:3])
    assert_allclose(
        proba, each_alone(module, tokenizer, TEXTS[:3]).sigmoid(), atol=1e-5
    )
    net = from_torch(module, preprocess=tokenizer, select=lambda out: out.logits[:, 1])
    expected = each_alone(module, tokenizer, TEXTS[:3])[:, 1].sigmoid()
    assert_allclose(net.predict_proba(TEXTS[:3])[:, 1], expected, atol=1e-5)


@pytest.mark.parametrize("n_rows", [1, 2])
def test_a_tuple_that_starts_with_the_loss(n_rows):
    module, tokenizer = load(SST2)
    expected = each_alone(module, tokenizer, TEXTS[:n_rows]).softmax(1)
    module.forward = partial(module.forward, return_dict=False)
    X = {**tokenizer(TEXTS[:n_rows]), "labels": y[:n_rows]}
    assert_allclose(from_torch(module).predict_proba(X), expected, atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"padding": True}])
def test_a_tokenizer_that_returns_lists(options):
    module, tokenizer = load(SST2)
    net = from_torch(module, preprocess=partial(tokenizer, **options))
    expected = each_alone(module, tokenizer, TEXTS[:6]).softmax(1)
    assert_allclose(net.predict_proba(TEXTS[:6]), expected, atol=1e-5)
    with pytest.raises(ValueError, match="`preprocess`"):
        from_torch(module).predict(TEXTS)


@pytest.mark.parametrize("wrap", toys.WRAPPERS)
@pytest.mark.parametrize("is_text", [True, False])
def test_gpt2_without_a_pad_token(wrap, is_text):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    X = TEXTS if is_text else np.array([ids[-4:] for ids in tokenizer(TEXTS).input_ids])
    options = {"preprocess": tokenizer if is_text else None, "batch_size": 1}
    net, other = (from_torch(small_gpt2(), **options) for _ in range(2))
    model = wrapped(wrap, net, other).fit(X, y)
    frame = predict_frame(model, X).astype(float)
    assert_allclose(predict_frame(model, X[7:8]).astype(float), frame[7:8], atol=1e-4)


def answers(output, tokens):
    return output.logits[:, -1, tokens]


def test_the_answer_tokens_of_a_language_model():
    module, tokenizer = load(GPT2, "AutoModelForCausalLM")
    select = partial(answers, tokens=tokenizer(" bad good").input_ids)
    prompts = [f"{text} In a word, it was" for text in TEXTS]
    net = from_torch(module, preprocess=tokenizer, select=select)
    expected = each_alone(module, tokenizer, prompts[4:6], select).softmax(1)
    assert_allclose(net.predict_proba(prompts[4:6]), expected, atol=1e-4)

    sampler = MCDropoutClassifier(net, n_passes=3, layers=["*.h.5"], random_state=0)
    model = wrapped(NoveltyAwareClassifier, sampler).fit(prompts, y)
    frame = predict_frame(model, prompts[4:6]).astype(float)
    assert frame["uncertainty"].min() > 0
    again = predict_frame(pickle.loads(pickle.dumps(model)), prompts[5:6])
    assert_allclose(again.astype(float), frame[1:], atol=1e-3)
    with pytest.raises(ValueError, match="`select`"):
        LaplaceClassifier(net).fit(prompts)


def test_answer_tokens_are_exported():
    from transformers import BertConfig, BertForMaskedLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 30}
    config = BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    net = from_torch(BertForMaskedLM(config), select=partial(answers, tokens=[4, 9]))
    X = np.random.default_rng(0).integers(30, size=(20, 5))
    model = MCDropoutClassifier(net, n_passes=3).fit(X[:10])
    found = export.to_module(model, X[:10])(torch.tensor(X))["probabilities"]
    assert_allclose(found, model.predict_proba(X), atol=1e-5)
