"""Gives a budget's search the graphs of a program in parts."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from dtensor_lower.torch._planning.graph import Built
from dtensor_lower.torch._planning.parts import Marked
from dtensor_lower.torch._planning.stretches import Anchor, RowGraph, Stretch
from dtensor_lower.torch._recording.program import Program
from dtensor_passes.spmd.graph import Graph, Node, Value
from dtensor_passes.spmd.read.propagate import propagate
from dtensor_passes.spmd.restructure.memory.parts import CUTTER
from dtensor_passes.spmd.restructure.memory.prices import LocalPrices
from dtensor_passes.spmd.restructure.memory.stretches import Parts

_MOST_PARTS = 32


class ProgramCutter:
    """For one mesh. Its `Parts` have the index of the anchor's op for a position, and one row for each part."""

    def __init__(
        self, program: Program, rows: Callable[[], RowGraph], build: Callable[[Marked, Mapping[str, Any]], Built]
    ) -> None:
        self._program, self._rows, self._build = program, rows, build
        self._whole = build(Marked(program, {}), {CUTTER: self})

    def built(self, stretch: Stretch | None) -> Built:
        """The graph of a stretch is a new one each time."""
        return self._build(stretch.applied_to(self._program), {}) if stretch else self._whole

    def stretch(self, parts: Parts) -> Stretch:
        return self._rows().stretch(Anchor(parts.position, parts.dim), parts.batch)

    def wide_parts(self, graph: Graph, seed: Value, count: int, prices: LocalPrices) -> Parts | None:
        """Their number is a power of two, which divides most shards."""
        assert seed.node and seed.node.source
        nodes, found = _by_origin(graph), []
        for (op, dim), size in self._rows().anchors(seed.node.source.number):
            whole = self._program.forms[self._program.ops[op].used[0]].shape  # Logits that are dropped have no node.
            rows = (prices.shard_shape(nodes[op].results[0]) if op in nodes else whole)[dim]
            parts = min(1 << (count - 1).bit_length(), 1 << rows.bit_length() - 1, _MOST_PARTS)
            found += [(size - size // parts, Parts(op, 0, dim, parts, 1, 1, True))] * (parts > 1)
        return max(found, key=lambda pair: pair[0])[1] if found else None

    def in_parts(self, graph: Graph, parts: Parts) -> Graph:
        new, nodes = self.built(self.stretch(parts)).graph, _by_origin(graph)
        models = dict(zip(new.body.arguments + new.body.results, graph.body.arguments + graph.body.results))
        for node in new.body.nodes:
            if node.source and node.source.number in nodes:
                models.update(zip(node.results, nodes[node.source.number].results))
        for value, model in models.items():
            value.sharding, value.open = model.sharding, model.open
        propagate(new.body, {value for node in new.body.nodes for value in node.results if value not in models})
        return new


def _by_origin(graph: Graph) -> dict[int, Node]:
    return {node.source.number: node for node in graph.body.nodes if node.source and not node.is_built}
