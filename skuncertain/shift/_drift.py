"""Whether a batch of rows is less familiar than those that were held out."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import betaln
from scipy.stats import pearson3

from .._arrays.blocks import score_named
from .._arrays.rows import check_rows
from .._model.inspection import describe_fitted, quick_reader
from .._typing import Array, Data, Estimator
from ._novelty import NoveltyAwareClassifier


class DriftTestResult(NamedTuple):
    """How far a batch stands out, the chance of that, and the share flagged."""

    statistic: float
    pvalue: float
    unfamiliar: float


def drift_test(model: Estimator, X: Data) -> DriftTestResult:
    """Test, without labels, whether rows are less familiar than the held-out ones.

    It is a one-sided rank test on the rows' novelty, with Savage's scores, which weigh
    the highest ranks most. It assumes independent rows. It cannot see new labels for
    familiar rows, a move toward more typical rows, or a change that the net ignores.

    Parameters
    ----------
    model : estimator
        A fitted model that holds a :class:`NoveltyAwareClassifier`, also inside a
        pipeline, a search or another wrapper.
    X : array-like, sparse matrix, frame, dict or Dataset
        A batch of rows, in any form that the model takes.

    Returns
    -------
    result : named tuple
        `statistic`, in standard deviations above what chance gives; `pvalue`; and
        `unfamiliar`, the share of rows that are flagged.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from skuncertain import NoveltyAwareClassifier, drift_test
    >>> X, y = load_digits(return_X_y=True)
    >>> model = NoveltyAwareClassifier(random_state=0).fit(X[y < 9], y[y < 9])
    >>> drift_test(model, X[y == 9]).pvalue < 0.001
    True
    """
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
            "The model held out too few rows to compare with. Raise its cv."
        )
    X = check_rows(X)
    reducers = score_named("novelty"), score_named("familiar")
    novelty, familiar = quick_reader(description, X).collect(X, None, *reducers)
    statistic, pvalue = _savage_test(novelty, screen.held_out_novelty_)
    return DriftTestResult(statistic, pvalue, float(np.mean(~familiar)))


def _savage_test(new: Array, old: Array) -> tuple[float, float]:
    """Return the standardised sum of the new values' scores, and its upper tail.

    The tail is that of the gamma curve with the sum's exact first three moments under
    permutation. A normal curve would reject too often for a small batch.
    """
    pooled = np.log1p(np.append(new, old)).round(4)  # rounding must not split a tie
    n, total = len(new), len(pooled)
    _, tie, counts = np.unique(pooled, return_inverse=True, return_counts=True)
    if len(counts) == 1:
        return 0.0, 1.0
    by_rank = np.cumsum(1 / np.arange(total, 0, -1)) - 1
    scores = (np.add.reduceat(by_rank, np.cumsum(counts) - counts) / counts)[tie]
    share = n * (total - n) / (total - 1)
    variance = share * np.mean(scores**2)
    third = share * (total - 2 * n) / (total - 2) * np.mean(scores**3)
    statistic = scores[:n].sum() / np.sqrt(variance)
    # No outcome is rarer than one way of choosing the batch.
    rarest = math.exp(betaln(n + 1, total - n + 1)) * (total + 1)
    pvalue = pearson3.sf(statistic, third / variance**1.5)
    return float(statistic), max(float(pvalue), rarest)
