"""Plans a graph in the best of its forms: as it is written, as a pipeline, or rewritten to fit a budget."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from operator import index
from typing import Any, NamedTuple, get_args

from ...planners.timetable import Schedule
from ..decide.search import Planned, Planner
from ..graph import Graph
from ..rearrange.rearrange import rearranged
from ..rules import RuleBook
from .memory import budget as budgets
from .memory.recipe import Recipe
from .memory.trials import USABLE_SHARE, Step
from .pipelines.candidates import stacked_layers, with_stages
from .pipelines.choose import Tried, best_count, best_schedule
from .pipelines.rewrite import Pipelines, Staging


class Form(NamedTuple):
    """How a plain graph is rewritten before it is planned. The same form always gives the same graph."""

    stage_axis: str | None = None
    """The mesh axis along which auto-sharding has split the stacked layers."""
    staging: Staging | None = None
    recipe: Recipe | None = None
    """What a memory budget has chosen. It applies before the pipelines are made."""

    def applied_to(self, plain: Graph, book: RuleBook) -> Graph:
        """The graph to plan. Raises ValueError if the form was made for another."""
        plain = self.unpipelined(plain, book)
        if plain.is_eager:
            return plain
        return rearranged(Pipelines(plain, self.staging).graph(book) if self.staging else plain, book)

    def unpipelined(self, plain: Graph, book: RuleBook) -> Graph:
        """The plain graph of which the pipelines are made."""
        if self.stage_axis is not None:
            if (staged := on_stages(plain, book, self.stage_axis)) is None:
                raise ValueError("the plan has a pipeline where the program has no stacked layers for one")
            plain = staged
        return plain if self.recipe is None else self.recipe.applied_to(plain, book)

    def to_json(self) -> dict[str, Any]:
        staging, recipe = self.staging and self.staging._asdict(), self.recipe and self.recipe.to_json()
        return {"stage_axis": self.stage_axis, "staging": staging, "recipe": recipe}

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Form:
        if staging := data["staging"] and Staging(**data["staging"]):
            counts = staging.microbatches, staging.data_shards
            if staging.schedule not in get_args(Schedule) or any(n is not None and index(n) < 1 for n in counts):
                raise ValueError(f'its "staging" is no pipeline: {data["staging"]}')
            staging = staging._replace(axes=staging.axes and tuple(staging.axes))
        return Form(data["stage_axis"], staging, data["recipe"] and Recipe.from_json(data["recipe"]))


def plan_within(
    budget: int,
    plain: Graph,
    book: RuleBook,
    planner_of: Callable[[Graph], Planner],
    staging: Staging | None,
    is_final: bool = False,
) -> tuple[Recipe, Planned]:
    """The quickest rewrite that fits the budget, or else the nearest, which is the leanest if it `is_final`."""
    step = Step(plain, book, planner_of, functools.partial(Form(staging=staging).applied_to, book=book))
    best = budgets.fit(step, budget, is_final)
    return best.recipe, best.planned._replace(budget=budget)


def on_stages(plain: Graph, book: RuleBook, axis: str) -> Graph | None:
    """With its stacked layers split along a mesh axis. None if it has none, or if an annotation says otherwise."""
    layers = stacked_layers(plain)
    return layers and with_stages(plain, book, layers, plain.names.named[0].axes(axis))


def plan_pipelined(
    first: Pipelines,
    book: RuleBook,
    planner_of: Callable[[Graph], Planner],
    schedule: Schedule | None,
    budget: int | None = None,
) -> tuple[Form, Planned]:
    """Starts from the `first` staging. Others are compared with it only on a machine, or to fit the `budget`.

    Without a `schedule`, one that takes more memory than it must is tried last.
    """
    plain, recipe = first.plain, Recipe()
    topology = planner_of(plain).clock.topology
    room = USABLE_SHARE * topology.memory_bytes if budget is None else budget

    def evaluate(pipelines: Pipelines) -> Tried:
        planned = planner_of(graph := rearranged(pipelines.graph(book), book)).plan(graph)
        return Tried(pipelines, planned._replace(budget=int(room)) if room < math.inf else planned)

    if not topology.is_machine and budget is None:
        best = evaluate(first if schedule else first.restaged(schedule="gpipe"))
    else:
        best = best_count(first, evaluate)
        if budget is not None:
            recipe, planned = plan_within(budget, plain, book, planner_of, best.pipelines.staging)
            best = Tried(Pipelines(recipe.applied_to(plain, book), best.pipelines.staging), planned)
        best = best if schedule else best_schedule(best, evaluate)
    form = Form(None, best.pipelines.staging, None if recipe == Recipe() else recipe)
    return form, best.planned._replace(budget=budget)
