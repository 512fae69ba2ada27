"""Whether a batch of rows is more or less familiar than those that were held out."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import betaln
from scipy.stats import binom, pearson3

from .._arrays.copies import find_originals
from .._arrays.rows import check_rows
from .._arrays.validation import check_option
from .._model.inspection import default_predictor, describe_fitted
from .._steps.block import score_named
from .._typing import Array, Data, Estimator
from ._novelty import NoveltyAwareClassifier

_DRAWS = 9999


class DriftTestResult(NamedTuple):
    """The test statistic, its p-value, and the share of rows that are unfamiliar."""

    statistic: float
    pvalue: float
    unfamiliar: float


def drift_test(
    model: Estimator, X: Data, *, alternative: str = "two-sided"
) -> DriftTestResult:
    """Test, without labels, whether rows differ in novelty from the held-out ones.

    A small p-value means that the batch has drifted from the rows that the model held
    out in `fit`. The rows must be independent and new to the model; duplicates count
    once. The test cannot see a change in the labels alone, or one that the net ignores.
    It is a rank test with Savage's scores [1]_, which weigh the highest ranks most.

    Read more in the :doc:`User Guide </shift>`.

    Parameters
    ----------
    model : estimator
        A fitted model that holds a :class:`NoveltyAwareClassifier`, also inside a
        pipeline, a search or another wrapper.
    X : array-like, sparse matrix, frame, dict or Dataset
        A batch of rows, in any form that the model takes.
    alternative : {"two-sided", "greater"}, default="two-sided"
        "greater" looks only for too many unusual rows. "two-sided" spends half of the
        significance level on that, a quarter on too few unusual rows (as when a column
        is stuck at its usual value), and a quarter on too few of the most typical rows.

    Returns
    -------
    result : named tuple
        `statistic` is in standard deviations: positive if the batch is more novel than
        the held-out rows, and negative if less. `pvalue` is its p-value under
        `alternative`, and `unfamiliar` is the share of rows that the model flags.

    See Also
    --------
    skuncertain.NoveltyAwareClassifier : Flags single rows.
    skuncertain.monitoring.Monitor : Tests batch after batch, and limits false alarms.

    References
    ----------
    .. [1] I. R. Savage, "Contributions to the theory of rank order statistics: the
       two-sample case", The Annals of Mathematical Statistics, 1956.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from skuncertain import NoveltyAwareClassifier, drift_test
    >>> X, y = load_digits(return_X_y=True)
    >>> model = NoveltyAwareClassifier(random_state=0).fit(X[y < 9], y[y < 9])
    >>> drift_test(model, X[y == 9]).pvalue < 0.001
    True
    """
    check_option(alternative, "alternative", ["two-sided", "greater"])
    description = describe_fitted(model)
    finals = (part.final for part in description.nested)
    screen = next((f for f in finals if isinstance(f, NoveltyAwareClassifier)), None)
    if screen is None:
        raise TypeError(
            "drift_test needs a model that holds a NoveltyAwareClassifier; got "
            f"{type(description.final).__name__}. Wrap the classifier in one."
        )
    if len(screen.held_out_novelty_) < 2:
        raise ValueError(
            "The NoveltyAwareClassifier held out too few rows to compare with. Raise "
            "its cv, and fit it again."
        )
    X = check_rows(X)
    reducers = score_named("novelty"), score_named("familiar")
    novelty, familiar = default_predictor(description, X).collect(X, None, *reducers)
    held = screen.held_out_novelty_
    if len(np.unique(held)) == len(held):  # duplicates count once, unless fit had ties
        novelty = novelty[np.unique(find_originals(X))]
    statistic, pvalue = _savage_test(novelty, held)
    if alternative == "two-sided":
        # A new row may duplicate a training row, which no held-out row does. Set aside
        # as many such rows as the share of duplicates in fit can explain.
        share, ceiling = screen._copied
        n_copies = min(binom.isf(1e-3, len(novelty), share), np.sum(novelty <= ceiling))
        others = np.sort(novelty)[int(n_copies) :]
        few_high = _savage_test(others, held, sign=-1)[1]
        few_low = _savage_test(novelty, held, sign=-1, order=-1)[1]
        pvalue = min(1.0, 2 * pvalue, 4 * few_high, 4 * few_low)  # Bonferroni
    return DriftTestResult(statistic, pvalue, float(np.mean(~familiar)))


def _savage_test(
    new: Array, old: Array, sign: int = 1, order: int = 1
) -> tuple[float, float]:
    """Return the standardised sum of the new values' scores, and its upper tail.

    `sign=-1` negates the scores, and `order=-1` reverses them. The tail comes from a
    gamma distribution that matches the sum's first three moments under permutation. For
    few rows or many ties, it comes from random permutations instead.
    """
    pooled = np.log1p(np.append(new, old)).round(4)  # rounding must not split a tie
    n, total = len(new), len(pooled)
    _, tie, counts = np.unique(pooled, return_inverse=True, return_counts=True)
    if len(counts) == 1 or n == 0:
        return 0.0, 1.0
    by_rank = sign * (np.cumsum(1 / np.arange(total, 0, -1)) - 1)[::order]
    scores = (np.add.reduceat(by_rank, np.cumsum(counts) - counts) / counts)[tie]
    share = n * (total - n) / (total - 1)
    variance = share * np.mean(scores**2)
    third = share * (total - 2 * n) / (total - 2) * np.mean(scores**3)
    statistic = scores[:n].sum() / np.sqrt(variance)
    # A permutation p-value cannot be below 1 / (total choose n).
    rarest = math.exp(betaln(n + 1, total - n + 1)) * (total + 1)
    pvalue = pearson3.sf(statistic, third / variance**1.5)
    if n == 1:
        pvalue = np.mean(scores >= scores[0])
    elif min(n, total - n) < 20 or counts.max() > total / 10:
        pvalue = _permutation_tail(scores, n) or min(pvalue, 1 / _DRAWS)
    return float(statistic), max(float(pvalue), rarest)


def _permutation_tail(scores: Array, n: int) -> float:
    """Bound the chance that n random scores reach the first n's sum; 0 if none did."""
    steps = np.round(20 * scores).astype(int)  # few distinct values are quick to draw
    values, counts = np.unique(steps, return_counts=True)
    draws = np.random.default_rng(0).multivariate_hypergeometric(
        counts, n, _DRAWS, method="count" if n < 500 else "marginals"
    )
    hits = np.sum(draws @ values >= steps[:n].sum())
    return hits and min(1.0, (hits + 1 + 2 * math.sqrt(hits)) / _DRAWS)
