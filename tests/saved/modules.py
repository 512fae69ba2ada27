"""Modules that the saved models name. Their paths and their arithmetic are fixed."""

from skorch.callbacks import Callback
from torch import nn
from torch.nn import functional as F


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 3, 2, dropout=0.3, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(6, 4, 2, dropout=0.3)
        self.head = nn.Linear(4, 3)

    def forward(self, X):
        steps = self.lstm(X.unflatten(1, (2, 2)))[0]
        return self.head(self.gru(steps.transpose(0, 1))[1][-1])


class Attentive(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(1, 4)
        self.attend = nn.MultiheadAttention(4, 2, 0.3, batch_first=True)
        layer = nn.TransformerEncoderLayer(4, 2, 6, 0.2, batch_first=True)
        self.encode = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(4, 3)

    def forward(self, X):
        steps, padding = self.embed(X[..., None]), (X > 1).cumsum(1) > 1
        steps = steps + self.attend(steps, steps, steps)[0]
        return self.head(self.encode(steps, src_key_padding_mask=padding)[:, 0])


class Channels(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolve = nn.Sequential(
            nn.Conv2d(1, 6, 2, padding=1), nn.BatchNorm2d(6), nn.Dropout2d(0.3)
        )
        self.head = nn.Sequential(nn.SELU(), nn.AlphaDropout(0.1), nn.Linear(54, 3))

    def forward(self, X):
        return self.head(self.convolve(X.reshape(-1, 1, 2, 2)).flatten(1))


class Binary(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 1)

    def forward(self, X):
        hidden = F.dropout(self.first(X).relu(), 0.3, self.training)
        if self.training:
            hidden = hidden * hidden.new_empty(hidden.shape).bernoulli_(0.9) / 0.9
        return self.last(hidden)


class KeepsRows(Callback):
    def on_train_begin(self, net, X=None, **kwargs):
        self.rows_ = X


def halve(rows):
    return rows / 2


def is_positive(rows):
    return rows[:, 0] > 0
