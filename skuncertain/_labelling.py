"""Choosing the rows whose labels would teach a model most."""

import warnings
from collections.abc import Callable, Sequence
from copy import deepcopy
from numbers import Integral
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.utils import check_random_state

from ._arrays.copies import as_comparable
from ._arrays.rows import check_rows, count_rows, sample_rows, take_rows
from ._messages import logger
from ._model.description import Description
from ._model.features import FeatureMap
from ._model.inspection import default_predictor, describe_fitted
from ._predict import predict_all
from ._seeding import draw_seed, seeded_in_parallel
from ._steps.measures import reducer_of
from ._typing import Array, Data, Estimator, Measure, RandomState
from .exceptions import NetWarning

_CANDIDATES_PER_LABEL = 10
_CHUNK_ROWS = 2**11
_MOST_DISTANCES = 2**19  # the limit on rows times clusters in one run of k-means

View = Callable[[Array], Data]  # gives the rows at some positions, in a form to compare


def select_to_label(
    model: Estimator,
    X: Data,
    n: int,
    *,
    measure: Measure = "margin",
    random_state: RandomState = None,
) -> Array:
    """Choose `n` rows to label next, which are both uncertain and unlike each other.

    The `10 * n` most uncertain rows are grouped into `n` clusters by k-means, weighted
    by their uncertainty, and the row nearest to each centre is chosen [1]_. Distances
    are measured on a net's last hidden layer. For another classifier they are measured
    on its input table, or on its probabilities if its input is not a table.

    Read more in the :doc:`User Guide </uncertainty>`.

    Parameters
    ----------
    model : estimator
        A fitted classifier with `predict_proba`, on its own or inside a `Pipeline`, a
        fitted search or a `FrozenEstimator`.
    X : array-like, sparse matrix, frame, dict or Dataset
        The rows that have no label yet, in any form that the model takes.
    n : int
        How many to choose, from 1 to the number of rows.
    measure : str or callable, default="margin"
        See :meth:`MCDropoutClassifier.predict_uncertainty`.
    random_state : int, RandomState instance or None, default=None
        Seeds k-means and breaks ties. `None` takes the seed from NumPy's global
        generator, without advancing it.

    Returns
    -------
    positions : ndarray of shape (n,)
        The positions of the chosen rows in X, the most uncertain first; use `iloc` with
        pandas. No two rows are equal, unless X has fewer than `n` distinct rows.

    See Also
    --------
    skuncertain.predict_uncertainty : The uncertainty of every row.
    skuncertain.SelectiveClassifier : Sends rows to review in order to limit errors.

    References
    ----------
    .. [1] F. Zhdanov, "Diverse mini-batch Active Learning", arXiv:1901.05954, 2019.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from skuncertain import MLPNet, select_to_label
    >>> X, y = load_wine(return_X_y=True)
    >>> model = MLPNet(random_state=0).fit(X[::2], y[::2])
    >>> select_to_label(model, X[1::2], 5, random_state=0).shape
    (5,)
    """
    description, X = describe_fitted(model), check_rows(X)
    if isinstance(n, bool) or not isinstance(n, Integral):
        raise TypeError(f"n must be a whole number of rows; got {n!r}.")
    n, n_rows = int(n), count_rows(X)
    if not 1 <= n <= n_rows:
        raise ValueError(f"n must be from 1 to the {n_rows} rows of X; got {n}.")
    state = check_random_state(random_state)
    seed = draw_seed(deepcopy(state) if random_state is None else state)
    rng = np.random.default_rng(seed)
    # Three ways to spot a duplicate: the same position in X, the same values, or the
    # same values after the pipeline's transformers.
    views: list[View] = [np.asarray, lambda rows: take_rows(X, rows)]
    if any(part.transformers for part in description.nested):
        views.append(lambda rows: next(description.leaf_inputs(take_rows(X, rows)))[1])

    with seeded_in_parallel(seed):  # a net or a Dataset may draw while predicting
        doubts = _doubts(description, X, measure)
        chosen = _most_doubtful(doubts, _CANDIDATES_PER_LABEL * n, views, rng)
        if len(chosen) > n:
            features = _features(description, take_rows(X, chosen))
            central = _central(features, _as_weights(doubts[chosen]), n, seed)
            # Equal features can leave clusters empty, so top up with other candidates.
            chosen = np.append(chosen[central], np.delete(chosen, central))[:n]
        while len(chosen) < n:  # too few distinct rows, so drop a test for duplicates
            views.pop()
            more = np.append(chosen, _most_doubtful(doubts, n, views, rng))
            chosen = more[_first_copies(more, views)][:n]
    return chosen[np.argsort(-doubts[chosen], kind="stable")]


