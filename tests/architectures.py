"""Modules with each kind of dropout, from rows of (5 steps, 4 values) to 3 logits."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.toys import Forward


def flat(*layers):
    return nn.Sequential(nn.Flatten(), nn.Linear(20, 8), *layers, nn.Linear(8, 3))


def custom(function, **layers):
    """Let `function` map (n, 5, 4) to (n, 4), and add a linear head."""
    return nn.Sequential(Forward(function, **layers), nn.Linear(4, 3))


def padding(x):
    """Rows whose first value is positive have three steps."""
    return (x[:, :1, 0] > 0) & (torch.arange(5, device=x.device) >= 3)


def behind_a_flag(m, x):
    return (F.dropout(x, 0.4) if m.training else x).sum(1)


def hand_made(m, x):
    first = x * torch.bernoulli(torch.full_like(x, 0.6))
    second = x * (torch.rand_like(x) > 0.3)
    return (first + second * torch.empty_like(x).bernoulli_(0.8)).sum(1)


def in_place(m, x):
    h = x.sum(1)
    half = h[:, :2]
    h += m.drop(h)
    half.mul_(2)
    return F.dropout(h, 0.3, m.training, inplace=True) + m.drop(x).mean(1)


def changed_after_use(m, x):
    h = x.sum(1)
    dropped = m.drop(h)
    h.add_(1)
    return dropped * h


def filled_step_by_step(m, x):
    states = torch.zeros_like(x)
    for step in range(5):
        states[:, step] = m.drop(x[:, step] + states[:, step - 1]).tanh()
    return states.sum(1)


def folded_rows_first(m, x):
    return m.drop(x.reshape(-1, 4)).reshape(-1, 5, 4).sum(1)


def folded_time_first(m, x):
    return m.drop(x.transpose(0, 1).reshape(-1, 4)).reshape(5, -1, 4).sum(0)


def packed(m, x):
    lengths = (~padding(x)).sum(1).cpu()
    rows = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
    return 5 * m.rnn(rows)[1][-1]


def attention(m, x, **options):
    return m.attend(x, x, x, key_padding_mask=padding(x), **options)[0].sum(1)


def dot_product(m, x, **options):
    heads = x.unflatten(2, (2, 2)).transpose(1, 2)
    p = 0.4 if m.training else 0.0
    mixed = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=p, **options)
    return mixed.sum(2).flatten(1)


def masked_dot_product(m, x):
    return dot_product(m, x, attn_mask=~padding(x)[:, None, None], scale=0.3)


def encoder(batch_first):
    def run(m, x):
        steps = x if batch_first else x.transpose(0, 1)
        encoded = m.encode(steps, src_key_padding_mask=padding(x))
        return encoded[:, 0] if batch_first else encoded[0]

    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.3, batch_first=batch_first)
    return custom(
        run, encode=nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first)
    )


def with_dropout(function):
    return lambda: custom(function, drop=nn.Dropout(0.4))


def with_attention(function):
    return lambda: custom(
        function, attend=nn.MultiheadAttention(4, 2, 0.4, batch_first=True)
    )


ARCHITECTURES = {
    "dropout": lambda: flat(nn.Dropout(0.3), nn.Linear(8, 8), nn.ReLU(), nn.Dropout()),
    "batch norm": lambda: flat(nn.Dropout(0.3), nn.BatchNorm1d(8)),
    "alpha": lambda: flat(nn.SELU(), nn.AlphaDropout(0.3)),
    "channel 1d": lambda: custom(lambda m, x: m.drop(x).sum(1), drop=nn.Dropout1d()),
    "channel 2d": lambda: custom(
        lambda m, x: m.drop(x.unflatten(2, (2, 2))).sum(1).flatten(1),
        drop=nn.Dropout2d(),
    ),
    "channel 3d": lambda: custom(
        lambda m, x: m.drop(x.unflatten(2, (2, 1, 2))).sum(1).flatten(1),
        drop=nn.Dropout3d(),
    ),
    "channel alpha": lambda: custom(
        lambda m, x: m.drop(x).sum(1), drop=nn.FeatureAlphaDropout(0.3)
    ),
    "functional": lambda: custom(lambda m, x: F.dropout(x, 0.4, m.training).sum(1)),
    "behind a flag": lambda: custom(behind_a_flag),
    "one call off": with_dropout(
        lambda m, x: m.drop(x[:, 0]) + F.dropout(x, 0.9, training=False).sum(1)
    ),
    "hand-made": lambda: custom(hand_made),
    "in place first": lambda: nn.Sequential(nn.Dropout(inplace=True), flat()),
    "in place": with_dropout(in_place),
    "changed after use": with_dropout(changed_after_use),
    "filled step by step": with_dropout(filled_step_by_step),
    "used twice": with_dropout(lambda m, x: (m.drop(x) - m.drop(x)).sum(1)),
    "on weights": lambda: custom(
        lambda m, x: x.sum(1) @ F.dropout(m.dense.weight, 0.4, m.training),
        dense=nn.Linear(4, 4),
    ),
    "folded rows first": with_dropout(folded_rows_first),
    "folded time first": with_dropout(folded_time_first),
    "lstm": lambda: custom(
        lambda m, x: 5 * m.rnn(x)[0][:, -1],
        rnn=nn.LSTM(4, 2, 3, dropout=0.4, batch_first=True, bidirectional=True),
    ),
    "gru": lambda: custom(
        lambda m, x: 5 * m.rnn(x.transpose(0, 1))[1][-1],
        rnn=nn.GRU(4, 4, 2, dropout=0.4),
    ),
    "packed": lambda: custom(packed, rnn=nn.GRU(4, 4, 2, dropout=0.4)),
    "attention": with_attention(attention),
    "fused attention": with_attention(lambda m, x: attention(m, x, need_weights=False)),
    "causal dot product": lambda: custom(
        lambda m, x: dot_product(m, x, is_causal=True)
    ),
    "masked dot product": lambda: custom(masked_dot_product),
    "encoder, batch first": lambda: encoder(True),
    "encoder, sequence first": lambda: encoder(False),
}


def sequences(n_rows):
    """Rows that alternate between padded and full."""
    x = torch.randn(n_rows, 5, 4, generator=torch.Generator().manual_seed(1))
    x[:, 0, 0] = x[:, 0, 0].abs() * (-1) ** torch.arange(n_rows)
    return x
