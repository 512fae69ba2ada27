"""Repeatable fits, for code that draws from the global generators.

A process's threads share those generators, so seeded fits take turns under a lock.
The lock is never held while waiting for another job, so nested fits cannot deadlock.
"""

import os
import random
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from numbers import Integral

import joblib
import numpy as np
from sklearn.utils import check_random_state

from ._typing import RandomState

_LOCK = threading.RLock()
_waiting_fits: list[Callable[[], None]] = []


def _forget_other_threads() -> None:
    global _LOCK
    _LOCK = threading.RLock()


if sys.platform != "win32":  # a forked job must not wait for its parent's threads
    os.register_at_fork(after_in_child=_forget_other_threads)


def draw_seed(random_state: RandomState) -> int:
    return int(check_random_state(random_state).randint(np.iinfo(np.int32).max))


def as_seed(random_state: RandomState) -> int | None:
    """Return an int as it is, so that it trains the net that it would train alone."""
    check_random_state(random_state)
    if isinstance(random_state, np.random.RandomState):
        return draw_seed(random_state)
    return int(random_state) if isinstance(random_state, Integral) else None


@contextmanager
def seeded(seed: int | None, devices: Collection[object] = ()) -> Iterator[None]:
    """Seed the global generators, lock other fits out, and restore them on exit.

    `devices` names the accelerators whose generators are in use too. Without a seed,
    the generators run on from where they are.
    """
    with _LOCK, joblib.parallel_config(backend="sequential"), ExitStack() as undo:
        _seed(seed, devices, undo)
        yield


@contextmanager
def seeded_in_parallel(
    seed: int | None, devices: Collection[object] = ()
) -> Iterator[None]:
    """Like `seeded`, but release the lock, since parallel jobs inside may need it."""
    undo = ExitStack()
    with _LOCK:
        _seed(seed, devices, undo)
        _waiting_fits.append(undo.close)
    try:
        yield
    finally:
        # Fits may end in any order. The last one restores the state from before all.
        with _LOCK:
            _waiting_fits.pop()()


def _seed(seed: int | None, devices: Collection[object], undo: ExitStack) -> None:
    if seed is None:
        return
    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    if sys.modules.get("torch"):
        from ._torch.seeding import seed_torch

        seed_torch(seed, devices, undo)
