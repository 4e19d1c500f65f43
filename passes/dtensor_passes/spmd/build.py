"""Makes graphs without MLIR: from nothing, or out of the nodes of another graph.

    b = GraphBuilder(names, RuleBook())
    x = b.argument(Tensor.of((8, 4), F32))
    (y,) = b.loop(3, [x], lambda trip, state: [b.like("add", state[0], x)])
    graph = b.graph("main", [x], [b.result(y)])

A graph is never edited. To change one, let a `GraphCopier` copy the nodes that stay and build the others.
That gives a *plain* graph, which may be changed again. `refined` makes the one that is planned.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

from dtensor_dialect import axes as ax
from dtensor_dialect.axes import Axes
from dtensor_dialect.sharding import Shape, Sharding

from ..planners.dtypes import BOOL, I32, Dtype
from .axis_names import AxisNames
from .decide.choices import independent_part
from .graph import COPY, Graph, Node, Region, Tensor, Value, note_if_rebuilt, prune
from .loop_state import carry_invariants, simplify_state
from .read.manual_regions import ENTER, LEAVE, border
from .read.propagate import propagate
from .read.uniform import find_uniform_dims
from .rules import RuleBook
from .rules.rewrite import rewrite_after_propagation
from .rules.rule import Rule
from .rules.sort import cut_sorts
from .uses import BARRIER, WHILE

Offset: TypeAlias = int | Value
"""A number known now, or an i32 scalar."""


class NodeBuilder:
    """Appends nodes to `nodes`. A region may use any value that was made before it."""

    def __init__(self, names: AxisNames, book: RuleBook) -> None:
        self.names, self.book = names, book
        self.nodes: list[Node] = []
        self.manual: Axes = ()
        """The axes along which new values are manual."""
        self.cause: Node | None = None
        """New nodes take its location."""
        self.replacements: dict[Node, Callable[[], object]] = {}
        """What `inline` calls in place of copying these nodes."""
        self._unadvised: set[Value] = set()

    def node(
        self,
        name: str,
        operands: Sequence[Value],
        results: Sequence[Tensor],
        attributes: Mapping[str, Any] | None = None,
        *,
        reducers: tuple[str, ...] = (),
        rules: Iterable[Rule] | None = None,
    ) -> list[Value]:
        """A new op. It has the built-in or registered rules of its name, unless it is given others."""
        node = self._built(name, operands, results, attributes or {})
        node.reducers = reducers
        node.rules = self.book.for_node(node) if rules is None else self.book.shared(node, rules)
        note_if_rebuilt(node)
        return node.results

    def copy(
        self,
        node: Node,
        operands: Sequence[Value],
        shapes: Sequence[Shape] | None = None,
        edits: Mapping[str, Any] | None = None,
        regions: Sequence[Region] = (),
        rules: Sequence[Rule] = (),
    ) -> list[Value]:
        """The same op on other operands. Its results have these `shapes`, and keep their shardings."""
        new = copy.copy(node)
        new.operands, new.regions = list(operands), tuple(regions)
        shapes = shapes or [value.shape for value in node.results]
        new.results = [self.twin(value, shape, new) for value, shape in zip(node.results, shapes, strict=True)]
        if edits:
            new.edits, new.attributes = {**node.edits, **edits}, ChainMap(dict(edits), node.attributes)  # type: ignore[arg-type]
        pairs = zip(node.operands + node.results, new.operands + new.results)
        if rules:
            new.rules = self.book.shared(new, rules)
        elif node.rules and (edits or any(old.tensor is not value.tensor for old, value in pairs)):
            new.rules = self.book.for_node(new)
        if node.results and node.results[0].depth:
            note_if_rebuilt(new)
            self._unadvised.update(value for value in new.results if not value.bound and not value.depth)
        self.nodes.append(new)
        return new.results

    def twin(self, value: Value, shape: Shape | None = None, node: Node | None = None) -> Value:
        """A new value with the type, the sharding and the annotation of `value`."""
        sharding = value.sharding
        if self.manual:
            free = independent_part(sharding.tiled, self.manual)  # An axis of another device order may cross them.
            dims = tuple(tuple(axis for axis in axes if axis in free) for axes in sharding.dims)
            sharding = sharding._replace(dims=dims, manual=ax.ordered(sharding.manual + self.manual))
        new = Value(value.tensor if shape is None else value.tensor.with_shape(shape), sharding, node)
        new.bound, new.open = value.bound, value.open
        return new

    def inline(self, nodes: Iterable[Node], values: MutableMapping[Value, Value]) -> None:
        """Copies nodes with their regions. `values` maps old values to new ones, and gains the nodes' results."""
        for node in nodes:
            if node in self.replacements:
                self.replacements[node]()
                continue
            regions = [self._copied_region(region, values) for region in node.regions]
            values.update(zip(node.results, self.copy(node, [values[x] for x in node.operands], regions=regions)))

    def region(self, arguments: Sequence[Value], build: Callable[[list[Value]], Sequence[Value]]) -> Region:
        with self.at([]):
            return Region(list(arguments), self.nodes, list(build(list(arguments))))

    @contextlib.contextmanager
    def at(self, nodes: list[Node]) -> Iterator[None]:
        """Appends to this list for a while, such as that of a region around the current one."""
        outer, self.nodes = self.nodes, nodes
        try:
            yield
        finally:
            self.nodes = outer

    @contextlib.contextmanager
    def within(self, axes: Axes) -> Iterator[None]:
        """New values are manual along `axes`. Values from outside must `enter`, and those from inside `leave`."""
        outer, self.manual = self.manual, ax.ordered(self.manual + axes)
        try:
            yield
        finally:
            self.manual = outer

    def enter(self, x: Value, axes: Axes, dim: int | None = None) -> Value:
        """Each device's own tile along `dim`, or else all of `x`. For use `within` the `axes`."""
        outside = Sharding.replicated(self.names.devices, len(x.shape))
        outside = outside if dim is None else outside.with_dim(dim, axes)
        inner = self._value(x.tensor.with_shape(outside.shard_shape(x.shape)))
        self._border(ENTER, x, inner, outside, self.manual)
        return inner

    def leave(self, x: Value, axes: Axes, dim: int | None = None, *, summed: bool = False, by: str = "Add") -> Value:
        """The devices' values as tiles along `dim`, or else as terms of a reduction, or else as copies of one value."""
        outside = Sharding.replicated(self.names.devices, len(x.shape), self.manual)
        outside = outside if dim is None else outside.with_dim(dim, axes)
        outer = self._value(x.tensor.with_shape(tuple(n * count for n, count in zip(x.shape, outside.counts))))
        outer.sharding = outside
        self._border(LEAVE, x, outer, outside.with_partial(axes, by) if summed else outside, axes)
        return outer

    def argument(self, tensor: Tensor, sharding: Sharding | None = None) -> Value:
        """Of the function. It is replicated unless it is given a sharding, which binds."""
        value = Value(tensor, Sharding.replicated(self.names.devices, len(tensor.shape)))
        value.open = frozenset()
        if sharding:
            value.bind(sharding)
        return value

    def constrain(self, x: Value, sharding: Sharding, open_dims: frozenset[int] = frozenset()) -> Value:
        (result,) = self.node(COPY, [x], [x.tensor])
        result.bind(sharding, open_dims)
        return result

    def result(self, x: Value, sharding: Sharding | None = None) -> Value:
        """Of the function. Without a sharding it leaves as propagation advises."""
        (result,) = self.node(COPY, [x], [x.tensor], {"$is_result": True})
        result.depth = 0
        if sharding:
            result.bind(sharding)
        return result

    def advise_again(self, values: Iterable[Value]) -> None:
        """Propagation may split these copied values further, as it does new ones."""
        self._unadvised.update(values)

    def graph(
        self, name: str, arguments: Sequence[Value], results: Sequence[Value], is_eager: bool = False, **attributes: Any
    ) -> Graph:
        """A function of the nodes so far. `attributes` are such as `arg_attrs`."""
        function = Node("function", None, [])
        function.attributes = function.edits = {"sym_name": name, **attributes}
        empty = Graph(name, function, Region([], [], []), self.names, True, frozenset(), is_eager)
        return dataclasses.replace(empty, body=self._body_for(empty, arguments, results, not is_eager))

    def _body_for(self, graph: Graph, arguments: Sequence[Value], results: Sequence[Value], fuses: bool) -> Region:
        body = Region(list(arguments), self.nodes, list(results))
        propagate(body, self._unadvised)
        simplify_state(body)
        if fuses:
            carry_invariants(body)
            cut_sorts(body, self.book)
            rewrite_after_propagation(body, self.book)
        prune(body, graph.function)
        if not graph.is_eager:
            find_uniform_dims(body.walk())
        return body

    def _value(self, tensor: Tensor, node: Node | None = None, sources: Sequence[Value] = ()) -> Value:
        """It is manual wherever one of the `sources` is."""
        manual = max([self.manual, *(x.sharding.manual for x in sources)], key=len)
        value = Value(tensor, Sharding.replicated(self.names.devices, len(tensor.shape), manual), node)
        self._unadvised.add(value)
        return value

    def _built(
        self, name: str, operands: Sequence[Value], results: Sequence[Tensor], attributes: Mapping[str, Any]
    ) -> Node:
        node = Node(name, self.cause.source if self.cause else None, list(operands))
        node.is_built, node.calls = True, self.cause.calls if self.cause else ()
        node.attributes = node.edits = dict(attributes)
        sources = [[x] for x in operands] if name in (WHILE, BARRIER) else [operands] * len(results)
        node.results = [self._value(tensor, node, own) for tensor, own in zip(results, sources)]
        self.nodes.append(node)
        return node

    def _border(self, name: str, operand: Value, result: Value, outside: Sharding, manual: Axes) -> None:
        node = border(self.book, name, self.cause.source if self.cause else None, operand, result, outside, manual)
        node.is_built, node.calls = True, self.cause.calls if self.cause else ()
        node.attributes = node.edits
        self.nodes.append(node)

    def _copied_region(self, region: Region, values: MutableMapping[Value, Value]) -> Region:
        def build(arguments: list[Value]) -> list[Value]:
            values.update(zip(region.arguments, arguments))
            self.inline(region.nodes, values)
            return [values[x] for x in region.results]

        return self.region([self.twin(argument) for argument in region.arguments], build)


