"""A pipeline's schedule as data: what each stage does in each tick.

A *leg* takes a micro-batch through all layers, a stage at a time. The jobs between the legs run on the stage where
the micro-batch then is. Here are 2 stages and the micro-batches a to d; capitals go backward:

    gpipe              a  b  c  d  .         and another such pipeline for the backward loop
                       .  a  b  c  d

    1f1b               a  .  b  A  c  B  d  C  .  D
                       .  a  A  b  B  c  C  d  D  .

    zero-bubble        a  .  b  A1 c  B2 d  C  3  D4      1 to 4 are the weights' gradients for a to d, for which no
                       .  a  A  b  B1 c  C2 d  D3 4       other stage waits
"""

from __future__ import annotations

import functools
import heapq
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

_PIPELINE, _JOB = "dtensor.pipeline", "dtensor.job"
"""The marks of a loop over ticks, and of each conditional in it whose first branch is a job. They stay on the
per-device ops, since a lowered module is priced too. Only this module reads and writes them."""
MAX_CELLS = 1 << 22
"""The most ticks times stages."""
IDLE = -1

Schedule: TypeAlias = Literal["gpipe", "1f1b", "zero-bubble"]


def marks_among(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: attributes[name] for name in (_PIPELINE, _JOB) if name in attributes}


def job_mark(job: str) -> dict[str, Any]:
    return {_JOB: job}


def job_of(attributes: Mapping[str, Any]) -> str | None:
    return attributes.get(_JOB)


class Slots(NamedTuple):
    """By tick and stage, where one job leaves the values of a micro-batch, and where a later job finds them."""

    written: np.ndarray
    read: np.ndarray

    @property
    def capacity(self) -> int:
        """The most that a stage needs."""
        return int(self.written.max()) + 1


