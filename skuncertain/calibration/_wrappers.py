"""Meta-estimators that calibrate a classifier on rows it did not train on."""

from abc import abstractmethod
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils.parallel import Parallel, delayed

from .._arrays.labels import distinct, encode, is_among
from .._arrays.logits import make_finite
from .._arrays.rows import spread_rows, take_rows
from .._arrays.splits import Split, is_holdout, make_folds, make_holdout
from .._arrays.validation import check_weights
from .._base import NESTING_ORDER, BaseWrapper
from .._fit.bias import describe_bias
from .._fit.trainer import Training
from .._messages import warn
from .._model.description import Description
from .._model.predictor import Predictor
from .._seeding import draw_seed
from .._steps.answers import sample_answers
from .._steps.block import Block
from .._steps.chain import Chain, Step
from .._steps.probabilities import Calibrate, CorrectBySubgroup
from .._steps.subgroups import By, find_subgroups, subgroup_input
from .._typing import Array, Data, Estimator, RandomState
from ..exceptions import AssumptionWarning, SampleSizeWarning
from ..shift._mixture import Mixture
from ._scaling import BaseScaling, MatrixScaling, TemperatureScaling
from ._subgroups import fit_corrections
from ._train_split import fit_with_validation

# For each answer: its logits, its label, its row, and its position in that row.
Answers = tuple[Array, ...]


