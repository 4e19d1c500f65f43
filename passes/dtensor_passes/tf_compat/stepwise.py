"""The targets as TensorFlow's flags use them: one stage at a time, in the forms that its tests look for.

Wherever such a form would be wrong, the plain target's form is used instead.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.attributes import constant_of, int_attr, layout_attr
from dtensor_dialect.collective import Collective
from dtensor_dialect.layout import Layout
from dtensor_dialect.tf_spelling import result_layout
from dtensor_passes.emit.tensorflow import TfOps
from dtensor_passes.lowering.blocks import on_rows
from dtensor_passes.lowering.tensorflow.host import HostTarget, names_follow_ids
from dtensor_passes.lowering.tensorflow.target import TensorFlowTarget
from dtensor_passes.lowering.tensorflow.tpu import TpuTarget


def _layout_list(layout: Layout) -> ir.Attribute:
    return ir.ArrayAttr.get([ir.StringAttr.get(str(replace(layout, mesh=layout.mesh.with_devices())))])


def copy_layout(op: ir.Operation, result: ir.Value) -> None:
    """Gives the new op behind `result` the `_layout` of `op`, for TensorFlow's later passes."""
    if (layout := result_layout(op.attributes.get("_layout"))) and result != op.operands[0]:
        result.owner.attributes["_layout"] = _layout_list(layout)


def with_operand(ops: TfOps, op: ir.Operation, x: ir.Value, reduce_op: str | None = None) -> ir.Value:
    """The result of a copy of a collective that takes `x`, whose element type is another."""
    copy = op.clone(ops.ip).operation
    copy.operands[0] = x
    if op.result.type.has_rank:
        copy.result.set_type(ir.RankedTensorType.get(op.result.type.shape, x.type.element_type))
    else:
        copy.result.set_type(ir.UnrankedTensorType.get(x.type.element_type))
    if reduce_op:
        copy.attributes["reduce_op"] = ir.StringAttr.get(reduce_op)
    return copy.result


class _Staged(TensorFlowTarget):
    def move_to(self, op: ir.Operation, collective: Collective) -> None:
        collective.groups.check_covers(collective.mesh)
        super().move_to(op, collective)
        for constant in op.operands[1:]:
            self.ops.reuse(constant, constant_of(constant))

    def replace_results(self, results: list[ir.Value]) -> None:
        copy_layout(self.op, results[0])
        super().replace_results(results)

    def all_reduce(self, x: ir.Value, collective: Collective) -> ir.Value:
        """As a part of another collective, it is left for the flag that lowers all-reduces."""
        if self.op.name == "tf.DTensorAllReduce":
            return super().all_reduce(x, collective)
        attributes = {
            "_layout": _layout_list(self._reduced_layout(x, collective)),
            "reduce_op": ir.StringAttr.get(collective.reduce_op),
            "device_type": ir.StringAttr.get(self.device),
        }
        return self.ops.typed("DTensorAllReduce", x.type, [x, self.ops.constant(collective.groups.table)], attributes)

    def _reduced_layout(self, x: ir.Value, collective: Collective) -> Layout:
        layout = result_layout(self.op.attributes.get("_layout"))
        specs = layout.specs if layout and len(layout.specs) == x.type.rank else (None,) * x.type.rank
        return Layout(
            tuple(None if dim in dict(collective.split) else s for dim, s in enumerate(specs)), collective.mesh
        )

    def all_scatter(self, x: ir.Value, collective: Collective) -> ir.Value:
        mesh, axes = collective.mesh, collective.axes
        if x == self.op.operands[0] and axes and x.type.has_static_shape and mesh.ids == tuple(range(mesh.size)):
            return self._slice_at_coordinates(x, collective, axes)
        layout = result_layout(self.op.attributes.get("_layout"))
        if axes is None and layout and self._scatters_by_layout(x, collective, layout):
            attributes = {
                "input_layout": layout_attr(self._reduced_layout(x, collective)),
                "output_layout": layout_attr(layout),
            }
            return self.ops.typed("DTensorAllScatter", self.op.result.type, [x], attributes)
        return super().all_scatter(x, collective)

    def _scatters_by_layout(self, x: ir.Value, collective: Collective, layout: Layout) -> bool:
        """A reduce-scatter's second half slices along the axis that its `_layout` names, if that is of its size."""
        [(dim, count)] = collective.split
        return x.type == self.op.operands[0].type and len(layout.specs) == x.type.rank and layout.shards(dim) == count

    def _slice_at_coordinates(self, x: ir.Value, collective: Collective, axes: tuple[str, ...]) -> ir.Value:
        """The offsets are the device's mesh coordinates times a matrix of block sizes."""
        ops, mesh, block = self.ops, collective.mesh, collective.result_shape(x.type.shape)
        if max(x.type.shape) >= 1 << 31:
            return super().all_scatter(x, collective)
        steps = np.zeros((len(mesh.sizes), len(block)), int)
        for axis, (dim, _) in zip(axes, collective.split):
            steps[mesh.names.index(axis), dim] = block[dim]

        def coordinates() -> ir.Value:
            sizes = ops.constant([mesh.sizes])
            strides = ops.constant([[math.prod(mesh.sizes[axis + 1 :]) for axis in range(len(mesh.sizes))]])
            return ops.like("FloorMod", ops.typed("Div", sizes.type, [ops.device_id(), strides]), sizes)

        row, shape = ops.shared(("coordinates", mesh), coordinates), ops.constant(block)
        offsets = ops.op("MatMul", [1, len(block)], ops.i32, row, ops.constant(steps))
        begin = ops.op("Squeeze", [len(block)], ops.i32, offsets, squeeze_dims=ir.ArrayAttr.get([int_attr(0)]))
        return ops.op("Slice", block, x.type.element_type, x, begin, shape)


class StagedTpu(_Staged, TpuTarget):
    pass


class StagedHost(_Staged, HostTarget):
    pads_dynamic_shapes = False

    def slots_follow_ids(self, collective: Collective) -> bool:
        """TensorFlow's tests fix the form for a pair, which links cannot reorder: a ring starts at its first device."""
        if collective.groups.size == 2:
            return names_follow_ids(collective.mesh)
        return super().slots_follow_ids(collective)

    def single(self, x: ir.Value, collective: Collective) -> ir.Value:
        """A kernel that works along dimension 0 gets the one tiled dimension there by transposing."""
        tiling = collective.split + collective.concat
        uses_kernel = collective.kind == "all_gather" or (collective.kind == "reduce_scatter" and self.nccl)
        if not uses_kernel or len(tiling) != 1 or self.takes(x, collective) or not self.in_slot_order(collective):
            return super().single(x, collective)
        [(dim, _)], order = tiling, list(range(x.type.rank))
        order[0], order[dim] = dim, 0
        return self.ops.transpose(super().single(self.ops.transpose(x, order), on_rows(collective)), order)
