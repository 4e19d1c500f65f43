"""Searches among the layouts of the devices for the one with the fastest plan. It knows graphs, and no modules."""

from __future__ import annotations

import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import Any

from dtensor_dialect.errors import Error, remark, warn
from dtensor_dialect.quoting import quote

from ..machine.topology import TimeModel, Topology
from ..options import ByteSize
from ..spmd.decide.freedom import Freedom
from ..spmd.decide.search import Planner, plan_unsharded
from ..spmd.graph import Graph
from ..spmd.read.annotations import Annotations
from ..spmd.restructure.memory.recipe import Recipe
from ..spmd.restructure.memory.refusal import refusal
from ..spmd.restructure.memory.spending import DOUBT
from ..spmd.restructure.pipelines.candidates import Candidate, stacked_layers
from ..spmd.rules import RuleBook
from .attempts import Attempt, LayoutPlanner, Read
from .layouts import MeshLayout, least_bubble
from .mesh_option import allowed_meshes
from .options import ShardingOptions
from .roles import batch_factors, updated_arguments

_EFFORT = 2
_QUIET_SECONDS = 2
_MOST_LAYOUTS, _MOST_WORK = 12, 33_000
"""No further neighbours are tried after this many layouts, or once the sweeps have weighed this many choices."""
_FIRST_WORK = 17_000
"""The layouts that come before any neighbour may take this much more, and any amount while none fits."""
_LEAST_GAIN = 0.002
"""A neighbour of the best layout must be faster by this share, so that a simpler one wins a near tie."""
_SPREAD = 1.1
"""A plan has spread the arguments over all devices if each holds at most so many times its share."""
_LONG_WORK = 10_000
"""A search that has weighed this many choices is too long to go on in full when a refusal is likely."""
_RUNNERS_UP = 4


