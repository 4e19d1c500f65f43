"""A device's memory along a timeline, found by assigning buffers much as XLA does.

Arguments and results have their memory for the whole program, and a donated argument shares its own with a result.
Any other buffer that is not fused takes memory from its launch to its last reader, unless it can borrow that of a
result that is yet to be computed.
"""

from __future__ import annotations

import bisect
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from .kernel_fusion import Launch
from .tasks import BarrierTask, Buffer, ComputeTask, LoopTask, Task
from .timeline import Event, Run, Timeline

_GAPS = 0.1
"""The share by which gaps enlarge the temporary buffers beyond the largest."""
_INDEX_BYTES = 4
_MAX_LENT_RATIO = 4
"""A result's memory is not lent to a buffer this many times smaller, since a larger one may come."""


class Moment(NamedTuple):
    """The memory in use while a task runs. The first moment has no task: it is the start of the program."""

    bytes: int
    task: Task | None
    seconds: float
    """For how long, over all trips of the loops around it."""


class Holder(NamedTuple):
    """A buffer that has memory of its own at the peak. `task` wrote it, and is None for an argument."""

    role: Literal["argument", "result", "temporary"]
    buffer: Buffer
    task: Task | None


class MemoryUse(NamedTuple):
    """There is one moment for each launch, with a loop's body once. The holders come largest first."""

    moments: Sequence[Moment]
    peak: Moment
    holders: Sequence[Holder]
    host_bytes: int
    """The most that the device keeps in its host's memory."""


@dataclass(eq=False, slots=True)
class _Allocation:
    """Memory that is in use from the moment `start` to the moment `end`, both included. `buffer` is the first in it."""

    buffer: Buffer
    task: Task | None
    size: int
    start: int
    end: int
    is_writable: bool = True


def memory_of(timeline: Timeline) -> MemoryUse:
    routine, tracker = timeline.fused.routine, _Tracker()
    donated = set(routine.donated)
    arguments = [_Allocation(x, None, x.size, 0, 0, x in donated) for x in routine.arguments]
    results = tracker.follow(Run(timeline, 1), dict(zip(routine.arguments, arguments)))
    own_results, heap = _assign(arguments, results, tracker.allocations)
    changes = [0] * (len(tracker.tasks) + 1)
    for allocation in heap:
        changes[allocation.start] += allocation.size
        changes[allocation.end + 1] -= allocation.size
    fixed = sum(allocation.size for allocation in arguments + own_results)
    largest = max((allocation.size for allocation in heap), default=0)
    used = [fixed + size + int(max(0, size - largest) * _GAPS) for size in itertools.accumulate(changes)]
    moments, peak = [*map(Moment, used, tracker.tasks, tracker.seconds)], used.index(max(used))
    holders = [
        *(Holder("argument", x.buffer, x.task) for x in arguments if x.size),
        *(Holder("result", x.buffer, x.task) for x in own_results if x.size),
        *(Holder("temporary", x.buffer, x.task) for x in heap if x.size and x.start <= peak <= x.end),
    ]
    holders.sort(key=lambda holder: -holder.buffer.size)
    return MemoryUse(moments, moments[peak], holders, _host_bytes(arguments + tracker.allocations))


def _host_bytes(allocations: Sequence[_Allocation]) -> int:
    on_host = [x for x in allocations if x.buffer.on_host]
    changes = [(x.start, x.buffer.shard.size) for x in on_host] + [(x.end + 1, -x.buffer.shard.size) for x in on_host]
    return max(itertools.accumulate(change for _, change in sorted(changes)), default=0)


def _scratch_bytes(task: ComputeTask) -> int:
    """The memory that an op needs only while it runs."""
    if task.name == "stablehlo.convolution":  # Its library wants the tensors in layouts of its own.
        return sum(buffer.size for buffer in (*task.reads, *task.writes))
    if task.name == "stablehlo.select_and_scatter":  # It searches the operand's elements together with their indices.
        shape, _, size = task.reads[0].shard
        return size + len(shape) * math.prod(shape) * _INDEX_BYTES
    return 0


