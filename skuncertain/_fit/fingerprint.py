"""A digest of everything that decides how a model trains: data, settings and code.

`joblib.hash` is not enough. It names a class without reading its code, so it misses an
edited module, and it hashes a tensor's address, so it never finds an equal one.
"""

import copyreg
import dis
import hashlib
import os
import site
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from .._arrays.containers import is_dataset, is_instance

_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (
        *site.getsitepackages(),
        site.getusersitepackages(),
        sysconfig.get_path("stdlib"),
        os.path.dirname(os.path.dirname(__file__)),
    )
)
WEIGHTS = " weights"  # ends the name of a variable that holds a torch module
_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, type(...))
_CODE = (type, FunctionType, ModuleType)
_METHODS = (*_CODE, staticmethod, classmethod, property)
# What Python itself keeps in a class, which may differ between processes.
_BOOKKEEPING = {
    *("__dict__", "__weakref__", "__doc__", "__module__", "__slotnames__", "_abc_impl"),
    *(
        "__firstlineno__",
        "__static_attributes__",
        "__annotations__",
        "__abstractmethods__",
    ),
    *(
        "__dataclass_fields__",
        "__dataclass_params__",
        "__orig_bases__",
        "__parameters__",
    ),
}


class Fingerprint:
    """The digests of a value, and of the variables that its code reads.

    The user's own classes and functions are read in full, and listed in `code`. An
    installed library's are known by their name, and their file's size and date.
    """

    def __init__(self, value: object) -> None:
        self.code: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self._held_code: dict[str, str] = {}  # digests of the code that variables hold
        self._unread: list[Any] = []
        self._reads_items = True
        self.digest = self._of((self._of(value), *self._read_code()))
        self.variables = self.read_variables()

    def read_variables(self) -> dict[str, str]:
        """Return the digest of each variable as it is now, and of any code in it."""
        digests, n_read = dict[str, str](), 0
        while n_read < len(self.code):
            owner, code = list(self.code.items())[n_read]
            n_read += 1
            for name, value in sorted(_held_by(code).items()):
                if not isinstance(value, _METHODS):
                    digests |= self._by_part(f"{owner} {name}", value)
            self._held_code |= dict(self._read_code())
        return digests | self._held_code

    def _by_part(self, name: str, value: object, depth: int = 3) -> dict[str, str]:
        """Digest each entry of a dict or an object apart: one may be a counter."""
        if is_instance(value, "torch.nn", "Module"):
            return {name + WEIGHTS: self._of(value)}
        parts = value if isinstance(value, dict) else _attributes_of(value)
        if parts is None or not depth:
            return {name: self._of(value)}
        digests = {name: self._of(type(value))}
        for key, part in list(parts.items()):
            digests |= self._by_part(f"{name} {self._of(key)}", part, depth - 1)
        return digests

    def _read_code(self) -> Iterator[tuple[str, str]]:
        while self._unread:
            code = self._unread.pop(0)
            own: object = getattr(code, "__bases__", None)
            if isinstance(code, FunctionType):
                own = code.__code__, code.__defaults__, code.__kwdefaults__
            held = sorted(_held_by(code).items())
            methods = [pair for pair in held if isinstance(pair[1], _METHODS)]
            yield self._names[id(code)], self._of((own, methods))

    def _name(self, code: Any) -> str:
        if id(code) not in self._names:
            name = getattr(code, "__qualname__", code.__name__)
            while name in self.code:
                name += "'"
            self.code[name], self._names[id(code)] = code, name
            self._unread.append(code)
        return self._names[id(code)]

    def _of(self, value: object) -> str:
        digest = hashlib.sha256()
        for part in self._parts(value, {}):
            digest.update(part)
        return digest.hexdigest()

    def _parts(self, value: Any, seen: dict[int, tuple[int, Any]]) -> Iterator[Any]:
        kind = type(value)
        if kind in _ATOMS or isinstance(value, np.dtype | np.number | np.bool_):
            yield f"{value!r},".encode()
        elif kind is tuple:
            yield b"("
            for item in value:
                yield from self._parts(item, seen)
            yield b")"
        elif kind in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            yield f"{value.dtype} {value.shape},".encode()
            yield np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        elif isinstance(value, _CODE):
            yield f"{_library_name(value) or self._name(value)},".encode()
        elif id(value) in seen:  # tied weights differ from equal ones
            yield f"@{seen[id(value)][0]},".encode()
        else:
            seen[id(value)] = len(seen), value
            yield from self._parts(self._contents(value), seen)

    def _contents(self, value: Any) -> tuple:
        if type(value) in (list, dict):
            items = value.items() if isinstance(value, dict) else value
            return type(value), *items
        if type(value) in (set, frozenset):
            return type(value), *sorted(map(self._of, value))
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names, value.co_varnames
        if isinstance(value, staticmethod | classmethod):
            return type(value), value.__func__
        if isinstance(value, property):
            return value.fget, value.fset
        if is_instance(value, "torch", "Tensor"):
            from .._torch.tensors import tensor_contents

            return tensor_contents(value)
        if is_dataset(value) and self._reads_items:  # its rows may lie in files
            self._reads_items = False
            state = self._of(_reduced(value))
            self._reads_items = True
            return state, *(Fingerprint(value[i]).digest for i in range(len(value)))
        return _reduced(value)


