"""Has the forms of a step planned and simulated, and remembers the best."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ....planners.timetable import Timetable
from ...decide.search import SPARE_SHARE, Planned, Planner
from ...graph import Graph, Node
from ...rules import RuleBook
from ..pipelines.rewrite import pipelines_in
from .crossings import Crossing, OnHost
from .cutting import batch_parts
from .parts import in_parts
from .prices import LocalPrices
from .recipe import Offloaded, Recipe, crossings_in, kept_values, recomputing
from .stretches import Parts

_HEADROOM = 0.15
"""Where it can, a form leaves room for this much more than its temporaries, which a compiler may pack less well."""
_LEAST_GAIN = 0.002
"""The share of a step's time that a later form must save, to be taken instead of an earlier and simpler one."""
_OFFLOAD_GAIN = 0.02
"""The same for a form that uses the host, whose link other work shares."""
_NEAR_TIE = 0.04
"""Forecasts cannot tell times apart that differ by less. Matmul work is counted exactly, so a form that keeps products
which the program computed twice wins such a tie."""
USABLE_SHARE = 0.75
"""Of a GPU's memory. JAX reserves no more by default, and beyond it XLA computes values again by itself."""
_CROWDED_GAIN = 0.1
"""What a form must save to go beyond that share, since XLA's own choices cost about as much."""
_MOST_WORK = 90_000
"""Once a form fits, the trials end after this much work. That counts each choice weighed, and half of each op."""
_LONG = 6000
"""A step of more ops is long, as one with written-out layers is."""
_LONG_SEARCH = 4000
"""How many choices a search may weigh to make a long step fit, since each proposal is simulated in full."""


@dataclass(frozen=True, eq=False)
class Fitted:
    """A form of the step. `graph` is the plain one that the recipe gives."""

    recipe: Recipe
    graph: Graph
    planned: Planned
    may_be_undone: bool = False
    """XLA for CPUs drops barriers, and then merges unstacked ops with their second run. So without a machine, a form
    that relies on them is taken only if no other fits."""

    @property
    def peak(self) -> int:
        return self.planned.peak_bytes

    @property
    def seconds(self) -> float:
        return self.planned.simulation.seconds

    @property
    def flops(self) -> float:
        return self.planned.plan.body.cost.flops

    @property
    def pipelines(self) -> list[Timetable]:
        return [table for table, _ in pipelines_in(self.planned.plan.graph)]


class _Rank(NamedTuple):
    """The smallest wins, field by field."""

    bytes_over_budget: int
    may_be_undone: bool
    is_tight: bool
    seconds: float


@dataclass
class Step:
    """A plain graph, with what is known of it whatever the budget is.

    `planner_of` gives the planner for a graph, and `finished` makes the graph to plan of a plain one.
    """

    graph: Graph
    book: RuleBook
    planner_of: Callable[[Graph], Planner]
    finished: Callable[[Graph], Graph]
    cut_graphs: dict[tuple[Parts, ...], Graph] = field(default_factory=dict)
    crossings: dict[tuple[Parts, ...], list[Crossing]] = field(default_factory=dict)
    greedy_batch_parts: list[Parts] | None = None


