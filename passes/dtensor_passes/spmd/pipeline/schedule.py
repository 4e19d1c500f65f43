"""The arithmetic of a pipeline: which rows form a micro-batch, and when each stage works on it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from ...planners.window import ceil_div

_NEARLY_AS_FAST = 1.005


class Schedule(NamedTuple):
    """Micro-batches go in groups of `stages`, and a group finishes all its rounds before the next one starts.

    With 2 stages, 2 rounds and the micro-batches a to d:

        tick      0  1  2  3  4  5  6  7  8
        stage 0   a  b  a' b' c  d  c' d' .
        stage 1   .  a  b  a' b' c  d  c' d'

    The batch is first cut into `shards`, as data parallelism cuts it, and a micro-batch takes `rows` from each of them.
    """

    stages: int
    rounds: int
    microbatches: int
    batch: int
    shards: int

    @property
    def rows(self) -> int:
        return ceil_div(self.batch // self.shards, self.microbatches)

    @property
    def size(self) -> int:
        """Of a micro-batch."""
        return self.shards * self.rows

    @property
    def is_padded(self) -> bool:
        return self.size * self.microbatches != self.batch

    @property
    def groups(self) -> int:
        return ceil_div(self.microbatches, self.stages)

    @property
    def is_stage_major(self) -> bool:
        """Whether the micro-batches that one stage keeps are neighbours in the batch. That needs full groups."""
        return self.microbatches % self.stages == 0

    @property
    def ticks(self) -> int:
        return self.groups * self.stages * self.rounds + (self.microbatches - 1) % self.stages


def with_count(schedule: Schedule, microbatches: int) -> Schedule:
    """There are no more micro-batches than rows. If they are too small for all data shards, fewer are used."""
    count, shards = min(microbatches, schedule.batch), schedule.shards
    shards = max(n for n in range(1, shards + 1) if shards % n == 0 and schedule.batch // n >= count)
    return schedule._replace(microbatches=count, shards=shards)


def by_bubble(schedule: Schedule) -> Schedule:
    """At least 2(stages - 1) micro-batches where the batch allows, so that at most a third of the ticks are idle."""
    rows, least = schedule.batch // schedule.shards, 2 * (schedule.stages - 1)
    if rows <= least:
        return with_count(schedule, rows)
    exact = [count for count in range(least, 4 * least + 1) if rows % count == 0]
    full_groups = [count for count in exact if schedule.rounds == 1 or count % schedule.stages == 0]
    return with_count(schedule, [*full_groups, *exact, ceil_div(rows, rows // least)][0])


def by_time(schedule: Schedule, tick_seconds: Callable[[float], float]) -> Schedule:
    """The fewest micro-batches that are nearly the fastest. `tick_seconds` takes a micro-batch's share of the batch."""
    rows = schedule.batch // schedule.shards
    small = range(1, math.isqrt(rows) + 2)
    counts = {min(count, rows) for n in small for count in (n, ceil_div(rows, n))}
    options = [with_count(schedule, count) for count in sorted(counts)]
    seconds = [option.ticks * tick_seconds(option.size / option.batch) for option in options]
    return next(option for option, time in zip(options, seconds) if time <= _NEARLY_AS_FAST * min(seconds))
