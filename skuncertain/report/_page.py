"""Gathering what the page says, and writing it."""

import inspect
import os
import re
from contextlib import suppress
from datetime import date
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from .. import plot
from .._arrays.labels import as_labels, check_label_count, encode, find_columns
from .._arrays.rows import check_rows, count_rows, sample_rows
from .._arrays.validation import import_optional
from .._model.description import Description
from .._model.inspection import describe_fitted
from .._predict import predict_all, review_measure
from .._steps.subgroups import By, find_subgroups, subgroups_of
from .._typing import Array, Data, Estimator
from .._version import __version__
from ..metrics._forecasts import one_forecast
from ..plot._review import promised_rate, review_order
from ..selective._promises import Outcomes, promises_of
from ._evidence import FEWEST_ROWS, POOLED, judge, measure, split
from ._figures import draw

_EPS = np.finfo(float).eps  # the least probability, as in scikit-learn's log loss


def to_html(
    model: Estimator,
    X: Data,
    y: Data,
    path: str | os.PathLike[str],
    *,
    by: By | None = None,
    monitor: Any = None,
) -> None:
    """Write a self-contained HTML report on a classifier's results on labelled rows.

    :doc:`/report` describes the page, and gives an example.

    Parameters
    ----------
    model : estimator
        A fitted classifier with `predict_proba`, or a pipeline or a search around one.
    X : array-like, sparse matrix, frame, dict or Dataset
        Rows that played no part in fitting the model, in any form that it takes.
    y : array-like of shape (n_samples,)
        True labels. One that the model does not know counts as an error.
    path : str or path-like
        The file to write. An existing one is replaced only by a complete page.
    by : str, int or callable, default=None
        A column of X, or a function that gives each row of X its subgroup, as in
        :class:`~skuncertain.SelectiveClassifier`. The report repeats its metrics for
        each subgroup.
    monitor : Monitor, default=None
        A fitted monitor, whose history and alarms are shown. If it watched a model that
        predicts differently, such as one from before a refresh, the page says so.
    """
    jinja = import_optional("jinja2", extra="report")
    if not (path := Path(path).resolve()).parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist. Create it.")
    if monitor is not None and not hasattr(monitor, "history_"):
        raise TypeError(f"monitor must be a fitted Monitor; got {monitor!r}.")
    facts = _assess(describe_fitted(model), check_rows(X), as_labels(y), by)
    if monitor is not None and len(monitor.history_["period"]):
        facts["history"] = draw(
            plot.MonitorDisplay.from_monitor, monitor, size=(6.4, 5)
        )
        facts["watched_another"] = not _predict_alike(model, monitor.model, X)
    source = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    template = jinja.Template(source, autoescape=True, undefined=jinja.StrictUndefined)
    page = template.render(
        facts, monitor=monitor, version=__version__, day=date.today()
    )
    with TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_text(page, encoding="utf-8", errors="backslashreplace")
        draft.replace(path)


def _predict_alike(model: Estimator, other: Estimator, X: Data) -> bool:
    """Compare two models on a few rows, since a saved monitor holds only a copy."""
    if model is other:
        return True
    rows = sample_rows(check_rows(X), 100)
    with suppress(Exception):  # the other model may not even take these rows
        ours, its = (predict_all(m, rows, "margin") for m in (model, other))
        pairs = [(ours.proba, its.proba), (ours.columns, its.columns)]
        pairs += [(ours.scores[k], its.scores[k]) for k in {*ours.scores, *its.scores}]
        return all(np.allclose(*pair, atol=1e-5) for pair in pairs)
    return False


def _assess(model: Description, X: Data, y: Array, by: By | None) -> dict[str, Any]:
    """Return all that the page says about the rows, from one round of predictions."""
    check_label_count(y, count_rows(X))
    known, of_row = find_subgroups(by, X)
    names, everyone = [known[i] for i in of_row], np.arange(len(y))
    classes, labels, proba, order, scores = predict_all(
        model.model, X, review_measure(model.model), "to_html"
    )
    forecast = one_forecast(y, proba, "auto", classes, None, None)
    true = find_columns(y, classes)
    of_true = np.where(true < 0, 0, proba[everyone, true]).astype(float)
    seen = Outcomes(true, encode(np.asarray(labels), classes), order, 1 - of_true)
    columns = {"accuracy": ~seen.wrong, "loss": -np.log(of_true.clip(_EPS, 1))}
    columns |= {"stated": forecast.proba, "happened": forecast.happened}
    if "familiar" in scores:
        columns["unfamiliar"] = ~scores["familiar"]

    review, checks, extra_checks = model.final if model.is_selective else None, [], []
    marks: dict[Any, dict[str, Any]] = {None: {}}  # each curve's options, by miss_label
    if review is not None:
        columns["accepted"] = accepted = scores["accepted"]
        order = review_order(order, accepted)
        promises = promises_of(review.max_error, review.max_miss, classes)
        own = [None] * len(y)
        if review.by is not None:
            own = subgroups_of(review.by, model.transform(X))
        checks = judge(promises, seen, accepted, split(own))
        if by is not None and names != own:
            extra_checks = judge(promises, seen, accepted, split(names))
        missed = [
            p.label for p in promises if p.name == "max_miss" and p.column in true
        ]
        marks = {
            label: {"accepted": accepted, "max_error": promised_rate(review, label)}
            for label in [None, *(missed if len(missed) <= 3 else [])]
        }

    groups = {} if by is None else split(names)
    curve, rows = plot.RiskCoverageDisplay.from_predictions, (y, labels, order)
    style: Any = {"strategy": "quantile", "labels": classes, "label": "This model"}
    return {
        "layers": _layers(model),
        "classes": classes.tolist(),
        "commonest": np.unique(y, return_counts=True)[1].max() / len(y),
        "n_unknown": np.sum(true < 0),
        "n_impossible": np.sum(of_true < _EPS),
        "fewest": FEWEST_ROWS,
        "overall": measure(columns, everyone),
        "by": by,
        "subgroups": [(k, measure(columns, groups[k])) for k in groups],
        "pooled": POOLED,
        "review": review,
        "checks": checks,
        "extra_checks": extra_checks,
        "reliability": draw(
            plot.ReliabilityDisplay.from_predictions, y, proba, **style
        ),
        "curves": [
            (k, draw(curve, *rows, miss_label=k, label="This model", **marks[k]))
            for k in marks
        ],
    }


def _layers(model: Description) -> list[tuple[str, str, dict[str, str]]]:
    """Return each part's name, purpose and non-default settings, in order of use."""
    steps = [step for part in model.nested for step in part.transformers]
    around = (step for part in model.nested[::-1] for step in part.path[::-1])
    steps += [s for s in around if not isinstance(s, Pipeline | FrozenEstimator)]
    layers = []
    for step in steps:
        kind, settings = type(step), {}
        for name, parameter in inspect.signature(kind).parameters.items():
            value = getattr(step, name, parameter.default)
            is_layer = name == "estimator" and not isinstance(value, list | tuple)
            if not is_layer and repr(value) != repr(parameter.default):
                text = getattr(value, "__name__", repr(value))
                settings[name] = re.sub(r" at 0x\w+>", ">", text)
        purpose = inspect.cleandoc(kind.__doc__ or "").partition("\n\n")[0]
        layers.append((kind.__name__, purpose, settings))
    return layers
