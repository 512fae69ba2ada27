"""Turning a trained torch module into an estimator that the wrappers accept."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

from sklearn.frozen import FrozenEstimator
from sklearn.utils import check_scalar

from ._arrays.labels import check_label_list
from ._arrays.logits import OUTPUTS
from ._arrays.validation import check_option
from ._messages import warn
from ._typing import Data
from .exceptions import NetWarning

_HUB_AXES = {"TokenClassification": -1, "SemanticSegmentation": 1}


def from_torch(
    module: object,
    *,
    classes: Data | None = None,
    output: str = "auto",
    preprocess: Callable[[Data], Any] | None = None,
    select: Callable[[Any], Any] | None = None,
    task: str = "auto",
    class_axis: int | str = "auto",
    device: object = None,
    batch_size: int = 32,
) -> FrozenEstimator:
    """Turn a trained torch module into a frozen skorch classifier.

    Read more in the :doc:`User Guide </trained>`.

    Parameters
    ----------
    module : torch.nn.Module
        It may return a tensor, a tuple that starts with one, or an object or a dict
        with `logits`. It is shared, not copied, and is never changed.
    classes : array-like of shape (n_classes,), default=None
        The label of each output. The default is 0, 1, 2, ..., or a Hugging Face
        model's `id2label` if `select` is not given.
    output : {"auto", "logits", "proba", "log_proba"}, default="auto"
        What the module, or `select`, returns. "auto" means logits, unless it ends in a
        softmax or a sigmoid.
    preprocess : callable, default=None
        Turns a batch of raw rows, such as a list of strings, into the module's input:
        a tensor, an array or lists of numbers, or a dict of these.
    select : callable, default=None
        Picks a tensor of shape (n_rows, n_classes), or (n_rows,) for two classes, from
        what the module returns: a second head, say, or a few answer tokens.
    task : {"auto", "multiclass", "multilabel"}, default="auto"
        "multilabel" applies a sigmoid to each output. "auto" means "multiclass", unless
        a Hugging Face model's `problem_type` says otherwise and `select` is not given.
    class_axis : {"auto", 1, -1}, default="auto"
        The output's axis of classes, if there is a class for each token or pixel.
        "auto" finds the axis that fits y or `classes`; if both fit, you must choose.
    device : str or torch.device, default=None
        Where to run; by default, where the module is. Another device gets a copy of it.
    batch_size : int, default=32
        Number of rows to preprocess and run at a time.

    Returns
    -------
    net : FrozenEstimator

    Examples
    --------
    >>> from torch import nn
    >>> from skuncertain import MCDropoutClassifier, from_torch
    >>> module = nn.Sequential(nn.Linear(1, 8), nn.Dropout(), nn.Linear(8, 2))
    >>> net = from_torch(module, classes=["no", "yes"])
    >>> MCDropoutClassifier(net).fit([[0.5], [2.0]]).classes_.tolist()
    ['no', 'yes']
    """
    from ._torch.adapters import adapt

    check_option(output, "output", ["auto", *OUTPUTS])
    check_scalar(batch_size, "batch_size", Integral, min_val=1)
    for name, function in {"preprocess": preprocess, "select": select}.items():
        if not (function is None or callable(function)):
            raise TypeError(f"{name} must be a function; got {function!r}.")
    config = getattr(module, "config", None) if select is None else None
    check_option(task, "task", ["auto", "multiclass", "multilabel"])
    task = _read_task(config) if task == "auto" else task
    if class_axis != "auto" and not isinstance(class_axis, Integral):
        raise ValueError(f"class_axis must be 'auto', 1 or -1; got {class_axis!r}.")
    if class_axis == "auto" and config is not None:
        class_axis = _HUB_AXES.get(type(module).__name__.partition("For")[2], "auto")
    classes = _named_outputs(config) if classes is None else classes
    labels = None if classes is None else check_label_list(classes, "classes")
    options = {"output": output, "select": select, "batch_size": batch_size}
    options |= {"task": task, "class_axis": class_axis}
    return FrozenEstimator(adapt(module, labels, preprocess, device, **options))


def _read_task(config: object) -> str:
    kind = getattr(config, "problem_type", None)
    if kind == "regression":
        raise ValueError(
            "The model's problem_type is 'regression', so a softmax would misread it. "
            "If one output is the logit of yes or no, pass "
            "`select=lambda output: output.logits[:, column]`."
        )
    is_binary = getattr(config, "num_labels", None) == 1
    is_multilabel = kind == "multi_label_classification" and not is_binary
    return "multilabel" if is_multilabel else "multiclass"


def _named_outputs(config: object) -> list[str] | None:
    names = getattr(config, "id2label", None) or {}
    labels = [names[key] for key in sorted(names, key=int)]
    is_default = labels == [f"LABEL_{number}" for number in range(len(labels))]
    if len(set(labels)) < len(labels):
        warn(
            NetWarning,
            "The model's id2label gives two outputs one name, so its classes are the "
            "outputs' numbers. Pass `classes` to choose others.",
        )
        is_default = True
    return None if is_default or len(labels) < 2 else labels
