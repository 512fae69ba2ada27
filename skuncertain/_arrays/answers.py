"""Targets with many answers per row: multilabel, or a class for each token or pixel."""

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.metrics import accuracy_score
from sklearn.utils import check_scalar

from .._typing import Array
from .containers import column_names, stack_rows, to_host
from .labels import NO_LABEL, as_labels, preview, respell
from .validation import check_weights
from .values import Vocabulary

YES_OR_NO = np.arange(2)  # the classes of one label of a multilabel net
ONE_HOT_REMEDY = (
    "If each row has one class, pass y.argmax(axis=1). Multilabel targets need a net "
    "with criterion=torch.nn.BCEWithLogitsLoss, or from_torch(..., task='multilabel')."
)


class Task(NamedTuple):
    """The layout of a net's output, if it gives many answers per row. It is pickled.

    Blocks then have the shape (n_rows, *answers, n_classes). A multilabel net's answers
    are its labels, each with the classes no and yes.
    """

    class_axis: int | None  # in the module's output; None if each answer is one logit
    n_answers: int  # per row, as seen in fit
    labels: Array | None = None  # the names of a multilabel net's labels
    ignored: int = NO_LABEL  # a second value that marks a position as unlabelled
    # If set, an image's logits are enlarged: to this size or, for (), to the input's.
    size: tuple[int, ...] | None = None
    # If each position has several labels, their axis among the answers, and how many.
    label_axis: int | None = None
    n_labels: int = 0

    def describe(self) -> str:
        return "a class at each position" if self.labels is None else "multilabel"


def is_multilabel(task: Task | None) -> bool:
    return task is not None and task.labels is not None


def as_public(values: Array, task: Task | None) -> Array:
    """Keep only the chance of yes for a multilabel net, as scikit-learn does."""
    return values[..., 1] if is_multilabel(task) else values


def refuse_many(task: Task | None, name: str) -> None:
    if task is not None:
        raise TypeError(
            f"{name} takes only models with one label a row, but this model gives "
            f"many answers for each row ({task.describe()})."
        )


def has_many(y: Any) -> bool:
    """Tell whether a target has several answers a row, without reading it all."""
    if isinstance(y, list | tuple):
        if not len(y) or not np.shape(y[0]):
            return False
        return any(np.shape(row) not in [(), (1,)] for row in y)
    shape = tuple(getattr(y, "shape", ()))
    if (
        len(shape) == 1
        and shape[0]
        and str(y.dtype).lower().startswith(("object", "list"))
    ):
        return has_many([next(iter(y))])  # a column of lists
    return shape[1:] not in [(), (1,)]


def as_target(
    y: Any, classes: Any = None, name: str = "y"
) -> tuple[Array, Array | None]:
    """Return y as an array, and the names that it gives to its labels or classes.

    This is where y's names are matched to a model's `classes`. With one label per row,
    y keeps its labels, in the spelling of `classes`, and there are no names. With many
    answers, y becomes numbers. The names are then a frame's columns, as objects, or the
    tags that y held, as strings. Either are in the order of `classes`.
    """
    if not has_many(y):
        return respell(as_labels(y, name), classes), None
    names = _label_names(y)
    if isinstance(y, list | tuple) or getattr(y, "ndim", 2) == 1:
        y = stack_rows(
            [np.asarray(to_host(row), _dtype_for(row)) for row in y], NO_LABEL
        )
    y = y.toarray() if sparse.issparse(y) else np.asarray(to_host(y))
    if y.dtype.kind in "OUT":
        if any(isinstance(value, str) for value in y.flat):
            return _number_strings(y, classes, name)
        y = y.astype(float)
    if y.dtype.kind == "f" and not all((row == row.round()).all() for row in y):
        raise ValueError(
            f"Unknown label type: {name} has shape {y.shape}, and holds fractions or "
            "NaN. Pass 0 and 1 for multilabel targets. For a class at each position, "
            f"pass class numbers, with {NO_LABEL} where there is no label."
        )
    if has_channel_axis(y):
        y = y[:, 0]
    return _match_columns(y, names, classes, name)


def _label_names(frame: Any) -> list[Any]:
    """Return a frame's names, or the last of their levels that tells them apart."""
    names = column_names(frame)
    if {*map(type, names)} == {tuple}:
        for level in reversed(list(zip(*names, strict=True))):
            if len(set(level)) == len(level):
                return list(level)
    return names


def order_by_name(scores: Any, y: Any, labels: Any) -> Array | None:
    """Return how to reorder a frame of scores, if its names are the labels shuffled."""
    if {*map(type, names := _label_names(scores))} != {str}:
        return None
    if labels is None:
        labels = _label_names(y) if has_many(y) else np.unique(as_labels(y))
    found: Any = (
        Vocabulary(names).find(np.asarray(labels).tolist()) if len(labels) else []
    )
    is_shuffled = sorted(found) == list(range(len(names))) != list(found)
    return np.asarray(found) if is_shuffled else None


def has_channel_axis(y: Any) -> bool:
    """Tell whether masks have an axis of one channel, which `as_target` drops."""
    first = (
        np.shape(y[0]) if isinstance(y, list | tuple) else getattr(y, "shape", ())[1:]
    )
    return len(first) > 1 and first[0] == 1


def _dtype_for(row: Any) -> Any:
    """Return a dtype for a row that keeps its tags and its -100 apart."""
    return object if isinstance(row, list | tuple) and str in map(type, row) else None


