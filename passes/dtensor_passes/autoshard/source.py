"""Makes the module that is planned, which has only the annotations that bind."""

from __future__ import annotations

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.edit import as_dict
from dtensor_dialect.errors import op_error
from dtensor_dialect.quoting import quote
from dtensor_dialect.sdy_sharding import SdyMesh
from dtensor_dialect.walk import all_ops

from ..spmd.read.annotations import HLO, PLAN, SDY
from ..spmd.read.planned_modules import detach_plan
from ..spmd.read.prepare import is_entry
from ..spmd.read.unshard import is_constraint, strip_annotations
from .shardy_form import respell


def unplanned(module: ir.Operation) -> ir.Operation:
    """The module, or the program that it was before an earlier plan was written into it."""
    return detach_plan(module)[0] if PLAN in module.attributes else module


def kept_source(module: ir.Operation, keep: str, stated: int, devices: int) -> ir.Operation:
    """A copy with the annotations that bind. `stated` is the number of devices that they are for."""
    copy = module.clone(ip=False).operation
    by_hlo = any(_is_annotated(op, HLO) for op in all_ops(copy))
    _drop_annotations(copy, keep)
    ops = all_ops(copy)
    kept = annotated_ops(copy)
    if kept and stated not in (1, devices):
        advice = "plan for as many" if keep == "none" else "plan for as many, or use keep=none"
        raise op_error(kept[0], f"is annotated for {stated} devices, but the mesh has {devices}; {advice}")
    binds_boundary = by_hlo and keep != "none" and not any(op.name.startswith("sdy.") for op in ops)
    for op in ops:
        if op.name == "sdy.sharding_group" or (op.name == "sdy.mesh" and not kept):
            op.erase()
        elif binds_boundary and is_entry(op):
            _state_replication(op)
    return copy


def annotated_ops(module: ir.Operation) -> list[ir.Operation]:
    names = HLO, SDY, "sharding", "in_shardings"
    return [op for op in all_ops(module) if op.name != "sdy.mesh" and _is_annotated(op, *names)]


def _state_replication(function: ir.Operation) -> None:
    """In XLA's own input, an argument or a result without an annotation is replicated."""
    signature, replicated = function.attributes["function_type"].value, {HLO: ir.StringAttr.get("{replicated}")}
    for key, types in (("arg_attrs", signature.inputs), ("res_attrs", signature.results)):
        written = [as_dict(one) for one in function.attributes.get(key) or ()] or [{}] * len(types)
        listed = [replicated | one if isinstance(t, ir.RankedTensorType) else one for one, t in zip(written, types)]
        function.attributes[key] = ir.ArrayAttr.get([*map(ir.DictAttr.get, listed)])


def on_mesh(source: ir.Operation, mesh: SdyMesh) -> ir.Operation:
    """A copy that declares the mesh and has Shardy's form, unless only XLA's can say what binds."""
    copy = source.clone(ip=False).operation
    is_shardy = any(op.name.startswith("sdy.") for op in all_ops(copy))
    symbol = declare_mesh(copy, mesh)
    try:
        if not is_shardy:
            respell(copy, mesh, symbol)
    except ValueError:
        return source
    return copy


def declare_mesh(module: ir.Operation, mesh: SdyMesh) -> str:
    """The symbol of the module's `sdy.mesh` that equals `mesh`, which is added if there is none."""
    block = module.regions[0].blocks[0]
    for op in (view.operation for view in block):
        if op.name == "sdy.mesh" and SdyMesh.of(op.attributes["mesh"]) == mesh:
            return str(op.attributes["sym_name"].value)
    axes = ", ".join(f"{quote(name)}={size}" for name, size in zip(mesh.mesh.names, mesh.mesh.sizes))
    op, symbols = ir.Operation.parse(f"sdy.mesh @mesh = <[{axes}]>"), ir.SymbolTable(module)
    ir.InsertionPoint.at_block_begin(block).insert(op)
    return str(symbols.insert(op).value)


def _is_annotated(op: ir.Operation, *names: str) -> bool:
    return any(name in place for place in (op.attributes, *_signature(op)) for name in names)


def _signature(op: ir.Operation) -> list[ir.DictAttr]:
    keys = ("arg_attrs", "res_attrs") if op.name == "func.func" else ()
    return [one for key in keys for one in op.attributes.get(key) or ()]


def _drop_annotations(module: ir.Operation, keep: str) -> None:
    for op in all_ops(module)[:-1] if keep != "all" else ():
        if _gives_meaning(op) or (keep == "boundary" and op.name == "func.func" and is_entry(op)):
            continue
        if is_constraint(op):
            _bypass(op)
        else:
            strip_annotations(op)


def _gives_meaning(op: ir.Operation) -> bool:
    """Whether the annotation says what the program computes: what a manual region sees, or where effects happen."""
    if HLO not in op.attributes:
        return any(HLO in one and "manual" in str(one[HLO]) for one in _signature(op))
    users = [use.owner.operation for result in op.results for use in result.uses]
    targets = [str(one.attributes.get("call_target_name")) for one in (op, *users)]
    text, acts = (
        str(op.attributes[HLO]),
        op.name.endswith(("feed", "send", "recv")) or "has_side_effect" in op.attributes,
    )
    return acts or "manual" in text or "ShardToFull" in targets[0] or any("FullToShard" in name for name in targets)


def _bypass(constraint: ir.Operation) -> None:
    constraint.result.replace_all_uses_with(constraint.operands[0])
    constraint.erase()
