"""What one device runs, in the simulator's terms. A plan and a per-device module are both read into these.

    %g = all_gather %w          CollectiveTask("all_gather", [w], [g], tag, span)
    %y = dot %x, %g             ComputeTask("stablehlo.dot_general", [x, g], [y], tag, attributes)

Each buffer is written by one task, or is an argument of a routine. A routine inside a loop or a branch may also read
the buffers around it. A `tag` says where something came from; the simulator only hands it back.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from ..planners.dtypes import Dtype
from ..planners.timetable import Timetable, job_of
from .links import Span

UPDATES = "$updates"
"""Marks a kernel that starts a total with its one operand, or joins its second to the total in place.

It has the bytes of the total that are touched for each one of that operand."""


class Shard(NamedTuple):
    """The type of a value on one device."""

    shape: tuple[int, ...]
    dtype: Dtype
    size: int
    """In bytes."""

    @staticmethod
    def of(shape: Sequence[int], dtype: Dtype) -> Shard:
        return Shard(tuple(shape), dtype, math.prod(shape) * dtype.itemsize)


class Buffer:
    """A value on one device. It takes `size` bytes of the device's memory, unless it is fused away."""

    __slots__ = ("on_host", "shard", "size", "tag")

    def __init__(self, shard: Shard, tag: Any = None, on_host: bool = False) -> None:
        self.shard, self.size, self.tag, self.on_host = shard, shard.size, tag, on_host


@dataclass(eq=False, slots=True)
class ComputeTask:
    """A local op, by its name in MLIR. `flops` are given where the name and the attributes do not tell them."""

    name: str
    reads: Sequence[Buffer]
    writes: Sequence[Buffer]
    tag: Any
    attributes: Mapping[str, Any] = field(default_factory=dict)
    flops: float | None = None


@dataclass(eq=False, slots=True)
class CollectiveTask:
    """One collective, such as "all_reduce". With several operands it is a bucket, which pays the latency once."""

    name: str
    reads: Sequence[Buffer]
    writes: Sequence[Buffer]
    tag: Any
    span: Span
    operand_bytes: float | None = None
    """What it sends, if that is not the whole of its operands."""

    @property
    def sent(self) -> float:
        return sum([buffer.size for buffer in self.reads]) if self.operand_bytes is None else self.operand_bytes


@dataclass(eq=False, slots=True)
class HostTask:
    """A copy to or from the host's memory. The buffer that it writes says which."""

    reads: Sequence[Buffer]
    writes: Sequence[Buffer]
    tag: Any


@dataclass(eq=False, slots=True)
class BarrierTask:
    """Gives each operand a second name, which is there only once all operands are. Nothing is fused across it."""

    reads: Sequence[Buffer]
    writes: Sequence[Buffer]
    tag: Any


@dataclass(eq=False, slots=True)
class LoopTask:
    """It reads the first state and writes the last. A loop of unknown length counts as one trip.

    If its `attributes` mark it as a pipeline, each trip is a tick of a timetable.
    """

    reads: Sequence[Buffer]
    writes: Sequence[Buffer]
    tag: Any
    body: Routine
    trips: int | None
    condition: Routine | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def timetable(self) -> Timetable | None:
        table = Timetable.of(self.attributes)
        return table if table and table.ticks == self.trips else None


@dataclass(eq=False, slots=True)
class BranchTask:
    """A conditional. It counts as its slowest branch. Its `attributes` may mark the first as a pipeline's job."""

    reads: Sequence[Buffer]
    writes: Sequence[Buffer]
    tag: Any
    branches: Sequence[Routine]
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def job(self) -> str | None:
        return job_of(self.attributes)


Task: TypeAlias = ComputeTask | CollectiveTask | HostTask | BarrierTask | LoopTask | BranchTask


class Routine(NamedTuple):
    """A function, or the body of a loop or of a branch."""

    arguments: Sequence[Buffer]
    tasks: Sequence[Task]
    results: Sequence[Buffer]
    donated: Collection[Buffer] = ()
    """The arguments of a function whose memory its results may take over."""


def routines_of(task: Task) -> Sequence[Routine]:
    """A loop's body and then its condition, or the branches."""
    if isinstance(task, LoopTask):
        return [task.body, task.condition] if task.condition else [task.body]
    return task.branches if isinstance(task, BranchTask) else ()


_TO_HOST = {"MoveToHost": True, "MoveToDevice": False}


def local_task(
    name: str,
    reads: Sequence[Buffer],
    writes: Sequence[Buffer],
    tag: Any,
    attributes: Mapping[str, Any],
    flops: float | None = None,
) -> Task:
    """The task of any op that is no collective and has no body to run."""
    if name == "stablehlo.optimization_barrier":
        return BarrierTask(reads, writes, tag)
    if name == "stablehlo.custom_call" and len(reads) == len(writes) == 1:
        to_host = _TO_HOST.get(target := attributes.get("call_target_name", ""))
        if target == "annotate_device_placement":
            to_host = is_host_memory(attributes.get("mhlo.frontend_attributes", {}).get("_xla_buffer_placement"))
        if to_host is not None:
            writes[0].on_host = to_host
            return HostTask(reads, writes, tag)
    return ComputeTask(name, reads, writes, tag, attributes, flops)


def is_host_memory(kind: str | None) -> bool:
    """Of one of JAX's kinds of memory, such as "pinned_host"."""
    return kind in ("pinned_host", "unpinned_host")