def _held_by(code: object) -> dict[str, object]:
    """Return a class's attributes, or the values that a function reads by name."""
    if isinstance(code, type):
        return {k: v for k, v in vars(code).items() if k not in _BOOKKEEPING}
    return _used_names(code) if isinstance(code, FunctionType) else {}


def _library_name(code: Any) -> str | None:
    """Identify code that Python or an installed library defines, or return `None`."""
    is_module = isinstance(code, ModuleType)
    module = code if is_module else sys.modules.get(code.__module__)
    name = "" if is_module else code.__qualname__
    # A function that another one made holds values, which its name does not tell.
    if module is None or (isinstance(code, FunctionType) and "<" in name):
        return None
    if (file := getattr(module, "__file__", None)) and file.startswith(_LIBRARIES):
        status = os.stat(file)
        return f"{module.__name__} {name} {status.st_size} {status.st_mtime_ns}"
    package = module.__name__.partition(".")[0]
    if file is None and package != module.__name__:  # a part of a compiled library
        return (of_package := _library_name(sys.modules[package])) and of_package + name
    return f"{package} {name}" if package in sys.builtin_module_names else None


def _used_names(function: FunctionType) -> dict[str, object]:
    """Return the values that a function reads from its closure, globals and imports."""
    used: dict[str, object] = {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    for name, cell in cells:
        with suppress(ValueError):  # the cell may be empty
            used[name] = cell.cell_contents
    if function.__code__.co_filename.startswith(_LIBRARIES):
        return used
    steps = list(_instructions(function.__code__))
    for step in steps:
        name = step.argval
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name in function.__globals__:
            used[name] = function.__globals__[name]
        elif step.opname == "IMPORT_NAME":
            with suppress(ImportError, ValueError):
                used[name] = import_module(name)
    attributes = {s.argval for s in steps if s.opcode in dis.hasname}
    modules = [v for v in used.values() if isinstance(v, ModuleType)]
    for module in modules:  # the list grows by the submodules that are read
        for name in () if _library_name(module) else attributes & set(vars(module)):
            used[f"{module.__name__}.{name}"] = value = vars(module)[name]
            if isinstance(value, ModuleType) and value not in modules:
                modules.append(value)
    return used


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _reduced(value: Any) -> tuple:
    """Return the parts that `pickle` would rebuild a value from."""
    if is_instance(value, "skorch.net", "NeuralNet"):  # it would pickle its module
        return type(value), vars(value)
    reducer = copyreg.dispatch_table.get(type(value))
    try:
        parts = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:  # a lock, an open file, or a compiled function
        parts = ""
    if isinstance(parts, str):  # pickle would store only a name, or nothing
        held = (
            dict(value)
            if isinstance(value, Mapping)
            else getattr(value, "__dict__", None)
        )
        return type(value), parts, held, getattr(value, "code", None)
    return tuple(tuple(p) if isinstance(p, Iterator) else p for p in parts)


def _attributes_of(value: Any) -> dict[str, object] | None:
    """Return the attributes of a plain object of the user's, or of a namespace."""
    kind = type(value)
    is_own = kind.__bases__ == (object,) and not _library_name(kind)
    is_plain = is_own or kind in (SimpleNamespace, Namespace)
    return (
        getattr(value, "__dict__", None) if is_plain and not is_dataset(value) else None
    )
