"""Meta-estimators that calibrate a classifier on rows it did not train on."""

from abc import abstractmethod
from typing import Any

import numpy as np

from .._arrays.labels import distinct, encode
from .._arrays.logits import log_softmax, pick
from .._arrays.validation import FEWEST_STORED, check_option, check_weights
from .._base import NESTING_ORDER
from .._fit.bias import describe_bias, is_overfitted
from .._fit.outputs import Outputs
from .._fit.trainer import Trainer
from .._messages import warn
from .._model.description import Description, describe
from .._step_wrapper import StepWrapper
from .._steps.block import Block
from .._steps.chain import Chain, Step
from .._steps.measures import reads_proba
from .._steps.probabilities import Calibrate, CorrectBySubgroup, Reweight
from .._steps.subgroups import By, find_subgroups, subgroup_input
from .._typing import Array, Estimator, Measure, MemoryLike, RandomState
from ..exceptions import AssumptionWarning
from ._class_weights import fit_share
from ._scaling import BaseScaling, MatrixScaling, TemperatureScaling
from ._shrinkage import ShrunkTemperature
from ._subgroups import fit_corrections


class BaseCalibrated(StepWrapper):
    """Fits a scaling to held-out logits. A subclass says which scaling."""

    cv: Any
    by: By | None
    n_jobs: int | None
    _corrections: Any
    _tilt: Any  # what the model's class weights add to its logits, or None
    subgroups_: Any
    _takes_scores = True

    @abstractmethod
    def _make_calibrator(self, outputs: Outputs) -> BaseScaling:
        """Return an unfitted scaling."""

    def _check_params(self, template: Description) -> None:
        shifts = (wrapper._shifts_priors for wrapper in template.wrappers)
        if not template.is_trained and any(shifts):
            raise TypeError(
                "Calibrating on the training rows would undo PriorShiftClassifier. "
                + NESTING_ORDER
            )

    def _check_rows(self, trainer: Trainer) -> None:
        if trainer.data.y.ndim > 1 and self.by is not None:
            raise TypeError(
                "A calibrator's by takes only one label a row, but y has several. "
                "Leave by=None."
            )
        find_subgroups(self.by, trainer.data.X)

    def _fit_step(self, outputs: Outputs) -> None:
        data, classes, task = outputs.data, outputs.classes, outputs.task
        logits, labels, rows, columns = outputs.answers()
        weights = check_weights(data.weights, len(data))[rows]
        calibrator = self._make_calibrator(outputs).set_params(labels=self.classes_)
        # A frozen estimator must know every label.
        true = encode(labels, classes) if task is None else labels.astype(int)
        if task is None and is_overfitted(np.exp(log_softmax(logits)), true, 4):
            outputs.refuse_training_rows(describe(self.estimator_))
        self.subgroups_ = self._corrections = None
        self._tilt = outputs.log_class_weights(self)
        if self._tilt is not None:
            each = self._tilt[columns] if self._tilt.ndim > 1 else self._tilt
            each = np.broadcast_to(each, logits.shape)
            self._tilt = self._tilt * (share := fit_share(logits, true, weights, each))
            if isinstance(calibrator, TemperatureScaling):  # see `_extend`
                weights = weights * np.exp(share * pick(each, true))
        if task is not None:
            n_labels = task.n_labels if task.labels is None else len(task.labels)
            if task.label_axis is not None:
                size = data.y[0].size // n_labels
                columns = (
                    columns // size if task.label_axis == 1 else columns % n_labels
                )
                calibrator.set_params(labels=None)
            self.calibrator_ = calibrator._fit_answers(
                logits, labels, weights, rows, columns, n_labels
            )
            return
        apart: Array | slice = slice(None)
        if data.groups is not None:  # only rows of different groups are independent
            apart = np.unique(data.groups[rows], return_index=True)[1]
        self.calibrator_ = calibrator._fit(logits, labels, weights, apart)
        if self.by is not None:
            subgroups, of_row = find_subgroups(self.by, data.X)
            is_kept = np.bincount(of_row := of_row[rows])[of_row] >= FEWEST_STORED
            present, of_row = np.unique(of_row[is_kept], return_inverse=True)
            self.subgroups_ = [subgroups[i] for i in present]
            if self.subgroups_:
                self._fit_subgroups(
                    logits[is_kept], true[is_kept], weights[is_kept], of_row
                )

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
        axis = self._task and self._task.label_axis
        steps: list[Step] = [Calibrate(self.calibrator_._scale, axis == 1)]
        if self._corrections is not None:
            steps.append(CorrectBySubgroup(subgroup, *self._corrections))
        return steps

    def _extend(self, chain: Chain) -> Chain:
        name = f"subgroup {id(self)}"
        if self._corrections is not None:
            chain = chain.after(subgroup_input(name, self.by, self.subgroups_))
        chain = chain.then(*self._steps(name)).favouring(self._tilt)
        # A temperature is fitted under the class weights, which then come out. So the
        # offsets give back exactly the net's decisions. Intercepts need no such help.
        if self._tilt is not None and isinstance(self.calibrator_, TemperatureScaling):
            return chain.then(Reweight(-self._tilt))
        return chain


