"""Class labels, and the columns that they stand for."""

from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np
from sklearn.utils import assert_all_finite, column_or_1d

from .._typing import Array, Data
from .containers import to_host
from .values import Vocabulary

NO_LABEL = -100  # how torch's losses and Hugging Face's data mark padding


def as_labels(y: Data | None, name: str = "y") -> Array:
    """Return one class label a row, as a flat array."""
    if y is None:
        raise ValueError(
            f"This call requires {name} to be passed, but the target {name} is None."
        )
    labels = np.asarray(to_host(y))
    if labels.dtype.kind == "U" and isinstance(y, list | tuple):
        labels = np.asarray(y, dtype=object)  # NumPy would read a NaN as "nan"
    if labels.ndim == 0 or labels.shape[1:] not in [(), (1,)]:
        raise ValueError(
            f"{name} should be a 1d array of class labels; got shape {labels.shape}. "
            "Multilabel targets, and targets with a class at each position, are not "
            f"supported here. If {name} is one-hot encoded, pass "
            f"{name}.argmax(axis=1)."
        )
    labels = column_or_1d(labels, warn=True) if labels.size else labels.ravel()
    if labels.dtype == object:
        kinds = set(map(type, labels))
        if all(issubclass(kind, Real | np.bool_) for kind in kinds):
            labels = np.array(labels.tolist())
        elif not all(issubclass(kind, str) for kind in kinds):
            raise ValueError(_why_not_labels(kinds, name))
    if labels.dtype.kind == "f":
        assert_all_finite(labels, input_name=name)
        if (labels != np.round(labels)).any():
            raise ValueError(
                f"Unknown label type: {name} is continuous. Pass class labels."
            )
    return labels


def respell(y: Array, classes: Any) -> Array:
    """Write labels that differ from a class only in case or blanks as that class."""
    known = [] if classes is None else np.asarray(classes).tolist()
    if y.dtype.kind not in "OUT" or set(map(type, known)) != {str}:
        return y
    if not (others := [*set(y.tolist()).difference(known)]):
        return y
    found = zip(others, Vocabulary(known).find(others), strict=True)
    spelling = {label: known[at] for label, at in found if at >= 0}
    return np.array([spelling.get(label, label) for label in y.tolist()], object)


def _why_not_labels(kinds: set[type], name: str) -> str:
    names = sorted(kind.__name__ for kind in kinds)
    if len(names) > 1 or names[0] in ("NoneType", "NAType", "NaTType"):
        return (
            f"{name} has missing labels or labels of mixed types: {names}. Give every "
            "row a label, all strings or all numbers."
        )
    return (
        f"Unknown label type: {name} holds {names[0]} objects, and scikit-learn takes "
        f"only strings and numbers as labels. Pass [str(label) for label in {name}]."
    )


def check_label_count(y: Array, n_rows: int) -> None:
    """Raise unless y has one label for each of X's rows."""
    if len(y) != n_rows:
        raise ValueError(
            f"X has {n_rows} rows and y has {len(y)} labels: found inconsistent "
            "numbers of samples."
        )


def check_two_classes(y: Array) -> Array:
    """Return the distinct labels, and refuse fewer than two."""
    if len(classes := distinct(y)) < 2:
        raise ValueError("y has only one class; a classifier needs two or more.")
    return classes


def check_label_list(labels: Data | None, name: str = "labels") -> Array:
    """Return the labels that a user gave to the columns, in their order."""
    labels = as_labels(labels, name)
    if len(np.unique(labels)) < len(labels):
        raise ValueError(f"{name} holds a label twice: {preview(labels)}.")
    return labels


def distinct(y: Array) -> Array:
    """Return `np.unique(y)`, by counting or hashing where that is quicker."""
    if y.dtype == object:
        return np.array(sorted(set(y)), dtype=object)
    if y.dtype.kind == "i" and len(y) and are_column_numbers(y, len(y)):
        return np.flatnonzero(np.bincount(y)).astype(y.dtype)
    return np.unique(y)


