"""Reads a function into a graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dtensor_dialect import axes as ax
from dtensor_dialect._jaxlib import ir
from dtensor_dialect.axes import Axes
from dtensor_dialect.errors import op_error
from dtensor_dialect.limits import MAX_REGION_DEPTH
from dtensor_dialect.sharding import Sharding

from ...analysis.trips import trip_count
from ..graph import COPY, Node, Region, Tensor, Value, note_if_rebuilt
from ..rules import RuleBook, has_rule
from ..rules.elementwise import aligned
from ..rules.placement import PLACEMENTS, goes_to_host
from .annotations import HLO, SDY, WRITTEN, Annotation, unspecified_dims
from .manual_regions import ENTER, LEAVE, border
from .op_attributes import region_facts
from .prepare import BROADCAST, Prepared, is_disguised_broadcast
from .scalar_regions import read_combiners
from .signature import Signature
from .tensors import tensor_of
from .unreduced import keep_parts_apart
from .unshard import is_constraint

Tree = Any
"""A value, or a list of trees where the input has a tuple."""
Scope = dict[ir.Value, Tree]


def flatten(trees: Sequence[Tree]) -> list[Value]:
    return [leaf for tree in trees for leaf in (flatten(tree) if isinstance(tree, list) else (tree,))]


class Reader:
    def __init__(self, prepared: Prepared, rules: RuleBook) -> None:
        self.annotations, self.rules, self.by_shardy = prepared.annotations, rules, prepared.by_shardy
        self.devices = prepared.annotations.devices
        self.symbols = ir.SymbolTable(prepared.module)
        self.nodes: list[Node] = []
        self.scope: Scope = {}
        """The values of the function that was read last."""
        self.manual: Axes = ()
        self._tensors: dict[ir.Type, tuple[Tensor, Sharding]] = {}
        self._source = prepared.originals.add
        self._combiners: dict[ir.Operation, tuple[str | None, ...]] = {}
        self._depth = 0
        self._groups: dict[int, Value] = {}

    def function(self, function: ir.Operation) -> Region:
        """An entry function. Each result is a copy that has the sharding it must leave in."""
        self.nodes = []
        block, signature = self._body(function), Signature(function, self.annotations, self.by_shardy)
        try:
            arguments = [self._value(argument.type, None) for argument in block.arguments]
            signature.annotate_arguments(arguments)
            self.scope = dict(zip(block.arguments, arguments))
            returned = self._block(block, self.scope)
            if len(flatten(returned)) != len(returned) or any(isinstance(tree, list) for tree in returned):
                raise ValueError("returns a tuple; flatten it first")
            terminator = block.operations[len(block.operations) - 1].operation
            results = [self._copy(terminator, value) for value in returned]
            signature.annotate_results(results)
        except ValueError as error:
            raise op_error(function, str(error)) from None
        signature.inherit_results(returned, results)
        body = Region(arguments, self.nodes, results)
        if self.annotations.has_unreduced:
            keep_parts_apart(body, self._source(function), self.rules)
        return body

    def _body(self, function: ir.Operation) -> ir.Block:
        if len(blocks := function.regions[0].blocks) != 1:
            raise op_error(function, f"has {len(blocks)} blocks; partitioning needs a body of exactly one")
        return blocks[0]

    def _tensor(self, type_: ir.Type) -> tuple[Tensor, Sharding]:
        found = self._tensors.get(type_)
        if found is None:
            tensor = tensor_of(type_)
            found = self._tensors[type_] = tensor, Sharding.replicated(self.devices, len(tensor.shape))
        return found

    def _value(self, type_: ir.Type, node: Node | None) -> Value:
        tensor, sharding = self._tensors.get(type_) or self._tensor(type_)
        return Value(tensor, sharding._replace(manual=self.manual) if self.manual else sharding, node)

    def _tree(self, type_: ir.Type, node: Node) -> Tree:
        if isinstance(type_, ir.TupleType):
            return [self._tree(type_.get_type(i), node) for i in range(type_.num_types)]
        return self._value(type_, node)

    def _block(self, block: ir.Block, scope: Scope) -> list[Tree]:
        ops = [view.operation for view in block]
        self._depth += 1
        if self._depth > MAX_REGION_DEPTH:
            raise op_error(ops[0], f"is past the limit of regions and calls nested {MAX_REGION_DEPTH} deep")
        for op in ops[:-1]:
            operands = [*map(scope.__getitem__, op.operands)]
            try:
                special = _SPECIAL.get(op.name)
                results = special(self, op, operands, scope) if special else self._plain(op, operands)
            except ValueError as error:
                raise op_error(op, str(error)) from None
            if len(results) == 1:  # as with most ops, and quicker
                scope[op.result] = results[0]
            else:
                scope.update(zip(op.results, results))
        self._depth -= 1
        return [scope[value] for value in ops[-1].operands]

    def _plain(self, op: ir.Operation, operands: list[Tree]) -> list[Tree]:
        source = self._source(op)
        reducers: tuple[str | None, ...] = ()
        if len(op.regions):
            if op not in self._combiners:
                self._combiners[op] = read_combiners(op)
            reducers = self._combiners[op]
            if facts := region_facts(op, reducers):
                source = source._replace(attributes={**source.attributes, **facts})
        name = source.name
        node = Node("stablehlo.constant" if name in ("sdy.constant", "arith.constant") else name, source, operands)
        if name == "stablehlo.custom_call":
            trees = [self._tree(type_, node) for type_ in op.results.types]
            node.operands, node.results = flatten(operands), flatten(trees)
        else:
            trees = node.results = [self._value(type_, node) for type_ in op.results.types]
        node.reducers = reducers
        if source.attributes:
            self._annotate(op, node)
        if name == "stablehlo.reshape" and is_disguised_broadcast(op, operands[0].shape, trees[0].shape):
            node.name, node.annotations = "stablehlo.broadcast_in_dim", (*node.annotations, BROADCAST)
        if not has_rule(name) and "sdy.sharding_rule" in source.attributes:
            node.annotations += ("sdy.sharding_rule",)
        self._add(node)
        return trees

    def _annotate(self, op: ir.Operation, node: Node) -> None:
        attributes, results = node.attributes, node.results
        name = SDY if SDY in attributes else HLO
        if name not in attributes:
            return
        binds = name == HLO or WRITTEN in attributes
        node.annotations = tuple(n for n in (HLO, SDY, WRITTEN) if n in attributes) if binds else (SDY,)
        found = self.annotations.read(op.attributes[name], _ranks(results) or (-1,), self.manual)
        for value, annotation in zip(results, found):
            if annotation and binds:
                value.bind(annotation.sharding)
            elif annotation:
                advice = annotation.sharding
                value.sharding = advice.with_partial(()) if advice.partial else advice
        if binds and len(owners := {annotation and annotation.sharding.owner for annotation in found}) == 1:
            node.owner = owners.pop()

    def _add(self, node: Node) -> None:
        node.rules = self.rules.for_node(node)
        note_if_rebuilt(node)
        self.nodes.append(node)

    def _copy(self, op: ir.Operation, value: Value, annotation: Annotation | None = None) -> Value:
        node = Node(COPY, self._source(op), [value])
        node.results = [Value(value.tensor, Sharding.replicated(self.devices, len(value.shape), self.manual), node)]
        if annotation:
            node.results[0].bind(*annotation)
        self._add(node)
        return node.results[0]

    def _constrained(
        self, op: ir.Operation, trees: list[Tree], attr: ir.Attribute | None, open_dims: frozenset[int] | None = None
    ) -> list[Tree]:
        """The same trees, with each value bound to its sharding in `attr`."""
        if attr is None:
            return trees
        found = iter(self.annotations.read(attr, _ranks(flatten(trees)), self.manual))
        return [self._bound(op, tree, found, open_dims) for tree in trees]

    def _bound(
        self, op: ir.Operation, tree: Tree, found: Iterator[Annotation | None], open_dims: frozenset[int] | None
    ) -> Tree:
        if isinstance(tree, list):
            return [self._bound(op, child, found, open_dims) for child in tree]
        annotation = next(found)
        if annotation and open_dims is not None:
            annotation = annotation._replace(open_dims=open_dims)
        if not annotation or tree.tensor.is_token:
            return tree
        all_open = tree.shape and len(annotation.open_dims) == len(tree.shape)
        says_nothing = all_open and not annotation.sharding.partial
        return tree if says_nothing and self.by_shardy else self._copy(op, tree, annotation)

    def _written(self, attributes: Any) -> ir.Attribute | None:
        """The annotation in an op's or argument's attributes, unless propagation put it there."""
        name = SDY if WRITTEN in attributes and SDY in attributes else HLO
        return attributes[name] if name in attributes else None  # noqa: SIM401  a DictAttr has no `get`

    def _constraint(self, op: ir.Operation, operands: list[Tree], scope: Scope) -> list[Tree]:
        if op.name.endswith("_to_unreduced"):
            return self._constrained(op, operands, op.attributes["out_sharding"])
        if op.name == "sdy.sharding_constraint" or (op.name == "sdy.reshard" and WRITTEN in op.attributes):
            return self._constrained(op, operands, op.attributes["sharding"])
        return self._constrained(op, operands, self._written(op.attributes), unspecified_dims(op))

    def _convert(self, op: ir.Operation, operands: list[Tree], scope: Scope) -> list[Tree]:
        """JAX converts a weakly typed state to its own type. That would keep a loop from carrying a pending sum."""
        (x,) = operands
        is_idle = x.node is None and x.tensor is self._tensor(op.result.type)[0]
        return operands if is_idle and self._written(op.attributes) is None else self._plain(op, operands)

    def _tuple(self, op: ir.Operation, operands: list[Tree], scope: Scope) -> list[Tree]:
        tree = operands if op.name == "stablehlo.tuple" else operands[0][op.attributes["index"].value]
        return self._constrained(op, [tree], self._written(op.attributes))

    def _call(self, op: ir.Operation, operands: list[Tree], scope: Scope) -> list[Tree]:
        callee = self.symbols[op.attributes["callee"].value].operation

        def declared(trees: list[Tree], key: str) -> Iterator[Tree]:
            for tree, attributes in zip(trees, callee.attributes.get(key) or [{}] * len(trees)):
                yield self._constrained(op, [tree], self._written(attributes))[0]

        block = self._body(callee)
        returned = self._inlined(op, block, dict(zip(block.arguments, declared(operands, "arg_attrs"))))
        return self._constrained(op, list(declared(returned, "res_attrs")), self._written(op.attributes))

    def _sharding_group(self, op: ir.Operation, operands: list[Tree], scope: Scope) -> list[Tree]:
        """Ties the value to the first of its group, by a node that only propagation sees."""
        first = self._groups.setdefault(op.attributes["group_id"].value, operands[0])
        if not self.by_shardy and first is not operands[0] and first.shape == operands[0].shape:
            node = Node(op.name, self._source(op), [first, operands[0]])
            node.rules = (aligned(first.shape, 2, 0),)
            self.nodes.append(node)
        return []

    def _inlined(self, call: ir.Operation, block: ir.Block, scope: Scope) -> list[Tree]:
        first, site = len(self.nodes), (self._source(call),)
        returned = self._block(block, scope)
        for node in Region([], self.nodes[first:], []).walk():
            node.calls += site
        return returned

    def _control(self, op: ir.Operation, operands: list[Tree], scope: Scope) -> list[Tree]:
        node, outer = Node(op.name, self._source(op), operands), self.nodes
        node.results = [self._value(result.type, node) for result in op.results]
        self._annotate(op, node)
        blocks = [region.blocks[0] for region in op.regions]
        # What a loop only hands on, and every device can build, need not be carried in any one sharding.
        rebuilt = {}
        if op.name == "stablehlo.while":
            handed_on = blocks[1].operations[len(blocks[1].operations) - 1].operands
            rebuilt = {i: v for i, v in enumerate(operands) if v.depth and handed_on[i] == blocks[1].arguments[i]}
        for block in blocks:
            self.nodes = []
            arguments = [Value(result.tensor, result.sharding) for result in node.results[: len(block.arguments)]]
            scope.update(zip(block.arguments, (rebuilt.get(i, value) for i, value in enumerate(arguments))))
            returned = self._block(block, scope)
            node.regions += (Region(arguments, self.nodes, returned),)
        self.nodes = outer
        if op.name == "stablehlo.while":
            node.trips = trip_count(op)
        outer.append(node)
        return node.results

    def _outfeed(self, op: ir.Operation, operands: list[Tree], scope: Scope) -> list[Tree]:
        """An outfeed's annotation is about the data that it sends."""
        attr = self._written(op.attributes)
        node = Node(op.name, self._source(op), [*self._constrained(op, operands[:-1], attr), operands[-1]])
        node.results, node.annotations = [self._value(op.result.type, node)], (HLO, SDY, WRITTEN)
        self.nodes.append(node)
        return node.results

    def _transfer(self, op: ir.Operation, operands: list[Tree], scope: Scope) -> list[Tree]:
        """The host sends or gets a value once, through device 0 unless the op names another or is manual."""
        results, node = self._plain(op, operands), self.nodes[-1]
        with_host = op.attributes.get("is_host_transfer")
        if with_host is not None and with_host.value and node.owner is None and not node.manual and self.devices > 1:
            owners = (value.sharding.owner for value in results if value.sharding.owner is not None)
            node.owner = next(owners, 0)
        return results

    def _custom_call(self, op: ir.Operation, operands: list[Tree], scope: Scope) -> list[Tree]:
        target = op.attributes["call_target_name"].value
        if is_constraint(op):
            return self._constraint(op, operands, scope)
        if target in PLACEMENTS and self.by_shardy and len(operands) == 1 == len(op.results):
            return self._placement(op, operands[0])
        if target not in ("SPMDFullToShardShape", "SPMDShardToFullShape"):
            return self._plain(op, operands)
        if len(operands) != 1 or len(op.results) != 1 or HLO not in op.attributes:
            raise ValueError(f"@{target} needs one operand, one result and an {HLO}")
        (annotation,) = self.annotations.read(op.attributes[HLO], (len(self._tensor(op.result.type)[0].shape),))
        if target == "SPMDFullToShardShape" and annotation:
            sizes = zip(operands[0].shape, self._tensor(op.result.type)[0].shape)
            shards = math.prod(-(-whole // part) for whole, part in sizes if part)
            if shards > ax.count(annotation.sharding.manual):
                raise ValueError(f"@{target} cuts its operand in {shards}, so it must be manual on that many devices")
        if target == "SPMDFullToShardShape":
            result = self._enter(op, operands[0], op.result.type, operands[0].sharding, annotation)
        else:
            unreduced = annotation.sharding.partial if annotation else ()
            result = self._leave(op, operands[0], op.result.type, annotation, unreduced)
        result.open = unspecified_dims(op)
        return [result]

    def _placement(self, op: ir.Operation, value: Value) -> list[Tree]:
        """No collective can read the host's memory. So a value is resharded before it goes there, and after it is back.

        JAX constrains a value's sharding first and moves it then, so on the way back the two change places.
        """
        (result,) = self._plain(op, [value])
        node, source = self.nodes[-1], value
        while source.node and source.node.name == COPY:
            source = source.node.operands[0]
        if goes_to_host(node) or source.sharding.partial or value.sharding.partial:
            result.bind(result.sharding)
            self.nodes.pop()
            node.operands = [self._copy(op, value, Annotation(result.sharding))]
            self.nodes.append(node)
            return [result]
        asked = result if result.bound else value
        moved = self._copy(op, result, Annotation(asked.sharding, asked.open or frozenset()) if asked.bound else None)
        moved.sharding, node.operands = moved.sharding if moved.bound else result.sharding, [source]
        result.bind(source.sharding)
        return [moved]

    def _manual_computation(self, op: ir.Operation, operands: list[Tree], scope: Scope) -> list[Tree]:
        block, outside = op.regions[0].blocks[0], self.manual
        inside = ax.ordered(outside + self.annotations.manual_axes(op))

        def within(annotation: Any) -> Annotation:
            dims = tuple(tuple(a for a in axes if a not in inside) for axes in annotation.sharding.dims)
            return Annotation(Sharding(self.devices, dims, manual=inside))

        entering = self.annotations.read(op.attributes["in_shardings"], _ranks(operands), outside)
        arguments = [
            self._enter(op, value, argument.type, annotation.sharding, within(annotation))
            for value, argument, annotation in zip(operands, block.arguments, entering)
            if annotation
        ]
        self.manual = inside
        returned = self._block(block, dict(zip(block.arguments, arguments)))
        self.manual = outside
        leaving = self.annotations.read(op.attributes["out_shardings"], _ranks(returned), outside)
        return [
            self._leave(op, value, result.type, annotation, inside)
            for value, result, annotation in zip(returned, op.results, leaving)
        ]

    def _enter(
        self, op: ir.Operation, value: Value, type_: ir.Type, outside: Sharding, inside: Annotation | None
    ) -> Value:
        if value.tensor.is_token:
            return value
        result = self._value(type_, None)
        if inside:
            result.bind(inside.sharding)
        self.nodes.append(border(self.rules, ENTER, self._source(op), value, result, outside, result.sharding.manual))
        return result

    def _leave(self, op: ir.Operation, value: Value, type_: ir.Type, outside: Annotation | None, manual: Axes) -> Value:
        if value.tensor.is_token:
            return value
        result = self._value(type_, None)
        if outside:
            result.bind(outside.sharding)
        self.nodes.append(border(self.rules, LEAVE, self._source(op), value, result, result.sharding, manual))
        return result


_SPECIAL: dict[str, Callable[[Reader, ir.Operation, list[Tree], Scope], list[Tree]]] = {
    "func.call": Reader._call,
    "stablehlo.while": Reader._control,
    "stablehlo.case": Reader._control,
    "stablehlo.if": Reader._control,
    "stablehlo.convert": Reader._convert,
    "stablehlo.tuple": Reader._tuple,
    "stablehlo.get_tuple_element": Reader._tuple,
    "stablehlo.send": Reader._transfer,
    "stablehlo.recv": Reader._transfer,
    "stablehlo.outfeed": Reader._outfeed,
    "stablehlo.custom_call": Reader._custom_call,
    "sdy.manual_computation": Reader._manual_computation,
    "sdy.replicated_to_unreduced": Reader._constraint,
    "sdy.sharded_to_unreduced": Reader._constraint,
    "sdy.sharding_group": Reader._sharding_group,
    **dict.fromkeys(
        ("sdy.sharding_constraint", "sdy.reshard", "sdy.propagation_barrier", "mhlo.copy"), Reader._constraint
    ),
}
"""How to read the ops that do not become one plain node."""


def _ranks(values: Sequence[Value]) -> tuple[int, ...]:
    return tuple([-1 if value.tensor.is_token else len(value.shape) for value in values])
