"""Restores Shardy's ops and attributes in a program that has been through HLO, which has no place for them.

XLA keeps each Shardy op as a custom call. It keeps a sharding as text: in a frontend attribute, or with named axes in
`mhlo.sharding`.

    %0 = stablehlo.custom_call @Sharding(%a) {mhlo.sharding = "{mesh['x'=2], [{'x'}, {?}]}"}

becomes

    %0 = sdy.sharding_constraint %a <@mesh, [{"x"}, {?}]>
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

from . import named_axes
from ._jaxlib import ir, native_error, sdy
from .errors import op_error
from .nesting import check_nesting
from .quoting import excerpt, quote
from .signature import edited_signature, signature_types
from .walk import all_ops, is_unused, ops_named

_HLO, _SDY, _FRONTEND = "mhlo.sharding", "sdy.sharding", "mhlo.frontend_attributes"
_PREFIX = "xla.sdy."
_EXAMPLE = "{mesh['x'=2], [{'x'}, {}]}"
_TO_LOCAL, _TO_GLOBAL = "xla.sdy.GlobalToLocalShape", "xla.sdy.LocalToGlobalShape"
_LEAF = re.compile(rf"{named_axes.SHARDING.pattern}|\{{(?P<unnamed>[^{{}}]++)\}}")
# XLA copies an op's frontend attributes to the ops that it expands into, so a sharding there counts only on these.
_KEEP_SHARDING = {f"stablehlo.{name}" for name in ("custom_call", "send", "recv", "after_all")}
_IS_VALID: dict[str, Callable[[ir.Attribute], bool]] = {
    "meshes": lambda attr: isinstance(attr, ir.DictAttr),
    "sharding": lambda attr: all(map(sdy.TensorShardingAttr.isinstance, _each(attr))),
    "sharding_rule": sdy.OpShardingRuleAttr.isinstance,
    "manual_axes": sdy.ManualAxesAttr.isinstance,
    **dict.fromkeys(("sharding_group_id", "allowed_direction"), lambda attr: isinstance(attr, ir.IntegerAttr)),
    **dict.fromkeys(
        ("in_shardings", "out_shardings", "tuple_args_shardings", "tuple_results_shardings"),
        sdy.TensorShardingPerValueAttr.isinstance,
    ),
}
"""The frontend attributes that are read, less their prefix, each with a test of what it holds."""

Attributes = dict[str, ir.Attribute]


def restore_shardy(module: ir.Module) -> None:
    with module.context, module.operation.location:
        _Restorer(module).run()
    try:
        module.operation.verify()
    except ir.MLIRError as error:
        raise native_error(error, module.operation.location) from None


class _Restorer:
    def __init__(self, module: ir.Module) -> None:
        self.module = module
        self.symbols = ir.SymbolTable(module.operation)
        self.meshes: dict[ir.Attribute, str] = {}

    def run(self) -> None:
        op = self.module.operation
        try:
            of_module = _take_kept(op.attributes)
            for op in [view.operation for view in self.module.body if view.operation.name == "sdy.mesh"]:
                self.meshes[op.attributes["mesh"]] = op.attributes["sym_name"].value
            op = self.module.operation
            for named in of_module.get("meshes", ()):
                if named.name not in self.symbols:
                    self._add_mesh(named.attr, named.name)
            for op in [view.operation for view in self.module.body if view.operation.name == "func.func"]:
                self._signature(op, "arg_attrs", of_module.get("tuple_args_shardings"))
                self._signature(op, "res_attrs", of_module.get("tuple_results_shardings"))
            for op in ops_named(self.module, {"stablehlo.tuple"})[::-1]:
                if is_unused(op.result):  # XLA's import leaves some behind calls.
                    op.erase()
            for op in ops_named(self.module, {"stablehlo.custom_call"}):
                _untuple(op)
            for op in all_ops(self.module)[:-1]:
                if _FRONTEND in op.attributes or _HLO in op.attributes:
                    self._op(op)
            for op in ops_named(self.module, {"func.call"}):
                _manual_computation(op)
            for op in ops_named(self.module, {"stablehlo.custom_call"}):
                if (target := str(_target(op))).startswith(_PREFIX):
                    raise ValueError(f"@{target} lacks the attributes or the neighbours that XLA gives it")
        except ValueError as error:
            raise op_error(op, str(error)) from None
        _rename_bodies(self.module)

    def _add_mesh(self, mesh: ir.Attribute, name: str) -> None:
        if not sdy.MeshAttr.isinstance(mesh):
            raise ValueError(f"has the mesh {excerpt(str(mesh))}; expected a #sdy.mesh")
        ip = ir.InsertionPoint.at_block_begin(self.module.body)
        op = ir.Operation.create("sdy.mesh", attributes={"sym_name": ir.StringAttr.get(name), "mesh": mesh}, ip=ip)
        self.meshes[mesh] = self.symbols.insert(op).value

    def _signature(self, function: ir.Operation, key: str, of_tuple: ir.Attribute | None) -> None:
        """`of_tuple` has the shardings of the entry's arguments or results, if HLO passes those as one tuple."""
        is_result, is_main = key == "res_attrs", function.attributes["sym_name"].value == "main"
        with edited_signature(function, key) as listed:
            for attributes, type_ in zip(listed, signature_types(function, key)):
                if shardings := _each(_take_kept(attributes).get("sharding")):
                    _annotate(attributes, shardings[0])
                elif named_axes.is_named(text := _hlo_text(attributes)):
                    shardings, manual_axes = self._named(text, [type_])
                    del attributes[_HLO]
                    if is_main or not (is_result or manual_axes):  # The op that is returned has the same sharding.
                        _annotate(attributes, shardings[0])
                elif text == "{unknown}" or (is_result and text == "{replicated}"):  # which fills a tuple's gaps
                    del attributes[_HLO]
            for attributes, sharding in zip(listed, _each(of_tuple) if is_main else ()):
                _annotate(attributes, sharding)

    def _named(self, text: str, types: Sequence[ir.Type]) -> tuple[list[ir.Attribute], ir.Attribute | None]:
        """Shardy's sharding for each of the types, from XLA's text with named axes, and the axes that are manual."""
        leaves = list(_LEAF.finditer(text))
        leaves *= len(types) if len(leaves) == 1 and types else 1
        if types and len(leaves) != len(types):
            raise ValueError(f"has {len(leaves)} shardings for {len(types)} values")
        ranks = [getattr(type_, "rank", 0) for type_ in types] or [0] * len(leaves)
        read = [None if leaf["unnamed"] else named_axes.read_sharding(leaf, rank) for leaf, rank in zip(leaves, ranks)]
        first = next(filter(None, read), None)
        found = []
        for leaf, rank, sharding in zip(leaves, ranks, read):
            if sharding is None:
                if first is None or leaf["unnamed"] not in ("replicated", "unknown"):
                    raise ValueError(f"cannot read sharding {excerpt(text)}; expected a form such as {_EXAMPLE}")
                dim = "{?}" if leaf["unnamed"] == "unknown" else "{}"
                sharding = named_axes.ShardySpelling(first.mesh, f"[{', '.join([dim] * rank)}]")
            if (mesh := _parse(f"#sdy.mesh{sharding.mesh}")) not in self.meshes:
                self._add_mesh(mesh, "mesh")
            found.append(_parse(f"#sdy.sharding<@{quote(self.meshes[mesh])}, {sharding.text}>"))
        manual_axes = next((one.manual_axes for one in read if one and one.manual_axes), None)
        return found, _parse(f"#sdy<manual_axes{manual_axes}>") if manual_axes else None

    def _op(self, op: ir.Operation) -> None:
        """Restores the op's attributes, and then the op. A manual computation's parts keep theirs for later."""
        attributes, target = op.attributes, _target(op)
        kept = _take_kept(attributes)
        shardings = _each(kept.pop("sharding", None)) if op.name in _KEEP_SHARDING else []
        if not shardings and named_axes.is_named(text := _hlo_text(attributes)):
            shardings, manual_axes = self._named(text, list(op.results.types))
            if manual_axes is not None:
                kept["manual_axes"] = manual_axes
        if shardings:
            _annotate(attributes, sdy.TensorShardingPerValueAttr.get(shardings))
        if "sharding_rule" in kept and target:
            attributes["sdy.sharding_rule"] = kept["sharding_rule"]
        if op.name == "func.call" or target in (_TO_LOCAL, _TO_GLOBAL):
            for name in ("in_shardings", "out_shardings", "manual_axes"):
                if name in kept:
                    attributes[_PREFIX + name] = kept[name]
        elif op.name == "mhlo.copy" and "manual_axes" in kept:
            _replace(op, [op.operands[0]])
        elif target == "xla.sdy.FuncResultSharding" and shardings:
            _result_sharding(op, shardings[0])
        elif (target == "Sharding" or op.name == "mhlo.copy") and shardings:
            _replace_with(op, "sdy.sharding_constraint", "sharding", shardings[0])
        elif target == "xla.sdy.PropagationBarrier":
            _replace_with(op, "sdy.propagation_barrier", "allowed_direction", kept.get("allowed_direction"))
        elif target == "xla.sdy.ShardingGroup":
            _replace_with(op, "sdy.sharding_group", "group_id", kept.get("sharding_group_id"))


