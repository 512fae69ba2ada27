"""What a model did with some rows. The monitor and the report both judge it by this."""

from collections.abc import Iterator

import numpy as np

from .._arrays.answers import check_answers
from .._arrays.evidence import Evidence
from .._arrays.labels import check_label_count, encode, find_columns
from .._arrays.logits import pick
from .._arrays.missing_labels import read_labels, sampling_weights
from .._arrays.values import vocabulary_of
from .._model.description import describe
from .._predict import predict_all, review_measure
from .._steps.subgroups import subgroups_of
from .._typing import Array, Data, Estimator
from ..selective._promises import Outcomes, Promise, promises_of

LEAST_PROBA = np.finfo(float).eps  # as in scikit-learn's log loss

Rate = tuple[Array, Array, Array]  # some rows, and their denominators and numerators


class Batch:
    """The predictions for some rows, and how they compare with any labels."""

    def __init__(
        self, model: Estimator, X: Data, y: Data | None, groups: Data | None
    ) -> None:
        result = predict_all(model, X, review_measure(model), caller=None)
        if result.proba.ndim > 2:
            raise TypeError(
                "Monitor and to_html take one label a row, or a multilabel model, but "
                "this model gives many answers: a class for each token or pixel."
            )
        self.classes, self.proba = result.classes, result.proba
        self.n_rows, self.is_multilabel = len(self.proba), result.labels.ndim > 1
        scores, description = result.scores, describe(model)
        self.accepted = scores.get("accepted", np.ones(self.n_rows, bool))
        self.flags = {name: scores[name] for name in ["accepted"] if name in scores}
        if "familiar" in scores:
            self.flags["unfamiliar"] = ~scores["familiar"]

        self.review = review = description.final if description.is_selective else None
        self.promises: list[Promise] = []
        self.subgroups, self.subgroup_of = [None], np.zeros(self.n_rows, int)
        if review is not None:
            self.promises = promises_of(review.max_error, review.max_miss, self.classes)
            if review.by is not None:
                self.subgroups = [*review.threshold_]
                names = subgroups_of(review.by, description.transform(X))
                self.subgroup_of = vocabulary_of(*self.subgroups).find(names)

        self.y, self.label_names = result.labels, None
        self.has_label = np.zeros(self.n_rows, bool)
        if y is not None:
            given, self.label_names, self.has_label = read_labels(y, self.classes)
            check_label_count(given, self.n_rows)
            self.y = given if self.has_label.any() else self.y
        compare = self._compare_labels if self.is_multilabel else self._compare_classes
        true, predicted, wrong, doubt, self.loss = compare(np.asarray(result.labels))
        weighing = Evidence.of(self.n_rows, groups), np.ones(self.n_rows)
        self.outcomes = Outcomes(
            true, predicted, wrong, result.uncertainty, doubt, *weighing
        )

    def _compare_classes(self, labels: Array) -> tuple[Array, ...]:
        if self.y.ndim > 1:
            raise ValueError(
                f"y has shape {self.y.shape}, but the model gives one class a row. If "
                "y is one-hot encoded, pass y.argmax(axis=1)."
            )
        predicted = encode(labels, self.classes)
        true = find_columns(self.y, self.classes)
        of_true = np.where(true < 0, 0, pick(self.proba, true.clip(min=0)))
        loss = -np.log(of_true.astype(float).clip(LEAST_PROBA, 1))
        return true, predicted, true != predicted, 1 - pick(self.proba, predicted), loss

    def _compare_labels(self, predicted: Array) -> tuple[Array, ...]:
        counts = check_answers(true := self.y, (*self.proba.shape, 2))
        self.has_label &= counts.any(axis=1)
        n_labels, proba = counts.sum(axis=1).clip(min=1), self.proba.astype(float)
        share = getattr(self.review, "max_wrong_share", 0) + 1e-12
        wrong = np.sum(counts & (true != predicted), axis=1) > share * n_labels
        losses = -np.log(np.where(true == 1, proba, 1 - proba).clip(LEAST_PROBA, 1))
        # The chances of 0, 1, ... wrong labels, up to the most that a row may have.
        chances = np.zeros((int(share * proba.shape[1]) + 1, self.n_rows))
        chances[0] = 1
        for doubt in np.where(predicted == 1, 1 - proba, proba).T:
            chances = chances * (1 - doubt) + np.insert(chances[:-1], 0, 0, 0) * doubt
        loss = np.sum(losses * counts, axis=1) / n_labels
        return true, predicted, wrong, 1 - chances.sum(axis=0), loss

    def reweigh(self, weights: Array) -> None:
        evidence = self.outcomes.evidence._replace(weights=weights)
        self.outcomes = self.outcomes._replace(evidence=evidence)

    def sampling_weights(self) -> Array:
        """Return how many rows a labelled one like each stands for, or NaN."""
        rows, n_units = self.outcomes, self.outcomes.evidence.units.max() + 1
        return sampling_weights(
            self.has_label, self.accepted, rows.uncertainty, n_units
        )

    def promised(self, rows: Array) -> Iterator[tuple[Promise, Array, Array]]:
        """Yield each promise, which of these rows its rate counts, and which fail."""
        part = self.outcomes.take(rows)
        for promise in self.promises:
            yield promise, *promise.cases(part, self.accepted[rows])

    @property
    def limits(self) -> dict[str, Promise]:
        """Each promise in each subgroup, by its name."""
        is_split = self.review is not None and self.review.by is not None
        return {
            f"{promise}" + f" in the subgroup {name!r}" * is_split: promise
            for name in self.subgroups
            for promise in self.promises
        }

    def rates(self) -> Iterator[Rate]:
        """Yield the labelled rows of the log loss, the error, and each of `limits`."""
        rows = np.flatnonzero(self.has_label)
        for values in (self.loss, self.outcomes.wrong):
            yield rows, np.ones(len(rows)), values[rows]
        for position in range(len(self.subgroups) if self.promises else 0):
            part = rows[self.subgroup_of[rows] == position]
            for _, counted, failed in self.promised(part):
                yield part, counted, failed

    def by_stratum(self, values: Array | float, rows: Array | slice) -> Array:
        """Return the weighted sums over some rows: the reviewed, then the accepted."""
        weights = self.outcomes.evidence.weights[rows]
        return np.bincount(self.accepted[rows], weights * values, 2)
