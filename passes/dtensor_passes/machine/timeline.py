"""When each launch runs.

A device has one stream that computes, one that communicates and one that copies to and from the host. A collective
starts when the computing stream reaches it, and that stream goes on until it must wait for the result:

    %g = all_gather %w      computing       | dot %a, %b |  waits  | dot %x, %g |
    %x = dot %a, %b         communicating   | all_gather %w        |
    %y = dot %x, %g                             hidden     exposed

Nothing is in flight at the end of a routine, so all trips of a loop take the same time.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from ..planners.cost import received_bytes
from ..planners.timetable import IDLE, Timetable
from .kernel_fusion import FUSING, FusedRoutine, Launch
from .matmuls import matmul_in
from .order import Job, Order, Stream
from .tasks import BranchTask, CollectiveTask, ComputeTask, HostTask, LoopTask
from .topology import Topology

Activity = Literal["matmul", "compute", "collective", "host", "block", "wait"]
_UNKNOWN_WORK = {f"stablehlo.{name}" for name in ("cholesky", "custom_call", "fft", "sort", "triangular_solve")}
_FREE = ("stablehlo.tuple", "stablehlo.get_tuple_element")


class Totals(NamedTuple):
    """Of one run of a routine, with every trip of its loops. The first five are seconds."""

    matmuls: float = 0
    other_compute: float = 0
    exposed: float = 0
    """In which the device computes nothing, because it waits for other devices or for the host."""
    hidden: float = 0
    """Of communication beside compute."""
    bubble: float = 0
    """The part of the step for which the average stage of a pipeline has no work."""
    received: float = 0
    """Bytes from other devices."""
    collectives: float = 0
    flops: float = 0

    @property
    def seconds(self) -> float:
        return self.matmuls + self.other_compute + self.exposed

    def plus(self, other: Totals, times: float) -> Totals:
        return Totals(*[mine + times * theirs for mine, theirs in zip(self, other)])


class Run(NamedTuple):
    """How often a loop or a conditional runs one of its routines."""

    timeline: Timeline
    times: float


class Event(NamedTuple):
    """A launch's time within one run of its routine. Each collective or host copy has a second event, its "wait"."""

    activity: Activity
    launch: Launch
    start: float
    seconds: float
    runs: Sequence[Run] = ()
    """Of a "block": a loop's body and then its condition, or the branches."""

    @property
    def tag(self) -> Any:
        return self.launch.task.tag


class Timeline(NamedTuple):
    """The events are in the order in which the computing stream reaches them."""

    fused: FusedRoutine
    events: Sequence[Event]
    totals: Totals


class _Priced(NamedTuple):
    activity: Activity
    totals: Totals
    """A collective counts as hidden until it is known how long the device waits for it."""
    runs: Sequence[Run] = ()


def timeline_of(fused: FusedRoutine, topology: Topology, order: Order) -> Timeline:
    priced = {launch: _price(launch, topology, order) for launch in fused.launches}
    jobs = [_job(launch, price) for launch, price in priced.items()]
    now = exposed = 0.0
    free, ends, events = dict.fromkeys(Stream, 0.0), dict[Launch, float](), list[Event]()
    for launch, stream, seconds, _ in order(jobs):
        activity, _, runs = priced[launch]
        if stream is Stream.COMPUTE:
            events.append(Event(activity, launch, now, seconds, runs))
            now += seconds
            continue
        if launch in ends:
            stall = max(0.0, ends[launch] - now)
            events.append(Event("wait", launch, now, stall))
        else:
            start = max(now, free[stream])
            ends[launch] = free[stream] = start + seconds
            events.append(Event(activity, launch, start, seconds))
            stall = seconds * (1 - topology.achieved.overlap) if stream is Stream.LINKS else 0
        now += stall
        exposed += stall
    totals = Totals(*map(sum, zip(Totals(), *[price.totals for price in priced.values()])))
    hidden = max(0.0, totals.hidden - exposed)
    return Timeline(fused, events, totals._replace(exposed=totals.exposed + exposed, hidden=hidden))


def _job(launch: Launch, price: _Priced) -> Job:
    if price.activity in ("collective", "host"):
        return Job(launch, Stream.HOST if price.activity == "host" else Stream.LINKS, price.totals.hidden)
    return Job(launch, Stream.COMPUTE, price.totals.seconds, needs_links=price.totals.collectives > 0)


