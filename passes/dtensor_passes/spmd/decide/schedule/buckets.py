"""Gathers small collectives into buckets, which pay the latency once."""

from __future__ import annotations

import math
from collections.abc import Container, Hashable, Iterable
from typing import NamedTuple

from dtensor_dialect import axes as ax

from ....machine.topology import TimeModel
from ....planners.bucket_sizes import large_enough
from ....planners.cost import Transfer
from ....planners.steps import Shuffle
from ...plan import MoveStep
from .gaps import Gaps

_COMBINABLE = ("all_reduce", "all_gather", "reduce_scatter")
_PACKING_PASSES = 4
"""Packing and unpacking each read and write the bytes once."""


class BucketSizes(NamedTuple):
    """The most bytes of a bucket. One that gathers or scatters holds whole tensors, so it has a second limit."""

    any_kind: float
    unsharded: float
    clock: TimeModel | None = None
    """With a machine, its latencies and rates limit the size too."""

    def most(self, step: MoveStep) -> float:
        """For a bucket of moves like this one; 0 if the move is too large to gain from one."""
        transfers = step.move.route.transfers
        most = self.any_kind if all(t.kind == "all_reduce" for t in transfers) else min(self.any_kind, self.unsharded)
        if self.clock is None:
            return most
        latency = sum(self.clock.seconds(transfer._replace(operand_bytes=0)) for transfer in transfers)
        if self.clock.local_seconds(0, _PACKING_PASSES * size_of(step)) >= latency:
            return 0
        moving = sum(map(self.clock.seconds, transfers)) - latency
        return min(most, large_enough(size_of(step), latency, moving))


def size_of(step: MoveStep) -> int:
    """The bytes of the largest operand or result of its collectives."""
    return max(map(_larger_side, step.move.route.transfers), default=0)


def _larger_side(transfer: Transfer) -> int:
    return transfer.operand_bytes * (ax.count(transfer.axes) if transfer.kind == "all_gather" else 1)


def kind_of(step: MoveStep) -> Hashable | None:
    """Equal for moves that run the same collectives on the same dimensions. None for one that cannot be combined."""
    route, source = step.move.route, step.source
    shuffles = [part for part in route.steps if isinstance(part, Shuffle)]
    if step.move.thin or len(shuffles) < len(route.steps) or not size_of(step):
        return None
    if any(transfer.kind not in _COMBINABLE for transfer in route.transfers):
        return None
    stages = [(tuple(part.stages), _by_dim(part.gained), _by_dim(part.lost)) for part in shuffles]
    return source.value.tensor.dtype, source.sharding.reduction, step.is_repeated, *stages


def _by_dim(changes: Iterable[ax.Axes]) -> Hashable:
    return tuple((dim, axes) for dim, axes in enumerate(changes) if axes)


class _OpenBucket:
    def __init__(self, room: float) -> None:
        self.members: list[int] = []
        self.room, self.opens, self.closes = room, 0, math.inf

    def meets(self, opens: int, closes: int) -> bool:
        return opens <= self.closes and closes >= self.opens


def bucket_moves(gaps: Gaps, moves: Iterable[int], sizes: BucketSizes, hidden: Container[int] = ()) -> list[list[int]]:
    """Each move is in one list, with others of its kind whose windows meet.

    Those that could be `hidden` stay among themselves, or they would add to the wait for one that cannot.
    """
    found, filling = list[list[int]](), dict[Hashable, _OpenBucket]()
    known: dict[Hashable, tuple[Hashable | None, int, float]] = {}
    for index in moves:
        step = gaps.flow.steps[index]
        assert isinstance(step, MoveStep)
        if (key := (id(step.move), step.is_repeated)) not in known:  # A model's layers repeat the same few moves.
            kind = kind_of(step)
            known[key] = kind, size_of(step), 0 if kind is None else sizes.most(step)
        kind, size, most = known[key]
        if size >= most:
            found.append([index])
            continue
        kind = kind, index in hidden
        opens, closes, bucket = gaps.opens[index], gaps.closes[index], filling.get(kind)
        if bucket and not bucket.meets(opens, closes) and closes < bucket.closes:
            kind = kind, "urgent"  # It does not end a bucket that can wait for longer.
            bucket = filling.get(kind)
        if not bucket or size > bucket.room or not bucket.meets(opens, closes):
            bucket = filling[kind] = _OpenBucket(most)
            found.append(bucket.members)
        bucket.members.append(index)
        bucket.room -= size
        bucket.opens, bucket.closes = max(bucket.opens, opens), min(bucket.closes, closes)
    return found
