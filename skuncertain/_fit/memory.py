"""Keeping trained estimators on disk, so that a search trains each only once."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from joblib import Memory
from sklearn import get_config
from sklearn.utils.validation import check_memory

from .._model.description import Description
from .._model.pickling import dump_nets, load_nets
from .._seeding import seeded
from .fingerprint import WEIGHTS, Fingerprint

T = TypeVar("T")


def as_memory(memory: Any) -> Memory | None:
    """Return the store that a `memory` parameter names, if it names one."""
    store = check_memory(
        os.fspath(memory) if isinstance(memory, os.PathLike) else memory
    )
    return None if getattr(store, "location", "") is None else store


def remember(
    memory: Memory, model: Description, job: tuple, train: Callable[[], T]
) -> T:
    """Return what `train` does, from `memory` if the same job has been done before."""
    job += (get_config()["transform_output"],)
    for net in model.nets:
        from .._torch.training.fitting import starting_point

        if (start := starting_point(net)) is None:
            return train()
        job += (start,)
    with seeded(0):  # a Dataset may draw random numbers
        before = Fingerprint(job)
    code, once = dict(before.code), cache(train)

    # Variables that training itself changes, such as a log, say nothing of its result.
    def find_changed() -> list[str]:
        once()
        with seeded(0):
            after = before.read_variables()
        changed = {name for name, _ in after.items() ^ before.variables.items()}
        return [name for name in changed if not name.endswith(WEIGHTS)]

    stored = memory.cache(_stored, ignore=["make"])
    changed = stored(before.digest, find_changed)
    settings = sorted(
        item for item in before.variables.items() if item[0] not in changed
    )
    saved = stored(f"{before.digest} {settings}", lambda: dump_nets(once(), code))
    return once() if once.cache_info().currsize else load_nets(saved, code)


def _stored(key: str, make: Callable[[], Any]) -> Any:
    return make()
