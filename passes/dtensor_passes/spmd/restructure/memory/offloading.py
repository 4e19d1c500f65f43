"""Proposes which kept values wait in the host's memory."""

from __future__ import annotations

from collections.abc import Sequence, Set

from ....machine.topology import Topology
from ...graph import Node, Value
from ..facts import is_heavy
from .crossings import Crossing
from .prices import LocalPrices
from .recipe import Offloaded

_LEAST_BYTES = 1 << 16
"""A smaller copy is not worth its launch."""


class Offloading:
    """The link to the host can hide as many bytes as it moves while the forward pass computes its products.

    No more go there than the host has room for.
    """

    def __init__(self, crossings: Sequence[Crossing], prices: LocalPrices, topology: Topology) -> None:
        self._prices, self._host_room = prices, topology.host_room
        seconds = {one: sum(map(prices.running, filter(is_heavy, one.forward))) for one in crossings if one.may_offload}
        self._hidden = {one: seconds[one] * topology.host_bandwidth * topology.achieved.link for one in seconds}
        """For one trip."""
        self.bytes = min(self._host_room, sum(hidden * one.trips for one, hidden in self._hidden.items()))

    def choose(self, again: Set[Node], wanted: float) -> dict[Value, int]:
        """Values that free about the `wanted` bytes, with what each frees. Those that are needed last go first."""
        chosen, on_host = dict[Value, int](), 0
        for crossing, room in self._hidden.items():
            for value in reversed(crossing.kept(again)):
                size, sharding = self._prices.bytes_of(value), self._prices.placed(value)[1]
                fits = size <= room and on_host + size * crossing.trips <= self._host_room
                if on_host < wanted and size >= _LEAST_BYTES and fits and Offloaded.can_spell(sharding):
                    chosen[value] = size * crossing.trips
                    room, on_host = room - size, on_host + chosen[value]
        return chosen
