"""What a record is made of: calls of ATen's kernels on numbered values."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from dtensor_lower.torch._recording.flags import Flags


class SourceLine(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True, eq=False, slots=True)
class Form:
    """All about a whole tensor but its elements. `Form.like` and `Form.of` give one object for equal forms."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def like(tensor: torch.Tensor) -> Form:
        return Form.of(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    @staticmethod
    @functools.lru_cache(1 << 14)
    def of(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Form:
        return Form(shape, strides, dtype, device)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def order(self) -> list[int]:
        """The dimensions as they lie in memory, the outermost first."""
        return sorted(range(self.rank), key=lambda dim: -self.strides[dim])

    def dense(self, shape: Sequence[int] | None = None, order: Sequence[int] | None = None) -> Form:
        """A form without gaps, by default a contiguous one of the same shape."""
        shape = self.shape if shape is None else tuple(shape)
        strides, step = [0] * len(shape), 1
        for dim in reversed(order or range(len(shape))):
            strides[dim], step = step, step * max(1, shape[dim])
        return Form.of(shape, tuple(strides), self.dtype, self.device)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Kernel:
    """An op with its arguments by name, in which a `Form` stands for each tensor.

    `returned` has an entry for all that the op returns, None if that is no tensor. The door's own kernels, such as
    "matmul", have no `op`.
    """

    def __init__(self, op: torch._ops.OpOverload | str, given: Mapping[str, Any], returned: Sequence[Form | None]):
        self.op: torch._ops.OpOverload | None = None if isinstance(op, str) else op
        self.name = op if isinstance(op, str) else name_of(op)
        self.given, self.returned = replaced(given, Form, copy.copy), returned  # Copies can be told apart by `is`.
        self.operands: list[Form] = [part for part in parts_of(self.given) if isinstance(part, Form)]
        self.results = [form for form in returned if form is not None]
        self.root: Any = given.get("root") if self.op is None else None
        """The number of the output whose gradient it gives, if it is about one."""
        self.is_view: bool = self.op is not None and self.op.is_view
        self.heeds_flags = self.op is not None and not self.is_view and torch.Tag.pointwise not in self.op.tags
        self.gives_one = self.op is None or _gives_one(self.op)

    @functools.cached_property
    def text(self) -> str:
        """The same on all ranks, whichever device each has."""
        return f"{self.op or self.name}{replaced(self.given, torch.device, lambda device: device.type)}{self.results}"

    def get(self, name: str) -> Any:
        """The argument, or its default. None if the op has no such argument."""
        return self.given[name] if name in self.given else _arguments(self.op).get(name)

    def dims(self, rank: int, name: str = "dim") -> list[int]:
        """The dimensions that an argument names, counted from the front. None and an empty list name all."""
        named = self.get(name)
        listed = [named] if isinstance(named, int) else named or range(rank)
        return [dim % rank for dim in listed] if rank else []

    def bound(self, **changes: Any) -> Callable[..., Any]:
        """The op as a function of its operands."""
        op, given, count = self.op, self.given | changes, len(self.operands)
        assert op
        args, kwargs = by_position(op, given)
        if len(args) >= count and all(isinstance(argument, Form) for argument in args[:count]):
            others = args[count:]
            return lambda *operands: op(*operands, *others, **kwargs)

        def call(*operands: torch.Tensor) -> Any:
            remaining = iter(operands)
            args, kwargs = by_position(op, replaced(given, Form, lambda _: next(remaining)))
            return op(*args, **kwargs)

        return call


@functools.lru_cache(1 << 14, typed=True)
def own_kernel(name: str, /, *results: Form, **given: Any) -> Kernel:
    return Kernel(name, given, results)


class Call(NamedTuple):
    """The kernel's results are the values from `first` on. Equal records have equal backward passes, so a call also
    says how autograd saw it. `region` numbers the activation checkpoint that it is in, from 1.

    It has `flags` if the kernel may heed them, unless it is to run under those that the backward pass finds.
    """

    kernel: Kernel
    operands: tuple[int, ...]
    first: int
    region: int = 0
    is_tracked: bool = False
    is_in_place: bool = False
    flags: Flags | None = None

    @property
    def results(self) -> range:
        return range(self.first, self.first + len(self.kernel.results))


def name_of(op: torch._ops.OpOverload) -> str:
    """`add` for `aten.add.Tensor`. An op of another library keeps its namespace: `acme.swish`."""
    return op._opname if op.namespace == "aten" else f"{op.namespace}.{op._opname}"


@functools.cache
def _gives_one(op: torch._ops.OpOverload) -> bool:
    return len(op._schema.returns) == 1 and not isinstance(op._schema.returns[0].type, torch.ListType)


@functools.cache
def _arguments(op: torch._ops.OpOverload | None) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in op._schema.arguments} if op else {}


@functools.cache
def _positional(op: torch._ops.OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments if not argument.kwarg_only]


def by_name(op: torch._ops.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return dict(zip(_positional(op), args), **kwargs)


def by_position(op: torch._ops.OpOverload, given: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The inverse of `by_name`."""
    kwargs, args = dict(given), []
    for name in _positional(op):
        if name not in kwargs:
            break
        args.append(kwargs.pop(name))
    return tuple(args), kwargs


def parts_of(given: Mapping[str, Any]) -> Iterator[Any]:
    """The arguments, with the elements of a list in its place."""
    for argument in given.values():
        yield from argument if isinstance(argument, list | tuple) else (argument,)


def replaced(given: Mapping[str, Any], kind: type, replace: Callable[[Any], Any]) -> dict[str, Any]:
    """The arguments, with `replace` applied to all parts of this kind in the order of `parts_of`."""

    def one(part: Any) -> Any:
        return replace(part) if isinstance(part, kind) else part

    return {name: [*map(one, x)] if isinstance(x, list | tuple) else one(x) for name, x in given.items()}