def _target(op: Any) -> str | None:
    """The name of a custom call. `op` may be the owner of any value."""
    if isinstance(op, ir.Block) or op.operation.name != "stablehlo.custom_call":
        return None
    return str(op.attributes["call_target_name"].value)


def _hlo_text(attributes: Any) -> str:
    attr = attributes.get(_HLO)
    return str(attr.value) if isinstance(attr, ir.StringAttr) else ""


def _parse(text: str) -> ir.Attribute:
    check_nesting(text, getattr(ir.Context.current, "source_name", "-"))
    try:
        return ir.Attribute.parse(text)
    except ir.MLIRError as error:
        raise ValueError(f"cannot read {excerpt(text)}: {native_error(error).message}") from None


def _take_kept(attributes: Any) -> Attributes:
    """Removes what XLA has kept for Shardy among the frontend attributes, and gives it by its name in `_IS_VALID`."""
    if not isinstance(frontend := attributes.get(_FRONTEND), ir.DictAttr):
        return {}
    kept, others = {}, {}
    for named in frontend:
        name, text = named.name.removeprefix(_PREFIX), named.attr
        if name == named.name:
            others[name] = text
        elif name in _IS_VALID:
            kept[name] = attr = _parse(text.value) if isinstance(text, ir.StringAttr) else text
            if not _IS_VALID[name](attr):
                raise ValueError(f"has {named.name} = {excerpt(str(attr))}, which is not what Shardy writes there")
    del attributes[_FRONTEND]
    if others:
        attributes[_FRONTEND] = ir.DictAttr.get(others)
    return kept