class GraphBuilder(NodeBuilder):
    """StableHLO's common ops. Those that would change nothing are not made."""

    def op(self, name: str, tensor: Tensor, *operands: Value, **attributes: Any) -> Value:
        return self.node(f"stablehlo.{name}", operands, [tensor], attributes)[0]

    def like(self, name: str, x: Value, *others: Offset) -> Value:
        """An op whose result has the type of its first operand. A number among the others is made a tensor."""
        return self.op(name, x.tensor, x, *(self.fill(x.tensor, y) if isinstance(y, int) else y for y in others))

    def fill(self, tensor: Tensor, number: float) -> Value:
        return self.node("stablehlo.constant", [], [tensor], {"$is_splat": True, "$splat": number})[0]

    def index(self, number: Offset) -> Value:
        return self.fill(Tensor.of((), I32), number) if isinstance(number, int) else number

    def lookup(self, table: Sequence[int], position: Value) -> Value:
        """An entry of a table of i32."""
        if len(set(table)) == 1:
            return self.index(table[0])
        return self.reshape(self.block(self.table(table), [position], (1,)), ())

    def table(self, numbers: Sequence[int]) -> Value:
        attributes = {"$is_splat": False, "$table": tuple(numbers)}
        return self.node("stablehlo.constant", [], [Tensor.of((len(numbers),), I32)], attributes)[0]

    def iota(self, tensor: Tensor, dim: int) -> Value:
        return self.op("iota", tensor, iota_dimension=dim)

    def compare(self, direction: str, x: Value, y: Offset) -> Value:
        other = self.fill(x.tensor, y) if isinstance(y, int) else y
        return self.op("compare", Tensor.of(x.shape, BOOL), x, other, comparison_direction=direction)

    def select(self, mask: Value, x: Value, otherwise: Value) -> Value:
        return x if x is otherwise else self.op("select", x.tensor, mask, x, otherwise)

    def convert(self, x: Value, dtype: Dtype) -> Value:
        return x if x.tensor.dtype == dtype else self.op("convert", Tensor.of(x.shape, dtype), x)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return x if x.shape == tuple(shape) else self.op("reshape", x.tensor.with_shape(tuple(shape)), x)

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        tensor = x.tensor.with_shape(tuple(x.shape[d] for d in order))
        return x if list(order) == sorted(order) else self.op("transpose", tensor, x, permutation=tuple(order))

    def broadcast(self, x: Value, shape: Sequence[int], dims: Sequence[int]) -> Value:
        if x.shape == tuple(shape):
            return x
        return self.op("broadcast_in_dim", x.tensor.with_shape(tuple(shape)), x, broadcast_dimensions=tuple(dims))

    def block(self, x: Value, starts: Sequence[Offset], shape: Sequence[int]) -> Value:
        """The block of `x` at `starts`."""
        tensor, static = x.tensor.with_shape(tuple(shape)), tuple(n for n in starts if isinstance(n, int))
        if tensor is x.tensor:
            return x
        if len(static) < len(starts):
            return self.op("dynamic_slice", tensor, x, *map(self.index, starts), slice_sizes=tensor.shape)
        limits = tuple(start + size for start, size in zip(static, shape))
        return self.op("slice", tensor, x, start_indices=static, limit_indices=limits, strides=(1,) * len(shape))

    def update(self, x: Value, block: Value, starts: Sequence[Offset]) -> Value:
        """`x` with `block` written at `starts`."""
        if x.tensor is block.tensor:
            return block
        return self.op("dynamic_update_slice", x.tensor, x, block, *map(self.index, starts))

    def resize(self, x: Value, shape: Sequence[int]) -> Value:
        """Trims each dimension at its end, or pads it with zeros."""
        zeros = (0,) * len(shape)
        x = self.block(x, zeros, list(map(min, x.shape, shape)))
        if x.shape == tuple(shape):
            return x
        high, zero = tuple(new - old for new, old in zip(shape, x.shape)), self.fill(x.tensor.with_shape(()), 0)
        edges = {"edge_padding_low": zeros, "edge_padding_high": high, "interior_padding": zeros}
        return self.op("pad", x.tensor.with_shape(tuple(shape)), x, zero, **edges)

    def sum(self, x: Value, dims: Sequence[int]) -> Value:
        tensor = x.tensor.with_shape(tuple(size for d, size in enumerate(x.shape) if d not in dims))
        operands = [x, self.fill(x.tensor.with_shape(()), 0)]
        return self.node("stablehlo.reduce", operands, [tensor], {"dimensions": tuple(dims)}, reducers=("Add",))[0]

    def place(self, x: Value, memory: str) -> Value:
        """The op that JAX makes of a `device_put` to this kind of memory."""
        target = {"call_target_name": "annotate_device_placement", "has_side_effect": True}
        attributes = {**target, "mhlo.frontend_attributes": {"_xla_buffer_placement": memory}}
        return self.node("stablehlo.custom_call", [x], [x.tensor], attributes)[0]

    def barrier(self, values: Sequence[Value]) -> list[Value]:
        return self.node(BARRIER, values, [x.tensor for x in values])

    def permute(self, x: Value, axes: Axes, targets: Mapping[int, int], reason: str) -> Value:
        """Along manual `axes`, coordinate `c` sends its value to `targets[c]`. One that gets none has zeros."""
        lines = ax.groups(axes, (), self.names.devices).tolist()
        pairs = tuple((line[source], line[target]) for line in lines for source, target in targets.items())
        attributes = {"channel_handle": {"handle": 1, "type": 1}, "dtensor.reason": reason}
        return self.op("collective_permute", x.tensor, x, source_target_pairs=pairs, **attributes)

    def loop(
        self, trips: int, state: Sequence[Value], trip: Callable[[Value, list[Value]], Sequence[Value]], **marks: Any
    ) -> list[Value]:
        """The state after a loop. `trip` builds the next state from a counter, which goes up from 0, and the last."""

        def step(arguments: list[Value]) -> list[Value]:
            after = trip(arguments[0], arguments[1:])
            return [self.like("add", arguments[0], 1), *after]

        operands = [self.index(0), *state]
        tested, stepped = ([self._value(x.tensor, None, [x]) for x in operands] for _ in range(2))
        condition, body = self.region(tested, lambda s: [self.compare("LT", s[0], trips)]), self.region(stepped, step)
        node = self._built(WHILE, operands, [x.tensor for x in operands], marks)
        node.regions, node.trips = (condition, body), trips
        return node.results[1:]

    def case(self, index: Value, branches: Sequence[Callable[[], Sequence[Value]]], **marks: Any) -> list[Value]:
        """The results of the branch with this index. All branches give the same types."""
        regions = tuple(self.region([], lambda _, build=build: build()) for build in branches)  # type: ignore[misc]
        node = self._built("stablehlo.case", [index], [x.tensor for x in regions[0].results], marks)
        node.regions = regions
        return node.results


