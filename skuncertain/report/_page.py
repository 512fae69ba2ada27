"""Gathering what the page says, and writing it."""

import os
from collections import Counter
from contextlib import suppress
from datetime import date
from importlib.resources import files
from itertools import compress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from .. import plot
from .._arrays.labels import encode
from .._arrays.rows import check_rows, sample_rows
from .._arrays.validation import import_optional
from .._arrays.values import Vocabulary, fold
from .._model.description import Description
from .._model.inspection import describe_fitted
from .._steps.subgroups import By, find_subgroups
from .._typing import Data, Estimator
from .._version import __version__
from ..monitoring._batch import LEAST_PROBA, Batch
from ._evidence import FEWEST_ROWS, POOLED, Sample
from ._figures import draw, draw_sample
from ._layers import list_layers, list_warnings


def to_html(
    model: Estimator,
    X: Data,
    y: Data,
    path: str | os.PathLike[str],
    *,
    by: By | None = None,
    monitor: Any = None,
    groups: Data | None = None,
) -> None:
    """Write a self-contained HTML report on a classifier's results on labelled rows.

    :doc:`/report` describes the page, and gives an example.

    Parameters
    ----------
    model : estimator
        A fitted classifier with `predict_proba`, or a pipeline or a search around one.
        It may be multilabel.
    X : array-like, sparse matrix, frame, dict or Dataset
        Rows that played no part in fitting the model, in any form that it takes.
    y : array-like of shape (n_samples,) or (n_samples, n_labels)
        True labels. One that the model does not know counts as an error. A missing
        value marks a row without one. The labels must be a random sample of the
        accepted rows, and of the others; the two shares may differ.
    path : str or path-like
        The file to write. An existing one is replaced only by a complete page.
    by : str, int or callable, default=None
        A column of X, or a function that gives each row of X its subgroup, as in
        :class:`~skuncertain.SelectiveClassifier`. The report repeats its metrics for
        each subgroup.
    monitor : Monitor, default=None
        A fitted monitor, whose history and alarms are shown. If it watched a model that
        predicts differently, such as one from before a refresh, the page says so.
    groups : array-like of shape (n_samples,), default=None
        Each row's group, such as its patient, if only the groups are independent. Each
        group then counts equally.
    """
    jinja = import_optional("jinja2", extra="report")
    if not (path := Path(path).resolve()).parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist. Create it.")
    if monitor is not None and not hasattr(monitor, "history_"):
        raise TypeError(f"monitor must be a fitted Monitor; got {monitor!r}.")
    if y is None:
        raise ValueError("A report needs labels, but y is None.")
    sample = Sample(Batch(model, X := check_rows(X), y, groups))
    facts = _assess(describe_fitted(model), sample, X, by) | draw_sample(sample)
    facts["n_groups"] = None if groups is None else sample.evidence.units.max() + 1
    if monitor is not None and len(monitor.history_["period"]):
        facts["history"] = draw(
            plot.MonitorDisplay.from_monitor, monitor, size=(6.4, 5)
        )
        facts["untested"] = list(compress(monitor._before, ~monitor._tested))
        facts["can_see_harm"], facts["watched_another"] = monitor._tested.any(), True
        with suppress(Exception):  # the other model may not even take these rows
            is_alike = monitor._served.predicts_like(model, sample_rows(X, 100))
            facts["watched_another"] = not is_alike
    source = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    template = jinja.Template(source, autoescape=True, undefined=jinja.StrictUndefined)
    page = template.render(
        facts, monitor=monitor, version=__version__, day=date.today()
    )
    with TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_text(page, encoding="utf-8", errors="backslashreplace")
        draft.replace(path)


def _assess(model: Description, sample: Sample, X: Data, by: By | None) -> dict:
    """Return all that the page says about the rows, from one round of predictions."""
    batch, (true, *_), weights = sample.batch, sample.rows, sample.evidence.weights
    everyone = np.arange(batch.n_rows)
    if batch.is_multilabel:
        commonest, n_unknown = None, np.int64(0)
        if batch.label_names is not None and batch.classes.dtype.kind in "iu":
            batch.classes = batch.label_names  # a bare net knows only their numbers
    else:
        counts = np.bincount(np.unique(batch.y, return_inverse=True)[1], weights)
        commonest, n_unknown = (
            counts.max() / counts.sum(),
            np.sum(batch.has_label & (true < 0)),
        )
        if n_unknown == batch.has_label.sum():
            encode(batch.y, batch.classes)  # raises an error that explains the mismatch

    # The model made no promise for a subgroup that it does not know.
    rows = np.flatnonzero(batch.subgroup_of >= 0)
    own = sample.split([batch.subgroups[i] for i in batch.subgroup_of[rows]], rows)
    subgroups = {} if by is None else sample.split(_names(by, X, batch), everyone)
    is_own = all(
        k in subgroups and np.array_equal(v, subgroups[k]) for k, v in own.items()
    )
    return {
        "layers": list_layers(model),
        "warnings": list_warnings(model, [k for k in batch.subgroups if k not in own]),
        "classes": batch.classes.tolist(),
        "is_multilabel": batch.is_multilabel,
        "n_rows": batch.n_rows,
        "commonest": commonest,
        "n_unknown": n_unknown,
        "n_impossible": np.sum(batch.has_label & (batch.loss >= -np.log(LEAST_PROBA))),
        "fewest": FEWEST_ROWS,
        "overall": sample.measure(everyone),
        "by_class": sample.by_class(),
        "by": by,
        "subgroups": [(name, sample.measure(rows)) for name, rows in subgroups.items()],
        "pooled": POOLED,
        "review": batch.review,
        "has_promises": bool(batch.promises),
        "checks": sample.judge(own),
        "extra_checks": [] if is_own else sample.judge(subgroups),
    }


def _names(by: By, X: Data, batch: Batch) -> list[Any]:
    """Return each row's subgroup, as the model spells it, or else as most rows do."""
    found, of_row = find_subgroups(by, X)
    known = Vocabulary(batch.subgroups).find(found)
    names, usual = list(found), dict[str, str]()
    for i, _ in Counter(of_row.tolist()).most_common():
        if isinstance(name := found[i], str):
            name = usual.setdefault(fold(name), name)
        is_known = known[i] >= 0 and batch.subgroups != [None]
        names[i] = batch.subgroups[known[i]] if is_known else name
    return [names[i] for i in of_row]
