"""Sending a trained net back from another process."""

import io
import pickle
from typing import Any

import cloudpickle

from .description import is_net


class Parcel:
    """Carries a value whose nets may have modules from a script or a notebook.

    skorch saves a trained module with plain pickle, which fails in a worker that knows
    the module's class only through cloudpickle.
    """

    def __init__(self, value: Any) -> None:
        self.value = value

    def __getstate__(self) -> bytes:
        file = io.BytesIO()
        _NetPickler(file).dump(self.value)
        return file.getvalue()

    def __setstate__(self, state: bytes) -> None:
        self.value = pickle.loads(state)


class _NetPickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if is_net(obj):
            return object.__new__, (type(obj),), vars(obj), None, None, _fill
        return super().reducer_override(obj)


def _fill(net: Any, state: dict[str, Any]) -> None:
    vars(net).update(state)
