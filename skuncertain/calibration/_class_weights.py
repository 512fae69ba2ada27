"""How much of its class weights shows in a model's logits.

In theory, a weight w adds log w to its class's logit. A net that stops early, or that
separates its training rows, takes up another share of that. So the share is fitted.
"""

import numpy as np
from scipy.optimize import minimize

from .._arrays.logits import log_softmax, pick
from .._arrays.rows import spread_rows
from .._arrays.validation import count_fitted_rows
from .._typing import Array


def fit_share(logits: Array, true: Array, weights: Array, logs: Array) -> float:
    """Fit the share together with a temperature. `logs` has the shape of `logits`."""
    rows = spread_rows(len(true), max(2**20 // logits.shape[1], 2000))
    logits, true, weights, logs = logits[rows], true[rows], weights[rows], logs[rows]
    shares, ridge = weights / weights.sum(), 0.5 / count_fitted_rows(weights)

    def loss(params: Array) -> float:  # both have a standard normal prior about theory
        log_slope, extra = params
        log_proba = log_softmax(np.exp(log_slope) * logits - (1 + extra) * logs)
        return ridge * params @ params - shares @ pick(log_proba, true)

    return 1 + minimize(loss, np.zeros(2), bounds=[(-8, 8), (-1, 4)]).x[1]
