"""How much memory a plan may take: its budget, or without one a little more than the greedy plan takes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence

from ...machine.host_buffers import VIEWS
from ...planners.bucket_sizes import NEGLIGIBLE_BYTES
from ..graph import Value
from ..plan import Plan
from ..rules.rule import Choice
from .prices import Prices
from .repeats import Net, Repeats
from .schedule.arrange import Arrangement, Scheduled, Scheduler

MEMORY_GROWTH = 1.12
"""Without a budget, the partitioner may raise the greedy plan's peak by this factor, spare memory aside."""


class MemoryLimit:
    """A budget, or no limit at all. `resident` counts the tensors outside the program, which a peak includes."""

    def __init__(self, resident: Mapping[Value, int], budget: int | None) -> None:
        self._resident, self._budget = resident, budget

    @property
    def bytes(self) -> float:
        return math.inf if self._budget is None else self._budget

    def peak(self, scheduled: Scheduled) -> int:
        return scheduled.simulation.peak_bytes + resident_bytes(scheduled.written, self._resident)

    def excess(self, scheduled: Scheduled) -> int:
        return 0 if self._budget is None else max(0, self.peak(scheduled) - self._budget)

    def counted(self, scheduled: Scheduled) -> Scheduled:
        """The plan whose peak counts against the limit."""
        return scheduled


class GrowthLimit(MemoryLimit):
    """Keeps a search without a budget from buying bytes or time with memory. The spare memory does not count."""

    def __init__(
        self, resident: Mapping[Value, int], greedy: Scheduled, groups: Repeats, prices: Prices, scheduler: Scheduler
    ) -> None:
        super().__init__(resident, None)
        self._greedy, self._groups, self._prices, self._scheduler = greedy, groups, prices, scheduler
        self._excesses, self._lean = {greedy: 0}, dict[Scheduled, Scheduled]()

    @property
    def bytes(self) -> float:
        return int(self.peak(self._greedy) * MEMORY_GROWTH) + NEGLIGIBLE_BYTES

    def excess(self, scheduled: Scheduled) -> int:
        if scheduled not in self._excesses:
            self._excesses[scheduled] = 0 if self._cannot_outgrow(scheduled) else self._simulated_excess(scheduled)
        return self._excesses[scheduled]

    def counted(self, scheduled: Scheduled) -> Scheduled:
        if self.peak(scheduled) <= self.bytes:
            return scheduled
        if scheduled not in self._lean:
            self._lean[scheduled] = self._scheduler.schedule(scheduled.chosen, Arrangement(0))
        return self._lean[scheduled]

    def _simulated_excess(self, scheduled: Scheduled) -> int:
        without_spare = self.peak(scheduled) - 2 * scheduled.arrangement.spare_bytes
        return int(max(0, max(self.peak(self.counted(scheduled)), without_spare) - self.bytes))

    def _cannot_outgrow(self, scheduled: Scheduled) -> bool:
        """True if it is within the limit even if all that has grown is alive at its peak. That spares simulations."""
        added = sum(
            len(net.values) * max(0, self._held(net, scheduled.chosen) - self._held(net, self._greedy.chosen))
            for net in self._groups.nets
        )
        if added <= (MEMORY_GROWTH - 1) * self._least_greedy_peak:
            return True
        return (self.peak(scheduled) - added) * MEMORY_GROWTH >= self.peak(scheduled)

    def _held(self, net: Net, chosen: Sequence[Choice]) -> int:
        """The bytes of all the copies of one value."""
        needs = {self._prices.needed(use, chosen[use.decision.group].operands[use.index]) for use in net.uses}
        return sum(map(net.values[0].tensor.shard_bytes, needs | {chosen[net.group].results[net.index]}))

    @functools.cached_property
    def _least_greedy_peak(self) -> int:
        """The most that waits for later matmuls at one time, as activations do for the backward pass."""
        chosen, uses, changes = self._greedy.chosen, self._groups.problem.uses, list[tuple[int, int]]()
        for net in self._groups.nets:
            heavy = [i for i, use in enumerate(net.uses) if chosen[use.decision.group].rule.heavy]
            for value in net.values if heavy else ():
                if value.node and not value.node.regions and value.node.name not in VIEWS and not value.on_host:
                    size = value.tensor.shard_bytes(chosen[net.group].results[net.index])
                    changes += [(value.node.position, size), (uses[value][heavy[-1]].position, -size)]
        return max(itertools.accumulate((change for _, change in sorted(changes)), initial=0))


def resident_bytes(plan: Plan, resident: Mapping[Value, int]) -> int:
    return sum(count * value.tensor.shard_bytes(plan.homes[value]) for value, count in resident.items())
