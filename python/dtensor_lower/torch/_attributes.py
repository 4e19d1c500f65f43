"""A model's Python attributes, which a trace may read and write, though its graphs cannot."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch

_PLAIN = frozenset((bool, int, float, str, type(None)))
_MISSING = object()


class Assignment(NamedTuple):
    """Of a plain value to an attribute. `attributes` is the `vars` of its holder."""

    attributes: dict[str, Any]
    name: str
    value: Any


def _holders(model: torch.nn.Module) -> list[Any]:
    """The modules, and their `config` objects."""
    modules = list(model.modules())
    configs = {id(config): config for m in modules if hasattr(config := vars(m).get("config"), "__dict__")}
    return [*modules, *configs.values()]


def settings_of(model: torch.nn.Module) -> Iterator[Hashable]:
    """Such as `training`, a dropout's `p` and the hooks. A trace holds on to the tensors it read, so ids will do."""
    for holder in _holders(model):
        for value in vars(holder).values():
            if type(value) in _PLAIN:
                yield value
            elif type(value) is torch.Tensor:
                yield id(value)
            elif type(value) in (list, tuple, dict):
                parts = [*value, *value.values()] if type(value) is dict else value
                yield tuple(part for part in parts if type(part) in _PLAIN)
        yield id(holder), *getattr(holder, "_forward_pre_hooks", ()), *getattr(holder, "_forward_hooks", ())


@contextlib.contextmanager
def assignments_undone(model: torch.nn.Module) -> Iterator[list[Assignment]]:
    """On leaving, the list gets the assignments that each run of the trace must repeat. Fake tensors are dropped."""
    before, undone = [(holder, dict(vars(holder))) for holder in _holders(model)], list[Assignment]()
    try:
        yield undone
    finally:
        for holder, old in before:
            for name, value in list(vars(holder).items()):
                if value is old.get(name, _MISSING) or not (type(value) in _PLAIN or isinstance(value, torch.Tensor)):
                    continue
                if name in old:
                    vars(holder)[name] = old[name]
                else:
                    del vars(holder)[name]
                if isinstance(value, torch.Tensor):
                    where = f"{type(holder).__name__}.{name}"
                    warnings.warn(f"a sharded model does not set {where}; return it, or make it a buffer", stacklevel=1)
                else:
                    undone.append(Assignment(vars(holder), name, value))