def _price(launch: Launch, topology: Topology, order: Order) -> _Priced:
    task = launch.task
    if isinstance(task, ComputeTask) and task.name not in _FREE:
        if task.name not in FUSING and (matmul := matmul_in(task)):
            seconds = topology.matmul_seconds(matmul._replace(touched=launch.touched) if matmul.elements else matmul)
            return _Priced("matmul", Totals(matmuls=seconds, flops=matmul.flops))
        start = 0 if launch.joins_kernel else topology.launch
        return _Priced("compute", Totals(0, start + topology.memory_seconds(launch.touched)))
    if isinstance(task, CollectiveTask):
        size = task.sent
        if task.span.group_size < 2:
            return _Priced("collective", Totals())
        seconds = topology.seconds(task.name, task.span, size)
        received = received_bytes(task.name, task.span.group_size, size)
        return _Priced("collective", Totals(hidden=seconds, received=received, collectives=1))
    if isinstance(task, HostTask):
        (source,), (target,) = task.reads, task.writes
        copied = target.shard.size if source.on_host != target.on_host else 0
        return _Priced("host", Totals(hidden=topology.host_seconds(copied)))
    if isinstance(task, LoopTask | BranchTask):
        inner = [timeline_of(routine, topology, order) for routine in launch.inner]
        runs = [Run(timeline, times) for timeline, times in zip(inner, _times(task, inner))]
        if isinstance(task, LoopTask) and (table := task.timetable):
            return _Priced("block", _pipeline(table, inner[0]), runs)
        return _Priced("block", _sum(runs), runs)
    return _Priced("compute", Totals())


def _sum(runs: Iterable[Run]) -> Totals:
    totals = Totals()
    for timeline, times in runs:
        totals = totals.plus(timeline.totals, times)
    return totals


def job_of(event: Event) -> str | None:
    """The name of the job, if the event is one in a tick of a pipeline."""
    task = event.launch.task
    return task.job if isinstance(task, BranchTask) else None


def _pipeline(table: Timetable, tick: Timeline) -> Totals:
    """Those of the busiest stage. In `tick` all jobs run, while a stage runs only those that the table gives it."""
    jobs = {job: _sum(event.runs) for event in tick.events if (job := job_of(event)) and job in table.jobs}
    seconds, sending = {job: totals.seconds for job, totals in jobs.items()}, tick.totals
    for totals in jobs.values():
        sending = sending.plus(totals, -1)
    counts = {job: (table.work[job] != IDLE).sum(axis=0) for job in jobs}
    busiest = max(range(table.stages), key=lambda stage: sum(seconds[job] * counts[job][stage] for job in jobs))
    own = Totals().plus(sending, table.ticks)
    for job, totals in jobs.items():
        own = own.plus(totals, int(counts[job][busiest]))
    idle = max(0.0, table.seconds(seconds, sending.seconds) - own.seconds)
    return own._replace(exposed=own.exposed + idle, bubble=table.bubble(seconds, sending.seconds))


def _times(task: LoopTask | BranchTask, inner: Sequence[Timeline]) -> Sequence[float]:
    """How often each of the task's routines counts."""
    if isinstance(task, BranchTask):
        slowest = max(inner, key=lambda timeline: timeline.totals.seconds)
        return [int(timeline is slowest) for timeline in inner]
    trips, tests = (1, 1) if task.trips is None else (task.trips, task.trips + 1)
    is_counter = not (inner[-1].totals.collectives or inner[-1].totals.flops)  # A compiler does away with its test.
    return trips, 0 if is_counter else tests


def is_priced(event: Event) -> bool:
    """Otherwise its time is too short: one pass over its data, one trip of a loop, or nothing for a host copy."""
    task = event.launch.task
    if isinstance(task, LoopTask):
        return task.trips is not None
    if isinstance(task, HostTask) and event.activity == "host":
        return event.seconds > 0 or task.reads[0].on_host == task.writes[0].on_host
    return not (event.activity == "compute" and isinstance(task, ComputeTask) and task.name in _UNKNOWN_WORK)


def walk(timeline: Timeline, runs: float = 1, ticks_of: Timetable | None = None) -> Iterator[tuple[Event, float]]:
    """All events, each before those inside it, with how often it runs. For a job, that is on a stage that has it."""
    for event in timeline.events:
        own = runs
        if ticks_of and (job := job_of(event)) and job in ticks_of.jobs:
            own = runs * ticks_of.runs(job) / ticks_of.ticks
        yield event, own
        table = event.launch.task.timetable if isinstance(event.launch.task, LoopTask) else None
        for inner, times in event.runs:
            yield from walk(inner, own * times, table)