class GraphCopier(GraphBuilder):
    """Copies a graph, with some nodes built another way. `values` maps its values to the new ones."""

    def __init__(self, graph: Graph, book: RuleBook) -> None:
        super().__init__(graph.names, book)
        self._graph = graph
        self.values = {argument: self.twin(argument) for argument in graph.body.arguments}

    def replace(self, nodes: Sequence[Node], build: Callable[[], object]) -> None:
        """`build` will make the results of all these nodes, in the place of the one that is listed last.

        It may `inline` them.
        """
        skipped = dict.fromkeys(nodes[:-1], lambda: None)

        def build_all() -> None:
            for node in nodes:
                del self.replacements[node]
            self.cause = nodes[-1]
            build()
            self.replacements.update(skipped)

        self.replacements.update({**skipped, nodes[-1]: build_all})

    def rewritten(self, advise: Callable[[], object] = lambda: None, fuses: bool = False) -> Graph:
        """`advise` may change the shardings of the new `values`, before propagation fills in the others."""
        old = self._graph
        self.inline(old.body.nodes, self.values)
        advise()
        arguments, results = ([self.values[x] for x in side] for side in (old.body.arguments, old.body.results))
        donated = frozenset(self.values[value] for value in old.donated)
        return dataclasses.replace(old, body=self._body_for(old, arguments, results, fuses), donated=donated)

    def advise_anew(self) -> None:
        """Lets propagation split every value further that no annotation binds."""
        self.advise_again(value for value in self.values.values() if not value.bound)


def refined(graph: Graph, book: RuleBook) -> Graph:
    """A copy of a plain graph, with the fused nodes that give some ops better rules."""
    return GraphCopier(graph, book).rewritten(fuses=True)
