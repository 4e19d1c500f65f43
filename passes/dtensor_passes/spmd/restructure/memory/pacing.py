"""When copies to and from the host start and end, for a runtime that runs a step's ops as they stand."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence

from ...decide.choices import unsplit
from ...graph import Graph, Node, Value
from ...rules.placement import goes_to_host, is_placement
from ..facts import is_heavy

HOST_RATE = "$host_rate"
"""The attribute of an eager graph's function with the bytes that the host's link moves in the time of one flop."""


class Pace:
    """Time is counted in the flops of products. Offloading has seen to it that the forward pass can hide all copies."""

    def __init__(self, graph: Graph, forward: Sequence[Node], offloaded: Collection[Value]) -> None:
        self._forward, self._offloaded, self._times = forward, offloaded, _clock(forward)
        least = sum(value.tensor.bytes for value in offloaded) / max(1, self._times[-1])
        self._rate = max(least, graph.function.attributes[HOST_RATE])

    def arrivals(self) -> dict[Value, Node]:
        """For each value, the product by whose end it is on the host."""
        timed = list(zip(self._forward, self._times))
        made = {value: now for node, now in timed for value in node.results if value in self._offloaded}
        ends = (min(end, self._times[-1]) for end in self._queued(made.items()))
        return {value: self._forward[bisect.bisect_left(self._times, end)] for value, end in zip(made, ends)}

    def with_early_fetches(self, backward: Sequence[Node]) -> list[Node]:
        """Each copy from the host starts in time for the place where it stood."""
        clock = _clock(backward)
        times: dict[Node, float] = dict(zip(backward, clock))
        fetches = [node for node in reversed(backward) if is_placement(node) and not goes_to_host(node)]
        times.update(zip(fetches, (-end for end in self._queued((x.results[0], -times[x]) for x in fetches))))
        return sorted(backward, key=times.__getitem__)

    def _queued(self, copies: Iterable[tuple[Value, float]]) -> Iterator[float]:
        """When each ends, if they take turns. Each comes with its earliest start."""
        now = -math.inf
        for value, start in copies:
            yield (now := max(now, start) + value.tensor.bytes / self._rate)


def _clock(nodes: Sequence[Node]) -> list[int]:
    """The time after each node."""
    flops = (node.rules[0].flops(node, unsplit(node, node.rules[0])) if is_heavy(node) else 0 for node in nodes)
    return list(itertools.accumulate(flops))
