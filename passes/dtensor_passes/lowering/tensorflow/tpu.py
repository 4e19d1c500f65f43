"""TensorFlow on TPU. A device's replica number is its position in the mesh, so groups pass through unchanged."""

from __future__ import annotations

from dataclasses import replace

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.collective import Collective
from dtensor_passes.lowering.target import all_to_all_attributes
from dtensor_passes.lowering.tensorflow.target import TensorFlowTarget


class TpuTarget(TensorFlowTarget):
    reduce_kernel = "XlaAllReduce"

    def takes(self, x: ir.Value, collective: Collective) -> bool:
        if collective.kind == "all_gather":
            return self.fills(x)
        if collective.kind == "all_to_all":
            return len(collective.split) == 1
        return self.slices(x, collective)

    def _groups(self, collective: Collective) -> ir.Value:
        return self.ops.shared(collective.groups, lambda: self.ops.constant(collective.groups.table))

    def reduce(self, x: ir.Value, collective: Collective, reduce_op: str) -> ir.Value:
        attributes = {"reduce_op": ir.StringAttr.get(reduce_op), "mode": ir.StringAttr.get("CrossReplica")}
        return self.ops.typed("XlaAllReduce", x.type, [x, self._groups(collective)], attributes)

    def reduce_scatter(self, x: ir.Value, collective: Collective) -> ir.Value:
        def emit(x: ir.Value, collective: Collective, reduce_op: str) -> ir.Value:
            operands = [x, self._groups(collective), self.ops.constant(collective.split[0][0])]
            attributes = {"reduce_op": ir.StringAttr.get(reduce_op)}
            return self.ops.typed("XlaReduceScatter", self.result_type(x, collective), operands, attributes)

        if not self.has_carrier(x, collective, "XlaReduceScatter"):
            return super().reduce_scatter(x, collective)
        return self.reduction(x, collective, "XlaReduceScatter", emit)

    def gather(self, x: ir.Value, collective: Collective) -> ir.Value:
        """There is no gather kernel, but an all-to-all of one copy for each rank moves the same bytes."""
        copies = self.ops.take(x, self.ops.constant([0] * collective.groups.size))
        return self.all_to_all(copies, replace(collective, split=collective.concat))

    def all_to_all(self, x: ir.Value, collective: Collective) -> ir.Value:
        def emit(x: ir.Value) -> ir.Value:
            operands, attributes = [x, self._groups(collective)], all_to_all_attributes(collective)
            return self.ops.typed("AllToAll", self.result_type(x, collective), operands, attributes)

        return self.moved(x, "AllToAll", emit)

    def collective_permute(self, x: ir.Value, collective: Collective) -> ir.Value:
        def emit(x: ir.Value) -> ir.Value:
            if not collective.pairs:
                return self.ops.like("ZerosLike", x)
            return self.ops.like("CollectivePermute", x, self.ops.constant(collective.position_pairs()))

        return self.moved(x, "CollectivePermute", emit)
