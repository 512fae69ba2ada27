"""Detecting probabilities that are clearly too high or too low on average."""

import numpy as np

from .._arrays.validation import check_weights, count_effective_rows
from .._typing import Array


def describe_bias(
    proba: Array, true: Array, weights: Array | None, labels: Array
) -> str | None:
    """Describe a class whose mean probability clearly differs from its share, if any.

    The difference must exceed five standard errors. It must also exceed 0.05 or, for a
    rarer class, both 0.01 and a factor of two.
    """
    weights = check_weights(weights, len(true))
    shares = weights / weights.sum()
    seen = np.bincount(true, shares, proba.shape[1])
    # Leave out the classes that no row has, since these rows cannot judge them.
    proba = (proba + 1e-300) * (seen > 0)
    proba /= proba.sum(axis=1, keepdims=True)
    stated = shares @ proba
    gap = stated - seen
    # Use the larger of the observed variance and the one that the probabilities imply,
    # so that a few rows cannot look significant.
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


def is_overfitted(proba: Array, true: Array, n_errors: float) -> bool:
    """Tell whether rows are predicted better than their probabilities say.

    The gain must exceed `n_errors` standard errors, unless every row is right.
    """
    gain = proba[np.arange(len(true)), true] - np.sum(proba**2, axis=1)
    is_better = gain.sum() > n_errors * np.sqrt(gain @ gain)
    return len(true) >= 100 and (is_better or (proba.argmax(axis=1) == true).all())
