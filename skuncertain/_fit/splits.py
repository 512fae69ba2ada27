"""Sharing out the rows between training and the steps that are fitted after it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays.splits import (
    Split,
    is_holdout,
    keep_whole,
    make_folds,
    make_holdout,
    restrict_splits,
)
from .._typing import Array
from .data import FitData

# The shares that cv="auto" holds out. Rows are dear while there is a net to train.
_TUNE, _NOVELTY_ALONE, _PROMISE = 0.2, 0.1, 0.3
_FROZEN_NOVELTY, _FROZEN_PROMISE, _FROZEN_AFTER = 0.5, 0.7, 0.4


class Need(NamedTuple):
    """What a step asks of the rows that it is fitted on."""

    cv: Any = "auto"
    promises: bool = False  # they must be a random sample that chose nothing else
    is_neutral: bool = False  # it cannot change which rows a promise around it accepts
    stores_rows: bool = False  # it also stores other rows, which these must not be
    # Around a frozen model it stores these very rows, so no later step may use them.
    memorises: bool = False
    is_optional: bool = False  # it is not worth a holdout of its own
    takes_unlabelled: bool = False  # it reads the rows without a label too

    @property
    def is_auto(self) -> bool:
        return isinstance(self.cv, str) and self.cv == "auto"

    @property
    def is_train_split(self) -> bool:
        return isinstance(self.cv, str) and self.cv == "train_split"

    @property
    def has_folds(self) -> bool:
        return not (self.is_auto or self.is_train_split or is_holdout(self.cv))


class Plan(NamedTuple):
    """The rows to train on, and each step's. `None` is the net's validation rows."""

    train: Array
    steps: list[Any]
    folds: Sequence[Split] = ()  # of `train`, for the innermost step


def plan_training(
    needs: list[Need], data: FitData, validates: bool, rng: np.random.RandomState
) -> Plan:
    """Split the rows for an estimator that is yet to train. `needs` run outside in."""
    train, own = np.arange(len(data)), dict[int, Array]()
    for i, need in enumerate(needs):
        if need.promises or is_holdout(need.cv):
            share = _PROMISE if need.is_auto else need.cv
            train, own[i] = hold_out(share, train, data, [need], rng)
    others = [n for i, n in enumerate(needs) if n.is_auto and i not in own]
    sharing = [rows for i, rows in own.items() if not needs[i].promises]
    tune: Array | None
    if validates:
        tune = None
    elif sharing:
        tune = sharing[-1]
    elif needs[0].promises and all(need.is_neutral for need in needs[1:]):
        tune = own[0]
    elif all(need.is_optional for need in others):
        tune = train
    else:
        is_alone = all(need.stores_rows or need.is_optional for need in others)
        share = _NOVELTY_ALONE if is_alone else _TUNE
        train, tune = hold_out(share, train, data, others, rng)
    usual = [train if n.has_folds else tune if n.is_auto else None for n in needs]
    return Plan(train, [own.get(i, rows) for i, rows in enumerate(usual)])


def plan_frozen(needs: list[Need], data: FitData, rng: np.random.RandomState) -> Plan:
    """Split the rows for a trained estimator. `train` are those for a step to store."""
    left, own = np.arange(len(data)), dict[int, Array]()
    for i, need in enumerate(needs):
        inner = needs[i + 1 :]
        if is_holdout(need.cv) and (inner or need.stores_rows):
            left, own[i] = hold_out(need.cv, left, data, [need], rng)
        elif need.promises and not all(other.is_neutral for other in inner):
            left, own[i] = hold_out(_FROZEN_PROMISE, left, data, [need], rng)
    # The steps around one that memorises its rows share others. Novelty finds its own.
    last = max((i for i, need in enumerate(needs) if need.memorises), default=0)
    if after := [i for i in range(last) if not (i in own or needs[i].stores_rows)]:
        left, held = hold_out(_FROZEN_AFTER, left, data, [needs[i] for i in after], rng)
        own |= dict.fromkeys(after, held)
    tune, steps = left, list[Array | None]()
    for i, need in reversed(list(enumerate(needs))):
        if need.stores_rows and i not in own and tune is left:
            left, own[i] = hold_out(_FROZEN_NOVELTY, left, data, [need], rng)
        steps.append(rows := own.get(i, tune))
        if need.stores_rows:  # the steps around it must not judge the stored rows
            tune = rows
    return Plan(left, steps[::-1])


def hold_out(
    share: float,
    rows: Array,
    data: FitData,
    needs: list[Need],
    rng: np.random.RandomState,
) -> Split:
    """Split some of the rows in two, for the steps with these needs."""
    # A promise and a false alarm rate need a random sample, even if it lacks a class.
    is_random = all(need.promises or need.stores_rows for need in needs)
    y = None if is_random or data.y is None else data.y[rows]
    rest, held = make_holdout(share, y, data.units[rows], rng if data.shuffle else None)
    if len(held) < 2 and not all(n.stores_rows or n.is_optional for n in needs):
        raise ValueError(
            f"Too few rows to split: cv={share} of n_samples={len(rows)} holds out "
            f"{len(held)}. Use more rows or a larger cv, or wrap a trained net in "
            "FrozenEstimator."
        )
    return rows[rest], rows[held]


def plan_folds(
    cv: Any, rows: Array, data: FitData, rng: np.random.RandomState
) -> list[Split]:
    """Return the folds of some of the rows, as positions among them all."""
    part, cv = data.take(rows), restrict_splits(cv, rows, len(data))
    folds = make_folds(cv, part.X, part.y, part.groups)
    if part.groups is None:
        folds = [keep_whole(fold, part.units, rng) for fold in folds]
    return [(rows[train], rows[held]) for train, held in folds]


def check_single_split(cv: Any) -> None:
    """Require one holdout, as the wrappers that set a threshold do."""
    if not (Need(cv).is_auto or is_holdout(cv)):
        raise ValueError(
            f'cv must be a float, the share of rows to hold out, or "auto"; got '
            f"{cv!r}. Folds would need a refit on all rows, and the threshold would "
            "not hold for the refitted model. To choose the split yourself, train the "
            "model first and wrap it in FrozenEstimator."
        )
