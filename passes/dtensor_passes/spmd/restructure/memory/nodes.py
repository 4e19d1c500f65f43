"""The nodes that the rewrites for a budget build: second runs, stacks, and moves to the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from dtensor_dialect.sharding import Sharding

from ....planners.dtypes import I32
from ...build import GraphCopier
from ...graph import Graph, Node, Region, Value
from ..scans import Trips

AGAIN = "$again"
"""Marks a node that computes a value of the forward pass again."""

Values: TypeAlias = dict[Value, Value]
"""For the values of the old graph, those of the new one."""


class Rewriter(GraphCopier):
    @property
    def original(self) -> Graph:
        return self._graph

    def again(self, node: Node, values: Values) -> None:
        """Copies a node of the forward pass into the backward pass."""
        self.inline([node], values)
        for new in Region([], self.nodes[-1:], []).walk():
            new.edits = {**new.edits, AGAIN: True}

    def loop_like(
        self, node: Node, trips: Trips, more: Sequence[Value], body: Callable[[Value, list[Value]], Sequence[Value]]
    ) -> list[Value]:
        """A copy of a loop that has `more` state, whose last values it gives.

        `body` gets the index of the layer and that state. It builds the old nodes, and gives the next of that state.
        """
        counter, values = trips.counters[0], self.values
        (condition, trip), count = node.regions, len(node.operands)

        def region(old: Region, build: Callable[[list[Value]], Sequence[Value]]) -> Region:
            def with_arguments(arguments: list[Value]) -> list[Value]:
                values.update(zip(old.arguments, arguments))
                added = build(arguments[count:])
                return [*(values[value] for value in old.results), *added]

            return self.region([*map(self.twin, [*old.arguments, *more])], with_arguments)

        def test(_: list[Value]) -> list[Value]:
            self.inline(condition.nodes, values)
            return []

        def step(state: list[Value]) -> Sequence[Value]:
            number = self.convert(values[counter.argument], I32)
            number = self.like("subtract", number, counter.start) if counter.start else number
            number = number if counter.step == 1 else self.like("divide", number, counter.step)
            return body(trips.visited(self, number), state)

        with self.within(counter.argument.sharding.manual):
            regions = region(condition, test), region(trip, step)
        results = self.copy(node, [*(values[value] for value in node.operands), *more], regions=regions)
        values.update(zip(node.results, results))
        results += [self.twin(value, node=self.nodes[-1]) for value in more]
        return results[count:]

    def together(self, values: Sequence[Value]) -> list[Value]:
        """The values behind a barrier, split as they were."""
        late = self.barrier(values)
        for old, new in zip(values, late):
            new.sharding, new.bound, new.open = old.sharding, old.bound, old.open
        return late

    def to_host(self, x: Value, sharding: Sharding) -> Value:
        return self._placed(self.constrain(x, sharding), "pinned_host", sharding)

    def from_host(self, x: Value, sharding: Sharding) -> Value:
        return self._placed(x, "device", sharding)

    def _placed(self, x: Value, memory: str, sharding: Sharding) -> Value:
        """Its sharding binds, since no collective reads the host's memory."""
        result = self.place(x, memory)
        result.bind(sharding)
        return result

    def stack_for(self, value: Value, count: int, sharding: Sharding | None = None) -> Value:
        """Zeros, with room for `count` values like this one. Its advice is `sharding`, or else theirs."""
        stack, sharding = self.fill(value.tensor.with_shape((count, *value.shape)), 0), sharding or value.sharding
        stack.sharding = stack.sharding._replace(dims=((), *sharding.dims), manual=sharding.manual)
        return stack

    def push(self, stack: Value, x: Value, index: Value) -> Value:
        return self.update(stack, self.reshape(x, (1, *x.shape)), [index, *[0] * len(x.shape)])

    def pick(self, stack: Value, index: Value) -> Value:
        shape = stack.shape[1:]
        return self.reshape(self.block(stack, [index, *[0] * len(shape)], (1, *shape)), shape)
