"""Expands `dtensor.reshard` and `tf.Relayout` into collectives and local ops, planned for the target."""

from __future__ import annotations

from collections.abc import Callable

from dtensor_dialect import ops
from dtensor_dialect._jaxlib import ir
from dtensor_dialect.edit import replace_op
from dtensor_dialect.reader import reason_of
from dtensor_dialect.reshard import find_reshards

from ..analysis.calls import functions_around
from ..emit.local import LocalOps, dtype_of
from ..emit.reshard import emit_reshard
from ..emit.stablehlo import HloOps
from ..emit.tensorflow import TfOps
from ..planners.cost import model_for
from ..planners.reshard import plan_reshard
from .tensorflow.device_ids import add_device_ids, has_device_id
from .tensorflow.local_ops import TfLocalOps


def expand_reshards(
    module: ir.Module, backend: Callable[[ir.Operation, str | None], str], nccl: bool, gather: str | None
) -> None:
    """`backend` gives stablehlo, cpu, gpu or tpu for an op and its mesh's device type."""
    found = find_reshards(module)
    relayouts = functions_around(op for op, _ in found if op.name == "tf.Relayout")
    add_device_ids(module, [function for function in relayouts if has_device_id(function)])  # only marks them
    tf = TfOps()
    for op, move in found:
        name, x = backend(op, move.mesh.device_type), op.operands[0]
        model = model_for(name, nccl, gather)
        plan = plan_reshard(move.shape, move.source, move.target, dtype_of(x.type.element_type).itemsize, model)
        if not plan.transfers:  # It still runs on the mesh, which gives the device count and the id's argument.
            ops.device_id(move.mesh, loc=op.location, ip=ir.InsertionPoint(op))
        builder: LocalOps
        if name == "stablehlo":
            builder = HloOps(move.mesh, op.block, op.location)
            builder.ip = ir.InsertionPoint(op)
        else:
            builder = TfLocalOps(move.mesh, tf, op, name == "tpu")
        with op.location:
            replace_op(op, [emit_reshard(builder, x, plan, reason_of(op) or "reshard")])
