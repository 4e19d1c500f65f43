"""Builds the text of a StableHLO function. Chains of reshapes or transposes fold, which shortens the search."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch

from dtensor_dialect.errors import Error
from dtensor_dialect.quoting import quote
from dtensor_lower.torch._calls import SourceLine

ELEMENTS = {
    torch.bool: "i1",
    **{getattr(torch, f"int{bits}"): f"i{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"ui{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"float{bits}"): f"f{bits}" for bits in (16, 32, 64)},
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "f8E4M3FN",
    torch.float8_e5m2: "f8E5M2",
    torch.complex64: "complex<f32>",
    torch.complex128: "complex<f64>",
}


@dataclass(eq=False, slots=True)
class HloValue:
    shape: tuple[int, ...]
    dtype: torch.dtype
    op: HloOp | None = None

    @property
    def type(self) -> str:
        if self.dtype not in ELEMENTS:
            raise Error(f"tensors of type {self.dtype} cannot be sharded", self.op and str(self.op.source))
        return f"tensor<{''.join(f'{size}x' for size in self.shape)}{ELEMENTS[self.dtype]}>"


@dataclass(eq=False, slots=True)
class HloOp:
    """`attributes` may be a function of the indices of the results that are used. The others are then left out."""

    name: str
    operands: Sequence[HloValue]
    attributes: str | Callable[[list[int]], str]
    source: SourceLine
    is_backward: bool
    results: list[HloValue] = field(default_factory=list)
    order: Sequence[int] = ()
    """Of a transpose."""


def _array(numbers: Iterable[int]) -> str:
    return f"array<i64: {listed}>" if (listed := ", ".join(map(str, numbers))) else "array<i64>"


def _made_by(x: HloValue, name: str) -> HloOp | None:
    return x.op if x.op is not None and x.op.name == name else None


class HloBuilder:
    """New ops get the location `source`.

    Those of the backward pass are marked, or what a checkpoint computes again would be merged with its first run.
    """

    def __init__(self) -> None:
        self.source, self.is_backward = SourceLine("<model>", 1), False
        self._ops: list[HloOp] = []

    def add(
        self, name: str, operands: Sequence[HloValue], attributes: str | Callable[[list[int]], str], *results: HloValue
    ) -> HloOp:
        self._ops.append(op := HloOp(name, operands, attributes, self.source, self.is_backward, list(results)))
        for result in results:
            result.op = op
        return op

    def _like(self, name: str, operands: Sequence[HloValue], shape: Iterable[int], attributes: str = "") -> HloValue:
        return self.add(name, operands, attributes, HloValue(tuple(shape), operands[0].dtype)).results[0]

    def _zero(self, dtype: torch.dtype) -> HloValue:
        zero = HloValue((), dtype)
        if dtype.is_complex:  # The bindings cannot read a complex constant.
            self.add("complex", [self._zero(dtype.to_real())] * 2, "", zero)
        else:
            self.add("constant", [], f"value = dense<{0.0 if dtype.is_floating_point else 0}> : {zero.type}", zero)
        return zero

    def iota(self, size: int) -> HloValue:
        return self.add("iota", [], "iota_dimension = 0 : i64", HloValue((size,), torch.int64)).results[0]

    def reshape(self, x: HloValue, shape: Sequence[int]) -> HloValue:
        if x.shape != tuple(shape) and (earlier := _made_by(x, "reshape")):
            x = earlier.operands[0]
        return x if x.shape == tuple(shape) else self._like("reshape", [x], shape)

    def transpose(self, x: HloValue, order: Sequence[int]) -> HloValue:
        if earlier := _made_by(x, "transpose"):
            x, order = earlier.operands[0], [earlier.order[d] for d in order]
        if list(order) == sorted(order):
            return x
        result = HloValue(tuple(x.shape[d] for d in order), x.dtype)
        self.add("transpose", [x], f"permutation = {_array(order)}", result).order = order
        return result

    def broadcast(self, x: HloValue, shape: Sequence[int]) -> HloValue:
        if math.prod(x.shape) == math.prod(shape):
            return self.reshape(x, shape)
        dims = range(len(shape) - len(x.shape), len(shape))
        return self._like("broadcast_in_dim", [x], shape, f"broadcast_dimensions = {_array(dims)}")

    def slice(self, x: HloValue, dim: int, taken: range) -> HloValue:
        if len(taken) == x.shape[dim]:
            return x
        ranges = [(taken or range(0)) if d == dim else range(size) for d, size in enumerate(x.shape)]
        starts, limits, steps = (_array(getattr(r, field) for r in ranges) for field in ("start", "stop", "step"))
        attributes = f"start_indices = {starts}, limit_indices = {limits}, strides = {steps}"
        return self._like("slice", [x], map(len, ranges), attributes)

    def pad(self, x: HloValue, dim: int, taken: range, size: int) -> HloValue:
        """The inverse of `slice`, with zeros in between. `taken` is not empty."""
        if len(taken) == size:
            return x
        zero = self._zero(x.dtype)
        widths = {
            "edge_padding_low": taken[0],
            "edge_padding_high": size - 1 - taken[-1],
            "interior_padding": taken.step - 1,
        }
        dims = range(len(x.shape))
        attributes = ", ".join(f"{name} = {_array(n if d == dim else 0 for d in dims)}" for name, n in widths.items())
        return self._like("pad", [x, zero], (size if d == dim else x.shape[d] for d in dims), attributes)

    def concatenate(self, parts: Sequence[HloValue], dim: int) -> HloValue:
        parts = [part for part in parts if 0 not in part.shape]
        shape = list(parts[0].shape)
        shape[dim] = sum(part.shape[dim] for part in parts)
        return self._like("concatenate", parts, shape, f"dimension = {dim} : i64") if parts[1:] else parts[0]

    def reverse(self, x: HloValue, dims: Sequence[int]) -> HloValue:
        return self._like("reverse", [x], x.shape, f"dimensions = {_array(dims)}")

    def matmul(self, a: HloValue, b: HloValue) -> HloValue:
        """Of two matrices, or of two batches of them."""
        rank, operands, fields = len(a.shape), [], []
        for side, x, contracted in (("lhs", a, rank - 1), ("rhs", b, rank - 2)):
            transposed = _made_by(x, "transpose")
            order = transposed.order if transposed else range(rank)
            operands.append(transposed.operands[0] if transposed else x)
            fields += [f"{side}_batching_dimensions = [{order[0]}]"] if rank == 3 else []
            fields += [f"{side}_contracting_dimensions = [{order[contracted]}]"]
        attributes = f"dot_dimension_numbers = #stablehlo.dot<{', '.join(fields)}>"
        return self._like("dot_general", operands, (*a.shape[:-1], b.shape[-1]), attributes)

    def body(self, arguments: Sequence[HloValue], results: Sequence[HloValue]) -> str:
        """The ops that the results need, and the return. The arguments are named `%arg0` and so on."""
        needed, ops = set(results), []
        for op in reversed(self._ops):
            if not needed.isdisjoint(op.results):
                needed.update(op.operands)
                ops.append(op)
        names, lines = {value: f"%arg{index}" for index, value in enumerate(arguments)}, []
        for op in reversed(ops):
            if callable(op.attributes):
                used = [index for index, result in enumerate(op.results) if result in needed]
                attributes = op.attributes(used)
            else:
                used, attributes = list(range(len(op.results))), op.attributes
            if op.is_backward and op.name in ("custom_call", "dot_general"):
                attributes += ", backward"
            made = [op.results[index] for index in used]
            names.update((value, f"%{number}") for number, value in enumerate(made, len(names)))
            defined, taken = (", ".join(names[x] for x in values) for values in (made, op.operands))
            type_, location = (
                f"({_types(op.operands)}) -> ({_types(made)})",
                f"{quote(op.source.file)}:{op.source.line}:1",
            )
            lines.append(f'{defined} = "stablehlo.{op.name}"({taken}) {{{attributes}}} : {type_} loc({location})')
        lines.append(f'"func.return"({", ".join(names[x] for x in results)}) : ({_types(results)}) -> ()')
        return "\n".join(lines)


def _types(values: Sequence[HloValue]) -> str:
    return ", ".join(value.type for value in values)
