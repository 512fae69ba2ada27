"""A classifier whose probabilities follow the classes' shares."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.preprocessing import normalize

from .._arrays.labels import columns_named, distinct, encode, preview
from .._arrays.rows import check_rows
from .._arrays.validation import check_weights
from .._arrays.values import Vocabulary
from .._fit.bias import describe_bias, is_overfitted
from .._fit.data import FitData
from .._fit.outputs import Outputs
from .._fit.splits import Need
from .._fit.trainer import Trainer
from .._messages import warn
from .._model.description import Description
from .._step_wrapper import StepWrapper
from .._steps.chain import Chain
from .._steps.probabilities import Reweight
from .._typing import Array, Data, Estimator, Measure, MemoryLike, RandomState
from ..exceptions import AssumptionWarning, ConvergenceWarning
from ._mixture import Mixture

_MAX_STEPS = 5000


class PriorShiftClassifier(StepWrapper):
    """Adjust a classifier's probabilities when classes become more or less common.

    Each probability is multiplied by its class's new share over its old one [1]_. That
    is right if the probabilities are calibrated [2]_, and the rows of each class still
    look as they did. Give the new shares as `priors`, or estimate them with
    :meth:`adapt`. A promise that a :class:`SelectiveClassifier` made under the old
    shares does not hold under the new ones.

    Read more in the :doc:`User Guide </shift>`.

    Parameters
    ----------
    estimator : estimator, default=None
        A calibrator, any classifier with `predict_proba`, or a `Pipeline` that ends in
        one. It is cloned and trained, unless it is inside a `FrozenEstimator`. In that
        case, give `fit` either y, or rows whose classes have the shares that the
        estimator was calibrated on. `None` means :class:`MLPNet`.
    priors : dict, default=None
        The new share of each label, such as the true shares before undersampling. With
        `None`, probabilities pass through until :meth:`adapt` is called.
    output : {"auto", "logits", "proba", "log_proba"}, default="auto"
        What the module returns. "auto" decides from the net's criterion.
    memory : str, path or joblib.Memory, default=None
        A folder that keeps trained estimators; see
        :class:`TemperatureCalibratedClassifier`.
    random_state : int, RandomState instance or None, default=None
        Controls the training.

    Attributes
    ----------
    source_priors_ : ndarray of shape (n_classes,)
        The old shares: the estimator's mean probabilities on the rows of `fit`. If y
        shows that it assumes other shares, as after class weights, those are used.
    priors_ : ndarray of shape (n_classes,)
        The shares in use.
    estimator_ : estimator
        The trained estimator.
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted. Other attributes are as in
        :class:`TemperatureCalibratedClassifier`.

    See Also
    --------
    skuncertain.MatrixCalibratedClassifier : Corrects each class's bias, from labels.
    skuncertain.monitoring.Monitor : Raises an alarm if the predicted classes shift.

    References
    ----------
    .. [1] M. Saerens, P. Latinne and C. Decaestecker, "Adjusting the outputs of a
       classifier to new a priori probabilities: a simple procedure", Neural
       Computation, 2002.
    .. [2] A. Alexandari, A. Kundaje and A. Shrikumar, "Maximum likelihood with
       bias-corrected calibration is hard-to-beat at label shift adaptation", ICML,
       2020.

    Examples
    --------
    >>> from sklearn.datasets import make_blobs
    >>> from sklearn.linear_model import LogisticRegression
    >>> from skuncertain import PriorShiftClassifier
    >>> X, y = make_blobs([2000, 2000], centers=[[0], [2]], random_state=0)
    >>> X_new, _ = make_blobs([1800, 200], centers=[[0], [2]], random_state=1)
    >>> model = PriorShiftClassifier(LogisticRegression()).fit(X, y)
    >>> model.adapt(X_new).priors_.round(1)
    array([0.9, 0.1])
    """

    _needs_labels = _takes_many_answers = False
    _shifts_priors = True

    def __init__(
        self,
        estimator: Estimator | None = None,
        *,
        priors: Mapping[Any, float] | None = None,
        output: str = "auto",
        memory: MemoryLike = None,
        random_state: RandomState = None,
    ) -> None:
        self.estimator = estimator
        self.priors = priors
        self.output = output
        self.memory = memory
        self.random_state = random_state

    def _check_params(self, template: Description) -> None:
        if self.priors is None:
            return
        if not hasattr(self.priors, "items"):
            raise TypeError(
                "priors must be a dict from each label to its share, such as "
                f"{{'no': 0.9, 'yes': 0.1}}; got {self.priors!r}."
            )
        shares = [share for _, share in self.priors.items()]
        are_shares = all(isinstance(s, Real) and float(s) >= 0 for s in shares)
        if not (are_shares and abs(sum(shares) - 1) < 1e-3):
            raise ValueError(
                f"priors must be shares, at least 0 and with a sum of 1; got {shares}."
            )

    def _check_rows(self, trainer: Trainer) -> None:
        if not trainer.template.is_trained:  # refuse a misspelt label before training
            self._given_shares(distinct(trainer.data.y))

    def _need(self) -> Need:
        return Need(is_optional=True)

    def _keeps_ranks(self, measure: Measure | None, n_classes: int) -> bool:
        return self.priors is None

    def _fit_step(self, outputs: Outputs) -> None:
        classes = outputs.classes
        shares = self._given_shares(classes)
        if self.priors is not None and len(classes) < len(self.priors):
            raise ValueError(
                f"priors names labels that the model lacks; its classes are "
                f"{preview(classes)}."
            )
        (proba,) = outputs.collect(lambda block: block.proba)
        rows, of_rows = outputs.data, proba
        if not (outputs.is_frozen or outputs.out_of_fold):  # shares need many rows
            rows = outputs.whole.take(outputs.trained_on)
            (of_rows,) = self._predictor().collect(rows.X, classes, lambda b: b.proba)
        mean = _source_shares(of_rows, rows, classes)
        self.source_priors_ = np.maximum(mean, np.finfo(float).eps)
        self.priors_ = self.source_priors_.copy() if shares is None else shares
        self._mixtures = self._fit_mixtures(outputs, proba)
        self._tilt = outputs.log_class_weights(self)  # new shares take it out

    def _fit_mixtures(self, outputs: Outputs, proba: Array) -> list[Mixture]:
        """Summarise predictions on rows that were not memorised, for `adapt`."""
        y, weights = outputs.data.y, outputs.data.weights
        if y is None:
            return [Mixture.fit(proba, proba, weights)]
        true = encode(y, outputs.classes)
        if not (outputs.is_frozen or outputs.out_of_fold):
            return [Mixture.fit(proba, true, weights)]
        seen = np.bincount(true, weights, proba.shape[1]) + 0.5
        posterior = normalize(proba * seen / self.source_priors_, "l1")
        if not is_overfitted(posterior, true, 2):
            found = [] if outputs.out_of_fold else [Mixture.fit(proba, true, weights)]
            return [*found, Mixture.fit(proba, posterior, weights)]
        if outputs.is_frozen:  # it was given its own training rows
            return []
        logits, _, rows, _ = outputs.answers()
        weights = None if weights is None else weights[rows]
        return [Mixture.fit(np.exp(logits), true[rows], weights)]

    def _given_shares(self, classes: Array) -> Array | None:
        if self.priors is None:
            return None
        given = dict(self.priors.items())
        # Before training, y may lack a class that the net has.
        known = Vocabulary(classes.tolist()).find(given) >= 0
        keys = [key for key, is_known in zip(given, known, strict=True) if is_known]
        shares = np.full(len(classes), np.nan)
        shares[columns_named(keys, classes, "priors")] = [given[key] for key in keys]
        if (is_missing := np.isnan(shares)).any():
            raise ValueError(
                f"priors has no share for {preview(classes[is_missing])}. The classes "
                f"are {preview(classes)}; got {list(given)[:10]}."
            )
        return shares / shares.sum()

    def adapt(self, X: Data) -> Self:
        """Estimate the classes' shares among unlabelled rows, and use them from now on.

        The estimate is by maximum likelihood, pulled slightly toward the old shares (by
        half a row for each class). Each call starts afresh, and replaces `priors_`. If
        a change of shares alone cannot explain the rows' probabilities, it warns, and
        restores the shares that `fit` set.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict or Dataset
            New rows, in any form that the inner estimator takes.

        Returns
        -------
        self : object
        """
        self._check_fitted()
        chain = self._inner_chain(self._predictor(), self.classes_)
        (proba,) = chain.collect(check_rows(X), lambda block: block.proba)
        source = self.source_priors_
        self.priors_ = shares = estimate_priors(proba, source)
        changes = (proba * (shares / source)).argmax(axis=1) != proba.argmax(axis=1)
        is_drastic = changes.mean() > 0.5  # so a smaller misfit matters
        tolerance = 0.03 if is_drastic else 0.1
        explain = [m.explains(proba, shares, tolerance) for m in self._mixtures]
        if explain and not any(explain):
            given = self._given_shares(self.classes_)
            self.priors_ = source.copy() if given is None else given
            warn(
                AssumptionWarning,
                "New shares of the classes do not explain these rows, so the shares "
                "from fit are kept. Either the rows of each class no longer look as "
                "they did, or fit was given a frozen estimator's own training rows. "
                "Calibrate on new labelled rows.",
            )
        elif is_drastic and not explain:
            warn(
                AssumptionWarning,
                "The new shares change the class of most rows, and this model cannot "
                "check them, because it kept no rows that were new to its estimator. "
                "Fit it again, on rows that are new to a frozen estimator.",
            )
        return self

    def _extend(self, chain: Chain) -> Chain:
        with np.errstate(divide="ignore"):
            shift = np.log(self.priors_ / self.source_priors_)
        return (
            chain.then(Reweight(shift)).favouring(self._tilt) if shift.any() else chain
        )


def _source_shares(proba: Array, rows: FitData, classes: Array) -> Array:
    """Return the shares that a model assumes: as a rule, its mean probabilities."""
    true = None if rows.y is None else encode(rows.y, classes)
    if true is not None and describe_bias(proba, true, rows.weights, classes):
        return _implied_shares(proba, true, check_weights(rows.weights, len(true)))
    return np.average(proba, axis=0, weights=rows.weights)


def _implied_shares(proba: Array, true: Array, weights: Array) -> Array:
    """Return the shares that a model assumes, after class weights or resampling.

    Reweighting from them to the true shares makes the mean probabilities right.
    """
    seen = np.bincount(true, weights, proba.shape[1]) + 0.5
    seen, factors = seen / seen.sum(), np.ones(proba.shape[1])
    for _ in range(200):
        mean = factors * ((weights / (proba @ factors)) @ proba) / weights.sum()
        factors = (factors * seen / np.maximum(mean, 1e-12)).clip(1e-6, 1e6)
    return seen / factors / np.sum(seen / factors)


def estimate_priors(proba: Array, source: Array) -> Array:
    """Return the likeliest shares, by expectation maximisation."""
    ratios, priors = proba / source, source
    pseudo_rows = source * len(source) / 2
    for _ in range(_MAX_STEPS):
        counts = priors * (ratios.T @ (1 / (ratios @ priors))) + pseudo_rows
        before, priors = priors, counts / counts.sum()
        if np.abs(priors - before).max() < 1e-7:
            return priors
    warn(
        ConvergenceWarning,
        "The estimate of the shares did not converge, since the classifier hardly "
        "tells the classes apart. Pass known shares as `priors` instead.",
    )
    return priors
