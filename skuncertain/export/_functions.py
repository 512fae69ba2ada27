"""The public functions. They import torch and ONNX only when called."""

import os
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from .._arrays.rows import take_rows
from .._arrays.validation import import_optional
from .._seeding import seeded
from .._typing import Data, Estimator
from ._quiet import quietly

if TYPE_CHECKING:
    from .._torch.export.programs import Module


def to_module(model: Estimator, X: Data, *, measure: str = "auto") -> "Module":
    """Return a fitted model as a module that needs only torch.

    Use it to serve the model where skuncertain is not installed. The module holds the
    whole model: its dropout masks, ensemble members, calibrator, priors, novelty
    detector and thresholds. Before it is returned, it is checked to match
    :func:`~skuncertain.predict_frame` on X to within 1e-4. It is also checked on rows
    with unusual values, such as missing ones and those far out of range.

    Read more in the :doc:`User Guide </serving>`.

    Parameters
    ----------
    model : estimator
        A fitted net, or any nesting of skuncertain's wrappers around nets. For a
        pipeline with transformers, use :func:`to_onnx`.
    X : array-like, frame or dict
        A few example rows, as varied as real ones. The module takes inputs of the same
        shape, with any number of rows.
    measure : str, default="auto"
        The name of the uncertainty to return; see
        :meth:`~skuncertain.MCDropoutClassifier.predict_uncertainty`.

    Returns
    -------
    module : torch.nn.Module
        It runs on the CPU, and takes one tensor or, if X is a dict, one keyword
        argument for each entry. It returns a dict of tensors: `probabilities`,
        `prediction` (a position in `classes_`), `uncertainty` and, where the model has
        them, `novelty`, `familiar` and `accepted`. Its attribute `metadata` is a dict
        like that of :func:`to_onnx`.

    Raises
    ------
    TypeError
        If a step is of a kind that cannot be exported.
    ValueError
        If a module cannot be traced, or the result differs from the model.

    Examples
    --------
    >>> import torch
    >>> from sklearn.datasets import load_iris
    >>> from skuncertain import MCDropoutClassifier, export
    >>> X, y = load_iris(return_X_y=True)
    >>> model = MCDropoutClassifier(random_state=0).fit(X, y)
    >>> module = export.to_module(model, X[::10])
    >>> module(torch.tensor(X[[0, 149]]))["prediction"]
    tensor([0, 2])
    """
    from .._torch.export.programs import run_module
    from .._torch.isolation.devices import cpu_by_default
    from ._exporter import Exporter

    with seeded(0), cpu_by_default():  # the net may draw random numbers
        exporter = Exporter(model, X, measure)
        for feed in exporter.feeds:
            if feed.transformer is not None:
                raise TypeError(
                    f"Cannot export {type(feed.transformer).__name__} in a torch "
                    "module. Use to_onnx, which can include transformers, or export "
                    "only the steps after this one."
                )
        with quietly():
            arguments = list(exporter.X) if isinstance(exporter.X, Mapping) else ["X"]
            module = exporter.trace().to_module(arguments)
            vars(module)["metadata"] = exporter.metadata
            exporter.check(lambda rows: run_module(module, take_rows(exporter.X, rows)))
            exporter.check_unusual(lambda rows: run_module(module, rows))
    return module


def to_onnx(
    model: Estimator, X: Data, path: str | os.PathLike[str], *, measure: str = "auto"
) -> None:
    """Write a fitted model as one file that needs only ONNX Runtime.

    The file has the outputs of :func:`to_module`, and takes any number of rows. Its
    metadata holds `skuncertain_version`, `measure`, and as JSON the `classes` and any
    budget or promises of `review`. The whole model and each transformer are first
    compared with their Python originals, as in :func:`to_module`. The file is written
    only if they all agree.

    Read more in the :doc:`User Guide </serving>`.

    Parameters
    ----------
    model : estimator
        A fitted net, or any nesting of skuncertain's wrappers and pipelines around
        nets. Transformers are included in the file; some of them need skl2onnx.
    X : array-like, frame or dict
        A few example rows, as varied as real ones. The file takes inputs of the same
        dtypes and shapes, with any number of rows. An array becomes one input, named
        "X". Each entry of a dict becomes an input named by its key, and each column of
        a frame an input of shape (n_rows, 1) named like the column. Give the file a
        missing number as NaN, a missing string as "", and a time as seconds since 1970
        in UTC. If a column of integers may be missing later, cast it to float here.
    path : str or path-like
        The file to write. One that exists is replaced.
    measure : str, default="auto"
        See :func:`to_module`.

    Raises
    ------
    TypeError
        If a step is of a kind that cannot be exported.
    ValueError
        If a step cannot be converted, or the result differs from the model.
    """
    for package in ("onnx", "onnxruntime", "onnxscript"):
        import_optional(package, extra="onnx")
    from .._torch.isolation.devices import cpu_by_default
    from ._exporter import Exporter
    from ._onnx import convert

    target = Path(path)
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"The folder {str(target.parent)!r} does not exist. Create it."
        )
    with seeded(0), cpu_by_default():  # the net may draw random numbers
        exporter = Exporter(model, X, measure)
        with quietly():
            content = convert(exporter)
    with TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, target.name)
        draft.write_bytes(content)
        draft.replace(target)
