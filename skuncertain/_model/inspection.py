"""Working out, once, how to read a fitted model and what its columns mean."""

from collections import Counter
from collections.abc import Callable
from functools import cache

import numpy as np
from sklearn.utils.validation import check_is_fitted

from .._arrays.answers import is_multilabel, refuse_many
from .._arrays.containers import is_instance, pad_to
from .._arrays.labels import (
    are_column_numbers,
    column_numbers,
    distinct,
    encode,
    preview,
)
from .._arrays.rows import sample_rows, spread_rows, take_rows
from .._messages import warn
from .._seeding import seeded
from .._steps.answers import subsample_answers
from .._typing import Array, Data, Estimator
from ..exceptions import NetWarning
from .description import Description, Wrapper, describe
from .predictor import Predictor

_METHODS = ("sample_proba", "predict_log_proba", "predict_proba")


def refuse_module(value: object) -> None:
    if is_instance(value, "torch.nn", "Module"):
        raise TypeError(
            f"{type(value).__name__} is a bare torch module. Pass from_torch(module) "
            "if it is trained, or else skorch's NeuralNetClassifier(module)."
        )


def describe_fitted(model: Estimator) -> Description:
    """Describe a model, and refuse any but a fitted classifier with probabilities."""
    description = describe(model)
    final = description.final
    refuse_module(final)
    check_is_fitted(final)
    if not (
        (hasattr(final, "predict_proba") or description.has_samples)
        and (description.is_net or hasattr(final, "classes_"))
    ):
        raise TypeError(
            "model must be a classifier with predict_proba, or a pipeline or a search "
            f"with refit that ends in one; got {type(final).__name__}."
        )
    return description


def default_predictor(model: Description, X: Data, y: Array | None = None) -> Predictor:
    """Return a predictor for a model that no wrapper's fit has inspected."""
    if model.is_wrapper:
        final, method = model.final, _choose_method(model)
        if method != "blocks":
            refuse_many(final._task, f"A subclass with its own {method}")
        return Predictor(model, final._answer_classes, None, method, task=final._task)
    if not model.is_net:
        labels = np.asarray(model.final.classes_)
        return Predictor(model, labels, None, _choose_method(model))
    from .._torch.inference import inspection as nets
    from .._torch.inference.output_kind import infer_output, read_output

    net, method = model.final, _choose_method(model)
    infer_output(net, "logits")  # it refuses a net that is no classifier
    if many := _inspect_answers(model, X, y, "auto"):
        return many
    nets.check_training(net)
    few = cache(lambda: model.transform(sample_rows(X, 2)))
    if not model.has_samples and (
        not nets.predicts_its_own_way(net, method)
        or nets.own_probabilities(net, method, few()) is None
    ):
        method = "module"
    output = read_output(net, "auto" if method == "module" else "logits", few)
    predictor = Predictor(model, nets.declared_labels(net), output, method)
    return predictor if model.has_threshold else predictor.with_threshold()


def inspect(
    model: Description,
    X: Data,
    y: Array | None,
    output: str,
    trained_on: Array | None,
) -> Predictor:
    """Check a fitted model on a few rows, and return its predictor.

    If we trained the net, `trained_on` holds the labels that it saw as 0, 1, ...
    """
    if not model.is_net:
        return default_predictor(model, X)
    from .._torch.inference import inspection as nets
    from .._torch.inference.output_kind import read_output

    net, method = model.final, _choose_method(model)
    own = "predict_proba" if method == "sample_proba" else method
    with seeded(0):  # a net may use random numbers even in evaluation mode
        if many := _inspect_answers(model, X, y, output):
            return many
        few = model.transform(sample_rows(X, 16))
        kind = read_output(net, output, lambda: few)
        width, is_reproduced = nets.inspect_trained(net, few, kind, own)
    nets.check_training(net)
    if not (is_reproduced or model.has_samples or output == "auto"):
        warn(
            NetWarning,
            f"With output={output!r}, probabilities come directly from the module, "
            f"and the result differs from the net's own {own}. Leave output='auto' to "
            f"use the net's {own}.",
        )
    if not model.has_samples and (is_reproduced or output != "auto"):
        method = "module"
    predictor = Predictor(model, None, kind, method)

    labels = nets.declared_labels(net)
    labels = trained_on if labels is None else labels
    if labels is None:
        return _match_labels(predictor, X, y, width)
    if width < len(labels):
        raise ValueError(
            f"The module has outputs for {width} classes, but there are {len(labels)}: "
            f"{preview(labels)}."
        )
    if width > len(labels):
        warn(
            NetWarning,
            f"The module has {width} outputs for the {len(labels)} classes "
            f"{preview(labels)}, so only its first {len(labels)} are used. To keep a "
            "column for a class that y lacks, give the net `classes=[...]`.",
        )
    return predictor._replace(labels=labels)


