"""Fitting steps on a net's own validation rows, so that no more are held out."""

import warnings
from contextlib import suppress
from itertools import pairwise
from typing import NoReturn

import numpy as np
from sklearn.base import clone

from .._arrays.answers import refuse_many
from .._arrays.labels import as_labels
from .._arrays.rows import dataset_targets, spread_rows, take_rows
from .._model.description import Description
from .._model.predictor import Predictor
from .._seeding import seeded
from .._typing import Array, Data
from .data import FitData

_REMEDY = 'Use cv="auto".'


def will_validate(template: Description, data: FitData, rows: Array, by: bool) -> bool:
    """Tell whether training on `rows` will leave the net with validation rows.

    `by` says whether a step needs to find subgroups among them.
    """
    (leaf, *others), parts = template.leaves, template.nested
    if others or not leaf.is_net or not all(part.is_pipeline for part in parts):
        return False
    if not all(wrapper._is_sampler for wrapper in template.wrappers):
        return False
    from .._torch.training.validation import try_split

    valid = try_split(leaf.final, data.y[rows])
    if valid is None:
        return False
    if not isinstance(valid, np.ndarray):  # rows of its own have only inputs and labels
        has_more = by or data.weights is not None or data.groups is not None
        return not (has_more or data.y.ndim > 1 or _transforms_inside(template))
    return True


def check_train_split(template: Description, data: FitData) -> None:
    """Refuse an estimator whose validation rows cannot serve `cv="train_split"`."""
    if not all(leaf.is_net for leaf in template.leaves):
        raise TypeError(f"cv='train_split' needs a skorch net. {_REMEDY}")
    if any(net.callbacks == "disable" for net in template.nets):
        raise ValueError(
            f"cv='train_split' needs a net whose callbacks are not disabled. {_REMEDY}"
        )
    if learns_from_labels(template, data.X, np.arange(len(data))):
        raise ValueError(
            "cv='train_split' needs rows whose labels nothing has learnt, but a step "
            f"before the net learns from y, or changes the rows. {_REMEDY}"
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
    steps = [step for part in template.nested for step in part.first_steps]
    if not steps:
        return False
    X = take_rows(X, rows[spread_rows(len(rows), 1000)])
    with suppress(Exception), seeded(0), warnings.catch_warnings(action="ignore"):
        for step in map(clone, steps):
            step.fit(X, object())
            X = step.transform(X)
        return False
    return True
