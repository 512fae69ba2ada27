"""Warnings for the user, and a debug log that says why a faster path was not taken."""

import inspect
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from .exceptions import SkuncertainWarning

logger = logging.getLogger("skuncertain")

_Errors = type[Exception] | tuple[type[Exception], ...]

_LIBRARIES = {
    *("skuncertain", "sklearn", "skorch", "torch", "joblib", "imblearn", "tqdm"),
    *sys.stdlib_module_names,
}

_RECORD: ContextVar[list[str] | None] = ContextVar("record", default=None)


@contextmanager
def recording_warnings() -> Iterator[list[str]]:
    """List our warnings, however they are filtered. A block inside takes its own."""
    token = _RECORD.set(messages := list[str]())
    try:
        yield messages
    finally:
        _RECORD.reset(token)


def warn(category: type[SkuncertainWarning], message: str) -> None:
    """Issue a warning that points at the user's code, and not at a library's."""
    if (record := _RECORD.get()) is not None:
        record.append(message)
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


@contextmanager
def attempt(path: str, errors: _Errors = Exception) -> Iterator[None]:
    """Suppress the errors that end one way of doing a job, and log them."""
    try:
        yield
    except errors as error:
        logger.debug("Gave up %s. %s", path, str(error) or error.__doc__)
