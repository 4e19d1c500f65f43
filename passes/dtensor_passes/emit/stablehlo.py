"""Local tensor ops in StableHLO. Ops that would change nothing are not created."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dtensor_dialect import axes as ax
from dtensor_dialect import ops
from dtensor_dialect._jaxlib import ir
from dtensor_dialect.attributes import int_attr
from dtensor_dialect.axes import Axes
from dtensor_dialect.errors import Error
from dtensor_dialect.mesh import Mesh

from ..planners.pending import COMBINER_OPS
from .local import Index, LocalOps, Scalar, element_of, identity, shape_of


def array(numbers: Sequence[int]) -> ir.Attribute:
    return ir.DenseI64ArrayAttr.get([int(number) for number in numbers])


def pairs_attr(values: Sequence[tuple[int, int]]) -> ir.Attribute:
    listed = str([list(pair) for pair in values]) if values else ""
    return ir.Attribute.parse(f"dense<{listed}> : tensor<{len(values)}x2xi64>")


def _splat(element: ir.Type, value: Scalar) -> ir.Attribute:
    tensor = ir.RankedTensorType.get([], element)
    if isinstance(element, ir.FloatType):
        return ir.DenseElementsAttr.get_splat(tensor, ir.FloatAttr.get(element, value))
    return ir.Attribute.parse(f"dense<{int(value)}> : {tensor}")


def _whole_bytes(element: ir.Type) -> ir.Type:
    """XLA cannot cast the bits of floats that are narrower than a byte. This type holds all their values."""
    return ir.Float8E4M3FNType.get() if element.width < 8 else element


class HloOps(LocalOps):
    """Scalars, tables and the device's coordinates are built once, at the top of the function."""

    def __init__(self, mesh: Mesh, entry: ir.Block, loc: ir.Location) -> None:
        super().__init__(mesh, ir.InsertionPoint(entry), loc)
        self.i32, self.i1 = ir.IntegerType.get_signless(32), ir.IntegerType.get_signless(1)
        self._entry = entry
        self._last_shared: ir.Operation | None = None
        self._shared: dict[Hashable, ir.Value] = {}
        self._varying: set[ir.Value] = set()

    @contextlib.contextmanager
    def at(self, ip: ir.InsertionPoint) -> Iterator[None]:
        outer, self.ip = self.ip, ip
        try:
            yield
        finally:
            self.ip = outer

    @contextlib.contextmanager
    def region(self, region: ir.Region, types: Sequence[ir.Type]) -> Iterator[list[ir.Value]]:
        """Builds in a new block of the region, whose arguments it gives. `end` closes the block."""
        block = ir.Block.create_at_start(region, types, [self.loc] * len(types))
        with self.at(ir.InsertionPoint(block)):
            yield list(block.arguments)

    def end(self, results: Sequence[ir.Value]) -> None:
        ir.Operation.create("stablehlo.return", [], results, loc=self.loc, ip=self.ip)

    @contextlib.contextmanager
    def coordinate_is(self, axes: Axes, value: ir.Value) -> Iterator[None]:
        """Makes `value` the coordinate along made-up axes, such as those of a loop over blocks."""
        self._shared[axes], self._varying = value, {value}
        try:
            yield
        finally:
            self._shared = {key: x for key, x in self._shared.items() if x not in self._varying}
            self._varying = set()

    def op(self, name: str, shape: Sequence[int], element: ir.Type, *operands: ir.Value, **attrs: Any) -> ir.Value:
        result = ir.RankedTensorType.get(list(shape), element, loc=self.loc)
        return ir.Operation.create(f"stablehlo.{name}", [result], operands, attrs, loc=self.loc, ip=self.ip).result

    def like(self, name: str, x: ir.Value, *others: ir.Value) -> ir.Value:
        """An op whose result has the type of its first operand."""
        return ir.Operation.create(f"stablehlo.{name}", [x.type], [x, *others], loc=self.loc, ip=self.ip).result

    def _share(self, key: Hashable, value: ir.Value) -> ir.Value:
        """Moves the op that was just built, whose operands are shared already, to the top of the function."""
        op = value.owner.operation
        if self._varying and not self._varying.isdisjoint(op.operands):
            self._varying.add(value)
            self._shared[key] = value
            return value
        if self._last_shared is not None:
            op.move_after(self._last_shared)
        elif (first := self._entry.operations[0].operation) != op:
            op.move_before(first)
        self._last_shared, self._shared[key] = op, value
        return value

    def scalar(self, element: ir.Type, value: Scalar) -> ir.Value:
        key = element, repr(value)
        if key not in self._shared and isinstance(element, ir.ComplexType):  # The bindings cannot hold its attribute.
            parts = (self.scalar(element.element_type, part) for part in (value, 0 * value))
            self._share(key, self.op("complex", [], element, *parts))
        elif key not in self._shared:
            self._share(key, self.op("constant", [], element, value=_splat(element, value)))
        return self._shared[key]

    def index(self, number: Index) -> ir.Value:
        if not isinstance(number, int):
            return number
        if not -(2**31) <= number < 2**31:
            raise Error(f"offset {number} in a sharded dimension does not fit in 32 bits", self.loc)
        return self.scalar(self.i32, int(number))

    def _derived(self, name: str, x: ir.Value, number: int) -> ir.Value:
        if (name, x, number) not in self._shared:
            self._share((name, x, number), self.like(name, x, self.index(number)))
        return self._shared[name, x, number]

    def _entry_of(self, table: Sequence[int], position: ir.Value) -> ir.Value:
        key = tuple(table), position
        if key not in self._shared:
            self.index(max(table, key=abs))  # refuses a table that does not fit
            data = ir.DenseElementsAttr.get(np.array(table, np.int32))
            whole = self._share((key, 0), self.op("constant", [len(table)], self.i32, value=data))
            self._share(key, self.reshape(self._share((key, 1), self.block(whole, [position], [1])), []))
        return self._shared[key]

    def _position(self) -> ir.Value:
        if "id" not in self._shared:
            self._share("id", ops.device_id(self.mesh, loc=self.loc, ip=self.ip))
        ids = list(self.mesh.ids)
        if ids == list(range(len(ids))):
            return self._shared["id"]
        positions = np.zeros(max(ids) + 1, int)
        positions[ids] = range(len(ids))
        return self._entry_of(positions.tolist(), self._shared["id"])

    def _coordinate(self, axes: Axes) -> ir.Value:
        if axes not in self._shared:
            value, runs = self._position(), ax.runs(axes)
            size, stride = runs[0]
            if len(runs) > 1 or not stride:
                value = self._entry_of(ax.coordinates(axes, self.mesh.size).tolist(), value)
            else:
                value = self._derived("divide", value, stride) if stride > 1 else value
                value = self._derived("remainder", value, size) if size * stride < self.mesh.size else value
            self._shared[axes] = value
        return self._shared[axes]

    def lookup(self, axes: Axes, column: Sequence[int]) -> Index:
        column = [int(number) for number in column]
        if len(set(column)) == 1:
            return column[0]
        value, step = self._coordinate(axes), column[1] - column[0]
        if any(b - a != step for a, b in itertools.pairwise(column)):
            return self._entry_of(column, value)
        self.index(column[-1])
        value = self._derived("multiply", value, step) if step != 1 else value
        return self._derived("add", value, column[0]) if column[0] else value

    def fill(self, shape: Sequence[int], element: ir.Type, value: Scalar) -> ir.Value:
        return self.broadcast(self.scalar(element, value), shape, [])

    def iota(self, shape: Sequence[int], dim: int, element: ir.Type | None = None) -> ir.Value:
        return self.op("iota", shape, element or self.i32, iota_dimension=int_attr(dim))

    def convert(self, x: ir.Value, element: ir.Type) -> ir.Value:
        return x if element_of(x) == element else self.op("convert", shape_of(x), element, x)

    def as_bits(self, x: ir.Value) -> ir.Value:
        """Floats become integers: one type has no zero, and XLA's CPU all-reduce turns -0.0 into 0.0."""
        if not isinstance(element_of(x), ir.FloatType):
            return x
        x = self.convert(x, _whole_bytes(element_of(x)))
        return self.op("bitcast_convert", shape_of(x), ir.IntegerType.get_signless(element_of(x).width), x)

    def from_bits(self, x: ir.Value, element: ir.Type) -> ir.Value:
        if element_of(x) == element:
            return x
        return self.convert(self.op("bitcast_convert", shape_of(x), _whole_bytes(element), x), element)

    def reshape(self, x: ir.Value, shape: Sequence[int]) -> ir.Value:
        return x if shape_of(x) == tuple(shape) else self.op("reshape", shape, element_of(x), x)

    def transpose(self, x: ir.Value, order: Sequence[int]) -> ir.Value:
        old = shape_of(x)
        shape, moved = [old[d] for d in order], [d for d in order if old[d] != 1]
        if moved == sorted(moved):
            return self.reshape(x, shape)
        return self.op("transpose", shape, element_of(x), x, permutation=array(order))

    def broadcast(self, x: ir.Value, shape: Sequence[int], dims: Sequence[int]) -> ir.Value:
        if shape_of(x) == tuple(shape):
            return x
        return self.op("broadcast_in_dim", shape, element_of(x), x, broadcast_dimensions=array(dims))

    def pad(
        self,
        x: ir.Value,
        low: Sequence[int],
        high: Sequence[int],
        interior: Sequence[int] = (),
        value: ir.Value | None = None,
    ) -> ir.Value:
        if not any((*low, *high, *interior)):
            return x
        interior, element = interior or [0] * len(low), element_of(x)
        shape = [a + n + max(n - 1, 0) * i + b for a, n, i, b in zip(low, shape_of(x), interior, high)]
        edges = {"edge_padding_low": array(low), "edge_padding_high": array(high), "interior_padding": array(interior)}
        return self.op("pad", shape, element, x, self.scalar(element, 0) if value is None else value, **edges)

    def slice(self, x: ir.Value, starts: Sequence[int], shape: Sequence[int], strides: Sequence[int]) -> ir.Value:
        if shape_of(x) == tuple(shape):
            return x
        limits = [start + max(0, (n - 1) * stride + 1) for start, n, stride in zip(starts, shape, strides)]
        bounds = {"start_indices": array(starts), "limit_indices": array(limits), "strides": array(strides)}
        return self.op("slice", shape, element_of(x), x, **bounds)

    def block(self, x: ir.Value, starts: Sequence[Index], shape: Sequence[int]) -> ir.Value:
        static = [start for start in starts if isinstance(start, int)]
        if len(static) == len(starts) or shape_of(x) == tuple(shape):
            return self.slice(x, static, shape, [1] * len(shape))
        return self.op("dynamic_slice", shape, element_of(x), x, *map(self.index, starts), slice_sizes=array(shape))

    def update(self, x: ir.Value, block: ir.Value, starts: Sequence[Index]) -> ir.Value:
        return block if x.type == block.type else self.like("dynamic_update_slice", x, block, *map(self.index, starts))

    def concatenate(self, parts: Sequence[ir.Value], dim: int) -> ir.Value:
        shape = list(shape_of(parts[0]))
        shape[dim] = sum(shape_of(part)[dim] for part in parts)
        return (
            self.op("concatenate", shape, element_of(parts[0]), *parts, dimension=int_attr(dim))
            if parts[1:]
            else parts[0]
        )

    def counted_loop(
        self,
        trips: Index,
        state: Sequence[ir.Value],
        trip: Callable[[ir.Value, list[ir.Value]], list[ir.Value]],
        stride: int = 1,
    ) -> list[ir.Value]:
        """The state after a loop. `trip` builds the next state from a counter, which goes up from 0, and the last."""
        operands = [self.index(0), *state]
        types = [x.type for x in operands]
        end = self.index(trips * stride) if isinstance(trips, int) else self.like("multiply", trips, self.index(stride))
        loop = ir.Operation.create("stablehlo.while", types, operands, regions=2, loc=self.loc, ip=self.ip)
        with self.region(loop.regions[0], types) as (counter, *_):
            self.end([self.compare("LT", counter, end)])
        with self.region(loop.regions[1], types) as (counter, *before):
            after = trip(counter, before)
            self.end([self.like("add", counter, self.index(stride)), *after])
        return list(loop.results)[1:]

    def reducing(self, name: str, reduction: str, x: ir.Value, shape: Sequence[int], **attrs: Any) -> ir.Value:
        """A reduce, or a reduce_window, whose result has this shape."""
        start, loc = self.scalar(element_of(x), identity(reduction, element_of(x))), self.loc
        types = [ir.RankedTensorType.get(list(shape), element_of(x))]
        op = ir.Operation.create(f"stablehlo.{name}", types, [x, start], attrs, regions=1, loc=loc, ip=self.ip)
        self.reducer(op.regions[0], COMBINER_OPS[reduction], element_of(x))
        return op.result

    def reducer(self, region: ir.Region, name: str, element: ir.Type) -> None:
        """Fills the region with one elementwise op on two scalars."""
        with self.region(region, [ir.RankedTensorType.get([], element)] * 2) as (x, y):
            self.end([self.like(name, x, y)])

    def arithmetic(self, name: str, x: ir.Value, y: Index) -> ir.Value:
        """An elementwise op on i32, whose second operand may be a number or a scalar."""
        return self.like(name, x, self.broadcast(self.index(y), shape_of(x), []))

    def leaves(self, x: ir.Value) -> list[ir.Value]:
        """The tensors in a possibly nested tuple."""
        if not isinstance(x.type, ir.TupleType):
            return [x]
        found = []
        for i in range(x.type.num_types):
            index = {"index": ir.IntegerAttr.get(self.i32, i)}
            op = ir.Operation.create(
                "stablehlo.get_tuple_element", [x.type.get_type(i)], [x], index, loc=self.loc, ip=self.ip
            )
            found += self.leaves(op.result)
        return found

    def compare(self, direction: str, x: ir.Value, y: ir.Value) -> ir.Value:
        attr = ir.Attribute.parse(f"#stablehlo<comparison_direction {direction}>")
        y = self.broadcast(y, shape_of(x), [])
        return self.op("compare", shape_of(x), self.i1, x, y, comparison_direction=attr)

    def combine(self, reduction: str, x: ir.Value, y: ir.Value) -> ir.Value:
        return self.like(COMBINER_OPS[reduction], x, y)

    def both(self, first: ir.Value | None, second: ir.Value | None) -> ir.Value | None:
        return second if first is None else first if second is None else self.like("and", first, second)

    def within(self, shape: Sequence[int], bounds: Mapping[int, tuple[Index, Index]]) -> ir.Value | None:
        mask = None
        for dim, (low, high) in bounds.items():
            tests = [("GE", low)] if not isinstance(low, int) or low > 0 else []
            tests += [("LT", high)] if not isinstance(high, int) or high < shape[dim] else []
            if tests:
                line, positions = None, self.iota([shape[dim]], 0)
                for direction, bound in tests:
                    line = self.both(line, self.compare(direction, positions, self.index(bound)))
                mask = self.both(mask, self.broadcast(line, shape, [dim]))
        return mask

    def select(self, mask: ir.Value | None, x: ir.Value, otherwise: ir.Value) -> ir.Value:
        return x if mask is None else self.op("select", shape_of(x), element_of(x), mask, x, otherwise)