class LayoutSearch:
    """`stated` has the meshes of the program's own annotations, and `is_annotated` says whether any of those bind.

    Errors and remarks are at `location`. A door whose graphs need more says so in a subclass's `planner`.
    """

    def __init__(
        self,
        options: ShardingOptions,
        location: Any = None,
        stated: Annotations | None = None,
        is_annotated: bool = False,
    ) -> None:
        self._options, self._location, self._start = options, location, time.monotonic()
        self._topology = Topology.load(options.topology).within(options.host_budget)
        self.book = RuleBook(random_bits=options.random_bits)
        try:
            any_order = is_annotated or bool(self._topology.axes or options.batch_axis)
            self._meshes = allowed_meshes(options.mesh, stated, self._topology, any_order)
            meshes = [layout.mesh for layout in self._meshes.flat()]
            for mesh in meshes if options.batch_axis else ():
                mesh.axes(options.batch_axis or "")
        except ValueError as error:
            raise Error(str(error), location) from None
        for name, _ in self._topology.axes:
            if name not in meshes[-1].mesh.names:
                warn(location, f"the topology describes the axis {quote(name)}, which is not in the mesh")
        self.devices = meshes[0].mesh.size
        self._deadline = math.inf if options.time_limit is None else self._start + options.time_limit
        self._planners: dict[MeshLayout, LayoutPlanner] = {}
        """Of all layouts that were considered."""
        self._attempts: dict[MeshLayout, Attempt] = {}
        self._layers: Candidate | None = None
        self._least_seconds = 0.0
        """What a device's share of the matmuls takes at least, where there are `_layers`."""

    def best(self, read: Read) -> Attempt:
        """Raises `Error` if no plan fits the budget."""
        smallest = functools.cache(lambda: self._smallest(read))
        if self._is_out_of_reach(read, smallest):
            best = smallest()
        else:
            best = self._search(read)
            best = best if self._expects_refusal and smallest().excess else self._finished(best)
        best = smallest() if best.excess else best
        gap = max((one.gap for one in self._planners.values() if one.gap is not None), default=None)
        if best.excess:
            recipe = best.form.recipe or Recipe()
            raise refusal(self._options.memory_budget or 0, recipe, best.planned, self._location, gap is None)
        if gap is not None:
            warn(self._location, f"auto-shard stopped at its time limit; a better plan may save up to {gap:.1%}")
        if pipelines := self._planners[best.layout].pipelines():
            pipelines.explain(is_asked=self._options.schedule is not None)
        return best._replace(planned=best.planned._replace(gap=gap))

    def planner(self, graph: Graph, layout: MeshLayout) -> Planner:
        """The one that solves for the graph's shardings. It has no budget yet."""
        options = self._options
        freedom = Freedom(
            opens_boundary=True,
            ties=updated_arguments(graph),
            mixed_mesh=options.mixed_mesh,
            split_batch=options.split_batch,
            batch_axis=layout.mesh.axes(options.batch_axis) if options.batch_axis else (),
            batch=batch_factors(graph.body) if options.batch_axis else {},
        )
        clock = TimeModel(topology=self._topology, mesh=layout.mesh.mesh)
        return Planner(clock, True, _EFFORT, freedom=freedom, deadline=self._deadline)

    def runners_up(self, best: Attempt) -> tuple[str, ...]:
        """Why the next best layouts lost. Of several that come to the same words, the best."""
        others = [attempt for attempt in self._attempts.values() if attempt.layout != best.layout]
        verdicts = {best.words: ""}
        for attempt in sorted(others, key=lambda attempt: attempt.outcome):
            verdicts.setdefault(attempt.words, _verdict(attempt, best))
        return tuple(f"{words} {verdict}" for words, verdict in verdicts.items())[1 : 1 + _RUNNERS_UP]

    def _is_out_of_reach(self, read: Read, smallest: Callable[[], Attempt]) -> bool:
        """Whether the budget is so far below the `smallest` plan that other layouts need not be tried."""
        if (budget := self._options.memory_budget) is None:
            return False
        if budget < (planner := self._considered(read, self._meshes.flat()[0])).least_bytes:
            return smallest().excess > 0
        first, limit = self._attempt(planner), DOUBT * budget
        assert first
        return self._expects_refusal and first.planned.peak_bytes > limit and smallest().planned.peak_bytes > limit

    @property
    def _expects_refusal(self) -> bool:
        """Whether a long search for a mesh has found none that fits, though it has spread the arguments.

        Other meshes have little to gain then.
        """
        attempts = self._attempts.values()
        if len(self._meshes.flat()) == 1 or self._work < _LONG_WORK or not all(x.excess for x in attempts):
            return False
        return any(x.argument_bytes <= _SPREAD * self._planners[x.layout].least_bytes for x in attempts)

    def _search(self, read: Read) -> Attempt:
        """Plans a first pipeline and the plain layouts, and then the neighbours of the best, while that changes."""
        first, *others = self._meshes.flat()
        best = self._attempts.get(first) or self._attempt(self._considered(read, first))
        assert best
        if self._options.pipeline and (self._topology.is_machine or best.excess):
            has_loops = any(node.regions for node in best.planned.plan.graph.body.nodes)
            self._layers = stacked_layers(read(first.mesh, True)) if has_loops and not best.table else None
        if self._layers:
            whole = plan_unsharded(best.planned.plan.graph).body
            self._least_seconds = whole.cost.flops / self.devices / self._topology.flops
            weights = sum(copy.value.tensor.shard_bytes(copy.sharding) for copy in whole.arguments)
            for layout in self._meshes.pipelined(self._layers, weights / (self._options.memory_budget or weights * 2)):
                best = self._better(read, best, layout, _LEAST_GAIN)
        for layout in others:
            best = self._better(read, best, layout, -_LEAST_GAIN if best.table else 0)
        while len(self._planners) < _MOST_LAYOUTS and self._work < _MOST_WORK:
            untried = [layout for layout in self._neighbours(best) if layout not in self._planners]
            if not untried:
                break
            best = self._better(read, best, untried[0], _LEAST_GAIN)
        return best

    def _finished(self, best: Attempt) -> Attempt:
        """Tries other stagings for the best pipeline, if it would win without its bubble. Then finishes the best."""
        if time.monotonic() > self._deadline:
            return best
        piped = min((one for one in self._attempts.values() if one.table), key=lambda one: one.outcome, default=None)
        if piped and (best.excess or piped.seconds - piped.planned.simulation.totals.bubble <= best.seconds):
            piped = self._attempts[piped.layout] = self._planners[piped.layout].with_best_staging(piped)
            best = piped if piped.layout == best.layout or _beats(piped, best, _LEAST_GAIN) else best
        return self._planners[best.layout].finished(best)

    def _smallest(self, read: Read) -> Attempt:
        """The plan for no memory at all is the same whatever the budget was, so a budget of its peak is then met."""
        options, flat = dataclasses.replace(self._options, memory_budget=ByteSize(0)), self._meshes.flat()
        layouts = dict.fromkeys((flat[0], flat[-1]))
        planners = {x: dataclasses.replace(self._considered(read, x), options=options) for x in layouts}
        first = min(filter(None, (one.first() for one in planners.values())), key=lambda attempt: attempt.outcome)
        planner = planners[first.layout]
        smallest = planner.finished(planner.with_best_staging(first))
        self._planners[first.layout].gap = planner.gap
        return smallest._replace(planned=smallest.planned._replace(budget=self._options.memory_budget))

    @property
    def _work(self) -> int:
        return sum(planner.work for planner in self._planners.values())

    def _neighbours(self, attempt: Attempt) -> list[MeshLayout]:
        """The most promising first."""
        may_split = len(attempt.roles) > 1 and self._work < _MOST_WORK / 3  # Three axes take that long.
        found = self._meshes.neighbours(attempt.layout, self._layers, may_split)
        return sorted(found, key=lambda layout: least_bubble(layout, self._layers))

    def _better(self, read: Read, best: Attempt, layout: MeshLayout, least_gain: float) -> Attempt:
        """Plans the layout, unless its bubble alone makes it too slow, or the work or the time is spent."""
        planner, least = self._considered(read, layout), self._least_seconds * least_bubble(layout, self._layers)
        if not best.excess and (least >= best.seconds or self._work > _MOST_WORK + _FIRST_WORK):
            return best
        if time.monotonic() > self._deadline:
            planner.gap = max(0, 1 - least / best.seconds) if best.seconds else 0
            return best
        if (attempt := self._attempt(planner)) is None:
            return best
        self._progress(layout, f"{attempt.words} {_verdict(attempt, best)}")
        return attempt if _beats(attempt, best, least_gain) else best

    def _considered(self, read: Read, layout: MeshLayout) -> LayoutPlanner:
        solver_of = functools.partial(self.planner, layout=layout)
        planner = LayoutPlanner(layout, self._options, self.book, read, solver_of, self._topology.is_machine)
        return self._planners.setdefault(layout, planner)

    def _attempt(self, planner: LayoutPlanner) -> Attempt | None:
        """It starts from the recipe of the first layout with the same stage axis, which is often the right one."""
        layout, earlier = planner.layout, self._attempts.values()
        self._progress(layout, "searching")
        recipe = next((one.form.recipe for one in earlier if one.layout.stage_axis == layout.stage_axis), None)
        rival_seconds = min((one.seconds for one in earlier if not one.excess), default=math.inf)
        if attempt := planner.first(recipe, rival_seconds, is_brief=self._expects_refusal):
            self._attempts[layout] = attempt
        return attempt

    def _progress(self, layout: MeshLayout, message: str) -> None:
        if (elapsed := time.monotonic() - self._start) > _QUIET_SECONDS:
            remark(self._location, f"auto-shard, after {elapsed:.0f} s, mesh {list(layout.sizes.values())}: {message}")


def _beats(attempt: Attempt, rival: Attempt, least_gain: float) -> bool:
    return (attempt.excess, attempt.seconds) < (rival.excess, rival.seconds * (1 - least_gain))


def _verdict(attempt: Attempt, rival: Attempt) -> str:
    if attempt.excess:
        return f"does not fit: it needs {attempt.planned.peak_bytes} bytes"
    if _beats(attempt, rival, _LEAST_GAIN):
        return "is the fastest so far"
    if attempt.seconds <= rival.seconds * (1 + _LEAST_GAIN):
        return "is as fast, but no simpler"
    own, other = _causes(attempt), _causes(rival)
    cause = max(own, key=lambda name: own[name] - other[name])
    return f"is {attempt.seconds / rival.seconds - 1:.1%} slower, mostly for {cause}"


def _causes(attempt: Attempt) -> dict[str, float]:
    """The step's seconds, by what takes them."""
    totals = attempt.planned.simulation.totals
    busy = 1 - totals.bubble / totals.seconds if totals.seconds else 1
    return {
        "its bubble": totals.bubble,
        "communication that is not hidden": totals.exposed * busy,
        "smaller or repeated matmuls": totals.matmuls * busy,
        "other computation": totals.other_compute * busy,
    }
