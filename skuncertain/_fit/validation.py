"""Fitting steps on a net's own validation rows, so that no more are held out."""

import warnings
from contextlib import suppress
from itertools import pairwise
from typing import NoReturn

import numpy as np
from scipy import sparse
from sklearn.base import clone

from .._arrays.answers import refuse_many
from .._arrays.containers import is_dataset
from .._arrays.copies import as_comparable
from .._arrays.labels import as_labels, distinct, encode
from .._arrays.rows import dataset_targets, spread_rows, take_rows
from .._model.description import Description
from .._model.predictor import Predictor
from .._seeding import seeded
from .._typing import Array, Data
from .data import FitData

_REMEDY = 'Use cv="auto".'


def will_validate(template: Description, data: FitData, rows: Array, by: bool) -> bool:
    """Tell whether training on `rows` will leave validation rows that can serve.

    `by` says whether a step needs to find subgroups among them.
    """
    (leaf, *others), parts = template.leaves, template.nested
    if others or not leaf.is_net or not all(part.is_pipeline for part in parts):
        return False
    if not all(wrapper._is_sampler for wrapper in template.wrappers):
        return False
    from .._torch.training.validation import try_split

    valid = try_split(leaf.final, data.y[rows], 0)
    if valid is None or len(valid) < min(len(rows) / 20, 200):
        return False
    if not isinstance(valid, np.ndarray):  # rows of its own have only inputs and labels
        has_more = by or data.weights is not None or data.groups is not None
        return not (has_more or data.y.ndim > 1 or _transforms_inside(template))
    # skorch's default split takes the first rows, which are no fair sample if sorted.
    is_fixed = np.array_equal(valid, try_split(leaf.final, data.y[rows], 1))
    return not (is_fixed and data.shuffle and _stand_out(data, rows, valid))


def _stand_out(data: FitData, rows: Array, valid: Array) -> bool:
    """Tell whether some of the rows differ from the rest, in their labels or a column.

    It is a Kolmogorov-Smirnov test of each, with a level of 0.001 for them all.
    """
    first = np.sort(np.unique(data.units[rows], return_index=True)[1])
    few = first[spread_rows(len(first), 2000)]
    X, y = take_rows(data.X, rows[few]), data.y[rows[few]]
    if sparse.issparse(X):
        X = sparse.csr_array(X)[:, :200].toarray()
    table = np.zeros((len(few), 0)) if is_dataset(X) else as_comparable(X)
    columns = [*table[:, spread_rows(table.shape[1], 200)].T]
    columns += (
        [encode(y, distinct(y))] if y.ndim == 1 else [*y.reshape(len(y), -1).T[:200]]
    )
    is_valid = np.isin(few, valid)
    n, m = is_valid.sum(), np.sum(~is_valid)
    if not (n and m):
        return True
    steps = np.where(is_valid, 1 / n, -1 / m)
    gaps = (np.bincount(np.unique(c, return_inverse=True)[1], steps) for c in columns)
    distance = max(np.abs(gap.cumsum()).max() for gap in gaps)
    return distance**2 * n * m / (n + m) > np.log(2000 * len(columns)) / 2


def check_train_split(template: Description, data: FitData) -> None:
    """Refuse an estimator whose validation rows cannot serve `cv="train_split"`."""
    if not all(leaf.is_net for leaf in template.leaves):
        raise TypeError(f"cv='train_split' needs a skorch net. {_REMEDY}")
    if any(net.callbacks == "disable" for net in template.nets):
        raise ValueError(
            f"cv='train_split' needs a net whose callbacks are not disabled. {_REMEDY}"
        )
    rows = np.arange(len(data))
    if learns_from_labels(template, data.X, rows) and _steps_fit(
        template, data.X, rows, data.y
    ):
        raise ValueError(
            "cv='train_split' needs rows whose labels nothing has learnt, but a step "
            f"before the net learns from y. {_REMEDY}"
        )


def refuse_validation() -> NoReturn:
    raise ValueError(
        "cv='train_split' needs validation rows that no net trained on, and the net "
        "held out none, or its copies split differently. Give it a train_split; MLPNet "
        "has one from 200 rows on. TabularNet takes none, and calibrates itself on the "
        f"rows that its members leave out. {_REMEDY}"
    )


def read_outside(predictor: Predictor, valid: Data, by: bool) -> FitData:
    """Return a predefined validation set, whose rows go straight to the net."""
    model = predictor.description
    if _transforms_inside(model):
        raise ValueError(
            "A predefined validation set cannot be read through a pipeline inside a "
            "sampler. Put the pipeline's steps before the sampler."
        )
    if by:
        raise ValueError(
            "`by` finds subgroups among the rows of X, but the net validates on a "
            f"predefined set of its own. {_REMEDY}"
        )
    refuse_many(predictor.task, "cv='train_split' with a predefined split")
    labels = model.wrappers[-1]._column_labels if model.wrappers else predictor.labels
    columns = as_labels(dataset_targets(valid)).astype(int)
    return FitData(valid, np.asarray(labels)[columns])


def _transforms_inside(model: Description) -> bool:
    """Tell whether a pipeline lies inside a sampler."""
    pairs = pairwise(model.nested)
    return any(outer.final._is_sampler and inner.transformers for outer, inner in pairs)


def learns_from_labels(template: Description, X: Data, rows: Array) -> bool:
    """Tell whether a pipeline step reads y, by giving it one that cannot be read.

    Tags do not tell: `SelectKBest` declares no need of y, nor do users' own steps.
    """
    return not _steps_fit(template, X, rows, None)


def _steps_fit(template: Description, X: Data, rows: Array, y: Array | None) -> bool:
    steps = [step for part in template.nested for step in part.first_steps]
    if not steps:
        return True
    rows = rows[spread_rows(len(rows), 1000)]
    X, labels = take_rows(X, rows), object() if y is None else y[rows]
    with suppress(Exception), seeded(0), warnings.catch_warnings(action="ignore"):
        for step in map(clone, steps):
            step.fit(X, labels)
            X = step.transform(X)
        return True
    return False
