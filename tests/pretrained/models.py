"""Other libraries' real models, each in a skorch net with a few rows for it.

The libraries are imported late, since the default test run does not have them.
"""

from functools import partial

import numpy as np
import torch
from skorch import NeuralNetClassifier
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXTS = [
    "An odd film.",
    "It was long, but I did not mind all that much.",
    "Superb!",
    "A sad story.",
    "Neither good nor bad, I suppose.",
    "Dull.",
]
OPTIONS = {"criterion": nn.CrossEntropyLoss, "train_split": None, "verbose": 0}
TRAINING = {"optimizer": torch.optim.Adam, "lr": 0.01, "max_epochs": 8}


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *args, **kwargs):
        return self.model(*args, **kwargs).logits


class Ragged(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index], 0


def collate(items, pad):
    return pad([row for row, _ in items]), torch.zeros(len(items))


def ready(model, pad=None):
    options = {"iterator_valid__collate_fn": partial(collate, pad=pad)} if pad else {}
    return NeuralNetClassifier(Logits(model), **OPTIONS, **options).initialize()


def text_model(name, **config):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = AutoModelForSequenceClassification.from_pretrained(name, **config)
    return model, AutoTokenizer.from_pretrained(name)


def tokenize(tokenizer, texts):
    return dict(tokenizer(texts, padding=True, return_tensors="pt"))


def distilbert():
    """Strings, which the loader tokenizes and pads on the right."""
    model, tokenizer = text_model(SST2)
    return ready(model, partial(tokenize, tokenizer)), np.array(TEXTS, dtype=object)


def distilgpt2():
    """Padded on the left, which moves a row's positions and so changes its answer."""
    model, tokenizer = text_model("distilbert/distilgpt2", num_labels=2)
    model.config.pad_token_id = tokenizer.eos_token_id
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    nn.init.normal_(model.score.weight, std=0.005)  # or the softmax saturates

    def pad(rows):
        return dict(tokenizer.pad({"input_ids": rows}, return_tensors="pt"))

    return ready(model, pad), Ragged(
        list(map(torch.tensor, tokenizer(TEXTS).input_ids))
    )


def resnet(dropout=0.3):
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    if dropout:
        model.classifier.insert(1, nn.Dropout(dropout))
    colours = np.random.default_rng(0).normal(size=(6, 3, 2, 2))
    return ready(model), colours.repeat(32, axis=2).repeat(32, axis=3)


def wav2vec2():
    """Training mode skips layers, and masks spans that are longer than a short clip."""
    from transformers import AutoModelForAudioClassification

    name = "facebook/wav2vec2-base-960h"
    model = AutoModelForAudioClassification.from_pretrained(name, num_labels=3)
    nn.init.normal_(model.classifier.weight, std=0.5)
    nn.init.uniform_(model.wav2vec2.masked_spec_embed)  # the checkpoint lacks it
    # Padding stretches 2 frames to 12, as if the 6 rows were folded into time.
    clips = [torch.randn(length) for length in (800, 4000, 800, 800, 800, 800)]
    return ready(model, partial(pad_sequence, batch_first=True)), Ragged(clips)


def as_if_tuned(model):
    """A new adapter is zero, and would hide whether it is merged."""
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(weight, std=0.1)
    return model


def loralib_distilbert():
    import loralib

    model, tokenizer = text_model(SST2)
    for layer in model.distilbert.transformer.layer:
        adapted = loralib.Linear(768, 768, r=4, lora_alpha=8, lora_dropout=0.2)
        adapted.load_state_dict(layer.attention.v_lin.state_dict(), strict=False)
        layer.attention.v_lin = adapted
    return ready(as_if_tuned(model)), tokenize(tokenizer, TEXTS)


def peft_distilbert():
    from peft import LoraConfig, get_peft_model

    model, tokenizer = text_model(SST2)
    config = LoraConfig(
        task_type="SEQ_CLS", r=4, lora_dropout=0.2, target_modules=["q_lin", "v_lin"]
    )
    model = as_if_tuned(get_peft_model(model, config))
    return ready(model), tokenize(tokenizer, TEXTS)


def signals(*shape):
    """Return 120 rows of noise, which a wave is added to in one class of two."""
    rng, y = np.random.default_rng(0), np.arange(120) % 2
    wave = np.sin(np.arange(shape[-1])) * rng.normal(0.7, 0.5, (120, *[1] * len(shape)))
    X = rng.normal(size=(120, *shape)) + (wave.T * y).T
    return X.astype("float32"), y


def loralib_mlp(kind=NeuralNetClassifier, **options):
    """Its only dropout is inside the adapters, which evaluation mode merges away."""
    import loralib

    layer = partial(loralib.Linear, r=2, lora_alpha=2, lora_dropout=0.3)
    module = nn.Sequential(layer(16, 32), nn.ReLU(), layer(32, 2))
    return kind(module, batch_size=16, **OPTIONS, **TRAINING, **options), *signals(16)


def eeg(**options):
    from braindecode import EEGClassifier
    from braindecode.models import ShallowFBCSPNet

    net = EEGClassifier(
        ShallowFBCSPNet,
        module__final_conv_length="auto",
        module__n_filters_time=4,
        module__n_filters_spat=4,
        batch_size=16,
        **OPTIONS,
        **TRAINING,
    )
    return net.set_params(**options), *signals(3, 128)


def trained(build):
    net, X, y = build()
    return net.fit(X, y), X[:6]


def eeg_windows():
    """A Dataset whose items have a third part, which only the net's iterator drops."""
    from braindecode.datasets import create_from_X_y

    net, X, y = eeg()
    return net.fit(X, y), create_from_X_y(X[:6], y[:6], False, sfreq=100)


def eeg_epochs():
    """MNE's container, which only the net's `get_dataset` can read."""
    import mne

    net, X, y = eeg()
    return net.fit(X, y), mne.EpochsArray(X[:6] / 1e6, mne.create_info(3, 100, "eeg"))


def accelerated():
    from accelerate import Accelerator
    from skorch.hf import AccelerateMixin

    class Net(AccelerateMixin, NeuralNetClassifier):
        pass

    return loralib_mlp(Net, accelerator=Accelerator(cpu=True))


UNTRAINED = {"loralib_mlp": loralib_mlp, "eeg": eeg, "accelerated": accelerated}
TRAINED = {
    "distilbert": distilbert,
    "distilgpt2": distilgpt2,
    "resnet": resnet,
    "wav2vec2": wav2vec2,
    "loralib_distilbert": loralib_distilbert,
    "peft_distilbert": peft_distilbert,
    "eeg_windows": eeg_windows,
    "eeg_epochs": eeg_epochs,
    **{name: partial(trained, build) for name, build in UNTRAINED.items()},
}
