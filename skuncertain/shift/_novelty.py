"""A classifier that says which rows are unlike those that it knows."""

import math
from typing import Any, ClassVar, Self

import numpy as np

from .._arrays.copies import find_originals
from .._arrays.labels import distinct, encode
from .._arrays.rows import count_rows, iter_chunks, take_rows
from .._arrays.splits import check_holdout, make_holdout
from .._arrays.validation import check_fraction
from .._base import BaseWrapper
from .._fit.trainer import Training
from .._messages import warn
from .._model.description import Description
from .._model.predictor import Predictor
from .._seeding import draw_seed
from .._steps.chain import Chain
from .._steps.decisions import Screen
from .._typing import Array, Data, Estimator, RandomState
from ..exceptions import SampleSizeWarning
from ._features import CHUNK_ROWS, FeatureMap, FeatureSource
from ._reference import MAX_ROWS, Reference

_MAX_KEPT_SCORES = 10_000
_ROUNDING = 1e-3  # rounding moves a distance by less than this, or this share of it


class NoveltyAwareClassifier(BaseWrapper):
    """Flag the rows that are unlike the training data, without changing predictions.

    A row is unfamiliar if it lies far from every training row. Its novelty is the
    Mahalanobis distance [1]_ to the nearest [2]_ of at most 4,096 training rows, whose
    features the fitted model stores. A net's features are the input of its last linear
    layer, and another classifier's are the table that it receives.

    The threshold is a conformal quantile [3]_ of the novelty of held-out rows. On
    average, it flags at most `false_alarm_rate` of the rows that are like those. A
    :class:`SelectiveClassifier` around this one never accepts a flagged row.

    Read more in the :doc:`User Guide </shift>`.

    Parameters
    ----------
    estimator : estimator, default=None
        A net, a sampler, a calibrator, any classifier with `predict_proba`, or a
        `Pipeline` that ends in one. It is cloned and trained, unless it is inside a
        `FrozenEstimator`. `None` means :class:`MLPNet`.
    false_alarm_rate : float, default=0.01
        The share of ordinary rows to flag. At least `1 / false_alarm_rate - 1` held-out
        rows are needed; with fewer, `fit` warns and no row is flagged.
    layer : str, default=None
        The layer whose input is measured, as in the module's `named_modules()`. An
        input with positions, such as tokens or pixels, is averaged over them. If too
        few strange rows are flagged, try an earlier layer.
    cv : float, default=0.1
        The share of rows held out, at random, to set the threshold. Rows are held out
        even for a frozen estimator, which must not have trained on any row of X. Unless
        `fit` is given `groups`, duplicates stay together in the split and count once.
    output : {"auto", "logits", "proba", "log_proba"}, default="auto"
        What the module returns. "auto" decides from the net's criterion.
    random_state : int, RandomState instance or None, default=None
        Controls the holdout, the training and the choice of rows to store.

    Attributes
    ----------
    threshold_ : float
        The largest novelty that is familiar.
    held_out_novelty_ : ndarray of shape (n_held_out,)
        The novelty of at most 10,000 held-out rows, which :func:`drift_test` uses.
    layer_ : str or None
        The layer that is measured, if there is a net.
    estimator_ : estimator
        The trained estimator.
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted. Other attributes are as in :class:`SelectiveClassifier`.

    See Also
    --------
    skuncertain.drift_test : Tests whether a whole batch has drifted.
    skuncertain.SelectiveClassifier : Sends uncertain and unfamiliar rows to review.
    sklearn.neighbors.LocalOutlierFactor : Finds outliers without a classifier.

    References
    ----------
    .. [1] K. Lee, K. Lee, H. Lee and J. Shin, "A simple unified framework for detecting
       out-of-distribution samples and adversarial attacks", NeurIPS, 2018.
    .. [2] Y. Sun, Y. Ming, X. Zhu and Y. Li, "Out-of-distribution detection with deep
       nearest neighbors", ICML, 2022.
    .. [3] S. Bates, E. Candès, L. Lei, Y. Romano and M. Sesia, "Testing for outliers
       with conformal p-values", The Annals of Statistics, 2023.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from skuncertain import NoveltyAwareClassifier
    >>> X, y = load_digits(return_X_y=True)
    >>> model = NoveltyAwareClassifier(random_state=0).fit(X[:1500], y[:1500])
    >>> bool(model.is_familiar(X[1500:]).mean() > 0.9)
    True
    >>> bool(model.is_familiar(16 - X[1500:]).any())  # dark on light
    False
    """

    # With metadata routing on, request `groups` by default, as GroupKFold does.
    __metadata_request__fit: ClassVar = {"groups": True}
    _needs_labels = False
    _measures = ("novelty",)
    _columns: ClassVar = {"novelty": float, "familiar": bool}
    # For `drift_test`: the share of fit's rows that had a duplicate, and the highest
    # novelty that a duplicate of a stored row gets.
    _copied: tuple[float, float]

    def __init__(
        self,
        estimator: Estimator | None = None,
        *,
        false_alarm_rate: float = 0.01,
        layer: str | None = None,
        cv: float = 0.1,
        output: str = "auto",
        random_state: RandomState = None,
    ) -> None:
        self.estimator = estimator
        self.false_alarm_rate = false_alarm_rate
        self.layer = layer
        self.cv = cv
        self.output = output
        self.random_state = random_state

    def fit(
        self,
        X: Data,
        y: Data | None = None,
        *,
        groups: Data | None = None,
        **fit_params: Any,
    ) -> Self:
        """Train the estimator, store its rows' features, and set the threshold.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, Dataset or DataLoader
            Rows in any form that the estimator takes.
        y : array-like of shape (n_samples,), default=None
            Labels. Optional for a frozen estimator, whose predictions are used instead.
        groups : array-like of shape (n_samples,), default=None
            No group is split between training and the holdout. The threshold uses one
            row of each held-out group, so that `false_alarm_rate` holds for new groups.
        **fit_params : dict
            Passed to the estimator's `fit`. The threshold counts every row once.

        Returns
        -------
        self : object
        """
        return self._check_and_fit(X, y, fit_params, groups)

    def _check_params(self, template: Description) -> None:
        check_fraction(self.false_alarm_rate, "false_alarm_rate")
        check_holdout(self.cv)
        if self.layer is None:
            return
        if not isinstance(self.layer, str):
            raise TypeError(f"layer must be a layer's name; got {self.layer!r}.")
        if not (end := template.nested[-1]).is_net:
            raise ValueError(
                f"layer={self.layer!r} names part of a net, but the estimator is a "
                f"{type(end.final).__name__}, whose table is measured. Leave it None."
            )

    def _fit(self, training: Training, rng: np.random.RandomState) -> Predictor:
        X, y = training.X, training.y
        is_grouped = training.groups is not None
        originals = np.arange(count_rows(X)) if is_grouped else find_originals(X)
        unique = np.unique(originals)
        split = make_holdout(
            self.cv, unique, training.groups, rng, stratify=False, at_least=0
        )
        known, held = unique[split[0]], unique[split[1]]
        train = np.flatnonzero(np.isin(originals, known))
        is_trained = training.template.is_trained
        predictor = training.fit(draw_seed(rng), None if is_trained else train)

        known = np.sort(rng.permutation(known)[:MAX_ROWS])
        model, rows = predictor.description, take_rows(X, known)
        if predictor.task is not None:  # a row has no one class
            labels = np.zeros(len(known), int)
        elif y is None:
            (labels,) = predictor.collect(
                rows, None, lambda b: b.log_proba.argmax(axis=1)
            )
        else:
            labels = y[known]
        self._features = FeatureMap.fit(model, rows, self.layer)
        self.layer_ = self._features.layer
        features = self._features.transform(model, rows)
        self._reference = Reference.fit(features, encode(labels, distinct(labels)))
        has_copy = np.bincount(originals)[originals] > 1
        self._copied = 0.0, 0.0
        if has_copy[known].any():
            own = self._reference.distance(features[has_copy[known]]).max()
            self._copied = has_copy.mean(), own * (1 + _ROUNDING) + _ROUNDING

        if is_grouped:  # only rows of different groups are independent
            held = rng.permutation(held)
            held = held[
                np.unique(np.asarray(training.groups)[held], return_index=True)[1]
            ]
        novelty = self._novelty(model, take_rows(X, held)) if len(held) else np.empty(0)
        unit = "groups" if is_grouped else "distinct rows" if has_copy.any() else "rows"
        self.threshold_ = self._conformal_threshold(novelty, unit)
        self.held_out_novelty_ = np.sort(rng.permutation(novelty)[:_MAX_KEPT_SCORES])
        return predictor

    def _conformal_threshold(self, novelty: Array, unit: str) -> float:
        # A new row is equally likely to take any of the n + 1 ranks among these.
        n_flagged = math.floor(self.false_alarm_rate * (len(novelty) + 1) + 1e-9)
        if n_flagged:
            return float(np.sort(novelty)[-n_flagged] * (1 + _ROUNDING) + _ROUNDING)
        needed = math.ceil(1 / self.false_alarm_rate - 1 - 1e-9)
        warn(
            SampleSizeWarning,
            f"false_alarm_rate={self.false_alarm_rate} takes {needed} held-out {unit}, "
            f"and there are {len(novelty)}, so no row will be flagged. Raise cv or "
            f"false_alarm_rate, or give this wrapper {math.ceil(needed / self.cv)} "
            f"{unit} after any holdout of the wrappers around it.",
        )
        return np.inf

    def is_familiar(self, X: Data) -> Array:
        """Tell which rows are like the training data.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict or Dataset
            Rows in any form that the inner estimator takes.

        Returns
        -------
        familiar : ndarray of shape (n_samples,) and dtype bool
            False where `predict_uncertainty(X, measure="novelty")` is above
            `threshold_`.
        """
        return self._predict_score(X, "familiar")

    def _extend(self, chain: Chain) -> Chain:
        name = f"features {id(self)}"  # another such wrapper may lie inside
        source = FeatureSource(chain.source, self._features, name)
        screen = Screen(name, self._reference.distance, self.threshold_)
        return chain._replace(source=source).then(screen)

    def _novelty(self, model: Description, X: Data) -> Array:
        chunks = (
            self._features.transform(model, x) for x in iter_chunks(X, CHUNK_ROWS)
        )
        return np.concatenate(list(map(self._reference.distance, chunks)))
