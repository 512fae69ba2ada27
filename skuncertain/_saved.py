"""The format of saved models, and all that it takes to load an earlier release's.

A pickle carries the number of its format. To change what a fitted object holds, raise
`FORMAT`, and add a function under `@_upgrades` that brings the older state up to date.
To move a class that pickles name, move its module too, and list the old path in
`_MOVED`. Releases 0.1.0 to 0.3.0 wrote no number, and count as format 3.
"""

import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from ._arrays.values import Vocabulary

FORMAT = 5
_KEY, _UNNUMBERED = "_skuncertain_format", 3

State = dict[str, Any]
Upgrade = Callable[[Any], None]
# The format that each upgrade leads to, and the name of the class that it applies to.
_UPGRADES: list[tuple[int, str, Upgrade]] = []


class Saved:
    """Stamps an estimator's pickles, and upgrades an older one as it is loaded."""

    def __getstate__(self) -> State:
        return stamped(super().__getstate__())

    def __setstate__(self, state: State) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        upgrade(self)


class _Stamp(int):
    """A format number that is checked as soon as it is unpickled.

    It comes first in the state, before any class that only a newer release has.
    """

    def __reduce__(self) -> tuple:
        return _check_format, (int(self),)


def _check_format(number: int) -> int:
    if number > FORMAT:
        raise ValueError(
            f"This model was saved by a newer release of skuncertain, in format "
            f"{number}, and the installed one reads formats up to {FORMAT}. Upgrade "
            "skuncertain to load it."
        )
    return number


def stamped(state: Any) -> State:
    return {_KEY: _Stamp(FORMAT), **state}


def upgrade(loaded: object) -> None:
    """Remove the stamp from an object's attributes, and bring them up to date."""
    saved = _check_format(vars(loaded).pop(_KEY, _UNNUMBERED))
    ours = (c for c in type(loaded).__mro__ if c.__module__.startswith(__package__))
    names = {cls.__name__ for cls in ours}
    for number, name, change in _UPGRADES:
        if saved < number and name in names:
            change(loaded)


def _upgrades(name: str, to: int) -> Callable[[Upgrade], Upgrade]:
    def register(change: Upgrade) -> Upgrade:
        _UPGRADES.append((to, name, change))
        return change

    return register


def _add(loaded: object, **defaults: object) -> None:
    """Set the attributes that an object lacks."""
    vars(loaded).update(defaults | vars(loaded))


def _add_if_fitted(loaded: object, **defaults: object) -> None:
    if "classes_" in vars(loaded):
        _add(loaded, **defaults)


def _rename(loaded: object, old: str, new: str) -> None:
    if old in (state := vars(loaded)):
        state[new] = state.pop(old)


@_upgrades("BaseWrapper", to=4)
def _wrapper(wrapper: Any) -> None:
    parameters = inspect.signature(type(wrapper).__init__).parameters.values()
    _add(wrapper, **{p.name: p.default for p in parameters if p.default is not p.empty})
    _add_if_fitted(wrapper, _names=(), _task=None, _source=None)
    _add_if_fitted(wrapper, _offsets=None, _weights=[])
    if vars(wrapper).get("_source", "") is None:  # 0.1.0 chose it in each prediction
        inner = wrapper._predictor().description
        if inner.is_wrapper or inner.is_net:
            wrapper._source = "blocks" if inner.is_wrapper else "module"
        else:
            has_log = hasattr(inner.final, "predict_log_proba")
            wrapper._source = "predict_log_proba" if has_log else "predict_proba"


@_upgrades("MCDropoutClassifier", to=4)
def _dropout(sampler: Any) -> None:
    _add_if_fitted(sampler, _decisions=None, _layers=None, _is_linear=False)


@_upgrades("DeepEnsembleClassifier", to=4)
def _ensemble(sampler: Any) -> None:
    _add_if_fitted(sampler, _readings=None)


@_upgrades("LaplaceClassifier", to=4)
def _laplace(sampler: Any) -> None:
    _rename(sampler, "_tap", "_feature_layer")


@_upgrades("BaseScaling", to=4)
def _scaling(scaling: Any) -> None:
    _add_if_fitted(scaling, _n_labels=0)


@_upgrades("BaseCalibrated", to=4)
def _calibrated(wrapper: Any) -> None:
    _add_if_fitted(wrapper, _corrections=None, subgroups_=None, _tilt=None)
    vars(wrapper).pop("_mixture", None)


@_upgrades("PriorShiftClassifier", to=4)
def _priors(wrapper: Any) -> None:
    _add_if_fitted(wrapper, _mixtures=[], _tilt=None)


@_upgrades("NoveltyAwareClassifier", to=4)
def _novelty(wrapper: Any) -> None:
    _add_if_fitted(wrapper, _copied=(0.0, 0.0))
    if features := vars(wrapper).get("_features"):
        _rename(features, "ends", "leaves")
        for table in (how for how in features.leaves if hasattr(how, "is_sparse")):
            _add(table, sentinels={})
            if hasattr(table, "encoder"):
                _add(table, vocabularies=_exact_vocabularies(table.encoder))


