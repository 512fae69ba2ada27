"""Cross-validation that knows about uncertainty and calibration."""

from copy import copy
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import Any

import numpy as np
from sklearn.utils.parallel import Parallel, delayed

from ._arrays.answers import as_target, has_channel_axis
from ._arrays.labels import check_label_count
from ._arrays.rows import check_rows, count_rows, take_rows
from ._arrays.splits import Split, make_folds
from ._arrays.validation import check_groups
from ._fit.data import FitData
from ._fit.trainer import Trainer
from ._model.description import describe
from ._model.routing import pass_on
from ._seeding import draw_seed
from ._steps.measures import reducer_of, resolve_measure
from ._typing import Array, Data, Estimator, Measure
from .metrics._scorers import neg_ece_scorer, neg_log_loss_scorer

__all__ = ["cross_val_uncertainty", "refit_best_calibrated"]


def cross_val_uncertainty(
    estimator: Estimator,
    X: Data,
    y: Data,
    *,
    measure: Measure = "auto",
    cv: Any = None,
    groups: Data | None = None,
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
    measure : str or callable, default="auto"
        See :meth:`skuncertain.MCDropoutClassifier.predict_uncertainty`.
    cv : int, splitter or iterable of splits, default=None
        Must put each row in exactly one test set. `None` means 5 stratified folds.
    groups : array-like of shape (n_samples,), default=None
        Passed to the splitter, and to the estimator if it takes them. With an int or
        `None` as `cv`, groups stay whole.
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
    template = describe(estimator)
    # Refuse a misspelt measure early. Allow a sampler's, as a search may choose one.
    resolve_measure(measure, True, template.measures)
    X, has_channel = check_rows(X), has_channel_axis(y)
    y = as_target(y, template.known_labels())[0]
    check_label_count(y, count_rows(X))
    folds = make_folds(cv, X, y, groups)
    tested = np.concatenate([test for _, test in folds])
    if not np.array_equal(np.sort(tested), np.arange(len(y))):
        raise ValueError("cv must put each row in exactly one test set, as KFold does.")
    seed = draw_seed(getattr(template.final, "random_state", None))
    params = dict(params or {})
    if groups is not None:
        groups = check_groups(groups, len(y))
        params |= pass_on(template, groups=groups)
    trainer = Trainer(
        template, FitData(X, y, groups=groups, has_channel=has_channel), params, seed
    )
    parts = Parallel(n_jobs=n_jobs)(
        delayed(_fold_uncertainty)(trainer, fold, measure) for fold in folds
    )
    return np.concatenate(parts)[np.argsort(tested)]


def _fold_uncertainty(trainer: Trainer, fold: Split, measure: Measure) -> Array:
    train, test = fold
    predictor = trainer.inspect(trainer.fit_clone(train, is_scratch=True))
    reducer = reducer_of(predictor.description.resolve(measure))
    return predictor.collect(
        take_rows(trainer.data.X, test), predictor.labels, reducer
    )[0]


@dataclass(eq=False)
class _BestCalibrated:
    scoring: dict[str, Any]

    # A search's `score` looks up `scorer_[refit]`, so the rule must equal that key.
    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, str) and other == "neg_log_loss")

    def __hash__(self) -> int:
        return hash("neg_log_loss")

    def __call__(self, cv_results: dict[str, Any]) -> int:
        if not all(f"mean_test_{name}" in cv_results for name in self.scoring):
            raise ValueError(
                f"This refit rule needs the scores {list(self.scoring)}. Pass "
                "`scoring=rule.scoring` to the search, beside `refit=rule`."
            )
        fit = np.asarray(cv_results["mean_test_neg_log_loss"])
        calibration = np.asarray(cv_results["mean_test_neg_ece"])
        scored = np.flatnonzero(np.isfinite(fit + calibration))
        if not len(scored):
            raise ValueError(
                "No candidate has finite scores. Pass error_score='raise' to the "
                "search to see why."
            )
        best = scored[fit[scored].argmax()]
        n_splits = sum(fnmatch(key, "split*_test_neg_ece") for key in cv_results)
        # The search's variance divides by n_splits, so its standard error needs n - 1.
        error = cv_results["std_test_neg_log_loss"][best] / max(n_splits - 1, 1) ** 0.5
        close = scored[fit[scored] >= fit[best] - error]
        return int(max(close, key=lambda index: (calibration[index], fit[index])))


def refit_best_calibrated(scorer: Any = neg_ece_scorer) -> _BestCalibrated:
    """Make a `refit=` rule that picks a calibrated model among the good ones.

    A search on the calibration error alone would be won by a useless model that always
    predicts the class frequencies. This rule keeps the candidates whose log loss is
    within one standard error of the best, and of those picks the best calibrated.

    Parameters
    ----------
    scorer : callable, default=neg_ece_scorer
        Scores calibration; see :func:`skuncertain.metrics.make_ece_scorer`.

    Returns
    -------
    rule : callable
        Give the search `refit=rule` and `scoring=rule.scoring`. The latter is a dict
        with the keys "neg_log_loss" and "neg_ece", to which you may add others. The
        fitted search's `score` method returns "neg_log_loss".

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.model_selection import GridSearchCV
    >>> from sklearn.naive_bayes import GaussianNB
    >>> from skuncertain.model_selection import refit_best_calibrated
    >>> rule = refit_best_calibrated()
    >>> model, grid = GaussianNB(), {"var_smoothing": [10, 0.001]}
    >>> search = GridSearchCV(model, grid, scoring=rule.scoring, refit=rule)
    >>> search.fit(*load_iris(return_X_y=True)).best_params_
    {'var_smoothing': 0.001}
    """
    if not callable(scorer):
        raise TypeError(
            f"scorer must be a scorer, such as neg_ece_scorer; got {type(scorer)}. If "
            "you wrote refit=refit_best_calibrated, add brackets to call it."
        )
    # Copies, so that `set_score_request` changes only this rule's scorers.
    scoring = {"neg_log_loss": copy(neg_log_loss_scorer), "neg_ece": copy(scorer)}
    return _BestCalibrated(scoring)
