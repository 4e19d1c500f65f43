"""From a choice for each group to a whole plan, and what the simulator says of it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from ....machine.simulator import Simulation
from ....machine.topology import TimeModel
from ....planners.bucket_sizes import DEFAULT_BYTES, most_unsharded
from ....planners.cost import Cost
from ...plan import Plan
from ...plan_tasks import simulate
from ...rules.rule import Choice
from ..prices import Prices
from ..problem import Problem
from .buckets import BucketSizes
from .cancel import cancel_reshards
from .dataflow import bytes_in
from .order import Overlap, in_order
from .rings import RingFinder, RingOffer, RingOptions, RingSite
from .write import write_plan


class Arrangement(NamedTuple):
    """All that is decided beside the choices."""

    spare_bytes: int
    """What gathered copies that wait for later users may take, and as much again what hides collectives."""
    rotates: bool = True
    """Whether loops may be rotated."""
    rings: frozenset[RingSite] = frozenset()
    """The windowed einsums that the simulator has accepted."""


class Scheduler(NamedTuple):
    """The same choices and the same arrangement always give the same plan."""

    problem: Problem
    prices: Prices
    clock: TimeModel
    rings: RingOptions | None
    keeps_order: bool

    def schedule(self, chosen: Sequence[Choice], arrangement: Arrangement) -> Scheduled:
        return Scheduled(self, chosen, arrangement)


class Scheduled:
    """A plan with what it is made from. It is written, put in order and simulated only once each is asked for."""

    def __init__(self, scheduler: Scheduler, chosen: Sequence[Choice], arrangement: Arrangement) -> None:
        self.chosen, self.arrangement, self.clock, self._scheduler = chosen, arrangement, scheduler.clock, scheduler

    def arranged(self, arrangement: Arrangement) -> Scheduled:
        """The same choices in another arrangement."""
        return Scheduled(self._scheduler, self.chosen, arrangement)

    @functools.cached_property
    def _written_with_offers(self) -> tuple[Plan, Sequence[RingOffer]]:
        (problem, prices, clock, options, _), (spare_bytes, _, accepted) = self._scheduler, self.arrangement
        rings = RingFinder(options, accepted, can_overlap(clock)) if options else None
        plan = write_plan(problem, self.chosen, prices, spare_bytes, rings)
        return plan._replace(body=cancel_reshards(plan.body, prices, spare_bytes)), rings.offers if rings else ()

    @property
    def written(self) -> Plan:
        """In program order and without buckets. It moves the same bytes as the final plan."""
        return self._written_with_offers[0]

    @property
    def ring_offers(self) -> Sequence[RingOffer]:
        return self._written_with_offers[1]

    @functools.cached_property
    def written_cost(self) -> Cost:
        return self.written.body.cost

    @functools.cached_property
    def plan(self) -> Plan:
        body, (spare_bytes, rotates, _), clock = self.written.body, self.arrangement, self.clock
        unsharded = most_unsharded(bytes_in(body.arguments))
        sizes = BucketSizes(DEFAULT_BYTES, unsharded)
        if clock.topology.is_machine:
            sizes = BucketSizes(max(spare_bytes, DEFAULT_BYTES), max(spare_bytes, unsharded), clock)
        overlap = Overlap(spare_bytes, rotates, self._scheduler.keeps_order) if can_overlap(clock) else None
        return self.written._replace(body=in_order(body, sizes, overlap))

    @functools.cached_property
    def simulation(self) -> Simulation:
        return simulate(self.plan, self.clock, self._scheduler.keeps_order)


def can_overlap(clock: TimeModel) -> bool:
    """Whether the machine is known to compute while it communicates."""
    return clock.topology.is_machine and clock.topology.achieved.overlap > 0