def _match_columns(
    y: Array, names: list[Any], classes: Any, name: str
) -> tuple[Array, Array | None]:
    are_named = set(map(type, names)) == {str}
    known = [] if classes is None else np.asarray(classes).tolist()
    found = Vocabulary(known).find(names)
    if names and sorted(found) == list(range(len(known))):
        return y[:, np.argsort(found)], np.array(known, object) if are_named else None
    # Position serves only if one side has no names. polars makes up such as these.
    is_made_up = names == [f"column_{number}" for number in range(len(names))]
    if are_named and not is_made_up and str in map(type, known):
        raise ValueError(
            f"The columns of {name} are {names[:10]}, but the model's labels are "
            f"{preview(np.asarray(classes))}. Rename them or, to match them by "
            "position, pass an array."
        )
    return y, np.array(names, object) if are_named and not is_made_up else None


def check_label_names(names: Array | None) -> Array | None:
    """Return `as_target`'s names for a multilabel y, which must have held no tags."""
    if names is not None and names.dtype.kind == "U":
        raise ValueError(
            f"y holds the words {preview(names)}, but a multilabel y needs 0 and 1, or "
            "booleans. Compare it with the word for yes, as in y == 'yes'."
        )
    return names


def score_labels(predicted: Array, y: Any, classes: Any, sample_weight: Any) -> float:
    """Return the accuracy of a model's `predict`, with y matched to its classes."""
    y = as_target(y, classes)[0]
    if y.ndim > 1 and y.shape == predicted.shape:  # a row needs all its labels right
        y, predicted = (
            ((y == predicted) | ~is_labelled(y)).all(1),
            np.ones(len(y), bool),
        )
    return float(accuracy_score(y, predicted, sample_weight=sample_weight))


def ignoring(y: Any, weights: Any, ignore_index: int) -> tuple[Any, Any]:
    """Return y and its weights, such that a label of `ignore_index` does not count."""
    if check_scalar(ignore_index, "ignore_index", Integral) == NO_LABEL:
        return y, weights
    values, names = as_target(y)
    if names is not None or not (is_ignored := values == ignore_index).any():
        return y, weights
    if values.ndim > 1:
        return np.where(is_ignored, np.int16(NO_LABEL), values), weights
    weights = check_weights(weights, len(values)) * ~is_ignored
    return np.where(is_ignored, values[is_ignored.argmin()], values), weights


def _number_strings(y: Array, classes: Any, name: str) -> tuple[Array, Array]:
    is_label = np.array([isinstance(v, str) and v != str(NO_LABEL) for v in y.flat])
    tags = y.ravel()[is_label]
    are_named = classes is not None and isinstance(classes[0], str)
    classes = np.asarray(classes) if are_named else np.unique(tags)
    numbers = np.full(y.size, NO_LABEL)
    numbers[is_label] = found = Vocabulary(classes.tolist()).find(tags)
    if (found < 0).any():
        raise ValueError(
            f"{name} has labels that the model does not know: "
            f"{preview(np.unique(tags[found < 0]))}. Its classes are "
            f"{preview(classes)}."
        )
    return numbers.reshape(y.shape), classes.astype(str)


def is_labelled(y: Array, ignored: int = NO_LABEL) -> Array:
    return (y != NO_LABEL) & (y != ignored)


def is_one_hot(y: Array) -> bool:
    """Tell whether y looks one-hot encoded, along its second or its last axis."""
    few = y if y.ndim == 2 else y[:50]
    axes = [axis for axis in (1, -1) if y.shape[axis] > 1]
    return few.min() == 0 and any((few.sum(axis=axis) == 1).all() for axis in axes)


def fit_answers(y: Array, shape: tuple[int, ...], task: Task) -> Array:
    """Return y as class numbers, without the padding that this block lacks."""
    if y.ndim == len(shape) and task.class_axis is not None:  # one-hot
        y = np.moveaxis(y, task.class_axis, -1)
        if y.shape[-1] != shape[-1] or y.min() < 0 or y.sum(axis=-1).max() > 1:
            raise ValueError(
                "y has an axis for the classes, but is not one-hot over the net's "
                f"{shape[-1]}. If its masks may overlap, the net needs a sigmoid for "
                "each, as with from_torch(..., task='multilabel')."
            )
        y = np.where(y.any(axis=-1), y.argmax(axis=-1), NO_LABEL)
    if y.shape == shape[:-1] or y.ndim != len(shape) - 1:
        return y
    part = y[tuple(map(slice, shape[:-1]))]
    n_kept, n_given = (is_labelled(each, task.ignored).sum() for each in (part, y))
    return part if n_kept == n_given else y


def check_answers(y: Array, shape: tuple[int, ...], ignored: int = NO_LABEL) -> Array:
    """Check y against scores of this shape, and tell which answers have a label."""
    if y.shape != shape[:-1]:
        raise ValueError(
            f"y has shape {y.shape} where the scores have {shape}, with {shape[-1]} "
            "classes last. Give y one label for each answer, with "
            f"{NO_LABEL} where there is none."
        )
    has_label = is_labelled(y, ignored)
    if (is_bad := has_label & ((y < 0) | (y >= shape[-1]))).any():
        raise ValueError(
            f"y holds {preview(np.unique(y[is_bad]))}, but each answer's class is one "
            f"of 0 to {shape[-1] - 1}. Mark a position without a label as {NO_LABEL}."
        )
    return has_label


def flatten_answers(scores: Array, y: Array) -> tuple[Array, Array, Array, Array]:
    """Return the scores and classes of the labelled answers, their rows and columns.

    If `scores` has the shape of y, it holds one logit or probability per answer.
    """
    scores = scores[..., None] if scores.shape == y.shape else scores
    has_label = check_answers(y, (*scores.shape[:-1], max(scores.shape[-1], 2)))
    if not has_label.any():
        raise ValueError(f"y has no label: every position is {NO_LABEL}.")
    rows, columns = np.nonzero(has_label.reshape(len(y), -1))
    return scores[has_label], y[has_label].astype(int), rows, columns
