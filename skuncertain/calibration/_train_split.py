"""Calibrating on a net's own validation rows, so that no more are held out."""

from dataclasses import replace
from typing import Any

import numpy as np

from .._arrays.answers import refuse_many
from .._arrays.labels import as_labels
from .._arrays.rows import dataset_targets, take_rows
from .._fit.trainer import Training
from .._model.description import describe
from .._model.net_proxy import clone_deeply
from .._model.predictor import Predictor
from .._typing import Array, Data

_REMEDY = "Use a float or an int as cv."


def fit_with_validation(
    training: Training, seed: int
) -> tuple[Predictor, Predictor, Any, Array, Array | None]:
    """Train the estimator, and return its predictor and the net's validation set.

    The set comes as four values: a predictor that takes its rows, its X, its y, and its
    positions in the training data, which are None for a predefined split.
    """
    if not all(leaf.is_net for leaf in training.template.leaves):
        raise TypeError(f"cv='train_split' needs a skorch net. {_REMEDY}")
    if training.groups is not None:
        raise ValueError(f"A net's train_split does not keep groups whole. {_REMEDY}")
    from .._torch.training.validation_rows import (
        pop_validation,
        unwatch,
        watch_validation,
    )

    watched = describe(clone_deeply(training.template))
    for net in watched.nets:
        watch_validation(net)
    predictor = replace(training, template=watched).fit(seed)
    model = predictor.description
    (n_rows, valid), *others = [pop_validation(leaf.final) for leaf in model.leaves]
    for net in model.nets:
        unwatch(net)

    if valid is None:
        raise ValueError(
            "cv='train_split' needs validation rows, and the net held out none. Give "
            "it a train_split; MLPNet has one from 200 rows on. TabularNet takes none, "
            f"and calibrates itself on the rows that its members leave out. {_REMEDY}"
        )
    if not isinstance(valid, np.ndarray):
        return predictor, *_read_outside(predictor, valid), None
    is_shared = all(np.array_equal(valid, rows) for _, rows in others)
    if n_rows != len(training.y) or not is_shared:
        raise ValueError(
            "cv='train_split' needs rows of X that no net trained on, but members "
            f"split differently, or a step before the net changes the rows. {_REMEDY}"
        )
    return predictor, predictor, take_rows(training.X, valid), training.y[valid], valid


def _read_outside(predictor: Predictor, valid: Data) -> tuple[Predictor, Data, Array]:
    """Read a predefined split, whose rows go to the net without the transformers."""
    model = predictor.description
    if any(part.transformers for part in model.nested[1:]):
        raise ValueError(
            "A predefined validation set cannot be read through a pipeline inside a "
            "sampler. Put the pipeline's steps before the sampler."
        )
    refuse_many(predictor.task, "cv='train_split' with a predefined split")
    columns = as_labels(dataset_targets(valid)).astype(int)
    return (
        predictor._replace(description=describe(model.final), names=()),
        valid,
        _labels(predictor)[columns],
    )


def _labels(predictor: Predictor) -> Array:
    """Return the labels that the net's numbered targets stand for."""
    wrappers = predictor.description.wrappers
    return np.asarray(wrappers[-1]._column_labels if wrappers else predictor.labels)
