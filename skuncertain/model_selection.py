"""Cross-validation that knows about uncertainty and calibration."""

from typing import Any

import numpy as np
from sklearn.utils.parallel import Parallel, delayed

from ._compose import final_step
from ._fitting import fit_clone
from ._labels import as_labels
from ._measures import get_measure
from ._reader import collect, has_samples
from ._splits import Split, make_folds
from ._torch.rows import check_rows, count_rows, take_rows
from ._torch.seeding import draw_seed
from ._typing import Array, Data, Estimator

__all__ = ["cross_val_uncertainty"]


def cross_val_uncertainty(
    estimator: Estimator,
    X: Data,
    y: Data,
    *,
    measure: str = "auto",
    cv: Any = None,
    groups: Data = None,
    n_jobs: int | None = None,
    params: dict[str, Any] | None = None,
) -> Array:
    """Return each row's uncertainty under a model that did not train on it.

    Parameters
    ----------
    estimator : estimator
        A classifier, or a pipeline or a search that ends in one. It is cloned.
    X : array-like, sparse matrix, frame or dict
        Rows in any form that the estimator takes.
    y : array-like of shape (n_samples,)
        Labels.
    measure : str, default="auto"
        See :meth:`skuncertain.MCDropoutClassifier.predict_uncertainty`.
    cv : int, splitter or iterable of splits, default=None
        Must put each row in exactly one test set. `None` means 5 stratified folds.
    groups : array-like of shape (n_samples,), default=None
        Passed to the splitter. With an int or `None` as `cv`, groups stay whole.
    n_jobs : int, default=None
        Number of folds to fit at once.
    params : dict, default=None
        Passed to the estimator's `fit`.

    Returns
    -------
    uncertainty : ndarray of shape (n_samples,)
        In the order of the rows.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skuncertain import MCDropoutClassifier
    >>> from skuncertain.model_selection import cross_val_uncertainty
    >>> X, y = load_iris(return_X_y=True)
    >>> model = MCDropoutClassifier(random_state=0)
    >>> uncertainty = cross_val_uncertainty(model, X, y, cv=3)
    >>> bool(uncertainty[y == 0].mean() < uncertainty[y > 0].mean())
    True
    """
    get_measure(measure, has_samples=True)  # refuse a misspelt name before any fit
    X, y = check_rows(X), as_labels(y)
    if count_rows(X) != len(y):
        raise ValueError(f"X has {count_rows(X)} rows and y has {len(y)} labels.")
    folds = make_folds(cv, X, y, groups)
    tested = np.concatenate([test for _, test in folds])
    if not np.array_equal(np.sort(tested), np.arange(len(y))):
        raise ValueError("cv must put each row in exactly one test set, as KFold does.")
    seed = draw_seed(getattr(final_step(estimator), "random_state", None))
    parts = Parallel(n_jobs=n_jobs)(
        delayed(_fold_uncertainty)(estimator, X, y, fold, measure, seed, params or {})
        for fold in folds
    )
    return np.concatenate(parts)[np.argsort(tested)]


def _fold_uncertainty(
    estimator: Estimator,
    X: Data,
    y: Array,
    fold: Split,
    measure: str,
    seed: int,
    params: dict[str, Any],
) -> Array:
    train, test = fold
    reader = fit_clone(
        estimator, X, y, rows=train, seed=seed, output="auto", params=params
    )
    chunks = reader.stream(take_rows(X, test), reader.labels)
    return collect(chunks, len(test), get_measure(measure, has_samples(reader.model)))[
        0
    ]
