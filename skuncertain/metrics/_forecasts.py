"""Reducing class probabilities to forecasts of a yes-or-no event, for all metrics."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_array

from .._arrays.answers import (
    YES_OR_NO,
    as_target,
    check_label_names,
    flatten_answers,
    has_many,
    ignoring,
    is_one_hot,
    order_by_name,
)
from .._arrays.containers import to_host
from .._arrays.evidence import Evidence
from .._arrays.labels import (
    NO_LABEL,
    column_labels,
    columns_named,
    find_columns,
    preview,
    refuse_padding,
)
from .._arrays.logits import are_probabilities
from .._arrays.rows import count_rows
from .._arrays.validation import check_option, check_weights
from .._typing import Array, Data

KINDS = ("auto", "positive", "top_label", "classwise")


class Forecast(NamedTuple):
    """The stated probability of one event in each row, and whether it happened."""

    proba: Array
    happened: Array
    weights: Array
    kind: str
    label: Any = None  # the class whose probability this is; None for "top_label"
    # Set if the answers are not independent: each one's row, or else its group.
    units: Array | None = None

    def within(self, evidence: Evidence) -> "Forecast":
        """Give each answer the unit and the weight of its row."""
        rows: Any = slice(None) if self.units is None else self.units
        weights, units = self.weights * evidence.weights[rows], evidence.units[rows]
        kept = weights > 0
        values = self.proba[kept], self.happened[kept], weights[kept]
        are_apart = np.bincount(units[kept]).max() == 1
        return Forecast(
            *values, self.kind, self.label, None if are_apart else units[kept]
        )


def iter_forecasts(
    y_true: Data,
    y_proba: Data,
    kind: str,
    labels: Data | None,
    pos_label: Any,
    sample_weight: Data | None,
    ignore_index: int = NO_LABEL,
    pools_labels: bool = False,
) -> Iterator[Forecast]:
    """Check a metric's input, and yield its forecast, or one a class or label."""
    check_option(kind, "kind", KINDS)
    if (order := order_by_name(y_proba, y_true, labels)) is not None:
        y_proba = np.asarray(y_proba)[:, order]
    y_true, sample_weight = ignoring(y_true, sample_weight, ignore_index)
    if has_many(y_true):
        yield from _iter_answers(
            y_true, y_proba, kind, labels, pos_label, sample_weight, pools_labels
        )
        return
    y, proba = as_target(y_true, labels, "y_true")[0], check_proba(y_proba)
    if len(y) != len(proba):
        raise ValueError(
            f"y_true has {len(y)} rows and y_proba has {len(proba)}: found "
            "inconsistent numbers of samples."
        )
    weights = check_weights(sample_weight, len(y))
    proba, true, positive, names = _match_columns(y, proba, labels, pos_label)
    if sample_weight is not None:
        counted = weights > 0
        proba, true, weights = proba[counted], true[counted], weights[counted]

    n_classes = proba.shape[1]
    if kind == "auto":
        kind = "positive" if n_classes == 2 else "top_label"
    if n_classes > 2 and (kind == "positive") == (pos_label is None):
        raise ValueError(
            f"With {n_classes} classes, kind='positive' and pos_label go together: "
            "pass both to measure one class against the rest, or neither."
        )
    if kind == "top_label":
        top = proba.argmax(axis=1)
        stated = proba.ravel().take(top + np.arange(0, proba.size, n_classes))
        yield Forecast(stated.clip(0, 1), top == true, weights, kind)
    else:
        for column in [positive] if kind == "positive" else range(n_classes):
            stated = proba[:, column].clip(0, 1)
            yield Forecast(stated, true == column, weights, kind, names[column])