def _each(shardings: ir.Attribute | None) -> list[ir.Attribute]:
    if shardings is not None and sdy.TensorShardingPerValueAttr.isinstance(shardings):
        return list(sdy.TensorShardingPerValueAttr(shardings).shardings)
    return [] if shardings is None else [shardings]


def _annotate(attributes: Any, sharding: ir.Attribute) -> None:
    """Shardy's sharding takes the place of XLA's, which says less."""
    attributes[_SDY] = sharding
    if _HLO in attributes:
        del attributes[_HLO]


def _replace(op: ir.Operation, values: Sequence[ir.Value]) -> None:
    for result, value in zip(op.results, values):
        result.replace_all_uses_with(value)
    op.erase()


def _replace_with(op: ir.Operation, name: str, key: str, attr: ir.Attribute | None) -> None:
    """Replaces a custom call with the Shardy op that has one operand and the attribute `key`."""
    results = 0 if name == "sdy.sharding_group" else 1
    if attr is None or len(op.operands) != 1 or len(op.results) != results:
        raise ValueError(f"stands for {name}, which has one operand, {results} results and the attribute '{key}'")
    types, ip = list(op.results.types), ir.InsertionPoint(op)
    _replace(op, ir.Operation.create(name, types, list(op.operands), {key: attr}, loc=op.location, ip=ip).results)


