"""Pickling trained nets with cloudpickle."""

import io
import pickle
from collections.abc import Mapping
from importlib import import_module
from types import MappingProxyType
from typing import Any

import cloudpickle

from .._arrays.containers import is_tensor
from .._saved import Saved, stamped, upgrade
from .description import is_net


class PicklableNets:
    """Makes a value picklable even if its nets' modules were defined in a notebook.

    skorch saves a trained module with plain pickle, which fails in a worker that knows
    the module's class only through cloudpickle. skorch also saves each module
    separately, which duplicates shared weights. To store those once, `same` maps the
    `id` of a weight to an equal weight that is saved in its place.
    """

    def __init__(self, value: Any, same: dict[int, Any] | None = None) -> None:
        self.value, self._same = value, same or {}

    def __getstate__(self) -> bytes:
        file = io.BytesIO()
        pickler = _NetPickler(file)
        pickler.same = self._same
        pickler.dump(self.value)
        return file.getvalue()

    def __setstate__(self, state: bytes) -> None:
        self.value, self._same = pickle.loads(state), {}


def dump_nets(value: object, known: dict[str, Any]) -> bytes:
    """Pickle a value, but only name the classes and functions that `known` lists."""
    names, file = {id(code): name for name, code in known.items()}, io.BytesIO()

    class Pickler(_NetPickler):
        def persistent_id(self, obj: object) -> str | None:
            return names.get(id(obj))

    Pickler(file).dump(value)
    return file.getvalue()


def load_nets(saved: bytes, known: dict[str, Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: str) -> Any:
            return known[name]

    return Unpickler(io.BytesIO(saved)).load()


class _NetPickler(cloudpickle.Pickler):
    same: Mapping[int, Any] = MappingProxyType({})

    def reducer_override(self, obj: Any) -> Any:
        if self.same.get(id(obj), obj) is not obj:
            return _alias, (self.same[id(obj)], obj.requires_grad)
        if is_net(obj):
            state = stamped(vars(obj)) if isinstance(obj, Saved) else vars(obj)
            return object.__new__, (type(obj),), state, None, None, _fill
        return (
            is_tensor(obj) and _devices().reduce_tensor(obj)
        ) or super().reducer_override(obj)


def _devices() -> Any:
    return import_module(".._torch.isolation.devices", __package__)  # it imports torch


def _fill(net: Any, state: dict[str, Any]) -> None:
    vars(net).update(state, device=_devices().available(state["device"]))
    upgrade(net)


def _alias(weight: Any, requires_grad: bool) -> Any:
    return type(weight)(weight.data, requires_grad)
