"""A traced program: a list of ATen calls on values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

DRAW = "dtensor_lower.draw"
"""The name of the one op that all random ops become."""


class SourceLine(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(eq=False, slots=True)
class AtenValue:
    """A whole tensor, as it was when `call` made it. An argument or a constant has no call."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    strides: tuple[int, ...]
    is_contiguous: bool
    call: AtenCall | None = None

    @staticmethod
    def of(tensor: torch.Tensor, call: AtenCall | None = None) -> AtenValue:
        return AtenValue(
            tuple(tensor.shape), tensor.dtype, tensor.device, tensor.stride(), tensor.is_contiguous(), call
        )

    @property
    def rank(self) -> int:
        return len(self.shape)


@dataclass(eq=False, slots=True)
class AtenCall:
    """`given` has the arguments by name. `returned` has an entry for all that the op returns, None if not a tensor."""

    op: torch._ops.OpOverload
    given: dict[str, Any]
    returned: list[AtenValue | None]
    source: SourceLine
    is_backward: bool = False

    @property
    def name(self) -> str:
        return name_of(self.op)

    @property
    def operands(self) -> list[AtenValue]:
        return [part for part in parts_of(self.given) if isinstance(part, AtenValue)]

    @property
    def results(self) -> list[AtenValue]:
        return [value for value in self.returned if value is not None]

    def get(self, name: str) -> Any:
        """The argument, or its default. None if the op has no such argument."""
        if name in self.given:
            return self.given[name]
        return next((argument.default_value for argument in self.op._schema.arguments if argument.name == name), None)

    def dims(self, rank: int, name: str = "dim") -> list[int]:
        """The dimensions that an argument names, counted from the front. None and an empty list name all."""
        named = self.get(name)
        listed = [named] if isinstance(named, int) else named or range(rank)
        return [dim % rank for dim in listed] if rank else []


def name_of(op: torch._ops.OpOverload) -> str:
    """`add` for `aten.add.Tensor`. An op of another library keeps its namespace: `acme.swish`."""
    return op._opname if op.namespace == "aten" else f"{op.namespace}.{op._opname}"


def by_name(op: torch._ops.OpOverload, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {argument.name: value for argument, value in zip(op._schema.arguments, args)} | dict(kwargs)


def by_position(op: torch._ops.OpOverload, given: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The inverse of `by_name`."""
    kwargs, args = dict(given), []
    for argument in op._schema.arguments:
        if argument.kwarg_only or argument.name not in kwargs:
            break
        args.append(kwargs.pop(argument.name))
    return tuple(args), kwargs


def parts_of(given: Mapping[str, Any]) -> Iterator[Any]:
    """The arguments, with the elements of a list in its place."""
    for argument in given.values():
        yield from argument if isinstance(argument, list | tuple) else (argument,)


def replaced(given: Mapping[str, Any], kind: type, replace: Callable[[Any], Any]) -> dict[str, Any]:
    """The arguments, with `replace` applied to all parts of this kind in the order of `parts_of`."""

    def one(part: Any) -> Any:
        if isinstance(part, list | tuple):
            return [one(element) for element in part]
        return replace(part) if isinstance(part, kind) else part

    return {name: one(argument) for name, argument in given.items()}
