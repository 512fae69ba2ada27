"""A classifier that says which rows are unlike those that it knows."""

import math
from typing import ClassVar

import numpy as np

from .._arrays.evidence import Evidence
from .._arrays.labels import distinct, encode
from .._arrays.rows import take_rows
from .._arrays.validation import FEWEST_STORED, check_fraction
from .._fit.outputs import Outputs
from .._fit.splits import Need, check_single_split
from .._messages import warn
from .._model.description import Description
from .._model.features import FeatureMap, FeatureSource
from .._step_wrapper import StepWrapper
from .._steps.block import score_named
from .._steps.chain import Chain
from .._steps.decisions import Screen
from .._typing import Array, Data, Estimator, MemoryLike, RandomState
from ..exceptions import SampleSizeWarning
from ._reference import MAX_ROWS, Reference

_MAX_KEPT_SCORES = 10_000
_ROUNDING = 1e-3  # rounding moves a distance by less than this, or this share of it


class NoveltyAwareClassifier(StepWrapper):
    """Flag the rows that are unlike the training data, without changing predictions.

    A row is unfamiliar if it lies far from every training row. Its novelty is the
    Mahalanobis distance [1]_ to the nearest [2]_ stored point, which is the mean of the
    features of five training rows. A net's features are the input of its last linear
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
        rows are needed. With fewer, the threshold is their highest novelty, and `fit`
        warns with the rate that this gives.
    layer : str, default=None
        The layer whose input is measured, as in the module's `named_modules()`. An
        input with positions, such as tokens or pixels, is averaged over them. If too
        few strange rows are flagged, try an earlier layer.
    cv : "auto" or float, default="auto"
        Chooses the rows that set the threshold. "auto" uses the net's own validation
        rows, or else the other wrappers' holdout, or else a random tenth. A float holds
        out that share. A frozen estimator must not have trained on any row of X, and
        "auto" then stores one half and holds out the other. The rows of a group, or
        without `groups` the copies of a row, count once.
    shuffle : bool, default=True
        `False` holds out the last rows, for data in time order. The outermost wrapper's
        setting rules.
    output : {"auto", "logits", "proba", "log_proba"}, default="auto"
        What the module returns. "auto" decides from the net's criterion.
    memory : str, path or joblib.Memory, default=None
        A folder that keeps trained estimators; see
        :class:`TemperatureCalibratedClassifier`.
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
        cv: float | str = "auto",
        shuffle: bool = True,
        output: str = "auto",
        memory: MemoryLike = None,
        random_state: RandomState = None,
    ) -> None:
        self.estimator = estimator
        self.false_alarm_rate = false_alarm_rate
        self.layer = layer
        self.cv = cv
        self.shuffle = shuffle
        self.output = output
        self.memory = memory
        self.random_state = random_state

    def _check_params(self, template: Description) -> None:
        check_fraction(self.false_alarm_rate, "false_alarm_rate")
        check_single_split(self.cv)
        if self.layer is None:
            return
        if not isinstance(self.layer, str):
            raise TypeError(f"layer must be a layer's name; got {self.layer!r}.")
        if not (end := template.nested[-1]).is_net:
            raise ValueError(
                f"layer={self.layer!r} names part of a net, but the estimator is a "
                f"{type(end.final).__name__}, whose table is measured. Leave it None."
            )

    def _need(self) -> Need:
        return Need(self.cv, stores_rows=True)

    def _fit_step(self, outputs: Outputs) -> None:
        self._store_rows(outputs)
        held, rng, novelty = outputs.data, outputs.rng, np.empty(0)
        self.threshold_ = np.inf
        if len(held):
            (novelty,) = outputs.after(self).collect(score_named("novelty"))
            novelty = novelty[Evidence.of(len(held), held.units).one_per_unit(rng)]
        unit = "rows" if len(novelty) == len(held) else "distinct rows"
        unit = unit if held.groups is None else "groups"
        self.threshold_ = self._conformal_threshold(novelty, unit)
        self.held_out_novelty_ = np.sort(rng.permutation(novelty)[:_MAX_KEPT_SCORES])

    def _store_rows(self, outputs: Outputs) -> None:
        """Keep the features of some training rows, for new rows to be compared with."""
        data, known = outputs.whole, outputs.trained_on
        known = known if data.weights is None else known[data.weights[known] > 0]
        if len(known) < FEWEST_STORED:
            raise ValueError(
                f"Novelty stores means of {FEWEST_STORED} rows or more, but "
                f"only {len(known)} of n_samples={len(data)} are left. Use more rows."
            )
        has_copy = (np.bincount(data.units)[data.units] > 1) & (data.groups is None)
        known = data.to_store(known, MAX_ROWS, outputs.rng)
        predictor, rows = self._predictor(), take_rows(data.X, known)
        if outputs.task is not None:  # a row has no one class
            labels = np.zeros(len(known), int)
        elif data.y is None:
            (labels,) = predictor.collect(rows, None, lambda b: b.log_proba.argmax(1))
        else:
            labels = data.y[known]
        self._features = FeatureMap.fit(predictor.description, rows, self.layer)
        self.layer_ = self._features.layer
        features = self._features.transform(predictor.description, rows)
        self._reference = Reference.fit(features, encode(labels, distinct(labels)))
        self._features.forget_outliers()
        self._copied = 0.0, 0.0
        if has_copy[known].any():
            own = self._reference.distance(features[has_copy[known]]).max()
            self._copied = has_copy.mean(), own * (1 + _ROUNDING) + _ROUNDING

    def _conformal_threshold(self, novelty: Array, unit: str) -> float:
        # A new row is equally likely to take any of the n + 1 ranks among these.
        n_ranks = len(novelty) + 1
        n_flagged = math.floor(self.false_alarm_rate * n_ranks + 1e-9)
        if not n_flagged:
            needed = math.ceil(1 / self.false_alarm_rate - 1 - 1e-9)
            outcome = (
                f"about {1 / n_ranks:.1%} of ordinary rows"
                if len(novelty)
                else "no row"
            )
            warn(
                SampleSizeWarning,
                f"false_alarm_rate={self.false_alarm_rate} takes {needed} held-out "
                f"{unit}, and there are {len(novelty)}, so {outcome} will be flagged. "
                "Use more rows, or raise cv or false_alarm_rate.",
            )
        if not len(novelty):
            return np.inf
        return float(np.sort(novelty)[-max(n_flagged, 1)] * (1 + _ROUNDING) + _ROUNDING)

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
