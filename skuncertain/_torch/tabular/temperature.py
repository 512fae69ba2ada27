"""One temperature for an ensemble, though each row is new to only one member."""

import math

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.special import entr


def fit_members(logits: Tensor, target: Tensor, weights: Tensor) -> tuple[float, float]:
    """Return the temperature of least log loss for single members, and that loss."""
    shares = weights / weights.sum()
    # Rows that are all right would otherwise call for certainty (Platt, 1999).
    smoothing = 1 / (len(target) + 2)

    def loss(log_temperature: float) -> float:
        losses = torch.nn.functional.cross_entropy(
            logits * math.exp(-log_temperature),
            target,
            reduction="none",
            label_smoothing=smoothing,
        )
        return float(losses.double() @ shares)

    best = minimize_scalar(loss, bounds=(-2, 3), options={"xatol": 0.01})
    return math.exp(best.x), float(best.fun)


def sharpening(logits: Tensor, weights: Tensor) -> float:
    """Return the factor on calibrated members' logits that calibrates their mean.

    `logits` has shape (n_members, n_rows, n_classes). A calibrated model's entropy is
    its log loss. Averaging members that disagree raises the entropy, and lowers the
    loss by about the same ratio, which leaves the mean too unsure. So the factor brings
    the mean's entropy as far below the members' as it was above. That takes no labels.
    """
    weights = weights.to(logits)

    def entropy(proba: Tensor) -> float:
        return float((entr(proba).sum(dim=-1) @ weights).mean())

    def of_mean(factor: float) -> float:
        return entropy(torch.softmax(factor * logits, dim=2).mean(dim=0))

    of_members, before = entropy(logits.softmax(dim=2)), of_mean(1)
    best = minimize_scalar(
        lambda factor: (of_mean(factor) * before - of_members**2) ** 2,
        bounds=(1, 2),
        options={"xatol": 0.01},
    )
    return float(best.x)