@dataclass(frozen=True)
class Timetable:
    schedule: Schedule
    stages: int
    microbatches: int
    rounds: int = 1
    reverse: bool = False
    """Whether the first leg starts on the last stage."""

    @staticmethod
    def of(attributes: Mapping[str, Any]) -> Timetable | None:
        """From a loop's attributes, as plain data. None if they describe no table."""
        mark = attributes.get(_PIPELINE)
        if not isinstance(mark, Mapping) or (schedule := mark.get("schedule", "gpipe")) not in get_args(Schedule):
            return None
        counts = [mark.get(name) for name in ("stages", "microbatches", "rounds")]
        if not all(isinstance(count, int) and count > 0 for count in counts):
            return None
        stages, microbatches, rounds = map(int, counts)  # type: ignore[arg-type]
        table = Timetable(schedule, stages, microbatches, rounds, bool(mark.get("reverse")))
        return table if table.ticks * stages <= MAX_CELLS else None

    @property
    def mark(self) -> dict[str, Any]:
        return {_PIPELINE: asdict(self)}

    @property
    def jobs(self) -> tuple[str, ...]:
        """In the order in which a stage does them within a tick. Every second one goes through its layers."""
        if self.schedule == "gpipe":
            return "start", "layers", "finish"
        joined = "start", "forward", "head", "backward", "finish"
        return joined if self.schedule == "1f1b" else (*joined, "weights")

    @property
    def legs(self) -> int:
        return 1 if self.schedule == "gpipe" else 2

    @property
    def ticks(self) -> int:
        return int(self._tick(self.legs - 1, self.microbatches - 1, self._visits - 1)) + 1

    @functools.cached_property
    def work(self) -> dict[str, np.ndarray]:
        """For each job, by tick and stage: `microbatch * rounds + n` in a micro-batch's `n`th round, or `IDLE`."""
        microbatch, visit = np.arange(self.microbatches)[:, None], np.arange(self._visits)
        found = {job: np.full((self.ticks, self.stages), IDLE, np.int32) for job in self.jobs}

        def enter(job: int, leg: int, visits: np.ndarray, rounds: Any) -> None:
            cells = self._tick(leg, microbatch, visits), self._stage(leg, visits)
            found[self.jobs[job]][cells] = microbatch * self.rounds + rounds

        enter(0, 0, visit[:1], 0)
        for leg in range(self.legs):
            enter(2 * leg + 1, leg, visit, visit // self.stages)
            enter(2 * leg + 2, leg, visit[-1:], 0)
        for place in range(self.stages) if "weights" in found else ():
            backward = found["backward"][:, stage := self._stage(0, place)]
            ticks = np.flatnonzero(backward != IDLE)
            found["weights"][self._put_off(ticks, place), stage] = backward[ticks]
        return found

    def last_stage(self, leg: int) -> int:
        return int(self._stage(leg, self._visits - 1))

    @functools.cached_property
    def routes(self) -> list[list[dict[int, int]]]:
        """After tick `t`, each stage `s` sends leg `k`'s micro-batch to `routes[t % len(routes)][k][s]`.

        A stage that neither sends nor receives is its own target, and so keeps what it has.
        """
        phases = 2 if self.alternates else 1
        found = [[dict[int, int]() for _ in range(self.legs)] for _ in range(phases)]
        for leg in range(self.legs):
            for visit in range(self._visits - 1):
                phase = found[self._tick(leg, 0, visit) % phases]
                for route in phase if self.alternates else [phase[leg]]:
                    route[self._stage(leg, visit)] = self._stage(leg, visit + 1)
        for route in (route for phase in found for route in phase):
            route.update({stage: stage for stage in set(range(self.stages)) - {*route, *route.values()}})
        return found

    @functools.cached_property
    def saved_slots(self) -> Slots:
        """From the forward job to the backward job, which takes the rounds in the opposite order."""
        items = self.work["backward"]
        mirrored = items + self.rounds - 1 - 2 * (items % self.rounds)
        return _slots(self.work["forward"], np.where(items == IDLE, IDLE, mirrored))

    @functools.cached_property
    def put_off_slots(self) -> Slots:
        """From the backward job to the job of the weights' gradients."""
        return _slots(self.work["backward"], self.work["weights"])

    @property
    def capacity(self) -> int:
        """For how many micro-batches, each in one round, a stage must have room."""
        return self.saved_slots.capacity

    def runs(self, job: str) -> int:
        """How often a stage that has the job does it."""
        return self.microbatches * (self.rounds if self.jobs.index(job) % 2 else 1)

    def seconds(self, jobs: Mapping[str, float], sending: float) -> float:
        """Of the whole loop, given those of each job and of the rest of a tick.

        After a tick a stage waits for the stages that it sends to or receives from, and for no others.
        """
        busy, clock = np.zeros((self.ticks, self.stages)), np.zeros(self.stages)
        for job, work in self.work.items():
            busy += (work != IDLE) * jobs.get(job, 0.0)
        pairs = [np.array([pair for route in phase for pair in route.items()]).T for phase in self.routes]
        for tick, own in enumerate(busy):
            done, (sources, targets) = clock + own, pairs[tick % len(pairs)]
            clock = done.copy()
            np.maximum.at(clock, sources, done[targets])
            np.maximum.at(clock, targets, done[sources])
        return float(clock.max()) + self.ticks * sending

    def bubble(self, jobs: Mapping[str, float], sending: float) -> float:
        """The seconds for which the average stage has no work."""
        work = sum(jobs.get(job, 0.0) * int((cells != IDLE).sum()) for job, cells in self.work.items())
        return self.seconds(jobs, 0) - work / self.stages + sending * (self.ticks - self._busy_ticks)

    @property
    def _busy_ticks(self) -> int:
        return self.microbatches * (2 if self.alternates else self.rounds)

    @property
    def _visits(self) -> int:
        """How many times a leg visits a stage."""
        return self.stages * self.rounds

    @property
    def alternates(self) -> bool:
        """Whether a stage goes forward while its neighbours go backward, and swaps with one of them after each tick.

        That halves the micro-batches under way. It needs the stages to drift apart in time, since a backward job takes
        longer than a forward one, and so it would not do with rounds: there the last stage waits for the first.
        """
        return self.schedule != "gpipe" and self.rounds == 1

    def _tick(self, leg: int, microbatch: Any, visit: Any) -> Any:
        """When a micro-batch makes a visit. With rounds, as many as there are stages finish all before others start."""
        if self.alternates:
            return 2 * microbatch + leg * self._visits + visit
        start = microbatch // self.stages * self._visits + microbatch % self.stages
        return start + leg * (self._visits - 1) + visit

    def _put_off(self, ticks: np.ndarray, place: int) -> np.ndarray:
        """When the stage with `place` others before it makes the weights' gradients for its backward jobs in `ticks`.

        It stays that many jobs behind, and catches up where it would be idle after its last forward job.
        """
        if not self.alternates:
            return ticks + place
        after_forward = np.arange(self._tick(0, self.microbatches - 1, place) + 1, self.ticks)
        idle = np.union1d(np.setdiff1d(after_forward, ticks), [self.ticks - 1])[-len(ticks) :]
        return np.concatenate([ticks[: len(ticks) - len(idle)] + 2 * place, idle])

    def _stage(self, leg: int, visit: Any) -> Any:
        return self.stages - 1 - visit % self.stages if (leg == 1) != self.reverse else visit % self.stages


def _slots(writing: np.ndarray, reading: np.ndarray) -> Slots:
    """Each item takes the lowest slot that is free. Within a tick, a stage writes before it reads."""
    found = Slots(np.zeros_like(writing), np.zeros_like(writing))
    for stage in range(writing.shape[1]):
        free, taken = list[int](), dict[int, int]()
        for tick, (written, read) in enumerate(zip(writing[:, stage].tolist(), reading[:, stage].tolist())):
            if written != IDLE:
                found.written[tick, stage] = taken[written] = heapq.heappop(free) if free else len(taken)
            if read != IDLE:
                found.read[tick, stage] = slot = taken.pop(read)
                heapq.heappush(free, slot)
    return found
