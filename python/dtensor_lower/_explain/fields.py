"""The fields of a report, which are those of the JSON format that docs/explain.md describes."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable
from dataclasses import dataclass

FORMAT, VERSION = "dtensor-explain", 1


@dataclass(frozen=True)
class Part:
    """One cause of a collective, with its share of the bytes. `source` and `target` index `Report.shardings`."""

    reason: str
    location: str
    shape: str
    bytes_per_device: float
    source: int | None
    target: int | None


@dataclass(frozen=True)
class CountedCollective:
    """`bytes_per_device` and `seconds` cover all trips. `location` is that of the costliest part."""

    kind: str
    axes: list[str]
    group_size: int
    shape: str
    bytes_per_trip: float
    trips: int
    trips_known: bool
    conditional: bool
    bytes_per_device: float
    seconds: float
    location: str
    reason: str
    parts: list[Part]


@dataclass(frozen=True)
class Tiling:
    """A sharding: the tiles along each dimension, and the number of the tile at each mesh position, or -1."""

    text: str
    counts: list[int]
    tiles: list[int] | None
    partial: bool


@dataclass(frozen=True)
class Boundary:
    name: str
    shape: str
    bytes_per_device: int
    sharding: int


@dataclass(frozen=True)
class Memory:
    op: str
    location: str
    bytes: int


@dataclass(frozen=True)
class MatmulWork:
    """`copies` devices compute the same `flops` each."""

    op: str
    location: str
    copies: int
    flops: int


@dataclass(frozen=True)
class Stages:
    """Of a pipelined loop. Each stage starts one trip after the one before it, or if `reverse` the one after it."""

    count: int
    microbatches: int
    rounds: int
    reverse: bool

    @property
    def busy_trips(self) -> int:
        return self.microbatches * self.rounds

    def first_trip(self, stage: int) -> int:
        return self.count - 1 - stage if self.reverse else stage


@dataclass(frozen=True)
class Interval:
    """An op's time on a track. A loop, a call or a conditional runs `Report.timeline[track]`, `trips` times."""

    activity: str
    name: str
    location: str
    start: float
    seconds: float
    trips: int
    track: int | None
    stages: Stages | None


@dataclass(frozen=True)
class Track:
    """One run of the whole program, or of a block inside it."""

    seconds: float
    intervals: list[Interval]


@dataclass(frozen=True)
class Suggestion:
    text: str
    location: str | None
    annotation: str
    bytes_saved: float
    peak_bytes_added: int


@dataclass(frozen=True)
class Xla:
    bytes_per_device: float
    bytes_unfused: float
    by_kind: dict[str, float]


@dataclass(frozen=True)
class Change:
    kind: str
    axes: list[str]
    shape: str
    reason: str
    before: float
    after: float


@dataclass(frozen=True)
class Diff:
    """The totals of the other plan, and the collectives whose bytes differ."""

    input: str
    bytes_per_device: float
    seconds: float
    peak_bytes: float
    changes: list[Change]
    step_seconds: float | None = None
    """None unless the other report has a forecast for the same topology."""


@dataclass(frozen=True, repr=False)
class ReportFields:
    input: str
    mesh: dict[str, int]
    topology: str
    bytes_per_device: float
    seconds: float
    peak_bytes: int
    flops_per_device: int
    replicated_flops: int
    collectives: list[CountedCollective]
    by_kind: dict[str, float]
    by_axes: dict[str, float]
    by_location: dict[str, float]
    replicated_work: list[MatmulWork]
    memory: list[Memory]
    boundary: list[Boundary]
    shardings: list[Tiling]
    notes: list[str]
    suggestions: list[Suggestion] = dataclasses.field(default_factory=list)
    xla: Xla | None = None
    diff: Diff | None = None
    step_seconds: float = 0
    matmul_seconds: float = 0
    other_compute_seconds: float = 0
    exposed_seconds: float = 0
    hidden_seconds: float = 0
    bubble_seconds: float = 0
    timeline: list[Track] = dataclasses.field(default_factory=list)

    @property
    def is_timed(self) -> bool:
        """The default topology is no machine, so its seconds are not shown to people."""
        return self.topology != "default"

    def to_json(self) -> str:
        """The report as `dtensor-explain --json` writes it."""
        return json.dumps({"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}, indent=1) + "\n"


def runs_of(tracks: list[Track]) -> list[int]:
    """How often each track of a timeline runs in a step."""
    runs = [int(number == 0) for number in range(len(tracks))]
    for number, track in enumerate(tracks):
        for interval in track.intervals:
            if interval.track is not None:
                runs[interval.track] += runs[number] * interval.trips
    return runs


def number(value: float) -> float:
    """Whole numbers of bytes stay integers in JSON."""
    value = round(value, 3)
    return int(value) if value == int(value) else value


def totals(pairs: Iterable[tuple[str, float]]) -> dict[str, float]:
    """The sum for each key of some (key, bytes) pairs, the largest first."""
    sums: dict[str, float] = {}
    for key, size in pairs:
        sums[key] = sums.get(key, 0) + size
    return {key: number(size) for key, size in sorted(sums.items(), key=lambda item: -item[1])}
