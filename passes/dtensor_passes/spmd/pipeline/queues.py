"""Brings a carried tensor's micro-batches to the first stage, and takes the finished ones back.

No stage holds the whole batch: stage `k` keeps the `k`th micro-batch of each group in its queue. One group at a time
is put on a carousel, which turns by one stage a tick. The first stage swaps the micro-batch that is due for the one of
the group before that has just been finished. After a full turn that one is on the stage where it belongs.
"""

from __future__ import annotations

from dataclasses import dataclass

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.sharding import Shape

from ...emit.local import Index, along, shape_of
from ...emit.stablehlo import HloOps
from .batch import Rows
from .layer import collect, deal, dealt_shape, micro_shape
from .schedule import Schedule
from .stages import Crossing


@dataclass(frozen=True)
class Queue:
    """The layout of a tensor of this `shape`, with its micro-batches counted by stage and by group."""

    shape: Shape
    rows: Rows
    schedule: Schedule

    @property
    def stage_dim(self) -> int:
        return self.rows.dim + (1 if self.schedule.is_stage_major else 2)

    @property
    def _group_dim(self) -> int:
        return self.rows.dim + (2 if self.schedule.is_stage_major else 1)

    def _dealt(self, *counts: int) -> Shape:
        shape, dim = dealt_shape(self.shape, self.rows, self.schedule), self.rows.dim + 1
        return (*shape[:dim], *counts, *shape[dim + 1 :])

    def entering(self, b: HloOps, x: ir.Value) -> Crossing:
        stages, groups = self.schedule.stages, self.schedule.groups
        x = b.resize(deal(b, x, self.rows, self.schedule), self._dealt(stages * groups))
        counts = (stages, groups) if self.schedule.is_stage_major else (groups, stages)
        return Crossing(b.reshape(x, self._dealt(*counts)), self.stage_dim)

    def left(self, b: HloOps, x: ir.Value) -> ir.Value:
        """Undoes `entering`."""
        x = b.reshape(x, self._dealt(self.schedule.stages * self.schedule.groups))
        return collect(b, b.resize(x, self._dealt(self.schedule.microbatches)), self.rows, self.schedule, self.shape)

    def load(self, b: HloOps, queue: ir.Value, group: Index) -> ir.Value:
        slot = b.block(queue, self._starts(queue, group), along(self._group_dim, 1, shape_of(queue)))
        return b.reshape(slot, micro_shape(self.shape, self.rows, self.schedule))

    def store(self, b: HloOps, queue: ir.Value, group: Index, x: ir.Value) -> ir.Value:
        return b.update(queue, b.reshape(x, along(self._group_dim, 1, shape_of(queue))), self._starts(queue, group))

    def _starts(self, queue: ir.Value, group: Index) -> list[Index]:
        return along(self._group_dim, group, [0] * len(shape_of(queue)))
