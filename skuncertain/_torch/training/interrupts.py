"""Telling Ctrl-C from early stopping. skorch takes both as the end of a good fit."""

import dis
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..._typing import Net


class _InterruptedError(BaseException):
    """Carries a KeyboardInterrupt past skorch, which would swallow it."""


@contextmanager
def interruptible(net: Net) -> Iterator[None]:
    """Let a KeyboardInterrupt out of the net's fit, unless a callback raised it."""
    loop = net.fit_loop

    def fit_loop(*args: Any, **kwargs: Any) -> Any:
        del vars(net)["fit_loop"]  # a checkpoint must not hold it
        try:
            return loop(*args, **kwargs)
        except KeyboardInterrupt as interrupt:
            if _is_from_callback(interrupt):
                raise
            raise _InterruptedError from interrupt

    vars(net)["fit_loop"] = fit_loop
    try:
        yield
    except _InterruptedError as carrier:
        raise carrier.__cause__ from None  # type: ignore[misc]
    finally:
        vars(net).pop("fit_loop", None)


def _is_from_callback(interrupt: KeyboardInterrupt) -> bool:
    """Tell whether a `raise` under `notify` made it. A signal arrives anywhere else."""
    frames = [frame for frame, _ in traceback.walk_tb(interrupt.__traceback__)]
    last: Any = interrupt.__traceback__
    while last.tb_next:
        last = last.tb_next
    is_raised = (
        last.tb_frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    )
    return is_raised and any(frame.f_code.co_name == "notify" for frame in frames)