class _Tracker:
    """Follows a timeline, and finds the allocations that its launches need."""

    def __init__(self) -> None:
        self.tasks: list[Task | None] = [None]
        self.seconds = [0.0]
        """Both have an entry for each moment."""
        self.allocations: list[_Allocation] = []
        self._homes: dict[Buffer, _Allocation] = {}
        self._now = 0

    def follow(self, run: Run, given: dict[Buffer, _Allocation]) -> list[_Allocation]:
        """Gives the allocations of the routine's results. It may write over those `given`, once it has read them."""
        fused, homes = run.timeline.fused, self._homes
        homes.update(given)
        unread = defaultdict[Buffer | None, int](int)  # How many launches are still to read each buffer.
        for buffer in itertools.chain(fused.results, *[launch.reads for launch in fused.launches]):
            unread[buffer] += 1
        # The same for each of the routine's own allocations, which may hold a buffer under several names.
        pending = defaultdict[_Allocation, int](int)
        for buffer, home in given.items():
            pending[home] += unread[buffer]
        for event in run.timeline.events:
            launch, before = event.launch, self._now
            if event.activity == "wait":
                self._keep([*launch.reads, *launch.task.writes])
                self.seconds[-1] += event.seconds * run.times
                continue
            spent = []
            for buffer in launch.reads:
                if (found := homes.get(buffer)) in pending and found:
                    pending[found] -= 1
                    if not pending[found] and found.is_writable:
                        spent.append(found)
            self.tasks.append(launch.task)
            self.seconds.append(event.seconds * run.times if event.activity in ("matmul", "compute") else 0)
            self._now += 1
            for buffer, home in zip(launch.task.writes, self._run(event, run.times, spent)):
                homes[buffer] = home
                if home in pending or home.start > before:
                    pending[home] += unread[buffer]
        self._keep([buffer for buffer in fused.results if buffer])
        return [self._home(stored, buffer) for stored, buffer in zip(fused.results, fused.routine.results)]

    def _run(self, event: Event, times: float, spent: list[_Allocation]) -> list[_Allocation]:
        """The allocations of the task's results. Nothing reads the `spent` ones after it."""
        launch, task = event.launch, event.launch.task
        if event.runs:
            runs = [Run(timeline, times * count) for timeline, count in event.runs]
            return self._loop(launch, runs[0], spent) if isinstance(task, LoopTask) else self._branches(runs, spent)
        if isinstance(task, BarrierTask):
            self._keep(launch.reads)
            return [*map(self._home, launch.operands, task.reads)]
        self._keep(launch.reads)
        if isinstance(task, ComputeTask) and (scratch := _scratch_bytes(task)):
            self._new(Buffer(task.reads[0].shard._replace(size=scratch)), task)
        if spent and launch.overwritable:
            overwritable, size = [self._homes.get(buffer) for buffer in launch.overwritable], task.writes[0].size
            if reused := next((home for home in spent if home.size == size and home in overwritable), None):
                return [reused, *[self._new(buffer, task) for buffer in task.writes[1:]]]
        return [self._new(buffer, task) for buffer in task.writes]

    def _branches(self, runs: list[Run], spent: list[_Allocation]) -> list[_Allocation]:
        """The results stay where the branch that counts has put them, which may be in place of what it reads."""
        for run in sorted(runs, key=lambda run: run.times):
            homes = ((buffer, self._homes.get(buffer)) for buffer in run.timeline.fused.captured)
            results = self.follow(run, {buffer: home for buffer, home in homes if home and home in spent})
        return results

    def _loop(self, launch: Launch, body: Run, spent: list[_Allocation]) -> list[_Allocation]:
        """The state is updated in place, and what is only handed on is not copied."""
        task, routine, start = launch.task, body.timeline.fused.routine, self._now
        state, changed, free = list[_Allocation](), set[int](), set(spent)
        firsts = [*map(self._home, launch.operands, task.reads)]
        pairs = zip(routine.arguments, routine.results, body.timeline.fused.results)
        stays = [old is new or old is stored for old, new, stored in pairs]
        free -= set(itertools.compress(firsts, stays))
        for index, first in enumerate(firsts):
            if not stays[index]:
                changed.add(index)
            state.append(first if stays[index] or first in free else self._new(task.writes[index], task))
            free.discard(first)
        inside = [_Allocation(x.buffer, x.task, x.size, start, start, i in changed) for i, x in enumerate(state)]
        for index, new_home in enumerate(self.follow(body, dict(zip(routine.arguments, inside)))):
            if index in changed and inside[index].end < new_home.start:
                new_home.end = new_home.start - 1  # It is written straight into the state.
        self._keep(launch.reads)
        for home in state:
            home.end = self._now
        return state

    def _new(self, buffer: Buffer, task: Task) -> _Allocation:
        self.allocations.append(allocation := _Allocation(buffer, task, buffer.size, self._now, self._now))
        return allocation

    def _keep(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            if home := self._homes.get(buffer):
                home.end = self._now

    def _home(self, stored: Buffer | None, buffer: Buffer) -> _Allocation:
        """A constant has no allocation, and so gets one that is not counted."""
        return (stored and self._homes.get(stored)) or _Allocation(buffer, None, buffer.size, 0, 0, False)


def _assign(
    arguments: list[_Allocation], results: list[_Allocation], allocations: list[_Allocation]
) -> tuple[list[_Allocation], list[_Allocation]]:
    """The results that find no donated argument to share with, and the allocations that need temporary memory."""
    in_place = {argument for argument in arguments if argument.is_writable}.intersection(results)
    donors = defaultdict[int, list[int]](list)
    for argument in sorted(arguments, key=lambda argument: argument.end):
        if argument.is_writable and argument not in in_place:
            donors[argument.size].append(argument.end)
    own, placed, vacancies = list[_Allocation](), set[_Allocation](), list[_Vacancy]()
    for result in sorted(results, key=lambda result: -result.start):
        if result in in_place:
            in_place.remove(result)
            continue
        free_from = 0
        if ends := donors[result.size]:
            free_from = ends.pop(max(0, bisect.bisect_left(ends, result.start) - 1)) + 1
        else:
            own.append(result)
        if free_from <= result.start:  # Otherwise the result waits elsewhere, and is copied in the end.
            placed.add(result)
            vacancies.append(_Vacancy(free_from, result.size, result.start - 1))
    return own, _without_room(vacancies, [x for x in allocations if x not in placed and x.start <= x.end])


class _Vacancy(NamedTuple):
    """The memory of a result, while it holds nothing."""

    start: int
    size: int
    end: int


def _without_room(coming: list[_Vacancy], allocations: list[_Allocation]) -> list[_Allocation]:
    """Lends each allocation, in program order, the smallest vacancy that lasts long enough. Gives the others."""
    heapq.heapify(coming)
    sizes, ends, left = sorted({vacancy.size for vacancy in coming}), defaultdict[int, list[int]](list), []
    for wanted in allocations:
        while coming and coming[0].start <= wanted.start:
            vacancy = heapq.heappop(coming)
            bisect.insort(ends[vacancy.size], vacancy.end)
        fitting = sizes[bisect.bisect_left(sizes, wanted.size) : bisect.bisect(sizes, wanted.size * _MAX_LENT_RATIO)]
        if lent := next((size for size in fitting if ends[size] and ends[size][-1] >= wanted.end), None):
            end = ends[lent].pop(bisect.bisect_left(ends[lent], wanted.end))
            heapq.heappush(coming, _Vacancy(wanted.end + 1, lent, end))
        else:
            left.append(wanted)
    return left
