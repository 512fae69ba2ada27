"""Turning a trained torch module into an estimator that the wrappers accept."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

from sklearn.frozen import FrozenEstimator
from sklearn.utils import check_scalar

from ._arrays.labels import check_label_list
from ._arrays.logits import OUTPUTS
from ._arrays.validation import check_option
from ._typing import Data


def from_torch(
    module: object,
    *,
    classes: Data | None = None,
    output: str = "auto",
    preprocess: Callable[[Data], Any] | None = None,
    select: Callable[[Any], Any] | None = None,
    task: str = "auto",
    class_axis: int | str = "auto",
    ignore_index: int | str = "auto",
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
        what the module returns: a second head, say, or a few answer tokens. Any layers
        that it uses run in evaluation mode, as the module does.
    task : {"auto", "multiclass", "multilabel"}, default="auto"
        "multilabel" applies a sigmoid to each output. "auto" means "multiclass", unless
        a Hugging Face model's `problem_type` says otherwise and `select` is not given.
    class_axis : {"auto", 1, -1}, default="auto"
        The output's axis of classes, if there is a class for each token or pixel.
        "auto" finds the axis that fits y or `classes`; if both fit, you must choose.
    ignore_index : int or "auto", default="auto"
        The label of a token or pixel that has none, as -100 always is. "auto" reads it
        from the configuration of a Hugging Face model for segmentation.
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
    from ._torch.adapters import adapt, check_module
    from ._torch.inference.hub import find_hub

    module = check_module(module)
    check_option(output, "output", ["auto", *OUTPUTS])
    check_scalar(batch_size, "batch_size", Integral, min_val=1)
    for name, function in {"preprocess": preprocess, "select": select}.items():
        if not (function is None or callable(function)):
            raise TypeError(f"{name} must be a function; got {function!r}.")
    check_option(task, "task", ["auto", "multiclass", "multilabel"])
    for name, value in {"class_axis": class_axis, "ignore_index": ignore_index}.items():
        if value != "auto" and not isinstance(value, Integral):
            raise ValueError(f"{name} must be 'auto' or an integer; got {value!r}.")
    hub = find_hub(module) if select is None else None
    if hub is not None:
        task = hub.task if task == "auto" else task
        classes = hub.classes if classes is None else classes
        if class_axis == "auto" and hub.is_direct:
            class_axis = hub.class_axis or "auto"
    labels = None if classes is None else check_label_list(classes, "classes")
    options = {"output": output, "select": select, "batch_size": batch_size}
    options |= {"task": "multiclass" if task == "auto" else task}
    options |= {"class_axis": class_axis, "ignore_index": ignore_index}
    return FrozenEstimator(adapt(module, labels, preprocess, device, **options))
