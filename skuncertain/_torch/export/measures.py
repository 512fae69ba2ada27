"""The measures of `_arrays/measures.py`, and the distance that novelty is, in torch."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._typing import Array


def constant(values: Array | float) -> Tensor:
    """Return float64 values. ONNX would round a Python number to float32."""
    return torch.tensor(values, dtype=torch.float64)


def _entropy(proba: Tensor) -> Tensor:
    return -(proba * proba.masked_fill(proba == 0, 1).log()).sum(dim=-1)


def _is_top(proba: Tensor) -> Tensor:
    return torch.arange(proba.shape[1]) == proba.argmax(dim=1, keepdim=True)


def _least_confidence(proba: Tensor) -> Tensor:
    return proba.masked_fill(_is_top(proba), 0).sum(dim=1)


def _margin(proba: Tensor) -> Tensor:
    rest = proba.masked_fill(_is_top(proba), 0)
    return rest.sum(dim=1) + rest.amax(dim=1)


def _variance(samples: Tensor) -> Tensor:
    favoured = (samples * _is_top(samples.mean(dim=0))).sum(dim=2)
    return (favoured - favoured.mean(dim=0)).square().mean(dim=0)


def _expected_entropy(samples: Tensor) -> Tensor:
    return _entropy(samples).mean(dim=0)


def _mutual_information(samples: Tensor) -> Tensor:
    return (_entropy(samples.mean(dim=0)) - _expected_entropy(samples)).clamp(min=0)


OF_SAMPLES = {
    "variance": _variance,
    "mutual_information": _mutual_information,
    "expected_entropy": _expected_entropy,
}
OF_PROBA = {
    "entropy": _entropy,
    "least_confidence": _least_confidence,
    "margin": _margin,
}


def distance_from(
    *,
    length: float,
    mean: Array,
    directions: Array,
    variances: Array,
    rest_variance: float,
    points: Array,
    half_squares: Array,
    far: float,
    tiny: float,
) -> Callable[[Tensor], Tensor]:
    """Return `Reference.distance`, for a reference with these fields."""
    size, rest_spread = constant(length), constant(rest_variance)
    centre, axes, spreads = constant(mean), constant(directions), constant(variances)
    origin = centre @ axes
    known, halves = torch.tensor(points), torch.tensor(half_squares)

    def distance(features: Tensor) -> Tensor:
        features = features.masked_fill(features.isnan(), far).clamp(-far, far)
        norms = features.square().sum(dim=1, keepdim=True).sqrt().clamp(min=tiny)
        table = torch.cat([features, size / norms * features], dim=1)
        found = table @ axes - origin
        rest = (table - centre).square().sum(dim=1) - (found.square() * spreads).sum(1)
        found = found.clamp(-far, far)
        nearest = (found.float() @ known.T - halves).argmax(dim=1)
        squares = (found - known.index_select(0, nearest)).square().sum(dim=1)
        return (squares + rest.clamp(min=0) / rest_spread).sqrt()

    return distance
