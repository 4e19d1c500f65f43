"""The ops that no factor rule describes: control flow, feeds, and ops that nothing is known about."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dtensor_dialect import axes as ax
from dtensor_dialect._jaxlib import ir
from dtensor_dialect.errors import op_error, warn
from dtensor_dialect.sharding import Shape, Sharding

from ..decide.choose import is_deferred
from ..graph import Node, Value
from .engine import Engine
from .site import clone


@dataclass(frozen=True)
class Unruled:
    strict: bool

    def __call__(self, engine: Engine, node: Node) -> None:
        if node.regions:
            _control_flow(engine, node)
        elif node.name == "stablehlo.optimization_barrier":
            shardings = list(map(_carried, node.results))
            operands = engine.get_all(node.operands, shardings, node)
            _define(engine, node, shardings, clone(node, engine.b.ip, operands, [x.type for x in operands], {}))
        elif node.name in ("stablehlo.infeed", "stablehlo.outfeed"):
            _feed(engine, node)
        elif node.name in ("stablehlo.create_token", "stablehlo.after_all"):
            tokens = engine.get_all(node.operands, [value.sharding for value in node.operands], node)
            result = node.results[0]
            _define(engine, node, [result.sharding], clone(node, engine.b.ip, tokens, [result.tensor.type], {}))
        else:
            self._whole(engine, node)

    def _whole(self, engine: Engine, node: Node) -> None:
        """Runs the op on whole operands: on every device, or on the one that its annotation names."""
        b, devices = engine.b, engine.names.devices
        needed = [Sharding.replicated(devices, len(v.shape), v.sharding.manual) for v in node.operands]
        made = [Sharding.replicated(devices, len(v.shape), v.sharding.manual) for v in node.results]
        needed, made = ([s._replace(owner=node.owner) for s in side] for side in (needed, made))
        if node.owner is None:
            self._object(engine, node, needed)
        operands = engine.get_all(node.operands, needed, node)
        if node.owner is None:
            results = _clone_with_tuples(engine, node, operands)
        else:
            tokens = [x for x, v in zip(operands, node.operands) if v.tensor.element is None]

            def skip() -> list[ir.Value]:
                return [
                    b.fill(v.shape, v.tensor.element, 0)
                    if v.tensor.element
                    else ir.Operation.create("stablehlo.after_all", [v.tensor.type], tokens, loc=b.loc, ip=b.ip).result
                    for v in node.results
                ]

            branches = [skip, lambda: _clone_with_tuples(engine, node, operands)]
            results = _by_device(engine, [int(d == node.owner) for d in range(devices)], branches)
        _define(engine, node, made, results)

    def _object(self, engine: Engine, node: Node, needed: list[Sharding]) -> None:
        """Says what replicating the op costs."""
        held = [(v, s) for v, s in zip(node.operands, needed) if v.tensor.element and not is_deferred(v)]
        plans = [engine.chooser.nearest(v, s)[1] for v, s in held if all(copy.tiled for copy in v.copies)]
        moved = round(sum(engine.chooser.model.received(transfer) for plan in plans for transfer in plan.transfers))
        if not moved and not any(v.sharding.tiled for v in node.results):
            return
        attributes = node.op.attributes
        target = f"@{attributes['call_target_name'].value} " if "call_target_name" in attributes else ""
        cost = f"each device receives {moved} bytes and computes the whole result"
        if moved and (str(attributes.get("has_side_effect")) == "true" or target == "@CustomSPMDPartitioning "):
            advice = "put it on one device, or inside shard_map"
            raise op_error(node.op, f"{target}has sharded operands and cannot be replicated; {advice}")
        if self.strict:
            raise op_error(node.op, f"{target}has no sharding rule, and strict=true forbids replicating it ({cost})")
        warn(node.op.location, f"'{node.op.name}' op {target}has no sharding rule and is replicated: {cost}")


def _carried(value: Value) -> Sharding:
    """The sharding in which a value crosses the border of a region. Garbage must not steer a device's control flow."""
    return value.sharding._replace(owner=None)


def _define(engine: Engine, node: Node, shardings: Sequence[Sharding], results: Sequence[ir.Value]) -> None:
    for value, sharding, x in zip(node.results, shardings, results):
        engine.define(value, sharding, x, node)


def _control_flow(engine: Engine, node: Node) -> None:
    b, loop = engine.b, node.name == "stablehlo.while"
    carried = list(map(_carried, node.results))
    types = [value.tensor.shard(sharding) for value, sharding in zip(node.results, carried)]
    scalar = [Sharding.replicated(engine.names.devices, 0)]
    operands = engine.get_all(node.operands, carried if loop else scalar, node)
    attributes = {name: node.op.attributes[name] for name in node.op.attributes if name not in node.annotations}
    op = ir.Operation.create(node.name, types, operands, attributes, regions=len(node.regions), loc=b.loc, ip=b.ip)
    sums = running_sums(node) if loop else []
    for index, region in enumerate(node.regions):
        block = ir.Block.create_at_start(op.regions[index], types if loop else [], [b.loc] * len(region.arguments))
        for value, sharding, x in zip(region.arguments, carried, block.arguments):
            value.sharding, value.copies = sharding, {sharding: x}
        with engine.inside(block):
            engine.run(region)
            b.loc = node.op.location
            for i in sums if index else ():
                carried[i], node.results[i].cause = next(iter(region.arguments[i].copies)), region.results[i].cause
            returned = engine.get_all(region.results, scalar if loop and index == 0 else carried, node)
            ir.Operation.create("stablehlo.return", [], returned, loc=b.loc, ip=b.ip)
    with b.at(ir.InsertionPoint(op)):
        for i in sums:
            op.operands[i] = engine.get(node.operands[i], carried[i], node)
    _define(engine, node, carried, list(op.results))


