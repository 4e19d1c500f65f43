"""What lowering does for every target, around the kernels that a target supplies."""

from __future__ import annotations

import abc
from typing import Any

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.attributes import int_attr
from dtensor_dialect.collective import Collective
from dtensor_dialect.edit import replace_op
from dtensor_dialect.errors import op_error
from dtensor_dialect.reader import data_operands
from dtensor_passes.lowering.blocks import ShapeOps, block_shape, on_rows, pack_rows, tiled_shape, unpack_rows


class Target(abc.ABC):
    """Subclasses have a method for each kind of collective, which takes one operand and gives its result.

    Those methods never see an empty tensor, a group of one (but in a permute), or a tiling that `takes` refused:
    such a tensor is handed over as a matrix of blocks, tiled along dimension 0.
    """

    ops: ShapeOps
    op: ir.Operation  # the one being lowered

    def __init__(self, widen_bf16_above: int | None = None) -> None:
        self._widen_bf16_above = widen_bf16_above

    @abc.abstractmethod
    def move_to(self, op: ir.Operation, collective: Collective) -> None:
        """Sets `ops` to build before `op`."""

    @abc.abstractmethod
    def dims(self, x: ir.Value) -> list[Any]: ...

    @abc.abstractmethod
    def device_id(self) -> ir.Value: ...

    @abc.abstractmethod
    def retyped(self, x: ir.Value, type_: ir.Type) -> ir.Value:
        """`x` with a type that is more or less precise about its shape."""

    def takes(self, x: ir.Value, collective: Collective) -> bool:
        """Whether the kernel handles this tiling as it is."""
        return len(collective.split) <= 1 and len(collective.concat) <= 1

    def rewrite(self, op: ir.Operation, collective: Collective) -> None:
        self.op = op
        try:
            self.move_to(op, collective)
            if collective.kind == "device_id":
                results = [self.device_id()]
            else:
                results = self.lower(data_operands(op), collective)
        except ValueError as error:
            raise op_error(op, str(error)) from None
        self.replace_results(results)

    def replace_results(self, results: list[ir.Value]) -> None:
        pairs = zip(results, self.op.results.types)
        replace_op(self.op, [x if x.type == type_ else self.retyped(x, type_) for x, type_ in pairs])

    def lower(self, operands: list[ir.Value], collective: Collective) -> list[ir.Value]:
        if collective.groups.size == 1 and collective.kind != "collective_permute":
            return operands
        types = [x.type for x in operands]
        empty = [type_.has_rank and 0 in type_.shape for type_ in types]
        if any(empty):
            full = [x for x, is_empty in zip(operands, empty) if not is_empty]
            results = iter(self.lower(full, collective) if full else ())
            return [self._empty(x, collective) if is_empty else next(results) for x, is_empty in zip(operands, empty)]
        element = types[0].element_type
        if wide := self._accumulator(element, collective):
            widened = self.lower([self.ops.convert(x, wide) for x in operands], collective)
            return [self.ops.convert(x, element) for x in widened]
        if len(operands) > 1 and all(type_.has_static_shape for type_ in types):
            return self.as_rows(operands, collective)
        return [self.single(x, collective) for x in operands]

    def single(self, x: ir.Value, collective: Collective) -> ir.Value:
        if (collective.split or collective.concat) and not self.takes(x, collective):
            return self.as_rows([x], collective)[0]
        return getattr(self, collective.kind)(x, collective)

    def as_rows(self, operands: list[ir.Value], collective: Collective) -> list[ir.Value]:
        """Runs the kernel once, on the operands' blocks side by side in a matrix."""
        blocks = [block_shape(self.dims(x), collective.split) for x in operands]
        rows = pack_rows(self.ops, operands, blocks, collective.split)
        rows = getattr(self, collective.kind)(rows, on_rows(collective))
        return unpack_rows(self.ops, rows, blocks, collective.concat)

    def _empty(self, x: ir.Value, collective: Collective) -> ir.Value:
        if not collective.split + collective.concat:
            return x
        return self.ops.reshape(x, tiled_shape(block_shape(self.dims(x), collective.split), collective.concat))

    def _accumulator(self, element: ir.Type, collective: Collective) -> ir.Type | None:
        """The wider type to reduce in: for a mean whose sum might overflow, and for bf16 on request."""
        if collective.reduce_op == "Mean":
            if isinstance(element, ir.IntegerType) and element.width < 64:
                bits = 32 if collective.groups.size << element.width <= 1 << 31 else 64
                return ir.IntegerType.get_signless(bits)
            if isinstance(element, ir.FloatType) and element.width < 16:
                return ir.F32Type.get()
        limit = self._widen_bf16_above
        widens = limit is not None and collective.groups.size > limit and isinstance(element, ir.BF16Type)
        return ir.F32Type.get() if widens and collective.reduce_op in ("Add", "Mul", "Mean") else None


def all_to_all_attributes(collective: Collective) -> dict[str, ir.Attribute]:
    """StableHLO's op and TensorFlow's op for TPU have the same ones."""
    return {
        "split_dimension": int_attr(collective.split[0][0]),
        "concat_dimension": int_attr(collective.concat[0][0]),
        "split_count": int_attr(collective.groups.size),
    }


def division_type(element: ir.Type) -> ir.Type:
    """The type to divide a sum by its group size in: 16-bit floats cannot hold every size."""
    return ir.F32Type.get() if isinstance(element, ir.FloatType) and element.width < 32 else element
