"""The local tensor ops that emitters need, whichever dialect spells them."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from dtensor_dialect import axes as ax
from dtensor_dialect._jaxlib import ir
from dtensor_dialect.axes import Axes
from dtensor_dialect.mesh import Mesh
from dtensor_dialect.sharding import Shape

from ..planners.dtypes import Dtype

Index: TypeAlias = int | ir.Value
"""A number known now, or an i32 scalar known when the program runs."""

Scalar = bool | int | float


def shape_of(value: ir.Value) -> Shape:
    return tuple(value.type.shape)


def element_of(value: ir.Value) -> ir.Type:
    return value.type.element_type


def along(dim: int, value: Any, others: Sequence[Any]) -> list[Any]:
    """A shape or a list of offsets, with `value` in place of its entry for `dim`."""
    return [value if d == dim else other for d, other in enumerate(others)]


def dtype_of(element: ir.Type) -> Dtype:
    name = str(element)
    if isinstance(element, ir.ComplexType):
        return Dtype(name, "complex", 2 * dtype_of(element.element_type).bits)
    if isinstance(element, ir.FloatType):
        return Dtype(name, "float", element.width)
    if not isinstance(element, ir.IntegerType):
        return Dtype(name, "other", 8)
    if element.width == 1:
        return Dtype(name, "bool", 1)
    return Dtype(name, "unsigned" if element.is_unsigned else "signed", element.width)


def identity(reduction: str, element: ir.Type) -> Scalar:
    """The value that leaves a reduction unchanged. For a sum that is -0.0, since -0.0 + 0.0 is 0.0.

    A type that has only one zero, such as `f8E4M3FNUZ`, takes -0.0 for that one.
    """
    if reduction in ("Mul", "All"):
        return 1
    if not isinstance(element, ir.IntegerType):
        return {"Add": -0.0, "Min": float("inf"), "Max": float("-inf")}[reduction]
    low = 0 if element.is_unsigned or element.width == 1 else -(1 << element.width - 1)
    high = low + (1 << element.width) - 1
    return {"Min": high, "Max": low, "And": -1 if low else high}.get(reduction, 0)


class LocalOps(abc.ABC):
    """Builds ops at `ip` with location `loc`. Device `d` of a sharding is position `d` of `mesh`."""

    def __init__(self, mesh: Mesh, ip: ir.InsertionPoint, loc: ir.Location) -> None:
        self.mesh, self.ip, self.loc = mesh, ip, loc

    @abc.abstractmethod
    def lookup(self, axes: Axes, column: Sequence[int]) -> Index:
        """The entry of `column` at this device's coordinate along `axes`."""

    @abc.abstractmethod
    def fill(self, shape: Sequence[int], element: ir.Type, value: Scalar) -> ir.Value: ...

    @abc.abstractmethod
    def reshape(self, x: ir.Value, shape: Sequence[int]) -> ir.Value: ...

    @abc.abstractmethod
    def transpose(self, x: ir.Value, order: Sequence[int]) -> ir.Value: ...

    @abc.abstractmethod
    def broadcast(self, x: ir.Value, shape: Sequence[int], dims: Sequence[int]) -> ir.Value: ...

    @abc.abstractmethod
    def pad(self, x: ir.Value, low: Sequence[int], high: Sequence[int]) -> ir.Value:
        """Pads with zeros."""

    @abc.abstractmethod
    def block(self, x: ir.Value, starts: Sequence[Index], shape: Sequence[int]) -> ir.Value:
        """The block of `x` at `starts`."""

    @abc.abstractmethod
    def update(self, x: ir.Value, block: ir.Value, starts: Sequence[Index]) -> ir.Value:
        """`x` with `block` written at `starts`."""

    @abc.abstractmethod
    def within(self, shape: Sequence[int], bounds: Mapping[int, tuple[Index, Index]]) -> ir.Value | None:
        """True where the index along each given dimension is in `[low, high)`; None if that is everywhere."""

    @abc.abstractmethod
    def select(self, mask: ir.Value | None, x: ir.Value, otherwise: ir.Value) -> ir.Value:
        """`x` where `mask` holds; all of `x` if it is None."""

    def as_bits(self, x: ir.Value) -> ir.Value:
        """`x` in a type in which adding the identity changes nothing at all."""
        return x

    def from_bits(self, x: ir.Value, element: ir.Type) -> ir.Value:
        return x

    def coordinate(self, axes: Axes, scale: int = 1) -> Index:
        return self.lookup(axes, range(0, ax.count(axes) * scale, scale)) if scale else 0

    def resize(self, x: ir.Value, shape: Sequence[int]) -> ir.Value:
        """Pads or trims each dimension at its end."""
        zeros = [0] * len(shape)
        x = self.block(x, zeros, list(map(min, shape_of(x), shape)))
        return self.pad(x, zeros, [new - old for new, old in zip(shape, shape_of(x))])

    def masked(self, x: ir.Value, bounds: Mapping[int, tuple[Index, Index]], value: Scalar) -> ir.Value:
        """`x` inside `bounds`, and `value` outside."""
        mask = self.within(shape_of(x), bounds)
        return x if mask is None else self.select(mask, x, self.fill(shape_of(x), element_of(x), value))

    def only_on(self, x: ir.Value, axes: Axes, coordinate: int, value: Scalar) -> ir.Value:
        """`x` on the devices at `coordinate` along `axes`, and `value` on the others."""
        here = self.lookup(axes, [c == coordinate for c in range(ax.count(axes))])
        mask = self.within([1], {0: (0, here)})
        if mask is None:
            return x
        mask = self.broadcast(self.reshape(mask, []), shape_of(x), [])
        return self.select(mask, x, self.fill(shape_of(x), element_of(x), value))
