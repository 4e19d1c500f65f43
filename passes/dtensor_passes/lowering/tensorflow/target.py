"""What TensorFlow's CPU, GPU and TPU targets share."""

from __future__ import annotations

import abc
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.collective import DYNAMIC, Collective, Tiling
from dtensor_passes.emit.tensorflow import TfOps
from dtensor_passes.lowering.target import Target, division_type
from dtensor_passes.lowering.tensorflow.kernels import COMPONENTS, NUMBERS, Conversion, carrier

_MAX_SLICE_RANK = 7  # of TensorFlow's kernels for slices and updates
_MAX_EXACT_SIZE = 256  # the largest group size up to which every float type of a kernel holds all sizes
_MERGES: dict[str | None, str] = {"Any": "Max", "All": "Min", "Mean": "Add"}
_LOCAL_REDUCTIONS = {"Add": "Sum", "Mul": "Prod", "Min": "Min", "Max": "Max"}


class TensorFlowTarget(Target):
    ops: TfOps
    reduce_kernel: str

    def __init__(self, ops: TfOps, device: str, fill_gather: bool, widen_bf16_above: int | None = None) -> None:
        super().__init__(widen_bf16_above)
        self.ops, self.device, self._fill_gather = ops, device, fill_gather
        self._names: dict[ir.Type, str] = {}

    @abc.abstractmethod
    def reduce(self, x: ir.Value, collective: Collective, reduce_op: str) -> ir.Value:
        """The all-reduce kernel, on a type that it accepts."""

    @abc.abstractmethod
    def gather(self, x: ir.Value, collective: Collective) -> ir.Value:
        """A gather that moves no more than it must."""

    def move_to(self, op: ir.Operation, collective: Collective) -> None:
        self.ops.before(op)

    def dims(self, x: ir.Value) -> list[Any]:
        return self.ops.dims(x)

    def device_id(self) -> ir.Value:
        return self.ops.reshape(self.ops.device_id(), [])

    def retyped(self, x: ir.Value, type_: ir.Type) -> ir.Value:
        return self.ops.typed("Identity", type_, [x])

    def element(self, x: ir.Value) -> str:
        type_ = x.type
        if (name := self._names.get(type_)) is None:
            name = self._names[type_] = str(type_.element_type)
        return name

    def result_type(self, x: ir.Value, collective: Collective) -> ir.Type:
        return ir.RankedTensorType.get(collective.result_shape(x.type.shape), x.type.element_type)

    def slices(self, x: ir.Value, collective: Collective) -> bool:
        """Whether one `tf.Slice` can take this device's block."""
        shape = x.type.shape
        return len(shape) <= _MAX_SLICE_RANK and all(shape[dim] != DYNAMIC for dim, _ in collective.split)

    def fills(self, x: ir.Value) -> bool:
        """Whether to gather `x` by adding neutral fills: if that was asked for, and kernels exist for it."""
        element, is_sliced = self.element(x), x.type.has_static_shape and x.type.rank <= _MAX_SLICE_RANK
        if not (self._fill_gather and is_sliced) or element.startswith("f8"):
            return False
        return carrier(self.reduce_kernel, self.device, element, "Max" if element == "i1" else "Add") is not None

    def has_carrier(self, x: ir.Value, collective: Collective, kernel: str) -> bool:
        merge = _MERGES.get(collective.reduce_op, collective.reduce_op)
        return carrier(kernel, self.device, self.element(x), merge) is not None

    def all_reduce(self, x: ir.Value, collective: Collective) -> ir.Value:
        return self.reduction(x, collective, self.reduce_kernel, self.reduce)

    def all_scatter(self, x: ir.Value, collective: Collective) -> ir.Value:
        block = collective.result_shape(x.type.shape)
        return self.ops.block(x, self._offsets(collective, collective.split, block), block)

    def reduce_scatter(self, x: ir.Value, collective: Collective) -> ir.Value:
        return self.all_scatter(self.all_reduce(x, collective), collective)

    def all_gather(self, x: ir.Value, collective: Collective) -> ir.Value:
        if not self.fills(x):
            return self.gather(x, collective)
        # Zero is not neutral for floats: -0.0 + 0.0 is 0.0, whereas x + -0.0 is always x.
        whole = self.ops.fill(collective.result_shape(x.type.shape), x.type.element_type, -0.0)
        starts = self._offsets(collective, collective.concat, x.type.shape)
        updated = self.ops.update(whole, x, starts, on_tpu=self.device == "TPU")
        reduce_op = "Any" if self.element(x) == "i1" else "Add"
        return self.all_reduce(updated, replace(collective, kind="all_reduce", reduce_op=reduce_op, concat=()))

    def _offsets(self, collective: Collective, tiling: Tiling, block: list[int]) -> ir.Value:
        """Where this device's block starts."""

        def build() -> ir.Value:
            starts: NDArray[np.int64] = np.zeros((collective.mesh.size, len(block)), np.int64)
            coordinates = np.unravel_index(collective.groups.ranks, [count for _, count in tiling])
            for (dim, _), coordinate in zip(tiling, coordinates):
                starts[:, dim] = coordinate * block[dim]
            return self.ops.table_lookup(collective.mesh, starts, np.int64)

        return self.ops.shared((collective.mesh, collective.groups, tiling, *block), build)

    def reduction(
        self, x: ir.Value, collective: Collective, kernel: str, emit: Callable[[ir.Value, Collective, str], ir.Value]
    ) -> ir.Value:
        """Calls `emit` with a type and a reduction that `kernel` accepts, or else gathers and reduces locally."""
        assert collective.reduce_op
        merge = _MERGES.get(collective.reduce_op, collective.reduce_op)
        reduce_op = "Mean" if collective.reduce_op == "Mean" else merge
        steps = carrier(kernel, self.device, self.element(x), merge)
        if steps == () and reduce_op != "Mean":
            return emit(x, collective, reduce_op)
        if steps is None:
            total = self._reduce_locally(x, collective, merge)
        elif collective.groups.size <= _MAX_EXACT_SIZE and all(step.how != "bitcast" for step in steps):
            return self.carried(x, steps, lambda carried: emit(carried, collective, reduce_op))
        else:
            total = self.carried(x, steps, lambda carried: emit(carried, collective, merge))
        if reduce_op != "Mean":
            return total
        wide = division_type(x.type.element_type)
        mean = self.ops.like("Div", self.ops.convert(total, wide), self.ops.scalar(wide, collective.groups.size))
        return self.ops.convert(mean, x.type.element_type)

    def _reduce_locally(self, x: ir.Value, collective: Collective, merge: str) -> ir.Value:
        """Every device gathers its group's operands and reduces them in rank order."""
        count, shape = collective.groups.size, self.dims(x)
        gather = replace(collective, kind="all_gather", reduce_op=None, split=(), concat=((0, count),))
        stacked = self.gather(self.ops.reshape(x, [1, *shape]), gather)
        return self.ops.typed(_LOCAL_REDUCTIONS[merge], x.type, [stacked, self.ops.constant(0)])

    def moved(self, x: ir.Value, kernel: str, emit: Callable[[ir.Value], ir.Value]) -> ir.Value:
        """Calls `emit` with a type that `kernel`, which only moves data, accepts."""
        if (steps := carrier(kernel, self.device, self.element(x))) is None:
            known = ", ".join([*NUMBERS, *COMPONENTS])
            raise ValueError(f"has elements of type {self.element(x)}, but tf.{kernel} can carry only {known}")
        return self.carried(x, steps, emit)

    def carried(self, x: ir.Value, steps: tuple[Conversion, ...], emit: Callable[[ir.Value], ir.Value]) -> ir.Value:
        """Converts `x` by `steps`, calls `emit`, and converts its result back."""
        if not steps:
            return emit(x)
        ops, before, after, how = self.ops, x.type.element_type, ir.Type.parse(steps[0].element), steps[0].how
        if how == "components":
            y = self.carried(ops.stack([ops.to("Real", after, x), ops.to("Imag", after, x)], -1), steps[1:], emit)
            return ops.to("Complex", before, *(ops.take(y, ops.constant(part), -1) for part in (0, 1)))
        if how == "flip_sign":
            sign = ops.scalar(after, -(1 << after.width - 1))
            return ops.like("BitwiseXor", self.carried(ops.like("BitwiseXor", x, sign), steps[1:], emit), sign)
        name = how.capitalize()
        return ops.to(name, before, self.carried(ops.to(name, after, x), steps[1:], emit))
