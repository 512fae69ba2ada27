"""Several dense nets that run as one, through batched matrix products."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from ..._typing import Array
from ..built_in_net import check_layers
from .cut_points import N_CUTS
from .layout import FAR, MIN_BINS, Layout, slopes, squash

ALL = slice(None)
# A cut point's indicator takes this value. Higher suits jumps, lower smooth effects.
_CUT_HEIGHT = 0.75
_GATE_SPEED = 5  # gates learn this many times as fast as the weights


class Columns(nn.Module):
    """Turns the encoded table into each member's features.

    Each number passes through two learned piecewise-linear curves, as in Gorishniy et
    al. (2022). Missing values, categories and each member's cut points (thresholds that
    a decision tree found) become indicators. `Layout` describes most of the buffers.
    """

    centre: Tensor
    scale: Tensor
    spread: Tensor
    lows: Tensor
    slopes: Tensor
    fills: Tensor
    gappy: Tensor
    level_columns: Tensor
    level_codes: Tensor
    step_columns: Tensor
    step_thresholds: Tensor
    owners: Tensor  # the column that each feature comes from, cut points excepted

    def __init__(self, layout: Layout, n_members: int) -> None:
        super().__init__()
        self.n_numbers = len(layout.centre)
        numbers = np.arange(self.n_numbers)
        # `centre`, `scale` and `spread` stay float64, which a timestamp needs.
        for name, values in {
            "centre": layout.centre,
            "scale": layout.scale,
            "spread": layout.spread,
            "lows": layout.edges[:, :-1].astype(np.float32),
            "slopes": slopes(layout.edges).astype(np.float32),
            "fills": layout.fills.astype(np.float32),
            "gappy": layout.gappy,
            "level_columns": layout.level_columns,
            "level_codes": layout.level_codes,
            "step_columns": layout.step_columns,
            "step_thresholds": layout.step_thresholds,
            "owners": np.r_[numbers, numbers, layout.gappy, layout.level_columns],
        }.items():
            self.register_buffer(name, torch.tensor(values, device="cpu"))
        # The first curve starts as a straight line, and the second at random.
        bends = torch.zeros(*layout.fills.shape, n_members, 2)
        bends[..., 1].normal_(std=0.3 * (MIN_BINS / bends.shape[1]) ** 0.5)
        self.bends = nn.Parameter(bends)
        self.gate_shifts = nn.Parameter(torch.zeros(n_members, layout.n_columns))

    @property
    def gates(self) -> Tensor:
        """A factor for each member and column. Training pushes useless ones to zero."""
        return 1 + _GATE_SPEED * self.gate_shifts

    def forward(self, X: Tensor, members: slice = ALL) -> Tensor:
        """Return features of shape (n_members, n_rows, width), before the gates."""
        X = X if X.dtype == self.centre.dtype else X.to(self.centre.dtype)
        scaled, is_nan = self._standardise(X, self.scale)
        line = squash(scaled)
        bins = ((line[..., None] - self.lows) * self.slopes).clamp(0, 1) - self.fills
        curves = torch.einsum("rcb,cbmk->kmrc", bins, self.bends[:, :, members])
        is_level = X[:, self.level_columns] == self.level_codes
        marks = torch.cat([is_nan[:, self.gappy], is_level], dim=1).to(line)
        marks = marks.expand(curves.shape[1], -1, -1)
        is_above = X[:, self.step_columns[members]] > self.step_thresholds[members]
        cuts = _CUT_HEIGHT * is_above.transpose(0, 1).to(line)
        return torch.cat([line + curves[0], curves[1], marks, cuts], dim=2)

    def unlearned(self, X: Tensor) -> Tensor:
        """Return features for novelty detection, in which extreme values stay extreme.

        They are the standardised numbers, and flags for missing values and rare
        categories.
        """
        scaled, is_nan = self._standardise(X, self.spread)
        is_rare = X[:, self.n_numbers :] < 0
        return torch.cat([scaled, is_nan.to(scaled), is_rare.to(scaled)], dim=1)

    def _standardise(self, X: Tensor, unit: Tensor) -> tuple[Tensor, Tensor]:
        numbers = X[:, : self.n_numbers]
        scaled = ((numbers - self.centre) / unit).masked_fill(numbers.isnan(), 0)
        return scaled.clamp(-FAR, FAR).to(self.lows.dtype), numbers.isnan()


class PackedLinear(nn.Module):
    """One linear layer for each member, initialised like `nn.Linear`."""

    def __init__(self, n_members: int, n_in: int, n_out: int) -> None:
        super().__init__()
        bound = n_in**-0.5
        weight, bias = (torch.empty(n_members, n, n_out) for n in (n_in, 1))
        self.weight = nn.Parameter(weight.uniform_(-bound, bound))
        self.bias = nn.Parameter(bias.uniform_(-bound, bound))

    def forward(self, X: Tensor, members: slice, gates: Tensor | None = None) -> Tensor:
        weight = self.weight if gates is None else self.weight * gates[..., None]
        return torch.baddbmm(self.bias[members], X, weight[members])


class Members(nn.Module):
    """Independent nets of two hidden layers, with one calibration for all."""

    slope: Tensor
    intercept: Tensor

    def __init__(
        self, layout: Layout, shares: Array, n_members: int, hidden: int, dropout: float
    ) -> None:
        super().__init__()
        check_layers([hidden], dropout)
        self.columns = Columns(layout, n_members)
        widths = len(self.columns.owners) + N_CUTS, hidden
        self.hidden = nn.ModuleList(PackedLinear(n_members, n, hidden) for n in widths)
        self.head = PackedLinear(n_members, hidden, len(shares))
        self.head.bias.data[:] = torch.tensor(shares, device="cpu").log().float()
        self.dropout = nn.Dropout(dropout)
        self.register_buffer("slope", torch.ones(()))
        self.register_buffer("intercept", torch.zeros(len(shares)))
        # Novelty detection and the Laplace approximation read the input of a net's last
        # linear layer. This fixed layer takes all members' features for that purpose,
        # along with the prediction, which it returns unchanged.
        width = n_members * hidden + len(layout.centre) + layout.n_columns + len(shares)
        self.readout = nn.Linear(width, len(shares), bias=False).requires_grad_(False)
        self.readout.weight.zero_()[:, -len(shares) :] = torch.eye(len(shares))

    def forward(self, X: Tensor, readout: bool = True) -> tuple[Tensor, Tensor]:
        """Return the log of the mean probabilities, and each member's logits."""
        hidden, logits = self.run(X)
        logits = (self.slope * logits + self.intercept).transpose(0, 1)
        log_mean = logits.log_softmax(dim=2).logsumexp(dim=1) - math.log(len(hidden))
        if not readout:  # training has no use for it
            return log_mean, logits
        features = [*hidden, self.columns.unlearned(X), log_mean]
        return self.readout(torch.cat(features, dim=1)), logits

    def run(self, X: Tensor, members: slice = ALL) -> tuple[Tensor, Tensor]:
        """Return some members' last hidden layer, and their uncalibrated logits."""
        gates = self.columns.gates[:, self.columns.owners]
        gates = nn.functional.pad(gates, (0, N_CUTS), value=1)
        first, second = self.hidden
        hidden = self._activate(first(self.columns(X, members), members, gates))
        hidden = self._activate(second(hidden, members))
        return hidden, self.head(hidden, members)

    def set_scaling(self, slope: float, intercept: Array | float) -> None:
        self.slope.fill_(slope)
        self.intercept.copy_(
            torch.as_tensor(intercept, device="cpu").to(self.intercept.dtype)
        )

    def _activate(self, values: Tensor) -> Tensor:
        # The members share a mask. One each would take longer than the layer itself.
        return values.relu() * self.dropout(torch.ones_like(values[0]))