@_upgrades("SelectiveClassifier", to=4)
def _selective(wrapper: Any) -> None:
    # 0.1.0 kept no evidence, so the table has no line.
    keys = "promise", "label", "subgroup", "limit", "rows", "errors", "threshold"
    _add_if_fitted(wrapper, costs_=None, _reduce="max", evidence_={k: [] for k in keys})


@_upgrades("MLPNet", to=4)
def _mlp(net: Any) -> None:
    if "classes_inferred_" in vars(net):
        _add(net, is_multilabel_=False, columns_=[], row_sketches_=[])


@_upgrades("TabularNet", to=4)
def _tabular(net: Any) -> None:
    if (encoder := vars(net).get("encoder_")) is not None:
        _add(net, row_sketches_=[])
    if not hasattr(encoder, "ordinal"):
        return
    # 0.2.0 did not keep its rare categories. Another spelling of a known category might
    # be one of those, so match only exact spellings.
    vocabularies = _exact_vocabularies(vars(encoder).pop("ordinal"))
    _add(encoder, vocabularies=vocabularies, rare_rates=[1.0] * len(vocabularies))
    _add(encoder.schema, cycles=())
    for kinds in encoder.schema.contents:  # it named times by their class
        if kinds & {"Timestamp", "datetime", "date", "datetime64"}:
            kinds |= {"times", "times with a zone"}
    _add(net, gate_penalty_=2e-3)
    for _, callback in net.callbacks_:
        if hasattr(callback, "bar_"):
            _add(callback, epoch_steps_=20)


@_upgrades("TrainedNet", to=4)
def _trained(net: Any) -> None:
    _add(net, select=None, task="multiclass", class_axis="auto", has_positions_=False)


@_upgrades("Monitor", to=4)
def _monitor(monitor: Any) -> None:
    _rename(monitor, "_table", "_columns")


@_upgrades("BaseWrapper", to=5)
def _warnings(wrapper: Any) -> None:
    _add_if_fitted(wrapper, _fit_warnings=[], _step_warnings=[])


@_upgrades("TrainedNet", to=5)
def _unenlarged(net: Any) -> None:
    _add(net, ignore_index=-100, enlarges_=False, is_sorted_=False)


@_upgrades("Monitor", to=5)
def _periods(monitor: Any) -> None:
    parts = import_module(".monitoring._monitor", __package__)
    _add(monitor, columns=None)
    if (lines := vars(monitor).pop("_lines", None)) is None:
        return
    del monitor._outputs
    history, periods, totals = monitor.history_, {}, np.zeros((2, 2))
    for period, (line, (n_labelled, _, *counted)) in lines.items():
        # Its labels were one random sample, so share them out between the strata.
        accepted = history["accepted"][line] if "accepted" in history else 1
        n_rows, shares = history["n_rows"][line], np.array([1 - accepted, accepted])
        names, counted = ["log_loss", *monitor._before], [n_labelled] * 2 + counted
        sums = np.nan_to_num(
            [
                np.outer(
                    [0, 1] if name.startswith("max_error") else shares,
                    [n, n * history[name][line]],
                )
                for name, n in zip(names, counted, strict=True)
            ]
        )
        said = tuple(
            a[1:3]
            for a in monitor.alarms_
            if parts.key_of(a.period) == parts.key_of(period)
        )
        state = parts.Period(
            line, n_rows * shares, None, parts.Deliveries(n_rows), sums, 0, said
        )
        periods[parts.key_of(period)] = (
            state if n_labelled < n_rows else parts.Period(line)
        )
        totals += np.outer([n_rows, n_labelled], shares)
    if monitor._harm.log_cost[-1, 0] > np.log(10) - 1e-9:  # the reference had no labels
        monitor._before["error"] = np.nan
    tested = [
        not np.isnan(np.add(history[n], v)).all() for n, v in monitor._before.items()
    ]
    _add(monitor, _periods=periods, _totals=totals, _tested=np.array(tested))
    _add(monitor, _served=parts.ServedModel(monitor.model), _has_groups=False)


def _exact_vocabularies(encoder: object) -> list[Vocabulary]:
    return list(map(Vocabulary.exactly, getattr(encoder, "categories_", [])))


# Old module paths and where their contents are now, and the classes renamed on the way.
_MOVED = {
    "_arrays.mixture": ".shift._mixture",
    "_model.transport": "._model.pickling",
    "_torch.numbering": "._torch.training.label_encoding",
    "_torch.streaming": "._torch.training.datasets",
    # These held a callback that only watched, and that checkpoints name.
    "_torch.training.validation_rows": "skorch.callbacks",
    "_torch.validation_rows": "skorch.callbacks",
    "monitoring._histograms": ".monitoring._bins",
    "shift._features": "._model.features",
    "shift._tables": "._model.tables",
}
_RENAMED = {
    "_Labelled": "LabelledDataset",
    "_Witness": "Callback",
    "Parcel": "PicklableNets",
    "Table": "ColumnBins",
    "ValidationRecorder": "Callback",
}


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # tools that scan all modules must not import torch
            raise AttributeError(name)
        moved = import_module(_MOVED[self.__name__.partition(".")[2]], __package__)
        return getattr(moved, _RENAMED.get(name, name))


for _old in _MOVED:
    sys.modules[f"{__package__}.{_old}"] = _MovedModule(f"{__package__}.{_old}")
