"""Makes the pipelined form of a plain graph."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from dtensor_dialect import axes as ax
from dtensor_dialect.axes import Axes
from dtensor_dialect.errors import Error, remark

from ....planners.timetable import MAX_CELLS, Schedule, Timetable
from ...build import GraphCopier
from ...graph import Graph, Node
from ...read.signature import close_boundary
from ...rules import RuleBook
from ...uses import depending_on
from ..division import Refusal
from ..rows import Split
from ..scans import twins
from .jobs import Jobs, alone, joined
from .microbatches import Seeded
from .stages import StagedLoop, StagedLoops, find_staged_loops
from .ticks import build_ticks
from .whole_sums import WholeSums


class Staging(NamedTuple):
    """All that decides a graph's pipelines, as plain data. What is None follows from the graph."""

    schedule: Schedule = "gpipe"
    """With another than "gpipe", each forward loop is joined with its backward one where that can be."""
    microbatches: int | None = None
    data_shards: int | None = None
    """Among how many devices of a stage a micro-batch's rows will be split."""
    axes: tuple[str, ...] | None = None
    """The names of the main mesh's axes that are the stages."""


class Pipeline(NamedTuple):
    loop: StagedLoop
    jobs: Jobs
    split: Split
    table: Timetable


class Pipelines:
    """The pipelines that a staging gives a plain graph."""

    def __init__(self, graph: Graph, staging: Staging, known: StagedLoops | None = None) -> None:
        self.plain, self.staging = graph, staging
        axes = sum(map(graph.names.named[0].axes, staging.axes), ()) if staging.axes else None
        loops, self.refused = self._loops = known or find_staged_loops(graph, axes)
        """The loops over split layers that are no pipelines."""
        self.apart: dict[Node, Refusal] = {}
        """The forward loops that were to be joined with their backward ones, and cannot be."""
        self.found: list[Pipeline] = []
        left, staged = {loop.scan: loop for loop in loops}, {loop.scan.loop for loop in loops}
        pairs = list(twins(list(left))) if staging.schedule != "gpipe" else []
        for forward, backward in pairs:
            if forward in left and backward in left and self._join(left[forward], left[backward], staged):
                del left[forward], left[backward]
        paired = {scan for pair in pairs for scan in pair}
        for loop in left.values():
            if staging.schedule != "gpipe" and loop.scan not in paired and (back := _loop_that_returns(loop, loops)):
                self.apart[loop.scan.loop] = Refusal("its backward loop reads no layer that it saves", back)
            seeded, split = self._batch(loop)
            self._add(loop, alone(seeded), split, "gpipe")

    def explain(self, is_asked: bool = False) -> None:
        """Says why a loop over split layers is no pipeline, or is not joined with its backward loop.

        The latter is an error if the schedule `is_asked` for.
        """
        for loop, why in self.refused.items():
            remark(loop.location, f"this loop fetches each layer instead of becoming a pipeline, because {why}")
        for loop, why in self.apart.items():
            if is_asked:
                message = f"this loop cannot have schedule={self.staging.schedule}, because {why}; use schedule=gpipe"
                raise Error(message, loop.location)
            message = f"this pipeline runs all micro-batches forward before any goes backward, because {why}"
            remark(loop.location, message)

    def restaged(self, **changes: Any) -> Pipelines:
        """With another schedule or another number of micro-batches."""
        return Pipelines(self.plain, self.staging._replace(**changes), self._loops)

    @property
    def most_microbatches(self) -> int:
        """Beyond this, micro-batches would be too small for the devices that share their rows."""
        return max(one.split.shard for one in self.found)

    def graph(self, book: RuleBook) -> Graph:
        """It is plain again. The same staging always gives the same nodes in the same order."""
        b = GraphCopier(self.plain, book)
        for pipeline in self.found:
            b.replace([*_absorbed(pipeline.jobs), pipeline.loop.scan.loop], functools.partial(_build, b, pipeline))

        def advise() -> None:
            b.advise_anew()
            # No advice has put what a loop writes on its stages. In Shardy input, unannotated results follow it.
            for result in self.plain.body.results:
                if self.plain.by_shardy and not result.bound:
                    b.values[result].open = None

        graph = b.rewritten(advise)
        close_boundary(graph.body, graph.names)
        return graph

    def _join(self, forward: StagedLoop, backward: StagedLoop, loops: set[Node]) -> bool:
        seeded, split = self._batch(forward)
        try:
            if forward.region is not backward.region or forward.axes != backward.axes:
                raise Refusal("its backward loop is in another region, or has other stages", backward.scan.loop)
            jobs = joined(forward, seeded, backward.scan, loops, self.staging.schedule == "zero-bubble")
        except Refusal as refusal:
            self.apart[forward.scan.loop] = refusal
            return False
        self._add(forward, jobs, split, "zero-bubble" if jobs.put_off.nodes else "1f1b")
        return True

    def _add(self, loop: StagedLoop, jobs: Jobs, split: Split, schedule: Schedule) -> None:
        scan = loop.scan
        table = Timetable(schedule, ax.count(loop.axes), split.parts, scan.rounds.count, scan.layers.backward)
        if table.ticks * table.stages > MAX_CELLS:
            limit = f"the limit is {MAX_CELLS // table.stages}; use fewer micro-batches"
            raise Error(f"this loop would take {table.ticks} ticks as a pipeline; {limit}", scan.loop.location)
        self.found.append(Pipeline(loop, jobs, split, table))

    def _batch(self, loop: StagedLoop) -> tuple[Seeded, Split]:
        """Takes the first batch that has enough rows, or else the one that has the most."""
        stages, asked = ax.count(loop.axes), self.staging.microbatches

        def shards(seeded: Seeded) -> int:
            return math.gcd(seeded.batch.size, self.staging.data_shards or _data_shards(seeded, loop.axes))

        seeded = max(loop.batches, key=lambda one: min(asked or 2 * (stages - 1), one.batch.size // shards(one)))
        count = asked or usual_count(stages, loop.scan.rounds.count, seeded.batch.size // shards(seeded))
        return seeded, Split.into(count, seeded.batch.size, shards(seeded))


def pipelines_in(graph: Graph) -> list[tuple[Timetable, Axes]]:
    """Of a graph that has been pipelined, or not: each table, with the axes that are its stages."""
    loops = (node for node in graph.body.walk() if node.regions)
    return [(table, loop.manual) for loop in loops if (table := Timetable.of(loop.attributes))]


def usual_count(stages: int, rounds: int, rows: int) -> int:
    """At least 2(stages - 1) micro-batches where the rows allow, so that at most a third of the ticks are idle."""
    least = 2 * (stages - 1)
    if rows <= least:
        return rows
    exact = [count for count in range(least, 4 * least + 1) if rows % count == 0]
    full_groups = [count for count in exact if rounds == 1 or count % stages == 0]
    return [*full_groups, *exact, -(-rows // (rows // least))][0]


def _data_shards(seeded: Seeded, stages: Axes) -> int:
    """Among how many devices of a stage the carried values' rows are advised to be split."""
    rows = seeded.batch.rows
    arguments = (state.argument for state in seeded.division.carried if state.argument in rows)
    return max(ax.count(tuple(a for a in x.sharding.dims[rows[x].dim] if a not in stages)) for x in arguments)


def _loop_that_returns(forward: StagedLoop, loops: list[StagedLoop]) -> Node | None:
    """One that takes a result back through the stages, as when `jax.checkpoint` wraps the whole forward loop."""
    backward = forward.scan.layers.backward
    opposite = {x.scan.loop for x in loops if x.region is forward.region and x.scan.layers.backward != backward}
    later = depending_on(forward.scan.loop.results, forward.region.nodes) if opposite else []
    return next((node for node in later if node in opposite), None)


def _absorbed(jobs: Jobs) -> list[Node]:
    """The nodes that are built together with the first loop, and not in their own places."""
    later_loops = [division.scan.loop for division in jobs.divisions[1:]]
    return [*jobs.before, *later_loops, *(node for ending in jobs.endings for node in ending.nodes)]


def _build(b: GraphCopier, pipeline: Pipeline) -> None:
    loop, jobs, split, table = pipeline
    b.inline(jobs.before, b.values)
    sums = build_ticks(b, jobs, loop.axes, table, split)
    for division in jobs.divisions:
        WholeSums(b, division, sums).build(loop.axes)
