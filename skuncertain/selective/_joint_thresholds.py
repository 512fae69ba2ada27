"""Setting thresholds that keep all promises together, in every subgroup."""

from typing import Any

import numpy as np

from .._messages import warn
from .._steps.decisions import limit_for
from .._typing import Array
from ..exceptions import SampleSizeWarning
from ._promises import Budget, Outcomes, Promise, Terms

_EVIDENCE = ("promise", "label", "subgroup", "limit", "rows", "errors", "threshold")
_MOST_NAMED = 10


def fit_thresholds(
    promises: list[Promise],
    subgroups: dict[Any, Outcomes],
    predictions: Array,
    confidence_level: float,
    rng: np.random.RandomState,
    are_named: bool,
) -> tuple[Array, dict[str, list[Any]]]:
    """Return a threshold for each subgroup and prediction, and the evidence."""
    risk = (1 - confidence_level) / (len(promises) * len(subgroups))  # Bonferroni
    table = np.full((len(subgroups), len(predictions)), np.inf)
    records, failures = [], []
    applies = [promise.constrains(predictions) for promise in promises]
    for thresholds, (subgroup, rows) in zip(table, subgroups.items(), strict=True):
        where = f" in the subgroup {subgroup!r}" if are_named else ""
        for promise, classes in zip(promises, applies, strict=True):
            terms = Terms(risk, thresholds[classes].min(), rng)
            threshold, failure = _fit_threshold(promise, rows, terms, where)
            thresholds[classes] = np.minimum(thresholds[classes], threshold)
            if failure:
                failures.append(failure)
        accepted = rows.uncertainty <= limit_for(thresholds, rows.predicted)
        accepted &= rows.uncertainty < np.inf
        for promise, classes in zip(promises, applies, strict=True):
            asked = promise.name, promise.label, subgroup, promise.limit
            highest = float(thresholds[classes].max())
            counts = (_count(rows, case) for case in promise.cases(rows, accepted))
            records.append((*asked, *counts, highest))
    if failures:
        more = " evidence_ lists the rest." if len(failures) > _MOST_NAMED else ""
        warn(SampleSizeWarning, " ".join(failures[:_MOST_NAMED]) + more)
    return table, {name: [r[i] for r in records] for i, name in enumerate(_EVIDENCE)}


def _count(rows: Outcomes, case: Array) -> float:
    """Count rows. If they have weights, the heaviest unit counts 1."""
    evidence = rows.across_classes
    heaviest = 1 if (evidence.weights == 1).all() else evidence.bound
    count = float(evidence.weights @ case / heaviest)
    return round(count) if np.isclose(count, np.rint(count), 1e-12) else count


def _fit_threshold(
    promise: Promise, rows: Outcomes, terms: Terms, where: str
) -> tuple[float, str | None]:
    """Return a promise's threshold, and a complaint if it falls short."""
    if not isinstance(promise, Budget):
        if (threshold := promise.threshold(rows, terms)) > -np.inf:
            return threshold, None
    elif not where or np.count_nonzero(rows.evidence.weights) >= promise.fewest_rows:
        threshold = promise.threshold(rows, terms)
        return threshold, _check_budget(promise, rows, threshold, where)
    which = "" if promise.column is None else " with a prediction that it constrains"
    return -np.inf, (
        f"No threshold is shown to keep {promise}{where}, so no row is accepted"
        f"{which}. {promise.advice(rows, terms)}"
    )


def _check_budget(
    budget: Promise, rows: Outcomes, threshold: float, where: str
) -> str | None:
    unfamiliar, weights = rows.uncertainty == np.inf, rows.across_classes.weights
    reviewed = np.average((rows.uncertainty > threshold) | unfamiliar, weights=weights)
    if abs(reviewed - budget.limit) <= 0.05 + weights.max() / weights.sum():
        return None
    cause, remedy = "have the same uncertainty", "Use a measure with fewer ties."
    if np.average(unfamiliar, weights=weights) > budget.limit:
        cause, remedy = "are unfamiliar", "Fit the whole model on rows like these."
    return (
        f"Many rows {cause}{where}, so the closest to {budget} is {reviewed:.0%} of "
        f"them. {remedy}"
    )
