"""What a trained model says about some rows: all that a step is fitted from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils.parallel import Parallel, delayed

from .._arrays.answers import Task
from .._arrays.labels import is_among
from .._arrays.logits import make_finite
from .._arrays.rows import count_rows, take_rows
from .._arrays.splits import Split
from .._messages import warn
from .._model.description import Description, describe
from .._model.rules import log_class_weights
from .._steps.answers import sample_answers
from .._steps.block import Block, Reducer
from .._steps.chain import Chain, Source
from .._typing import Array, Data
from ..exceptions import SampleSizeWarning
from .data import FitData
from .trainer import Trainer

MAX_KEPT = 2**24  # the most numbers that are kept from one step's reading for the next
UNTUNED = "untuned"  # a score: the probabilities before any step that these rows fitted


class Answers(NamedTuple):
    """The labelled predictions: one for each row, or for each label, token or pixel."""

    logits: Array
    labels: Array
    rows: Array  # the row that each belongs to
    columns: Array  # its position in that row


@dataclass(frozen=True, eq=False)
class Outputs:
    """A step's rows, and the model inside the step, which did not train on them."""

    data: FitData
    chain: Chain
    classes: Array  # the label of each column of the chain's blocks
    task: Task | None
    rng: np.random.RandomState
    whole: FitData  # all the rows of the fit
    # Those of `whole` that the model trained on. For a frozen one, those left to store.
    trained_on: Array
    is_validation: bool = False  # whether the net validated on `data`
    is_frozen: bool = True  # whether the model was trained before this call
    # Set if the model did train on `data`. It trains other models, and reads those.
    out_of_fold: Callable[[], Answers] | None = None

    def collect(self, *reducers: Reducer) -> list[Array]:
        """Return each reducer's result for all rows."""
        return self.chain.collect(self.data.X, *reducers)

    def answers(self) -> Answers:
        if self.out_of_fold is not None:
            return self.out_of_fold()
        X, y = self.data.X, self.data.y
        answers = _read(self.chain, X, y, self.task, len(self.classes))
        if self.is_frozen:
            return answers
        return _drop_unlearnt(answers, self.whole.y[self.trained_on])

    def log_class_weights(self, wrapper: Any) -> Array | None:
        """Return what class weights add to the logits that reach a wrapper, if any."""
        model, y = describe(wrapper.estimator_), self.whole.y
        inner = [w for w in model.wrappers if hasattr(w, "calibrator_")]
        if y is None or inner:  # a calibrator has taken them out
            return None
        labels = [wrapper, *model.wrappers][-1]._column_labels
        return log_class_weights(
            model, labels, self.classes, y if y.ndim == 1 else None
        )

    def refuse_training_rows(self, model: Description) -> None:
        """Refuse rows that one of our own nets can tell that it has trained on."""
        for leaf, rows in model.leaf_inputs(self.data.X) if self.is_frozen else ():
            if hasattr(leaf.final, "_has_seen") and leaf.final._has_seen(rows):
                raise ValueError(
                    f"The {type(leaf.final).__name__} was trained on many of these "
                    "rows, so it looks better on them than on new ones. Pass rows that "
                    "are new to it, or fit the wrapper around an unfrozen net."
                )

    def after(self, wrapper: Any) -> "Outputs":
        """Return the outputs on the same rows, with a fitted wrapper's step added."""
        return replace(self, chain=wrapper._extend(self.chain))


class Replay(Source):
    """Keeps a source's blocks. It must be given all rows each time, in order."""

    def __init__(self, source: Source, n_rows: int) -> None:
        self.estimator, self._source, self._n_rows = source.estimator, source, n_rows
        self._kept: dict[int, list[Block]] = {}  # by the first row of each chunk
        self._start = self._size = 0

    def blocks(self, X: Data) -> Iterator[Block]:
        start, self._start = self._start, (self._start + count_rows(X)) % self._n_rows
        if start in self._kept:
            yield from self._kept[start]
            return
        kept = []
        for block in self._source.blocks(X):
            n_passes = 0 if block.samples is None else len(block.samples)
            self._size += block.log_proba.size * (1 + n_passes)
            kept.append(block)
            if self._size > MAX_KEPT:
                kept.clear()
            yield block
        if kept:
            self._kept[start] = kept


def read_folds(
    trainer: Trainer, folds: Sequence[Split], classes: Array, n_jobs: int | None
) -> Answers:
    """Train a model for each fold, and return its answers for the rows it left out."""
    parts = Parallel(n_jobs=n_jobs)(
        delayed(_read_fold)(trainer, fold, classes) for fold in folds
    )
    return Answers(*map(np.concatenate, zip(*parts, strict=True)))


def _read_fold(trainer: Trainer, fold: Split, classes: Array) -> Answers:
    (train, held), y = fold, trainer.data.y
    if not len(held):
        return Answers(np.empty((0, len(classes))), y[held], held, held)
    predictor = trainer.inspect(trainer.fit_clone(train, is_scratch=True))
    chain, X = predictor.chain(classes), take_rows(trainer.data.X, held)
    answers = _read(chain, X, y[held], predictor.task, len(classes))
    return _drop_unlearnt(answers._replace(rows=held[answers.rows]), y[train])


def _drop_unlearnt(answers: Answers, trained_on: Array) -> Answers:
    """Leave out the rows of any class that the model was not trained on."""
    if trained_on.ndim > 1 or (is_learnt := is_among(answers.labels, trained_on)).all():
        return answers
    warn(
        SampleSizeWarning,
        f"{np.sum(~is_learnt)} held-out rows are of a class that their split left out "
        "of training, so they are not used for calibration. Use a stratified cv, or "
        "more rows of the rare classes.",
    )
    return Answers(*(values[is_learnt] for values in answers))


def _read(chain: Chain, X: Data, y: Array, task: Task | None, width: int) -> Answers:
    if task is not None:
        log_proba, *rest = sample_answers(chain, X, y, task, width)
        return Answers(make_finite(log_proba), *rest)
    (logits,) = chain.collect(X, lambda block: make_finite(block.log_proba))
    return Answers(logits, y, np.arange(len(y)), np.zeros(len(y), int))