def _iter_answers(
    y_true: Data,
    y_proba: Data,
    kind: str,
    labels: Any,
    pos_label: Any,
    weights: Any,
    pools: bool,
) -> Iterator[Forecast]:
    """Pool the labelled answers of all rows, or take a multilabel y label by label."""
    (y, names), proba = (
        as_target(y_true, labels, "y_true"),
        np.asarray(to_host(y_proba)),
    )
    if y.ndim == 2 and proba.shape == (len(y), 2, y.shape[1]):
        # A multilabel skorch net has "no" and "yes" on axis 1.
        sum_to_one = [np.allclose(proba.sum(axis), 1, atol=5e-3) for axis in (1, 2)]
        proba = proba[:, 1] if sum_to_one == [True, False] else proba
    is_multilabel = y.ndim == 2 and proba.shape == y.shape
    sums = [proba.sum(axis=axis) for axis in (1, -1) if proba.ndim > 1]
    is_softmax = any(np.allclose(total, 1, atol=5e-3) for total in sums)
    if proba.ndim < 2 or (proba.shape == y.shape and is_softmax and is_one_hot(y)):
        raise ValueError(
            f"y_true has shape {y.shape}, and y_proba {proba.shape}. If each row has "
            "one class, pass y_true.argmax(axis=1). Multilabel targets need a "
            "probability for each label."
        )
    proba, true, rows, columns = flatten_answers(proba, y)
    weights, labels = (
        check_weights(weights, len(y))[rows],
        names
        if labels is None and (is_multilabel or names is None or names.dtype != object)
        else labels,
    )
    parts: list[tuple[Any, Any]] = [(None, weights > 0)]
    if not is_multilabel:
        width = max(proba.shape[1], 2)
        labels = column_labels(
            true, width, np.arange(width) if labels is None else labels
        )
        true = labels[true]
    else:
        check_label_names(names)
        names = column_labels(
            y, y.shape[1], np.arange(y.shape[1]) if labels is None else labels
        )
        if (
            kind == "classwise"
            or (kind == "auto" and not pools)
            or pos_label is not None
        ):
            chosen = names if pos_label is None else [pos_label]
            chosen = columns_named(chosen, names, "pos_label")
            parts = [(names[c], (columns == c) & (weights > 0)) for c in chosen]
            parts = [part for part in parts if part[1].any()] or parts
            kind = "positive"
        labels, pos_label = YES_OR_NO, None
    for name, part in parts:
        for found in iter_forecasts(
            true[part], proba[part], kind, labels, pos_label, weights[part]
        ):
            yield found._replace(
                units=rows[part], label=found.label if name is None else name
            )


def one_forecast(
    y_true: Data,
    y_proba: Data,
    kind: str,
    labels: Data | None,
    pos_label: Any,
    sample_weight: Data | None,
    ignore_index: int = NO_LABEL,
    groups: Data | None = None,
) -> Forecast:
    """Like `iter_forecasts`, for a result that cannot be averaged over classes."""
    if kind == "classwise":
        raise ValueError(
            "kind='classwise' is not available here. Take one class at a time, with "
            "kind='positive' and pos_label."
        )
    y_true, sample_weight = ignoring(y_true, sample_weight, ignore_index)
    given = y_true, y_proba, kind, labels, pos_label
    if groups is None:
        return next(iter_forecasts(*given, sample_weight, pools_labels=True))
    forecast, n_rows = one_forecast(*given, None), count_rows(y_proba)
    evidence = Evidence.of(n_rows, groups)
    return forecast.within(evidence.weighted(check_weights(sample_weight, n_rows)))


def check_proba(y_proba: Data) -> Array:
    """Return probabilities with one column, or one a class."""
    proba = check_array(
        to_host(y_proba),
        ensure_2d=False,
        dtype=[np.float64, np.float32],
        ensure_all_finite=False,
        input_name="y_proba",
    )
    proba = proba.reshape(len(proba), -1)
    if are_probabilities(proba, tolerance=5e-3):
        return proba
    check_array(proba, input_name="y_proba")  # it names NaN and infinity
    raise ValueError(
        "y_proba must hold probabilities: between 0 and 1, with rows that sum to 1. "
        f"Its values run from {proba.min():.4g} to {proba.max():.4g}, and its row sums "
        f"from {proba.sum(axis=1).min():.4g} to {proba.sum(axis=1).max():.4g}. Apply "
        "softmax or sigmoid to logits first."
    )


def _match_columns(
    y: Array, proba: Array, labels: Data | None, pos_label: Any
) -> tuple[Array, Array, int, list[Any]]:
    """Match the columns of `proba` to the labels in y.

    Returns the probabilities with one column per class, each row's true column (-1 for
    an unknown label), the positive class's column, and the label of each column.
    """
    n_classes = max(proba.shape[1], 2)
    names_lone_column = proba.shape[1] == 1 and pos_label is not None
    if names_lone_column and labels is None and len(np.unique(y)) == 1:
        true, positive = find_columns(y, np.array([pos_label])) + 1, 1
        names = [None, pos_label]
    else:
        labels = column_labels(y, n_classes, labels)
        refuse_padding(y, labels)
        true = find_columns(y, labels)
        if true.max() < 0:
            raise ValueError(
                f"None of y_true's labels {preview(np.unique(y))} is among the classes "
                f"{preview(labels)}. Pass y_true in the form that the model learnt."
            )
        names = labels.tolist()
        if pos_label is not None and pos_label not in names:
            raise ValueError(f"pos_label={pos_label!r} is not in {preview(labels)}.")
        positive = 1 if pos_label is None else names.index(pos_label)
    if proba.shape[1] == 1:
        proba = np.hstack([1 - proba, proba] if positive else [proba, 1 - proba])
    return proba, true, positive, names
