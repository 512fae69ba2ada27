"""Keeping the clones of a net from overwriting checkpoint files."""

import copy
import glob
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, count
from pathlib import Path
from typing import TypeAlias

from skorch.callbacks import Checkpoint, LoadInitState, TrainEndCheckpoint

from ..._typing import Net

Writer: TypeAlias = Checkpoint | TrainEndCheckpoint


def nest_checkpoints(net: Net, name: str) -> None:
    """Make a cloned net write each file into a subfolder of that file's folder."""
    _relocate(net, lambda path: path.parent / name / path.name)


def move_checkpoints(net: Net, folder: str) -> None:
    """Make a cloned net keep all its files under another folder."""
    _relocate(net, lambda path: Path(folder, *path.resolve().parts[1:]))


@contextmanager
def own_checkpoints(net: Net) -> Iterator[None]:
    """Reserve a clone's files. If any exists, use a new subfolder: fit_1, fit_2, ...

    Only a net that resumes from its files may write over them.
    """
    callbacks = _callbacks(net).values()
    paths = {p for c in callbacks if isinstance(c, Writer) for p in _paths(c).values()}
    for reader in (c for c in callbacks if isinstance(c, LoadInitState)):
        paths -= set(_paths(reader.checkpoint).values())
    with ExitStack() as cleanup:
        for name in chain([""], (f"fit_{number}" for number in count(1))):
            wanted = sorted(path.parent / name / path.name for path in paths)
            if all(_reserve(path, cleanup) for path in wanted):
                break
        if name:
            nest_checkpoints(net, name)
        yield


def _reserve(path: Path, cleanup: ExitStack) -> bool:
    """Create an empty file, unless it exists. Remove it later if it is still empty."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A name may have fields, such as the epoch.
    if any(path.parent.glob(re.sub(r"\{.*\}", "*", glob.escape(path.name)))):
        return False
    try:
        path.touch(exist_ok=False)
    except FileExistsError:  # another fit was quicker
        return False
    cleanup.callback(lambda: None if path.stat().st_size else path.unlink())
    return True


def prepare_loading(net: Net) -> None:
    """Initialise the checkpoint that `LoadInitState` reads, which cloning reset."""
    for callback in _callbacks(net).values():
        if isinstance(callback, LoadInitState):
            callback.checkpoint.initialize()


def _callbacks(net: Net) -> dict[str, object]:
    return dict(net.initialize_callbacks().callbacks_) if net.callbacks else {}


def _relocate(net: Net, move: Callable[[Path], Path]) -> None:
    callbacks = _callbacks(net)
    writers = [c for c in callbacks.values() if isinstance(c, Writer)]
    written = {path for writer in writers for path in _paths(writer).values()}
    for name, callback in callbacks.items():
        if isinstance(callback, Writer):
            moved = _moved(callback, move)
        # Redirect loading only if it reads this net's own files, not another net's.
        elif isinstance(callback, LoadInitState) and written.intersection(
            _paths(callback.checkpoint).values()
        ):
            moved = copy.copy(callback)
            moved.checkpoint = _moved(callback.checkpoint, move)
        else:
            continue
        for option in net.get_params_for(f"callbacks__{name}"):
            delattr(net, f"callbacks__{name}__{option}")  # `moved` already has it
        setattr(net, f"callbacks__{name}", moved)


def _paths(writer: Writer) -> dict[str, Path]:
    return {
        key: Path(writer.dirname, writer.fn_prefix + os.fspath(target)).absolute()
        for key, target in vars(writer).items()
        if key.startswith("f_") and isinstance(target, str | os.PathLike)
    }


def _moved(writer: Writer, move: Callable[[Path], Path]) -> Writer:
    moved = copy.copy(writer)
    moved.dirname = moved.fn_prefix = ""
    for key, path in _paths(writer).items():
        move(path).parent.mkdir(parents=True, exist_ok=True)
        setattr(moved, key, str(move(path)))
    return moved
