"""Pointing a copied module's functions at the copy.

`deepcopy` shares functions, so `self.part = lambda x: self.drop(x)` would go on
calling the original's layers.
"""

import inspect
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

from ..._typing import Net
from .snapshots import is_bulk, members, reachable


def rebind(copied: object, copies: dict[int, Any]) -> None:
    """Redirect the functions in `copied`. `copies` maps originals' ids to copies."""
    rebinder = _Rebinder(copies)
    for holder in reachable(copied):
        if isinstance(holder, dict | list) and not is_bulk(holder):
            items = holder.items() if isinstance(holder, dict) else enumerate(holder)
            for key, item in list(items):
                may_bind = isinstance(item, FunctionType | MethodType | partial | tuple)
                if may_bind and (rebound := rebinder.visit(item)) is not item:
                    holder[key] = rebound


def rebind_clone(net: Net, clone: Net) -> None:
    """Redirect the functions in the modules that scikit-learn's `clone` copied."""
    copies: dict[int, Any] = {}
    modules = []
    for name, module in vars(clone).items():
        original = vars(net).get(name)
        if isinstance(module, nn.Module) and isinstance(original, nn.Module):
            modules.append(module)
            for listing in (nn.Module.modules, nn.Module.parameters, nn.Module.buffers):
                copies |= zip(map(id, listing(original)), listing(module), strict=False)
    rebind(modules, copies)


def layers_used_by(function: object, depth: int = 3) -> list[nn.Module]:
    """Return the modules that a callable is, holds, or names as global variables."""
    if isinstance(function, nn.Module):
        return [function]
    held = list(members(function))
    if isinstance(function, FunctionType):
        held = [*map(function.__globals__.get, function.__code__.co_names)]
        held += [
            function.__defaults__,
            *inspect.getclosurevars(function).nonlocals.values(),
        ]
    return [
        found for part in held if depth for found in layers_used_by(part, depth - 1)
    ]


class _Rebinder:
    """Rebuilds the functions and containers that refer to a copied object.

    Anything else stays shared with the original, such as a list that a hook appends to.
    """

    def __init__(self, copies: dict[int, Any]) -> None:
        self._done = dict(copies)
        self._visited: list[object] = []  # kept alive, so that no id is reused

    def visit(self, value: Any) -> Any:
        if id(value) not in self._done:
            self._visited.append(value)
            self._done[id(value)] = value  # this ends cycles
            self._done[id(value)] = self._rebuild(value)
        return self._done[id(value)]

    def _rebuild(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            return self._rebuild_function(value)
        is_plain = type(value) in (list, tuple, dict)
        if not (is_plain or isinstance(value, MethodType | partial)):
            return value
        old = list(members(value))
        new = [self.visit(item) for item in old]
        if all(a is b for a, b in zip(old, new, strict=True)):
            return value
        if isinstance(value, partial):
            return partial(new[0], *new[1], **new[2])
        if isinstance(value, MethodType):
            return MethodType(*new)
        return type(value)(zip(value, new, strict=True) if type(value) is dict else new)

    def _rebuild_function(self, function: FunctionType) -> FunctionType:
        cells = tuple(map(self._visit_cell, function.__closure__ or ()))
        defaults = function.__defaults__, function.__kwdefaults__
        new_defaults = self.visit(defaults)
        # In a notebook, a function may reach the module through a global name.
        named = {
            name: self._done[id(value)]
            for name in function.__code__.co_names
            if isinstance(value := function.__globals__.get(name), nn.Module)
            and id(value) in self._done
        }
        pairs = zip(cells, function.__closure__ or (), strict=True)
        if all(a is b for a, b in pairs) and new_defaults is defaults and not named:
            return function
        scope = function.__globals__ | named if named else function.__globals__
        rebuilt = FunctionType(
            function.__code__, scope, function.__name__, new_defaults[0], cells
        )
        rebuilt.__kwdefaults__ = new_defaults[1]
        rebuilt.__dict__ = dict(function.__dict__)
        return rebuilt

    def _visit_cell(self, cell: CellType) -> CellType:
        with suppress(ValueError):  # it is empty
            if (content := self.visit(cell.cell_contents)) is not cell.cell_contents:
                return CellType(content)
        return cell
