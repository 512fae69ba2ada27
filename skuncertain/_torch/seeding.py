"""Repeatable training, for code that draws from the global generators."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from sklearn.utils import check_random_state

from .._typing import RandomState

# The generators are shared by a process's threads, so seeded fits take turns.
_LOCK = threading.RLock()


def draw_seed(random_state: RandomState) -> int:
    return int(check_random_state(random_state).randint(np.iinfo(np.int32).max))


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch, NumPy and `random`, and put their states back afterwards."""
    with _LOCK, torch.random.fork_rng(range(torch.cuda.device_count())):
        python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
        try:
            random.seed(seed)
            np.random.seed(seed)  # noqa: NPY002
            torch.manual_seed(seed)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)  # noqa: NPY002
