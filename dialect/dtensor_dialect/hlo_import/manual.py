"""Restores `sdy.manual_computation` from the call, between two custom calls, that stands for it in HLO.

%local = custom_call @xla.sdy.GlobalToLocalShape(%a)
%b = call @xla.sdy.manual_computation_body(%local)        ->   %c = sdy.manual_computation(%a) { call @body }
%c = custom_call @xla.sdy.LocalToGlobalShape(%b)
"""

from __future__ import annotations

from typing import Any

from dtensor_dialect._jaxlib import ir, sdy
from dtensor_dialect.edit import replace_op, replace_uses
from dtensor_dialect.sdy_sharding import per_value
from dtensor_dialect.walk import is_unused, ops_named

PREFIX = "xla.sdy."
TO_LOCAL, TO_GLOBAL = "xla.sdy.GlobalToLocalShape", "xla.sdy.LocalToGlobalShape"
_SDY = "sdy.sharding"


def call_target(op: Any) -> str | None:
    """The name of a custom call. `op` may be the owner of any value."""
    if isinstance(op, ir.Block) or op.operation.name != "stablehlo.custom_call":
        return None
    return str(op.attributes["call_target_name"].value)


def restore_manual_computation(call: ir.Operation) -> None:
    """Puts a call that XLA has set between `GlobalToLocalShape` and `LocalToGlobalShape` into a manual computation."""
    users = [use.owner.operation for result in call.results for use in result.uses]
    entering = next((x.owner.operation for x in call.operands if call_target(x.owner) == TO_LOCAL), None)
    leaving = next((user for user in users if call_target(user) == TO_GLOBAL), None)
    parts = [part for part in (entering, call, leaving) if part is not None]
    kept = {}
    for part in parts:
        for name in [name for name in part.attributes if name.startswith(PREFIX)]:
            kept[name.removeprefix(PREFIX)] = part.attributes[name]
            del part.attributes[name]
    if len(parts) == 1:
        return
    operands, local_operands = (list(entering.operands), list(entering.results)) if entering else ([], [])
    local_results, results = (list(leaving.operands), list(leaving.results)) if leaving else ([], [])
    if any(user != leaving for user in users) or any(use.owner != call for x in local_operands for use in x.uses):
        raise ValueError("is the body of a manual computation, but other ops use its local values")
    constraints = []
    if entering and "in_shardings" not in kept:  # With named axes, a constraint before the border states each.
        constraints = [x.owner.operation if _is_constrained(x) else None for x in operands]
        in_shardings = per_value(entering.attributes.get(_SDY))
        for i, constraint in enumerate(constraints[: len(in_shardings)]):
            if constraint:
                operands[i], in_shardings[i] = constraint.operands[0], constraint.attributes["sharding"]
    else:
        in_shardings = per_value(kept.get("in_shardings"))
    out_shardings = per_value(kept.get("out_shardings", leaving and leaving.attributes.get(_SDY)))
    if any(_is_on_one_device(sharding, call) for sharding in in_shardings + out_shardings):
        raise ValueError("is the body of a manual computation on a mesh of one device")  # Shardy's verifier crashes.
    attributes = {
        "in_shardings": sdy.TensorShardingPerValueAttr.get(in_shardings),
        "out_shardings": sdy.TensorShardingPerValueAttr.get(out_shardings),
        "manual_axes": kept.get("manual_axes", sdy.ManualAxesAttr.get([])),
    }
    types, ip = [x.type for x in results], ir.InsertionPoint(call)
    manual = ir.Operation.create("sdy.manual_computation", types, operands, attributes, None, 1, call.location, ip)
    block = ir.Block.create_at_start(manual.regions[0], [x.type for x in local_operands])
    replace_uses(local_operands, block.arguments)
    block.append(call)
    if _SDY in call.attributes:
        del call.attributes[_SDY]
    ir.Operation.create("sdy.return", [], local_results, loc=call.location, ip=ir.InsertionPoint(block))
    _copy_constants_into(block)
    if leaving:
        replace_op(leaving, manual.results)
    if entering:
        entering.erase()
    for constraint in dict.fromkeys(filter(None, constraints)):
        if is_unused(constraint.result):
            constraint.erase()


def rename_bodies(module: ir.Module) -> None:
    """XLA knows the body of a manual computation by its name, and would look for the custom calls around it."""
    for op in ops_named(module, {"func.func", "func.call"}):
        key, kind = ("callee", ir.FlatSymbolRefAttr) if op.name == "func.call" else ("sym_name", ir.StringAttr)
        if (name := op.attributes[key].value).startswith(PREFIX):
            op.attributes[key] = kind.get(name.replace(PREFIX, "xla_sdy_"))


def _is_constrained(value: ir.Value) -> bool:
    return not isinstance(value.owner, ir.Block) and value.owner.operation.name == "sdy.sharding_constraint"


def _is_on_one_device(sharding: ir.Attribute, op: ir.Operation) -> bool:
    mesh = sdy.TensorShardingAttr(sharding).mesh_or_ref
    if isinstance(mesh, ir.FlatSymbolRefAttr):
        while op.parent is not None:
            op = op.parent
        symbols = ir.SymbolTable(op)
        mesh = symbols[mesh.value].attributes.get("mesh") if mesh.value in symbols else None
    return mesh is not None and not sdy.MeshAttr(mesh).axes and bool(sdy.MeshAttr(mesh).device_ids)


def _copy_constants_into(block: ir.Block) -> None:
    """XLA replaces a tensor without elements by a constant, which a manual computation cannot see from inside."""
    for op in [view.operation for view in block]:
        for i, x in enumerate(op.operands):
            if not isinstance(x.owner, ir.Block) and x.owner.operation.name == "stablehlo.constant":
                op.operands[i] = x.owner.operation.clone(ir.InsertionPoint(op)).result
