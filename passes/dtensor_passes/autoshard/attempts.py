"""Plans one layout of the devices. Shardings and the form of the step depend on each other, so they take turns:

    solve for the shardings ─► advice ─► try many forms, each planned greedily ─► solve the best form

A solve takes many times as long as a greedy plan, so only the layout that wins gets the second one.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from dtensor_dialect.axes import Axes
from dtensor_dialect.sdy_sharding import SdyMesh

from ..machine.simulator import Outcome
from ..planners.timetable import Timetable
from ..spmd.build import GraphCopier
from ..spmd.decide.freedom import Freedom
from ..spmd.decide.search import Planned, Planner
from ..spmd.graph import Graph
from ..spmd.restructure.forms import Form, on_stages, plan_pipelined, plan_within
from ..spmd.restructure.memory.recipe import Recipe, crossings_in
from ..spmd.restructure.pipelines.rewrite import Pipelines, Staging, pipelines_in
from ..spmd.rules import RuleBook
from ..spmd.uses import may_have_stages
from .advice import advise
from .layouts import MeshLayout
from .options import ShardingOptions
from .summary import describe, roles_of

_RIVALLED_WORK, _FINAL_WORK, _FITTING_WORK = 12_000, 25_000, 40_000
"""How many choices a solve may weigh while another layout fits, when it only improves a plan, and while none fits."""
_FIRST_MICROBATCHES = 8
"""For each stage, in the first solve."""

Read = Callable[[SdyMesh, bool], Graph]
"""Gives the program's graph on a mesh, with the annotations that bind: a plain one if asked, or else one to plan.

