"""Makes the working copy of a module: checked, simplified, and propagated by Shardy if it is Shardy input."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from dtensor_dialect._jaxlib import ir, native_pipeline, run_native
from dtensor_dialect.errors import op_error
from dtensor_dialect.replica_groups import GROUPED, tabulate_replica_groups
from dtensor_dialect.sharding import Shape
from dtensor_dialect.walk import all_ops

from ...planners.factors import Factors, FactorTable, factors_text
from ..rules import has_rule
from .annotations import HLO, SDY, WRITTEN, Annotations
from .call_limits import check_calls
from .decompose import DECOMPOSED, decompose
from .shardy_rules import attach_registered_rule
from .unshard import as_dict

BROADCAST = "broadcast_dimensions"


@dataclass(frozen=True)
class Prepared:
    module: ir.Operation
    annotations: Annotations
    by_shardy: bool


def prepare(original: ir.Module, devices: int | None, propagate: bool = True) -> Prepared:
    module = original.operation.clone(ip=False)
    texts: dict[str, ir.Operation] = {}
    custom_calls: list[ir.Operation] = []
    kept_chlo: list[ir.Operation] = []
    broadcasts: list[ir.Operation] = []
    by_shardy = needs_legalizing = False
    check_calls(ops := all_ops(module))
    for op in ops:
        name, attributes = op.name, op.attributes
        if name in DECOMPOSED:
            op = decompose(op, module)
            attributes = op.attributes
        if (text := attributes.get(HLO)) is not None:
            texts[_text(op, text)] = op
        if SDY in attributes or name == "sdy.reshard":
            attributes[WRITTEN] = ir.UnitAttr.get()
            by_shardy = True
        if "xla_shape" in attributes:
            del attributes["xla_shape"]
        if name == "stablehlo.custom_call":
            custom_calls.append(op)
        elif name == "stablehlo.broadcast_in_dim" and SDY not in attributes and HLO not in attributes:
            broadcasts.append(op)
        elif name in GROUPED:
            tabulate_replica_groups(op, module)
        if name.startswith("stablehlo."):
            continue
        if name == "func.func":
            by_shardy |= _scan_signature(op, texts)
        elif name.startswith("dtensor."):
            raise op_error(op, "belongs in a per-device program; this module is partitioned already")
        by_shardy |= name.startswith("sdy.")
        needs_legalizing |= name.startswith("chlo.") and not has_rule(name)
        if name.startswith("chlo.") and has_rule(name):
            kept_chlo.append(op)
    for op in custom_calls if by_shardy else ():
        attach_registered_rule(op)
    for op in kept_chlo if by_shardy else ():
        _attach_chlo_rule(op)
    for op in broadcasts if by_shardy and propagate else ():
        _disguise_as_reshape(op)
    if needs_legalizing:
        run_native(module, "func.func(chlo-legalize-to-stablehlo,shape-legalize-to-stablehlo),canonicalize")
    if by_shardy:
        run_native(module, "sdy-lift-inlined-meshes", verify=False)
    # Lifting names the inline meshes, but also drops duplicates to which the marks still refer.
    symbols = (view.operation for source in (original.operation, module) for view in source.regions[0].blocks[0])
    annotations = Annotations(module, [op for op in symbols if op.name == "sdy.mesh"], texts, devices)
    if by_shardy and propagate:
        run_native(module, _shardy_propagation(module.context), verify=False)
    return Prepared(module, annotations, by_shardy)


def _disguise_as_reshape(op: ir.Operation) -> None:
    """Shardy propagates through broadcasts last, and so too late through one that only adds dimensions of size 1.

    Inside XLA it sees a reshape there. This one keeps the broadcast's attribute, and is read as the broadcast.
    """
    if not len(dims := op.attributes[BROADCAST]):
        return
    x, y = op.operands[0], op.results[0]
    if math.prod(x.type.shape) == math.prod(y.type.shape) and x.type.has_static_shape and [*dims] == sorted(dims):
        ip = ir.InsertionPoint(op)
        reshape = ir.Operation.create("stablehlo.reshape", [y.type], [x], {BROADCAST: dims}, loc=op.location, ip=ip)
        y.replace_all_uses_with(reshape.results[0])
        op.erase()


def is_disguised_broadcast(reshape: ir.Operation, old: Shape, new: Shape) -> bool:
    """The shapes are compared because folding may have given the reshape another operand since."""
    if not isinstance(dims := reshape.attributes.get(BROADCAST), ir.DenseI64ArrayAttr):
        return False
    kept = set(dims)
    return old == tuple(n for d, n in enumerate(new) if d in kept)


def _attach_chlo_rule(op: ir.Operation) -> None:
    """Shardy has no rules for CHLO. Those ops that are kept are elementwise, but for the last dimension of `top_k`."""
    types = [x.type for x in (*op.operands, *op.results)]
    if all(isinstance(type_, ir.RankedTensorType) and type_.has_static_shape for type_ in types):
        shapes = [tuple(type_.shape) for type_ in types]
        table = FactorTable(*shapes)
        for d, size in enumerate(shapes[0][:-1] if op.name == "chlo.top_k" else shapes[0]):
            table.add(size, *((t, d) for t in range(len(shapes))))
        text = factors_text(Factors(*table.split(len(op.operands))), shapes)
        op.attributes["sdy.sharding_rule"] = ir.Attribute.parse(f"#sdy.op_sharding_rule<{text}>")


def _text(op: ir.Operation, attr: ir.Attribute) -> str:
    if not isinstance(attr, ir.StringAttr):
        raise op_error(op, f'has {HLO} = {attr}; expected a string such as "{{replicated}}"')
    return str(attr.value)


def _scan_signature(function: ir.Operation, texts: dict[str, ir.Operation]) -> bool:
    """Collects and marks the annotations on arguments and results. Returns whether any is Shardy's."""
    found = False
    for key in ("arg_attrs", "res_attrs"):
        marked = []
        for attributes in function.attributes.get(key) or ():
            if "dtensor.sharding" in attributes:
                raise op_error(function, "has per-device shapes; this module is partitioned already")
            if HLO in attributes:
                texts[_text(function, attributes[HLO])] = function
            if SDY in attributes:
                found = True
                attributes = ir.DictAttr.get({**as_dict(attributes), WRITTEN: attributes[SDY]})
            marked.append(attributes)
        if found and marked:
            function.attributes[key] = ir.ArrayAttr.get(marked)
    return found


def _shardy_propagation(context: ir.Context) -> str:
    """Shardy's pipeline up to where its export begins, which would drop uneven shardings and insert reshards."""
    whole = str(native_pipeline("sdy-propagation-pipeline", context))
    first_half = re.sub(r",sdy-save-module\b", "", whole.partition(",func.func(sdy-sharding-constraint-to-reshard")[0])
    return f"{first_half},func.func(sdy-drop-sharding-rules))"
