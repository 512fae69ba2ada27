"""Noticing probabilities that favour a class throughout."""

import numpy as np

from .._typing import Array
from .validation import check_weights, count_effective_rows


def describe_bias(
    proba: Array, true: Array, weights: Array | None, labels: Array
) -> str | None:
    """Name a class whose mean probability is clearly not its share, if there is one.

    Clearly means by five standard errors, and by 0.05 or, for a rarer class, twofold.
    """
    weights = check_weights(weights, len(true))
    shares = weights / weights.sum()
    seen = np.bincount(true, shares, proba.shape[1])
    # Rows that lack a class say nothing of its share.
    proba = (proba + 1e-300) * (seen > 0)
    proba /= proba.sum(axis=1, keepdims=True)
    stated = shares @ proba
    gap = stated - seen
    # The wider of what the model states and what was seen, so few rows prove nothing.
    variance = (
        shares @ proba**2
        + seen
        - 2
        * np.bincount(true, shares * proba[np.arange(len(true)), true], proba.shape[1])
    )
    variance = np.maximum(variance, stated - shares @ proba**2)
    is_certain = gap**2 * count_effective_rows(weights) > 25 * variance
    is_large = np.abs(gap) > np.clip(np.minimum(stated, seen), 0.01, 0.05)
    if not (is_biased := is_certain & is_large).any():
        return None
    worst = np.where(is_biased, gap, -np.inf).argmax()
    return (
        f"The class {labels.tolist()[worst]!r} has a mean probability of "
        f"{stated[worst]:.2f}, against a true share of {seen[worst]:.2f}."
    )
