"""Turns a forecast into the tracks of a report."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from dtensor_dialect._jaxlib import ir
from dtensor_passes.analysis.forecast import Event, Forecast
from dtensor_passes.analysis.traffic import LOOPS

from .fields import Interval, Stages, Track, runs_of


def tracks_of(
    step: Forecast, axes: Mapping[ir.Operation, Sequence[str]], place: Callable[[ir.Operation], str]
) -> list[Track]:
    """The first is the whole step, and each comes before those that it runs. `axes` are those of each collective."""
    finished: dict[int, Forecast] = {}  # Each after those that it runs. A function that is called twice is here once.

    def visit(block: Forecast) -> None:
        for event in reversed(block.events):
            if event.inner is not None and id(event.inner) not in finished:
                visit(event.inner)
        finished[id(block)] = block

    visit(step)
    numbers = {key: number for number, key in enumerate(reversed(finished))}

    def interval(event: Event) -> Interval:
        name = "loop" if event.op.name in LOOPS else event.op.name.partition(".")[2]
        if name == "custom_call":
            name = "@" + event.op.attributes["call_target_name"].value_bytes.decode(errors="replace")
        elif axes.get(event.op):
            name += " over " + ",".join(axes[event.op])
        track = None if event.inner is None else numbers[id(event.inner)]
        return Interval(
            event.activity, name, place(event.op), event.start, event.seconds, event.trips, track, _stages(event)
        )

    return [Track(block.seconds, [*map(interval, block.events)]) for block in reversed(finished.values())]


def _stages(event: Event) -> Stages | None:
    """From the mark that the partitioner leaves on a pipelined loop."""
    mark = event.op.attributes.get("dtensor.pipeline") if event.inner else None
    if not isinstance(mark, ir.DictAttr):
        return None
    found = {x.name: int(x.attr.value) for x in mark if isinstance(x.attr, ir.IntegerAttr | ir.BoolAttr)}
    count, microbatches, rounds = (found.get(name, 0) for name in ("stages", "microbatches", "rounds"))
    if min(count, microbatches, rounds) < 1 or max(count, microbatches * rounds) > event.trips:
        return None
    return Stages(count, microbatches, rounds, bool(found.get("reverse")))


def bubble_seconds(tracks: list[Track]) -> float:
    """The time of the trips in which a stage of a pipeline has no micro-batch."""
    return sum(
        runs * loop.seconds * (1 - loop.stages.busy_trips / loop.trips)
        for runs, track in zip(runs_of(tracks), tracks)
        for loop in track.intervals
        if loop.stages
    )
