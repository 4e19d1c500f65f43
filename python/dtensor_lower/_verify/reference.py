"""The program that the partitioned one is compared with: the one that the user wrote, never a rewritten form."""

from __future__ import annotations

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.edit import SIGNATURE, edited_signature
from dtensor_dialect.errors import describe_location
from dtensor_dialect.walk import all_ops, ops_named
from dtensor_passes.planners.timetable import marks_among
from dtensor_passes.spmd.read.annotations import HLO
from dtensor_passes.spmd.read.unshard import unshard


def why_no_reference(module: ir.Module) -> str | None:
    """Why the program that the user wrote cannot be had from this module, if that is so."""
    for op in ops_named(module, ("sdy.manual_computation",)):
        if marks_among(op.attributes):  # In a stored module, `--auto-shard` may have put stages in the loop's place.
            return (
                f"{describe_location(op.location) or '?'}: a pipeline has replaced the loop that it would be compared "
                "with; run --auto-shard on the original program again, and verify that result"
            )
    return None


def has_manual_regions(module: ir.Module) -> bool:
    """Whether the user's program has values that differ between devices, as in a `shard_map`."""
    for op in all_ops(module):
        signature = [one for key in SIGNATURE for one in op.attributes.get(key) or ()]
        if op.name == "sdy.manual_computation" or any(_is_manual(one) for one in (op.attributes, *signature)):
            return True
    return False


def _is_manual(attributes: ir.DictAttr) -> bool:
    return HLO in attributes and "manual" in str(attributes[HLO])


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
        with edited_signature(function, "arg_attrs") as listed:
            for attributes in listed:
                attributes.pop("tf.aliasing_output", None)


def _keep_slices_apart(module: ir.Module) -> None:
    """XLA merges a dynamic slice with the one before it, and then clamps offsets past the end wrongly."""
    for op in ops_named(module, ("stablehlo.dynamic_slice", "stablehlo.gather")):
        x, ip = op.operands[0], ir.InsertionPoint(op)
        op.operands[0] = ir.Operation.create("stablehlo.optimization_barrier", [x.type], [x], ip=ip).result
