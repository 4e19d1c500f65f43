"""The order in which a device starts its launches, and where it waits for those that run beside the others."""

from __future__ import annotations

import enum
import heapq
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from .kernel_fusion import Launch
from .tasks import Buffer


class Stream(enum.IntEnum):
    COMPUTE = 0
    LINKS = 1
    HOST = 2


class Job(NamedTuple):
    """A launch with its time. A loop that has collectives inside `needs_links`, so no other may be in flight."""

    launch: Launch
    stream: Stream
    seconds: float
    needs_links: bool = False


Order: TypeAlias = Callable[[Sequence[Job]], list[Job]]
"""Lists each job beside the computing stream twice: where it starts, and where the device waits for it."""


def as_written(jobs: Sequence[Job]) -> list[Job]:
    """Each wait comes before the first job that needs the result, unless that one is behind it in the same stream."""
    order, in_flight, makers = list[Job](), dict[Launch, Job](), dict[Buffer, Launch]()
    for job in jobs:
        if in_flight:
            needed = [*in_flight] if job.needs_links else [makers[x] for x in job.launch.reads if x in makers]
            for launch in needed:
                if launch in in_flight and in_flight[launch].stream is not job.stream:
                    order += _finished(in_flight, launch)
        order.append(job)
        if job.stream is not Stream.COMPUTE:
            in_flight[job.launch] = job
            makers.update(dict.fromkeys(job.launch.task.writes, job.launch))
    return order + list(in_flight.values())


def _finished(in_flight: dict[Launch, Job], last: Launch) -> list[Job]:
    """Takes out a job, with those that are ahead of it in its stream."""
    stream, done = in_flight[last].stream, []
    for launch, job in in_flight.items():
        if job.stream is stream:
            done.append(launch)
        if launch is last:
            break
    return [in_flight.pop(launch) for launch in done]


def hiding_latency(jobs: Sequence[Job]) -> list[Job]:
    """The order of XLA's latency-hiding scheduler, in outline. The written order only breaks ties.

    It works from the end of the routine to its start. It places the wait for a collective as soon as it can, which is
    right before the first user. It then places other work until that has taken as long as the collective, and then the
    collective's start. Each stream has one job in flight at a time.
    """
    if all(job.stream is Stream.COMPUTE for job in jobs):
        return list(jobs)
    return _Backwards(jobs).order()


class _Backwards:
    """Jobs go by their indices. Time runs from the end of the routine."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._jobs, self._placed, self._now = jobs, list[Job](), 0.0
        self._makers: list[set[int]] = []
        self._users = [0] * len(jobs)
        """How many of each job's are still to be placed."""
        self._depths: list[float] = []
        """The seconds of the longest chain of collectives that leads up to each job. The deepest job runs last."""
        maker_of: dict[Buffer, int] = {}
        for index, (launch, stream, seconds, _) in enumerate(jobs):
            self._makers.append(makers := {maker_of[buffer] for buffer in launch.reads if buffer in maker_of})
            depth = 0.0
            for maker in makers:
                self._users[maker] += 1
                depth = max(depth, self._depths[maker])
            self._depths.append(depth if stream is Stream.COMPUTE else depth + seconds)
            for buffer in launch.task.writes:
                maker_of[buffer] = index
        self._ready: dict[Stream, list[tuple[float, int]]] = {stream: [] for stream in Stream}
        self._ready_loops: list[tuple[float, int]] = []
        """Those that need the links."""
        self._in_flight: dict[Stream, tuple[float, int]] = {}
        """The time by which each stream's job is hidden, and that job."""
        for index, users in enumerate(self._users):
            if not users:
                self._make_ready(index)

    def order(self) -> list[Job]:
        jobs, in_flight, kernels = self._jobs, self._in_flight, self._ready[Stream.COMPUTE]
        while True:
            for stream in (Stream.LINKS, Stream.HOST):
                if self._ready[stream] and stream not in in_flight:
                    index = _pop(self._ready[stream])
                    self._placed.append(jobs[index])
                    in_flight[stream] = self._now + jobs[index].seconds, index
            loops = self._ready_loops if Stream.LINKS not in in_flight else []
            work = loops if loops and (not kernels or loops[0] < kernels[0]) else kernels
            if in_flight and ((first := min(in_flight.values()))[0] <= self._now or not work):
                self._now, index = max(self._now, first[0]), first[1]
                del in_flight[jobs[index].stream]
            elif work:
                index = _pop(work)
                self._now += jobs[index].seconds
            else:
                return self._placed[::-1]
            self._placed.append(jobs[index])
            for maker in self._makers[index]:
                self._users[maker] -= 1
                if not self._users[maker]:
                    self._make_ready(maker)

    def _make_ready(self, index: int) -> None:
        job = self._jobs[index]
        ready = self._ready_loops if job.needs_links else self._ready[job.stream]
        heapq.heappush(ready, (-self._depths[index], -index))


def _pop(ready: list[tuple[float, int]]) -> int:
    return -heapq.heappop(ready)[1]