def find_columns(y: Array, labels: Array) -> Array:
    """Return the position in `labels` of each item of `y`, or -1 if it has none."""
    is_numbered = np.array_equal(labels, np.arange(len(labels)))
    if is_numbered and y.dtype == int and len(y) and are_column_numbers(y, len(labels)):
        return y
    position = {label: column for column, label in enumerate(labels.tolist())}
    if y.dtype == object:
        return np.array([position.get(label, -1) for label in y], int)
    present = distinct(y)
    columns = np.array([position.get(label, -1) for label in present.tolist()], int)
    return columns[np.searchsorted(present, y)]


def columns_named(keys: Iterable[Any], classes: Array, name: str) -> list[int]:
    """Return the column of each label that the parameter `name` mentions."""
    keys = list(keys)
    columns = Vocabulary(classes.tolist()).find(keys).tolist()
    if -1 in columns:
        raise ValueError(
            f"{name} names the label {keys[columns.index(-1)]!r}, but the classes are "
            f"{preview(classes)}."
        )
    if len(set(columns)) < len(set(keys)):
        raise ValueError(
            f"{name} names one label in two ways: {keys[:10]}. Name each label once."
        )
    return columns


def refuse_padding(y: Array, classes: Array) -> None:
    """Refuse labels that mark padding, which would count as errors or as a class."""
    if y.dtype.kind in "if" and NO_LABEL in y and NO_LABEL not in classes.tolist():
        raise ValueError(
            f"The labels include {NO_LABEL}, which marks padding. Drop those rows "
            f"first. If {NO_LABEL} is a real class, include it in the list of classes."
        )


def is_among(y: Array, labels: Array) -> Array:
    """Return `np.isin(y, labels)`, but avoid its quadratic time on object arrays."""
    return find_columns(y, distinct(labels)) >= 0


def encode(y: Array, labels: Array) -> Array:
    """Return the position in `labels` of each item of `y`, which must have one."""
    columns = find_columns(y, labels)
    if (columns < 0).any():
        raise ValueError(
            f"y has labels that the model does not know: "
            f"{preview(np.unique(y[columns < 0]))}. Its classes are {preview(labels)}."
        )
    return columns


def are_column_numbers(y: Array, n_columns: int) -> bool:
    """Tell whether each label is a number that could be the index of a column."""
    return y.dtype.kind in "biuf" and y.min() >= 0 and y.max() < n_columns


def column_numbers(n_columns: int, like: Array) -> Array:
    """Return 0, 1, ... in the dtype of the labels `like`, if it can hold them."""
    numbers = np.arange(n_columns)
    cast = numbers.astype(like.dtype)
    return cast if (cast == numbers).all() else numbers


def column_labels(y: Array, n_columns: int, labels: Data | None = None) -> Array:
    """Return the label of each column of scores, or raise if that is ambiguous."""
    if labels is not None:
        labels = check_label_list(labels)
        if len(labels) != n_columns:
            raise ValueError(
                f"Got {len(labels)} labels for {n_columns} classes; give one label a "
                "class, in the order of the columns."
            )
        return labels
    present = distinct(y)
    if len(present) > 1 and are_column_numbers(present[1:], n_columns):
        refuse_padding(present, present[1:])
    if len(present) == n_columns:
        return present
    if are_column_numbers(present, n_columns) and (n_columns == 2 or present[0] == 0):
        return column_numbers(n_columns, present)
    raise ValueError(
        f"The scores are for {n_columns} classes, but the true labels are "
        f"{preview(present)}, so it is not clear which column is which. Pass `labels`, "
        "one for each class in the order of the columns, such as `model.classes_`."
    )


def preview(labels: Array) -> str:
    """Format labels for a message, shortening a long list."""
    shown = ", ".join(map(repr, labels[:10].tolist()))
    return f"[{shown}{', ...' if len(labels) > 10 else ''}]"