class BaseCalibrated(BaseWrapper):
    """Fits a scaling to held-out logits. A subclass says which scaling."""

    cv: Any
    by: By | None
    n_jobs: int | None
    _corrections: Any
    subgroups_: Any

    # With metadata routing on, request `groups` by default, as GroupKFold does.
    __metadata_request__fit: ClassVar = {"groups": True}

    @abstractmethod
    def _make_calibrator(self, n_classes: int) -> BaseScaling:
        """Return an unfitted scaling, or refuse the parameters before any training."""

    def fit(
        self,
        X: Data,
        y: Data | None = None,
        sample_weight: Data | None = None,
        *,
        groups: Data | None = None,
        **fit_params: Any,
    ) -> Self:
        """Train the estimator, and calibrate it on rows that it did not train on.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, Dataset or DataLoader
            Rows in any form that the estimator takes.
        y : array-like of shape (n_samples,)
            Labels. Optional if X is a Dataset that holds them.
        sample_weight : array-like of shape (n_samples,), default=None
            Weights for the calibration, and for the estimator if it takes them, as
            `TabularNet` does. A plain skorch net does not, which gives a warning.
        groups : array-like of shape (n_samples,), default=None
            With a float or an int as `cv`, no group is split between training and
            calibration. A splitter receives them.
        **fit_params : dict
            Passed to the estimator's `fit`.

        Returns
        -------
        self : object
        """
        params = fit_params | {"sample_weight": sample_weight}
        return self._check_and_fit(X, y, params, groups)

    def _check_params(self, template: Description) -> None:
        shifts = (wrapper._shifts_priors for wrapper in template.wrappers)
        if not template.is_trained and any(shifts):
            raise TypeError(
                "Calibrating on the training rows would undo PriorShiftClassifier. "
                + NESTING_ORDER
            )

    def _fit(self, training: Training, rng: np.random.RandomState) -> Predictor:
        X, y, holdout = training.X, training.y, is_holdout(self.cv)
        n_classes = len(distinct(y)) if y.ndim == 1 else 2
        if y.ndim > 1 and self.by is not None:
            raise TypeError(
                "A calibrator's by takes only one label a row, but y has several. "
                "Leave by=None."
            )
        calibrator, weights = self._make_calibrator(n_classes), training.weights
        seed = draw_seed(rng)
        subgroups, of_row = find_subgroups(self.by, X)  # a bad `by` fails early
        if training.template.is_trained:
            predictor = training.fit(seed)
            classes = training.classes(predictor)
            answers = _read(predictor, X, y, classes)
        elif isinstance(self.cv, str) and self.cv == "train_split":
            predictor, of_valid, X, y, positions = fit_with_validation(training, seed)
            classes = training.classes(predictor)
            answers = _read(of_valid, X, y, classes)
            if positions is None and self.by is not None:
                raise ValueError(
                    "`by` finds subgroups among the rows of X, but the net validates "
                    "on a predefined set of its own. Use a float or an int as cv."
                )
            of_row = np.zeros(len(y), int) if positions is None else of_row[positions]
            is_weighted = weights is not None and positions is not None
            weights = weights[positions] if is_weighted else None  # type: ignore[index]
        elif holdout:
            split = make_holdout(self.cv, y, training.groups, rng)
            predictor = training.fit(seed, split[0])
            classes = training.classes(predictor)
            answers = _read_held_out(predictor, X, y, split, classes)
        else:
            folds = make_folds(self.cv, X, y, training.groups)
            predictor = training.fit(seed)
            classes = training.classes(predictor)
            parts = Parallel(n_jobs=self.n_jobs)(
                delayed(_cross_fit)(training, seed, fold, classes) for fold in folds
            )
            answers = tuple(map(np.concatenate, zip(*parts, strict=True)))

        logits, labels, rows, columns = answers
        weights = None if weights is None else weights[rows]
        self.subgroups_ = self._corrections = None
        if (task := predictor.task) is not None:
            calibrator.set_params(
                labels=classes if task.labels is None else task.labels
            )
            n_labels = 0 if task.labels is None else len(task.labels)
            self.calibrator_ = calibrator._fit_answers(
                logits, labels, weights, rows, columns, n_labels
            )
            return predictor
        true = encode(y, classes)[rows]  # a frozen estimator must know every label
        calibrator.set_params(labels=classes)
        apart: Array | slice = slice(None)
        if training.groups is not None:  # only rows of different groups are independent
            apart = np.unique(np.asarray(training.groups)[rows], return_index=True)[1]
        self.calibrator_ = calibrator._fit(logits, labels, weights, apart)
        if self.by is not None:
            present, of_row = np.unique(of_row[rows], return_inverse=True)
            self.subgroups_ = [subgroups[i] for i in present]
            self._fit_subgroups(logits, true, check_weights(weights, len(true)), of_row)

        # Summarise the held-out rows for the check in `PriorShiftClassifier.adapt`.
        few = spread_rows(len(rows), min(2**14, 2**20 // len(classes)))
        proba = self._calibrate(logits[few], of_row[few])
        weights = None if weights is None else weights[few]
        self._mixture = Mixture.fit(proba, true[few], weights)
        return predictor

    def _fit_subgroups(
        self, logits: Array, true: Array, weights: Array, of_row: Array
    ) -> None:
        log_proba = self.calibrator_._log_proba(logits)
        has_intercepts = hasattr(self.calibrator_, "intercept_")
        self._corrections = fit_corrections(
            log_proba, true, weights, of_row, has_intercepts
        )
        if has_intercepts:
            return
        proba, classes = self._calibrate(logits, of_row), self.calibrator_.classes_
        for i, name in enumerate(self.subgroups_ or ()):
            rows = np.flatnonzero((of_row == i) & (weights > 0))
            if len(rows) and (
                bias := describe_bias(proba[rows], true[rows], weights[rows], classes)
            ):
                warn(
                    AssumptionWarning,
                    f"{bias} That is in the subgroup {name!r}, and a temperature "
                    "cannot correct it. Use MatrixCalibratedClassifier with this `by`.",
                )
                return

    def _calibrate(self, logits: Array, of_row: Array) -> Array:
        block = Block(logits, None, {"subgroup": lambda: of_row[:, None]})
        for step in self._steps("subgroup"):
            block = step(block)
        return block.proba

    def _steps(self, subgroup: str) -> list[Step]:
        steps: list[Step] = [Calibrate(self.calibrator_._scale)]
        if self._corrections is not None:
            steps.append(CorrectBySubgroup(subgroup, *self._corrections))
        return steps

    def _extend(self, chain: Chain) -> Chain:
        name = f"subgroup {id(self)}"
        if self._corrections is not None:
            chain = chain.after(subgroup_input(name, self.by, self.subgroups_))
        return chain.then(*self._steps(name))


def _read(predictor: Predictor, X: Data, y: Array, classes: Array) -> Answers:
    chain = predictor.chain(classes)
    if predictor.task is not None:
        log_proba, *rest = sample_answers(chain, X, y, predictor.task, len(classes))
        return make_finite(log_proba), *rest
    (logits,) = chain.collect(X, lambda block: make_finite(block.log_proba))
    return logits, y, np.arange(len(y)), np.zeros(len(y), int)


def _read_held_out(
    predictor: Predictor, X: Data, y: Array, split: Split, classes: Array
) -> Answers:
    """Read the held-out rows that can be calibrated on."""
    train, held = split
    if y.ndim == 1 and not (learnt := is_among(y[held], y[train])).all():
        warn(
            SampleSizeWarning,
            f"{np.sum(~learnt)} held-out rows are of a class that their split left out "
            "of training, so they are not used for calibration. Use a stratified cv, "
            "or more rows of the rare classes.",
        )
        held = held[learnt]
    if not len(held):
        return np.empty((0, len(classes))), y[held], held, held
    logits, labels, rows, columns = _read(
        predictor, take_rows(X, held), y[held], classes
    )
    return logits, labels, held[rows], columns


def _cross_fit(training: Training, seed: int, fold: Split, classes: Array) -> Answers:
    predictor = training.fit_fold(seed, fold[0])
    return _read_held_out(predictor, training.X, training.y, fold, classes)


class TemperatureCalibratedClassifier(BaseCalibrated):
    """Calibrate a classifier by dividing its logits by one learned temperature.

    This corrects a model that is too confident, or not confident enough, and never
    changes the predicted class. The temperature minimises the log loss on rows that the
    model did not train on [1]_. For a sampler, such as MC dropout, the logits are the
    logarithms of its mean probabilities.

    Read more in the :doc:`User Guide </calibration>`.

    Parameters
    ----------
    estimator : estimator, default=None
        A skorch classifier, a sampler, any classifier with `predict_proba`, or a
        `Pipeline` that ends in one. It is cloned and trained, unless it is inside a
        `FrozenEstimator`. `None` means :class:`MLPNet`.
    by : str, int or callable, default=None
        Calibrates subgroups separately: a column of X, or a function of X that returns
        each row's subgroup, for up to 1,000 subgroups. Each one's calibration is shrunk
        toward that of all rows, which also serves any subgroup not seen in `fit`.
        Missing values form the subgroup `None`.
    cv : float, int, splitter, iterable of splits or "train_split", default=0.2
        Chooses the rows to calibrate on. A float holds out that share, stratified, so
        the net trains once. "train_split" uses the net's own validation rows. Anything
        else calibrates on out-of-fold logits, and trains the final net on all rows.
        A frozen estimator is calibrated on all rows, whatever `cv` is.
    output : {"auto", "logits", "proba", "log_proba"}, default="auto"
        What the module returns. "auto" decides from the net's criterion.
    n_jobs : int, default=None
        Number of folds to fit at once.
    random_state : int, RandomState instance or None, default=None
        Controls the holdout and the training.

    Attributes
    ----------
    temperature_ : float
        Above 1 for an overconfident net. With `by`, it is the shared one.
    subgroups_ : list or None
        The subgroups of `by` that had rows to calibrate on.
    calibrator_ : TemperatureScaling
        The fitted scaling.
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
    skuncertain.MatrixCalibratedClassifier : Also corrects a bias toward some classes.
    skuncertain.calibration.TemperatureScaling : The same method, for saved logits.
    sklearn.calibration.CalibratedClassifierCV : Offers sigmoid and isotonic methods.

    References
    ----------
    .. [1] C. Guo, G. Pleiss, Y. Sun and K. Q. Weinberger, "On calibration of modern
       neural networks", ICML, 2017.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from skuncertain import TemperatureCalibratedClassifier
    >>> X, y = load_digits(return_X_y=True)
    >>> model = TemperatureCalibratedClassifier(random_state=0).fit(X, y)
    >>> model.predict_proba(X[:2]).shape
    (2, 10)
    >>> 0.5 < model.temperature_ < 2
    True
    """

    def __init__(
        self,
        estimator: Estimator | None = None,
        *,
        by: By | None = None,
        cv: Any = 0.2,
        output: str = "auto",
        n_jobs: int | None = None,
        random_state: RandomState = None,
    ) -> None:
        self.estimator = estimator
        self.by = by
        self.cv = cv
        self.output = output
        self.n_jobs = n_jobs
        self.random_state = random_state

    def _make_calibrator(self, n_classes: int) -> BaseScaling:
        return TemperatureScaling()

    @property
    def temperature_(self) -> float:
        return self.calibrator_.temperature_


class MatrixCalibratedClassifier(BaseCalibrated):
    """Calibrate a classifier class by class, which can remove a bias toward some.

    Such a bias often comes from class weights or resampling. The method is structured
    matrix scaling [1]_, fitted on rows that the model did not train on. Unlike a
    temperature, it may change the predicted class.

    Read more in the :doc:`User Guide </calibration>`.

    Parameters
    ----------
    estimator, by, cv, output, n_jobs, random_state : optional
        See :class:`TemperatureCalibratedClassifier`. A subgroup's own calibration is a
        temperature and an intercept for each class, after the shared one.
    structure : {"matrix", "vector", "intercept"}, default="matrix"
        "intercept" is one positive temperature and an intercept for each class, which
        suits few rows, but is refused for multilabel. "vector" gives each class its own
        slope too. "matrix" also lets one class's logit correct another's, and takes up
        to 300 classes.

    Attributes
    ----------
    calibrator_ : MatrixScaling
        The fitted scaling.
    estimator_ : estimator
        The trained estimator.
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted. Other attributes are as in
        :class:`TemperatureCalibratedClassifier`.

    See Also
    --------
    skuncertain.TemperatureCalibratedClassifier : Never changes the predicted class.
    skuncertain.calibration.MatrixScaling : The same method, for saved logits.
    skuncertain.PriorShiftClassifier : Adjusts to new class shares without labels.

    References
    ----------
    .. [1] E. Berta et al., "Structured matrix scaling for multi-class calibration",
       arXiv:2511.03685, 2025.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from skuncertain import MatrixCalibratedClassifier
    >>> X, y = load_digits(return_X_y=True)
    >>> model = MatrixCalibratedClassifier(random_state=0).fit(X, y)
    >>> model.calibrator_.coef_.shape
    (10, 10)
    """

    def __init__(
        self,
        estimator: Estimator | None = None,
        *,
        structure: str = "matrix",
        by: By | None = None,
        cv: Any = 0.2,
        output: str = "auto",
        n_jobs: int | None = None,
        random_state: RandomState = None,
    ) -> None:
        self.estimator = estimator
        self.structure = structure
        self.by = by
        self.cv = cv
        self.output = output
        self.n_jobs = n_jobs
        self.random_state = random_state

    def _make_calibrator(self, n_classes: int) -> BaseScaling:
        calibrator = MatrixScaling(self.structure)
        calibrator._check_structure(n_classes)
        return calibrator
