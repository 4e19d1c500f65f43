"""Finds the buffers that lie in the host's memory.

A program marks only its arguments and its copies to the host. As in XLA, a slice of such a buffer is there too, and so
is a stack into which one is written, from before the loop that fills it until after the loop that reads it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from .tasks import BarrierTask, Buffer, ComputeTask, HostTask, LoopTask, Routine, Task, routines_of

VIEWS = {f"stablehlo.{name}" for name in ("slice", "dynamic_slice", "reshape", "broadcast_in_dim", "transpose")}


def move_to_host(routine: Routine) -> None:
    """Marks all of them, and makes their `size`, which is that on the device, 0."""
    tasks = list(_all_tasks(routine))
    copied = [task.writes[0] for task in tasks if type(task) is HostTask]
    pending = [buffer for buffer in (*routine.arguments, *copied) if buffer.on_host]
    followers = defaultdict[Buffer, list[Buffer]](list)
    for task in tasks if pending else ():
        for leader, follower in _ties(task):
            followers[leader].append(follower)
    while pending:
        buffer = pending.pop()
        buffer.on_host, buffer.size = True, 0
        pending += followers.pop(buffer, ())


def _all_tasks(routine: Routine) -> Iterator[Task]:
    yield from routine.tasks
    for task in routine.tasks:
        if type(task) is not ComputeTask:
            for inner in routines_of(task):
                yield from _all_tasks(inner)


def _ties(task: Task) -> Iterator[tuple[Buffer, Buffer]]:
    """Pairs of which the second is on the host if the first is."""
    same: list[tuple[Buffer, Buffer]] = []
    if isinstance(task, LoopTask):
        for state in (task.reads, task.body.arguments, task.body.results):
            same += zip(state, task.writes)
    elif isinstance(task, BarrierTask):
        same += zip(task.reads, task.writes)
    elif isinstance(task, ComputeTask) and task.name == "stablehlo.dynamic_update_slice":
        same.append((task.reads[0], task.writes[0]))
        yield task.reads[1], task.writes[0]
    elif isinstance(task, ComputeTask) and task.name in VIEWS and task.reads:
        yield task.reads[0], task.writes[0]
    yield from same
    yield from ((second, first) for first, second in same)
