"""The one model of a step's time and memory. The search, budgets, auto-sharding and the report all ask it.

tasks ─ kernel_fusion.py ─► launches ─ order.py, timeline.py ─► events ─ memory.py ─► bytes at each moment
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from .host_buffers import move_to_host
from .kernel_fusion import fuse
from .memory import MemoryUse, memory_of
from .order import as_written, hiding_latency
from .tasks import Routine
from .timeline import timeline_of
from .topology import Topology


class Outcome(NamedTuple):
    """Orders plans. The smallest wins, field by field."""

    bytes_over_budget: int
    seconds: float
    collectives: float


class Simulation:
    """One run of a routine on one device. Its memory is worked out only when it is asked for.

    Where communication can be hidden, XLA's scheduler reorders the tasks to do so. `keeps_order` is for other engines.
    """

    def __init__(self, routine: Routine, topology: Topology, keeps_order: bool = False) -> None:
        move_to_host(routine)
        order = as_written if keeps_order or not topology.achieved.overlap else hiding_latency
        self.timeline = timeline_of(fuse(routine, topology.copies_slices), topology, order)
        self.totals = self.timeline.totals
        self.seconds = self.totals.seconds

    @functools.cached_property
    def memory(self) -> MemoryUse:
        return memory_of(self.timeline)

    @property
    def peak_bytes(self) -> int:
        return self.memory.peak.bytes

    def outcome(self, budget: int | None = None) -> Outcome:
        """Seconds are rounded to nine digits, so that the order of a sum decides nothing."""
        excess = 0 if budget is None else max(0, self.peak_bytes - budget)
        return Outcome(excess, float(f"{self.seconds:.8e}"), self.totals.collectives)