def _inspect_answers(
    model: Description, X: Data, y: Array | None, output: str
) -> Predictor | None:
    """Return the predictor of a net that gives many answers a row, if this is one."""
    from .._torch.inference import inspection as nets
    from .._torch.inference.output_kind import read_output
    from .._torch.inference.tasks import find_task

    net, few = model.final, cache(lambda: model.transform(sample_rows(X, 8)))
    if (
        model.has_samples
        or (task := find_task(net, few, y, nets.declared_labels(net))) is None
    ):
        return None
    kind, labels = read_output(net, output, few, task), nets.declared_labels(net)
    nets.check_training(net)
    n_classes = 2 if is_multilabel(task) else nets.count_classes(net, few(), kind, task)
    width = task.n_answers if is_multilabel(task) else task.n_labels or n_classes
    if labels is not None and len(labels) != width:
        raise ValueError(
            f"The module has {width} outputs, but the classes are {preview(labels)}. "
            "Give the net's `classes` one entry for each output."
        )
    if is_multilabel(task) or task.n_labels or labels is None:
        labels = np.arange(n_classes)
    elif labels.dtype.kind in "iuf" and (labels != np.arange(width)).any():
        raise ValueError(
            "With a class at each position, y holds the numbers of the outputs. So "
            "`classes` must be strings, or 0, 1, 2, ... in order; got "
            f"{preview(labels)}."
        )
    return Predictor(model, labels, kind, "module", task=task)


def check_batches(
    predictor: Predictor, X: Data, predict_proba: Callable[[Data], Array] | None = None
) -> None:
    """Refuse a net whose answer for a row depends on the other rows in its batch."""
    model = predictor.description
    if not model.is_net or (model.has_samples and predict_proba is None):
        return
    from .._torch.inference.inspection import check_batch_norm

    def plainly(rows: Data) -> Array:
        return predictor.collect(rows, None, lambda b: subsample_answers(b.proba))[0]

    check_batch_norm(model.final)
    predict, few = predict_proba or plainly, sample_rows(X, 9)
    with seeded(0):
        together = predict(few)
        parts = np.array_split(np.arange(len(together))[::-1], len(together) // 3 or 1)
        apart = [predict(take_rows(few, part.copy())) for part in parts]
        apart = [pad_to(part, together.shape) for part in apart]
        gap = np.abs(np.concatenate(apart)[::-1] - together).max()
        # Rounding in a quantised net moves the answers less, and noise does no harm.
        if gap > 0.1 and np.allclose(predict(few), together, atol=1e-5):
            raise ValueError(
                "A row's result depends on the other rows in its batch, even in "
                "evaluation mode, so no calibration or threshold would hold. Make the "
                "module use statistics of the batch only in training mode."
            )
    if gap > 5e-3:
        warn(
            NetWarning,
            "A row's result varies with the call or the batch, even in evaluation "
            "mode. For repeatable results, look for dropout without "
            "training=self.training, noise, or dynamic quantisation.",
        )


def _choose_method(model: Description) -> str:
    """Choose the method that gives the probabilities, honouring what is overridden."""
    kinds = type(model.final).__mro__
    owners = {
        name: next((kind for kind in kinds if name in vars(kind)), object)
        for name in _METHODS
        if hasattr(model.final, name)
    }
    if model.is_wrapper:
        if all(Wrapper in owner.__bases__ for owner in owners.values()):
            return "blocks"
        owners.pop("sample_proba", None)  # its samples are not calibrated
    # Skip a method if a subclass overrides one of the others, since the inherited
    # method would miss the subclass's change.
    found = (
        name
        for name, owner in owners.items()
        if not any(owner in other.__mro__[1:] for other in owners.values())
    )
    return next(found, "decision_function")


def _match_labels(
    predictor: Predictor, X: Data, y: Array | None, width: int
) -> Predictor:
    """Match y to the outputs of a net that knows its classes only by number."""
    if y is None:
        return predictor._replace(labels=np.arange(width))
    labels = distinct(y)
    if are_column_numbers(labels, width):
        return predictor._replace(labels=column_numbers(width, labels))
    remedy = (
        "Name its outputs in order with `net.classes = [...]`, or pass y as output "
        "numbers."
    )
    if len(labels) != width:
        raise ValueError(
            f"The trained net has outputs for {width} classes, but y has the "
            f"{len(labels)} labels {preview(labels)}. {remedy}"
        )
    true = encode(y, labels)
    rows = np.argsort(true, kind="stable")[spread_rows(len(y), max(1000, 4 * width))]
    (predicted,) = predictor.collect(
        take_rows(X, rows), None, lambda block: block.log_proba.argmax(axis=1)
    )
    if _another_order_fits_better(true[rows], predicted, width):
        raise ValueError(
            f"The trained net's outputs do not seem to stand for {preview(labels)} in "
            f"that order: another order is right far more often. {remedy}"
        )
    return predictor._replace(labels=labels)


def _another_order_fits_better(true: Array, predicted: Array, width: int) -> bool:
    """Tell whether another assignment of labels to outputs is clearly more accurate.

    The assignment is learnt on half of the rows and scored on the other half, because
    with many classes some assignment fits any one set of rows by chance.
    """
    won = lost = 0
    halves = slice(0, None, 2), slice(1, None, 2)
    for learn, judge in (halves, halves[::-1]):
        order = _likeliest_order(true[learn], predicted[learn], width)
        is_right = true[judge] == predicted[judge]
        would_be = order[true[judge]] == predicted[judge]
        won += np.sum(would_be & ~is_right)
        lost += np.sum(is_right & ~would_be)
    return bool(won > 2 * lost and won - lost > 4 * np.sqrt(won + lost))


def _likeliest_order(true: Array, predicted: Array, width: int) -> Array:
    """Match labels to columns greedily, commonest pair first. -1 means no match."""
    order, is_taken = np.full(width, -1), np.zeros(width, bool)
    for (label, column), _ in Counter(zip(true, predicted, strict=True)).most_common():
        if order[label] < 0 and not is_taken[column]:
            order[label], is_taken[column] = column, True
    return order
