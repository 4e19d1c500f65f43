"""The program that the partitioned one is compared with."""

from __future__ import annotations

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.walk import ops_named
from dtensor_passes.spmd.read.unshard import as_dict, unshard


def make_reference(module: ir.Module, keep_shardings: bool = False) -> None:
    """Rewrites an annotated module for XLA to run on one device, or with `keep_shardings` to partition itself."""
    with module.context, module.operation.location:
        _drop_aliases(module)
        if not keep_shardings:
            unshard(module.operation)
            _keep_slices_apart(module)


def _drop_aliases(module: ir.Module) -> None:
    """XLA refuses to alias an argument with a result that is sharded differently; we only drop the alias."""
    for function in ops_named(module, ("func.func",)):
        if listed := function.attributes.get("arg_attrs"):
            kept = ({name: a for name, a in as_dict(one).items() if name != "tf.aliasing_output"} for one in listed)
            function.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(one) for one in kept])


def _keep_slices_apart(module: ir.Module) -> None:
    """XLA merges a dynamic slice with the one before it, and then clamps offsets past the end wrongly."""
    for op in ops_named(module, ("stablehlo.dynamic_slice", "stablehlo.gather")):
        x, ip = op.operands[0], ir.InsertionPoint(op)
        op.operands[0] = ir.Operation.create("stablehlo.optimization_barrier", [x.type], [x], ip=ip).result
