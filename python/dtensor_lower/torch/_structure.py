"""Finds the tensors in any Python object, and copies a model without its tensors."""

from __future__ import annotations

import copy
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_unflatten

_OPAQUE = (type, types.FunctionType, types.ModuleType, torch.nn.Module)
Path = tuple[Hashable, ...]


def replaced_in(
    whole: Any, replace: Callable[[Path, torch.Tensor], Any], path: Path = (), seen: set[int] | None = None
) -> Any:
    """Looks into containers and attributes, but not into modules. Only tuples are built anew; the rest is changed."""
    if isinstance(whole, torch.Tensor):
        return replace(path, whole)
    seen = set() if seen is None else seen
    if isinstance(whole, tuple):
        parts = [replaced_in(part, replace, (*path, index), seen) for index, part in enumerate(whole)]
        if all(new is old for new, old in zip(parts, whole)):
            return whole
        return type(whole)(*parts) if hasattr(whole, "_make") else type(whole)(parts)
    if id(whole) in seen or isinstance(whole, _OPAQUE) or type(whole).__module__.startswith("dtensor_lower."):
        return whole
    seen.add(id(whole))
    for holder in (whole, getattr(whole, "__dict__", None)):
        entries = holder.items() if isinstance(holder, dict) else enumerate(holder) if isinstance(holder, list) else ()
        for key, old in list(entries):
            if (new := replaced_in(old, replace, (*path, key), seen)) is not old:
                holder[key] = new  # type: ignore[index]
    return whole


def tensors_in(whole: Any) -> dict[Path, torch.Tensor]:
    found: dict[Path, torch.Tensor] = {}
    replaced_in(whole, found.setdefault)
    return found


def with_inputs(
    args: Sequence[Any], kwargs: dict[str, Any], change: Callable[[torch.Tensor], torch.Tensor]
) -> tuple[Any, Any]:
    """An argument in which nothing changes stays the very object, since the model may write to it."""

    def one(argument: Any) -> Any:
        parts, structure = tree_flatten(argument)
        new = [change(part) if isinstance(part, torch.Tensor) else part for part in parts]
        return argument if all(a is b for a, b in zip(new, parts)) else tree_unflatten(new, structure)

    return [*map(one, args)], {name: one(argument) for name, argument in kwargs.items()}


def copied(model: torch.nn.Module, inputs: Any, twin: Callable[[torch.Tensor], torch.Tensor]) -> tuple[Any, Any]:
    """Deep copies, with a `twin` for each tensor. An attribute that cannot be copied, such as a lock, is shared."""

    class Twins(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return twin(args[0]) if func is torch.Tensor.__deepcopy__ else func(*args, **kwargs or {})

    modules = list(model.modules())
    memo: dict[int, Any] = {id(x): twin(x) for x in (*model.parameters(), *tensors_in(inputs).values())}
    memo |= {id(module): object.__new__(type(module)) for module in modules}

    def one(part: Any) -> Any:
        try:
            return copy.deepcopy(part, memo)
        except TypeError:
            return part

    with Twins():
        for module in modules:
            vars(memo[id(module)]).update((name, one(part)) for name, part in vars(module).items())
        args, kwargs = inputs
        return memo[id(model)], ([*map(one, args)], {name: one(part) for name, part in kwargs.items()})
