"""Fitting nested wrappers as one: split once, train once, and then fit each step.

The outermost wrapper does it all. A `Pipeline`, a search or a sampler ends its stack,
and so does a calibrator with folds, which trains all that lies inside it many times.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.utils import check_random_state, check_scalar

from .._messages import recording_warnings, warn
from .._model.description import describe
from .._model.net_proxy import clone_deeply
from .._seeding import as_seed, draw_seed
from .._steps.chain import Chain
from .._typing import Array, Data
from ..exceptions import UnusedSettingWarning
from .data import FitData
from .outputs import UNTUNED, Answers, Outputs, Replay, read_folds
from .splits import Need, Plan, hold_out, plan_folds, plan_frozen, plan_training
from .trainer import Fitted, Trainer
from .validation import (
    check_train_split,
    learns_from_labels,
    read_outside,
    refuse_validation,
    will_validate,
)

Layer = Any  # a `StepWrapper`, which is defined on top of this package


@contextmanager
def restored_on_failure(wrappers: Iterable[object]) -> Iterator[None]:
    """Put back each wrapper's attributes after an error or an interruption."""
    before = [(wrapper, dict(vars(wrapper))) for wrapper in wrappers]
    try:
        yield
    except BaseException:
        for wrapper, attributes in before:
            wrapper.__dict__ = attributes
        raise


def fit_stack(outermost: Layer, trainer: Trainer) -> None:
    """Fit a wrapper and those inside it, given the trainer of its estimator."""
    layers, trainers = _peel(outermost, trainer)
    seeds, data = [each.seed for each in trainers], _shared_data(layers, trainers)
    memory = _first(each.memory for each in trainers)
    # The innermost seed trains, so that a wrapper around it does not change the net.
    seed = _first(seeds[::-1])
    if seed is None and memory is None and layers[-1]._need().has_folds:
        seed = draw_seed(None)  # the folds' nets should start as the final one does
    shared = {"data": data, "memory": memory, "seed": seed}
    *trainers, base = (replace(each, **shared) for each in trainers)
    state = replace(base, seed=_first(seeds)).random_state()
    by = any(getattr(layer, "by", None) is not None for layer in layers)
    plan, fitted = _train(base, find_needs(layers, data, base.count_classes), state, by)
    rng = np.random.RandomState(draw_seed(state))

    predictor = base.inspect(fitted, checks_batches=True)
    trained_on, valid = plan.train, fitted.validation
    if is_among_rows := isinstance(valid, np.ndarray):
        trained_on = np.setdiff1d(plan.train, valid)
    outputs = None
    for i, trainer in reversed(list(enumerate([*trainers, base]))):
        layer, rows = layers[i], plan.steps[i]
        is_shared = i > 0 and plan.steps[i - 1] is rows
        if outputs is not None:
            predictor = trainer.inspect(Fitted(layers[i + 1], None))
        layer._adopt(predictor, trainer.classes(predictor))
        if outputs is not None and rows is plan.steps[i + 1]:
            outputs = outputs.after(layers[i + 1])
        elif rows is None and not is_among_rows:
            part = read_outside(predictor, valid, by)
            outputs = read(layer, part, data, trained_on, rng, is_shared)
            chain = outputs.chain._replace(input_steps=(), guard=nullcontext)
            outputs = replace(outputs, chain=chain)
        else:
            part = data.take(valid if rows is None else rows)
            outputs = read(layer, part, data, trained_on, rng, is_shared)
        is_trained = not base.template.is_trained
        cross_fit = partial(_cross_fit, layer, trainer, plan, rng)
        _fit_step(
            layer,
            replace(
                outputs,
                is_validation=rows is None,
                is_frozen=not is_trained,
                out_of_fold=cross_fit if is_trained and rows is plan.train else None,
            ),
        )


def refresh_stack(outermost: Layer, data: FitData) -> None:
    """Fit the steps of a fitted wrapper again, on rows that are new to its net."""
    layers, inputs = _refreshable(outermost, data.X)
    if all(layer._need().stores_rows for layer in layers):
        raise TypeError(
            "There is no calibrator, PriorShiftClassifier or SelectiveClassifier to "
            "refresh. To move the novelty check to new rows, fit it again."
        )
    state = check_random_state(as_seed(_first(w.random_state for w in layers)))
    data = replace(data, shuffle=_shuffles(layers))
    needs = find_needs(layers, data, lambda: len(outermost._answer_classes))
    if any(X is not data.X for X in inputs):  # the steps do not share one reading
        needs = [need._replace(is_neutral=False) for need in needs]
    active = [i for i, need in enumerate(needs) if not need.stores_rows]
    plan = plan_frozen([needs[i] for i in active], data, deepcopy(state))
    rng = np.random.RandomState(draw_seed(state))
    rows_of = dict(zip(active, plan.steps, strict=True))
    outputs, last = None, plan.steps[-1]
    with restored_on_failure(layers):
        for i in reversed(range(active[-1] + 1)):
            layer, rows = layers[i], rows_of.get(i, last)
            whole = data.with_inputs(inputs[i])
            if data.has_label is not None:  # the steps read different rows
                if i not in rows_of:
                    continue
                part = whole.take(rows)
                if not needs[i].takes_unlabelled:
                    part, whole = part.labelled(), whole.labelled()
                outputs = read(layer, part, whole, rows, rng, is_shared=False)
            elif outputs is not None and rows is last and inputs[i] is inputs[i + 1]:
                outputs = outputs.after(layers[i + 1])
            else:
                outputs = read(layer, whole.take(rows), whole, rows, rng, i > 0)
                last = rows
            if i in rows_of:
                layer._check_params(describe(layer._templates()[0]))
                _fit_step(layer, outputs)