class TemperatureCalibratedClassifier(BaseCalibrated):
    """Calibrate a classifier by dividing its logits by one learned temperature.

    This corrects a model that is too confident, or not confident enough, and never
    changes the predicted class. The temperature minimises the log loss on rows that the
    model did not train on [1]_. By default those are the net's own validation rows, so
    the net is the one that would have been trained alone. For a sampler, such as MC
    dropout, the logits are the logarithms of its mean probabilities.

    If the model was trained with class weights or resampling, their effect is taken out
    of the probabilities, and `predict` still gives the model's own answers.

    Read more in the :doc:`User Guide </calibration>`.

    Parameters
    ----------
    estimator : estimator, default=None
        A skorch classifier, a sampler, any classifier with `predict_proba` or
        `decision_function`, or a `Pipeline` that ends in one. It is cloned and trained,
        unless it is inside a `FrozenEstimator`. `None` means :class:`MLPNet`.
    by : str, int or callable, default=None
        Calibrates subgroups separately: a column of X, or a function of X that returns
        each row's subgroup, for up to 1,000 subgroups. Each one's calibration is shrunk
        toward that of all rows, which also serves any subgroup not seen in `fit`.
        Missing values form the subgroup `None`.
    shrinkage : bool or "auto", default="auto"
        Whether to pull the temperature toward 1, and mix in a little of the uniform
        distribution, both by less as the rows grow. `False` is the textbook method.
        "auto" shrinks only where `cv="auto"` uses the net's own validation rows, on
        which early stopping has left little to correct.
    cv : "auto", float, int, splitter, iterable of splits or "train_split", \
            default="auto"
        Chooses the rows to calibrate on. "auto" uses the net's own validation rows or,
        if it has none, a stratified fifth, which the wrappers around it share. A float
        holds out that share. "train_split" insists on the net's validation rows.
        Anything else calibrates on out-of-fold logits, and trains the final net on all
        rows. A frozen estimator is calibrated on all rows, whatever `cv` is.
    shuffle : bool, default=True
        `False` holds out the last rows, for data in time order. They then serve the
        net's own validation too. The outermost wrapper's setting rules.
    output : {"auto", "logits", "proba", "log_proba"}, default="auto"
        What the module returns. "auto" decides from the net's criterion.
    n_jobs : int, default=None
        Number of folds to fit at once.
    memory : str, path or joblib.Memory, default=None
        A folder that keeps trained estimators, so that a search over the wrappers'
        settings trains each only once. The outermost one serves the wrappers inside it.
        With it, a `random_state` of `None` acts as 0.
    random_state : int, RandomState instance or None, default=None
        Controls the holdout and the training. An int trains the net that it would train
        as the net's own `random_state`, or as the argument of `torch.manual_seed`.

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
        shrinkage: bool | str = "auto",
        cv: Any = "auto",
        shuffle: bool = True,
        output: str = "auto",
        n_jobs: int | None = None,
        memory: MemoryLike = None,
        random_state: RandomState = None,
    ) -> None:
        self.estimator = estimator
        self.by = by
        self.shrinkage = shrinkage
        self.cv = cv
        self.shuffle = shuffle
        self.output = output
        self.n_jobs = n_jobs
        self.memory = memory
        self.random_state = random_state

    def _check_params(self, template: Description) -> None:
        super()._check_params(template)
        if not isinstance(self.shrinkage, bool | np.bool_):
            check_option(self.shrinkage, "shrinkage, if not True or False,", ["auto"])

    def _keeps_ranks(self, measure: Measure | None, n_classes: int) -> bool:
        usual = TemperatureCalibratedClassifier._make_calibrator  # not a subclass's own
        if (
            self.by is not None
            or measure is None
            or type(self)._make_calibrator != usual
        ):
            return False
        return n_classes == 2 or not reads_proba(measure)

    def _make_calibrator(self, outputs: Outputs) -> BaseScaling:
        is_usual = outputs.is_validation and self._need().is_auto
        shrinks = is_usual if self.shrinkage == "auto" else self.shrinkage
        return ShrunkTemperature() if shrinks else TemperatureScaling()

    @property
    def temperature_(self) -> float:
        return self.calibrator_.temperature_


class MatrixCalibratedClassifier(BaseCalibrated):
    """Calibrate a classifier class by class, which can remove a bias toward some.

    The method is structured matrix scaling [1]_, fitted on rows that the model did not
    train on. Unlike a temperature, it may change the predicted class. If the model has
    class weights or a threshold, `predict` applies them to the new probabilities.

    Read more in the :doc:`User Guide </calibration>`.

    Parameters
    ----------
    estimator, by, cv, shuffle, output, n_jobs, memory, random_state : optional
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
        cv: Any = "auto",
        shuffle: bool = True,
        output: str = "auto",
        n_jobs: int | None = None,
        memory: MemoryLike = None,
        random_state: RandomState = None,
    ) -> None:
        self.estimator = estimator
        self.structure = structure
        self.by = by
        self.cv = cv
        self.shuffle = shuffle
        self.output = output
        self.n_jobs = n_jobs
        self.memory = memory
        self.random_state = random_state

    def _check_rows(self, trainer: Trainer) -> None:
        super()._check_rows(trainer)
        y = trainer.data.y
        MatrixScaling(self.structure)._check_structure(
            len(distinct(y)) if y.ndim == 1 else 2
        )

    def _make_calibrator(self, outputs: Outputs) -> BaseScaling:
        return MatrixScaling(self.structure)
