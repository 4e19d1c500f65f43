"""Runs a stretch of a step as a loop over parts of the batch.

The loop's state is what leaves the stretch. Rows are written into their place, and the terms of a sum are added up in
at least f32. Such a total may stay a pending sum over the devices, so that they reduce it once, after the loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from ...graph import Graph, Value
from ...rules import RuleBook
from ...uses import depending_on, inputs_of
from ..batch import sums_in
from ..rows import Part, PartBuilder, Split, empty_total, plus_term
from .late_sums import late_sums
from .nodes import Rewriter
from .prices import LocalPrices
from .stretches import Parts, Stretch, find_stretch

PARTS = "$parts"
"""Marks the loop, or else the ops that are written out for each part, with the number of parts."""
CUTTER = "$cutter"
"""The attribute of an eager graph's function that has its `Cutter`."""


class Cutter(Protocol):
    """Only its door can make the kernels of an eager graph smaller, and such a graph has no loops."""

    def wide_parts(self, graph: Graph, seed: Value, count: int, prices: LocalPrices) -> Parts | None:
        """The ops around the seed in about `count` parts."""

    def in_parts(self, graph: Graph, parts: Parts) -> Graph:
        """With the shardings of `graph`."""


def op_at(graph: Graph, position: int) -> str:
    """For a message."""
    for node in graph.body.walk():
        if node.position == position:
            place = f" at {node.location}" if node.location else ""
            return f"{node.label} -> {', '.join(str(value.tensor) for value in node.results)}{place}"
    return "fewer ops"


def in_parts(graph: Graph, book: RuleBook, parts: Parts) -> Graph:
    """Raises ValueError if the graph has no such batch."""
    if graph.is_eager:
        return graph.function.attributes[CUTTER].in_parts(graph, parts)
    results = (enumerate(node.results) for node in graph.body.walk() if node.position == parts.position)
    seed = dict(next(results, ())).get(parts.result)
    is_even = 0 < parts.shards <= parts.shards * parts.rows <= parts.batch and parts.batch % parts.shards == 0
    if not (seed and is_even and 0 <= parts.dim < len(seed.shape) and seed.shape[parts.dim] % parts.batch == 0):
        found = op_at(graph, parts.position)
        raise ValueError(f"the plan cuts {parts.batch} rows of op {parts.position}, where the program has {found}")
    stretch = find_stretch(graph, seed, parts)
    if waiting := [node for node in stretch.nodes if sums_in(node, stretch.batch).needed_whole]:
        b = Rewriter(graph, book)
        for loop in filter(None, (late_sums(node, stretch.batch) for node in waiting)):
            loop.install(b)
        graph = b.rewritten()
        stretch = find_stretch(graph, b.values[seed], parts, splits_loops=False)
    b = Rewriter(graph, book)
    if stretch.nodes:
        _install(b, stretch, parts.split)
    return b.rewritten()


def _install(b: Rewriter, stretch: Stretch, split: Split) -> None:
    """The nodes among the stretch's that use its results come after the loop."""
    region, nodes, inside = stretch.region, stretch.nodes, set(stretch.nodes)
    made = [value for node in nodes for value in node.results if not value.depth]
    others = [node for node in region.nodes if node not in inside]
    used = {*region.results, *(value for node in others for value in inputs_of(node))}
    delayed = [node for node in depending_on(made, others) if node.position < nodes[-1].position]

    def build() -> None:
        leaving = [value for value in made if value in used]
        b.values.update(zip(leaving, _loop(b, stretch, split, leaving)))
        b.inline(delayed, b.values)

    b.replace([*delayed, *nodes], build)


def _loop(b: Rewriter, stretch: Stretch, split: Split, leaving: Sequence[Value]) -> list[Value]:
    batch = stretch.batch
    terms = {value: how for node in stretch.nodes for value, how in sums_in(node, batch).terms.items()}

    def initial(value: Value) -> Value:
        tensor = value.tensor.with_shape(split.dealt_shape(value.shape, batch.rows.get(value)))
        with b.within(value.sharding.manual):
            return empty_total(b, tensor, terms[value]) if value in terms else b.fill(tensor, 0)

    def gathered(part: Part, total: Value, x: Value, value: Value) -> Value:
        """The state after one more part. A value that has no rows and is no sum is the same in all parts."""
        if value in terms:
            return plus_term(b, total, x, terms[value])
        return part.put(total, batch.rows[value], x, {}) if value in batch.rows else x

    def trip(index: Value, state: list[Value]) -> list[Value]:
        part = Part(b, split, index)
        builder, totals = PartBuilder(b, batch, part, b.values.__getitem__), dict(zip(leaving, state))
        for node in stretch.nodes:
            b.cause = node
            builder.build([node])
            for value in node.results:
                if value in totals:
                    totals[value] = gathered(part, totals[value], builder.values[value], value)
        return list(totals.values())

    totals = b.loop(split.parts, [*map(initial, leaving)], trip, **{PARTS: split.parts})
    finished = [b.convert(b.reshape(total, value.shape), value.tensor.dtype) for total, value in zip(totals, leaving)]
    return [
        b.constrain(x, value.sharding, value.open or frozenset()) if value.bound else x
        for x, value in zip(finished, leaving)
    ]
