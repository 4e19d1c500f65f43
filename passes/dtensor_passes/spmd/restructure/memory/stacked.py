"""The crossing of a loop over stacked layers and its twin, the backward loop.

The forward loop writes each value that is kept into a stack. The backward loop reads its layer of those stacks, and
runs the other forward ops again. The stacks that the program had before are then read no more, and so are dropped.
Where a loop over rounds holds the one over the layers, it stacks each round's stacks in turn.
"""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass

from ...graph import Node, Region, Value
from ...rules.placement import is_placement
from ...uses import WHILE, inputs_of, needed_for
from ..facts import before_reshapes, is_repeatable
from ..scans import Scan, scans_of, twins
from .crossings import BackwardPass, Crossing, OnHost, lightly_derived
from .duplicates import Duplicates
from .nodes import Rewriter, Values


@dataclass(frozen=True, eq=False, kw_only=True)
class StackedCrossing(Crossing):
    forward_scan: Scan
    backward_scan: Scan

    @property
    def kept_as_written(self) -> list[Value]:
        read = self.firsts(stack.layer for stack in self.backward_scan.reads)
        return [value for value in self.firsts(stack.layer for stack in self.forward_scan.writes) if value in read]

    def install(self, b: Rewriter, again: Set[Node], offloaded: OnHost) -> None:
        kept, stacks = self.kept(again), Values()
        forward, backward = self.forward_scan, self.backward_scan
        b.replace([forward.inner or forward.loop], lambda: stacks.update(zip(kept, self._forward(b, kept, offloaded))))
        b.replace([backward.inner or backward.loop], lambda: self._backward(b, again, stacks, offloaded))
        if forward.inner:
            b.replace([forward.loop], lambda: self._forward_rounds(b, kept, stacks))
            b.replace([backward.loop], lambda: self._backward_rounds(b, stacks))

    def _forward(self, b: Rewriter, kept: list[Value], offloaded: OnHost) -> list[Value]:
        scan = self.forward_scan

        def body(index: Value, state: list[Value]) -> list[Value]:
            stacks = dict(zip(kept, state))

            def keep(values: list[Value]) -> None:
                for value in filter(stacks.__contains__, values):
                    x = b.to_host(b.values[value], offloaded[value]) if value in offloaded else b.values[value]
                    stacks[value] = b.push(stacks[value], x, index)

            keep(scan.body.arguments)
            for node in self.forward:
                b.inline([node], b.values)
                b.cause = node
                keep(node.results)
            return list(stacks.values())

        empty = [b.stack_for(value, scan.layers.count, offloaded.get(value)) for value in kept]
        return b.loop_like(scan.inner or scan.loop, scan.layers, empty, body)

    def _backward(self, b: Rewriter, again: Set[Node], stacks: Values, offloaded: OnHost) -> None:
        scan, layers = self.backward_scan, self.forward_scan.layers

        def body(index: Value, _: list[Value]) -> list[Value]:
            b.values.update(layers.counters_at(b, index))

            def fetch(value: Value) -> Value:
                if value not in stacks:
                    return b.values[value]
                x = b.pick(stacks[value], index)
                return b.from_host(x, offloaded[value]) if value in offloaded else x

            backward = BackwardPass(self, b, again, fetch)
            for node in self.backward:
                backward.copy(node)
            backward.restore(self.returned)
            return []

        b.loop_like(scan.inner or scan.loop, scan.layers, [], body)

    def _forward_rounds(self, b: Rewriter, kept: list[Value], stacks: Values) -> None:
        """The inner loop leaves one round's `stacks`, and this one those of all rounds."""
        scan = self.forward_scan

        def body(index: Value, state: list[Value]) -> list[Value]:
            b.inline(scan.loop.regions[1].nodes, b.values)
            return [b.push(whole, stacks[value], index) for value, whole in zip(kept, state)]

        empty = [b.stack_for(b.stack_for(value, scan.layers.count), scan.rounds.count) for value in kept]
        stacks.update(zip(kept, b.loop_like(scan.loop, scan.rounds, empty, body)))

    def _backward_rounds(self, b: Rewriter, stacks: Values) -> None:
        """Gives the inner loop one round's `stacks`, and what the forward round gave its own, such as the weights."""
        forward, backward = self.forward_scan, self.backward_scan
        around = [node for node in forward.loop.regions[1].nodes if node is not forward.inner]
        given = needed_for([value for node in self.forward for value in inputs_of(node)], around)

        def body(index: Value, _: list[Value]) -> list[Value]:
            b.values.update(forward.rounds.counters_at(b, index))
            stacks.update({value: b.pick(whole, index) for value, whole in stacks.items()})
            b.inline([*given, *backward.loop.regions[1].nodes], b.values)
            return []

        b.loop_like(backward.loop, backward.rounds, [], body)


def stacked_crossings(region: Region) -> list[StackedCrossing]:
    """Of the twins among the region's own loops. No loop is in two of them."""
    scans = [scan for node in region.nodes if node.name == WHILE for scan in scans_of(node)]
    nested, flat = [scan for scan in scans if scan.inner], [scan for scan in scans if not scan.inner]
    found, taken = [], set[Node]()
    for forward, backward in (*twins(nested), *twins(flat)):
        if taken.isdisjoint((forward.loop, backward.loop)) and forward.layers.count * forward.rounds.count > 1:
            taken.update((forward.loop, backward.loop))
            found.append(_crossing(region, forward, backward))
    return [crossing for crossing in found if crossing.needed]


def _crossing(region: Region, forward: Scan, backward: Scan) -> StackedCrossing:
    first_body, second_body = forward.body, backward.body
    duplicates = Duplicates()
    duplicates.add(region.nodes[: region.nodes.index(backward.loop)])
    duplicates.add(first_body.nodes)
    layers = {(duplicates.first(x.whole), *x[2:]): x.layer for x in forward.reads + forward.writes}
    for read in backward.reads:
        if (layer := layers.get((duplicates.first(read.whole), *read[2:]))) and not _is_on_host(layer):
            duplicates.equate(read.layer, layer)
    duplicates.add(second_body.nodes)

    made = {value for node in first_body.nodes for value in node.results}
    own = made.union(first_body.arguments).difference(counter.argument for counter in forward.counters)
    # Constants stay apart, so that a stored recipe does not depend on which of them happen to be equal.
    values = [x for node in first_body.nodes + second_body.nodes for x in node.results if not x.depth]
    first = {x: earlier for x in values if (earlier := duplicates.first(x)) is not x and earlier in own}
    unreduced = {x for x in made if x.sharding.partial}
    return StackedCrossing(
        region=region,
        forward=first_body.nodes,
        backward=second_body.nodes,
        own=own,
        first=first,
        repeatable=set(filter(is_repeatable, first_body.nodes)),
        never_kept=unreduced | lightly_derived(first_body.nodes, lambda value: value not in own),
        returned=second_body.results,
        trips=forward.layers.count * forward.rounds.count,
        may_offload=not forward.inner,
        is_stacked=True,
        forward_scan=forward,
        backward_scan=backward,
    )


def _is_on_host(value: Value) -> bool:
    """The user has offloaded such a stack, and it stays as it is."""
    node = before_reshapes(value).node
    return node is not None and is_placement(node)
