"""The crossing of layers that are written out one after another.

Nothing says where the forward pass ends, so that is taken to be where the most bytes wait for a later product. The
forward pass is then cut into segments at its narrow places. A segment runs again from what was kept of it, behind a
barrier that waits for the backward pass to get there. Without the barrier a compiler would merge both runs.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace

from ...graph import Node, Region, Value
from ...uses import BARRIER, inputs_of
from ..facts import is_heavy, is_repeatable
from .crossings import BackwardPass, Crossing, OnHost, lightly_derived, read_by
from .duplicates import Duplicates
from .nodes import Rewriter, Values
from .pacing import Pace

_SEGMENT_COUNTS = [2 ** (exponent / 2) for exponent in range(2, 19)]


@dataclass(frozen=True, eq=False, kw_only=True)
class UnstackedCrossing(Crossing):
    segments: Mapping[Node, int]

    def install(self, b: Rewriter, again: Set[Node], offloaded: OnHost) -> None:
        roots = defaultdict[int, list[Value]](list)
        for value in self.needed:
            if value.node and value.node in again:
                roots[self.segments[value.node]].append(value)
        pace = Pace(b.original, self.forward, offloaded) if offloaded and b.original.is_eager else None
        gradients, latest = self._gradients(), list[Value]()
        on_host = self._install_forward(b, offloaded, pace.arrivals() if pace else {})

        def fetch(value: Value) -> Value:
            return b.from_host(on_host[value], offloaded[value]) if value in on_host else b.values[value]

        def build() -> None:
            backward, start = BackwardPass(self, b, again, fetch), len(b.nodes)
            for node in self.backward:
                for value in self.firsts(read_by(node, self.first)):
                    if value.node and value.node in again and (waiting := roots.pop(self.segments[value.node], None)):
                        self._hold_back(b, backward, self.closure(waiting, again)[0], latest)
                backward.copy(node)
                latest[:] = [value for value in node.results if value in gradients][:1] or latest
            if pace:
                b.nodes[start:] = pace.with_early_fetches(b.nodes[start:])

        b.replace(self.backward, build)

    def _install_forward(self, b: Rewriter, offloaded: OnHost, due: Mapping[Value, Node]) -> Values:
        """Drops the duplicates before the turn. Gives the copies on the host, once the forward pass is built.

        Each copy must be done by the end of the product at which it is `due`, or else of the next one. A scheduler
        would else put it off until it is read.
        """
        on_host, leaving = Values(), list[Value]()

        def build(node: Node) -> None:
            if self.is_duplicate(node) and node.name != BARRIER:
                b.values.update({value: b.values[self.first[value]] for value in node.results})
                return
            b.inline([node], b.values)
            if is_heavy(node) and node.results and (done := [x for x in leaving if due.get(x, node) is node]):
                *copies, b.values[node.results[0]] = b.together([*map(on_host.pop, done), b.values[node.results[0]]])
                on_host.update(zip(done, copies))
                del leaving[: len(done)]
            for value in filter(offloaded.__contains__, node.results):
                on_host[value] = b.to_host(b.values[value], offloaded[value])
                leaving.append(value)

        for node in self.forward:
            if offloaded or self.is_duplicate(node):
                b.replace([node], functools.partial(build, node))
        return on_host

    def _gradients(self) -> set[Value]:
        """The values between two products of the backward pass. A segment may wait for any of them.

        A weight that a checkpoint casts again is none, since that could be there from the start.
        """
        found = set[Value]()
        for node in self.backward:
            if node.name == BARRIER:
                found.update(result for operand, result in zip(node.operands, node.results) if operand in found)
            elif not self.is_duplicate(node) and (is_heavy(node) or not found.isdisjoint(inputs_of(node))):
                found.update(value for value in node.results if value not in self.first and not value.tensor.is_token)
        return found & feeding_products(self.backward, {})

    def _hold_back(self, b: Rewriter, backward: BackwardPass, nodes: list[Node], until: list[Value]) -> None:
        """Has the inputs of these nodes wait for the values `until`. Weights need not wait, if other inputs do."""
        made, held = {value for node in nodes for value in node.results}, dict[Value, None]()
        for node in nodes:
            inputs = self.firsts(inputs_of(node))
            kept = [value for value in inputs if value in self.own] or [value for value in inputs if not value.depth]
            held.update(dict.fromkeys(value for value in kept if value not in made))
        if until and held:
            late = b.together([*(b.values[value] for value in until), *map(backward.at_hand, held)])
            b.values.update(zip(until, late))
            backward.restored.update(zip(held, late[len(until) :]))


def unstacked_crossing(region: Region) -> UnstackedCrossing | None:
    nodes, duplicates = region.nodes, Duplicates()
    if sum(map(is_heavy, nodes)) < 2:
        return None
    duplicates.add(nodes)
    made = {value for node in nodes for value in node.results}
    activations = made - lightly_derived(nodes, lambda value: value not in made)
    same = {value: duplicates.first(value) for value in made.difference(region.results)}
    same = {value: first for value, first in same.items() if first is not value and first in activations}
    wanted = feeding_products(nodes, same)
    readers = [node if is_heavy(node) or wanted.intersection(node.results) else None for node in nodes]
    waiting = _live_bytes(nodes, readers, activations, same)
    turn = waiting.index(max(waiting)) + 1
    forward, backward = nodes[:turn], nodes[turn:]
    own = activations.intersection(value for node in forward for value in node.results)
    first = {value: first for value, first in same.items() if first in own}
    plain = UnstackedCrossing(
        region=region, forward=forward, backward=backward, own=own, first=first, repeatable=set(), segments={}
    )

    needed = set(plain.needed)
    stored = [sum(value.tensor.bytes for value in node.results if value in needed) for node in forward]
    ends = _segment_ends(list(itertools.accumulate(stored)), _live_bytes(forward, forward, own, first))
    segments = {node: bisect.bisect_left(ends, index) for index, node in enumerate(forward)}
    # The backward pass starts with the last segment, so there is no time in which that could be absent.
    repeatable = {node for node in forward if segments[node] < len(ends) and is_repeatable(node)}
    for node in forward:
        sources = (value.node for value in plain.firsts(inputs_of(node)) if value in own and value.node)
        repeatable.difference_update(source for source in sources if segments[source] != segments[node])
    return replace(plain, repeatable=repeatable, segments=segments) if needed else None


def feeding_products(nodes: Sequence[Node], same: Mapping[Value, Value]) -> set[Value]:
    """The values that some product is computed from, with each duplicate taken for its first occurrence."""
    wanted: set[Value] = set()
    for node in reversed(nodes):
        if is_heavy(node) or not wanted.isdisjoint(node.results):
            wanted.update(same.get(value, value) for value in read_by(node, same))
    return wanted


def _live_bytes(
    nodes: Sequence[Node], readers: Sequence[Node | None], counted: Set[Value], same: Mapping[Value, Value]
) -> list[int]:
    """After each node, the bytes of the `counted` values that one of the later `readers` still needs."""
    last = {same.get(x, x): index for index, node in enumerate(readers) if node for x in read_by(node, same)}
    changes = [0] * len(nodes)
    for index, node in enumerate(nodes):
        for value in node.results:
            if value in counted and value in last:
                changes[index] += value.tensor.bytes
                changes[last[value]] -= value.tensor.bytes
    return list(itertools.accumulate(changes))


def _segment_ends(stored: Sequence[int], widths: Sequence[int]) -> list[int]:
    """The nodes after which to cut, so that what passes the cuts, and what the largest segment stores, is least.

    `stored` is the running total of the bytes that the backward pass needs, and `widths` what passes each place.
    """

    def cuts(size: float) -> list[int]:
        found, start, done = list[int](), 0, 0
        while stored[-1] - done > size:
            low = bisect.bisect_right(stored, done + size / 2, start)
            high = max(low + 1, bisect.bisect_right(stored, done + size, start))
            found.append(end := min(reversed(range(low, high)), key=widths.__getitem__))
            start, done = end + 1, stored[end]
        return found

    def held(ends: list[int]) -> int:
        totals = [0, *(stored[end] for end in ends), stored[-1]]
        return sum(widths[end] for end in ends) + max(after - before for before, after in itertools.pairwise(totals))

    return min((cuts(stored[-1] / count) for count in _SEGMENT_COUNTS), key=held)
