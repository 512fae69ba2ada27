"""The base of the wrappers that add a step to a trained model's predictions."""

from abc import abstractmethod
from dataclasses import replace
from typing import Self

import numpy as np
from sklearn.frozen import FrozenEstimator

from ._arrays.containers import is_dataset
from ._arrays.missing_labels import read_labels, sampling_weights
from ._arrays.rows import check_rows, dataset_targets
from ._base import BaseWrapper
from ._fit.data import FitData
from ._fit.outputs import Outputs
from ._fit.splits import Need
from ._fit.stack import fit_stack, refresh_stack
from ._fit.trainer import Trainer
from ._model.description import describe
from ._steps.block import score_named
from ._steps.measures import reducer_of
from ._typing import Array, Data, Measure


class StepWrapper(BaseWrapper):
    """A wrapper that never splits or trains. It has `_fit_step` and `_extend`."""

    @abstractmethod
    def _fit_step(self, outputs: Outputs) -> None:
        """Learn from the estimator's outputs, on rows that it did not train on.

        Bind new objects to the attributes, so that a failed call can put back the old.
        """

    def _need(self) -> Need:
        """Say which rows `_fit_step` can use."""
        return Need(getattr(self, "cv", "auto"))

    def _keeps_ranks(self, measure: Measure | None, n_classes: int) -> bool:
        """Tell whether the step keeps the decisions, and the order by `measure`."""
        return False

    @property
    def _joins_stack(self) -> bool:
        """Whether a wrapper around it may fit it, and so bypass its `fit`."""
        return type(self).fit is BaseWrapper.fit

    def _fit(self, trainer: Trainer) -> None:
        fit_stack(self, trainer)

    def refresh(
        self,
        X: Data,
        y: Data | None = None,
        *,
        sample_weight: Data | None = None,
        groups: Data | None = None,
    ) -> Self:
        """Fit the calibrators, priors and review again on new rows, without training.

        It covers this wrapper and those inside it, down to a sampler or a
        `FrozenEstimator`. The net and the novelty check stay as they are. The rows are
        shared out as they would be around a frozen net. If the call fails, nothing
        changes.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, Dataset or DataLoader
            Rows that the net was not trained on.
        y : array-like of shape (n_samples,), default=None
            Their labels. Optional if X is a Dataset that holds them. A missing value
            marks a row without one. The labels must be a random sample of the rows that
            the model now accepts, and of the others; the two shares may differ.
        sample_weight, groups : array-like of shape (n_samples,), default=None
            As in :meth:`fit`.

        Returns
        -------
        self : object
        """
        self._check_fitted()
        X, frozen = check_rows(X), describe(FrozenEstimator(self))
        y = dataset_targets(X) if y is None and is_dataset(X) else y
        y, _, has_label = read_labels(y, self.classes_)
        data = self._check_data(frozen, X, y, sample_weight, groups)
        if not has_label.all():
            sampling = self._sampling_weights(data, has_label)
            data = replace(data, has_label=has_label, sampling=sampling)
        refresh_stack(self, data)
        return self

    def _sampling_weights(self, data: FitData, has_label: Array) -> Array:
        reducers = score_named("accepted"), score_named("review")
        if not describe(self).is_selective:
            doubt = reducer_of("least_confidence", "max")
            reducers = lambda block: np.ones(len(block.log_proba), bool), doubt
        accepted, uncertainty = self._chain().collect(data.X, *reducers)
        n_units = len(np.unique(data.units))
        return sampling_weights(has_label, accepted, uncertainty, n_units)
