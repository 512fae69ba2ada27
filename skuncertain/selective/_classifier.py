"""A classifier that says which of its predictions need a person."""

from collections.abc import Mapping
from itertools import compress
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from .._arrays.answers import Task, refuse_many
from .._arrays.labels import encode, find_columns, preview, refuse_padding
from .._arrays.logits import pick
from .._arrays.validation import FEWEST_STORED, check_fraction, check_weights
from .._fit.data import FitData
from .._fit.outputs import UNTUNED, Outputs
from .._fit.splits import Need, check_single_split
from .._fit.trainer import Trainer
from .._messages import warn
from .._model.description import Description, describe
from .._model.rules import has_rule
from .._step_wrapper import StepWrapper
from .._steps.answers import reduce_answers, share_wrong
from .._steps.block import Block, score_named
from .._steps.chain import Chain
from .._steps.decisions import Review
from .._steps.subgroups import By, find_subgroups, subgroup_input, subgroups_of
from .._typing import Array, Data, Estimator, Measure, MemoryLike, RandomState
from ..exceptions import DataWarning
from ._costs import cost_matrix
from ._joint_thresholds import fit_thresholds
from ._promises import Budget, Promise, Rates, check_rates, promises_of
from ._weighting import weigh


class SelectiveClassifier(StepWrapper):
    """Accept the surest predictions, and leave the rest for review.

    `predict` returns a label for every row, and :meth:`accept` says which to trust:
    those whose uncertainty is at most a threshold [1]_. The threshold is set on rows
    that the estimator never saw. It either meets a budget (`review_fraction`), or keeps
    promises about errors (`max_error`) [2]_ and misses (`max_miss`) [3]_.

    Promises hold for new rows, or `groups` of rows, that are drawn independently from
    the same population as the held-out ones. A prediction that no promise applies to is
    accepted. Around a :class:`NoveltyAwareClassifier`, an unfamiliar row is never
    accepted, and counts toward the budget.

    Read more in the :doc:`User Guide </review>`.

    Parameters
    ----------
    estimator : estimator, default=None
        A net, a sampler, a calibrator, any classifier with `predict_proba`, or a
        `Pipeline` that ends in one. It is cloned and trained, unless it is inside a
        `FrozenEstimator`. `None` means :class:`MLPNet`.
    review_fraction : float, default=0.2
        The share of rows to send to review. Unused with `max_error` or `max_miss`.
    max_error : float or dict, default=None
        Promises that at most this share of the accepted rows is wrong. `{label: rate}`
        promises the same for the accepted rows that are *predicted* as that label.
    max_miss : dict or float, default=None
        `{label: rate}` promises that, of all rows that *truly* have the label, at most
        this share is accepted with another label. A float applies to every class.
        For a multilabel model, a label is missed where it is predicted absent.
    max_wrong_share : float, default=0.0
        For rows with many answers, such as labels or tokens: a row counts as wrong if
        more than this share of its answers is wrong. At 0, a row's uncertainty is the
        highest among its answers; above 0, it is their mean.
    confidence_level : float, default=0.9
        The probability, over draws of the held-out rows, that all promises hold.
    costs : dict or array-like of shape (n_classes, n_classes), default=None
        `{(true, predicted): cost}`, where other errors cost 1, or an array with a row
        for each true class. `predict` then gives the label of least expected cost.
    by : str, int or callable, default=None
        A column of X, or a function of X that returns each row's subgroup, for up to
        1,000 subgroups. The budget or each promise then holds within every subgroup.
        Missing values form the subgroup `None`, and one that had under five rows goes
        to review.
    measure : str or callable, default="least_confidence"
        The uncertainty to compare with the threshold; see :meth:`predict_uncertainty`,
        which returns it under `measure="review"`. With `costs`, a threshold or class
        weights, the default and "auto" mean the expected cost.
    cv : "auto" or float, default="auto"
        Chooses the rows that set the threshold. Under "auto", a budget shares the net's
        validation rows or, if it has none, one holdout of a fifth with the wrappers
        inside. A promise gets a random 30% of its own, or 70% if it shares a frozen
        model's rows with a wrapper inside. A float holds out that share. A frozen
        estimator uses all rows, which must be new to it. Folds are refused, since a
        refit would void the promise.
    shuffle : bool, default=True
        `False` holds out the last rows, for data in time order. The outermost wrapper's
        setting rules.
    output : {"auto", "logits", "proba", "log_proba"}, default="auto"
        What the module returns. "auto" decides from the net's criterion.
    memory : str, path or joblib.Memory, default=None
        A folder that keeps trained estimators; see
        :class:`TemperatureCalibratedClassifier`.
    random_state : int, RandomState instance or None, default=None
        Controls the holdout, the training and the order of the tests.

    Attributes
    ----------
    threshold_ : float, ndarray of shape (n_classes,) or dict
        The largest uncertainty that is accepted, `-inf` if none is, or `inf` if all
        are. Promises about classes give one for each predicted class, and `by` gives a
        dict by subgroup. A multilabel model with `max_miss` has one for each label,
        which applies where that label is predicted absent, and a last one for all rows.
    evidence_ : dict of lists
        A table of what was seen on the held-out rows, with a line for each promise in
        each subgroup. The keys are `promise`, `label`, `subgroup`, `limit`, `rows`,
        `errors` and `threshold`, and the observed rate is `errors / rows`. For a
        budget, `rows` counts the accepted rows. With groups or weights the counts are
        weighted, such that the heaviest group or row counts 1.
    costs_ : ndarray of shape (n_classes, n_classes) or None
        The costs, with a row for each true class and a column for each predicted one.
    measure_ : str or callable
        The measure, with "auto" resolved. It is "review" for the expected cost.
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

    See Also
    --------
    skuncertain.NoveltyAwareClassifier : Flags rows that are unlike the training data.
    skuncertain.metrics.risk_coverage_curve : The error rate at every share accepted.
    skuncertain.monitoring.Monitor : Checks that the promises still hold in use.

    References
    ----------
    .. [1] Y. Geifman and R. El-Yaniv, "Selective classification for deep neural
       networks", NeurIPS, 2017.
    .. [2] A. N. Angelopoulos, S. Bates, E. J. Candès, M. I. Jordan and L. Lei, "Learn
       then Test: calibrating predictive algorithms to achieve risk control",
       The Annals of Applied Statistics, 2025.
    .. [3] X. Tong, Y. Feng and J. J. Li, "Neyman-Pearson classification algorithms and
       NP receiver operating characteristics", Science Advances, 2018.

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

    _measures = ("review",)
    _columns: ClassVar = {"accepted": bool}

    def __init__(
        self,
        estimator: Estimator | None = None,
        *,
        review_fraction: float = 0.2,
        max_error: Rates | None = None,
        max_miss: Rates | None = None,
        max_wrong_share: float = 0.0,
        confidence_level: float = 0.9,
        costs: Data | None = None,
        by: By | None = None,
        measure: Measure = "least_confidence",
        cv: float | str = "auto",
        shuffle: bool = True,
        output: str = "auto",
        memory: MemoryLike = None,
        random_state: RandomState = None,
    ) -> None:
        self.estimator = estimator
        self.review_fraction = review_fraction
        self.max_error = max_error
        self.max_miss = max_miss
        self.max_wrong_share = max_wrong_share
        self.confidence_level = confidence_level
        self.costs = costs
        self.by = by
        self.measure = measure
        self.cv = cv
        self.shuffle = shuffle
        self.output = output
        self.memory = memory
        self.random_state = random_state

    @property
    def _has_promise(self) -> bool:
        return self.max_error is not None or self.max_miss is not None

    def _limits(self) -> dict[str, Any]:
        """Return the settings that state the budget or the promises, for an export."""
        names = (
            ["max_error", "max_miss", "confidence_level"]
            if self._has_promise
            else ["review_fraction"]
        )
        given = {name: getattr(self, name) for name in [*names, "by"]}
        given["max_wrong_share"] = self.max_wrong_share or None
        return {
            name: {str(k): v for k, v in value.items()}
            if isinstance(value, Mapping)
            else value
            for name, value in given.items()
            if value is not None
        }

    def _check_params(self, template: Description) -> None:
        if not self._has_promise:
            check_fraction(self.review_fraction, "review_fraction")
        check_rates(self.max_error, "max_error")
        check_rates(self.max_miss, "max_miss")
        if not (
            isinstance(share := self.max_wrong_share, Real) and 0 <= float(share) < 1
        ):
            raise ValueError(
                f"max_wrong_share must be from 0 to below 1; got {share!r}."
            )
        check_fraction(self.confidence_level, "confidence_level")
        template.resolve(self.measure)
        check_single_split(self.cv)

    def _check_rows(self, trainer: Trainer) -> None:
        find_subgroups(self.by, trainer.data.X)
        if not trainer.template.is_trained and trainer.data.y.ndim == 1:
            self._read_terms(trainer.expected_classes())

    def _need(self) -> Need:
        return Need(self.cv, promises=self._has_promise, takes_unlabelled=True)

    def _ranks_by(self, model: Description) -> Measure | None:
        """Return the named measure that alone orders the rows, if there is one."""
        is_plain = self.costs is None and not has_rule(model)
        return (
            model.resolve(self.measure)
            if is_plain and isinstance(self.measure, str)
            else None
        )

    def _fit_step(self, outputs: Outputs) -> None:
        data, classes, task, rng = (
            outputs.data,
            outputs.classes,
            outputs.task,
            outputs.rng,
        )
        model = describe(self.estimator_)
        subgroups, of_row = self._find_subgroups(outputs)
        self.costs_, promises = self._read_terms(classes, task)
        self._reduce = "mean" if self.max_wrong_share else "max"
        self.measure_ = model.resolve(self.measure)
        has_costs = self.costs is not None or outputs.chain.offsets is not None
        if has_costs and task is None and self.measure in ("least_confidence", "auto"):
            self.measure_ = "review"
        chain = self._review(outputs.chain, np.inf)
        if task is None:
            reducers = score_named("decision"), score_named("review"), _doubt
            predicted, *scores = chain.collect(data.X, *reducers)
            true = _true_columns(data, predicted, classes)
            found = [true, predicted, true != predicted, *scores]
            counts: Array = np.ones(len(data), bool)
            predictions: Array = np.arange(len(classes))
        else:
            *found, counts = self._judge_rows(chain, data.X, data.y, task)
            # A prediction for each threshold: each label absent in turn, then none.
            predictions = 1 - np.eye(found[0].shape[1] + 1)[:, :-1]
        if self._has_promise:
            outputs.refuse_training_rows(model)
        outcomes = weigh(found, data, model, self._has_promise)
        counts &= check_weights(data.weights, len(data)) > 0
        parts = {
            name: outcomes.take(counts & (of_row == i))
            for i, name in enumerate(subgroups)
        }
        are_named = self.by is not None
        thresholds, self.evidence_ = fit_thresholds(
            promises, parts, predictions, self.confidence_level, rng, are_named
        )
        if "familiar" in model.columns:  # infinity is never accepted
            thresholds = thresholds.clip(max=np.finfo(float).max)
        is_by_class = any(promise.label is not None for promise in promises)
        each = list(thresholds) if is_by_class else thresholds[:, 0].tolist()
        by_subgroup = dict(zip(subgroups, each, strict=True))
        self.threshold_: Any = each[0] if self.by is None else by_subgroup

    def _find_subgroups(self, outputs: Outputs) -> tuple[list[Any], Array]:
        """Return the subgroups worth naming, and each held-out row's index or -1."""
        if self.by is None:
            return find_subgroups(None, outputs.data.X)
        found, of_row = find_subgroups(self.by, outputs.whole.X)
        known = list(compress(found, np.bincount(of_row) >= FEWEST_STORED))
        if not known:
            raise ValueError(f"by gives no subgroup of {FEWEST_STORED} rows or more.")
        positions = {name: position for position, name in enumerate(known)}
        names = subgroups_of(self.by, outputs.data.X)
        return known, np.array([positions.get(name, -1) for name in names])

    def _judge_rows(self, chain: Chain, X: Data, y: Array, task: Task) -> list[Array]:
        """Return what the model did with many answers, and which rows have a label."""
        n_labels = 0 if task.labels is None else len(task.labels)

        def labels(answers: Array) -> Array:
            return answers.reshape(len(answers), -1)[:, :n_labels].copy()

        def doubt(block: Block) -> Array:
            each = reduce_answers(_doubt(block), block, None)
            return 1 - np.prod(1 - each.reshape(len(each), -1), axis=1)

        share, predicted, uncertainty, doubts = share_wrong(
            chain,
            X,
            y,
            task,
            lambda b: labels(b.decision),
            score_named("review"),
            doubt,
        )
        doubts *= self.max_wrong_share == 0  # they assume that no answer may be wrong
        is_wrong = share > self.max_wrong_share + 1e-12
        return [labels(y), predicted, is_wrong, uncertainty, doubts, share >= 0]

    def _read_terms(
        self, classes: Array, task: Task | None = None
    ) -> tuple[Array | None, list[Promise]]:
        if self.costs is not None:
            refuse_many(task, "SelectiveClassifier with costs")
        if isinstance(self.max_error, Mapping):
            refuse_many(task, "A max_error for each label")
        if task is not None and task.labels is not None:
            classes = task.labels
        elif self.max_miss is not None:
            refuse_many(task, "Unless the model is multilabel, max_miss")
        costs = None if self.costs is None else cost_matrix(self.costs, classes)
        promises = promises_of(self.max_error, self.max_miss, classes)
        return costs, promises or [Budget(self.review_fraction)]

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

    def _review(self, chain: Chain, thresholds: Any, name: str | None = None) -> Chain:
        terms = self.measure_, self.costs_, thresholds, name, self._reduce
        return chain.then(Review(*terms, chain.offsets))._replace(offsets=None)

    def _extend(self, chain: Chain) -> Chain:
        if self.by is None:
            return self._review(chain, self.threshold_)
        known = np.reshape([*self.threshold_.values()], (len(self.threshold_), -1))
        if self._task is None:
            known = np.broadcast_to(known, (len(known), len(self.classes_)))
        table = np.vstack([known, np.full(known.shape[1], -np.inf)])  # unseen subgroups
        name = f"subgroup {id(self)}"
        chain = chain.after(subgroup_input(name, self.by, self.threshold_))
        return self._review(chain, table, name)


def _doubt(block: Block) -> Array:
    """Return the model's own chance that each decision is wrong.

    It orders the tests of a promise, so nothing fitted on the same rows may shape it.
    """
    return 1 - pick(block.scores[UNTUNED](), block.decision)


def _true_columns(data: FitData, predicted: Array, classes: Array) -> Array:
    """Return each label's index in `classes`, or -1 (always an error) if unknown."""
    if data.has_label is not None and not data.has_label.any():
        return predicted
    refuse_padding(y := data.y, classes)
    columns = find_columns(y, classes)
    if columns.max() < 0:
        return encode(y, classes)  # raises an error that explains the mismatch
    if columns.min() < 0:
        warn(
            DataWarning,
            "y has labels that the model does not know, so their rows count as errors: "
            f"{preview(np.unique(y[columns < 0]))}.",
        )
    return columns
