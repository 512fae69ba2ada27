"""The limits that SelectiveClassifier can keep: on reviews, errors and misses."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from .._arrays.evidence import Evidence
from .._arrays.labels import columns_named
from .._arrays.validation import check_fraction
from .._typing import Array
from ._thresholds import (
    fewest_rows,
    rows_for_errors,
    threshold_for_budget,
    threshold_for_errors,
    threshold_for_misses,
)

Rates = float | Mapping[Any, float]


class Outcomes(NamedTuple):
    """What the model did with some rows, and what each row counts for."""

    # Class indices, with -1 for a label that the model lacks. With many answers a row,
    # there is a 0/1 column for each label, and none for tokens or pixels.
    true: Array
    predicted: Array
    wrong: Array  # with many answers, whether too many of them are wrong
    uncertainty: Array
    doubt: Array  # the model's own chance of being wrong
    evidence: Evidence
    # A further weight that depends on the true class alone, so no miss rate needs it.
    class_weights: Array

    def take(self, rows: Array) -> "Outcomes":
        fields: Any = (v.take(rows) if v is self.evidence else v[rows] for v in self)
        return Outcomes(*fields)

    @property
    def across_classes(self) -> Evidence:
        units, weights, bounds = self.evidence
        heaviest = self.class_weights.max(initial=0)
        return Evidence(units, weights * self.class_weights, bounds * heaviest)


def has_class(labels: Array, column: int | None) -> Array:
    return labels == column if labels.ndim == 1 else labels[:, column] == 1


class Terms(NamedTuple):
    """The constraints under which one promise chooses its threshold."""

    risk: float  # its share of the chance that any promise fails
    at_most: float  # the lowest threshold that other promises have set for its classes
    rng: np.random.RandomState


@dataclass(frozen=True)
class Promise(ABC):
    """A limit on a rate, by default that of errors among the accepted rows."""

    limit: float
    label: Any = None
    column: int | None = None  # of the label; None means all classes

    name: ClassVar[str]

    def __str__(self) -> str:
        rate = self.limit if self.column is None else {self.label: self.limit}
        return f"{self.name}={rate}"

    def constrains(self, predicted: Array) -> Array:
        """Tell which predicted classes its threshold applies to."""
        if self.column is None:
            return np.full(len(predicted), True)
        return predicted == self.column

    def cases(self, rows: Outcomes, accepted: Array) -> tuple[Array, Array]:
        """Tell which rows its rate counts, and which of those fail."""
        counted = accepted & self.constrains(rows.predicted)
        return counted, counted * rows.wrong

    @abstractmethod
    def threshold(self, rows: Outcomes, terms: Terms) -> float:
        """Return the highest threshold that keeps the promise, or -inf if none does."""

    @abstractmethod
    def advice(self, rows: Outcomes, terms: Terms) -> str:
        """Say what it would take to accept some rows."""


class Budget(Promise):
    name = "review_fraction"

    def threshold(self, rows: Outcomes, terms: Terms) -> float:
        return threshold_for_budget(
            rows.uncertainty, rows.across_classes.weights, self.limit
        )

    @property
    def fewest_rows(self) -> int:
        """The rows needed for at least one to be accepted and one to be reviewed."""
        return math.ceil(1 / min(self.limit, 1 - self.limit) - 1e-9)

    def advice(self, rows: Outcomes, terms: Terms) -> str:
        return _it_takes(self.fewest_rows, rows.evidence)


class MaxError(Promise):
    name = "max_error"

    def _rows(self, rows: Outcomes) -> Outcomes:
        # Weigh first: the heaviest class counts even if none of it is predicted so.
        rows = rows._replace(evidence=rows.across_classes)
        return rows.take(self.constrains(rows.predicted))

    def threshold(self, rows: Outcomes, terms: Terms) -> float:
        rows = self._rows(rows)
        return threshold_for_errors(
            rows.uncertainty,
            rows.wrong,
            rows.evidence,
            self.limit,
            terms.risk,
            terms.rng,
            expected=rows.doubt,
            at_most=terms.at_most,
        )

    def advice(self, rows: Outcomes, terms: Terms) -> str:
        if terms.at_most == -np.inf:
            return "It cannot accept more than max_miss does, so fix max_miss first."
        rows = self._rows(rows)
        allowed = np.where(rows.uncertainty <= terms.at_most, rows.uncertainty, np.inf)
        weights = rows.evidence.weights / rows.evidence.bound
        needed = rows_for_errors(allowed, rows.wrong, weights, self.limit, terms.risk)
        if needed is None:
            return "Every threshold gives too many errors: raise max_error."
        which = "" if self.column is None else " with that prediction"
        shortage = _it_takes(needed, rows.evidence, which)
        return f"{shortage} Add rows, or raise max_error."


class MaxMiss(Promise):
    name = "max_miss"

    def constrains(self, predicted: Array) -> Array:
        return ~has_class(predicted, self.column)

    def cases(self, rows: Outcomes, accepted: Array) -> tuple[Array, Array]:
        counted = has_class(rows.true, self.column)
        return counted, counted & accepted & self.constrains(rows.predicted)

    def _rows(self, rows: Outcomes) -> Outcomes:
        # Any row might have been of the class, so the heaviest of all is the bound.
        bounds = np.full(len(rows.true), rows.evidence.bound)
        rows = rows._replace(evidence=rows.evidence._replace(bounds=bounds))
        return rows.take(has_class(rows.true, self.column))

    def threshold(self, rows: Outcomes, terms: Terms) -> float:
        rows = self._rows(rows)
        missed_at = np.where(self.constrains(rows.predicted), rows.uncertainty, np.inf)
        return threshold_for_misses(missed_at, rows.evidence, self.limit, terms.risk)

    def advice(self, rows: Outcomes, terms: Terms) -> str:
        needed = fewest_rows(self.limit, terms.risk)
        return _it_takes(needed, self._rows(rows).evidence, " of that class")


def _it_takes(needed: int, evidence: Evidence, which: str = "") -> str:
    found = np.count_nonzero(evidence.weights)
    worth = round(evidence.weights.sum() / evidence.bound)
    less = (
        f", which count as {worth} given their groups or weights"
        if worth < found
        else ""
    )
    have = f"there are {found}{less}"
    return f"It would take about {needed} held-out rows{which}, and {have}."


def check_rates(rates: Rates | None, name: str) -> None:
    """Refuse anything but `None`, a rate, or a dict of rates."""
    if isinstance(rates, Mapping):
        if not rates:
            raise ValueError(f"{name} is empty. Pass {{label: rate}}, or None.")
        for label, rate in rates.items():
            check_fraction(rate, f"{name}[{label!r}]")
    elif rates is not None:
        check_fraction(rates, name)


def promises_of(
    max_error: Rates | None, max_miss: Rates | None, classes: Array
) -> list[Promise]:
    """Return the promises in the order in which they can be settled.

    Lowering a threshold never adds a miss, but it can raise the error rate. So misses
    come first, and errors choose among the thresholds that those leave.
    """
    labels = classes.tolist()
    if max_miss is not None and not isinstance(max_miss, Mapping):
        max_miss = dict.fromkeys(labels, max_miss)
    promises: list[Promise] = []
    for kind, rates in [(MaxMiss, max_miss), (MaxError, max_error)]:
        if isinstance(rates, Mapping):
            columns = columns_named(rates, classes, kind.name)
            limits = dict(zip(columns, rates.values(), strict=True))
            promises += [kind(limits[c], labels[c], c) for c in sorted(limits)]
        elif rates is not None:
            promises.append(kind(rates))
    return promises
