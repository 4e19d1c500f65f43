"""Takes back what some Python code does to the objects that it can reach."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import random
import sys
import sysconfig
import types
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), os.path.dirname(torch.__path__[0]))
_DATA = (int, float, str, bytes, types.NoneType, torch.Tensor)


class Undo(contextlib.ExitStack):
    """On exit, all that is watched is as it was, and so are the global generators of random numbers.

    An attribute is followed only if some watched code names it. Otherwise a module that refers to its trainer would
    lead to a whole data set. For the same reason, only the containers among a library's globals are followed. PyTorch's
    globals and the standard library's objects are left alone.
    """

    def __init__(self) -> None:
        super().__init__()
        self.callback(random.setstate, random.getstate())
        self.callback(np.random.set_state, np.random.get_state())
        self.enter_context(torch.random.fork_rng(devices=[]))
        self._seen, self._names = dict[int, Any](), {"__call__", "__getattr__"}
        self._unnamed = defaultdict[str, list[Any]](list)

    def watch(self, *roots: Any) -> None:
        todo = list(roots)
        while todo:
            if not isinstance(x := todo.pop(), _DATA) and id(x) not in self._seen:
                self._seen[id(x)] = x
                todo += self._keep(x)

    def _keep(self, x: Any) -> Iterable[Any]:
        """Gives what `x` leads to."""
        package = str((x if isinstance(x, types.FunctionType | type) else type(x)).__module__).partition(".")[0]
        if isinstance(x, dict):
            self.callback(_restore_items, x, before := dict(dict.items(x)))  # A subclass may compute its items.
            return before.values()
        if isinstance(x, list | set | deque):
            self.callback(_restore_elements, x, list(x))
        if isinstance(x, list | set | deque | tuple):
            return x
        if package == "dtensor_lower":
            return [getattr(x, "__wrapped__", None)]
        if isinstance(x, types.FunctionType):
            return self._keep_function(x)
        if isinstance(x, functools.partial):
            return x.func, x.args, x.keywords
        if isinstance(x, types.MethodType | types.BuiltinMethodType | staticmethod | classmethod | property):
            return [getattr(x, name, None) for name in ("__func__", "__self__", "fget")]
        is_plain = package not in sys.stdlib_module_names or type(x).__name__.endswith("Namespace")
        if isinstance(x, types.CellType):
            with contextlib.suppress(ValueError):  # It has no value yet.
                self.callback(setattr, x, "cell_contents", x.cell_contents)
                return [x.cell_contents]
        elif type(x) is np.ndarray and x.flags.writeable:
            self.callback(np.copyto, x, x.copy())
        elif isinstance(x, type) or (isinstance(x, types.ModuleType) and not _is_installed(vars(x))):
            if not _is_basic(x.__module__ if isinstance(x, type) else x.__name__):
                self.callback(_restore_attributes, x, dict(vars(x)))
            return [*self._named(vars(x)), *x.__mro__] if isinstance(x, type) else self._named(vars(x))
        elif is_plain and hasattr(x, "__dict__") and not isinstance(x, types.ModuleType):
            self.callback(_restore_items, vars(x), dict(vars(x)))
            return [*self._named(vars(x)), type(x)]
        return ()

    def _keep_function(self, function: types.FunctionType) -> Iterator[Any]:
        names, space = _names_in(function.__code__), function.__globals__
        for name in names - self._names:
            self._names.add(name)
            yield from self._unnamed.pop(name, ())
        yield from (function.__defaults__, vars(function), *(function.__closure__ or ()))
        if not _is_basic(space.get("__name__")):
            self.callback(space.update, own := {name: space[name] for name in names if name in space})
            is_installed = _is_installed(space)
            yield from (x for x in own.values() if not is_installed or isinstance(x, dict | list | set | deque))

    def _named(self, attributes: Mapping[str, Any]) -> Iterator[Any]:
        for name, x in attributes.items():
            if name in self._names:
                yield x
            elif not isinstance(x, _DATA):
                self._unnamed[name].append(x)


def _are_same(now: Collection[Any], before: Collection[Any]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _restore_items(x: dict[Any, Any], before: dict[Any, Any]) -> None:
    if not (_are_same(dict.keys(x), before) and _are_same(dict.values(x), before.values())):
        x.clear()
        for key, value in before.items():
            x[key] = value


def _restore_elements(x: Any, before: list[Any]) -> None:
    if not _are_same(x, before):
        x.clear()
        (x.update if isinstance(x, set) else x.extend)(before)


def _restore_attributes(owner: Any, before: dict[str, Any]) -> None:
    for name in vars(owner).keys() - before.keys():
        delattr(owner, name)
    for name in (name for name, x in before.items() if vars(owner).get(name) is not x):
        setattr(owner, name, before[name])


@functools.lru_cache(1 << 12)
def _names_in(code: types.CodeType) -> frozenset[str]:
    """Strings count, as in `getattr(self, "log")`."""
    inner = (_names_in(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return frozenset(code.co_names).union((x for x in code.co_consts if isinstance(x, str)), *inner)


def _is_basic(module: object) -> bool:
    package = str(module).partition(".")[0]
    return package == "torch" or package in sys.stdlib_module_names


def _is_installed(space: Mapping[str, Any]) -> bool:
    """Of a Python module, by its globals."""
    return str(space.get("__file__")).startswith(_LIBRARIES) or _is_basic(space.get("__name__"))