The latter must be a new one each time."""


class Attempt(NamedTuple):
    """A plan for one layout."""

    layout: MeshLayout
    form: Form
    planned: Planned

    @property
    def _first_pipeline(self) -> tuple[Timetable | None, Axes]:
        return next(iter(pipelines_in(self.planned.plan.graph)), (None, ()))

    @property
    def table(self) -> Timetable | None:
        """Of its first pipeline."""
        return self._first_pipeline[0] if self.form.staging else None

    @property
    def roles(self) -> dict[str, int]:
        """The sizes of its kinds of parallelism."""
        return roles_of(self.planned.plan, self.layout.mesh, self._first_pipeline[1])

    @property
    def words(self) -> str:
        return describe(self.roles, self.table)

    @property
    def outcome(self) -> Outcome:
        return self.planned.outcome

    @property
    def excess(self) -> int:
        """By how many bytes the plan misses the budget."""
        return self.outcome.bytes_over_budget

    @property
    def seconds(self) -> float:
        return self.planned.simulation.seconds

    @property
    def argument_bytes(self) -> int:
        """On one device."""
        return sum(copy.value.tensor.shard_bytes(copy.sharding) for copy in self.planned.plan.body.arguments)


@dataclasses.dataclass
class LayoutPlanner:
    """`solver_of` gives the planner that solves for a graph's shardings on this layout."""

    layout: MeshLayout
    options: ShardingOptions
    book: RuleBook
    read: Read
    solver_of: Callable[[Graph], Planner]
    is_for_machine: bool
    work: int = 0
    """How many choices it has weighed. That measures its time alike on every machine."""
    gap: float | None = None
    """How much a better plan might save, if the deadline has cut a solve short."""
    _solved: set[Form] = dataclasses.field(default_factory=set, init=False)
    """The forms whose solve no limit of work has cut short."""

    def first(
        self, recipe: Recipe | None = None, rival_seconds: float = math.inf, is_brief: bool = False
    ) -> Attempt | None:
        """Solves with this recipe, and then looks for a better one. None if the layout's stages give no pipeline.

        Little is spent on a layout that will lose to one that takes `rival_seconds`, or if it `is_brief`.
        """
        staging = self._first_staging()
        if self.layout.stage_axis and staging is None:
            return None
        most_work = _RIVALLED_WORK if is_brief or rival_seconds < math.inf else self._unrivalled_work
        solved = self._solve(Form(self.layout.stage_axis, staging, recipe), most_work, rival_seconds)
        return self._with_best_recipe(solved)

    def with_best_staging(self, attempt: Attempt) -> Attempt:
        """Chooses the number of micro-batches and the schedule as the partitioner does, under the plan's shardings."""
        staging, budget = attempt.form.staging, self.options.memory_budget
        if staging is None or not self._weighs_stagings:
            return attempt
        first = Pipelines(self._advised(attempt), staging._replace(microbatches=self.options.microbatches))
        if not first.found:  # The plan has filled an open dimension of an annotation with the stages' axis.
            return attempt
        form, tried = plan_pipelined(first, self.book, self._greedy, self.options.schedule, budget)
        return self._or_in_form(attempt, form._replace(stage_axis=self.layout.stage_axis), tried)

    def finished(self, attempt: Attempt) -> Attempt:
        """Solves the attempt's form at more length. Other shardings may then leave room for a quicker recipe."""
        recipe = attempt.form.recipe
        if attempt.planned.plan.graph.is_eager and recipe and recipe.offloaded and not attempt.excess:
            return attempt  # The copies bind their shardings and make the layers differ, so a solve is slow and futile.
        most_work = self._unrivalled_work if attempt.excess else _FINAL_WORK
        if attempt.form in self._solved or (solved := self._solve(attempt.form, most_work)).outcome >= attempt.outcome:
            return attempt
        has_moved = _boundary(solved) != _boundary(attempt)
        return self._with_best_recipe(solved) if has_moved else solved

    def pipelines(self) -> Pipelines | None:
        """Those of the layout's stages, or else those that `--spmd-partition` would make of the annotations."""
        layout = self.layout
        if not layout.stage_axis and not (self.options.pipeline and may_have_stages(self.read(layout.mesh, False))):
            return None
        axes = (layout.stage_axis,) if layout.stage_axis else None
        staging = Staging(self.options.schedule or "1f1b", None, layout.data_shards, axes)
        return Pipelines(self._plain, staging) if self._plain else None

    @property
    def least_bytes(self) -> int:
        """No plan takes less, in any layout: it is a device's share of the arguments."""
        assert self._plain
        return sum(value.tensor.bytes for value in self._plain.body.arguments) // self._plain.devices

    @property
    def _unrivalled_work(self) -> float:
        """A solve would go on for long after a budget that it cannot meet, and none meets a budget of 0."""
        budget = self.options.memory_budget
        return math.inf if budget is None else _FITTING_WORK if budget else _RIVALLED_WORK

    @property
    def _weighs_stagings(self) -> bool:
        return self.is_for_machine or self.options.memory_budget is not None

    @functools.cached_property
    def _plain(self) -> Graph | None:
        """With the layout's stages. None if an annotation says otherwise."""
        plain, axis = self.read(self.layout.mesh, True), self.layout.stage_axis
        return on_stages(plain, self.book, axis) if axis else plain

    def _first_staging(self) -> Staging | None:
        """The leanest schedule, with so many micro-batches that the bubble and the activations are small."""
        if (pipelines := self.pipelines()) is None or not pipelines.found:
            return None
        count = self.options.microbatches
        if not self._weighs_stagings:
            return pipelines.staging._replace(schedule=self.options.schedule or "gpipe", microbatches=count)
        rows, most = pipelines.most_microbatches, _FIRST_MICROBATCHES * pipelines.found[0].table.stages
        count = count or max(n for n in range(1, min(rows, most) + 1) if rows % n == 0)
        return pipelines.staging._replace(microbatches=count)

    def _with_best_recipe(self, attempt: Attempt) -> Attempt:
        if (budget := self.options.memory_budget) is None or self.gap is not None:
            return attempt
        advised = self._advised(attempt)
        if not attempt.excess and not any(crossing.has_choice for crossing in crossings_in(advised.body)):
            return attempt
        recipe, tried = plan_within(budget, advised, self.book, self._greedy, attempt.form.staging)
        return self._or_in_form(attempt, attempt.form._replace(recipe=None if recipe == Recipe() else recipe), tried)

    def _or_in_form(self, attempt: Attempt, form: Form, tried: Planned) -> Attempt:
        """The better of the attempt and another form, of which `tried` is a greedy plan with the same shardings."""
        other = Attempt(self.layout, form, tried)
        # A greedy plan knows of no restrictions, and the graph as it is read is no copy of the plain one.
        if form == Form() or self.solver_of(attempt.planned.plan.graph).freedom.is_restricted:
            other = attempt if form == attempt.form else self._solve(form, _FINAL_WORK)
        return min(attempt, other, key=lambda one: one.outcome)

    def _solve(self, form: Form, most_work: float, rival_seconds: float = math.inf) -> Attempt:
        graph, budget = self._graph(form), self.options.memory_budget
        planner = dataclasses.replace(
            self.solver_of(graph), budget=budget, rival_seconds=rival_seconds, most_work=most_work
        )
        planned = planner.plan(graph)
        self.work += planned.work
        self.gap = self.gap if planned.gap is None else planned.gap
        if planned.work <= most_work:
            self._solved.add(form)
        return Attempt(self.layout, form, planned)

    def _graph(self, form: Form) -> Graph:
        """A new one, which may be edited."""
        if form == Form():
            return self.read(self.layout.mesh, False)
        assert self._plain
        return form._replace(stage_axis=None).applied_to(self._plain, self.book)

    def _advised(self, attempt: Attempt) -> Graph:
        """A plain graph with the attempt's shardings."""
        assert self._plain
        return advise(GraphCopier(self._plain, self.book).rewritten(), attempt.planned.plan)

    def _greedy(self, graph: Graph) -> Planner:
        """It leaves the boundary as it is advised."""
        self.work += sum(1 for _ in graph.body.walk())  # An op takes about as long as a choice in a solve.
        solver = self.solver_of(graph)
        freedom = Freedom(ties=solver.freedom.ties, resident=solver.freedom.resident)
        return dataclasses.replace(solver, effort=0, freedom=freedom)


def _boundary(attempt: Attempt) -> list[object]:
    return [copy.sharding for copy in attempt.planned.plan.body.arguments]