class Trials:
    """With a budget of 0 only the size of a form matters."""

    def __init__(self, step: Step, budget: int) -> None:
        self.step, self.budget, graph = step, budget, step.graph
        planner, self._ops, self._work = step.planner_of(graph), sum(1 for _ in graph.body.walk()), 0
        self.topology = topology = planner.clock.topology
        self.can_search = planner.effort > 0
        """Whether the planner looks for better shardings than the greedy ones."""
        self.is_long = self._ops > _LONG
        """The forms of a long step are compared by their greedy plans."""
        arguments = sum(value.tensor.shard_bytes(value.sharding) for value in graph.body.arguments)
        self._spare_bytes = (budget or arguments) // SPARE_SHARE
        """The forms are compared with so much."""
        self.best = self.written = Fitted(Recipe(), graph, self._plan(graph, None))
        self.cuts: dict[tuple[Parts, ...], Fitted] = {(): self.written}
        """The ways to cut the batch that were tried, each with the user's own choice of what is kept."""
        tables = self.written.pipelines
        self.held = max(map(_held_by_a_stage, tables), default=1)
        """How many times a device holds the kept values of one pass."""
        self.cuts_batch = not tables
        """A pipeline's micro-batches take the place of parts."""
        self.offloads = self.cuts_batch and topology.host_bandwidth > 0 and topology.host_room > 0
        holders = self.written.planned.simulation.memory.holders
        self.fixed = self.written.peak - self.written.planned.simulation.peak_bytes
        """The bytes that no rewrite changes: of the arguments, the results and what is resident."""
        self.fixed += sum(holder.buffer.size for holder in holders if holder.role != "temporary")
        self.aim = min(budget, self.fixed + (budget - self.fixed) / (1 + _HEADROOM))
        self._usable = math.inf if graph.is_eager or topology.torus else USABLE_SHARE * topology.memory_bytes
        self.roomy = min(self.aim, self._usable) if self.fixed < self._usable else self.aim
        """Up to this peak, the compiler will run a form as it is."""

    def crossings(self, start: Fitted) -> list[Crossing]:
        """Of one of the `cuts`."""
        if (parts := start.recipe.parts) not in self.step.crossings:
            self.step.crossings[parts] = crossings_in(start.graph.body)
        return self.step.crossings[parts]

    def batch_parts(self) -> list[Parts]:
        """They follow from the shardings, and the greedy ones are the same under any budget."""
        step, written = self.step, self.written
        find = functools.partial(batch_parts, step.graph, self.crossings(written), self.prices(written))
        if written.planned.work:
            return find()
        step.greedy_batch_parts = find() if step.greedy_batch_parts is None else step.greedy_batch_parts
        return step.greedy_batch_parts

    def cut(self, start: Fitted, parts: Parts) -> Fitted:
        recipe, graphs = Recipe((*start.recipe.parts, parts)), self.step.cut_graphs
        if recipe.parts not in graphs:
            graphs[recipe.parts] = in_parts(start.graph, self.step.book, parts)
        graph = graphs[recipe.parts]
        return self._judged(self.cuts.setdefault(recipe.parts, Fitted(recipe, graph, self._plan(graph, None))))

    def recompute(
        self, start: Fitted, crossings: Sequence[Crossing], again: Set[Node], offloaded: OnHost, for_memory: Set[Node]
    ) -> Fitted:
        """`for_memory` are those of the ops that run `again` whose results it would be quicker to keep."""
        graph = recomputing(start.graph, self.step.book, crossings, again, offloaded)
        kept = kept_values(crossings, again) if offloaded else []
        positions = tuple(sorted(node.position for node in again))
        on_host = tuple(Offloaded.of(i, offloaded[value]) for i, value in enumerate(kept) if value in offloaded)
        recipe = Recipe(start.recipe.parts, positions, on_host)
        is_unstacked = any(not one.is_stacked and not for_memory.isdisjoint(one.forward) for one in crossings)
        may_be_undone = is_unstacked and not self.topology.is_machine and not graph.is_eager
        return self._judged(Fitted(recipe, graph, self._plan(graph, None), may_be_undone))

    def reshard(self, form: Fitted, limit: float) -> None:
        """Lets the planner change the shardings, to get down to the limit or to use the room that it leaves."""
        self._judged(replace(form, planned=self._plan(form.graph, int(limit))))

    def rearrange(self, form: Fitted, spare_bytes: int) -> None:
        """Tries the same choices with so much spare memory, unless the user has said how much."""
        scheduled = form.planned.scheduled
        if self.step.planner_of(form.graph).share_limit is None:
            other = scheduled.arranged(scheduled.arrangement._replace(spare_bytes=spare_bytes))
            self._judged(replace(form, planned=form.planned._replace(scheduled=other)))

    def fits(self, form: Fitted) -> bool:
        return form.peak <= self.aim and not form.may_be_undone

    def can_afford(self, count: int) -> bool:
        """Whether so many more forms may be tried. They always may while none meets the budget."""
        return self.best.peak > self.budget or self._work + count * self._ops // 2 <= _MOST_WORK

    def prices(self, form: Fitted) -> LocalPrices:
        return LocalPrices(form.planned.plan, form.planned.simulation, self.topology)

    def _plan(self, plain: Graph, limit: int | None) -> Planned:
        """With a `limit` the planner may change shardings to meet that."""
        planner = replace(self.step.planner_of(graph := self.step.finished(plain)), budget=limit)
        if limit is None and planner.share_limit is None:
            planner = replace(planner, share_limit=self._spare_bytes)
        if limit is None and (self.is_long or self.budget == 0):
            planner = replace(planner, effort=0)
        elif self.is_long:
            planner = replace(planner, most_work=_LONG_SEARCH if self.best.peak > self.budget else 0)
        if self.budget == 0 and planner.rings and planner.rings.threshold is None:  # They are tried only for speed.
            planner = replace(planner, rings=None)
        planned = planner.plan(graph)
        planned.problem.release()
        self._work += planned.work + self._ops // 2
        return planned

    def _judged(self, form: Fitted) -> Fitted:
        """A form that would lose the step its schedule is never the best."""
        if self._rank(form, _LEAST_GAIN) < self._rank(self.best, 0) and form.pipelines == self.written.pipelines:
            self.best = form
        return form

    def _rank(self, form: Fitted, handicap: float) -> _Rank:
        handicap += _OFFLOAD_GAIN if form.recipe.offloaded else 0
        held = form.peak + form.planned.simulation.memory.host_bytes  # XLA was seen to count those too.
        handicap += _CROWDED_GAIN if form.peak > self.roomy or held > self._usable else 0
        handicap -= _NEAR_TIE if form.recipe.again is not None and form.flops < self.written.flops else 0
        seconds = form.seconds * (1 + handicap)
        return _Rank(max(0, form.peak - self.budget), form.may_be_undone, form.peak > self.aim, seconds)


def _held_by_a_stage(table: Timetable) -> float:
    """How many times a stage holds what one micro-batch keeps of all layers."""
    return (table.capacity / table.rounds if table.legs > 1 else table.microbatches) / table.stages
