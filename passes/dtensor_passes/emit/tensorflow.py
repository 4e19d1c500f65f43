"""Local tensor ops in TensorFlow's dialect. Ops that would change nothing are not created."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.attributes import int_attr, table_attr
from dtensor_dialect.collective import DYNAMIC
from dtensor_dialect.errors import Error
from dtensor_dialect.mesh import Mesh
from dtensor_dialect.walk import enclosing


@dataclass(frozen=True)
class RuntimeSize:
    """The size of a `?` dimension: an i64 scalar with the arithmetic that shapes need."""

    ops: TfOps
    value: ir.Value

    def __mul__(self, other: Size) -> RuntimeSize:
        return self if other == 1 else RuntimeSize(self.ops, self.ops.like("Mul", self.value, self.ops.size(other)))

    __rmul__ = __mul__

    def __floordiv__(self, other: Size) -> RuntimeSize:
        return self if other == 1 else RuntimeSize(self.ops, self.ops.like("Div", self.value, self.ops.size(other)))


Size = int | RuntimeSize


def _static(sizes: Sequence[Size]) -> list[int]:
    return [size if isinstance(size, int) else DYNAMIC for size in sizes]


def _shape(x: ir.Value) -> list[int] | None:
    return x.type.shape if x.type.has_rank else None


class TfOps:
    """Builds ops before the op given to `before`, with its location.

    Constants and table look-ups are built once in each block, so visit a block's ops in program order.
    The device id is the first argument of the enclosing function.
    """

    def __init__(self) -> None:
        self.i32, self.i64 = ir.IntegerType.get_signless(32), ir.IntegerType.get_signless(64)
        self.scalar_i32 = ir.RankedTensorType.get([], self.i32)
        self._blocks: dict[ir.Block, dict[Hashable, Any]] = {}

    def before(self, op: ir.Operation) -> None:
        self.ip, self.loc, self._anchor = ir.InsertionPoint(op), op.location, op
        self._shared = self._blocks.setdefault(op.block, {})

    def shared(self, key: Hashable, build: Callable[[], Any]) -> Any:
        """What `build` gave for this key earlier in the block, or gives now."""
        if (found := self._shared.get(key)) is None:
            found = self._shared[key] = build()
        return found

    def typed(self, name: str, type_: ir.Type, operands: Sequence[ir.Value], attributes: Any = None) -> ir.Value:
        return ir.Operation.create(f"tf.{name}", [type_], operands, attributes, loc=self.loc, ip=self.ip).result

    def op(self, name: str, shape: Sequence[int] | None, element: ir.Type, *operands: ir.Value, **attrs: Any) -> Any:
        type_ = ir.UnrankedTensorType.get(element) if shape is None else ir.RankedTensorType.get(list(shape), element)
        return self.typed(name, type_, operands, attrs)

    def like(self, name: str, x: ir.Value, *others: ir.Value) -> ir.Value:
        """An op whose result has the type of its first operand."""
        return self.typed(name, x.type, [x, *others])

    def to(self, name: str, element: ir.Type, x: ir.Value, *others: ir.Value) -> ir.Value:
        """An op whose result has the shape of its first operand."""
        return self.op(name, _shape(x), element, x, *others)

    def _constant(self, attribute: ir.Attribute) -> ir.Value:
        return self.shared(attribute, lambda: self.typed("Const", attribute.type, [], {"value": attribute}))

    def constant(self, values: ArrayLike, dtype: type = np.int32) -> ir.Value:
        return self._constant(table_attr(values, dtype))

    def reuse(self, constant: ir.Value, attribute: ir.Attribute) -> None:
        """Takes a constant that is already in scope, instead of building an equal one."""
        self._shared[attribute] = constant

    def scalar(self, element: ir.Type, value: float) -> ir.Value:
        """The imaginary part of a complex one is zero with the sign of `value`."""
        if isinstance(element, ir.ComplexType):
            return self.op("Complex", [], element, *(self.scalar(element.element_type, v) for v in (value, 0 * value)))
        text = f"{value:.17e}" if isinstance(element, ir.FloatType) else str(int(value))
        return self._constant(ir.Attribute.parse(f"dense<{text}> : tensor<{element}>"))

    def size(self, size: Size) -> ir.Value:
        return self.constant(size, np.int64) if isinstance(size, int) else size.value

    def dims(self, x: ir.Value) -> list[Size]:
        if (shape := _shape(x)) is None:
            raise Error(f"this collective needs a ranked operand, but got {x.type}", self.loc)
        if DYNAMIC not in shape:
            return list(shape)
        sizes = self.op("Shape", [len(shape)], self.i64, x)
        return [
            n if n != DYNAMIC else RuntimeSize(self, self.take(sizes, self.constant(d))) for d, n in enumerate(shape)
        ]

    def _vector(self, sizes: Sequence[Size]) -> ir.Value:
        if DYNAMIC not in _static(sizes):
            return self.constant(_static(sizes), np.int64)
        return self.op("Pack", [len(sizes)], self.i64, *map(self.size, sizes), axis=int_attr(0))

    def fill(self, shape: Sequence[Size], element: ir.Type, value: float) -> ir.Value:
        return self.op("Fill", _static(shape), element, self._vector(shape), self.scalar(element, value))

    def convert(self, x: ir.Value, element: ir.Type) -> ir.Value:
        return x if x.type.element_type == element else self.to("Cast", element, x)

    def reshape(self, x: ir.Value, shape: Sequence[Size]) -> ir.Value:
        if _shape(x) == list(shape):
            return x
        return self.op("Reshape", _static(shape), x.type.element_type, x, self._vector(shape))

    def transpose(self, x: ir.Value, order: Sequence[int]) -> ir.Value:
        if list(order) == sorted(order):
            return x
        shape = [x.type.shape[dim] for dim in order]
        return self.op("Transpose", shape, x.type.element_type, x, self.constant(order, np.int64))

    def block(self, x: ir.Value, starts: Sequence[int] | ir.Value, shape: Sequence[int]) -> ir.Value:
        """The block at `starts`, which may be an i64 vector. A dynamic size in `shape` runs to the end."""
        begin = starts if isinstance(starts, ir.Value) else self.constant(starts, np.int64)
        sizes = self.constant([max(size, -1) for size in shape], np.int64)
        return self.op("Slice", shape, x.type.element_type, x, begin, sizes)

    def update(self, x: ir.Value, block: ir.Value, starts: ir.Value, on_tpu: bool) -> ir.Value:
        """`x` with `block` written at `starts`, which is an i64 vector."""
        if on_tpu:
            return self.like("XlaDynamicUpdateSlice", x, block, starts)
        ends = self.like("AddV2", starts, self._vector(block.type.shape))
        return self.like("TensorStridedSliceUpdate", x, starts, ends, self._vector([1] * block.type.rank), block)

    def concatenate(self, parts: Sequence[ir.Value], dim: int) -> ir.Value:
        if len(parts) == 1:
            return parts[0]
        shape = parts[0].type.shape
        shape[dim] = sum(part.type.shape[dim] for part in parts)
        return self.op("ConcatV2", shape, parts[0].type.element_type, *parts, self.constant(dim))

    def take(self, x: ir.Value, indices: ir.Value, dim: int = 0) -> ir.Value:
        """NumPy's `take`; `dim` may be -1."""
        if (shape := _shape(x)) is not None:
            shape[dim : dim + 1 or None] = indices.type.shape
        return self.op("GatherV2", shape, x.type.element_type, x, indices, self.constant(dim))

    def stack(self, parts: Sequence[ir.Value], dim: int) -> ir.Value:
        """Along a new first (0) or last (-1) dimension."""
        if (shape := _shape(parts[0])) is not None:
            shape.insert(len(shape) if dim else 0, len(parts))
        return self.op("Pack", shape, parts[0].type.element_type, *parts, axis=int_attr(dim))

    def device_id(self) -> ir.Value:
        function = enclosing(self._anchor, "func.func")
        arguments = function.regions[0].blocks[0].arguments if function else []
        found = str(arguments[0].type) if len(arguments) else "no arguments"
        if found not in ("tensor<i32>", "tensor<1xi32>", "tensor<*xi32>"):
            message = "needs the device id, a tensor<i32>, as the first argument of its function"
            raise Error(f"'{self._anchor.name}' op {message}, but found {found}", self.loc)
        return arguments[0]

    def table_lookup(self, mesh: Mesh, column: ArrayLike, dtype: type = np.int32) -> ir.Value:
        """This device's entry of `column`, which has a number or a row of numbers for each mesh position."""
        entries, ids = np.asarray(column), np.array(mesh.ids)
        first = int(ids.min())
        table = np.zeros((ids.max() - first + 1, *entries.shape[1:]), dtype)
        table[ids - first] = entries

        def build() -> ir.Value:
            index = self.shared(
                ("index", first), lambda: self.like("Sub", self.reshape(self.device_id(), [1]), self.constant([first]))
            )
            whole = self.constant(table, dtype)
            if table.ndim > 1:
                return self.reshape(self.take(whole, index), table.shape[1:])
            return self.reshape(self.op("Slice", [1], whole.type.element_type, whole, index, self.constant([1])), [])

        return self.shared((first, table.shape, table.tobytes()), build)
