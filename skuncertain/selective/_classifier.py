"""A classifier that says which of its predictions need a person."""

import warnings
from collections.abc import Iterator
from functools import cache, partial
from typing import Any, ClassVar, Self

import numpy as np

from .._arrays.blocks import Block
from .._arrays.labels import encode, find_columns, preview
from .._arrays.measures import reducer_of
from .._arrays.rows import take_rows
from .._arrays.splits import check_holdout, make_holdout
from .._arrays.validation import check_fraction
from .._base import BaseWrapper
from .._model.description import Description
from .._model.fitting import Training
from .._model.reading import Reader
from .._seeding import draw_seed
from .._typing import Array, Data, Estimator, Measure, RandomState
from ._thresholds import threshold_for_budget, threshold_for_promise


class SelectiveClassifier(BaseWrapper):
    """Accept the surest predictions, and leave the rest for review.

    The threshold is set by a budget, or by a promise about the error of the accepted
    rows. Either is learnt on rows that the estimator never saw. `predict` always
    returns labels; :meth:`accept` says which to trust. Around a
    :class:`NoveltyAwareClassifier`, an unfamiliar row is infinitely uncertain: it is
    never accepted, and counts toward the budget.

    Parameters
    ----------
    estimator : estimator, default=None
        A net, a sampler, a calibrator, any classifier with `predict_proba`, or a
        `Pipeline` that ends in one. It is cloned and trained, unless it is inside a
        `FrozenEstimator`. `None` means :class:`MLPNet`.
    review_fraction : float, default=0.2
        The share of rows to send to review. Unused if `max_error` is set.
    max_error : float, default=None
        Accept as many rows as possible, such that their true error rate is at most
        this. It holds for rows drawn independently, like the calibration rows.
    confidence_level : float, default=0.9
        The probability, over draws of the calibration rows, that `max_error` holds.
    measure : str or callable, default="least_confidence"
        The uncertainty to decide by; see :meth:`predict_uncertainty`, where
        `measure="review"` then returns it.
    cv : float, default=0.2
        The share of rows held out for the threshold: of each class for a budget, and
        at random for a promise. A frozen estimator uses all rows, which must be new to
        it. Folds are refused, since a refit would void the promise.
    output : {"auto", "logits", "proba", "log_proba"}, default="auto"
        What the module returns. "auto" decides from the net's criterion.
    random_state : int, RandomState instance or None, default=None
        Controls the holdout, the training and the order of the tests.

    Attributes
    ----------
    threshold_ : float
        The largest uncertainty, by `measure_`, that is accepted. It is `-inf` if no
        row is.
    measure_ : str or callable
        The measure, with "auto" resolved.
    estimator_ : estimator
        The trained estimator.
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted.
    output_ : str or None
        What the module returns, if the estimator is a net.
    n_features_in_ : int
        Number of columns seen in fit, if X had columns.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if they were all strings.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from skuncertain import SelectiveClassifier
    >>> X, y = load_digits(return_X_y=True)
    >>> model = SelectiveClassifier(review_fraction=0.2, random_state=0)
    >>> accepted = model.fit(X[::2], y[::2]).accept(X[1::2])
    >>> wrong = model.predict(X[1::2]) != y[1::2]
    >>> bool(wrong[~accepted].mean() > 5 * wrong[accepted].mean())
    True
    """

    # Like a splitter by group, ask for the groups whenever there are any.
    __metadata_request__fit: ClassVar = {"groups": True}
    _measures = ("review",)
    _columns: ClassVar = {"accepted": bool}

    def __init__(
        self,
        estimator: Estimator | None = None,
        *,
        review_fraction: float = 0.2,
        max_error: float | None = None,
        confidence_level: float = 0.9,
        measure: Measure = "least_confidence",
        cv: float = 0.2,
        output: str = "auto",
        random_state: RandomState = None,
    ) -> None:
        self.estimator = estimator
        self.review_fraction = review_fraction
        self.max_error = max_error
        self.confidence_level = confidence_level
        self.measure = measure
        self.cv = cv
        self.output = output
        self.random_state = random_state

    def fit(
        self, X: Data, y: Data = None, *, groups: Data = None, **fit_params: Any
    ) -> Self:
        """Train the estimator, and set the threshold on rows that it did not see.

        Parameters
        ----------
        X : array-like, sparse matrix, frame or dict
            Rows in any form that the estimator takes. A frozen net takes a Dataset.
        y : array-like of shape (n_samples,)
            Labels. Optional if X is a Dataset that holds them.
        groups : array-like of shape (n_samples,), default=None
            No group is split between training and the holdout.
        **fit_params : dict
            Passed to the estimator's `fit`. The threshold counts every row once, so
            `sample_weight` gives a warning.

        Returns
        -------
        self : object
        """
        return self._check_and_fit(X, y, fit_params, groups)

    def _check_params(self, template: Description) -> None:
        if self.max_error is None:
            check_fraction(self.review_fraction, "review_fraction")
        else:
            check_fraction(self.max_error, "max_error")
        check_fraction(self.confidence_level, "confidence_level")
        template.resolve(self.measure)
        check_holdout(self.cv)

    def _fit(self, training: Training, rng: np.random.RandomState) -> Reader:
        self._warn_of_limits(training)
        train, X, y = None, training.X, training.y
        if not training.template.is_trained:
            # A promise needs rows that are like new ones, unseen classes included.
            stratify = self.max_error is None
            train, held = make_holdout(self.cv, y, training.groups, rng, stratify)
            X, y = take_rows(X, held), y[held]
        reader = training.fit(draw_seed(rng), train)

        classes = training.classes(reader)
        true = _true_columns(y, classes)
        self.measure_ = reader.description.resolve(self.measure)
        predicted, uncertainty = reader.collect(
            X,
            classes,
            lambda block: block.log_proba.argmax(axis=1),
            self._uncertainty,
        )
        if self.max_error is None:
            self.threshold_ = threshold_for_budget(uncertainty, self.review_fraction)
        else:
            self.threshold_ = threshold_for_promise(
                uncertainty,
                predicted != true,
                self.max_error,
                self.confidence_level,
                rng,
            )
        if "familiar" in reader.description.columns:  # infinity is never accepted
            self.threshold_ = min(self.threshold_, np.finfo(float).max)
        return reader

    def _warn_of_limits(self, training: Training) -> None:
        if training.groups is not None and self.max_error is not None:
            warnings.warn(
                "max_error is promised for independent rows. If the rows of a group "
                "tend to be wrong together, it fails more often than confidence_level "
                "says. To keep it, calibrate a frozen model on one row of each group.",
                stacklevel=5,
            )
        if training.weights is not None:
            warnings.warn(
                "The threshold does not take sample_weight: it counts every row once.",
                stacklevel=5,
            )

    def accept(self, X: Data) -> Array:
        """Tell which rows' predictions to accept.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict or Dataset
            Rows in any form that the inner estimator takes.

        Returns
        -------
        accepted : ndarray of shape (n_samples,) and dtype bool
            False for the rows to review.
        """
        return self._predict_score(X, "accepted")

    def _predict_blocks(self, reader: Reader, X: Data) -> Iterator[Block]:
        return map(self._review, reader.blocks(X, self.classes_))

    def _review(self, block: Block) -> Block:
        review = cache(partial(self._uncertainty, block))
        return block.with_scores(
            review=review, accepted=lambda: review() <= self.threshold_
        )

    def _uncertainty(self, block: Block) -> Array:
        values = reducer_of(self.measure_)(block)
        if "familiar" in block.scores:
            return np.where(block.scores["familiar"](), values, np.inf)
        return values


def _true_columns(y: Array, classes: Array) -> Array:
    """Give -1, which no prediction matches, to labels that a frozen model lacks."""
    columns = find_columns(y, classes)
    if columns.max() < 0:
        return encode(y, classes)  # it explains the mismatch
    if columns.min() < 0:
        warnings.warn(
            "y has labels that the model does not know, so their rows count as errors: "
            f"{preview(np.unique(y[columns < 0]))}.",
            stacklevel=5,
        )
    return columns
