"""Writes a plan into the module as annotations.

Every result that is computed is annotated, unless it stays a pending sum. An operand is constrained
where the op needs it in another sharding than it is in.
"""

from __future__ import annotations

import functools

from dtensor_dialect import axes as ax
from dtensor_dialect import hlo_sharding, sdy_sharding
from dtensor_dialect._jaxlib import ir
from dtensor_dialect.quoting import quote
from dtensor_dialect.sdy_sharding import SdyMesh
from dtensor_dialect.sharding import Sharding
from dtensor_dialect.walk import all_ops, ancestors

from ..analysis.trips import yielded
from ..spmd.graph import COPY, Node, Value
from ..spmd.read.annotations import HLO, SDY, WRITTEN
from ..spmd.read.unshard import as_dict, is_constraint, strip_annotations, unannotated
from .decisions import Decisions
from .network import Labels
from .source import Source, bypass


class Writer:
    """Replaces the input's annotations if the mesh can spell them all. Otherwise adds to them, in their form."""

    def __init__(self, source: Source, mesh: SdyMesh, decisions: Decisions, labels: Labels) -> None:
        self._source, self._mesh, self._decisions, self._labels = source, mesh, decisions, labels
        self._module, self._symbol, self._shardy = source.prepared.module, "mesh", True
        self._pins: dict[ir.Value, tuple[Sharding | None, dict[tuple[object, str], ir.Operation]]] = {}
        self._spell = functools.cache(self._spelt)
        body, by_shardy = source.body, source.prepared.by_shardy
        values = [*body.arguments, *(value for node in body.walk() for value in node.results)]
        self._replaces = all(
            self._spelt(v.sharding) and (by_shardy or not v.sharding.manual) for v in values if v.bound
        ) and (by_shardy or not any(map(_needs_hlo_form, all_ops(self._module))))
        self._shardy = self._replaces or by_shardy

    def write(self) -> None:
        ops, function, body = all_ops(self._module), self._source.function.op, self._source.body
        old = [op for op in ops if is_constraint(op)] if self._replaces else []
        for op in ops:
            if self._replaces or op.name == "builtin.module":
                strip_annotations(op)
            elif WRITTEN in op.attributes:
                del op.attributes[WRITTEN]
            elif op.name == "func.func":
                _unmark(op)
        if self._shardy:
            self._declare_mesh(self._replaces and not any(op.name == "sdy.manual_computation" for op in ops))
        self._module.attributes["mhlo.num_partitions"] = ir.Attribute.parse(f"{self._mesh.mesh.size} : i32")
        for key, values in (("arg_attrs", body.arguments), ("res_attrs", body.results)):
            before = function.attributes.get(key) or [ir.DictAttr.get({})] * len(values)
            function.attributes[key] = ir.ArrayAttr.get([self._boundary(*pair) for pair in zip(values, before)])
        for node in body.walk():
            if node.name != COPY and node.name not in ("enter", "leave"):
                self._annotate(node)
                self._pin_operands(node)
            elif node.name == COPY and is_constraint(node.op) and (self._replaces or node.results[0].open):
                (operand,), (result,) = node.operands, node.results
                self._pin(node.op, 0, self._at(result) or result.sharding, self._at(operand), node)
        self._pin_other_users()
        for op in old:
            bypass(op)

    def _declare_mesh(self, alone: bool) -> None:
        meshes, block = self._source.prepared.annotations.meshes, self._module.regions[0].blocks[0]
        same = next((name for name, mesh in meshes.items() if mesh == self._mesh), None)
        for op in [view.operation for view in block] if alone else ():
            if op.name == "sdy.mesh" and op.attributes["sym_name"].value != same:
                op.erase()
        symbols = ir.SymbolTable(self._module)
        if same is None:
            axes = ", ".join(
                f"{quote(name)}={size}" for name, size in zip(self._mesh.mesh.names, self._mesh.mesh.sizes)
            )
            op = ir.Operation.parse(f"sdy.mesh @mesh = <[{axes}]>")
            ir.InsertionPoint.at_block_begin(block).insert(op)
            same = symbols.insert(op).value
        self._symbol = same

    def _at(self, value: Value) -> Sharding | None:
        placement = self._decisions.placed.get(value)
        return placement and placement.chosen(self._labels)

    def _spelt(self, sharding: Sharding) -> str | None:
        if not self._shardy:
            return None if sharding.manual else hlo_sharding.to_text(sharding)
        try:
            return sdy_sharding.to_text(sharding, self._mesh, self._symbol) if sharding.owner is None else None
        except ValueError:
            return None

    def _attribute(self, text: str) -> ir.Attribute:
        return ir.Attribute.parse(f"#sdy.sharding{text}") if self._shardy else ir.StringAttr.get(text)

    def _boundary(self, value: Value, attributes: ir.DictAttr) -> ir.DictAttr:
        text = self._spell(self._decisions.placed[value].chosen(self._labels))
        if not text or value.tensor.element is None:
            return attributes
        return ir.DictAttr.get(unannotated(attributes) | {SDY if self._shardy else HLO: self._attribute(text)})

    def _annotate(self, node: Node) -> None:
        op, results = node.op, node.results
        if op.results.types != [value.tensor.type for value in results] or SDY in op.attributes or HLO in op.attributes:
            return
        for i, value in enumerate(results):
            sharding = self._at(value) or (value.sharding if value.bound else None)
            text = value.shape and sharding and (value.bound or _is_stated(sharding)) and self._spell(sharding)
            if not text or not sharding:
                continue
            if len(results) > 1 or node.regions:
                self._surround(node, i, sharding, text)
            elif self._shardy:
                op.attributes[SDY] = ir.Attribute.parse(f"#sdy.sharding_per_value<[{text}]>")
            else:
                op.attributes[HLO] = self._attribute(text)

    def _surround(self, node: Node, i: int, sharding: Sharding, text: str) -> None:
        """Constrains a result, and all that flows into it through regions.

        An attribute would not do: XLA drops results that are not needed, but not their shardings.
        """
        op = node.op
        starts = [(op.results[i], ir.InsertionPoint.after(op))]
        ends = [(yielded(inner), region.results) for inner, region in zip(op.regions, node.regions)]
        if node.name == "stablehlo.while":
            body = op.regions[1].blocks[0]
            handed_on = ends[1][0].operands[i] == body.arguments[i]
            if handed_on and node.operands[i].depth:
                return
            pending = (last := self._at(ends[1][1][i])) and last.partial
            ends = [(op, node.operands)] + ends[1:] * (not handed_on and not pending)
            starts += [(body.arguments[i], ir.InsertionPoint.at_block_begin(body))] * (not pending)
        for user, values in ends:
            self._pin(user, i, sharding, self._at(values[i]), node)
        for x, ip in starts:
            if uses := _uses(x):
                constraint = self._constraint(x, text, ip, op)
                for user, index in uses:
                    user.operands[index] = constraint.result

    def _pin_operands(self, node: Node) -> None:
        if not node.rules or [x.type for x in node.op.operands] != [value.tensor.type for value in node.operands]:
            return
        for i, (value, placement) in enumerate(zip(node.operands, self._decisions.needed.get(node, ()))):
            held, needed = self._at(value), placement.chosen(self._labels)
            unwritten = value.node is not None and value.node.name == COPY and not is_constraint(value.node.op)
            if held and (needed != held or unwritten) and value.shape and _is_stated(needed):
                shared = self._decisions.shared.get(value)
                self._pin(
                    node.op, i, needed, held, needed if shared and shared.chosen(self._labels) == needed else node
                )

    def _pin(self, op: ir.Operation, index: int, sharding: Sharding, held: Sharding | None, owner: object) -> None:
        """Operands with the same `owner` share one constraint, which stays out of the loops that they are in."""
        x = op.operands[index]
        if not (text := self._spell(sharding)):
            return
        made = self._pins.setdefault(x, (held, {}))[1]
        if (owner, text) not in made:
            home = x.owner if isinstance(x.owner, ir.Block) else x.owner.operation.block
            around = (one for one in (op, *ancestors(op)) if one.block == home)
            ip = ir.InsertionPoint(op if isinstance(owner, Node) else next(around))
            made[owner, text] = self._constraint(x, text, ip, op)
        op.operands[index] = made[owner, text].result

    def _constraint(self, x: ir.Value, text: str, ip: ir.InsertionPoint, cause: ir.Operation) -> ir.Operation:
        name, attributes = "sdy.sharding_constraint", {"sharding": self._attribute(text)}
        if not self._shardy:
            name = "stablehlo.custom_call"
            attributes = {"call_target_name": ir.StringAttr.get("Sharding"), HLO: self._attribute(text)}
        return ir.Operation.create(name, [x.type], [x], attributes, loc=cause.location, ip=ip)

    def _pin_other_users(self) -> None:
        """Where a value's constraints all agree, Shardy gives their result to the users that have none."""
        for x, (held, made) in self._pins.items():
            if self._shardy and held and len({text for _, text in made}) == 1 and (text := self._spell(held)):
                pins = {pin.operation for pin in made.values()}
                for op, index in _uses(x):
                    if op not in pins:
                        op.operands[index] = self._constraint(x, text, ir.InsertionPoint(op), op).result


def _uses(x: ir.Value) -> list[tuple[ir.Operation, int]]:
    return [(use.owner.operation, use.operand_number) for use in x.uses]


def _needs_hlo_form(op: ir.Operation) -> bool:
    return op.name.endswith("feed") or any(isinstance(type_, ir.TupleType) for type_ in op.results.types)


def _is_stated(sharding: Sharding) -> bool:
    """Whether an annotation should state it: it is no pending sum, and not all of the mesh is manual."""
    return not sharding.partial and ax.count(sharding.manual) < max(2, sharding.devices)


def _unmark(function: ir.Operation) -> None:
    for key in ("arg_attrs", "res_attrs"):
        if key in function.attributes:
            listed = [{n: a for n, a in as_dict(one).items() if n != WRITTEN} for one in function.attributes[key]]
            function.attributes[key] = ir.ArrayAttr.get([ir.DictAttr.get(one) for one in listed])
