"""Builds the ops that have no rules: barriers, feeds, and ops that run on whole tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from dtensor_dialect import axes as ax
from dtensor_dialect._jaxlib import ir
from dtensor_dialect.sharding import Shape

from ...emit.stablehlo import HloOps
from ..graph import Node
from ..plan import WholeStep
from ..read.originals import Originals
from .nodes import attributes_of, clone


def emit_whole(b: HloOps, originals: Originals, step: WholeStep, operands: list[ir.Value]) -> list[ir.Value]:
    node = step.node
    if node.name == "stablehlo.optimization_barrier":
        # The step may hold only some of the node's operands, so the op is not copied.
        return emit_barrier(b, operands, attributes_of(originals, node))
    if node.name in ("stablehlo.infeed", "stablehlo.outfeed"):
        return _feed(b, originals, step, operands)
    if node.owner is None or node.name in ("stablehlo.create_token", "stablehlo.after_all"):
        return _clone_with_tuples(b, originals, node, operands)
    return _on_one_device(b, originals, node, operands)


def emit_barrier(
    b: HloOps, operands: list[ir.Value], attributes: dict[str, ir.Attribute] | None = None
) -> list[ir.Value]:
    name, types = "stablehlo.optimization_barrier", [x.type for x in operands]
    return list(ir.Operation.create(name, types, operands, attributes, loc=b.loc, ip=b.ip).results)


def _on_one_device(b: HloOps, originals: Originals, node: Node, operands: list[ir.Value]) -> list[ir.Value]:
    """The other devices get zeros, and pass their tokens on."""
    tokens = [x for x, value in zip(operands, node.operands) if value.tensor.is_token]

    def skip() -> list[ir.Value]:
        return [
            ir.Operation.create(
                "stablehlo.after_all", [originals.type(value.tensor)], tokens, loc=b.loc, ip=b.ip
            ).result
            if value.tensor.is_token
            else b.fill(value.shape, originals.element(value.tensor), 0)
            for value in node.results
        ]

    taken = [int(device == node.owner) for device in range(b.mesh.size)]
    return _by_device(b, taken, [skip, lambda: _clone_with_tuples(b, originals, node, operands)])


def _by_device(b: HloOps, taken: list[int], branches: Sequence[Callable[[], list[ir.Value]]]) -> list[ir.Value]:
    """Device `d` runs `branches[taken[d]]`."""
    if len(set(taken)) == 1:
        return branches[taken[0]]()
    index = b.index(b.lookup(ax.strided(len(taken), len(taken)), taken))
    draft = ir.Operation.create("stablehlo.case", [], [index], regions=len(branches), loc=b.loc, ip=b.ip)
    for region, branch in zip(draft.regions, branches):
        with b.region(region, []):
            b.end(returned := branch())
    types = [x.type for x in returned]
    case = ir.Operation.create("stablehlo.case", types, [index], regions=len(branches), loc=b.loc, ip=b.ip)
    for old, new in zip(draft.regions, case.regions):
        old.blocks[0].append_to(new)
    draft.erase()
    return list(case.results)


def _feed(b: HloOps, originals: Originals, step: WholeStep, operands: list[ir.Value]) -> list[ir.Value]:
    """Each device feeds exactly its part of each tensor, without padding."""
    node, inward = step.node, step.node.name == "stablehlo.infeed"
    values = (node.results if inward else node.operands)[:-1]
    shardings = [copy.sharding for copy in (step.results if inward else step.operands)[:-1]]
    *shards, token = operands
    columns = [
        [tuple(s.stop - s.start for s in box) if sharding.owner in (None, d) else None for d, box in enumerate(boxes)]
        for value, sharding in zip(values, shardings)
        for boxes in [sharding.boxes(value.shape)]
    ]
    parts = [tuple(column[d] for column in columns) for d in range(b.mesh.size)]
    kinds = {part: index for index, part in enumerate(dict.fromkeys(parts))}

    def feed(part: tuple[Shape | None, ...]) -> list[ir.Value]:
        fed = {i: shape for i, shape in enumerate(part) if shape is not None}
        attributes = attributes_of(originals, node)
        if "layout" in attributes:
            attributes["layout"] = ir.ArrayAttr.get([attributes["layout"][i] for i in fed])
        sent = [] if inward else [b.resize(shards[i], shape) for i, shape in fed.items()]
        types = [originals.type(values[i].tensor.with_shape(shape)) for i, shape in fed.items() if inward]
        results = [token]
        if fed or not values:
            op = ir.Operation.create(node.name, [*types, token.type], [*sent, token], attributes, loc=b.loc, ip=b.ip)
            results = list(op.results)
        got = dict(zip(fed, results))
        full = [
            (i, originals.element(v.tensor), s.shard_shape(v.shape))
            for i, (v, s) in enumerate(zip(values, shardings))
            if inward
        ]
        return [b.resize(got[i], n) if i in got else b.fill(n, element, 0) for i, element, n in full] + results[-1:]

    return _by_device(b, [kinds[part] for part in parts], [functools.partial(feed, part) for part in kinds])


def _clone_with_tuples(b: HloOps, originals: Originals, node: Node, leaves: list[ir.Value]) -> list[ir.Value]:
    if node.is_built or not node.attributes.get("$has_tuples"):
        return clone(b, originals, node, leaves, [originals.type(value.tensor) for value in node.results], {})
    op, left = originals.op(node), iter(leaves)

    def pack(type_: ir.Type) -> ir.Value:
        if not isinstance(type_, ir.TupleType):
            return next(left)
        parts = [pack(type_.get_type(i)) for i in range(type_.num_types)]
        return ir.Operation.create("stablehlo.tuple", [type_], parts, loc=b.loc, ip=b.ip).result

    operands = [pack(operand.type) for operand in op.operands]
    results = clone(b, originals, node, operands, [result.type for result in op.results], {})
    return [leaf for result in results for leaf in b.leaves(result)]
