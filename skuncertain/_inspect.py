"""Working out, once, what a fitted model's columns mean."""

import warnings

import numpy as np
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import confusion_matrix

from ._compose import final_step, transform
from ._labels import are_column_numbers, column_numbers, encode, preview
from ._reader import Reader
from ._torch.nets import check_net, declared_labels, inspect_trained, is_net
from ._torch.rows import count_rows, spread_rows, take_rows
from ._typing import Array, Data, Estimator


def make_reader(
    model: Estimator,
    X: Data,
    y: Array | None = None,
    *,
    output: str = "auto",
    trained_on: Array | None = None,
) -> Reader:
    """Inspect a fitted model on a few rows.

    `trained_on` holds the labels that were numbered for the net, if we trained it.
    """
    final = final_step(model)
    if not is_net(final):
        return Reader(model, np.asarray(final.classes_), None)
    output = check_net(final, output)
    few = take_rows(X, spread_rows(count_rows(X), 32))
    width = inspect_trained(final, transform(model, few), output)

    labels = declared_labels(final)
    if labels is None and trained_on is None:
        return _read_pretrained(model, X, y, output, width)
    labels = trained_on if labels is None else labels
    assert labels is not None
    if width < len(labels):
        raise ValueError(
            f"The module has outputs for {width} classes, but there are {len(labels)}: "
            f"{preview(labels)}."
        )
    if width > len(labels):
        warnings.warn(
            f"The module has {width} outputs for the {len(labels)} classes "
            f"{preview(labels)}, so only its first {len(labels)} are used. To keep a "
            "column for a class that y lacks, give the net `classes=[...]`.",
            stacklevel=2,
        )
    return Reader(model, labels, output)


def _read_pretrained(
    model: Estimator, X: Data, y: Array | None, output: str, width: int
) -> Reader:
    """Match y to the outputs of a net that knows its classes only by number."""
    if y is None:
        return Reader(model, np.arange(width), output)
    labels = np.unique(y)
    if are_column_numbers(labels, width):
        return Reader(model, column_numbers(width, labels), output)
    remedy = (
        "Name its outputs in order with `net.classes = [...]`, or pass y as output "
        "numbers."
    )
    if len(labels) != width:
        raise ValueError(
            f"The trained net has outputs for {width} classes, but y has the "
            f"{len(labels)} labels {preview(labels)}. {remedy}"
        )
    reader = Reader(model, labels, output)
    if _another_order_fits_better(reader, X, y):
        raise ValueError(
            f"The trained net's outputs do not seem to stand for {preview(labels)} in "
            f"that order: another order is right far more often. {remedy}"
        )
    return reader


def _another_order_fits_better(reader: Reader, X: Data, y: Array) -> bool:
    rows = spread_rows(len(y), 1000)
    chunks = reader.stream(take_rows(X, rows), reader.labels)
    predicted = np.concatenate([chunk.log_proba.argmax(axis=1) for chunk in chunks])
    counts = confusion_matrix(
        encode(y[rows], reader.labels), predicted, labels=range(len(reader.labels))
    )
    best = counts[linear_sum_assignment(counts, maximize=True)]
    moved = best != counts.diagonal()
    won, lost = best[moved].sum(), counts.diagonal()[moved].sum()
    return bool(won > 2 * lost and won - lost > 4 * np.sqrt(won + lost))
