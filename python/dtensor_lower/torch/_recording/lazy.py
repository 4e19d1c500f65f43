"""The tensors that a model's code sees while it is recorded, and how they then become real ones."""

from __future__ import annotations

import contextvars
import gc
import operator
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from dtensor_dialect.errors import Error
from dtensor_lower.torch._recording.calls import Form, Kernel

IS_RECORDING = contextvars.ContextVar("is_recording", default=False)
LEFT_OVER = "this tensor has no elements, because the step of the sharded model that made it did not run"


class Alias:
    """Which value a tensor has at present. A view has that of its `kernel`, applied to what its `base` had: `seen`."""

    __slots__ = ("base", "form", "kernel", "owner", "seen", "value")

    def __init__(self, owner: object, form: Form, value: int) -> None:
        self.owner, self.form, self.value = owner, form, value
        self.base: Alias | None = None
        self.kernel: Kernel | None = None
        self.seen = -1

    @property
    def origin(self) -> Alias:
        return self if self.base is None else self.base.origin

    def view_of(self, origin: torch.Tensor) -> torch.Tensor:
        """This view, of a real tensor that stands for the origin."""
        return self.kernel.bound()(self.base.view_of(origin)) if self.base and self.kernel else origin


class Lazy(torch.Tensor):
    """A whole tensor whose elements are not computed yet. Python changes an object's class only to one with the same
    slots, so it has those of a DTensor."""

    __slots__ = DTensor.__slots__
    __torch_function__ = torch._C._disabled_torch_function_impl
    alias: Alias

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise Error(LEFT_OVER)

    def __repr__(self) -> str:
        return f"Lazy({self.alias.form})"


class Whole(torch.Tensor):
    """A plain tensor in all but its class, which a `Lazy` can take. Ops on it, and copies of it, give plain ones."""

    __slots__ = DTensor.__slots__
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(torch.Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone()


def lazy(alias: Alias) -> Lazy:
    form = alias.form
    x = torch.Tensor._make_wrapper_subclass(
        Lazy, form.shape, form.strides, 0, None, form.dtype, torch.strided, form.device
    )
    x.alias = alias
    return x


def _references(tensors: list[Any], index: int) -> int:
    """How many Python objects but the list refer to one of its tensors. Autograd's references do not count."""
    held_by_cpp = tensors[index]._use_count() > 1  # which then keeps the Python object too
    return sys.getrefcount(tensors[index]) - 2 - held_by_cpp


def referenced(made: Iterable[Callable[[], Lazy | None]], owners: Iterable[object]) -> list[Lazy]:
    alive = [x for x in map(operator.call, made) if x is not None]
    return [alive[at] for at in in_reach(alive, owners)]


def in_reach(tensors: list[Any], owners: Iterable[object]) -> list[int]:
    """The indices of those that Python refers to other than through the list, the `owners` and what only these have."""
    counts, todo = Counter[int](), list(owners)
    while todo:
        parts = gc.get_referents(todo.pop())
        while parts:
            counts[id(part := parts.pop())] += 1
            if sys.getrefcount(part) - 2 == counts[id(part)] and not isinstance(part, torch.Tensor):
                todo.append(part)
            del part
    return [at for at in range(len(tensors)) if _references(tensors, at) > counts[id(tensors[at])]]


def twin(x: Any) -> Any:
    """For code that is to run again. The tensor itself may become real, and its history would then keep that code."""
    return lazy(x.alias).requires_grad_(x.requires_grad) if type(x) is Lazy else x


def forget_history(x: Lazy) -> None:
    """Makes it a leaf, as `detach_` cannot do to a view."""
    torch._C._swap_tensor_impl(x, twin(x))
    x._backward_hooks = None  # A later hook would join these, which belong to the old history.


def become(x: Lazy, real: torch.Tensor) -> None:
    """Makes `x` that tensor, for all who refer to it. `real` itself is used up."""
    torch._C._swap_tensor_impl(x, real)
    del x.alias
    x.__class__ = type(real) if isinstance(real, DTensor) else Whole
    x.__dict__.update(vars(real))
    for slot in map(vars(DTensor).__getitem__, DTensor.__slots__ if isinstance(real, DTensor) else ()):
        slot.__set__(x, slot.__get__(real))