def _fit_step(layer: Layer, outputs: Outputs) -> None:
    with recording_warnings() as layer._step_warnings:
        layer._fit_step(outputs)
    layer._note_weights(outputs.chain.nets)


def _refreshable(outermost: Layer, X: Data) -> tuple[list[Layer], list[Data]]:
    """Return the wrappers down to a sampler or a frozen model, and the X each takes."""
    layers, inputs = [outermost], [X]
    for part in describe(outermost).nested[1:]:
        if part.is_frozen or not hasattr(part.final, "_fit_step"):
            break
        layers.append(part.final)
        inputs.append(part.transform(inputs[-1]))
    return layers, inputs


def read(
    layer: Layer,
    part: FitData,
    whole: FitData,
    trained_on: Array,
    rng: np.random.RandomState,
    is_shared: bool,
) -> Outputs:
    """Return what the fitted estimator in a layer says about some rows.

    If they are shared with the next layer, the estimator runs on them only once.
    """
    classes = layer._answer_classes
    chain: Chain = layer._inner_chain(layer._predictor(), classes)
    if is_shared:
        chain = chain._replace(source=Replay(chain.source, len(part)))
    chain = chain.then(
        lambda block: block.with_scores(**{UNTUNED: lambda: block.proba})
    )
    return Outputs(part, chain, classes, layer._task, rng, whole, trained_on)


def find_needs(
    layers: list[Layer], data: FitData, count_classes: Callable[[], int]
) -> list[Need]:
    """Return each layer's need, and mark those that may share a promise's rows."""
    needs = [layer._need() for layer in layers]
    if len(layers) == 1 or not needs[0].promises or data.y.ndim > 1:
        return needs
    measure, n_classes = layers[0]._ranks_by(describe(layers[1])), count_classes()
    return needs[:1] + [
        need._replace(is_neutral=layer._keeps_ranks(measure, n_classes))
        for layer, need in zip(layers[1:], needs[1:], strict=True)
    ]


def _peel(outermost: Layer, trainer: Trainer) -> tuple[list[Layer], list[Trainer]]:
    """Return the wrappers to fit, from the outside in, and each one's trainer."""
    layers, trainers = [outermost], [trainer]
    while not layers[-1]._need().has_folds:
        inner, *inside = trainer.template.path
        if inside or not getattr(inner, "_joins_stack", False):
            break
        layers.append(layer := clone_deeply(trainer.template))
        trainer = layer._prepare(trainer.data.X, trainer.data.y, dict(trainer.params))
        trainers.append(trainer)
    return layers, trainers


def _shared_data(layers: list[Layer], trainers: list[Trainer]) -> FitData:
    """Merge what was routed to each layer."""
    return replace(
        trainers[0].data,
        weights=_first(trainer.data.weights for trainer in trainers[::-1]),
        groups=_first(trainer.data.groups for trainer in trainers),
        shuffle=_shuffles(layers),
    )


def _shuffles(layers: list[Layer]) -> bool:
    """Return the `shuffle` of the outermost wrapper that has one."""
    values = [layer.shuffle for layer in layers if hasattr(layer, "shuffle")]
    for value in values:
        check_scalar(value, "shuffle", (bool, np.bool_))
    if values and values[0] and not all(values):
        warn(
            UnusedSettingWarning,
            "shuffle=False is not used, because the outermost wrapper splits the rows, "
            "and has shuffle=True. Set shuffle=False on that one.",
        )
    return not values or bool(values[0])


def _train(
    base: Trainer, needs: list[Need], state: np.random.RandomState, by: bool
) -> tuple[Plan, Fitted]:
    """Split the rows, and train the estimator unless it is frozen.

    `state` is only copied. It may be NumPy's global one, which the net draws from too.
    """
    data, template = base.data, base.template
    if template.is_trained:
        return plan_frozen(needs, data, deepcopy(state)), base.fit_clone()

    def train(plan: Plan, **options: bool) -> tuple[Plan, Fitted]:
        if needs[-1].has_folds:  # bad folds are refused before any training
            folds = plan_folds(needs[-1].cv, plan.train, data, deepcopy(state))
            plan = plan._replace(folds=folds)
        return plan, base.fit_clone(plan.train, **options)

    shared = plan_training(needs, data, True, deepcopy(state))
    if any(need.is_train_split for need in needs):
        check_train_split(template, data)
        plan, fitted = train(shared, needs_validation=True)
        return (plan, fitted) if fitted.validation is not None else refuse_validation()
    apart = plan_training(needs, data, False, deepcopy(state))
    if (
        any(rows is None for rows in shared.steps)
        and will_validate(template, data, shared.train, by)
        and not learns_from_labels(template, data.X, apart.train)
    ):
        plan, fitted = train(shared, needs_validation=True)
        if fitted.validation is not None:  # a net's own code may split in another way
            return plan, fitted
    return train(apart)


def _cross_fit(
    layer: Layer, trainer: Trainer, plan: Plan, rng: np.random.RandomState
) -> Answers:
    """Return answers for the training rows, from models that trained on others."""
    need, rows = layer._need(), plan.train
    folds = plan.folds
    if not need.has_folds:
        folds = [hold_out(0.25, rows, trainer.data, [need], rng)]
    n_jobs = getattr(layer, "n_jobs", None)
    answers = read_folds(trainer, folds, layer._answer_classes, n_jobs)
    return answers._replace(rows=np.searchsorted(rows, answers.rows))


def _first(values: Iterable[Any]) -> Any:
    return next((value for value in values if value is not None), None)