def running_sums(loop: Node) -> list[int]:
    """The loop-carried values to which each trip only adds. Marks them, and the terms, as `summed`."""
    (condition, body), found = loop.regions, []
    for i, (before, after) in enumerate(zip(body.arguments, body.results)):
        adds = after.node and after.node.name == "stablehlo.add" and before.users == [after.node]
        if adds and len(after.users) == 1 and not condition.arguments[i].users and not after.bound:
            found.append(i)
            terms = [after]
            while terms:
                value = terms.pop()
                value.summed = len(value.users) == 1 and not value.bound
                if value.summed and value.node and value.node.rules and value.node.position > loop.position:
                    terms += [value.node.operands[j] for j in value.node.rules[0].linear]
                value.summed &= value is before or bool(value.node and value.node.position > loop.position)
    return found


def _by_device(engine: Engine, taken: list[int], branches: Sequence[Callable[[], list[ir.Value]]]) -> list[ir.Value]:
    """Device `d` runs `branches[taken[d]]`."""
    b = engine.b
    if len(set(taken)) == 1:
        return branches[taken[0]]()
    index = b.index(b.lookup(ax.strided(len(taken), len(taken)), taken))
    draft = ir.Operation.create("stablehlo.case", [], [index], regions=len(branches), loc=b.loc, ip=b.ip)
    for region, branch in zip(draft.regions, branches):
        with engine.inside(ir.Block.create_at_start(region)):
            returned = branch()
            ir.Operation.create("stablehlo.return", [], returned, loc=b.loc, ip=b.ip)
    types = [x.type for x in returned]
    case = ir.Operation.create("stablehlo.case", types, [index], regions=len(branches), loc=b.loc, ip=b.ip)
    for old, new in zip(draft.regions, case.regions):
        old.blocks[0].append_to(new)
    draft.erase()
    return list(case.results)


def _feed(engine: Engine, node: Node) -> None:
    """Each device feeds exactly its part of each tensor, without padding."""
    b, inward = engine.b, node.name == "stablehlo.infeed"
    values = (node.results if inward else node.operands)[:-1]
    shardings = [value.sharding.with_partial(()) for value in values]
    token = engine.get(node.operands[-1], node.operands[-1].sharding, node)
    shards = [] if inward else engine.get_all(values, shardings, node)
    columns = [
        [tuple(s.stop - s.start for s in box) if sharding.owner in (None, d) else None for d, box in enumerate(boxes)]
        for value, sharding in zip(values, shardings)
        for boxes in [sharding.boxes(value.shape)]
    ]
    parts = [tuple(column[d] for column in columns) for d in range(engine.names.devices)]
    kinds = {part: index for index, part in enumerate(dict.fromkeys(parts))}

    def feed(part: tuple[Shape | None, ...]) -> list[ir.Value]:
        fed = {i: shape for i, shape in enumerate(part) if shape is not None}
        attributes = {name: node.op.attributes[name] for name in node.op.attributes if name not in node.annotations}
        if "layout" in attributes:
            attributes["layout"] = ir.ArrayAttr.get([attributes["layout"][i] for i in fed])
        sent = [] if inward else [b.resize(shards[i], shape) for i, shape in fed.items()]
        types = [ir.RankedTensorType.get(list(shape), values[i].tensor.element) for i, shape in fed.items() if inward]
        results = [token]
        if fed or not values:
            op = ir.Operation.create(node.name, [*types, token.type], [*sent, token], attributes, loc=b.loc, ip=b.ip)
            results = list(op.results)
        got = dict(zip(fed, results))
        full = [(i, v, s.shard_shape(v.shape)) for i, (v, s) in enumerate(zip(values, shardings)) if inward]
        return [b.resize(got[i], n) if i in got else b.fill(n, v.tensor.element, 0) for i, v, n in full] + results[-1:]

    results = _by_device(engine, [kinds[part] for part in parts], [functools.partial(feed, part) for part in kinds])
    _define(engine, node, [*(shardings if inward else ()), node.results[-1].sharding], results)


def _clone_with_tuples(engine: Engine, node: Node, leaves: list[ir.Value]) -> list[ir.Value]:
    b, left = engine.b, iter(leaves)

    def pack(type_: ir.Type) -> ir.Value:
        if not isinstance(type_, ir.TupleType):
            return next(left)
        parts = [pack(type_.get_type(i)) for i in range(type_.num_types)]
        return ir.Operation.create("stablehlo.tuple", [type_], parts, loc=b.loc, ip=b.ip).result

    operands = [pack(operand.type) for operand in node.op.operands]
    results = clone(node, b.ip, operands, [result.type for result in node.op.results], {})
    return [leaf for result in results for leaf in b.leaves(result)]
