"""A simulated population whose true rates are known, for the tests of evidence.

A row's first column is its logit, and the model states just that.
"""

import numpy as np
from scipy.special import expit
from scipy.stats import norm
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression


def draw(rng, sizes, correlation=0, shift=0, centre=0):
    """Return rows, labels and groups. `sizes` is a number of rows, or one a group."""
    sizes = np.ones(sizes, int) if np.isscalar(sizes) else sizes
    groups = np.arange(len(sizes)).repeat(sizes)
    shared, own = rng.normal(size=(2, len(sizes))), rng.normal(size=(2, len(groups)))
    noise = correlation**0.5 * shared[:, groups] + (1 - correlation) ** 0.5 * own
    logits = 4.5 * noise[0] + centre
    return logits[:, None], norm.cdf(noise[1]) < expit(logits + shift), groups


def stated():
    model = LogisticRegression().fit([[-1], [1]], [False, True])
    model.coef_, model.intercept_ = np.ones((1, 1)), np.zeros(1)
    return FrozenEstimator(model)


def true_rates(model, shift=0, centre=0, weigh=None):
    """Return the error, the error when accepted, the miss rate and the share accepted.

    `weigh(X)` gives the weights of a negative and of a positive row.
    """
    X = 4.5 * norm.ppf(np.linspace(0, 1, 20_001)[1:-1, None]) + centre
    said, accepted = model.predict(X), model.accept(X)
    weights = (1, 1) if weigh is None else weigh(X)
    yes = expit(X[:, 0] + shift)
    no, yes = weights[0] * (1 - yes), weights[1] * yes
    wrong, total = np.where(said, no, yes), no + yes
    return {
        "error": wrong.sum() / total.sum(),
        "max_error": wrong @ accepted / max(total @ accepted, 1e-9),
        "max_miss": yes @ (accepted & ~said) / yes.sum(),
        "accepted": total @ accepted / total.sum(),
    }


def audited(rng, model, X, y, share=0.05):
    """Return the labels of the reviewed rows and of a share of the rest, with NaN."""
    return np.where(~model.accept(X) | (rng.random(len(y)) < share), y, np.nan)
