"""Sources that get blocks of predictions from a net or from any other classifier."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from .._arrays.answers import Task
from .._arrays.containers import to_host
from .._arrays.logits import are_probabilities, log_softmax, two_columns
from .._arrays.rows import count_rows
from .._steps.averaging import average_passes
from .._steps.block import Block
from .._steps.chain import Source
from .._steps.probabilities import Arrange
from .._typing import Array, Data
from .description import describe, is_net


@dataclass
class NetSource(Source):
    """A skorch net's module, in evaluation mode."""

    estimator: Any
    output: str  # what the module returns
    arrange: Arrange
    task: Task | None

    def blocks(self, X: Data) -> Iterator[Block]:
        from .._torch.inference.outputs import iter_blocks

        return map(self.arrange, iter_blocks(self.estimator, X, self.output, self.task))

    def trace(self, tracer: Any) -> Callable[[], Block]:
        logits = tracer.logits(self.estimator, self.output, self.task)
        return lambda: self.arrange(logits())


@dataclass
class MethodSource(Source):
    """Any classifier, through one of its methods that give probabilities."""

    estimator: Any
    method: str
    arrange: Arrange

    def blocks(self, X: Data) -> Iterator[Block]:
        model = describe(self.estimator)
        samples = self._call("sample_proba", X) if model.has_samples else None
        with np.errstate(divide="ignore", invalid="ignore"):
            if samples is not None and self.method == "sample_proba":
                log_proba = np.log(samples.mean(axis=0))
            elif self.method == "predict_proba":
                log_proba = np.log(self._call(self.method, X))
            elif self.method == "decision_function":
                log_proba = _from_scores(self._call(self.method, X), self.estimator)
            else:
                log_proba = self._call(self.method, X)
        if log_proba.ndim != 2 or not (
            is_net(self.estimator) or _sums_to_one(log_proba)
        ):
            raise ValueError(
                f"{type(self.estimator).__name__} must give each row probabilities "
                "that sum to 1. A multilabel model must be a skorch net."
            )
        if log_proba.shape[-1] < 16:  # NumPy reduces quickly only along a long axis
            log_proba = np.asfortranarray(log_proba)
        if not np.isfinite(log_proba.max(axis=-1)).all():
            raise ValueError(
                f"{type(model.final).__name__} returned NaN probabilities. Look for "
                "missing or infinite values in X, and check that training converged."
            )
        names = [*model.measures, *model.columns]
        if model.is_selective:
            names.append("decision")
        scores = {name: partial(model.final._predict_score, X, name) for name in names}
        yield self.arrange(Block(log_proba, samples).with_scores(**scores))

    def trace(self, tracer: Any) -> Callable[[], Block]:
        logits = tracer.members(self.estimator, self.method)
        return lambda: average_passes(self.arrange.columns(logits()))

    def _call(self, method: str, X: Data) -> Array:
        if is_net(self.estimator):
            from .._torch.inference.outputs import call_privately

            result = call_privately(self.estimator, method, X)
        else:
            result = getattr(self.estimator, method)(X)
        values = np.asarray(to_host(result), dtype=float)
        if method == "sample_proba":
            _check_samples(values, count_rows(X), type(self.estimator).__name__)
        return values


def _from_scores(scores: Array, estimator: Any) -> Array:
    """Take a classifier's scores as logits, as scikit-learn's calibration does."""
    logits = two_columns(scores.reshape(len(scores), -1))
    is_pairwise = getattr(estimator, "decision_function_shape", "") == "ovo"
    if logits.shape[1] != len(estimator.classes_) or (is_pairwise and scores.ndim > 1):
        raise ValueError(
            f"{type(estimator).__name__}.decision_function must give one score for "
            "each class. For an SVM, set decision_function_shape='ovr'."
        )
    return log_softmax(np.asfortranarray(logits) if logits.shape[1] < 16 else logits)


def _sums_to_one(log_proba: Array) -> bool:
    """Check the first rows. NaN and all-zero rows pass, and get another error later."""
    totals = np.exp(log_proba[:100]).sum(axis=1)
    return not ((abs(totals - 1) > 0.05) & (totals > 0)).any()


def _check_samples(samples: Array, n_rows: int, owner: str) -> None:
    if samples.ndim != 3 or samples.shape[1] != n_rows or samples.shape[2] < 2:
        raise ValueError(
            f"{owner}.sample_proba returned shape {samples.shape} for {n_rows} rows. "
            "It must return (n_passes, n_rows, n_classes)."
        )
    if not are_probabilities(samples, tolerance=1e-2):
        raise ValueError(
            f"{owner}.sample_proba must return probabilities that sum to 1 over the "
            "last axis, with no NaN. Apply softmax to logits."
        )