def _result_sharding(op: ir.Operation, sharding: ir.Attribute) -> None:
    returns = [use for result in op.results for use in result.uses if use.owner.operation.name == "func.return"]
    if not returns or len(op.operands) != 1:
        _replace_with(op, "sdy.sharding_constraint", "sharding", sharding)
        return
    with edited_signature(returns[0].owner.operation.parent, "res_attrs") as listed:
        for use in returns:
            _annotate(listed[use.operand_number], sharding)
    _replace(op, [op.operands[0]])


def _untuple(call: ir.Operation) -> None:
    """Gives a custom call the several results, or none, that HLO has packed into a tuple. Shardy knows no tuples."""
    if len(call.results) != 1 or not isinstance(packed := call.result.type, ir.TupleType) or packed.num_types == 1:
        return
    types = [packed.get_type(i) for i in range(packed.num_types)]
    users = [use.owner.operation for use in call.result.uses]
    if any(isinstance(t, ir.TupleType) for t in types) or any(u.name != "stablehlo.get_tuple_element" for u in users):
        return
    attributes = {name: call.attributes[name] for name in call.attributes if name != "xla_shape"}
    ip = ir.InsertionPoint(call)
    unpacked = ir.Operation.create(call.name, types, list(call.operands), attributes, loc=call.location, ip=ip)
    for user in users:
        _replace(user, [unpacked.results[user.attributes["index"].value]])
    call.erase()


def _manual_computation(call: ir.Operation) -> None:
    """Puts a call that XLA has set between `GlobalToLocalShape` and `LocalToGlobalShape` into a manual computation."""
    users = [use.owner.operation for result in call.results for use in result.uses]
    entering = next((x.owner.operation for x in call.operands if _target(x.owner) == _TO_LOCAL), None)
    leaving = next((user for user in users if _target(user) == _TO_GLOBAL), None)
    parts = [part for part in (entering, call, leaving) if part is not None]
    kept = {}
    for part in parts:
        for name in [name for name in part.attributes if name.startswith(_PREFIX)]:
            kept[name.removeprefix(_PREFIX)] = part.attributes[name]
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
        in_shardings = _each(entering.attributes.get(_SDY))
        for i, constraint in enumerate(constraints[: len(in_shardings)]):
            if constraint:
                operands[i], in_shardings[i] = constraint.operands[0], constraint.attributes["sharding"]
    else:
        in_shardings = _each(kept.get("in_shardings"))
    out_shardings = _each(kept.get("out_shardings", leaving and leaving.attributes.get(_SDY)))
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
    for outside, inside in zip(local_operands, block.arguments):
        outside.replace_all_uses_with(inside)
    block.append(call)
    if _SDY in call.attributes:
        del call.attributes[_SDY]
    ir.Operation.create("sdy.return", [], local_results, loc=call.location, ip=ir.InsertionPoint(block))
    _copy_constants_into(block)
    if leaving:
        _replace(leaving, manual.results)
    if entering:
        entering.erase()
    for constraint in dict.fromkeys(filter(None, constraints)):
        if is_unused(constraint.result):
            constraint.erase()


def _rename_bodies(module: ir.Module) -> None:
    """XLA knows the body of a manual computation by its name, and would look for the custom calls around it."""
    for op in ops_named(module, {"func.func", "func.call"}):
        key, kind = ("callee", ir.FlatSymbolRefAttr) if op.name == "func.call" else ("sym_name", ir.StringAttr)
        if (name := op.attributes[key].value).startswith(_PREFIX):
            op.attributes[key] = kind.get(name.replace(_PREFIX, "xla_sdy_"))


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
