"""Running a net without changing it.

We run a copy of its modules, which has its own layers but shares the memory of the
weights. Switching the user's own module between training and evaluation mode would
disturb any other thread that uses the net.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..._typing import Net
from ..compat import EAGER, Operator, OperatorMode, uncompiled
from ..tensors import memory_of, written_by
from .closures import rebind
from .snapshots import Snapshot, is_bulk, reachable


def modules_of(net: Net) -> dict[str, nn.Module]:
    """Return the initialised modules and criteria of a net, by attribute name."""
    return {
        name: uncompiled(value)
        for name, value in vars(net).items()
        if name[-1] == "_" and isinstance(value, nn.Module)
    }


def shallow_copy(net: Net, **attributes: object) -> Net:
    other = object.__new__(type(net))  # copy.copy would pickle the module
    vars(other).update(vars(net), **attributes)
    return other


class ModuleCopy:
    """A private copy of a net's modules."""

    def __init__(self, net: Net) -> None:
        net.check_is_fitted()
        originals = modules_of(net)
        copies: dict[int, Any] = {}
        self._on_write = _CopyOnWrite()
        with torch.inference_mode(False):
            for value in reachable(originals):
                if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
                    copies[id(value)] = self._on_write.copy_of(value)
                elif is_bulk(value) and not isinstance(value, Tensor):
                    copies[id(value)] = value
            self._given = set(map(id, copies.values()))
            self.modules: dict[str, nn.Module] = deepcopy(originals, copies)
        rebind(self.modules, copies)
        for layer in self.layers():
            if isinstance(
                layer, nn.DataParallel
            ):  # our hooks see only their own thread
                layer.device_ids = layer.device_ids[:1]
        self._snapshot: Snapshot | None = None
        self.has_run = False

    def layers(self) -> list[nn.Module]:
        return [layer for module in self.modules.values() for layer in module.modules()]

    def train(self, mode: bool) -> None:
        """Call the modules' `train`, and protect the net from what it may write."""
        with self.protect_net():
            for module in self.modules.values():
                module.train(mode)

    def finish_setup(self) -> None:
        """Stop skorch from setting the mode before each batch, and take a snapshot."""
        for module in self.modules.values():
            vars(module)["train"] = _do_nothing
        contents = reachable(self.modules)
        tensors = [value for value in contents if isinstance(value, Tensor)]
        tensors += [w for module in self.modules.values() for w in module.parameters()]
        # Without a snapshot, the copy is never reused. That is needed if `train` or
        # TorchScript made new tensors, which would go stale when the weights change.
        if self._given.issuperset(map(id, tensors)) and not self._on_write.saw_writes:
            self._snapshot = Snapshot(contents)

    def is_unchanged(self) -> bool:
        is_same = self._snapshot is not None and self._snapshot.is_current()
        return is_same and not self._on_write.copied

    def rewritten(self, net: Net) -> set[str]:
        """Name the weights and buffers that the copy no longer has from the net."""
        before = modules_of(net)["module_"].state_dict(keep_vars=True)
        now = self.modules["module_"].state_dict()
        return {
            name
            for name, old in before.items()
            if isinstance(old, Tensor) and not _is_same(old, now.get(name))
        }

    def protect_net(self) -> AbstractContextManager[object]:
        """Return a context in which the copy cannot write to the net's memory.

        The guard is slow, and one run shows which weights a module writes to. So later
        runs skip it, unless the copy shares buffers, which any run may change.
        """
        is_safe = self.has_run and not self._on_write.shares_buffers
        return EAGER if is_safe else self._on_write

    def as_net(self, net: Net) -> Net:
        """Return a copy of the net with these modules, and no slow fitted check."""
        return shallow_copy(net, **self.modules, check_is_fitted=_do_nothing)


def _is_same(old: Tensor, new: Tensor | None) -> bool:
    if new is None or nn.parameter.is_lazy(old):
        return False
    return memory_of(old) == memory_of(new) if is_bulk(old) else torch.equal(old, new)


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass


class _CopyOnWrite(OperatorMode):
    """Gives a copy's weight memory of its own, just before an operator writes to it."""

    def __init__(self) -> None:
        super().__init__()
        self._originals: dict[int, Tensor] = {}
        self._aliases: dict[int, list[Tensor]] = {}
        self.copied: dict[int, torch.UntypedStorage] = {}
        self.saw_writes = self.shares_buffers = False

    def copy_of(self, tensor: Tensor) -> Tensor:
        self._originals[id(tensor)] = tensor
        if not is_bulk(tensor):
            return tensor.detach().clone()
        self.shares_buffers |= not isinstance(tensor, nn.Parameter)
        alias = tensor.data
        if type(alias) is not type(tensor):
            alias = alias.as_subclass(type(tensor))
        if tensor.requires_grad and not alias.is_inference():
            alias.requires_grad_()
        vars(alias).update(vars(tensor))
        self._aliases.setdefault(memory_of(alias), []).append(alias)
        return alias

    def intercept(self, func: Operator, args: tuple, kwargs: dict) -> object:
        for tensor in written_by(func, args, kwargs):
            self.saw_writes = True
            if id(tensor) in self._originals:
                raise ValueError(
                    "The module overwrites one of its tensors through a reference that "
                    "copying it cannot redirect, such as a class attribute. "
                    "That would change your net. Reach the tensor through `self`."
                )
            if (shared := memory_of(tensor)) in self._aliases:
                if shared not in self.copied:
                    self.copied[shared] = tensor.untyped_storage().clone()
                for view in [*self._aliases[shared], tensor]:
                    if memory_of(view) == shared:
                        layout = view.storage_offset(), view.shape, view.stride()
                        view.set_(self.copied[shared], *layout)
        return func(*args, **kwargs)


class CopyPool:
    """Reuses copies that `prepare` has set up. Each serves one call at a time."""

    def __init__(self, prepare: Callable[[ModuleCopy], object]) -> None:
        self._prepare = prepare
        self._idle: list[ModuleCopy] = []
        self.rewritten: set[str] = set()  # the tensors that a copy has changed itself

    @contextmanager
    def borrow(self, net: Net) -> Iterator[ModuleCopy]:
        try:
            copy = self._idle.pop()
        except IndexError:
            copy = ModuleCopy(net)
            self._prepare(copy)
            copy.finish_setup()
        yield copy
        if copy.is_unchanged():  # a changed copy would affect the next call
            self._idle.append(copy)
        elif not self.rewritten:
            self.rewritten = copy.rewritten(net)


class NetCache(dict[Hashable, Any]):
    """What calls on one net can reuse, for as long as the net does not change.

    It is stored outside the net, so that it is never pickled.
    """

    def __init__(self, net: Net) -> None:
        self._modules = modules_of(net)
        self._snapshot = Snapshot(reachable(self._modules))
        self.copies = CopyPool(lambda copy: copy.train(False))

    def is_current(self, net: Net) -> bool:
        return modules_of(net) == self._modules and self._snapshot.is_current()


_CACHES: WeakKeyDictionary[Net, NetCache] = WeakKeyDictionary()


def cache_for(net: Net) -> NetCache:
    cache = _CACHES.get(net)
    if cache is None or not cache.is_current(net):
        net.check_is_fitted()
        cache = _CACHES[net] = NetCache(net)
    return cache


def last_cache_for(net: Net) -> NetCache:
    """Like `cache_for`, without its check, for a net that has just predicted."""
    return _CACHES[net] if net in _CACHES else cache_for(net)