def _doubts(model: Description, X: Data, measure: Measure) -> Array:
    predictor, reducer = default_predictor(model, X), reducer_of(model.resolve(measure))
    if type(model.final) is LogisticRegression:  # its softmax takes most of its time
        quick, few = predictor._replace(method="decision_function"), sample_rows(X, 16)
        own, found = (
            p.collect(few, None, lambda b: b.proba) for p in (predictor, quick)
        )
        predictor = quick if np.allclose(own, found, atol=1e-6) else predictor
    return predictor.collect(X, predictor.labels, reducer)[0]


def _most_doubtful(
    doubts: Array, size: int, views: Sequence[View], rng: np.random.Generator
) -> Array:
    """Return up to `size` distinct rows, most uncertain first, with random tie-breaks.

    To bound memory, it reads chunks, and keeps only rows that beat the best so far.
    """
    rows, lots, floor, floor_lot = np.empty(0, int), np.empty(0), -np.inf, 0.0
    step = max(size, _CHUNK_ROWS)
    starts = rng.permutation(range(0, len(doubts), step))  # X may be sorted
    for start in starts:
        part = doubts[start : start + step]
        new = np.flatnonzero(part >= floor)
        drawn = rng.random(len(new))
        is_better = (part[new] > floor) | (drawn >= floor_lot)
        rows = np.append(rows, start + new[is_better])
        lots = np.append(lots, drawn[is_better])
        if len(rows) >= 2 * size or start == starts[-1]:
            best = np.lexsort((lots, doubts[rows]))[::-1]
            best = best[_first_copies(rows[best], views)][:size]
            rows, lots = rows[best], lots[best]
            if len(rows) == size:
                floor, floor_lot = doubts[rows[-1]], lots[-1]
    return rows


def _first_copies(rows: Array, views: Sequence[View]) -> Array:
    """Return the indices of the rows that equal no earlier one, in any of the views."""
    kept = np.arange(len(rows))
    for view in views:
        # Rows are compared as bytes, and adding 0 turns -0.0 into 0.0.
        table = np.ascontiguousarray(as_comparable(view(rows[kept])) + 0)
        first = np.unique(table.view(f"V{table[0].nbytes}"), return_index=True)[1]
        kept = kept[np.sort(first)]
    return kept


def _features(model: Description, X: Data) -> Any:
    """Return the table to measure distances on."""
    try:
        with warnings.catch_warnings(action="ignore", category=NetWarning):
            return FeatureMap.fit(model, X, None).transform(model, X)
    except (TypeError, ValueError) as error:  # as when the classifier itself reads text
        logger.debug("Clustering the probabilities, for want of features: %s", error)
        return predict_all(model.model, X, "margin").proba


def _as_weights(doubts: Array) -> Array:
    """Return positive weights. A user's measure may be negative, or all zero."""
    weights = np.nan_to_num(doubts.astype(float) - min(doubts.min(), 0))
    return weights / (weights.max() or 1) + 1e-9


def _central(features: Any, weights: Array, n: int, seed: int) -> Array:
    """Return the row nearest to the centre of each non-empty cluster, of `n` in all."""
    if n in (0, len(weights)):
        return np.arange(n)
    if sparse.issparse(features):  # the centres are dense, so drop the empty columns
        features = features[:, np.union1d(features.indices, 0)]
    is_small = n * len(weights) <= _MOST_DISTANCES
    kmeans = KMeans(n if is_small else 2, max_iter=30, random_state=seed)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        kmeans.set_output(transform="default")
        distances = kmeans.fit_transform(features, sample_weight=weights)
    if is_small:
        order = np.argsort(distances.min(axis=1), kind="stable")
        return order[np.unique(kmeans.labels_[order], return_index=True)[1]]
    # One k-means would take quadratic time. Halve the rows, and divide n by weight.
    left, right = np.array_split(np.argsort(distances[:, 0] - distances[:, 1]), 2)
    share = round(n * weights[left].sum() / weights.sum())
    share = min(max(share, n - len(right)), len(left))
    halves = (left, share), (right, n - share)
    return np.hstack([h[_central(features[h], weights[h], k, seed)] for h, k in halves])
